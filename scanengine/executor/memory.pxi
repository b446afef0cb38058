# Blocks of memory, on the host or on a device.

cdef enum:
    ALIGNMENT = 64

cdef struct Slot:
    int64_t address, capacity
    int64_t requested  # the most that this call has asked of it

cdef struct Request:
    int64_t slot
    int64_t keeps  # whether the slot's contents must survive its growth
    int64_t number  # by which a refusal names it

cdef struct Result:
    int64_t slot, offset  # the offset is in bytes
    int64_t shape  # a list

cdef enum:  # NumPy's letters for the kinds of dtype
    SIGNED = 105
    BOOLEAN = 98

cdef struct Place:
    int64_t address
    int64_t mirror  # the same array on the host, or 0
    int64_t offset, width
    int64_t kind

cdef struct Allreduce:  # a vector of floats
    int64_t address, length, width


cdef void* zeroed(size_t count, size_t size) except NULL:
    cdef void* memory = calloc(count + 1, size)
    if memory == NULL:
        raise MemoryError()
    return memory


cdef class Allocation:
    """Memory that lasts as long as this object does, by keeping `owner` alive."""

    cdef readonly int64_t address, nbytes
    cdef readonly object owner

    def __init__(self, address, nbytes, owner):
        self.address, self.nbytes, self.owner = address, nbytes, owner


cdef class HostAllocation(Allocation):
    def __init__(self, int64_t nbytes):
        cdef void* memory = NULL
        if posix_memalign(&memory, ALIGNMENT, nbytes):
            raise MemoryError()
        self.address, self.nbytes = <uintptr_t>memory, nbytes

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, <void*><uintptr_t>self.address, self.nbytes, False, flags)

    def __dealloc__(self):
        free(<void*><uintptr_t>self.address)


cdef class Memory:
    """The host's memory. A device overrides these methods, and adds ``upload(array, block to reuse)``."""

    cdef bint is_host

    def __init__(self, is_host=True):
        self.is_host = is_host

    cpdef Allocation allocate(self, int64_t nbytes):
        return HostAllocation(nbytes)

    cpdef copy(self, Allocation target, Allocation source):
        memcpy(<void*><uintptr_t>target.address, <void*><uintptr_t>source.address, source.nbytes)

    cpdef view(self, Allocation block, int64_t offset, tuple shape, dtype):
        return ndarray(shape, dtype, block, offset if offset < block.nbytes else 0)


cdef inline bint is_shared(list blocks, int at):
    """Whether anything but the list refers to the block: a result that the caller has kept."""
    cdef Py_ssize_t ours = 2  # the list, and the variable below
    cdef object block = blocks[at]
    return block is not None and Py_REFCNT(block) > ours


cdef int64_t host_address(array) except -1:
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_SIMPLE)
    cdef int64_t address = <uintptr_t>view.buf
    PyBuffer_Release(&view)
    return address


cdef int sum_over_ranks(const Allreduce* vector, bint is_host, int64_t stream) except -1 with gil:
    """A GPU's vector goes through the host, which every MPI can read."""
    cdef int64_t nbytes = vector.length * vector.width
    dtype = f"f{vector.width}"
    if is_host:
        memory = PyMemoryView_FromMemory(<char*><uintptr_t>vector.address, nbytes, PyBUF_WRITE)
        allreduce(ndarray(vector.length, dtype, memory))
        return 0
    array = empty(vector.length, dtype)
    copy_to_host(array, vector.address, stream)
    allreduce(array)
    copy_to_device(vector.address, array, stream)
    return 0


cdef int read_scalar(const Place* place, bint is_host, int64_t stream, int64_t* result) except -1 nogil:
    cdef unsigned long long bits = 0  # filled from its low end, so the host must be little-endian
    cdef int unused = 64 - 8 * place.width
    if is_host or place.mirror:
        memcpy(&bits, <void*><uintptr_t>((place.mirror or place.address) + place.offset), place.width)
    else:
        download(&bits, place.address + place.offset, place.width, stream)
    if place.kind == SIGNED:
        result[0] = <int64_t>(bits << unused) >> unused
    else:
        result[0] = bits != 0 if place.kind == BOOLEAN else <int64_t>bits
    return 0
