// The sums of forward, which backward needs again. With M the mask, or whether a tap is present:
//
//     mean[c] = gain * sum(t) A * w[t] * M * x[c,i(q,t)]
//     gain = 1 / sum(t) A * M if NORMALIZE; else with a mask, present taps / sum(t) M; else 1
//
// A Gaussian's middle tap has A = 1, so its softmax needs no shift. Where a mask hides that tap and
// the divisor comes out small, the output is summed again with one, at over three times the cost.
#pragma once
#include "guided_taps.cuh"

#ifndef PLANNED
constexpr bool BY_CHANNEL = false;  // x and y are channels-last, with wide pixels
#endif

// Below this a divisor's terms may have underflowed, or have lost digits to large exponents.
constexpr float LEAST_SAFE_DIVISOR = 0x1p-20f;
constexpr bool DIVIDES = NORMALIZE || MASKED;

// The planes: the guide, M * x, and M.
enum { X = GUIDE_CHANNELS, M = X + CHANNELS, PLANES = M + (DIVIDES || !EXPONENTIAL) };

// Under a zero of the mask there may be NaN, so the planes have zero there.
DEVICE void stage_sources(const Sources& sources, const Tile& tile, const Part& part) {
  const auto stage_x = [&](const auto& segment, const auto& x, int first, const auto& m) {
    const auto inputs = segment.fetch(x);
    UNROLL for (int c = 0; c < (BY_CHANNEL ? 1 : CHANNELS); ++c)
      segment.put(X + first + c, [&](int s) {
        return !MASKED ? inputs(s, c) : m(s) == 0 ? 0 : inputs(s, c) * m(s);
      });
  };
  for_each_segment(tile, part, [&](const Segment<>& segment) {
    const auto guides = segment.fetch(sources.guide_of(tile));
    const auto m = sources.fetch_mask(tile, segment);
    if (!BY_CHANNEL) stage_x(segment, sources.x_of<CHANNELS>(tile, 0), 0, m);
    EACH_GUIDE_CHANNEL(g)
      segment.put(g, [&](int s) { return MASKED && m(s) == 0 ? 0 : guides(s, g); });
    if (PLANES > M) segment.put(M, m);
  });
  if constexpr (BY_CHANNEL)
    for_each_segment_by_channel(tile, part, [&](const auto& segment, int c) {
      stage_x(segment, sources.x_of<1>(tile, c), c, sources.fetch_mask(tile, segment));
    });
}

// A tap that is absent or hidden is not valid.
DEVICE bool is_valid(const Tap<PLANES>& tap) { return tap.planes[PLANES - 1] != 0; }

// Of one column.
struct Sums {
  float sum[CHANNELS][OWN] = {}, divisor[OWN] = {};

  DEVICE void add(const Tap<PLANES>& tap, float a, const float* weight) {
    const float k = WEIGHTED ? a * weight[flatten(tap.place, WINDOW)] : a;
    EACH_CHANNEL(c) sum[c][tap.own] = fmaf(k, tap.planes[X + c], sum[c][tap.own]);
    if constexpr (DIVIDES)
      divisor[tap.own] = fmaf(NORMALIZE ? a : 1, tap.planes[M], divisor[tap.own]);
  }
};

// An output whose divisor is small after the first part starts again, and is shifted from then on.
// Each decides for itself, so its bits do not depend on the rest of its column.
struct Shifts {
  bool applies[OWN] = {};
  float least[OWN] = {};  // the least distance so far

  // Adds the part to those outputs. With a branch for each tap, this takes long to compile.
  DEVICE void add(const Column& column, const Part& part, const Metric& metric,
                  const float (&center)[GUIDE_CHANNELS][OWN], const float* weight, Sums& sums) {
    bool applies_to_any = false;
    EACH_OWN(j) {
      if (part.is_first) applies[j] = (j < column.count) & !(sums.divisor[j] >= LEAST_SAFE_DIVISOR);
      applies_to_any |= applies[j];
    }
    if (!applies_to_any) return;

    const float farthest = largest_finite(0.f);
    float before[OWN];
    EACH_OWN(j) before[j] = least[j] = part.is_first ? farthest : least[j];
    for_each_tap<PLANES, true>(column, part, center, [&](const Tap<PLANES>& tap) {
      least[tap.own] = fminf(least[tap.own], is_valid(tap) ? metric.distance(tap) : farthest);
    });
    Sums shifted;
    for_each_tap<PLANES, true>(column, part, center, [&](const Tap<PLANES>& tap) {
      const float a = gaussian<FastMath>(metric.distance(tap) - least[tap.own]);
      shifted.add(tap, is_valid(tap) ? a : 0, weight);
    });
    EACH_OWN(j) if (applies[j]) {
      const float factor = gaussian<FastMath>(before[j] - least[j]);
      const auto joined = [&](float old, float more) {
        return part.is_first ? more : fmaf(old, factor, more);
      };
      sums.divisor[j] = joined(sums.divisor[j], shifted.divisor[j]);
      EACH_CHANNEL(c) sums.sum[c][j] = joined(sums.sum[c][j], shifted.sum[c][j]);
    }
  }
};

// Of the window of the column's output j.
DEVICE int present_taps(const Tile& tile, const Column& column, int j) {
  const Point first = tile.input(column.top, {0, j, 0});
  const Point present = per_axis([&](int a) {
    const int before = covering(max(-first[a], 0), DILATION[a]);
    return min(covering(int(tile.frame.input[a]) - first[a], DILATION[a]), WINDOW[a]) - before;
  });
  return (BORDER == ABSENT ? present : WINDOW).volume();
}

struct Means {
  float mean[CHANNELS][OWN];
  float gain[OWN];   // zero where the divisor is
  float least[OWN];  // the distance by which A is shifted

  template <class Fill>
  DEVICE Means(const Sources& sources, const Metric& metric, const Patch<Fill>& patch,
               const Column& column) {
    float center[GUIDE_CHANNELS][OWN] = {};
    if (MASKED) {  // a hidden pixel is zero in the planes, but still is its own center
      const Point top = patch.tile.input(column.top, {WINDOW.z / 2, WINDOW.y / 2, WINDOW.x / 2});
      Loaded<float> own[GUIDE_CHANNELS][OWN];
      sources.guide_of(patch.tile).fetch({top, column.count}, own);
      EACH_GUIDE_CHANNEL(g) EACH_OWN(j) center[g][j] = own[g][j].get();
    }
    Sums sums;
    Shifts shifts;
    patch.for_each_part(column, [&](const Part& part) {
      if (!MASKED && part.is_first) load_middle<GUIDE_CHANNELS>(column, center);
      for_each_tap<PLANES>(column, part, center, [&](const Tap<PLANES>& tap) {
        // Without a softmax, an A that is not finite must not meet the zeros of an invalid tap.
        const bool is_left_out = SOFTMAX ? SHIFTED && PARTS > 1 && shifts.applies[tap.own]
                                         : PLANES > M && !is_valid(tap);
        const float a = metric.unshifted(tap);
        sums.add(tap, is_left_out ? 0 : a, sources.weight);
      });
      if constexpr (SHIFTED) shifts.add(column, part, metric, center, sources.weight, sums);
    });
    EACH_OWN(j) {
      const float divisor = sums.divisor[j];
      const bool is_zero = (MASKED || !EXPONENTIAL) && divisor == 0;
      gain[j] = !DIVIDES ? 1 : is_zero ? 0 : fast_reciprocal(divisor);
      if (MASKED && !NORMALIZE) gain[j] *= present_taps(patch.tile, column, j);
      least[j] = shifts.applies[j] ? shifts.least[j] : 0;
      EACH_CHANNEL(c) mean[c][j] = sums.sum[c][j] * gain[j];
    }
  }
};
