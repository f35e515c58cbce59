// The guide stage backward, as far as it belongs to an input. An ADJOINT kernel:
//
//     grad_neighbours[n,g,i] += sum over the (t,q) that read i of slope[n,h,t,q] * 2 e / sigma^2
//
// The thread that owns input i gathers and writes it.
#include "../include/affinity.cuh"

KERNEL adapt_grad_neighbours(Extent extent, Field heads, Guide guide, Stack<const Real> slope,
                             Image<Real> grad_neighbours) {
  const Tile tile(extent, heads);
  if (tile.beyond_grid()) return;
  const Index n = tile.item;
  bool counts[MAX_ROWS];
  EACH_ROW(row) {
    const Point i = tile.position(row);
    counts[row] = tile.inside(row) && grad_neighbours.holds(i) &&
                  (!MASKED || guide.mask(n, 0, i) != 0);
  }

  Real s[MAX_SLOTS];
  EACH_CHUNK(chunk) {
    bool used[MAX_ROWS] = {};  // an input that no tap reads may be NaN, and must not spread
    tile.for_each_tap(chunk, [&](const Tap& tap) {
      s[tap.slot] = tap.read(slope, n, tile.head);
      used[tap.row] |= tap.present;
    });
    ROLLED for (Index done = 0; done < Index(guide.channels); done += PLANES) {
      const Index first = tile.head * Index(guide.channels) + done;
      const int count = at_most(PLANES, guide.channels - done);
      tile.stage_own(guide.neighbours, first, count);
      tile.stage(chunk, guide.centres, first, count);
      ROLLED for (int p = 0; p < count; ++p) {
        Real neighbour[MAX_ROWS], pull[MAX_ROWS] = {};
        EACH_ROW(row) neighbour[row] = tile.own(p, row);
        const Real* centres = tile.view(tile.plane(p));
        tile.for_each_tap(chunk, [&](const Tap& tap) {
          const Real e = difference(neighbour[tap.row], centres[tap.cell]);
          pull[tap.row] += s[tap.slot] * if_weighted(s[tap.slot], e);
        });
        const Real scale = guide.inverse_sigma(first + p);
        EACH_ROW(row) if (counts[row] && used[row])
          grad_neighbours(n, first + p, tile.position(row)) += 2 * pull[row] * scale * scale;
      }
    }
  }
}
