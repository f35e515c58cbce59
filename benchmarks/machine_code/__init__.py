"""Compiles CUDA text to sm_90 machine code, and runs that on the host. It knows nothing of pacx."""
