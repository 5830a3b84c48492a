// Ids, the signal mask and memory maps at a hot call site, and those who watch such calls.
#include "shortcuts.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>

static long hot(long call) { return syscall(call), syscall(call); }

static void *own_id(void *unused) { return (void *)hot(SYS_gettid); }

TEST(each_thread_and_child_has_its_own_ids) {
    warm_up();
    long pid = hot(SYS_getpid), tid = hot(SYS_gettid), last = tid;
    for (int i = 0; i < 3; i++) {
        long other = join_thread(start_thread(own_id, NULL));
        CHECK(other != tid && other != last);
        last = other;
    }
    CHECK_EXITS(IN_CHILD(CHECK_NE(hot(SYS_getpid), pid); CHECK_EQ(hot(SYS_gettid), hot(SYS_getpid))), 0);
    CHECK_EQ(hot(SYS_getpid), pid);
}

TEST(ids_follow_a_change_of_user) {
    SKIP_UNLESS_ROOT();
    warm_up();
    CHECK_EQ(hot(SYS_getuid) + hot(SYS_geteuid) + hot(SYS_getgid) + hot(SYS_getegid), 0);
    CHECK_OK(setresgid(1, 2, 0));
    CHECK_OK(setresuid(3, 4, 0));
    CHECK(hot(SYS_getgid) == 1 && hot(SYS_getegid) == 2 && hot(SYS_getuid) == 3 && hot(SYS_geteuid) == 4);
}

#define BIT(signal) (1UL << ((signal) - 1))

// Gives the old mask.
static unsigned long hot_mask(int how, unsigned long set) {
    unsigned long old;
    warm_up();
    CHECK_OK(syscall(SYS_rt_sigprocmask, SIG_BLOCK, NULL, NULL, 8));
    CHECK_OK(syscall(SYS_rt_sigprocmask, how, &set, &old, 8));
    return old;
}

TEST(the_mask_changes_as_told_and_checks_its_arguments) {
    CHECK_EQ(hot_mask(SIG_SETMASK, BIT(SIGHUP) | BIT(SIGKILL) | BIT(SIGSTOP)), 0);
    CHECK_EQ(hot_mask(SIG_BLOCK, BIT(SIGINT) | BIT(64)), BIT(SIGHUP));
    CHECK_EQ(hot_mask(SIG_UNBLOCK, BIT(SIGHUP)), BIT(SIGHUP) | BIT(SIGINT) | BIT(64));
    unsigned long set = BIT(SIGQUIT);
    CHECK_ERRNO(syscall(SYS_rt_sigprocmask, 9, &set, NULL, 8), EINVAL);
    CHECK_ERRNO(syscall(SYS_rt_sigprocmask, SIG_BLOCK, &set, NULL, 4), EINVAL);
    CHECK_ERRNO(syscall(SYS_rt_sigprocmask, SIG_BLOCK, edge_of_memory(), NULL, 8), EFAULT);
    CHECK_OK(syscall(SYS_rt_sigprocmask, SIG_SETMASK, &set, &set, 8));
    CHECK_EQ(set, BIT(SIGINT) | BIT(64));
    hot_mask(SIG_BLOCK, BIT(SIGHUP));
    CHECK_EXITS(IN_CHILD(CHECK_EQ(hot_mask(SIG_BLOCK, 0), BIT(SIGHUP) | BIT(SIGQUIT))), 0);
}

static atomic_int *step;

static void take_step(int signal) { ++*step; }

TEST(a_sender_goes_by_the_latest_mask) {
    step = shared_counter();
    signal(SIGUSR2, take_step);
    hot_mask(SIG_BLOCK, BIT(SIGUSR2));
    pid_t child = IN_CHILD({
        // The first of these would kill, and the second would be dropped.
        hot_mask(SIG_SETMASK, BIT(SIGUSR1) | BIT(SIGCHLD));
        step_until(step, 3);
        sigset_t pending;
        CHECK_OK(sigpending(&pending));
        CHECK(sigismember(&pending, SIGUSR1) && sigismember(&pending, SIGCHLD));
    });
    await_count(step, 1);
    CHECK(kill(child, SIGCHLD) == 0 && kill(child, SIGUSR1) == 0 && kill(child, SIGUSR2) == 0);
    await_count(step, 2), ++*step;
    CHECK_EXITS(child, 0);
}

TEST(unblocking_delivers_a_pending_signal_at_once) {
    step = shared_counter();
    signal(SIGUSR1, take_step);
    for (int round = 1; round < 5; round++) {
        hot_mask(SIG_BLOCK, BIT(SIGUSR1));
        CHECK_OK(kill(getpid(), SIGUSR1));
        hot_mask(SIG_UNBLOCK, BIT(SIGUSR1));
        CHECK_EQ(*step, round);
    }
}

TEST(proc_shows_the_latest_mask) {
    step = shared_counter();
    pid_t child = IN_CHILD(hot_mask(SIG_SETMASK, 0xa0), step_until(step, 2));
    char path[64];
    sprintf(path, "/proc/%d/status", child);
    await_count(step, 1);
    CHECK(strstr(text_of(path), "SigBlk:\t00000000000000a0"));
    ++*step;
    CHECK_EXITS(child, 0);
}

TEST(signals_lose_no_result_of_a_hot_call) {
    step = shared_counter();
    signal(SIGUSR1, take_step);
    pid_t self = getpid(), sender = IN_CHILD(while (*step < 300) kill(self, SIGUSR1), usleep(50));
    warm_up();
    for (volatile double sum = 0, count = 0; *step < 300; count++) {
        double half = count / 2;
        sum = half + syscall(SYS_getpid) + half;
        CHECK(sum == count + self);
    }
    CHECK_EXITS(sender, 0);
}

static void *call_until_refused(void *unused) {
    hot(SYS_getuid), ++*step;
    await_count(step, 2);
    return (void *)syscall(SYS_getuid);
}

TEST(a_new_filter_holds_for_every_thread_at_once) {
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_getuid, 0, 1),
        BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EDOM),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    step = shared_counter();
    warm_up();
    CHECK_OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    pthread_t thread = start_thread(call_until_refused, NULL);
    await_count(step, 1), hot(SYS_getuid);
    struct sock_fprog program = {4, code};
    CHECK_OK(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &program));
    ++*step;
    CHECK_ERRNO(syscall(SYS_getuid), EDOM);
    CHECK_EQ(join_thread(thread), -1);
}

TEST(a_tracer_sees_every_hot_call) {
    enum { CALLS = 40 };
    pid_t child = IN_CHILD({
        warm_up(), hot(SYS_getgid);
        CHECK_OK(ptrace(PTRACE_TRACEME, 0, 0, 0));
        raise(SIGSTOP);
        for (int i = 0; i < CALLS; i++) syscall(SYS_getgid);
    });
    CHECK(WIFSTOPPED(check_wait(child)));
    CHECK_OK(ptrace(PTRACE_SETOPTIONS, child, 0, PTRACE_O_TRACESYSGOOD));
    int seen = 0;
    while (CHECK_OK(ptrace(PTRACE_SYSCALL, child, 0, 0)), WIFSTOPPED(check_wait(child))) {
        struct __ptrace_syscall_info info;
        CHECK_OK(ptrace(PTRACE_GET_SYSCALL_INFO, child, sizeof info, &info));
        seen += info.op == PTRACE_SYSCALL_INFO_ENTRY && info.entry.nr == SYS_getgid;
    }
    CHECK_EQ(seen, CALLS);
}

// A host that overcommits without limit grants these, and then there is nothing to check.
TEST(a_change_for_which_memory_is_short_leaves_the_map_as_it_was) {
    const long huge = 1L << 44, flags = MAP_PRIVATE | MAP_ANONYMOUS;
    char *area = map_file(-1, huge, PROT_NONE, flags), *end = sbrk(0), pages[1];
    if (mprotect(area, huge, PROT_READ | PROT_WRITE) == 0) SKIP("the host overcommits without limit");
    CHECK_EQ(errno, ENOMEM);
    CHECK_ERRNO(read(CHECK_OK(open("/dev/zero", O_RDONLY)), area, 1), EFAULT);
    CHECK_OK(munmap(area, huge));
    CHECK_ERRNO(mmap(area, huge, PROT_READ | PROT_WRITE, flags, -1, 0), ENOMEM);
    CHECK_ERRNO(mincore(area, PAGE, (unsigned char *)pages), ENOMEM);
    CHECK_EQ(syscall(SYS_brk, end + huge), end);
    CHECK_EQ(syscall(SYS_brk, 0), end);
}
