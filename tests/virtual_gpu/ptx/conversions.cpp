// `cvt`, between every two kinds of number.
#include "statement.h"

namespace ptx {
namespace {

Instruction between_integers(Statement& s, Integer to, Integer from) {
  return elementwise<1>(s, [=](u64 a) { return to.extend(from.extend(a)); });
}

Instruction integer_to_float(Statement& s, Type to, Integer from) {
  const Rounding rounding = s.take_rounding();
  const auto value = [=](u64 a, auto zero) {
    using Float = decltype(zero);
    return from.sign ? Float(i64(from.extend(a))) : Float(from.extend(a));
  };
  if (to.small)
    return elementwise<1>(s, [=](u64 a) { return to.small->encode(value(a, 0.0), rounding); });
  const auto convert = [=](u64 a) {
    return to.encode(to.bits == 32 ? value(a, 0.0f) : value(a, 0.0));
  };
  return rounded(elementwise<1>(s, convert), rounding);
}

std::optional<Rounding> take_whole_rounding(Statement& s) {
  const int index = s.choose({"rni", "", "rzi", "rmi", "rpi"});
  return index < 0 ? std::nullopt : std::optional(Rounding{index});
}

// It saturates. NaN gives zero, but from a double or into 64 bits, the top bit alone.
Instruction float_to_integer(Statement& s, Type to, Type from, bool flush) {
  const auto rounding = take_whole_rounding(s);
  if (!rounding) throw Unknown{};
  s.take("sat");
  const Integer out = to.integer();
  const double beyond = std::ldexp(1.0, to.bits - to.is_signed());
  return elementwise<1>(s, [=](u64 a) -> u64 {
    const double whole = round_to_whole(from.decode(a, flush), *rounding);
    if (whole != whole)
      return from.bits == 64 || to.bits == 64 ? out.extend(u64{1} << (to.bits - 1)) : 0;
    if (whole >= beyond) return out.mask ^ out.sign;
    if (whole <= (out.sign ? -beyond : 0)) return out.extend(out.sign);
    return out.sign ? u64(i64(whole)) : u64(whole);
  });
}

Instruction between_floats(Statement& s, Type to, Type from, bool flush) {
  const auto whole = take_whole_rounding(s);
  const Rounding rounding = s.take_rounding();
  const bool saturates = s.take("sat"), rectifies = s.take("relu");
  const auto convert = [=](u64 a) {
    double value = from.decode(a, flush);
    if (whole) value = round_to_whole(value, *whole);
    if (saturates) value = value > 0 ? std::min(value, 1.0) : 0;
    if (rectifies && value < 0) value = 0;
    return to.small ? to.small->encode(value, rounding) : to.encode(value, flush);
  };
  if (to.count == 2)
    return elementwise<2>(s, [=](u64 high, u64 low) { return convert(high) << 16 | convert(low); });
  return rounded(elementwise<1>(s, convert), to.small ? Rounding::nearest : rounding);
}

Instruction convert(Statement& s) {
  const Type to = s.take_type(), from = s.take_type();
  if (!from.is_float())
    return to.is_float() ? integer_to_float(s, to, from.integer())
                         : between_integers(s, to.integer(), from.integer());
  const bool flush = s.take("ftz");
  return to.is_float() ? between_floats(s, to, from, flush) : float_to_integer(s, to, from, flush);
}

}  // namespace

Decoders conversion_decoders() { return {{"cvt", convert}}; }

}  // namespace ptx
