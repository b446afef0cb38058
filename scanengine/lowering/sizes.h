/* The arithmetic of sizes, for the executor and for generated C and CUDA. The includer defines SE_INLINE.
 *
 * It saturates, so that a size which overflows becomes a request for memory that is refused.
 */

typedef long long se_size;
#define SE_SIZE_MAX 0x7fffffffffffffffLL

SE_INLINE se_size se_min(se_size a, se_size b) { return a < b ? a : b; }
SE_INLINE se_size se_max(se_size a, se_size b) { return a > b ? a : b; }

SE_INLINE se_size se_add_sizes(se_size a, se_size b) {
    const se_size sum = (se_size)((unsigned long long)a + b);
    return ((a ^ sum) & (b ^ sum)) >= 0 ? sum : a > 0 ? SE_SIZE_MAX : -SE_SIZE_MAX;
}

SE_INLINE se_size se_multiply_sizes(se_size a, se_size b) {
    const se_size product = (se_size)((unsigned long long)a * b);
    const double error = (double)a * (double)b - (double)product; /* near a multiple of 2^64 */
    return -1e18 < error && error < 1e18 ? product : (a > 0) == (b > 0) ? SE_SIZE_MAX : -SE_SIZE_MAX;
}

/* A polynomial's terms may overflow though its value does not: 8 * stop - 8 * start, of two timestamps.
 * So it is evaluated twice: modulo 2^64, which is exact if the value fits, and in doubles, to tell whether
 * it does. */
typedef struct {
    unsigned long long wrapped;
    double estimate, magnitude; /* the sum of the terms, and of their absolute values */
} se_wide;

SE_INLINE se_wide se_widen(se_size a) {
    const se_wide x = {(unsigned long long)a, (double)a, a < 0 ? -(double)a : (double)a};
    return x;
}

SE_INLINE se_wide se_add_wide(se_wide a, se_wide b) {
    const se_wide x = {a.wrapped + b.wrapped, a.estimate + b.estimate, a.magnitude + b.magnitude};
    return x;
}

SE_INLINE se_wide se_multiply_wide(se_wide a, se_wide b) {
    const se_wide x = {a.wrapped * b.wrapped, a.estimate * b.estimate, a.magnitude * b.magnitude};
    return x;
}

/* Where rounding could hide a multiple of 2^64, only a value as small as an array's size is believed. */
SE_INLINE se_size se_narrow(se_wide x) {
    const se_size value = (se_size)x.wrapped;
    const double rounding = 1e-14 * x.magnitude, error = x.estimate - (double)value;
    const int agrees = -1e18 - rounding < error && error < 1e18 + rounding;
    const int is_believed = rounding < 1e18 || (-(1LL << 40) < value && value < 1LL << 40);
    return agrees && is_believed ? value : x.estimate < -rounding ? -SE_SIZE_MAX : SE_SIZE_MAX;
}

/* Rounds down, and gives 0 for a divisor of 0. */
SE_INLINE se_size se_divide_sizes(se_size a, se_size b) {
    if (b == 0 || b == -1) return b * se_max(a, -SE_SIZE_MAX);
    return a / b - (a % b != 0 && (a > 0) != (b > 0));
}
