"""Finds `pacx.adapters` in a clone that has no symbolic links, where the link is a small file."""

import sys
from pathlib import Path

_HERE = Path(__file__).parent
if (_HERE / "adapters").is_file():
    sys.modules["pacx"].__path__.append(str(_HERE.parent))
