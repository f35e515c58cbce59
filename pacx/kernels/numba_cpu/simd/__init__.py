"""Every vector operation that the kernels use, as generic LLVM vectors for any CPU.

`tiles` has the arithmetic, `memory` the pointers and copies, and `product` the matrix product.
"""
