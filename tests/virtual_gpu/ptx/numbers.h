// PTX's types, and their values as the bits of a 64-bit register.
#pragma once
#include <bit>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string_view>

namespace ptx {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

constexpr u64 low_bits(int count) { return count >= 64 ? ~u64{0} : (u64{1} << count) - 1; }

// A register's bits above its type's width are junk, so whoever needs them extends first.
struct Integer {
  u64 mask, sign;
  Integer(int bits, bool is_signed) : mask(low_bits(bits)), sign(u64{is_signed} << (bits - 1)) {}
  u64 rank(u64 value) const { return (value & mask) ^ sign; }  // orders as the values do
  u64 extend(u64 value) const { return rank(value) - sign; }
};

enum class Rounding { nearest, nearest_away, zero, down, up };

inline double round_to_whole(double value, Rounding rounding) {
  switch (rounding) {
    case Rounding::nearest_away: return std::round(value);
    case Rounding::zero: return std::trunc(value);
    case Rounding::down: return std::floor(value);
    case Rounding::up: return std::ceil(value);
    default: return std::nearbyint(value);
  }
}

// A float format that the host lacks. `padding` is the unused bits below a TF32's mantissa.
struct SmallFloat {
  int exponent_bits, mantissa_bits, padding;

  int bias() const { return low_bits(exponent_bits - 1); }
  u64 infinity() const { return low_bits(exponent_bits) << mantissa_bits; }
  u64 sign_bit() const { return u64{1} << (exponent_bits + mantissa_bits); }
  static double power_of_two(int power) { return std::bit_cast<double>(u64(1023 + power) << 52); }

  double decode(u64 bits) const {
    bits >>= padding;
    const u64 magnitude = bits & (sign_bit() - 1);
    const int exponent = std::max<int>(magnitude >> mantissa_bits, 1);
    const i64 digits = magnitude - (u64(exponent - 1) << mantissa_bits);
    double value = digits * power_of_two(exponent - bias() - mantissa_bits);
    if (magnitude >= infinity()) value = magnitude > infinity() ? NAN : INFINITY;
    return bits & sign_bit() ? -value : value;
  }

  u64 encode(double value, Rounding rounding = Rounding::nearest) const {
    if (value != value) return (sign_bit() - 1) << padding;
    const bool negative = std::signbit(value);
    u64 magnitude = infinity();
    if (std::isfinite(value)) {
      const int power = std::max(int(std::bit_cast<u64>(value) >> 52 & 0x7ff) - 1023, 1 - bias());
      const double digits = round_to_whole(value * power_of_two(mantissa_bits - power), rounding);
      const bool inwards =
          rounding == Rounding::zero || rounding == (negative ? Rounding::up : Rounding::down);
      magnitude = (u64(power + bias() - 1) << mantissa_bits) + i64(std::fabs(digits));
      magnitude = std::min(magnitude, infinity() - inwards);
    }
    return (magnitude | (negative ? sign_bit() : 0)) << padding;
  }
};

inline constexpr SmallFloat F16{5, 10, 0}, BF16{8, 7, 0}, TF32{8, 10, 13};

// The two formats that the host has. Flushing turns a subnormal into zero.
struct Float32 {
  u32 kept_of_subnormal;
  explicit Float32(bool flush = false) : kept_of_subnormal(flush ? 0x80000000 : 0xffffffff) {}
  u32 flushed(u32 bits) const { return bits & 0x7f800000 ? bits : bits & kept_of_subnormal; }
  float decode(u64 bits) const { return std::bit_cast<float>(flushed(bits)); }
  u64 encode(float value) const {
    const u32 bits = std::bit_cast<u32>(value);
    return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fffffff : flushed(bits);  // a GPU's only NaN
  }
};

struct Float64 {
  double decode(u64 bits) const { return std::bit_cast<double>(bits); }
  u64 encode(double value) const { return std::bit_cast<u64>(value); }
};

struct Type {
  enum Kind { untyped, unsigned_integer, signed_integer, floating, predicate };
  std::string_view name;
  Kind kind;
  int bits;                           // of one value
  int count = 1;                      // of values in a register
  const SmallFloat* small = nullptr;  // the format, for a float that the host lacks

  bool is_float() const { return kind == floating; }
  bool is_signed() const { return kind == signed_integer; }
  int bytes() const { return bits * count / 8; }
  Integer integer() const { return {bits, is_signed()}; }

  // For any float, when speed does not matter.
  double decode(u64 value, bool flush = false) const {
    if (small) return small->decode(value);
    return bits == 32 ? Float32(flush).decode(value) : Float64().decode(value);
  }
  u64 encode(double value, bool flush = false) const {
    if (small) return small->encode(value);
    return bits == 32 ? Float32(flush).encode(value) : Float64().encode(value);
  }
};

inline std::optional<Type> type_named(std::string_view name) {
  using enum Type::Kind;
  static constexpr Type TYPES[] = {
      {"b8", untyped, 8},
      {"b16", untyped, 16},
      {"b32", untyped, 32},
      {"b64", untyped, 64},
      {"u8", unsigned_integer, 8},
      {"u16", unsigned_integer, 16},
      {"u32", unsigned_integer, 32},
      {"u64", unsigned_integer, 64},
      {"s8", signed_integer, 8},
      {"s16", signed_integer, 16},
      {"s32", signed_integer, 32},
      {"s64", signed_integer, 64},
      {"f32", floating, 32},
      {"f64", floating, 64},
      {"f16", floating, 16, 1, &F16},
      {"f16x2", floating, 16, 2, &F16},
      {"bf16", floating, 16, 1, &BF16},
      {"bf16x2", floating, 16, 2, &BF16},
      {"tf32", floating, 32, 1, &TF32},
      {"pred", predicate, 1},
  };
  for (const Type& type : TYPES)
    if (type.name == name) return type;
  return {};
}

}  // namespace ptx
