// The adapting kernel K[n,h,t,q], normalised in the same launch: see affinity.cuh.
// The thread that owns output q writes its taps and its divisor.
#include "affinity.cuh"

KERNEL adapt(Extent extent, Field heads, Guide guide, Stack<Real> kernel, Image<Real> divisors) {
  const Tile tile(extent, heads);
  if (tile.beyond_grid()) return;
  Real k[MAX_SLOTS];
  Affinities affinities(tile, guide, k);
  affinities.survey();
  affinities.store_divisors(divisors);
  EACH_CHUNK(chunk) {
    affinities.compute(chunk);
    tile.for_each_tap(chunk, [&](const Tap& tap) {
      if (tap.inside) kernel(tile.item, tile.head, tap.index, tap.position) = k[tap.slot];
    });
  }
}
