# The driver calls that run a program on a GPU. They are found at run time, so building needs no CUDA.
# All work goes to the legacy default stream of the context that the caller has made current.

ctypedef unsigned int uint
ctypedef unsigned long long device_address

cdef enum:
    MAX_ARGUMENTS = 500  # what fits the 4 KB that a kernel's parameters may take
    GRAPH_STEPS = 16  # so many steps make one graph
    GRAPH_REPLAYS = 4  # a graph is worth making if it is launched so many times
    LAUNCH_MICROSECONDS = 5
    QUEUE_MICROSECONDS = 100_000  # how far the host may run ahead, by estimate
    STREAM_NON_BLOCKING = 1
    CAPTURE_THREAD_LOCAL = 1
    CUBLAS_GEMM_DEFAULT = -1
    CUDA_R_64F = 1

MAX_KERNEL_ARGUMENTS = MAX_ARGUMENTS

cdef struct Launch:
    int64_t function, blocks, threads, shared_bytes, is_cooperative, is_float
    int64_t microseconds  # a guess, which paces the host
    int64_t arguments  # a list of registers

cdef struct Ranges:  # a loop in one kernel
    int64_t steps, range_steps
    int64_t launch, begin, end  # registers
    int64_t control, control_words  # memory that is zeroed before each range
    int64_t has_report  # whether the kernel leaves a Status there, and then a word for each of `reported`
    int64_t reported  # a list of registers

cdef struct Replay:  # a loop of launches
    int64_t steps
    int64_t clock  # the address of the number of steps done
    int64_t lag  # the register that tells a kernel how far past the clock its step is
    int64_t launches  # a list of registers

cdef struct Operand:  # column-major
    int64_t address, is_transposed, leading, batch_stride

cdef struct Cublas:
    int64_t gemm, set_stream  # the addresses of cublasGemmStridedBatchedEx and cublasSetStream
    int64_t handle

cdef struct Blas:
    Cublas library
    int64_t m, n, k, batch
    Operand a, b, c
    int64_t operand_type, result_type, compute_type
    int64_t microseconds

ctypedef int (*gemm_strided_batched)(
    void*, int, int, int, int, int, const void*, void*, int, int, long long, void*, int, int, long long,
    const void*, void*, int, int, long long, int, int, int) noexcept nogil

cdef int (*cu_launch_kernel)(
    void*, uint, uint, uint, uint, uint, uint, uint, void*, void**, void**) noexcept nogil
cdef int (*cu_launch_cooperative)(
    void*, uint, uint, uint, uint, uint, uint, uint, void*, void**) noexcept nogil
cdef int (*cu_memcpy_to_host)(void*, device_address, size_t) noexcept nogil
cdef int (*cu_memcpy_to_device)(device_address, const void*, size_t) noexcept nogil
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


def bind_driver(address_of):
    """Take the driver's entry points from `address_of`, which maps a symbol to its address."""
    (<uintptr_t*>&cu_launch_kernel)[0] = address_of("cuLaunchKernel")
    (<uintptr_t*>&cu_launch_cooperative)[0] = address_of("cuLaunchCooperativeKernel")
    (<uintptr_t*>&cu_memcpy_to_host)[0] = address_of("cuMemcpyDtoH_v2")
    (<uintptr_t*>&cu_memcpy_to_device)[0] = address_of("cuMemcpyHtoD_v2")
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


cdef int download(void* target, int64_t address, size_t nbytes) except -1 nogil:
    return check_driver(cu_memcpy_to_host(target, address, nbytes)) if nbytes else 0


cdef int upload(int64_t address, const void* source, size_t nbytes) except -1 nogil:
    return check_driver(cu_memcpy_to_device(address, source, nbytes)) if nbytes else 0


cdef int wait_for_device() except -1 nogil:
    return check_driver(cu_stream_synchronize(NULL))


cdef int keep_pace(int64_t* r) except -1 nogil:
    """Look for Ctrl-C, and keep the queue short: what is in it cannot be called back."""
    if r[BACKLOG] > QUEUE_MICROSECONDS:
        r[BACKLOG] = 0
        wait_for_device()
    return poll(r)


cdef int launch(const Launch* kernel, int64_t* r, void* stream=NULL) except -1 nogil:
    """Returns how many floating-point kernels it launched. An empty grid, which is an error, is skipped."""
    cdef void* arguments[MAX_ARGUMENTS]
    cdef void* function = <void*><uintptr_t>kernel.function
    cdef int at
    if kernel.blocks <= 0:
        return 0
    for at in range(kernel.arguments):
        arguments[at] = &r[items(&kernel.arguments)[at]]
    if kernel.is_cooperative:
        check_driver(cu_launch_cooperative(
            function, kernel.blocks, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes, stream, arguments))
    else:
        check_driver(cu_launch_kernel(
            function, kernel.blocks, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes, stream, arguments,
            NULL))
    r[BACKLOG] += LAUNCH_MICROSECONDS + kernel.microseconds
    return kernel.is_float


cdef int64_t run_ranges(const Ranges* loop, int64_t* r) except -1 nogil:
    """The host waits once between two ranges, and after the last only if it needs a report."""
    cdef int64_t launches = 0, status = FINISHED
    r[loop.end] = 0
    while r[loop.end] < loop.steps and status == FINISHED:
        r[loop.begin] = r[loop.end]
        r[loop.end] += min(loop.range_steps, loop.steps - r[loop.begin])
        if loop.control_words:
            check_driver(cu_memset_words(loop.control, 0, 2 * loop.control_words, NULL))
        launches += launch(<const Launch*>&r[loop.launch], r)
        if loop.has_report:
            read_report(loop, r, &status)
        elif r[loop.end] < loop.steps:
            wait_for_device()
        poll(r)
    r[GUARD] = status
    return launches


cdef int read_report(const Ranges* loop, int64_t* r, int64_t* status) except -1 nogil:
    cdef int64_t report[MAX_ARGUMENTS]
    cdef int at
    download(report, loop.control, (1 + loop.reported) * sizeof(int64_t))
    status[0] = report[0]
    for at in range(loop.reported):
        r[items(&loop.reported)[at]] = report[1 + at]
    return 0


cdef int64_t launch_step(const Replay* loop, int64_t* r, int64_t lag, void* stream) except -1 nogil:
    cdef int64_t at, launches = 0
    r[loop.lag] = lag
    for at in range(loop.launches):
        launches += launch(<const Launch*>&r[items(&loop.launches)[at]], r, stream)
    return launches


cdef int set_clock(const Replay* loop, int64_t steps) except -1 nogil:
    check_driver(cu_memset_words(loop.clock, <uint>steps, 1, NULL))
    if <uint>steps == 0:
        check_driver(cu_memset_words(loop.clock + sizeof(uint), steps >> 32, 1, NULL))
    return 0


cdef int64_t capture(const Replay* loop, int64_t* r, void** executable) except -1 with gil:
    """Make a graph of some steps, and return its launches. The default stream cannot be captured."""
    cdef void* stream
    cdef void* graph = NULL
    cdef int64_t lag, launches = 0
    cdef int status
    check_driver(cu_stream_create(&stream, STREAM_NON_BLOCKING))
    try:
        check_driver(cu_begin_capture(stream, CAPTURE_THREAD_LOCAL))
        try:
            for lag in range(GRAPH_STEPS):
                launches += launch_step(loop, r, lag, stream)
        finally:
            status = cu_end_capture(stream, &graph)
        check_driver(status or cu_graph_instantiate(executable, graph, 0))
    finally:
        if graph != NULL:
            cu_graph_destroy(graph)
        cu_stream_destroy(stream)
    return launches


cdef int64_t replay(const Replay* loop, int64_t* r) except -1 nogil:
    cdef void* graph = NULL
    cdef int64_t at, lag, queued, microseconds, launches = 0, replays = loop.steps // GRAPH_STEPS
    if replays < GRAPH_REPLAYS:
        replays = 0
    else:
        queued = r[BACKLOG]
        launches = replays * capture(loop, r, &graph)
        microseconds, r[BACKLOG] = r[BACKLOG] - queued, queued
        try:
            for at in range(replays):
                set_clock(loop, at * GRAPH_STEPS)
                check_driver(cu_graph_launch(graph, NULL))
                r[BACKLOG] += microseconds
                keep_pace(r)
        finally:
            cu_graph_exec_destroy(graph)  # the driver frees one that is running when it has finished
    set_clock(loop, replays * GRAPH_STEPS)
    for lag in range(loop.steps - replays * GRAPH_STEPS):
        launches += launch_step(loop, r, lag, NULL)
        keep_pace(r)
    return launches


cdef int call_cublas(const Blas* g, int64_t* r) except -1 nogil:
    cdef float single_factors[2]
    cdef double double_factors[2]
    single_factors[:], double_factors[:] = [1, 0], [1, 0]
    cdef bint is_double = g.result_type == CUDA_R_64F
    cdef int status = (<gemm_strided_batched><uintptr_t>g.library.gemm)(
        <void*><uintptr_t>g.library.handle, g.a.is_transposed, g.b.is_transposed, g.m, g.n, g.k,
        <void*>&double_factors[0] if is_double else <void*>&single_factors[0],
        <void*><uintptr_t>g.a.address, g.operand_type, g.a.leading, g.a.batch_stride,
        <void*><uintptr_t>g.b.address, g.operand_type, g.b.leading, g.b.batch_stride,
        <void*>&double_factors[1] if is_double else <void*>&single_factors[1],
        <void*><uintptr_t>g.c.address, g.result_type, g.c.leading, g.c.batch_stride,
        g.batch, g.compute_type, CUBLAS_GEMM_DEFAULT)
    if status:
        with gil:
            raise RuntimeError(f"cuBLAS failed with status {status}")
    r[BACKLOG] += LAUNCH_MICROSECONDS + g.microseconds
    return 0
