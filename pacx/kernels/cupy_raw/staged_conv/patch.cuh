// A patch of a picture as it lies in shared memory, and the region of the picture that it mirrors.
//
// A patch is [vector][column phase][item][row][site], where a vector is 16 bytes of one pixel's
// channels. Eight adjacent sites are then a matrix that ldmatrix reads with no conflict. The
// patch of common/picture_patch.cuh has no phases, and keeps a contiguous array's channels apart.
#pragma once
#include "lattice.cuh"

#ifndef PLANNED
constexpr bool MASKED = false;
constexpr Point MARGIN = {0, 0, 0};  // a BORDER this wide counts as part of x, and PAD is zero
#endif

using PixelVector = Packet<Word, 4>;
constexpr int PIXEL_BYTES = sizeof(PixelVector);

// How a patch meets an array. 2, 4, 8 or 16 says that so many bytes of channels move at once.
constexpr int BY_ELEMENTS = 0;  // with any strides
constexpr int BY_ROWS = 1;      // by aligned vectors along a row of one channel
constexpr bool OF_X = false, OF_Y = true;  // whose pixels a patch has. The guide's are x's

// Each item has HEIGHT rows of WIDTH sites, the first of which is FIRST sites right of the block's
// corner. A site has FACTOR columns, and the patch holds one row phase.
template <class T, int ACCESS_KIND, int MOST_VECTORS, int HEIGHT, int WIDTH, int FIRST, bool SIDE>
struct Patch {
  using Element = T;
  static constexpr int ACCESS = ACCESS_KIND, LENGTH = PIXEL_BYTES / sizeof(T);
  static constexpr int FACTOR = SIDE == OF_Y ? UP.x : STRIDE.x;
  static constexpr int ROW_STEP = DILATION.y * (SIDE == OF_Y ? UP.y : STRIDE.y);
  static constexpr bool HAS_BORDER = SIDE == OF_X && BORDER != ABSENT;

  // BY_ROWS, it is widened on both sides to whole vectors of the picture's rows.
  static constexpr int ALIGNMENT = ACCESS == BY_ROWS ? LENGTH / FACTOR : 1;
  static constexpr int LEAD = FIRST & (ALIGNMENT - 1), LEFT = FIRST - LEAD;
  static constexpr int PITCH = rounded_up(LEAD + WIDTH, ALIGNMENT);
  static constexpr int ROWS = HEIGHT, COLUMNS = PITCH * FACTOR;
  static constexpr int PIXELS = BLOCK_ITEMS * ROWS * COLUMNS;
  // And it is padded to equal shares, each of which a warp loads with a vector for each lane.
  static constexpr int SHARES = covering(PIXELS, WARP * LENGTH);
  static constexpr int SHARE = rounded_up(covering(PIXELS, SHARES), WARP);
  static constexpr int PADDED = ACCESS == BY_ROWS ? SHARES * SHARE : PIXELS;

  // In bytes. Phases and planes are skewed, so that what a warp writes lies in different banks.
  static constexpr int ROW = PITCH * PIXEL_BYTES;
  static constexpr int PHASE =
      rounded_up(PADDED / FACTOR * PIXEL_BYTES, 128) + covering(8, FACTOR) % 8 * PIXEL_BYTES;
  static constexpr int PIECES = MOST_VECTORS * FACTOR;
  static constexpr int SKEW = PIECES <= 2 ? 64 : PIECES <= 4 ? 32 : 16;
  static constexpr int PLANE = FACTOR * PHASE + SKEW;
  static constexpr int BYTES = MOST_VECTORS * PLANE;
  static constexpr int EIGHT_COLUMNS = BLOCK_ITEMS > 1 ? ROWS * ROW : 8 * PIXEL_BYTES;

  // Of a pixel, counted along the rows.
  static constexpr int place(unsigned pixel) {
    return pixel % FACTOR * PHASE + pixel / FACTOR * PIXEL_BYTES;
  }
  // Of the site that is `shift` runs right of one of the block's columns.
  static constexpr int offset(int row, int column, int shift = 0, int phase = 0) {
    const int site = LEAD + within_item(column) + shift * COLUMN_RUN;
    return (item_at(column) * ROWS + row) * ROW + site * PIXEL_BYTES + (FACTOR > 1) * phase * PHASE;
  }
};

// The pixel that a position in the picture with its border reads. It may lie outside.
DEVICE int source_of(int position, int margin, int last) {
  const int p = position - margin;
  if (BORDER == REFLECT) return min(max(p, -p), 2 * last - p);
  return BORDER == EDGE ? max(min(p, last), 0) : p;
}

// The pixels of an array that a patch P mirrors, from row `top` of a slice, and from some channel.
template <class P, class T> struct Region {
  static constexpr bool BORDERED = P::HAS_BORDER && SAME<T, const T>;  // grad_x holds its border
  const Volume<T>& volume;
  T* data;
  Pixel corner;
  int items;

  DEVICE Region(const Volume<T>& volume, const Block& block, int slice, int top, int channel)
      : volume(volume), corner{top, P::FACTOR * (block.corner.x + P::LEFT)},
        items(block.items) {
    const int first = channel * (P::ACCESS > BY_ROWS ? 1 : int(volume.channel));
    data = advanced(volume.data + block.item * volume.item, first + slice * int(volume.slice));
  }

  struct Spot {
    unsigned offset;  // from `data`; it may wrap where the pixel is far outside
    bool has_column, is_held;
  };

  DEVICE Spot find(unsigned item, unsigned row, unsigned column) const {
    Pixel p = unfolded<P::FACTOR>({corner.y + int(row) * P::ROW_STEP, corner.x + spread(column)});
    if (BORDERED) p.y = source_of(p.y, MARGIN.y, volume.rows - 1);
    if (BORDERED) p.x = source_of(p.x, MARGIN.x, volume.columns - 1);
    const bool has_column = below(p.x, volume.columns) & (int(item) < items);
    const unsigned offset = p.y * unsigned(volume.row) + p.x * unsigned(volume.column);
    return {offset + item * unsigned(volume.item), has_column,
            bool(has_column & below(p.y, volume.rows))};
  }
  DEVICE Spot find(unsigned pixel) const {
    const unsigned line = pixel / P::COLUMNS, item = BLOCK_ITEMS > 1 ? line / P::ROWS : 0;
    return find(item, line - item * P::ROWS, pixel % P::COLUMNS);
  }
};

// After this, every patch begun so far is whole, and every thread has finished its earlier reads.
// A thread calls `finish` once its own copies have arrived.
template <class F> DEVICE void await_patches(F finish) {
  commit_copies();
  wait_copies<0>();
  finish();
  __syncthreads();  // the patches are whole
}

// The pixels of a patch whose mask is zero. A K of zero would not hide a NaN there.
template <class P> struct MaskedPixels {
  static constexpr int ROUNDS = covering(P::PIXELS, THREADS);
  unsigned long long bits = 0;  // one for each of this thread's pixels
  static_assert(ROUNDS <= 64);

  DEVICE MaskedPixels(const Volume<const float>& mask, const Block& block, int slice, int top) {
    const Region<P, const float> region(mask, block, slice, top, 0);
    if (MASKED) UNROLL for (int round = 0; round < ROUNDS; ++round) {
      const unsigned pixel = pinned(round * THREADS + threadIdx.x);
      const auto spot = region.find(pixel);
      const bool is_held = spot.is_held & (pixel < P::PIXELS);
      const float value = is_held ? load_global<float>(advanced(region.data, spot.offset)) : 1;
      bits |= (value == 0 ? 1ull : 0) << round;
    }
  }

  // Zeroes them in a patch that is whole, and leaves it whole.
  template <int VECTORS> DEVICE void clear(char* patch) const {
    if (MASKED) await_patches([&] {
      unsigned pixel = threadIdx.x;
      ROLLED for (auto rest = bits; rest; rest >>= 1, pixel += THREADS)
        if (rest & 1) UNROLL for (int v = 0; v < VECTORS; ++v)
          store_shared(patch + v * P::PLANE + P::place(pixel), PixelVector{});
    });
  }
};
