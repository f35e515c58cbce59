// How the general kernels for windows of cells share out their work. They keep nothing in shared
// memory: the threads of a warp mostly read the same cells, which the cache serves at once.
#pragma once
#include "../common/cells.cuh"

#ifndef PLANNED
constexpr bool MASKED = false;
#endif

constexpr int GROUP = 8;  // channels that a thread takes together

struct CellTap {
  Point index;   // in the window
  Point source;  // in the input
  Real mask;     // M

  DEVICE bool has_value() const { return is_cell(source) && mask != 0; }
};

// A thread that owns one output. A block's threads share a `part`: a head, or a group of channels.
struct Output {
  const Cells& cells;
  Index part, row;  // `row` counts blocks, and is the same for every part
  Index item;
  Point q, local, home, start;
  bool inside;

  DEVICE Output(const Cells& cells, Field parts) : cells(cells) {
    row = block_index();
    part = take(row, parts);
    item = row * THREADS + threadIdx.x;
    const Field counts[3] = {RANK > 2 ? cells.axes[0].count : 1, RANK > 1 ? cells.axes[1].count : 1,
                             cells.axes[2].count};
    local = take(item, counts);
    inside = item < Index(cells.batch);
    q = Cells::on_axes([&](int a) { return local[a] + int(cells.axes[a].first); });
    home = Cells::on_axes([&](int a) { return cells.axes[a].home(q[a]); });
    start = Cells::on_axes(
        [&](int a) { return cells.axes[a].window_start(home[a], WINDOW[a], DILATION[a]); });
  }

  DEVICE bool beyond_grid() const {
    const Field outputs = cells.axes[0].count * cells.axes[1].count * cells.axes[2].count;
    return row * THREADS >= Index(cells.batch * outputs);
  }

  // Every thread of the block takes every tap. Those past the last output find them absent.
  template <class F> DEVICE void for_each_tap(const Image<const Real>& mask, F f) const {
    ROLLED for (int z = 0; z < WINDOW.z; ++z)
      ROLLED for (int y = 0; y < WINDOW.y; ++y)
        _Pragma("unroll 3") for (int x = 0; x < WINDOW.x; ++x) {
          const Point t = {z, y, x}, source = cells.source(position(t));
          f(CellTap{t, source, inside ? mask_at(mask, MASKED, item, source) : 0});
        }
  }

  DEVICE Point position(Point t) const {
    return per_axis([&](int a) { return start[a] + t[a] * DILATION[a]; });
  }

  // The tap's spatial offset, as a function of the axis.
  DEVICE auto offset(const CellTap& tap) const {
    return [this, at = position(tap.index)](int a) {
      return Real(at[a] - home[a]) + cells.axes[a].lean(q[a]);
    };
  }
};

// The inputs that a launch's outputs may read, and how many threads share each: a power of two.
struct Reach {
  Field first[3], count[3], team;
};

// One of the team of threads that owns an input, for an adjoint. They take turns at the outputs
// of a line, of which each home has many at a large ratio. Each member may be several adjacent
// `lanes`, which share out the channels.
struct Input {
  const Cells& cells;
  Index part, item;
  Point i;
  int team, member, lanes, lane;
  bool inside;

  DEVICE Input(const Cells& cells, const Reach& reach, Field parts, int lanes = 1)
      : cells(cells), team(int(reach.team)), lanes(lanes) {
    item = block_index();
    part = take(item, parts);
    item = item * THREADS + threadIdx.x;
    lane = int(take(item, lanes)), member = int(take(item, reach.team));
    const Point local = take(item, reach.count);
    i = Cells::on_axes([&](int a) { return local[a] + int(reach.first[a]); });
    inside = item < Index(cells.batch);
  }

  // Calls f(t, first, end) for each run of outputs along an axis whose tap t reads this input.
  template <class F> DEVICE void for_each_run(int a, F f) const {
    if (a < 3 - RANK) return f(0, 0, 1);
    const CellAxis& axis = cells.axes[a];
    const int step = DILATION[a], reach = (WINDOW[a] - 1) * step, last = int(axis.inputs - 1);
    if (BORDER == SHIFT) {  // the first window and the last are those of every home beyond them
      const int lowest = i[a] < reach + step ? (i[a] + reach / 2) % step : i[a] - reach / 2;
      const int highest = last - i[a] < reach + step ? last : i[a] + reach / 2;
      int first = axis.first_output(lowest);
      ROLLED for (int home = lowest; home <= highest; home += step) {
        if (step > 1) first = axis.first_output(home);
        const int end = axis.first_output(home + 1);
        f((i[a] - axis.window_start(home, WINDOW[a], step)) / step, first, end);
        first = end;
      }
      return;
    }
    // Near an edge, the border may bring the input into the window of any home within reach.
    const bool is_near_edge = BORDER > ZEROS && (i[a] <= reach || i[a] >= last - reach);
    const int spare = is_near_edge ? 2 * reach : 0;
    ROLLED for (int t = 0; t < WINDOW[a]; ++t) {
      const int usual = i[a] + int(axis.pad) - t * step;
      ROLLED for (int home = usual - spare; home <= usual + spare; ++home) {
        if (home < 0 || home > last) continue;
        if (axis.source(axis.window_start(home, WINDOW[a], step) + t * step) == i[a])
          f(t, axis.first_output(home), axis.first_output(home + 1));
      }
    }
  }

  // Calls f(q) for this thread's share of a box of outputs.
  template <class F> DEVICE void for_each_output(Point first, Point end, F f) const {
    ROLLED for (int z = first.z; z < end.z; ++z)
      ROLLED for (int x = first.x + member; x < end.x; x += team)
        _Pragma("unroll 4") for (int y = first.y; y < end.y; ++y) f(Point{z, y, x});
  }

  // Adds to `sums` what f(t, q, sums) adds for each of this thread's share of the taps t of outputs
  // q that read the input. Each box has sums of its own, so that none grows long.
  template <class F> DEVICE void gather(Real (&sums)[GROUP], F f) const {
    for_each_run(0, [&](int tz, int z0, int z1) {
      for_each_run(1, [&](int ty, int y0, int y1) {
        for_each_run(2, [&](int tx, int x0, int x1) {
          Real box[GROUP] = {};
          for_each_output({z0, y0, x0}, {z1, y1, x1}, [&](Point q) { f({tz, ty, tx}, q, box); });
          UNROLL for (int c = 0; c < GROUP; ++c) sums[c] += box[c];
        });
      });
    });
  }

  // The whole warp must call this.
  DEVICE Real total(Real share) const {
    ROLLED for (int gap = team / 2; gap > 0; gap /= 2)
      share += __shfl_xor_sync(~0u, share, gap * lanes);
    return share;
  }
};

// Into how many parts the channels fall.
DEVICE Field groups_of(Field heads, Field channels, int lanes = 1) {
  return heads * ((channels + GROUP * lanes - 1) / (GROUP * lanes));
}

// A thread's GROUP of the channels of a head, which are `lanes` apart.
struct Group {
  Index head, first;
  int count;

  DEVICE Group(Index part, Field channels, int lanes = 1, int lane = 0) : head(part) {
    const Index done = take(head, groups_of(1, channels, lanes)) * GROUP * lanes + lane;
    first = head * Index(channels) + done;
    count = at_most(GROUP, (channels - done + lanes - 1) / lanes);
  }
};
