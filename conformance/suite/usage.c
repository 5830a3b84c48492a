// What threads and processes have used, and what they ask of the scheduler.
#include "streams.h"

#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>
#include <sys/time.h>
#include <sys/timex.h>
#include <time.h>

static long milliseconds(clockid_t clock) {
    struct timespec time;
    CHECK_OK(clock_gettime(clock, &time));
    return time.tv_sec * 1000 + time.tv_nsec / 1000000;
}

static struct rusage usage_of(int who) {
    struct rusage usage;
    CHECK_OK(getrusage(who, &usage));
    return usage;
}

static void *spin(void *unused) {
    for (;;) continue;
    return NULL;
}

TEST(the_clock_of_a_thread_that_makes_no_calls_runs_for_others) {
    pthread_t thread;
    clockid_t clock;
    timer_t timer;
    sigset_t alarm = block_signal(SIGALRM);
    CHECK_EQ(pthread_create(&thread, NULL, spin, NULL), 0);
    CHECK_EQ(pthread_getcpuclockid(thread, &clock), 0);
    CHECK_EQ(clock_nanosleep(clock, TIMER_ABSTIME, &(struct timespec){0, 20000000}, NULL), 0);
    CHECK_GE(milliseconds(clock), 20);
    CHECK_OK(timer_create(clock, NULL, &timer));
    CHECK_OK(timer_settime(timer, 0, &(struct itimerspec){.it_value = {0, 20000000}}, NULL));
    CHECK_EQ(sigwaitinfo(&alarm, NULL), SIGALRM);
    CHECK_GE(milliseconds(clock), 40);
}

TEST(long_calls_count_as_system_time_and_sleeps_do_not) {
    static char block[4 << 20];
    memset(block, 1, sizeof block);
    while (usage_of(RUSAGE_SELF).ru_stime.tv_usec < 50000) CHECK_OK(getrandom(block, sizeof block, 0));
    long time = milliseconds(CLOCK_PROCESS_CPUTIME_ID), sleeps = usage_of(RUSAGE_SELF).ru_nvcsw;
    usleep(300000);
    CHECK_LT(milliseconds(CLOCK_PROCESS_CPUTIME_ID) - time, 200);
    CHECK_GT(usage_of(RUSAGE_SELF).ru_nvcsw, sleeps);
}

TEST(faults_and_the_peak_outlast_the_memory) {
    enum { SIZE = 32 << 20 };
    pid_t child = IN_CHILD({
        long faults = usage_of(RUSAGE_SELF).ru_minflt;
        char *memory = CHECK_OK(mmap(NULL, SIZE, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
        CHECK_OK(munmap(memset(memory, 1, SIZE), SIZE));
        CHECK_GT(usage_of(RUSAGE_SELF).ru_minflt, faults);
    });
    CHECK_EXITS(child, 0);
    CHECK_GT(usage_of(RUSAGE_CHILDREN).ru_maxrss, SIZE / 2048);
    CHECK_GT(usage_of(RUSAGE_CHILDREN).ru_minflt, 0);
}

TEST(scheduling_attributes_are_kept_and_checked) {
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice, priority;
        uint64_t reservation[3];
    } set = {sizeof set, SCHED_BATCH, 1, 19}, got;
    become_ordinary_user();
    CHECK_OK(syscall(SYS_sched_setattr, 0, &set, 0));
    CHECK_OK(syscall(SYS_sched_getattr, 0, &got, sizeof got, 0));
    CHECK(got.size == sizeof got && got.policy == SCHED_BATCH && got.flags == 1 && got.nice == 19);
    CHECK_EQ(getpriority(PRIO_PROCESS, 0), 19);
    CHECK_ERRNO(syscall(SYS_sched_getattr, 0, &got, 8, 0), EINVAL);
    CHECK_OK(setrlimit(RLIMIT_NICE, &(struct rlimit){0, 0}));
    set.nice = 0;
    CHECK_ERRNO(syscall(SYS_sched_setattr, 0, &set, 0), EPERM);
    set.policy = SCHED_DEADLINE;
    CHECK_ERRNO(syscall(SYS_sched_setattr, 0, &set, 0), EINVAL);
    set.size = 8;
    CHECK_ERRNO(syscall(SYS_sched_setattr, 0, &set, 0), E2BIG);
    CHECK_GE(set.size, sizeof set);
}

TEST(an_io_priority_is_kept_and_inherited) {
    enum { PROCESS = 1, REALTIME = 1 << 13, BEST_EFFORT = 2 << 13 };
    become_ordinary_user();
    CHECK_OK(syscall(SYS_ioprio_set, PROCESS, 0, BEST_EFFORT | 6));
    CHECK_EXITS(IN_CHILD(CHECK_EQ(syscall(SYS_ioprio_get, PROCESS, 0), BEST_EFFORT | 6)), 0);
    CHECK_ERRNO(syscall(SYS_ioprio_set, PROCESS, 0, REALTIME), EPERM);
    CHECK_ERRNO(syscall(SYS_ioprio_set, PROCESS, 0, 1), EINVAL);
    CHECK_ERRNO(syscall(SYS_ioprio_get, 0, 0), EINVAL);
}

TEST(an_ordinary_user_can_read_the_clock_state_but_not_set_it) {
    struct timex state = {0};
    become_ordinary_user();
    CHECK_OK(syscall(SYS_adjtimex, &state));
    CHECK(labs(state.time.tv_sec - time(NULL)) < 60 && state.tick > 0);
    CHECK_ERRNO(clock_adjtime(CLOCK_MONOTONIC, &state), EOPNOTSUPP);
    state.modes = ADJ_MAXERROR;
    CHECK_ERRNO(clock_adjtime(CLOCK_REALTIME, &state), EPERM);
    CHECK_ERRNO(syscall(SYS_settimeofday, &(struct timeval){-1, 0}, NULL), EINVAL);
    CHECK_ERRNO(syscall(SYS_settimeofday, NULL, NULL), EPERM);
    CHECK_ERRNO(syscall(SYS_clock_settime, CLOCK_MONOTONIC, &(struct timespec){1, 0}), EINVAL);
    CHECK_ERRNO(syscall(SYS_clock_settime, CLOCK_REALTIME, NULL), EFAULT);
}

TEST(proc_and_sys_agree_with_the_calls_on_the_size_of_the_machine) {
    struct sysinfo info;
    CHECK_OK(sysinfo(&info));
    CHECK_EQ(atol(strchr(text_of("/proc/meminfo"), ':') + 1), info.totalram * info.mem_unit / 1024);
    CHECK_LE(info.freeram, info.totalram);
    CHECK_LT(labs(atol(text_of("/proc/uptime")) - info.uptime), 60);
    CHECK_EQ(atoi(text_of("/sys/devices/system/cpu/cpu0/topology/thread_siblings_list")), 0);
}
