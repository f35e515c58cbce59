// How NVIDIA's libraries find the driver's functions.
#include <dlfcn.h>

#include "driver.h"

namespace driver {

static Status unsupported() { return NOT_SUPPORTED; }

// cuda.core refuses a driver that lacks a function, so those not written here fail when called.
API Status cuGetProcAddress_v2(const char* name, void** function, int, u64, int* missing) {
  static void* const self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, name == std::string("cuGetProcAddress") ? "cuGetProcAddress_v2" : name);
  if (!*function) *function = reinterpret_cast<void*>(unsupported);
  if (missing) *missing = 0;
  return OK;
}

// The private tables. NVRTC needs this symbol, and accepts the refusal.
API Status cuGetExportTable(void** table, void*) { return *table = nullptr, NOT_SUPPORTED; }

}  // namespace driver
