// Pooling of a few channels with a K that lies in memory or, FROM_LOGITS, with logits that do:
//
//     K = exp(logits), over its sum if NORMALIZE
//
// These are far larger than the pictures. They go straight to registers, a warp's loads side by
// side, and the kernels are bound by reading them. What they hold at absent taps is never read.
#pragma once
#include "../common/cell_kernel.cuh"
#include "column_patch.cuh"

#ifndef PLANNED
constexpr bool NORMALIZE = false;  // only FROM_LOGITS
constexpr bool MASKED = false;     // x counts as zero under a zero of the mask
#endif

// The planes: the source's channels, one where a tap is present, and in x's gradient a softmax's
// shift.
enum { PRESENCE = CHANNELS, LARGEST };

DEVICE void stage_input(const Tile& tile, const Part& part, const Image<const Stored>& x,
                        const Image<const float>& mask) {
  for_each_segment(tile, part, [&](const Segment<>& segment) {
    const auto inputs =
        segment.fetch(Channels<const Stored, CHANNELS>(x, tile, tile.first_channel));
    const auto masks = segment.fetch(Channels<const float, 1>(mask, tile, 0), MASKED);
    EACH_CHANNEL(c)
      segment.put(c, [&](int s) { return MASKED && masks(s, 0) == 0 ? 0 : inputs(s, c); });
    segment.put(PRESENCE, [&](int s) { return segment.presence(s); });
  });
}

// A cursor on a Stack, which finds a column's taps by adding. MIRRORED, the column is of inputs,
// and its tap t stands for the opposite tap of the output that it reads there.
template <class T, bool MIRRORED = false> struct ColumnTaps {
  const int count;
  T* const head;
  Index first = 0, step[3] = {}, row;

  DEVICE ColumnTaps(const Stack<T>& stack, const Tile& tile, const Column& column)
      : count(column.count), head(stack.data + (tile.item * stack.item + tile.head * stack.head)),
        row(DILATION.y * stack.stride[1]) {
    const Point output = MIRRORED ? tile.input(column.top, {}) : column.top;
    UNROLL for (int a = 3 - RANK; a < 3; ++a) {
      first +=
          output[a] * Index(stack.stride[a]) + MIRRORED * (WINDOW[a] - 1) * Index(stack.tap[a]);
      step[a] = MIRRORED ? DILATION[a] * stack.stride[a] - stack.tap[a] : stack.tap[a];
    }
  }

  DEVICE T* at(int j, Point tap) const {
    return element(head, first + j * row + (tap.z * step[0] + tap.x * step[2]) + tap.y * step[1]);
  }

  // values[j][s] for output j and pixel s of the step. An absent tap gets no weight.
  template <int PLANES>
  DEVICE void load(const Step<PLANES>& step, float (&values)[OWN][OWN]) const {
    step.for_each_tap([&](int j, int s, Point tap) {
      const T* address = at(j, tap);
      values[j][s] = FROM_LOGITS ? -infinity() : 0;
      if ((j < count) & (step.planes[PRESENCE][s] != 0)) values[j][s] = *address;
    });
  }
};

// sum[c] = sum(t) K * source[c] for a column. A softmax is made on the way: whenever the largest
// logit grows, what has been summed so far shrinks. FOR_GRADIENT, a tap whose logit is minus
// infinity adds nothing, even if the source is infinite there.
template <bool MIRRORED = false, bool FOR_GRADIENT = false> struct WeightedSums {
  static constexpr int PLANES = LARGEST + (MIRRORED && NORMALIZE);
  static constexpr bool FINDS_SOFTMAX = NORMALIZE && !MIRRORED;
  float sum[CHANNELS][OWN] = {};
  Softmax softmax[OWN];

  template <class Fill>
  DEVICE WeightedSums(const Stack<const float>& kernel, const Patch<Fill>& patch,
                      const Column& column) {
    const ColumnTaps<const float, MIRRORED> taps(kernel, patch.tile, column);
    EACH_OWN(j) softmax[j] = {FINDS_SOFTMAX ? -largest_finite(0.f) : 0, 1};
    patch.for_each_part(column, [&](const Part& part) {
      for_each_step<PLANES>(column, part, [&](const Step<PLANES>& step) {
        float values[OWN][OWN];
        taps.load(step, values);
        if (FINDS_SOFTMAX) shift(step, values);
        step.for_each_tap([&](int j, int s, Point) {
          const float largest = PLANES > LARGEST ? step.planes[PLANES - 1][s] : softmax[j].largest;
          const float k = FROM_LOGITS ? exponential(values[j][s] - largest) : values[j][s];
          if (!FOR_GRADIENT || values[j][s] != -infinity())
            EACH_CHANNEL(c) sum[c][j] = fmaf(k, step.planes[c][s], sum[c][j]);
          divisor[j] += k;
        });
      });
    });
    if (FINDS_SOFTMAX) EACH_OWN(j) {
      softmax[j].gain = divisor[j] != 0 ? fast_reciprocal(divisor[j]) : 0;
      EACH_CHANNEL(c) sum[c][j] *= softmax[j].gain;
    }
  }

 private:
  float divisor[OWN] = {};

  DEVICE void shift(const Step<PLANES>& step, const float (&logits)[OWN][OWN]) {
    float before[OWN];
    EACH_OWN(j) before[j] = softmax[j].largest;
    step.for_each_tap([&](int j, int s, Point) {
      softmax[j].largest = fmaxf(softmax[j].largest, logits[j][s]);
    });
    EACH_OWN(j) {
      const float factor = exponential(before[j] - softmax[j].largest);
      divisor[j] *= factor;
      EACH_CHANNEL(c) sum[c][j] *= factor;
    }
  }
};
