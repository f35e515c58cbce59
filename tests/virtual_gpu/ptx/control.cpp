// Branches, calls and barriers. A function has one set of registers, so it cannot recur.
#include <cstring>

#include "statement.h"

namespace ptx {
namespace {

Instruction branch(Statement& s) {
  s.take("uni");
  if (s.operand(0).places.size() != 1) throw Unknown{};
  return {.action = nullptr, .flow = Instruction::branch, .target = s.operand(0).places[0]};
}

Instruction branch_by_index(Statement& s) {
  s.require({"idx"}), s.take("uni");
  const auto choose = [index = s[0], places = s.operand(1).places](Warp& warp, Mask lanes) {
    for_lanes(lanes, [&](int lane) {
      const u32 chosen = warp[index][lane];
      if (chosen >= places.size()) throw Fault{Fault::failed, "a branch beyond its table"};
      warp[SINK][lane] = places[chosen];
    });
  };
  return acting(choose, Instruction::jump, SINK);
}

// Copies between the caller's `.param` variables and the callee's. Both are in local memory.
Instruction pass(const Statement& s, const Operand& passed, std::vector<Slot> slots, bool inwards) {
  if (passed.registers.size() != slots.size()) throw Unknown{};
  return acting([=, stride = &s.program->local_bytes](Warp& warp, Mask lanes) {
    for_lanes(lanes, [&](int lane) {
      u8* const frame = warp.local.data.data() + lane * *stride;
      for (size_t i = 0; i < slots.size(); ++i) {
        u8 *outer = frame + u32(warp[passed.registers[i]][lane]),
           *inner = frame + u32(slots[i].address);
        std::memcpy(inwards ? inner : outer, inwards ? outer : inner, slots[i].size);
      }
    });
  });
}

// call (results), name, (arguments); either list may be missing.
struct Call {
  const Function* callee;
  Operand results, arguments;
  explicit Call(Statement& s) {
    s.take("uni");
    const size_t named = s.operand(0).name.empty();
    const auto found = s.program->functions.find(s.operand(named).name);
    callee = found != s.program->functions.end() ? &found->second : throw Unknown{};
    if (named) results = s.operand(0);
    if (s.operands.size() > named + 1) arguments = s.operand(named + 1);
  }
};

Instruction call(Statement& s) {
  const Call call(s);
  const auto link = [callee = call.callee, next = s.at + 1](Warp& warp, Mask lanes) {
    for_lanes(lanes, [&](int lane) {
      warp[callee->return_to][lane] = next, warp[SINK][lane] = callee->start;
    });
  };
  Instruction result =
      in_turn(pass(s, call.arguments, call.callee->parameters, true), acting(link));
  result.flow = Instruction::jump;
  return result;
}

// The parser puts one of these after each call.
Instruction after_call(Statement& s) {
  const Call call(s);
  return pass(s, call.results, call.callee->results, false);
}

Instruction leave(Statement&) { return {.action = nullptr, .flow = Instruction::exit}; }

Instruction return_from(Statement& s) {
  s.take("uni");
  if (s.within->return_to == SINK) return leave(s);
  return acting([](Warp&, Mask) {}, Instruction::jump, s.within->return_to);
}

Instruction trap(Statement&) {
  return acting([](Warp&, Mask) { throw Fault{Fault::failed, "a trap"}; });
}

// Only barriers of the whole block: one with a count of threads is unknown.
Instruction barrier(Statement& s) {
  s.take("cta"), s.take("aligned");
  if (s.take("warp") && s.take("sync"))
    return acting([](Warp&, Mask) {}, Instruction::collective, s[0]);
  if (s.take("sync") && s.operands.size() == 1)
    return {.action = nullptr, .flow = Instruction::barrier};
  s.require({"red"}), s.take_type();
  const int how = s.require({"popc", "and", "or"});
  if (s.operands.size() != 3) throw Unknown{};
  const auto tell = [how, result = s[0]](Warp& warp, Mask lanes) {
    const u32 votes = warp.block.votes;
    const u32 outcome = how == 0 ? votes : how == 1 ? votes == warp.block.threads : votes > 0;
    for_lanes(lanes, [&](int lane) { warp[result][lane] = outcome; });
  };
  return acting(tell, Instruction::barrier, s[2]);
}

}  // namespace

Decoders control_decoders() {
  return {
      {"bra", branch},      {"brx", branch_by_index}, {"call", call}, {"after call", after_call},
      {"ret", return_from}, {"exit", leave},          {"trap", trap}, {"bar", barrier},
      {"barrier", barrier},
  };
}

}  // namespace ptx
