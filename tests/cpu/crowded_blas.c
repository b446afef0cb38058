/* Stands in for cblas_sgemm, and only counts how many threads are inside it at once. */
#include <stdatomic.h>
#include <unistd.h>

static atomic_int inside;
atomic_int most;

void gemm(void) {
    const int now = ++inside;
    for (int seen = most; seen < now && !atomic_compare_exchange_weak(&most, &seen, now);) {}
    usleep(100000);
    inside--;
}
