// One head of the guide, streamed past a tile, and the distances that it gives, in registers:
//
//     D[t,q] = sum over the head's channels of term(neighbour, center)       see affinity.cuh
//
// A thread owns a few sites of one column. It loads each neighbour once for all of them. In a wide
// window its registers hold only one site's taps. Then two threads, one above the other, are
// PAIRED: each takes half the tap columns of both their sites, and then they exchange their sums.
#pragma once
#include "../common/picture_patch.cuh"
#include "output_taps.cuh"

#ifndef PLANNED
constexpr int GUIDE_ACCESS = 0;      // see picture.cuh; that of `center` too
constexpr int GUIDE_DEPTH = 4;       // channels in a step of the ring
constexpr int GUIDE_PITCH = 38;      // of its patches
constexpr bool OUTPUT_MASK = false;  // it is wanted
#endif

// A thread has SITES sites, and `own` counts its pixels from its first. They are centers with
// neighbours around them or, if SWAPPED, neighbours with centers around them.
template <int SITES, bool SWAPPED = false> struct GuideTile {
  static constexpr int SITE_ROWS = STRIPS * SITES;
  static constexpr int STRIP_ROWS = SITES * UP;
  using Patch = PicturePatch<float, GUIDE_ACCESS, GUIDE_DEPTH, SITE_ROWS * UP + WINDOW.y - 1,
                             TILE_WIDTH * UP + (WINDOW.x - 1) * TAP_COLUMNS, GUIDE_PITCH>;
  using OwnPatch = PicturePatch<float, GUIDE_ACCESS, GUIDE_DEPTH, SITE_ROWS * UP, TILE_WIDTH * UP>;
  static constexpr int PLANE_DEPTH = Patch::PLANE_DEPTH;
  static constexpr int BUFFER_BYTES = Patch::BYTES + CENTERED * OwnPatch::BYTES;
  static constexpr int BYTES = 2 * BUFFER_BYTES;
  static constexpr bool PAIRED = TAP_COUNT > 100 && STRIP_ROWS == 1 && TILE_WIDTH < WARP;
  // The rows and the tap columns that a thread takes. Both of a pair have the middle column.
  static constexpr int ROWS = PAIRED ? 2 : STRIP_ROWS;
  static constexpr int COLUMNS = PAIRED ? WINDOW.x / 2 + 1 : WINDOW.x;

  static DEVICE bool is_second() { return PAIRED && strip() % 2; }
  static DEVICE int first_tap_column() { return is_second() * (WINDOW.x / 2); }
  // Whether the thread has nothing to do. PAIRED threads exchange as a whole warp.
  static DEVICE bool is_below(const TilePlace& place) {
    return (PAIRED ? warp() * (WARP / TILE_WIDTH) : strip() * SITES) >= place.rows_left;
  }
  // Given a value for each site of the pair, the other thread's for this one's site.
  static DEVICE float exchange(float first, float second) {
    return shuffle_xor(is_second() ? first : second, TILE_WIDTH);
  }

  const TiledGuide& guide;
  Index item, head;
  Pixel corner;  // the tile's first pixel, in the guide
  bool is_idle;  // the thread's strip lies below the picture

  // The tile of outputs at this place.
  static DEVICE GuideTile of(const TiledGuide& guide, const TilePlace& place, Index head) {
    const Pixel corner = {int(guide.first_output[0]) + place.corner.y * UP,
                          int(guide.first_output[1]) + place.corner.x * UP};
    return {guide, place.item, head, corner, is_below(place)};
  }

  DEVICE Pixel pixel(Pixel own) const {
    return {corner.y + (strip() * STRIP_ROWS + own.y) * DILATION.y,
            corner.x + own_column() * UP + own.x};
  }

  // Calls f(buffer, plane, channel) for every PLANE_DEPTH channels of the head, which are at
  // `plane` in the buffer. Any beyond the last are zero. Only if READS_OWN may f use own values.
  template <bool READS_OWN = true, class F> DEVICE void for_each_plane(char* memory, F f) const {
    auto ring = start_ring<2, GUIDE_DEPTH>(guide.channels, [&](int buffer, int first, int count) {
      const Patch patch{memory + buffer * BUFFER_BYTES};
      const OwnPatch own{patch.memory + Patch::BYTES};
      const Index channel = head * Index(guide.channels) + first;
      const Pixel start = neighbour(corner, {0, 0});
      if constexpr (SWAPPED) {
        patch.fetch(guide.centers, item, channel, count, guide.output(start));
        if constexpr (READS_OWN) own.fetch_inputs(guide.neighbours, item, channel, count, corner);
      } else {
        patch.fetch_inputs(guide.neighbours, item, channel, count, start);
        if constexpr (CENTERED && READS_OWN)
          own.fetch(guide.centers, item, channel, count, guide.output(corner));
      }
    });
    ring.run([&](int buffer, int first, int count) {
      if (is_idle) return;
      ROLLED for (int plane = 0; plane * PLANE_DEPTH < count; ++plane)
        f(memory + buffer * BUFFER_BYTES, plane * PLANE_DEPTH, first + plane * PLANE_DEPTH);
    });
  }

  // N channels of one of the pixels that the thread takes.
  template <int N> DEVICE Packet<float, N> own_values(char* buffer, int plane, Pixel own) const {
    if constexpr (CENTERED) return load<N>(OwnPatch{buffer + Patch::BYTES}, plane, own.y, own.x);
    return load<N>(Patch{buffer}, plane, own.y + WINDOW.y / 2, own.x + WINDOW.x / 2 * TAP_COLUMNS);
  }

  // Calls f(own, tap, c, the value at the tap, the own value) for N channels, with the taps counted
  // from `first_tap_column`. Each value is loaded once, and not at all if f ignores it.
  template <int N, class F> DEVICE void for_each_pair(char* buffer, int plane, F f) const {
    Packet<float, N> owns[ROWS * UP];
    UNROLL for (int i = 0; i < ROWS * UP; ++i)
      owns[i] = own_values<N>(buffer, plane, {i / UP, i % UP});
    UNROLL for (int row = 0; row < ROWS + WINDOW.y - 1; ++row)
      UNROLL for (int column = 0; column < UP + COLUMNS - 1; ++column) {
        const int offset = (first_tap_column() + column) * TAP_COLUMNS;
        const Packet<float, N> values = load<N>(Patch{buffer}, plane, row, offset);
        UNROLL for (int i = 0; i < ROWS * UP; ++i) {
          const Pixel own = {i / UP, i % UP}, tap = {row - own.y, column - own.x};
          if (!below(tap.y, WINDOW.y) || !below(tap.x, COLUMNS)) continue;
          UNROLL for (int c = 0; c < N; ++c) f(own, tap, c, values[c], owns[i][c]);
        }
      }
  }

  // Calls f(site, its OutputTaps) for the thread's pixels, from number I on.
  template <int I = 0, class F> DEVICE void for_each_output(F f) const {
    constexpr Pixel OWN = {I / UP, I % UP};
    f(OWN.y / UP, OutputTaps(guide, item, head, OWN, pixel(OWN)));
    if constexpr (I + 1 < STRIP_ROWS * UP) for_each_output<I + 1>(f);
  }

  // Fills `sums` with D. Other warps may still be reading `memory` when it returns.
  DEVICE void measure(char* memory, float (&sums)[SITES][TAP_COUNT]) const {
    if constexpr (PAIRED) {
      float halves[2][WINDOW.y * COLUMNS];
      add_terms(memory, halves);
      UNROLL for (int t = 0; t < WINDOW.y * COLUMNS; ++t) {
        const float other = exchange(halves[0][t], halves[1][t]);
        float* left = &sums[0][t / COLUMNS * WINDOW.x + t % COLUMNS];
        left[0] = is_second() ? other : halves[0][t];
        left[WINDOW.x / 2] = is_second() ? halves[1][t] : other;
      }
    } else {
      add_terms(memory, sums);
    }
  }

  // The same, with K. One of the blocks that have this tile `is_first`, and writes the output mask.
  DEVICE void adapt(char* memory, float (&k)[SITES][TAP_COUNT], bool is_first) const {
    measure(memory, k);
    for_each_output([&](int site, const OutputTaps& taps) {
      const Divisor divisor = taps.weigh(k[site]);
      if (OUTPUT_MASK && is_first && taps.is_output())
        *guide.output_mask.at(item, 0, taps.output()) = divisor.value != 0;
    });
  }

 private:
  DEVICE void add_terms(char* memory, float (&sums)[ROWS / UP][WINDOW.y * COLUMNS]) const {
    UNROLL for (int i = 0; i < ROWS / UP; ++i)
      UNROLL for (int t = 0; t < WINDOW.y * COLUMNS; ++t) sums[i][t] = 0;
    const float head_factor = IS_GAUSSIAN ? 1 : guide.factor(head, 0);
    for_each_plane(memory, [&](char* buffer, int plane, int channel) {
      constexpr bool BY_CHANNEL = IS_GAUSSIAN && (SCALED || SHIFTED);
      float factor[PLANE_DEPTH];
      UNROLL for (int c = 0; c < PLANE_DEPTH; ++c)
        factor[c] = BY_CHANNEL ? guide.factor(head, channel + c) : head_factor;
      for_each_pair<PLANE_DEPTH>(buffer, plane, [&](Pixel own, Pixel tap, int c, float f, float z) {
        if (!is_whole(own, tap)) return;
        float& sum = sums[own.y / UP][tap.y * COLUMNS + tap.x];
        if (PLAIN_SQUARES) sum = add_difference<SCALED>(sum, f - z, factor[c]);
        else sum = ASK(add_term(sum, f, z, factor[c]));
      });
    });
  }

  template <int N, class P>
  static DEVICE Packet<float, N> load(const P& patch, int plane, int row, int column) {
    const int top = strip() * STRIP_ROWS - is_second(), left = own_column() * UP;
    return patch.template channels<N>(plane, top + row, left + column);
  }
};
