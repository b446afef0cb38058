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
    # In multiplications: the least that pays for another thread, and the most that one does in a round.
    GEMM_GRAIN = 500_000
    GEMM_ROUND = 2_000_000_000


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


cdef void call_blas(Gemm g, bint adds) noexcept nogil:
    cdef int a_order = NOT_TRANSPOSED + g.a_is_transposed, b_order = NOT_TRANSPOSED + g.b_is_transposed
    # The stride of an axis of length 0 or 1 means nothing, but the BLAS checks it.
    cdef int lda = max(g.a_stride, g.m if g.a_is_transposed else g.k, 1)
    cdef int ldb = max(g.b_stride, g.k if g.b_is_transposed else g.n, 1)
    cdef int ldc = max(g.c_stride if g.m > 1 else 0, g.n)
    cdef void* a = <void*><uintptr_t>g.a
    cdef void* b = <void*><uintptr_t>g.b
    cdef void* c = <void*><uintptr_t>g.c
    if g.itemsize == 4:
        (<sgemm><uintptr_t>g.function)(
            ROW_MAJOR, a_order, b_order, g.m, g.n, g.k, 1, a, lda, b, ldb, adds, c, ldc)
    else:
        (<dgemm><uintptr_t>g.function)(
            ROW_MAJOR, a_order, b_order, g.m, g.n, g.k, 1, a, lda, b, ldb, adds, c, ldc)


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


cdef int multiply(const Gemm* g, int64_t* r, bint adds=False) except -1 nogil:
    """Halve the longest side until a block is one round's work. That also fits it to the BLAS's 32 bits."""
    if max(g.a_stride, g.b_stride, g.c_stride) >= <int64_t>1 << 31:
        with gil:
            raise ValueError("a matrix whose rows lie 2**31 or more elements apart is beyond the BLAS")
    if g.m == 0 or g.n == 0:
        return 0
    cdef GemmBlock block = GemmBlock(g[0], adds)
    cdef int64_t longest = max(g.m, g.n, g.k), half = longest // (2 * GEMM_ALIGNMENT) * GEMM_ALIGNMENT
    cdef int threads = parts_for(<double>g.m * g.n * g.k, GEMM_GRAIN, r[THREADS])
    # A thin product is bound by memory: an element that it moves costs some tens of multiplications.
    cdef double cost = <double>g.m * g.n * g.k + 64 * (<double>g.m * g.n + <double>(g.m + g.n) * g.k)
    if cost <= <double>GEMM_ROUND * min(threads, max(g.m, g.n) // GEMM_ALIGNMENT + 1) and longest < 1 << 30:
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
