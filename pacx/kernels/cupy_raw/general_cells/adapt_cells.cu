// The adapting kernel K[n,h,t,q] for windows of cells, normalised in the same launch:
//
//     K = A(D) * M / divisor
//
// The thread that owns output q writes its divisor and its taps, which first hold D.
#include "adapt_cells.cuh"

KERNEL adapt_cells(Cells cells, Field heads, Guide guide, Field has_center, Stack<Real> kernel,
                   Image<Real> divisors) {
  const Output output(cells, heads);
  if (!output.inside) return;
  const Head head(guide, output.part);
  const CellAffinities affinities(output, guide, has_center);
  const auto element = [&](const CellTap& tap) -> Real& {
    return kernel(output.item, output.part, tap.index, output.local);
  };
  const auto weighted = [&](const CellTap& tap, Real least) {
    return head.affinity(element(tap), least) * (MASKED ? tap.mask : 1);
  };

  Real least = largest_finite(Real()), masks = 0, present = 0, total = 0;
  output.for_each_tap(guide.mask, [&](const CellTap& tap) {
    masks += tap.mask, present += is_present(tap.source);
    if (affinities.counts(tap))
      least = smaller(least, element(tap) = affinities.distance(tap, head));
  });
  if (NORMALIZE) output.for_each_tap(guide.mask, [&](const CellTap& tap) {
    if (affinities.counts(tap)) total += weighted(tap, least);
  });

  const Real divisor = NORMALIZE ? total : MASKED ? masks / (present > 0 ? present : 1) : 1;
  const Real gain = divisor != 0 ? 1 / divisor : 0;
  if (divisors.data) divisors(output.item, output.part, output.q) = divisor;
  output.for_each_tap(guide.mask, [&](const CellTap& tap) {
    element(tap) = affinities.counts(tap) ? weighted(tap, least) * gain : 0;
  });
}
