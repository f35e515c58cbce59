// Instructions by which a warp's lanes tell each other values.
#include "statement.h"

namespace ptx {
namespace {

// A lane that reads from one that takes no part gets poison.
Instruction shuffle(Statement& s) {
  enum { UP, DOWN, BUTTERFLY, INDEX };
  s.require({"sync"}), s.take_type();
  const int mode = s.require({"up", "down", "bfly", "idx"});
  const std::vector<Register> results = s.operand(0).registers;
  const auto exchange = [=, value = s[1], distance = s[2], limits = s[3]](Warp& warp, Mask lanes) {
    Lanes offered = warp[value];
    for_lanes(lanes, [&](int lane) {
      const int by = warp[distance][lane] & 31, segment = warp[limits][lane] >> 8 & 31;
      const int first = lane & segment, bound = first | (warp[limits][lane] & 31 & ~segment);
      int source = std::array{lane - by, lane + by, lane ^ by, first | (by & ~segment)}[mode];
      const bool within = mode == UP ? source >= bound : source <= bound;
      if (!within) source = lane;
      warp[results[0]][lane] = lanes >> source & 1 ? offered[source] : POISON;
      if (results.size() > 1) warp[results[1]][lane] = within;
    });
  };
  return acting(exchange, Instruction::collective, s[4]);
}

Instruction vote(Statement& s) {
  s.require({"sync"}), s.take_type();
  const int mode = s.require({"ballot", "all", "any", "uni"});
  const auto count = [mode, result = s[0], voice = s.operand(1), members = s[2]](Warp& warp,
                                                                                 Mask lanes) {
    const Mask ayes = warp.where(voice.registers[0]) ^ (voice.negated ? ALL : 0);
    for_lanes(lanes, [&](int lane) {
      const Mask voters = lanes & warp[members][lane], ballot = ayes & voters;
      const bool all = ballot == voters, any = ballot;
      warp[result][lane] = std::array<u64, 4>{ballot, all, any, all || !any}[mode];
    });
  };
  return acting(count, Instruction::collective, s[2]);
}

Instruction reduce(Statement& s) {
  s.require({"sync"});
  const int how = s.require({"add", "min", "max", "and", "or", "xor"});
  const Type type = s.take_type();
  if (type.is_float()) throw Unknown{};
  const auto combine = [how, in = type.integer()](u64 a, u64 b) {
    const bool less = in.rank(a) < in.rank(b);
    return std::array{a + b, less ? a : b, less ? b : a, a & b, a | b, a ^ b}[how];
  };
  const auto gather = [combine, result = s[0], value = s[1], members = s[2]](Warp& warp,
                                                                             Mask lanes) {
    Lanes offered = warp[value];
    for_lanes(lanes, [&](int lane) {
      u64 total = offered[lane];
      for_lanes(lanes & warp[members][lane] & ~(Mask{1} << lane),
                [&](int other) { total = combine(total, offered[other]); });
      warp[result][lane] = total;
    });
  };
  return acting(gather, Instruction::collective, s[2]);
}

Instruction active_mask(Statement& s) {
  s.take_type();
  return acting([result = s[0]](Warp& warp, Mask lanes) {
    for_lanes(lanes, [&](int lane) { warp[result][lane] = lanes; });
  });
}

}  // namespace

Decoders collective_decoders() {
  return {{"shfl", shuffle}, {"vote", vote}, {"redux", reduce}, {"activemask", active_mask}};
}

}  // namespace ptx
