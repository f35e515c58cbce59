// From the distances of one output's taps to its K, in a thread's registers. With D and A as in
// affinity.cuh, and M the mask:
//
//     K = A * M * gain at the taps that count, and zero at all others
//
// affinity.cuh weighs one tap at a time, in any precision. This has fewer instructions a tap: it
// shares the spatial terms of rows and columns, and shifts only a softmax that needs it.
//
// Positions are pixels of the guide. A site is UP x UP of them, and meets each tap once: at the
// pixel for which that tap is whole.
#pragma once
#include "../common/affinity.cuh"
#include "../common/picture_tile.cuh"

#ifndef PLANNED
constexpr int UP = 1;               // the stride of a transposed operator
constexpr Point PHASE = {0, 0, 0};  // its padding modulo UP
constexpr bool CENTERED = false;    // the call has `center`
constexpr bool SCALED = false;      // differences are divided by sigma, and not their squares' sum
#endif

constexpr bool IS_GAUSSIAN = AFFINITY == 0, IS_PRODUCT = AFFINITY == 2;
// A Gaussian softmax needs no shift if its middle tap is sure to count and to weigh 1.
constexpr bool SHIFTED = SOFTMAX && (IS_PRODUCT || UP > 1 || MASKED || CENTERED || LOGITS);
// Without a shift a Gaussian's distance may overflow, so it needs no UNIT and fewer instructions.
constexpr bool PLAIN_SQUARES = IS_GAUSSIAN && !SHIFTED;

struct TiledGuide {
  Picture<const float> neighbours, centers, mask;
  Taps<const float> logits;
  Picture<bool> output_mask;
  Parameter term, weight[2], spatial_sigma;  // as in affinity.cuh
  Field channels;                            // of one head
  Field first_output[2], outputs[2];  // where output 0 lies in the guide, and how many there are
  Field first_input[2], inputs[2];    // and inputs, which are UP apart

  // One over a channel's sigma, or the affinity's own factor.
  DEVICE float factor(Index head, int channel) const {
    if (!IS_GAUSSIAN) return ASK(factor(term[head]));
    return fast_reciprocal(term[head * Index(channels) + min(channel, int(channels) - 1)]);
  }
  // A pixel between two inputs has none, and must not be asked.
  DEVICE int output(int axis, int p) const { return p - int(first_output[axis]); }
  DEVICE int input(int axis, int p) const { return (p - int(first_input[axis])) >> UP / 2; }
  DEVICE Pixel output(Pixel p) const { return {output(0, p.y), output(1, p.x)}; }
  DEVICE Pixel input(Pixel p) const { return {input(0, p.y), input(1, p.x)}; }

  // The spatial offset of tap t of the output at p.
  DEVICE int offset(int axis, int p, int t) const {
    const int usual = (t - WINDOW[1 + axis] / 2) * DILATION[1 + axis];
    return BORDER == SHIFT ? through_border(axis, p + usual, inputs[axis]) - p : usual;
  }
};

DEVICE Pixel neighbour(Pixel p, Pixel tap) {
  return {p.y + (tap.y - WINDOW.y / 2) * DILATION.y, p.x + (tap.x - WINDOW.x / 2) * DILATION.x};
}

// For a pixel counted from a site's corner. Its other whole taps follow at steps of UP.
DEVICE Pixel first_whole_tap(Pixel own) { return {(own.y + PHASE.y) % UP, (own.x + PHASE.x) % UP}; }

DEVICE bool is_whole(Pixel own, Pixel tap) {
  return tap.y % UP == first_whole_tap(own).y && tap.x % UP == first_whole_tap(own).x;
}

struct Divisor {
  float value, gain;
};

// The whole taps of the output at p. If there is no such output, none is present.
struct OutputTaps {
  const TiledGuide& guide;
  Index item, head;
  Pixel own, p;
  // A tap's presence and its spatial term each have a part for either axis.
  bool has_row[WINDOW.y], has_column[WINDOW.x];
  float row_term[WINDOW.y], column_term[WINDOW.x];
  float parameters[2];  // of an affinity that is no exponential
  float masks[WINDOW.y][WINDOW.x], logits[WINDOW.y][WINDOW.x];

  DEVICE OutputTaps(const TiledGuide& guide, Index item, Index head, Pixel own, Pixel p)
      : guide(guide), item(item), head(head), own(own), p(p) {
    along(0, p.y, has_row, row_term);
    along(1, p.x, has_column, column_term);
    if constexpr (!EXPONENTIAL)
      UNROLL for (int i = 0; i < 2; ++i) parameters[i] = guide.weight[i][head];
    if constexpr (MASKED) load_masks();
    if constexpr (LOGITS) {
      const Pixel q = is_output() ? output() : Pixel{0, 0};
      for_each([&](int, Pixel tap) {
        logits[tap.y][tap.x] = listed(guide.logits, item, head, tap, q);
      });
    }
  }

  DEVICE Pixel output() const { return guide.output(p); }
  DEVICE Pixel input(Pixel tap) const { return guide.input(neighbour(p, tap)); }
  DEVICE bool is_output() const {
    return below(output().y, guide.outputs[0]) & below(output().x, guide.outputs[1]);
  }
  DEVICE bool is_present(Pixel tap) const { return has_row[tap.y] & has_column[tap.x]; }
  DEVICE float mask(Pixel tap) const { return MASKED ? masks[tap.y][tap.x] : 1; }
  DEVICE float logit(Pixel tap) const { return LOGITS ? logits[tap.y][tap.x] : 0; }
  DEVICE bool counts(Pixel tap) const {
    const bool is_seen = MASKED ? is_output() & (mask(tap) != 0) : is_present(tap);
    return is_seen & (logit(tap) != -infinity());
  }
  DEVICE Weight weight(float distance) const {
    return ASK(weight<FastMath>(distance, parameters));
  }

  // Calls f(t, tap). The loop's bounds must not depend on a member, or it is not unrolled in time
  // to keep this struct in registers.
  template <class F> DEVICE void for_each(F f) const {
    UNROLL for (int t = 0; t < TAP_COUNT; ++t)
      if (is_whole(own, tap_of(t))) f(t, tap_of(t));
  }

  // Replaces the sums over the guide's channels by K.
  DEVICE Divisor weigh(float* k) const {
    const float rate = PLAIN_SQUARES ? rate_of_sum<SCALED>(guide.factor(head, 0)) : RATE;
    const float lowest = -largest_finite(0.f);
    const auto exponent = [&](float sum, Pixel tap) {
      float rest = SPATIAL ? row_term[tap.y] + column_term[tap.x] : 0;
      if (LOGITS) rest = fmaf(logit(tap), -2 * RATE * UNIT * UNIT, rest);
      const float value = fmaf(sum, rate, rest);
      return SHIFTED && value < lowest ? lowest : value;
    };
    float peak = lowest, total = 0;
    if constexpr (SHIFTED) for_each([&](int t, Pixel tap) {
      k[t] = exponent(k[t], tap);
      peak = fmaxf(peak, counts(tap) ? k[t] : peak);
    });
    for_each([&](int t, Pixel tap) {
      const float power = (SHIFTED ? k[t] - peak : exponent(k[t], tap)) * (1 / (UNIT * UNIT));
      const float affinity = EXPONENTIAL ? fast_exp2(power) : weight(k[t]).value;
      k[t] = counts(tap) ? affinity * mask(tap) : 0;
      total += NORMALIZE ? k[t] : mask(tap);
    });
    if constexpr (!NORMALIZE && !MASKED) return {1, 1};

    constexpr bool MAY_BE_ZERO = MASKED || LOGITS || !EXPONENTIAL;
    const float inverse = MAY_BE_ZERO && total == 0 ? 0 : fast_reciprocal(total);
    const float gain = NORMALIZE ? inverse : inverse * present_taps();
    for_each([&](int t, Pixel tap) {
      k[t] = !NORMALIZE || counts(tap) ? k[t] * gain : 0;  // a softmax's gain may be NaN
    });
    return {total, gain};
  }

 private:
  static constexpr float RATE = GAUSSIAN_RATE;
  static constexpr float UNIT = PLAIN_SQUARES ? 1 : ASK(UNIT);

  DEVICE int present_taps() const {
    int rows = 0, columns = 0;
    const Pixel first = first_whole_tap(own);
    UNROLL for (int y = 0; y < WINDOW.y; ++y) rows += y % UP == first.y && has_row[y];
    UNROLL for (int x = 0; x < WINDOW.x; ++x) columns += x % UP == first.x && has_column[x];
    return rows * columns;
  }

  // Outside the picture M is zero, or one in a border of zeros. No load is tested, so that a
  // thread's outputs can share them.
  DEVICE void load_masks() {
    const Picture<const float>& mask = guide.mask;
    const float* first = mask.data + item * Index(mask.item);
    for_each([&](int, Pixel tap) {
      const Pixel i = through_border(mask, input(tap));
      const bool has_y = below(i.y, mask.rows), has_x = below(i.x, mask.columns);
      const Index row = (has_y ? i.y : 0) * Index(mask.row);
      const float value = first[row + (has_x ? i.x : 0) * Index(mask.column)];
      masks[tap.y][tap.x] = has_y & has_x ? value : BORDER == ZEROS;
    });
  }

  DEVICE void along(int axis, int center, bool* has, float* term) const {
    const float scale = SPATIAL ? fast_reciprocal(guide.spatial_sigma[1 + axis]) * UNIT : 0;
    UNROLL for (int t = 0; t < WINDOW[1 + axis]; ++t) {
      const int offset = guide.offset(axis, center, t);
      has[t] = below(guide.output(axis, center), guide.outputs[axis]) &
               (BORDER != ABSENT || below(guide.input(axis, center + offset), guide.inputs[axis]));
      term[t] = RATE * (offset * scale) * (offset * scale);
    }
  }
};
