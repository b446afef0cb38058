/* exp, log, tanh and their relatives, within a few ulp.
 *
 * They are scalar code with no branch, call or table, so the compiler vectorises any loop that
 * uses them at whatever width the processor has. NaN and infinity come through as in libm.
 * The polynomials are Chebyshev fits.
 */

#define SE_BITS(T, U)                                                            \
    SE_INLINE U se_bits_##T(T x) { U bits; memcpy(&bits, &x, sizeof x); return bits; } \
    SE_INLINE T se_as_##T(U bits) { T x; memcpy(&x, &bits, sizeof x); return x; }

SE_BITS(f32, u32)
SE_BITS(f64, u64)

/* (exp(r) - 1 - r) / r^2 for |r| <= log(2) / 2. */
SE_INLINE f32 se_exp_tail_f32(f32 r) {
    return (((1.3926251e-3f * r + 8.3632329e-3f) * r + 4.1666554e-2f) * r + 1.6666577e-1f) * r + 0.5f;
}

SE_INLINE f64 se_exp_tail_f64(f64 r) {
    const f64 s = r * r; /* two short chains: in a recurrence, latency is what counts */
    const f64 even = (((2.7620201591031547e-07 * s + 2.4801521057868204e-05) * s + 1.3888888917367081e-03) * s +
                      4.1666666666623824e-02) * s + 0.5000000000000001;
    const f64 odd = (((2.5100472505694996e-08 * s + 2.7557268276905696e-06) * s + 1.9841269863171557e-04) * s +
                     8.333333333330039e-03) * s + 0.16666666666666669;
    return odd * r + even;
}

/* (2 atanh(s) / s - 2) / z for z = s^2 <= 0.0295. */
SE_INLINE f32 se_log_tail_f32(f32 z) { return (0.29580986f * z + 0.39988758f) * z + 0.66666685f; }

SE_INLINE f64 se_log_tail_f64(f64 z) {
    const f64 s = z * z;
    const f64 even = ((0.14617807153417325 * s + 0.1818289243253687) * s + 0.28571428626253836) * s +
                     0.666666666666667;
    return ((0.15331611722055008 * s + 0.22222211089379496) * s + 0.3999999999989889) * z + even;
}

/* T and U are a float type and the integer of its width, and F is the suffix of its libm functions.
 * LN2_HIGH has so few digits that its product with an exponent is exact. */
#define SE_TRANSCENDENTALS(T, U, F, DIGITS, BIAS, LN2_HIGH, LN2_LOW)                             \
    /* The low bits of n + this number are the integer nearest to n, plus the bias. */           \
    static const T se_rounder_##T = (T)(3ULL << (DIGITS - 1)) + BIAS;                            \
    static const T se_ln2_##T = (T)0.6931471805599453;                                           \
                                                                                                 \
    /* Returns q and sets `rounded` so that exp(x) = (1 + q) * 2^n. */                           \
    SE_INLINE T se_exp_parts_##T(T x, T *rounded) {                                              \
        *rounded = x * (T)1.4426950408889634 + se_rounder_##T;                                   \
        const T n = *rounded - se_rounder_##T, r = (x - n * (T)LN2_HIGH) - n * (T)LN2_LOW;       \
        return r * r * se_exp_tail_##T(r) + r;                                                   \
    }                                                                                            \
    SE_INLINE T se_two_to_##T(T rounded) { return se_as_##T(se_bits_##T(rounded) << DIGITS); }   \
    SE_INLINE T se_clamp_##T(T x, T low, T high) {                                               \
        x = low > x ? low : x;                                                                   \
        return high < x ? high : x;                                                              \
    }                                                                                            \
    SE_INLINE T se_exp_##T(T x) {                                                                \
        /* The power of two comes in two halves, so that the result may overflow or be subnormal. */ \
        const T limit = (BIAS + DIGITS + 2) * se_ln2_##T;                                        \
        T rounded;                                                                               \
        const T q = se_exp_parts_##T(se_clamp_##T(x, -limit, limit), &rounded);                  \
        const U twice = se_bits_##T(rounded) + BIAS, half = twice >> 1;                          \
        const T first = se_as_##T(half << DIGITS);                                               \
        return (q * first + first) * se_as_##T((twice - half) << DIGITS);                        \
    }                                                                                            \
    SE_INLINE T se_sigmoid_##T(T x) {                                                            \
        /* At the upper limit the power is infinite, and the result 0 as it should be. */        \
        T rounded;                                                                               \
        const T q = se_exp_parts_##T(se_clamp_##T(-x, -64, (BIAS + 1) * se_ln2_##T), &rounded);  \
        return 1 / ((q + 1) * se_two_to_##T(rounded) + 1);                                       \
    }                                                                                            \
    SE_INLINE T se_tanh_##T(T x) {                                                               \
        const T twice = 2 * fabs##F(x);                                                          \
        T rounded;                                                                               \
        const T q = se_exp_parts_##T(40 < twice ? 40 : twice, &rounded), power = se_two_to_##T(rounded); \
        const T excess = q * power + (power - 1);                                                \
        return copysign##F(excess / (excess + 2), x);                                            \
    }                                                                                            \
    /* Returns f and sets n so that x = 2^n * (1 + f), with 1 + f between the roots of 1/2 and of 2. */ \
    SE_INLINE T se_log_parts_##T(T x, T *n) {                                                    \
        const T scale = (T)(1ULL << DIGITS);                                                     \
        const bool is_subnormal = x < se_as_##T((U)1 << DIGITS);                                 \
        const U root = se_bits_##T((T)0.7071067811865476);                                       \
        const U bits = se_bits_##T(is_subnormal ? x * scale : x) + (se_bits_##T(1) - root);      \
        *n = se_as_##T(bits >> DIGITS | se_bits_##T(scale)) -                                    \
             (is_subnormal ? scale + BIAS + DIGITS : scale + BIAS);                              \
        return se_as_##T((bits & (((U)1 << DIGITS) - 1)) + root) - 1;                            \
    }                                                                                            \
    SE_INLINE T se_log_##T(T x) {                                                                \
        T n;                                                                                     \
        const T f = se_log_parts_##T(x, &n);                                                     \
        const T s = f / (f + 2), z = s * s;                                                      \
        const T result = n * (T)LN2_HIGH + (f - (s * (f - z * se_log_tail_##T(z)) - n * (T)LN2_LOW)); \
        const T special = x == 0 ? (T)-SE_INFINITY : x < 0 ? (T)SE_NAN : x;                      \
        return (x > 0) & (x < (T)SE_INFINITY) ? result : special;                                \
    }                                                                                            \
    SE_INLINE T se_log1p_##T(T x) {                                                              \
        /* The correction is what rounding 1 + x lost. */                                        \
        const T sum = x + 1, correction = (x - (sum - 1)) / sum;                                 \
        return se_log_##T(sum) + (correction == correction ? correction : 0);                    \
    }                                                                                            \
    SE_INLINE T se_softplus_##T(T x) { return (0 > x ? 0 : x) + se_log1p_##T(se_exp_##T(-fabs##F(x))); }

SE_TRANSCENDENTALS(f32, u32, f, 23, 127, 0.693145751953125, 1.4286068203094173e-06)
SE_TRANSCENDENTALS(f64, u64, , 52, 1023, 0.6931471803691238, 1.9082149292705877e-10)

/* x to the power y, as C's pow defines it and within one ulp. A result that a float can hold is exact. */
#if defined(__FMA__) || defined(__aarch64__)

/* |x|^y. The logarithm and its product with y are pairs of doubles, so that only the last addition rounds
 * by much. A product whose error is taken is written fma(a, b, 0), which no compiler fuses with more. */
SE_INLINE f64 se_power_magnitude_f64(f64 x, f64 y) {
    const f64 ln2_high = 0.6931471803691238, ln2_low = 1.9082149292705877e-10, two_thirds = 2.0 / 3;
    f64 n;
    const f64 f = se_log_parts_f64(x, &n), d = f + 2, inverse = 1 / d;

    /* log(1 + f) = 2 atanh(s) = 2 s + s^3 k, for s = f / (f + 2). */
    const f64 s = fma(f, inverse, 0), s_low = (fma(-s, d, f) - s * (f - (d - 2))) * inverse;
    const f64 z = fma(s, s, 0), z_low = fma(s, s, -z), w = z * z;
    const f64 cube = fma(z, s, 0), cube_low = fma(z, s, -cube) + z_low * s;
    const f64 even = ((0.11705988156500907 * w + 0.15384594791762352) * w + 0.2222222222164882) * w;
    const f64 odd = ((0.11725771221811145 * w + 0.13334813971292003) * w + 0.1818181833699257) * w + 0.2857142857142938;
    const f64 tail = (odd * z + even) + 0.4;
    const f64 k = fma(z, tail, two_thirds), k_low = fma(z, tail, two_thirds - k) + (0.4 * z_low + 3.700743415417188e-17);
    const f64 term = fma(cube, k, 0), term_low = fma(cube, k, -term) + cube * k_low + cube_low * k;
    const f64 whole = n * ln2_high, head = whole + 2 * s, sum = head + term;
    const f64 log_low = ((whole - head) + 2 * s) + ((head - sum) + term) + term_low + 2 * s_low * (1 + z + w) + n * ln2_low;
    const f64 log_high = (x > 0) & (x < SE_INFINITY) ? sum : x == 0 ? -SE_INFINITY : x;

    const f64 limit = 1077 * se_ln2_f64, product = fma(y, log_high, 0), e = se_clamp_f64(product, -limit, limit);
    const f64 e_low = fabs(product) < limit ? fma(y, log_high, -product) + y * log_low : 0;
    const f64 rounded = e * 1.4426950408889634 + se_rounder_f64, m = rounded - se_rounder_f64;
    const f64 r_high = e - m * ln2_high, r_low = e_low - m * ln2_low, r = r_high + r_low, one_plus = 1 + r;
    const f64 rest = r * r * se_exp_tail_f64(r) + (((1 - one_plus) + r) + ((r_high - r) + r_low) * one_plus);
    const u64 twice = se_bits_f64(rounded) + 1023, half = twice >> 1;
    return (one_plus + rest) * se_as_f64(half << 52) * se_as_f64((twice - half) << 52);
}

SE_INLINE f32 se_power_magnitude_f32(f32 x, f32 y) { return se_exp_f64(y * se_log_f64(x)); }

/* Beyond 2^70 an exponent is even, and gives what an infinite one does. */
#define SE_POWER(T, F)                                                                           \
    SE_INLINE T se_vector_power_##T(T x, T y) {                                                  \
        y = se_clamp_##T(y, (T)-0x1p70, (T)0x1p70);                                              \
        const T magnitude = se_power_magnitude_##T(fabs##F(x), y), half = y * (T)0.5;            \
        const T if_whole = copysign##F(magnitude, rint##F(half) != half ? x : 1);                \
        const T if_fraction = (x < 0) & (x > (T)-SE_INFINITY) ? (T)SE_NAN : magnitude;           \
        return (y == 0) | (x == 1) ? 1 : rint##F(y) == y ? if_whole : if_fraction;               \
    }

SE_POWER(f32, f)
SE_POWER(f64, )

#else
#define se_vector_power_f32 powf
#define se_vector_power_f64 pow
#endif

#define SE_VECTOR_POWER(x, y) _Generic((x), f32: se_vector_power_f32, f64: se_vector_power_f64)(x, y)

/* Before AVX-512 no x86 vector converts an i64. Its halves become the digits of two floats, whose sum rounds once. */
SE_INLINE f64 se_vector_float64(i64 x) {
#if defined(__x86_64__) && !defined(__AVX512DQ__)
    const f64 high = se_as_f64(((u64)x >> 32 ^ 0x80000000u) | se_bits_f64(0x1p84));
    const f64 low = se_as_f64(((u64)x & 0xffffffffu) | se_bits_f64(0x1p52));
    return (high - (0x1p84 + 0x1p63 + 0x1p52)) + low;
#else
    return (f64)x;
#endif
}

SE_INLINE f32 se_round_to_half(f32 x) {
    /* Adding 2^13 times the leading bit pushes out all the digits that float16 lacks. */
    const f32 leading = se_clamp_f32(se_as_f32(se_bits_f32(x) & 0x7f800000u), 0x1p-14f, 0x1p16f);
    const f32 rounded = (fabsf(x) + leading * 0x1p13f) - leading * 0x1p13f;
    return copysignf(rounded > 65504 ? (f32)SE_INFINITY : rounded, x);
}

SE_INLINE f32 se_from_half(u16 half) {
    const u32 magnitude = half & 0x7fffu, shifted = magnitude << 13;
    const f32 normal = se_as_f32(shifted + (magnitude >= 0x7c00u ? 0x70000000u : 0x38000000u));
    const f32 result = magnitude < 0x0400u ? (f32)(i32)magnitude * 0x1p-24f : normal;
    return se_as_f32(se_bits_f32(result) | (u32)(half & 0x8000u) << 16);
}

SE_INLINE u16 se_to_half(f32 x) { /* to nearest, ties to even */
    const u32 bits = se_bits_f32(x), magnitude = bits & 0x7fffffffu;
    const u32 normal = (magnitude - 0x38000000u + 0xfffu + (magnitude >> 13 & 1)) >> 13;
    const u32 subnormal = se_bits_f32(se_as_f32(magnitude) + 0.5f) - se_bits_f32(0.5f);
    const u32 huge = magnitude > 0x7f800000u ? 0x7e00u : 0x7c00u;
    return (u16)((magnitude >= 0x47800000u ? huge : magnitude < 0x38800000u ? subnormal : normal) | (bits >> 16 & 0x8000u));
}

/* The loop IR's vectors, such as f32x8, which may lie anywhere in an array. The sum of one is taken by
 * halving it. Compilers see the shuffles in the lists. */
#define SE_LANES_2(v, at) v[at], v[at + 1]
#define SE_LANES_4(v, at) SE_LANES_2(v, at), SE_LANES_2(v, at + 2)
#define SE_LANES_8(v, at) SE_LANES_4(v, at), SE_LANES_4(v, at + 4)
#define SE_VECTOR(T, N) typedef T T##x##N __attribute__((vector_size(N * sizeof(T)), aligned(sizeof(T))));
#define SE_DOUBLED(T, N, HALF)                                                                      \
    SE_VECTOR(T, N)                                                                                 \
    SE_INLINE T se_sum_##T##x##N(T##x##N v) {                                                       \
        const T##x##HALF low = {SE_LANES_##HALF(v, 0)}, high = {SE_LANES_##HALF(v, HALF)};          \
        return se_sum_##T##x##HALF(low + high);                                                     \
    }
#define SE_VECTORS(T)                                             \
    SE_VECTOR(T, 2)                                               \
    SE_INLINE T se_sum_##T##x2(T##x2 v) { return v[0] + v[1]; } \
    SE_DOUBLED(T, 4, 2) SE_DOUBLED(T, 8, 4)

SE_VECTORS(f32) SE_DOUBLED(f32, 16, 8)
SE_VECTORS(f64)
