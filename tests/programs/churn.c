// For each number on its input, runs that many short processes of several kinds, and prints "done".
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static void *nothing(void *unused) { return NULL; }

// It leaves all that it makes for the kernel to clear away.
static void child(long n, char **again) {
    int ends[2];
    pthread_t thread;
    char name[32];
    switch (n % 5) {
    case 1:
        execv(again[0], again);
        _exit(1);
    case 2:
        setsid();
        alarm(100);
        _exit(pipe(ends) || socketpair(AF_UNIX, SOCK_STREAM, 0, ends) || write(ends[0], "x", 1) != 1);
    case 3:
        sprintf(name, "/tmp/%ld", n);
        int fd = open(name, O_RDWR | O_CREAT, 0600);
        _exit(ftruncate(fd, 4096) || lockf(fd, F_LOCK, 1) || unlink(name) ||
              mmap(NULL, 4096, PROT_READ, MAP_SHARED, fd, 0) == MAP_FAILED);
    default:
        sprintf(name, "/proc/%d/stat", getpid());
        _exit(read(open(name, O_RDONLY), name, 1) != 1 || pthread_create(&thread, NULL, nothing, NULL));
    }
}

int main(int argc, char **argv) {
    char *again[] = {argv[0], "exit", NULL};
    for (long count, n = 0; argc == 1 && scanf("%ld", &count) == 1; dprintf(1, "done\n")) {
        for (long end = n + count; n < end; n++) {
            pid_t pid = -1;
            int status;
            if (n % 5 == 0) posix_spawn(&pid, again[0], NULL, NULL, again, environ);
            else if ((pid = fork()) == 0) child(n, again);
            if (pid < 0 || waitpid(pid, &status, 0) != pid || status != 0) return 1;
        }
    }
    return 0;
}
