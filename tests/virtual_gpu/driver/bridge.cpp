// C functions that call Python ones, for cupy_runtime.py. A ctypes callback would swallow their
// exceptions. CuPy calls these with the GIL held, and with integers and pointers only.
#include <utility>

#include "driver.h"

extern "C" {
void* PyObject_CallFunction(void* function, const char* format, ...);
long PyLong_AsLong(void* object);
void Py_DecRef(void* object);
}

namespace driver {
namespace {

struct Bridge {
  void* function;
  bool returns_object;
  long on_error;
};
constexpr int MOST_BRIDGES = 160;
Bridge bridges[MOST_BRIDGES];
int bridges_used = 0;

// A function with fewer arguments gets junk for the rest, which Python ignores.
[[gnu::noinline]] long cross(long a, long b, long c, long d, long e, long f, const Bridge& bridge) {
  void* const result = PyObject_CallFunction(bridge.function, "llllll", a, b, c, d, e, f);
  if (!result) return bridge.on_error;  // the exception stays set, and Cython passes it on
  if (bridge.returns_object) return reinterpret_cast<long>(result);
  const long value = PyLong_AsLong(result);
  return Py_DecRef(result), value;
}

template <int I> long entrance(long a, long b, long c, long d, long e, long f) {
  return cross(a, b, c, d, e, f, bridges[I]);
}

}  // namespace

API void* virtualBridge(void* function, bool returns_object, long on_error) {
  static constexpr auto ENTRANCES = []<int... I>(std::integer_sequence<int, I...>) {
    return std::array{entrance<I>...};
  }(std::make_integer_sequence<int, MOST_BRIDGES>());
  if (bridges_used == MOST_BRIDGES) return nullptr;
  bridges[bridges_used] = {function, returns_object, on_error};
  return reinterpret_cast<void*>(ENTRANCES[bridges_used++]);
}

}  // namespace driver
