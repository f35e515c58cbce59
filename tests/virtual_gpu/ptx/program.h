// The interpreter as the driver sees it: load PTX once, then run its kernels.
//
// Loading decodes each instruction into an action on a whole warp, whose operands are all
// registers: constants and addresses get registers of their own.
#pragma once
#include <array>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "numbers.h"

namespace ptx {

struct Fault {
  enum Kind {
    bad_address = 700,
    bad_instruction = 715,
    misaligned = 716,
    failed = 719
  };  // CUresult
  Kind kind;
  std::string what;
};

using Register = u32;
using Mask = u32;  // a bit for each lane
constexpr int LANES = 32;
constexpr Mask ALL = ~Mask{0};

// The first registers of every program. From TID on, each name stands for x, y and z.
enum : Register {
  SINK,
  ALWAYS,
  LANE,
  LANES_BELOW,
  DYNAMIC_BYTES,
  TID,
  NTID = TID + 3,
  CTAID = NTID + 3,
  NCTAID = CTAID + 3,
  FIRST_FREE = NCTAID + 3,
};

// A generic address names its space in bits that no host address has.
enum class Space { global, shared, local, parameters, variables, generic };
constexpr int SPACE_SHIFT = 60;
constexpr u64 window(Space space) { return u64(space) << SPACE_SHIFT; }
constexpr u32 STATIC_SHARED = 1 << 10, DYNAMIC_SHARED = 1 << 16;  // where each starts

// Memory, with a shadow whose bytes are 0xff where it has been written.
struct Region {
  u64 start = 0, size = 0;
  u8 *data = nullptr, *written = nullptr;
  bool holds(u64 address, u64 bytes) const {
    return address - start < size && address - start + bytes <= size;
  }
};

struct Warp;
struct Action {
  virtual ~Action() = default;
  virtual void run(Warp& warp, Mask lanes) const = 0;
};
using ActionPointer = std::unique_ptr<const Action>;

struct Instruction {
  enum Flow : u8 {
    plain,
    branch,  // to `target`
    jump,    // the action, then each lane to the place that its `operand` holds
    exit,
    collective,  // the action, once the live lanes that `operand` names have all arrived
    aligned,     // the action, once 32 lanes have arrived
    barrier,     // the action, once the block has arrived and its votes in `operand` are counted
  };
  ActionPointer action;
  Flow flow = plain;
  bool guard_negated = false;
  Register guard = ALWAYS, operand = SINK;
  u32 target = 0;
};

struct Slot {
  u64 address, size;
};

struct Function {
  u32 start = 0;
  std::vector<Slot> parameters, results;
  Register return_to = SINK;  // SINK in a kernel
  u32 most_threads = 1024, static_shared_bytes = 0;
};

struct Program {
  explicit Program(std::string ptx);  // throws Fault
  const std::string source;
  int capability = 0;
  std::vector<Instruction> code;
  std::vector<std::string_view> text;  // of each instruction
  std::map<std::string_view, Function> functions;
  std::map<u64, Register> constants;
  Register registers = FIRST_FREE;
  u32 local_bytes = 0;
  mutable std::vector<u8> variables;  // those in .global and .const
};

using Dimensions = std::array<u32, 3>;

struct Launch {
  std::shared_ptr<const Program> program;
  const Function* kernel;
  Dimensions grid, block;
  u32 dynamic_shared_bytes;
  std::vector<u8> parameters;
  int device;
  bool checks_shared;  // whether a read of unwritten shared memory is a fault, or gives poison
  Region (*find_global)(u64 address, int device);  // an empty region, if there is none
};

void run(const Launch& launch);  // throws Fault

}  // namespace ptx
