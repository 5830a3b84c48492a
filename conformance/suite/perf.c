// Software counters: perf_event_open.
#include "check.h"

#include <linux/perf_event.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <time.h>

enum { MILLISECOND = 1000000 };

static struct perf_event_attr disabled_clock(void) {
    return (struct perf_event_attr){.type = PERF_TYPE_SOFTWARE,
                                    .size = sizeof(struct perf_event_attr),
                                    .config = PERF_COUNT_SW_TASK_CLOCK,
                                    .disabled = 1,
                                    .exclude_kernel = 1};
}

static long open_counter(struct perf_event_attr *attr, pid_t pid) {
    return syscall(SYS_perf_event_open, attr, pid, -1, -1, 0);
}

// Some distributions let only root count.
static int counter(struct perf_event_attr attr, pid_t pid) {
    long fd = open_counter(&attr, pid);
    if (fd < 0 && errno == EACCES) SKIP_UNLESS_ROOT();
    return CHECK_OK(fd);
}

static long count(int fd) {
    long value;
    CHECK_EQ(read(fd, &value, sizeof value), sizeof value);
    return value;
}

static long used(void) {
    struct timespec now;
    CHECK_OK(clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now));
    return now.tv_sec * 1000 * MILLISECOND + now.tv_nsec;
}

static void *work(void *unused) {
    for (long start = used(); used() - start < 60 * MILLISECOND;)
        for (volatile int i = 0; i < 100000; i++) {}
    return unused;
}

TEST(a_clock_counts_only_while_it_is_enabled_and_a_reset_keeps_its_times) {
    struct perf_event_attr attr = disabled_clock();
    attr.read_format = PERF_FORMAT_TOTAL_TIME_ENABLED | PERF_FORMAT_TOTAL_TIME_RUNNING | PERF_FORMAT_ID;
    int fd = counter(attr, 0);
    long first[4], later[4], id;
    work(NULL);
    CHECK_ERRNO(read(fd, first, sizeof first - 1), ENOSPC);
    CHECK_EQ(read(fd, first, sizeof first), sizeof first);
    CHECK_EQ(first[0] | first[1] | first[2], 0);
    CHECK_OK(ioctl(fd, PERF_EVENT_IOC_ID, &id));
    CHECK_EQ(first[3], id);
    CHECK_OK(ioctl(fd, PERF_EVENT_IOC_ENABLE, 0));
    work(NULL);
    CHECK_OK(ioctl(fd, PERF_EVENT_IOC_DISABLE, 0));
    CHECK_OK(read(fd, first, sizeof first));
    CHECK_GE(first[0], 30 * MILLISECOND);
    CHECK_EQ(first[1], first[2]);
    work(NULL);
    CHECK_OK(read(fd, later, sizeof later));
    CHECK_MEM(later, first, sizeof first);
    CHECK_OK(ioctl(fd, PERF_EVENT_IOC_RESET, 0));
    CHECK_OK(read(fd, later, sizeof later));
    CHECK_EQ(later[0], 0);
    CHECK_EQ(later[1], first[1]);
}

TEST(an_inherited_counter_adds_up_threads_and_children) {
    struct perf_event_attr attr = disabled_clock();
    attr.disabled = 0;
    int own = counter(attr, 0);
    attr.inherit = 1;
    int all = counter(attr, 0);
    pthread_t thread;
    CHECK_EXITS(IN_CHILD(work(NULL)), 0);
    CHECK_OK(pthread_create(&thread, NULL, work, NULL));
    CHECK_OK(pthread_join(thread, NULL));
    long mine = count(own);
    CHECK_GE(count(all) - mine, 80 * MILLISECOND);
}

TEST(a_counter_can_wait_for_another_process_to_run_a_program) {
    int go[2];
    CHECK_OK(pipe(go));
    struct perf_event_attr attr = disabled_clock();
    attr.enable_on_exec = 1;
    pid_t idle = IN_CHILD(CHECK_OK(read(go[0], &(char){0}, 1)), work(NULL));
    pid_t runner = IN_CHILD(CHECK_OK(read(go[0], &(char){0}, 1)), execlp("sh", "sh", "-c", ":", NULL));
    int never = counter(attr, idle), later = counter(attr, runner);
    CHECK_OK(write(go[1], "ab", 2));
    CHECK_EXITS(idle, 0);
    CHECK_EXITS(runner, 0);
    CHECK_EQ(count(never), 0);
    CHECK_GT(count(later), 0);
}

TEST(only_a_privileged_user_counts_what_happens_in_the_kernel) {
    SKIP_UNLESS_ROOT();
    struct perf_event_attr attr = {.type = PERF_TYPE_SOFTWARE, .config = PERF_COUNT_SW_CONTEXT_SWITCHES};
    int fd = counter(attr, 0);
    for (int i = 0; i < 3; i++) usleep(20000);
    CHECK_GE(count(fd), 1);
    become_ordinary_user();
    CHECK_ERRNO(open_counter(&attr, 0), EACCES);
}

TEST(a_bad_request_for_a_counter_is_refused) {
    struct perf_event_attr attr = disabled_clock();
    CHECK_OK(close(counter(attr, 0)));
    CHECK_ERRNO(open_counter(NULL, 0), EFAULT);
    CHECK_ERRNO(open_counter(&attr, -1), EINVAL);
    CHECK_ERRNO(open_counter(&attr, 0x7ffffff0), ESRCH);
    CHECK_ERRNO(syscall(SYS_perf_event_open, &attr, 0, -1, -1, 1 << 20), EINVAL);
    pid_t zombie = IN_CHILD(_exit(0));
    CHECK_OK(waitid(P_PID, zombie, &(siginfo_t){0}, WEXITED | WNOWAIT));
    CHECK_ERRNO(open_counter(&attr, zombie), ESRCH);
    attr.config = 1000;
    CHECK_ERRNO(open_counter(&attr, 0), ENOENT);
    attr.read_format = 1 << 20;
    CHECK_ERRNO(open_counter(&attr, 0), EINVAL);
    attr.size = 8;
    CHECK_ERRNO(open_counter(&attr, 0), E2BIG);
    CHECK_GE(attr.size, PERF_ATTR_SIZE_VER7);
}
