# The driver's entry points. They are found at run time, so building needs no CUDA.
# The caller has made the context current. Stream 0 is the legacy default stream.

ctypedef unsigned int uint
ctypedef unsigned long long device_address

cdef int (*cu_launch_kernel)(
    void*, uint, uint, uint, uint, uint, uint, uint, void*, void**, void**) noexcept nogil
cdef int (*cu_launch_cooperative)(
    void*, uint, uint, uint, uint, uint, uint, uint, void*, void**) noexcept nogil
cdef int (*cu_memcpy_to_host)(void*, device_address, size_t) noexcept nogil
cdef int (*cu_memcpy_to_device)(device_address, const void*, size_t) noexcept nogil
cdef int (*cu_memcpy_to_host_async)(void*, device_address, size_t, void*) noexcept nogil
cdef int (*cu_memcpy_to_device_async)(device_address, const void*, size_t, void*) noexcept nogil
cdef int (*cu_context_synchronize)() noexcept nogil
cdef int (*cu_memset_words)(device_address, uint, size_t, void*) noexcept nogil
cdef int (*cu_stream_create)(void**, uint) noexcept nogil
cdef int (*cu_stream_destroy)(void*) noexcept nogil
cdef int (*cu_stream_synchronize)(void*) noexcept nogil
cdef int (*cu_begin_capture)(void*, int) noexcept nogil
cdef int (*cu_end_capture)(void*, void**) noexcept nogil
cdef int (*cu_graph_instantiate)(void**, void*, unsigned long long) noexcept nogil
cdef int (*cu_graph_launch)(void*, void*) noexcept nogil
cdef int (*cu_graph_destroy)(void*) noexcept nogil
cdef int (*cu_graph_exec_destroy)(void*) noexcept nogil
cdef int (*cu_get_error_string)(int, const char**) noexcept nogil

cdef object capturing = RLock()  # to wait for the whole context would spoil a capture on any thread


def bind_driver(address_of):
    """Take the driver's entry points from `address_of`, which maps a symbol to its address."""
    (<uintptr_t*>&cu_launch_kernel)[0] = address_of("cuLaunchKernel")
    (<uintptr_t*>&cu_launch_cooperative)[0] = address_of("cuLaunchCooperativeKernel")
    (<uintptr_t*>&cu_memcpy_to_host)[0] = address_of("cuMemcpyDtoH_v2")
    (<uintptr_t*>&cu_memcpy_to_device)[0] = address_of("cuMemcpyHtoD_v2")
    (<uintptr_t*>&cu_memcpy_to_host_async)[0] = address_of("cuMemcpyDtoHAsync_v2")
    (<uintptr_t*>&cu_memcpy_to_device_async)[0] = address_of("cuMemcpyHtoDAsync_v2")
    (<uintptr_t*>&cu_context_synchronize)[0] = address_of("cuCtxSynchronize")
    (<uintptr_t*>&cu_memset_words)[0] = address_of("cuMemsetD32Async")
    (<uintptr_t*>&cu_stream_create)[0] = address_of("cuStreamCreate")
    (<uintptr_t*>&cu_stream_destroy)[0] = address_of("cuStreamDestroy_v2")
    (<uintptr_t*>&cu_stream_synchronize)[0] = address_of("cuStreamSynchronize")
    (<uintptr_t*>&cu_begin_capture)[0] = address_of("cuStreamBeginCapture_v2")
    (<uintptr_t*>&cu_end_capture)[0] = address_of("cuStreamEndCapture")
    (<uintptr_t*>&cu_graph_instantiate)[0] = address_of("cuGraphInstantiateWithFlags")
    (<uintptr_t*>&cu_graph_launch)[0] = address_of("cuGraphLaunch")
    (<uintptr_t*>&cu_graph_destroy)[0] = address_of("cuGraphDestroy")
    (<uintptr_t*>&cu_graph_exec_destroy)[0] = address_of("cuGraphExecDestroy")
    (<uintptr_t*>&cu_get_error_string)[0] = address_of("cuGetErrorString")


cpdef int check_driver(int status) except -1 nogil:
    cdef const char* text = NULL
    if status:
        cu_get_error_string(status, &text)
        with gil:
            raise RuntimeError(f"CUDA error {status}: {text.decode() if text != NULL else 'unknown'}")
    return 0


cdef int synchronise(int64_t stream) except -1 nogil:
    return check_driver(cu_stream_synchronize(<void*>stream))


def wait_for_stream(int64_t stream):
    with nogil:
        synchronise(stream)


def wait_for_context():
    cdef int status
    with capturing, nogil:
        status = cu_context_synchronize()
    check_driver(status)


cdef int download(void* target, int64_t address, size_t nbytes, int64_t stream) except -1 nogil:
    if nbytes and stream:
        check_driver(cu_memcpy_to_host_async(target, address, nbytes, <void*>stream))
        return synchronise(stream)
    return check_driver(cu_memcpy_to_host(target, address, nbytes)) if nbytes else 0


def copy_to_host(array, int64_t address, int64_t stream):
    cdef int64_t target = host_address(array), nbytes = array.nbytes
    with nogil:
        download(<void*>target, address, nbytes, stream)


def copy_to_device(int64_t address, array, int64_t stream):
    """Returns when `array` may change."""
    cdef int64_t source = host_address(array), nbytes = array.nbytes
    with nogil:
        if nbytes and stream:
            check_driver(cu_memcpy_to_device_async(address, <void*>source, nbytes, <void*>stream))
            synchronise(stream)
        elif nbytes:
            check_driver(cu_memcpy_to_device(address, <void*>source, nbytes))
