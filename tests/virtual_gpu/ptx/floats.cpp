// Float arithmetic, in every format. An `.approx` instruction gives the rounded true value.
#include "statement.h"

namespace ptx {
namespace {

// Applies f to each of the one or two values in a register, by way of doubles.
template <int COUNT, class F>
Instruction by_way_of_doubles(Statement& s, Type type, bool flush, F f) {
  const auto flushed = [=](u64 bits) {
    const bool subnormal = type.small && !(bits & type.small->infinity());
    return flush && subnormal ? bits & type.small->sign_bit() : bits;
  };
  return elementwise<COUNT>(s, [=](auto... inputs) {
    u64 result = 0;
    for (int shift = 0; shift < type.bytes() * 8; shift += type.bits)
      result |= flushed(type.encode(f(type.decode(flushed(inputs >> shift), flush)...), flush))
                << shift;
    return result;
  });
}

Instruction clamped(Instruction instruction, const Statement& s, Type type, double most) {
  Statement clamp = s;
  clamp.operands = {s.operand(0), s.operand(0)};
  const auto f = [=](double a) {
    return most == 1 || a == a ? std::fmin(std::fmax(a, 0), most) : a;
  };
  return in_turn(std::move(instruction), by_way_of_doubles<1>(clamp, type, false, f));
}

// `f` takes floats or doubles. In the formats that the host has, it rounds just as a GPU does.
template <int COUNT, class F> Instruction arithmetic(Statement& s, F f) {
  const Type type = s.take_type();
  const bool flush = s.take("ftz");
  const auto natively = [&](auto format) {
    return elementwise<COUNT>(
        s, [=](auto... inputs) { return format.encode(f(format.decode(inputs)...)); });
  };
  Instruction result = type.small        ? by_way_of_doubles<COUNT>(s, type, flush, f)
                       : type.bits == 32 ? rounded(natively(Float32(flush)), s.take_rounding())
                                         : rounded(natively(Float64()), s.take_rounding());
  s.take("rn");
  if (s.take("sat")) return clamped(std::move(result), s, type, 1);
  if (s.take("relu")) return clamped(std::move(result), s, type, INFINITY);
  return result;
}

Instruction function_of_one(Statement& s, double (*f)(double)) {
  const Type type = s.take_type();
  s.take("approx");
  const Rounding rounding = s.take_rounding();
  return rounded(by_way_of_doubles<1>(s, type, s.take("ftz"), f), rounding);
}

Instruction divide_floats(Statement& s) {
  s.choose({"approx", "full"});
  return arithmetic<2>(s, [](auto a, auto b) { return a / b; });
}

Instruction multiply_add(Statement& s) {
  return arithmetic<3>(s, [](auto a, auto b, auto c) { return std::fma(a, b, c); });
}

template <bool LARGER> Instruction extreme_float(Statement& s) {
  const bool keeps_nan = s.take("NaN");
  return arithmetic<2>(s, [=](auto a, auto b) {
    if (a != a || b != b) return (a != a) == keeps_nan ? a : b;
    return (a == b ? std::signbit(a) : a < b) == LARGER ? b : a;
  });
}

Instruction compare_floats(Statement& s) {
  static constexpr int ORDERED[] = {
      EQUAL, LESS | GREATER, LESS, LESS | EQUAL, GREATER, GREATER | EQUAL, LESS | EQUAL | GREATER};
  const int ordered = s.choose({"eq", "ne", "lt", "le", "gt", "ge", "num"});
  const int wanted = ordered >= 0
                         ? ORDERED[ordered]
                         : ~ORDERED[s.require({"neu", "equ", "geu", "gtu", "leu", "ltu", "nan"})];
  const Type type = s.take_type();
  if (type.count > 1) throw Unknown{};
  const bool flush = !type.small && s.take("ftz");
  return comparing(s, [=](u64 first, u64 second) -> u64 {
    const double a = type.decode(first, flush), b = type.decode(second, flush);
    return bool(wanted & (a < b ? LESS : a == b ? EQUAL : a > b ? GREATER : UNORDERED));
  });
}

Instruction test_property(Statement& s) {
  const int property = s.require({"finite", "infinite", "number", "notanumber"});
  const Type type = s.take_type();
  return elementwise<1>(s, [=](u64 bits) -> u64 {
    const double a = type.decode(bits);
    return std::array{std::isfinite(a), std::isinf(a), a == a, a != a}[property];
  });
}

Instruction copy_sign(Statement& s) {
  const u64 sign = u64{1} << (s.take_type().bits - 1);
  return elementwise<2>(s, [=](u64 a, u64 b) { return (a & sign) | (b & ~sign); });
}

}  // namespace

Decoders float_decoders() {
  using S = Statement&;
  return {
      {"add", [](S s) { return arithmetic<2>(s, [](auto a, auto b) { return a + b; }); }},
      {"sub", [](S s) { return arithmetic<2>(s, [](auto a, auto b) { return a - b; }); }},
      {"mul", [](S s) { return arithmetic<2>(s, [](auto a, auto b) { return a * b; }); }},
      {"neg", [](S s) { return arithmetic<1>(s, [](auto a) { return -a; }); }},
      {"abs", [](S s) { return arithmetic<1>(s, [](auto a) { return std::fabs(a); }); }},
      {"rcp", [](S s) { return function_of_one(s, [](double a) { return 1 / a; }); }},
      {"rsqrt", [](S s) { return function_of_one(s, [](double a) { return 1 / std::sqrt(a); }); }},
      {"sqrt", [](S s) { return function_of_one(s, std::sqrt); }},
      {"ex2", [](S s) { return function_of_one(s, std::exp2); }},
      {"lg2", [](S s) { return function_of_one(s, std::log2); }},
      {"sin", [](S s) { return function_of_one(s, std::sin); }},
      {"cos", [](S s) { return function_of_one(s, std::cos); }},
      {"tanh", [](S s) { return function_of_one(s, std::tanh); }},
      {"div", divide_floats},
      {"fma", multiply_add},
      {"mad", multiply_add},
      {"min", extreme_float<false>},
      {"max", extreme_float<true>},
      {"setp", compare_floats},
      {"testp", test_property},
      {"copysign", copy_sign},
  };
}

}  // namespace ptx
