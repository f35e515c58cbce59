// The logits' gradient, from the slopes of D, which has -2 * logit in it:
//
//     grad_logits[n,h,t,q] = -2 * sum of slope[n,h,t,q] over whatever shares that logit
//
// A thread writes the taps of one output. If all outputs share the logits, `splits` blocks take
// each tap, and each warp writes its share, for sum_rows. A fractional tap has no slope.
#include "phase.cuh"

#ifndef PLANNED
constexpr bool SHARED_OUTPUTS = false;
#endif

// Along the batch or the heads: so many logits, each shared by so many slopes.
struct Sharing {
  Field logits, slopes;
};

KERNEL grad_logits(Extent extent, Sharing items, Sharing heads, Field splits,
                   Stack<const Real> slope, Stack<Real> result, Partials partials) {
  Index n = SHARED_OUTPUTS ? block_index() : block_index() * THREADS + threadIdx.x;
  const Index split = take(n, splits);
  const Point own = SHARED_OUTPUTS ? Point{} : take(n, extent.own);
  const int shared_tap = SHARED_OUTPUTS ? int(take(n, WINDOW.volume())) : 0;
  const Index head = take(n, heads.logits);
  if (n >= Index(items.logits)) return;

  const auto add_slopes = [&](LongSum& sum, Point t, Point q) {
    UNROLL for (int a = 0; a < 3; ++a)
      if ((q[a] * STRIDE[a] + t[a] * DILATION[a] - int(extent.pad[a])) % UP[a] != 0) return;
    if (items.slopes * heads.slopes == 1) return sum += slope(n, head, t, q);
    ROLLED for (Index item = n; item < n + Index(items.slopes); ++item)
      ROLLED for (Index h = head; h < head + Index(heads.slopes); ++h)
        sum += slope(item, h, t, q);
  };
  if (!SHARED_OUTPUTS) {
    _Pragma("unroll 3") for (int tap = 0; tap < WINDOW.volume(); ++tap) {
      const Point t = unflatten(tap, WINDOW);
      LongSum sum;
      add_slopes(sum, t, own);
      result.unpacked(n, head, t, own) = -2 * sum;
    }
    return;
  }

  const Point t = unflatten(shared_tap, WINDOW);
  const Index outputs = Index(extent.own[0] * extent.own[1] * extent.own[2]);
  LongSum sum;
  ROLLED for (Index q = split * THREADS + threadIdx.x; q < outputs; q += Index(splits) * THREADS) {
    Index rest = q;
    add_slopes(sum, t, take(rest, extent.own));
  }
  partials.put(split, &result.unpacked(n, head, t, own) - result.data, -2 * sum);
}
