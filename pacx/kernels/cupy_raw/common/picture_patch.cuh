// Some channels of a tile and its halo, in shared memory, and a ring of such patches.
//
// A patch is [plane][row][column]. A plane has one channel or, where channels-last memory allows
// wide copies, a vector of them. Either way a tap is an immediate offset, and eight rows of
// `load_matrices` lie in different banks.
#pragma once
#include "picture_tile.cuh"

// Rows start PITCH columns apart. RUN is how many elements of a row move at once, if the access is
// WIDE and not CHANNELS_LAST.
template <class T, int ACCESS, int DEPTH, int HEIGHT, int WIDTH, int PITCH = WIDTH,
          int RUN = 16 / sizeof(T)>
struct PicturePatch {
  static constexpr bool INTERLEAVED = ACCESS == (CHANNELS_LAST | WIDE);
  static constexpr int PLANE_DEPTH = INTERLEAVED ? 16 / sizeof(T) : 1;
  static constexpr int PLANE_BYTES =
      rounded_up(HEIGHT * PITCH * PLANE_DEPTH * sizeof(T), 128) + (INTERLEAVED ? 64 : 16);
  static constexpr int BYTES = DEPTH / PLANE_DEPTH * PLANE_BYTES;

  char* memory;

  DEVICE T* at(int channel, int row, int column) const {
    T* plane = reinterpret_cast<T*>(memory + unsigned(channel) / PLANE_DEPTH * PLANE_BYTES);
    return plane + (row * PITCH + column) * PLANE_DEPTH + unsigned(channel) % PLANE_DEPTH;
  }

  // N channels of a pixel, from a multiple of N.
  template <int N> DEVICE Packet<T, N> channels(int first, int row, int column) const {
    if constexpr (N <= PLANE_DEPTH) return load_shared<Packet<T, N>>(at(first, row, column));
    Packet<T, N> values;
    UNROLL for (int c = 0; c < N; ++c) values[c] = *at(first + c, row, column);
    return values;
  }

  // Two half values of a channel, in adjacent columns from an even one.
  DEVICE void store_pair(int channel, int row, int column, Word pair) const {
    T* element = at(channel, row, column);
    if constexpr (INTERLEAVED) element[0].bits = pair, element[PLANE_DEPTH].bits = pair >> 16;
    else store_shared(element, pair);
  }

  // Four blocks of 8 channels by 8 columns, of which a lane names number `lane() / 8`. Their rows
  // in the registers are channels if CHANNEL_ROWS, else columns.
  template <bool CHANNEL_ROWS>
  DEVICE void load_blocks(Word (&words)[4], int channel, int row, int column) const {
    const int line = lane() % 8;
    load_matrices<CHANNEL_ROWS == INTERLEAVED>(
        words, INTERLEAVED ? at(channel, row, column + line) : at(channel + line, row, column));
  }

  // Starts to copy `count` channels from `first`. All else, and all outside the picture, is zero.
  DEVICE void fetch(const Picture<const T>& picture, Index n, Index first, int count,
                    Pixel corner) const {
    copy<WIDEST, false>(picture, n, first, count, corner, nullptr);
  }

  // The same for a picture of inputs, which has the call's border. It is zero where `mask` is.
  DEVICE void fetch_inputs(const Picture<const T>& picture, Index n, Index first, int count,
                           Pixel corner, const Picture<const float>* mask = nullptr) const {
    if constexpr (BORDER_COPIES && ACCESS == WIDE) {  // a run of the border is no run in memory
      if (corner.x < 0 || corner.x + WIDTH > int(picture.columns))
        return copy<1, true>(picture, n, first, count, corner, mask);
    }
    copy<WIDEST, BORDER_COPIES>(picture, n, first, count, corner, mask);
  }

  // Writes the part of `count` channels that lies in the picture.
  DEVICE void flush(const Picture<T>& picture, Index n, Index first, int count,
                    Pixel corner) const {
    Walk<WIDEST, false>::run(*this, picture, n, first, count, corner, nullptr, [](auto for_each) {
      for_each([](int, T* staged, T* target, bool held) {
        if (held) store_global(target, load_shared<Packet<T, WIDEST>>(staged));
      });
    });
  }

 private:
  static constexpr int WIDEST = !(ACCESS & WIDE) ? 1 : INTERLEAVED ? PLANE_DEPTH : RUN;
  static constexpr bool BY_ROWS = ACCESS & CHANNELS_LAST;

  template <int PIECE, bool BORDERED>
  DEVICE void copy(const Picture<const T>& picture, Index n, Index first, int count, Pixel corner,
                   const Picture<const float>* mask) const {
    using Pieces = Walk<PIECE, BORDERED>;
    Pieces::run(*this, picture, n, first, count, corner, mask, [](auto for_each) {
      if constexpr (PIECE * sizeof(T) >= 4) {
        for_each([](int, T* staged, const T* source, bool held) {
          copy_async<PIECE * sizeof(T)>(staged, source, held);
        });
      } else {  // too small for a copy: all are loaded before the first is stored
        Loaded<T> values[Pieces::STEPS] = {};
        for_each([&](int step, T*, const T* source, bool held) {
          if (held) values[step].load(source);
        });
        for_each([&](int step, T* staged, const T*, bool) { *staged = values[step].get(); });
      }
    });
  }

  // Shares out the patch in pieces of PIECE elements. The slowest axis in memory cuts it into
  // slices. In each turn a thread takes the same piece of several slices, so that it finds their
  // addresses by adding.
  template <int PIECE, bool BORDERED> struct Walk {
    static constexpr int SLICES = BY_ROWS ? HEIGHT : DEPTH;
    static constexpr int LINE = (BY_ROWS ? DEPTH : WIDTH) / PIECE;
    static constexpr int PIECES = LINE * (BY_ROWS ? WIDTH : HEIGHT);  // of a slice
    static constexpr int STEPS = covering(SLICES, larger(THREADS / PIECES, 1));
    static constexpr int ABREAST = covering(SLICES, STEPS);
    static constexpr int ROW_HOP = BY_ROWS ? ABREAST : 0, CHANNEL_HOP = BY_ROWS ? 0 : ABREAST;
    // Unrolled turns each keep their addresses in registers, so long walks are rolled.
    static constexpr int TURNS = covering(ABREAST * PIECES, THREADS);
    static constexpr bool IS_LONG = TURNS > 16 || ACCESS == CHANNELS_LAST || BORDERED;
    static constexpr int UNROLLED_TURNS = IS_LONG ? 1 : TURNS;

    // Calls visit(for_each) once a turn. for_each(f) calls f(step, staged, element, held).
    template <class U, class F>
    static DEVICE void run(const PicturePatch& patch, const Picture<U>& picture, Index n,
                           Index first, int count, Pixel corner, const Picture<const float>* mask,
                           F visit) {
      const Field hop = ROW_HOP * DILATION.y * picture.row + CHANNEL_HOP * picture.channel;
#pragma unroll UNROLLED_TURNS
      for (int done = 0; done < ABREAST * PIECES; done += THREADS) {
        const unsigned index = done + threadIdx.x;
        if (ABREAST * PIECES % THREADS && index >= ABREAST * PIECES) break;
        const int slice = ABREAST > 1 ? index / PIECES : 0;
        const int line = (index - slice * PIECES) / LINE, along = index % LINE * PIECE;
        const int channel = BY_ROWS ? along : slice, row = BY_ROWS ? slice : line;
        const int column = BY_ROWS ? line : along;
        const auto pixel = [&](int step) {
          const Pixel p = {corner.y + (row + step * ROW_HOP) * DILATION.y,
                           corner.x + column + column / TAP_COLUMNS * (DILATION.x - TAP_COLUMNS)};
          return BORDERED ? through_border(picture, p) : p;
        };
        typename Either<(STEPS > 32), unsigned long long, Word>::Type hidden = 0;  // a bit a step
        if (MASKED && mask) UNROLL for (int step = 0; step < (BY_ROWS ? STEPS : 1); ++step)
          hidden |= decltype(hidden)(mask_value(*mask, n, pixel(step)) == 0) << step;
        T* const staged = patch.at(channel, row, column);
        visit([&](auto f) {
          const auto source = [&](int step) {
            return picture.at(n, first, pixel(step)) + channel * picture.channel;
          };
          constexpr int HOP = ROW_HOP * PITCH * PLANE_DEPTH + CHANNEL_HOP * PLANE_BYTES / sizeof(T);
          U* element = source(0);
          UNROLL for (int step = 0; step < STEPS; ++step, element += hop) {
            if ((step + 1) * ABREAST > SLICES && slice + step * ABREAST >= SLICES) break;
            if (BORDERED && BY_ROWS) element = source(step);
            const bool held = picture.holds(pixel(step)) & (channel + step * CHANNEL_HOP < count) &
                              !(hidden >> (BY_ROWS ? step : 0) & 1);
            f(step, staged + step * HOP, element, held);
          }
        });
      }
    }
  };
};

// Streams channels through a ring of LENGTH buffers, DEPTH at a time, with one barrier a step.
// `fetch` and `use` take a buffer's number, its first channel and how many it holds.
template <int LENGTH, int DEPTH, class Fetch> struct ChannelRing {
  int channels;
  Fetch fetch;

  DEVICE ChannelRing(int channels, Fetch fetch) : channels(channels), fetch(fetch) {
    ROLLED for (int buffer = 0; buffer < LENGTH - 1; ++buffer) start(buffer, buffer * DEPTH);
  }

  template <class Use> DEVICE void run(Use use) {
    int buffer = 0, free = LENGTH - 1;
    ROLLED for (int first = 0; first < channels; first += DEPTH) {
      wait_copies<LENGTH - 2>();
      __syncthreads();  // this step has landed, and the last has been read
      start(free, first + (LENGTH - 1) * DEPTH);
      use(buffer, first, min(channels - first, DEPTH));
      free = buffer;
      buffer = buffer + 1 < LENGTH ? buffer + 1 : 0;
    }
  }

 private:
  DEVICE void start(int buffer, int first) {
    if (first < channels) fetch(buffer, first, channels - first);
    commit_copies();
  }
};

template <int LENGTH, int DEPTH, class Fetch>
DEVICE ChannelRing<LENGTH, DEPTH, Fetch> start_ring(int channels, Fetch fetch) {
  return {channels, fetch};
}
