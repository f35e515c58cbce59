// The gradient of a picture that K is made from, given the slopes E of adapt_tiled_slopes.cu. A
// pixel p meets the pixel p + u in two roles: as the center of tap u, and as the neighbour in that
// pixel's tap -u. With z at p and f at p + u:
//
//     S[u,p]             = E[u,p] if AS_CENTER, plus E[-u,p+u] if AS_NEIGHBOUR
//     grad[c,p]          = sum(u) S * (f - z) / sigma^2      of a DotProduct: sum(u) S f * scale
//     grad_sigma[c]      = sum(u,p) E * (f - z)^2 / sigma^3
//     grad_scale         = sum(c,u,p) E f z
//     grad_spatial_sigma = sum(u,p) E u^2 / spatial_sigma^3
//
// A guide has both roles in one pass, and beside `center` each has one. The thread that owns p
// writes all its channels, and each warp its share of the parameters' gradients.
#include "guide_tile.cuh"

#ifndef PLANNED
constexpr int THREAD_SITES = 4;
constexpr int SHARED_BYTES = 23680;
constexpr bool AS_CENTER = true, AS_NEIGHBOUR = true;
constexpr bool BY_INPUT = false;     // a slope lies at its tap's input, and not at its site
constexpr bool WIDE_RESULT = false;  // a vector of the patch is 16 aligned bytes of the result too
constexpr bool GRAD_TERM = false;    // that of sigma or scale is wanted
#endif

using Tile = GuideTile<THREAD_SITES, !AS_CENTER>;
constexpr int PIXELS = Tile::ROWS * UP, TAPS = WINDOW.y * Tile::COLUMNS;  // that a thread takes
constexpr int PLANE_DEPTH = Tile::PLANE_DEPTH;
// An asymmetric affinity sees f - z in one role if it is positive, and else in the other.
constexpr int SIDES = ASYMMETRIC ? 2 : 1;
constexpr float PAIR_SHARE = AS_NEIGHBOUR ? 0.5f : 1;  // S counts each E twice

DEVICE bool is_neighbour(Pixel own) {
  return AS_NEIGHBOUR && is_whole(own, {WINDOW.y / 2, WINDOW.x / 2});
}

// In arithmetic, since there are too few predicates to keep them all.
DEVICE Word all_bits_if_below(int index, Field count) {
  return (~index & (index - int(count))) >> 31;
}

// Along one axis, where the slope between a pixel and each of those around it lies, and a mask that
// is zero if that tap is absent. So a load needs no test of its own.
template <int AXIS, int COUNT> struct Lookups {
  Index offsets[COUNT];
  Word masks[COUNT];

  // For the taps from `first`. The first of PAIRED threads has the column that both take.
  DEVICE Lookups(const TiledGuide& guide, int p, int first, bool is_center, Field tap_stride,
                 Field stride) {
    constexpr int SIZE = AXIS ? WINDOW.x : WINDOW.y;
    UNROLL for (int j = 0; j < COUNT; ++j) {
      const int t = first + j, other = p + (t - SIZE / 2) * DILATION[1 + AXIS];
      const int q = guide.output(AXIS, is_center ? p : other);
      const int i = guide.input(AXIS, is_center ? other : p);
      const Word has_q = all_bits_if_below(q, guide.outputs[AXIS]);
      const Word has_i = BORDER == ABSENT ? all_bits_if_below(i, guide.inputs[AXIS]) : ~0u;
      const int place = BY_INPUT ? i & has_i : q >> UP / 2 & has_q;
      const int tap = listed_tap<PRIVATE_STACKS>(AXIS, is_center ? t : SIZE - 1 - t, place,
                                                 guide.outputs[AXIS]);
      offsets[j] = tap * Index(tap_stride) + place * Index(stride);
      masks[j] = j == 0 && first > 0 ? 0 : has_q & has_i;
    }
  }
};

template <class T> DEVICE float load_widened(const T* address) {
  if constexpr (sizeof(T) == 4) return load_global<float>(address);
  Loaded<T> value;
  value.load(address);
  return widen(value.get());
}

// Calls f(t, E) for each whole tap between the thread's pixel `own`, at p, and the pixel t around
// it, with the first as the tap's center or else as its neighbour.
template <class F>
DEVICE void for_each_slope(const Taps<const Stored>& slopes, const Tile& tile, Pixel own, Pixel p,
                           bool is_center, F f) {
  const Pixel first = is_center ? first_whole_tap(own) : Pixel{0, 0};
  const Lookups<0, WINDOW.y> rows(tile.guide, p.y, 0, is_center, slopes.tap_row, slopes.row);
  const Lookups<1, Tile::COLUMNS> columns(tile.guide, p.x, Tile::first_tap_column(), is_center,
                                          slopes.tap_column, slopes.column);
  const Stored* head = &slopes(tile.item, tile.head, {0, 0}, {0, 0});
  const int step = is_center ? UP : 1;
  UNROLL for (int y = first.y; y < WINDOW.y; y += step)
    UNROLL for (int x = first.x; x < Tile::COLUMNS; x += step) {
      const Stored* slope = plus(plus(head, rows.offsets[y]), columns.offsets[x]);
      const Word bits = __float_as_uint(load_widened(slope)) & rows.masks[y] & columns.masks[x];
      f(y * Tile::COLUMNS + x, __uint_as_float(bits));
    }
}

struct Sums {
  float pull[PIXELS][PLANE_DEPTH], stretch[PLANE_DEPTH];  // for the picture, and for sigma
};

// If CAREFUL, a value that has no weight adds nothing, even if it is not finite.
template <int N, bool CAREFUL>
DEVICE Sums sum_pairs(const Tile& tile, char* buffer, int plane,
                      const float (&s)[SIDES][PIXELS][TAPS], const float* scale) {
  Sums sums = {};
  tile.for_each_pair<N>(buffer, plane, [&](Pixel own, Pixel tap, int c, float f, float z) {
    const int i = own.y * UP + own.x;
    const bool has_role[] = {AS_CENTER && is_whole(own, tap), is_neighbour(own)};
    UNROLL for (int side = 0; side < SIDES; ++side) {
      if (ASYMMETRIC ? !has_role[side] : !has_role[0] && !has_role[1]) continue;
      const float weight = s[side][i][tap.y * Tile::COLUMNS + tap.x];
      float e = IS_PRODUCT ? f : f - z;
      if ((ASYMMETRIC && (side ? e > 0 : e < 0)) || (CAREFUL && weight == 0)) e = 0;
      sums.pull[i][c] = fmaf(weight, e, sums.pull[i][c]);
      if (GRAD_TERM && IS_GAUSSIAN)
        sums.stretch[c] = fmaf(weight * e, e * scale[c], sums.stretch[c]);
    }
  });
  return sums;
}

// `first_row` and `first_column` say where the result starts, in the guide.
RESIDENT_KERNEL(2) adapt_tiled_grad(Tiles tiles, TiledGuide guide, Taps<const Stored> slopes,
                                    Field first_row, Field first_column, Picture<float> result,
                                    ParameterGradients grad_parameters) {
  static_assert(Tile::BYTES == SHARED_BYTES);
  const TilePlace place(tiles, Tile::SITE_ROWS);
  const Index n = place.item, head = place.share, first_channel = head * Index(guide.channels);
  const Pixel corner = {int(first_row) + place.corner.y * UP,
                        int(first_column) + place.corner.x * UP};
  const bool is_below = Tile::is_below(place);
  const Tile tile{guide, n, head, corner, is_below && !GRAD_TERM};

  float s[SIDES][PIXELS][TAPS] = {}, spread[2] = {};
  if (!is_below) UNROLL for (int i = 0; i < PIXELS; ++i) {
    const Pixel own = {i / UP, i % UP}, p = tile.pixel({own.y - Tile::is_second(), own.x});
    if (AS_CENTER) for_each_slope(slopes, tile, own, p, true, [&](int t, float slope) {
      s[0][i][t] = slope;
      const float y = guide.offset(0, p.y, t / Tile::COLUMNS);
      const float x = guide.offset(1, p.x, t % Tile::COLUMNS + Tile::first_tap_column());
      if (SPATIAL) spread[0] += slope * (y * y), spread[1] += slope * (x * x);
    });
    if (is_neighbour(own)) for_each_slope(slopes, tile, own, p, false, [&](int t, float slope) {
      s[SIDES - 1][i][t] += slope;
    });
  }
  if (SPATIAL && AS_CENTER) UNROLL for (int axis = 0; axis < 3; ++axis) {
    const float scale = axis ? fast_reciprocal(guide.spatial_sigma[axis]) : 0;
    const float share = axis ? spread[axis - 1] * scale * scale * scale : 0;
    grad_parameters.spatial_sigma.put(place.number, head * 3 + axis, share);
  }
  if (!result.data && !GRAD_TERM) return;

  const auto writer = [&](int x) {
    const Pixel p = tile.pixel({0, x});
    return ColumnWriter<float, Tile::STRIP_ROWS, WIDE_RESULT>(
        result, n, first_channel, {p.y - int(first_row), p.x - int(first_column)});
  };
  const decltype(writer(0)) writers[] = {writer(0), writer(1)};
  const float head_scale = IS_PRODUCT ? guide.term[head] : 1;
  float by_scale = 0;
  constexpr bool READS_OWN = !IS_PRODUCT || GRAD_TERM;
  tile.for_each_plane<READS_OWN>(shared_memory(), [&](char* buffer, int plane, int channel) {
    float scale[PLANE_DEPTH];
    UNROLL for (int c = 0; c < PLANE_DEPTH; ++c)
      scale[c] = IS_GAUSSIAN ? guide.factor(head, SCALED ? channel + c : 0) : 1;
    Sums sums = sum_pairs<PLANE_DEPTH, false>(tile, buffer, plane, s, scale);

    float check = 0;
    UNROLL for (int i = 0; i < PIXELS; ++i)
      UNROLL for (int c = 0; c < PLANE_DEPTH; ++c) check += sums.pull[i][c];
    if (!is_finite(check)) ROLLED for (int redone = 0; redone < PLANE_DEPTH; ++redone) {
      const float its_scale = guide.factor(head, channel + redone);
      // Loaded again: the values of the first attempt must not be kept for this one.
      const Sums one = sum_pairs<1, true>(tile, pinned(buffer), plane + redone, s, &its_scale);
      UNROLL for (int c = 0; c < PLANE_DEPTH; ++c) {
        if (c != redone) continue;
        UNROLL for (int i = 0; i < PIXELS; ++i) sums.pull[i][c] = one.pull[i][0];
        sums.stretch[c] = one.stretch[0];
      }
    }

    const int count = int(guide.channels) - channel;
    if (GRAD_TERM && IS_GAUSSIAN) UNROLL for (int c = 0; c < PLANE_DEPTH; ++c) {
      const float share = sums.stretch[c] * scale[c] * scale[c] * PAIR_SHARE;
      if (c < count) grad_parameters.term.put(place.number, first_channel + channel + c, share);
    }
    if (GRAD_TERM && IS_PRODUCT) UNROLL for (int i = 0; i < PIXELS; ++i) {
      const auto own = tile.own_values<PLANE_DEPTH>(buffer, plane, {i / UP, i % UP});
      UNROLL for (int c = 0; c < PLANE_DEPTH; ++c)
        by_scale += sums.pull[i][c] * if_weighted(sums.pull[i][c], own[c]);
    }
    if (Tile::PAIRED) UNROLL for (int c = 0; c < PLANE_DEPTH; ++c) {
      const float first = sums.pull[0][c], second = sums.pull[PIXELS - 1][c];
      sums.pull[0][c] = (Tile::is_second() ? second : first) + Tile::exchange(first, second);
    }
    UNROLL for (int x = 0; x < UP; ++x) {
      Packet<float, PLANE_DEPTH> values[Tile::STRIP_ROWS];
      UNROLL for (int y = 0; y < Tile::STRIP_ROWS; ++y)
        UNROLL for (int c = 0; c < PLANE_DEPTH; ++c)
          values[y][c] = sums.pull[y * UP + x][c] * scale[c] * scale[c] * head_scale;
      writers[x].put(channel, count, values);
    }
  });
  if (GRAD_TERM && IS_PRODUCT) grad_parameters.term.put(place.number, head, by_scale * PAIR_SHARE);
}
