// Convolution from patches that are staged once:
//
//     y[n,o,q] = bias[o] + sum(t,c) W[o,c,t] * (K[n,h(c),t,q] * x[n,c,i(q,t)])
//
// Pixels are the rows of each mma, so K scales a fragment in registers. The output channels are cut
// into parts. A block writes every gridDim.y-th part at its sites, one row phase after the other.
// Slabs of channels stream past it: first the guide's, if it makes K itself, and then x's.
#include "staged_gaussian.cuh"

#ifndef PLANNED
constexpr int WARP_ROWS = 8;  // a warp has a strip of sites in each
#endif

constexpr int SLAB_VECTORS = 2, SLAB = SLAB_VECTORS * VECTOR_CHANNELS;
constexpr int GUIDE_SLAB = SLAB_VECTORS * 4;
constexpr int ROWS = BLOCK_ROWS / WARP_ROWS * WARP_ROWS;  // 7 of 8, for a picture of 7 rows

using InputSlabs = Slabs<SEGMENT, SLAB>;
using GuideSlabs = Slabs<GUIDES, GUIDE_SLAB>;
using GroupParts = Slabs<OUTPUTS, PART>;
using InputPatch = Patch<Stored, X_ACCESS, SLAB_VECTORS, ROWS + TAP_ROWS - 1, PATCH_COLUMNS,
                         column_reach(0), OF_X>;
using GuidePatch =
    Patch<float, GUIDE_ACCESS, SLAB_VECTORS, GUIDE_ROWS, PATCH_COLUMNS, column_reach(0), OF_X>;
using OutputPatch = Patch<Stored, Y_ACCESS, vectors_of(PART), ROWS, ITEM_COLUMNS, 0, OF_Y>;
using Weights = WeightStream<SLAB_VECTORS, WARP_FRAGMENTS>;

// A pass streams one segment of the inputs, for one depth of the window and one row phase. The sums
// of a part's row phase take SUM_PASSES of them.
constexpr int PARTS = GROUPS * GroupParts::COUNT, SUM_PASSES = GROUP_SEGMENTS * WINDOW.z * STRIDE.y;
constexpr bool ONE_SUM = PARTS * UP.y == 1, KERNEL_CHANGES = VOLUME || HEADS > 1;

struct Pass {
  int part, group, segment, depth, slice;
  RowPhase phase;

  DEVICE Pass(const Block& block, unsigned number)
      : phase(UP.y > 1 ? number / SUM_PASSES % UP.y : number % STRIDE.y) {
    const unsigned parts_before = number / (SUM_PASSES * UP.y);
    part = PARTS > 1 ? parts_before * gridDim.y + blockIdx.y : parts_before;
    group = GROUPS > 1 ? unsigned(part) / GroupParts::COUNT : 0;
    segment = number / (STRIDE.y * WINDOW.z) % GROUP_SEGMENTS;
    depth = number / STRIDE.y % WINDOW.z;
    slice = input_slice(block.slice, depth);
  }
  DEVICE int first_input() const { return group * INPUTS + segment * SEGMENT; }
  DEVICE int part_of_group() const { return unsigned(part) % GroupParts::COUNT; }
  DEVICE int head() const { return unsigned(group * GROUP_SEGMENTS + segment) / HEAD_SEGMENTS; }
};

// K, then the buffers, of which the second may be short. On its way out, y lies over everything if
// nothing follows. Otherwise it lies over the buffer that was read last, and the gap beside it.
constexpr int BUFFER_BYTES = larger(InputPatch::BYTES, (GUIDES > 0) * GuidePatch::BYTES);
constexpr int SECOND_BUFFER = larger(BUFFER_BYTES, !ONE_SUM * OutputPatch::BYTES);
static_assert(SHARED_BYTES >= (ONE_SUM ? OutputPatch::BYTES : TapTile<Stored>::BYTES +
                                             SECOND_BUFFER + (BUFFERS - 1) * BUFFER_BYTES));

DEVICE char* buffer(unsigned turn) {
  return shared_memory() + TapTile<Stored>::BYTES + turn % BUFFERS * SECOND_BUFFER;
}
DEVICE char* output_patch(unsigned last_turn) {
  return ONE_SUM ? shared_memory() : buffer(0) + last_turn % BUFFERS * BUFFER_BYTES;
}

// Turns count the slabs of all the block's passes.
DEVICE void load_inputs(const Volume<const Stored>& x, const Block& block, unsigned turn) {
  const Pass pass(block, turn / InputSlabs::COUNT);
  const int slab = turn % InputSlabs::COUNT;
  if (pass.part < PARTS && x.has_slice(pass.slice)) InputSlabs::with(slab, [&](auto channels) {
    const int top = block.top_input(pass.phase), first = pass.first_input() + slab * SLAB;
    const Region<InputPatch, const Stored> region(x, block, pass.slice, top, first);
    load_patch<InputPatch, vectors_of(channels.COUNT)>(region, channels.COUNT, buffer(turn));
  });
}

// With two buffers, it begins the first slab of x during the guide's last.
DEVICE void make_kernel(const PlainGuide& guide, const Volume<const Stored>& x, Block block) {
  const auto patch = [](int slab) { return buffer(GuideSlabs::COUNT - slab); };
  const auto load = [&](int slab) {
    GuideSlabs::with(slab, [&](auto channels) {
      const int top = block.corner.y + row_reach(0), first = slab * GUIDE_SLAB;
      const Region<GuidePatch, const float> region(guide.neighbours, block, 0, top, first);
      load_patch<GuidePatch, covering(channels.COUNT, 4)>(region, channels.COUNT, patch(slab));
    });
    if (BUFFERS == 2 && slab == GuideSlabs::COUNT) load_inputs(x, block, 0);
  };
  const auto await = [&](int slab, auto channels) {
    await_patch<GuidePatch, covering(channels.COUNT, 4)>(patch(slab));
  };
  if (BUFFERS == 2) load(0);
  StagedGaussian gaussian(guide, block);
  constexpr int STEPS = GUIDES > 4 ? SLAB_VECTORS : 1;
  const auto add = [&](int slab, auto channels, int v) {
    constexpr int COUNT = channels.COUNT < 4 ? channels.COUNT : 4;
    if (channels.COUNT > 4 || v == 0)
      gaussian.add<GuidePatch, COUNT>(patch(slab) + v * GuidePatch::PLANE,
                                      slab * GUIDE_SLAB + 4 * v);
  };
  GuideSlabs::stream<STEPS, !IS_ASYNC<InputPatch>>(0, load, await, add);
  gaussian.finish(kernel_tile().own());
}

struct WarpSums : WarpStrips<WARP_ROWS> {
  // A step takes the taps that read one column of strips.
  static constexpr int STEPS = UP.x > 1 ? SHIFTS : WINDOW.x;
  Sums<WARP_FRAGMENTS> sums[UP.x][WARP_ROWS];  // by column phase

  DEVICE WarpSums(const float* bias, const Pass& pass) {
    const int first = pass.part_of_group() * PART + channel_warp * (PART / CHANNEL_WARPS);
    UNROLL for (int n = 0; n < WARP_FRAGMENTS; ++n)
      UNROLL for (int i = 0; i < 2; ++i) {
        const int o = first + n * FRAGMENT_CHANNELS + lane() % 4 * 2 + i;
        const float start = bias && o < OUTPUTS ? bias[pass.group * OUTPUTS + o] : 0;
        UNROLL for (int p = 0; p < UP.x; ++p)
          UNROLL for (int r = 0; r < WARP_ROWS; ++r)
            sums[p][r].values[n][i] = sums[p][r].values[n][i + 2] = start;
      }
  }

  // Each strip is loaded once for all the step's taps.
  template <int VECTORS>
  DEVICE void add(const char* patch, int step, const RowPhase& phase, Weights& weights) {
    using Pixels = PixelFragment<VECTORS>;
    Pixels x[WARP_ROWS + TAP_ROWS - 1];
    patch += InputPatch::offset(row, column, UP.x > 1 ? step : shift_of(step), column_phase(step));
    patch = Pixels::template lane_in<InputPatch>(patch);
    UNROLL for (int r = 0; r < WARP_ROWS + TAP_ROWS - 1; ++r)
      x[r].template load<InputPatch>(patch + r * InputPatch::ROW);
    UNROLL for (int i = 0; i < UP.x; ++i) {
      const int t = UP.x > 1 ? first_tap_at(step) + i : step, p = UP.x - 1 - i;
      if (UP.x > 1 && !below(t, WINDOW.x)) continue;
      const TapTile<Stored> kernel = kernel_tile().from(phase.tap(0, t), row, column + lane() / 4);
      UNROLL for (int u = 0; u < TAP_ROWS; ++u) {
        if (!phase.has(u)) continue;
        const Weights current = weights;
        UNROLL for (int n = 0; n < WARP_FRAGMENTS; ++n) weights.replace<VECTORS>(n);
        UNROLL for (int first = 0; first < WARP_ROWS; first += PACKED_ROWS) {
          const int tap = ROW_PHASES * u * WINDOW.x;
          const Column<Stored, PACKED_ROWS> k[] = {kernel.get<PACKED_ROWS>(tap, first, 0),
                                                   kernel.get<PACKED_ROWS>(tap, first, 8)};
          UNROLL for (int r = first; r < first + PACKED_ROWS && r < WARP_ROWS; ++r) {
            const auto adapt = [&](Word x, int h) { return scaled(x, k[h].factor(r - first)); };
            const Pixels adapted = x[r + u].map(adapt);
            UNROLL for (int n = 0; n < WARP_FRAGMENTS; ++n)
              multiply(sums[p][r].values[n], adapted, current.words, n);
          }
        }
      }
    }
  }
};

RESIDENT_KERNEL(RESIDENT)
staged_conv(Extent blocks, Volume<const Stored> x, Volume<const float> mask, PlainGuide guide,
            KernelPlanes<const Stored> kernel, GivenTaps<const float> given, const Word* packed,
            const float* bias, Volume<Stored> y) {
  const Block block(blocks, blockIdx.x);
  const auto load = [&](unsigned turn) { load_inputs(x, block, turn); };
  const auto fill_kernel = [&](WindowSlice part) {
    constexpr int REGISTERS = KERNEL_CHANGES ? 36 : 64;  // where it changes, the sums are live
    if constexpr (IS_GIVEN) read_given_kernel<REGISTERS>(given, block, part);
    else read_kernel<false, REGISTERS>(kernel, block, part);
  };
  if constexpr (GUIDES > 0) {
    make_kernel(guide, x, block);
  } else {
    if (BUFFERS == 2) load(0);
    if (!KERNEL_CHANGES) fill_kernel({});
  }

  ROLLED for (unsigned first = 0; Pass(block, first).part < PARTS; first += SUM_PASSES) {
    const Pass opening(block, first);
    WarpSums sums(bias, opening);
    ROLLED for (int i = 0; i < SUM_PASSES; ++i) {
      const Pass pass(block, first + i);
      const unsigned turn = (first + i) * InputSlabs::COUNT;
      if (KERNEL_CHANGES) __syncthreads();  // K and the buffers have been read
      if (!x.has_slice(pass.slice)) {
        if (BUFFERS == 2) load(turn + InputSlabs::COUNT);
        continue;
      }
      if (KERNEL_CHANGES && i % STRIDE.y == 0) fill_kernel({pass.head(), block.slice, pass.depth});
      const int piece = pass.part * CHANNEL_WARPS + sums.channel_warp;
      const int window = (piece * GROUP_SEGMENTS + pass.segment) * WINDOW.z + pass.depth;
      Weights weights(packed, InputSlabs::COUNT, window, pass.phase);
      const MaskedPixels<InputPatch> masked(mask, block, pass.slice, block.top_input(pass.phase));
      const auto await = [&](unsigned turn, auto channels) {
        await_patch<InputPatch, vectors_of(channels.COUNT)>(buffer(turn));
        masked.clear<vectors_of(channels.COUNT)>(buffer(turn));
      };
      const auto add = [&](unsigned turn, auto channels, int step) {
        sums.add<vectors_of(channels.COUNT)>(buffer(turn), step, pass.phase, weights);
      };
      InputSlabs::stream<WarpSums::STEPS, !IS_ASYNC<InputPatch>>(turn, load, await, add);
    }

    char* patch = output_patch((first + SUM_PASSES) * InputSlabs::COUNT - 1);
    __syncthreads();  // the buffers have been read
    sums.store<OutputPatch>(sums.sums, patch);
    __syncthreads();  // y is whole
    const int part = opening.part_of_group(), channel = opening.group * OUTPUTS + part * PART;
    const int top = block.top_output(opening.phase);
    const Region<OutputPatch, Stored> region(y, block, block.slice, top, channel);
    store_patch<OutputPatch, vectors_of(PART)>(region, GroupParts::channels(part), patch);
  }
}
