// How a block's threads cover a tile of a picture, and what a tap beyond the picture's edge reads.
// picture_tiles.py is the host's part.
//
// A tile is TILE_WIDTH adjacent columns of some rows, which are a dilation apart. It is cut into
// strips of a few rows, and a thread owns one column of one strip.
#pragma once
#include "cells.cuh"
#include "picture.cuh"

#ifndef PLANNED
constexpr int TILE_WIDTH = 32;  // or 16 or 8, for a narrow picture
constexpr bool MASKED = false;
constexpr bool PRIVATE_STACKS = false;  // only the kernels of this stage meet K and the slopes
#endif

constexpr int STRIPS = THREADS / TILE_WIDTH;

DEVICE int strip() { return threadIdx.x / TILE_WIDTH; }
DEVICE int own_column() { return threadIdx.x % TILE_WIDTH; }

struct Tiles {
  Field batch, shares;  // a tile's heads, and perhaps their channels, are shared out among blocks
  Field down, across;
  Field residues;  // tiles whose rows interleave
  Field rows;      // of the picture that they cover
};

// The tile of this block.
struct TilePlace {
  Index item, share;
  Index number;  // among the tiles of all items
  Pixel corner;
  int rows_left;

  DEVICE TilePlace(const Tiles& tiles, int rows) {
    const Index per_item = Index(tiles.down) * Index(tiles.across) * Index(tiles.residues);
    item = block_index();
    corner.x = take(item, tiles.across) * TILE_WIDTH;
    corner.y = DILATION.y > 1 ? take(item, tiles.residues) : 0;
    corner.y += take(item, tiles.down) * rows * DILATION.y;
    share = take(item, tiles.shares);
    number = item * per_item + block_index() % per_item;
    rows_left = covering(int(tiles.rows) - corner.y, DILATION.y);
  }

  DEVICE Pixel pixel(int row, int column) const {
    return {corner.y + row * DILATION.y, corner.x + column};
  }
};

// How far apart a row's taps lie in a patch. Those more than a tile's width apart in the picture
// each have their own TILE_WIDTH columns.
constexpr int TAP_COLUMNS = DILATION.x < TILE_WIDTH ? DILATION.x : TILE_WIDTH;

// A window that the border "shift" has moved inward holds the same pixels as one that stays, if a
// position beyond the edge reads the pixel one window further in. Only their order differs.
constexpr bool BORDER_COPIES = BORDER == EDGE || BORDER == REFLECT || BORDER == SHIFT;

// The pixel that a position reads, along an axis of `size`. Any beyond the padding may lie outside.
DEVICE int through_border(int axis, int position, Field size) {
  const int last = int(size) - 1, span = WINDOW[1 + axis] * DILATION[1 + axis];
  if (!BORDER_COPIES || below(position, size)) return position;
  if (BORDER == EDGE) return position < 0 ? 0 : last;
  if (BORDER == REFLECT) return position < 0 ? -position : last - (position - last);
  return position < 0 ? position + span : position - span;
}

template <class T> DEVICE Pixel through_border(const Picture<T>& picture, Pixel p) {
  return {through_border(0, p.y, picture.rows), through_border(1, p.x, picture.columns)};
}

// Kernels count an output's taps in the window that stays. Arrays list them in the one that moves,
// which scatters a warp's accesses near an edge. So a PRIVATE array keeps the kernels' order.
template <bool PRIVATE = false> DEVICE int listed_tap(int axis, int t, int output, Field size) {
  if (BORDER != SHIFT || PRIVATE) return t;
  const int window = WINDOW[1 + axis], step = DILATION[1 + axis], pad = (window - 1) * step / 2;
  const int before = max(pad - output, 0), beyond = max(output + pad - (int(size) - 1), 0);
  const int moved = t - covering(before, step) + covering(beyond, step);
  return moved < 0 ? moved + window : moved < window ? moved : moved - window;
}

template <bool PRIVATE = false, class T>
DEVICE T& listed(const Taps<T>& stack, Index n, Index head, Pixel tap, Pixel q) {
  const int y = listed_tap<PRIVATE>(0, tap.y, q.y, stack.rows);
  const int x = listed_tap<PRIVATE>(1, tap.x, q.x, stack.columns);
  return stack(n, head, {y, x}, q);
}

// `data + offset`, in one instruction where an Index has 32 bits.
template <class T> DEVICE T* plus(T* data, Index offset) {
  return sizeof(Index) == 4 ? advanced(data, int(offset)) : data + offset;
}

// The mask at an input. It is one outside the picture.
DEVICE float mask_value(const Picture<const float>& mask, Index n, Pixel p) {
  if (!MASKED || !mask.holds(p)) return 1;
  return mask.data[n * Index(mask.item) + p.y * Index(mask.row) + p.x * Index(mask.column)];
}

// Writes channel after channel of a thread's pixels, which are HEIGHT rows of one column.
// AT_ONCE, the N channels of a pixel are all there, adjacent and aligned.
template <class T, int HEIGHT, bool AT_ONCE> struct ColumnWriter {
  const Picture<T>& picture;
  T* top;
  int rows;  // that lie in the picture

  DEVICE ColumnWriter(const Picture<T>& picture, Index n, Index channel, Pixel p)
      : picture(picture), top(picture.at(n, channel, p)),
        rows(picture.holds(p) ? covering(int(picture.rows) - p.y, DILATION.y) : 0) {}

  // At most `count` channels from `first`.
  template <int N>
  DEVICE void put(int first, int count, const Packet<T, N> (&values)[HEIGHT]) const {
    T* element = top + first * Index(picture.channel);
    UNROLL for (int r = 0; r < HEIGHT; ++r, element += DILATION.y * picture.row) {
      if constexpr (AT_ONCE) {
        if (r < rows) store_global(element, values[r]);
      } else {
        UNROLL for (int c = 0; c < N; ++c)
          if (r < rows && (c == 0 || c < count)) element[c * Index(picture.channel)] = values[r][c];
      }
    }
  }
};
