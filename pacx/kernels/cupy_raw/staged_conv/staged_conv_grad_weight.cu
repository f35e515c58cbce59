// The gradients of W and of the bias:
//
//     grad_W[o,c,t] = sum(n,q) (K[n,h(c),t,q] * x[n,c,i(q,t)]) * grad_y[n,o,q]
//
// Pixels are the summed axis of each mma. A block has one depth and one row phase of the window, a
// part of the inputs and a part of the outputs. A warp keeps its sums, for one column of taps, in
// registers while the block works through every gridDim.y-th tile of sites from `first` to `end`.
// Then it writes them to a copy of its own, [tap][input][output]. sum_weight_copies adds those.
#include "fragments.cuh"

#ifndef PLANNED
constexpr int INPUT_FRAGMENTS = 2;  // of a warp
constexpr int OUTPUT_FRAGMENTS = 4;
constexpr int INPUT_WARPS = 2;  // how many share out the block's inputs
constexpr int OUTPUT_WARPS = 1;
constexpr int COLUMN_WARPS = 1;  // and its columns, each with a copy of its own
constexpr bool WANTS_BIAS = false;
#endif

constexpr int SUMMED = 2 * VECTOR_CHANNELS;  // the pixels of one mma
constexpr int INPUT_PART = INPUT_WARPS * INPUT_FRAGMENTS * FRAGMENT_CHANNELS;
constexpr int OUTPUT_PART = OUTPUT_WARPS * OUTPUT_FRAGMENTS * FRAGMENT_CHANNELS;
constexpr int INPUT_VECTORS = vectors_of(INPUT_PART), OUTPUT_VECTORS = vectors_of(OUTPUT_PART);
constexpr int COPY_OUTPUTS = rounded_up(OUTPUTS, FRAGMENT_CHANNELS);
constexpr int STRIPS = BLOCK_COLUMNS / (SUMMED * COLUMN_WARPS);  // of a warp, in a row
constexpr int LOAD_REGISTERS = 32;                               // that the sums leave free
// Either all warps both sum and load, or a few more do nothing but load.
constexpr int SUMMING_WARPS = WINDOW.x * INPUT_WARPS * OUTPUT_WARPS * COLUMN_WARPS;
constexpr bool HAS_LOADERS = WARPS > SUMMING_WARPS;
static_assert(WARPS == SUMMING_WARPS + HAS_LOADERS * MOVING_WARPS);

using InputPatch =
    Patch<Stored, X_ACCESS, INPUT_VECTORS, PATCH_ROWS, PATCH_COLUMNS, column_reach(0), OF_X>;
using OutputPatch = Patch<Stored, Y_ACCESS, OUTPUT_VECTORS, BLOCK_ROWS, ITEM_COLUMNS, 0, OF_Y>;

// Each of two buffers has K, as [tap][row][column], then x, then grad_y.
constexpr int KERNEL_ROW = BLOCK_COLUMNS * sizeof(Stored);
constexpr int KERNEL_BYTES = TAP_ROWS * WINDOW.x * BLOCK_ROWS * KERNEL_ROW;
constexpr int BUFFER_BYTES = KERNEL_BYTES + InputPatch::BYTES + OutputPatch::BYTES;
static_assert(BUFFERS == 2 && BUFFERS * BUFFER_BYTES <= SHARED_BYTES);

struct Buffer {
  char *kernel, *x = kernel + KERNEL_BYTES, *grad_y = x + InputPatch::BYTES;

  DEVICE explicit Buffer(int turn) : kernel(shared_memory() + (turn & 1) * BUFFER_BYTES) {}
};

// The weights whose gradients this block sums. Its outputs are counted within their group.
struct Part {
  RowPhase phase;
  int depth, head, group, first_input, inputs, first_output, outputs;
  bool has_bias;

  DEVICE Part() : phase(blockIdx.x % ROW_PHASES), depth(blockIdx.x / ROW_PHASES % WINDOW.z) {
    using SegmentParts = Slabs<SEGMENT, INPUT_PART>;
    using GroupParts = Slabs<OUTPUTS, OUTPUT_PART>;
    const unsigned rest = blockIdx.x / (ROW_PHASES * WINDOW.z);
    const unsigned input = rest % SegmentParts::COUNT;
    const unsigned output = rest / SegmentParts::COUNT % GroupParts::COUNT;
    const unsigned segment =
        GROUPS * HEADS > 1 ? rest / (SegmentParts::COUNT * GroupParts::COUNT) : 0;
    head = segment / HEAD_SEGMENTS, group = segment / GROUP_SEGMENTS;
    first_input = segment * SEGMENT + input * INPUT_PART, inputs = SegmentParts::channels(input);
    first_output = output * OUTPUT_PART, outputs = GroupParts::channels(output);
    has_bias = WANTS_BIAS && first_input == group * INPUTS && depth == 0 && phase.index < UP.y;
  }
};

// A thread takes the same few columns of every so many taps.
DEVICE void copy_kernel(char* to, const KernelPlanes<const Stored>& kernel, const Block& block,
                        const Part& part) {
  constexpr int RUN_BYTES = COLUMN_RUN * sizeof(Stored);
  constexpr int BYTES = COLUMN_RUN < DILATION.x && RUN_BYTES < 16 ? RUN_BYTES : 16;
  constexpr int TAP_SLOTS = BLOCK_ROWS * KERNEL_ROW / BYTES;
  constexpr int AT_ONCE = larger(MOVERS / TAP_SLOTS, 1);
  for_each_slot<AT_ONCE * TAP_SLOTS>([&](unsigned slot) {
    const unsigned byte = slot % TAP_SLOTS * BYTES, column = byte % KERNEL_ROW / sizeof(Stored);
    const Pixel site = block.site(byte / KERNEL_ROW, column);
    const bool is_held = kernel.holds(site) & block.has_item_at(column);
    const Stored* first =
        kernel.at(block.item + item_at(column), {part.head, block.slice, part.depth}, 0, site);
    UNROLL for (int i = 0; i < TAP_ROWS * WINDOW.x; i += AT_ONCE) {
      const unsigned tap = i + pinned(slot / TAP_SLOTS), u = tap / WINDOW.x;
      if (i + AT_ONCE > TAP_ROWS * WINDOW.x && u >= TAP_ROWS) break;
      const int plane = ROW_PHASES > 1 ? part.phase.tap(u, tap % WINDOW.x) : tap;
      copy_async<BYTES>(to + (i * TAP_SLOTS + slot) * BYTES,
                        advanced(first, plane * kernel.plane()),
                        is_held & (ROW_PHASES == 1 || part.phase.has(u)));
    }
  });
}

// Which pixel of a strip a lane has, in half `i` of word h.
DEVICE int pixel_in_strip(int h, int i) { return lane() % 4 * 2 + (TF32 ? h : 8 * h + i); }

// Some fragments of a strip of pixels, as a factor that is summed over the pixels. Word [n][h] is
// of channel g of fragment n.
template <int FRAGMENTS, class P> struct StripLoader {
  using Fragment = PixelFragment<FRAGMENTS, true>;
  const char* first;

  DEVICE StripLoader(const char* patch, int first_fragment, int offset) {
    const char* strip = patch + first_fragment * FRAGMENT_VECTORS * P::PLANE + offset;
    const int g = lane() / 4;
    first = TF32 ? pinned(strip + g / 4 * P::PLANE + pixel_in_strip(0, 0) * PIXEL_BYTES + g % 4 * 4)
                 : Fragment::template lane_in<P>(strip);
  }

  DEVICE Fragment load(int row) const {
    Fragment fragment;
    if constexpr (TF32) {
      UNROLL for (int n = 0; n < FRAGMENTS; ++n)
        UNROLL for (int h = 0; h < 2; ++h)
          fragment.words[n][h] =
              load_shared<Word>(first + 2 * n * P::PLANE + row * P::ROW + h * PIXEL_BYTES);
    } else {
      fragment.template load<P>(first + row * P::ROW);
    }
    return fragment;
  }
};

// The rows of its products are the fragments of inputs of each tap in turn, two to an mma.
struct WarpSums {
  static constexpr int FRAGMENTS = TAP_ROWS * INPUT_FRAGMENTS, PAIRS = covering(FRAGMENTS, 2);
  using Inputs = StripLoader<INPUT_FRAGMENTS, InputPatch>;
  using Outputs = StripLoader<OUTPUT_FRAGMENTS, OutputPatch>;

  const int tap_column = warp() % WINDOW.x, rest = warp() / WINDOW.x;
  const int input_fragment = rest % INPUT_WARPS * INPUT_FRAGMENTS;
  const int output_fragment = rest / INPUT_WARPS % OUTPUT_WARPS * OUTPUT_FRAGMENTS;
  const int column_warp = rest / (INPUT_WARPS * OUTPUT_WARPS);
  float sums[PAIRS][OUTPUT_FRAGMENTS][4] = {};

  // Adds one strip of sites. `x` has the strip of inputs for each of so many rows of taps.
  DEVICE void add_row(const char* kernel, int tap_rows, const Inputs::Fragment* x,
                      const Outputs::Fragment& grad_y) {
    Word k[TAP_ROWS][2];
    UNROLL for (int pair = 0; pair < PAIRS; ++pair) {
      const int first_row = 2 * pair / INPUT_FRAGMENTS;
      if (first_row >= WINDOW.y / ROW_PHASES && first_row >= tap_rows) continue;
      Word a[4] = {};
      UNROLL for (int i = 0; i < 2 && 2 * pair + i < FRAGMENTS; ++i) {
        const int u = (2 * pair + i) / INPUT_FRAGMENTS, n = (2 * pair + i) % INPUT_FRAGMENTS;
        const char* line = kernel + u * WINDOW.x * BLOCK_ROWS * KERNEL_ROW;
        UNROLL for (int h = 0; h < 2; ++h) {
          if (n == 0) k[u][h] = load_shared<Word>(line + h * (TF32 ? 4 : 16));
          a[2 * h + i] = scaled(x[u].words[n][h], k[u][h]);
        }
      }
      UNROLL for (int n = 0; n < OUTPUT_FRAGMENTS; ++n)
        mma<Operand>(sums[pair][n], a, grad_y.words[n][0], grad_y.words[n][1]);
    }
  }

  // Adds a column of strips. AT_EDGE, the picture reaches only so far beyond the block's first
  // output. Sites outside it must not see x: a NaN there would survive their K of zero.
  template <bool AT_EDGE>
  DEVICE void add_column(const Buffer& buffer, int column, int tap_rows, Pixel left) {
    const int phase = column_phase(tap_column);
    const auto inside = [&](int row, int h, int i) {
      const Pixel site = {row, spread(within_item(column + pixel_in_strip(h, i)))};
      return !AT_EDGE || pixel_of<UP.x>(unfolded(site).x, phase) < left.x ? 0xffffu << 16 * i : 0;
    };
    const int shift = shift_of(tap_column);
    const Inputs x(buffer.x, input_fragment, InputPatch::offset(0, column, shift, phase));
    const Outputs grad_y(buffer.grad_y, output_fragment, OutputPatch::offset(0, column, 0, phase));
    const char* kernel = pinned(buffer.kernel + tap_column * BLOCK_ROWS * KERNEL_ROW +
                                (column + pixel_in_strip(0, 0)) * sizeof(Stored));
    Inputs::Fragment strips[PATCH_ROWS];
    UNROLL for (int last = 0; last < PATCH_ROWS; ++last) {
      const int row = last - (TAP_ROWS - 1);
      strips[last] = x.load(last).map(
          [&](Word word, int h) { return word & (inside(last, h, 0) | inside(last, h, 1)); });
      if (row >= 0 && (!AT_EDGE || LINE || row * OutputPatch::ROW_STEP < left.y))
        add_row(kernel + row * KERNEL_ROW, tap_rows, strips + row,
                grad_y.load(row).map([](Word word, int) { return rounded(word); }));
    }
  }

  // Away from the edges there is no branch between the rows, so their loads run ahead.
  DEVICE void add(const Buffer& buffer, int strip, const RowPhase& phase, Pixel left) {
    const int column = (strip * COLUMN_WARPS + column_warp) * SUMMED;
    const Pixel last = unfolded({BLOCK_ROWS - 1, spread(ITEM_COLUMNS - 1)});
    const bool is_inside =
        last.y * OutputPatch::ROW_STEP < left.y && pixel_of<UP.x>(last.x, UP.x - 1) < left.x;
    if (!is_inside) add_column<true>(buffer, column, phase.count, left);
    else if (phase.has(TAP_ROWS - 1)) add_column<false>(buffer, column, TAP_ROWS, left);
    else add_column<false>(buffer, column, TAP_ROWS - 1, left);
  }

  DEVICE void store(float* copy, const Part& part) const {
    UNROLL for (int i = 0; i < FRAGMENTS; ++i) {
      const int u = i / INPUT_FRAGMENTS;
      const int tap = part.depth * TAP_COUNT + part.phase.tap(u, tap_column);
      const int c = (input_fragment + i % INPUT_FRAGMENTS) * FRAGMENT_CHANNELS + lane() / 4;
      float* row = copy + (tap * GROUPS * INPUTS + part.first_input + c) * COPY_OUTPUTS;
      UNROLL for (int n = 0; n < OUTPUT_FRAGMENTS; ++n) {
        const int o =
            part.first_output + (output_fragment + n) * FRAGMENT_CHANNELS + lane() % 4 * 2;
        const float* pair = sums[i / 2][n] + i % 2 * 2;
        if (part.phase.has(u) && c < part.inputs && o < COPY_OUTPUTS)
          store_global(row + o, Packet<float, 2>{pair[0], pair[1]});
      }
    }
  }
};

// Each warp sums some vectors of grad_y, and a lane one word of them.
struct BiasSums {
  static constexpr int SHARE = covering(OUTPUT_VECTORS, WARPS), PER_WORD = VECTOR_CHANNELS / 4;
  float sums[SHARE][PER_WORD] = {};

  DEVICE void add(const char* patch) {
    UNROLL for (int s = 0; s < SHARE; ++s) {
      const int vector = s * WARPS + warp();
      if (vector >= OUTPUT_VECTORS) continue;
      const char* own = patch + vector * OutputPatch::PLANE + lane() * sizeof(Word);
      ROLLED for (int first = 0; first < OutputPatch::PIXELS; first += UP.x * 64)
        UNROLL for (int pixel = 0; pixel < UP.x * 64; pixel += 8) {
          const char* sites = own + pixel / 64 * OutputPatch::PHASE + first / UP.x * PIXEL_BYTES;
          const Word word = load_shared<Word>(sites + pixel % 64 * PIXEL_BYTES);
          UNROLL for (int i = 0; i < PER_WORD; ++i) sums[s][i] += value_in<Stored>(&word, i);
        }
    }
  }

  DEVICE void store(float* copy, const Part& part) {
    UNROLL for (int s = 0; s < SHARE; ++s)
      UNROLL for (int i = 0; i < PER_WORD; ++i) {
        UNROLL for (int gap = 4; gap < WARP; gap *= 2) sums[s][i] += shuffle_xor(sums[s][i], gap);
        const int o = (s * WARPS + warp()) * VECTOR_CHANNELS + lane() * PER_WORD + i;
        if (lane() < 4 && o < part.outputs)
          copy[part.group * OUTPUTS + part.first_output + o] = sums[s][i];
      }
  }
};

RESIDENT_KERNEL(RESIDENT)
staged_conv_grad_weight(Extent blocks, Field first, Field end, Volume<const Stored> x,
                        Volume<const float> mask, KernelPlanes<const Stored> kernel,
                        Volume<const Stored> grad_y, float* copies, float* bias_copies) {
  const Part part;
  const RowPhase& phase = part.phase;
  const auto load = [&](const Block& block, const Buffer& buffer) {
    const Region<OutputPatch, const Stored> outputs(
        grad_y, block, block.slice, block.top_output(phase),
        part.group * OUTPUTS + part.first_output);
    const int slice = input_slice(block.slice, part.depth);
    if (x.has_slice(slice)) {
      const Region<InputPatch, const Stored> inputs(x, block, slice, block.top_input(phase),
                                                    part.first_input);
      copy_kernel(buffer.kernel, kernel, block, part);
      load_patch<InputPatch, INPUT_VECTORS, LOAD_REGISTERS>(inputs, part.inputs, buffer.x);
    }
    load_patch<OutputPatch, OUTPUT_VECTORS, LOAD_REGISTERS>(outputs, part.outputs, buffer.grad_y);
  };
  const bool is_summing = !HAS_LOADERS || warp() < SUMMING_WARPS;
  const bool is_loading = !HAS_LOADERS || !is_summing;
  Block next(blocks, int(first) + blockIdx.y);
  if (is_loading) load(next, Buffer(0));

  WarpSums sums;
  BiasSums bias;
  ROLLED for (int turn = 0, number = int(first) + blockIdx.y; number < int(end); ++turn) {
    const Block block = next;
    const Buffer buffer(turn);
    const int slice = input_slice(block.slice, part.depth);
    const Pixel top = unfolded<UP.x>({block.top_output(phase), UP.x * block.corner.x});
    const Pixel left = {int(grad_y.rows) - top.y, int(grad_y.columns) - top.x};
    next = Block(blocks, number += gridDim.y);
    const MaskedPixels<InputPatch> masked(mask, block, x.has_slice(slice) ? slice : 0,
                                          block.top_input(phase));
    await_patches([&] {
      if (!is_loading) return;
      if (x.has_slice(slice)) finish_patch<InputPatch, INPUT_VECTORS>(buffer.x);
      finish_patch<OutputPatch, OUTPUT_VECTORS>(buffer.grad_y);
    });
    masked.clear<INPUT_VECTORS>(buffer.x);
    if (part.has_bias) bias.add(buffer.grad_y);
    const auto add = [&](int s) {
      if (is_summing && x.has_slice(slice)) sums.add(buffer, s, phase, left);
    };
    const auto load_next = [&] {
      if (is_loading && number < int(end)) load(next, Buffer(turn + 1));
    };
    work_and_load<STRIPS, !IS_ASYNC<InputPatch> || !IS_ASYNC<OutputPatch>>(add, load_next);
  }

  const Field copy = blockIdx.y * COLUMN_WARPS + sums.column_warp;
  constexpr Field COPY = WINDOW.z * TAP_COUNT * GROUPS * INPUTS * COPY_OUTPUTS;
  if (is_summing) sums.store(copies + copy * COPY, part);
  if (part.has_bias)
    bias.store(bias_copies + (blockIdx.y * UP.y + phase.index) * GROUPS * OUTPUTS, part);
}
