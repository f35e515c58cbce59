// The inputs that a tile reads, in shared memory, and the walk over a column's taps.
//
// The PATCH has a plane of float32 for each number that a kernel keeps of a pixel. A plane is
// [slice][column][row], so one vector holds four rows, and serves up to 16 taps of a thread's
// outputs. Pixels outside the picture are staged too, so that no tap is tested.
//
// A window whose patch would not fit is taken a PART at a time. Each thread then has one column.
//
// Unlike picture_patch.cuh, this loader turns rows into columns, applies the mask and takes
// volumes. So each value passes through a register.
#pragma once
#include "column_tile.cuh"

#ifndef PLANNED
constexpr Point PART = {1, 9, 9};     // it has all the window's rows
constexpr Point PATCH = {1, 40, 72};  // with whole vectors of rows
constexpr int PITCH = 40;             // of its columns: no multiple of 16, for the banks' sake
constexpr int SEGMENT_ROWS = 8;
constexpr int COLUMNS_UNROLLED = 1;   // of the window, in one turn of the loop
#endif

using Rows = Packet<float, OWN>;

constexpr int PLANE = (PATCH.z * PATCH.x * PITCH / OWN | 1) * OWN;  // each starts in another bank
// Taps more than a tile's width apart each have their own TILE.x columns of the patch.
constexpr int TAP_COLUMNS = DILATION.x < TILE.x ? DILATION.x : TILE.x;
constexpr int PARTS_ACROSS = covering(WINDOW.x, PART.x);
constexpr int PARTS = covering(WINDOW.z, PART.z) * PARTS_ACROSS;
constexpr bool REPEATS_INPUTS = BORDER == EDGE || BORDER == REFLECT;

DEVICE float* staged_at(int z, int y, int x) {
  return reinterpret_cast<float*>(shared_memory()) + (z * PATCH.x + x) * PITCH + y;
}

// The parts are numbered from the one that has the middle tap.
struct Part {
  bool is_first;
  Point first, size;  // in taps

  DEVICE explicit Part(unsigned number) : is_first(number == 0) {
    constexpr int MIDDLE = WINDOW.z / 2 / PART.z * PARTS_ACROSS + WINDOW.x / 2 / PART.x;
    const int place = (number + MIDDLE) % PARTS;
    first = {place / PARTS_ACROSS * PART.z, 0, place % PARTS_ACROSS * PART.x};
    size = per_axis([&](int a) {
      return WINDOW[a] % PART[a] ? min(PART[a], WINDOW[a] - first[a]) : PART[a];
    });
  }
};

// The pixels that a thread stages at a time: LENGTH rows of one column of the patch. They share one
// address calculation, and are all on their way from memory together.
template <int LENGTH = SEGMENT_ROWS> struct Segment {
  static constexpr int DOWN = covering(PATCH.y, LENGTH), COUNT = PATCH.z * DOWN * PATCH.x;

  template <class T, int N> struct Values {
    Loaded<T> values[LENGTH][N];
    DEVICE float operator()(int s, int c) const { return widen(values[s][c].get()); }
  };

  int first_row;  // in the patch
  float* staged;
  Point top;         // in the picture
  unsigned height;   // of the picture, or zero if the segment's column misses it
  int rows[LENGTH];  // if REPEATS_INPUTS, those that it reads

  DEVICE Segment(const Tile& tile, const Part& part, unsigned number) {
    const int x = number % PATCH.x, z = PATCH.z > 1 ? number / PATCH.x / DOWN : 0;
    first_row = number / PATCH.x % DOWN * LENGTH;
    staged = staged_at(z, first_row, x);
    top = tile.input(tile.corner, {part.first.z + z, first_row, part.first.x});
    top.x += x + x / TAP_COLUMNS * (DILATION.x - TAP_COLUMNS);
    height = within({top.z, 0, top.x}, tile.frame.input) ? tile.frame.input[1] : 0;
    if constexpr (REPEATS_INPUTS) {
      const auto source = [&](int a, int p) { return CellAxis{tile.frame.input[a]}.source(p); };
      UNROLL for (int s = 0; s < LENGTH; ++s) rows[s] = source(1, top.y + s * DILATION.y);
      top = {RANK == 3 ? source(0, top.z) : 0, 0, source(2, top.x)};
    }
  }

  DEVICE bool reads(int s) const {
    return REPEATS_INPUTS || unsigned(top.y + s * DILATION.y) < height;
  }
  // One where a tap is present, else zero.
  DEVICE float presence(int s) const { return BORDER != ABSENT || reads(s) ? 1.f : 0.f; }

  // Zeros outside the picture, and everywhere unless `is_wanted`.
  template <class T, int N>
  DEVICE Values<T, N> fetch(const Channels<const T, N>& channels, bool is_wanted = true) const {
    Values<T, N> result = {};
    if (!is_wanted) return result;
    UNROLL for (int s = 0; s < LENGTH; ++s) UNROLL for (int c = 0; c < N; ++c) {
      const T* address = channels.at(c, top, REPEATS_INPUTS ? rows[s] : s * DILATION.y);
      if (reads(s)) result.values[s][c].load(address);
    }
    return result;
  }

  // Writes value(s) for each of its rows.
  template <class F> DEVICE void put(int plane, F value) const {
    UNROLL for (int s = 0; s < LENGTH; s += OWN) {
      const Rows vector = {value(s), value(s + 1), value(s + 2), value(s + 3)};
      if ((DOWN - 1) * LENGTH + s < PATCH.y || first_row + s < PATCH.y)
        store_shared(staged + plane * PLANE + s, vector);
    }
  }
};

// Calls f(segment) for the thread's share of the patch.
template <class F> DEVICE void for_each_segment(const Tile& tile, const Part& part, F f) {
  ROLLED for (unsigned number = threadIdx.x; number < Segment<>::COUNT; number += THREADS)
    f(Segment<>(tile, part, number));
}

// Calls f(segment, c), with adjacent threads on adjacent channels. Where a channels-last pixel is a
// sector or more, only that keeps a warp's loads together.
template <class F>
DEVICE void for_each_segment_by_channel(const Tile& tile, const Part& part, F f) {
  using Long = Segment<rounded_up(covering(PATCH.y, covering(PATCH.y, 32)), OWN)>;
  ROLLED for (unsigned number = threadIdx.x; number < Long::COUNT * CHANNELS; number += THREADS)
    f(Long(tile, part, number / CHANNELS), number % CHANNELS);
}

// fill(part) puts the thread's segments in every plane. The whole block must make each call.
template <class Fill> struct Patch {
  static constexpr int COLUMNS = TILE.z * TILE.y / OWN * TILE.x;  // of outputs
  static_assert(COLUMNS % THREADS == 0 && (PARTS == 1 || COLUMNS == THREADS));
  const Tile& tile;
  const Fill fill;

  DEVICE Patch(const Tile& tile, Fill fill) : tile(tile), fill(fill) {
    if (PARTS == 1) stage(Part(0));
  }

  // Calls f(column) for each of the thread's columns, in the picture or not.
  template <class F> DEVICE void for_each_column(F f) const {
    ROLLED for (int done = 0; done < COLUMNS; done += THREADS) f(column_of(done + threadIdx.x));
  }

  // Calls f(part) for each, while the patch holds it, unless the column has no output.
  template <class F> DEVICE void for_each_part(const Column& column, F f) const {
    ROLLED for (int number = 0; number < PARTS; ++number) {
      if (PARTS > 1) {
        __syncthreads();  // the last part has been read
        stage(Part(number));
      }
      if (column.count > 0) f(Part(number));
    }
  }

  // Stores each thread's only column by way of shared memory, with adjacent threads on adjacent
  // channels.
  DEVICE void store_by_channel(const Image<Stored>& image, const float (*values)[OWN]) const {
    const auto result = [](int c, unsigned thread) {
      return reinterpret_cast<Rows*>(shared_memory()) + c * (THREADS + 1) + thread;
    };
    __syncthreads();  // the patch has been read
    EACH_CHANNEL(c) {
      const Rows rows = {values[c][0], values[c][1], values[c][2], values[c][3]};
      store_shared(result(c, threadIdx.x), rows);
    }
    __syncthreads();  // the results have been written
    ROLLED for (unsigned number = threadIdx.x; number < THREADS * CHANNELS; number += THREADS) {
      const int c = number % CHANNELS;
      const Column owner = column_of(number / CHANNELS);
      const Rows rows = load_shared<Rows>(result(c, number / CHANNELS));
      const Channels<Stored, 1> channel(image, tile, tile.first_channel + c);
      if (c >= tile.repeated) channel.store(owner, &rows.part);
    }
  }

 private:
  DEVICE void stage(const Part& part) const {
    fill(part);
    __syncthreads();  // the patch has been written
  }

  DEVICE Column column_of(unsigned number) const {
    // Eight lanes must read eight different vectors of banks. An even pitch takes two rows of them.
    constexpr int STACKED = PITCH / OWN % 2 ? 1 : 2, LAYERS = TILE.y / OWN / STACKED;
    const unsigned layer = number / STACKED / TILE.x;
    const int z = layer / LAYERS % TILE.z, x = number / STACKED % TILE.x;
    const int y = (layer % LAYERS * STACKED + number % STACKED) * OWN;
    const Point corner = tile.corner;
    const Point top = {corner.z + z * output_step(0), corner.y + y * output_step(1), corner.x + x};
    const unsigned rows = unsigned(tile.frame.output[1]) - top.y + output_step(1) - 1;
    const int count = within(top, tile.frame.output) ? min(int(rows / output_step(1)), OWN) : 0;
    const Point first = tile.input(top, {});
    const Point phase = per_axis([&](int a) {
      if (UP[a] == 1) return int(unsigned(top[a]) % TAP_STEP[a]);
      return first[a] * UP[a] - top[a] + int(tile.frame.padding[a]);
    });
    return {top, count, staged_at(z, y, first.x - tile.input(corner, {}).x), phase};
  }
};

// The first N planes, at the column's middle taps. The patch must hold the first part.
template <int N> DEVICE void load_middle(const Column& column, float (*to)[OWN]) {
  constexpr int Z = WINDOW.z / 2 % PART.z, X = WINDOW.x / 2 % PART.x * TAP_COLUMNS;
  const float* rows = column.staged + (Z * PATCH.x + X) * PITCH;
  UNROLL for (int p = 0; p < N; ++p) EACH_OWN(j) {
    const int y = j + WINDOW.y / 2;
    to[p][j] = load_shared<Rows>(rows + p * PLANE + y / OWN * OWN)[y % OWN];
  }
}

// One vector of each plane: four pixels, one above the other. What nobody uses is not loaded.
template <int PLANES> struct Step {
  Point first;    // the tap at which the column's first output reads the first pixel
  bool is_whole;  // every output reads every pixel
  int rows;       // of taps
  Rows planes[PLANES];

  // Calls f(j, s, tap) for each output j that reads pixel s.
  template <class F> DEVICE void for_each_tap(F f) const {
    EACH_OWN(s) EACH_OWN(j) {
      const int y = first.y + s - j;
      if (is_whole || (y >= 0 && y < rows)) f(j, s, Point{first.z, y, first.x});
    }
  }
};

// Calls f(step) for all that the column reads of a part. COMPACT keeps the loops rolled.
template <int PLANES, bool COMPACT = false, int ROWS = WINDOW.y, class F>
DEVICE void for_each_step(const Column& column, const Part& part, F f) {
  if constexpr (ROWS * TAP_STEP.y > FULL_WINDOW.y)
    if (column.lacks_last_tap(1)) return for_each_step<PLANES, COMPACT, ROWS - 1>(column, part, f);
  // A longer column of taps, unrolled whole, would take too long to compile.
  constexpr bool IS_SHORT = WINDOW.y * PLANES <= 150;
  [[maybe_unused]] constexpr int DOWN = COMPACT ? 1 : IS_SHORT ? 32 : PLANES > 8 ? 1 : 2;
  [[maybe_unused]] constexpr int ACROSS = COMPACT ? 1 : COLUMNS_UNROLLED;
  ROLLED for (int z = 0; z < part.size.z; ++z)
    _Pragma("unroll ACROSS") for (int x = 0; x < part.size.x; ++x) {
      if (column.lacks_last_tap(0) && part.first.z + z == WINDOW.z - 1) break;
      if (column.lacks_last_tap(2) && part.first.x + x == WINDOW.x - 1) break;
      const float* rows = column.staged + (z * PATCH.x + x * TAP_COLUMNS) * PITCH;
      const auto visit = [&](int y, bool is_whole) {
        Step<PLANES> step = {{part.first.z + z, y, part.first.x + x}, is_whole, ROWS};
        UNROLL for (int p = 0; p < PLANES; ++p)
          step.planes[p] = load_shared<Rows>(rows + p * PLANE + y);
        f(step);
      };
      constexpr int END_OF_WHOLE = larger(ROWS / OWN, 1) * OWN;
      visit(0, false);
      _Pragma("unroll DOWN") for (int y = OWN; y < END_OF_WHOLE; y += OWN) visit(y, true);
      UNROLL for (int y = END_OF_WHOLE; y < ROWS + OWN - 1; y += OWN) visit(y, false);
    }
}
