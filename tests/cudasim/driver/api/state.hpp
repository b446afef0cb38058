// Everything the driver remembers, and the frame in which each entry point runs.
// cuda.h gives the entry points their C linkage and their versioned names (cuMemAlloc_v2).
#pragma once
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "machine/threads.hpp"

namespace cudasim {

// Objects behind one kind of handle. Handles are never reused, so a stale one is always an error.
template <class Handle, class Object>
class Handles {
 public:
  explicit Handles(const char* kind, CUresult error = CUDA_ERROR_INVALID_HANDLE) : kind(kind), error(error) {}

  Handle add(Object object);

  Object& operator[](Handle handle) {
    auto found = objects.find(handle);
    if (found == objects.end()) fail(error, "%p is not a live %s", static_cast<void*>(handle), kind);
    return found->second;
  }

  void remove(Handle handle) {
    (*this)[handle];
    objects.erase(handle);
  }

  template <class Predicate>
  void remove_if(Predicate predicate) {
    for (auto next = objects.begin(); next != objects.end();) {
      next = predicate(next->second) ? objects.erase(next) : std::next(next);
    }
  }

  auto begin() { return objects.begin(); }
  auto end() { return objects.end(); }

 private:
  const char* kind;
  CUresult error;
  std::map<Handle, Object> objects;
};

u64 next_handle();

template <class Handle, class Object>
Handle Handles<Handle, Object>::add(Object object) {
  auto handle = reinterpret_cast<Handle>(next_handle());
  objects.emplace(handle, std::move(object));
  return handle;
}

using Work = std::function<void()>;
using Graph = std::vector<Work>;

// For each stream, how many of its first pieces of work are meant.
using Progress = std::map<CUstream, u64>;

struct Context {
  int references;  // 0 once destroyed: it may still be on some thread's stack
};

struct Capture {
  CUstreamCaptureMode mode;
  std::thread::id thread;
  Graph graph = {};
  bool is_invalidated = false;
};

struct Stream {
  CUcontext owner;
  bool is_blocking;
  std::optional<Capture> capture = {};
};

struct Event {
  CUcontext owner;
  bool is_timed;
  std::optional<double> recorded_milliseconds = {};
  Progress progress = {};
};

// A module's kernels, and the text that their instructions point into. A graph can outlive the module.
struct Program {
  std::string ptx;
  std::vector<Kernel> kernels;
};

struct Module {
  CUcontext owner;
  std::map<std::string, CUfunction> functions = {};
  std::map<std::string, std::pair<u64, u64>> globals = {};  // address and size
};

struct LoadedFunction {
  CUcontext owner;
  std::shared_ptr<const Kernel> kernel;
  int max_dynamic_shared;
};

struct Driver {
  std::mutex mutex;
  bool is_initialized = false;
  bool is_forked = false;
  std::optional<CUdevice> device;  // a process may make contexts on just one
  Memory memory;
  Handles<CUcontext, Context> contexts{"context", CUDA_ERROR_INVALID_CONTEXT};
  CUcontext primary = contexts.add({0});
  Handles<CUstream, Stream> streams{"stream"};
  Handles<CUevent, Event> events{"event"};
  Handles<CUmodule, Module> modules{"module"};
  Handles<CUfunction, LoadedFunction> functions{"function"};
  Handles<CUgraph, Graph> graphs{"graph", CUDA_ERROR_INVALID_VALUE};
  Handles<CUgraphExec, Graph> executables{"executable graph", CUDA_ERROR_INVALID_VALUE};
  u64 launches = 0, waits = 0, context_waits = 0, instantiations = 0;
  Progress submitted;
  Progress awaited;                     // by the host
  std::map<CUstream, Progress> follows;  // what a stream's next work would wait for on a GPU
  // A kernel's fault stays hidden until the host next waits. From then on every call returns it.
  std::optional<Failure> fault;
  bool fault_is_seen = false;
};

Driver& driver();

enum class Needs { Nothing, Initialization, Context };

// Runs `body` under the driver's lock, and turns a Failure into a return code.
CUresult entry_point(Needs needs, const std::function<void()>& body);

// The calling thread's context. Fails if there is none, or after a fault.
CUcontext current_context();

// Does `work` now, or records it if the stream is capturing.
void submit(CUstream stream, Work work);
// Work is done as it is submitted, so waiting only reveals a fault.
void wait_for_device();
// The host has waited for all that `stream` was given.
void note_wait(CUstream stream);
// For calls that may not be made during a capture: fails, and spoils the capture.
void forbid_during_capture(const char* action);

template <class T>
T& out(T* pointer) {
  require(pointer, "a null pointer for a result");
  return *pointer;
}

}  // namespace cudasim
