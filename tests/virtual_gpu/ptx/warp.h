// What an instruction acts on: a warp's registers, and the memory that its lanes can reach.
#pragma once
#include "program.h"

namespace ptx {

constexpr u8 WRITTEN = 0xff;
constexpr u64 POISON = ~u64{0};  // NaN in every float format

struct alignas(64) Lanes {
  u64 values[LANES];
  u64& operator[](int lane) { return values[lane]; }
};

template <class F> void for_lanes(Mask lanes, F f) {
  for (; lanes; lanes &= lanes - 1) f(std::countr_zero(lanes));
}

// Memory that starts as poison.
struct Storage {
  Storage(u64 start, u64 size, u8 shadow)
      : start(start), data(size, POISON & 0xff), written(size, shadow) {}
  Region region() { return {start, data.size(), data.data(), written.data()}; }
  u64 start;
  std::vector<u8> data, written;
};

struct Block {
  const Launch& launch;
  Storage static_shared, dynamic_shared, parameters, variables;
  std::vector<Region> globals = {};  // those that this launch has touched
  u32 threads = 0, votes = 0;        // at the last barrier
};

// Lanes that are at the same instruction.
struct Path {
  u32 at;
  Mask lanes;
};

// A `cp.async` that has not landed.
struct Copy {
  int lane;
  u32 group, address, size;
  u8 bytes[16];
};

struct Warp {
  explicit Warp(Block& block);
  Lanes& operator[](Register index) { return registers[index]; }
  Mask where(Register predicate);
  void start(const Dimensions& block_index, u32 first_thread);
  void run();  // until each lane has exited or stands at a barrier

  Block& block;
  std::vector<Lanes> registers;
  Storage local;
  std::vector<Copy> copies;
  u32 committed[LANES];  // groups of copies
  Mask live;
  std::vector<Path> ready, gathering, at_barrier;

 private:
  void follow(Path path);
  bool has_gathered(const Path& path);
  bool release_gathered();
  u32 current = 0;
};

// One lane's bytes, after the checks of bounds and alignment.
struct Cells {
  u8 *data, *written;
  u64 address;
  void read(void* to, int offset, int bytes) const;  // only what has been written
  void write(const void* from, int offset, int bytes) const;
};

// Finds one instruction's accesses. Its lanes are most often in one region, which it remembers.
class Locator {
 public:
  Locator(Warp& warp, Space space) : warp(warp), space(space) {}
  Cells operator()(int lane, u64 address, u32 bytes, u32 alignment);

 private:
  Region find(int lane, u64 address);
  Warp& warp;
  const Space space;
  Region last;
};

std::string hexadecimal(u64 value);

}  // namespace ptx
