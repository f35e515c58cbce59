// Instructions on integers, bits and predicates.
#include "statement.h"

namespace ptx {
namespace {

// For an operation whose low bits depend on its operands' low bits alone.
template <int COUNT, class F> Instruction wrapping(Statement& s, F f) {
  s.take_type();
  return elementwise<COUNT>(s, f);
}

template <bool ADDS> Instruction multiply(Statement& s) {
  const Type type = s.take_type();
  const Integer in = type.integer();
  const auto plus = [&](auto product) {
    if constexpr (!ADDS) return elementwise<2>(s, product);
    else return elementwise<3>(s, [=](u64 a, u64 b, u64 c) { return product(a, b) + c; });
  };
  if (s.require({"hi", "lo", "wide"}))
    return plus([=](u64 a, u64 b) { return in.extend(a) * in.extend(b); });
  const auto wide = [=](u64 a) {
    return in.sign ? __int128(i64(in.extend(a))) : __int128(in.extend(a));
  };
  return plus([=](u64 a, u64 b) {
    return u64(static_cast<unsigned __int128>(wide(a)) * wide(b) >> type.bits);
  });
}

template <bool REMAINDER> Instruction divide(Statement& s) {
  const Integer in = s.take_type().integer();
  return elementwise<2>(s, [=](u64 a, u64 b) -> u64 {
    a = in.extend(a), b = in.extend(b);
    if (!b) return POISON;
    if (!in.sign) return REMAINDER ? a % b : a / b;
    if (i64(b) == -1) return REMAINDER ? 0 : -a;  // the host traps on the least integer
    return REMAINDER ? i64(a) % i64(b) : i64(a) / i64(b);
  });
}

template <bool LARGER> Instruction extreme(Statement& s) {
  const bool rectifies = s.take("relu");
  const Integer in = s.take_type().integer();
  return elementwise<2>(s, [=](u64 a, u64 b) -> u64 {
    const u64 found = (in.rank(a) < in.rank(b)) == LARGER ? b : a;
    return rectifies && found & in.sign ? 0 : found;
  });
}

Instruction absolute(Statement& s) {
  const Integer in = s.take_type().integer();
  return elementwise<1>(s, [=](u64 a) { return a & in.sign ? -a : a; });
}

Instruction shift_right(Statement& s) {
  const Integer in = s.take_type().integer();
  return elementwise<2>(s, [=](u64 a, u64 by) {
    const u64 fill = a & in.sign ? ~u64{0} : 0;
    return (u32(by) < 64 ? (in.extend(a) ^ fill) >> (by & 63) : 0) ^ fill;
  });
}

Instruction funnel_shift(Statement& s) {
  const bool left = s.require({"r", "l"}), clamps = s.require({"wrap", "clamp"});
  return wrapping<3>(s, [=](u64 low, u64 high, u64 by) {
    const u64 both = high << 32 | u32(low), count = clamps ? std::min(u32(by), 32u) : by & 31;
    return left ? both << count >> 32 : both >> count;
  });
}

Instruction extract_field(Statement& s) {
  const Type type = s.take_type();
  return elementwise<3>(s, [=](u64 a, u64 start, u64 length) -> u64 {
    if (!u8(length)) return 0;
    const u64 value = type.integer().extend(a), fill = type.is_signed() ? i64(value) >> 63 : 0;
    const u64 shifted = (u8(start) < 64 ? (value ^ fill) >> u8(start) : 0) ^ fill;
    return Integer(std::min<int>(u8(length), 64), type.is_signed()).extend(shifted);
  });
}

u64 insert_field(u64 field, u64 base, u64 start, u64 length) {
  if (u8(start) >= 64) return base;
  const u64 mask = low_bits(u8(length)) << u8(start);
  return (base & ~mask) | (field << u8(start) & mask);
}

u64 permute_bytes(u64 a, u64 b, u64 choices) {
  const u64 both = b << 32 | u32(a);
  u64 result = 0;
  for (int i = 0; i < 4; ++i, choices >>= 4) {
    const u64 byte = both >> 8 * (choices & 7) & 0xff;
    result |= (choices & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return result;
}

u64 look_up_logic(u64 a, u64 b, u64 c, u64 table) {
  u64 result = 0;
  for (int row = 0; row < 8; ++row)
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

// f(value, width), of a value with no junk above its width.
template <class F> Instruction counting_bits(Statement& s, F f) {
  const Type type = s.take_type();
  if (type.is_signed()) throw Unknown{};
  return elementwise<1>(s, [=](u64 a) -> u64 { return f(a & low_bits(type.bits), type.bits); });
}

u64 reverse_bits(u64 value, int width) {
  u64 result = 0;
  for (int i = 0; i < width; ++i) result = result << 1 | (value >> i & 1);
  return result;
}

Instruction find_top_bit(Statement& s) {
  const bool from_top = s.take("shiftamt");
  return counting_bits(s, [=](u64 a, int width) {
    const int place = int(std::bit_width(a)) - 1;
    return a && from_top ? width - 1 - place : place;
  });
}

Instruction compare_integers(Statement& s) {
  static constexpr u64 OUTCOMES[] = {EQUAL,           LESS | GREATER, LESS,    LESS,
                                     LESS | EQUAL,    LESS | EQUAL,   GREATER, GREATER,
                                     GREATER | EQUAL, GREATER | EQUAL};
  const u64 wanted =
      OUTCOMES[s.require({"eq", "ne", "lt", "lo", "le", "ls", "gt", "hi", "ge", "hs"})];
  const Integer in = s.take_type().integer();
  return comparing(s, [=](u64 a, u64 b) {
    a = in.rank(a), b = in.rank(b);
    return (a < b ? wanted : a == b ? wanted >> 1 : wanted >> 2) & 1;
  });
}

// Two 16-bit numbers times two bytes, plus c. NVRTC uses it for small offsets.
Instruction dot_product_of_two(Statement& s) {
  const int from = 16 * s.require({"lo", "hi"});
  s.require({"u32"}), s.require({"u32"});
  return elementwise<3>(s, [=](u64 a, u64 b, u64 c) -> u64 {
    return (a & 0xffff) * u8(b >> from) + (a >> 16 & 0xffff) * u8(b >> (from + 8)) + c;
  });
}

// It also packs and unpacks: `mov.b32 {low, high}, whole`.
Instruction move(Statement& s) {
  const int bits = s.take_type().bytes() * 8;
  const bool packs = s.operand(1).registers.size() > 1;
  const std::vector<Register> parts = s.operand(packs).registers;
  if (parts.size() == 1) return elementwise<1>(s, [](u64 a) { return a; });
  const Register whole = s[!packs];
  const int width = bits / parts.size();
  return acting([=](Warp& warp, Mask lanes) {
    for_lanes(lanes, [&](int lane) {
      u64 value = packs ? 0 : warp[whole][lane];
      for (size_t i = 0; i < parts.size(); ++i)
        if (packs) value |= (warp[parts[i]][lane] & low_bits(width)) << i * width;
        else warp[parts[i]][lane] = value >> i * width;
      if (packs) warp[whole][lane] = value;
    });
  });
}

}  // namespace

Decoders integer_decoders() {
  using S = Statement&;
  return {
      {"add", [](S s) { return wrapping<2>(s, [](u64 a, u64 b) { return a + b; }); }},
      {"sub", [](S s) { return wrapping<2>(s, [](u64 a, u64 b) { return a - b; }); }},
      {"neg", [](S s) { return wrapping<1>(s, [](u64 a) { return -a; }); }},
      {"and", [](S s) { return wrapping<2>(s, [](u64 a, u64 b) { return a & b; }); }},
      {"or", [](S s) { return wrapping<2>(s, [](u64 a, u64 b) { return a | b; }); }},
      {"xor", [](S s) { return wrapping<2>(s, [](u64 a, u64 b) { return a ^ b; }); }},
      {"not", [](S s) { return wrapping<1>(s, [](u64 a) { return ~a; }); }},
      {"shl",
       [](S s) {
         return wrapping<2>(s, [](u64 a, u64 by) { return u32(by) < 64 ? a << (by & 63) : 0; });
       }},
      {"selp",
       [](S s) { return wrapping<3>(s, [](u64 a, u64 b, u64 p) { return p & 1 ? a : b; }); }},
      {"bfi", [](S s) { return wrapping<4>(s, insert_field); }},
      {"prmt", [](S s) { return wrapping<3>(s, permute_bytes); }},
      {"lop3", [](S s) { return wrapping<4>(s, look_up_logic); }},
      {"popc", [](S s) { return counting_bits(s, [](u64 a, int) { return std::popcount(a); }); }},
      {"clz",
       [](S s) { return counting_bits(s, [](u64 a, int n) { return n - std::bit_width(a); }); }},
      {"brev", [](S s) { return counting_bits(s, reverse_bits); }},
      {"bfind", find_top_bit},
      {"mul", multiply<false>},
      {"mad", multiply<true>},
      {"dp2a", dot_product_of_two},
      {"div", divide<false>},
      {"rem", divide<true>},
      {"min", extreme<false>},
      {"max", extreme<true>},
      {"abs", absolute},
      {"shr", shift_right},
      {"shf", funnel_shift},
      {"bfe", extract_field},
      {"setp", compare_integers},
      {"mov", move},
  };
}

}  // namespace ptx
