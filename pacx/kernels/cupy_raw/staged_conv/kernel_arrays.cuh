// K and its gradient in global memory: in scratch of the plan's own, or as the stage is given them.
// Unlike the views of common/, these are addressed by site, and in 32 bits within an item.
#pragma once
#include "lattice.cuh"

DEVICE Word load_bits(const Stored* from) {
  return sizeof(Stored) == 4 ? load_global<Word>(from) : load_16_bits(from);
}
template <class T> DEVICE float value_in(const Word* words, int index) {
  if constexpr (sizeof(T) == 4) return __uint_as_float(words[index]);
  else return widen_half<T>(words[index / 2], index % 2);
}

// The taps that a block holds at a time: one depth of the window, for a head and a slice of y.
struct WindowSlice {
  int head, slice, depth;
};

// By site, a contiguous array (N, H, slices, *window, rows, pitch) whose rows start at multiples of
// 16 bytes. K is zero wherever the tap or the output is absent. The planes of an absent depth
// are never touched.
template <class T> struct KernelPlanes {
  T* data;
  Field heads, slices, rows, pitch;

  DEVICE int plane() const { return rows * pitch; }
  DEVICE bool holds(Pixel site) const {
    return below(unfolded(site).y, rows) & below(unfolded(site).x, pitch);
  }
  // The site may lie outside.
  DEVICE T* at(int item, WindowSlice part, int tap, Pixel site) const {
    const int head = item * int(heads) + part.head;
    const int window = VOLUME ? (head * int(slices) + part.slice) * WINDOW.z + part.depth : head;
    const int offset = tap * plane() + unfolded(site).y * int(pitch) + unfolded(site).x;
    return advanced(data + window * (TAP_COUNT * rows * pitch), offset);
  }
};

// A stack by output, which may hold anything at absent taps.
template <class T> struct GivenTaps : Stack<T> {
  using Stack<T>::data, Stack<T>::item, Stack<T>::head, Stack<T>::tap, Stack<T>::stride;
  Field input_rows, input_columns, output_rows, output_columns;

  DEVICE bool is_present(Pixel site, int u, int t) const {
    site = unfolded(site);
    return below(pixel_of<UP.y>(site.y, row_phase(u)), output_rows) &
           below(pixel_of<STRIDE.y>(site.y + row_reach(u), row_phase(u)), input_rows) &
           below(pixel_of<UP.x>(site.x, column_phase(t)), output_columns) &
           below(pixel_of<STRIDE.x>(site.x + column_reach(t), column_phase(t)), input_columns);
  }

  // Where a site's taps start, and from there to tap (u, t) of the site that is so far away.
  DEVICE T* first(int n, WindowSlice part, Pixel site) const {
    site = unfolded(site);
    return data + (n * item + part.head * head + part.depth / PACKING.z * tap[0] +
                   part.slice * stride[0] + UP.y * site.y * stride[1] + UP.x * site.x * stride[2]);
  }
  DEVICE int offset(int u, int t, Pixel away = {0, 0}) const {
    away = unfolded(away);
    const unsigned output = pixel_of<UP.y>(away.y, row_phase(u)) * unsigned(stride[1]) +
                            pixel_of<UP.x>(away.x, column_phase(t)) * unsigned(stride[2]);
    return u / PACKING.y * int(tap[1]) + t / PACKING.x * int(tap[2]) + output;
  }
};
