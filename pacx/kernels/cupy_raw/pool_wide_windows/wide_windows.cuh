// What both kernels of this family share. Tap t of position p reads p + t * DILATION - PAD.
//
// A block owns a tile of TILE_ROWS x TILE_WIDTH positions, and a warp 8 columns of OWN_ROWS rows.
// For one row and one row of taps, those 8 read SOURCE_FRAGMENTS x 16 adjacent sources. Tensor
// cores take every pair of a source and a position. The pairs that are taps lie on some diagonals.
#pragma once
#include "../common/picture_patch.cuh"

#ifndef PLANNED
constexpr Point PAD = {0, 20, 20};
constexpr int SOURCE_ACCESS = 2, OWN_ACCESS = 2;  // see picture.cuh
constexpr int SOURCE_FRAGMENTS = 3;
constexpr bool WEIGHTED = false;  // there is a w for each tap
constexpr int BUFFERS = 2;  // of the ring
constexpr int SHARED_BYTES = 125952;
#endif

constexpr int TILE_ROWS = 8, OWN_ROWS = 4;
static_assert(TILE_WIDTH == WARP && WARPS == TILE_ROWS);

// A wide copy of a row starts at a multiple of 4, so that the patch may start LEAD columns early.
constexpr int SOURCE_RUN = 4;
constexpr int LEAD = SOURCE_ACCESS == WIDE ? rounded_up(PAD.x, SOURCE_RUN) - PAD.x : 0;
constexpr int SOURCE_COLUMNS = TILE_WIDTH - 8 + 16 * SOURCE_FRAGMENTS;
static_assert(8 + LEAD + (WINDOW.x - 1) * DILATION.x <= 16 * SOURCE_FRAGMENTS);

template <int CHANNELS, int ROWS>
using SourcePatch =
    PicturePatch<Stored, SOURCE_ACCESS, CHANNELS, ROWS, SOURCE_COLUMNS, SOURCE_COLUMNS, SOURCE_RUN>;
template <int CHANNELS>
using OwnPatch = PicturePatch<Stored, OWN_ACCESS, CHANNELS, TILE_ROWS, TILE_WIDTH>;

DEVICE int warp_row() { return warp() / (TILE_WIDTH / 8) * OWN_ROWS; }
DEVICE int warp_column() { return warp() % (TILE_WIDTH / 8) * 8; }

DEVICE Pixel source_of(Pixel p, Pixel tap) {
  return {p.y + tap.y * DILATION.y - PAD.y, p.x + tap.x * DILATION.x - PAD.x};
}

// The tap's column between one of the warp's sources and one of its positions, or else WINDOW.x.
DEVICE int tap_between(int source, int own) {
  const int gap = source - own - LEAD;
  return gap >= 0 && gap % DILATION.x == 0 ? min(gap / DILATION.x, WINDOW.x) : WINDOW.x;
}
