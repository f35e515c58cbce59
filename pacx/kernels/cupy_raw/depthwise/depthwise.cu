// A convolution in small groups or pooling, with a stored K, and as an ADJOINT kernel the gradient
// of its input. With c among the inputs of o's group, and W one in pooling:
//
//     y[n,o,q]      = bias[o] + sum(t,c) K[n,h,t,q] * W[o,c,t] * x[n,c,i(q,t)]
//     grad_x[n,c,i] = sum(t,o) K[n,h,t,q] * W[o,c,t] * grad_y[n,o,q]        where i(q,t) = i
//
// A block stages STEP_GROUPS groups with their whole halo. A thread keeps the sums of its share of
// those in registers while the columns of K pass, and then writes them.
#include "depthwise.cuh"

#ifndef PLANNED
constexpr bool ADDS = false;  // to what the result holds
#endif

constexpr int LOADS = STEP_GROUPS / TILE_SLICES / AT_ONCE;  // of a thread, for each source pixel
constexpr int LOAD_OWNS = AT_ONCE * GROUP_OWNS;        // the channels that one of them adds to
using Sums = float[LOADS][LOAD_OWNS][OWN_ROWS];

// Slices take the groups in turn, so that those of one warp read different banks.
DEVICE int group_of(int load) { return (load * TILE_SLICES + slice()) * AT_ONCE; }

DEVICE void add_column(const TapColumn& taps, const Stack<const float>& kernel,
                       const SourcePatch& patch, const Filters& filters, Sums& sums) {
  float k[OWN_ROWS][WINDOW.y];
  UNROLL for (int y = 0; y < WINDOW.y; ++y)
    UNROLL for (int r = 0; r < OWN_ROWS; ++r) {
      const float* tap = taps.in(kernel, r, y);
      k[r][y] = is_whole(r, y) && taps.has_row(r, y) ? load_global<float>(tap) : 0;
    }
  UNROLL for (int load = 0; load < LOADS; ++load)
    UNROLL for (int i = 0; i < GROUP_SOURCES; ++i)
      UNROLL for (int row = 0; row < THREAD_SOURCE_ROWS; ++row) {
        const int group = group_of(load);
        Channels<SourcePatch> values;
        values.load(patch, group * GROUP_SOURCES + i, first_source_row() + row, taps.column);
        UNROLL for (int r = 0; r < OWN_ROWS; ++r) {
          const int y = row * UP.y - ROW_LEAD - r * STRIDE.y;
          if (below(y, WINDOW.y)) UNROLL for (int own = 0; own < LOAD_OWNS; ++own) {
            const int c = own / GROUP_OWNS, filter = filter_of(group + c, i, own % GROUP_OWNS);
            const float value = values[c];
            float& sum = sums[load][own][r];
            sum = FILTERED ? fmaf(filters(filter, taps.x, y), k[r][y] * value, sum)
                           : fmaf(k[r][y], value, sum);
          }
        }
      }
}

RESIDENT_KERNEL(1)
depthwise(Tiles tiles, Sizes sizes, Image<const float> mask, Image<const Stored> source,
          Image<Result> result, Stack<const float> kernel, const float* weight, const float* bias) {
  // Channels-last, results leave through shared memory, so that a warp writes whole pixels.
  constexpr bool THROUGH_PATCH = OWN_ACCESS & CHANNELS_LAST;
  static_assert(SHARED_BYTES ==
                larger(SourcePatch::BYTES + Filters::BYTES, THROUGH_PATCH * OwnPatch::BYTES));
  const Place place(tiles, sizes);
  const Index done = place.share * STEP_GROUPS;
  const Index first_group = place.head * Index(sizes.groups) + done;
  const int count = at_most(STEP_GROUPS, sizes.groups - done);
  const SourcePatch patch{shared_memory()};
  const Filters filters{patch.memory + SourcePatch::BYTES};

  Sums sums = {};
  ROLLED for (int z = 0; z < WINDOW.z; ++z) {
    const Part part(place, {z, 0, 0});
    if (!part.has_plane) continue;
    part.fetch(patch, source, mask, first_group, count);
    filters.fetch(weight, first_group, count, part.first);
    commit_copies();
    wait_copies<0>();
    __syncthreads();  // the patch has landed
    // A thread's whole taps are UP apart.
    const int first = modulo(-own_column() * STRIDE.x - part.lead, UP.x);
    if (place.rows > 0) ROLLED for (int x = first; x < WINDOW.x; x += UP.x) {
      const TapColumn taps(part, x);
      if (taps.is_present) add_column(taps, kernel, patch, filters, sums);
    }
    if (WINDOW.z > 1 || THROUGH_PATCH) __syncthreads();  // it has been read
  }

  const Picture<Result> own = plane_of(result, place.z);
  const Index first_channel = first_group * GROUP_OWNS;
  const OwnPatch own_patch{shared_memory()};
  const ColumnWriter<Result, OWN_ROWS, false> writer(own, place.item, first_channel, place.p);
  UNROLL for (int load = 0; load < LOADS; ++load) {
    if (group_of(load) >= count) break;
    const int channel = group_of(load) * GROUP_OWNS;
    Packet<Result, 1> values[LOAD_OWNS][OWN_ROWS];
    UNROLL for (int c = 0; c < LOAD_OWNS; ++c) {
      float start = bias ? bias[first_channel + channel + c] : 0;
      UNROLL for (int r = 0; r < OWN_ROWS; ++r) {
        const Pixel p = {place.p.y + r * DILATION.y, place.p.x};
        if (ADDS && r < place.rows)
          start = widen(*own.at(place.item, first_channel + channel + c, p));
        narrow(fmaf(sums[load][c][r], float(sizes.scale), start), values[c][r][0]);
      }
      if (!THROUGH_PATCH) writer.put(channel + c, 1, values[c]);
    }
    if (THROUGH_PATCH) UNROLL for (int r = 0; r < OWN_ROWS; ++r)
      UNROLL for (int c = 0; c < LOAD_OWNS; c += OwnPatch::PLANE_DEPTH) {
        Packet<Result, OwnPatch::PLANE_DEPTH> pixel;
        UNROLL for (int i = 0; i < OwnPatch::PLANE_DEPTH; ++i) pixel[i] = values[c + i][r][0];
        store_shared(own_patch.at(channel + c, first_row() + r, own_column()), pixel);
      }
  }
  if (!THROUGH_PATCH) return;
  __syncthreads();  // the results have been written
  own_patch.flush(own, place.item, first_channel, count * GROUP_OWNS, place.corner);
}
