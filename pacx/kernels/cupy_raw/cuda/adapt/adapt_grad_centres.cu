// The guide stage backward, as far as it belongs to an output. With D as in affinity.cuh:
//
//     grad_A = (grad_K - sum(t) K * grad_K if NORMALIZE) * M * gain
//     slope[n,h,t,q] = grad_A * dA/dD
//     grad_centres[n,g,q] -= sum(t) slope * 2 e / sigma^2
//
// The thread that owns output q writes both, and each warp its share of the parameters'
// gradients. `slope` may be `kernel`'s memory.
#include "../include/affinity.cuh"

struct ParameterGradients {
  Partials sigma, spatial_sigma, alpha, exponent;
};

LARGE_KERNEL adapt_grad_centres(Extent extent, Field heads, Guide guide, Stack<const Real> kernel,
                                Image<const Real> divisors, Stack<const Real> grad_kernel,
                                Stack<Real> slope, Image<Real> grad_centres,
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
    const bool known = !GAUSSIAN && tile.inside(row);
    affinities.divisor[row] = known ? divisors(n, head, tile.position(row)) : 0;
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

  const Real half_exponent = GAUSSIAN ? 0 : guide.exponent[head] / 2;
  Real grad_alpha = 0, grad_exponent = 0, spread[3] = {};
  EACH_CHUNK(chunk) {
    if (GAUSSIAN) affinities.stage_mask(chunk);
    else affinities.measure(chunk);
    bool used[MAX_ROWS] = {};  // a centre that no tap uses may be NaN, and must not spread
    tile.for_each_tap(chunk, [&](const Tap& tap) {
      const bool counts = affinities.counts(tap);
      used[tap.row] |= counts;
      const Real grad = at(grad_kernel, tap) - mean[tap.row];
      if (GAUSSIAN) {
        const Real grad_distance = grad * at(kernel, tap) * Real(-0.5);
        s[tap.slot] = counts ? grad_distance : 0;
        if (SPATIAL) UNROLL for (int a = 0; a < 3; ++a)
          spread[a] += s[tap.slot] * tap_offset(tap.index, a) * tap_offset(tap.index, a);
      } else {
        const Real base = s[tap.slot] + DISTANCE_FLOOR, log = binary_log(base);
        const Real grad_affinity = grad * affinities.mask(tap) * gain[tap.row];
        const Real grad_log = grad_affinity * power_of_two(half_exponent * log);
        s[tap.slot] = counts ? grad_log * half_exponent / base : 0;
        if (counts) grad_alpha += grad_affinity, grad_exponent += grad_log * log;
      }
    });
    if (slope.data) tile.store(chunk, s, slope);

    if (!grad_centres.data && !grads.sigma.data) continue;
    affinities.for_each_channel(chunk, [&](Index channel, const Real* plane, const Real* centre) {
      Real pull[MAX_ROWS] = {}, stretch[MAX_ROWS] = {}, total_stretch = 0;
      tile.for_each_tap(chunk, [&](const Tap& tap) {
        const Real e = if_weighted(s[tap.slot], difference(plane[tap.cell], centre[tap.row]));
        const Real term = s[tap.slot] * e;
        pull[tap.row] += term;
        stretch[tap.row] += term * e;
      });
      const Real scale = guide.inverse_sigma(channel);
      EACH_ROW(row) if (used[row]) {
        const Point q = tile.position(row);
        if (grad_centres.data && grad_centres.holds(q))
          grad_centres(n, channel, q) -= 2 * pull[row] * scale * scale;
        total_stretch += stretch[row];
      }
      grads.sigma.put(tile.number, channel, -2 * total_stretch * scale * scale * scale, chunk > 0);
    });
  }

  if (SPATIAL) UNROLL for (int a = 0; a < 3; ++a) {
    const Real scale = guide.inverse_spatial_sigma(a);
    grads.spatial_sigma.put(tile.number, head * 3 + a, -2 * spread[a] * scale * scale * scale);
  }
  if (!GAUSSIAN) {
    grads.alpha.put(tile.number, head, grad_alpha);
    grads.exponent.put(tile.number, head, grad_exponent * Real(0.34657359027997264));  // ln(2) / 2
  }
}
