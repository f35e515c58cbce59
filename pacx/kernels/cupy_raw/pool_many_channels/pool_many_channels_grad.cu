// The gradients of pooling of many channels to w and to K or, if SLOPES, to K's exponent:
//
//     match[n,h,t,q] = sum over the head's channels of grad_y[n,c,q] * x[n,c,i(q,t)]
//     grad_w[t]      = sum(n,h,q) K * match
//     grad_K         = w[t] * match
//     slope          = K * (grad_K - sum(t) K * grad_K if NORMALIZE), which is grad_logits too
//
// The block that owns a tile writes all its taps, and zero at absent ones. `result` may be
// `kernel`'s memory. Each warp writes its share of grad_w.
#include "../common/affinity.cuh"
#include "many_channels.cuh"

#ifndef PLANNED
constexpr bool SLOPES = true, GRAD_WEIGHT = false;
#endif

using Matches = TileTaps<float>;

// All 16 x 8 pairs of a source and an output are summed over channels, and the band is kept.
template <class T> struct BandMatches : BandShape {
  float sums[OWN_ROWS][WINDOW.y][4] = {};

  DEVICE void step(const SourcePatch& x, const OwnPatch& grad_y, int) {
    const int block = lane() / 8;
    Word grads[OWN_ROWS / 2][4];
    UNROLL for (int r = 0; r < OWN_ROWS; r += 2)
      grad_y.load_blocks<false>(grads[r / 2], block % 2 * 8, row() + r + block / 2, column());
    UNROLL for (int r = 0; r < OWN_ROWS + WINDOW.y - 1; ++r) {
      Word sources[4];
      x.load_blocks<false>(sources, block / 2 * 8, row() + r, source_column() + block % 2 * 8);
      UNROLL for (int own = 0; own < OWN_ROWS; ++own) {
        const Word* grad = grads[own / 2] + own % 2 * 2;
        if (below(r - own, WINDOW.y)) mma<T>(sums[own][r - own], sources, grad[0], grad[1]);
      }
    }
  }

  DEVICE void store(const Matches& matches) const {
    UNROLL for (int i = 0; i < 4; ++i) {
      const int own = lane() % 4 * 2 + i % 2, x = tap(lane() / 4 + i / 2 * 8, own);
      if (!below(x, WINDOW.x)) continue;
      UNROLL for (int r = 0; r < OWN_ROWS; ++r)
        UNROLL for (int y = 0; y < WINDOW.y; ++y)
          matches({y, x}, row() + r, column() + own) = sums[r][y][i];
    }
    __syncthreads();
  }
};

template <class T> struct ColumnMatches : ColumnShape {
  float sums[OWN_ROWS][TAP_COUNT] = {};

  DEVICE void step(const SourcePatch& x, const OwnPatch& grad_y, int count) {
    for_each_plane(count, [&](int channel) {
      Packet<T, N> grads[OWN_ROWS];
      UNROLL for (int r = 0; r < OWN_ROWS; ++r)
        grads[r] = grad_y.channels<N>(channel, row() + r, own_column());
      for_each_source(x, channel, [&](int own, int t, int c, float source) {
        sums[own][t] = fmaf(widen(grads[own][c]), source, sums[own][t]);
      });
    });
  }

  DEVICE void store(const Matches& matches) const {
    UNROLL for (int turn = 0; turn < SLICES; ++turn) {
      if (slice() == turn) UNROLL for (int r = 0; r < OWN_ROWS; ++r)
        UNROLL for (int t = 0; t < TAP_COUNT; ++t)
          write(matches(tap_of(t), row() + r, own_column()), sums[r][t], turn > 0);
      __syncthreads();
    }
  }
};

KERNEL pool_many_channels_grad(Tiles tiles, Field channels, Picture<const float> mask,
                               Picture<const Stored> x, Picture<const Stored> grad_y,
                               Taps<const float> kernel, const float* weight, Taps<float> result,
                               Taps<float> grad_logits, Partials grad_weight) {
  constexpr int BUFFER_BYTES = SourcePatch::BYTES + OwnPatch::BYTES;
  static_assert(larger(BUFFERS * BUFFER_BYTES, Matches::BYTES) == SHARED_BYTES);
  const TilePlace place(tiles, TILE_ROWS);
  const Index n = place.item, head = place.share;

  const auto sources = [](int i) { return SourcePatch{shared_memory() + i * BUFFER_BYTES}; };
  const auto grads = [&](int i) { return OwnPatch{sources(i).memory + SourcePatch::BYTES}; };
  auto ring = start_ring<BUFFERS, STEP_CHANNELS>(channels, [&](int i, int first, int count) {
    const Index channel = head * Index(channels) + first;
    sources(i).fetch_inputs(x, n, channel, count, patch_corner(place.corner), &mask);
    grads(i).fetch(grad_y, n, channel, count, place.corner);
  });
  Either<ON_TENSOR_CORES, BandMatches<Stored>, ColumnMatches<Stored>>::Type product;
  ring.run([&](int i, int, int count) {
    if (product.row() < place.rows_left) product.step(sources(i), grads(i), count);
  });
  __syncthreads();  // the last step has been read
  const Matches matches{shared_memory()};
  product.store(matches);

  float by_weight[TAP_COUNT] = {};
  UNROLL for (int done = 0; done < TILE_ROWS; done += STRIPS) {
    const int row = done + strip();
    const Pixel q = place.pixel(row, own_column());
    if (!grad_y.holds(q)) continue;
    float k[TAP_COUNT], grad[TAP_COUNT], mean = 0;
    UNROLL for (int t = 0; t < TAP_COUNT; ++t) {
      const Pixel tap = tap_of(t);
      const float match = has_tap(x, q, tap) ? matches(tap, row, own_column()) : 0;
      k[t] = SLOPES || GRAD_WEIGHT ? listed<PRIVATE_STACKS>(kernel, n, head, tap, q) : 1;
      if (GRAD_WEIGHT && has_tap(x, q, tap)) by_weight[t] = fmaf(k[t], match, by_weight[t]);
      grad[t] = WEIGHTED ? match * weight[t] : match;
      if (NORMALIZE) mean = fmaf(k[t], grad[t], mean);
    }
    if (GRAD_WEIGHT && !result.data) continue;
    UNROLL for (int t = 0; t < TAP_COUNT; ++t) {
      const float share = unless_whole(k[t]), centered = grad[t] - mean;
      const float slope = share * (MASKED || LOGITS ? if_weighted(share, centered) : centered);
      const float value = SLOPES ? slope : grad[t];
      listed<PRIVATE_STACKS>(result, n, head, tap_of(t), q) = value;
      if (LOGITS) listed(grad_logits, n, head, tap_of(t), q) = value;
    }
  }
  if (GRAD_WEIGHT) UNROLL for (int t = 0; t < TAP_COUNT; ++t)
    grad_weight.put(block_index(), t, by_weight[t]);
}
