/* How threads and blocks meet. Every thread of a block must make each call, but for se_publish. */

extern __shared__ __align__(16) u8 se_shared[];

template <typename T> SE_INLINE T se_shuffle_xor(int bits, T value) { return (T)__shfl_xor_sync(~0u, value, bits); }

SE_INLINE void se_sync_block() { __syncthreads(); }

/* A barrier for blocks that are all resident. The counter starts at 0 and only grows, so it needs no reset.
 * The block's barriers extend one thread's release and acquire to the others, as in cooperative groups. */
SE_INLINE void se_sync_grid(i64 *arrivals, u32 expected) {
    __syncthreads();
    if (threadIdx.x == 0) {
        asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(arrivals) : "memory");
        u32 seen;
        do asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(arrivals) : "memory");
        while ((int)(seen - expected) < 0);
    }
    __syncthreads();
}

/* A mailbox has a 64-bit word for each 32 bits of a value. The other half of the word numbers the round,
 * and a word is read whole, so a reader that sees its round has the value too, with no fence or barrier. */
template <typename T> union se_halves {
    T value;
    u32 halves[(sizeof(T) + 3) / 4];
};

/* Have loads arrive here. The assembler would wait where a value is first used, and in a loop that wait also holds
 * up every pass for whatever newer loads share the scoreboard. It cannot know that threadIdx.y is 0. */
template <int COUNT, typename T> SE_INLINE void se_await(const T *values) {
    u32 bits = 0;
#pragma unroll
    for (int at = 0; at < COUNT; at++) {
        se_halves<T> parts = {};
        parts.value = values[at];
        bits |= parts.halves[0];
    }
    if (bits & threadIdx.y) __trap();
}

template <typename T> SE_INLINE void se_publish(i64 *mailbox, u32 round, const T *value) {
    se_halves<T> parts = {};
    parts.value = *value;
#pragma unroll
    for (int i = 0; i < sizeof(parts) / 4; i++) {
        const u64 word = (u64)round << 32 | parts.halves[i];
        asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(mailbox + i), "l"(word) : "memory");
    }
}

/* Wait for the mailboxes of the blocks `first`, `first + STEP` and so on. All the loads are in flight together.
 * Past the last of the BLOCKS, that one is read again. With IS_WHOLE, none is past it. */
template <int COUNT, int STEP, int STRIDE, int BLOCKS, bool IS_WHOLE, typename T>
SE_INLINE void se_receive(const i64 *mailboxes, int first, u32 round, T *values) {
    u32 late;
    do {
        late = 0;
#pragma unroll
        for (int at = 0; at < COUNT; at++) {
            const i64 *const mailbox = IS_WHOLE ? mailboxes + first * STRIDE + at * STEP * STRIDE
                                                : mailboxes + min(first + at * STEP, BLOCKS - 1) * STRIDE;
            se_halves<T> parts;
#pragma unroll
            for (int i = 0; i < sizeof(parts) / 4; i++) {
                u64 word;
                asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(word) : "l"(mailbox + i) : "memory");
                parts.halves[i] = (u32)word;
                late |= (u32)(word >> 32) ^ round;
            }
            values[at] = parts.value;
        }
    } while (late);
}
