// One line of a listing, taken apart, and ways to turn a formula on its operands into an Action.
#pragma once
#include "machine.h"

using Text = std::string;
using ConstantBanks = std::vector<std::vector<u8>>;

inline std::vector<Text> split(const Text& text, char separator) {
  std::vector<Text> parts(1);
  for (char c : text) c == separator ? void(parts.emplace_back()) : parts.back().push_back(c);
  return parts;
}

inline bool starts(const Text& text, const char* prefix) { return text.rfind(prefix, 0) == 0; }
inline bool is_register(const Text& text) { return starts(text, "R") || starts(text, "UR"); }
inline i64 parse_integer(const Text& text) { return std::strtoll(text.c_str(), nullptr, 0); }

inline int parse_register(const Text& text) {
  if (!is_register(text)) fail("unknown operand " + text);
  const bool uniform = text[0] == 'U';
  if (text[1 + uniform] == 'Z') return uniform ? URZ : RZ;
  return uniform * FIRST_UNIFORM + std::atoi(text.c_str() + 1 + uniform);
}

inline bool is_predicate(const Text& text) {
  const size_t p = text.find_first_not_of("!U");
  return p + 2 == text.size() && text[p] == 'P' && text[p + 1] != 'R';
}

inline bool is_number(const Text& text) {
  const size_t first = text.find_first_not_of("+-");
  return std::isdigit(text[first]) || text.find("INF") == first || text.find("NAN") != Text::npos;
}

inline double parse_number(const Text& text) {
  if (text.find("NAN") != Text::npos) return text[0] == '-' ? -NAN : NAN;
  return std::strtod(text.c_str(), nullptr);
}

// Each kind of source has `in(warp)`, which gives something to index by lane.

struct Predicate {
  int number = PT;
  Mask flip = 0;

  Predicate() = default;
  explicit Predicate(const Text& text) : flip(text[0] == '!' ? ALL : 0) {
    if (!is_predicate(text)) fail("expected a predicate, found " + text);
    number = (text.find('U') != Text::npos) * 8 + (text.back() == 'T' ? PT : text.back() - '0');
  }
  Mask mask(const Warp& warp) const { return warp.predicates[number] ^ flip; }

  struct View {
    Mask mask;
    u32 operator[](int lane) const { return mask >> lane & 1; }
  };
  View in(const Warp& warp) const { return {mask(warp)}; }
};

// A register or a constant, with its sign or its bits changed as the listing says.
template <class Value> struct Source {
  int reg = RZ;
  u32 keep = ALL, flip = 0, add = 0;  // a constant is RZ with its bits flipped

  struct View {
    const u32* lanes;
    u32 keep, flip, add;
    Value operator[](int lane) const {
      const u32 bits = (lanes[lane] & keep) ^ flip;
      if constexpr (std::is_same_v<Value, float>) return as_float(bits);
      else return Value(bits) + add;
    }
  };
  View in(const Warp& warp) const { return {warp.registers[reg].data(), keep, flip, add}; }
};
using Word = Source<u32>;
using Term = Source<u64>;  // a word whose negation keeps its carry

template <class Value> struct Pair {
  Word low, high;

  struct View {
    Word::View low, high;
    Value operator[](int lane) const { return cast_bits<Value>(low[lane] | u64(high[lane]) << 32); }
  };
  View in(const Warp& warp) const { return {low.in(warp), high.in(warp)}; }
};

// `[R2.64+UR4+0x10]`, and the like.
struct Address {
  std::vector<std::pair<Pair<u64>, int>> scaled;
  i64 offset = 0;

  std::array<u64, WARP> in(const Warp& warp) const {
    std::array<u64, WARP> sums;
    sums.fill(offset);
    for (const auto& [source, scale] : scaled) {
      const auto values = source.in(warp);
      EACH_LANE(l) sums[l] += values[l] * scale;
    }
    return sums;
  }
};

struct Instruction {
  Text name;  // without modifiers, and without the U of the uniform pipe
  std::vector<Text> modifiers, operands;
  const ConstantBanks* banks;

  // Takes a modifier away. Any that no one has taken makes the instruction unknown.
  bool take(const char* modifier) {
    const auto found = std::find(modifiers.begin(), modifiers.end(), modifier);
    return found != modifiers.end() && (modifiers.erase(found), true);
  }
  // The first modifier that is one of these, or nothing.
  Text take_one(std::initializer_list<const char*> choices) {
    for (Text modifier : modifiers)
      for (const char* choice : choices)
        if (modifier == choice) return take(choice), modifier;
    return "";
  }
  void ignore(std::initializer_list<const char*> harmless) {
    for (const char* modifier : harmless) take(modifier);
  }

  // Takes an optional predicate out of the operands.
  Predicate take_predicate(size_t i, const char* otherwise) {
    if (i >= operands.size() || !is_predicate(operands[i])) return Predicate(otherwise);
    const Predicate predicate(operands[i]);
    operands.erase(operands.begin() + i);
    return predicate;
  }

  const Text& text(int i) const { return operands.at(i < 0 ? operands.size() + i : i); }
  int reg(int i) const { return parse_register(text(i)); }
  i64 integer(int i) const { return parse_integer(text(i)); }
  Predicate predicate(int i) const { return Predicate(text(i)); }

  u32 constant(size_t bank, u64 offset) const {
    if (bank >= banks->size() || offset + 4 > (*banks)[bank].size()) fail("no such constant");
    u32 value;
    std::memcpy(&value, &(*banks)[bank][offset], 4);
    return value;
  }

  // Word `part` of an operand, whatever signs stand round it.
  Word unsigned_word(int i, int part) const {
    const Text bare = text(i).substr(text(i).find_first_not_of("-~|"));
    if (!starts(bare, "c[")) return {following(parse_register(bare), part)};
    const Text offset = bare.substr(bare.rfind('[') + 1);
    if (!std::isdigit(offset[0]) && !starts(offset, "RZ")) fail("an indexed constant");
    return {RZ, ALL, constant(parse_integer(bare.substr(2)), parse_integer(offset) + 4 * part)};
  }

  Word word(int i, int part = 0) const {
    if (is_number(text(i))) return {RZ, ALL, u32(integer(i) >> 32 * part)};
    Word word = unsigned_word(i, part);
    if (text(i)[0] == '-' || text(i)[0] == '~') word.flip = ~word.flip;
    word.add = text(i)[0] == '-';
    return word;
  }
  Term term(int i) const { return cast_bits<Term>(word(i)); }
  Pair<u64> wide(int i) const {
    if (text(i)[0] == '-' && !is_number(text(i))) fail("a negated pair of registers");
    return {word(i), word(i, 1)};
  }

  Word signed_word(int i, int part, u32 sign_bits) const {
    Word word = unsigned_word(i, part);
    if (text(i).find('|') != Text::npos) word.keep = ~sign_bits, word.flip &= ~sign_bits;
    if (text(i)[0] == '-') word.flip ^= sign_bits;
    return word;
  }
  Source<float> real(int i) const {
    if (is_number(text(i))) return {RZ, ALL, as_word(parse_number(text(i)))};
    return cast_bits<Source<float>>(signed_word(i, 0, 1u << 31));
  }
  Pair<double> real64(int i) const {
    if (!is_number(text(i))) return {unsigned_word(i, 0), signed_word(i, 1, 1u << 31)};
    const u64 bits = cast_bits<u64>(parse_number(text(i)));
    return {{RZ, ALL, u32(bits)}, {RZ, ALL, u32(bits >> 32)}};
  }

  Address address(int i, bool global = false) const {
    const size_t open = text(i).rfind('[');
    Address address;
    for (const Text& part : split(text(i).substr(open + 1, text(i).size() - open - 2), '+')) {
      if (!is_register(part)) {
        address.offset += parse_integer(part);
        continue;
      }
      const int reg = parse_register(part);
      const bool wide = part.find(".64") != Text::npos || (global && part[0] == 'U');
      const size_t scale = part.find(".X");
      address.scaled.push_back({{{reg}, {wide ? following(reg, 1) : RZ}},
                                scale == Text::npos ? 1 : std::atoi(&part[scale + 2])});
    }
    return address;
  }
};

template <class F, class... Views> auto per_lane(const F& formula, const Views&... views) {
  std::array<decltype(formula(views[0]...)), WARP> results;
  EACH_LANE(l) results[l] = formula(views[l]...);
  return results;
}

// Writes the formula's value to a register, or to two if it has eight bytes.
template <class F, class... Sources> Action assign(int reg, F formula, Sources... sources) {
  return [=](Warp& warp, Mask mask) {
    const auto values = per_lane(formula, sources.in(warp)...);
    if constexpr (sizeof(values[0]) == 4) warp.write(reg, cast_bits<Lanes>(values), mask);
    else
      for (int part : {0, 1}) {
        const auto word = [&](auto value) { return u32(cast_bits<u64>(value) >> 32 * part); };
        warp.write(following(reg, part), per_lane(word, values), mask);
      }
  };
}

template <class F, class... Views> Mask lanes_where(const F& test, const Views&... views) {
  Mask mask = 0;
  EACH_LANE(l) mask |= Mask(bool(test(views[l]...))) << l;
  return mask;
}

// A comparison, as the set of orders for which it holds.
struct Comparison {
  enum Order { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };
  int orders = 0;

  explicit Comparison(Instruction& in) {
    const char* names[] = {"F",   "LT",  "EQ",  "LE",  "GT",  "NE",  "GE",  "NUM",
                           "NAN", "LTU", "EQU", "LEU", "GTU", "NEU", "GEU", "T"};
    while (!in.take(names[orders]))
      if (++orders == 16) fail("unknown comparison");
  }
  template <class T> bool operator()(T a, T b) const {
    return orders &
           ((a < b) * LESS | (a == b) * EQUAL | (a > b) * GREATER | (a != a || b != b) * UNORDERED);
  }
};

// How a comparison's result is joined with another predicate.
struct Join {
  char kind;
  Predicate other;

  Join(Instruction& in, int i) : kind(in.take_one({"AND", "OR", "XOR"})[0]), other(in.text(i)) {}
  Mask operator()(const Warp& warp, Mask result) const {
    const Mask with = other.mask(warp);
    return kind == 'A' ? result & with : kind == 'O' ? result | with : result ^ with;
  }
};

// `xSETP P, Q, a, b, R`: P = test joined with R, and Q = not test joined with R.
template <class F, class... Sources>
Action set_predicates(Instruction& in, F test, Sources... sources) {
  const int holds = in.predicate(0).number, fails = in.predicate(1).number;
  const Join join(in, 4);
  return [=](Warp& warp, Mask mask) {
    const Mask result = lanes_where(test, sources.in(warp)...), opposite = join(warp, ~result);
    warp.set(holds, join(warp, result), mask);
    warp.set(fails, opposite, mask);
  };
}
