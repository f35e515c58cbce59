// The adapt stage backward, as far as it belongs to an output. With D as in affinity.cuh:
//
//     grad_A = (grad_K - sum(t) K * grad_K if NORMALIZE) * M * gain
//     slope[n,h,t,q] = grad_A * dA/dD
//     grad_centers[n,g,q] += sum(t) slope * d term / dz
//
// The thread that owns output q writes both, and each warp its share of the parameters'
// gradients. `slope` may be `kernel`'s memory.
#include "adapt.cuh"

LARGE_KERNEL adapt_grad_centers(Extent extent, Field heads, Guide guide, Stack<const Real> kernel,
                                Image<const Real> divisors, Stack<const Real> grad_kernel,
                                Stack<Real> slope, Image<Real> grad_centers,
                                ParameterGradients grads) {
  const Tile tile(extent, heads);
  if (tile.beyond_grid()) return;
  const Index n = tile.item, head = tile.head;
  Real s[MAX_SLOTS];
  Affinities affinities(tile, guide, s);
  const auto at = [&](const Stack<const Real>& stack, const Tap& tap) {
    return KEEP_ABSENT && tile.inside(tap.row) ? stack(n, head, tap.index, tap.output)
                                               : tap.read(stack, n, head);
  };

  Real mean[MAX_ROWS], gain[MAX_ROWS];
  EACH_ROW(row) {
    const bool known = !EXPONENTIAL && (NORMALIZE || MASKED) && tile.inside(row);
    affinities.divisor[row] = known ? divisors(n, head, tile.position(row)) : 1;
    gain[row] = affinities.gain(row);
    mean[row] = 0;
  }
  if (NORMALIZE) EACH_CHUNK(chunk) {
    affinities.stage_mask(chunk);
    tile.for_each_tap(chunk, [&](const Tap& tap) {
      const Real term = at(kernel, tap) * at(grad_kernel, tap);
      mean[tap.row] += affinities.counts(tap) ? term : 0;
    });
  }

  Slopes slopes(guide, head);
  EACH_CHUNK(chunk) {
    if (EXPONENTIAL) affinities.stage_mask(chunk);
    else affinities.measure(chunk);
    tile.for_each_tap(chunk, [&](const Tap& tap) {
      const bool counts = affinities.counts(tap);
      const Real grad = at(grad_kernel, tap) - mean[tap.row];
      Real& slot = s[tap.slot];
      if (EXPONENTIAL) slot = slopes.of_exponential(counts, grad, at(kernel, tap), offset_of(tap));
      else slot = slopes.of_weight(counts, grad, affinities.mask(tap) * gain[tap.row], slot);
    });
    if (slope.data) tile.store(chunk, s, slope);

    if (!grad_centers.data && !grads.term.data) continue;
    affinities.for_each_channel(chunk, [&](Index channel, const Real* plane, const Real* center) {
      const Real factor = guide.factor(head, channel);
      Pulls sums[MAX_ROWS] = {};
      tile.for_each_tap(chunk, [&](const Tap& tap) {
        const Pulls pulls = ASK(pulls(s[tap.slot], plane[tap.pixel], center[tap.row], factor));
        sums[tap.row].center += pulls.center, sums[tap.row].parameter += pulls.parameter;
      });
      Real share = 0;
      EACH_ROW(row) if (tile.inside(row)) {
        const Point q = tile.position(row);
        const Pulls total = ASK(scaled(sums[row], factor));
        if (grad_centers.data && grad_centers.holds(q)) grad_centers(n, channel, q) += total.center;
        share += total.parameter;
      }
      put_term(grads, guide, tile.number, head, channel, share, chunk > 0);
    });
  }
  slopes.put(grads, tile.number, head);
}
