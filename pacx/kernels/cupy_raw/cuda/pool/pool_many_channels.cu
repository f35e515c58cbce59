// Pooling of many channels, and as an ADJOINT kernel its input's gradient:
//
//     y[n,c,q]      = sum(t) K[n,h(c),t,q] * x[n,c,q + t - pad]
//     grad_x[n,c,i] = sum(t) K[n,h(c),t,q] * grad_y[n,c,q]        where q = i - t + pad
//
// The tile's weights go to registers once, and the channels stream past them. If GUIDED, K comes
// from the guide and never goes to memory. The block that owns a tile writes its share of channels.
#include "../include/gaussian_tile.cuh"
#include "../include/many_channels.cuh"

#ifndef PLANNED
constexpr bool GUIDED = true, ADJOINT = false;
#endif

constexpr int WEIGHED_ROWS = TILE_ROWS / WARPS;  // by a thread
using GuideTile = GaussianTile<WEIGHED_ROWS>;
using Weights = TileTaps<Stored>;

struct Target {
  const Picture<Stored>& picture;
  Index item, first_channel;
  Pixel corner;
};

// Rows of the product are 16 channels, and the band of weights is its other factor.
template <class T> struct BandProduct : BandShape {
  // The weights stay, for `mend`. Results leave through two patches, one written while the other
  // is read.
  static constexpr int BYTES = Weights::BYTES + 2 * OwnPatch::BYTES;
  const Weights weights;
  const Target& target;
  Word band[OWN_ROWS][WINDOW.y][2] = {};

  DEVICE BandProduct(Weights weights, const Target& target) : weights(weights), target(target) {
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
    if (first > 0) flush(first - STEP_CHANNELS, STEP_CHANNELS);
    float sums[OWN_ROWS][4] = {};
    UNROLL for (int r = 0; r < OWN_ROWS + WINDOW.y - 1; ++r) {
      Word sources[4];
      patch.load_blocks<true>(sources, lane() / 8 % 2 * 8, row() + r, column() + lane() / 16 * 8);
      UNROLL for (int own = 0; own < OWN_ROWS; ++own)
        if (below(r - own, WINDOW.y))
          mma<T>(sums[own], sources, band[own][r - own][0], band[own][r - own][1]);
    }
    Word spoilt = 0;  // zero times a result is NaN unless that is finite
    UNROLL for (int r = 0; r < OWN_ROWS; ++r)
      UNROLL for (int half = 0; half < 2; ++half) {
        const Word pair = pack_pair<T>(sums[r][2 * half], sums[r][2 * half + 1]);
        spoilt = fma_pairs<T>(pair, 0, spoilt);
        T* cell = results(first).at(lane() / 4 + 8 * half, row() + r, column() + lane() % 4 * 2);
        if constexpr (OwnPatch::HAS_CELLS) {
          cell[0].bits = pair;
          cell[OwnPatch::CELL].bits = pair >> 16;
        } else {
          store_shared(cell, pair);
        }
      }
    if (spoilt & 0x7fff7fff) mend(patch, results(first));
  }

  DEVICE void finish(int channels) const {
    __syncthreads();  // the last results have been written
    const int first = (channels - 1) / STEP_CHANNELS * STEP_CHANNELS;
    flush(first, channels - first);
  }

 private:
  DEVICE OwnPatch results(int first) const {
    const int turn = unsigned(first) / STEP_CHANNELS % 2;
    return {weights.memory + Weights::BYTES + turn * OwnPatch::BYTES};
  }

  DEVICE void flush(int first, int count) const {
    results(first).flush(target.picture, target.item, target.first_channel + first, count,
                         target.corner);
  }

  // The band's zeros spread a NaN or an infinity beyond its windows. So this thread's results that
  // are not finite are summed again, over their taps alone.
  DEVICE void mend(const SourcePatch& patch, const OwnPatch& results) const {
    ROLLED for (int i = 0; i < 4 * OWN_ROWS; ++i) {
      const int channel = lane() / 4 + i % 2 * 8;
      const int y = row() + i / 4, x = column() + lane() % 4 * 2 + i / 2 % 2;
      T& result = *results.at(channel, y, x);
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
  static constexpr int BYTES = Weights::BYTES;
  const ColumnWriter<T, OWN_ROWS, 1, OWN_ACCESS == (BY_CELLS | WIDE)> writer;
  float k[OWN_ROWS][TAP_COUNT];

  DEVICE ColumnProduct(Weights weights, const Target& target)
      : writer(target.picture, target.item, target.first_channel,
               {target.corner.y + row(), target.corner.x + lane()}) {
    UNROLL for (int r = 0; r < OWN_ROWS; ++r)
      UNROLL for (int t = 0; t < TAP_COUNT; ++t)
        k[r][t] = widen(weights(tap_of(t), row() + r, lane()));
  }

  DEVICE void step(const SourcePatch& patch, int first, int count) const {
    for_each_plane(count, [&](int plane) {
      Packet<T, N> sums[OWN_ROWS] = {};
      for_each_source(patch, plane, [&](int own, int t, int c, T source) {
        sums[own][c] = fmaf(k[own][t], source, sums[own][c]);
      });
      writer.put(first + plane, count - plane, sums);
    });
  }

  DEVICE void finish(int) const {}
};

using Product = Either<ON_TENSOR_CORES, BandProduct<Stored>, ColumnProduct<Stored>>::Type;

// A head's channels are cut into `shares` runs of `share_channels`, the last of them shorter.
KERNEL pool_many_channels(Tiles tiles, Field channels, Field shares, Field share_channels,
                          GaussianGuide guide, Taps<const float> kernel,
                          Picture<const Stored> source, Picture<Stored> result) {
  constexpr int RING_BYTES = STAGES * SourcePatch::BYTES;
  static_assert(RING_BYTES + larger(Product::BYTES, GUIDED * GuideTile::BYTES) == SHARED_BYTES);
  const Place place(tiles, TILE_ROWS);
  const Index n = place.item;
  Index head = place.share;
  const Index done = take(head, shares) * Index(share_channels);
  const Target target = {result, n, head * Index(channels) + done, place.corner};

  const auto patch = [](int i) { return SourcePatch{shared_memory() + i * SourcePatch::BYTES}; };
  auto ring = start_ring<STAGES, STEP_CHANNELS>(
      at_most(share_channels, channels - done), [&](int slot, int first, int count) {
        const Index channel = target.first_channel + first;
        patch(slot).fetch(source, n, channel, count, patch_corner(place.corner));
      });

  const Weights weights{shared_memory() + RING_BYTES};
  float k[WEIGHED_ROWS][TAP_COUNT];
  if constexpr (GUIDED) {
    const Pixel corner = {int(guide.first_output[0]) + place.corner.y,
                          int(guide.first_output[1]) + place.corner.x};
    GuideTile{guide, n, corner}.adapt(weights.memory, k);
    __syncthreads();  // the guide has been read
  }
  UNROLL for (int r = 0; r < WEIGHED_ROWS; ++r)
    UNROLL for (int t = 0; t < TAP_COUNT; ++t) {
      const int row = warp() * WEIGHED_ROWS + r;
      if constexpr (!GUIDED) {
        const Pixel p = {place.corner.y + row, place.corner.x + lane()};
        const Pixel s = source_of(p, tap_of(t)), tap = tap_of(ADJOINT ? TAP_COUNT - 1 - t : t);
        k[r][t] = result.holds(p) & source.holds(s) ? kernel(n, head, tap, ADJOINT ? s : p) : 0;
      }
      narrow(k[r][t], weights(tap_of(t), row, lane()));
    }
  __syncthreads();  // the weights have been written

  const Product product(weights, target);
  ring.run([&](int slot, int first, int count) { product.step(patch(slot), first, count); });
  product.finish(ring.channels);
}
