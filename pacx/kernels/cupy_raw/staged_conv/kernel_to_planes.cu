// K laid out by site and rounded to the factors' type. It is given or, if there are GUIDES, it is
//
//     K[t,q] = exp(-sum(c) ((guide[c,i(q,t)] - guide[c,i(q,middle)]) / sigma[c])^2 / 2)
//
// It is zero where the tap or the output is absent. A thread writes a site's taps.
#include "plain_guide.cuh"

KERNEL kernel_to_planes(Extent x_sites, GivenTaps<const float> given, PlainGuide guide,
                        KernelPlanes<Stored> result) {
  Index item = block_index() * THREADS + threadIdx.x;
  const int x = take(item, result.pitch), y = take(item, result.rows);
  const int slice = VOLUME ? take(item, result.slices) : 0;
  const int head = GUIDES ? 0 : take(item, result.heads);
  if (item >= Index(x_sites.batch)) return;

  const auto guide_at = [&](int vector, Point tap) {
    const Point q = {slice, y, x};
    const auto input = [&](int a) { return q[a] * STRIDE[a] + tap[a] * DILATION[a] - PAD[a]; };
    return guide.load(item, 4 * vector, per_axis(input));
  };
  GuideVector centers[GUIDE_VECTORS + 1];  // an array cannot be empty
  float scales[GUIDES + 1] = {};
  UNROLL for (int v = 0; v < GUIDE_VECTORS; ++v) centers[v] = guide_at(v, MIDDLE);
  UNROLL for (int c = 0; c < GUIDES; ++c) scales[c] = guide.inverse_sigma(c);
  const auto gaussian = [&](Point tap) {
    float sum = 0;
    UNROLL for (int v = 0; v < GUIDE_VECTORS; ++v) {
      const GuideVector seen = guide_at(v, tap);
      UNROLL for (int c = 0; c < 4 && 4 * v + c < GUIDES; ++c)
        sum = add_difference<SCALED>(sum, seen[c] - centers[v][c], scales[4 * v + c]);
    }
    return fast_exp2(sum * rate_of_sum<SCALED>(scales[0]));
  };

  ROLLED for (int depth = 0; depth < WINDOW.z; ++depth) {
    if (!below(input_slice(slice, depth), x_sites.slices)) continue;
    const float* first = given.first(item, {head, slice, depth}, {y, x});
    Stored* to = result.at(item, {head, slice, depth}, 0, {y, x});
#pragma unroll UNROLLED_TAP_ROWS
    for (int u = 0; u < WINDOW.y; ++u) {
      Stored values[WINDOW.x];
      UNROLL for (int t = 0; t < WINDOW.x; ++t) {
        const bool is_present = given.is_present({y, x}, u, t);
        float k = GUIDES ? gaussian({depth, u, t}) : 0;
        if (!GUIDES && is_present) k = load_global<float>(advanced(first, given.offset(u, t)));
        narrow(is_present ? k : 0, values[t]);
      }
      UNROLL for (int t = 0; t < WINDOW.x; ++t)
        store_global(advanced(to, result.plane(), u * WINDOW.x + t), values[t]);
    }
  }
}
