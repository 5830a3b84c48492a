// Pipes, FIFOs, splicing, and the devices that have no state.
#include "streams.h"

#include <sys/sysmacros.h>
#include <sys/uio.h>

static char big[MEGABYTE];

TEST(pipe_gives_its_data_and_then_eof) {
    struct pair ends = new_pipe(0);
    say(ends.out, "one"), say(ends.out, "two");
    CHECK_EQ(ask(ends.in, FIONREAD), 6);
    CHECK_EQ(events_of(ends.in), POLLIN);
    close(ends.out);
    CHECK_EQ(events_of(ends.in), POLLIN | POLLHUP);
    CHECK_STR(hear(ends.in), "onetwo");
    CHECK_EQ(events_of(ends.in), POLLHUP);
    CHECK_STR(hear(ends.in), "");
}

TEST(pipe_ends_have_their_flags_and_one_inode) {
    struct pair ends = new_pipe(O_CLOEXEC | O_NONBLOCK | O_DIRECT);
    CHECK_EQ(fcntl(ends.in, F_GETFL), O_RDONLY | O_NONBLOCK);
    CHECK_EQ(fcntl(ends.out, F_GETFL), O_WRONLY | O_NONBLOCK | O_DIRECT);
    CHECK_EQ(fcntl(ends.out, F_GETFD), FD_CLOEXEC);
    CHECK_EQ(status_in(ends.in).st_mode, S_IFIFO | 0600);
    CHECK_EQ(status_in(ends.in).st_ino, status_in(ends.out).st_ino);
    CHECK_ERRNO(read(ends.in, big, 1), EAGAIN);
    CHECK_ERRNO(read(ends.out, big, 1), EBADF);
    CHECK_ERRNO(lseek(ends.in, 0, SEEK_SET), ESPIPE);
}

TEST(a_failed_pipe_call_leaves_no_descriptor) {
    int lowest = CHECK_OK(dup(0)), fds[2];
    close(lowest);
    CHECK_ERRNO(pipe2(fds, O_APPEND), EINVAL);
    CHECK_ERRNO(syscall(SYS_pipe, edge_of_memory()), EFAULT);
    set_soft_limit(RLIMIT_NOFILE, lowest + 1);
    CHECK_ERRNO(pipe(fds), EMFILE);
    CHECK_EQ(dup(0), lowest);
}

TEST(write_without_a_reader_raises_sigpipe) {
    struct pair ends = new_pipe(0);
    close(ends.in);
    CHECK_EQ(events_of(ends.out), POLLOUT | POLLERR);
    CHECK_EQ(write(ends.out, "", 0), 0);
    CHECK_KILLED(IN_CHILD(say(ends.out, "x")), SIGPIPE);
    signal(SIGPIPE, SIG_IGN);
    CHECK_ERRNO(write(ends.out, "x", 1), EPIPE);
}

TEST(closing_the_reader_ends_a_waiting_write) {
    struct pair ends = new_pipe(0);
    WHEN_ASLEEP();
    close(ends.in);
    catch_signal(SIGPIPE, 0);
    CHECK_EQ(write(ends.out, big, sizeof big), 16 * PAGE);
    CHECK_EQ(signals_caught, 1);
}

TEST(a_small_write_to_a_pipe_is_all_or_nothing) {
    struct pair ends = new_pipe(O_NONBLOCK);
    CHECK_EQ(write(ends.out, big, 15 * PAGE), 15 * PAGE);
    CHECK_EQ(write(ends.out, big, 100), 100);
    CHECK_EQ(events_of(ends.out), 0);
    CHECK_ERRNO(write(ends.out, big, PAGE - 99), EAGAIN);
    CHECK_EQ(write(ends.out, big, PAGE - 100), PAGE - 100);
    CHECK_EQ(read(ends.in, big, PAGE), PAGE);
    CHECK_EQ(write(ends.out, big, 2 * PAGE), PAGE);
}

TEST(small_writes_from_many_processes_never_mix) {
    enum { WRITERS = 4, RECORDS = 200, SIZE = 3000 };
    struct pair ends = new_pipe(0);
    for (int writer = 1; writer <= WRITERS; writer++)
        IN_CHILD({
            struct iovec halves[] = {{memset(big, writer, SIZE), 1000}, {big, SIZE - 1000}};
            for (int i = 0; i < RECORDS; i++) CHECK_EQ(writev(ends.out, halves, 2), SIZE);
        });
    FILE *stream = fdopen(ends.in, "r");
    for (int i = 0; i < WRITERS * RECORDS; i++) {
        CHECK_EQ(fread(big, SIZE, 1, stream), 1);
        CHECK_MEM(big, big + 1, SIZE - 1);
    }
}

TEST(a_blocking_write_delivers_everything) {
    struct pair ends = new_pipe(0);
    pid_t writer = IN_CHILD(CHECK_EQ(write(ends.out, big, sizeof big), sizeof big));
    close(ends.out);
    CHECK_EQ(drain(ends.in), sizeof big);
    CHECK_EXITS(writer, 0);
}

TEST(a_signal_interrupts_a_pipe_read_and_cuts_a_write_short) {
    struct pair ends = new_pipe(0);
    interrupt_next_wait(0);
    CHECK_ERRNO(read(ends.in, big, 1), EINTR);
    interrupt_next_wait(SA_RESTART);
    CHECK_EQ(write(ends.out, big, sizeof big), 16 * PAGE);
}

TEST(a_pipe_read_into_bad_memory_loses_nothing) {
    struct pair ends = new_pipe(0);
    say(ends.out, "kept");
    CHECK_ERRNO(read(ends.in, edge_of_memory(), 4), EFAULT);
    CHECK_ERRNO(write(ends.out, edge_of_memory(), 4), EFAULT);
    CHECK_STR(hear(ends.in), "kept");
}

TEST(pipe_size_is_rounded_and_limited) {
    struct pair ends = new_pipe(0);
    CHECK_EQ(fcntl(ends.in, F_GETPIPE_SZ), 16 * PAGE);
    CHECK_EQ(fcntl(ends.in, F_SETPIPE_SZ, 0), PAGE);
    CHECK_EQ(fcntl(ends.out, F_SETPIPE_SZ, 2 * PAGE + 1), 4 * PAGE);
    CHECK_EQ(fill(ends.out), 4 * PAGE);
    CHECK_ERRNO(fcntl(ends.out, F_SETPIPE_SZ, PAGE), EBUSY);
    CHECK_ERRNO(fcntl(ends.out, F_SETPIPE_SZ, -1), EINVAL);
    become_ordinary_user();
    CHECK_ERRNO(fcntl(ends.out, F_SETPIPE_SZ, MEGABYTE + 1), EPERM);
    CHECK_ERRNO(fcntl(file_with("file", ""), F_GETPIPE_SZ), EBADF);
}

TEST(a_packet_pipe_keeps_writes_apart) {
    struct pair ends = new_pipe(O_DIRECT);
    say(ends.out, "first"), say(ends.out, "second");
    CHECK_EQ(write(ends.out, big, PAGE + 1), PAGE + 1);
    CHECK_STR(hear_up_to(ends.in, 2), "fi");
    CHECK_STR(hear(ends.in), "second");
    CHECK_EQ(read(ends.in, big, sizeof big), PAGE);
    CHECK_EQ(read(ends.in, big, sizeof big), 1);
}

TEST(a_pipe_opens_again_through_proc_without_waiting) {
    struct pair ends = new_pipe(0);
    close(ends.out);
    CHECK_EQ(events_of(CHECK_OK(open(proc_path(ends.in), O_RDONLY))), POLLHUP);
    say(CHECK_OK(open(proc_path(ends.in), O_WRONLY)), "again");
    CHECK_STR(hear(ends.in), "again");
}

TEST(opening_a_fifo_waits_for_the_other_side) {
    CHECK_OK(mkfifo("fifo", 0600));
    WHEN_ASLEEP(say(CHECK_OK(open("fifo", O_WRONLY)), "hello"));
    int reader = CHECK_OK(open("fifo", O_RDONLY));
    CHECK_EQ(drain(reader), 5);
    close(reader);
    interrupt_next_wait(0);
    CHECK_ERRNO(open("fifo", O_WRONLY), EINTR);
    CHECK_ERRNO(open("fifo", O_WRONLY | O_NONBLOCK), ENXIO);
}

TEST(a_fifo_hangs_up_only_after_a_writer_has_come_and_gone) {
    CHECK_OK(mkfifo("fifo", 0600));
    int reader = CHECK_OK(open("fifo", O_RDONLY | O_NONBLOCK));
    CHECK_EQ(events_of(reader), 0);
    CHECK_STR(hear(reader), "");
    close(CHECK_OK(open("fifo", O_WRONLY | O_NONBLOCK)));
    CHECK_EQ(events_of(reader), POLLHUP);
}

TEST(a_fifo_forgets_its_data_at_the_last_close) {
    CHECK_OK(mkfifo("fifo", 0600));
    int both = CHECK_OK(open("fifo", O_RDWR));
    say(both, "lost");
    close(both);
    CHECK_EQ(events_of(CHECK_OK(open("fifo", O_RDWR))), POLLOUT);
}

TEST(splice_moves_between_files_and_pipes) {
    struct pair first = new_pipe(0), second = new_pipe(0);
    int from = file_with("from", "0123456789"), to = file_with("to", "--");
    loff_t offset = 4;
    CHECK_EQ(splice(from, &offset, first.out, NULL, 3, 0), 3);
    CHECK_EQ(offset, 7);
    CHECK_EQ(splice(from, NULL, first.out, NULL, 2, 0), 2);
    CHECK_EQ(lseek(from, 0, SEEK_CUR), 2);
    CHECK_EQ(splice(first.in, NULL, second.out, NULL, 4, 0), 4);
    offset = 1;
    CHECK_EQ(splice(second.in, NULL, to, &offset, 100, 0), 4);
    CHECK_STR(text_in(to), "-4560");
    CHECK_STR(hear(first.in), "1");
    close(second.out);
    CHECK_EQ(splice(second.in, NULL, to, NULL, 100, 0), 0);
}

TEST(splice_refuses_what_it_cannot_do_and_keeps_the_data) {
    struct pair ends = new_pipe(0);
    int file = file_with("file", "text");
    loff_t offset = 0;
    CHECK_ERRNO(splice(ends.in, NULL, file, NULL, 1, SPLICE_F_NONBLOCK), EAGAIN);
    say(ends.out, "kept");
    CHECK_ERRNO(splice(file, NULL, file, NULL, 1, 0), EINVAL);
    CHECK_ERRNO(splice(ends.in, NULL, ends.out, NULL, 1, 0), EINVAL);
    CHECK_ERRNO(splice(ends.in, &offset, file, NULL, 1, 0), ESPIPE);
    CHECK_ERRNO(splice(ends.out, NULL, file, NULL, 1, 0), EBADF);
    CHECK_ERRNO(splice(ends.in, NULL, open("file", O_WRONLY | O_APPEND), NULL, 1, 0), EINVAL);
    CHECK_EQ(splice(ends.in, NULL, open("/dev/full", O_WRONLY), NULL, 1, 0), -1);
    CHECK_STR(hear(ends.in), "kept");
    fill(ends.out);
    CHECK_ERRNO(splice(file, NULL, ends.out, NULL, 1, SPLICE_F_NONBLOCK), EAGAIN);
    CHECK_EQ(lseek(file, 0, SEEK_CUR), 0);
}

TEST(tee_copies_what_vmsplice_puts_in) {
    struct pair first = new_pipe(0), second = new_pipe(0);
    CHECK_EQ(vmsplice(first.out, (struct iovec[]){{"ab", 2}, {"cd", 2}}, 2, 0), 4);
    CHECK_EQ(tee(first.in, second.out, 3, 0), 3);
    CHECK_STR(hear(second.in), "abc");
    CHECK_EQ(vmsplice(first.in, &(struct iovec){big, 10}, 1, 0), 4);
    CHECK_STR(big, "abcd");
    CHECK_ERRNO(tee(first.in, second.out, 1, SPLICE_F_NONBLOCK), EAGAIN);
    CHECK_ERRNO(tee(first.in, file_with("file", ""), 1, 0), EINVAL);
    CHECK_ERRNO(vmsplice(file_with("file", ""), &(struct iovec){big, 1}, 1, 0), EBADF);
}

TEST(null_zero_and_full_do_as_their_names_say) {
    int null = CHECK_OK(open("/dev/null", O_RDWR)), zero = CHECK_OK(open("/dev/zero", O_RDWR));
    int full = CHECK_OK(open("/dev/full", O_RDWR));
    CHECK_EQ(status_in(null).st_rdev, makedev(1, 3));
    CHECK_EQ(write(null, edge_of_memory(), 5), 5);
    CHECK_EQ(read(null, big, 1), 0);
    CHECK_EQ(read(zero, memset(big, 1, sizeof big), sizeof big), sizeof big);
    CHECK(!memchr(big, 1, sizeof big));
    CHECK_EQ(lseek(zero, 99, SEEK_SET), 0);
    CHECK_EQ(map_file(zero, PAGE, PROT_READ, MAP_PRIVATE)[1], 0);
    CHECK_ERRNO(mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, null, 0), ENODEV);
    CHECK_ERRNO(write(full, "x", 1), ENOSPC);
    CHECK_EQ(read(full, big, 3), 3);
    CHECK_ERRNO(ioctl(null, TCGETS, big), ENOTTY);
}

TEST(random_devices_do_not_repeat_themselves) {
    CHECK_EQ(read(CHECK_OK(open("/dev/random", O_RDONLY)), big, 32), 32);
    CHECK_EQ(read(CHECK_OK(open("/dev/urandom", O_RDONLY)), big + 32, 32), 32);
    CHECK_NE(memcmp(big, big + 32, 32), 0);
}
