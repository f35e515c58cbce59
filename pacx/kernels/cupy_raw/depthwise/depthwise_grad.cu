// The gradients of depthwise.cu to K, W and the bias, in one pass. That to K is also a cost volume.
// With P[o,c,t,q] = grad_y[n,o,q] * x[n,c,i(q,t)], and c among the inputs of o's group:
//
//     grad_K[n,h,t,q] = sum(o,c) W[o,c,t] * P          times K, if TIMES_KERNEL
//     grad_W[o,c,t]   = sum(n,q) K[n,h,t,q] * P
//     grad_bias[o]    = sum(n,q) grad_y[n,o,q]
//
// A block takes one PART of the window, and the head's channels stream past it. Every warp covers
// the whole tile, for one column of taps. So a thread has many rows, and few sums to add across
// lanes. It writes grad_K there, and `result` may be `kernel`'s memory. The tile's shares of the
// other two are a row of their tables.
#include "depthwise.cuh"

#ifndef PLANNED
constexpr bool GRAD_KERNEL = true, TIMES_KERNEL = true, GRAD_WEIGHT = true, GRAD_BIAS = true;
#endif

constexpr int SLICE_LANES = TILE_WIDTH * TILE_STRIPS;
constexpr int SUMS = PART.y > 8 ? 16 : PART.y > 4 ? 8 : PART.y > 2 ? 4 : PART.y;  // a power of two
static_assert(WARPS == PART.x && TILE_SLICES * SLICE_LANES == WARP && PART.y <= SUMS);

// A slice's total of each of COUNT sums, in SLICE_LANES / COUNT lanes each. At each exchange a lane
// gives away half its sums.
template <int COUNT, int GAP = SLICE_LANES / 2> DEVICE float add_across_lanes(float* sums) {
  constexpr int HALF = COUNT / 2;
  const bool is_upper = lane() & GAP;
  UNROLL for (int i = 0; i < HALF; ++i) {
    const float low = sums[i], high = sums[i + HALF];
    sums[i] = (is_upper ? high : low) + shuffle_xor(is_upper ? low : high, GAP);
  }
  if (COUNT == 1) sums[0] += shuffle_xor(sums[0], GAP);
  if constexpr (GAP > 1) return add_across_lanes<larger(HALF, 1), GAP / 2>(sums);
  return sums[0];
}

RESIDENT_KERNEL(1)
depthwise_grad(Tiles tiles, Sizes sizes, Image<const float> mask, Image<const Stored> x,
               Image<const Stored> grad_y, Stack<const float> kernel, const float* weight,
               Stack<float> result, Partials grad_weight, Partials grad_bias) {
  constexpr int BUFFER_BYTES = SourcePatch::BYTES + OwnPatch::BYTES + Filters::BYTES;
  static_assert(2 * BUFFER_BYTES == SHARED_BYTES);
  constexpr Point PARTS = {WINDOW.z, covering(WINDOW.y, PART.y), covering(WINDOW.x, PART.x)};
  const Place place(tiles, sizes);
  const Point number = unflatten(place.share, PARTS);
  const Part part(place, {number.z, number.y * PART.y, number.x * PART.x});
  const Index first_group = place.head * Index(sizes.groups);

  const auto sources = [](int i) { return SourcePatch{shared_memory() + i * BUFFER_BYTES}; };
  const auto grads = [&](int i) { return OwnPatch{sources(i).memory + SourcePatch::BYTES}; };
  const auto filters = [&](int i) { return Filters{grads(i).memory + OwnPatch::BYTES}; };
  auto ring = start_ring<2, STEP_GROUPS>(sizes.groups, [&](int i, int first, int count) {
    const Index group = first_group + first;
    part.fetch(sources(i), x, mask, group, count);
    grads(i).fetch(plane_of(grad_y, place.z), place.item, group * GROUP_OWNS, count * GROUP_OWNS,
                   place.corner);
    if constexpr (GRAD_KERNEL) filters(i).fetch(weight, group, count, part.first);
  });

  const TapColumn taps(part, warp());
  const bool has_taps = part.first.x + warp() < WINDOW.x;  // the last parts may be smaller
  const int tap_rows = PARTS.y > 1 ? WINDOW.y - part.first.y : WINDOW.y;
  const int rows = has_taps & taps.is_present ? place.rows : 0;
  const auto is_present = [&](int r, int y) {
    return is_whole(r, y) && (r < rows) & (y < tap_rows) & taps.has_row(r, y);
  };
  float k[OWN_ROWS][PART.y], grad_k[OWN_ROWS][PART.y] = {};
  const auto load_kernel = [&](int r) {
    UNROLL for (int y = 0; y < PART.y; ++y) {
      const float* tap = taps.in(kernel, r, y);
      k[r][y] = is_present(r, y) ? *tap : 0;
    }
  };
  if (GRAD_WEIGHT) UNROLL for (int r = 0; r < OWN_ROWS; ++r) load_kernel(r);

  // The first lane that gets each total writes it.
  constexpr int SUM_LANES = larger(SLICE_LANES / SUMS, 1);
  const int sum_row = lane() % SLICE_LANES / SUM_LANES;
  const bool writes_weight = lane() % SUM_LANES == 0 && sum_row < min(PART.y, tap_rows);
  float* weight_shares = grad_weight.data + place.number * grad_weight.columns +
                         first_group * PAIRS * FILTER_TAPS + flatten(part.first, WINDOW) +
                         (sum_row * WINDOW.x + warp());
  float* bias_shares = grad_bias.data + place.number * grad_bias.columns + first_group * GROUP_OWNS;

  ring.run([&](int i, int first, int count) {
    if (has_taps) ROLLED for (int turn = 0; turn / PAIRS * TILE_SLICES * AT_ONCE < count; ++turn) {
      const int group = (turn / PAIRS * TILE_SLICES + slice()) * AT_ONCE;
      const int input = turn % GROUP_SOURCES, output = turn % PAIRS / GROUP_SOURCES;
      Channels<SourcePatch> xs[THREAD_SOURCE_ROWS];
      Channels<OwnPatch> gs[OWN_ROWS];
      UNROLL for (int r = 0; r < THREAD_SOURCE_ROWS; ++r)
        xs[r].load(sources(i), group * GROUP_SOURCES + input, first_source_row() + r, taps.column);
      UNROLL for (int r = 0; r < OWN_ROWS; ++r)
        gs[r].load(grads(i), group * GROUP_OWNS + output, first_row() + r, own_column());
      UNROLL for (int c = 0; c < AT_ONCE; ++c) {
        const int filter = filter_of(group + c, input, output);
        float sums[SUMS] = {};
        UNROLL for (int r = 0; r < OWN_ROWS; ++r)
          UNROLL for (int y = 0; y < PART.y; ++y) {
            if (!is_whole(r, y)) continue;
            const float grad = gs[r][c], value = xs[source_row(r, y)][c];
            float& sum = grad_k[r][y];
            if (GRAD_KERNEL) sum = FILTERED ? fmaf(filters(i)(filter, taps.x, y), grad * value, sum)
                                            : fmaf(grad, value, sum);
            // Beyond the picture K and grad_y are zero, which would still pass on a NaN of x.
            if (GRAD_WEIGHT && r < rows) sums[y] = fmaf(k[r][y], grad * value, sums[y]);
          }
        if (GRAD_WEIGHT) {
          const float total = add_across_lanes<SUMS>(sums);
          if (writes_weight & (group + c < count))
            weight_shares[(Index(first) * PAIRS + filter) * FILTER_TAPS] = total;
        }
      }
      if (GRAD_BIAS && place.share == 0 && warp() == 0 && input == 0)
        UNROLL for (int c = 0; c < AT_ONCE; ++c) {
          float sum = 0;
          UNROLL for (int r = 0; r < OWN_ROWS; ++r) sum += gs[r][c];
          const float total = add_across_lanes<1>(&sum);
          if (lane() % SLICE_LANES == 0 && group + c < count)
            bias_shares[(first + group + c) * GROUP_OWNS + output] = total;
        }
    }
  });
  if (!GRAD_KERNEL) return;

  UNROLL for (int gap = SLICE_LANES; gap < WARP; gap *= 2)
    UNROLL for (int r = 0; r < OWN_ROWS; ++r)
      UNROLL for (int y = 0; y < PART.y; ++y) grad_k[r][y] += shuffle_xor(grad_k[r][y], gap);
  // A packed K has no place for fractional taps.
  const bool has_place =
      (PACKING.z == 1 || part.is_whole_plane) & (PACKING.x == 1 || taps.is_whole_column);
  if (has_taps & has_place & (slice() == 0)) UNROLL for (int r = 0; r < OWN_ROWS; ++r) {
    if (r >= place.rows) break;
    if (TIMES_KERNEL && !GRAD_WEIGHT) load_kernel(r);
    UNROLL for (int y = 0; y < PART.y; ++y) {
      const float value = grad_k[r][y] * float(sizes.scale) * (TIMES_KERNEL ? k[r][y] : 1);
      if (y < tap_rows && (PACKING.y == 1 || is_whole(r, y)))
        *taps.in(result, r, y) = is_present(r, y) ? value : 0;
    }
  }
}
