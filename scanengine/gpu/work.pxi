# Launching kernels, loops in one kernel, and cuBLAS. All of it goes to the stream in r[STREAM].

cdef enum:
    MAX_ARGUMENTS = 500  # what fits the 4 KB that a kernel's parameters may take
    LAUNCH_MICROSECONDS = 5
    QUEUE_MICROSECONDS = 100_000  # how far the host may run ahead, by estimate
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

ctypedef int (*set_stream)(void*, void*) noexcept nogil

cdef PyThread_type_lock cublas_turn = PyThread_allocate_lock()  # threads share a handle, and so its stream


cdef int keep_pace(int64_t* r) except -1 nogil:
    """Look for Ctrl-C, and keep the queue short: what is in it cannot be called back."""
    if r[BACKLOG] > QUEUE_MICROSECONDS:
        r[BACKLOG] = 0
        synchronise(r[STREAM])
    return poll(r)


cdef int launch(const Launch* kernel, int64_t* r, int64_t on) except -1 nogil:
    """Returns how many floating-point kernels it launched. An empty grid, which is an error, is skipped."""
    cdef void* arguments[MAX_ARGUMENTS]
    cdef void* stream = <void*>on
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
            check_driver(cu_memset_words(loop.control, 0, 2 * loop.control_words, <void*>r[STREAM]))
        launches += launch(<const Launch*>&r[loop.launch], r, r[STREAM])
        if loop.has_report:
            read_report(loop, r, &status)
        elif r[loop.end] < loop.steps:
            synchronise(r[STREAM])
        poll(r)
    r[GUARD] = status
    return launches


cdef int read_report(const Ranges* loop, int64_t* r, int64_t* status) except -1 nogil:
    cdef int64_t report[MAX_ARGUMENTS]
    cdef int at
    download(report, loop.control, (1 + loop.reported) * sizeof(int64_t), r[STREAM])
    status[0] = report[0]
    for at in range(loop.reported):
        r[items(&loop.reported)[at]] = report[1 + at]
    return 0


cdef int call_cublas(const Blas* g, int64_t* r) except -1 nogil:
    cdef float single_factors[2]
    cdef double double_factors[2]
    single_factors[:], double_factors[:] = [1, 0], [1, 0]
    cdef bint is_double = g.result_type == CUDA_R_64F
    PyThread_acquire_lock(cublas_turn, WAIT_LOCK)
    cdef int status = (<set_stream><uintptr_t>g.library.set_stream)(<void*>g.library.handle, <void*>r[STREAM])
    status = status or (<gemm_strided_batched><uintptr_t>g.library.gemm)(
        <void*><uintptr_t>g.library.handle, g.a.is_transposed, g.b.is_transposed, g.m, g.n, g.k,
        <void*>&double_factors[0] if is_double else <void*>&single_factors[0],
        <void*><uintptr_t>g.a.address, g.operand_type, g.a.leading, g.a.batch_stride,
        <void*><uintptr_t>g.b.address, g.operand_type, g.b.leading, g.b.batch_stride,
        <void*>&double_factors[1] if is_double else <void*>&single_factors[1],
        <void*><uintptr_t>g.c.address, g.result_type, g.c.leading, g.c.batch_stride,
        g.batch, g.compute_type, CUBLAS_GEMM_DEFAULT)
    PyThread_release_lock(cublas_turn)
    if status:
        with gil:
            raise RuntimeError(f"cuBLAS failed with status {status}")
    r[BACKLOG] += LAUNCH_MICROSECONDS + g.microseconds
    return 0
