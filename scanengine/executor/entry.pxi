# Calling a CPU program from C, on any thread, without the GIL. See runtime/entry.py.

cdef enum:
    IDLE_FRAMES = 64  # so many calls at once keep their memory for later ones

cdef struct Binding:
    int argument, register, mirror  # the mirror is a register too, or -1

cdef struct Output:
    int record  # the register of a Result
    int itemsize

cdef struct Stage:  # a program with its dims filled in: the preflight, or the function itself
    Program program
    Binding* inputs
    Output* outputs
    int input_count, output_count
    void* idle[IDLE_FRAMES]  # frames; whoever swaps one out has it, so there is no lock for a fork to inherit

cdef struct Stages:
    Stage* stages
    int count


cdef void drop_frame(Frame* frame) noexcept nogil:
    cdef int at
    if frame != NULL:
        for at in range(frame.program.slots):
            free(<void*><uintptr_t>frame.slots[at].address)
        free(frame)


cdef Frame* take_frame(Stage* stage) noexcept nogil:
    cdef void* frame
    cdef int at
    for at in range(IDLE_FRAMES):
        frame = swap(&stage.idle[at], NULL, ACQUIRE_RELEASE)
        if frame != NULL:
            return <Frame*>frame
    return new_frame(&stage.program)


cdef void keep_frame(Stage* stage, Frame* frame) noexcept nogil:
    cdef int at
    for at in range(IDLE_FRAMES):
        frame = <Frame*>swap(&stage.idle[at], frame, ACQUIRE_RELEASE)
        if frame == NULL:
            return
    drop_frame(frame)


cdef void copy_result(const Frame* frame, Output output, void* target) noexcept nogil:
    cdef const Result* result = <const Result*>&frame.registers[output.record]
    cdef int64_t axis, nbytes = output.itemsize
    for axis in range(result.shape):
        nbytes *= items(&result.shape)[axis]
    if nbytes:
        memcpy(target, <void*><uintptr_t>(frame.slots[result.slot].address + result.offset), nbytes)


cdef int run_stage(Stage* stage, void** arguments, void** results) noexcept nogil:
    cdef Frame* frame = take_frame(stage)
    cdef Binding binding
    cdef int at
    if frame == NULL:
        return OUT_OF_MEMORY
    for binding in stage.inputs[:stage.input_count]:
        frame.registers[binding.register] = <uintptr_t>arguments[binding.argument]
        if binding.mirror >= 0:
            frame.registers[binding.mirror] = frame.registers[binding.register]
    cdef int ending = execute(frame)
    if ending == COMPLETED:
        for at in range(stage.output_count):
            copy_result(frame, stage.outputs[at], results[at])
    if ending == OUT_OF_MEMORY:
        drop_frame(frame)
    else:
        keep_frame(stage, frame)
    return ending


cdef int call_entry(Stages* handle, void** arguments, void** results) noexcept nogil:
    cdef int at, ending = COMPLETED
    for at in range(handle.count):
        ending = ending or run_stage(&handle.stages[at], arguments, results)
    return ending


cdef class Entry:
    """``int function(void *handle, void **arguments, void **results)``, which returns an Ending.

    Each of `stages` is a Bytecode, and the position among the arguments of each of its inputs.
    `owner` keeps their code and their constants alive.
    """

    cdef Stages stages
    cdef object owners
    cdef readonly uintptr_t function, handle

    def __init__(self, stages, dims, owner):
        self.owners = stages, owner
        self.stages = Stages(<Stage*>zeroed(len(stages), sizeof(Stage)), len(stages))
        for at, (bytecode, positions) in enumerate(stages):
            fill_stage(&self.stages.stages[<int>at], bytecode, positions, dims)
        self.function, self.handle = <uintptr_t>call_entry, <uintptr_t>&self.stages

    def __dealloc__(self):
        cdef Stage* stage
        cdef int at, place
        for at in range(self.stages.count):
            stage = &self.stages.stages[at]
            for place in range(IDLE_FRAMES):
                drop_frame(<Frame*>stage.idle[place])
            free(stage.program.registers)
            free(stage.inputs)
            free(stage.outputs)
        free(self.stages.stages)


cdef fill_stage(Stage* stage, Bytecode bytecode, positions, dims):
    cdef int at, count = bytecode.program.register_count
    cdef int64_t* registers = <int64_t*>zeroed(count, sizeof(int64_t))
    stage.program = bytecode.program
    stage.program.registers = <int64_t*>memcpy(registers, bytecode.program.registers, count * sizeof(int64_t))
    for atom, at in bytecode.dims:
        registers[at] = dims[atom]
    stage.input_count, stage.output_count = len(bytecode.inputs), len(bytecode.results)
    stage.inputs = <Binding*>zeroed(stage.input_count, sizeof(Binding))
    for at in range(stage.input_count):
        stage.inputs[at] = Binding(positions[at], bytecode.inputs[at], bytecode.mirrors[at])
    stage.outputs = <Output*>zeroed(stage.output_count, sizeof(Output))
    for at, (dtype, record) in enumerate(bytecode.results):
        stage.outputs[at] = Output(record, dtype.itemsize)
