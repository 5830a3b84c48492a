// Times the whole life of COUNT things that all exist at once.
// Usage: scale NAME COUNT
#include "stopwatch.h"

#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

enum { PAGE = 4096, MEGABYTE = 1 << 20 };

static pthread_barrier_t all_there;

static void *meet(void *unused) {
    pthread_barrier_wait(&all_there);
    return unused;
}

static void threads(long count) {
    pthread_t all[count];
    pthread_attr_t small;
    MUST(pthread_attr_init(&small) == 0 && pthread_attr_setstacksize(&small, 16 * PAGE) == 0);
    MUST(pthread_barrier_init(&all_there, NULL, count) == 0);
    start_stopwatch();
    for (long index = 0; index < count; index++)
        MUST(pthread_create(&all[index], &small, meet, NULL) == 0);
    for (long index = 0; index < count; index++)
        MUST(pthread_join(all[index], NULL) == 0);
    stop_stopwatch(count);
}

static void processes(long count) {
    int gate[2];
    char byte;
    MUST(pipe(gate) == 0);
    start_stopwatch();
    for (long index = 0; index < count; index++) {
        pid_t child = fork();
        MUST(child >= 0);
        if (child == 0)
            _exit(close(gate[1]) || read(gate[0], &byte, 1));
    }
    MUST(close(gate[1]) == 0);
    for (long index = 0; index < count; index++)
        MUST(wait(NULL) > 0);
    stop_stopwatch(count);
}

// Each descriptor is added, becomes ready alone, and is closed.
static void epoll(long count) {
    struct rlimit limit;
    MUST(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    limit.rlim_cur = limit.rlim_max;
    MUST(setrlimit(RLIMIT_NOFILE, &limit) == 0);
    int instance = epoll_create1(0), all[count];
    struct epoll_event event = {.events = EPOLLIN};
    eventfd_t value;
    start_stopwatch();
    for (long index = 0; index < count; index++) {
        MUST((event.data.fd = all[index] = eventfd(0, 0)) >= 0);
        MUST(epoll_ctl(instance, EPOLL_CTL_ADD, all[index], &event) == 0);
    }
    for (long index = 0; index < count; index++) {
        MUST(eventfd_write(all[index], 1) == 0 && epoll_wait(instance, &event, 1, -1) == 1);
        MUST(event.data.fd == all[index] && eventfd_read(all[index], &value) == 0);
    }
    for (long index = 0; index < count; index++)
        MUST(close(all[index]) == 0);
    stop_stopwatch(count);
}

static char *map(size_t len, int prot) {
    char *start = mmap(NULL, len, prot, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    MUST(start != MAP_FAILED);
    return start;
}

// Neighbours differ in their protection, so that none are merged.
static void mappings(long count) {
    char *all[count];
    start_stopwatch();
    for (long index = 0; index < count; index++)
        all[index] = map(PAGE, index % 2 ? PROT_READ : PROT_READ | PROT_WRITE);
    for (long index = 0; index < count; index++)
        MUST(munmap(all[index], PAGE) == 0);
    stop_stopwatch(count);
}

// Each file is made, and then listed, examined and removed.
static void files(long count) {
    char folder[] = "/dev/shm/scale-XXXXXX", name[32];
    MUST(mkdtemp(folder) && chdir(folder) == 0);
    start_stopwatch();
    for (long index = 0; index < count; index++) {
        sprintf(name, "file-%ld", index);
        MUST(close(creat(name, 0644)) == 0);
    }
    DIR *listing = opendir(".");
    struct stat status;
    for (struct dirent *entry; (entry = readdir(listing));)
        if (entry->d_name[0] != '.')
            MUST(stat(entry->d_name, &status) == 0 && unlink(entry->d_name) == 0);
    MUST(rmdir(folder) == 0);
    stop_stopwatch(count);
}

static void large_fork(long megabytes) {
    enum { FORKS = 4 };
    memset(map(megabytes * MEGABYTE, PROT_READ | PROT_WRITE), 1, megabytes * MEGABYTE);
    start_stopwatch();
    for (int index = 0; index < FORKS; index++) {
        pid_t child = fork();
        if (child == 0)
            _exit(0);
        reap(child);
    }
    stop_stopwatch(FORKS * megabytes);
}

static const struct {
    const char *name;
    void (*run)(long count);
} ROWS[] = {
    {"threads", threads},   {"processes", processes}, {"epoll", epoll},
    {"mappings", mappings}, {"files", files},         {"large-fork", large_fork},
};

int main(int argc, char **argv) {
    for (size_t row = 0; argc == 3 && row < LENGTH(ROWS); row++) {
        if (strcmp(ROWS[row].name, argv[1]) == 0 && atol(argv[2]) > 0) {
            ROWS[row].run(atol(argv[2]));
            return 0;
        }
    }
    errx(2, "usage: scale NAME COUNT");
}
