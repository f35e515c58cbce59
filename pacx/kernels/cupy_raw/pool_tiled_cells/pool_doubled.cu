// Pooling to twice the size on tensor cores or, ADJOINT, its gradient for x. With m the middle tap:
//
//     y[n,c,q] = sum(t) K[n,h(c),t,q] * x[n,c,i]                where i = q / 2 + t - m
//     grad_x[n,c,i] = sum over (t, q) that read i of K[n,h(c),t,q] * grad_y[n,c,q]
//
// Either way, a row of the result takes a band matrix of K times each row of the source that it
// reaches. A warp keeps the bands of its results as fragments, rounded to the half type, and the
// channels stream past 16 at a time. Each lane writes the results that `mma` leaves with it.
#include "../common/picture_patch.cuh"

#ifndef PLANNED
constexpr bool ADJOINT = false;
constexpr Point TILE = {1, 4, 32};  // in pixels of x
constexpr int RING_LENGTH = 4;
constexpr int SHARED_BYTES = 41984;
#endif

constexpr int STEP_CHANNELS = 16;
constexpr int MARGIN = 2;  // pixels of x around the tile. An even number keeps copies aligned
// The results' and the source's pixels along an axis, for each pixel of x.
constexpr int OWN_SCALE = ADJOINT ? 1 : 2, SOURCE_SCALE = ADJOINT ? 2 : 1;
// A warp's results and its source, in rows and in blocks of 8 columns.
constexpr int OWN_ROWS = 4, OWN_BLOCKS = OWN_SCALE;
constexpr int SOURCE_ROWS = (OWN_ROWS / OWN_SCALE + 2 * MARGIN) * SOURCE_SCALE;
constexpr int SOURCE_BLOCKS = covering((8 + 2 * MARGIN) * SOURCE_SCALE, 8);

constexpr int PATCH_COLUMNS = rounded_up((TILE.x + 2 * MARGIN) * SOURCE_SCALE, 8);
using Patch = PicturePatch<Stored, WIDE, STEP_CHANNELS, (TILE.y + 2 * MARGIN) * SOURCE_SCALE,
                           PATCH_COLUMNS, PATCH_COLUMNS, 2 * SOURCE_SCALE>;
static_assert(SHARED_BYTES == RING_LENGTH * Patch::BYTES);

// Along an axis, a warp's result `own` reads `reach` positions of its source from `first_source`
// on.
DEVICE int first_source(int own, int window) {
  return (own / OWN_SCALE + MARGIN - window / 2) * SOURCE_SCALE;
}
DEVICE int reach(int window) { return window * SOURCE_SCALE; }
DEVICE bool reads(int own, int source, int window) {
  return below(source - first_source(own, window), reach(window));
}

// The result in column n of a block's product. This order puts a lane's results side by side.
DEVICE int own_column(int block, int n) { return (n / 2 * OWN_BLOCKS + block) * 2 + n % 2; }

struct Blocks {
  Tiles tiles;
  Field channels, share_channels;  // of a head, and of a block
};

RESIDENT_KERNEL(1) pool_doubled(Blocks blocks, Taps<const float> kernel,
                                Picture<const Stored> source, Picture<Stored> result) {
  const TilePlace tile(blocks.tiles, TILE.y);
  const int left = tile.corner.x, top = tile.corner.y;
  Index head = tile.share;
  const Index done = take(head, covering(blocks.channels, blocks.share_channels)) *
                     Index(blocks.share_channels);
  const Index n = tile.item, first_channel = head * Index(blocks.channels) + done;
  const auto patch = [](int buffer) { return Patch{shared_memory() + buffer * Patch::BYTES}; };
  const Pixel patch_corner = {(top - MARGIN) * SOURCE_SCALE, (left - MARGIN) * SOURCE_SCALE};
  const auto fetch = [&](int buffer, int first, int count) {
    patch(buffer).fetch(source, n, first_channel + first, count, patch_corner);
  };
  const int channels = at_most(blocks.share_channels, blocks.channels - done);
  auto ring = start_ring<RING_LENGTH, STEP_CHANNELS>(channels, fetch);

  // Where the warp starts: in the tile, among the results, and in the patch.
  const Pixel place = {warp() / (TILE.x / 8) * (OWN_ROWS / OWN_SCALE), warp() % (TILE.x / 8) * 8};
  const Pixel corner = {(top + place.y) * OWN_SCALE, (left + place.x) * OWN_SCALE};
  const Pixel staged = {place.y * SOURCE_SCALE, place.x * SOURCE_SCALE};
  // K between a result and a pixel of the source, both counted from there. Each axis has its own
  // part of the address, and of whether there is such a tap.
  const float* const head_taps = &kernel(n, head, {0, 0}, {0, 0});
  const auto weight = [&](Pixel own, Pixel from) {
    Index offset = 0;
    bool counts = true;
    const auto along = [&](int own, int from, int window, int p, int s, Index tap_stride,
                           Index stride) {
      const int steps = from - first_source(own, window);
      offset +=
          (ADJOINT ? window - 1 - (steps >> 1) : steps) * tap_stride + (ADJOINT ? s : p) * stride;
      counts &= reads(own, from, window);
    };
    const Pixel p = {corner.y + own.y, corner.x + own.x};
    const Pixel s = {patch_corner.y + staged.y + from.y, patch_corner.x + staged.x + from.x};
    along(own.y, from.y, WINDOW.y, p.y, s.y, kernel.tap_row, kernel.row);
    along(own.x, from.x, WINDOW.x, p.x, s.x, kernel.tap_column, kernel.column);
    counts &= result.holds(p) & (source.holds(s) | (!ADJOINT && BORDER == ZEROS));
    // Under the condition, the compiler would make all of the address again each time.
    const float* address = plus(head_taps, sizeof(Index) == 4 ? pinned(int(offset)) : offset);
    return counts ? load_global<float>(address) : 0;
  };

  Word bands[OWN_ROWS][OWN_BLOCKS][SOURCE_ROWS][SOURCE_BLOCKS];
  // Calls f(own row, own block) for each that reads this row of the source.
  const auto for_each_reader = [](int row, auto f) {
    UNROLL for (int r = 0; r < OWN_ROWS; ++r)
      UNROLL for (int b = 0; b < OWN_BLOCKS; ++b)
        if (reads(r, row, WINDOW.y)) f(r, b);
  };
  UNROLL for (int row = 0; row < SOURCE_ROWS; ++row)
    UNROLL for (int s = 0; s < SOURCE_BLOCKS; ++s)
      for_each_reader(row, [&](int r, int b) {
        const Pixel own = {r, own_column(b, lane() / 4)};
        const int column = 8 * s + lane() % 4 * 2;
        bands[r][b][row][s] =
            pack_pair<Stored>(weight(own, {row, column}), weight(own, {row, column + 1}));
      });

  const int column = own_column(0, lane() % 4 * 2);  // the first of this lane's results
  ring.run([&](int buffer, int first, int count) {
    float sums[OWN_ROWS][OWN_BLOCKS][4] = {};
    UNROLL for (int row = 0; row < SOURCE_ROWS; row += 2)
      UNROLL for (int s = 0; s < SOURCE_BLOCKS; ++s) {
        Word words[4];
        patch(buffer).load_blocks<true>(words, lane() / 8 % 2 * 8, staged.y + row + lane() / 16,
                                        staged.x + 8 * s);
        UNROLL for (int i = 0; i < 2; ++i) for_each_reader(row + i, [&](int r, int b) {
          mma<Stored>(sums[r][b], {words[2 * i], words[2 * i + 1]}, bands[r][b][row + i][s]);
        });
      }

    Stored* const own =
        result.at(n, first_channel + first + lane() / 4, {corner.y, corner.x + column});
    const auto address = [&](int half, int r) {
      return own + (8 * half * result.channel + r * result.row);
    };
    const auto is_written = [&](int half, int r) {
      return (8 * half + lane() / 4 < count) & result.holds({corner.y + r, corner.x + column});
    };
    Word probe = 0;  // zero times a result is NaN unless that is finite
    UNROLL for (int half = 0; half < 2; ++half) UNROLL for (int r = 0; r < OWN_ROWS; ++r) {
      Packet<Word, OWN_BLOCKS> pairs;
      UNROLL for (int b = 0; b < OWN_BLOCKS; ++b) {
        pairs[b] = pack_pair<Stored>(sums[r][b][2 * half], sums[r][b][2 * half + 1]);
        probe = fma_pairs<Stored>(pairs[b], 0, probe);
      }
      if (is_written(half, r)) store_global(address(half, r), pairs);
    }
    if (!(probe & 0x7fff7fff)) return;

    // A band's zeros spread a NaN or an infinity beyond its windows. So this lane sums its results
    // again, over their taps alone.
    ROLLED for (int i = 0; i < 2 * OWN_ROWS * 2 * OWN_BLOCKS; ++i) {
      const int half = i % 2, r = i / 2 % OWN_ROWS, right = i / 2 / OWN_ROWS;
      if (!is_written(half, r)) continue;
      float sum = 0;
      ROLLED for (int t = 0; t < reach(WINDOW.y) * reach(WINDOW.x); ++t) {
        const Pixel from = {first_source(r, WINDOW.y) + t / reach(WINDOW.x),
                            first_source(column + right, WINDOW.x) + t % reach(WINDOW.x)};
        const Stored value =
            *patch(buffer).at(8 * half + lane() / 4, staged.y + from.y, staged.x + from.x);
        sum = fmaf(weight({r, column + right}, from), widen(value), sum);
      }
      Stored rounded;
      narrow(sum, rounded);
      store_global(address(half, r) + right, rounded);
    }
  });
}
