// Streams, events and graphs. A stream's work runs in order, on a thread of its own.
//
// The default stream and the blocking streams of its device wait for each other.
#include <chrono>
#include <condition_variable>
#include <deque>
#include <thread>
#include <utility>

#include "driver.h"

namespace driver {
namespace {

// Captured work replays in the order of capture, which respects every dependency.
struct Graph {
  std::vector<Work> work;
  bool invalid = false;
};

struct Stream {
  int device;
  bool blocking;
  Graph* capture = nullptr;
  std::deque<Work> queue = {};
  u64 submitted = 0, finished = 0;
};

// A place in a stream's work.
struct Mark {
  Stream* stream = nullptr;
  u64 count = 0;
  bool reached() const { return !stream || stream->finished >= count; }
};

using Clock = std::chrono::steady_clock;

struct Event {
  Mark mark;
  Graph* capture = nullptr;
  std::shared_ptr<Clock::time_point> time;
};

std::condition_variable& progress = forever<std::condition_variable>();
Stream* const default_streams = new Stream[DEVICES]{{0, true}, {1, true}};
std::vector<Stream*>& streams = *new std::vector{default_streams, default_streams + 1};

bool is_default(StreamHandle handle) { return handle <= 2; }

Stream* stream_of(StreamHandle handle) {
  if (!is_default(handle)) return reinterpret_cast<Stream*>(handle);
  return current_device() == NO_DEVICE ? nullptr : &default_streams[current_device()];
}

Mark end_of(Stream* stream) { return {stream, stream->submitted}; }

void reach(Mark mark) {
  Lock lock(tables);
  progress.wait(lock, [&] { return mark.reached(); });
}

void drain(Stream* stream) {
  Lock lock(tables);
  do {
    const Work work = std::move(stream->queue.front());
    stream->queue.pop_front();
    lock.unlock(), work(), lock.lock();
    ++stream->finished;
    progress.notify_all();
  } while (!stream->queue.empty());
}

void enqueue(Stream* stream, Work work) {
  stream->queue.push_back(std::move(work));
  if (stream->submitted++ == stream->finished) std::thread(drain, stream).detach();
}

Status order_after_others(Stream* stream) {
  Stream* const common = &default_streams[stream->device];
  for (Stream* other : streams) {
    const bool tied = stream == common ? other->blocking : stream->blocking && other == common;
    if (!tied || other == stream || other->device != stream->device) continue;
    if (other->capture) return other->capture->invalid = true, CAPTURE_IMPLICIT;
    if (const Mark mark = end_of(other); !mark.reached()) enqueue(stream, [=] { reach(mark); });
  }
  return OK;
}

Status refuse_during_capture(Stream* stream) {
  return stream->capture ? (stream->capture->invalid = true, CAPTURE_UNSUPPORTED) : OK;
}

}  // namespace

int device_of_stream(StreamHandle handle) {
  return stream_of(handle) ? stream_of(handle)->device : NO_DEVICE;
}

Status submit(StreamHandle handle, Work work) {
  const Lock lock(tables);
  Stream* const stream = stream_of(handle);
  if (!stream) return INVALID_CONTEXT;
  if (stream->capture) return stream->capture->work.push_back(std::move(work)), OK;
  if (const Status status = order_after_others(stream)) return status;
  return enqueue(stream, std::move(work)), OK;
}

Status wait_for_stream(StreamHandle handle) {
  Lock lock(tables);
  Stream* const stream = stream_of(handle);
  if (!stream) return INVALID_CONTEXT;
  note("wait", stream->device, handle);
  if (const Status status = refuse_during_capture(stream)) return status;
  if (const Status status = order_after_others(stream)) return status;
  progress.wait(lock, [mark = end_of(stream)] { return mark.reached(); });
  return fault();
}

Status wait_for_device(int device) {
  if (device == NO_DEVICE) return INVALID_CONTEXT;
  note("wait", device);
  Lock lock(tables);
  std::vector<Mark> marks;
  for (Stream* stream : streams)
    if (stream->device == device) marks.push_back(end_of(stream));
  for (Mark mark : marks) progress.wait(lock, [&] { return mark.reached(); });
  return fault();
}

API Status virtualWaitForAll() { return wait_for_device(0), wait_for_device(1); }

API Status cuCtxSynchronize() {
  for (const Lock lock(tables); Stream* stream : streams)
    if (stream->device == current_device() && stream->capture) return refuse_during_capture(stream);
  return wait_for_device(current_device());
}

API Status cuStreamCreate(Stream** stream, u32 non_blocking) {
  if (current_device() == NO_DEVICE) return INVALID_CONTEXT;
  const Lock lock(tables);
  return streams.push_back(*stream = new Stream{current_device(), !non_blocking}), OK;
}

API Status cuStreamCreateWithPriority(Stream** stream, u32 flags, int) {
  return cuStreamCreate(stream, flags);
}
API Status cuStreamDestroy(StreamHandle) { return OK; }  // events may still point into it
API Status cuStreamSynchronize(StreamHandle handle) { return wait_for_stream(handle); }
API Status cuLaunchHostFunc(StreamHandle handle, void (*f)(void*), void* data) {
  return submit(handle, [=] { f(data); });
}

API Status cuStreamGetFlags(StreamHandle handle, u32* non_blocking) {
  return *non_blocking = !is_default(handle) && !stream_of(handle)->blocking, OK;
}

API Status cuStreamGetDevice(StreamHandle handle, int* device) {
  return (*device = device_of_stream(handle)) == NO_DEVICE ? INVALID_CONTEXT : OK;
}

API Status cuStreamGetCtx(StreamHandle handle, u64* context) {
  return stream_of(handle) ? (*context = context_of(device_of_stream(handle)), OK)
                           : INVALID_CONTEXT;
}

API Status cuStreamQuery(StreamHandle handle) {
  const Lock lock(tables);
  Stream* const stream = stream_of(handle);
  if (!stream) return INVALID_CONTEXT;
  if (const Status status = refuse_during_capture(stream)) return status;
  return end_of(stream).reached() ? fault() : NOT_READY;
}

API Status cuEventCreate(Event** event, u32) { return *event = new Event, OK; }
API Status cuEventDestroy(Event* event) { return delete event, OK; }

API Status cuEventRecord(Event* event, StreamHandle handle) {
  const auto time = std::make_shared<Clock::time_point>();
  if (const Status status = submit(handle, [=] { *time = Clock::now(); })) return status;
  const Lock lock(tables);
  return *event = {end_of(stream_of(handle)), stream_of(handle)->capture, time}, OK;
}

API Status cuEventQuery(Event* event) {
  const Lock lock(tables);
  return event->mark.reached() ? fault() : NOT_READY;
}

API Status cuEventSynchronize(Event* event) {
  if (event->mark.stream) note("wait", event->mark.stream->device);
  return reach(event->mark), fault();
}

API Status cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  if (!start->time || !end->time) return INVALID_HANDLE;
  if (cuEventQuery(start) || cuEventQuery(end)) return NOT_READY;
  return *milliseconds =
             std::chrono::duration<float, std::milli>(*end->time - *start->time).count(),
         OK;
}

// A stream that waits for a captured event joins the capture.
API Status cuStreamWaitEvent(StreamHandle handle, Event* event, u32) {
  if (!event->capture) return submit(handle, [mark = event->mark] { reach(mark); });
  const Lock lock(tables);
  if (is_default(handle)) return event->capture->invalid = true, CAPTURE_IMPLICIT;
  return stream_of(handle)->capture = event->capture, OK;
}

API Status cuStreamBeginCapture(StreamHandle handle, int) {
  const Lock lock(tables);
  if (is_default(handle)) return CAPTURE_UNSUPPORTED;
  return stream_of(handle)->capture ? ILLEGAL_STATE : (stream_of(handle)->capture = new Graph, OK);
}

API Status cuStreamIsCapturing(StreamHandle handle, int* capturing) {
  const Lock lock(tables);
  return *capturing = !is_default(handle) && stream_of(handle)->capture, OK;
}

API Status cuStreamEndCapture(StreamHandle handle, Graph** graph) {
  const Lock lock(tables);
  if (is_default(handle) || !(*graph = stream_of(handle)->capture)) return ILLEGAL_STATE;
  for (Stream* stream : streams)
    if (stream->capture == *graph) stream->capture = nullptr;
  return (*graph)->invalid ? CAPTURE_INVALIDATED : OK;
}

API Status cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, u64) {
  return *executable = new Graph(*graph), OK;
}
API Status cuGraphDestroy(Graph* graph) { return delete graph, OK; }
API Status cuGraphExecDestroy(Graph* graph) { return delete graph, OK; }

API Status cuGraphLaunch(Graph* graph, StreamHandle handle) {
  return submit(handle, [all = graph->work] {
    for (const Work& work : all) work();
  });
}

}  // namespace driver
