// Reading, writing, resizing, copying and mapping regular files.
#include "files.h"

#include <sys/ioctl.h>
#include <sys/sendfile.h>
#include <sys/time.h>
#include <sys/uio.h>

TEST(position_is_shared_by_duplicates_only) {
    char byte;
    int fd = file_with("file", "abc"), other = CHECK_OK(open("file", O_RDONLY));
    CHECK_EQ(read(dup(fd), &byte, 1), 1);
    CHECK_EXITS(IN_CHILD(CHECK_EQ(read(fd, &byte, 1), 1)), 0);
    CHECK_EQ(pread(fd, &byte, 1, 0), 1);
    CHECK_EQ(lseek(fd, 0, SEEK_CUR), 2);
    CHECK_EQ(lseek(other, 0, SEEK_CUR), 0);
    int left;
    CHECK_OK(ioctl(fd, FIONREAD, &left));
    CHECK_EQ(left, 1);
}

TEST(access_mode_is_enforced) {
    char byte;
    put("file", "x");
    int reader = CHECK_OK(open("file", O_RDONLY)), writer = CHECK_OK(open("file", O_WRONLY));
    CHECK_ERRNO(write(reader, "", 0), EBADF);
    CHECK_ERRNO(read(writer, &byte, 1), EBADF);
    CHECK_ERRNO(ftruncate(reader, 0), EINVAL);
    CHECK_ERRNO(fallocate(reader, 0, 0, 1), EBADF);
    CHECK_ERRNO(mmap(NULL, PAGE, PROT_WRITE, MAP_SHARED, reader, 0), EACCES);
    CHECK_ERRNO(mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, writer, 0), EACCES);
    CHECK_ERRNO(mprotect(map_file(reader, PAGE, PROT_READ, MAP_SHARED), PAGE, PROT_WRITE), EACCES);
}

TEST(seeking_checks_its_result) {
    int fd = file_with("file", "abcdef"), pipes[2];
    CHECK_EQ(lseek(fd, -2, SEEK_END), 4);
    CHECK_ERRNO(lseek(fd, -5, SEEK_CUR), EINVAL);
    CHECK_ERRNO(lseek(fd, 0, 17), EINVAL);
    CHECK_EQ(lseek(fd, 1, SEEK_DATA), 1);
    CHECK_EQ(lseek(fd, 1, SEEK_HOLE), 6);
    CHECK_ERRNO(lseek(fd, 6, SEEK_DATA), ENXIO);
    CHECK_ERRNO(pread(fd, pipes, 1, -1), EINVAL);
    CHECK_ERRNO(pwrite(fd, "ab", 2, INT64_MAX), EINVAL);
    CHECK_OK(pipe(pipes));
    CHECK_ERRNO(lseek(pipes[0], 0, SEEK_CUR), ESPIPE);
    CHECK_ERRNO(pwrite(pipes[1], "x", 1, 0), ESPIPE);
}

TEST(gaps_read_as_zeros) {
    char buffer[8];
    int fd = file_with("file", "abcdef");
    CHECK_OK(ftruncate(fd, 2));
    CHECK_OK(truncate("file", 4));
    CHECK_EQ(pwrite(fd, "z", 1, 6), 1);
    CHECK_EQ(read(fd, buffer, sizeof buffer), 7);
    CHECK_MEM(buffer, "ab\0\0\0\0z", 7);
}

TEST(sparse_file_takes_little_room) {
    const off_t far = 5LL << 30;
    int fd = file_with("file", "start");
    CHECK_EQ(pwrite(fd, "end", 3, far), 3);
    CHECK_EQ(status_of("file").st_size, far + 3);
    CHECK_LT(status_of("file").st_blocks, MEGABYTE / 512 * 8);
    CHECK_STR(text_in(fd), "start");
    CHECK_GT(lseek(fd, 4 * MEGABYTE, SEEK_DATA), far / 2);
}

TEST(large_transfer_is_whole) {
    enum { SIZE = 3 * MEGABYTE + 17 };
    char *out = malloc(SIZE), *in = malloc(SIZE + 1);
    for (int i = 0; i < SIZE; i++) out[i] = i % 251;
    int fd = file_with("file", "");
    CHECK_EQ(write(fd, out, SIZE), SIZE);
    CHECK_EQ(pread(fd, in, SIZE + 1, 0), SIZE);
    CHECK_MEM(in, out, SIZE);
    put("file", "small again");
    CHECK_STR(text_in(fd), "small again");
}

TEST(append_always_goes_to_the_end) {
    put("file", "a");
    int fd = CHECK_OK(open("file", O_RDWR | O_APPEND));
    CHECK_EQ(write(fd, "b", 1), 1);
    CHECK_EQ(pwrite(fd, "c", 1, 0), 1);
    CHECK_EQ(lseek(fd, 0, SEEK_CUR), 2);
    CHECK_OK(fcntl(fd, F_SETFL, 0));
    CHECK_EQ(pwrite(fd, "A", 1, 0), 1);
    CHECK_EQ(pwritev2(fd, &(struct iovec){"d", 1}, 1, 0, RWF_APPEND), 1);
    CHECK_STR(text_in(fd), "Abcd");
}

static void append_many(void) {
    int fd = CHECK_OK(open("file", O_WRONLY | O_APPEND | O_CREAT, 0644));
    for (int i = 0; i < 500; i++) CHECK_EQ(write(fd, "line\n", 5), 5);
}

TEST(racing_appends_lose_nothing) {
    pid_t child = IN_CHILD(append_many());
    append_many();
    CHECK_EXITS(child, 0);
    CHECK_EQ(status_of("file").st_size, 5000);
}

TEST(vectors_are_filled_in_order) {
    char first[3] = "", second[8] = "";
    int fd = file_with("file", "");
    CHECK_EQ(writev(fd, (struct iovec[]){{"ab", 2}, {NULL, 0}, {"cde", 3}}, 3), 5);
    CHECK_EQ(preadv(fd, (struct iovec[]){{first, 2}, {second, 7}}, 2, 1), 4);
    CHECK_STR(first, "bc");
    CHECK_STR(second, "de");
    CHECK_EQ(readv(fd, NULL, 0), 0);
    CHECK_ERRNO(syscall(SYS_readv, fd, first, IOV_MAX + 1), EINVAL);
    CHECK_ERRNO(readv(fd, &(struct iovec){first, -1}, 1), EINVAL);
    CHECK_ERRNO(preadv2(fd, &(struct iovec){first, 1}, 1, 0, 1 << 30), EOPNOTSUPP);
}

TEST(bad_memory_cuts_a_transfer_short) {
    char *edge = edge_of_memory();
    int fd = file_with("file", "abcdef");
    CHECK_ERRNO(read(fd, edge, 4), EFAULT);
    CHECK_EQ(read(fd, edge - 2, 4), 2);
    CHECK_EQ(lseek(fd, 0, SEEK_CUR), 2);
    CHECK_EQ(pread(fd, edge, 4, 6), 0);
    CHECK_ERRNO(write(fd, edge, 4), EFAULT);
    CHECK_EQ(pwrite(fd, edge - PAGE, 2 * PAGE, 0), PAGE);
}

TEST(size_limit_shortens_a_write_and_then_signals) {
    int fd = file_with("file", "");
    set_soft_limit(RLIMIT_FSIZE, 4);
    CHECK_EQ(write(fd, "abcdef", 6), 4);
    set_soft_limit(RLIMIT_CORE, 0);
    CHECK_KILLED(IN_CHILD((void)!write(fd, "x", 1)), SIGXFSZ);
    signal(SIGXFSZ, SIG_IGN);
    CHECK_ERRNO(write(fd, "x", 1), EFBIG);
    CHECK_ERRNO(ftruncate(fd, 5), EFBIG);
}

TEST(fallocate_extends_and_punches) {
    char buffer[6];
    int fd = file_with("file", "abcdef");
    CHECK_OK(fallocate(fd, FALLOC_FL_KEEP_SIZE, 0, 2 * PAGE));
    CHECK_EQ(status_in(fd).st_size, 6);
    CHECK_OK(fallocate(fd, 0, PAGE, 1));
    CHECK_EQ(status_in(fd).st_size, PAGE + 1);
    CHECK_OK(fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 1, 3));
    CHECK_EQ(read(fd, buffer, 6), 6);
    CHECK_MEM(buffer, "a\0\0\0ef", 6);
    CHECK_ERRNO(fallocate(fd, FALLOC_FL_PUNCH_HOLE, 0, 1), EOPNOTSUPP);
    CHECK_ERRNO(fallocate(fd, 0, 0, 0), EINVAL);
    CHECK_ERRNO(fallocate(fd, 0, INT64_MAX, 2), EFBIG);
}

TEST(shared_mapping_is_coherent_with_read_and_write) {
    int fd = file_with("file", "abc"), reader = CHECK_OK(open("file", O_RDONLY));
    char *seen = map_file(reader, PAGE, PROT_READ, MAP_SHARED);
    char *shared = map_file(fd, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED);
    char *private = map_file(reader, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE);
    shared[0] = 'A';
    private[1] = '!';
    CHECK_EQ(pwrite(fd, "C", 1, 2), 1);
    CHECK_STR(text_of("file"), "AbC");
    CHECK_STR(seen, "AbC");
}

TEST(mapping_survives_truncation_and_growth) {
    int fd = file_with("file", "old");
    volatile char *shared = map_file(fd, PAGE, PROT_READ, MAP_SHARED);
    CHECK_OK(ftruncate(fd, 0));
    set_soft_limit(RLIMIT_CORE, 0);
    CHECK_KILLED(IN_CHILD((void)shared[0]), SIGBUS);
    CHECK_EQ(pwrite(fd, "far", 3, 8 * MEGABYTE), 3);
    CHECK_EQ(pwrite(fd, "new", 3, 0), 3);
    CHECK_EQ(shared[0], 'n');
}

TEST(sendfile_advances_the_offset_or_the_position) {
    int from = file_with("from", "abcdef"), to = file_with("to", "");
    off_t offset = 4;
    CHECK_EQ(sendfile(to, from, &offset, 100), 2);
    CHECK_EQ(offset, 6);
    CHECK_EQ(sendfile(to, from, NULL, 3), 3);
    CHECK_EQ(lseek(from, 0, SEEK_CUR), 3);
    CHECK_STR(text_in(to), "efabc");
    CHECK_ERRNO(sendfile(open("to", O_WRONLY | O_APPEND), from, NULL, 1), EINVAL);
}

TEST(sendfile_gives_a_pipe_what_fits) {
    int from = file_with("from", ""), pipes[2];
    CHECK_OK(ftruncate(from, MEGABYTE));
    CHECK_OK(pipe(pipes));
    int room = CHECK_OK(fcntl(pipes[1], F_GETPIPE_SZ));
    CHECK_EQ(sendfile(pipes[1], from, NULL, MEGABYTE), room);
    CHECK_EQ(lseek(from, 0, SEEK_CUR), room);
}

TEST(copy_file_range_stops_at_the_end_and_refuses_overlap) {
    int from = file_with("from", "abcdef"), to = file_with("to", "--");
    off_t in = 3, out = 1;
    CHECK_EQ(copy_file_range(from, &in, to, &out, INT64_MAX / 2, 0), 3);
    CHECK(in == 6 && out == 4);
    CHECK_STR(text_in(to), "-def");
    out = 1;
    CHECK_ERRNO(copy_file_range(from, NULL, from, &out, 3, 0), EINVAL);
    CHECK_ERRNO(copy_file_range(from, NULL, open("to", O_RDONLY), NULL, 1, 0), EBADF);
    CHECK_ERRNO(copy_file_range(open(".", O_RDONLY), NULL, to, NULL, 1, 0), EISDIR);
}

TEST(times_can_be_set_and_a_write_renews_them) {
    int fd = file_with("file", "");
    CHECK_OK(utimes("file", (struct timeval[]){{1, 2}, {3, 4}}));
    CHECK_OK(futimens(fd, (struct timespec[]){{.tv_nsec = UTIME_OMIT}, {5, 6}}));
    struct stat status = status_of("file");
    CHECK(status.st_atim.tv_sec == 1 && status.st_atim.tv_nsec == 2000);
    CHECK(status.st_mtim.tv_sec == 5 && status.st_mtim.tv_nsec == 6);
    CHECK_ERRNO(futimens(fd, (struct timespec[]){{0, 1000000000}, {0, 0}}), EINVAL);
    CHECK_EQ(write(fd, "x", 1), 1);
    CHECK_OK(close(fd));
    CHECK_GT(status_of("file").st_mtime, 5);
}

TEST(statx_agrees_with_stat) {
    struct statx extended;
    int fd = file_with("file", "abc");
    struct stat status = status_in(fd);
    CHECK_OK(statx(fd, "", AT_EMPTY_PATH, STATX_BASIC_STATS, &extended));
    CHECK_EQ(extended.stx_mask & STATX_BASIC_STATS, STATX_BASIC_STATS);
    CHECK(extended.stx_ino == status.st_ino && extended.stx_mode == status.st_mode);
    CHECK(extended.stx_size == 3 && extended.stx_mtime.tv_nsec == status.st_mtim.tv_nsec);
    CHECK_ERRNO(statx(fd, "", 0, 0, &extended), ENOENT);
    CHECK_ERRNO(statx(AT_FDCWD, "file", 0, STATX__RESERVED, &extended), EINVAL);
}

TEST(only_stored_files_can_be_flushed) {
    int pipes[2];
    CHECK_OK(fsync(file_with("file", "x")));
    CHECK_OK(fdatasync(open(".", O_RDONLY)));
    CHECK_OK(pipe(pipes));
    CHECK_ERRNO(fsync(pipes[1]), EINVAL);
    CHECK_EQ(posix_fadvise(pipes[0], 0, 0, POSIX_FADV_NORMAL), ESPIPE);
}

TEST(program_is_either_running_or_open_for_writing) {
    int from = CHECK_OK(open("/bin/cat", O_RDONLY)), input[2], output[2];
    int to = CHECK_OK(open("cat", O_WRONLY | O_CREAT, 0755));
    CHECK_GT(sendfile(to, from, NULL, INT_MAX), 0);
    CHECK_ERRNO(execl("./cat", "cat", NULL), ETXTBSY);
    close(to);
    CHECK_OK(pipe2(input, O_CLOEXEC));
    CHECK_OK(pipe2(output, O_CLOEXEC));
    pid_t child = IN_CHILD(dup2(input[0], 0), dup2(output[1], 1), execl("./cat", "cat", NULL));
    char echo;
    CHECK(write(input[1], "x", 1) == 1 && read(output[0], &echo, 1) == 1);
    CHECK_ERRNO(open("cat", O_WRONLY), ETXTBSY);
    close(input[1]);
    CHECK_EXITS(child, 0);
    CHECK_OK(truncate("cat", 0));
}
