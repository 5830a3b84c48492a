// poll, select and epoll, and the files that exist to be waited for.
#include "streams.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/select.h>
#include <sys/signalfd.h>
#include <sys/timerfd.h>
#include <time.h>

static const struct timespec HOUR = {3600, 0}, MILLISECOND = {0, 1000000};

static int control(int epoll, int operation, int fd, uint32_t events) {
    return epoll_ctl(epoll, operation, fd, &(struct epoll_event){events, {.fd = fd}});
}

static int epoll_of(int fd, uint32_t events) {
    int epoll = CHECK_OK(epoll_create1(0));
    CHECK_OK(control(epoll, EPOLL_CTL_ADD, fd, events));
    return epoll;
}

// The next event, or one that is all zeros.
static struct epoll_event next_event(int epoll, int timeout) {
    struct epoll_event event = {0};
    CHECK_OK(epoll_wait(epoll, &event, 1, timeout));
    return event;
}

static uint32_t reported(int epoll) { return next_event(epoll, 0).events; }

static uint64_t take_count(int fd) {
    uint64_t count;
    CHECK_EQ(read(fd, &count, sizeof count), sizeof count);
    return count;
}

TEST(poll_answers_each_entry) {
    struct pair ends = new_pipe(0);
    int file = file_with("file", ""), path = CHECK_OK(open("file", O_PATH));
    struct pollfd entries[] = {{ends.in, POLLIN, -1}, {ends.out, POLLIN | POLLOUT}, {-5, POLLIN, -1},
                               {999, 0},              {file, POLLIN | POLLPRI},     {path, POLLIN}};
    CHECK_EQ(poll(entries, 6, -1), 4);
    short expected[] = {0, POLLOUT, 0, POLLNVAL, POLLIN, POLLNVAL};
    for (int i = 0; i < 6; i++) CHECK_EQ(entries[i].revents, expected[i]);
}

TEST(poll_waits_for_an_event_a_timeout_or_a_signal) {
    struct pair ends = new_pipe(0);
    struct pollfd entry = {ends.in, POLLIN};
    CHECK_EQ(poll(&entry, 1, 1), 0);
    CHECK_EQ(poll(NULL, 0, 1), 0);
    interrupt_next_wait(SA_RESTART);
    CHECK_ERRNO(poll(&entry, 1, -1), EINTR);
    WHEN_ASLEEP(say(ends.out, "x"));
    CHECK_EQ(poll(&entry, 1, -1), 1);
}

TEST(a_stop_does_not_end_poll_or_select) {
    struct pair ends = new_pipe(0);
    fd_set set = {0};
    FD_SET(ends.in, &set);
    pid_t children[] = {
        IN_CHILD(CHECK_EQ(poll(&(struct pollfd){ends.in, POLLIN}, 1, 3600000), 1)),
        IN_CHILD(CHECK_EQ(pselect(ends.in + 1, &set, NULL, NULL, &HOUR, NULL), 1)),
    };
    for (int i = 0; i < 2; i++) {
        await_sleep(children[i]);
        kill(children[i], SIGSTOP);
        CHECK_OK(waitpid(children[i], NULL, WUNTRACED));
        kill(children[i], SIGCONT);
        await_sleep(children[i]);
    }
    say(ends.out, "x");
    for (int i = 0; i < 2; i++) CHECK_EXITS(children[i], 0);
}

TEST(poll_and_select_refuse_bad_arguments) {
    sigset_t set = {0};
    fd_set closed = {0};
    FD_SET(60, &closed);
    CHECK_ERRNO(poll((void *)edge_of_memory(), 1, 0), EFAULT);
    CHECK_ERRNO(syscall(SYS_poll, NULL, -1, 0), EINVAL);
    CHECK_ERRNO(ppoll(NULL, 0, &(struct timespec){0, -1}, NULL), EINVAL);
    CHECK_ERRNO(syscall(SYS_ppoll, NULL, 0, NULL, &set, 4), EINVAL);
    CHECK_ERRNO(select(-1, NULL, NULL, NULL, NULL), EINVAL);
    CHECK_ERRNO(select(61, NULL, NULL, &closed, NULL), EBADF);
    CHECK_ERRNO(select(1, (void *)edge_of_memory(), NULL, NULL, NULL), EFAULT);
    CHECK_ERRNO(syscall(SYS_select, 0, NULL, NULL, NULL, &(struct timeval){-1, 0}), EINVAL);
}

TEST(a_wait_takes_a_pending_signal_under_its_own_mask) {
    sigset_t none = {0};
    struct epoll_event event;
    catch_signal(SIGUSR1, SA_RESTART);
    block_signal(SIGUSR1);
    raise(SIGUSR1);
    CHECK_ERRNO(ppoll(NULL, 0, &(struct timespec){0}, &none), EINTR);
    raise(SIGUSR1);
    CHECK_ERRNO(pselect(0, NULL, NULL, NULL, NULL, &none), EINTR);
    raise(SIGUSR1);
    CHECK_ERRNO(epoll_pwait(epoll_create(1), &event, 1, -1, &none), EINTR);
    raise(SIGUSR1);
    CHECK_EQ(ppoll(&(struct pollfd){new_pipe(0).out, POLLOUT}, 1, NULL, &none), 1);
    CHECK_EQ(signals_caught, 3);
    CHECK(is_pending(SIGUSR1));
}

TEST(select_counts_each_set_and_clears_the_rest) {
    struct pair idle = new_pipe(0), ended = new_pipe(0);
    int file = file_with("file", "");
    close(ended.out);
    fd_set sets[3] = {0};
    for (int i = 0; i < 3; i++)
        FD_SET(idle.in, &sets[i]), FD_SET(ended.in, &sets[i]), FD_SET(file, &sets[i]);
    CHECK_EQ(select(FD_SETSIZE, &sets[0], &sets[1], &sets[2], NULL), 3);
    CHECK_EQ(sets[0].fds_bits[0], 1 << ended.in | 1 << file);
    CHECK_EQ(sets[1].fds_bits[0], 1 << file);
    CHECK_EQ(sets[2].fds_bits[0], 0);
}

TEST(select_leaves_the_remaining_time) {
    struct pair ends = new_pipe(0);
    fd_set set = {0};
    FD_SET(ends.in, &set);
    struct timeval left = {0, 1000};
    CHECK_EQ(syscall(SYS_select, ends.in + 1, &set, NULL, NULL, &left), 0);
    CHECK(!timerisset(&left) && !FD_ISSET(ends.in, &set));
    left = (struct timeval){0, 3600000000};
    interrupt_next_wait(0);
    CHECK_ERRNO(syscall(SYS_select, 0, NULL, NULL, NULL, &left), EINTR);
    CHECK(left.tv_sec > 3000 && left.tv_sec < 3600);
}

TEST(epoll_reports_a_level_for_as_long_as_it_lasts) {
    struct pair ends = new_pipe(0);
    int epoll = epoll_of(ends.in, EPOLLIN);
    CHECK_EQ(next_event(epoll, 1).events, 0);
    WHEN_ASLEEP(say(ends.out, "x"));
    CHECK_EQ(next_event(epoll, -1).data.fd, ends.in);
    CHECK_EQ(reported(epoll), EPOLLIN);
    hear(ends.in);
    CHECK_EQ(reported(epoll), 0);
    close(ends.out);
    CHECK_EQ(next_event(epoll, -1).events, EPOLLHUP);
}

TEST(epoll_reports_an_edge_once_for_each_write) {
    struct pair ends = new_pipe(0);
    say(ends.out, "before");
    int epoll = epoll_of(ends.in, EPOLLIN | EPOLLET);
    CHECK_EQ(reported(epoll), EPOLLIN);
    hear_up_to(ends.in, 1);
    CHECK_EQ(reported(epoll), 0);
    say(ends.out, "x");
    CHECK_ERRNO(epoll_wait(epoll, (void *)edge_of_memory(), 1, 0), EFAULT);
    CHECK_EQ(reported(epoll), EPOLLIN);
    CHECK_EQ(reported(epoll), 0);
}

TEST(epoll_oneshot_is_silent_until_it_is_modified) {
    struct pair ends = new_pipe(0);
    int epoll = epoll_of(ends.in, EPOLLIN | EPOLLONESHOT);
    say(ends.out, "x");
    CHECK_EQ(reported(epoll), EPOLLIN);
    close(ends.out);
    CHECK_EQ(reported(epoll), 0);
    CHECK_OK(control(epoll, EPOLL_CTL_MOD, ends.in, EPOLLIN));
    CHECK_EQ(reported(epoll), EPOLLIN | EPOLLHUP);
    CHECK_OK(epoll_ctl(epoll, EPOLL_CTL_DEL, ends.in, NULL));
    CHECK_EQ(reported(epoll), 0);
}

TEST(epoll_takes_turns_among_ready_files) {
    int epoll = CHECK_OK(epoll_create1(0)), fds[3];
    for (int i = 0; i < 3; i++) CHECK_OK(control(epoll, EPOLL_CTL_ADD, fds[i] = eventfd(1, 0), EPOLLIN));
    for (int i = 0; i < 6; i++) CHECK_EQ(next_event(epoll, 0).data.fd, fds[i % 3]);
    struct epoll_event events[8];
    CHECK_EQ(syscall(SYS_epoll_pwait2, epoll, events, 8, &HOUR, NULL, 0), 3);
}

TEST(epoll_forgets_a_file_at_its_last_close) {
    int fd = CHECK_OK(eventfd(1, 0)), copy = dup(fd), epoll = epoll_of(fd, EPOLLIN);
    close(fd);
    CHECK_EQ(next_event(epoll, 0).data.fd, fd);
    CHECK_EQ(eventfd(0, 0), fd);
    CHECK_ERRNO(control(epoll, EPOLL_CTL_DEL, fd, 0), ENOENT);
    CHECK_OK(control(epoll, EPOLL_CTL_ADD, fd, EPOLLIN));
    close(copy);
    CHECK_EQ(reported(epoll), 0);
}

TEST(epoll_refuses_bad_requests) {
    int fd = CHECK_OK(eventfd(0, 0)), epoll = epoll_of(fd, EPOLLIN);
    struct epoll_event event;
    CHECK_ERRNO(epoll_create(0), EINVAL);
    CHECK_ERRNO(epoll_create1(O_NONBLOCK), EINVAL);
    CHECK_ERRNO(control(epoll, EPOLL_CTL_ADD, fd, 0), EEXIST);
    CHECK_ERRNO(control(epoll, EPOLL_CTL_MOD, dup(fd), 0), ENOENT);
    CHECK_ERRNO(control(epoll, EPOLL_CTL_ADD, epoll, 0), EINVAL);
    CHECK_ERRNO(control(epoll, EPOLL_CTL_ADD, file_with("file", ""), 0), EPERM);
    CHECK_ERRNO(control(epoll, EPOLL_CTL_ADD, open("/dev/null", O_RDONLY), 0), EPERM);
    CHECK_ERRNO(control(epoll, EPOLL_CTL_ADD, 999, 0), EBADF);
    CHECK_ERRNO(control(epoll, 99, fd, 0), EINVAL);
    CHECK_ERRNO(control(fd, EPOLL_CTL_ADD, epoll, 0), EINVAL);
    CHECK_ERRNO(syscall(SYS_epoll_ctl, epoll, EPOLL_CTL_MOD, fd, NULL), EFAULT);
    CHECK_ERRNO(syscall(SYS_epoll_wait, epoll, &event, 0, 0), EINVAL);
    CHECK_ERRNO(epoll_wait(fd, &event, 1, 0), EINVAL);
    CHECK_ERRNO(read(epoll, &event, 8), EINVAL);
}

TEST(an_exclusive_epoll_watch_cannot_be_changed) {
    int fd = CHECK_OK(eventfd(1, 0)), epoll = epoll_of(fd, EPOLLIN | EPOLLEXCLUSIVE);
    CHECK_EQ(reported(epoll), EPOLLIN);
    CHECK_ERRNO(control(epoll, EPOLL_CTL_MOD, fd, EPOLLIN), EINVAL);
    CHECK_ERRNO(control(epoll, EPOLL_CTL_ADD, dup(fd), EPOLLEXCLUSIVE | EPOLLONESHOT), EINVAL);
    CHECK_ERRNO(control(epoll, EPOLL_CTL_ADD, epoll_create(1), EPOLLEXCLUSIVE), EINVAL);
}

TEST(epoll_nests_five_deep_and_never_in_a_loop) {
    int fd = CHECK_OK(eventfd(0, 0)), inner = epoll_of(fd, EPOLLIN), outer = epoll_of(inner, EPOLLIN);
    CHECK_ERRNO(control(inner, EPOLL_CTL_ADD, outer, EPOLLIN), ELOOP);
    for (int depth = 3; depth <= 5; depth++) outer = epoll_of(outer, EPOLLIN);
    CHECK_ERRNO(control(epoll_create(1), EPOLL_CTL_ADD, outer, EPOLLIN), ELOOP);
    WHEN_ASLEEP(eventfd_write(fd, 1));
    CHECK_EQ(await_events(outer, POLLIN), POLLIN);
    take_count(fd);
    CHECK_EQ(events_of(outer), 0);
}

TEST(eventfd_adds_up_writes_to_a_limit) {
    int fd = CHECK_OK(eventfd(3, EFD_NONBLOCK));
    uint64_t count;
    CHECK_OK(eventfd_write(fd, 4));
    CHECK_ERRNO(read(fd, &count, 7), EINVAL);
    CHECK_EQ(take_count(fd), 7);
    CHECK_ERRNO(eventfd_read(fd, &count), EAGAIN);
    CHECK_ERRNO(eventfd_write(fd, UINT64_MAX), EINVAL);
    CHECK_OK(eventfd_write(fd, UINT64_MAX - 1));
    CHECK_EQ(events_of(fd), POLLIN);
    CHECK_ERRNO(eventfd_write(fd, 1), EAGAIN);
    CHECK_ERRNO(eventfd(0, O_APPEND), EINVAL);
}

TEST(a_semaphore_eventfd_counts_down_by_one) {
    int fd = CHECK_OK(eventfd(0, EFD_SEMAPHORE));
    WHEN_ASLEEP(eventfd_write(fd, 2));
    CHECK_EQ(take_count(fd), 1);
    CHECK_EQ(take_count(fd), 1);
    CHECK_EQ(events_of(fd), POLLOUT);
    CHECK_STR(target_of(proc_path(fd)), "anon_inode:[eventfd]");
}

TEST(timerfd_expires_once_or_again_and_again) {
    int fd = CHECK_OK(timerfd_create(CLOCK_MONOTONIC, 0)), epoll = epoll_of(fd, EPOLLIN | EPOLLET);
    struct itimerspec left;
    CHECK_OK(timerfd_settime(fd, 0, &(struct itimerspec){.it_value = MILLISECOND}, NULL));
    CHECK_EQ(take_count(fd), 1);
    CHECK_OK(timerfd_settime(fd, 0, &(struct itimerspec){MILLISECOND, MILLISECOND}, &left));
    CHECK_EQ(left.it_value.tv_sec + left.it_value.tv_nsec, 0);
    for (int i = 0; i < 3; i++) {
        CHECK_EQ(next_event(epoll, -1).events, EPOLLIN);
        CHECK_GE(take_count(fd), 1);
    }
    await_events(fd, POLLIN);
    CHECK_OK(timerfd_settime(fd, 0, &(struct itimerspec){0}, NULL));
    CHECK_EQ(events_of(fd), 0);
}

TEST(timerfd_counts_the_expiries_since_a_time_in_the_past) {
    int fd = CHECK_OK(timerfd_create(CLOCK_REALTIME, 0));
    struct itimerspec setting = {HOUR, {time(NULL) - 9000, 0}};
    CHECK_OK(timerfd_settime(fd, TFD_TIMER_ABSTIME, &setting, NULL));
    CHECK_EQ(take_count(fd), 3);
    CHECK_OK(timerfd_gettime(fd, &setting));
    CHECK(setting.it_value.tv_sec > 1700 && setting.it_value.tv_sec <= 1800);
    CHECK_EQ(setting.it_interval.tv_sec, 3600);
}

TEST(timerfd_refuses_bad_arguments) {
    int fd = CHECK_OK(timerfd_create(CLOCK_BOOTTIME, TFD_NONBLOCK));
    struct itimerspec setting = {{LONG_MAX, 0}, {LONG_MAX, 0}};
    CHECK_OK(timerfd_settime(fd, 0, &setting, NULL));
    CHECK_ERRNO(read(fd, &setting, 8), EAGAIN);
    CHECK_ERRNO(timerfd_create(CLOCK_PROCESS_CPUTIME_ID, 0), EINVAL);
    CHECK_ERRNO(timerfd_settime(fd, 4, &setting, NULL), EINVAL);
    CHECK_ERRNO(timerfd_settime(fd, 0, &(struct itimerspec){.it_value = {0, -1}}, NULL), EINVAL);
    CHECK_ERRNO(timerfd_gettime(eventfd(0, 0), &setting), EINVAL);
}

TEST(signalfd_gives_queued_signals_with_their_senders) {
    sigset_t set = block_signal(SIGRTMIN);
    int fd = CHECK_OK(signalfd(-1, &set, SFD_NONBLOCK));
    struct signalfd_siginfo records[3];
    CHECK_ERRNO(read(fd, records, sizeof records), EAGAIN);
    for (int i = 1; i <= 2; i++) CHECK_OK(sigqueue(getpid(), SIGRTMIN, (union sigval){i}));
    CHECK_ERRNO(read(fd, records, 127), EINVAL);
    CHECK_EQ(read(fd, records, sizeof records), 256);
    CHECK_EQ(records[1].ssi_int, 2);
    CHECK_EQ(records[1].ssi_code, SI_QUEUE);
    CHECK_EQ(records[1].ssi_pid, getpid());
    CHECK(!is_pending(SIGRTMIN));
}

TEST(signalfd_wakes_epoll_for_the_signals_that_it_is_set_to) {
    sigset_t other = block_signal(SIGUSR1), set = block_signal(SIGCHLD);
    int fd = CHECK_OK(signalfd(-1, &other, 0)), epoll = epoll_of(fd, EPOLLIN);
    CHECK_EQ(signalfd(fd, &set, 0), fd);
    raise(SIGUSR1);
    pid_t child = WHEN_ASLEEP(_exit(7));
    CHECK_EQ(next_event(epoll, -1).events, EPOLLIN);
    struct signalfd_siginfo record;
    CHECK_EQ(read(fd, &record, sizeof record), sizeof record);
    CHECK(record.ssi_pid == child && record.ssi_code == CLD_EXITED && record.ssi_status == 7);
    CHECK_ERRNO(signalfd(epoll, &set, 0), EINVAL);
}
