/* One block's tile of a matrix product, for operands of any strides.
 *
 * The block is SIDE x SIDE threads, each of which keeps REACH x REACH sums in registers.
 * Slabs of both operands pass through shared memory, DEPTH deep.
 */

/* Add to a 16 x 8 tile of sums the product over a depth of 16, on tensor cores.
 *
 * With group = lane / 4, a lane holds 4 elements of each of the left operand's rows `group` (left.x and left.z) and
 * `group + 8`, and those at the same depths of the right operand's column `group`. Which depths they are does not
 * matter, since a sum has no order. sums[i] is at row group + i / 2 * 8, column lane % 4 * 2 + i % 2.
 */
SE_INLINE void se_mma(float (&sums)[4], uint4 left, u32 first, u32 second) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(first), "r"(second));
#endif
}

/* From 8 elements of each of two rows, the left operand for the first 4 of them, or for the others. */
SE_INLINE uint4 se_interleaved(uint4 top, uint4 bottom, int half) {
    return half ? uint4{top.z, bottom.z, top.w, bottom.w} : uint4{top.x, bottom.x, top.y, bottom.y};
}

template <typename T> struct se_matrix {
    T *data;
    i64 row_stride, column_stride;

    __device__ T &at(i64 row, i64 column) const { return data[row * row_stride + column * column_stride]; }
};

/* Call put(i, p, from(first + i, depth + p)), with 0 outside. Adjacent threads read adjacent memory. */
template <int THREADS, int TILE, int DEPTH, typename T, typename Put>
SE_INLINE void se_stage(se_matrix<T> from, i64 first, i64 rows, i64 depth, i64 k, Put put) {
    const bool runs_along_k = from.column_stride == 1;
#pragma unroll 4
    for (int e = threadIdx.x; e < TILE * DEPTH; e += THREADS) {
        const int i = runs_along_k ? e / DEPTH : e % TILE, p = runs_along_k ? e % DEPTH : e / TILE;
        put(i, p, first + i < rows && depth + p < k ? from.at(first + i, depth + p) : 0);
    }
}

/* Each operand comes as its first element and two strides. */
#define SE_OPERANDS(T, SUM) T *a0, i64 a1, i64 a2, T *b0, i64 b1, i64 b2, SUM *c0, i64 c1, i64 c2

template <int SIDE, int REACH, typename T>
SE_INLINE void se_product_tile(i64 m, i64 n, i64 k, i64 tile_row, i64 tile_column, SE_OPERANDS(T, T)) {
    const se_matrix<T> a = {a0, a1, a2}, b_transposed = {b0, b2, b1}, c = {c0, c1, c2};
    constexpr int TILE = SIDE * REACH, DEPTH = 16;
    __shared__ T left[DEPTH][TILE + 1], right[DEPTH][TILE + 1]; /* padded against bank conflicts */
    const int x = threadIdx.x % SIDE, y = threadIdx.x / SIDE;
    T sums[REACH][REACH] = {};
    for (i64 depth = 0; depth < k; depth += DEPTH) {
        se_stage<SIDE * SIDE, TILE, DEPTH>(a, tile_row * TILE, m, depth, k, [](int i, int p, T x) { left[p][i] = x; });
        se_stage<SIDE * SIDE, TILE, DEPTH>(b_transposed, tile_column * TILE, n, depth, k,
                                           [](int i, int p, T x) { right[p][i] = x; });
        __syncthreads();
#pragma unroll 4
        for (int p = 0; p < DEPTH; p++)
#pragma unroll
            for (int i = 0; i < REACH; i++)
#pragma unroll
                for (int j = 0; j < REACH; j++) sums[i][j] += left[p][y + i * SIDE] * right[p][x + j * SIDE];
        __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < REACH; i++)
#pragma unroll
        for (int j = 0; j < REACH; j++) {
            const i64 row = tile_row * TILE + y + i * SIDE, column = tile_column * TILE + x + j * SIDE;
            if (row < m && column < n) c.at(row, column) = sums[i][j];
        }
}

/* The same for float16 operands, on tensor cores. Each warp has 16 rows of the tile. */
template <int TILE>
SE_INLINE void se_half_product_tile(i64 m, i64 n, i64 k, i64 tile_row, i64 tile_column, SE_OPERANDS(u16, f32)) {
    const se_matrix<u16> a = {a0, a1, a2}, b_transposed = {b0, b2, b1};
    const se_matrix<f32> c = {c0, c1, c2};
    constexpr int THREADS = 2 * TILE, DEPTH = 32;
    __shared__ __align__(16) u16 left[TILE][DEPTH], right[TILE][DEPTH];
    const int group = threadIdx.x % 32 / 4, member = threadIdx.x % 4, top = threadIdx.x / 32 * 16 + group;
    const auto eight = [=](const u16 *line) { return *(const uint4 *)(line + member * 8); };
    float sums[TILE / 8][4] = {};
    for (i64 depth = 0; depth < k; depth += DEPTH) {
        se_stage<THREADS, TILE, DEPTH>(a, tile_row * TILE, m, depth, k, [](int i, int p, u16 x) { left[i][p] = x; });
        se_stage<THREADS, TILE, DEPTH>(b_transposed, tile_column * TILE, n, depth, k,
                                       [](int i, int p, u16 x) { right[i][p] = x; });
        __syncthreads();
#pragma unroll
        for (int j = 0; j < TILE / 8; j++) {
            const uint4 upper = eight(left[top]), lower = eight(left[top + 8]), column = eight(right[j * 8 + group]);
            se_mma(sums[j], se_interleaved(upper, lower, 0), column.x, column.y);
            se_mma(sums[j], se_interleaved(upper, lower, 1), column.z, column.w);
        }
        __syncthreads();
    }
#pragma unroll
    for (int j = 0; j < TILE / 8; j++)
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const i64 row = tile_row * TILE + top + i / 2 * 8, column = tile_column * TILE + j * 8 + member * 2 + i % 2;
            if (row < m && column < n) c.at(row, column) = sums[j][i];
        }
}
