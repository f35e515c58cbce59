// All that kernels know of each affinity; affinity.py has the host's part. With f the guide at a
// tap and z at the center, every affinity is a function of one distance:
//
//     D = sum over the head's channels of term(f, z)
//         + sum over axes of (offset / spatial_sigma)^2 - 2 * logit
//     A = exp(-D / 2) if it is EXPONENTIAL, else weight(D)
//     K = A * M * gain, where gain is one over the divisor, or zero
//
// Kernels hold D * UNIT^2, which stays in range where D would not. Slopes are those of D itself.
#pragma once
#include "gaussian.cuh"
#include "stack.cuh"

#ifndef PLANNED
constexpr int AFFINITY = 0;  // its place in ASK. Logits alone are a Gaussian of no channels.
constexpr bool ASYMMETRIC = false, NORMALIZE = false, LOGITS = false;
constexpr bool SPATIAL = false;      // there is a spatial_sigma
constexpr bool KEEP_ABSENT = false;  // absent taps count, with a guide of zero
#endif

// A term's derivatives, times a slope. `pulls` leaves out factors that all taps share, and `scaled`
// gives those to the sums over taps.
struct Pulls {
  Real neighbour, center, parameter;
};

struct Weight {
  Real value, by_distance, by_parameter[2];  // and its derivatives
};

// A value as a gradient sees it: where it has no weight, it may be infinite.
DEVICE Real if_weighted(Real weight, Real value) { return weight == 0 ? 0 : value; }

// The functions that a weight is made with. Tuned kernels use FastMath of primitives.cuh.
struct ExactMath {
  static DEVICE Real log2(Real value) { return binary_log(value); }
  static DEVICE Real exp2(Real exponent) { return power_of_two(exponent); }
  static DEVICE Real divide(Real a, Real b) { return a / b; }
};

struct Exponential {
  static constexpr bool IS_EXPONENTIAL = true;
  template <class Math = ExactMath>
  static DEVICE Weight weight(Real, const Real (&)[2]) { return {}; }
};

// term = ((f - z) / sigma)^2
struct Gaussian : Exponential {
  static constexpr Real UNIT = SHRINK;
  static DEVICE Index parameter_index(Index, Index channel) { return channel; }
  static DEVICE Real factor(Real sigma) { return 1 / sigma; }
  static DEVICE Real add_term(Real sum, Real f, Real z, Real factor) {
    return add_square(sum, shrunk_difference(f, z, factor));
  }
  // Neither e nor the factor is squared by itself: either square may be out of range.
  static DEVICE Pulls pulls(Real slope, Real f, Real z, Real factor) {
    const Real e = if_weighted(slope, f - z), pull = slope * e;
    return {pull, pull, pull * (e * factor)};
  }
  static DEVICE Pulls scaled(Pulls sums, Real factor) {
    const auto scale = [&](Real sum) { return sum * factor * (2 * factor); };
    return {scale(sums.neighbour), -scale(sums.center), -scale(sums.parameter)};
  }
};

// term = (f - z)^2, or max(f - z, 0)^2 if ASYMMETRIC
// weight = alpha + (D + 1e-4)^(exponent / 2)
struct InversePower {
  static constexpr bool IS_EXPONENTIAL = false;
  static constexpr Real UNIT = 1;
  static DEVICE Index parameter_index(Index, Index) { return 0; }
  static DEVICE Real factor(Real) { return 1; }
  static DEVICE Real difference(Real f, Real z) { return ASYMMETRIC && f - z < 0 ? 0 : f - z; }
  static DEVICE Real add_term(Real sum, Real f, Real z, Real) {
    return add_square(sum, difference(f, z));
  }
  static DEVICE Pulls pulls(Real slope, Real f, Real z, Real) {
    const Real pull = slope * if_weighted(slope, difference(f, z));
    return {pull, pull, 0};
  }
  static DEVICE Pulls scaled(Pulls sums, Real) { return {2 * sums.neighbour, -2 * sums.center, 0}; }
  template <class Math = ExactMath>
  static DEVICE Weight weight(Real distance, const Real (&parameters)[2]) {
    const Real alpha = parameters[0], half_exponent = parameters[1] / 2;
    const Real base = distance + Real(1e-4), log = Math::log2(base);
    const Real power = Math::exp2(half_exponent * log), half_ln_2 = Real(0.34657359027997264);
    return {alpha + power, Math::divide(power * half_exponent, base), {1, power * log * half_ln_2}};
  }
};

// term = -2 * scale * f * z
struct DotProduct : Exponential {
  static constexpr Real UNIT = 0.5;  // a finite score and a finite logit have a finite sum
  static DEVICE Index parameter_index(Index head, Index) { return head; }
  static DEVICE Real factor(Real scale) { return -2 * scale; }
  static DEVICE Real add_term(Real sum, Real f, Real z, Real factor) {
    return sum + f * (z * (factor * (UNIT * UNIT)));
  }
  static DEVICE Pulls pulls(Real slope, Real f, Real z, Real) {
    const Real by_center = slope * if_weighted(slope, f), center = if_weighted(slope, z);
    return {slope * center, by_center, by_center * center};
  }
  static DEVICE Pulls scaled(Pulls sums, Real factor) {
    return {factor * sums.neighbour, factor * sums.center, -2 * sums.parameter};
  }
};

#define ASK(what) \
  (AFFINITY == 0 ? Gaussian::what : AFFINITY == 1 ? InversePower::what : DotProduct::what)

#define EXPONENTIAL ASK(IS_EXPONENTIAL)
#define SOFTMAX (EXPONENTIAL && NORMALIZE)
#define DISTANCE_UNIT (ASK(UNIT) * ASK(UNIT))

template <class Math = ExactMath> DEVICE Real gaussian(Real distance) {
  return Math::exp2(distance * (GAUSSIAN_RATE / DISTANCE_UNIT));
}

// D, from all its other terms. Taps that are all infinitely far leave a softmax no hole, but an
// exponent of plus infinity makes it NaN, as NaN does.
DEVICE Real with_logit(Real sum, Real logit) {
  const Real distance = sum - logit * (2 * DISTANCE_UNIT), most = largest_finite(Real());
  return SOFTMAX && distance > most ? most : distance;
}

// Where one tap has all of a softmax's weight, its grad_K less the mean is only rounding, which a
// small sigma would magnify without bound. So its K counts as zero in its slope.
DEVICE bool has_all_weight(Real k) { return NORMALIZE && k >= 1 - 4 * epsilon(Real()); }
DEVICE Real unless_whole(Real k) { return has_all_weight(k) ? 0 : k; }

struct Guide {
  Image<const Real> neighbours;  // by input position
  Image<const Real> centers;     // by output position
  Image<const Real> mask;
  Stack<const Real> logits;
  Parameter term, weight[2], spatial_sigma;  // `term` and `weight` take these parameters
  Field channels;                            // of one head

  DEVICE Real factor(Index head, Index channel) const {
    return ASK(factor(term[ASK(parameter_index(head, channel))]));
  }
  DEVICE Real logit(Index n, Index head, Point tap, Point output) const {
    return LOGITS ? logits.unpacked(n, head, tap, output) : 0;
  }
};

// What a head's affinity does beside its terms.
struct Head {
  Real parameters[2], spatial_scale[3];

  DEVICE Head(const Guide& guide, Index head) {
    UNROLL for (int i = 0; i < 2; ++i) parameters[i] = EXPONENTIAL ? 0 : guide.weight[i][head];
    UNROLL for (int a = 0; a < 3; ++a)
      spatial_scale[a] = has_falloff(a) ? 1 / guide.spatial_sigma[a] : 0;
  }

  // The axes that a picture lacks have no spatial_sigma.
  static DEVICE bool has_falloff(int axis) { return SPATIAL && axis >= 3 - RANK; }

  // `offset(axis)` is the tap's.
  template <class F> DEVICE Real spatial_distance(F offset) const {
    Real sum = 0;
    UNROLL for (int a = 0; a < 3; ++a)
      if (has_falloff(a)) sum = add_square(sum, offset(a) * (spatial_scale[a] * ASK(UNIT)));
    return sum;
  }

  // A. A softmax is shifted by its least distance, and so neither underflows nor overflows.
  DEVICE Real affinity(Real distance, Real least) const {
    if (EXPONENTIAL) return gaussian(NORMALIZE ? distance - least : distance);
    return ASK(weight(distance, parameters)).value;
  }
};

struct ParameterGradients {
  Partials term, weight[2], spatial_sigma;
};

// The gradients of D, tap by tap, and a thread's share of those of a Head's parameters. `grad` is
// grad_K, less sum(t) K * grad_K if NORMALIZE.
struct Slopes : Head {
  using Head::Head;
  Real by_parameter[2] = {}, spread[3] = {};

  template <class F> DEVICE Real of_exponential(bool counts, Real grad, Real k, F offset) {
    const Real slope = counts ? grad * unless_whole(k) * Real(-0.5) : 0;
    UNROLL for (int a = 0; a < 3; ++a)
      if (has_falloff(a)) spread[a] += slope * offset(a) * offset(a);
    return slope;
  }

  // `gain` includes M.
  DEVICE Real of_weight(bool counts, Real grad, Real gain, Real distance) {
    const Weight weight = ASK(weight(distance, parameters));
    UNROLL for (int i = 0; i < 2; ++i)
      by_parameter[i] += counts ? grad * gain * weight.by_parameter[i] : 0;
    return counts ? grad * gain * weight.by_distance : 0;
  }

  // The whole warp must call this.
  DEVICE void put(const ParameterGradients& grads, Index row, Index head) const {
    if (SPATIAL) UNROLL for (int a = 0; a < 3; ++a) {
      const Real scale = spatial_scale[a];
      grads.spatial_sigma.put(row, head * 3 + a, -2 * spread[a] * scale * scale * scale);
    }
    if (!EXPONENTIAL) UNROLL for (int i = 0; i < 2; ++i)
      grads.weight[i].put(row, head, by_parameter[i]);
  }
};

// A channel's share of the gradient of the term's parameter. `again`: the block has been through
// all the channels before. The whole warp must call this.
DEVICE void put_term(const ParameterGradients& grads, const Guide& guide, Index row, Index head,
                     Index channel, Real value, bool again) {
  const Index column = ASK(parameter_index(head, channel));
  const bool is_shared = channel > head * Index(guide.channels) &&
                         column == ASK(parameter_index(head, channel - 1));
  grads.term.put(row, column, value, again || is_shared);
}
