// Pictures and stacks of taps as the tuned kernels take them. pictures.py mirrors the arguments.
#pragma once
#include "common.cuh"
#include "primitives.cuh"

#ifndef PLANNED
constexpr Point WINDOW = {1, 7, 7};
#endif

constexpr int TAP_COUNT = WINDOW.y * WINDOW.x;

// The bits of an access, which says how a kernel meets a picture.
constexpr int CHANNELS_LAST = 1;  // channels are the fastest axis
constexpr int WIDE = 2;      // several elements move at once; without it, any strides will do

template <bool CONDITION, class A, class B> struct Either { using Type = A; };
template <class A, class B> struct Either<false, A, B> { using Type = B; };
template <class T> struct Mutable { using Type = T; };
template <class T> struct Mutable<const T> { using Type = T; };

constexpr int covering(int count, int size) { return (count + size - 1) / size; }
constexpr int rounded_up(int count, int size) { return covering(count, size) * size; }
constexpr int larger(int a, int b) { return a > b ? a : b; }

DEVICE bool below(int index, Field count) { return unsigned(index) < unsigned(count); }
DEVICE bool is_finite(float value) { return fabsf(value) <= largest_finite(value); }

struct Pixel {
  int y, x;
};

DEVICE Pixel tap_of(int t) { return {t / WINDOW.x, t % WINDOW.x}; }

// An array (N, C, y, x) with any strides. An absent one holds no pixel.
template <class T> struct Picture {
  T* data;
  Field item, channel, row, column, rows, columns;

  DEVICE bool holds(Pixel p) const { return below(p.y, rows) & below(p.x, columns); }
  // In 64 bits, so that it may point far outside.
  DEVICE T* at(Index n, Index c, Pixel p) const {
    return data + (n * item + c * channel) + (p.y * row + p.x * column);
  }
};

// An array (N, H, tap y, tap x, y, x) with any strides. Unlike a `Stack`, it knows its size.
template <class T> struct Taps {
  T* data;
  Field item, head, tap_row, tap_column, row, column, rows, columns;

  DEVICE bool holds(Pixel p) const { return below(p.y, rows) & below(p.x, columns); }
  DEVICE T& operator()(Index n, Index h, Pixel tap, Pixel p) const {
    return data[n * Index(item) + h * Index(head) + tap.y * Index(tap_row) +
                tap.x * Index(tap_column) + p.y * Index(row) + p.x * Index(column)];
  }
};
