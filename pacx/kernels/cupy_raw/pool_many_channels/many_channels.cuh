// What the kernels of this family share: a block owns a tile of TILE_ROWS x TILE_WIDTH positions,
// and the channels of the tile's sources stream past it, STEP_CHANNELS at a time.
#pragma once
#include "../common/picture_patch.cuh"

#ifndef PLANNED
constexpr Point PAD = {0, 3, 3};  // tap t of position p reads the source p + t * DILATION - PAD
constexpr int TILE_ROWS = 16;
constexpr int OWN_ROWS = 4;       // of a thread, or on tensor cores of a warp
constexpr int SOURCE_ACCESS = 2;  // see picture.cuh
constexpr int OWN_ACCESS = 2;     // of the array that has the tile's positions
constexpr int SOURCE_COLUMNS = 40, SOURCE_PITCH = 40;
constexpr int BUFFERS = 3;  // of the ring
constexpr int STEP_CHANNELS = 16;
constexpr int SHARED_BYTES = 170000;
constexpr bool ON_TENSOR_CORES = true;
constexpr bool WEIGHTED = false;  // there is a w
#endif

// A wide copy of a row starts at a multiple of 4, so that the patch may start LEAD columns early.
constexpr int SOURCE_RUN = 4;
constexpr int LEAD = SOURCE_ACCESS == WIDE ? rounded_up(PAD.x, SOURCE_RUN) - PAD.x : 0;
static_assert(LEAD + TILE_WIDTH + (WINDOW.x - 1) * TAP_COLUMNS <= SOURCE_COLUMNS);
static_assert(!ON_TENSOR_CORES || (LEAD + WINDOW.x - 1 <= 8 && STEP_CHANNELS == 16));

using SourcePatch = PicturePatch<Stored, SOURCE_ACCESS, STEP_CHANNELS, TILE_ROWS + WINDOW.y - 1,
                                 SOURCE_COLUMNS, SOURCE_PITCH, SOURCE_RUN>;
using OwnPatch = PicturePatch<Stored, OWN_ACCESS, STEP_CHANNELS, TILE_ROWS, TILE_WIDTH>;

DEVICE Pixel source_of(Pixel p, Pixel tap) {
  return {p.y + tap.y * DILATION.y - PAD.y, p.x + tap.x * DILATION.x - PAD.x};
}
DEVICE Pixel patch_corner(Pixel corner) { return {corner.y - PAD.y, corner.x - PAD.x - LEAD}; }

template <class T> DEVICE bool has_tap(const Picture<T>& x, Pixel output, Pixel tap) {
  return BORDER != ABSENT || x.holds(source_of(output, tap));
}

// A number for each tap of each position of the tile, in shared memory.
template <class T> struct TileTaps {
  static constexpr int PITCH = TILE_ROWS * TILE_WIDTH + 16 / sizeof(T);
  static constexpr int BYTES = TAP_COUNT * PITCH * sizeof(T);
  char* memory;

  DEVICE T& operator()(Pixel tap, int row, int column) const {
    T* plane = reinterpret_cast<T*>(memory) + (tap.y * WINDOW.x + tap.x) * PITCH;
    return plane[row * TILE_WIDTH + column];
  }
};

// On tensor cores, a warp owns 8 columns of some rows. For one row and one row of taps, their
// sources are 16 columns, and the pairs that are taps form a band of that 16 x 8 matrix.
struct BandShape {
  static constexpr int ACROSS = TILE_WIDTH / 8;
  static DEVICE int row() { return warp() / ACROSS * OWN_ROWS; }
  static DEVICE int column() { return warp() % ACROSS * 8; }
  static DEVICE int source_column() { return min(column(), SOURCE_COLUMNS - 16); }
  static DEVICE int tap(int source, int own) {
    return source_column() + source - (column() + own + LEAD);
  }
};

// On ordinary cores, a thread owns some rows of one column, with all their taps in registers. If
// the block's threads cover the tile several times, each such slice takes some of the channels.
struct ColumnShape {
  static constexpr int SLICE_STRIPS = TILE_ROWS / OWN_ROWS;
  static constexpr int SLICES = larger(STRIPS / SLICE_STRIPS, 1);
  static constexpr int N = SourcePatch::PLANE_DEPTH;  // channels at a time
  static DEVICE int row() { return strip() % SLICE_STRIPS * OWN_ROWS; }
  static DEVICE int slice() { return strip() / SLICE_STRIPS; }
  static DEVICE int source_column(int x) { return own_column() + LEAD + x * TAP_COLUMNS; }

  // Calls f(channel) for every N of this slice's channels.
  template <class F> static DEVICE void for_each_plane(int count, F f) {
    if constexpr (SLICES * N == STEP_CHANNELS) {
      if (slice() * N < count) f(slice() * N);
    } else {
      ROLLED for (int plane = slice(); plane * N < count; plane += SLICES) f(plane * N);
    }
  }

  // Calls f(own row, tap, c, source) for N channels, and loads each source once.
  template <class Patch, class F>
  static DEVICE void for_each_source(const Patch& patch, int channel, F f) {
    UNROLL for (int r = 0; r < OWN_ROWS + WINDOW.y - 1; ++r)
      UNROLL for (int x = 0; x < WINDOW.x; ++x) {
        const auto values = patch.template channels<N>(channel, row() + r, source_column(x));
        UNROLL for (int own = 0; own < OWN_ROWS; ++own)
          if (below(r - own, WINDOW.y))
            UNROLL for (int c = 0; c < N; ++c)
              f(own, (r - own) * WINDOW.x + x, c, widen(values[c]));
      }
  }
};
