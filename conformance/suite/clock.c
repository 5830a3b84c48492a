// Clocks, sleeps and the timers that send signals. Nothing here depends on being fast.
#include "check.h"

#include <pthread.h>
#include <sys/time.h>
#include <time.h>

static const long MILLISECOND = 1000000;

static long nanos(struct timespec time) { return time.tv_sec * 1000000000 + time.tv_nsec; }

static long now(clockid_t clock) {
    struct timespec time;
    CHECK_OK(clock_gettime(clock, &time));
    CHECK(time.tv_nsec >= 0 && time.tv_nsec < 1000000000);
    return nanos(time);
}

static sigset_t *block(int signal) {
    static sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, signal);
    CHECK_OK(sigprocmask(SIG_BLOCK, &set, NULL));
    return &set;
}

TEST(the_vdso_and_the_syscall_show_one_clock) {
    for (clockid_t clock = CLOCK_REALTIME; clock <= CLOCK_MONOTONIC; clock++)
        for (long start = now(clock), before = start; before < start + 150 * MILLISECOND;) {
            struct timespec asked;
            CHECK_OK(syscall(SYS_clock_gettime, clock, &asked));
            CHECK_LE(before, nanos(asked));
            CHECK_GE(before = now(clock), nanos(asked));
        }
}

TEST(the_time_of_day_is_the_same_in_every_unit) {
    struct timeval day;
    for (int i = 0; i < 1000; i++) {
        long before = now(CLOCK_REALTIME), seconds = time(NULL);
        CHECK_OK(gettimeofday(&day, NULL));
        CHECK_LE(before / 1000, day.tv_sec * 1000000 + day.tv_usec);
        CHECK_GE(now(CLOCK_REALTIME) / 1000, day.tv_sec * 1000000 + day.tv_usec);
        CHECK(seconds <= day.tv_sec && seconds + 1 >= before / 1000000000);
    }
}

TEST(bad_clocks_and_times_are_refused) {
    struct timespec time = {0, 1000000000};
    CHECK_ERRNO(clock_gettime(99, &time), EINVAL);
    CHECK_ERRNO(clock_getres(99, NULL), EINVAL);
    CHECK_ERRNO(syscall(SYS_clock_gettime, CLOCK_MONOTONIC, 8), EFAULT);
    CHECK_ERRNO(nanosleep(&time, NULL), EINVAL);
    CHECK_ERRNO(nanosleep(&(struct timespec){-1, 0}, NULL), EINVAL);
    CHECK_EQ(clock_nanosleep(CLOCK_MONOTONIC_RAW, 0, &(struct timespec){0, 1}, NULL), EOPNOTSUPP);
    CHECK_ERRNO(setitimer(9, &(struct itimerval){0}, NULL), EINVAL);
    CHECK_ERRNO(syscall(SYS_timer_delete, 5), EINVAL);
}

TEST(a_sleep_is_never_short) {
    long start = now(CLOCK_MONOTONIC);
    CHECK_OK(usleep(3000));
    CHECK_GE(now(CLOCK_MONOTONIC) - start, 3 * MILLISECOND);
    long end = now(CLOCK_REALTIME) + 3 * MILLISECOND;
    CHECK_EQ(clock_nanosleep(CLOCK_REALTIME, TIMER_ABSTIME, &(struct timespec){end / 1000000000, end % 1000000000}, NULL), 0);
    CHECK_GE(now(CLOCK_REALTIME), end);
}

TEST(the_longest_sleep_and_timer_do_not_overflow) {
    struct timespec longest = {LONG_MAX, 999999999};
    timer_t timer;
    CHECK_KILLED(IN_CHILD({
        CHECK_OK(timer_create(CLOCK_REALTIME, &(struct sigevent){.sigev_signo = SIGUSR1}, &timer));
        CHECK_OK(timer_settime(timer, 0, &(struct itimerspec){longest, longest}, NULL));
        ualarm(20000, 0);
        nanosleep(&longest, NULL);
    }), SIGALRM);
}

static void *burn(void *unused) {
    while (now(CLOCK_THREAD_CPUTIME_ID) < 100 * MILLISECOND)
        for (volatile int i = 0; i < 100000; i++) {}
    return unused;
}

TEST(a_thread_uses_time_of_its_process_but_not_of_other_threads) {
    pthread_t thread;
    pthread_create(&thread, NULL, burn, NULL);
    pthread_join(thread, NULL);
    CHECK_GE(now(CLOCK_PROCESS_CPUTIME_ID) - now(CLOCK_THREAD_CPUTIME_ID), 90 * MILLISECOND);
}

TEST(alarm_gives_what_was_left_and_is_not_inherited) {
    struct itimerval left;
    CHECK_EQ(alarm(1000), 0);
    CHECK_EXITS(IN_CHILD(_exit(alarm(0))), 0);
    CHECK(getitimer(ITIMER_REAL, &left) == 0 && left.it_value.tv_sec > 900);
    CHECK_GT(alarm(0), 900);
    CHECK_EQ(alarm(0), 0);
}

TEST(cpu_timers_expire_while_the_process_runs) {
    struct itimerval soon = {.it_value = {0, 20000}};
    CHECK_KILLED(IN_CHILD(setitimer(ITIMER_PROF, &soon, NULL); for (;;) __asm__ volatile("")), SIGPROF);
    CHECK_KILLED(IN_CHILD(setitimer(ITIMER_VIRTUAL, &soon, NULL); for (;;) __asm__ volatile("")), SIGVTALRM);
    CHECK_EXITS(IN_CHILD(setitimer(ITIMER_VIRTUAL, &soon, NULL), usleep(60000)), 0);
}

TEST(a_posix_timer_carries_its_value_and_counts_overruns) {
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGRTMIN, .sigev_value.sival_int = 42};
    struct itimerspec often = {{0, MILLISECOND}, {0, MILLISECOND}}, old;
    sigset_t *signals = block(SIGRTMIN);
    siginfo_t info;
    timer_t timer;
    CHECK_OK(timer_create(CLOCK_MONOTONIC, &event, &timer));
    CHECK_OK(timer_settime(timer, 0, &often, NULL));
    do {
        usleep(20000);
        CHECK_EQ(sigwaitinfo(signals, &info), SIGRTMIN);
    } while (info.si_overrun == 0);
    CHECK(info.si_code == SI_TIMER && info.si_value.sival_int == 42);
    CHECK_EQ(timer_getoverrun(timer), info.si_overrun);
    CHECK_OK(timer_settime(timer, 0, &(struct itimerspec){0}, &old));
    CHECK_EQ(nanos(old.it_interval), MILLISECOND);
    CHECK_OK(timer_delete(timer));
}

static int done[2];

static void report(union sigval value) { (void)!write(done[1], &value.sival_int, sizeof(int)); }

TEST(a_timer_can_wake_a_thread_and_a_past_time_expires_at_once) {
    struct sigevent event = {.sigev_notify = SIGEV_THREAD, .sigev_notify_function = report, .sigev_value.sival_int = 9};
    timer_t timer;
    int value;
    CHECK_OK(pipe(done));
    CHECK_OK(timer_create(CLOCK_REALTIME, &event, &timer));
    CHECK_OK(timer_settime(timer, TIMER_ABSTIME, &(struct itimerspec){.it_value = {1, 0}}, NULL));
    CHECK(read(done[0], &value, sizeof value) == sizeof value && value == 9);
}

static void *check_fresh_clock(void *used_before) {
    usleep(60000);
    CHECK_LT(now(CLOCK_THREAD_CPUTIME_ID), now(CLOCK_PROCESS_CPUTIME_ID) - *(long *)used_before + 1);
    return NULL;
}

TEST(a_new_thread_starts_with_no_time_used) {
    pthread_t thread;
    pthread_create(&thread, NULL, burn, NULL);
    pthread_join(thread, NULL);
    usleep(10000);
    pthread_create(&thread, NULL, check_fresh_clock, &(long){90 * MILLISECOND});
    pthread_join(thread, NULL);
}

TEST(two_timers_on_one_signal_do_not_merge) {
    sigset_t *signals = block(SIGUSR1);
    siginfo_t info;
    timer_t timer;
    for (int value = 1; value <= 2; value++) {
        CHECK_OK(timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_signo = SIGUSR1, .sigev_value.sival_int = value}, &timer));
        CHECK_OK(timer_settime(timer, 0, &(struct itimerspec){.it_value = {0, 1}}, NULL));
    }
    usleep(20000);
    int sum = 0;
    while (sum < 3) CHECK_OK(sigwaitinfo(signals, &info)), sum += info.si_value.sival_int;
    CHECK_EQ(sum, 3);
}
