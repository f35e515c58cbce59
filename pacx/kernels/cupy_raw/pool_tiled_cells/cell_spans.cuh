// The tiles of the kernels that own outputs, over two axes with no dilation.
//
// A thread owns a SPAN of one cell's outputs, so each input that it reads serves them all. A cell's
// outputs make `parts` spans on each axis; where the ratio is not whole, some spans are partly
// empty. A block owns a TILE of spans, and so at most as many cells.
#pragma once
#include "../common/cell_kernel.cuh"
#include "cell_patch.cuh"

#ifndef PLANNED
constexpr Point SPAN = {1, 2, 2}, TILE = {1, 8, 32};
constexpr bool NORMALIZE = false;
#endif

constexpr int TAPS = WINDOW.y * WINDOW.x, OWN = SPAN.y * SPAN.x;
using InputPatch = Patch<TILE.y + WINDOW.y - 1, TILE.x + WINDOW.x - 1>;

#define EACH_TAP(t) UNROLL for (int t = 0; t < TAPS; ++t)
#define EACH_OWN(o) UNROLL for (int o = 0; o < OWN; ++o)

struct Parts {
  Field y, x;
};

// A thread's span along one axis.
struct Side {
  int first, count;  // of its outputs. With none, `first` is still an output
  int start;         // of their window
  int origin, end;   // the positions that the tile reads

  DEVICE Side(const CellAxis& axis, int parts, int tile, int place, int spans, int span,
              int window) {
    const int last = int(axis.first + axis.count) - 1;
    const int first_home = axis.home(int(axis.first)), last_home = axis.home(last);
    const auto home_of = [&](int place) { return first_home + (tile * spans + place) / parts; };
    const auto start_of = [&](int place) {
      return axis.window_start(min(home_of(place), last_home), window, 1);
    };
    const int home = min(home_of(place), last_home + 1);
    first = axis.first_output(home) + (tile * spans + place) % parts * span;
    count = home > last_home ? 0 : axis.first_output(home + 1) - first;
    first = min(first, last);
    start = start_of(place), origin = start_of(0), end = start_of(spans - 1) + window;
  }
};

struct Span : Block {
  const Cells& cells;
  Side y, x;

  DEVICE Span(const Cells& cells, const Tiling& tiling, const Parts& parts)
      : Block(tiling),
        cells(cells),
        y(cells.axes[1], int(parts.y), row, threadIdx.x / LANES / TILE.x, TILE.y, SPAN.y, WINDOW.y),
        x(cells.axes[2], int(parts.x), column, threadIdx.x / LANES % TILE.x, TILE.x, SPAN.x,
          WINDOW.x) {}

  DEVICE bool owns(int o) const { return (o / SPAN.x < y.count) & (o % SPAN.x < x.count); }

  // One that exists even if it is not owned, so that loads need no condition.
  DEVICE Point output(int o) const {
    const int down = o / SPAN.x, right = o % SPAN.x;
    return {0, y.first + (down < y.count ? down : 0), x.first + (right < x.count ? right : 0)};
  }

  template <class T> DEVICE T& at(const Stack<T>& stack, int t, int o) const {
    return stack(item, head, {0, t / WINDOW.x, t % WINDOW.x}, cells.local(output(o)));
  }

  DEVICE bool has_tap(int t) const {
    return is_present(cells.source({0, y.start + t / WINDOW.x, x.start + t % WINDOW.x}));
  }

  // The cells that the tile reads: zero under a zero of the mask.
  DEVICE InputPatch patch(const Channels<const Stored>& input,
                          const Image<const Real>& mask) const {
    return InputPatch(input, [&](int row, int column) {
      const Point position = {0, y.origin + row, x.origin + column}, cell = cells.source(position);
      const bool is_read = position.y < y.end && position.x < x.end && is_cell(cell);
      return is_read && (!MASKED || mask(item, 0, cell) != 0) ? cell : Point{0, OUTSIDE, OUTSIDE};
    });
  }

  DEVICE void read_tap(int step, int t, float (&values)[VECTOR_CHANNELS]) const {
    const Words* corner = InputPatch::at(step, y.start - y.origin, x.start - x.origin);
    InputPatch::read(corner, t / WINDOW.x, t % WINDOW.x, values);
  }

  // One output's K; or its logits, which are minus infinity at absent taps.
  DEVICE void load(const Stack<const Real>& stack, int o, float (&values)[TAPS]) const {
    EACH_TAP(t) {
      const float value = at(stack, t, o);
      values[t] = has_tap(t) ? value : FROM_LOGITS ? -infinity() : 0;
    }
  }
};

DEVICE Softmax softmax_of(const float (&logits)[TAPS]) {
  if (!NORMALIZE) return {0, 1};
  float largest = -largest_finite(0.f), total = 0;
  EACH_TAP(t) largest = fmaxf(largest, logits[t]);
  EACH_TAP(t) total += exponential(logits[t] - largest);
  return {largest, total != 0 ? fast_reciprocal(total) : 0};
}
