# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""The executor: runs a program's instructions on the CPU or a GPU, without the GIL.

It takes the GIL back only to grow a slot of memory that is too small, which a call with the sizes
of the one before never does, to sum over ranks, and a few times a second to look for Ctrl-C.
An `Entry`, which C calls, never takes it.
It trusts its instructions. The shape checker has seen to it that they stay inside their buffers.
"""

from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITE, PyBuffer_FillInfo, PyBuffer_Release, PyObject_GetBuffer
from cpython.exc cimport PyErr_CheckSignals
from cpython.memoryview cimport PyMemoryView_FromMemory
from cpython.pythread cimport (
    WAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_release_lock, PyThread_type_lock)
from cpython.ref cimport Py_REFCNT
from libc.stdint cimport INT32_MAX, INT64_MAX, int32_t, int64_t, uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset
from posix.stdlib cimport posix_memalign
from posix.unistd cimport getpid

from threading import RLock

from numpy import empty, ndarray

from scanengine._world import allreduce

cdef extern from "cpu/pool.h" nogil:
    ctypedef void (*se_task)(const void* context, int part, int parts) noexcept nogil
    void se_parallel(se_task task, const void* context, int parts)
    void se_prepare_pool()
    double se_now()
    void se_enter_blas()
    void se_leave_blas()
    int se_blas_callers

cdef extern from * nogil:
    enum: ACQUIRE_RELEASE "__ATOMIC_ACQ_REL"
    void* swap "__atomic_exchange_n"(void** place, void* value, int order)
    const char* SE_SOURCE_DIGEST  # from setup.py

cdef extern from * nogil:
    """
    #define SE_INLINE static inline
    #include "lowering/sizes.h"
    """
    int64_t se_add_sizes(int64_t a, int64_t b)
    int64_t se_multiply_sizes(int64_t a, int64_t b)
    int64_t se_divide_sizes(int64_t a, int64_t b)
    ctypedef struct se_wide:
        pass
    se_wide se_widen(int64_t a)
    se_wide se_add_wide(se_wide a, se_wide b)
    se_wide se_multiply_wide(se_wide a, se_wide b)
    int64_t se_narrow(se_wide x)

include "executor/instructions.pxi"
include "executor/memory.pxi"
include "cpu/work.pxi"
include "cpu/gemm.pxi"
include "gpu/driver.pxi"
include "gpu/work.pxi"
include "gpu/graphs.pxi"
include "gpu/dlpack.pxi"
include "executor/execute.pxi"
include "executor/entry.pxi"
include "executor/layouts.pxi"

se_prepare_pool()

SOURCE_DIGEST = SE_SOURCE_DIGEST.decode()
ROUTINES = dict(parallel_for=<uintptr_t>parallel_for, poll=<uintptr_t>poll_after, gemm=<uintptr_t>call_gemm)


class Stopped(Exception):
    """Guard `number` has fired; or, if `requested` is set, reservation `number` was refused so many bytes."""

    def __init__(self, number, requested=None):
        self.number = number
        self.requested = requested


cdef class Bytecode:
    """A program, which any number of workspaces may run at once.

    `results` has a dtype and the register of a Result for each.
    """

    cdef Program program
    cdef list inputs, mirrors, dims, results

    def __init__(self, *, code, registers, inputs, mirrors, dims, results, slots, timers, threads):
        self.program = Program(NULL, NULL, len(code), len(registers), slots, timers)
        self.program.code = <Instruction*>zeroed(len(code), sizeof(Instruction))
        for at, each in enumerate(code):
            self.program.code[at] = Instruction(each.opcode, each.target, each.a, each.b, each.c)
        self.program.registers = <int64_t*>zeroed(len(registers), sizeof(int64_t))
        for at, value in enumerate(registers):
            self.program.registers[at] = value
        self.program.registers[THREADS] = threads
        self.inputs, self.mirrors, self.dims, self.results = inputs, mirrors, dims, results

    def __dealloc__(self):
        free(self.program.code)
        free(self.program.registers)


cdef class Workspace:
    """The registers and memory of one call at a time."""

    cdef Bytecode bytecode
    cdef Memory memory
    cdef Frame* frame
    cdef int64_t* registers
    cdef Slot* slots
    cdef list blocks, spares, uploads
    cdef object dims
    cdef Graphs graphs
    cdef readonly int64_t launches, peak_bytes

    def __init__(self, Bytecode bytecode, Memory memory):
        self.bytecode, self.memory = bytecode, memory
        self.frame = new_frame(&bytecode.program)
        if self.frame == NULL:
            raise MemoryError()
        self.frame.workspace, self.frame.is_host = <void*>self, memory.is_host
        self.registers, self.slots = self.frame.registers, self.frame.slots
        self.release()

    def __dealloc__(self):
        free(self.frame)

    def release(self):
        """Give up all memory."""
        cdef int slots = self.bytecode.program.slots
        self.blocks, self.spares = [None] * slots, [None] * slots
        self.uploads = [None] * len(self.bytecode.inputs)
        self.graphs = Graphs()
        self.frame.graphs = <void*>self.graphs
        memset(self.slots, 0, slots * sizeof(Slot))

    def read(self, int register):
        return self.registers[register]

    def seconds(self):
        return [self.frame.timers[at] for at in range(self.bytecode.program.timers)]

    def run(self, arrays, dims, int64_t stream, bint waits):
        """The results for `arrays`, which are row-major and have the shapes that `dims` describe.

        A GPU works on `stream`. Unless the call `waits`, the results are ready only in that stream's order.
        """
        cdef int at, ending
        if dims is not self.dims:
            for atom, register in self.bytecode.dims:
                self.registers[register] = dims[atom]
            self.dims = dims
            self.forget_results()
        self.registers[STREAM] = stream
        self.bind(arrays)
        for _, at in self.bytecode.results:
            self.renew((<Result*>&self.registers[at]).slot)
        try:
            with nogil:
                ending = execute(self.frame)
                if waits and not self.frame.is_host:
                    synchronise(stream)  # an update counts only if the whole call has succeeded
        except BaseException:
            if not self.memory.is_host:
                with nogil:
                    cu_stream_synchronize(<void*>stream)  # the caller may now free what kernels were reading
            raise
        if ending == GUARD_FIRED:
            raise Stopped(self.registers[GUARD])
        self.launches, self.peak_bytes = self.frame.launches, 0
        for at in range(self.bytecode.program.slots):
            self.peak_bytes += self.slots[at].requested
        return [self.result(<Result*>&self.registers[at], dtype) for dtype, at in self.bytecode.results]

    cdef bind(self, arrays):
        cdef int at, mirror
        cdef int64_t on_host
        for at in range(len(self.bytecode.inputs)):
            array = arrays[at]
            on_host = host_address(array) if isinstance(array, ndarray) else 0
            mirror = self.bytecode.mirrors[at]
            if mirror >= 0:
                self.registers[mirror] = on_host
            if not self.memory.is_host:
                if isinstance(array, ndarray):
                    array = self.uploads[at] = self.memory.upload(array, self.uploads[at])
                on_host = array.address
            self.registers[<int>self.bytecode.inputs[at]] = on_host

    cdef forget_results(self):
        """After a change of shapes, a small result must not be given a large block to keep alive."""
        cdef int at, slot
        for _, at in self.bytecode.results:
            slot = (<Result*>&self.registers[at]).slot
            self.spares[slot] = None
            self.hold(slot, None)

    cdef renew(self, int slot):
        """Find a result's slot a block that no earlier result still uses. Fresh pages would each fault."""
        if is_shared(self.blocks, slot):
            spare = None if is_shared(self.spares, slot) else self.spares[slot]
            self.spares[slot] = self.blocks[slot]
            self.hold(slot, spare)

    cdef hold(self, int slot, Allocation block):
        self.blocks[slot] = block
        self.slots[slot].address = 0 if block is None else block.address
        self.slots[slot].capacity = 0 if block is None else block.nbytes

    cdef result(self, const Result* result, dtype):
        shape = tuple([items(&result.shape)[axis] for axis in range(result.shape)])
        return self.memory.view(self.blocks[result.slot], result.offset, shape, dtype)

    cdef int grow(self, const Request* request, int64_t nbytes) except -1:
        cdef Allocation old = self.blocks[request.slot] if request.keeps else None
        self.hold(request.slot, None)
        try:
            block = self.memory.allocate(max(nbytes, 1))
        except (MemoryError, OverflowError):
            raise Stopped(request.number, nbytes) from None
        if old is not None:
            self.memory.copy(block, old)
        self.hold(request.slot, block)
