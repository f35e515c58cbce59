// Pooling of a few channels under a guide of a few, as in a bilateral filter or, transposed, in
// joint bilateral upsampling. The affinity is a Gaussian or an InversePower, as in affinity.cuh. K
// would be many times larger than the pictures, so each kernel makes it tap by tap from
// e = neighbour - center, and stores none of it.
//
// Two pixels weigh each other alike, and each makes that weight for itself. Making it once would
// save a quarter of the instructions, but needs a loop of 43 KB and leaves half the warps.
#pragma once
#include "../common/affinity.cuh"
#include "column_patch.cuh"

#ifndef PLANNED
constexpr int GUIDE_CHANNELS = 3;  // in one head
constexpr bool ONE_SIGMA = true;   // it is one number, of a size that may be squared
constexpr bool MASKED = false;
constexpr bool UPSAMPLES = false;  // the operator is transposed
constexpr bool WEIGHTED = false;  // there is a w
#endif

constexpr bool MAY_LACK_MIDDLE = MASKED || UPSAMPLES;  // an output's middle tap may not count
constexpr bool SHIFTED = SOFTMAX && MAY_LACK_MIDDLE;    // by the least distance, where need be

#define EACH_GUIDE_CHANNEL(g) UNROLL for (int g = 0; g < GUIDE_CHANNELS; ++g)

// What output `own` of a column finds at one tap. The guide's planes come first.
template <int PLANES> struct Tap {
  int own, pixel;  // of the step's four
  Point place;     // in the full window
  float planes[PLANES], e[GUIDE_CHANNELS];

  DEVICE float offset(int a) const {
    return (place[a] - FULL_WINDOW[a] / 2) * (UPSAMPLES ? 1 : DILATION[a]);
  }
};

// Calls f(tap) for each tap in a part, of each output of a column.
template <int PLANES, bool COMPACT = false, class F>
DEVICE void for_each_tap(const Column& column, const Part& part, const float (*center)[OWN], F f) {
  for_each_step<PLANES, COMPACT>(column, part, [&](const Step<PLANES>& step) {
    step.for_each_tap([&](int j, int s, Point t) {
      Tap<PLANES> tap = {j, s, per_axis([&](int a) { return column.full_tap(a, t[a]); })};
      UNROLL for (int p = 0; p < PLANES; ++p) tap.planes[p] = step.planes[p][s];
      EACH_GUIDE_CHANNEL(g) tap.e[g] = tap.planes[g] - center[g][j];
      f(tap);
    });
  });
}

// Calls f(axis) for each that has a spatial term. Rows come last, so that they share the others'
// sum.
template <class F> DEVICE void for_each_spatial_axis(F f) {
  if (SPATIAL && FULL_WINDOW.z > 1) f(0);
  if (SPATIAL && FULL_WINDOW.x > 1) f(2);
  if (SPATIAL && FULL_WINDOW.y > 1) f(1);
}

// The affinity of one head.
struct Metric : Slopes {
  float inverse_sigma[GUIDE_CHANNELS];  // one for an InversePower

  DEVICE Metric(const Guide& guide, Index head) : Slopes(guide, head) {
    EACH_GUIDE_CHANNEL(g)
      inverse_sigma[g] =
          ONE_SIGMA ? 1 / float(guide.term.value) : guide.factor(head, head * GUIDE_CHANNELS + g);
  }

  // D * UNIT^2. It has the same bits in every kernel, and from either end of the tap.
  template <class T> DEVICE float distance(const T& tap) const {
    float sum = spatial_distance([&](int axis) { return tap.offset(axis); });
    EACH_GUIDE_CHANNEL(g)
      sum = EXPONENTIAL && ONE_SIGMA ? add_square(sum, tap.e[g] * (inverse_sigma[g] * SHRINK))
                                     : ASK(add_term(sum, tap.e[g], 0, inverse_sigma[g]));
    return with_logit(sum, 0);
  }

  template <class T> DEVICE Weight weight(const T& tap) const {
    return InversePower::weight<FastMath>(distance(tap), parameters);
  }

  // A, with no shift. Each factor brings the root of the Gaussian's rate, which saves a product.
  template <class T> DEVICE float unshifted(const T& tap) const {
    if (!EXPONENTIAL) return weight(tap).value;
    constexpr float ROOT_OF_RATE = 0.8493218002880191f;
    float spatial = 0;
    for_each_spatial_axis([&](int a) {
      spatial = add_square(spatial, tap.offset(a) * (spatial_scale[a] * ROOT_OF_RATE));
    });
    float sum = ONE_SIGMA ? 0 : spatial;
    EACH_GUIDE_CHANNEL(g)
      sum = add_difference<!ONE_SIGMA>(sum, tap.e[g], inverse_sigma[g] * ROOT_OF_RATE);
    return fast_exp2(ONE_SIGMA ? fmaf(sum, rate_of_sum<false>(inverse_sigma[0]), -spatial) : -sum);
  }
};

// The call's inputs.
struct Sources {
  Guide guide;
  Image<const Stored> x;
  const float* weight;

  // M in a segment's rows.
  template <int LENGTH> struct Mask {
    const Segment<LENGTH>& segment;
    typename Segment<LENGTH>::template Values<float, 1> values;

    DEVICE float operator()(int s) const {
      return MASKED && (BORDER != ZEROS || segment.reads(s)) ? values(s, 0) : segment.presence(s);
    }
  };

  template <int LENGTH>
  DEVICE Mask<LENGTH> fetch_mask(const Tile& tile, const Segment<LENGTH>& segment) const {
    return {segment, segment.fetch(Channels<const float, 1>(guide.mask, tile, 0), MASKED)};
  }
  DEVICE Channels<const float, GUIDE_CHANNELS> guide_of(const Tile& tile) const {
    return {guide.neighbours, tile, tile.head * GUIDE_CHANNELS};
  }
  // N of the block's channels, from `first` on.
  template <int N> DEVICE Channels<const Stored, N> x_of(const Tile& tile, int first) const {
    return {x, tile, tile.first_channel + first};
  }
};
