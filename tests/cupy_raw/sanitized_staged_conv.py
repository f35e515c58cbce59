"""Checks a layer of test_staged_conv.py in a process that started with a sanitizer's library.

python -m tests.cupy_raw.sanitized_staged_conv thread LAYER
"""

import os
import sys

from tests.cupy_raw.test_staged_conv import check_layer

if __name__ == "__main__":
    del os.environ["LD_PRELOAD"]  # g++ is not what is being tested
    check_layer(sys.argv[2], "host", sanitizer=sys.argv[1])
