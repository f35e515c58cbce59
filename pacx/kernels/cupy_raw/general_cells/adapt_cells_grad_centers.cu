// The adapt stage backward for windows of cells, as far as it belongs to an output:
//
//     grad_A = (grad_K - sum(t) K * grad_K if NORMALIZE) * M * gain
//     slope[n,h,t,q] = grad_A * dA/dD
//     grad_centers[n,g,q] = sum(t) slope * d term / dz
//
// The thread that owns output q writes both, and each warp its share of the parameters'
// gradients. The slopes take K's place.
#include "adapt_cells.cuh"

KERNEL adapt_cells_grad_centers(Cells cells, Field heads, Guide guide, Field has_center,
                                Stack<Real> kernel, Image<const Real> divisors,
                                Stack<const Real> grad_kernel, Image<Real> grad_centers,
                                ParameterGradients grads) {
  const Output output(cells, heads);
  if (output.beyond_grid()) return;
  const Index n = output.item, head = output.part;
  const CellAffinities affinities(output, guide, has_center);
  const auto at = [&](const auto& stack, const CellTap& tap) -> auto& {
    return stack(n, head, tap.index, output.local);
  };

  Real mean = 0;
  if (NORMALIZE) output.for_each_tap(guide.mask, [&](const CellTap& tap) {
    if (affinities.counts(tap)) mean += at(kernel, tap) * at(grad_kernel, tap);
  });

  Slopes slopes(guide, head);
  const bool known = !EXPONENTIAL && (NORMALIZE || MASKED) && output.inside;
  const Real divisor = known ? divisors(n, head, output.q) : 1;
  const Real gain = divisor != 0 ? 1 / divisor : 0;
  output.for_each_tap(guide.mask, [&](const CellTap& tap) {
    if (!affinities.counts(tap)) return;  // K is zero there, and so is the slope
    const Real grad = at(grad_kernel, tap) - mean, mask = MASKED ? tap.mask : 1;
    Real& k = at(kernel, tap);
    if (EXPONENTIAL) k = slopes.of_exponential(true, grad, k, output.offset(tap));
    else k = slopes.of_weight(true, grad, mask * gain, affinities.distance(tap, slopes));
  });
  slopes.put(grads, output.row, head);

  if (!grad_centers.data && !grads.term.data) return;
  ROLLED for (Index done = 0; done < Index(guide.channels); done += GROUP) {
    const Index first = head * Index(guide.channels) + done;
    const int count = at_most(GROUP, guide.channels - done);
    Strip<Real, GROUP> z, f;
    z.fetch(guide.centers, n, first, affinities.center, output.inside ? count : 0, GROUP);
    Real factors[GROUP];
    UNROLL for (int g = 0; g < GROUP; ++g)
      factors[g] = g < count ? guide.factor(head, first + g) : 0;
    Pulls sums[GROUP] = {};
    output.for_each_tap(guide.mask, [&](const CellTap& tap) {
      if (!affinities.counts(tap)) return;
      const Real slope = at(kernel, tap);
      f.fetch(guide.neighbours, n, first, tap.source, is_cell(tap.source) ? count : 0, GROUP);
      UNROLL for (int g = 0; g < GROUP; ++g) {
        const Pulls pulls = ASK(pulls(slope, f[g], z[g], factors[g]));
        sums[g].center += pulls.center, sums[g].parameter += pulls.parameter;
      }
    });
    UNROLL for (int g = 0; g < GROUP; ++g) if (g < count) {
      const Pulls total = ASK(scaled(sums[g], factors[g]));
      if (grad_centers.data && output.inside) grad_centers(n, first + g, output.q) = total.center;
      put_term(grads, guide, output.row, head, first + g, total.parameter, false);
    }
  }
}
