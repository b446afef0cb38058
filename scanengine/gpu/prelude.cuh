/* What every generated CUDA file starts with. It needs no header, so NVRTC needs no toolkit. */

#define SE_INLINE static __device__ __forceinline__
#define SE_NAN __longlong_as_double(0x7ff8000000000000LL)
#define SE_INFINITY __longlong_as_double(0x7ff0000000000000LL)

/* Within one unit of rounding. A true division has a branch, for operands that a sigmoid's never are. */
SE_INLINE float se_reciprocal(float x) {
    float y;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}
SE_INLINE double se_reciprocal(double x) { return 1 / x; }

#define SE_TRANSCENDENTALS(NAME, T, F)                                                  \
    SE_INLINE T se_exp_##NAME(T x) { return exp##F(x); }                                \
    SE_INLINE T se_log_##NAME(T x) { return log##F(x); }                                \
    SE_INLINE T se_log1p_##NAME(T x) { return log1p##F(x); }                            \
    SE_INLINE T se_tanh_##NAME(T x) { return tanh##F(x); }                              \
    SE_INLINE T se_sigmoid_##NAME(T x) { return se_reciprocal(1 + exp##F(-x)); }        \
    SE_INLINE T se_softplus_##NAME(T x) { return (x < 0 ? 0 : x) + log1p##F(exp##F(-fabs##F(x))); }

SE_TRANSCENDENTALS(f32, float, f)
SE_TRANSCENDENTALS(f64, double, )

SE_INLINE float se_from_half(unsigned short half) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(half));
    return x;
}

SE_INLINE unsigned short se_to_half(float x) {
    unsigned short half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
    return half;
}
