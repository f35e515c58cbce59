// The adapt stage backward, as far as it belongs to an input. An ADJOINT kernel:
//
//     grad_neighbours[n,g,i] += sum over the (t,q) that read i of slope[n,h,t,q] * d term / df
//
// The thread that owns input i gathers and writes it.
#include "adapt.cuh"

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
    tile.for_each_tap(chunk, [&](const Tap& tap) { s[tap.slot] = tap.read(slope, n, tile.head); });
    ROLLED for (Index done = 0; done < Index(guide.channels); done += PLANES) {
      const Index first = tile.head * Index(guide.channels) + done;
      const int count = at_most(PLANES, guide.channels - done);
      tile.stage_own(guide.neighbours, first, count);
      tile.stage(chunk, guide.centers, first, count);
      ROLLED for (int p = 0; p < count; ++p) {
        const Real factor = guide.factor(tile.head, first + p);
        Real neighbour[MAX_ROWS];
        Pulls sums[MAX_ROWS] = {};
        EACH_ROW(row) neighbour[row] = tile.own(p, row);
        const Real* centers = tile.view(tile.plane(p));
        tile.for_each_tap(chunk, [&](const Tap& tap) {
          sums[tap.row].neighbour +=
              ASK(pulls(s[tap.slot], neighbour[tap.row], centers[tap.pixel], factor)).neighbour;
        });
        EACH_ROW(row) if (counts[row])
          grad_neighbours(n, first + p, tile.position(row)) +=
              ASK(scaled(sums[row], factor)).neighbour;
      }
    }
  }
}
