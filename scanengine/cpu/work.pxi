# Dividing the CPU's work among threads: kernels and compiled loops.
# Long work is also divided in time, into chunks, between which the executor looks for Ctrl-C.
#
# Note [Calling compiled code]
#     A function's arguments lie in a record of int64, in the order of `free_in` (loopir/walk.py):
#     integers, and the addresses of buffers and of the code that it calls. So its text names no
#     register, and equal work is one function. An `entry` leaves the variables that it has changed
#     in its record, and returns a Status. A routine of the executor takes the registers first, and
#     returns 0 unless Ctrl-C has set an exception.

cdef enum:
    # The least work, in scalar operations, that pays for handing it to another thread.
    STEPS_GRAIN = 100_000
    # The most that one thread does in a chunk.
    RANGE_WORK = 200_000_000
    MOST_PARTS = 1024
    POLL_WORK = 600_000
    TRIAL_STEPS = 12

MAX_PARTS = MOST_PARTS
MIN_STEPS_WORK = STEPS_GRAIN

cdef double RANGE_SECONDS = 0.01  # so short that steps may become much slower, as on subnormal numbers

ctypedef int (*entry)(int64_t* record, int64_t begin, int64_t end, int part, int parts) noexcept nogil

cdef struct Steps:
    int64_t function, record, steps
    int64_t work, kernels  # of one step
    int64_t batch  # how many batch items the threads may divide; 1 if they are not independent
    int64_t least_tiles  # into how many tiles one step must cut them, for Ctrl-C
    int64_t meets_every_step  # whether threads share a product, with a result that their number cannot change

cdef struct Range:
    const Steps* loop
    int64_t* registers
    int64_t begin, end
    int status

cdef struct Chunk:
    se_task task
    const void* context
    int first, parts


cdef inline int parts_for(double work, int64_t grain, int64_t threads) noexcept nogil:
    return <int>max(min(work / grain, threads), 1)


cdef void do_part(const void* context, int part, int parts) noexcept nogil:
    cdef const Chunk* now = <const Chunk*>context
    now.task(now.context, now.first + part, now.parts)


cdef int in_chunks(se_task task, const void* context, int threads, double parts, int64_t* r) except -1 nogil:
    """Run `task` in at least so many parts, `threads` of them at a time."""
    if parts <= threads:
        se_parallel(task, context, threads)
        return 0
    cdef int chunks = <int>max(min(parts / threads + 1, MOST_PARTS // threads), 1)
    cdef Chunk now = Chunk(task, context, 0, chunks * threads)
    while now.first < now.parts:
        se_parallel(do_part, &now, threads)
        now.first += threads
        poll(r)
    return 0


cdef int poll_after(int64_t* r, int64_t work) except -1 nogil:
    r[BACKLOG] += work
    if r[BACKLOG] > POLL_WORK:
        r[BACKLOG] = 0
        poll(r)
    return 0


cdef int parallel_for(int64_t* r, se_task task, const void* record, int64_t work, int64_t least,
                      int64_t most) except -1 nogil:
    """Run `task` in parts whose work lies between `least` and `most`, as far as it can."""
    in_chunks(task, record, parts_for(work, least, r[THREADS]), <double>work / most, r)
    return poll_after(r, <int64_t>min(<double>work / most * 64 * POLL_WORK, 2 * POLL_WORK))


cdef void advance(const void* context, int part, int parts) noexcept nogil:
    cdef Range* span = <Range*>context
    cdef int status = (<entry><uintptr_t>span.loop.function)(
        &span.registers[span.loop.record], span.begin, span.end, part, parts)
    if status != FINISHED:  # only a loop that is not divided can stop or fail
        span.status = status


cdef double time_steps(Range* span, int64_t steps, int64_t threads) noexcept nogil:
    cdef double began = se_now()
    span.registers[THREADS] = threads
    span.begin, span.end = span.end, span.end + steps
    if span.status == FINISHED:
        advance(span, 0, 1)
    return se_now() - began


cdef void advance_after_trials(Range* span) noexcept nogil:
    """Time a few steps alone and a few shared, and take the rest of the range the faster way.

    What it costs threads to meet depends on which cores they are on just now, and on who else is.
    """
    cdef int64_t end = span.end, threads = span.registers[THREADS]
    span.end = span.begin
    time_steps(span, TRIAL_STEPS // 4, 1)  # each way first brings its weights into the caches
    cdef double alone = time_steps(span, TRIAL_STEPS, 1)
    time_steps(span, TRIAL_STEPS // 4, threads)
    cdef double shared = time_steps(span, TRIAL_STEPS, threads)
    time_steps(span, end - span.end, 1 if alone < 0.95 * shared else threads)
    span.registers[THREADS] = threads


cdef int64_t run_steps(const Steps* loop, int64_t* r) except -1 nogil:
    """Advance a compiled loop range by range, and return its launches.

    A range is sized from the time that the last took, up to a limit that allows for every branch.
    """
    cdef int threads = parts_for(<double>loop.work * loop.steps, STEPS_GRAIN, min(loop.batch, r[THREADS]))
    cdef double fitting = <double>RANGE_WORK / max(loop.work, 1)  # steps, for one thread alone
    cdef double stride = fitting * threads / 2, began
    cdef Range span = Range(loop, r, 0, 0, FINISHED)
    while span.end < loop.steps and span.status == FINISHED:
        stride = max(min(stride, fitting * threads), 1)
        span.begin, span.end = span.end, span.end + min(<int64_t>stride, loop.steps - span.end)
        began = se_now() if span.end < loop.steps else 0
        if loop.meets_every_step and span.end - span.begin >= 8 * TRIAL_STEPS:
            advance_after_trials(&span)
        else:
            in_chunks(advance, &span, threads, loop.least_tiles, r)
        if span.status == INTERRUPTED:
            return -1
        if began:
            stride *= min(RANGE_SECONDS / max(se_now() - began, 1e-9), 16)
        if began or loop.steps > fitting / 64:
            poll(r)
    r[GUARD] = span.status
    return span.end * loop.kernels
