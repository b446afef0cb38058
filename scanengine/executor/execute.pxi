# The loop over a program's instructions. It touches no Python object unless its frame has a workspace.

cdef enum:
    POLL_MICROSECONDS = 50_000

cpdef enum Ending:
    COMPLETED
    GUARD_FIRED
    OUT_OF_MEMORY  # a workspace raises instead

cdef struct Program:
    Instruction* code
    int64_t* registers  # what each starts with
    int length, register_count, slots, timers

cdef struct Frame:  # all that one call changes
    const Program* program
    int64_t* registers
    Slot* slots
    double* timers
    double last_tick
    int64_t launches
    bint is_host
    void* workspace  # which owns the slots' memory; if null, the frame does
    void* graphs  # the workspace's Graphs


cdef Frame* new_frame(const Program* program) noexcept nogil:
    """One allocation, or null."""
    cdef size_t registers = program.register_count * sizeof(int64_t), slots = program.slots * sizeof(Slot)
    cdef Frame* frame = <Frame*>calloc(1, sizeof(Frame) + registers + slots + program.timers * sizeof(double))
    if frame != NULL:
        frame.program, frame.is_host = program, True
        frame.registers = <int64_t*>(frame + 1)
        frame.slots = <Slot*>(frame.registers + program.register_count)
        frame.timers = <double*>(frame.slots + program.slots)
        memcpy(frame.registers, program.registers, registers)
        frame.registers[OWN_ADDRESS] = <uintptr_t>frame.registers
    return frame


cdef int check_signals() except -1 with gil:
    return PyErr_CheckSignals()


cdef int poll(int64_t* r) except -1 nogil:
    """Look for Ctrl-C, unless that was done a moment ago."""
    cdef int64_t now = <int64_t>(se_now() * 1e6)
    if now - r[LAST_POLL] > POLL_MICROSECONDS:
        r[LAST_POLL] = now
        check_signals()
    return 0


cdef int grow_in_workspace(Frame* frame, const Request* request, int64_t nbytes) except -1 with gil:
    return (<Workspace>frame.workspace).grow(request, nbytes)


cdef bint grow_alone(Slot* slot, bint keeps, int64_t nbytes) noexcept nogil:
    cdef void* memory = NULL
    if posix_memalign(&memory, ALIGNMENT, max(nbytes, 1)):
        return False
    if keeps and slot.address:
        memcpy(memory, <void*><uintptr_t>slot.address, slot.capacity)
    free(<void*><uintptr_t>slot.address)
    slot.address, slot.capacity = <uintptr_t>memory, nbytes
    return True


cdef int64_t reserve(Frame* frame, const Request* request, int64_t nbytes) except -1 nogil:
    """The address, or 0 if a frame with no workspace is refused."""
    cdef Slot* slot = &frame.slots[request.slot]
    if slot.capacity < nbytes or not slot.address:
        if frame.workspace != NULL:
            grow_in_workspace(frame, request, nbytes)
        elif not grow_alone(slot, request.keeps, nbytes):
            return 0
    slot.requested = max(slot.requested, nbytes)
    return slot.address


cdef int tick(Frame* frame, int timer) except -1 nogil:
    if not frame.is_host:
        synchronise(frame.registers[STREAM])
    cdef double now = se_now()
    frame.timers[timer] += now - frame.last_tick
    frame.last_tick = now
    return 0


cdef void begin_call(Frame* frame) noexcept nogil:
    cdef int64_t* r = frame.registers
    cdef int at
    for at in range(frame.program.slots):
        frame.slots[at].requested = 0
    memset(frame.timers, 0, frame.program.timers * sizeof(double))
    frame.launches, frame.last_tick = 0, se_now()
    r[LAST_POLL] = INT64_MAX if frame.workspace == NULL else <int64_t>(frame.last_tick * 1e6)
    r[BACKLOG], r[GUARD] = 0, FINISHED


cdef int execute(Frame* frame) except -1 nogil:
    """Returns an Ending. A GPU may still be at work."""
    cdef int64_t* r = frame.registers
    cdef const Instruction* i
    cdef int at = 0
    begin_call(frame)
    while at < frame.program.length:
        i = &frame.program.code[at]
        at += 1
        if i.opcode <= SELECT:
            r[i.target] = arithmetic(i.opcode, r[i.a], r[i.b], r[i.c])
        elif i.opcode == POLYNOMIAL:
            r[i.target] = polynomial(<const Terms*>&r[i.a], r)
        elif i.opcode == JUMP_UNLESS:
            if not r[i.a]:
                at = i.target
        elif i.opcode == REPEAT_UNLESS:
            if not r[i.a]:
                at = i.target
                poll(r)
        elif i.opcode == RESERVE:
            r[i.target] = reserve(frame, <const Request*>&r[i.b], r[i.a])
            if not r[i.target]:
                return OUT_OF_MEMORY
        else:
            work(frame, i)
            if r[GUARD] >= 0:
                return GUARD_FIRED
    return COMPLETED


cdef inline int work(Frame* frame, const Instruction* i) except -1 nogil:
    cdef int64_t* r = frame.registers
    if i.opcode == CALL:
        if (<entry><uintptr_t>r[i.a])(&r[i.b], 0, 1, 0, 1) == INTERRUPTED:
            return -1
        frame.launches += i.c
    elif i.opcode == READ:
        read_scalar(<const Place*>&r[i.a], frame.is_host, r[STREAM], &r[i.target])
    elif i.opcode == GEMM:
        multiply(<const Gemm*>&r[i.a], r)
        frame.launches += 1
    elif i.opcode == STEPS:
        frame.launches += run_steps(<const Steps*>&r[i.a], r)
    elif i.opcode == LAUNCH:
        frame.launches += launch(<const Launch*>&r[i.a], r, r[STREAM])
        keep_pace(r)
    elif i.opcode == RANGES:
        frame.launches += run_ranges(<const Ranges*>&r[i.a], r)
    elif i.opcode == REPLAY:
        frame.launches += replay(<const Replay*>&r[i.a], r, frame.graphs)
    elif i.opcode == CUBLAS:
        call_cublas(<const Blas*>&r[i.a], r)
        frame.launches += 1
        keep_pace(r)
    elif i.opcode == ALLREDUCE:
        sum_over_ranks(<const Allreduce*>&r[i.a], frame.is_host, r[STREAM])
    elif i.opcode == TICK:
        tick(frame, i.target)
    else:
        r[GUARD] = i.target
    return 0
