# The instruction set. Below, r[x] is the register that the field x names.

cpdef enum Opcode:
    ADD            # r[target] = r[a] + r[b], and so on; sums and products saturate
    MULTIPLY
    MIN
    MAX
    FLOOR_DIVIDE
    LESS
    DIFFER
    SELECT         # r[target] = r[b] if r[a] else r[c]
    POLYNOMIAL     # r[target] = the sum of the Terms at r[a], which may overflow and cancel
    JUMP_UNLESS    # go to instruction `target` unless r[a]
    REPEAT_UNLESS  # the same, backwards: a loop's end
    RESERVE        # r[target] = the address of r[a] bytes, for the Request at r[b]
    READ           # r[target] = the integer in the Place at r[a]
    CALL           # the compiled function r[a], with the record at r[b]; c is 1 for work on floats
    GEMM           # the Gemm at r[a]
    STEPS          # the compiled loop, a Steps, at r[a]
    LAUNCH         # the Launch at r[a]
    RANGES         # the loop in one GPU kernel, a Ranges, at r[a]
    REPLAY         # the loop of launches, a Replay, at r[a]
    CUBLAS         # the Blas at r[a]
    ALLREDUCE       # sum the Allreduce at r[a] over the ranks
    TICK           # add the time since the last tick to timer `target`
    FAIL           # stop at guard `target`

cdef enum:  # the registers that have fixed places
    THREADS
    OWN_ADDRESS  # of the registers
    LAST_POLL  # in microseconds; INT64_MAX where nobody is to look for Ctrl-C
    BACKLOG    # the work since the last look at the clock, or since the host last waited for the GPU
    GUARD      # the number of the guard that has fired, or a Status
    STREAM     # the CUstream for all work on a GPU
    FIRST_FREE

RESERVED_REGISTERS, OWN_ADDRESS_REGISTER = FIRST_FREE, OWN_ADDRESS

cpdef enum Status:  # how a range of steps ended, unless it is the number of a guard
    FINISHED = -1
    STOPPED = -2
    INTERRUPTED = -3  # a Python exception is set

cdef struct Instruction:
    int32_t opcode, target, a, b, c

cdef struct Terms:
    int64_t words  # a list: for each term, the number of its factors and then their registers


cdef inline const int64_t* items(const int64_t* length) noexcept nogil:
    """The items of a record's list, given its field: see records.py."""
    return length + 1


cdef inline int64_t arithmetic(int opcode, int64_t a, int64_t b, int64_t c) noexcept nogil:
    if opcode == ADD:
        return se_add_sizes(a, b)
    elif opcode == MULTIPLY:
        return se_multiply_sizes(a, b)
    elif opcode == MIN:
        return min(a, b)
    elif opcode == MAX:
        return max(a, b)
    elif opcode == FLOOR_DIVIDE:
        return se_divide_sizes(a, b)
    elif opcode == LESS:
        return a < b
    elif opcode == DIFFER:
        return a != b
    return b if a else c


cdef int64_t polynomial(const Terms* terms, const int64_t* r) noexcept nogil:
    cdef const int64_t* term = items(&terms.words)
    cdef const int64_t* end = term + terms.words
    cdef se_wide product, total = se_widen(0)
    cdef int64_t at
    while term < end:
        product = se_widen(1)
        for at in range(term[0]):
            product = se_multiply_wide(product, se_widen(r[items(term)[at]]))
        total = se_add_wide(total, product)
        term = items(term) + term[0]
    return se_narrow(total)
