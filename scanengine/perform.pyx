# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""The executor: runs a program's instructions on the CPU or a GPU, without the GIL.

It takes the GIL back only to grow a slot of memory that is too small, which a call with the sizes
of the one before never does, to sum over ranks, and a few times a second to look for Ctrl-C.
It trusts its instructions. The shape checker has seen to it that they stay inside their buffers.
"""

from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITE, PyBuffer_FillInfo, PyBuffer_Release, PyObject_GetBuffer
from cpython.exc cimport PyErr_CheckSignals
from cpython.memoryview cimport PyMemoryView_FromMemory
from cpython.ref cimport Py_REFCNT
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset
from posix.stdlib cimport posix_memalign

from numpy import empty, ndarray

from scanengine._world import add_up

cdef extern from "cpu/pool.h" nogil:
    ctypedef void (*se_task)(const void* context, int part, int parts) noexcept nogil
    void se_parallel(se_task task, const void* context, int parts)
    void se_prepare_pool()
    double se_now()

cdef extern from * nogil:
    const char* SE_SOURCE_DIGEST  # from setup.py
    bint add_overflows "__builtin_add_overflow"(int64_t a, int64_t b, int64_t* result)
    bint multiply_overflows "__builtin_mul_overflow"(int64_t a, int64_t b, int64_t* result)

include "instructions.pxi"
include "memory.pxi"
include "cpu/work.pxi"
include "cpu/gemm.pxi"
include "gpu/work.pxi"
include "gpu/dlpack.pxi"
include "layouts.pxi"

cdef enum:
    POLL_MICROSECONDS = 50_000

se_prepare_pool()

SOURCE_DIGEST = SE_SOURCE_DIGEST.decode()
ROUTINES = dict(parallel_for=<uintptr_t>parallel_for, poll=<uintptr_t>poll_after, gemm=<uintptr_t>call_gemm)


cdef int poll(int64_t* r) except -1 nogil:
    """Look for Ctrl-C, unless that was done a moment ago."""
    cdef int64_t now = <int64_t>(se_now() * 1e6)
    if now - r[LAST_POLL] > POLL_MICROSECONDS:
        r[LAST_POLL] = now
        with gil:
            PyErr_CheckSignals()
    return 0


class Stopped(Exception):
    """Guard `number` has fired; or, if `requested` is set, reservation `number` was refused so many bytes."""

    def __init__(self, number, requested=None):
        self.number = number
        self.requested = requested


cdef class Bytecode:
    """A program, which any number of workspaces may run at once.

    `results` has a dtype and the register of a Result for each.
    """

    cdef Instruction* code
    cdef int length, slots, timers, threads
    cdef list registers, inputs, mirrors, dims, results

    def __init__(self, *, code, registers, inputs, mirrors, dims, results, slots, timers, threads):
        self.length = len(code)
        self.code = <Instruction*>zeroed(self.length, sizeof(Instruction))
        for at, each in enumerate(code):
            self.code[at] = Instruction(each.opcode, each.target, each.a, each.b, each.c)
        self.registers, self.inputs, self.mirrors = list(registers), inputs, mirrors
        self.dims, self.results, self.slots, self.timers, self.threads = dims, results, slots, timers, threads

    def __dealloc__(self):
        free(self.code)


cdef class Workspace:
    """The registers and memory of one call at a time."""

    cdef Bytecode bytecode
    cdef Memory memory
    cdef int64_t* registers
    cdef Slot* slots
    cdef double* timers
    cdef double last_tick
    cdef list blocks, spares, uploads
    cdef object dims
    cdef readonly int64_t launches, peak_bytes

    def __init__(self, Bytecode bytecode, Memory memory):
        self.bytecode, self.memory = bytecode, memory
        self.registers = <int64_t*>zeroed(len(bytecode.registers), sizeof(int64_t))
        self.slots = <Slot*>zeroed(bytecode.slots, sizeof(Slot))
        self.timers = <double*>zeroed(bytecode.timers, sizeof(double))
        for at, value in enumerate(bytecode.registers):
            self.registers[at] = value
        self.registers[THREADS] = bytecode.threads
        self.registers[OWN_ADDRESS] = <uintptr_t>self.registers
        self.release()

    def __dealloc__(self):
        free(self.registers)
        free(self.slots)
        free(self.timers)

    def release(self):
        """Give up all memory."""
        self.blocks, self.spares = [None] * self.bytecode.slots, [None] * self.bytecode.slots
        self.uploads = [None] * len(self.bytecode.inputs)
        memset(self.slots, 0, self.bytecode.slots * sizeof(Slot))

    def read(self, int register):
        return self.registers[register]

    def seconds(self):
        return [self.timers[at] for at in range(self.bytecode.timers)]

    def run(self, arrays, dims):
        """The results for `arrays`, which are row-major and have the shapes that `dims` describe."""
        cdef int at
        if dims is not self.dims:
            for atom, register in self.bytecode.dims:
                self.registers[register] = dims[atom]
            self.dims = dims
            self.forget_results()
        self.bind(arrays)
        for _, at in self.bytecode.results:
            self.renew((<Result*>&self.registers[at]).slot)
        for at in range(self.bytecode.slots):
            self.slots[at].requested = 0
        memset(self.timers, 0, self.bytecode.timers * sizeof(double))
        self.launches = 0
        try:
            with nogil:
                self.execute()
        except BaseException:
            if not self.memory.is_host:
                with nogil:
                    cu_stream_synchronize(NULL)  # the caller may now free what the kernels were reading
            raise
        self.peak_bytes = 0
        for at in range(self.bytecode.slots):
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

    cdef hold(self, int slot, Block block):
        self.blocks[slot] = block
        self.slots[slot].address = 0 if block is None else block.address
        self.slots[slot].capacity = 0 if block is None else block.nbytes

    cdef result(self, const Result* result, dtype):
        shape = tuple([items(&result.shape)[axis] for axis in range(result.shape)])
        return self.memory.view(self.blocks[result.slot], result.offset, shape, dtype)

    cdef int grow(self, const Request* request, int64_t nbytes) except -1 with gil:
        cdef Block old = self.blocks[request.slot] if request.keeps else None
        self.hold(request.slot, None)
        try:
            block = self.memory.allocate(max(nbytes, 1))
        except (MemoryError, OverflowError):
            raise Stopped(request.number, nbytes) from None
        if old is not None:
            self.memory.copy(block, old)
        self.hold(request.slot, block)

    cdef int64_t reserve(self, const Request* request, int64_t nbytes) except -1 nogil:
        cdef Slot* slot = &self.slots[request.slot]
        if slot.capacity < nbytes or not slot.address:
            self.grow(request, nbytes)
        slot.requested = max(slot.requested, nbytes)
        return slot.address

    cdef int tick(self, int timer) except -1 nogil:
        if not self.memory.is_host:
            wait_for_device()
        cdef double now = se_now()
        self.timers[timer] += now - self.last_tick
        self.last_tick = now
        return 0

    cdef int execute(self) except -1 nogil:
        cdef int64_t* r = self.registers
        cdef const Instruction* i
        cdef int at = 0
        self.last_tick = se_now()
        r[LAST_POLL], r[BACKLOG] = <int64_t>(self.last_tick * 1e6), 0
        while at < self.bytecode.length:
            i = &self.bytecode.code[at]
            at += 1
            if i.opcode <= SELECT:
                r[i.target] = arithmetic(i.opcode, r[i.a], r[i.b], r[i.c])
            elif i.opcode == JUMP_UNLESS:
                if not r[i.a]:
                    at = i.target
            elif i.opcode == REPEAT_UNLESS:
                if not r[i.a]:
                    at = i.target
                    poll(r)
            elif i.opcode == RESERVE:
                r[i.target] = self.reserve(<const Request*>&r[i.b], r[i.a])
            elif i.opcode == READ:
                read_scalar(<const Place*>&r[i.a], self.memory.is_host, &r[i.target])
            elif i.opcode == CALL:
                if (<entry><uintptr_t>r[i.a])(&r[i.b], 0, 1, 0, 1) == INTERRUPTED:
                    return -1
                self.launches += i.c
            elif i.opcode == GEMM:
                multiply(<const Gemm*>&r[i.a], r)
                self.launches += 1
            elif i.opcode == STEPS:
                self.launches += run_steps(<const Steps*>&r[i.a], r)
            elif i.opcode == LAUNCH:
                self.launches += launch(<const Launch*>&r[i.a], r)
                keep_pace(r)
            elif i.opcode == RANGES:
                self.launches += run_ranges(<const Ranges*>&r[i.a], r)
            elif i.opcode == REPLAY:
                self.launches += replay(<const Replay*>&r[i.a], r)
            elif i.opcode == CUBLAS:
                call_cublas(<const Blas*>&r[i.a], r)
                self.launches += 1
                keep_pace(r)
            elif i.opcode == EXCHANGE:
                exchange(<const Exchange*>&r[i.a], self.memory.is_host)
            elif i.opcode == TICK:
                self.tick(i.target)
            else:
                with gil:
                    raise Stopped(i.target)
        if not self.memory.is_host:
            wait_for_device()  # an update counts only if the whole call has succeeded
        return 0
