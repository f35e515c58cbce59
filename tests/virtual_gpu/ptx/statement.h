// One instruction as it is written, and the tools with which a decoder turns it into an action.
//
// To add an instruction, write a decoder in the file of its family and list it at that file's end.
// A decoder must take every modifier: one that is left over makes the instruction unknown.
#pragma once
#include <algorithm>
#include <cfenv>

#include "warp.h"

namespace ptx {

struct Unknown {};  // thrown by a decoder

struct Operand {
  std::vector<Register> registers;  // several in {a, b}, (a, b) and a|b
  bool negated = false, is_predicate = false, is_kernel_parameter = false;
  i64 offset = 0;                // in [a + offset]
  std::string_view name = {};    // of a label or a function
  std::vector<u32> places = {};  // where the label is, or each label of a table
};

struct Statement {
  Program* program;
  const Function* within;
  u32 at;
  std::string_view opcode;
  std::vector<std::string_view> modifiers = {};
  std::vector<Operand> operands = {};

  bool take(std::string_view modifier) { return choose({modifier}) == 0; }

  // The index of the one of these that is there, or -1.
  int choose(std::initializer_list<std::string_view> options) {
    for (auto modifier = modifiers.begin(); modifier != modifiers.end(); ++modifier)
      if (auto found = std::find(options.begin(), options.end(), *modifier); found != options.end())
        return modifiers.erase(modifier), found - options.begin();
    return -1;
  }

  int require(std::initializer_list<std::string_view> options) {
    const int index = choose(options);
    return index < 0 ? throw Unknown{} : index;
  }

  Type take_type() {
    for (std::string_view modifier : modifiers)
      if (const auto type = type_named(modifier)) return take(modifier), *type;
    throw Unknown{};
  }

  bool is_float() const {
    const auto type = modifiers.empty() ? std::nullopt : type_named(modifiers.back());
    return type && type->is_float();
  }

  Rounding take_rounding() {
    return Rounding{std::max(choose({"rn", "rna", "rz", "rm", "rp"}), 0)};
  }

  const Operand& operand(size_t index) const {
    return index < operands.size() ? operands[index] : throw Unknown{};
  }

  const std::vector<Register>& list(size_t index, size_t length) const {
    const Operand& found = operand(index);
    return found.registers.size() == length && !found.negated ? found.registers : throw Unknown{};
  }

  Register operator[](size_t index) const { return list(index, 1)[0]; }

  // The value of a register that stands for a constant.
  u64 constant(Register index) const {
    for (auto [value, holder] : program->constants)
      if (holder == index) return value;
    throw Unknown{};
  }
};

using Decoder = Instruction (*)(Statement&);
using Decoders = std::map<std::string_view, Decoder>;
Decoders integer_decoders(), float_decoders(), conversion_decoders(), memory_decoders(),
    control_decoders(), collective_decoders(), tensor_decoders();

// An instruction that calls f(warp, lanes).
template <class F>
Instruction acting(F f, Instruction::Flow flow = Instruction::plain, Register operand = SINK) {
  struct Closure : Action {
    F f;
    explicit Closure(F f) : f(std::move(f)) {}
    void run(Warp& warp, Mask lanes) const override { f(warp, lanes); }
  };
  return {.action = ActionPointer(new Closure(std::move(f))), .flow = flow, .operand = operand};
}

// Sets `result` to f(inputs...) in each lane.
template <class F, class... Inputs> Instruction mapping(F f, Register result, Inputs... inputs) {
  return acting([=](Warp& warp, Mask lanes) {
    Lanes* const registers = warp.registers.data();
    Lanes found;  // for idle lanes too, which lets the host use its vectors
    for (int lane = 0; lane < LANES; ++lane) found[lane] = f(registers[inputs][lane]...);
    if (lanes == ALL) registers[result] = found;
    else for_lanes(lanes, [&](int lane) { registers[result][lane] = found[lane]; });
  });
}

// Sets the first operand to f of the COUNT others.
template <size_t COUNT, class F> Instruction elementwise(const Statement& s, F f) {
  if (s.operands.size() != COUNT + 1) throw Unknown{};
  return [&]<size_t... I>(std::index_sequence<I...>) {
    return mapping(f, s[0], s[I + 1]...);
  }(std::make_index_sequence<COUNT>());
}

inline Instruction in_turn(Instruction first, Instruction second) {
  return acting([a = std::move(first.action), b = std::move(second.action)](
                    Warp& warp, Mask lanes) { a->run(warp, lanes), b->run(warp, lanes); });
}

// The instruction, with the host's floats rounding in the given way.
inline Instruction rounded(Instruction instruction, Rounding rounding) {
  if (rounding == Rounding::nearest) return instruction;
  if (rounding == Rounding::nearest_away) throw Unknown{};
  const int mode = rounding == Rounding::zero   ? FE_TOWARDZERO
                   : rounding == Rounding::down ? FE_DOWNWARD
                                                : FE_UPWARD;
  return acting([mode, action = std::move(instruction.action)](Warp& warp, Mask lanes) {
    std::fesetround(mode);
    action->run(warp, lanes);
    std::fesetround(FE_TONEAREST);
  });
}

// Ends a `setp`, given the instruction that compares into SINK: `p|q` and `.and c` may follow.
inline Instruction combined(Statement& s, Instruction comparison) {
  const int how = s.choose({"and", "or", "xor"});
  const std::vector<Register> results = s.operand(0).registers;
  const Operand other = how < 0 ? Operand{{ALWAYS}} : s.operand(3);
  return in_turn(std::move(comparison), acting([=](Warp& warp, Mask lanes) {
                   for_lanes(lanes, [&](int lane) {
                     const u64 holds = warp[SINK][lane],
                               c = warp[other.registers[0]][lane] ^ other.negated;
                     for (size_t i = 0; i < results.size(); ++i)
                       warp[results[i]][lane] = how == 1   ? (holds ^ i) | c
                                                : how == 2 ? holds ^ i ^ c
                                                           : (holds ^ i) & c;
                   });
                 }));
}

// A `setp` whose test is f(a, b).
template <class F> Instruction comparing(Statement& s, F f) {
  const bool simple = s.operands.size() == 3 && s.operand(0).registers.size() == 1;
  Instruction comparison = mapping(f, simple ? s[0] : SINK, s[1], s[2]);
  return simple ? std::move(comparison) : combined(s, std::move(comparison));
}

// The outcomes of a comparison for which a test holds.
enum Outcome { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };

}  // namespace ptx
