"""Counted floors of cupy_raw's kernels on an H100. docs/cuda-cost.md explains the model."""
