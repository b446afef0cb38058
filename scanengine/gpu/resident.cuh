/* A block's part of a product whose weights stay on chip for a whole range of steps.
 *
 * The block has GROUPS runs of UNITS adjacent columns. Its threads work in teams of LANES. A team has TILES
 * tiles of columns, and one of PARTS shares of the depth, which is CHUNKS chunks long. For each tile and chunk
 * a thread keeps 16 bytes of weights, in the order that it uses them: a fragment. Its fragments are STRIDE apart,
 * which is 1 in registers, and the block's threads in shared memory.
 *
 * Each team writes its sums to `sums`, [PARTS][ROWS][PITCH]. The caller adds up the parts, after a barrier.
 * What overhangs the depth is 0 in both operands. What overhangs the rows or the columns is not written.
 */

#define SE_TILING int LANES, int PARTS, int TILES, int CHUNKS, int STRIDE, int GROUPS, int UNITS, int DEPTH

template <typename T> union se_fragment {
    static constexpr int LENGTH = 16 / sizeof(T);
    uint4 bits;
    T at[LENGTH];
};

/* The elements of a line from `first` on. Those from LENGTH on are 0, and with IS_WHOLE there are none. */
template <int LENGTH, bool IS_ALIGNED, bool IS_WHOLE, typename T>
SE_INLINE se_fragment<T> se_fetch(const T *line, i64 stride, int first) {
    se_fragment<T> found = {};
    if constexpr (IS_ALIGNED) {
        if (IS_WHOLE || first < LENGTH) found.bits = *(const uint4 *)(line + first);
    } else {
#pragma unroll
        for (int i = 0; i < found.LENGTH; i++)
            if (IS_WHOLE || first + i < LENGTH) found.at[i] = line[(first + i) * stride];
    }
    return found;
}

/* Where a thread is. On tensor cores a tile is 8 columns, and 4 lanes share each. Otherwise it is one column. */
template <typename T, SE_TILING> struct se_place {
    static constexpr int WIDTH = sizeof(T) == 2 ? 8 : 1, SHARING = LANES / WIDTH;
    static constexpr int CHUNK = SHARING * se_fragment<T>::LENGTH;
    static constexpr bool IS_WHOLE = CHUNKS * PARTS * CHUNK == DEPTH;
    const int lane = threadIdx.x % LANES, part = threadIdx.x / LANES % PARTS;
    const int first_column = threadIdx.x / LANES / PARTS * TILES * WIDTH;

    __device__ int depth(int chunk) const {
        return (chunk * PARTS + part) * CHUNK + lane % SHARING * se_fragment<T>::LENGTH;
    }
};
#define SE_PLACE(T) se_place<T, LANES, PARTS, TILES, CHUNKS, STRIDE, GROUPS, UNITS, DEPTH>

/* Only `units` of each group's columns exist. */
template <SE_TILING, typename T>
SE_INLINE void se_load_weights(u32 *fragments, const T *weights, i64 group_stride, i64 unit_stride, i64 depth_stride,
                               i64 units) {
    const SE_PLACE(T) place;
#pragma unroll(STRIDE == 1 ? TILES * CHUNKS : 1)
    for (int at = 0; at < TILES * CHUNKS; at++) {
        const int column = place.first_column + at / CHUNKS * place.WIDTH + place.lane / place.SHARING;
        const T *const line = weights + column / UNITS * group_stride + column % UNITS * unit_stride;
        uint4 bits = {};
        if (column < GROUPS * UNITS && column % UNITS < units)
            bits = se_fetch<DEPTH, false, place.IS_WHOLE>(line, depth_stride, place.depth(at % CHUNKS)).bits;
        ((uint4 *)fragments)[at * STRIDE] = bits;
    }
}

/* Lanes trade sums until each has whole ones: a lane keeps the half that bit BIT of its number picks. Returns
 * the position of its first among the COUNT that it had. Once one is left, lanes only add up copies of it. */
template <int BIT, int COUNT, typename T> SE_INLINE int se_trade(T *sums, int lane) {
    if constexpr (BIT == 0) {
        return 0;
    } else if constexpr (COUNT == 1) {
        sums[0] += se_shuffle_xor(BIT, sums[0]);
        return se_trade<BIT / 2, 1>(sums, lane);
    } else {
#pragma unroll
        for (int i = 0; i < COUNT / 2; i++) {
            const T low = sums[i], high = sums[i + COUNT / 2];
            sums[i] = (lane & BIT ? high : low) + se_shuffle_xor(BIT, lane & BIT ? low : high);
        }
        return (lane & BIT ? COUNT / 2 : 0) + se_trade<BIT / 2, COUNT / 2>(sums, lane);
    }
}

/* float32 and float64. A pass takes HEIGHT rows and SPAN tiles. While it multiplies one chunk of the left
 * operand, the next is on its way: after its last chunk, that is the first of the next pass. */
template <SE_TILING, int ROWS, int PITCH, int HEIGHT, int SPAN, bool IS_ALIGNED, typename T>
SE_INLINE void se_multiply(const u32 *fragments, const T *left, i64 row_stride, i64 stride, int rows, T *sums) {
    constexpr int COUNT = HEIGHT * SPAN, KEPT = COUNT > LANES ? COUNT / LANES : 1, COPIES = LANES * KEPT / COUNT;
    using Place = SE_PLACE(T);
    const Place place;
    se_fragment<T> ahead[HEIGHT];
    const auto fetch = [&](int row, int chunk) {
#pragma unroll
        for (int i = 0; i < HEIGHT; i++) {
            const T *const line = left + min(row + i, rows - 1) * row_stride;
            ahead[i] = se_fetch<DEPTH, IS_ALIGNED, Place::IS_WHOLE>(line, stride, place.depth(chunk));
        }
    };
    if (rows > 0) fetch(0, 0);
#pragma unroll 1
    for (int row = 0; row < rows; row += HEIGHT)
#pragma unroll(STRIDE == 1 ? TILES : 1)
        for (int tile = 0; tile < TILES; tile += SPAN) {
            T totals[COUNT] = {};
#pragma unroll(STRIDE == 1 || CHUNKS <= 4 ? CHUNKS : 2)
            for (int chunk = 0; chunk < CHUNKS; chunk++) {
                se_fragment<T> x[HEIGHT];
#pragma unroll
                for (int i = 0; i < HEIGHT; i++) x[i] = ahead[i];
                const bool is_last = chunk + 1 == CHUNKS;
                fetch(is_last && tile + SPAN == TILES ? row + HEIGHT : row, is_last ? 0 : chunk + 1);
#pragma unroll
                for (int j = 0; j < SPAN; j++) {
                    const se_fragment<T> w = {((const uint4 *)fragments)[((tile + j) * CHUNKS + chunk) * STRIDE]};
#pragma unroll
                    for (int i = 0; i < HEIGHT; i++)
#pragma unroll
                        for (int k = 0; k < w.LENGTH; k++) totals[i * SPAN + j] += x[i].at[k] * w.at[k];
                }
            }
            const int first = se_trade<LANES / 2, COUNT>(totals, place.lane);
#pragma unroll
            for (int i = 0; i < KEPT; i++) {
                const int at = row + (first + i) / SPAN, column = place.first_column + tile + (first + i) % SPAN;
                if (place.lane % COPIES == 0 && at < rows && column < GROUPS * UNITS)
                    sums[(place.part * ROWS + at) * PITCH + column] = totals[i];
            }
        }
}

/* float16, on tensor cores. HEIGHT is 16. */
template <SE_TILING, int ROWS, int PITCH, int HEIGHT, int SPAN, bool IS_ALIGNED>
SE_INLINE void se_multiply(const u32 *fragments, const u16 *left, i64 row_stride, i64 stride, int rows, f32 *sums) {
    const SE_PLACE(u16) place;
#pragma unroll 1
    for (int row = place.lane / 4; row - place.lane / 4 < rows; row += HEIGHT)
#pragma unroll(STRIDE == 1 ? TILES : 1)
        for (int tile = 0; tile < TILES; tile += SPAN) {
            const u16 *const top = left + min(row, rows - 1) * row_stride;
            const u16 *const bottom = left + min(row + 8, rows - 1) * row_stride;
            f32 totals[SPAN][4] = {};
#pragma unroll(STRIDE == 1 ? CHUNKS : IS_ALIGNED ? 8 : 1)
            for (int chunk = 0; chunk < CHUNKS; chunk++) {
                const uint4 upper = se_fetch<DEPTH, IS_ALIGNED, place.IS_WHOLE>(top, stride, place.depth(chunk)).bits;
                const uint4 lower = se_fetch<DEPTH, IS_ALIGNED, place.IS_WHOLE>(bottom, stride, place.depth(chunk)).bits;
#pragma unroll
                for (int j = 0; j < SPAN; j++)
                    se_mma(totals[j], upper, lower, ((const uint4 *)fragments)[((tile + j) * CHUNKS + chunk) * STRIDE]);
            }
#pragma unroll
            for (int j = 0; j < SPAN; j++)
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    const int at = row + i / 2 * 8, column = place.first_column + (tile + j) * 8 + place.lane % 4 * 2 + i % 2;
                    if (at < rows && column < GROUPS * UNITS) sums[(place.part * ROWS + at) * PITCH + column] = totals[j][i];
                }
        }
}
