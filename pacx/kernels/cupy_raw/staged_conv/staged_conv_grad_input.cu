// The gradients of x and of K, from one product. With q the output that reads input i by tap t:
//
//     Z[c,t,i]        = sum(o) W[o,c,t] * grad_y[n,o,q]
//     grad_x[n,c,i]   = sum(t) K[n,h(c),t,q] * Z[c,t,i]
//     grad_K[n,h,t,q] = sum(c of head h) x[n,c,i] * Z[c,t,i]
//
// Each Z stays in registers. A block owns some of x's sites and one head, whose channels it takes a
// part at a time. So grad_K has one writer: it adds up in shared memory, and then leaves. Where
// several blocks share out a head's parts, each writes a copy of grad_K of its own. A
// border counts as part of x, so its share of grad_x is yet to be folded back.
#include "tap_tile.cuh"

#ifndef PLANNED
constexpr int SLAB_VECTORS = 4;  // of outputs, in a buffer
constexpr bool FENCED = true;    // registers are scarce: see `fence`
constexpr bool WANTS_X = true, WANTS_KERNEL = true;
constexpr bool TIMES_KERNEL = true;  // it writes K * grad_K, which the guide's gradient takes
constexpr int GRAD_X_ACCESS = 16;    // see patch.cuh
#endif

constexpr int WARP_ROWS = PACKED_ROWS, SLAB = SLAB_VECTORS * VECTOR_CHANNELS;
constexpr int PART_VECTORS = vectors_of(PART);

using OutputSlabs = Slabs<OUTPUTS, SLAB>;
using SegmentParts = Slabs<SEGMENT, PART>;
using OutputPatch = Patch<Stored, Y_ACCESS, SLAB_VECTORS, PATCH_ROWS, PATCH_COLUMNS,
                          -column_reach(WINDOW.x - 1), OF_Y>;
using InputPatch = Patch<Stored, X_ACCESS, PART_VECTORS, BLOCK_ROWS, ITEM_COLUMNS, 0, OF_X>;
using ResultPatch = Patch<Stored, GRAD_X_ACCESS, PART_VECTORS, BLOCK_ROWS, ITEM_COLUMNS, 0, OF_X>;
using Weights = WeightStream<SLAB_VECTORS, WARP_FRAGMENTS>;
constexpr int PARTS = HEAD_SEGMENTS * SegmentParts::COUNT;  // of a head
constexpr bool ONE_TERM = PARTS * OutputSlabs::COUNT == 1;  // in each sum of grad_K

// K, a grad_K for each of the CHANNEL_WARPS, then the buffers. x comes in, and grad_x goes out,
// through the last.
constexpr int TILES_BYTES =
    TapTile<Stored>::BYTES + WANTS_KERNEL * CHANNEL_WARPS * TapTile<float>::BYTES;
static_assert(TILES_BYTES + (BUFFERS - 1) * OutputPatch::BYTES +
                  larger(InputPatch::BYTES, ResultPatch::BYTES) <= SHARED_BYTES);

DEVICE TapTile<float> grad_kernel_tiles() { return {shared_memory() + TapTile<Stored>::BYTES}; }
DEVICE char* buffer(unsigned turn) {
  return shared_memory() + TILES_BYTES + turn % BUFFERS * OutputPatch::BYTES;
}

// False, since a grid has one layer, but ptxas cannot know. A branch on it keeps ptxas from
// starting so many products ahead of their use that the sums spill. Successive fences must differ.
DEVICE bool fence(int number) { return FENCED && gridDim.z == 2 + number; }

// Sums four values over each four lanes, and gives lane q the sum of value q.
DEVICE float sum_over_four_lanes(const float (&values)[4]) {
  const bool upper = lane() & 2, odd = lane() & 1;
  float pair[2];
  UNROLL for (int i = 0; i < 2; ++i) {
    const float kept = upper ? values[i + 2] : values[i], sent = upper ? values[i] : values[i + 2];
    pair[i] = kept + shuffle_xor(sent, 2);
  }
  return (odd ? pair[1] : pair[0]) + shuffle_xor(odd ? pair[0] : pair[1], 1);
}

struct WarpSums : WarpStrips<WARP_ROWS> {
  // A step takes a column of taps for each column phase of x.
  static constexpr int STEPS = STRIDE.x > 1 ? SHIFTS : WINDOW.x;
  Sums<WARP_FRAGMENTS> x[STRIDE.x][WARP_ROWS], grad_x[STRIDE.x][WARP_ROWS] = {};  // by column phase

  // Adds one fragment of a tap, and to each lane's share of grad_K in `dots`. `grad_y` has a strip
  // for each row.
  template <int VECTORS>
  DEVICE void add_fragment(int p, int n, const PixelFragment<VECTORS>* grad_y, Weights& weights,
                           const Column<Stored, WARP_ROWS> (&k)[2], float (&dots)[2][WARP_ROWS]) {
    float z[WARP_ROWS][4] = {};
    UNROLL for (int r = WARP_ROWS - 1; r >= 0; --r) multiply(z[r], grad_y[r], weights.words, n);
    weights.replace<VECTORS>(n);
    UNROLL for (int r = 0; r < WARP_ROWS; ++r)
      UNROLL for (int i = 0; i < 4; ++i) {
        float &sum = grad_x[p][r].values[n][i], &dot = dots[i / 2][r];
        if (WANTS_X) sum = fmaf(k[i / 2][r], z[r][i], sum);
        if (!WANTS_KERNEL) continue;
        const float own = x[p][r].values[n][i];
        dot = n == 0 && i % 2 == 0 ? own * z[r][i] : fmaf(own, z[r][i], dot);
      }
  }

  // Adds a column of taps. Going down it, each needs one more strip, from the row above. Where
  // registers allow, a tap's strip is loaded before its fence, and grad_K summed after the next.
  template <int VECTORS, class Load>
  DEVICE void add_column(int p, int t, const PixelFragment<VECTORS>* grad_y, Load load,
                         const RowPhase& phase, Weights& weights) {
    const int top_tap = phase.tap(0, t), site = column + lane() / 4;
    const auto kernel = kernel_tile().from(top_tap, row, site);
    const auto grad_kernel =
        grad_kernel_tiles().from(channel_warp * TAP_COUNT + top_tap, row + lane() % 4, site);
    constexpr int NEXT_TAP = ROW_PHASES * WINDOW.x;
    constexpr bool OVERLAPS = ONE_TERM || !FENCED;
    float dots[TAP_ROWS][2][WARP_ROWS] = {};
    const auto sum_dots = [&](int u) {
      if (WANTS_KERNEL) UNROLL for (int h = 0; h < 2; ++h) {
        float total[] = {sum_over_four_lanes(dots[u][h])};
        if (!ONE_TERM) total[0] += grad_kernel.get<1>(u * NEXT_TAP, 0, 8 * h)[0];
        grad_kernel.set(u * NEXT_TAP, 8 * h, Column<float, 1>::of(total));
      }
    };
    UNROLL for (int u = 0; u < TAP_ROWS; ++u) {
      if (!phase.has(u)) return OVERLAPS ? sum_dots(u - 1) : void();
      if (u > 0 && fence(u)) return;
      const int top = TAP_ROWS - 1 - u;
      if (!OVERLAPS && u > 0) load(top);
      const Column<Stored, WARP_ROWS> k[] = {kernel.get<WARP_ROWS>(u * NEXT_TAP, 0, 0),
                                             kernel.get<WARP_ROWS>(u * NEXT_TAP, 0, 8)};
      UNROLL for (int n = 0; n < WARP_FRAGMENTS; ++n) {
        add_fragment(p, n, grad_y + top, weights, k, dots[u]);
        if (OVERLAPS && n == 0 && u > 0) sum_dots(u - 1);
      }
      if (OVERLAPS && top > 0) load(top - 1);
      if (!OVERLAPS) sum_dots(u);
    }
    if (OVERLAPS) sum_dots(TAP_ROWS - 1);
  }

  // With a stride, a step's columns of taps all read the same strips, which are loaded once.
  template <int VECTORS>
  DEVICE void add(const char* patch, int step, const RowPhase& phase, Weights& weights) {
    using Pixels = PixelFragment<VECTORS>;
    const int shift = STRIDE.x > 1 ? step : shift_of(step);
    patch += OutputPatch::offset(row, column, SHIFTS - 1 - shift, column_phase(step));
    patch = Pixels::template lane_in<OutputPatch>(patch);
    Pixels grad_y[WARP_ROWS + TAP_ROWS - 1];
    const auto load = [&](int r) {
      grad_y[r].template load<OutputPatch>(patch + r * OutputPatch::ROW);
      grad_y[r] = grad_y[r].map([](Word word, int) { return rounded(word); });
    };
    constexpr int LATER = STRIDE.x > 1 ? 0 : TAP_ROWS - 1;  // strips that wait for their tap
    UNROLL for (int r = WARP_ROWS + TAP_ROWS - 2; r >= LATER; --r) load(r);
    UNROLL for (int p = 0; p < STRIDE.x; ++p) {
      const int t = STRIDE.x > 1 ? first_tap_at(step) + p : step;
      if (STRIDE.x == 1 || below(t, WINDOW.x))
        add_column(p, t, grad_y, [&](int r) { if (LATER) load(r); }, phase, weights);
    }
  }
};

DEVICE void start_tiles(const KernelPlanes<const Stored>& kernel, const Block& block,
                        WindowSlice part) {
  if (WANTS_X || TIMES_KERNEL) read_kernel<true, VOLUME ? 18 : 64>(kernel, block, part);
  if (WANTS_KERNEL && !ONE_TERM) {
    const auto own = grad_kernel_tiles().own();
    UNROLL for (int tap = 0; tap < CHANNEL_WARPS * TAP_COUNT; ++tap)
      own.set(tap, 0, Column<float, OWN_ROWS>{});
  }
}

// Each copy is laid out like a batch of its own, after the one before.
struct GradKernel {
  KernelPlanes<Result> planes;  // a tap lies at the input that it reads or, with a border, at y
  GivenTaps<float> given;       // only its present taps are written

  // Writes one row of taps at a thread's own sites.
  DEVICE void write_row(const Block& block, WindowSlice part, int u, bool add) const {
    const auto kernel = kernel_tile().own();
    const auto grad_kernel = grad_kernel_tiles().own();
    const OwnTaps<Result, BORDER != ABSENT> taps(planes, block, part, u);
    const Pixel site = block.site(own_row(), own_column());
    float* first = given.first(block.item + item_at(own_column()), part, site);
    UNROLL for (int t = 0; t < WINDOW.x; ++t) {
      const int tap = u * WINDOW.x + t;
      float sums[OWN_ROWS];
      UNROLL for (int w = 0; w < CHANNEL_WARPS; ++w) {
        const auto share = grad_kernel.get<OWN_ROWS>(w * TAP_COUNT + tap);
        UNROLL for (int r = 0; r < OWN_ROWS; ++r) sums[r] = w ? sums[r] + share[r] : share[r];
      }
      if constexpr (TIMES_KERNEL) {
        const auto k = kernel.get<OWN_ROWS>(tap);
        UNROLL for (int r = 0; r < OWN_ROWS; ++r) sums[r] *= k[r];
      }
      UNROLL for (int r = 0; r < OWN_ROWS; ++r) {
        if constexpr (IS_GIVEN) {
          const Pixel away = {r * DILATION.y - row_reach(u), -column_reach(t)};
          const Pixel output = {site.y + away.y, site.x + away.x};
          if (block.has_item_at(own_column()) & given.is_present(output, u, t))
            write(first[given.offset(u, t, away)], sums[r], add);
        } else if constexpr (VOLUME) {
          if (taps.holds(t, r)) write(*in_global(taps.at(t, r)), sums[r], add);
        } else {
          Result value;
          narrow(sums[r], value);
          if (taps.holds(t, r)) store_global(taps.at(t, r), value);
        }
      }
    }
  }
};

// One part of a head's channels, in one row phase of x.
struct Part {
  int number, first_input, inputs, first_output, phase;

  DEVICE Part(int head, unsigned index, int phase) : number(head * PARTS + index), phase(phase) {
    const unsigned segment = head * HEAD_SEGMENTS + index / SegmentParts::COUNT;
    first_input = segment * SEGMENT + index % SegmentParts::COUNT * PART;
    inputs = SegmentParts::channels(index % SegmentParts::COUNT);
    first_output = GROUPS > 1 ? segment / GROUP_SEGMENTS * OUTPUTS : 0;
  }
};

// Turns count the slabs of each row phase of y, for each depth of the window.
constexpr int DEPTH_TURNS = UP.y * OutputSlabs::COUNT;

DEVICE void load_outputs(const Volume<const Stored>& grad_y, const Block& block, const Part& part,
                         unsigned turn) {
  const RowPhase phase(UP.y > 1 ? turn / OutputSlabs::COUNT % UP.y : part.phase);
  const int slab = turn % OutputSlabs::COUNT;
  const int slice = VOLUME ? output_slice(block.slice, turn / DEPTH_TURNS) : 0;
  if (turn >= WINDOW.z * DEPTH_TURNS || !grad_y.has_slice(slice)) return;
  const int site = block.corner.y - row_reach(phase.first) - (TAP_ROWS - 1) * DILATION.y;
  const int top = pixel_of<UP.y>(site, phase.index), first = part.first_output + slab * SLAB;
  OutputSlabs::with(slab, [&](auto channels) {
    const Region<OutputPatch, const Stored> region(grad_y, block, slice, top, first);
    load_patch<OutputPatch, vectors_of(channels.COUNT)>(region, channels.COUNT, buffer(turn));
  });
}

RESIDENT_KERNEL(RESIDENT)
staged_conv_grad_input(Extent blocks, Volume<const Stored> x, Volume<const float> mask,
                       KernelPlanes<const Stored> kernel, const Word* packed,
                       Volume<const Stored> grad_y, Volume<Stored> grad_x, GradKernel grad_kernel) {
  const int head = blockIdx.y % HEADS, copy = PARTS > 1 ? blockIdx.y / HEADS : 0;
  const int copies = PARTS > 1 ? gridDim.y / HEADS : 1;
  const auto in_own_copy = [&](Block block) {
    block.item += copy * int(blocks.batch);
    return block;
  };

  ROLLED for (unsigned round = 0; copy + round / STRIDE.y * copies < PARTS; ++round) {
    // Always the same block. Found anew, it takes no registers across the loop.
    const Block block(blocks, blockIdx.x + round * (gridDim.z - 1));
    const Part part(head, copy + round / STRIDE.y * copies, round % STRIDE.y);
    const int top = pixel_of<STRIDE.y>(block.corner.y, part.phase);
    const auto load = [&](unsigned turn) { load_outputs(grad_y, block, part, turn); };
    const Region<InputPatch, const Stored> inputs(x, block, block.slice, top, part.first_input);
    if (WANTS_KERNEL) load_patch<InputPatch, PART_VECTORS>(inputs, part.inputs, buffer(1));
    if (BUFFERS == 2) load(0);
    if (!VOLUME && round == 0) start_tiles(kernel, block, {head, 0, 0});
    WarpSums sums;
    if (WANTS_KERNEL) {
      const MaskedPixels<InputPatch> masked(mask, block, block.slice, top);
      await_patch<InputPatch, PART_VECTORS>(buffer(1));
      masked.clear<PART_VECTORS>(buffer(1));
      sums.for_each_strip<InputPatch>(
          buffer(1), [&](int p, int r, char* place) { sums.x[p][r].load<InputPatch>(place); });
    }

    ROLLED for (int depth = 0; depth < WINDOW.z; ++depth) {
      const WindowSlice taps = {head, output_slice(block.slice, depth), depth};
      const bool is_present = grad_y.has_slice(taps.slice);
      if (VOLUME && is_present) start_tiles(kernel, block, taps);
      if (is_present) ROLLED for (int p = 0; p < UP.y; ++p) {
        const RowPhase phase(UP.y > 1 ? p : part.phase);
        const int piece = part.number * CHANNEL_WARPS + sums.channel_warp;
        Weights weights(packed, OutputSlabs::COUNT, piece * WINDOW.z + depth, phase);
        const auto await = [&](unsigned turn, auto channels) {
          await_patch<OutputPatch, vectors_of(channels.COUNT)>(buffer(turn));
        };
        const auto add = [&](unsigned turn, auto channels, int step) {
          sums.add<vectors_of(channels.COUNT)>(buffer(turn), step, phase, weights);
        };
        constexpr bool STALLS = !IS_ASYNC<OutputPatch> && WINDOW.z * DEPTH_TURNS > 1;
        const unsigned first = (depth * UP.y + p) * OutputSlabs::COUNT;
        OutputSlabs::stream<WarpSums::STEPS, STALLS>(first, load, await, add);
      }
      __syncthreads();  // the buffers have been read, and grad_K written
      if (BUFFERS == 2 && !is_present) load((depth + 1) * DEPTH_TURNS);
      // A volume's grad_K has no room to stay until the last part.
      if (VOLUME && WANTS_KERNEL && is_present) UNROLL for (int u = 0; u < WINDOW.y; ++u)
        if (STRIDE.y == 1 || row_phase(u) == part.phase)
          grad_kernel.write_row(in_own_copy(block), taps, u, PARTS > 1 && round >= STRIDE.y);
    }

    if (WANTS_X) {
      const Block block(blocks, blockIdx.x + (PARTS > 1) * (gridDim.z - 1));
      const int top = pixel_of<STRIDE.y>(block.corner.y, part.phase);
      const MaskedPixels<ResultPatch> masked(mask, block, block.slice, top);
      sums.store<ResultPatch>(sums.grad_x, buffer(1));
      __syncthreads();  // grad_x is whole
      masked.clear<PART_VECTORS>(buffer(1));
      const Region<ResultPatch, Stored> region(grad_x, block, block.slice, top, part.first_input);
      store_patch<ResultPatch, PART_VECTORS>(region, part.inputs, buffer(1));
      if (PARTS * STRIDE.y > 1) __syncthreads();  // and has left
    }
  }
  if (!VOLUME && WANTS_KERNEL) UNROLL for (int u = 0; u < WINDOW.y; ++u)
    grad_kernel.write_row(in_own_copy(Block(blocks, blockIdx.x)), {head, 0, 0}, u, false);
}
