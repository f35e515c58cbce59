// The factors and sums of mma.sync, between a patch and a warp's registers.
//
// One mma takes a strip of 16 pixels, and gives a fragment of 8 channels: one vector of a 16-bit
// type, or two of float32. A lane is 4 * g + q, as in primitives.cuh.
#pragma once
#include "kernel_arrays.cuh"
#include "slabs.cuh"

constexpr bool TF32 = SAME<Operand, Tf32>;
constexpr int STRIP = 16, FRAGMENT_CHANNELS = 8;
constexpr int VECTOR_CHANNELS = PIXEL_BYTES / sizeof(Stored);
constexpr int FRAGMENT_VECTORS = FRAGMENT_CHANNELS / VECTOR_CHANNELS;

constexpr int vectors_of(int channels) {
  return covering(channels, FRAGMENT_CHANNELS) * FRAGMENT_VECTORS;
}

// Tensor cores would truncate a float32, which is biased.
DEVICE Word rounded(Word bits) {
  return TF32 ? round_to_tf32(__uint_as_float(bits)) : bits;
}

template <class T = Operand> DEVICE Word scaled(Word bits, Word factor) {
  if constexpr (SAME<T, Tf32>)
    return round_to_tf32(__uint_as_float(bits) * __uint_as_float(factor));
  else
    return multiply_pairs<T>(bits, factor);
}

// Some vectors of a strip of pixels. Word [v][h] is word q of vector v, of pixel g + 8h.
// ACROSS, for 16-bit types, it is channel g of vector v, of pixels 8h + 2q and 8h + 2q + 1.
template <int VECTORS, bool ACROSS = false> struct PixelFragment {
  Word words[VECTORS][2];

  // What this lane names to ldmatrix, of the strip that starts here.
  template <class P> static DEVICE const char* lane_in(const char* strip) {
    return pinned(strip + lane() % 8 * PIXEL_BYTES + lane() / 8 % 2 * P::EIGHT_COLUMNS +
                  (VECTORS > 1 ? lane() / STRIP * P::PLANE : 0));
  }

  template <class P> DEVICE void load(const char* pixel) {
    UNROLL for (int v = 0; v + 1 < VECTORS; v += 2) {
      Word pair[4];
      load_matrices<ACROSS>(pair, pixel + v * P::PLANE);
      UNROLL for (int i = 0; i < 4; ++i) words[v + i / 2][i % 2] = pair[i];
    }
    if (VECTORS % 2) load_matrices<ACROSS>(words[VECTORS - 1], pixel + (VECTORS - 1) * P::PLANE);
  }

  // Each word replaced by f(word, h).
  template <class F> DEVICE PixelFragment map(F f) const {
    PixelFragment result;
    UNROLL for (int v = 0; v < VECTORS; ++v)
      UNROLL for (int h = 0; h < 2; ++h) result.words[v][h] = f(words[v][h], h);
    return result;
  }
};

// A warp's weights, tap after tap in the order of use, as pack_fragments.cu lays them out. They
// come through L1 straight to registers, each a tap before its use. Of a slab of VECTORS vectors,
// word `n * VECTORS + v` is of vector v and fragment n.
template <int MOST_VECTORS, int FRAGMENTS> struct WeightStream {
  static constexpr int WORDS = MOST_VECTORS * FRAGMENTS;
  static constexpr int WIDTH = MOST_VECTORS % 2 ? 1 : WORDS % 4 ? 2 : 4;  // of a load

  const Word* from;
  Word words[WORDS];

  DEVICE WeightStream(const Word* packed, int slabs, int window, const RowPhase& phase) {
    const int taps_before = (window * WINDOW.y + phase.rows_before()) * WINDOW.x * slabs;
    from = advanced(packed, taps_before * WORDS * WARP + lane() * WIDTH);
    UNROLL for (int n = 0; n < FRAGMENTS; ++n) replace<MOST_VECTORS>(n);
  }

  // Fragments must be replaced in order. No later tap may have more than VECTORS vectors.
  template <int VECTORS> DEVICE void replace(int fragment) {
    const bool is_last = fragment == FRAGMENTS - 1;
    const int end = ((fragment + 1) * VECTORS + (is_last ? WIDTH - 1 : 0)) / WIDTH * WIDTH;
    UNROLL for (int w = 0; w < WORDS; w += WIDTH) {
      if (w < fragment * VECTORS / WIDTH * WIDTH || w >= end) continue;
      const auto part = load_global<Packet<Word, WIDTH>>(from + w * WARP);
      UNROLL for (int i = 0; i < WIDTH; ++i) words[w + i] = part[i];
    }
    if (is_last) from += WORDS * WARP;
  }
};

// sums += x w, for one fragment of the weights.
template <int VECTORS>
DEVICE void multiply(float (&sums)[4], const PixelFragment<VECTORS>& x, const Word* weights,
                     int fragment) {
  const Word* w = weights + fragment * VECTORS;
  UNROLL for (int v = 0; v + 1 < VECTORS; v += 2) {
    const Word a[] = {x.words[v][0], x.words[v][1], x.words[v + 1][0], x.words[v + 1][1]};
    mma<Operand>(sums, a, w[v], w[v + 1]);
  }
  if constexpr (VECTORS % 2) mma<Operand>(sums, x.words[VECTORS - 1], w[VECTORS - 1]);
}

// A strip of pixels by some fragments. Value [n][i] is of pixel g + 8 * (i / 2), and of channel
// 2q + i % 2 of fragment n.
template <int FRAGMENTS> struct Sums {
  float values[FRAGMENTS][4];

  // This lane's first value, of the strip that starts here.
  template <class P> static DEVICE char* lane_in(const char* strip) {
    const int byte = lane() % 4 * 2 * sizeof(Stored);
    return pinned(strip + byte / PIXEL_BYTES * P::PLANE + byte % PIXEL_BYTES +
                  lane() / 4 * PIXEL_BYTES);
  }
  template <class P> static constexpr int offset(int n, int h) {
    return n * FRAGMENT_VECTORS * P::PLANE + h * P::EIGHT_COLUMNS;
  }

  template <class P> DEVICE void store(char* first) const {
    UNROLL for (int n = 0; n < FRAGMENTS; ++n)
      UNROLL for (int h = 0; h < 2; ++h) {
        const float low = values[n][2 * h], high = values[n][2 * h + 1];
        if constexpr (TF32) store_shared(first + offset<P>(n, h), Packet<float, 2>{low, high});
        else store_shared(first + offset<P>(n, h), pack_pair<Operand>(low, high));
      }
  }

  template <class P> DEVICE void load(const char* first) {
    UNROLL for (int n = 0; n < FRAGMENTS; ++n)
      UNROLL for (int h = 0; h < 2; ++h) {
        const auto pair = load_shared<Packet<Word, FRAGMENT_VECTORS>>(first + offset<P>(n, h));
        UNROLL for (int i = 0; i < 2; ++i) {
          // Or a loop would keep the pair, and widen it at each turn.
          const Word bits = pinned(__float_as_uint(value_in<Stored>(pair.part, i)));
          values[n][2 * h + i] = __uint_as_float(bits);
        }
      }
  }
};
