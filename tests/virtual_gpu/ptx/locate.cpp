// From an address to its bytes, with the checks that every access passes.
#include <cstdio>
#include <cstring>

#include "warp.h"

namespace ptx {
namespace {

[[noreturn]] void refuse(Fault::Kind kind, const char* what, u64 address, int bytes) {
  static constexpr const char* SPACES[] = {"global", "shared", "local", "parameter", "constant"};
  const u64 space = address >> SPACE_SHIFT;
  const bool known = space < std::size(SPACES);
  throw Fault{kind, what + (": " + std::to_string(bytes)) + " bytes at " +
                        (known ? SPACES[space] : "generic") + " address " +
                        hexadecimal(known ? address & low_bits(SPACE_SHIFT) : address)};
}

}  // namespace

std::string hexadecimal(u64 value) {
  char text[24];
  std::snprintf(text, sizeof text, "%#llx", static_cast<unsigned long long>(value));
  return text;
}

void Cells::read(void* to, int offset, int bytes) const {
  static constexpr u64 ALL_WRITTEN[] = {~u64{0}, ~u64{0}};
  if (std::memcmp(written + offset, ALL_WRITTEN, bytes))
    refuse(Fault::failed, "a read of unwritten memory", address + offset, bytes);
  std::memcpy(to, data + offset, bytes);
}

void Cells::write(const void* from, int offset, int bytes) const {
  std::memcpy(data + offset, from, bytes);
  std::memset(written + offset, WRITTEN, bytes);
}

Cells Locator::operator()(int lane, u64 address, u32 bytes, u32 alignment) {
  if (space == Space::shared || space == Space::local) address = window(space) + u32(address);
  if (!last.holds(address, bytes) || last.start == window(Space::local)) {
    last = find(lane, address);
    if (!last.holds(address, bytes))
      refuse(Fault::bad_address, "an access out of bounds", address, bytes);
  }
  if (address & (alignment - 1)) refuse(Fault::misaligned, "a misaligned access", address, bytes);
  return {last.data + (address - last.start), last.written + (address - last.start), address};
}

Region Locator::find(int lane, u64 address) {
  Block& block = warp.block;
  const Space found{int(address >> SPACE_SHIFT)};
  if (space == Space::global && found != Space::global && found != Space::variables) return {};
  switch (found) {
    case Space::global:
      for (const Region& region : block.globals)
        if (region.holds(address, 1)) return region;
      return block.globals.emplace_back(block.launch.find_global(address, block.launch.device));
    case Space::shared:
      return (u32(address) < DYNAMIC_SHARED ? block.static_shared : block.dynamic_shared).region();
    case Space::local: {
      const u64 size = block.launch.program->local_bytes;
      return {window(found), size, warp.local.data.data() + lane * size, warp.local.written.data()};
    }
    case Space::parameters: return block.parameters.region();
    case Space::variables: {
      Region region = block.variables.region();
      region.data = block.launch.program->variables.data();  // they outlive the launch
      return region;
    }
    default: return {};
  }
}

}  // namespace ptx
