// The gradients of pooling to K and to w. The first is also a cost volume:
//
//     match[n,h,t,q] = sum over the head's channels of grad_y[n,c,q] * x[n,c,i(q,t)]
//     grad_K         = scale * w[t] * match, which is multiplied by K if TIMES_KERNEL
//     grad_w[t]      = sum(n,h,q) K * match
//
// A block keeps the sums of PART_ROWS rows of taps in registers, while the channels stream past. It
// writes those taps of its tile, and zero at absent ones. `result` may be `kernel`'s memory. Each
// warp writes its share of grad_w.
#include "wide_windows.cuh"

#ifndef PLANNED
constexpr int PART_ROWS = 3;
constexpr bool TIMES_KERNEL = false, GRAD_WEIGHT = false;
#endif

constexpr int STEP_CHANNELS = 16;
using Inputs = SourcePatch<STEP_CHANNELS, TILE_ROWS + PART_ROWS - 1>;
using Grads = OwnPatch<STEP_CHANNELS>;

// The sums pass through shared memory, so that a warp writes one tap of adjacent outputs.
struct TileSums {
  static constexpr int PITCH = TILE_ROWS * TILE_WIDTH + 4;
  static constexpr int BYTES = PART_ROWS * WINDOW.x * PITCH * sizeof(float);

  static DEVICE float& at(Pixel tap, int row, int column) {
    float* plane = reinterpret_cast<float*>(shared_memory()) + (tap.y * WINDOW.x + tap.x) * PITCH;
    return plane[row * TILE_WIDTH + column];
  }
};

// The rows of each product are 16 sources, and its columns are 8 outputs.
struct Product {
  float sums[SOURCE_FRAGMENTS][OWN_ROWS][PART_ROWS][4] = {};

  DEVICE void add(const Inputs& x, const Grads& grad_y) {
    const int block = lane() / 8;
    Word grads[OWN_ROWS / 2][4];
    UNROLL for (int r = 0; r < OWN_ROWS; r += 2)
      grad_y.load_blocks<false>(grads[r / 2], block % 2 * 8, warp_row() + r + block / 2,
                                warp_column());
    UNROLL for (int f = 0; f < SOURCE_FRAGMENTS; ++f)
      UNROLL for (int row = 0; row < OWN_ROWS + PART_ROWS - 1; ++row) {
        Word values[4];
        const int column = warp_column() + 16 * f + block % 2 * 8;
        x.load_blocks<false>(values, block / 2 * 8, warp_row() + row, column);
        UNROLL for (int r = 0; r < OWN_ROWS; ++r) {
          const Word* grad = grads[r / 2] + r % 2 * 2;
          if (below(row - r, PART_ROWS)) mma<Stored>(sums[f][r][row - r], values, grad[0], grad[1]);
        }
      }
  }

  DEVICE void store() const {
    UNROLL for (int f = 0; f < SOURCE_FRAGMENTS; ++f)
      UNROLL for (int i = 0; i < 4; ++i) {
        const int own = lane() % 4 * 2 + i % 2;
        const int x = tap_between(16 * f + lane() / 4 + i / 2 * 8, own);
        if (x < WINDOW.x) UNROLL for (int r = 0; r < OWN_ROWS; ++r)
          UNROLL for (int y = 0; y < PART_ROWS; ++y)
            TileSums::at({y, x}, warp_row() + r, warp_column() + own) = sums[f][r][y][i];
      }
  }
};

// A head's rows of taps are shared out among `shares` blocks.
RESIDENT_KERNEL(1)
pool_wide_windows_grad(Tiles tiles, Field channels, Field shares, double scale, const float* filter,
                       Taps<const float> kernel, Picture<const Stored> x,
                       Picture<const Stored> grad_y, Taps<float> result, Partials grad_weight) {
  constexpr int BUFFER_BYTES = Inputs::BYTES + Grads::BYTES;
  static_assert(SHARED_BYTES == larger(BUFFERS * BUFFER_BYTES, TileSums::BYTES));
  const TilePlace place(tiles, TILE_ROWS);
  Index head = place.share;
  const int first_tap_row = take(head, shares) * PART_ROWS;
  const Pixel corner = source_of(place.corner, {first_tap_row, 0});
  const int last_row = corner.y + (TILE_ROWS + PART_ROWS - 2) * DILATION.y;
  const bool has_taps = BORDER != ABSENT || (corner.y < int(x.rows) && last_row >= 0);

  const auto inputs = [](int i) { return Inputs{shared_memory() + i * BUFFER_BYTES}; };
  const auto grads = [&](int i) { return Grads{inputs(i).memory + Inputs::BYTES}; };
  auto ring = start_ring<BUFFERS, STEP_CHANNELS>(
      has_taps ? channels : 0, [&](int i, int first, int count) {
        const Index channel = head * Index(channels) + first;
        inputs(i).fetch_inputs(x, place.item, channel, count, {corner.y, corner.x - LEAD});
        grads(i).fetch(grad_y, place.item, channel, count, place.corner);
      });
  Product product;
  ring.run([&](int i, int, int) {
    if (warp_row() < place.rows_left) product.add(inputs(i), grads(i));
  });
  __syncthreads();  // the last step has been read
  product.store();
  __syncthreads();  // the sums have been written

  const Pixel q = place.pixel(warp(), lane());
  const bool is_inside = grad_y.holds(q);
  const Index row_of_sums = place.number * Index(tiles.shares / shares) + head;
  ROLLED for (int y = 0; y < min(PART_ROWS, WINDOW.y - first_tap_row); ++y)
    UNROLL for (int column = 0; column < WINDOW.x; ++column) {
      const Pixel tap = {first_tap_row + y, column};
      const int t = tap.y * WINDOW.x + tap.x;
      const bool is_present = is_inside && (BORDER != ABSENT || x.holds(source_of(q, tap)));
      const float match = TileSums::at({y, column}, warp(), lane());
      float k = 0;
      if ((TIMES_KERNEL || GRAD_WEIGHT) && is_present) k = kernel(place.item, head, tap, q);
      if (GRAD_WEIGHT) grad_weight.put(row_of_sums, t, is_present ? k * match : 0);
      const float grad = match * (WEIGHTED ? filter[t] : float(scale)) * (TIMES_KERNEL ? k : 1);
      if (result.data && is_inside) result(place.item, head, tap, q) = is_present ? grad : 0;
    }
}
