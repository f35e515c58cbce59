// Pooling to a `size` with a normalised DotProduct. All outputs of a cell share their taps, so a
// block owns one head of one cell, and a warp takes its outputs 16 at a time:
//
//     K = softmax over taps of scale * center guide^T            y = K x
//
// The scores are as exact as float32, whatever x's type.
#pragma once
#include "../common/cells.cuh"
#include "fragment_matrix.cuh"

#ifndef PLANNED
constexpr int GUIDE_CHANNELS = 64, CHANNELS = 96;  // of one head
constexpr int CENTER_ACCESS = 2;  // see Outputs
constexpr int RESULT_ACCESS = 2;  // of y or its gradient
#endif

constexpr int TAP_FRAGMENTS = covering(TAP_COUNT, SIDE);
constexpr int GUIDE_FRAGMENTS = covering(GUIDE_CHANNELS, SIDE);
constexpr int CHANNEL_FRAGMENTS = covering(CHANNELS, SIDE);
// A tap's sums in backward: the guide's gradient, then that of x.
constexpr int SUM_COLUMNS = (GUIDE_FRAGMENTS + CHANNEL_FRAGMENTS) * SIDE;

// A slab is one head of one item.
struct Slabs {
  Field first, count, heads;
  CellAxis down, across;

  DEVICE int first_row(int cell) const { return down.window_start(cell, WINDOW.y, 1); }
  DEVICE int first_column(int cell) const { return across.window_start(cell, WINDOW.x, 1); }
  DEVICE Index number(Index slab, Pixel p) const {
    return (slab * Index(down.inputs) + p.y) * Index(across.inputs) + p.x;
  }
};

struct LargeCell {
  const Slabs& slabs;
  Index slab, item, head;
  Pixel first_tap, corner;
  int width, pitch, size;  // its outputs are counted in rows of `pitch`, up to `size`

  DEVICE LargeCell(const Slabs& slabs) : slabs(slabs) {
    slab = block_index();
    const int x = take(slab, slabs.across.inputs), y = take(slab, slabs.down.inputs);
    item = slab += slabs.first;
    head = take(item, slabs.heads);
    first_tap = {slabs.first_row(y), slabs.first_column(x)};
    corner = {slabs.down.first_output(y), slabs.across.first_output(x)};
    width = slabs.across.first_output(x + 1) - corner.x;
    // A row that is cut between two warps has a sector written twice, so a nearly full one is not.
    pitch = sizeof(Stored) == 2 && RESULT_ACCESS == WIDE && width == SIDE - 2 ? SIDE : width;
    size = (slabs.down.first_output(y + 1) - corner.y) * pitch;
  }

  DEVICE Pixel input(int t) const {
    const Pixel p = {first_tap.y + tap_of(t).y, first_tap.x + tap_of(t).x};
    return BORDER == SHIFT ? p : Pixel{slabs.down.source(p.y), slabs.across.source(p.x)};
  }
  DEVICE bool reads(int t) const { return t < TAP_COUNT && (input(t).y | input(t).x) >= 0; }
  DEVICE bool counts(int t) const { return BORDER == ABSENT ? reads(t) : t < TAP_COUNT; }

  // Starts to copy each tap's row from what pack_rows wrote. Other rows are zero.
  template <class T, int WIDTH>
  DEVICE void fetch(const FragmentMatrix<T, TAP_FRAGMENTS, WIDTH>& matrix, const T* packed) const {
    constexpr int PIECE = 16 / sizeof(T), PIECES = WIDTH * SIDE / PIECE;
    constexpr int SHARERS = PIECES % 4 ? 2 : 4;  // lanes that copy one row
    ROLLED for (int t = threadIdx.x / SHARERS; t < TAP_FRAGMENTS * SIDE; t += THREADS / SHARERS) {
      const int first = threadIdx.x % SHARERS * PIECE;
      const T* row = packed + (reads(t) ? slabs.number(slab, input(t)) * (WIDTH * SIDE) : 0);
      UNROLL for (int i = 0; i < PIECES; i += SHARERS)
        copy_async<16>(matrix.at(t, first) + i * PIECE, row + first + i * PIECE, reads(t));
    }
  }
};

// Sixteen outputs of a cell, as the rows of fragments whose columns are channels. An access that is
// WIDE moves a lane's four channels at once if it is CHANNELS_LAST, else its two rows, which are
// then side by side. Rows and channels beyond the last read as zero.
struct Outputs {
  static constexpr bool PAIRED = CENTER_ACCESS == WIDE || RESULT_ACCESS == WIDE;
  const LargeCell& cell;
  Pixel pixels[2];
  bool live[2];

  DEVICE Outputs(const LargeCell& cell, int first) : cell(cell) {
    UNROLL for (int h = 0; h < 2; ++h) {
      const unsigned index = first + (PAIRED ? lane() / 4 * 2 : lane() / 4 + 8 * h);
      const int y = index / cell.pitch, x = index % cell.pitch;
      pixels[h] = {cell.corner.y + y, cell.corner.x + x + PAIRED * h};
      live[h] = below(index, cell.size) & (x < cell.width);
    }
  }

  // The head's COUNT channels of a picture.
  template <class T, int ACCESS, int COUNT> struct Channels {
    T* first[2];
    Index stride;
    bool live[2];

    DEVICE Fragment load(int x) const {
      Fragment fragment;
      for_each_packet(x, [&](auto packet, T* place, bool held, int h, int i) {
        using Values = decltype(packet);
        if constexpr (sizeof(Values) == sizeof(T)) packet[0] = held ? *place : packet[0];
        else if (held) packet = load_global<Values>(place);
        UNROLL for (int e = 0; e < LENGTH; ++e)
          fragment(h + e * IN_ROWS, i + e * !IN_ROWS) = widen(packet[e]);
      });
      return fragment;
    }

    DEVICE void store(int x, const Fragment& fragment) const {
      for_each_packet(x, [&](auto packet, T* place, bool held, int h, int i) {
        UNROLL for (int e = 0; e < LENGTH; ++e)
          narrow(fragment(h + e * IN_ROWS, i + e * !IN_ROWS), packet[e]);
        if (!held) return;
        if constexpr (sizeof(packet) == 4 && LENGTH == 2)
          store_global(place, *reinterpret_cast<Word*>(&packet));
        else
          store_global(place, packet);
      });
    }

    static constexpr bool IN_ROWS = ACCESS == WIDE;
    static constexpr int LENGTH = IN_ROWS ? 2 : ACCESS & WIDE ? 4 : 1;

    template <class F> DEVICE void for_each_packet(int x, F f) const {
      EACH_ENTRY(h, i) {
        if (IN_ROWS ? h : i % LENGTH) continue;
        const int channel = x * SIDE + i;
        const bool held = live[h] & (COUNT % SIDE == 0 || channel + lane() % 4 * 4 < COUNT);
        T* place = first[h] + channel * (LENGTH == 4 ? 1 : stride);
        f(Packet<typename Mutable<T>::Type, LENGTH>{}, place, held, h, i);
      }
    }
  };

  template <int ACCESS, int COUNT, class T>
  DEVICE Channels<T, ACCESS, COUNT> in(const Picture<T>& picture) const {
    // In an Index, and not as a pointer, so that it takes one register from turn to turn.
    const Index head = cell.item * Index(picture.item) + cell.head * COUNT * Index(picture.channel);
    const auto first = [&](int h) {
      if (!live[h]) return picture.data;
      return picture.data + (head + lane() % 4 * 4 * Index(picture.channel) +
                             pixels[h].y * Index(picture.row) +
                             pixels[h].x * Index(picture.column));
    };
    return {{first(0), first(1)}, Index(picture.channel), {live[0], live[1]}};
  }
};

using GuideRows = FragmentMatrix<float, TAP_FRAGMENTS, GUIDE_FRAGMENTS>;
using InputRows = FragmentMatrix<Stored, TAP_FRAGMENTS, CHANNEL_FRAGMENTS>;

// sums[output, tap] += the output's line . the tap's channels in column x of the matrix
template <class P, class Matrix>
DEVICE void match(Fragment (&sums)[TAP_FRAGMENTS], const Factor<P>& lines, const Matrix& matrix,
                  int x) {
  UNROLL for (int y = 0; y < TAP_FRAGMENTS; ++y) {
    const int taps = min(TAP_COUNT - y * SIDE, SIDE);
    add_product(sums[y], lines, matrix.template rows<P>(y, x, taps), taps);
  }
}

// Calls f(y, i) for a lane's entries of one row of K, but for those that no lane has a tap at.
template <class F> DEVICE void for_each_entry(F f) {
  UNROLL for (int y = 0; y < TAP_FRAGMENTS; ++y)
    UNROLL for (int i = 0; i < 4; ++i)
      if (y * SIDE + i / 2 * 8 + i % 2 < TAP_COUNT) f(y, i);
}

DEVICE float row_total(float value) {
  value += shuffle_xor(value, 1);
  return value + shuffle_xor(value, 2);
}

// From products to K, which is zero at taps that do not count.
DEVICE void softmax(Fragment (&k)[TAP_FRAGMENTS], const LargeCell& cell, float scale) {
  UNROLL for (int h = 0; h < 2; ++h) {
    float peak = -infinity(), total = 0;
    for_each_entry([&](int y, int i) {
      const bool is_sure = BORDER != ABSENT && (y + 1) * SIDE <= TAP_COUNT;
      const bool counts = is_sure || cell.counts(y * SIDE + Fragment::row_of(i));
      k[y](h, i) = counts ? k[y](h, i) * scale : -infinity();
      peak = fmaxf(peak, k[y](h, i));
    });
    peak = fmaxf(peak, shuffle_xor(peak, 1));
    peak = fmaxf(peak, shuffle_xor(peak, 2));
    if (peak > INFINITE_SCORE) peak = __uint_as_float(0x7fc00000);  // NaN
    for_each_entry([&](int y, int i) {
      total += k[y](h, i) = fast_exp2((k[y](h, i) - peak) * LOG2_E);
    });
    const float gain = fast_reciprocal(row_total(total));
    for_each_entry([&](int y, int i) { k[y](h, i) *= gain; });
  }
}
