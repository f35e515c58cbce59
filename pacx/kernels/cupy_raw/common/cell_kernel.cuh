// K for windows of cells: stored, or made from logits where it is needed.
//
//     K[n,h,t,q] = exp(logits[n,h,t,q] - largest[n,h,q]) * gain[n,h,q]
#pragma once
#include "stack.cuh"

#ifndef PLANNED
constexpr bool FROM_LOGITS = false;
#endif

DEVICE Real exponential(Real exponent) { return power_of_two(exponent * LOG2_E); }

// Of one output's logits. Unless they are normalised, `largest` is zero and `gain` one.
struct alignas(2 * sizeof(Real)) Softmax {
  Real largest, gain;

  DEVICE Real operator()(Real logit) const {
    return logit == -infinity() ? 0 : exponential(logit - largest) * gain;
  }
};

struct CellKernel {
  Stack<const Real> values;        // K, or the logits
  Stack<const Softmax> softmaxes;  // with no taps

  DEVICE Real operator()(Index n, Index head, Point t, Point output) const {
    const Real value = values(n, head, t, output);
    return FROM_LOGITS ? Softmax(softmaxes(n, head, {}, output))(value) : value;
  }
};
