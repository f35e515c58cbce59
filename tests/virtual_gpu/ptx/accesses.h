// What the instructions that reach memory have in common.
#pragma once
#include "statement.h"

namespace ptx {

// Parameters and constants keep their generic addresses.
inline Space take_space(Statement& s) {
  static constexpr Space SPACES[] = {Space::generic, Space::global,  Space::shared, Space::shared,
                                     Space::local,   Space::generic, Space::generic};
  return SPACES[1 + s.choose({"global", "shared", "shared::cta", "local", "param", "const"})];
}

struct Address {
  Register base;
  i64 offset;
  Address(const Statement& s, int index) : base(s[index]), offset(s.operand(index).offset) {}
  u64 operator()(Warp& warp, int lane) const { return warp[base][lane] + offset; }
};

}  // namespace ptx
