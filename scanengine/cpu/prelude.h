/* What every generated C file starts with, before the headers of lowering/. */

#include <math.h>
#include <stdbool.h>
#include <string.h>

#define SE_INLINE static inline __attribute__((always_inline))
#define SE_ROUND_TO_HALF se_round_to_half
#define SE_NAN __builtin_nan("")
#define SE_INFINITY __builtin_inf()

#if defined(__clang__)
#define SE_UNROLL _Pragma("clang loop unroll(full)")
#else
#define SE_UNROLL _Pragma("GCC unroll 8")
#endif

/* glibc has vector forms of the functions that vector_math.h leaves out, but declares them only
 * under -ffast-math. The powers and logarithms stay scalar, so that exact cases stay exact. */
#if defined(__x86_64__) && !defined(__clang__) && defined(__GLIBC__) && __GLIBC_MINOR__ >= 35
#define SE_VECTORISED(name)                                                       \
    __attribute__((const, simd("notinbranch"))) double se_##name(double) __asm__(#name); \
    __attribute__((const, simd("notinbranch"))) float se_##name##f(float) __asm__(#name "f");
SE_VECTORISED(sin) SE_VECTORISED(cos) SE_VECTORISED(erf) SE_VECTORISED(erfc)
SE_VECTORISED(expm1) SE_VECTORISED(atan)
#define sin se_sin
#define sinf se_sinf
#define cos se_cos
#define cosf se_cosf
#define erf se_erf
#define erff se_erff
#define erfc se_erfc
#define erfcf se_erfcf
#define expm1 se_expm1
#define expm1f se_expm1f
#define atan se_atan
#define atanf se_atanf
#endif

/* One instruction passes on a NaN in a. The branch for one in b is predicted, so a need not wait for it. */
#define SE_SELECT(a, b, is_b) ({                                                 \
    __typeof__(a) se_result = is_b ? (b) : (a);                                  \
    if (__builtin_expect((b) != (b), 0)) { __asm__ volatile(""); se_result = (b); } \
    se_result;                                                                   \
})
#define SE_MINIMUM(a, b) SE_SELECT(a, b, (b) < (a))
#define SE_MAXIMUM(a, b) SE_SELECT(a, b, (b) > (a))

#if defined(__x86_64__)
#define SE_UNFUSED(a) ({ __typeof__(a) se_result = (a); __asm__("" : "+x"(se_result)); se_result; })
#else
#define SE_UNFUSED(a) (a)
#endif

/* Gradients fade as they go back through time, and many x86 cores are very slow on subnormal
 * numbers. So a backward loop flushes its subnormal results to zero. */
#if defined(__x86_64__)
#define SE_BEGIN_FLUSHING const unsigned se_mode = __builtin_ia32_stmxcsr(); __builtin_ia32_ldmxcsr(se_mode | 0x8000)
#define SE_END_FLUSHING __builtin_ia32_ldmxcsr(se_mode)
#else
#define SE_BEGIN_FLUSHING
#define SE_END_FLUSHING
#endif
