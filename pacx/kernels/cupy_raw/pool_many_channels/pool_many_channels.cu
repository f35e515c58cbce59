// Pooling of many channels, and as an ADJOINT kernel the gradient of its input. With
// i(q,t) = q + t * dilation - pad:
//
//     y[n,c,q]      = sum(t) K[n,h,t,q] * w[t] * x[n,c,i(q,t)]
//     grad_x[n,c,i] = sum(t) K[n,h,t,q] * w[t] * grad_y[n,c,q]        where i(q,t) = i
//
// The tile's weights go to registers once, and the channels stream past them. If GUIDED, K comes
// from the guide and never goes to memory. The block that owns a tile writes its share of channels.
// The ADJOINT writes a border out, for fold.cu.
#include "../adapt_tiled/guide_tile.cuh"
#include "tile_products.cuh"

#ifndef PLANNED
constexpr bool GUIDED = true, ADJOINT = false;
#endif

using Adapter = GuideTile<WEIGHED_ROWS>;

// Along one axis, which taps of a position are present, and where K has them.
template <int AXIS, int COUNT> struct TapOffsets {
  bool is_present[COUNT];
  Index offsets[COUNT];

  DEVICE TapOffsets(int p, Field owns, Field sources, Field tap_stride, Field stride) {
    UNROLL for (int t = 0; t < COUNT; ++t) {
      const int source = p + t * DILATION[1 + AXIS] - PAD[1 + AXIS];
      is_present[t] = below(p, owns) & ((!ADJOINT && BORDER != ABSENT) || below(source, sources));
      const int q = !is_present[t] ? 0 : ADJOINT ? source : p;
      const int tap = listed_tap<PRIVATE_STACKS>(AXIS, ADJOINT ? COUNT - 1 - t : t, q,
                                                 ADJOINT ? sources : owns);
      offsets[t] = tap * Index(tap_stride) + q * Index(stride);
    }
  }
};

// The K between position p and each of its sources.
DEVICE void load_weights(const Taps<const float>& kernel, Index n, Index head, Pixel p,
                         const Picture<const Stored>& source, const Picture<Stored>& own,
                         float* k) {
  const TapOffsets<0, WINDOW.y> rows(p.y, own.rows, source.rows, kernel.tap_row, kernel.row);
  const TapOffsets<1, WINDOW.x> columns(p.x, own.columns, source.columns, kernel.tap_column,
                                        kernel.column);
  const float* first = &kernel(n, head, {0, 0}, {0, 0});
  UNROLL for (int y = 0; y < WINDOW.y; ++y)
    UNROLL for (int x = 0; x < WINDOW.x; ++x) {
      const float* weight = plus(plus(first, rows.offsets[y]), columns.offsets[x]);
      const bool is_present = rows.is_present[y] & columns.is_present[x];
      k[y * WINDOW.x + x] = is_present ? load_global<float>(weight) : 0;
    }
}

// A head's channels are cut into `shares` runs of `share_channels`, the last of them shorter.
KERNEL pool_many_channels(Tiles tiles, Field channels, Field shares, Field share_channels,
                          TiledGuide guide, Taps<const float> kernel, const float* weight,
                          Picture<const float> mask, Picture<const Stored> source,
                          Picture<Stored> result) {
  constexpr int RING_BYTES = BUFFERS * SourcePatch::BYTES;
  constexpr int PRODUCT_BYTES = Product::KEPT_BYTES + Product::THROUGH_PATCHES * Results::BYTES;
  constexpr int WEIGHING_BYTES =
      larger(EXCHANGES_WEIGHTS * Weights::BYTES, GUIDED * Adapter::BYTES);
  static_assert(SHARED_BYTES == RING_BYTES + larger(WEIGHING_BYTES, PRODUCT_BYTES));
  const TilePlace place(tiles, TILE_ROWS);
  const Index n = place.item;
  Index head = place.share;
  const Index done = take(head, shares) * Index(share_channels);
  const Index first_channel = head * Index(channels) + done;
  const Weights weights{shared_memory() + RING_BYTES};
  const Results results = {result, place, first_channel, weights.memory + Product::KEPT_BYTES};

  const auto patch = [](int i) { return SourcePatch{shared_memory() + i * SourcePatch::BYTES}; };
  auto ring = start_ring<BUFFERS, STEP_CHANNELS>(
      at_most(share_channels, channels - done), [&](int i, int first, int count) {
        const Pixel corner = patch_corner(place.corner);
        if constexpr (ADJOINT) patch(i).fetch(source, n, first_channel + first, count, corner);
        else patch(i).fetch_inputs(source, n, first_channel + first, count, corner, &mask);
      });

  ThreadWeights k;
  if constexpr (GUIDED) {
    Adapter::of(guide, place, head).adapt(weights.memory, k, place.share == 0);
    if constexpr (EXCHANGES_WEIGHTS) __syncthreads();  // the guide has been read
  }
  UNROLL for (int r = 0; r < WEIGHED_ROWS; ++r) {
    const int row = strip() * WEIGHED_ROWS + r;
    if constexpr (!GUIDED)
      load_weights(kernel, n, head, place.pixel(row, own_column()), source, result, k[r]);
    UNROLL for (int t = 0; t < TAP_COUNT; ++t) {
      if constexpr (WEIGHTED) k[r][t] *= weight[ADJOINT ? TAP_COUNT - 1 - t : t];
      if constexpr (EXCHANGES_WEIGHTS) narrow(k[r][t], weights(tap_of(t), row, own_column()));
    }
  }
  if constexpr (EXCHANGES_WEIGHTS) __syncthreads();  // the weights have been written

  const Product product(k, weights, results);
  ring.run([&](int i, int first, int count) {
    if (Product::THROUGH_PATCHES && first > 0) results.flush(first, STEP_CHANNELS);
    if (Product::row() < place.rows_left) product.step(patch(i), first, count);
  });
  if (!Product::THROUGH_PATCHES) return;
  __syncthreads();  // the last results have been written
  results.flush(ring.channels, (ring.channels - 1) % STEP_CHANNELS + 1);
}
