/* Checks the CPU's hand-written C against plain loops and libm, on processors that Python is not running on. */

#include <stdio.h>

#include "cpu/prelude.h"
#include "lowering/sizes.h"
#include "lowering/scalar.h"
#include "cpu/vector_math.h"
#define T f32
#include "cpu/product.h"

enum { K = 13, N = 75, ROWS = 19, POINTS = 2001 };

static int wrong;

static void expect(double got, double wanted, double tolerance) {
    wrong += !(fabs(got - wanted) <= tolerance * fabs(wanted));
}

static void check_products(void) {
    static f32 a[ROWS * K], b[K * N], packed[K * (N + 32)], c[ROWS * N];
    for (int i = 0; i < ROWS * K; i++) a[i] = i % 7 - 3;
    for (int i = 0; i < K * N; i++) b[i] = i % 11 - 5;
    se_pack(K, N, b, N, 1, packed, 0, 1);
    for (int m = 1; m <= ROWS; m++) {
        memset(c, 0xff, sizeof c);
        for (int part = 0; part < 2; part++) se_product(m, N, K, a, K, packed, c, N, m / 2 + m, part, 2);
        for (int at = 0; at < m * N; at++) {
            double sum = 0;
            for (int p = 0; p < K; p++) sum += a[at / N * K + p] * b[p * N + at % N];
            expect(c[at], sum, 0);
        }
    }
}

#define CHECK(TYPE, OURS, EXACT, TOLERANCE)                                   \
    do {                                                                      \
        static TYPE in[POINTS], out[POINTS];                                  \
        for (int i = 0; i < POINTS; i++) in[i] = (i - POINTS / 2) * 0.0371;   \
        _Pragma("omp simd") for (int i = 0; i < POINTS; i++) {                \
            const TYPE x = in[i];                                             \
            out[i] = OURS;                                                    \
        }                                                                     \
        for (int i = 0; i < POINTS; i++) {                                    \
            const double x = in[i];                                           \
            expect(out[i], EXACT, TOLERANCE);                                 \
        }                                                                     \
    } while (0)

#define CHECK_ALL(TYPE, TOLERANCE)                                            \
    CHECK(TYPE, se_exp_##TYPE(x), exp(x), TOLERANCE);                         \
    CHECK(TYPE, se_tanh_##TYPE(x), tanh(x), TOLERANCE);                       \
    CHECK(TYPE, se_sigmoid_##TYPE(x), 1 / (1 + exp(-x)), TOLERANCE);          \
    CHECK(TYPE, SE_VECTOR_POWER(x * x, x / 8), pow((TYPE)x * (TYPE)x, x / 8), TOLERANCE); \
    CHECK(TYPE, se_log1p_##TYPE(x < 0 ? -x : x), log1p(fabs(x)), TOLERANCE)

static void check_conversions(void) {
    u64 bits = 0;
    for (int i = 0; i < POINTS; i++, bits = bits * 6364136223846793005u + 1442695040888963407u)
        expect(se_vector_float64((i64)bits >> i % 64), (f64)((i64)bits >> i % 64), 0);
}

int main(void) {
    check_conversions();
    check_products();
    CHECK_ALL(f32, 5e-7);
    CHECK_ALL(f64, 1e-15);
    printf("%d wrong\n", wrong);
}
