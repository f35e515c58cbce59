// Runs a launch: blocks one after another, and in a block each warp up to the next barrier.
//
// A warp's lanes part at a branch. Those at the earliest instruction go first, so they meet again.
#include <algorithm>

#include "warp.h"

namespace ptx {
namespace {

Path& join(std::vector<Path>& paths, Path path) {
  for (Path& other : paths)
    if (other.at == path.at) return other.lanes |= path.lanes, other;
  return paths.emplace_back(path);
}

auto earliest(std::vector<Path>& paths) {
  return std::min_element(paths.begin(), paths.end(), [](Path a, Path b) { return a.at < b.at; });
}

void fill(Lanes& lanes, u64 value) { std::fill_n(lanes.values, LANES, value); }

u32 product(const Dimensions& sizes) { return sizes[0] * sizes[1] * sizes[2]; }

Dimensions unravel(u64 index, const Dimensions& sizes) {
  return {u32(index % sizes[0]), u32(index / sizes[0] % sizes[1]),
          u32(index / sizes[0] / sizes[1])};
}

std::string point(Warp& warp, Register first) {
  const auto axis = [&](int i) { return std::to_string(warp[first + i][0]); };
  return "(" + axis(0) + ", " + axis(1) + ", " + axis(2) + ")";
}

Fault placed(Fault fault, Warp& warp, u32 at) {
  fault.what += ", at `" + std::string(warp.block.launch.program->text[at]) + "` in block " +
                point(warp, CTAID) + ", in the warp that starts at thread " + point(warp, TID);
  return fault;
}

// Every thread of the block must stand at one and the same barrier.
void pass_barrier(Block& block, const std::vector<std::unique_ptr<Warp>>& warps) {
  const u32 at = warps[0]->at_barrier[0].at;
  const Instruction& barrier = block.launch.program->code[at];
  block.threads = block.votes = 0;
  for (const auto& warp : warps)
    for (Path path : warp->at_barrier)
      if (path.at == at) {
        block.threads += std::popcount(path.lanes);
        block.votes += std::popcount(path.lanes & warp->where(barrier.operand));
      }
  if (block.threads != product(block.launch.block)) {
    const auto what = "a divergent barrier, with " + std::to_string(block.threads) + " threads";
    throw placed({Fault::failed, what}, *warps[0], at);
  }
  for (const auto& warp : warps) {
    if (barrier.action) barrier.action->run(*warp, warp->live);
    warp->at_barrier.clear();
    warp->ready = {{at + 1, warp->live}};
  }
}

// Warps are costly to make, so those that have finished are kept in `spare`.
void run_block(Block& block, const Dimensions& index, std::vector<std::unique_ptr<Warp>>& spare) {
  for (Storage* shared : {&block.static_shared, &block.dynamic_shared}) {
    std::fill(shared->data.begin(), shared->data.end(), POISON & 0xff);
    std::fill(shared->written.begin(), shared->written.end(),
              block.launch.checks_shared ? 0 : WRITTEN);
  }
  std::vector<std::unique_ptr<Warp>> waiting;
  const auto advance = [&](std::unique_ptr<Warp> warp) {
    warp->run();
    (warp->live ? waiting : spare).push_back(std::move(warp));
  };
  for (u32 thread = 0; thread < product(block.launch.block); thread += LANES) {
    if (spare.empty()) spare.push_back(std::make_unique<Warp>(block));
    auto warp = std::move(spare.back());
    spare.pop_back();
    warp->start(index, thread);
    advance(std::move(warp));
  }
  while (!waiting.empty()) {
    pass_barrier(block, waiting);
    std::vector<std::unique_ptr<Warp>> passed;
    passed.swap(waiting);
    for (auto& warp : passed) advance(std::move(warp));
  }
}

}  // namespace

Warp::Warp(Block& block)
    : block(block),
      registers(block.launch.program->registers),
      local(0, u64{LANES} * block.launch.program->local_bytes, WRITTEN) {
  const Launch& launch = block.launch;
  for (auto [value, index] : launch.program->constants) fill(registers[index], value);
  fill(registers[ALWAYS], 1);
  fill(registers[DYNAMIC_BYTES], launch.dynamic_shared_bytes);
  for (int lane = 0; lane < LANES; ++lane)
    registers[LANE][lane] = lane, registers[LANES_BELOW][lane] = low_bits(lane);
  for (int axis = 0; axis < 3; ++axis) {
    fill(registers[NTID + axis], launch.block[axis]);
    fill(registers[NCTAID + axis], launch.grid[axis]);
  }
}

void Warp::start(const Dimensions& block_index, u32 first_thread) {
  for (int lane = 0; lane < LANES; ++lane) {
    const Dimensions thread = unravel(first_thread + lane, block.launch.block);
    for (int axis = 0; axis < 3; ++axis)
      registers[TID + axis][lane] = thread[axis], registers[CTAID + axis][lane] = block_index[axis];
    committed[lane] = 0;
  }
  copies.clear();
  live = low_bits(product(block.launch.block) - first_thread);
  ready = {{block.launch.kernel->start, live}};
}

Mask Warp::where(Register predicate) {
  u64 lanes = 0;
  for (u64 lane = 0; lane < LANES; ++lane) lanes |= (registers[predicate][lane] & 1) << lane;
  return lanes;
}

void Warp::run() {
  try {
    do {
      while (!ready.empty()) {
        const auto first = earliest(ready);
        const Path path = *first;
        ready.erase(first);
        follow(path);
      }
    } while (release_gathered());
    if (!gathering.empty()) {
      current = gathering[0].at;
      throw Fault{Fault::failed, "a divergent warp, with lanes " + hexadecimal(gathering[0].lanes)};
    }
  } catch (const Fault& fault) {
    throw placed(fault, *this, current);
  }
}

// Goes on until the lanes part or wait, or reach others that are ready.
void Warp::follow(Path path) {
  const Instruction* const code = block.launch.program->code.data();
  const u32 others = ready.empty() ? ~u32{0} : earliest(ready)->at;
  while (path.at < others) {
    const Instruction& instruction = code[current = path.at++];
    Mask lanes = path.lanes;
    if (instruction.guard != ALWAYS)
      lanes &= instruction.guard_negated ? ~where(instruction.guard) : where(instruction.guard);
    if (!lanes) continue;
    switch (instruction.flow) {
      case Instruction::plain: instruction.action->run(*this, lanes); continue;
      case Instruction::branch:
        if (lanes == path.lanes) {
          path.at = instruction.target;
          continue;
        }
        join(ready, {instruction.target, lanes});
        break;
      case Instruction::jump:
        instruction.action->run(*this, lanes);
        for_lanes(lanes, [&](int lane) {
          join(ready, {u32(registers[instruction.operand][lane]), Mask{1} << lane});
        });
        break;
      case Instruction::exit: live &= ~lanes; break;
      case Instruction::collective:
      case Instruction::aligned:
        if (lanes == path.lanes && has_gathered({current, lanes})) {
          instruction.action->run(*this, lanes);
          continue;
        }
        join(gathering, {current, lanes});
        break;
      case Instruction::barrier: join(at_barrier, {current, lanes}); break;
    }
    path.lanes &= ~lanes;
    break;
  }
  if (path.lanes) join(ready, path);
}

bool Warp::has_gathered(const Path& path) {
  const Instruction& instruction = block.launch.program->code[path.at];
  if (instruction.flow == Instruction::aligned) return path.lanes == ALL;
  Mask awaited = 0;
  for_lanes(path.lanes, [&](int lane) {
    const Mask members = registers[instruction.operand][lane];
    if (!(members >> lane & 1)) throw Fault{Fault::failed, "a lane that its own mask leaves out"};
    awaited |= members;
  });
  return !(awaited & live & ~path.lanes);
}

bool Warp::release_gathered() {
  for (auto path = gathering.begin(); path != gathering.end(); ++path)
    if (current = path->at; has_gathered(*path)) {
      block.launch.program->code[path->at].action->run(*this, path->lanes);
      join(ready, {path->at + 1, path->lanes});
      gathering.erase(path);
      return true;
    }
  return false;
}

void run(const Launch& launch) {
  const Program& program = *launch.program;
  Block block{launch,
              {window(Space::shared) + STATIC_SHARED, launch.kernel->static_shared_bytes, 0},
              {window(Space::shared) + DYNAMIC_SHARED, launch.dynamic_shared_bytes, 0},
              {window(Space::parameters), launch.parameters.size(), WRITTEN},
              {window(Space::variables), program.variables.size(), WRITTEN}};
  block.parameters.data = launch.parameters;
  std::vector<std::unique_ptr<Warp>> spare;
  const u64 blocks = u64{launch.grid[0]} * launch.grid[1] * launch.grid[2];
  for (u64 index = 0; index < blocks; ++index) run_block(block, unravel(index, launch.grid), spare);
}

}  // namespace ptx
