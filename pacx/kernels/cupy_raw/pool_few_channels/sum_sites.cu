// Adds up the terms that pool_few_channels_grad left in each input's site. A thread writes one
//
//     result[n,c,i] = sum(r < UP) terms[n,c,i * UP + r]        on top of what is there, if `add`
#include "../common/common.cuh"

#ifndef PLANNED
constexpr Point UP = {1, 4, 4};
#endif

KERNEL sum_sites(Field batch, Field channels, Image<const Real> terms, Image<Result> result,
                 Field add) {
  Index n = block_index() * THREADS + threadIdx.x;
  const Point i = take(n, result.size);
  const Index c = take(n, channels);
  if (n >= Index(batch)) return;
  const Real* site = &terms(n, c, per_axis([&](int a) { return i[a] * UP[a]; }));
  Real sum = 0;
  _Pragma("unroll 8") for (int r = 0; r < UP.volume(); ++r)
    sum += site[dot(unflatten(r, UP), terms.stride)];
  write(result(n, c, i), sum, add);
}
