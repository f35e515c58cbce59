// The sums of forward, which backward needs again. With M the mask, or whether a tap is present:
//
//     mean[c] = gain * sum(t) A * w[t] * M * x[c,i(q,t)]
//     gain = 1 / sum(t) A * M if NORMALIZE; else with a mask, present taps / sum(t) M; else 1
//
// A Gaussian's middle tap has A = 1, so its softmax needs no shift. Where that tap does not count
// and the divisor comes out small, the output is summed again with one, at over three times the
// cost.
#pragma once
#include "guided_taps.cuh"

#ifndef PLANNED
constexpr bool BY_CHANNEL = false;  // x and y are channels-last, with wide pixels
#endif

// Below this, which is over seven sigmas from every tap, a sum's terms may have underflowed.
constexpr float LEAST_SAFE_DIVISOR = 0x1p-40f;
constexpr bool DIVIDES = NORMALIZE || MASKED;

// The planes: the guide, M * x, and M.
enum { X = GUIDE_CHANNELS, M = X + CHANNELS, PLANES = M + (DIVIDES || UPSAMPLES || !EXPONENTIAL) };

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

  // A branch on `adds` for each tap would take long to compile.
  DEVICE void add(const Tap<PLANES>& tap, float a, const float* weight, bool adds = true) {
    const auto add_to = [&](float& total, float k, float value) {
      total = adds ? fmaf(k, value, total) : total;
    };
    const float k = WEIGHTED ? a * weight[flatten(tap.place, FULL_WINDOW)] : a;
    EACH_CHANNEL(c) add_to(sum[c][tap.own], k, tap.planes[X + c]);
    if constexpr (DIVIDES) add_to(divisor[tap.own], NORMALIZE ? a : 1, tap.planes[M]);
  }
};

// An output whose divisor is small after the first part starts again, and is shifted from then on.
// Each decides for itself, so its bits do not depend on the rest of its column.
struct Shifts {
  bool applies[OWN] = {};
  float least[OWN] = {};  // the least distance so far

  // Adds the part to those outputs.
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
    EACH_OWN(j) if (applies[j]) {
      const float factor = gaussian<FastMath>(before[j] - least[j]);
      sums.divisor[j] = part.is_first ? 0 : sums.divisor[j] * factor;
      EACH_CHANNEL(c) sums.sum[c][j] = part.is_first ? 0 : sums.sum[c][j] * factor;
    }
    for_each_tap<PLANES, true>(column, part, center, [&](const Tap<PLANES>& tap) {
      const float a = gaussian<FastMath>(metric.distance(tap) - least[tap.own]);
      sums.add(tap, is_valid(tap) ? a : 0, weight, applies[tap.own]);
    });
  }
};

// Of the window of the column's output j.
DEVICE int present_taps(const Tile& tile, const Column& column, int j) {
  const Point first = tile.input(column.top, {0, j, 0});
  const Point present = per_axis([&](int a) {
    const int before = covering(max(-first[a], 0), DILATION[a]);
    const int inside = covering(int(tile.frame.input[a]) - first[a], DILATION[a]);
    return min(inside, WINDOW[a] - column.lacks_last_tap(a)) - before;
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
    if (MAY_LACK_MIDDLE) {  // then the planes lack the center too
      const Index first = patch.tile.head * GUIDE_CHANNELS;
      Loaded<float> own[GUIDE_CHANNELS][OWN];
      Channels<const float, GUIDE_CHANNELS>(sources.guide.centers, patch.tile, first)
          .fetch(column, own);
      EACH_GUIDE_CHANNEL(g) EACH_OWN(j) center[g][j] = own[g][j].get();
    }
    Sums sums;
    Shifts shifts;
    patch.for_each_part(column, [&](const Part& part) {
      if (!MAY_LACK_MIDDLE && part.is_first) load_middle<GUIDE_CHANNELS>(column, center);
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
      const bool is_zero = (MAY_LACK_MIDDLE || !EXPONENTIAL) && divisor == 0;
      gain[j] = !DIVIDES ? 1 : is_zero ? 0 : fast_reciprocal(divisor);
      if (MASKED && !NORMALIZE) gain[j] *= present_taps(patch.tile, column, j);
      least[j] = shifts.applies[j] ? shifts.least[j] : 0;
      EACH_CHANNEL(c) mean[c][j] = sums.sum[c][j] * gain[j];
    }
  }
};
