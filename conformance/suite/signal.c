// Handlers, masks, queues, restarts, faults, and stopping.
#include "check.h"

#include <poll.h>
#include <pthread.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <time.h>
#include <ucontext.h>

static volatile int calls, order[8];
static siginfo_t last;
static sigset_t mask_in_handler;
static char *volatile stack_in_handler;
static sigjmp_buf escape;

static void record(int signal, siginfo_t *info, void *context) {
    (void)signal;
    last = *info;
    order[calls++ % 8] = info->si_signo * 100 + info->si_value.sival_int;
    stack_in_handler = context;
    sigprocmask(SIG_BLOCK, NULL, &mask_in_handler);
}

static void record_and_escape(int signal, siginfo_t *info, void *context) {
    record(signal, info, context);
    siglongjmp(escape, 1);
}

static void catch(int signal, void (*handler)(int, siginfo_t *, void *), int flags) {
    CHECK_OK(sigaction(signal, &(struct sigaction){.sa_sigaction = handler, .sa_flags = SA_SIGINFO | flags}, NULL));
}

static sigset_t *only(int signal) {
    static sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, signal);
    return &set;
}

TEST(a_handler_learns_the_sender_and_runs_with_its_signal_blocked) {
    catch(SIGUSR1, record, 0);
    CHECK_OK(kill(getpid(), SIGUSR1));
    CHECK(calls == 1 && last.si_code == SI_USER && last.si_pid == getpid() && last.si_uid == getuid());
    CHECK(sigismember(&mask_in_handler, SIGUSR1));
    catch(SIGUSR1, record, SA_NODEFER | SA_RESETHAND);
    raise(SIGUSR1);
    CHECK(last.si_code == SI_TKILL && !sigismember(&mask_in_handler, SIGUSR1));
    CHECK(signal(SIGUSR1, SIG_IGN) == SIG_DFL);
}

TEST(bad_signals_and_sizes_are_refused) {
    CHECK_ERRNO(sigaction(SIGKILL, &(struct sigaction){0}, NULL), EINVAL);
    CHECK_ERRNO(kill(getpid(), 65), EINVAL);
    CHECK_ERRNO(syscall(SYS_rt_sigprocmask, SIG_BLOCK, NULL, NULL, 4), EINVAL);
    CHECK_ERRNO(sigprocmask(9, only(SIGINT), NULL), EINVAL);
    CHECK_ERRNO(syscall(SYS_tgkill, getppid(), gettid(), 0), ESRCH);
    CHECK_ERRNO(syscall(SYS_rt_sigqueueinfo, getppid(), SIGURG, &(siginfo_t){.si_code = SI_USER}), EPERM);
}

TEST(realtime_signals_queue_and_others_merge) {
    sigset_t all, none;
    sigfillset(&all);
    int signals[] = {SIGRTMIN + 1, SIGRTMIN, SIGUSR1, SIGRTMIN, SIGUSR1};
    CHECK_OK(sigprocmask(SIG_SETMASK, &all, &none));
    for (int i = 0; i < 5; i++) {
        CHECK_OK(sigaction(signals[i], &(struct sigaction){.sa_sigaction = record, .sa_mask = all, .sa_flags = SA_SIGINFO}, NULL));
        CHECK_OK(sigqueue(getpid(), signals[i], (union sigval){.sival_int = i}));
    }
    CHECK_OK(sigprocmask(SIG_SETMASK, &none, NULL));
    int expected[] = {SIGUSR1 * 100 + 2, SIGRTMIN * 100 + 1, SIGRTMIN * 100 + 3, SIGRTMIN * 100 + 100};
    CHECK_EQ(calls, 4);
    CHECK_MEM((void *)order, expected, sizeof expected);
}

TEST(a_full_queue_refuses_more) {
    sigprocmask(SIG_BLOCK, only(SIGRTMIN), NULL);
    CHECK_OK(setrlimit(RLIMIT_SIGPENDING, &(struct rlimit){0, 0}));
    CHECK_ERRNO(sigqueue(getpid(), SIGRTMIN, (union sigval){0}), EAGAIN);
    CHECK_OK(kill(getpid(), SIGRTMIN));
}

TEST(ignoring_a_signal_discards_it_and_a_child_starts_with_none) {
    sigset_t pending;
    sigprocmask(SIG_BLOCK, only(SIGINT), NULL);
    raise(SIGINT);
    CHECK_EXITS(IN_CHILD(sigpending(&pending), _exit(sigismember(&pending, SIGINT))), 0);
    CHECK(sigpending(&pending) == 0 && sigismember(&pending, SIGINT));
    signal(SIGINT, SIG_IGN);
    CHECK(sigpending(&pending) == 0 && !sigismember(&pending, SIGINT));
}

TEST(sigsuspend_lends_its_mask_and_takes_it_back) {
    sigset_t before, after;
    catch(SIGUSR1, record, SA_RESTART);
    sigprocmask(SIG_BLOCK, only(SIGUSR1), &before);
    raise(SIGUSR1);
    CHECK_ERRNO(sigsuspend(&before), EINTR);
    sigprocmask(SIG_BLOCK, NULL, &after);
    CHECK(calls == 1 && sigismember(&after, SIGUSR1));
}

TEST(sigtimedwait_takes_a_signal_or_times_out) {
    sigprocmask(SIG_BLOCK, only(SIGCHLD), NULL);
    CHECK_ERRNO(sigtimedwait(only(SIGCHLD), &last, &(struct timespec){0, 1000}), EAGAIN);
    pid_t child = IN_CHILD(usleep(10000), _exit(3));
    CHECK_EQ(sigwaitinfo(only(SIGCHLD), &last), SIGCHLD);
    CHECK(last.si_pid == child && last.si_code == CLD_EXITED && last.si_status == 3);
}

static int feed[2];

static void feed_pipe(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)info, (void)context;
    if (++calls == 3) (void)!write(feed[1], "", 1);
}

TEST(only_sa_restart_restarts_and_never_a_sleep) {
    char byte;
    struct timespec left;
    CHECK_OK(pipe(feed));
    catch(SIGALRM, feed_pipe, SA_RESTART);
    ualarm(5000, 5000);
    CHECK_EQ(read(feed[0], &byte, 1), 1);
    CHECK_ERRNO(nanosleep(&(struct timespec){20, 0}, &left), EINTR);
    CHECK(left.tv_sec > 10 && left.tv_sec <= 20);
    CHECK_ERRNO(poll(NULL, 0, -1), EINTR);
    catch(SIGALRM, feed_pipe, 0);
    CHECK_ERRNO(read(feed[0], &byte, 1), EINTR);
}

static void spoil_registers(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)info;
    unsigned control;
    __asm__ volatile("stmxcsr %0; pcmpeqd %%xmm7,%%xmm7" : "=m"(control)::"xmm7");
    CHECK_EQ(control, 0x1f80);
    mcontext_t *saved = &((ucontext_t *)context)->uc_mcontext;
    if (saved->gregs[REG_R12] == 77 && saved->fpregs->_xmm[7].element[0] == 77) saved->gregs[REG_R12] = 0;
}

TEST(a_spinning_thread_is_interrupted_and_keeps_its_registers) {
    unsigned control = 0x7f80;
    long kept;
    catch(SIGALRM, spoil_registers, 0);
    ualarm(2000, 2000);
    __asm__ volatile("ldmxcsr %1; mov $77,%%r12d; movq %%r12,%%xmm7; 1: test %%r12,%%r12; jnz 1b; movq %%xmm7,%0; stmxcsr %1"
                     : "=r"(kept), "+m"(control)::"r12", "xmm7");
    CHECK_EQ(kept, 77);
    CHECK_EQ(control, 0x7f80);
}

static void wipe_upper_halves(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)info, (void)context;
    __asm__ volatile("vzeroall");
    calls++;
}

TEST(signals_among_hot_syscalls_disturb_nothing) {
    if (!__builtin_cpu_supports("avx")) SKIP("the processor has no AVX");
    long in[4] = {1, 2, 3, 4}, out[4], result, parent = getppid();
    catch(SIGALRM, wipe_upper_halves, 0);
    ualarm(200, 200);
    while (calls < 300) {
        __asm__ volatile("vmovdqu %2,%%ymm9; mov %3,%%eax; syscall; vmovdqu %%ymm9,%1"
                         : "=&a"(result), "=m"(out) : "m"(in), "i"(SYS_getppid) : "rcx", "r11", "xmm9");
        CHECK_EQ(result, parent);
        CHECK_MEM(out, in, sizeof in);
    }
}

#define CHECK_FAULT(statement, signal, code)                                                       \
    do {                                                                                           \
        catch(signal, record_and_escape, SA_ONSTACK);                                              \
        if (!sigsetjmp(escape, 1)) { statement; FAIL("%s did not fault", #statement); }            \
        CHECK(last.si_signo == signal && last.si_code == code);                                    \
    } while (0)

TEST(faults_have_their_signal_code_and_address) {
    volatile char *page = mmap(NULL, 8192, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK_FAULT(page[5] = 1, SIGSEGV, SEGV_ACCERR);
    CHECK(last.si_addr == page + 5);
    munmap((void *)page, 4096);
    CHECK_FAULT((void)page[0], SIGSEGV, SEGV_MAPERR);
    page = mmap(NULL, 4096, PROT_READ, MAP_SHARED, open("empty", O_RDWR | O_CREAT, 0600), 0);
    CHECK_FAULT((void)page[0], SIGBUS, BUS_ADRERR);
    CHECK_FAULT(__asm__ volatile("xor %%ecx,%%ecx; div %%ecx" ::: "eax", "ecx", "edx"), SIGFPE, FPE_INTDIV);
    CHECK_FAULT(__asm__ volatile("ud2"), SIGILL, ILL_ILLOPN);
    CHECK_FAULT(__asm__ volatile("int3"), SIGTRAP, SI_KERNEL);
    CHECK_FAULT(__asm__ volatile("hlt"), SIGSEGV, SI_KERNEL);
}

TEST(a_fault_kills_even_if_blocked_or_ignored) {
    CHECK_KILLED(IN_CHILD(catch(SIGILL, record, 0), sigprocmask(SIG_BLOCK, only(SIGILL), NULL), __builtin_trap()), SIGILL);
    CHECK_KILLED(IN_CHILD(signal(SIGILL, SIG_IGN), __builtin_trap()), SIGILL);
}

static int recurse(volatile char *outer) {
    volatile char frame[4000];
    frame[0] = *outer;
    return frame[0] ? 0 : recurse(frame) + frame[0];
}

TEST(a_stack_overflow_is_caught_only_on_the_alternate_stack) {
    static char spare[65536];
    stack_t stack;
    CHECK_OK(setrlimit(RLIMIT_STACK, &(struct rlimit){8 << 20, 8 << 20}));
    CHECK_KILLED(IN_CHILD(catch(SIGSEGV, record, 0), recurse("")), SIGSEGV);
    CHECK_ERRNO(sigaltstack(&(stack_t){spare, 0, 100}, NULL), ENOMEM);
    CHECK_ERRNO(sigaltstack(&(stack_t){spare, 9, sizeof spare}, NULL), EINVAL);
    CHECK_OK(sigaltstack(&(stack_t){spare, 0, sizeof spare}, &stack));
    CHECK_EQ(stack.ss_flags, SS_DISABLE);
    CHECK_FAULT(recurse(""), SIGSEGV, SEGV_MAPERR);
    CHECK(stack_in_handler > spare && stack_in_handler < spare + sizeof spare);
}

// Memory that may be written, and yet cannot be: it lies beyond the end of its file.
static void *beyond_a_file(size_t size) {
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE, CHECK_OK(memfd_create("empty", 0)), 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

TEST(a_handler_whose_frame_cannot_be_written_does_not_run) {
    CHECK_OK(sigaltstack(&(stack_t){beyond_a_file(65536), 0, 65536}, NULL));
    catch(SIGUSR1, record, SA_ONSTACK);
    catch(SIGSEGV, record, 0);
    CHECK_OK(raise(SIGUSR1));
    CHECK_EQ(calls, 1);
    CHECK_EQ(last.si_signo, SIGSEGV);
    CHECK_EQ(last.si_code, SI_KERNEL);
}

TEST(a_call_that_cannot_write_its_result_fails_and_the_handler_still_runs) {
    catch(SIGUSR1, record, 0);
    CHECK_OK(sigprocmask(SIG_BLOCK, only(SIGUSR1), NULL));
    CHECK_OK(raise(SIGUSR1));
    CHECK_ERRNO(syscall(SYS_rt_sigprocmask, SIG_UNBLOCK, only(SIGUSR1), beyond_a_file(4096), 8), EFAULT);
    CHECK_EQ(calls, 1);
}

TEST(a_child_whose_id_cannot_be_written_still_sees_zero) {
    pid_t parent = getpid();
    long child = syscall(SYS_clone, CLONE_CHILD_SETTID | SIGCHLD, 0, 0, beyond_a_file(4096), 0);
    if (syscall(SYS_getpid) != parent) _exit(child != 0);
    CHECK_EXITS(child, 0);
}

static char flickering[65536] __attribute__((aligned(4096)));

static void *flicker(void *unused) {
    for (int prot = PROT_READ;; prot ^= PROT_WRITE) CHECK_OK(mprotect(flickering, sizeof flickering, prot));
    return unused;
}

// It writes nothing to its stack.
void just_return(int signal, siginfo_t *info, void *context);
__asm__(".text; just_return: ret");

TEST(no_handler_returns_through_an_old_frame_while_its_stack_changes_protection) {
    static volatile int rounds;
    CHECK_OK(sigaltstack(&(stack_t){flickering, 0, sizeof flickering}, NULL));
    catch(SIGUSR1, just_return, SA_ONSTACK);
    catch(SIGSEGV, just_return, 0);
    CHECK_OK(pthread_create(&(pthread_t){0}, NULL, flicker, NULL));
    for (pid_t self = gettid(); rounds < 200; rounds++) {
        long number = SYS_tkill, kept = rounds;
        __asm__ volatile("syscall" : "+a"(number), "+b"(kept) : "D"(self), "S"(SIGUSR1) : "rcx", "r11", "memory");
        CHECK_EQ(kept, rounds);
    }
}

static void corrupt_frame(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)info;
    ((ucontext_t *)context)->uc_mcontext.fpregs->mxcsr = ~0u;
}

TEST(returning_through_a_bad_frame_kills) {
    CHECK_KILLED(IN_CHILD(catch(SIGUSR1, corrupt_frame, 0), raise(SIGUSR1)), SIGSEGV);
    CHECK_KILLED(IN_CHILD(__asm__ volatile("xor %esp,%esp; mov $15,%eax; syscall")), SIGSEGV);
}

static void count_step(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)info;
    if (++calls == 500) ((ucontext_t *)context)->uc_mcontext.gregs[REG_EFL] &= ~0x100;
}

TEST(single_stepping_gets_through_hot_syscalls) {
    pid_t parent = getppid();
    for (int i = 0; i < 100; i++) getppid();
    catch(SIGTRAP, count_step, 0);
    __asm__ volatile("sub $128,%rsp; pushf; orl $0x100,(%rsp); popf; add $128,%rsp");
    while (calls < 500) CHECK_EQ(getppid(), parent);
}

static void *take_signals(void *unused) {
    sigset_t none;
    sigemptyset(&none);
    sigsuspend(&none);
    return unused;
}

TEST(a_process_signal_finds_the_thread_that_takes_it) {
    pthread_t thread;
    catch(SIGUSR1, record, 0);
    sigprocmask(SIG_BLOCK, only(SIGUSR1), NULL);
    pthread_create(&thread, NULL, take_signals, NULL);
    kill(getpid(), SIGUSR1);
    pthread_join(thread, NULL);
    CHECK_EQ(calls, 1);
}

static void *tick(void *counter) {
    for (;;) ++*(volatile long *)counter;
    return NULL;
}

TEST(stop_and_continue_act_on_every_thread_and_reach_the_parent) {
    volatile long *ticks = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_t thread;
    int status;
    pid_t child = IN_CHILD(pthread_create(&thread, NULL, tick, (void *)ticks), pause());
    for (int round = 0; round < 3; round++) {
        for (long seen = *ticks; *ticks == seen;) usleep(1000);
        CHECK_OK(kill(child, SIGSTOP));
        CHECK(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status) && WSTOPSIG(status) == SIGSTOP);
        long stopped_at = *ticks;
        usleep(5000);
        CHECK_EQ(*ticks, stopped_at);
        CHECK_EQ(waitpid(child, &status, WUNTRACED | WNOHANG), 0);
        CHECK_OK(kill(child, SIGCONT));
        CHECK(waitpid(child, &status, WCONTINUED) == child && WIFCONTINUED(status));
    }
}

TEST(a_stopped_process_dies_at_once_only_of_sigkill) {
    pid_t children[] = {IN_CHILD(raise(SIGSTOP)), IN_CHILD(raise(SIGSTOP))};
    for (int i = 0; i < 2; i++) CHECK_OK(waitpid(children[i], NULL, WUNTRACED));
    kill(children[0], SIGTERM);
    kill(children[1], SIGKILL);
    CHECK_KILLED(children[1], SIGKILL);
    CHECK_EQ(waitpid(children[0], NULL, WNOHANG), 0);
    kill(children[0], SIGCONT);
    CHECK_KILLED(children[0], SIGTERM);
}

TEST(a_sleep_goes_on_after_a_stop) {
    pid_t child = IN_CHILD(CHECK_OK(usleep(100000)), CHECK_OK(poll(NULL, 0, 100)));
    int status = 0x7f;
    while (WIFSTOPPED(status)) {
        usleep(10000);
        kill(child, SIGSTOP);
        CHECK_OK(waitpid(child, &status, WUNTRACED));
        kill(child, SIGCONT);
    }
    CHECK_EQ(status, 0);
}

TEST(an_orphaned_group_ignores_terminal_stops) {
    CHECK_EXITS(IN_CHILD(setsid(), raise(SIGTSTP)), 0);
}
