// The Gaussian's gradients in one pass, from the slopes E = K * grad_K (less K times their sum, if
// normalised). A pair of pixels p and p + u meets twice, once with each as the center:
//
//     S[u,p]             = E[u,p] + E[-u,p+u]                e = guide[c,p+u] - guide[c,p]
//     grad_guide[c,p]    = sum(u) S e / sigma^2
//     grad_sigma[c]      = sum(u,p) S e^2 / (2 sigma^3)
//     grad_spatial_sigma = sum(u,p) E u^2 / spatial_sigma^3
//
// The thread that owns p writes all its channels, and each warp its share of the two sums.
#include "../include/gaussian_tile.cuh"

#ifndef PLANNED
constexpr int THREAD_CELLS = 4;
constexpr int SHARED_BYTES = 23680;
constexpr bool BY_INPUT = false;     // a slope lies at its tap's input, and not its output's cell
constexpr bool WIDE_RESULT = false;  // a cell of the patch is 16 aligned bytes of grad_guide too
constexpr bool GRAD_SIGMA = false;
#endif

using Tile = GaussianTile<THREAD_CELLS>;
constexpr int PIXELS = Tile::OWN_ROWS * UP;
constexpr int CELL = Tile::Patch::CELL;

DEVICE Pixel own_pixel(int i) { return {i / UP, i % UP}; }
DEVICE bool is_neighbour(Pixel own) { return is_whole(own, {WINDOW.y / 2, WINDOW.x / 2}); }

// Where a slope lies along one axis, with a mask that is zero if its tap is absent. Taps share
// these, so a load then needs no test of its own.
struct Lookup {
  int place;
  Word mask;

  DEVICE Lookup(const GaussianGuide& guide, int axis, int center, int source) {
    const int q = center - int(guide.first_output[axis]);
    const int i = (source - int(guide.first_input[axis])) >> UP / 2;
    mask = all_bits_if_below(q, guide.outputs[axis]) & all_bits_if_below(i, guide.inputs[axis]);
    place = BY_INPUT ? i & all_bits_if_below(i, guide.inputs[axis])
                     : q >> UP / 2 & all_bits_if_below(q, guide.outputs[axis]);
  }

  // In arithmetic, since there are too few predicates to keep them all.
  static DEVICE Word all_bits_if_below(int index, Field count) {
    return (~index & (index - int(count))) >> 31;
  }
};

// E of tap t of the output at `center`, for which it must be whole.
DEVICE float slope_at(const TapPlanes<const Stored>& slopes, const GaussianGuide& guide, Index n,
                      int t, Pixel center) {
  const Pixel source = neighbour(center, tap_of(t));
  const Lookup y(guide, 0, center.y, source.y), x(guide, 1, center.x, source.x);
  Loaded<Stored> slope;
  slope.load(&slopes(n, t, {y.place, x.place}));
  return __uint_as_float(__float_as_uint(widen(slope.get())) & y.mask & x.mask);
}

struct Sums {
  float pull[PIXELS][CELL], stretch[CELL];
};

// If CAREFUL, a difference that has no weight adds nothing, even if it is not finite.
template <int N, bool CAREFUL>
DEVICE Sums sum_pairs(const Tile& tile, const Tile::Patch& patch, int plane,
                      const float (&s)[PIXELS][TAP_COUNT], const float* scale) {
  Sums sums = {};
  tile.for_each_difference<N>(patch, plane, [&](Pixel own, Pixel tap, int c, float e) {
    if (!is_whole(own, tap) && !is_neighbour(own)) return;
    const int i = own.y * UP + own.x;
    const float weight = s[i][tap.y * WINDOW.x + tap.x];
    if (CAREFUL && weight == 0) e = 0;
    sums.pull[i][c] = fmaf(weight, e, sums.pull[i][c]);
    if (GRAD_SIGMA) sums.stretch[c] = fmaf(weight * e, e * scale[c], sums.stretch[c]);
  });
  return sums;
}

RESIDENT_KERNEL(2) adapt_tiled_grad(Tiles tiles, GaussianGuide guide,
                                    TapPlanes<const Stored> slopes, Picture<float> grad_guide,
                                    Partials grad_sigma, Partials grad_spatial_sigma) {
  static_assert(Tile::BYTES == SHARED_BYTES);
  const Place place(tiles, Tile::CELL_ROWS, DILATION.y);
  const Index n = place.item;
  const Tile tile{guide, n, {place.corner.y * UP, place.corner.x * UP}};

  float s[PIXELS][TAP_COUNT], spread[2] = {};
  UNROLL for (int i = 0; i < PIXELS; ++i)
    UNROLL for (int t = 0; t < TAP_COUNT; ++t) {
      const Pixel own = own_pixel(i), p = tile.pixel(own), tap = tap_of(t), u = tap_offset(tap);
      s[i][t] = 0;
      if (is_whole(own, tap)) {
        s[i][t] = slope_at(slopes, guide, n, t, p);
        if (SPATIAL) spread[0] += s[i][t] * (u.y * u.y), spread[1] += s[i][t] * (u.x * u.x);
      }
      if (is_neighbour(own))
        s[i][t] += slope_at(slopes, guide, n, TAP_COUNT - 1 - t, neighbour(p, tap));
    }
  if (SPATIAL) UNROLL for (int axis = 0; axis < 2; ++axis) {
    const float scale = fast_reciprocal(guide.spatial_sigma[1 + axis]);
    grad_spatial_sigma.put(block_index(), axis, spread[axis] * scale * scale * scale);
  }
  if (!grad_guide.data && !GRAD_SIGMA) return;

  using Writer = ColumnWriter<float, Tile::OWN_ROWS, DILATION.y, WIDE_RESULT>;
  const Writer writers[] = {{grad_guide, n, 0, tile.pixel({0, 0})},
                            {grad_guide, n, 0, tile.pixel({0, 1})}};
  tile.for_each_plane(shared_memory(), [&](const Tile::Patch& patch, int plane, int channel) {
    float scale[CELL];
    UNROLL for (int c = 0; c < CELL; ++c) scale[c] = guide.inverse_sigma(SCALED ? channel + c : 0);
    Sums sums = sum_pairs<CELL, false>(tile, patch, plane, s, scale);

    float check = 0;
    UNROLL for (int i = 0; i < PIXELS * CELL; ++i) check += sums.pull[i / CELL][i % CELL];
    if (!is_finite(check)) ROLLED for (int redone = 0; redone < CELL; ++redone) {
      const float its_scale = guide.inverse_sigma(channel + redone);
      const Sums one = sum_pairs<1, true>(tile, patch, plane + redone, s, &its_scale);
      UNROLL for (int c = 0; c < CELL; ++c) {
        if (c != redone) continue;
        UNROLL for (int i = 0; i < PIXELS; ++i) sums.pull[i][c] = one.pull[i][0];
        sums.stretch[c] = one.stretch[0];
      }
    }

    const int count = int(guide.channels) - channel;
    if (GRAD_SIGMA) UNROLL for (int c = 0; c < CELL; ++c)
      if (c < count)
        grad_sigma.put(block_index(), channel + c, sums.stretch[c] * scale[c] * scale[c] / 2);
    UNROLL for (int x = 0; x < UP; ++x) {
      Packet<float, CELL> values[Tile::OWN_ROWS];
      UNROLL for (int y = 0; y < Tile::OWN_ROWS; ++y)
        UNROLL for (int c = 0; c < CELL; ++c)
          values[y][c] = sums.pull[y * UP + x][c] * scale[c] * scale[c];
      writers[x].put(channel, count, values);
    }
  });
}
