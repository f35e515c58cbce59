// A picture with its border written out:  padded[n,c,p] = picture[n,c,source(p - pad)]
//
// Where there is no source it is `fill`. A warp writes a PIECE of one line, in memory's order.
#include "../common/cells.cuh"

#ifndef PLANNED
constexpr int INTERLEAVED = 1;  // channels in a line: all of them if they are last, else one
#endif

constexpr int PIECE = 16 * WARP;

// A line has so many `pieces`, and a row a line for each of the `planes`.
KERNEL pad(Cells cells, Field pieces, Field planes, Image<const Stored> picture, double fill,
           Image<Stored> padded) {
  Index n = block_index() * WARPS + warp();
  const Index first = take(n, pieces) * PIECE;
  const Index end = first + at_most(PIECE, padded.size[2] * INTERLEAVED - first);
  const int y = RANK > 1 ? take(n, padded.size[1]) : 0, z = RANK > 2 ? take(n, padded.size[0]) : 0;
  const Index plane = take(n, planes);
  if (n >= Index(cells.batch)) return;
  _Pragma("unroll 4") for (Index element = first + lane(); element < end; element += WARP) {
    const Index channel = plane + element % INTERLEAVED;
    const Point p = {z, y, int(element / INTERLEAVED)};
    const Point source =
        cells.source(per_axis([&](int a) { return p[a] - int(cells.axes[a].pad); }));
    Loaded<Stored> value = {};
    if (is_cell(source)) value.load(&picture(n, channel, source));
    narrow(is_cell(source) ? widen(value.get()) : Real(fill), padded(n, channel, p));
  }
}
