// From the gradient of K to the slopes E, which are -2 times the gradient of the distances:
//
//     grad = grad_K - sum(t) K * grad_K if NORMALIZE
//     E    = K * grad                                  for an exponential; it is grad_logits too
//     E    = -2 * grad * M * gain * d weight / dD      for any other affinity
//
// The thread that owns an output writes its taps, and each warp its share of the gradients of the
// weight's parameters. `slopes` may be the memory of `grads` or of `kernel`.
#include "guide_tile.cuh"

#ifndef PLANNED
constexpr int THREAD_SITES = 4;
constexpr int SHARED_BYTES = 23680;  // none if K is given, and so need not be made again
constexpr bool TIMES_KERNEL = false;  // `grads` holds K * grad_K
constexpr bool BY_INPUT = false;      // it and the slopes lie at a tap's input, and not at its site
#endif

RESIDENT_KERNEL(2) adapt_tiled_slopes(Tiles tiles, TiledGuide guide, Taps<const Operand> kernel,
                                      Taps<const Stored> grads, Taps<Stored> slopes,
                                      Taps<float> grad_logits, ParameterGradients grad_parameters) {
  using Tile = GuideTile<THREAD_SITES>;
  constexpr bool IS_GIVEN = SHARED_BYTES == 0;
  static_assert(IS_GIVEN ? EXPONENTIAL : Tile::BYTES == SHARED_BYTES);
  const TilePlace place(tiles, Tile::SITE_ROWS);
  const Index n = place.item, head = place.share;
  const Tile tile = Tile::of(guide, place, head);
  float distances[THREAD_SITES][TAP_COUNT], by_parameter[2] = {};
  if constexpr (!IS_GIVEN) tile.measure(shared_memory(), distances);

  tile.for_each_output([&](int i, const OutputTaps& taps) {
    if (!taps.is_output()) return;
    const Pixel site = place.pixel(strip() * THREAD_SITES + i, own_column());
    const auto at = [&](Pixel tap) { return BY_INPUT ? taps.input(tap) : site; };
    float k[TAP_COUNT], grad[TAP_COUNT], gain = 1, weight = 0, total = 0;
    taps.for_each([&](int t, Pixel tap) {
      if constexpr (IS_GIVEN) k[t] = widen(listed<PRIVATE_STACKS>(kernel, n, head, tap, site));
      else k[t] = distances[i][t];
    });
    if constexpr (!IS_GIVEN) gain = taps.weigh(k).gain;
    taps.for_each([&](int t, Pixel tap) {
      grad[t] = taps.counts(tap) ? widen(listed<PRIVATE_STACKS>(grads, n, head, tap, at(tap))) : 0;
      weight += k[t], total += TIMES_KERNEL ? grad[t] : k[t] * grad[t];
    });
    // `weight` is 1 but for K's rounding, which dividing by it cancels.
    const float mean = NORMALIZE && weight != 0 ? total * fast_reciprocal(weight) : 0;

    taps.for_each([&](int t, Pixel tap) {
      float slope = TIMES_KERNEL ? grad[t] - k[t] * mean : k[t] * (grad[t] - mean);
      if constexpr (!EXPONENTIAL) {
        const Weight its = taps.weight(distances[i][t]);
        const float by_weight = (grad[t] - mean) * taps.mask(tap) * gain;
        slope = -2 * by_weight * its.by_distance;
        UNROLL for (int j = 0; j < 2; ++j)
          by_parameter[j] += taps.counts(tap) ? by_weight * its.by_parameter[j] : 0;
      }
      const bool is_rounding = SHIFTED && sizeof(Operand) == 4 && unless_whole(k[t]) < k[t];
      if (!taps.counts(tap) || is_rounding) slope = 0;
      if (!BY_INPUT || taps.is_present(tap))
        narrow(slope, listed<PRIVATE_STACKS>(slopes, n, head, tap, at(tap)));
      if (LOGITS && grad_logits.data) listed(grad_logits, n, head, tap, site) = slope;
    });
  });
  if (!EXPONENTIAL) UNROLL for (int j = 0; j < 2; ++j)
    grad_parameters.weight[j].put(place.number, head, by_parameter[j]);
}
