// The guest's side of a measurement. It says that it is ready, waits for the word, works, prints the
// seconds that it took and how many units of work it did, and waits again. The benchmark reads the
// processor time during the two waits.
#define _GNU_SOURCE
#include <err.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MUST(condition) ((condition) ? (void)0 : err(1, "%s", #condition))
#define LENGTH(array) (sizeof(array) / sizeof *(array))

static double started_at;

static inline double now(void) {
    struct timespec time;
    MUST(clock_gettime(CLOCK_MONOTONIC, &time) == 0);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static inline void await_word(void) {
    char word;
    MUST(fflush(stdout) == 0 && read(STDIN_FILENO, &word, 1) == 1);
}

static inline void start_stopwatch(void) {
    puts("ready");
    await_word();
    started_at = now();
}

static inline void stop_stopwatch(long units) {
    printf("%.9f %ld\n", now() - started_at, units);
    await_word();
}

static inline void reap(pid_t child) {
    int status;
    MUST(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}
