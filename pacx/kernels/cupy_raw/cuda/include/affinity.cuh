// From the guide to K, in a thread's registers:
//
//     e = neighbour - centre, or max(e, 0) if ASYMMETRIC
//     D = sum over channels of (e / sigma)^2, plus sum over axes of (offset / spatial_sigma)^2
//     A = exp(-D / 2) if GAUSSIAN, else alpha + (D + 1e-4)^(exponent / 2)
//     K = A * M * gain, where gain is one over the divisor, or zero
#pragma once
#include "tile.cuh"

#ifndef PLANNED
constexpr bool GAUSSIAN = true, ASYMMETRIC = false, NORMALIZE = false;
constexpr bool SPATIAL = false;      // there is a spatial_sigma
constexpr bool KEEP_ABSENT = false;  // absent taps count, with a guide of zero
#endif

struct Guide {
  Image<const Real> neighbours;  // by input position
  Image<const Real> centres;     // by output position
  Image<const Real> mask;
  Parameter sigma, spatial_sigma, alpha, exponent;
  Field channels;  // of one head

  DEVICE Real inverse_sigma(Index channel) const { return GAUSSIAN ? 1 / sigma[channel] : 1; }
  DEVICE Real inverse_spatial_sigma(int axis) const {
    return SPATIAL && WINDOW[axis] > 1 ? 1 / spatial_sigma[axis] : 0;
  }
};

#define SOFTMAX (GAUSSIAN && NORMALIZE)
#define DISTANCE_FLOOR Real(1e-4)

DEVICE Real difference(Real neighbour, Real centre) {
  const Real e = neighbour - centre;
  return ASYMMETRIC && e < 0 ? 0 : e;
}

// The difference as a gradient sees it: where it has no weight, it may be infinite.
DEVICE Real if_weighted(Real weight, Real e) { return weight == 0 ? 0 : e; }

DEVICE Real gaussian(Real distance) { return power_of_two(distance * Real(-0.7213475204444817)); }

DEVICE int tap_offset(Point tap, int axis) {
  return (tap[axis] - WINDOW[axis] / 2) * DILATION[axis];
}

DEVICE Real spatial_distance(Point tap, const Real (&scale)[3]) {
  Real sum = 0;
  UNROLL for (int a = 0; a < 3; ++a)
    if (SPATIAL && WINDOW[a] > 1) sum = add_square(sum, tap_offset(tap, a) * scale[a]);
  return sum;
}

// A softmax must be able to subtract a distance from itself. NaN stays NaN.
DEVICE Real bounded(Real distance) {
  return SOFTMAX && distance > largest_finite(Real()) ? largest_finite(Real()) : distance;
}

struct Affinities {
  const Tile& tile;
  const Guide& guide;
  Real (&k)[MAX_SLOTS];
  Real least[MAX_ROWS], divisor[MAX_ROWS];

  DEVICE Affinities(const Tile& tile, const Guide& guide, Real (&k)[MAX_SLOTS])
      : tile(tile), guide(guide), k(k) {}

  DEVICE void stage_mask(int chunk) const {
    if (!MASKED) return;
    tile.fill_patch(chunk, [&](int cell, Point source) {
      tile.mask_plane()[cell] = guide.mask.holds(source) ? guide.mask(tile.item, 0, source) : 0;
    });
  }
  DEVICE Real mask(const Tap& tap) const {
    return MASKED ? tile.view(tile.mask_plane())[tap.cell] : 1;
  }
  DEVICE bool counts(const Tap& tap) const {
    return KEEP_ABSENT ? tile.inside(tap.row) : tap.present & (mask(tap) != 0);
  }

  // Calls f(channel, plane, centres) for each guide channel of the head. A neighbour that does
  // not count is zero, whatever the guide holds there.
  template <class F> DEVICE void for_each_channel(int chunk, F f) const {
    ROLLED for (Index done = 0; done < Index(guide.channels); done += PLANES) {
      const Index first = tile.head * Index(guide.channels) + done;
      const int count = at_most(PLANES, guide.channels - done);
      tile.stage_own(guide.centres, first, count);
      tile.stage(chunk, guide.neighbours, first, count, MASKED ? &guide.mask : nullptr);
      ROLLED for (int p = 0; p < count; ++p) {
        Real centre[MAX_ROWS];
        EACH_ROW(row) centre[row] = tile.own(p, row);
        f(first + p, tile.view(tile.plane(p)), centre);
      }
    }
  }

  // k = D, which for a Gaussian is infinite where the tap does not count.
  DEVICE void measure(int chunk) {
    Real scale[3];
    UNROLL for (int a = 0; a < 3; ++a) scale[a] = guide.inverse_spatial_sigma(a);
    UNROLL for (int slot = 0; slot < CHUNK.volume() * ROWS; ++slot) k[slot] = 0;
    if (SPATIAL) tile.for_each_tap(chunk, [&](const Tap& tap) {
      k[tap.slot] = spatial_distance(tap.index, scale);
    });
    for_each_channel(chunk, [&](Index channel, const Real* plane, const Real* centre) {
      const Real scale = guide.inverse_sigma(channel);
      tile.for_each_tap(chunk, [&](const Tap& tap) {
        const Real e = difference(plane[tap.cell], centre[tap.row]) * scale;
        k[tap.slot] = add_square(k[tap.slot], e);
      });
    });
    stage_mask(chunk);
    if (GAUSSIAN) tile.for_each_tap(chunk, [&](const Tap& tap) {
      k[tap.slot] = counts(tap) ? bounded(k[tap.slot]) : Real(__uint_as_float(0x7f800000));
    });
  }

  // k = A * M, from k = D. A softmax is shifted by its least distance, and so never underflows.
  DEVICE void weigh(int chunk) {
    const Real alpha = GAUSSIAN ? 0 : guide.alpha[tile.head];
    const Real half_exponent = GAUSSIAN ? 0 : guide.exponent[tile.head] / 2;
    tile.for_each_tap(chunk, [&](const Tap& tap) {
      Real& value = k[tap.slot];
      if (GAUSSIAN) {
        value = gaussian(NORMALIZE ? value - least[tap.row] : value) * mask(tap);
      } else {
        const Real power = power_of_two(half_exponent * binary_log(value + DISTANCE_FLOOR));
        value = counts(tap) ? (alpha + power) * mask(tap) : 0;
      }
    });
  }

  // Finds the divisors. A window of ONE_CHUNK stays in k, and is not measured again.
  DEVICE void survey() {
    Real total[MAX_ROWS], present[MAX_ROWS];
    EACH_ROW(row) least[row] = largest_finite(Real()), total[row] = 0, present[row] = 0;
    if (ONE_CHUNK || NORMALIZE || MASKED) EACH_CHUNK(chunk) {
      measure(chunk);
      if (SOFTMAX) {
        Real before[MAX_ROWS];
        EACH_ROW(row) before[row] = least[row];
        tile.for_each_tap(chunk, [&](const Tap& tap) {
          least[tap.row] = smaller(least[tap.row], k[tap.slot]);
        });
        if (!ONE_CHUNK) EACH_ROW(row) total[row] *= gaussian(before[row] - least[row]);
      }
      weigh(chunk);
      if (NORMALIZE || MASKED) tile.for_each_tap(chunk, [&](const Tap& tap) {
        total[tap.row] += NORMALIZE ? k[tap.slot] : mask(tap);
        if (!NORMALIZE) present[tap.row] += tap.present;
      });
    }
    EACH_ROW(row) {
      const Real mean = total[row] / (present[row] > 0 ? present[row] : 1);
      divisor[row] = NORMALIZE ? total[row] : MASKED ? mean : 1;
    }
  }

  // k = A * M, after survey().
  DEVICE void compute(int chunk) {
    if (!ONE_CHUNK) measure(chunk), weigh(chunk);
  }

  DEVICE Real gain(int row) const { return divisor[row] != 0 ? 1 / divisor[row] : 0; }

  DEVICE void store_divisors(const Image<Real>& divisors) const {
    EACH_ROW(row) if (divisors.data && tile.inside(row))
      divisors(tile.item, tile.head, tile.position(row)) = divisor[row];
  }
};
