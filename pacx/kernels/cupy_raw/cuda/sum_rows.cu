// Adds the rows of a table in a fixed order:  result[split][j] = sum(r) table[r * pitch + j]
//
// With no rows it writes zeros, and with one it converts. A block takes `width` columns, a power
// of two, of every `splits`-th group of rows. The first of a column's threads writes it.
#include "common.cuh"

KERNEL sum_rows(const Real* table, Field rows, Field pitch, Field columns, Field width,
                Field splits, Result* result, Field add) {
  Real* sums = reinterpret_cast<Real*>(shared_memory());
  const int thread = threadIdx.x, depth = THREADS / int(width);
  Index block = blockIdx.x;
  const Index split = take(block, splits);
  const Index leap = Index(gridDim.x) / Index(splits) * Index(width);
  for (Index first = block * Index(width); first < Index(columns); first += leap) {
    const Index column = first + thread % int(width);
    Real sum = 0;
    if (column < Index(columns))
      _Pragma("unroll 4")
      for (Index row = split * depth + thread / int(width); row < Index(rows);
           row += Index(splits) * depth)
        sum += table[row * Index(pitch) + column];
    for (int half = THREADS / 2; half >= int(width); half /= 2) {
      sums[thread] = sum;
      __syncthreads();
      if (thread < half) sum += sums[thread + half];
      __syncthreads();
    }
    if (thread < int(width) && column < Index(columns))
      write(result[split * Index(columns) + column], sum, add);
  }
}
