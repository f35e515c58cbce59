// The sums of pool_many_channels.cu over one step's channels, on tensor cores or on ordinary ones.
// Each product takes its weights into registers once.
#pragma once
#include "many_channels.cuh"

constexpr int WEIGHED_ROWS = TILE_ROWS / STRIPS;  // whose weights a thread makes
using ThreadWeights = float[WEIGHED_ROWS][TAP_COUNT];
// Unless a thread uses just the weights that it made, they pass through shared memory.
constexpr bool EXCHANGES_WEIGHTS = ON_TENSOR_CORES || OWN_ROWS != WEIGHED_ROWS;
using Weights = TileTaps<Either<ON_TENSOR_CORES, Stored, float>::Type>;

// Where the block's channels go. Results that do not lie in registers as they do in memory leave
// through two patches, one written while the other is read.
struct Results {
  static constexpr int BYTES = 2 * OwnPatch::BYTES;
  const Picture<Stored>& picture;
  const TilePlace& place;
  Index first_channel;
  char* memory;

  DEVICE OwnPatch patch(int first) const {
    return {memory + unsigned(first) / STEP_CHANNELS % 2 * OwnPatch::BYTES};
  }
  // Writes the step of `count` channels that ends at `end`, after a barrier.
  DEVICE void flush(int end, int count) const {
    const int first = (end - 1) / STEP_CHANNELS * STEP_CHANNELS;
    patch(first).flush(picture, place.item, first_channel + first, count, place.corner);
  }
};

// Rows of the product are 16 channels, and the band of weights is its other factor.
template <class T> struct BandProduct : BandShape {
  static constexpr bool THROUGH_PATCHES = true;
  static constexpr int KEPT_BYTES = Weights::BYTES;  // for `sum_again`
  const TileTaps<T> weights;
  const Results& results;
  Word band[OWN_ROWS][WINDOW.y][2] = {};

  DEVICE BandProduct(const ThreadWeights&, TileTaps<T> weights, const Results& results)
      : weights(weights), results(results) {
    UNROLL for (int i = 0; i < 4; ++i) {
      const int own = lane() / 4, x = tap(i / 2 * 8 + lane() % 4 * 2 + i % 2, own);
      if (!below(x, WINDOW.x)) continue;
      UNROLL for (int r = 0; r < OWN_ROWS; ++r)
        UNROLL for (int y = 0; y < WINDOW.y; ++y) {
          const T weight = weights({y, x}, row() + r, column() + own);
          band[r][y][i / 2] |= Word(weight.bits) << i % 2 * 16;
        }
    }
  }

  DEVICE void step(const SourcePatch& patch, int first, int) const {
    const int block = lane() / 8;
    float sums[OWN_ROWS][4] = {};
    UNROLL for (int r = 0; r < OWN_ROWS + WINDOW.y - 1; ++r) {
      Word sources[4];
      patch.load_blocks<true>(sources, block % 2 * 8, row() + r, source_column() + block / 2 * 8);
      UNROLL for (int own = 0; own < OWN_ROWS; ++own)
        if (below(r - own, WINDOW.y))
          mma<T>(sums[own], sources, band[own][r - own][0], band[own][r - own][1]);
    }
    const OwnPatch own_patch = results.patch(first);
    Word not_finite = 0;  // zero times a result is NaN unless that is finite
    UNROLL for (int r = 0; r < OWN_ROWS; ++r)
      UNROLL for (int half = 0; half < 2; ++half) {
        const Word pair = pack_pair<T>(sums[r][2 * half], sums[r][2 * half + 1]);
        not_finite = fma_pairs<T>(pair, 0, not_finite);
        own_patch.store_pair(lane() / 4 + 8 * half, row() + r, column() + lane() % 4 * 2, pair);
      }
    if (not_finite & 0x7fff7fff) sum_again(patch, own_patch);
  }

 private:
  // The band's zeros spread a NaN or an infinity beyond its windows. So this thread's results that
  // are not finite are summed again, over their taps alone.
  DEVICE void sum_again(const SourcePatch& patch, const OwnPatch& own_patch) const {
    ROLLED for (int i = 0; i < 4 * OWN_ROWS; ++i) {
      const int channel = lane() / 4 + i % 2 * 8;
      const int y = row() + i / 4, x = column() + lane() % 4 * 2 + i / 2 % 2;
      T& result = *own_patch.at(channel, y, x);
      if (is_finite(widen(result))) continue;
      float sum = 0;
      ROLLED for (int t = 0; t < TAP_COUNT; ++t) {
        const Pixel tap = tap_of(t);
        sum += widen(weights(tap, y, x)) * widen(*patch.at(channel, y + tap.y, x + LEAD + tap.x));
      }
      narrow(sum, result);
    }
  }
};

template <class T> struct ColumnProduct : ColumnShape {
  static constexpr bool THROUGH_PATCHES = OWN_ACCESS == CHANNELS_LAST;
  static constexpr int KEPT_BYTES = 0;
  const Results& results;
  const ColumnWriter<T, OWN_ROWS, OwnPatch::INTERLEAVED> writer;
  float k[OWN_ROWS][TAP_COUNT];

  DEVICE ColumnProduct(const ThreadWeights& made, Weights weights, const Results& results)
      : results(results), writer(results.picture, results.place.item, results.first_channel,
                                 results.place.pixel(row(), own_column())) {
    UNROLL for (int r = 0; r < OWN_ROWS; ++r)
      UNROLL for (int t = 0; t < TAP_COUNT; ++t) {
        if constexpr (!EXCHANGES_WEIGHTS) k[r][t] = made[r][t];
        else k[r][t] = widen(weights(tap_of(t), row() + r, own_column()));
      }
  }

  DEVICE void step(const SourcePatch& patch, int first, int count) const {
    for_each_plane(count, [&](int channel) {
      float sums[OWN_ROWS][N] = {};
      for_each_source(patch, channel, [&](int own, int t, int c, float source) {
        sums[own][c] = fmaf(k[own][t], source, sums[own][c]);
      });
      Packet<T, N> values[OWN_ROWS];
      UNROLL for (int r = 0; r < OWN_ROWS; ++r) {
        UNROLL for (int c = 0; c < N; ++c) narrow(sums[r][c], values[r][c]);
        if (THROUGH_PATCHES)
          *results.patch(first).at(channel, row() + r, own_column()) = values[r][0];
      }
      if constexpr (!THROUGH_PATCHES) writer.put(first + channel, count - channel, values);
    });
  }
};

using Product = Either<ON_TENSOR_CORES, BandProduct<Stored>, ColumnProduct<Stored>>::Type;
