// How the guide stage and pooling cover a picture.
//
// A block owns a TILE of positions of one phase and one head, SPACING apart, and a thread owns
// ROWS of them, one above the other. A thread keeps a number for each of its taps in registers.
// Channels pass through shared memory, PLANES at a time, as the PATCH of sources that the tile
// reads. A window too large for that is taken in CHUNKS pieces of size CHUNK.
#pragma once
#include "phase.cuh"

// Bounds on arrays in registers. Loops over them unroll, and what they leave unused vanishes.
constexpr int MAX_SLOTS = 128;
constexpr int MAX_ROWS = 4;
constexpr int MAX_PLANES = 8;

#define ONE_CHUNK (CHUNKS.volume() == 1)
#define EACH_ROW(row) UNROLL for (int row = 0; row < ROWS; ++row)
#define EACH_CHUNK(chunk) ROLLED for (int chunk = 0; chunk < CHUNKS.volume(); ++chunk)

struct Tap {
  int slot, row;  // in the thread's registers
  int cell;       // in a plane of the patch
  Point index, position, source;
  bool inside;   // the position exists
  bool present;  // and so does the source

  DEVICE Point output() const { return ADJOINT ? source : position; }
};

struct Place {
  Index item, head, number;  // `number` counts tiles, and is the same for every head
  Point residue, corner;

  DEVICE Place(const Extent& extent, Field heads) {
    Index rest = block_index();
    head = take(rest, heads);
    number = rest;
    residue = take(rest, extent.residues);
    const Point tile = take(rest, extent.tiles);
    corner = per_axis([&](int a) { return residue[a] + tile[a] * TILE[a] * SPACING[a]; });
    item = rest;
  }
};

struct Tile : Place {
  const Extent& extent;
  Phase phase;
  Point local;  // of the thread's first row

  DEVICE Tile(const Extent& extent, Field heads)
      : Place(extent, heads), extent(extent), phase(extent, residue) {
    local = unflatten(threadIdx.x, {TILE.z, TILE.y / ROWS, TILE.x});
    local.y *= ROWS;
  }

  DEVICE bool beyond_grid() const { return item >= Index(extent.batch); }

  DEVICE Point position(int row) const {
    return per_axis([&](int a) { return corner[a] + (local[a] + (a == 1) * row) * SPACING[a]; });
  }
  DEVICE bool inside(int row) const { return within(position(row), extent.own); }

  // Shared memory holds the planes, then cells that only this thread uses (its own values and,
  // between chunks, its sums), then the mask's plane.
  DEVICE Real* plane(int p) const {
    return reinterpret_cast<Real*>(shared_memory()) + p * PATCH.volume();
  }
  DEVICE Real& own(int p, int row) const {
    return plane(PLANES)[(p * ROWS + row) * THREADS + threadIdx.x];
  }
  DEVICE Real& sum(int p, int row) const { return own(PLANES + p, row); }
  DEVICE Real* mask_plane() const {
    return plane(PLANES) + (ONE_CHUNK ? 1 : 2) * PLANES * ROWS * THREADS;
  }

  DEVICE Point first_tap(int chunk) const {
    const Point piece = unflatten(ONE_CHUNK ? 0 : chunk, CHUNKS);
    return per_axis([&](int a) { return piece[a] * CHUNK[a]; });
  }

  // Calls f(place in the chunk, tap of the phase), alike in every thread of the block.
  template <class F> DEVICE void for_each_offset(int chunk, F f) const {
    const Point first = first_tap(chunk);
    UNROLL for (int z = 0; z < CHUNK.z; ++z)
      UNROLL for (int y = 0; y < CHUNK.y; ++y)
        UNROLL for (int x = 0; x < CHUNK.x; ++x) {
          const Point u = {first.z + z, first.y + y, first.x + x};
          if (u.z < phase.count.z && u.y < phase.count.y && u.x < phase.count.x)
            f(Point{z, y, x}, u);
        }
  }

  DEVICE Tap tap(Point offset, Point u, int row) const {
    const Point cell = per_axis([&](int a) {
      return (local[a] + (a == 1) * row) * POSITION_CELLS[a] + offset[a] * TAP_CELLS[a];
    });
    const Point source = phase.source(extent, position(row), u);
    const bool present = inside(row) & within(source, extent.source);
    return {flatten(offset, CHUNK) * ROWS + row, row, flatten(cell, PATCH),
            phase.tap(u), position(row), source, inside(row), present};
  }

  // Rows that read the same cell through different taps share one load, once this is unrolled.
  template <class F> DEVICE void for_each_tap(int chunk, F f) const {
    if (!inside(0)) return;
    for_each_offset(chunk, [&](Point offset, Point u) { EACH_ROW(row) f(tap(offset, u, row)); });
  }

  // Calls f(cell, source) for this thread's share of the patch, between two barriers.
  template <class F> DEVICE void fill_patch(int chunk, F f) const {
    const Point start = phase.source(extent, corner, first_tap(chunk));
    __syncthreads();  // the last patch has been read
    _Pragma("unroll 2") for (int cell = threadIdx.x; cell < PATCH.volume(); cell += THREADS) {
      const Point at = unflatten(cell, PATCH);
      f(cell, per_axis([&](int a) { return start[a] + at[a] * PITCH[a]; }));
    }
    __syncthreads();  // this one has been written
  }

  // Loads `count` channels into the planes: zero outside the image and under any zero of `mask`.
  template <class T>
  DEVICE void stage(int chunk, const Image<const T>& image, Index channel, int count,
                    const Image<const Real>* mask = nullptr) const {
    fill_patch(chunk, [&](int cell, Point source) {
      const bool held = image.holds(source) && (!mask || (*mask)(item, 0, source) != 0);
      const Index offset = held ? image.offset(item, channel, source) : 0;
      T values[MAX_PLANES];  // all loads are in flight before the first is used
      UNROLL for (int p = 0; p < PLANES; ++p)
        values[p] = held && p < count ? image.data[offset + p * Index(image.channel)] : T{};
      UNROLL for (int p = 0; p < PLANES; ++p) plane(p)[cell] = widen(values[p]);
    });
  }

  // Loads `count` channels at the thread's own positions into `own`.
  template <class T>
  DEVICE void stage_own(const Image<const T>& image, Index channel, int count) const {
    EACH_ROW(row) {
      const bool held = inside(row) && image.holds(position(row));
      const Index offset = held ? image.offset(item, channel, position(row)) : 0;
      T values[MAX_PLANES];
      UNROLL for (int p = 0; p < PLANES; ++p)
        values[p] = held && p < count ? image.data[offset + p * Index(image.channel)] : T{};
      UNROLL for (int p = 0; p < PLANES; ++p) own(p, row) = widen(values[p]);
    }
  }
};
