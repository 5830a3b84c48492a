// Asynchronous I/O.
#include "streams.h"

#include <linux/aio_abi.h>
#include <sys/eventfd.h>
#include <sys/uio.h>

struct ring {
    unsigned id, slots, head, tail, magic, compatible, incompatible, header_size;
    struct io_event events[];
};

static aio_context_t context;

static void set_up(unsigned capacity) { CHECK_OK(syscall(SYS_io_setup, capacity, &context)); }

static long submit(struct iocb *request) { return syscall(SYS_io_submit, context, 1, &request); }

static struct io_event next_event(void) {
    struct io_event event;
    CHECK_EQ(syscall(SYS_io_getevents, context, 1, 1, &event, NULL), 1);
    return event;
}

static struct iocb request_for(int operation, int fd, const void *buffer, size_t size) {
    return (struct iocb){.aio_lio_opcode = operation, .aio_fildes = fd,
                         .aio_buf = (uintptr_t)buffer, .aio_nbytes = size};
}

TEST(io_setup_checks_its_arguments) {
    CHECK_ERRNO(syscall(SYS_io_setup, 0, &context), EINVAL);
    CHECK_ERRNO(syscall(SYS_io_setup, 1, NULL), EFAULT);
    set_up(1);
    CHECK_ERRNO(syscall(SYS_io_setup, 1, &context), EINVAL);
    CHECK_EXITS(IN_CHILD(CHECK_ERRNO(syscall(SYS_io_destroy, context), EINVAL)), 0);
    CHECK_OK(syscall(SYS_io_destroy, context));
    CHECK_ERRNO(syscall(SYS_io_destroy, context), EINVAL);
}

TEST(requests_read_write_and_sync) {
    char text[8] = "";
    struct iovec parts[] = {{text, 2}, {text + 2, 5}};
    int fd = file_with("file", "..");
    set_up(4);
    struct iocb writing = request_for(IOCB_CMD_PWRITE, fd, "abc", 3);
    writing.aio_offset = 1, writing.aio_data = 7;
    CHECK_EQ(submit(&writing), 1);
    struct io_event event = next_event();
    CHECK(event.data == 7 && event.obj == (uintptr_t)&writing && event.res == 3);
    struct iocb reading = request_for(IOCB_CMD_PREADV, fd, parts, 2);
    CHECK_EQ(submit(&reading), 1);
    CHECK_EQ(next_event().res, 4);
    CHECK_STR(text, ".abc");
    struct iocb syncing = request_for(IOCB_CMD_FSYNC, fd, NULL, 0);
    CHECK_EQ(submit(&syncing), 1);
    CHECK_EQ(next_event().res, 0);
}

TEST(a_bad_request_fails_at_submission_or_at_completion) {
    int fd = file_with("file", "text");
    set_up(4);
    struct iocb faulting = request_for(IOCB_CMD_PREAD, fd, edge_of_memory(), 1);
    struct iocb closed = request_for(IOCB_CMD_PREAD, -1, NULL, 0), unknown = request_for(99, fd, 0, 0);
    CHECK_ERRNO(submit(&closed), EBADF);
    CHECK_ERRNO(submit(&unknown), EINVAL);
    CHECK_ERRNO(submit(NULL), EFAULT);
    CHECK_EQ(syscall(SYS_io_submit, context, 2, (struct iocb *[]){&faulting, &closed}), 1);
    CHECK_EQ(next_event().res, -EFAULT);
}

TEST(completions_can_be_taken_straight_from_the_ring) {
    set_up(1);
    volatile struct ring *ring = (void *)context;
    struct iocb writing = request_for(IOCB_CMD_PWRITE, file_with("file", ""), "abc", 3);
    CHECK_EQ(ring->magic, 0xa10a10a1);
    while (submit(&writing) == 1) CHECK_EQ(ring->events[ring->head].res, 3);
    CHECK_EQ(errno, EAGAIN);
    ring->head = ring->tail;
    CHECK_EQ(submit(&writing), 1);
    CHECK_EQ(next_event().res, 3);
    CHECK_EQ(ring->head, ring->tail);
}

TEST(a_poll_completes_later_and_counts_in_an_eventfd) {
    int fds[2], counter = CHECK_OK(eventfd(0, 0));
    eventfd_t count;
    CHECK_OK(pipe(fds));
    set_up(4);
    struct iocb polling = request_for(IOCB_CMD_POLL, fds[0], (void *)POLLIN, 0);
    polling.aio_flags = IOCB_FLAG_RESFD, polling.aio_resfd = fds[1];
    CHECK_ERRNO(submit(&polling), EINVAL);
    polling.aio_resfd = counter;
    CHECK_EQ(submit(&polling), 1);
    CHECK(!(events_after(counter, POLLIN, 0) & POLLIN));
    say(fds[1], "x");
    CHECK_OK(eventfd_read(counter, &count));
    CHECK(next_event().res & POLLIN);
    hear(fds[0]);
    CHECK_EQ(submit(&polling), 1);
    close(fds[1]);
    CHECK(next_event().res & POLLHUP);
}

TEST(a_cancelled_poll_completes_with_no_events) {
    struct io_event event;
    set_up(4);
    struct iocb polling = request_for(IOCB_CMD_POLL, eventfd(0, 0), (void *)POLLIN, 0);
    CHECK_EQ(submit(&polling), 1);
    CHECK_ERRNO(syscall(SYS_io_cancel, context, &polling, &event), EINPROGRESS);
    CHECK_EQ(next_event().res, 0);
    CHECK_ERRNO(syscall(SYS_io_cancel, context, &polling, &event), EINVAL);
}

TEST(waiting_ends_at_the_timeout_or_at_a_signal) {
    struct io_event event;
    sigset_t none;
    sigemptyset(&none);
    set_up(1);
    CHECK_ERRNO(syscall(SYS_io_getevents, context, 2, 1, &event, NULL), EINVAL);
    CHECK_EQ(syscall(SYS_io_getevents, context, 1, 1, &event, &(struct timespec){0, 1000}), 0);
    catch_signal(SIGUSR1, SA_RESTART);
    block_signal(SIGUSR1);
    raise(SIGUSR1);
    uintptr_t mask[] = {(uintptr_t)&none, 8};
    CHECK_ERRNO(syscall(SYS_io_pgetevents, context, 1, 1, &event, NULL, mask), EINTR);
    CHECK_EQ(signals_caught, 1);
}
