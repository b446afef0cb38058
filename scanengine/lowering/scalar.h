/* Scalar helpers for generated kernels, the same in C and in CUDA.
 *
 * It comes after sizes.h. Every function is total: no operand traps or is undefined.
 */

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

#ifndef SE_ROUND_TO_HALF
#define SE_ROUND_TO_HALF(x) se_from_half(se_to_half(x))
#endif

/* A bfloat16 is the upper half of a float32. */
typedef union { f32 number; u32 bits; } se_word;
SE_INLINE f32 se_from_bfloat(u16 upper) {
    se_word word;
    word.bits = (u32)upper << 16;
    return word.number;
}
SE_INLINE u16 se_to_bfloat(f32 x) { /* to nearest, ties to even */
    se_word word;
    word.number = x;
    return (u16)((x != x ? word.bits | 0x400000u : word.bits + 0x7fffu + (word.bits >> 16 & 1)) >> 16);
}

#define SE_INTEGER_HELPERS(T, IS_SIGNED)                                                       \
    SE_INLINE T se_floor_divide_##T(T a, T b) {                                                \
        if (b == 0) return 0;                                                                  \
        if (IS_SIGNED && b == (T)-1) return (T)(0 - (u64)a); /* the least a would trap */      \
        return (T)(a / b - (IS_SIGNED && a % b != 0 && (a > 0) != (b > 0)));                   \
    }                                                                                          \
    SE_INLINE T se_remainder_##T(T a, T b) {                                                   \
        return b == 0 ? 0 : (T)((u64)a - (u64)b * (u64)se_floor_divide_##T(a, b));             \
    }                                                                                          \
    SE_INLINE T se_power_##T(T base, T exponent) {                                             \
        if (IS_SIGNED && (i64)exponent < 0)                                                    \
            return base == 1 || base == (T)-1 ? (exponent & 1 ? base : 1) : 0;                 \
        u64 result = 1, square = (u64)base;                                                    \
        for (u64 rest = (u64)exponent; rest; rest >>= 1, square *= square)                     \
            if (rest & 1) result *= square;                                                    \
        return (T)result;                                                                      \
    }                                                                                          \
    SE_INLINE T se_left_shift_##T(T a, T b) {                                                  \
        return (u64)b < 8 * sizeof(T) ? (T)((u64)a << b) : 0;                                  \
    }                                                                                          \
    SE_INLINE T se_right_shift_##T(T a, T b) {                                                 \
        return (u64)b < 8 * sizeof(T) ? (T)(a >> b) : (T)(IS_SIGNED && (i64)a < 0 ? -1 : 0);   \
    }

SE_INTEGER_HELPERS(i8, 1)
SE_INTEGER_HELPERS(i16, 1)
SE_INTEGER_HELPERS(i32, 1)
SE_INTEGER_HELPERS(i64, 1)
SE_INTEGER_HELPERS(u8, 0)
SE_INTEGER_HELPERS(u16, 0)
SE_INTEGER_HELPERS(u32, 0)
SE_INTEGER_HELPERS(u64, 0)

/* As in NumPy, the remainder takes the divisor's sign, and the quotient agrees with it. */
#define SE_FLOAT_HELPERS(T, F)                                                                 \
    SE_INLINE T se_remainder_##T(T a, T b) {                                                   \
        T rest = fmod##F(a, b);                                                                \
        return rest == 0 ? copysign##F((T)0, b) : (rest < 0) != (b < 0) ? rest + b : rest;     \
    }                                                                                          \
    SE_INLINE T se_floor_divide_##T(T a, T b) {                                                \
        if (b == 0) return a / b;                                                              \
        T rest = fmod##F(a, b);                                                                \
        T whole = rint##F((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0));              \
        return whole == 0 ? copysign##F((T)0, a / b) : whole;                                  \
    }

SE_FLOAT_HELPERS(f32, f)
SE_FLOAT_HELPERS(f64, )

/* An index as NumPy reads it, kept inside [0, size) unless the size is 0. */
SE_INLINE i64 se_position(i64 index, i64 size) {
    return se_max(se_min(index < 0 ? index + size : index, size - 1), 0);
}
