// Modules, libraries and launches. Only PTX can be loaded.
#include <climits>
#include <cstdio>
#include <cstring>

#include "driver.h"

namespace driver {
namespace {

constexpr int EVERY_DEVICE = -1;  // a library, unlike a module, belongs to no context
constexpr u32 DEFAULT_SHARED_BYTES = 48 << 10, MOST_PARAMETER_BYTES = 4096;
enum { MAX_THREADS = 0, STATIC_SHARED_BYTES = 1, MAX_DYNAMIC_SHARED_BYTES = 8, CARVEOUT = 9 };

bool checks_shared = false;

struct Kernel {
  std::shared_ptr<const ptx::Program> program;
  const ptx::Function* function;
  std::string name;
  int device;
  std::array<u32, DEVICES> dynamic_shared_limit;
};

struct Module {
  std::map<std::string, Kernel> kernels;
};

Status load(Module** module, const char* image, int device) {
  if (!std::strstr(image, ".version")) return INVALID_IMAGE;
  try {
    const auto program = std::make_shared<const ptx::Program>(image);
    if (program->capability > capability()) return NO_BINARY_FOR_GPU;
    *module = new Module;
    for (const auto& [name, function] : program->functions) {
      if (function.static_shared_bytes > DEFAULT_SHARED_BYTES) return INVALID_PTX;
      const u32 limit = DEFAULT_SHARED_BYTES - function.static_shared_bytes;
      (*module)->kernels[std::string(name)] = {
          program, &function, std::string(name), device, {limit, limit}};
    }
    return OK;
  } catch (const ptx::Fault& fault) {
    return std::fprintf(stderr, "virtual GPU: %s\n", fault.what.c_str()), INVALID_PTX;
  }
}

bool fits(const Kernel& kernel, const ptx::Launch& launch) {
  const auto& [gx, gy, gz] = launch.grid;
  const auto& [bx, by, bz] = launch.block;
  const u64 threads = u64{bx} * by * bz;
  return gx && gy && gz && gx <= INT_MAX && gy <= 65535 && gz <= 65535 && threads &&
         threads <= kernel.function->most_threads && bz <= 64 &&
         launch.dynamic_shared_bytes <= kernel.dynamic_shared_limit[launch.device] &&
         launch.parameters.size() <= MOST_PARAMETER_BYTES;
}

std::vector<u8> packed(const ptx::Function& function, void** arguments) {
  std::vector<u8> bytes;
  for (const ptx::Slot slot : function.parameters) {
    bytes.resize(u32(slot.address) + slot.size);
    std::memcpy(&bytes[u32(slot.address)], *arguments++, slot.size);
  }
  return bytes;
}

}  // namespace

API void virtualCheckShared(int value) { checks_shared = value; }

API Status cuModuleLoadData(Module** module, const char* image) {
  return current_device() == NO_DEVICE ? INVALID_CONTEXT : load(module, image, current_device());
}

API Status cuModuleGetFunction(Kernel** kernel, Module* module, const char* name) {
  const auto found = module->kernels.find(name);
  return found == module->kernels.end() ? NOT_FOUND : (*kernel = &found->second, OK);
}

API Status cuModuleUnload(Module*) { return OK; }  // kept, since a library is its own module
API Status cuModuleGetGlobal(u64*, u64*, Module*, const char*) { return NOT_FOUND; }
API Status cuLibraryLoadData(Module** library, const char* image) {
  return load(library, image, EVERY_DEVICE);
}
API Status cuLibraryUnload(Module*) { return OK; }
API Status cuLibraryGetModule(Module** module, Module* library) { return *module = library, OK; }
API Status cuLibraryGetKernel(Kernel** kernel, Module* library, const char* name) {
  return cuModuleGetFunction(kernel, library, name);
}
API Status cuKernelGetFunction(Kernel** function, Kernel* kernel) { return *function = kernel, OK; }

// Registers and the like are ptxas's to decide, and read as zero.
API Status cuKernelGetAttribute(int* value, int attribute, Kernel* kernel, int device) {
  *value = attribute == MAX_THREADS                ? kernel->function->most_threads
           : attribute == STATIC_SHARED_BYTES      ? kernel->function->static_shared_bytes
           : attribute == MAX_DYNAMIC_SHARED_BYTES ? kernel->dynamic_shared_limit[device]
                                                   : 0;
  return OK;
}

API Status cuKernelSetAttribute(int attribute, u32 value, Kernel* kernel, int device) {
  if (attribute != MAX_DYNAMIC_SHARED_BYTES) return attribute == CARVEOUT ? OK : INVALID_VALUE;
  if (value > most_shared_bytes() - kernel->function->static_shared_bytes) return INVALID_VALUE;
  return kernel->dynamic_shared_limit[device] = value, OK;
}

API Status cuFuncGetAttribute(int* value, int attribute, Kernel* kernel) {
  const int device = kernel->device == EVERY_DEVICE ? current_device() : kernel->device;
  return device == NO_DEVICE ? INVALID_CONTEXT
                             : cuKernelGetAttribute(value, attribute, kernel, device);
}

API Status cuFuncSetAttribute(Kernel* kernel, int attribute, u32 value) {
  const int device = kernel->device == EVERY_DEVICE ? current_device() : kernel->device;
  return device == NO_DEVICE ? INVALID_CONTEXT
                             : cuKernelSetAttribute(attribute, value, kernel, device);
}

API Status cuLaunchKernel(Kernel* kernel, u32 gx, u32 gy, u32 gz, u32 bx, u32 by, u32 bz,
                          u32 shared_bytes, StreamHandle stream, void** arguments, void** extra) {
  const int device = current_device();
  if (device == NO_DEVICE) return INVALID_CONTEXT;
  if (extra) return NOT_SUPPORTED;
  if (device_of_stream(stream) != device) return INVALID_HANDLE;
  if (kernel->device != EVERY_DEVICE && kernel->device != device) return INVALID_HANDLE;
  ptx::Launch launch{kernel->program, kernel->function, {gx, gy, gz},
                     {bx, by, bz},    shared_bytes,     packed(*kernel->function, arguments),
                     device,          checks_shared,    find_global};
  if (!fits(*kernel, launch)) return INVALID_VALUE;
  note("launch", device, stream, kernel->name);
  if (skipping()) return OK;
  return submit(stream, [launch = std::move(launch), name = kernel->name] {
    try {
      if (!fault()) ptx::run(launch);
    } catch (const ptx::Fault& found) {
      report({found.kind, found.what + ", of " + name});
    }
  });
}

struct LaunchConfig {
  u32 grid[3], block[3], shared_bytes;
  StreamHandle stream;
  void* attributes;
  u32 count;
};

API Status cuLaunchKernelEx(const LaunchConfig* c, Kernel* kernel, void** arguments, void** extra) {
  return cuLaunchKernel(kernel, c->grid[0], c->grid[1], c->grid[2], c->block[0], c->block[1],
                        c->block[2], c->shared_bytes, c->stream, arguments, extra);
}

}  // namespace driver
