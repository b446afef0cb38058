// Streams, events and graphs. Work is done at once, in the order it is submitted.
#include <chrono>
#include <utility>

#include "api/state.hpp"

using namespace cudasim;

namespace {

[[noreturn]] void spoil(Capture& capture, CUresult code, const char* action) {
  capture.is_invalidated = true;
  fail(code, "%s while a stream is capturing", action);
}

bool is_legacy(CUstream stream) { return !stream || stream == CU_STREAM_LEGACY; }
bool is_built_in(CUstream stream) { return is_legacy(stream) || stream == CU_STREAM_PER_THREAD; }
CUstream key_of(CUstream stream) { return is_legacy(stream) ? CU_STREAM_LEGACY : stream; }

void merge(Progress& into, const Progress& other) {
  for (auto [stream, count] : other) into[stream] = std::max(into[stream], count);
}

Progress progress_of(CUstream stream) {
  Progress progress = driver().follows[key_of(stream)];
  progress[key_of(stream)] = driver().submitted[key_of(stream)];
  return progress;
}

// The capture that work on this stream would go into, or null.
Capture* capture_of(CUstream handle) {
  if (is_legacy(handle)) {
    for (auto& [other, stream] : driver().streams) {
      if (stream.capture && stream.is_blocking) {
        spoil(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "using the legacy stream");
      }
    }
  }
  if (is_built_in(handle)) return nullptr;
  Stream& stream = driver().streams[handle];
  require(stream.owner == current_context(), "the stream is from another context", CUDA_ERROR_INVALID_HANDLE);
  return stream.capture ? &*stream.capture : nullptr;
}

void perform(const Work& work) {
  if (driver().fault) return;
  try {
    work();
  } catch (const Failure& failure) {
    driver().fault = failure;
  }
}

CUresult wait_for_stream(CUstream stream) {
  return entry_point(Needs::Context, [&] {
    if (Capture* capture = capture_of(stream))
      spoil(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "waiting");
    driver().waits++;
    note_wait(stream);
    wait_for_device();
  });
}

CUresult wait_for_event(CUevent event) {
  return entry_point(Needs::Context, [&] {
    merge(driver().awaited, driver().events[event].progress);
    wait_for_device();
  });
}

}  // namespace

void cudasim::submit(CUstream stream, Work work) {
  Capture* capture = capture_of(stream);
  driver().submitted[key_of(stream)]++;
  if (!capture) return perform(work);
  require(!capture->is_invalidated, "an earlier call failed", CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  capture->graph.push_back(std::move(work));
}

void cudasim::note_wait(CUstream stream) { merge(driver().awaited, progress_of(stream)); }

void cudasim::wait_for_device() {
  if (!driver().fault) return;
  driver().fault_is_seen = true;
  throw *driver().fault;
}

void cudasim::forbid_during_capture(const char* action) {
  for (auto& [handle, stream] : driver().streams) {
    if (!stream.capture || stream.capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED) continue;
    if (stream.capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL ||
        stream.capture->thread == std::this_thread::get_id()) {
      spoil(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, action);
    }
  }
}

CUresult cuCtxSynchronize() {
  return entry_point(Needs::Context, [&] {
    for (auto& [handle, stream] : driver().streams) {
      if (stream.capture) spoil(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "waiting");
    }
    driver().context_waits++;
    driver().awaited = driver().submitted;
    wait_for_device();
  });
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return entry_point(Needs::Context, [&] {
    require(flags == CU_STREAM_DEFAULT || flags == CU_STREAM_NON_BLOCKING, "unknown flags");
    out(stream) = driver().streams.add({current_context(), flags == CU_STREAM_DEFAULT});
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return entry_point(Needs::Context, [&] { driver().streams.remove(stream); });
}

CUresult cuStreamSynchronize(CUstream stream) { return wait_for_stream(stream); }
CUresult cuStreamQuery(CUstream stream) { return wait_for_stream(stream); }

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  return entry_point(Needs::Context, [&] {
    if (flags || capture_of(stream)) refuse("events in a stream capture");
    merge(driver().follows[key_of(stream)], driver().events[event].progress);
  });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return entry_point(Needs::Context, [&] {
    if (flags & CU_EVENT_INTERPROCESS) refuse("events shared between processes");
    require(!(flags & ~(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING)), "unknown flags");
    out(event) = driver().events.add({current_context(), !(flags & CU_EVENT_DISABLE_TIMING)});
  });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return entry_point(Needs::Context, [&] {
    if (capture_of(stream)) refuse("events in a stream capture");
    std::chrono::duration<double, std::milli> now = std::chrono::steady_clock::now().time_since_epoch();
    driver().events[event].recorded_milliseconds = now.count();
    driver().events[event].progress = progress_of(stream);
  });
}

CUresult cuEventSynchronize(CUevent event) { return wait_for_event(event); }
CUresult cuEventQuery(CUevent event) { return wait_for_event(event); }

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return entry_point(Needs::Context, [&] {
    const Event &first = driver().events[start], &last = driver().events[end];
    require(first.is_timed && last.is_timed && first.recorded_milliseconds && last.recorded_milliseconds,
            "an event is not recorded, or has timing disabled", CUDA_ERROR_INVALID_HANDLE);
    out(milliseconds) = *last.recorded_milliseconds - *first.recorded_milliseconds;
  });
}

CUresult cuEventDestroy(CUevent event) {
  return entry_point(Needs::Context, [&] { driver().events.remove(event); });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return entry_point(Needs::Context, [&] {
    require(!is_legacy(stream), "the legacy stream cannot capture", CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    if (is_built_in(stream)) refuse("capture on the per-thread stream");
    require(unsigned(mode) <= CU_STREAM_CAPTURE_MODE_RELAXED, "an unknown capture mode");
    require(!capture_of(stream), "the stream is already capturing", CUDA_ERROR_ILLEGAL_STATE);
    driver().streams[stream].capture = Capture{mode, std::this_thread::get_id()};
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return entry_point(Needs::Context, [&] {
    out(graph) = nullptr;
    require(!is_built_in(stream) && capture_of(stream), "the stream is not capturing",
            CUDA_ERROR_ILLEGAL_STATE);
    Capture capture = *std::exchange(driver().streams[stream].capture, std::nullopt);
    require(capture.mode == CU_STREAM_CAPTURE_MODE_RELAXED || capture.thread == std::this_thread::get_id(),
            "another thread began the capture", CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
    require(!capture.is_invalidated, "an earlier call failed", CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    *graph = driver().graphs.add(std::move(capture.graph));
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long flags) {
  return entry_point(Needs::Context, [&] {
    if (flags) refuse("graph instantiation flags");
    driver().instantiations++;
    out(executable) = driver().executables.add(driver().graphs[graph]);
  });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  return entry_point(Needs::Context, [&] {
    if (capture_of(stream)) refuse("launching a graph in a stream capture");
    for (const Work& work : driver().executables[executable]) submit(stream, work);
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return entry_point(Needs::Initialization, [&] { driver().graphs.remove(graph); });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return entry_point(Needs::Initialization, [&] { driver().executables.remove(executable); });
}

// Not part of CUDA: these let a test count the host's waits for a stream and for the whole context,
// the graphs made, and the kernels, copies and fills given to one stream.
extern "C" u64 cudasimWaitCount() {
  std::lock_guard lock(driver().mutex);
  return driver().waits;
}

extern "C" u64 cudasimContextWaitCount() {
  std::lock_guard lock(driver().mutex);
  return driver().context_waits;
}

extern "C" u64 cudasimGraphCount() {
  std::lock_guard lock(driver().mutex);
  return driver().instantiations;
}

extern "C" u64 cudasimWorkCount(CUstream stream) {
  std::lock_guard lock(driver().mutex);
  return driver().submitted[key_of(stream)];
}

// Whether, on a GPU, the next work of `later` would follow the first `count` pieces of that of `earlier`,
// by events or by waits of the host. The legacy stream's implicit waits do not count.
extern "C" int cudasimFollows(CUstream later, CUstream earlier, u64 count) {
  std::lock_guard lock(driver().mutex);
  return std::max(progress_of(later)[key_of(earlier)], driver().awaited[key_of(earlier)]) >= count;
}
