/* The one pool of worker threads. Kernels, step functions and the BLAS all run on it.
 *
 * Worker i is offered part i, so that a part finds its data in the same cache as last time.
 * The caller takes back any part that has not been started by the time it has done its own:
 * a worker that is asleep, or has lost its core, then costs nothing.
 */

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

#define SE_MAX_THREADS 256
#define SE_SPINS_PER_YIELD 256
#define SE_IDLE_SECONDS 3e-3 /* how long a worker waits awake for its next part */

typedef void (*se_task)(const void *context, int part, int parts);

enum { SE_IDLE, SE_OFFERED, SE_TAKEN };

typedef struct {
    _Alignas(128) atomic_int state;
    atomic_int is_asleep;
    se_task task;
    const void *context;
    int part, parts;
    unsigned float_mode;
    pthread_mutex_t mutex;
    pthread_cond_t alarm;
} se_worker;

static se_worker se_workers[SE_MAX_THREADS];
static int se_started = 1; /* the caller counts as worker 0 */
static atomic_flag se_is_busy = ATOMIC_FLAG_INIT;

/* OpenBLAS has buffers for only so many callers at once, whichever pool or program their threads are from. */
static int se_blas_callers = 1;
static atomic_int se_in_blas;

static void se_enter_blas(void) {
    for (int inside = atomic_load(&se_in_blas);;) {
        if (inside >= se_blas_callers) sched_yield(), inside = atomic_load(&se_in_blas);
        else if (atomic_compare_exchange_weak(&se_in_blas, &inside, inside + 1)) return;
    }
}

static void se_leave_blas(void) { atomic_fetch_sub(&se_in_blas, 1); }

static double se_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

#if defined(__x86_64__)
#define se_pause() __builtin_ia32_pause()
#define se_get_float_mode() (__builtin_ia32_stmxcsr() & ~0x3fu) /* without the flags of past exceptions */
#define se_set_float_mode(mode) __builtin_ia32_ldmxcsr(mode)
#else
#define se_pause() atomic_signal_fence(memory_order_seq_cst)
#define se_get_float_mode() 0u
#define se_set_float_mode(mode) ((void)(mode))
#endif

static int se_take(se_worker *worker) {
    int expected = SE_OFFERED;
    if (atomic_load_explicit(&worker->state, memory_order_relaxed) != SE_OFFERED ||
        !atomic_compare_exchange_strong(&worker->state, &expected, SE_TAKEN))
        return 0;
    if (se_get_float_mode() != worker->float_mode) se_set_float_mode(worker->float_mode);
    worker->task(worker->context, worker->part, worker->parts);
    atomic_store_explicit(&worker->state, SE_IDLE, memory_order_release);
    return 1;
}

static void se_sleep(se_worker *worker) {
    pthread_mutex_lock(&worker->mutex);
    atomic_store(&worker->is_asleep, 1);
    if (atomic_load(&worker->state) != SE_OFFERED)
        while (atomic_load(&worker->is_asleep)) pthread_cond_wait(&worker->alarm, &worker->mutex);
    atomic_store(&worker->is_asleep, 0);
    pthread_mutex_unlock(&worker->mutex);
}

static void *se_work(void *argument) {
    se_worker *worker = argument;
    double idle_since = 0;
    for (unsigned spins = 1;; spins++) {
        if (se_take(worker)) {
            spins = 0;
        } else if (spins % SE_SPINS_PER_YIELD) {
            se_pause();
        } else if (spins == SE_SPINS_PER_YIELD) {
            idle_since = se_now();
        } else if (se_now() - idle_since < SE_IDLE_SECONDS) {
            sched_yield();
        } else {
            se_sleep(worker);
            spins = 0;
        }
    }
    return NULL;
}

static void se_forget_workers(void) { /* a child of fork has none of them */
    se_started = 1;
    atomic_store(&se_in_blas, 0);
    atomic_flag_clear(&se_is_busy);
}

static void se_prepare_pool(void) { pthread_atfork(NULL, NULL, se_forget_workers); }

static void se_start_workers(int count) {
    sigset_t all, before; /* signals are for Python's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (; se_started < count; se_started++) {
        se_worker *worker = &se_workers[se_started];
        atomic_store(&worker->state, SE_IDLE);
        atomic_store(&worker->is_asleep, 0);
        pthread_mutex_init(&worker->mutex, NULL);
        pthread_cond_init(&worker->alarm, NULL);
        pthread_t thread;
        if (pthread_create(&thread, NULL, se_work, worker)) break;
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void se_offer(se_worker *worker, se_task task, const void *context, int part, int parts) {
    worker->task = task;
    worker->context = context;
    worker->part = part;
    worker->parts = parts;
    worker->float_mode = se_get_float_mode();
    atomic_store(&worker->state, SE_OFFERED);
    if (atomic_load(&worker->is_asleep)) {
        pthread_mutex_lock(&worker->mutex);
        atomic_store(&worker->is_asleep, 0);
        pthread_cond_signal(&worker->alarm);
        pthread_mutex_unlock(&worker->mutex);
    }
}

/* Run every part of `task`, and return when all are done. If the pool is in use, run them here. */
static void se_parallel(se_task task, const void *context, int parts) {
    if (parts <= 1 || atomic_flag_test_and_set_explicit(&se_is_busy, memory_order_acquire)) {
        for (int part = 0; part < parts; part++) task(context, part, parts);
        return;
    }
    if (se_started < parts) se_start_workers(parts < SE_MAX_THREADS ? parts : SE_MAX_THREADS);
    const int offered = parts < se_started ? parts : se_started;
    for (int part = 1; part < offered; part++) se_offer(&se_workers[part], task, context, part, parts);
    task(context, 0, parts);
    for (int part = offered; part < parts; part++) task(context, part, parts);
    for (int part = 1; part < offered; part++) se_take(&se_workers[part]);
    for (int part = 1; part < offered; part++)
        for (unsigned spins = 1; atomic_load_explicit(&se_workers[part].state, memory_order_acquire); spins++)
            if (spins % SE_SPINS_PER_YIELD) se_pause(); else sched_yield();
    atomic_flag_clear_explicit(&se_is_busy, memory_order_release);
}
