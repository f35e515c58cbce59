// An array (N, H, *window, *output), as K and the logits are.
#pragma once
#include "common.cuh"

#ifndef PLANNED
constexpr Point WINDOW = {1, 5, 5}, DILATION = {1, 1, 1};
constexpr int RANK = 2;  // the first 3 - RANK axes have size one
// In scratch memory a transposed operator's K keeps only the whole taps of each output, which
// are so far apart.
constexpr Point PACKING = {1, 1, 1};
#endif

template <class T> struct Stack {
  T* data;
  Field item, head, tap[3], stride[3];

  DEVICE T& unpacked(Index n, Index h, Point t, Point output) const {
    return data[n * Index(item) + h * Index(head) + dot(output, stride) + dot(t, tap)];
  }
  DEVICE T& operator()(Index n, Index h, Point t, Point output) const {
    return unpacked(n, h, {t.z / PACKING.z, t.y / PACKING.y, t.x / PACKING.x}, output);
  }
};
