// One number for each tap and each of a block's sites, in shared memory: K, or its gradient.
//
// It lies as [tap][four rows][column][row of the four], so that one load gives a lane the K of its
// site in four rows. Where threads work on it alone, each has OWN_ROWS rows of one column.
#pragma once
#include "fragments.cuh"

#ifndef PLANNED
constexpr int WARP_FRAGMENTS = 4;  // of the channels that the kernel writes
constexpr int CHANNEL_WARPS = 1;   // how many warps share out a part of those
constexpr bool IS_GIVEN = false;   // K and its gradient are the stage's own arrays
#endif

constexpr int PART = CHANNEL_WARPS * WARP_FRAGMENTS * FRAGMENT_CHANNELS;
constexpr int PACKED_ROWS = 4;
constexpr int OWN_ROWS = BLOCK_ROWS * BLOCK_COLUMNS / THREADS;
static_assert(OWN_ROWS * THREADS == BLOCK_ROWS * BLOCK_COLUMNS && PACKED_ROWS % OWN_ROWS == 0);

DEVICE int own_row() { return threadIdx.x / BLOCK_COLUMNS * OWN_ROWS; }
DEVICE int own_column() { return threadIdx.x % BLOCK_COLUMNS; }

// Which strips of sites a warp has, one in each of ROWS rows, and which channels of a part.
template <int ROWS> struct WarpStrips {
  static constexpr int ACROSS = BLOCK_COLUMNS / STRIP, DOWN = BLOCK_ROWS / ROWS;
  static_assert(WARPS == ACROSS * DOWN * CHANNEL_WARPS);
  const int row = warp() / ACROSS % DOWN * ROWS, column = warp() % ACROSS * STRIP;
  const int channel_warp = CHANNEL_WARPS > 1 ? warp() / (ACROSS * DOWN) : 0;

  // Calls f(column phase, row, place) with this lane's place in each of its strips of a patch P.
  template <class P, class F> DEVICE void for_each_strip(char* patch, F f) const {
    patch += channel_warp * WARP_FRAGMENTS * FRAGMENT_VECTORS * P::PLANE;
    patch = Sums<WARP_FRAGMENTS>::lane_in<P>(patch + P::offset(row, column));
    UNROLL for (int p = 0; p < P::FACTOR; ++p)
      UNROLL for (int r = 0; r < ROWS; ++r) f(p, r, patch + P::offset(r, 0, 0, p));
  }
  template <class P> DEVICE void store(const Sums<WARP_FRAGMENTS> (*sums)[ROWS], char* to) const {
    for_each_strip<P>(to, [&](int p, int r, char* place) { sums[p][r].template store<P>(place); });
  }
};

// Some rows of one column, in registers.
template <class T, int ROWS> struct Column {
  static constexpr int WORDS = covering(ROWS * sizeof(T), sizeof(Word));
  Packet<Word, WORDS> words;

  // From each value's bits, in a word of its own.
  static DEVICE Column of(const Word (&bits)[ROWS]) {
    Column column;
    UNROLL for (int w = 0; w < WORDS; ++w)
      column.words[w] = WORDS == ROWS ? bits[w] : gather_halves(bits[2 * w], bits[2 * w + 1], 0);
    return column;
  }
  static DEVICE Column of(const float (&values)[ROWS]) {
    Column column;
    UNROLL for (int w = 0; w < WORDS; ++w) {
      if constexpr (sizeof(T) == 4) column.words[w] = __float_as_uint(values[w]);
      else column.words[w] = pack_pair<T>(values[2 * w], ROWS > 1 ? values[2 * w + 1] : 0);
    }
    return column;
  }
  DEVICE float operator[](int row) const { return value_in<T>(words.part, row); }
  // As `scaled` takes it.
  DEVICE Word factor(int row) const {
    return sizeof(T) == 4 ? words[row] : repeat_half(words[row / 2], row % 2);
  }
};

// The tile as one thread sees it, from some tap, row and column on.
template <class T> struct TapTile {
  static constexpr int TAP_BYTES = BLOCK_ROWS * BLOCK_COLUMNS * sizeof(T);
  static constexpr int BYTES = TAP_COUNT * TAP_BYTES;
  char* first;

  static constexpr int offset(int tap, unsigned row, int column) {
    const int site = (row / PACKED_ROWS * BLOCK_COLUMNS + column) * PACKED_ROWS + row % PACKED_ROWS;
    return tap * TAP_BYTES + site * sizeof(T);
  }
  DEVICE TapTile from(int tap, int row, int column) const {
    return {pinned(first + offset(tap, row, column))};
  }
  DEVICE TapTile own() const { return from(0, own_row(), own_column()); }

  template <int ROWS> DEVICE Column<T, ROWS> get(int tap, int row = 0, int column = 0) const {
    const char* place = first + offset(tap, row, column);
    if constexpr (ROWS * sizeof(T) == 2) return {load_shared<unsigned short>(place)};
    else return load_shared<Column<T, ROWS>>(place);
  }
  template <int ROWS> DEVICE void set(int tap, int column, const Column<T, ROWS>& values) const {
    char* place = first + offset(tap, 0, column);
    if constexpr (ROWS * sizeof(T) == 2) store_shared<unsigned short>(place, values.words[0]);
    else store_shared(place, values);
  }
};

DEVICE TapTile<Stored> kernel_tile() { return {shared_memory()}; }

// A row of taps of K or its gradient, for a thread's own sites. If BY_INPUT those are x's, and each
// tap lies at the site of y that reads them by it.
template <class T, bool BY_INPUT> struct OwnTaps {
  const KernelPlanes<T>& planes;
  Pixel first;
  bool has_item;
  T* rows[OWN_ROWS];
  int plane;

  DEVICE OwnTaps(const KernelPlanes<T>& planes, const Block& block, WindowSlice part, int tap_row)
      : planes(planes), first(block.site(own_row(), own_column())),
        has_item(block.has_item_at(own_column())), plane(pinned(planes.plane())) {
    if (BY_INPUT) first.y -= row_reach(tap_row);
    UNROLL for (int r = 0; r < OWN_ROWS; ++r)
      rows[r] = planes.at(block.item + item_at(own_column()), part, tap_row * WINDOW.x,
                         {first.y + r * DILATION.y, first.x});
  }
  static constexpr int shift(int t) { return BY_INPUT ? column_reach(t) : 0; }
  DEVICE bool holds(int t, int r) const {
    return has_item & planes.holds({first.y + r * DILATION.y, first.x - shift(t)});
  }
  DEVICE T* at(int t, int r) const { return advanced(rows[r], plane, t) - shift(t); }
};

// Fills a thread's own part of K's tile. read(u, values) loads a row of taps, as floats or as bits.
// As many rows are in flight as so many registers hold.
template <class Value, int REGISTERS, class Read> DEVICE void fill_own_taps(Read read) {
  constexpr int AT_ONCE = larger(REGISTERS / (WINDOW.x * OWN_ROWS), 1);
  const TapTile<Stored> own = kernel_tile().own();
  UNROLL for (int first = 0; first < WINDOW.y; first += AT_ONCE) {
    Value values[AT_ONCE][WINDOW.x][OWN_ROWS];
    UNROLL for (int u = 0; u < AT_ONCE && first + u < WINDOW.y; ++u) read(first + u, values[u]);
    UNROLL for (int u = 0; u < AT_ONCE && first + u < WINDOW.y; ++u)
      UNROLL for (int t = 0; t < WINDOW.x; ++t)
        own.set((first + u) * WINDOW.x + t, 0, Column<Stored, OWN_ROWS>::of(values[u][t]));
  }
}

template <bool BY_INPUT, int REGISTERS>
DEVICE void read_kernel(KernelPlanes<const Stored> kernel, const Block& block, WindowSlice part) {
  fill_own_taps<Word, REGISTERS>([&](int u, auto& bits) {
    const OwnTaps<const Stored, BY_INPUT> taps(kernel, block, part, u);
    UNROLL for (int t = 0; t < WINDOW.x; ++t)
      UNROLL for (int r = 0; r < OWN_ROWS; ++r)
        bits[t][r] = taps.holds(t, r) ? load_bits(taps.at(t, r)) : 0;
  });
}

template <int REGISTERS>
DEVICE void read_given_kernel(GivenTaps<const float> kernel, const Block& block, WindowSlice part) {
  const int column = pinned(own_column());
  const Pixel site = block.site(own_row(), column);
  const float* first = kernel.first(block.item + item_at(column), part, site);
  fill_own_taps<float, REGISTERS>([&](int u, auto& values) {
    UNROLL for (int t = 0; t < WINDOW.x; ++t)
      UNROLL for (int r = 0; r < OWN_ROWS; ++r) {
        const int down = r * DILATION.y;
        const bool is_present =
            block.has_item_at(column) & kernel.is_present({site.y + down, site.x}, u, t);
        const float* from = advanced(first, kernel.offset(u, t, {down, 0}));
        values[t][r] = is_present ? load_global<float>(from) : 0;
      }
  });
}
