// Helpers for the cases about calls that a sandbox may answer from a cache, once a call site is hot.
#pragma once

#include "files.h"

#include <pthread.h>
#include <stdatomic.h>
#include <time.h>

// Makes the one call site in syscall(3) hot.
static inline void warm_up(void) {
    for (int i = 0; i < 32; i++) syscall(SYS_getppid);
}

static inline atomic_int *shared_counter(void) {
    return (atomic_int *)map_file(-1, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS);
}

// Waits without any syscall that could tell the kernel of news.
static inline void await_count(atomic_int *counter, int count) {
    while (*counter < count) syscall(SYS_sched_yield);
}

// Counts a step of this thread's, and then waits for the count to reach `next`.
static inline void step_until(atomic_int *counter, int next) {
    ++*counter;
    await_count(counter, next);
}

static inline pthread_t start_thread(void *(*run)(void *), void *argument) {
    pthread_t thread;
    CHECK_EQ(pthread_create(&thread, NULL, run, argument), 0);
    return thread;
}

static inline long join_thread(pthread_t thread) {
    void *result;
    CHECK_EQ(pthread_join(thread, &result), 0);
    return (long)result;
}

static inline long microseconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static inline void spin_for(long duration) {
    for (long end = microseconds(CLOCK_MONOTONIC) + duration; microseconds(CLOCK_MONOTONIC) < end;)
        syscall(SYS_sched_yield);
}
