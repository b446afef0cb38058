# Large products, by the BLAS, in blocks that the pool shares.

cdef struct Gemm:  # row-major, as in CBLAS
    int64_t function, itemsize
    int64_t m, n, k
    int64_t a, a_stride, a_is_transposed
    int64_t b, b_stride, b_is_transposed
    int64_t c, c_stride

cdef struct GemmBlock:
    Gemm gemm
    bint adds  # whether c holds a sum so far

ctypedef void (*sgemm)(
    int, int, int, int, int, int, float, void*, int, void*, int, float, void*, int) noexcept nogil
ctypedef void (*dgemm)(
    int, int, int, int, int, int, double, void*, int, void*, int, double, void*, int) noexcept nogil

cdef enum:
    ROW_MAJOR = 101
    NOT_TRANSPOSED = 111
    GEMM_ALIGNMENT = 16
    # In multiplications: the least that pays for another thread, and the most that one does in a chunk.
    GEMM_GRAIN = 500_000
    GEMM_CHUNK = 2_000_000_000


cdef inline int64_t offset(int64_t row, int64_t column, int64_t stride, bint is_transposed) noexcept nogil:
    return column * stride + row if is_transposed else row * stride + column


cdef Gemm block_of(const Gemm* g, int64_t row, int64_t m, int64_t column, int64_t n, int64_t done,
                   int64_t k) noexcept nogil:
    """At most `m` rows and `n` columns of the result, and `k` of their terms."""
    cdef Gemm block = g[0]
    block.m, block.n, block.k = min(m, g.m - row), min(n, g.n - column), min(k, g.k - done)
    block.a += offset(row, done, g.a_stride, g.a_is_transposed) * g.itemsize
    block.b += offset(done, column, g.b_stride, g.b_is_transposed) * g.itemsize
    block.c += offset(row, column, g.c_stride, False) * g.itemsize
    return block


cdef inline int64_t leading(int64_t rows, int64_t columns, int64_t stride, bint is_transposed) noexcept nogil:
    """The stride of an axis of length 0 or 1 means nothing, but the BLAS checks it."""
    if is_transposed:
        rows, columns = columns, rows
    return max(stride if rows > 1 else 0, columns, 1)


cdef void call_blas(Gemm g, bint adds) noexcept nogil:
    cdef int a_order = NOT_TRANSPOSED + g.a_is_transposed, b_order = NOT_TRANSPOSED + g.b_is_transposed
    cdef int lda = leading(g.m, g.k, g.a_stride, g.a_is_transposed)
    cdef int ldb = leading(g.k, g.n, g.b_stride, g.b_is_transposed)
    cdef int ldc = leading(g.m, g.n, g.c_stride, False)
    cdef void* a = <void*><uintptr_t>g.a
    cdef void* b = <void*><uintptr_t>g.b
    cdef void* c = <void*><uintptr_t>g.c
    se_enter_blas()
    if g.itemsize == 4:
        (<sgemm><uintptr_t>g.function)(
            ROW_MAJOR, a_order, b_order, g.m, g.n, g.k, 1, a, lda, b, ldb, adds, c, ldc)
    else:
        (<dgemm><uintptr_t>g.function)(
            ROW_MAJOR, a_order, b_order, g.m, g.n, g.k, 1, a, lda, b, ldb, adds, c, ldc)
    se_leave_blas()


cdef void multiply_part(const void* context, int part, int parts) noexcept nogil:
    """Cut the result's longer side, since each part packs all of the other operand again."""
    cdef const GemmBlock* block = <const GemmBlock*>context
    cdef const Gemm* g = &block.gemm
    cdef int64_t units = (max(g.m, g.n) + GEMM_ALIGNMENT - 1) // GEMM_ALIGNMENT
    cdef int64_t first = units * part // parts * GEMM_ALIGNMENT
    cdef int64_t length = units * (part + 1) // parts * GEMM_ALIGNMENT - first
    if length > 0 and g.m >= g.n:
        call_blas(block_of(g, first, length, 0, g.n, 0, g.k), block.adds)
    elif length > 0:
        call_blas(block_of(g, 0, g.m, first, length, 0, g.k), block.adds)


cdef int64_t too_spread(const Gemm* g) noexcept nogil:
    """The length of an axis whose stride is beyond the BLAS, or 0. Such an axis is taken a line at a time."""
    cdef int64_t a = g.k if g.a_is_transposed else g.m, b = g.n if g.b_is_transposed else g.k
    if a > 1 and g.a_stride > INT32_MAX:
        return a
    if b > 1 and g.b_stride > INT32_MAX:
        return b
    return g.m if g.m > 1 and g.c_stride > INT32_MAX else 0


def limit_blas_callers(int count):
    global se_blas_callers
    se_blas_callers = count


cdef int multiply(const Gemm* g, int64_t* r, bint adds=False) except -1 nogil:
    """Halve the longest side until a block is one chunk's work, and fits the BLAS's 32 bits."""
    if g.m == 0 or g.n == 0:
        return 0
    cdef GemmBlock block = GemmBlock(g[0], adds)
    cdef int64_t longest = max(g.m, g.n, g.k), half = longest // (2 * GEMM_ALIGNMENT) * GEMM_ALIGNMENT
    cdef int threads = parts_for(<double>g.m * g.n * g.k, GEMM_GRAIN, min(r[THREADS], se_blas_callers))
    # A thin product is bound by memory: an element that it moves costs some tens of multiplications.
    cdef double cost = <double>g.m * g.n * g.k + 64 * (<double>g.m * g.n + <double>(g.m + g.n) * g.k)
    cdef int64_t spread = too_spread(g)
    if spread:
        longest, half = spread, spread // 2
    elif cost <= <double>GEMM_CHUNK * min(threads, max(g.m, g.n) // GEMM_ALIGNMENT + 1) and longest < 1 << 30:
        se_parallel(multiply_part, &block, threads)
        return poll(r)
    cdef Gemm first, second
    if longest == g.m:
        first, second = block_of(g, 0, half, 0, g.n, 0, g.k), block_of(g, half, g.m, 0, g.n, 0, g.k)
    elif longest == g.n:
        first, second = block_of(g, 0, g.m, 0, half, 0, g.k), block_of(g, 0, g.m, half, g.n, 0, g.k)
    else:
        first, second = block_of(g, 0, g.m, 0, g.n, 0, half), block_of(g, 0, g.m, 0, g.n, half, g.k)
    multiply(&first, r, adds)
    return multiply(&second, r, adds or second.k < g.k)


cdef int call_gemm(int64_t* r, int64_t function, int64_t itemsize, int64_t m, int64_t n, int64_t k,
                   int64_t a, int64_t a_stride, int64_t a_is_transposed,
                   int64_t b, int64_t b_stride, int64_t b_is_transposed,
                   int64_t c, int64_t c_stride) except -1 nogil:
    cdef Gemm g = Gemm(
        function, itemsize, m, n, k, a, a_stride, a_is_transposed, b, b_stride, b_is_transposed, c, c_stride)
    return multiply(&g, r)
