// The guide of a plain Gaussian, which the staged convolutions read by themselves.
#pragma once
#include "../common/gaussian.cuh"
#include "kernel_arrays.cuh"

#ifndef PLANNED
constexpr int GUIDES = 16;       // the guide's channels, or 0 if K is read from memory
constexpr int GUIDE_ACCESS = 0;  // see patch.cuh
constexpr bool SCALED = false;   // each difference is divided by sigma; else only their sum
#endif

using GuideVector = Packet<float, 4>;
constexpr int GUIDE_VECTORS = covering(GUIDES, 4), GUIDE_LENGTH = GUIDES < 4 ? GUIDES : 4;
constexpr Point MIDDLE = {WINDOW.z / 2, WINDOW.y / 2, WINDOW.x / 2};
// Large windows would take long to compile.
constexpr int UNROLLED_TAP_ROWS = TAP_COUNT * larger(GUIDES, 1) > 150 ? 1 : WINDOW.y;

struct PlainGuide {
  Volume<const float> neighbours;  // what a tap sees, by the input that it reads
  Volume<const float> pixels;      // the guide itself; the same, unless transposed
  Parameter sigma;

  DEVICE float inverse_sigma(int c) const { return fast_reciprocal(sigma[min(c, GUIDES - 1)]); }

  // The channels from `first` on, at the pixel of the guide that is nearest to p.
  DEVICE GuideVector load(int item, int first, Point p) const {
    const auto clamped = [](int at, Field size) { return max(min(at, int(size) - 1), 0); };
    const float* data = advanced(pixels.data + item * pixels.item, first * int(pixels.channel));
    const int slice = VOLUME ? clamped(p.z, pixels.slices) * int(pixels.slice) : 0;
    const int row = slice + clamped(p.y, pixels.rows) * int(pixels.row);
    const float* from = advanced(data, row + clamped(p.x, pixels.columns) * int(pixels.column));
    if constexpr (GUIDE_ACCESS == sizeof(GuideVector)) return load_global<GuideVector>(from);
    GuideVector vector = {};
    UNROLL for (int c = 0; c < GUIDE_LENGTH; ++c)
      if (GUIDES % 4 == 0 || GUIDES < 4 || first + c < GUIDES)
        vector[c] = load_global<float>(c ? advanced(from, pixels.channel, c) : from);
    return vector;
  }
};
