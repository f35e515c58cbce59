"""`python -m pacx`."""

import sys

from pacx.cli import main

if __name__ == "__main__":
    sys.exit(main())
