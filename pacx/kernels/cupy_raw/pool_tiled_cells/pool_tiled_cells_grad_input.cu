// The gradient to x of pooling over windows of cells. With m the middle tap:
//
//     grad_x[n,c,i] = sum(t) sum(q in cell i - t + m) K[n,h(c),t,q] * grad_y[n,c,q]
//
// A team of threads shares a few adjacent INPUTS. Each member takes one of a cell's PHASES, for
// which those inputs read nearly the same grad_y. The members then add their sums, and the first
// few write one input each. With a border that repeats inputs, grad_x has that border too.
#include "../common/cell_kernel.cuh"
#include "cell_patch.cuh"

#ifndef PLANNED
constexpr Point PHASES = {1, 2, 2};  // the most outputs of a cell, rounded up to a power of two
constexpr bool FULL_CELLS = true;    // every cell has that many
constexpr Point INPUTS = {1, 2, 2};  // one or two along each axis, and no more than PHASES
constexpr Point TILE = {1, 16, 16};  // of inputs
constexpr int OUTPUT_PITCH = 42;     // of the patch
#endif

constexpr int TEAM = PHASES.y * PHASES.x, OWN = INPUTS.y * INPUTS.x;
using OutputPatch =
    Patch<PHASES.y * (TILE.y + WINDOW.y - 1), PHASES.x * (TILE.x + WINDOW.x - 1), OUTPUT_PITCH>;

// Calls f(down, right) for each cell whose outputs read a team's inputs.
template <class F> DEVICE void for_each_cell(F f) {
  UNROLL for (int down = 0; down < WINDOW.y + INPUTS.y - 1; ++down)
    UNROLL for (int right = 0; right < WINDOW.x + INPUTS.x - 1; ++right) f(down, right);
}

// Calls f(input, tap) for each of the team's inputs that this cell reads.
template <class F> DEVICE void for_each_reader(int down, int right, F f) {
  UNROLL for (int i = 0; i < OWN; ++i) {
    const Point t = {0, i / INPUTS.x + WINDOW.y - 1 - down, i % INPUTS.x + WINDOW.x - 1 - right};
    if (t.y >= 0 && t.y < WINDOW.y && t.x >= 0 && t.x < WINDOW.x) f(i, t);
  }
}

// Adds up the shares of the members along one axis, who are `gap` lanes apart. With two inputs
// along it, even members get the total of `first`, and odd ones that of `second`.
DEVICE float total_along(int axis, int phase, int gap, float first, float second) {
  if (INPUTS[axis] == 2)
    first = (phase % 2 ? second : first) + shuffle_xor(phase % 2 ? first : second, gap);
  UNROLL for (int bit = INPUTS[axis]; bit < PHASES[axis]; bit *= 2)
    first += shuffle_xor(first, bit * gap);
  return first;
}

RESIDENT_KERNEL(1)
pool_tiled_cells_grad_input(Cells cells, Tiling tiling, Image<const Real> mask,
                            Image<const Stored> grad_y, CellKernel kernel, Image<Stored> grad_x) {
  const Block block(tiling);
  if (block.item >= Index(cells.batch)) return;
  const Index n = block.item;
  const Channels<const Stored> grads(grad_y, n, block.head);
  const Channels<Stored> result(grad_x, n, block.head);

  const int member = threadIdx.x / LANES, team = member / TEAM, across = TILE.x / INPUTS.x;
  const Point phase = {0, member / PHASES.x % PHASES.y, member % PHASES.x};
  const Point local = {0, team / across * INPUTS.y, team % across * INPUTS.x};
  const Point corner = {0, int(grad_x.origin[1]) + block.row * TILE.y,
                        int(grad_x.origin[2]) + block.column * TILE.x};
  const auto output_along = [&](int a, int cell, int p) {
    cell += corner[a] - WINDOW[a] / 2;
    if (unsigned(cell) >= unsigned(cells.axes[a].inputs)) return OUTSIDE;
    if (FULL_CELLS) return cell * PHASES[a] + p;
    const int q = cells.axes[a].first_output(cell) + p;
    return q < cells.axes[a].first_output(cell + 1) ? q : OUTSIDE;
  };
  OutputPatch patch(grads, [&](int row, int column) {
    return Point{0, output_along(1, row / PHASES.y, row % PHASES.y),
                 output_along(2, column / PHASES.x, column % PHASES.x)};
  });

  float k[OWN][WINDOW.y][WINDOW.x];
  for_each_cell([&](int down, int right) {
    const Point q = {0, output_along(1, local.y + down, phase.y),
                     output_along(2, local.x + right, phase.x)};
    for_each_reader(down, right, [&](int i, Point t) {
      k[i][t.y][t.x] = is_cell(q) ? kernel(n, block.head, t, q) : 0;
    });
  });

  const Point own = {0, corner.y + local.y + phase.y, corner.x + local.x + phase.x};
  const bool writes = phase.y < INPUTS.y && phase.x < INPUTS.x && grad_x.holds(own);
  const bool is_hidden = MASKED && writes && mask(n, 0, cells.source(own)) == 0;
  patch.stream(block.first_step, block.end_step, [](int) {}, [&](int step, auto prefetch) {
    prefetch();
    const Words* first =
        OutputPatch::at(step, PHASES.y * local.y + phase.y, PHASES.x * local.x + phase.x);
    float sums[OWN][VECTOR_CHANNELS] = {}, totals[VECTOR_CHANNELS];
    for_each_cell([&](int down, int right) {
      float grad[VECTOR_CHANNELS];
      OutputPatch::read(first, PHASES.y * down, PHASES.x * right, grad);
      for_each_reader(down, right, [&](int i, Point t) {
        EACH_CHANNEL(c) sums[i][c] += k[i][t.y][t.x] * grad[c];
      });
    });
    EACH_CHANNEL(c) {
      float rows[INPUTS.y];
      UNROLL for (int r = 0, i = 0; r < INPUTS.y; ++r, i += INPUTS.x)
        rows[r] = total_along(2, phase.x, LANES, sums[i][c], sums[i + INPUTS.x - 1][c]);
      const float total = total_along(1, phase.y, PHASES.x * LANES, rows[0], rows[INPUTS.y - 1]);
      totals[c] = is_hidden ? 0 : total;
    }
    if (writes) result.store(result.offset(own.y, own.x), step, totals);
  });
}
