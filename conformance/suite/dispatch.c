// Syscall user dispatch: PR_SET_SYSCALL_USER_DISPATCH.
#include "check.h"

#include <sys/prctl.h>
#include <ucontext.h>

enum { INCLUSIVE_ON = 2, SYS_USER_DISPATCH_CODE = 2, ANSWER = -77 };

static volatile char selector;
static siginfo_t last;

long foreign_call(long number);
extern char foreign_return[];
__asm__(".text; foreign_call: mov %rdi, %rax; syscall; foreign_return: ret");

static void emulate(int signal, siginfo_t *info, void *context) {
    (void)signal;
    selector = SYSCALL_DISPATCH_FILTER_ALLOW;
    last = *info;
    greg_t *result = &((ucontext_t *)context)->uc_mcontext.gregs[REG_RAX];
    CHECK_EQ(*result, info->si_syscall);
    *result = ANSWER;
}

static int dispatch(long mode, const void *start, long len, volatile void *byte) {
    CHECK_OK(sigaction(SIGSYS, &(struct sigaction){.sa_sigaction = emulate, .sa_flags = SA_SIGINFO}, NULL));
    return prctl(PR_SET_SYSCALL_USER_DISPATCH, mode, start, len, byte);
}

TEST(a_blocked_syscall_becomes_a_signal_however_often_it_was_made_before) {
    pid_t self = getpid();
    for (int i = 0; i < 1000; i++) CHECK_EQ(getpid(), self);
    CHECK_OK(dispatch(PR_SYS_DISPATCH_ON, NULL, 0, &selector));
    CHECK_EQ(getpid(), self);
    selector = SYSCALL_DISPATCH_FILTER_BLOCK;
    CHECK_EQ(getpid(), ANSWER);
    CHECK_EQ(last.si_code, SYS_USER_DISPATCH_CODE);
    CHECK_EQ(last.si_syscall, SYS_getpid);
    CHECK_LT((uintptr_t)last.si_call_addr - (uintptr_t)getpid, 32);
    CHECK_OK(dispatch(PR_SYS_DISPATCH_OFF, NULL, 0, NULL));
    selector = SYSCALL_DISPATCH_FILTER_BLOCK;
    CHECK_EQ(getpid(), self);
}

TEST(only_the_syscalls_on_one_side_of_a_range_are_dispatched) {
    pid_t self = getpid();
    CHECK_OK(dispatch(PR_SYS_DISPATCH_ON, foreign_return, 1, &selector));
    selector = SYSCALL_DISPATCH_FILTER_BLOCK;
    CHECK_EQ(foreign_call(SYS_getpid), self);
    CHECK_EQ(getpid(), ANSWER);
    CHECK_OK(dispatch(INCLUSIVE_ON, foreign_return, 1, NULL));
    CHECK_EQ(getpid(), self);
    CHECK_EQ(foreign_call(SYS_getpid), ANSWER);
    CHECK(last.si_call_addr == foreign_return);
    CHECK_EXITS(IN_CHILD(CHECK_EQ(foreign_call(SYS_getppid), self)), 0);
}

TEST(a_new_program_has_no_dispatch) {
    pid_t child = IN_CHILD(CHECK_OK(dispatch(PR_SYS_DISPATCH_ON, NULL, 0, &selector)), execlp("true", "true", NULL), _exit(1));
    CHECK_EXITS(child, 0);
}

TEST(a_bad_dispatch_is_refused_and_a_bad_selector_kills) {
    CHECK_ERRNO(dispatch(9, NULL, 0, NULL), EINVAL);
    CHECK_ERRNO(dispatch(PR_SYS_DISPATCH_OFF, NULL, 0, &selector), EINVAL);
    CHECK_ERRNO(dispatch(PR_SYS_DISPATCH_ON, foreign_return, 0, NULL), EINVAL);
    CHECK_ERRNO(dispatch(PR_SYS_DISPATCH_ON, NULL, 0, (void *)-1), EFAULT);
    CHECK_KILLED(IN_CHILD(dispatch(PR_SYS_DISPATCH_ON, NULL, 0, (void *)8), getppid()), SIGSEGV);
    CHECK_KILLED(IN_CHILD(dispatch(PR_SYS_DISPATCH_ON, NULL, 0, &selector), selector = 9, getppid()), SIGSYS);
}
