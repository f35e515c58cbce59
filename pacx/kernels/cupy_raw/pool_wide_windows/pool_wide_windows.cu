// Pooling with a stored K, and as an ADJOINT kernel the gradient of its input. With
// i(q,t) = q + t * dilation - pad:
//
//     y[n,c,q]      = scale * sum(t) K[n,h,t,q] * w[t] * x[n,c,i(q,t)]
//     grad_x[n,c,i] = scale * sum(t) K[n,h,t,q] * w[t] * grad_y[n,c,q]        where i(q,t) = i
//
// The window is too large for registers. So the sums of BLOCK_CHANNELS stay there, while the rows
// of sources stream past, each with its weights. The block writes those channels of its tile.
// The ADJOINT writes a border out, for fold.cu.
#include "wide_windows.cuh"

#ifndef PLANNED
constexpr bool ADJOINT = false;
constexpr int BLOCK_CHANNELS = 128;
#endif

constexpr bool HAS_BORDER = BORDER != ABSENT && !ADJOINT;  // so no tap is absent

using SourceRow = SourcePatch<BLOCK_CHANNELS, 1>;
using Results = OwnPatch<BLOCK_CHANNELS>;

struct Operands {
  const Taps<const float>& kernel;
  const float* filter;  // w
  const Picture<const Stored>& source;
  const Picture<Stored>& own;
  Index item, head;

  DEVICE bool has_tap(Pixel p, Pixel tap) const {
    return own.holds(p) & below(tap.y, WINDOW.y) & (HAS_BORDER || source.holds(source_of(p, tap)));
  }
  // w, at the nearest tap of the window.
  DEVICE float factor(Pixel tap) const {
    const int t = min(max(tap.y, 0), WINDOW.y - 1) * WINDOW.x + min(tap.x, WINDOW.x - 1);
    return WEIGHTED ? filter[ADJOINT ? TAP_COUNT - 1 - t : t] : 1;
  }
  // Where K has that tap. In 64 bits, since it may be absent.
  DEVICE const float* weight(Pixel p, Pixel tap) const {
    const Pixel q = ADJOINT ? source_of(p, tap) : p;
    const Pixel t = ADJOINT ? Pixel{WINDOW.y - 1 - tap.y, WINDOW.x - 1 - tap.x} : tap;
    return kernel.data + (item * kernel.item + head * kernel.head) +
           (t.y * kernel.tap_row + t.x * kernel.tap_column) +
           (q.y * kernel.row + q.x * kernel.column);
  }
};

// The weights between one row of sources and the tile, as [row][tap column][column]. Absent taps
// are zero, and so is one more tap column, for the pairs that are no taps.
struct RowWeights {
  static constexpr int PITCH = TILE_WIDTH + (DILATION.x > 1 ? 8 : 4);  // for no bank conflicts
  static constexpr int ROW = (WINDOW.x + 1) * PITCH, BYTES = TILE_ROWS * ROW * sizeof(float);
  float* data;

  // Each warp copies one row.
  DEVICE void fetch(const Operands& operands, const TilePlace& place, int source_row) const {
    const Pixel p = place.pixel(warp(), lane());
    const int y = source_row - warp();
    const float* weight = operands.weight(p, {y, 0});
    const Field step = operands.weight(p, {y, 1}) - weight;
    UNROLL for (int x = 0; x <= WINDOW.x; ++x, weight += step)
      copy_async<4>(data + warp() * ROW + x * PITCH + lane(), weight,
                    x < WINDOW.x && operands.has_tap(p, {y, x}));
  }
};

// The rows of each product are 16 channels, and its other factor is the weights.
struct Product {
  float sums[BLOCK_CHANNELS / 16][OWN_ROWS][4] = {};
  int offsets[SOURCE_FRAGMENTS][4];  // of this thread's weights in a row of RowWeights

  DEVICE Product() {
    UNROLL for (int f = 0; f < SOURCE_FRAGMENTS; ++f)
      UNROLL for (int i = 0; i < 4; ++i) {
        const int own = lane() / 4, source = 16 * f + i / 2 * 8 + lane() % 4 * 2 + i % 2;
        const int x = tap_between(source, own);
        offsets[f][i] = x * RowWeights::PITCH + (x < WINDOW.x ? warp_column() + own : 0);
      }
  }

  // `y` is the row of taps at which the warp's first row reads these sources.
  DEVICE void add(const Operands& operands, const SourceRow& sources, const RowWeights& weights,
                  int y) {
    const int block = lane() / 8;
    UNROLL for (int f = 0; f < SOURCE_FRAGMENTS; ++f) {
      Word factors[OWN_ROWS][2];
      UNROLL for (int r = 0; r < OWN_ROWS; ++r)
        UNROLL for (int i = 0; i < 4; i += 2) {
          const float* row = weights.data + (warp_row() + r) * RowWeights::ROW;
          const auto weight = [&](int offset) {
            return row[offset] * operands.factor({y - r, offset / RowWeights::PITCH});
          };
          factors[r][i / 2] = pack_pair<Stored>(weight(offsets[f][i]), weight(offsets[f][i + 1]));
        }
      UNROLL for (int c = 0; c < BLOCK_CHANNELS / 16; ++c) {
        Word values[4];
        const int column = warp_column() + 16 * f + block / 2 * 8;
        sources.load_blocks<true>(values, 16 * c + block % 2 * 8, 0, column);
        UNROLL for (int r = 0; r < OWN_ROWS; ++r)
          mma<Stored>(sums[c][r], values, factors[r][0], factors[r][1]);
      }
    }
  }

  // Whether all that it stored is finite.
  DEVICE bool store(const Results& results, float scale) const {
    Word not_finite = 0;  // zero times a result is NaN unless that is finite
    UNROLL for (int c = 0; c < BLOCK_CHANNELS / 8; ++c)
      UNROLL for (int r = 0; r < OWN_ROWS; ++r) {
        const float* sum = sums[c / 2][r] + c % 2 * 2;
        const Word pair = pack_pair<Stored>(sum[0] * scale, sum[1] * scale);
        not_finite = fma_pairs<Stored>(pair, 0, not_finite);
        const int column = warp_column() + lane() % 4 * 2;
        results.store_pair(8 * c + lane() / 4, warp_row() + r, column, pair);
      }
    return !(not_finite & 0x7fff7fff);
  }
};

// Weights of zero spread a NaN or an infinity beyond its windows. So this thread's results that are
// not finite are summed again, over their taps alone.
DEVICE void sum_again(const Operands& operands, const TilePlace& place, Index first_channel,
                      int count, float scale, const Results& results) {
  ROLLED for (int c = lane() / 4; c < count; c += 8)
    ROLLED for (int i = 0; i < 2 * OWN_ROWS; ++i) {
      const int row = warp_row() + i / 2, column = warp_column() + lane() % 4 * 2 + i % 2;
      Stored& result = *results.at(c, row, column);
      if (is_finite(widen(result))) continue;
      const Pixel p = place.pixel(row, column);
      float sum = 0;
      ROLLED for (int t = 0; t < TAP_COUNT; ++t) {
        const Pixel tap = tap_of(t);
        if (!operands.has_tap(p, tap)) continue;
        const Picture<const Stored>& source = operands.source;
        const Pixel i = ADJOINT ? source_of(p, tap) : through_border(source, source_of(p, tap));
        const Stored* value = source.at(place.item, first_channel + c, i);
        const float weight = *operands.weight(p, tap) * operands.factor(tap);
        sum += weight * (source.holds(i) ? widen(*value) : 0);
      }
      narrow(sum * scale, result);
    }
}

// A head's channels are shared out among `shares` blocks.
RESIDENT_KERNEL(1)
pool_wide_windows(Tiles tiles, Field channels, Field shares, double scale, const float* filter,
                  Taps<const float> kernel, Picture<const Stored> source, Picture<Stored> result) {
  constexpr int BUFFER_BYTES = SourceRow::BYTES + RowWeights::BYTES;
  static_assert(SHARED_BYTES == larger(BUFFERS * BUFFER_BYTES, Results::BYTES));
  const TilePlace place(tiles, TILE_ROWS);
  Index head = place.share;
  const Index done = take(head, shares) * BLOCK_CHANNELS;
  const Index first_channel = head * Index(channels) + done;
  const int count = at_most(BLOCK_CHANNELS, channels - done);
  const Operands operands = {kernel, filter, source, result, place.item, head};

  // Rows of sources that are absent are left out.
  const Pixel corner = source_of(place.corner, {0, 0});
  const int first_row = HAS_BORDER ? 0 : covering(max(-corner.y, 0), DILATION.y);
  int end_row = min(place.rows_left, TILE_ROWS) + WINDOW.y - 1;
  if (!HAS_BORDER) end_row = min(end_row, covering(int(source.rows) - corner.y, DILATION.y));
  const auto sources = [](int i) { return SourceRow{shared_memory() + i * BUFFER_BYTES}; };
  const auto weights = [&](int i) {
    return RowWeights{reinterpret_cast<float*>(sources(i).memory + SourceRow::BYTES)};
  };
  auto ring = start_ring<BUFFERS, 1>(end_row - first_row, [&](int i, int step, int) {
    const Pixel start = {corner.y + (first_row + step) * DILATION.y, corner.x - LEAD};
    if constexpr (ADJOINT) sources(i).fetch(source, place.item, first_channel, count, start);
    else sources(i).fetch_inputs(source, place.item, first_channel, count, start);
    weights(i).fetch(operands, place, first_row + step);
  });
  Product product;
  ring.run([&](int i, int step, int) {
    const int y = first_row + step - warp_row();
    if (below(y, OWN_ROWS + WINDOW.y - 1) && warp_row() < place.rows_left)
      product.add(operands, sources(i), weights(i), y);
  });

  __syncthreads();  // the last row has been read
  const Results results{shared_memory()};
  if (!product.store(results, scale))
    sum_again(operands, place, first_channel, count, scale, results);
  __syncthreads();  // the results have been written
  results.flush(result, place.item, first_channel, count, place.corner);
}
