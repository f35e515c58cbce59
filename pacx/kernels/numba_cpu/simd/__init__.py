"""What the kernels are written in: additions to Numba, as generic LLVM code for any CPU.

`pointers` and `records` reach memory, and `integers` and `tiles` have the arithmetic. `stacks` and
`columns` hold several tiles at once. `memory` has the copies, `product` the matrix product, and
`prefetching` a queue of cache lines. `emit`, `halves` and `elementary` are their LLVM code.
"""
