// The arithmetic that every Gaussian shares. With e = f - z for each channel of the guide:
//
//     D = sum over channels of (e / sigma)^2        A = exp(-D / 2) = 2^(GAUSSIAN_RATE * D)
//
// Differences are scaled, never the guide itself: that would round away a coordinate's digits.
#pragma once
#include "common.cuh"

constexpr Real GAUSSIAN_RATE = Real(-0.7213475204444817);

// The plain form, whose D may overflow. It serves unless a softmax lacks its middle tap. IS_SCALED,
// each difference is divided by its sigma. Else one moderate sigma divides only their sum.
template <bool IS_SCALED> DEVICE Real add_difference(Real sum, Real e, Real inverse_sigma) {
  return add_square(sum, IS_SCALED ? e * inverse_sigma : e);
}
template <bool IS_SCALED> DEVICE Real rate_of_sum(Real inverse_sigma) {
  return IS_SCALED ? GAUSSIAN_RATE : GAUSSIAN_RATE * inverse_sigma * inverse_sigma;
}

// A softmax that lacks its middle tap must still tell the nearest of the others, however many
// sigmas away. So its distances are measured in these units: see pacx/affinity/gaussian.py.
constexpr float SHRINK = 0x1p-48f;

// (f - z) / sigma * SHRINK. That scales the values, exactly, where it would underflow 1 / sigma.
DEVICE Real shrunk_difference(Real f, Real z, Real inverse_sigma) {
  const Real first = inverse_sigma < 1 ? SHRINK : 1;
  const Real then = inverse_sigma < 1 ? inverse_sigma : inverse_sigma * SHRINK;
  return fused(f, first, -z * first) * then;
}
