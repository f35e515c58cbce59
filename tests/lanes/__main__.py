"""Generates tables.h anew, and fails if that changed it.

    pip install --no-deps --target CUTLASS nvidia-cutlass==4.2.0.0
    python -m tests.lanes CUTLASS/cutlass_library/source/include /usr/local/cuda/include{,/cccl}

The arguments are the folders that hold CuTe's headers and the CUDA toolkit's.
"""

import subprocess
import sys
import tempfile

from tests.lanes import HEADER

with tempfile.TemporaryDirectory() as folder:
    includes = [f"-I{include}" for include in sys.argv[1:]]
    source, program = HEADER.with_name("generate.cpp"), f"{folder}/generate"
    subprocess.run(["g++", "-std=c++17", "-w", *includes, source, "-o", program], check=True)
    generated = subprocess.check_output([program], text=True)
if generated != HEADER.read_text():
    HEADER.write_text(generated)
    sys.exit(f"{HEADER.name} differed from CuTe's traits, and has been rewritten")
