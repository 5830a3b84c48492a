// POSIX message queues.
#include "ipc.h"

#include <mqueue.h>
#include <semaphore.h>
#include <sys/epoll.h>
#include <sys/mount.h>
#include <sys/resource.h>

static mqd_t open_sized(const char *name, long count, long size) {
    return mq_open(name, O_RDWR | O_CREAT, 0666, &(struct mq_attr){.mq_maxmsg = count, .mq_msgsize = size});
}

static mqd_t new_queue(long count) {
    own_ipc_namespace();
    return CHECK_OK(open_sized("/q", count, 8));
}

static int post(mqd_t queue, const char *text, int priority) { return mq_send(queue, text, strlen(text), priority); }

static const char *fetch(mqd_t queue) {
    static char text[9];
    text[CHECK_OK(mq_receive(queue, text, 8, NULL))] = 0;
    return text;
}

TEST(the_most_urgent_message_comes_first) {
    mqd_t queue = new_queue(3);
    struct mq_attr was;
    char text[8];
    unsigned priority;
    CHECK_OK(post(queue, "low", 1) | post(queue, "high", 9) | post(queue, "next", 9));
    CHECK_EQ(events_of(queue) & (POLLIN | POLLOUT), POLLIN);
    CHECK_OK(mq_setattr(queue, &(struct mq_attr){.mq_flags = O_NONBLOCK}, &was));
    CHECK(was.mq_flags == 0 && was.mq_maxmsg == 3 && was.mq_msgsize == 8 && was.mq_curmsgs == 3);
    CHECK_ERRNO(post(queue, "full", 0), EAGAIN);
    CHECK_ERRNO(post(queue, "too long!", 0), EMSGSIZE);
    CHECK_ERRNO(post(queue, "", 32768), EINVAL);
    CHECK_ERRNO(mq_receive(queue, text, 7, NULL), EMSGSIZE);
    CHECK(mq_receive(queue, text, 8, &priority) == 4 && priority == 9 && text[0] == 'h');
    CHECK_STR(fetch(queue), "next");
    CHECK_STR(fetch(queue), "low");
    CHECK_ERRNO(mq_receive(queue, text, 8, NULL), EAGAIN);
}

TEST(names_sizes_and_access_are_checked) {
    mqd_t queue = new_queue(1);
    CHECK_EQ(fcntl(queue, F_GETFD), FD_CLOEXEC);
    CHECK_ERRNO(mq_open("/q", O_RDWR | O_CREAT | O_EXCL, 0600, NULL), EEXIST);
    CHECK_ERRNO(mq_open("/none", O_RDWR), ENOENT);
    CHECK_ERRNO(open_sized("/a/b", 1, 1), EACCES);
    CHECK_ERRNO(open_sized("/r", 0, 1), EINVAL);
    CHECK_ERRNO(open_sized("/r", 11, 1), EINVAL);
    CHECK_ERRNO(post(CHECK_OK(mq_open("/q", O_RDONLY)), "x", 0), EBADF);
    CHECK_ERRNO(post(new_pipe(0).out, "x", 0), EBADF);
    CHECK_OK(mq_unlink("/q"));
    CHECK_ERRNO(mq_unlink("/q"), ENOENT);
    CHECK_OK(post(queue, "still", 0));
    write_setting("/proc/sys/fs/mqueue/queues_max", "1");
    CHECK_ERRNO(open_sized("/r", 1, 1), ENOSPC);
    write_setting("/proc/sys/fs/mqueue/queues_max", "9");
    CHECK_OK(setrlimit(RLIMIT_MSGQUEUE, &(struct rlimit){0, 0}));
    CHECK_ERRNO(open_sized("/r", 1, 1), EMFILE);
}

TEST(both_ends_wait) {
    mqd_t queue = new_queue(1);
    char text[8];
    CHECK_ERRNO(mq_timedreceive(queue, text, 8, NULL, &(struct timespec){1, 0}), ETIMEDOUT);
    CHECK_ERRNO(mq_timedreceive(queue, text, 8, NULL, &(struct timespec){1, -1}), EINVAL);
    interrupt_next_wait(0);
    CHECK_ERRNO(mq_receive(queue, text, 8, NULL), EINTR);
    pid_t sender = WHEN_ASLEEP(post(queue, "a", 0), post(queue, "b", 0), CHECK_OK(post(queue, "c", 5)));
    CHECK_STR(fetch(queue), "a");
    CHECK_STR(fetch(queue), "b");
    CHECK_EXITS(sender, 0);
    struct epoll_event event = {EPOLLOUT};
    int epoll = CHECK_OK(epoll_create1(0));
    CHECK_OK(epoll_ctl(epoll, EPOLL_CTL_ADD, queue, &event));
    WHEN_ASLEEP(fetch(queue));
    CHECK_EQ(epoll_wait(epoll, &event, 1, -1), 1);
}

TEST(one_process_is_signalled_once_when_the_queue_fills) {
    mqd_t queue = new_queue(3);
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR2, .sigev_value.sival_int = 7};
    sigset_t set = block_signal(SIGUSR2);
    siginfo_t info;
    CHECK_OK(mq_notify(queue, &event));
    CHECK_EXITS(IN_CHILD(mq_notify(queue, NULL); CHECK_ERRNO(mq_notify(queue, &event), EBUSY)), 0);
    pid_t sender = IN_CHILD(post(queue, "a", 0));
    CHECK_EQ(sigwaitinfo(&set, &info), SIGUSR2);
    CHECK(info.si_code == SI_MESGQ && info.si_pid == sender && info.si_int == 7);
    CHECK_OK(mq_notify(queue, &event));
    CHECK_OK(post(queue, "b", 0));
    CHECK(!is_pending(SIGUSR2));
    close(dup(queue));
    CHECK_OK(mq_notify(queue, &event));
    event.sigev_signo = 65;
    CHECK_ERRNO(mq_notify(queue, &event), EINVAL);
}

static void release(union sigval value) { sem_post(value.sival_ptr); }

TEST(a_thread_is_started_when_the_queue_fills) {
    mqd_t queue = new_queue(1);
    sem_t done;
    sem_init(&done, 0, 0);
    struct sigevent event = {.sigev_notify = SIGEV_THREAD, .sigev_notify_function = release, .sigev_value.sival_ptr = &done};
    CHECK_OK(mq_notify(queue, &event));
    CHECK_OK(post(queue, "a", 0));
    CHECK_OK(sem_wait(&done));
}

TEST(queues_are_files_of_their_file_system) {
    mqd_t queue = new_queue(2);
    CHECK_OK(post(queue, "abc", 0));
    CHECK_OK(mkdir("queues", 0755));
    CHECK_OK(unshare(CLONE_NEWNS));
    CHECK_OK(mount("none", "queues", "mqueue", 0, NULL));
    CHECK_STR(text_of("queues/q"), "QSIZE:3          NOTIFY:0     SIGNO:0     NOTIFY_PID:0     \n");
    CHECK_OK(creat("queues/new", 0600));
    CHECK_OK(mq_unlink("/new"));
    CHECK_ERRNO(access("queues/new", F_OK), ENOENT);
    CHECK_OK(unlink("queues/q"));
    CHECK_ERRNO(mq_open("/q", O_RDWR), ENOENT);
}
