// Loads, stores, atomics and asynchronous copies.
#include "accesses.h"

#include <cstring>

namespace ptx {
namespace {

// Nothing here is cached or reordered, so these change nothing.
void take_hints(Statement& s) {
  while (s.choose({"nc",
                   "ca",
                   "cg",
                   "cs",
                   "cv",
                   "lu",
                   "wb",
                   "wt",
                   "volatile",
                   "weak",
                   "relaxed",
                   "acquire",
                   "release",
                   "acq_rel",
                   "cta",
                   "gpu",
                   "sys",
                   "L1::no_allocate",
                   "L1::evict_first",
                   "L1::evict_last",
                   "L2::64B",
                   "L2::128B",
                   "L2::256B"}) >= 0) {
  }
}

template <class Word, bool LOADS>
Instruction transfer(Space space, Address address, std::vector<Register> values, Integer in) {
  const u32 bytes = values.size() * sizeof(Word);
  return acting([=](Warp& warp, Mask lanes) {
    Locator locate(warp, space);
    for_lanes(lanes, [&](int lane) {
      const Cells cells = locate(lane, address(warp, lane), bytes, bytes);
      for (size_t i = 0; i < values.size(); ++i) {
        Word word = warp[values[i]][lane];
        if constexpr (LOADS) {
          cells.read(&word, i * sizeof word, sizeof word);
          warp[values[i]][lane] = in.extend(word);
        } else {
          cells.write(&word, i * sizeof word, sizeof word);
        }
      }
    });
  });
}

// A kernel's parameter is the same in every lane, so one lane reads it.
Instruction load_once(Instruction load, std::vector<Register> values) {
  return acting([values, load = std::move(load.action)](Warp& warp, Mask lanes) {
    load->run(warp, lanes == ALL ? 1 : lanes);
    if (lanes == ALL)
      for (Register value : values) std::fill_n(warp[value].values, LANES, u64{warp[value][0]});
  });
}

template <bool LOADS> Instruction load_or_store(Statement& s) {
  take_hints(s);
  const Space space = take_space(s);
  const auto& values = s.list(!LOADS, 1 << (1 + s.choose({"v2", "v4", "v8"})));
  const Type type = s.take_type();
  const auto decode = type.bytes() == 1   ? transfer<u8, LOADS>
                      : type.bytes() == 2 ? transfer<u16, LOADS>
                      : type.bytes() == 4 ? transfer<u32, LOADS>
                                          : transfer<u64, LOADS>;
  Instruction result = decode(space, {s, LOADS}, values, {8 * type.bytes(), type.is_signed()});
  const bool is_parameter = LOADS && s.operand(1).is_kernel_parameter;
  return is_parameter ? load_once(std::move(result), values) : std::move(result);
}

Instruction convert_address(Statement& s) {
  const bool from_generic = s.take("to");
  const Space space = take_space(s);
  s.take_type();
  const bool narrow = space == Space::shared || space == Space::local;
  const u64 kept = low_bits(narrow ? 32 : 64), added = narrow && !from_generic ? window(space) : 0;
  return elementwise<1>(s, [=](u64 a) { return (a & kept) + added; });
}

// `red` is `atom` with no result.
template <bool RETURNS> Instruction atomic(Statement& s) {
  enum { ADD, MIN, MAX, AND, OR, XOR, EXCH, CAS };
  take_hints(s);
  const Space space = take_space(s);
  const int how = s.require({"add", "min", "max", "and", "or", "xor", "exch", "cas"});
  const Type type = s.take_type();
  if (type.is_float() && (how != ADD || type.small)) throw Unknown{};
  const Address address(s, RETURNS);
  const Register result = RETURNS ? s[0] : SINK, first = s[RETURNS + 1],
                 second = how == CAS ? s[3] : SINK;
  const auto updated = [=, in = type.integer()](u64 old, u64 b, u64 c) {
    if (type.is_float()) return type.encode(type.decode(old) + type.decode(b));
    const bool less = in.rank(b) < in.rank(old), same = in.rank(b) == in.rank(old);
    return std::array{old + b, less ? b : old, less ? old : b, old & b, old | b, old ^ b,
                      b,       same ? c : old}[how];
  };
  return acting([=](Warp& warp, Mask lanes) {
    Locator locate(warp, space);
    for_lanes(lanes, [&](int lane) {
      const Cells cells = locate(lane, address(warp, lane), type.bytes(), type.bytes());
      u64 old = 0;
      cells.read(&old, 0, type.bytes());
      const u64 value = updated(old, warp[first][lane], warp[second][lane]);
      cells.write(&value, 0, type.bytes());
      warp[result][lane] = old;
    });
  });
}

// The target is unwritten from now until the thread waits for the copy's group.
Instruction start_copy(Statement& s) {
  take_hints(s);
  s.require({"shared", "shared::cta"}), s.require({"global"});
  const Address to(s, 0), from(s, 1);
  const u32 size = s.constant(s[2]);
  if (size != 4 && size != 8 && size != 16) throw Unknown{};
  // The last operand says how many bytes to read, or whether to read none. Zeros make up the rest.
  const Register amount = s[std::min<size_t>(3, s.operands.size() - 1)];
  const bool is_switch = s.operands.back().is_predicate;
  return acting([=](Warp& warp, Mask lanes) {
    Locator source(warp, Space::global), target(warp, Space::shared);
    for_lanes(lanes, [&](int lane) {
      Copy copy{lane, warp.committed[lane], u32(to(warp, lane)), size, {}};
      const u32 read = is_switch ? (warp[amount][lane] & 1 ? 0 : size) : warp[amount][lane];
      if (read > size) throw Fault{Fault::bad_instruction, "a copy that reads more than it writes"};
      if (read) source(lane, from(warp, lane), read, size).read(copy.bytes, 0, read);
      const Cells cells = target(lane, copy.address, size, size);
      std::memset(cells.data, POISON & 0xff, size), std::memset(cells.written, 0, size);
      warp.copies.push_back(copy);
    });
  });
}

void commit_copies(Warp& warp, Mask lanes) {
  for_lanes(lanes, [&](int lane) { ++warp.committed[lane]; });
}

Instruction land_copies(u32 groups_left_in_flight) {
  return acting([=](Warp& warp, Mask lanes) {
    Locator target(warp, Space::shared);
    std::erase_if(warp.copies, [&](const Copy& copy) {
      const bool due =
          lanes >> copy.lane & 1 && copy.group + groups_left_in_flight < warp.committed[copy.lane];
      if (due)
        target(copy.lane, copy.address, copy.size, copy.size).write(copy.bytes, 0, copy.size);
      return due;
    });
  });
}

Instruction copy_asynchronously(Statement& s) {
  s.require({"async"});
  if (s.take("commit_group")) return acting(&commit_copies);
  if (s.take("wait_group")) return land_copies(s.constant(s[0]));
  if (s.take("wait_all")) return in_turn(acting(&commit_copies), land_copies(0));
  return start_copy(s);
}

Instruction without_effect(Statement& s) {
  s.modifiers.clear();
  return acting([](Warp&, Mask) {});
}

}  // namespace

Decoders memory_decoders() {
  return {
      {"ld", load_or_store<true>},  {"ldu", load_or_store<true>}, {"st", load_or_store<false>},
      {"cvta", convert_address},    {"atom", atomic<true>},       {"red", atomic<false>},
      {"cp", copy_asynchronously},  {"membar", without_effect},   {"fence", without_effect},
      {"prefetch", without_effect},
  };
}

}  // namespace ptx
