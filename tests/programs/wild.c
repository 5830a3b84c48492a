// Makes every syscall with wild pointers, lengths and flags: `wild SEED CALLS`, where CALLS is for
// each syscall. Whatever becomes of the children that make them, the kernel must go on.
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LAST_SYSCALL = 470, PAGE = 4096, MOST_BYTES = 32 << 20 };

// These would reach the parent, or multiply the children.
static const long spared[] = {SYS_kill,  SYS_tkill, SYS_tgkill, SYS_rt_sigqueueinfo, SYS_fork,
                              SYS_vfork, SYS_clone, SYS_clone3, SYS_rt_tgsigqueueinfo,
                              SYS_prlimit64, SYS_pidfd_send_signal, SYS_ptrace};

static int is_spared(long number) {
    for (size_t i = 0; i < sizeof spared / sizeof *spared; i++)
        if (spared[i] == number) return 1;
    return 0;
}

static uint64_t *page;

static uint64_t wild(void) {
    static const uint64_t edges[] = {
        -1, -2, -100, -PAGE, INT32_MAX, INT32_MIN, UINT32_MAX, 1ul << 32, INT64_MAX, INT64_MIN,
        0x7ffffffff000, 0x800000000000, 0x7ff000000000, PAGE, PAGE - 1, 0,
    };
    switch (random() % 10) {
    case 0: case 1: return edges[random() % (sizeof edges / sizeof *edges)];
    case 2: return 1ul << random() % 64;
    case 3: return (uintptr_t)page + random() % PAGE / 8 * 8;
    case 4: return (uintptr_t)page + (random() % 2 ? 0 : PAGE - random() % 16);
    case 5: return (uintptr_t)(random() % 2 ? "file" : ".");
    case 6: return 0;
    default: return random() % 13;
    }
}

static void interrupt(int signal) { (void)signal; }

static void call(long number, int times) {
    int ends[2];
    close_range(0, ~0u, 0);
    open("file", O_RDWR | O_CREAT, 0600), open(".", O_RDONLY), open("/dev/ptmx", O_RDWR);
    pipe2(ends, 0), socketpair(AF_UNIX, SOCK_STREAM, 0, ends), socketpair(AF_UNIX, SOCK_DGRAM, 0, ends);
    epoll_create(1), eventfd(1, 0), open("/proc/self/stat", O_RDONLY), memfd_create("wild", 0);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = interrupt}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 2000}, {0, 2000}}, NULL);
    // A sandbox has no limit on memory or disk, so a large request that is valid would take the host's.
    setrlimit(RLIMIT_AS, &(struct rlimit){4 * MOST_BYTES, 4 * MOST_BYTES});
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){MOST_BYTES, MOST_BYTES});
    signal(SIGXFSZ, SIG_IGN);
    while (times--) {
        for (size_t i = 0; i < PAGE / sizeof *page; i++) page[i] = wild();
        int64_t fourth = wild();
        if (number == SYS_fallocate) fourth %= MOST_BYTES;
        syscall(number, wild(), wild(), wild(), fourth, wild(), wild());
    }
    _exit(0);
}

int main(int argc, char **argv) {
    struct utsname names;
    uname(&names);
    if (argc != 3 || !strstr(names.release, "ravelin")) {
        fputs("usage, in a sandbox only: wild SEED CALLS\n", stderr);
        return 2;
    }
    page = mmap(NULL, 2 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect((char *)page + PAGE, PAGE, PROT_NONE);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = interrupt}, NULL);
    for (long number = 0; number <= LAST_SYSCALL; number++) {
        if (is_spared(number)) continue;
        srandom(atoi(argv[1]) * 1000 + number);
        pid_t child = fork();
        if (child < 0) return 1;
        if (child == 0) call(number, atoi(argv[2]));
        // A child may have blocked its signals before it went to sleep.
        setitimer(ITIMER_REAL, &(struct itimerval){{0, 500000}, {0, 500000}}, NULL);
        while (waitpid(child, NULL, 0) != child) kill(child, SIGKILL);
    }
    setitimer(ITIMER_REAL, &(struct itimerval){}, NULL);
    puts("survived");
}
