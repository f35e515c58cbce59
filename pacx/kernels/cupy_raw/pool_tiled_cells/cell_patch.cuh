// How the tiled kernels for windows of cells stream channels past the K in their registers.
//
// A vector here is 16 bytes of consecutive channels of one pixel. In a step, each thread works on
// one vector, and LANES adjacent threads take the same pixels with the next vectors: with
// channels last, that is what makes a warp's loads and stores adjacent.
//
// Unlike picture_patch.cuh, this loader goes through registers. So it can gather a vector from
// planar channels and widen it, and a tap then costs one load from shared memory in any layout.
#pragma once
#include "../common/cells.cuh"
#include "../common/primitives.cuh"

#ifndef PLANNED
constexpr int CHANNELS = 256;    // of one head
constexpr int LANES = 1;         // or 4
constexpr bool WHOLE_VECTORS = false;  // every vector lies in memory as one, and is aligned
constexpr bool WIDENED = true;   // shared memory holds a vector of halves as two of floats
constexpr bool MASKED = false;
#endif

using Words = Packet<Word, 4>;
constexpr bool HALVES = sizeof(Stored) == 2;
constexpr int VECTOR_CHANNELS = 16 / sizeof(Stored), STEP_CHANNELS = VECTOR_CHANNELS * LANES;
// The most channels that a vector has.
constexpr int LIVE = CHANNELS < VECTOR_CHANNELS ? CHANNELS : VECTOR_CHANNELS;
constexpr int STEPS = (CHANNELS + STEP_CHANNELS - 1) / STEP_CHANNELS;

#define EACH_CHANNEL(c) UNROLL for (int c = 0; c < LIVE; ++c)

DEVICE int channel_lane() { return threadIdx.x % LANES; }

// How many channels this thread has in a step.
DEVICE int live_in(int step) {
  const bool is_even = CHANNELS % STEP_CHANNELS == 0 || (LANES == 1 && STEPS == 1);
  return is_even ? LIVE : CHANNELS - step * STEP_CHANNELS - channel_lane() * VECTOR_CHANNELS;
}

template <class T = Stored> DEVICE float channel_of(const Words& words, int c) {
  if constexpr (HALVES) return widen_half<T>(words[c / 2], c % 2);
  else return __uint_as_float(words[c]);
}

// One head of one item of a picture, from the first channel of this thread's lane.
template <class T> struct Channels {
  const Image<T>& image;
  T* first;

  DEVICE Channels(const Image<T>& image, Index n, Index head)
      : image(image), first(&image(n, head * CHANNELS + channel_lane() * VECTOR_CHANNELS, {})) {}

  DEVICE Index offset(int y, int x) const {
    return y * Index(image.stride[1]) + x * Index(image.stride[2]);
  }
  DEVICE T* at(Index offset, int step, int c = 0) const {
    const Index stride = WHOLE_VECTORS ? 1 : Index(image.channel);
    return first + (offset + step * STEP_CHANNELS * stride) + Field(stride) * c;
  }

  template <class S = Stored>
  DEVICE void store(Index offset, int step, const float (&values)[VECTOR_CHANNELS]) const {
    if constexpr (WHOLE_VECTORS) {
      Words words;
      UNROLL for (int w = 0; w < 4; ++w) {
        if constexpr (HALVES) words[w] = pack_pair<S>(values[2 * w], values[2 * w + 1]);
        else words[w] = __float_as_uint(values[w]);
      }
      if (live_in(step) > 0) store_global(at(offset, step), words);
    } else {
      EACH_CHANNEL(c) if (c < live_in(step)) narrow(values[c], *at(offset, step, c));
    }
  }
};

// A vector on its way from memory. Channels past the head's last are zero.
struct Fetched {
  Words vector;
  Loaded<Stored> scalars[VECTOR_CHANNELS];

  DEVICE void fetch(const Channels<const Stored>& from, Index offset, int step) {
    if constexpr (WHOLE_VECTORS) {
      vector = live_in(step) > 0 ? load_global<Words>(from.at(offset, step)) : Words{};
    } else {
      UNROLL for (int c = 0; c < VECTOR_CHANNELS; ++c) {
        scalars[c] = {};
        if (c < LIVE && c < live_in(step)) scalars[c].load(from.at(offset, step, c));
      }
    }
  }

  DEVICE float operator[](int c) const {
    return WHOLE_VECTORS ? channel_of(vector, c) : widen(scalars[c].get());
  }

  DEVICE Word word(int w) const { return WHOLE_VECTORS ? vector[w] : word(scalars, w); }
  static DEVICE Word word(const Loaded<float>* from, int w) {
    return __float_as_uint(from[w].value);
  }
  template <class T> static DEVICE Word word(const Loaded<T, 2>* from, int w) {
    return gather_halves(from[2 * w].bits, from[2 * w + 1].bits, 0);
  }
};

// ROWS by COLUMNS pixels of a picture in shared memory, twice: one step is written while the one
// before is still read. A row takes the room of PITCH pixels.
template <int ROWS, int COLUMNS, int PITCH = COLUMNS> struct Patch {
  static constexpr int PIECES = 1 + WIDENED, PIECE = ROWS * PITCH * LANES;
  static constexpr int COUNT = ROWS * COLUMNS * LANES, TURNS = (COUNT + THREADS - 1) / THREADS;
  const Channels<const Stored>& picture;
  Index offsets[TURNS];
  bool held[TURNS] = {};
  Fetched fetched[TURNS] = {};

  // source(row, column) is the pixel to hold there. Zeros stand where it is no cell.
  template <class F>
  DEVICE Patch(const Channels<const Stored>& picture, F source) : picture(picture) {
    for_each_turn([&](int turn, int row, int column) {
      const Point from = source(row, column);
      held[turn] = is_cell(from);
      offsets[turn] = picture.offset(from.y, from.x);
      if (!held[turn]) UNROLL for (int piece = 0; piece < 2 * PIECES; ++piece)
        store_shared(at(0, row, column) + piece * PIECE, Words{});
    });
  }

  template <class F> static DEVICE void for_each_turn(F f) {
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
      const int vector = turn * THREADS + threadIdx.x, pixel = vector / LANES;
      if ((turn + 1) * THREADS <= COUNT || vector < COUNT)
        f(turn, pixel / COLUMNS, pixel % COLUMNS);
    }
  }

  // This thread's vector of a pixel.
  static DEVICE Words* at(int step, int row, int column) {
    Words* vectors = reinterpret_cast<Words*>(shared_memory()) + step % 2 * PIECES * PIECE;
    return vectors + (row * PITCH + column) * LANES + channel_lane();
  }

  // The channels of the pixel that is so far from `corner`.
  static DEVICE void read(const Words* corner, int down, int right,
                          float (&values)[VECTOR_CHANNELS]) {
    Words pieces[PIECES];
    UNROLL for (int piece = 0; piece < PIECES; ++piece)
      pieces[piece] = load_shared<Words>(corner + (down * PITCH + right) * LANES + piece * PIECE);
    EACH_CHANNEL(c)
      values[c] = WIDENED ? __uint_as_float(pieces[c / 4][c % 4]) : channel_of(pieces[0], c);
  }

  static DEVICE void write(Words* to, const Fetched& from, bool is_held) {
    UNROLL for (int piece = 0; piece < PIECES; ++piece) {
      Words words;
      UNROLL for (int w = 0; w < 4; ++w)
        words[w] = WIDENED ? __float_as_uint(from[4 * piece + w]) : from.word(w);
      if (is_held) store_shared(to + piece * PIECE, words);
    }
  }

  // Calls work(step, prefetch) for each from `first` to `end`, once the patch holds it. It must
  // call prefetch() early: that starts the next step's loads, and also(step) for any others.
  template <class Fetch, class Work> DEVICE void stream(int first, int end, Fetch also, Work work) {
    const auto fetch = [&](int step) {
      UNROLL for (int turn = 0; turn < TURNS; ++turn)
        if (held[turn]) fetched[turn].fetch(picture, offsets[turn], step);
    };
    fetch(first), also(first);
    ROLLED for (int step = first; step < end; ++step) {
      for_each_turn([&](int turn, int row, int column) {
        write(at(step, row, column), fetched[turn], held[turn]);
      });
      __syncthreads();  // this step has been written, and the one before has been read
      work(step, [&] { if (step + 1 < end) fetch(step + 1), also(step + 1); });
    }
  }
};

// The blocks of a launch, and the steps that each takes: few blocks share out the channels.
struct Tiling {
  Field tiles[2], splits, steps, heads;
};

struct Block {
  Index item, head;
  int row, column;  // of its tile
  int first_step, end_step;

  DEVICE explicit Block(const Tiling& tiling) {
    item = block_index();
    column = int(take(item, tiling.tiles[1])), row = int(take(item, tiling.tiles[0]));
    first_step = int(take(item, tiling.splits) * Index(tiling.steps));
    end_step = min(first_step + int(tiling.steps), STEPS);
    head = take(item, tiling.heads);
  }
};
