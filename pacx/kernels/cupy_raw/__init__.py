"""The tuned CUDA backend: the kernels in `cuda/`, compiled by NVRTC and launched through CuPy.

`plan/` turns a call's shapes into launches, as data, and `run/` queues them.
"""
