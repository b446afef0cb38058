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

/* Rounds down, and gives 0 for a divisor of 0. */
SE_INLINE se_size se_divide_sizes(se_size a, se_size b) {
    if (b == 0 || b == -1) return b * se_max(a, -SE_SIZE_MAX);
    return a / b - (a % b != 0 && (a > 0) != (b > 0));
}
