// Cases of syscall behaviour that run alike on Linux and in a sandbox.
//
//     #include "check.h"
//
//     TEST(read_on_closed_pipe_returns_eof) {
//         int fds[2];
//         char byte;
//         CHECK_OK(pipe(fds));
//         close(fds[1]);
//         CHECK_EQ(read(fds[0], &byte, 1), 0);
//         CHECK_ERRNO(read(fds[1], &byte, 1), EBADF);
//     }
//
// Include this first; it supplies main(). Each case runs in its own process and process group, in
// an empty current folder, with umask 022, default signal actions and a timeout. The first failed
// check ends the case. It must pass as root, and also as an ordinary user unless it calls
// SKIP_UNLESS_ROOT().
//
//     PROGRAM               runs every case
//     PROGRAM NAME...       runs these
//     PROGRAM --here NAME   runs one in this process and folder, as for a debugger
//     PROGRAM --list        prints the names
//
// Scratch folders are made in $CHECK_DIR, or else in /tmp.
#pragma once

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <grp.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define TEST(name)                                                                                 \
    static void test_##name(void);                                                                 \
    __attribute__((constructor)) static void register_##name(void) {                               \
        check_register(#name, test_##name);                                                        \
    }                                                                                              \
    static void test_##name(void)

#define FAIL(...) check_fail(__FILE__, __LINE__, __VA_ARGS__)

#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s is false", #condition))

// A call that must not return -1. Gives its result.
#define CHECK_OK(call)                                                                             \
    ({                                                                                             \
        __auto_type result_ = (call);                                                              \
        if ((long)result_ == -1) FAIL("%s failed", #call);                                         \
        result_;                                                                                   \
    })

// A call that must return -1 with this errno.
#define CHECK_ERRNO(call, expected)                                                                \
    do {                                                                                           \
        errno = 0;                                                                                 \
        long result_ = (long)(call);                                                               \
        if (result_ != -1 || errno != (expected))                                                  \
            FAIL("%s gave %ld, not -1 with %s", #call, result_, #expected);                        \
    } while (0)

#define CHECK_COMPARE(left, op, right)                                                             \
    do {                                                                                           \
        long long left_ = (long long)(left), right_ = (long long)(right);                          \
        if (!(left_ op right_))                                                                    \
            FAIL("%s %s %s is false: %lld and %lld", #left, #op, #right, left_, right_);           \
    } while (0)
#define CHECK_EQ(left, right) CHECK_COMPARE(left, ==, right)
#define CHECK_NE(left, right) CHECK_COMPARE(left, !=, right)
#define CHECK_LT(left, right) CHECK_COMPARE(left, <, right)
#define CHECK_LE(left, right) CHECK_COMPARE(left, <=, right)
#define CHECK_GT(left, right) CHECK_COMPARE(left, >, right)
#define CHECK_GE(left, right) CHECK_COMPARE(left, >=, right)

#define CHECK_STR(actual, expected)                                                                \
    do {                                                                                           \
        const char *actual_ = (actual), *expected_ = (expected);                                   \
        if (strcmp(actual_, expected_) != 0)                                                       \
            FAIL("%s is \"%s\", not \"%s\"", #actual, actual_, expected_);                         \
    } while (0)

#define CHECK_MEM(actual, expected, size) CHECK(memcmp((actual), (expected), (size)) == 0)

// Runs statements in a child process, which then exits with 0. Gives its pid.
#define IN_CHILD(...)                                                                              \
    ({                                                                                             \
        pid_t child_ = CHECK_OK(fork());                                                           \
        if (child_ == 0) {                                                                         \
            __VA_ARGS__;                                                                           \
            _exit(0);                                                                              \
        }                                                                                          \
        child_;                                                                                    \
    })

// Wait for a child, and check how it ended.
#define CHECK_EXITS(child, code) CHECK_EQ(check_wait(child), W_EXITCODE(code, 0))
#define CHECK_KILLED(child, signal) CHECK_EQ(check_wait(child) & ~WCOREFLAG, signal)

// Ends a case that this host cannot run. The case is reported as skipped, which is a failure under
// --deny-skips. Never return early instead, since that would report a pass.
#define SKIP(reason) (dprintf(2, "skipped: %s\n", reason), _exit(CHECK_SKIPPED))

// --deny-skips allows an ordinary user this one skip, which src/report/mod.rs knows by its text.
#define SKIP_UNLESS_ROOT() (geteuid() == 0 ? (void)0 : SKIP("the case needs root"))

enum { CHECK_SKIPPED = 77, CHECK_NOBODY = 65534, CHECK_MAX_CASES = 1024, CHECK_TIMEOUT = 30 };

// Closing these descriptors tells ravelin-conformance where a case's own syscalls begin and end.
enum { CHECK_BEGIN = -7357, CHECK_END = -7358 };

__attribute__((noreturn, format(printf, 3, 4))) static inline void
check_fail(const char *file, int line, const char *format, ...) {
    const char *error = errno ? strerrorname_np(errno) : "0";
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    dprintf(2, "%s:%d: %s (errno %s)\n", file, line, text, error);
    _exit(1);
}

// The wait status of a child, once it has ended.
static inline int check_wait(pid_t child) {
    int status;
    CHECK_OK(TEMP_FAILURE_RETRY(waitpid(child, &status, 0)));
    return status;
}

// Writes to a file that exists, and gives the result of the write.
static inline int write_to(const char *path, const char *text) {
    int fd = CHECK_OK(open(path, O_WRONLY)), len = write(fd, text, strlen(text)), error = errno;
    close(fd);
    errno = error;
    return len;
}

// Gives up root, if the case has it, and keeps the scratch folder.
static inline void become_ordinary_user(void) {
    if (geteuid() != 0) return;
    CHECK_OK(chown(".", CHECK_NOBODY, CHECK_NOBODY));
    CHECK_OK(setgroups(0, NULL));
    CHECK_OK(setgid(CHECK_NOBODY));
    CHECK_OK(setuid(CHECK_NOBODY));
}

static struct check_case {
    const char *name;
    void (*run)(void);
} check_cases[CHECK_MAX_CASES];
static int check_count;
static volatile pid_t check_running;

static inline void check_register(const char *name, void (*run)(void)) {
    CHECK_LT(check_count, CHECK_MAX_CASES);
    check_cases[check_count++] = (struct check_case){name, run};
}

static const struct check_case *check_find(const char *name) {
    for (int i = 0; i < check_count; i++)
        if (strcmp(check_cases[i].name, name) == 0) return &check_cases[i];
    FAIL("no case is named %s", name);
}

static void check_time_out(int signal) {
    static const char text[] = "timed out\n";
    (void)signal;
    (void)!write(2, text, sizeof text - 1);
    kill(check_running, SIGKILL);
}

static int check_remove(const char *path, const struct stat *stat, int type, struct FTW *walk) {
    (void)stat, (void)type, (void)walk;
    remove(path);
    return 0;
}

static void check_enter(const char *folder) {
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    for (int number = 1; number < 32; number++) signal(number, SIG_DFL);
    umask(022);
    CHECK_OK(setpgid(0, 0));
    CHECK_OK(chmod(folder, 0755));
    CHECK_OK(chdir(folder));
    close(CHECK_BEGIN);
    errno = 0;
}

// Runs a case, prints its verdict, and gives the exit status that it calls for.
static int check_run(const struct check_case *test) {
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/check.XXXXXX", getenv("CHECK_DIR") ?: "/tmp");
    CHECK(mkdtemp(folder));
    check_running = IN_CHILD(check_enter(folder), test->run(), close(CHECK_END));
    signal(SIGALRM, check_time_out);
    alarm(CHECK_TIMEOUT);
    int status = check_wait(check_running);
    alarm(0);
    kill(-check_running, SIGKILL);
    nftw(folder, check_remove, 16, FTW_DEPTH | FTW_PHYS);

    bool skipped = status == W_EXITCODE(CHECK_SKIPPED, 0);
    if (WIFSIGNALED(status)) dprintf(2, "killed by signal %d\n", WTERMSIG(status));
    dprintf(1, "%s %s\n", status == 0 ? "ok" : skipped ? "skipped" : "FAILED", test->name);
    return status != 0 && !skipped;
}

int main(int argc, char **argv) {
    int failed = 0;
    if (argc == 1) {
        for (int i = 0; i < check_count; i++) failed |= check_run(&check_cases[i]);
    } else if (strcmp(argv[1], "--list") == 0) {
        for (int i = 0; i < check_count; i++) puts(check_cases[i].name);
    } else if (strcmp(argv[1], "--here") == 0 && argc == 3) {
        check_find(argv[2])->run();
    } else {
        for (int i = 1; i < argc; i++) failed |= check_run(check_find(argv[i]));
    }
    return failed;
}
