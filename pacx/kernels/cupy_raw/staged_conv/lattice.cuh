// The geometry of the staged convolutions, in which dense, dilated, strided and transposed are one.
//
// With a stride, the larger of x and y is cut into sites of stride x stride pixels, one of each
// phase. Otherwise a site is a pixel. A tap joins y's site j to x's site j + reach(tap), in one
// phase. A volume is a stack of slices, and each depth of the window joins two of those. A line is
// folded into rows as wide as a block, and a row's halo lies in the rows before and after it.
//
// A block's rows are a dilation apart. Its columns come in runs of COLUMN_RUN that are a dilation
// apart, and so are all adjacent if a run is as long as the dilation. In the block's own
// coordinates, the next tap is always one row down or one run across: an immediate offset.
#pragma once
#include "../common/cells.cuh"
#include "../common/picture.cuh"

#ifndef PLANNED
constexpr Point DILATION = {1, 1, 1}, PAD = {0, 2, 2};  // as in spec/geometry.py
constexpr Point UP = {1, 1, 1}, STRIDE = {1, 1, 1};  // along y and x, at most 4 and not dilated
constexpr int COLUMN_RUN = 1;  // divides the dilation; if less, the block's columns too
constexpr int BLOCK_ROWS = 16, BLOCK_COLUMNS = 32;  // of sites
constexpr int BLOCK_ITEMS = 1;  // small pictures lie side by side in a block, 8 columns of each
#endif

constexpr bool LINE = RANK == 1, VOLUME = RANK == 3;
constexpr int ROW_PHASES = UP.y * STRIDE.y, COLUMN_PHASES = UP.x * STRIDE.x;
constexpr int ITEM_COLUMNS = BLOCK_COLUMNS / BLOCK_ITEMS;
constexpr int COLUMN_RESIDUES = DILATION.x / COLUMN_RUN;  // blocks whose runs interleave

// Division that rounds down, for 1 to 4 phases, and its remainder.
constexpr int site_of(int pixel, int phases) {
  return phases == 3 ? (pixel - 2 * (pixel < 0)) / 3 : pixel >> phases / 2;
}
constexpr int phase_of(int pixel, int phases) { return pixel - phases * site_of(pixel, phases); }
// Along one axis, a site's pixel in x if FACTOR is the stride, or in y if it is up.
template <int FACTOR> constexpr int pixel_of(int site, int phase) {
  return FACTOR > 1 ? FACTOR * site + phase : site;
}

constexpr int row_reach(int u) { return site_of(u * DILATION.y - PAD.y + UP.y - 1, ROW_PHASES); }
constexpr int column_reach(int t) {
  return site_of(t * DILATION.x - PAD.x + UP.x - 1, COLUMN_PHASES);
}
constexpr int row_phase(int u) { return phase_of(UP.y > 1 ? PAD.y - u : u - PAD.y, ROW_PHASES); }
constexpr int column_phase(int t) {
  return phase_of(UP.x > 1 ? PAD.x - t : t - PAD.x, COLUMN_PHASES);
}

// How many runs right of the first tap's input this tap's lies, and how many rows below.
constexpr int shift_of(int t) { return COLUMN_PHASES > 1 ? column_reach(t) - column_reach(0) : t; }
constexpr int drop_of(int u) { return ROW_PHASES > 1 ? row_reach(u) - row_reach(0) : u; }
// The first of the COLUMN_PHASES adjacent taps that have this shift. It may lie before the window.
constexpr int first_tap_at(int shift) {
  return COLUMN_PHASES * (shift + column_reach(0)) + PAD.x - (UP.x - 1);
}

// Where a site of the folded line, or a pixel with FACTOR to a site, lies in the array's one row.
template <int FACTOR = 1> DEVICE Pixel unfolded(Pixel p) {
  return LINE ? Pixel{0, p.y * (FACTOR * COLUMN_RESIDUES * ITEM_COLUMNS) + p.x} : p;
}

constexpr int SHIFTS = shift_of(WINDOW.x - 1) + 1;
constexpr int TAP_ROWS = covering(WINDOW.y, ROW_PHASES);  // the most that a phase has
// Of the sites that one row phase of an item's taps reaches.
constexpr int PATCH_ROWS = BLOCK_ROWS + TAP_ROWS - 1;
constexpr int PATCH_COLUMNS = ITEM_COLUMNS + (SHIFTS - 1) * COLUMN_RUN;

// How far one of an item's columns is from its first, in the picture.
constexpr int spread(unsigned column) {
  return COLUMN_RUN == DILATION.x ? column : column / COLUMN_RUN * DILATION.x + column % COLUMN_RUN;
}
// Which of the block's items has this column of the block, and which of that item's it is.
constexpr int item_at(unsigned column) { return BLOCK_ITEMS > 1 ? column / ITEM_COLUMNS : 0; }
constexpr int within_item(unsigned column) { return column - item_at(column) * ITEM_COLUMNS; }

// The slice of x that a depth of the window reads for a slice of y, and the reverse. It is negative
// where the tap is fractional.
DEVICE int input_slice(int output, int tap) {
  const int scaled = output * STRIDE.z + tap * DILATION.z - PAD.z;
  return scaled % UP.z ? -1 : scaled / UP.z;
}
DEVICE int output_slice(int input, int tap) {
  const int scaled = input * UP.z - tap * DILATION.z + PAD.z;
  return scaled % STRIDE.z ? -1 : scaled / STRIDE.z;
}

// An array (N, C, z, y, x) with any strides. A picture is one slice.
template <class T> struct Volume : Picture<T> {
  Field slice, slices;

  DEVICE bool has_slice(int index) const { return !VOLUME || below(index, slices); }
};

// The rows of taps that touch one phase of the rows.
struct RowPhase {
  int index, first, count;

  DEVICE explicit RowPhase(int index)
      : index(index), first(phase_of(UP.y > 1 ? PAD.y - index : PAD.y + index, ROW_PHASES)),
        count(covering(WINDOW.y - first, ROW_PHASES)) {}
  DEVICE bool has(int u) const { return u < WINDOW.y / ROW_PHASES || u < count; }
  DEVICE int tap(int u, int t) const { return (first + ROW_PHASES * u) * WINDOW.x + t; }
  DEVICE int rows_before() const {  // in the packed weights
    return first * (WINDOW.y / ROW_PHASES) + min(first, WINDOW.y % ROW_PHASES);
  }
};

// How many sites an array has, or how many blocks cover them.
struct Extent {
  Field batch, slices, rows, columns;
};

// Which items, slice and sites a block has. Blocks that interleave have adjacent numbers.
struct Block {
  int item, items, slice;
  Pixel corner;

  DEVICE Block(const Extent& blocks, unsigned number) {
    constexpr unsigned RUNS = COLUMN_RESIDUES, RESIDUES = DILATION.y;
    const auto take = [&](unsigned radix) {
      const unsigned digit = number % radix;
      number /= radix;
      return digit;
    };
    const unsigned across = take(blocks.columns), down = take(blocks.rows);
    slice = VOLUME ? take(blocks.slices) : 0;
    item = number * BLOCK_ITEMS;
    items = BLOCK_ITEMS > 1 ? int(blocks.batch) - item : 1;
    corner.y = down / RESIDUES * (RESIDUES * BLOCK_ROWS) + down % RESIDUES;
    corner.x = across / RUNS * (RUNS * ITEM_COLUMNS) + across % RUNS * COLUMN_RUN;
  }

  DEVICE bool has_item_at(int column) const { return item_at(column) < items; }
  DEVICE Pixel site(int row, int column) const {
    return {corner.y + row * DILATION.y, corner.x + spread(within_item(column))};
  }
  // Of a block of y's sites: the first row of x that a phase reads, and of y that it serves.
  DEVICE int top_input(RowPhase phase) const {
    return pixel_of<STRIDE.y>(corner.y + row_reach(phase.first), phase.index);
  }
  DEVICE int top_output(RowPhase phase) const { return pixel_of<UP.y>(corner.y, phase.index); }
};
