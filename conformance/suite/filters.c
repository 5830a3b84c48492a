// seccomp(2) and seccomp_unotify(2).
#include "check.h"

#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <pthread.h>
#include <stddef.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <time.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define RETURN(action) BPF_STMT(BPF_RET | BPF_K, action)
#define INSTALL(flags, ...)                                                                        \
    ({                                                                                             \
        struct sock_filter code_[] = {__VA_ARGS__};                                                \
        struct sock_fprog program_ = {sizeof code_ / sizeof *code_, code_};                        \
        syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &program_);                           \
    })

// Gives getppid this action.
static long guard(unsigned action, unsigned flags) {
    CHECK_OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    return INSTALL(flags, LOAD(nr), BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_getppid, 0, 1),
                   RETURN(action), RETURN(SECCOMP_RET_ALLOW));
}

static long guarded_call(void) { return syscall(SYS_getppid, 11); }

TEST(bad_filters_are_refused) {
    become_ordinary_user();
    CHECK_ERRNO(INSTALL(0, RETURN(SECCOMP_RET_ALLOW)), EACCES);
    CHECK_OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    CHECK_ERRNO(INSTALL(1 << 20, RETURN(SECCOMP_RET_ALLOW)), EINVAL);
    CHECK_ERRNO(INSTALL(0, LOAD(nr)), EINVAL);
    CHECK_ERRNO(INSTALL(0, BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 64), RETURN(0)), EINVAL);
    CHECK_ERRNO(INSTALL(0, BPF_STMT(BPF_LD | BPF_B | BPF_ABS, 0), RETURN(0)), EINVAL);
    CHECK_ERRNO(INSTALL(0, BPF_STMT(BPF_LD | BPF_MEM, 3), RETURN(0)), EINVAL);
    CHECK_ERRNO(INSTALL(0, BPF_STMT(BPF_ALU | BPF_DIV | BPF_K, 0), RETURN(0)), EINVAL);
    CHECK_ERRNO(INSTALL(0, BPF_STMT(BPF_JMP | BPF_JA, 1), RETURN(0)), EINVAL);
    CHECK_ERRNO(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, NULL), EFAULT);
    CHECK_ERRNO(syscall(SYS_seccomp, SECCOMP_GET_ACTION_AVAIL, 0, &(int){0x12340000}), EOPNOTSUPP);
}

TEST(a_filter_computes_on_arguments_also_at_a_hot_call_site) {
    for (int i = 0; i < 1000; i++) getppid();
    CHECK_OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    CHECK_OK(INSTALL(0, LOAD(nr), BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_dup, 1, 0),
                     RETURN(SECCOMP_RET_ALLOW), LOAD(args[0]), BPF_STMT(BPF_ST, 5),
                     BPF_STMT(BPF_LDX | BPF_MEM, 5), BPF_STMT(BPF_ALU | BPF_MUL | BPF_X, 0),
                     BPF_STMT(BPF_ALU | BPF_OR | BPF_K, SECCOMP_RET_ERRNO), BPF_STMT(BPF_RET | BPF_A, 0)));
    for (int i = 0; i < 1000; i++) CHECK_ERRNO(dup(i % 9 + 1), (i % 9 + 1) * (i % 9 + 1));
    CHECK_OK(guard(SECCOMP_RET_ERRNO, 0));
    CHECK_EQ(getppid(), 0);
}

TEST(the_most_drastic_and_then_the_newest_filter_wins) {
    CHECK_OK(guard(SECCOMP_RET_ERRNO | EDOM, 0));
    CHECK_OK(guard(SECCOMP_RET_ERRNO | ERANGE, 0));
    CHECK_OK(guard(SECCOMP_RET_ALLOW, 0));
    CHECK_ERRNO(guarded_call(), ERANGE);
    CHECK_EQ(prctl(PR_GET_SECCOMP), SECCOMP_MODE_FILTER);
    CHECK_ERRNO(prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT), EINVAL);
}

TEST(filters_last_through_fork_and_exec) {
    CHECK_OK(guard(SECCOMP_RET_KILL_PROCESS, 0));
    CHECK_KILLED(IN_CHILD(execl("/bin/sh", "sh", "-c", "exit $PPID", NULL)), SIGSYS);
}

TEST(a_filter_does_not_see_the_clocks_of_the_vdso) {
    CHECK_OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    CHECK_OK(INSTALL(0, LOAD(nr), BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_clock_gettime, 0, 1),
                     RETURN(SECCOMP_RET_ERRNO | EDOM), RETURN(SECCOMP_RET_ALLOW)));
    struct timespec now;
    for (int i = 0; i < 3; i++, usleep(600000)) CHECK_OK(clock_gettime(CLOCK_MONOTONIC_COARSE, &now));
    CHECK_ERRNO(syscall(SYS_clock_gettime, CLOCK_MONOTONIC, &now), EDOM);
}

static siginfo_t trapped;

static void answer_trap(int signal, siginfo_t *info, void *context) {
    trapped = *info;
    ((ucontext_t *)context)->uc_mcontext.gregs[REG_RAX] += signal;
}

TEST(a_trap_describes_the_call) {
    struct sigaction action = {.sa_sigaction = answer_trap, .sa_flags = SA_SIGINFO};
    CHECK_OK(sigaction(SIGSYS, &action, NULL));
    CHECK_OK(guard(SECCOMP_RET_TRAP | 7, 0));
    CHECK_EQ(guarded_call(), SYS_getppid + SIGSYS);
    CHECK(trapped.si_errno == 7 && trapped.si_syscall == SYS_getppid && trapped.si_arch == AUDIT_ARCH_X86_64);
    CHECK_MEM((char *)trapped.si_call_addr - 2, "\x0f\x05", 2);
}

static void *call_when_told(void *fds) {
    char byte;
    CHECK_EQ(read(*(int *)fds, &byte, 1), 1);
    guarded_call();
    FAIL("the thread lives");
}

TEST(a_filter_reaches_other_threads_and_kills_only_the_caller) {
    int fds[2];
    pthread_t thread;
    CHECK_OK(pipe(fds));
    pthread_create(&thread, NULL, call_when_told, fds);
    CHECK_EQ(guard(SECCOMP_RET_KILL_THREAD, SECCOMP_FILTER_FLAG_TSYNC), 0);
    CHECK_EQ(write(fds[1], "x", 1), 1);
    CHECK_EQ(pthread_join(thread, NULL), 0);
}

TEST(strict_mode_allows_four_calls) {
    if (prctl(PR_GET_SECCOMP) != 0) SKIP("a filter is in place");
    CHECK_EXITS(IN_CHILD(prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT); syscall(SYS_exit, -write(-1, "", 0))), 1);
    CHECK_KILLED(IN_CHILD(prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT); guarded_call()), SIGKILL);
}

TEST(a_filter_hands_calls_to_a_tracer) {
    CHECK_OK(guard(SECCOMP_RET_TRACE | 33, 0));
    CHECK_ERRNO(guarded_call(), ENOSYS);
    pid_t self = getpid();
    pid_t child = IN_CHILD(ptrace(PTRACE_TRACEME, 0, 0, 0); raise(SIGSTOP); CHECK_EQ(guarded_call(), self));
    check_wait(child);
    CHECK_OK(ptrace(PTRACE_SETOPTIONS, child, 0, PTRACE_O_TRACESECCOMP));
    CHECK_OK(ptrace(PTRACE_CONT, child, 0, 0));
    CHECK_EQ(check_wait(child) >> 16, PTRACE_EVENT_SECCOMP);
    long message;
    CHECK_OK(ptrace(PTRACE_GETEVENTMSG, child, 0, &message));
    CHECK_EQ(message, 33);
    CHECK_OK(ptrace(PTRACE_CONT, child, 0, 0));
    CHECK_EXITS(child, 0);
}

static uint64_t receive(int listener, pid_t from) {
    struct seccomp_notif call = {0};
    CHECK_OK(ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &call));
    CHECK(call.pid == (unsigned)from && call.data.nr == SYS_getppid && call.data.args[0] == 11);
    return call.id;
}

TEST(a_listener_answers_continues_and_hands_files_in) {
    int listener = CHECK_OK(guard(SECCOMP_RET_USER_NOTIF, SECCOMP_FILTER_FLAG_NEW_LISTENER));
    CHECK_ERRNO(guard(SECCOMP_RET_USER_NOTIF, SECCOMP_FILTER_FLAG_NEW_LISTENER), EBUSY);
    pid_t self = getpid();
    pid_t child = IN_CHILD(close(listener); CHECK_ERRNO(guarded_call(), EDOM); CHECK_EQ(guarded_call(), self);
                           CHECK_EQ(guarded_call(), 50); CHECK_OK(fcntl(50, F_GETFD));
                           CHECK_ERRNO(guarded_call(), ENOSYS));
    CHECK_EQ(poll(&(struct pollfd){listener, POLLIN, 0}, 1, -1), 1);
    struct seccomp_notif_resp reply = {.id = receive(listener, child), .error = -EDOM};
    CHECK_OK(ioctl(listener, SECCOMP_IOCTL_NOTIF_ID_VALID, &reply.id));
    CHECK_OK(ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &reply));
    CHECK_ERRNO(ioctl(listener, SECCOMP_IOCTL_NOTIF_ID_VALID, &reply.id), ENOENT);
    reply = (struct seccomp_notif_resp){receive(listener, child), .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE};
    CHECK_OK(ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &reply));
    struct seccomp_notif_addfd gift = {receive(listener, child), SECCOMP_ADDFD_FLAG_SETFD | SECCOMP_ADDFD_FLAG_SEND, 2, 50, 0};
    CHECK_EQ(ioctl(listener, SECCOMP_IOCTL_NOTIF_ADDFD, &gift), 50);
    receive(listener, child);
    close(listener);
    CHECK_EXITS(child, 0);
}
