// Launching kernels, and the limits that a launch must keep.
#include <cuda_occupancy.h>

#include "api/state.hpp"

using namespace cudasim;

namespace {

// By NVIDIA's own calculator, so that kernels and stand-in cannot share a misreading of the rules.
int blocks_per_multiprocessor(const LoadedFunction& function, int threads, size_t dynamic_shared) {
  cudaOccDeviceProp device;
  device.computeMajor = limits::major;
  device.computeMinor = limits::minor;
  device.maxThreadsPerBlock = limits::threads_per_block;
  device.maxThreadsPerMultiprocessor = limits::threads_per_multiprocessor;
  device.regsPerBlock = device.regsPerMultiprocessor = limits::registers;
  device.warpSize = warp_size;
  device.sharedMemPerBlock = limits::shared_per_block;
  device.sharedMemPerMultiprocessor = limits::shared_per_multiprocessor;
  device.sharedMemPerBlockOptin = limits::shared_per_block_opt_in;
  device.reservedSharedMemPerBlock = limits::shared_reserved;
  device.numSms = 1;

  cudaOccFuncAttributes attributes;
  attributes.maxThreadsPerBlock = function.kernel->max_threads;
  attributes.numRegs = function.kernel->hardware_registers;
  attributes.sharedSizeBytes = function.kernel->shared_bytes;
  attributes.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
  attributes.maxDynamicSharedSizeBytes = function.max_dynamic_shared;
  attributes.numBlockBarriers = 1;

  cudaOccDeviceState state;
  cudaOccResult result;
  auto error =
      cudaOccMaxActiveBlocksPerMultiprocessor(&result, &device, &attributes, &state, threads, dynamic_shared);
  require(error == CUDA_OCC_SUCCESS, "the block size is not valid");
  return result.activeBlocksPerMultiprocessor;
}

int max_threads(const LoadedFunction& function) {
  int threads = function.kernel->max_threads;
  while (threads > int(warp_size) && !blocks_per_multiprocessor(function, threads, 0)) {
    threads = round_up(threads, warp_size) - warp_size;
  }
  return threads;
}

void check_shape(const LoadedFunction& function, const Launch& launch) {
  for (int axis = 0; axis < 3; axis++) {
    if (launch.grid[axis] < 1 || launch.grid[axis] > limits::grid[axis]) {
      fail(CUDA_ERROR_INVALID_VALUE, "the grid's %c size is %u", "xyz"[axis], launch.grid[axis]);
    }
    if (launch.block[axis] < 1 || launch.block[axis] > limits::block[axis]) {
      fail(CUDA_ERROR_INVALID_VALUE, "the block's %c size is %u", "xyz"[axis], launch.block[axis]);
    }
  }
  u64 threads = volume(launch.block);
  if (threads > launch.kernel->max_threads) {
    fail(CUDA_ERROR_INVALID_VALUE, "%lu threads in a block; the limit is %u", threads,
         launch.kernel->max_threads);
  }
  if (launch.dynamic_shared > u32(function.max_dynamic_shared)) {
    fail(CUDA_ERROR_INVALID_VALUE, "%u bytes of dynamic shared memory; the limit is %d",
         launch.dynamic_shared, function.max_dynamic_shared);
  }
  u64 resident = blocks_per_multiprocessor(function, threads, launch.dynamic_shared);
  require(resident > 0, "the block needs too many registers", CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
  if (launch.is_cooperative && volume(launch.grid) > resident * limits::multiprocessors()) {
    fail(CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE, "%lu blocks; only %lu can be resident", volume(launch.grid),
         resident * limits::multiprocessors());
  }
}

std::vector<u8> parameters_from_pointers(const Kernel& kernel, void** pointers) {
  std::vector<u8> bytes(kernel.parameter_bytes);
  for (size_t i = 0; i < kernel.parameters.size(); i++) {
    require(pointers && pointers[i], "a kernel parameter is missing");
    memcpy(&bytes[kernel.parameters[i].offset], pointers[i], kernel.parameters[i].size);
  }
  return bytes;
}

std::vector<u8> parameters_from_buffer(const Kernel& kernel, void** extra) {
  const u8* buffer = nullptr;
  size_t size = 0;
  for (; extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) buffer = static_cast<u8*>(extra[1]);
    else if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE && extra[1]) size = *static_cast<size_t*>(extra[1]);
    else fail(CUDA_ERROR_INVALID_VALUE, "an unknown key in `extra`");
  }
  if (size != kernel.parameter_bytes || (size && !buffer)) {
    fail(CUDA_ERROR_INVALID_VALUE, "%zu bytes of parameters; %s takes %u", size, kernel.name.c_str(),
         kernel.parameter_bytes);
  }
  return {buffer, buffer + size};
}

CUresult launch_kernel(CUfunction handle, Launch launch, CUstream stream, void** pointers, void** extra) {
  return entry_point(Needs::Context, [&] {
    const LoadedFunction& function = driver().functions[handle];
    require(function.owner == current_context(), "the function is from another context",
            CUDA_ERROR_INVALID_HANDLE);
    require(!(pointers && extra), "both `kernelParams` and `extra` are given");
    launch.kernel = function.kernel.get();
    check_shape(function, launch);
    launch.parameters = extra ? parameters_from_buffer(*launch.kernel, extra)
                              : parameters_from_pointers(*launch.kernel, pointers);
    submit(stream, [launch = std::move(launch), keep_alive = function.kernel] {
      driver().launches++;
      execute(launch, driver().memory);
    });
  });
}

}  // namespace

CUresult cuLaunchKernel(CUfunction function, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x, u32 block_y,
                        u32 block_z, u32 shared, CUstream stream, void** pointers, void** extra) {
  Launch launch = {nullptr, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared, false, {}};
  return launch_kernel(function, launch, stream, pointers, extra);
}

CUresult cuLaunchCooperativeKernel(CUfunction function, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x,
                                   u32 block_y, u32 block_z, u32 shared, CUstream stream, void** pointers) {
  Launch launch = {nullptr, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared, true, {}};
  return launch_kernel(function, launch, stream, pointers, nullptr);
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction function, int threads,
                                                     size_t shared) {
  return entry_point(Needs::Context, [&] {
    out(blocks) = blocks_per_multiprocessor(driver().functions[function], threads, shared);
  });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction handle) {
  return entry_point(Needs::Context, [&] {
    const LoadedFunction& function = driver().functions[handle];
    out(value) = [&]() -> int {
      switch (attribute) {
        case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return max_threads(function);
        case CU_FUNC_ATTRIBUTE_NUM_REGS: return function.kernel->hardware_registers;
        case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES: return function.kernel->hardware_stack_bytes;
        case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: return function.kernel->shared_bytes;
        case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: return function.max_dynamic_shared;
        default: refuse("function attribute " + std::to_string(attribute));
      }
    }();
  });
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
  return entry_point(Needs::Context, [&] {
    LoadedFunction& function = driver().functions[handle];
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
      refuse("setting function attribute " + std::to_string(attribute));
    }
    int limit = limits::shared_per_block_opt_in - function.kernel->shared_bytes;
    if (value < 0 || value > limit) {
      fail(CUDA_ERROR_INVALID_VALUE, "%d bytes of dynamic shared memory; the limit is %d", value, limit);
    }
    function.max_dynamic_shared = value;
  });
}

// PyCUDA calls this before a launch, and then gives the shape again to cuLaunchKernel.
CUresult cuFuncSetBlockShape(CUfunction function, int, int, int) {
  return entry_point(Needs::Context, [&] { driver().functions[function]; });
}

// Not part of CUDA: lets a test count the kernels that have run, those in graphs included.
extern "C" u64 cudasimLaunchCount() {
  std::lock_guard lock(driver().mutex);
  return driver().launches;
}
