// The gradient of pooling to a given K, which is also a cost volume:
//
//     grad_K[n,h,t,q] = scale * sum over the head's channels of grad_y[n,c,q] * x[n,c,i(q,t)]
//
// A block keeps the sums of PART_ROWS rows of taps in registers, while the channels stream past. It
// writes those taps of its tile, and zero at absent ones.
#include "wide_windows.cuh"

#ifndef PLANNED
constexpr int PART_ROWS = 3;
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
        const int own = lane() % 4 * 2 + i % 2, x = tap_between(16 * f + lane() / 4 + i / 2 * 8, own);
        if (x < WINDOW.x) UNROLL for (int r = 0; r < OWN_ROWS; ++r)
          UNROLL for (int y = 0; y < PART_ROWS; ++y)
            TileSums::at({y, x}, warp_row() + r, warp_column() + own) = sums[f][r][y][i];
      }
  }
};

// A head's rows of taps are shared out among `shares` blocks.
RESIDENT_KERNEL(1)
pool_wide_windows_grad(Tiles tiles, Field channels, Field shares, double scale, Taps<float> result,
                       Picture<const Stored> x, Picture<const Stored> grad_y) {
  constexpr int BUFFER_BYTES = Inputs::BYTES + Grads::BYTES;
  static_assert(SHARED_BYTES == larger(BUFFERS * BUFFER_BYTES, TileSums::BYTES));
  const TilePlace place(tiles, TILE_ROWS);
  Index head = place.share;
  const int first_tap_row = take(head, shares) * PART_ROWS;
  const Pixel corner = source_of(place.corner, {first_tap_row, 0});
  const int last_row = corner.y + (TILE_ROWS + PART_ROWS - 2) * DILATION.y;
  const bool meets_picture = corner.y < int(x.rows) && last_row >= 0;

  const auto inputs = [](int i) { return Inputs{shared_memory() + i * BUFFER_BYTES}; };
  const auto grads = [&](int i) { return Grads{inputs(i).memory + Inputs::BYTES}; };
  auto ring = start_ring<BUFFERS, STEP_CHANNELS>(
      meets_picture ? channels : 0, [&](int i, int first, int count) {
        const Index channel = head * Index(channels) + first;
        inputs(i).fetch(x, place.item, channel, count, {corner.y, corner.x - LEAD});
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
  if (grad_y.holds(q)) ROLLED for (int y = 0; y < min(PART_ROWS, WINDOW.y - first_tap_row); ++y)
    UNROLL for (int column = 0; column < WINDOW.x; ++column) {
      const Pixel tap = {first_tap_row + y, column};
      const float sum = TileSums::at({y, column}, warp(), lane()) * float(scale);
      result(place.item, head, tap, q) = x.holds(source_of(q, tap)) ? sum : 0;
    }
}
