// Gaussian pooling of a few channels under a guide of a few, as in a bilateral filter. K would be
// many times larger than the pictures, so each kernel makes it tap by tap and stores none of it:
//
//     e = guide[i(q,t)] - guide[q]        A = 2^exponent
//     exponent = -0.5 / ln(2) * (sum over channels of (e / sigma)^2
//                                + sum over axes of (offset / spatial_sigma)^2)
//
// Two pixels weigh each other alike, and each makes that weight for itself. Making it once would
// save a quarter of the instructions, but needs a loop of 43 KB and leaves half the warps.
#pragma once
#include "../common/gaussian.cuh"
#include "column_patch.cuh"

#ifndef PLANNED
constexpr int GUIDE_CHANNELS = 3;  // in one head
constexpr bool NORMALIZE = true;
constexpr bool ONE_SIGMA = true;  // it is one number, of a size that may be squared
constexpr bool SPATIAL = false;   // there is a spatial_sigma
#endif

constexpr float ROOT_HALF_LOG2_E = 0.8493218002880191f;
constexpr float SHRUNK_RATE = -0.7213475204444817f / (SHRINK * SHRINK);

#define EACH_GUIDE_CHANNEL(g) UNROLL for (int g = 0; g < GUIDE_CHANNELS; ++g)

// Calls f(axis) for each that has a spatial term. Rows come last, so that they share the others'
// sum.
template <class F> DEVICE void for_each_spatial_axis(F f) {
  if (SPATIAL && WINDOW.z > 1) f(0);
  if (SPATIAL && WINDOW.x > 1) f(2);
  if (SPATIAL && WINDOW.y > 1) f(1);
}

DEVICE float offset_of(Point tap, int axis) {
  return (tap[axis] - WINDOW[axis] / 2) * DILATION[axis];
}

struct Sigmas {
  Parameter sigma, spatial_sigma;
};

// Differences are scaled, never the guide itself: that would round away a coordinate's digits.
struct Metric {
  float inverse_sigma[GUIDE_CHANNELS], inverse_spatial_sigma[3] = {};

  DEVICE Metric(const Sigmas& sigmas, Index head) {
    EACH_GUIDE_CHANNEL(g)
      inverse_sigma[g] = 1 / (ONE_SIGMA ? float(sigmas.sigma.value)
                                        : sigmas.sigma[head * GUIDE_CHANNELS + g]);
    for_each_spatial_axis([&](int a) { inverse_spatial_sigma[a] = 1 / sigmas.spatial_sigma[a]; });
  }

  DEVICE float exponent(const float (&e)[GUIDE_CHANNELS], Point tap) const {
    float sum = 0;
    const auto take_square = [&](float term) { sum = fmaf(-term, term, sum); };
    for_each_spatial_axis([&](int a) {
      take_square(offset_of(tap, a) * (inverse_spatial_sigma[a] * ROOT_HALF_LOG2_E));
    });
    if (ONE_SIGMA) {
      const float scale = inverse_sigma[0] * ROOT_HALF_LOG2_E;
      float squares = 0;
      EACH_GUIDE_CHANNEL(g) squares = add_square(squares, e[g]);
      return fmaf(squares, -scale * scale, sum);
    }
    EACH_GUIDE_CHANNEL(g) take_square(e[g] * (inverse_sigma[g] * ROOT_HALF_LOG2_E));
    return sum;
  }

  // The exponent over SHRUNK_RATE. It can be subtracted from itself, unless it is NaN.
  DEVICE float shrunk_distance(const float (&e)[GUIDE_CHANNELS], Point tap) const {
    float sum = 0;
    for_each_spatial_axis([&](int a) {
      sum = add_square(sum, offset_of(tap, a) * (inverse_spatial_sigma[a] * SHRINK));
    });
    EACH_GUIDE_CHANNEL(g) {
      if (ONE_SIGMA) sum = add_square(sum, e[g] * (inverse_sigma[g] * SHRINK));
      else sum = add_square(sum, shrunk_difference(e[g], 0, inverse_sigma[g]));
    }
    return sum > largest_finite(0.f) ? largest_finite(0.f) : sum;
  }
};

// What output `own` of a column finds at one tap. The guide's planes come first.
template <int PLANES> struct Tap {
  int own;
  Point place;  // in the window
  float planes[PLANES], e[GUIDE_CHANNELS];
};

// Calls f(tap) for each tap in a part, of each output of a column.
template <int PLANES, bool COMPACT = false, class F>
DEVICE void for_each_tap(const Column& column, const Part& part,
                         const float (&center)[GUIDE_CHANNELS][OWN], F f) {
  for_each_step<PLANES, COMPACT>(column, part, [&](const Step<PLANES>& step) {
    step.for_each_tap([&](int j, int s, Point place) {
      Tap<PLANES> tap = {j, place};
      UNROLL for (int p = 0; p < PLANES; ++p) tap.planes[p] = step.planes[p][s];
      EACH_GUIDE_CHANNEL(g) tap.e[g] = tap.planes[g] - center[g][j];
      f(tap);
    });
  });
}
