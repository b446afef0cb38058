/* A block's part of a product whose weights stay on chip for a whole range of steps.
 *
 * The block has GROUPS runs of UNITS adjacent columns. Its threads work in subgroups of LANES. One has TILES
 * tiles of columns, and one of PARTS shares of the depth, which is CHUNKS chunks long. For each tile and chunk
 * a thread keeps 16 bytes of weights, in the order that it uses them: a fragment. Its fragments are STRIDE apart,
 * which is 1 in registers, and the block's threads in shared memory.
 *
 * Each subgroup writes its sums to `sums`, [PARTS][ROWS][PITCH]. The caller adds up the parts, after a barrier.
 * What overhangs the depth is 0 in both operands. What overhangs the rows or the columns is not written.
 */

#define SE_TILING int LANES, int PARTS, int TILES, int CHUNKS, int STRIDE, int GROUPS, int UNITS, int DEPTH
#define SE_TILING_VALUES LANES, PARTS, TILES, CHUNKS, STRIDE, GROUPS, UNITS, DEPTH

template <typename T> union se_fragment {
    static constexpr int LENGTH = 16 / sizeof(T);
    uint4 bits;
    T at[LENGTH];
};

/* The elements of a line from `own + skipped` on, of which the second is a constant.
 * Those from LENGTH on are 0, and with IS_WHOLE there are none. */
template <int LENGTH, bool IS_ALIGNED, bool IS_WHOLE, typename T>
SE_INLINE se_fragment<T> se_fetch(const T *line, i64 stride, int own, int skipped) {
    const int first = own + skipped;
    se_fragment<T> found = {};
    if constexpr (IS_ALIGNED) {
        if (IS_WHOLE || first < LENGTH) found.bits = *(const uint4 *)(line + own + skipped);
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
    const int depth = part * CHUNK + lane % SHARING * se_fragment<T>::LENGTH;

    template <bool IS_ALIGNED> __device__ se_fragment<T> fetch(const T *line, i64 stride, int chunk) const {
        return se_fetch<DEPTH, IS_ALIGNED, IS_WHOLE>(line, stride, depth, chunk * PARTS * CHUNK);
    }
};
#define SE_PLACE(T) se_place<T, SE_TILING_VALUES>

/* Only `units` of each group's columns exist. Tensor cores take tiles in pairs, which are interleaved here. */
template <SE_TILING, typename T>
SE_INLINE void se_load_weights(u32 *fragments, const T *weights, i64 group_stride, i64 unit_stride, i64 depth_stride,
                               i64 units) {
    using Place = SE_PLACE(T);
    const Place place;
    const auto fetch = [&](int tile, int chunk) {
        const int column = place.first_column + tile * Place::WIDTH + place.lane / Place::SHARING;
        const T *const line = weights + column / UNITS * group_stride + column % UNITS * unit_stride;
        if (column >= GROUPS * UNITS || column % UNITS >= units) return uint4{};
        return place.template fetch<false>(line, depth_stride, chunk).bits;
    };
#pragma unroll(STRIDE == 1 ? TILES * CHUNKS : 1)
    for (int at = 0; at < TILES * CHUNKS; at++) {
        const int tile = at / CHUNKS, chunk = at % CHUNKS;
        ((uint4 *)fragments)[at * STRIDE] =
            sizeof(T) == 2 ? se_interleaved(fetch(tile & ~1, chunk), fetch(tile | 1, chunk), tile & 1) : fetch(tile, chunk);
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

/* HEIGHT rows' sums for SPAN tiles. `x` has the first AHEAD chunks of the rows, and each later one is asked for as
 * many chunks early. */
template <SE_TILING, int HEIGHT, int SPAN, int AHEAD, bool IS_ALIGNED, typename T>
SE_INLINE void se_accumulate(const uint4 *fragments, const T *const *lines, i64 stride, se_fragment<T> *x, T *totals) {
    const SE_PLACE(T) place;
#pragma unroll(STRIDE == 1 || CHUNKS <= 8 ? CHUNKS : 4)
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
        se_fragment<T> next[HEIGHT];
#pragma unroll
        for (int i = 0; i < HEIGHT; i++)
            next[i] = place.template fetch<IS_ALIGNED>(lines[i], stride, min(chunk + AHEAD, CHUNKS - 1));
#pragma unroll
        for (int j = 0; j < SPAN; j++) {
            const se_fragment<T> w = {fragments[(j * CHUNKS + chunk) * STRIDE]};
#pragma unroll
            for (int i = 0; i < HEIGHT; i++)
#pragma unroll
                for (int k = 0; k < w.LENGTH; k++) totals[i * SPAN + j] += x[i].at[k] * w.at[k];
        }
#pragma unroll
        for (int i = 0; i < AHEAD * HEIGHT; i++)
            x[i] = i < (AHEAD - 1) * HEIGHT ? x[i + HEIGHT] : next[i % HEIGHT];
    }
}

/* float32 and float64. A pass asks for the first chunks of HEIGHT rows, and multiplies the rows before them. */
template <SE_TILING, int ROWS, int PITCH, int HEIGHT, int SPAN, bool IS_ALIGNED, typename T>
SE_INLINE void se_multiply(const u32 *fragments, const T *left, i64 row_stride, i64 stride, int rows, T *sums) {
    constexpr int COUNT = HEIGHT * SPAN, KEPT = COUNT > LANES ? COUNT / LANES : 1, COPIES = LANES * KEPT / COUNT;
    const SE_PLACE(T) place;
    constexpr int AHEAD = STRIDE == 1 || CHUNKS < 2 ? 1 : 2; /* weights in shared memory leave registers free */
    const auto line = [&](int row) { return left + min(row, rows - 1) * row_stride; };
    se_fragment<T> ahead[AHEAD * HEIGHT] = {};
#pragma unroll(ROWS <= HEIGHT ? 2 : 1)
    for (int row = -HEIGHT; row < rows; row += HEIGHT) {
        se_fragment<T> first[AHEAD * HEIGHT];
#pragma unroll
        for (int i = 0; i < AHEAD * HEIGHT; i++) first[i] = ahead[i];
        if (row + HEIGHT < rows)
#pragma unroll
            for (int i = 0; i < AHEAD * HEIGHT; i++)
                ahead[i] = place.template fetch<IS_ALIGNED>(line(row + HEIGHT + i % HEIGHT), stride, i / HEIGHT);
        if (row < 0) continue;
#pragma unroll(STRIDE == 1 ? TILES : 1)
        for (int tile = 0; tile < TILES; tile += SPAN) {
            se_fragment<T> x[AHEAD * HEIGHT];
            const T *lines[HEIGHT];
#pragma unroll
            for (int i = 0; i < AHEAD * HEIGHT; i++) x[i] = first[i], lines[i % HEIGHT] = line(row + i % HEIGHT);
            T totals[COUNT] = {};
            se_accumulate<SE_TILING_VALUES, HEIGHT, SPAN, AHEAD, IS_ALIGNED>(
                (const uint4 *)fragments + tile * CHUNKS * STRIDE, lines, stride, x, totals);
            const int kept = se_trade<LANES / 2, COUNT>(totals, place.lane);
#pragma unroll
            for (int i = 0; i < KEPT; i++) {
                const int at = row + (kept + i) / SPAN, column = place.first_column + tile + (kept + i) % SPAN;
                if (place.lane % COPIES == 0 && at < rows && column < GROUPS * UNITS)
                    sums[(place.part * ROWS + at) * PITCH + column] = totals[i];
            }
        }
    }
}

/* float16, on tensor cores, which compute the transposed result: the weights are their left operand, whose
 * registers must be in an order that no load would give. HEIGHT is 8 or 16, and SPAN is even. */
template <SE_TILING, int ROWS, int PITCH, int HEIGHT, int SPAN, bool IS_ALIGNED>
SE_INLINE void se_multiply(const u32 *fragments, const u16 *left, i64 row_stride, i64 stride, int rows, f32 *sums) {
    using Place = SE_PLACE(u16);
    const Place place;
    const int group = place.lane / 4;
#pragma unroll 1
    for (int row = 0; row < rows; row += HEIGHT)
#pragma unroll(STRIDE == 1 ? TILES : 1)
        for (int tile = 0; tile < TILES; tile += SPAN) {
            f32 totals[HEIGHT / 8][SPAN / 2][4] = {};
#pragma unroll(STRIDE == 1 ? CHUNKS : IS_ALIGNED ? 8 : 1)
            for (int chunk = 0; chunk < CHUNKS; chunk++)
#pragma unroll
                for (int i = 0; i < HEIGHT / 8; i++) {
                    const u16 *const line = left + min(row + 8 * i + group, rows - 1) * row_stride;
                    const uint4 x = place.template fetch<IS_ALIGNED>(line, stride, chunk).bits;
#pragma unroll
                    for (int j = 0; j < SPAN; j++) {
                        const uint4 weights = ((const uint4 *)fragments)[((tile + j) * CHUNKS + chunk) * STRIDE];
                        se_mma(totals[i][j / 2], weights, j & 1 ? x.z : x.x, j & 1 ? x.w : x.y);
                    }
                }
#pragma unroll
            for (int at = 0; at < HEIGHT * SPAN / 4; at++) {
                const int i = at / (2 * SPAN), j = at / 4 % (SPAN / 2), k = at % 4;
                const int own_row = row + 8 * i + place.lane % 4 * 2 + k % 2;
                const int column = place.first_column + (tile + 2 * j + k / 2) * 8 + group;
                if (own_row < rows && column < GROUPS * UNITS)
                    sums[(place.part * ROWS + own_row) * PITCH + column] = totals[i][j][k];
            }
        }
}
