// Floating-point instructions: single, double, pairs of halves, and conversions.
#pragma once
#include <cfenv>

#include "instruction.h"

// float16 or bfloat16.
struct HalfFormat {
  bool brain;

  float widen(u32 bits) const {
    return brain ? as_float(bits << 16) : float(cast_bits<_Float16>(uint16_t(bits)));
  }
  u32 narrow(float value) const {
    if (value != value) return 0x7fff;
    if (!brain) return cast_bits<uint16_t>(_Float16(value));
    return (as_word(value) + 0x7fff + (as_word(value) >> 16 & 1)) >> 16;
  }
};

// What .FTZ does to an instruction's inputs and result.
struct Flush {
  float least;

  explicit Flush(Instruction& in) : least(in.take("FTZ") ? 0x1p-126f : 0) {}
  float operator()(float v) const {
    return as_float(as_word(v) & (std::fabs(v) < least ? 1u << 31 : ALL));
  }
};

// Runs the action under the instruction's rounding mode.
inline Action rounded(Instruction& in, Action action) {
  const Text mode = in.take_one({"RZ", "RM", "RP"});
  if (mode.empty()) return action;
  const int direction = mode == "RZ" ? FE_TOWARDZERO : mode == "RM" ? FE_DOWNWARD : FE_UPWARD;
  return [=](Warp& warp, Mask mask) {
    std::fesetround(direction);
    action(warp, mask);
    std::fesetround(FE_TONEAREST);
  };
}

template <class F, class... Sources>
Action arithmetic(Instruction& in, F formula, Sources... sources) {
  const Flush flush(in);
  const int reg = in.reg(0);
  const auto flushed = [=](auto... values) { return flush(formula(flush(values)...)); };
  const Action action = rounded(in, assign(reg, flushed, sources...));
  if (!in.take("SAT")) return action;
  const auto saturate = [](float v) { return v > 0 ? std::min(v, 1.f) : 0; };
  return [=, clamp = assign(reg, saturate, Source<float>{reg})](Warp& warp, Mask mask) {
    action(warp, mask);
    clamp(warp, mask);
  };
}

inline float extreme(float a, float b, bool least, bool keeps_nan) {
  if (keeps_nan && (a != a || b != b)) return NAN;
  return a != a ? b : b != b ? a : (a < b) == least ? a : b;
}

inline Action special_function(Instruction& in) {
  const Text kind = in.take_one({"EX2", "LG2", "RCP", "RSQ", "SQRT"});
  float (*function)(float) = nullptr;
  if (kind == "EX2") function = exp2f;
  if (kind == "LG2") function = log2f;
  if (kind == "RCP") function = [](float v) { return 1 / v; };
  if (kind == "RSQ") function = [](float v) { return 1 / sqrtf(v); };
  if (kind == "SQRT") function = sqrtf;
  in.modifiers.push_back("FTZ");  // the unit knows no subnormals
  return arithmetic(in, function, in.real(1));
}

inline double (*to_whole(Instruction& in))(double) {
  const Text mode = in.take_one({"TRUNC", "FLOOR", "CEIL"});
  if (mode == "TRUNC") return trunc;
  if (mode == "FLOOR") return floor;
  if (mode == "CEIL") return ceil;
  return nearbyint;
}

inline Action float_to_integer(Instruction& in) {
  const Text type = in.take_one({"U32", "U64", "S64"});
  const auto whole = to_whole(in);
  in.ignore({"FTZ", "NTZ"});
  const auto convert = [&](auto zero) {
    using Limits = std::numeric_limits<decltype(zero)>;
    return assign(
        in.reg(0),
        [=](float v) -> decltype(zero) {
          return v != v ? 0 : std::clamp<long double>(whole(v), Limits::min(), Limits::max());
        },
        in.real(1));
  };
  return type == "U32"   ? convert(u32())
         : type == "U64" ? convert(u64())
         : type == "S64" ? convert(i64())
                         : convert(i32());
}

inline Action integer_to_float(Instruction& in) {
  const Text type = in.take_one({"U8", "S8", "U16", "S16", "U32", "S32", "U64", "S64"});
  const int bits = type.empty() ? 32 : std::atoi(&type[1]);
  const bool is_unsigned = starts(type, "U");
  if (in.text(1).find('.') != Text::npos) fail("a part of a register");
  in.ignore({"F32"});
  const auto convert = [=](u64 v) {
    return is_unsigned ? float(v << (64 - bits) >> (64 - bits))
                       : float(i64(v << (64 - bits)) >> (64 - bits));
  };
  return rounded(in,
                 assign(in.reg(0), convert, bits == 64 ? in.wide(1) : Pair<u64>{in.word(1), {}}));
}

inline Action float_to_float(Instruction& in) {
  const Text to = in.take_one({"F16", "BF16", "TF32", "F32", "F64"}),
             from = in.take_one({"F32", "F64"});
  const HalfFormat format{to == "BF16"};
  const int reg = in.reg(0);
  in.ignore({"FTZ"});
  if (from == "F64" && to == "F32")
    return assign(reg, [](double v) { return float(v); }, in.real64(1));
  if (from != "F32") fail("unknown conversion");
  if (to == "F64") return assign(reg, [](float v) { return double(v); }, in.real(1));
  if (to == "TF32" && in.take("PACK_B"))
    return assign(
        reg,
        [](float v) {
          return v != v ? 0x7fffe000 : (as_word(v) + 0xfff + (as_word(v) >> 13 & 1)) & ~0x1fffu;
        },
        in.real(1));
  if (!in.take("PACK_AB"))
    return assign(reg, [=](float v) { return format.narrow(v); }, in.real(1));
  const auto pack = [=](float high, float low) {
    return format.narrow(high) << 16 | format.narrow(low);
  };
  return assign(reg, pack, in.real(1), in.real(2));
}

// Two halves in a register, in the order that its suffix says, such as R4.H0_H0.
struct Halves {
  Word word;
  HalfFormat format;
  int shifts[2] = {0, 16};

  // A constant is listed as two numbers, the high half first; this leaves one operand of them.
  Halves(Instruction& in, int i, HalfFormat format) : format(format) {
    const Text text = in.text(i);
    if (is_number(text)) {
      word.flip =
          format.narrow(parse_number(text)) << 16 | format.narrow(parse_number(in.text(i + 1)));
      in.operands.erase(in.operands.begin() + i);
      return;
    }
    word = in.signed_word(i, 0, 0x80008000);
    if (text.find(".H0_H0") != Text::npos) shifts[1] = 0;
    else if (text.find(".H1_H1") != Text::npos) shifts[0] = 16;
    else if (text.find('.') != Text::npos) fail("unknown order of halves");
  }

  std::array<std::array<float, 2>, WARP> in(const Warp& warp) const {
    return per_lane(
        [&](u32 v) {
          return std::array{format.widen(v >> shifts[0]), format.widen(v >> shifts[1])};
        },
        word.in(warp));
  }
};

inline Action half_instruction(Instruction& in) {
  const HalfFormat format{in.take("BF16_V2")};
  in.ignore({"MMA"});
  const int first = in.name == "HSETP2" ? 2 : 1;
  const Halves a(in, first, format), b(in, first + 1, format);
  const auto both = [&](auto formula, auto... sources) {
    return assign(
        in.reg(0),
        [=](auto... pairs) {
          return format.narrow(formula(pairs[0]...)) | format.narrow(formula(pairs[1]...)) << 16;
        },
        sources...);
  };
  if (in.name == "HADD2" && in.take("F32"))
    return assign(in.reg(0), [](auto a, auto b) { return a[0] + b[0]; }, a, b);
  if (in.name == "HADD2") return both([](float a, float b) { return a + b; }, a, b);
  if (in.name == "HMUL2") return both([](float a, float b) { return a * b; }, a, b);
  if (in.name == "HFMA2")
    return both([](float a, float b, float c) { return fmaf(a, b, c); }, a, b,
                Halves(in, 3, format));
  if (in.name == "HMNMX2") {
    const bool least = in.text(3) == "PT", keeps_nan = in.take("NAN");
    if (!least && in.text(3) != "!PT") fail("a choice that varies");
    return both([=](float a, float b) { return extreme(a, b, least, keeps_nan); }, a, b);
  }
  const Comparison holds(in);
  const Join join(in, -1);
  if (in.name == "HSET2") {
    const u32 yes = in.take("BF") ? format.narrow(1) : 0xffff;
    if (join.kind != 'A') fail("unknown join");
    return assign(
        in.reg(0),
        [=](auto a, auto b, u32 also) {
          return also * (holds(a[0], b[0]) * yes | holds(a[1], b[1]) * yes << 16);
        },
        a, b, join.other);
  }
  const bool together = in.take("H_AND");
  return [=, p = in.predicate(0).number, q = in.predicate(1).number](Warp& warp, Mask mask) {
    const auto half = [&](int h) {
      return lanes_where([&](auto a, auto b) { return holds(a[h], b[h]); }, a.in(warp), b.in(warp));
    };
    const Mask low = half(0), high = half(1), second = join(warp, together ? ~(low & high) : high);
    warp.set(p, join(warp, together ? low & high : low), mask);
    warp.set(q, second, mask);
  };
}

inline Action decode_float(Instruction& in) {
  const Text& name = in.name;
  const auto add = [](auto a, auto b) { return a + b; };
  const auto fused = [](auto a, auto b, auto c) { return std::fma(a, b, c); };
  if (name == "FADD") return arithmetic(in, add, in.real(1), in.real(2));
  if (name == "FFMA") return arithmetic(in, fused, in.real(1), in.real(2), in.real(3));
  if (name == "FMUL") {
    const Text by = in.take_one({"D2", "D4", "D8", "M2", "M4", "M8"});
    const float scale = by.empty() ? 1 : by[0] == 'M' ? by[1] - '0' : 1.f / (by[1] - '0');
    return arithmetic(in, [=](float a, float b) { return a * scale * b; }, in.real(1), in.real(2));
  }
  if (name == "MUFU") return special_function(in);
  if (name == "FRND")
    return arithmetic(in, [whole = to_whole(in)](float v) { return float(whole(v)); }, in.real(1));
  if (name == "FSEL") {
    in.ignore({"FTZ"});
    const auto select = [](float a, float b, u32 first) { return first ? a : b; };
    return assign(in.reg(0), select, in.real(1), in.real(2), in.predicate(3));
  }
  if (name == "FMNMX") {
    const auto choose = [flush = Flush(in), keeps_nan = in.take("NAN")](float a, float b,
                                                                        u32 least) {
      return flush(extreme(a, b, least, keeps_nan));
    };
    return assign(in.reg(0), choose, in.real(1), in.real(2), in.predicate(3));
  }
  if (name == "FSETP" || name == "FSET") {
    const auto test = [holds = Comparison(in), flush = Flush(in)](float a, float b) {
      return holds(flush(a), flush(b));
    };
    if (name == "FSETP") return set_predicates(in, test, in.real(2), in.real(3));
    if (!in.take("BF") || !in.take("AND")) fail("unknown form");
    const auto number = [=](float a, float b, u32 also) { return float(also && test(a, b)); };
    return assign(in.reg(0), number, in.real(1), in.real(2), in.predicate(3));
  }
  if (name == "FCHK")  // whether a division must take its slow path
    return [p = in.predicate(0).number, a = in.real(1), b = in.real(2)](Warp& warp, Mask mask) {
      const auto tame = [](float v) { return std::fabs(v) > 0x1p-60f && std::fabs(v) < 0x1p60f; };
      const auto slow = [&](float a, float b) { return !tame(a) || !tame(b); };
      warp.set(p, lanes_where(slow, a.in(warp), b.in(warp)), mask);
    };
  if (name == "DADD") return assign(in.reg(0), add, in.real64(1), in.real64(2));
  if (name == "DMUL")
    return assign(in.reg(0), std::multiplies<double>(), in.real64(1), in.real64(2));
  if (name == "DFMA") return assign(in.reg(0), fused, in.real64(1), in.real64(2), in.real64(3));
  if (name == "DSETP") return set_predicates(in, Comparison(in), in.real64(2), in.real64(3));
  if (name == "F2I") return float_to_integer(in);
  if (name == "I2F" || name == "I2FP") return integer_to_float(in);
  if (name == "F2F" || name == "F2FP") return float_to_float(in);
  for (const char* half : {"HADD2", "HMUL2", "HFMA2", "HMNMX2", "HSET2", "HSETP2"})
    if (name == half) return half_instruction(in);
  return nullptr;
}
