// Lays W out as the B fragments of mma.sync, rounded to Operand and padded with zeros, in the order
// in which a warp uses them (see WeightStream in fragments.cuh):
//
//     packed[window][row phase][slab][tap column][tap row][word / width][lane][width]
//
// A window is one depth of W's, for one warp's channels of the result and one run of the summed
// channels. A lane's words go by fragment, then by vector. A thread writes one weight of each of a
// window's taps.
#include "../common/common.cuh"

#ifndef PLANNED
constexpr Point WINDOW = {1, 5, 5};
constexpr int PHASES = 1;  // of the rows of taps. They are packed in the order of their first rows
#endif

// A group's channels on one side of the product: `runs` of `length`, each cut into pieces.
struct Side {
  Field runs, length, pieces, stride;
};

struct Packing {
  Field groups, group_stride;
  Side result, summed;  // their pieces are warps and slabs
  Field fragments, vectors, last_vectors, width;
};

KERNEL pack_fragments(Packing shape, const float* __restrict__ weight, Operand* packed) {
  constexpr int PER_WORD = 4 / sizeof(Operand), TAPS = WINDOW.y * WINDOW.x;
  const Side &result = shape.result, &summed = shape.summed;
  const int words = shape.vectors * shape.fragments, tap_size = words * WARP * PER_WORD;
  Index rest = block_index() * THREADS + threadIdx.x;
  const int element = take(rest, tap_size), slab = take(rest, summed.pieces);
  const Index window = rest;
  const int depth = take(rest, WINDOW.z), summed_run = take(rest, summed.runs);
  const int piece = take(rest, result.pieces), result_run = take(rest, result.runs);
  Operand* to = packed + window * Index(summed.pieces) * TAPS * tap_size + element;
  if (rest >= Index(shape.groups)) {  // warps read one tap beyond the last
    if (rest == Index(shape.groups) && !(slab | depth | summed_run | piece | result_run)) *to = {};
    return;
  }

  Index digits = element;
  const int half = take(digits, PER_WORD), place = take(digits, shape.width);
  const int lane = take(digits, WARP), word = digits * int(shape.width) + place;
  const int vectors = slab + 1 < int(summed.pieces) ? shape.vectors : shape.last_vectors;
  const int column = (piece * int(shape.fragments) + word / vectors) * 8 + lane / 4;
  const int row = ((slab * int(shape.vectors) + word % vectors) * 4 + lane % 4) * PER_WORD + half;
  const bool is_present = column < int(result.length) && row < int(summed.length);
  const Index source = rest * Index(shape.group_stride) + depth * TAPS +
                       (result_run * Index(result.length) + column) * Index(result.stride) +
                       (summed_run * Index(summed.length) + row) * Index(summed.stride);
  UNROLL for (int i = 0; i < TAPS; ++i) {
    const int u = i / WINDOW.x, t = i % WINDOW.x, first = u % PHASES;
    const int count = (WINDOW.y - first + PHASES - 1) / PHASES;  // the rows of u's phase
    const int before = first * (WINDOW.y / PHASES) + min(first, WINDOW.y % PHASES);
    const Index step = (before * Index(summed.pieces) + slab * count) * WINDOW.x + t * count;
    narrow(is_present ? weight[source + i] : 0, to[(step + u / PHASES) * tap_size]);
  }
}
