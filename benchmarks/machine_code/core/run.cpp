// Runs blocks of an sm_90 listing. A warp runs alone until it reaches a barrier, so that a missing
// barrier shows as poison, in one order of the warps or the other.
//
// To add an opcode, add a line to one of the `decode_` functions. An instruction is decoded when a
// warp first reaches it, and an unknown opcode, modifier or operand is an error.
#include "floats.h"
#include "integers.h"
#include "matrices.h"
#include "memory.h"
#include "replay.h"

namespace {

// Changes of path: see `Program::steer`.
enum Control {
  NONE, BRANCH, BRANCH_IF_DIVERGED, BRANCH_IF_ALL, JUMP, EXIT, BSYNC, WARPSYNC, BARRIER
};

struct Step {
  bool decoded = false;
  Predicate guard, condition;
  Action action;
  Control control = NONE;
  int target = 0;  // an instruction's index, or a convergence barrier's number
  Word value;
  Predicate vote;
  char ballot = 0;  // of a barrier that reduces `vote`: the first letter of AND, OR or POPC
};

void decode_control(Instruction& in, Step& step) {
  const Text& name = in.name;
  const auto barrier = [&](int i) { return std::atoi(in.text(i).c_str() + 1); };
  const auto mark = [&](Control control) {
    step.control = control;
    step.condition = in.take_predicate(0, "PT");
  };
  if (name == "BRA" || (name == "CALL" && in.take("REL") && in.take("NOINC"))) {
    // BRA.U is a shortcut for lanes that all agree. ptxas tests again after it, with a BSSY.
    mark(in.take("DIV") ? BRANCH_IF_DIVERGED : in.take("U") ? BRANCH_IF_ALL : BRANCH);
    step.target = in.integer(-1);
  } else if (name == "RET" || name == "BRX") {  // to a register's byte offset, plus a fixed one
    mark(JUMP);
    in.ignore({"REL", "NODEC"});
    step.value = in.word(0);
    step.target = name == "RET" ? 0 : in.integer(1);
  } else if (name == "EXIT") {
    mark(EXIT);
  } else if (name == "BSYNC") {
    mark(BSYNC);
    step.target = barrier(0);
  } else if (name == "WARPSYNC") {
    mark(WARPSYNC);
    in.ignore({"COLLECTIVE"});
    step.value = in.take("ALL") ? Word{RZ, ALL, ALL} : in.word(0);
  } else if (name == "BAR" && in.operands.size() <= 2 && in.integer(0) == 0) {
    mark(BARRIER);
    in.ignore({"SYNC", "DEFER_BLOCKING"});
    if (in.take("RED"))
      step.ballot = in.take_one({"AND", "OR", "POPC"})[0], step.vote = in.predicate(1);
  } else if (name == "BSSY") {
    step.action = [b = barrier(0)](Warp& warp, Mask mask) { warp.convergence[b] = mask; };
  } else if (name == "BREAK") {
    const Predicate leaves = in.take_predicate(0, "PT");
    step.action = [=, b = barrier(0)](Warp& warp, Mask mask) {
      warp.convergence[b] &= ~(mask & leaves.mask(warp));
    };
  } else if (name == "B2R" && in.take("RESULT")) {
    step.action = [reg = in.reg(0), p = in.take_predicate(1, "PT").number](Warp& warp, Mask mask) {
      Lanes values;
      values.fill(warp.block->vote);
      warp.write(reg, values, mask);
      warp.set(p, warp.block->vote ? ALL : 0, mask);
    };
  } else if (name == "NOP" || name == "YIELD" || name == "ENDCOLLECTIVE") {
    step.action = [](Warp&, Mask) {};
  }
}

// A line is a guard, an opcode and its operands, with a tab after each but the last.
Step decode(const Text& line, const ConstantBanks& banks) {
  const std::vector<Text> fields = split(line, '\t'), words = split(fields[1], '.');
  Instruction in{words[0].substr(words[0][0] == 'U'),
                 {words.begin() + 1, words.end()},
                 {fields.begin() + 2, fields.end()},
                 &banks};
  Step step;
  step.decoded = true;
  step.guard = Predicate(fields[0]);
  for (auto family : {decode_integer, decode_float, decode_matrix, decode_memory})
    if (!step.action) step.action = family(in);
  if (!step.action) decode_control(in, step);
  if (!step.action && !step.control) fail("unknown opcode");
  if (!in.modifiers.empty()) fail("unknown modifier " + in.modifiers[0]);
  return step;
}

// Lets go the lanes that wait in this way, joined into one path for each place.
template <class F> void release(Warp& warp, F waits) {
  std::vector<Path> paths;
  for (Path path : warp.paths) {
    if (waits(path)) path.state = Path::RUNNING;
    const auto twin = std::find_if(paths.begin(), paths.end(), [&](const Path& other) {
      return !path.state && !other.state && other.next == path.next;
    });
    if (twin == paths.end()) paths.push_back(path);
    else twin->lanes |= path.lanes;
  }
  warp.paths = paths;
}

// Releases one group of lanes that have all arrived, if there is any.
bool converge(Warp& warp) {
  for (const Path path : warp.paths) {
    if (path.state == Path::AT_BARRIER) continue;
    const auto alike = [&](const Path& p) {
      return p.state == path.state && p.awaited == path.awaited;
    };
    Mask missing = path.state == Path::AT_BSYNC ? warp.convergence[path.awaited] : path.awaited;
    for (const Path& other : warp.paths) missing &= alike(other) ? ~other.lanes : ALL;
    if (!(missing & warp.alive)) return release(warp, alike), true;
  }
  return false;
}

struct Program {
  std::vector<Text> lines;
  ConstantBanks banks;
  std::vector<Step> steps;
  u64* issued;   // by instruction: how often a warp issued it
  u8* repeated;  // by instruction: whether one thread ran it twice
  int current = 0;
  u32 ayes = 0, voters = 0, ballot = 0;  // of a barrier that reduces a predicate

  // Runs a path up to its next change. What is left of it goes back among the warp's paths.
  void follow(Warp& warp, Path path, Mask* seen) {
    for (;; ++path.next) {
      Step& step = steps.at(current = path.next);
      ++issued[current];
      repeated[current] |= (seen[current] & path.lanes) != 0;
      seen[current] |= path.lanes;
      if (!step.decoded) step = decode(lines[current], banks);
      const Mask mask = path.lanes & step.guard.mask(warp) & step.condition.mask(warp);
      if (Trace* trace = warp.block->trace) {
        const Event event = {u32(current), u32(trace->sectors.size()), !mask};
        trace->current = &trace->blocks.back()[warp.number].emplace_back(event);
      }
      if (!mask || (step.control == BRANCH_IF_ALL && mask != path.lanes)) continue;
      if (step.action) act(step, warp, mask);
      else if (step.control != BRANCH_IF_DIVERGED || path.lanes != warp.alive) {
        if (mask != path.lanes) warp.paths.push_back({path.next + 1, path.lanes & ~mask});
        return steer(warp, step, mask);
      }
    }
  }

  static void act(const Step& step, Warp& warp, Mask mask) {
    const Block& block = *warp.block;
    const auto waves = [&] { return block.traffic->shared_waves + block.traffic->l1_waves; };
    const u64 before = waves();
    step.action(warp, mask);
    if (block.trace) block.trace->current->waves = waves() - before;
  }

  void steer(Warp& warp, const Step& step, Mask lanes) {
    const int next = current + 1;
    switch (step.control) {
      case EXIT: warp.alive &= ~lanes; break;
      case BSYNC: warp.paths.push_back({next, lanes, Path::AT_BSYNC, u32(step.target)}); break;
      case WARPSYNC:
        warp.paths.push_back(
            {next, lanes, Path::AT_WARPSYNC, step.value.in(warp)[__builtin_ctz(lanes)]});
        break;
      case BARRIER:
        warp.paths.push_back({next, lanes, Path::AT_BARRIER});
        if (!step.ballot) break;
        ayes += __builtin_popcount(step.vote.mask(warp) & lanes);
        voters += __builtin_popcount(lanes), ballot = step.ballot;
        break;
      case JUMP:
        EACH_ACTIVE(l, lanes) {
          const i32 bytes = step.value.in(warp)[l] + (step.target ? step.target + 16 * next : 0);
          warp.paths.push_back({bytes / 16, 1u << l});
        }
        release(warp, [](const Path&) { return false; });
        break;
      default: warp.paths.push_back({step.target, lanes});
    }
  }

  // Until every lane has ended or waits at the block's barrier.
  void advance(Warp& warp, Mask* seen) {
    for (;;) {
      const auto first = std::min_element(warp.paths.begin(), warp.paths.end(), [](Path a, Path b) {
        return std::pair(a.state, a.next) < std::pair(b.state, b.next);
      });
      if (first == warp.paths.end() || first->state == Path::AT_BARRIER) return;
      if (first->state == Path::RUNNING) {
        const Path path = *first;
        warp.paths.erase(first);
        follow(warp, path, seen);
      } else if (!converge(warp)) {
        fail("lanes wait for others that never arrive");
      }
    }
  }

  void run(Block& block, int threads, bool backwards) {
    std::fill(block.shared.begin(), block.shared.end(), POISON);
    std::vector<Warp> warps((threads + WARP - 1) / WARP);
    if (block.trace) block.trace->blocks.emplace_back(warps.size());
    std::vector<Mask> seen(warps.size() * steps.size());
    for (size_t w = 0; w < warps.size(); ++w) {
      Warp& warp = warps[w];
      warp.block = &block;
      warp.number = backwards ? warps.size() - 1 - w : w;
      warp.predicates[PT] = warp.predicates[UPT] = ALL;
      warp.alive = ALL >> std::max(WARP * (warp.number + 1) - threads, 0);
      warp.paths = {{0, warp.alive}};
      warp.copies.emplace_back();
    }
    for (bool alive = true; alive;) {
      alive = false, ayes = voters = 0;
      for (Warp& warp : warps) {
        release(warp, [](const Path&) { return true; });
        advance(warp, &seen[warp.number * steps.size()]);
        alive |= warp.alive != 0;
      }
      if (voters) block.vote = ballot == 'P' ? ayes : ballot == 'O' ? ayes > 0 : ayes == voters;
    }
    tally_sectors(block);
  }
};

}  // namespace

// Mirrored in interpreter.py.
struct Job {
  const char* listing;
  const u8* banks[8];
  u64 bank_sizes[8];
  u64 threads, shared_bytes, counting, backwards;
  const u32 (*blocks)[3];
  u64 block_count;
  Region* regions;
  u64 region_count;
  const Layouts* layouts;
  u64* issued;
  u8* repeated;
  Traffic traffic;
  const replay::Control* controls;  // null unless the blocks are to be replayed
  const replay::Settings* settings;
  double clocks;
};

// Adds to the job's tallies. Returns null, or what went wrong.
extern "C" const char* run_blocks(Job* job) {
  Program program{split(job->listing, '\n'), {}, {}, job->issued, job->repeated};
  program.steps.resize(program.lines.size());
  for (int b = 0; b < 8; ++b)
    program.banks.emplace_back(job->banks[b], job->banks[b] + job->bank_sizes[b]);
  Block block{};
  block.counting = job->counting;
  block.shared.resize(RESERVED_SHARED + job->shared_bytes);
  for (u64 r = 0; r < job->region_count; ++r) block.regions.push_back(&job->regions[r]);
  block.traffic = &job->traffic;
  block.layouts = job->layouts;
  Trace trace;
  block.trace = job->controls ? &trace : nullptr;
  try {
    for (u64 b = 0; b < job->block_count; ++b) {
      std::copy_n(job->blocks[b], 3, block.index);
      program.run(block, job->threads, job->backwards);
    }
    if (block.trace) job->clocks = replay::Multiprocessor(trace, job->controls, *job->settings).run();
    return nullptr;
  } catch (const std::exception& error) {
    thread_local Text message;
    message = Text(error.what()) + ", in block " + std::to_string(block.index[0]) + " at line " +
              std::to_string(program.current) + ": " + program.lines.at(program.current);
    return message.c_str();
  }
}
