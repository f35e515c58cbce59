// What a kernel sees of the host's stand-in for a GPU. threads.cpp provides it.
#pragma once

struct Dimensions { unsigned x, y; };

// One CUDA thread runs at a time, so what tells them apart can be global. The accessors hide
// that from the thread sanitizer, and from an optimiser that knows nothing of barriers.
namespace host {
Dimensions thread_index(), block_index(), grid_size();
char* shared_memory();
void block_barrier(int line), warp_barrier(int line);
double exchange(double value, int lane_mask);
void fail(const char* why);

// Runs `body` as each thread of each block, and returns what went wrong, or null.
const char* run_grid(void (*body)(), Dimensions grid, int shared_bytes, bool backwards);
}  // namespace host
