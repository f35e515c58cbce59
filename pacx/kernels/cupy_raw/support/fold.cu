// The adjoint of pad.cu: a gradient that was made with its border, folded back onto the picture.
//
//     picture[n,c,i] = sum of padded[n,c,p + pad] over the positions p that read i
//
// A thread writes some channels of one pixel, and so finds those positions once for them all.
#include "../common/cells.cuh"

#ifndef PLANNED
constexpr int THREAD_CHANNELS = 8;
constexpr bool CHANNELS_FASTEST = false;
#endif

struct Margins {
  Field pad[3];
  Field span[3];  // with SHIFT, a position reads so much further in: see picture_tile.cuh
};

// Calls f(p + pad) for each position p along an axis that reads pixel i: for i itself, then outward
// from the axis's start, and then outward from its end, which is the mirror image.
template <class F>
DEVICE void for_each_reader(const Margins& margins, int axis, Index i, Field size, F f) {
  if (axis < 3 - RANK) return f(0);
  const Index pad = margins.pad[axis], span = margins.span[axis], last = size - 1;
  const bool reflects = BORDER == REFLECT && last > 0;
  ROLLED for (int is_end = 0; is_end < 2; ++is_end) {
    const Index own = is_end ? last - i : i;
    Index gap = own + pad + 1;  // to the next reader: at first too far for any
    if (reflects) gap = 2 * (own > 0 ? own : last);
    else if (BORDER == SHIFT && own < span) gap = span;
    else if ((BORDER == EDGE || BORDER == REFLECT) && own == 0) gap = 1;
    ROLLED for (Index p = own - is_end * gap; p >= -pad; p -= gap) {
      f(int(pad + (is_end ? last - p : p)));
      if (reflects && p < 0 && gap < 2 * last) gap = 2 * last - gap;  // the other end reflects next
    }
  }
}

// A thread's channels are `leap` apart.
KERNEL fold(Field batch, Field channels, Field leap, Margins margins, Image<const Stored> padded,
            Image<Stored> picture) {
  Index n = block_index() * THREADS + threadIdx.x;
  Index first = CHANNELS_FASTEST ? take(n, leap) : 0;
  const int x = take(n, picture.size[2]), y = RANK > 1 ? take(n, picture.size[1]) : 0;
  const Point i = {RANK > 2 ? int(take(n, picture.size[0])) : 0, y, x};
  if (!CHANNELS_FASTEST) first = take(n, leap);
  if (n >= Index(batch)) return;

  const int count = int((Index(channels) - first + Index(leap) - 1) / Index(leap));
  Real sums[THREAD_CHANNELS] = {};
  for_each_reader(margins, 0, i.z, picture.size[0], [&](int plane) {
    for_each_reader(margins, 1, i.y, picture.size[1], [&](int row) {
      for_each_reader(margins, 2, i.x, picture.size[2], [&](int column) {
        const Stored* source = &padded(n, first, {plane, row, column});
        Loaded<Stored> values[THREAD_CHANNELS] = {};
        UNROLL for (int c = 0; c < THREAD_CHANNELS; ++c, source += leap * padded.channel)
          if (c < count) values[c].load(source);
        UNROLL for (int c = 0; c < THREAD_CHANNELS; ++c) sums[c] += widen(values[c].get());
      });
    });
  });
  Stored* target = &picture(n, first, i);
  UNROLL for (int c = 0; c < THREAD_CHANNELS; ++c, target += leap * picture.channel)
    if (c < count) narrow(sums[c], *target);
}
