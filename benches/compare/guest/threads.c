// Two programs that ask little or nothing of the kernel but processor time.
// Usage: threads compute|locks
#include "stopwatch.h"

#include <pthread.h>
#include <stdint.h>

enum { WORKERS = 4, JOBS = 200000, QUEUE_LENGTH = 16 };

static uint64_t scramble(uint64_t state, long steps) {
    while (steps-- > 0) {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
    }
    return state;
}

static void compute(void) { MUST(scramble(getpid(), 100000000) != 0); }

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_room = PTHREAD_COND_INITIALIZER, has_jobs = PTHREAD_COND_INITIALIZER;
static int queued;

// Adds `change` to the queue, once its length is no longer `limit`.
static void change_queue(int change, int limit, pthread_cond_t *awaited, pthread_cond_t *caused) {
    pthread_mutex_lock(&lock);
    while (queued == limit)
        pthread_cond_wait(awaited, &lock);
    queued += change;
    pthread_cond_signal(caused);
    pthread_mutex_unlock(&lock);
}

static void *take_jobs(void *unused) {
    for (int job = 1; job <= JOBS / WORKERS; job++) {
        change_queue(-1, 0, &has_jobs, &has_room);
        MUST(scramble(job, 200) != 0);
    }
    return unused;
}

// One thread feeds the others through a short queue.
static void locks(void) {
    pthread_t workers[WORKERS];
    for (int index = 0; index < WORKERS; index++)
        MUST(pthread_create(&workers[index], NULL, take_jobs, NULL) == 0);
    for (int job = 0; job < JOBS; job++)
        change_queue(1, QUEUE_LENGTH, &has_room, &has_jobs);
    for (int index = 0; index < WORKERS; index++)
        MUST(pthread_join(workers[index], NULL) == 0);
}

int main(int argc, char **argv) {
    if (argc != 2 || (strcmp(argv[1], "compute") != 0 && strcmp(argv[1], "locks") != 0))
        errx(2, "usage: threads compute|locks");
    start_stopwatch();
    strcmp(argv[1], "compute") == 0 ? compute() : locks();
    stop_stopwatch(1);
}
