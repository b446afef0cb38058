// Contexts, and each host thread's stack of them.
#include "api/state.hpp"

using namespace cudasim;

namespace {

// Never destroyed: PyCUDA pops contexts after the thread's own destructors have run.
std::vector<CUcontext>& stack() {
  thread_local auto& contexts = *new std::vector<CUcontext>;
  return contexts;
}

void require_device(CUdevice device) {
  require(0 <= device && device < limits::devices(), "there is no such device", CUDA_ERROR_INVALID_DEVICE);
  if (driver().device.value_or(device) != device) refuse("contexts on two devices in one process");
  driver().device = device;
}

void destroy(CUcontext context) {
  auto is_owned = [&](const auto& object) { return object.owner == context; };
  driver().contexts[context].references = 0;
  driver().memory.release_all(context);
  driver().streams.remove_if(is_owned);
  driver().events.remove_if(is_owned);
  driver().modules.remove_if(is_owned);
  driver().functions.remove_if(is_owned);
}

void pop_if_current(CUcontext context) {
  if (!stack().empty() && stack().back() == context) stack().pop_back();
}

}  // namespace

CUcontext cudasim::current_context() {
  require(!stack().empty(), "this thread has no current context", CUDA_ERROR_INVALID_CONTEXT);
  require(driver().contexts[stack().back()].references > 0, "its last user has let go of it",
          CUDA_ERROR_CONTEXT_IS_DESTROYED);
  if (driver().fault_is_seen) throw *driver().fault;
  return stack().back();
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return entry_point(Needs::Initialization, [&] {
    require_device(device);
    out(context) = driver().primary;
    driver().contexts[driver().primary].references++;
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return entry_point(Needs::Initialization, [&] {
    require_device(device);
    int& references = driver().contexts[driver().primary].references;
    require(references > 0, "the primary context is not retained", CUDA_ERROR_INVALID_CONTEXT);
    if (--references == 0) destroy(driver().primary);
  });
}

CUresult cuCtxCreate(CUcontext* context, CUctxCreateParams* parameters, unsigned, CUdevice device) {
  return entry_point(Needs::Initialization, [&] {
    require_device(device);
    if (parameters && (parameters->numExecAffinityParams || parameters->cigParams))
      refuse("context parameters");
    stack().push_back(out(context) = driver().contexts.add({1}));
  });
}

CUresult cuCtxDestroy(CUcontext context) {
  return entry_point(Needs::Initialization, [&] {
    require(context != driver().primary && driver().contexts[context].references > 0,
            "not a live context from cuCtxCreate", CUDA_ERROR_INVALID_CONTEXT);
    destroy(context);
    pop_if_current(context);
  });
}

// PyCUDA's destructor calls this even on the primary context, which others may still be using.
CUresult cuCtxDetach(CUcontext context) {
  return entry_point(Needs::Initialization, [&] {
    require(!stack().empty() && stack().back() == context, "the context is not current",
            CUDA_ERROR_INVALID_CONTEXT);
    if (context != driver().primary) destroy(context);
    stack().pop_back();
  });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return entry_point(Needs::Initialization, [&] {
    driver().contexts[context];
    stack().push_back(context);
  });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return entry_point(Needs::Initialization, [&] {
    require(!stack().empty(), "this thread has no current context", CUDA_ERROR_INVALID_CONTEXT);
    if (context) *context = stack().back();
    stack().pop_back();
  });
}

// Replaces the top of the stack; null pops it.
CUresult cuCtxSetCurrent(CUcontext context) {
  return entry_point(Needs::Initialization, [&] {
    if (context) driver().contexts[context];
    if (!stack().empty()) stack().pop_back();
    if (context) stack().push_back(context);
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return entry_point(Needs::Initialization,
                     [&] { out(context) = stack().empty() ? nullptr : stack().back(); });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return entry_point(Needs::Context, [&] { out(device) = *driver().device; });
}
