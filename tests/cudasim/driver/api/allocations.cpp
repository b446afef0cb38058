// Allocating, copying and filling memory.
#include "api/state.hpp"

using namespace cudasim;

namespace {

u8* device_bytes(CUdeviceptr address, size_t size) { return driver().memory.bytes_at(address, size); }

u8* host_bytes(const void* pointer, size_t size) {
  auto address = reinterpret_cast<u64>(pointer);
  require(pointer, "a null host pointer");
  if (Allocation* allocation = driver().memory.find(address, 1)) {
    require(allocation->is_host, "a device pointer where a host pointer belongs");
    require(allocation->contains(address, size), "the copy overruns a page-locked allocation");
  }
  return reinterpret_cast<u8*>(address);
}

u8* bytes_of(CUdeviceptr address, size_t size) { return device_bytes(address, size); }
u8* bytes_of(const void* pointer, size_t size) { return host_bytes(pointer, size); }

// A graph may replay the work after the memory is freed, so it looks the addresses up again.
template <class To, class From>
CUresult copy(To to, From from, size_t size, CUstream stream, bool waits) {
  return entry_point(Needs::Context, [&] {
    if (size) bytes_of(to, size), bytes_of(from, size);
    submit(stream, [=] {
      if (size) memmove(bytes_of(to, size), bytes_of(from, size), size);
    });
    if (waits) note_wait(stream), wait_for_device();
  });
}

template <class T>
CUresult fill(CUdeviceptr address, T value, size_t count, CUstream stream) {
  return entry_point(Needs::Context, [&] {
    require(address % sizeof(T) == 0, "the address is not aligned to the element");
    require(count <= SIZE_MAX / sizeof(T), "the count is too large");
    if (count) device_bytes(address, count * sizeof(T));
    submit(stream, [=] {
      if (count) std::fill_n(reinterpret_cast<T*>(device_bytes(address, count * sizeof(T))), count, value);
    });
  });
}

Allocation& allocate(size_t size, bool is_host) {
  forbid_during_capture("allocating");
  return driver().memory.allocate(size, is_host, current_context());
}

CUresult release(u64 address, bool is_host) {
  return entry_point(Needs::Context, [&] {
    forbid_during_capture("freeing");
    driver().memory.release(address, is_host);
  });
}

}  // namespace

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  return entry_point(Needs::Context, [&] { out(address) = allocate(size, false).address; });
}

CUresult cuMemHostAlloc(void** pointer, size_t size, unsigned flags) {
  return entry_point(Needs::Context, [&] {
    unsigned known = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED;
    require(!(flags & ~known), "unknown flags");
    out(pointer) = allocate(size, true).bytes;
  });
}

CUresult cuMemAllocHost(void** pointer, size_t size) { return cuMemHostAlloc(pointer, size, 0); }
CUresult cuMemFree(CUdeviceptr address) { return release(address, false); }
CUresult cuMemFreeHost(void* pointer) { return release(reinterpret_cast<u64>(pointer), true); }

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* pointer, unsigned flags) {
  return entry_point(Needs::Context, [&] {
    Allocation* allocation = driver().memory.find(reinterpret_cast<u64>(pointer), 1);
    require(flags == 0 && allocation && allocation->is_host, "not page-locked memory, or flags are not 0");
    out(address) = reinterpret_cast<u64>(pointer);
  });
}

CUresult cuMemGetInfo(size_t* available, size_t* total) {
  return entry_point(Needs::Context, [&] {
    out(available) = driver().memory.available();
    out(total) = limits::memory();
  });
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size) {
  return copy(to, from, size, nullptr, true);
}
CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) { return copy(to, from, size, nullptr, true); }
CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t size) {
  return copy(to, from, size, nullptr, false);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  return copy(to, from, size, stream, false);
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  return copy(to, from, size, stream, false);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return copy(to, from, size, stream, false);
}

CUresult cuMemsetD8(CUdeviceptr to, u8 value, size_t count) { return fill(to, value, count, nullptr); }
CUresult cuMemsetD16(CUdeviceptr to, u16 value, size_t count) { return fill(to, value, count, nullptr); }
CUresult cuMemsetD32(CUdeviceptr to, u32 value, size_t count) { return fill(to, value, count, nullptr); }

CUresult cuMemsetD8Async(CUdeviceptr to, u8 value, size_t count, CUstream stream) {
  return fill(to, value, count, stream);
}

CUresult cuMemsetD16Async(CUdeviceptr to, u16 value, size_t count, CUstream stream) {
  return fill(to, value, count, stream);
}

CUresult cuMemsetD32Async(CUdeviceptr to, u32 value, size_t count, CUstream stream) {
  return fill(to, value, count, stream);
}

CUresult cuPointerGetAttribute(void* data, CUpointer_attribute attribute, CUdeviceptr address) {
  return entry_point(Needs::Initialization, [&] {
    if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) refuse("a pointer's attributes but its device");
    require(driver().memory.find(address, 1), "the pointer is in no allocation");
    out(static_cast<int*>(data)) = *driver().device;
  });
}
