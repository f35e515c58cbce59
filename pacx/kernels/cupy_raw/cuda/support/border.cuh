// What pad.cu and fold.cu share: a thread for each element, in the order of memory.
#pragma once
#include "../include/cells.cuh"

// The channels are the fastest axis, or slower than all the spatial ones. The other count is one.
struct Order {
  Field fast_channels, slow_channels;
};

struct Element {
  Index item, channel;
  Point at;

  DEVICE Element(const Order& order, const Field (&size)[3]) {
    item = block_index() * THREADS + threadIdx.x;
    channel = take(item, order.fast_channels);
    at = take(item, size);
    channel += take(item, order.slow_channels);
  }
};
