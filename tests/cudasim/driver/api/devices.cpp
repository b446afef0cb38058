// Initialisation, and what a device says about itself.
#include <pthread.h>

#include "api/state.hpp"

using namespace cudasim;

namespace {

CUresult on_device(CUdevice device, const std::function<void()>& body) {
  return entry_point(Needs::Initialization, [&] {
    require(0 <= device && device < limits::devices(), "there is no such device", CUDA_ERROR_INVALID_DEVICE);
    body();
  });
}

// The list ends at its first invalid index, so device 0 is visible only if it comes first.
bool is_visible() {
  const char* list = getenv("CUDA_VISIBLE_DEVICES");
  return !list || (list[0] == '0' && (list[1] == '\0' || list[1] == ','));
}

int capability() { return setting("CUDASIM_CAPABILITY", 10 * limits::major + limits::minor); }

int attribute_value(CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return capability() / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return capability() % 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return limits::multiprocessors();
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return warp_size;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return limits::threads_per_block;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return limits::threads_per_multiprocessor;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return limits::blocks_per_multiprocessor;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X: return limits::block[0];
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return limits::block[1];
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return limits::block[2];
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return limits::grid[0];
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y: return limits::grid[1];
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return limits::grid[2];
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return limits::registers;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return limits::registers;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return limits::shared_per_block;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return limits::shared_per_block_opt_in;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return limits::shared_per_multiprocessor;
    case CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK: return limits::shared_reserved;
    case CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY: return 64 * 1024;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return 1'980'000;
    case CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO: return 2;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_MODE: return CU_COMPUTEMODE_DEFAULT;
    case CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH:
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY: return 1;
    case CU_DEVICE_ATTRIBUTE_INTEGRATED:
    case CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT:
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH: return 0;
    default: refuse("device attribute " + std::to_string(attribute));
  }
}

void after_fork_in_child() {
  driver().is_forked = true;
  driver().mutex.unlock();
}

}  // namespace

CUresult cuInit(unsigned flags) {
  return entry_point(Needs::Nothing, [&] {
    require(flags == 0, "the flags of cuInit must be 0");
    require(!driver().is_forked, "the process forked after cuInit", CUDA_ERROR_NOT_INITIALIZED);
    if (driver().is_initialized) return;
    require(is_visible(), "CUDA_VISIBLE_DEVICES hides the device", CUDA_ERROR_NO_DEVICE);
    pthread_atfork([] { driver().mutex.lock(); }, [] { driver().mutex.unlock(); }, after_fork_in_child);
    driver().is_initialized = true;
  });
}

CUresult cuDriverGetVersion(int* version) {
  return entry_point(Needs::Nothing, [&] { out(version) = setting("CUDASIM_DRIVER_VERSION", 13000); });
}

CUresult cuDeviceGetCount(int* count) {
  return entry_point(Needs::Initialization, [&] { out(count) = limits::devices(); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return on_device(ordinal, [&] { out(device) = ordinal; });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  return on_device(device, [&] {
    require(length > 0, "no room for the name");
    snprintf(&out(name), length, "CPU stand-in (not a GPU)");
  });
}

CUresult cuDeviceComputeCapability(int* major, int* minor, CUdevice device) {
  return on_device(device, [&] {
    out(major) = capability() / 10;
    out(minor) = capability() % 10;
  });
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  return on_device(device, [&] { out(bytes) = limits::memory(); });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return on_device(device, [&] { out(value) = attribute_value(attribute); });
}
