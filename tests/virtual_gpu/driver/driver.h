// A stand-in for libcuda.so.1. Functions named cu* are NVIDIA's documented driver API; those named
// virtual* are for the Python side. One lock guards all tables, and is never held while work runs.
#pragma once
#include <functional>
#include <mutex>
#include <string>

#include "../ptx/program.h"

#define API extern "C" __attribute__((visibility("default")))

namespace driver {

using ptx::u32, ptx::u64, ptx::u8;

enum Status {  // CUresult
  OK = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  INVALID_DEVICE = 101,
  INVALID_IMAGE = 200,
  INVALID_CONTEXT = 201,
  NO_BINARY_FOR_GPU = 209,
  INVALID_PTX = 218,
  INVALID_HANDLE = 400,
  ILLEGAL_STATE = 401,
  NOT_FOUND = 500,
  NOT_READY = 600,
  NOT_SUPPORTED = 801,
  CAPTURE_UNSUPPORTED = 900,
  CAPTURE_INVALIDATED = 901,
  CAPTURE_IMPLICIT = 906,
  LAST = 999,
};

// Never destroyed: a stream's thread may outlive main().
template <class T> T& forever() { return *new T; }

inline std::mutex& tables = forever<std::mutex>();
using Lock = std::unique_lock<std::mutex>;

// devices.cpp
constexpr int DEVICES = 2, NO_DEVICE = -1;
int current_device();
u64 context_of(int device);
int capability();
u32 most_shared_bytes();  // that a kernel can opt into

// reports.cpp
void note(const char* kind, int device, u64 stream = 0, const std::string& detail = "");
void report(const ptx::Fault& fault);
Status fault();  // sticky, as on a GPU
bool skipping();

// streams.cpp. A handle of 0, 1 or 2 is the current device's default stream.
using Work = std::function<void()>;
using StreamHandle = u64;
int device_of_stream(StreamHandle stream);
Status submit(StreamHandle stream, Work work);
Status wait_for_stream(StreamHandle stream);
Status wait_for_device(int device);

// memory.cpp
ptx::Region find_global(u64 address, int device);

}  // namespace driver
