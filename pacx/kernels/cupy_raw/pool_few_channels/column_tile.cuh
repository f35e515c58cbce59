// How pooling of a few channels shares out a picture. blocks.py chooses the constants.
//
// A block owns a TILE of outputs in CHANNELS channels of one item and head. A thread owns a column
// of OWN outputs at a time, and a warp's columns lie side by side. The tile's rows, and its slices
// in a volume, are a step apart, so that the next output down always starts at the next input row.
//
// In a transposed operator a position meets only every TAP_STEP-th tap of the FULL_WINDOW, from its
// phase on. The WINDOW counts just those, and for some phases its last lies beyond the full window.
//
// Arrays may have any strides and any alignment: one compiled kernel serves every size and layout.
#pragma once
#include "../common/cells.cuh"
#include "../common/picture.cuh"

#ifndef PLANNED
constexpr Point TILE = {1, 32, 64};
constexpr Point UP = {1, 1, 1};  // so many outputs in a row start at the same input
constexpr Point FULL_WINDOW = {1, 9, 9}, TAP_STEP = {1, 1, 1};
constexpr int HEAD_CHANNELS = 3;  // of x
constexpr int CHANNELS = 3;       // of those, that one block takes
constexpr int RESIDENT = 2;       // blocks on a multiprocessor
#endif

constexpr int OWN = 4;
constexpr int GROUPS = covering(HEAD_CHANNELS, CHANNELS);

#define EACH_OWN(j) UNROLL for (int j = 0; j < OWN; ++j)
#define EACH_CHANNEL(c) UNROLL for (int c = 0; c < CHANNELS; ++c)

DEVICE int output_step(int axis) { return DILATION[axis] * UP[axis]; }

// Division of a number below 2^31 by a product and a shift.
struct Radix {
  Field value, multiplier, shift;

  // Removes and returns the number's fastest digit.
  DEVICE int take(unsigned& number) const {
    const unsigned all = number;
    number = 1ull * all * unsigned(multiplier) >> int(shift);
    return all - number * unsigned(value);
  }
};

struct Frame {
  Radix heads, tiles[3], residues[2];  // the tiles of different residues interleave
  Field input[3], output[3], padding[3];
};

struct Tile {
  const Frame& frame;
  Index item, head, number;  // `number` counts tiles, and is the same for every head
  Index first_channel;
  int group, repeated;  // a head's last group may start with channels that the one before writes
  Point corner;

  DEVICE Tile(const Frame& frame) : frame(frame) {
    unsigned rest = blockIdx.x / GROUPS;
    group = blockIdx.x % GROUPS;
    repeated = group == GROUPS - 1 ? GROUPS * CHANNELS - HEAD_CHANNELS : 0;
    head = frame.heads.take(rest);
    first_channel = head * HEAD_CHANNELS + group * CHANNELS - repeated;
    number = rest;
    const auto along = [&](int a) {
      const int residue = output_step(a) > 1 ? frame.residues[a].take(rest) : 0;
      return residue + frame.tiles[a].take(rest) * TILE[a] * output_step(a);
    };
    corner.x = frame.tiles[2].take(rest) * TILE.x;
    corner.y = along(1);
    corner.z = RANK == 3 ? along(0) : 0;
    item = rest;
  }

  // The input that an output reads at this tap of the WINDOW.
  DEVICE Point input(Point output, Point tap) const {
    return per_axis([&](int a) {
      if (UP[a] == 1) return output[a] + tap[a] * DILATION[a] - int(frame.padding[a]);
      const unsigned lifted = output[a] - int(frame.padding[a]) + UP[a] * WINDOW[a];  // above zero
      return int((lifted + UP[a] - 1) / UP[a]) - WINDOW[a] + tap[a];
    });
  }
};

// The outputs that a thread owns. The first `count` lie in the picture.
struct Column {
  Point top;
  int count;
  float* staged;  // the first tap of its first output, in the patch's first plane
  Point phase;

  DEVICE int full_tap(int a, int t) const { return phase[a] + t * TAP_STEP[a]; }
  DEVICE bool lacks_last_tap(int a) const {
    return FULL_WINDOW[a] % TAP_STEP[a] && full_tap(a, WINDOW[a] - 1) >= FULL_WINDOW[a];
  }
};

// `data + offset` in one instruction, as `advanced` has it, for plain loads and stores.
template <class T> DEVICE T* element(T* data, Index offset) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Index) == 4)
    return static_cast<T*>(__cvta_global_to_generic(Field(advanced(data, offset))));
#endif
  return data + offset;
}

// N channels of the tile's item, in an image that starts at the origin.
template <class T, int N> struct Channels {
  const Image<T>& image;
  T* first;

  DEVICE Channels(const Image<T>& image, const Tile& tile, Index channel)
      : image(image),
        first(image.data + (tile.item * Index(image.item) + channel * Index(image.channel))) {}

  // Channel c, so many rows below `top`.
  DEVICE T* at(int c, Point top, int rows) const {
    const Index offset = dot(top, image.stride) + rows * Index(image.stride[1]);
    return element(first + c * image.channel, offset);
  }
  DEVICE T* at(int c, const Column& column, int j) const {
    return at(c, column.top, j * output_step(1));
  }

  // Zero at outputs that lie outside the picture.
  template <class Value>
  DEVICE void fetch(const Column& column, Loaded<Value> (&to)[N][OWN]) const {
    EACH_OWN(j) UNROLL for (int c = 0; c < N; ++c) {
      const T* address = at(c, column, j);
      to[c][j] = {};
      if (j < column.count) to[c][j].load(address);
    }
  }

  // Leaves out the first `skipped` channels.
  DEVICE void store(const Column& column, const float (*values)[OWN], int skipped = 0) const {
    EACH_OWN(j) UNROLL for (int c = 0; c < N; ++c) {
      T* address = at(c, column, j);
      if (j < column.count && c >= skipped) narrow(values[c][j], *address);
    }
  }
};
