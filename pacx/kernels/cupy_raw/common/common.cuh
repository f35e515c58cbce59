// The kernels' arguments, which plan/arguments.py mirrors, and a few helpers.
//
// A plan defines PLANNED, and with it the types and constants that specialise a kernel. Each file
// declares its own under `#ifndef PLANNED`, with example values, for readers and their editors.
#pragma once
#include "hardware.cuh"

#ifndef PLANNED
using Real = float;       // the working precision
using Stored = Half;      // x, y and their gradients in memory
using Result = Half;      // what a sum is written as
using Operand = Half;     // a factor of a matrix product
using Index = int;        // 32 bits where every offset of the call fits, else 64
constexpr int THREADS = 128;  // in a block
#endif

#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
// With few enough registers for this many blocks on a multiprocessor.
#define RESIDENT_KERNEL(blocks) extern "C" __global__ void __launch_bounds__(THREADS, blocks)
// Left to itself, the compiler spills a few registers of the largest kernels to fit a third block.
#define LARGE_KERNEL RESIDENT_KERNEL(2)

constexpr int WARP = 32;
constexpr int WARPS = THREADS / WARP;
constexpr Real LOG2_E = Real(1.4426950408889634);

DEVICE Real infinity() { return Real(__uint_as_float(0x7f800000)); }

using Field = long long;  // every field of an argument has 8 bytes, so that none is padded

// One number for each spatial axis. A picture has z = 0.
struct Point {
  int z, y, x;
  DEVICE int operator[](int axis) const { return axis == 0 ? z : axis == 1 ? y : x; }
  DEVICE int volume() const { return z * y * x; }
};

template <class F> DEVICE Point per_axis(F f) { return {f(0), f(1), f(2)}; }

DEVICE Point unflatten(int index, Point size) {
  return {index / size.x / size.y, index / size.x % size.y, index % size.x};
}

DEVICE int flatten(Point p, Point size) { return (p.z * size.y + p.y) * size.x + p.x; }

DEVICE bool within(Point p, const Field (&size)[3]) {
  return (unsigned(p.z) < unsigned(size[0])) & (unsigned(p.y) < unsigned(size[1])) &
         (unsigned(p.x) < unsigned(size[2]));
}

DEVICE Index dot(Point p, const Field (&stride)[3]) {
  return p.z * Index(stride[0]) + p.y * Index(stride[1]) + p.x * Index(stride[2]);
}

// An array (N, C, z, y, x) that holds the positions from `origin` on. `data` is null if absent.
template <class T> struct Image {
  T* data;
  Field item, channel, stride[3], origin[3], size[3];

  DEVICE Point local(Point p) const {
    return {p.z - int(origin[0]), p.y - int(origin[1]), p.x - int(origin[2])};
  }
  DEVICE bool holds(Point p) const { return within(local(p), size); }
  DEVICE Index offset(Index n, Index c, Point p) const {
    return n * Index(item) + c * Index(channel) + dot(local(p), stride);
  }
  DEVICE T& operator()(Index n, Index c, Point p) const { return data[offset(n, c, p)]; }
};

// Consecutive channels of one pixel, in registers. A warp's loads of each are adjacent, and all
// are in flight before the first is used.
template <class T, int MAX_LENGTH> struct Strip {
  Loaded<T> values[MAX_LENGTH];

  // The first `count` of `length` values are loaded, and the rest are zero.
  DEVICE void fetch(const Image<const T>& image, Index n, Index channel, Point p, int count,
                    int length) {
    if (count >= length) {
      const T* address = &image(n, channel, p);
      UNROLL for (int c = 0; c < length; ++c, address += image.channel) values[c].load(address);
      return;
    }
    UNROLL for (int c = 0; c < length; ++c) values[c] = {};
    if (count <= 0) return;
    const T* address = &image(n, channel, p);
    UNROLL for (int c = 0; c < length - 1; ++c, address += image.channel)
      if (c < count) values[c].load(address);
  }
  DEVICE T operator[](int c) const { return values[c].get(); }
};

// An affinity's parameter: an array, or one number by value.
struct Parameter {
  const Real* data;
  Field stride;
  double value;

  DEVICE Real operator[](Index i) const { return data ? data[i * Index(stride)] : Real(value); }
};

// 16 bytes that move in one instruction.
template <class T> struct alignas(16) Vector {
  static constexpr int LENGTH = 16 / sizeof(T);
  T part[LENGTH];
};

DEVICE int lane() { return threadIdx.x % WARP; }
DEVICE int warp() { return threadIdx.x / WARP; }

// A grid has a second row only past 2^31 - 1 blocks, so kernels check their slowest digit.
DEVICE Index block_index() { return Index(blockIdx.y) * Index(gridDim.x) + Index(blockIdx.x); }

// Removes and returns the fastest digit of a mixed-radix number.
DEVICE Index take(Index& number, Field radix) {
  const Index digit = number % Index(radix);
  number /= Index(radix);
  return digit;
}

DEVICE Point take(Index& number, const Field (&radix)[3]) {
  const int x = take(number, radix[2]), y = take(number, radix[1]), z = take(number, radix[0]);
  return {z, y, x};
}

// How many of the `left` things a step of `most` takes.
DEVICE int at_most(int most, Field left) { return Index(left) < most ? int(left) : most; }

template <class From, class To> DEVICE void convert(From value, To& result) {
  narrow(widen(value), result);
}
template <class T> DEVICE void convert(T value, T& result) { result = value; }

template <class T> DEVICE void write(T& result, Real value, bool add) {
  narrow(add ? value + widen(result) : value, result);
}

// A running sum stops growing once its terms are below its last digit. This one sums RUN terms
// at a time, and then the runs.
struct LongSum {
  static constexpr int RUN = 256;
  Real runs = 0, run = 0;
  int terms = 0;

  DEVICE void operator+=(Real term) {
    run += term;
    if (++terms == RUN) runs += run, run = 0, terms = 0;
  }
  DEVICE operator Real() const { return runs + run; }
};

// Sums over pixels, a row for each warp, that sum_rows then adds in a fixed order.
struct Partials {
  Real* data;
  Field columns;

  // The whole warp must call this.
  DEVICE void put(Index block, Index column, Real value, bool add = false) const {
    if (!data) return;
    UNROLL for (int gap = WARP / 2; gap > 0; gap /= 2) value += __shfl_xor_sync(~0u, value, gap);
    if (lane() == 0) write(data[(block * WARPS + warp()) * Index(columns) + column], value, add);
  }
};
