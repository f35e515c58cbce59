// Moves the first VECTORS vectors of a patch P between global and shared memory, in any layout and
// alignment. Pixels outside the picture, and channels from `count` on, are zeros in the patch.
//
// Each kind of access has a way of its own. Whatever moves 4 bytes or more arrives by cp.async, and
// 16-bit elements pass through registers.
#pragma once
#include "patch.cuh"

#ifndef PLANNED
constexpr int MOVING_WARPS = 4;  // the last so many of a block move its patches
#endif

constexpr int MOVERS = MOVING_WARPS * WARP;
DEVICE unsigned mover() { return threadIdx.x - (THREADS - MOVERS); }

template <class P>
constexpr bool IS_ASYNC =
    P::ACCESS == BY_ROWS || P::ACCESS >= 4 || sizeof(typename P::Element) == 4;

// Calls f(slot) for this thread's share of so many slots.
template <int SLOTS, class F> DEVICE void for_each_slot(F f) {
  ROLLED for (int round = 0; round < covering(SLOTS, MOVERS); ++round) {
    const unsigned slot = pinned(round * MOVERS + mover());
    if (SLOTS % MOVERS == 0 || slot < SLOTS) f(slot);
  }
}

// The same for loads through registers: fetch(slot, values) for up to BATCH slots, and then their
// put(values). Nested, because a value that some path leaves unset keeps its register around any
// outer loop.
template <int SLOTS, int VALUES, int BATCH, class Fetch>
DEVICE void load_slots(int round, Fetch fetch) {
  const unsigned slot = pinned(round * MOVERS + mover());
  if (slot >= SLOTS) return;
  Word values[VALUES];
  const auto put = fetch(slot, values);
  if constexpr (BATCH > 1) load_slots<SLOTS, VALUES, BATCH - 1>(round + 1, fetch);
  put(values);
}

template <int SLOTS, int VALUES, int REGISTERS, class Fetch>
DEVICE void load_in_batches(Fetch fetch) {
  constexpr int ROUNDS = covering(SLOTS, MOVERS);
  constexpr int BATCH = covering(ROUNDS, covering(ROUNDS, larger(REGISTERS / VALUES, 1)));
  ROLLED for (int round = 0; round < ROUNDS; round += BATCH)
    load_slots<SLOTS, VALUES, BATCH>(round, fetch);
}

// A thread takes a few vectors of one pixel, so that a warp runs along a row of each channel.
template <class P, int VECTORS, class T> struct ByElements {
  static constexpr int most_that_divide(int n) { return VECTORS % n ? most_that_divide(n - 1) : n; }
  static constexpr int AT_ONCE = most_that_divide(24 / P::LENGTH), VALUES = AT_ONCE * P::LENGTH;
  static constexpr int SLOTS = VECTORS / AT_ONCE * P::PIXELS;

  struct Slot {
    T* first;
    char* place;
    int stride;  // a slot's own, so that each address is one multiply-add that none shares
    int channels;
    bool is_held;

    // Outside the picture it is the first pixel, which costs less than a test of each load.
    DEVICE Slot(const Region<P, T>& region, int count, char* patch, unsigned slot) {
      const unsigned run = VECTORS == AT_ONCE ? 0 : slot / P::PIXELS;
      const unsigned pixel = slot - run * P::PIXELS;
      const auto spot = region.find(pixel);
      place = patch + pinned(run * AT_ONCE * P::PLANE + P::place(pixel));
      channels = count >= VECTORS * P::LENGTH ? VALUES : count - int(run) * VALUES;
      is_held = spot.is_held, stride = is_held ? region.volume.channel : 0;
      first = advanced(region.data, is_held ? spot.offset + run * VALUES * stride : 0);
    }
    DEVICE T* value(int i) const { return i ? advanced(first, stride, i) : first; }
  };

  template <int REGISTERS>
  static DEVICE void load(const Region<P, T>& region, int count, char* patch) {
    if constexpr (sizeof(T) == 4) {
      for_each_slot<SLOTS>([&](unsigned slot) {
        const Slot s(region, count, patch, slot);
        UNROLL for (int i = 0; i < VALUES; ++i)
          copy_async<4>(s.place + i / 4 * P::PLANE + i % 4 * 4, s.value(i),
                        s.is_held & (i < s.channels));
      });
    } else {
      load_in_batches<SLOTS, VALUES, REGISTERS>([&](unsigned slot, Word* halves) {
        const Slot s(region, count, patch, slot);
        UNROLL for (int i = 0; i < VALUES; ++i)
          halves[i] = i < s.channels ? load_16_bits(s.value(i)) : 0;
        return [s](const Word* loaded) {
          const Word bytes = s.is_held ? 0x5410 : 0x3232;  // a loaded half's bytes 2 and 3 are zero
          UNROLL for (int v = 0; v < AT_ONCE; ++v, loaded += 8) {
            PixelVector vector;
            UNROLL for (int w = 0; w < 4; ++w)
              vector[w] = __byte_perm(loaded[2 * w], loaded[2 * w + 1], bytes);
            store_shared(s.place + v * P::PLANE, vector);
          }
        };
      });
    }
  }

  static DEVICE void store(const Region<P, T>& region, int count, char* patch) {
    for_each_slot<SLOTS>([&](unsigned slot) {
      const Slot s(region, count, patch, slot);
      if (s.is_held) UNROLL for (int v = 0; v < AT_ONCE; ++v) {
        const auto vector = load_shared<PixelVector>(s.place + v * P::PLANE);
        UNROLL for (int i = 0; i < P::LENGTH; ++i) {
          const int c = v * P::LENGTH + i;
          if (c >= s.channels) continue;
          if constexpr (sizeof(T) == 4) store_global(s.value(c), vector[i]);
          else store_global<unsigned short>(s.value(c), vector[i / 2] >> i % 2 * 16);
        }
      }
    });
  }
};

// A thread takes ACCESS bytes of each pixel down a column, so a warp runs through the channels.
template <class P, int VECTORS, class T> struct ByChannels {
  static constexpr int BYTES = P::ACCESS, PER_PIXEL = VECTORS * PIXEL_BYTES / BYTES;
  static constexpr int SLOTS = BLOCK_ITEMS * P::COLUMNS * PER_PIXEL;

  // A column's pixels lie one stride apart. Otherwise each is looked up.
  static constexpr bool EVEN_ROWS = !LINE && !Region<P, T>::BORDERED;

  // A bit for each of the patch's rows that the picture has.
  static DEVICE unsigned held_rows(const Region<P, T>& region) {
    const int top = pinned(region.corner.y);
    const auto above = [&](int y) {
      return (1u << min(unsigned(max(y - top + P::ROW_STEP - 1, 0)) / P::ROW_STEP, 31u)) - 1;
    };
    return above(region.volume.rows) & ~above(0);
  }

  struct Slot {
    T* first;
    char* place;
    int stride, offsets[P::ROWS];
    unsigned rows = 0;

    DEVICE Slot(const Region<P, T>& region, int count, char* patch, unsigned held, unsigned slot) {
      const unsigned byte = slot % PER_PIXEL * BYTES, channel = byte / sizeof(T);
      const unsigned item = BLOCK_ITEMS > 1 ? slot / (PER_PIXEL * P::COLUMNS) : 0;
      const unsigned column = slot / PER_PIXEL - item * P::COLUMNS;
      const auto spot = region.find(item, 0, column);
      place = patch + pinned(byte / PIXEL_BYTES * P::PLANE + byte % PIXEL_BYTES +
                             P::place(item * P::ROWS * P::COLUMNS + column));
      if (EVEN_ROWS) rows = spot.has_column ? held : 0;
      else UNROLL for (int row = 0; row < P::ROWS; ++row) {
        const auto own = region.find(item, row, column);
        offsets[row] = own.offset + channel, rows |= unsigned(own.is_held) << row;
      }
      if (count < VECTORS * P::LENGTH && int(channel) >= count) rows = 0;
      stride = rows ? int(region.volume.row) * P::ROW_STEP : 0;
      first = EVEN_ROWS ? advanced(region.data, spot.offset + channel) : region.data;
    }
    DEVICE T* value(int row) const {
      if (!EVEN_ROWS) return advanced(first, offsets[row]);
      return row ? advanced(first, stride, row) : first;
    }
    DEVICE Word holds(int row) const { return rows & 1u << row; }
  };

  template <int REGISTERS>
  static DEVICE void load(const Region<P, T>& region, int count, char* patch) {
    const unsigned held = held_rows(region);
    if constexpr (BYTES >= 4) {
      for_each_slot<SLOTS>([&](unsigned slot) {
        const Slot s(region, count, patch, held, slot);
        UNROLL for (int row = 0; row < P::ROWS; ++row)
          copy_async<BYTES>(s.place + row * P::ROW, s.value(row), s.holds(row));
      });
    } else {
      load_in_batches<SLOTS, P::ROWS, REGISTERS>([&](unsigned slot, Word* halves) {
        const Slot s(region, count, patch, held, slot);
        UNROLL for (int row = 0; row < P::ROWS; ++row)
          halves[row] = s.holds(row) ? load_16_bits(s.value(row)) : 0;
        return [s](const Word* loaded) {
          UNROLL for (int row = 0; row < P::ROWS; ++row)
            store_shared<unsigned short>(s.place + row * P::ROW, loaded[row]);
        };
      });
    }
  }

  static DEVICE void store(const Region<P, T>& region, int count, char* patch) {
    using Moved = typename Either<BYTES == 2, unsigned short, Packet<Word, (BYTES + 2) / 4>>::Type;
    const unsigned held = held_rows(region);
    for_each_slot<SLOTS>([&](unsigned slot) {
      const Slot s(region, count, patch, held, slot);
      if (s.rows) UNROLL for (int row = 0; row < P::ROWS; ++row) {
        const auto value = load_shared<Moved>(s.place + row * P::ROW);
        if (s.holds(row)) store_global(s.value(row), value);
      }
    });
  }
};

// A lane takes LENGTH adjacent pixels of LENGTH channels, a vector of each channel. Those land
// where the pixels' vectors belong, and the warp that copied them then transposes them in place.
template <class P, int VECTORS, class T> struct ByRows {
  static constexpr int LENGTH = P::LENGTH, FACTOR = P::FACTOR;

  // From the start of a share. It is swizzled, so that eight lanes write to different banks.
  static DEVICE int landing(unsigned loader, unsigned channel) {
    constexpr unsigned SITES = LENGTH / FACTOR;
    const unsigned site = channel / FACTOR ^ loader / (8 / SITES) % SITES;
    return channel % FACTOR * P::PHASE + (loader * SITES + site) * PIXEL_BYTES;
  }

  // Calls f(vector, first pixel, place) for this warp's shares.
  template <class F> static DEVICE void for_each_share(char* patch, F f) {
    ROLLED for (unsigned i = pinned(mover() / WARP); i < VECTORS * P::SHARES; i += MOVING_WARPS) {
      const unsigned vector = i / P::SHARES, first = i % P::SHARES * P::SHARE;
      f(vector, first, patch + vector * P::PLANE + first / FACTOR * PIXEL_BYTES);
    }
  }

  template <int> static DEVICE void load(const Region<P, T>& region, int count, char* patch) {
    for_each_share(patch, [&](int vector, unsigned first, char* share) {
      const unsigned own = pinned(lane()), pixel = first + own * LENGTH;
      if (P::SHARE < WARP * LENGTH && own * LENGTH >= P::SHARE) return;
      const auto spot = region.find(pixel);
      const bool is_held = spot.is_held & (P::PADDED == P::PIXELS || pixel < P::PIXELS);
      const int stride = is_held ? region.volume.channel : 0;
      const int channels = count >= VECTORS * LENGTH ? LENGTH : count - vector * LENGTH;
      T* from = advanced(region.data, spot.offset + vector * LENGTH * stride);
      UNROLL for (int c = 0; c < LENGTH; ++c)
        copy_async<16>(share + landing(own, c), advanced(from, stride, c),
                       is_held & (c < channels));
    });
  }

  // One ldmatrix takes 32 pixels. A matrix is the 8 channels of one loader's 16-bit pixels, or one
  // channel of eight loaders' float32 pixels.
  static DEVICE void transpose(char* patch) {
    constexpr int LOADS = P::SHARE / WARP, STEP = WARP / FACTOR * PIXEL_BYTES;
    const auto converge = [] { __syncwarp(); };  // lanes read and overwrite each other's vectors
    converge();
    for_each_share(patch, [&](int, unsigned, char* share) {
      const unsigned own = pinned(lane()), matrix = own / 8, row = own % 8;
      PixelVector words[LOADS];
      UNROLL for (int i = 0; i < LOADS; ++i) {
        const int from = LENGTH == 8 ? landing(i % 2 * 4 + matrix, row) : landing(row, matrix);
        const int steps = LENGTH == 8 ? i - i % 2 : i;  // the swizzle repeats after eight loaders
        load_matrices<LENGTH == 8>(words[i].part, share + from + steps * STEP);
      }
      converge();
      char* to = pinned(share + (LENGTH == 8 ? P::place(own / 4) + own % 4 * 4 : P::place(own)));
      UNROLL for (int i = 0; i < LOADS; ++i) {
        if constexpr (LENGTH == 4) store_shared(to + i * STEP, words[i]);
        else UNROLL for (int m = 0; m < 4; ++m)
          store_shared(to + i * STEP + m * STEP / 4, words[i][m]);
      }
    });
  }

  // A thread writes a word of each channel. Of two 16-bit pixels, every other four lanes read the
  // second first, which is in other banks.
  static DEVICE void store(const Region<P, T>& region, int count, char* patch) {
    if constexpr (LENGTH == 4) ByElements<P, VECTORS, T>::store(region, count, patch);
    else for_each_slot<P::PIXELS / 2>([&](unsigned slot) {
      const auto spot = region.find(2 * slot);
      const unsigned swapped = FACTOR == 1 && slot & 4;
      const char* first = patch + pinned(P::place(2 * slot + swapped));
      const char* second = patch + pinned(P::place(2 * slot + 1 - swapped));
      const Word halves[] = {swapped ? 0x1054u : 0x5410u, swapped ? 0x3276u : 0x7632u};
      const int stride = spot.is_held ? region.volume.channel : 0;
      T* to = advanced(region.data, spot.offset);
      if (spot.is_held) UNROLL for (int v = 0; v < VECTORS; ++v) {
        const auto a = load_shared<PixelVector>(first + v * P::PLANE);
        const auto b = load_shared<PixelVector>(second + v * P::PLANE);
        UNROLL for (int i = 0; i < LENGTH; ++i) {
          const int c = v * LENGTH + i;
          const Word pair = __byte_perm(a[i / 2], b[i / 2], halves[i % 2]);
          if (c < count) store_global(advanced(to, stride, c), pair);
        }
      }
    });
  }
};

template <class P, int VECTORS, class T>
using Transfer = typename Either<P::ACCESS == BY_ELEMENTS, ByElements<P, VECTORS, T>,
                                 typename Either<P::ACCESS == BY_ROWS, ByRows<P, VECTORS, T>,
                                                 ByChannels<P, VECTORS, T>>::Type>::Type;

// Begins to fill a patch, with loads in flight in up to so many registers.
template <class P, int VECTORS, int REGISTERS = 48, class T>
DEVICE void load_patch(const Region<P, T>& region, int count, char* patch) {
  Transfer<P, VECTORS, T>::template load<REGISTERS>(region, count, patch);
}

// What `await_patches` must do for such a patch.
template <class P, int VECTORS> DEVICE void finish_patch(char* patch) {
  if constexpr (P::ACCESS == BY_ROWS) ByRows<P, VECTORS, typename P::Element>::transpose(patch);
}

template <class P, int VECTORS> DEVICE void await_patch(char* patch) {
  await_patches([&] { finish_patch<P, VECTORS>(patch); });
}

template <class P, int VECTORS, class T>
DEVICE void store_patch(const Region<P, T>& region, int count, char* patch) {
  Transfer<P, VECTORS, T>::store(region, count, patch);
}
