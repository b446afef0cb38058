/* Calls an entry point from threads that Python has never seen. */
#include <pthread.h>

typedef int (*entry)(void *handle, void **arguments, void **results);

typedef struct {
    entry function;
    void *handle, **arguments, **results;
    long calls, ending;
} job;

static pthread_barrier_t start;

static void *work(void *argument) {
    job *own = argument;
    pthread_barrier_wait(&start);
    for (long call = 0; call < own->calls; call++)
        own->ending |= own->function(own->handle, own->arguments, own->results);
    return 0;
}

void run_at_once(job *jobs, int count) {
    pthread_t threads[count];
    pthread_barrier_init(&start, 0, count);
    for (int at = 0; at < count; at++) pthread_create(&threads[at], 0, work, &jobs[at]);
    for (int at = 0; at < count; at++) pthread_join(threads[at], 0);
    pthread_barrier_destroy(&start);
}
