// A file that is open only for reading stays true to all that happens, at a hot call site too.
#include "shortcuts.h"

#include <sched.h>
#include <sys/file.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <sys/mount.h>

enum { ROUNDS = 20 };

// Makes a file that has been read since it was written, so that its access time will stay.
static void prepare(const char *path, const char *text) {
    warm_up();
    put(path, text);
    struct timespec times[2] = {{time(NULL) + 1000, 0}, {0, UTIME_OMIT}};
    CHECK_OK(utimensat(AT_FDCWD, path, times, 0));
}

static int hot_open(const char *path) { return CHECK_OK(syscall(SYS_openat, AT_FDCWD, path, O_RDONLY)); }
static void hot_close(int fd) { CHECK_OK(syscall(SYS_close, fd)); }

static const char *hot_read(int fd, int len) {
    static __thread char text[64];
    text[CHECK_OK(syscall(SYS_read, fd, text, len))] = 0;
    return text;
}

static struct stat hot_status(int fd) {
    struct stat status;
    CHECK_OK(syscall(SYS_fstat, fd, &status));
    return status;
}

TEST(reads_and_seeks_keep_one_position) {
    prepare("file", "0123456789");
    int fd = hot_open("file");
    char byte;
    CHECK_STR(hot_read(fd, 2), "01");
    CHECK_EQ(syscall(SYS_pread64, fd, &byte, 1, 7), 1);
    CHECK_EQ(byte, '7');
    CHECK_EQ(syscall(SYS_lseek, fd, 3, SEEK_CUR), 5);
    CHECK_ERRNO(syscall(SYS_lseek, fd, -6L, SEEK_CUR), EINVAL);
    CHECK_STR(hot_read(fd, 60), "56789");
    CHECK_STR(hot_read(fd, 60), "");
    CHECK_EQ(syscall(SYS_lseek, fd, 99, SEEK_SET), 99);
    CHECK_STR(hot_read(fd, 60), "");
    CHECK_ERRNO(syscall(SYS_ioctl, fd, TCGETS, &(char[64]){0}), ENOTTY);
    hot_close(fd);
    CHECK_ERRNO(syscall(SYS_read, fd, &byte, 1), EBADF);
    CHECK_ERRNO(syscall(SYS_close, fd), EBADF);
    CHECK_EQ(hot_open("file"), fd);
}

TEST(a_long_file_reads_the_same_in_pieces_of_any_size) {
    static char text[200001], copy[sizeof text + 40000];
    for (size_t i = 0; i < sizeof text - 1; i++) text[i] = 1 + i * 7 % 251;
    prepare("file", text);
    for (int len = 13; len < 40000; len *= 3) {
        int fd = hot_open("file");
        for (long done = 0, left; (left = sizeof text - 1 - done) > 0; done += len)
            CHECK_EQ(syscall(SYS_read, fd, copy + done, len), left < len ? left : len);
        CHECK_MEM(copy, text, sizeof text - 1);
        hot_close(fd);
    }
}

TEST(a_read_into_bad_memory_takes_nothing_that_it_cannot_deliver) {
    prepare("file", "0123456789");
    char *edge = edge_of_memory();
    int fd = hot_open("file");
    CHECK_ERRNO(syscall(SYS_read, fd, edge, 4), EFAULT);
    hot_close(fd), hot_open("file");
    CHECK_ERRNO(syscall(SYS_fstat, fd, edge - 8), EFAULT);
    hot_close(fd), hot_open("file");
    CHECK_EQ(syscall(SYS_read, fd, edge - 3, 8), 3);
    CHECK_STR(hot_read(fd, 2), "34");
}

TEST(every_way_to_ask_gives_the_same_status) {
    prepare("file", "text");
    struct stat by_path = status_of("file"), by_fd;
    struct statx wanted, got;
    CHECK_OK(statx(AT_FDCWD, "file", 0, STATX_BASIC_STATS, &wanted));
    int fd = hot_open("file");
    CHECK_OK(syscall(SYS_newfstatat, fd, "", &by_fd, AT_EMPTY_PATH));
    CHECK_OK(syscall(SYS_statx, fd, "", AT_EMPTY_PATH, STATX_BASIC_STATS, &got));
    CHECK_ERRNO(syscall(SYS_newfstatat, fd, "name", &by_fd, AT_EMPTY_PATH), ENOTDIR);
    CHECK_MEM(&by_fd, &by_path, sizeof by_fd);
    CHECK_MEM(&got, &wanted, sizeof got);
}

TEST(a_duplicate_and_a_child_share_the_position) {
    prepare("file", "0123456789");
    int fd = hot_open("file");
    CHECK_STR(hot_read(fd, 2), "01");
    int other = CHECK_OK(dup(fd));
    CHECK_STR(hot_read(other, 2), "23");
    CHECK_STR(hot_read(fd, 1), "4");
    atomic_int *step = shared_counter();
    pid_t child = IN_CHILD(await_count(step, 1); CHECK_STR(hot_read(fd, 2), "78"); step_until(step, 3));
    CHECK_STR(hot_read(fd, 1), "5");
    CHECK_STR(hot_read(fd, 1), "6");
    step_until(step, 2);
    CHECK_STR(hot_read(fd, 9), "9");
    ++*step;
    CHECK_EXITS(child, 0);
}

static void *count_bytes(void *fd) {
    long count = 0;
    while (*hot_read((long)fd, 1)) count++;
    return (void *)count;
}

TEST(threads_that_share_a_file_read_each_byte_once) {
    static char text[5001];
    prepare("file", memset(text, 'x', sizeof text - 1));
    void *fd = (void *)(long)hot_open("file");
    pthread_t threads[] = {start_thread(count_bytes, fd), start_thread(count_bytes, fd)};
    CHECK_EQ((long)count_bytes(fd) + join_thread(threads[0]) + join_thread(threads[1]), sizeof text - 1);
}

static void *reopen_when_told(void *step) {
    await_count(step, 1);
    return (void *)(long)hot_open("file");
}

TEST(a_close_frees_the_number_for_another_thread) {
    prepare("file", "text");
    atomic_int *step = shared_counter();
    pthread_t thread = start_thread(reopen_when_told, step);
    int fd = hot_open("file");
    hot_close(fd), ++*step;
    spin_for(20000);
    CHECK_EQ(join_thread(thread), fd);
}

// Has a child do `change` while this process has the file open, and tell it so through memory alone.
#define AFTER_CHILD(change, ...)                                                                   \
    for (int round = 0; round < ROUNDS; round++) {                                                 \
        prepare("file", "0123456789");                                                             \
        atomic_int *step = shared_counter();                                                       \
        pid_t child = IN_CHILD(step_until(step, 2), change, ++*step);                              \
        await_count(step, 1);                                                                      \
        int fd = hot_open("file");                                                                 \
        struct stat before __attribute__((unused)) = hot_status(fd);                               \
        step_until(step, 3);                                                                       \
        __VA_ARGS__;                                                                               \
        hot_close(fd), unlink("file"), unlink("other");                                            \
        CHECK_EXITS(child, 0);                                                                     \
    }

TEST(another_process_s_write_is_seen_at_once) {
    AFTER_CHILD(put("file", "new"), CHECK_STR(hot_read(fd, 60), "new"));
    AFTER_CHILD(CHECK_OK(truncate("file", 2)), CHECK_STR(hot_read(fd, 60), "01"));
}

TEST(another_process_s_change_of_status_is_seen_at_once) {
    AFTER_CHILD(CHECK_OK(chmod("file", 0400)), CHECK_EQ(hot_status(fd).st_mode & 0777, 0400));
    AFTER_CHILD(CHECK_OK(link("file", "other")), CHECK_EQ(hot_status(fd).st_nlink, 2));
    AFTER_CHILD(CHECK_OK(unlink("file")), CHECK_EQ(hot_status(fd).st_nlink, 0));
    AFTER_CHILD((put("other", ""), CHECK_OK(rename("other", "file"))), CHECK_EQ(hot_status(fd).st_nlink, 0));
}

TEST(a_store_through_a_shared_mapping_is_seen_at_once) {
    prepare("file", "old");
    int writer = CHECK_OK(open("file", O_RDWR)), memory = CHECK_OK(memfd_create("memory", 0));
    CHECK_EQ(write(memory, "old", 3), 3);
    for (int i = 0; i < 2; i++) {
        char *bytes = map_file(i ? memory : writer, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED);
        close(writer);
        int fd = hot_open(i ? proc_path(memory) : "file");
        CHECK_STR(hot_read(fd, 1), "o");
        bytes[1] = 'd';
        CHECK_STR(hot_read(fd, 60), "dd");
        writer = -1;
    }
}

TEST(only_a_read_changes_the_access_time) {
    prepare("file", "text");
    CHECK_OK(utimensat(AT_FDCWD, "file", (struct timespec[2]){{5, 0}, {9, 0}}, 0));
    int fd = hot_open("file");
    CHECK_EQ(hot_status(fd).st_atime, 5);
    CHECK_EQ(status_of("file").st_atime, 5);
}

// Starts a child that opens, reads and closes `path` at step 1, and makes no syscall until step 3.
static pid_t quiet_reader(const char *path, atomic_int *step) {
    pid_t child = IN_CHILD({
        await_count(step, 1);
        int fd = hot_open(path);
        hot_read(fd, 1), hot_close(fd);
        step_until(step, 3);
    });
    step_until(step, 2);
    return child;
}

TEST(a_closed_file_is_gone_from_proc_and_allows_a_lease) {
    prepare("file", "text");
    int lowest = hot_open("file");
    close(lowest);
    atomic_int *step = shared_counter();
    pid_t child = quiet_reader("file", step);
    char path[64];
    sprintf(path, "/proc/%d/fd/%d", child, lowest);
    CHECK_ERRNO(access(path, F_OK), ENOENT);
    CHECK_OK(fcntl(CHECK_OK(open("file", O_RDWR)), F_SETLEASE, F_WRLCK));
    ++*step;
    CHECK_EXITS(child, 0);
}

TEST(a_closed_file_does_not_keep_its_mount_busy) {
    SKIP_UNLESS_ROOT();
    CHECK_OK(unshare(CLONE_NEWNS));
    CHECK_OK(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
    CHECK_OK(mkdir("disk", 0755));
    CHECK_OK(mount("disk", "disk", "tmpfs", 0, NULL));
    prepare("disk/file", "text");
    atomic_int *step = shared_counter();
    pid_t child = quiet_reader("disk/file", step);
    CHECK_OK(umount("disk"));
    ++*step;
    CHECK_EXITS(child, 0);
}

TEST(a_watch_hears_of_later_reads_and_closes_only) {
    prepare("file", "text");
    int events = CHECK_OK(inotify_init1(IN_NONBLOCK));
    atomic_int *step = shared_counter(), *own_step = shared_counter();
    pid_t later = IN_CHILD({
        await_count(own_step, 1);
        int fd = hot_open("file");
        step_until(own_step, 3);
        hot_read(fd, 1), hot_close(fd);
        step_until(own_step, 5);
    });
    pid_t earlier = quiet_reader("file", step);
    step_until(own_step, 2);
    CHECK_OK(inotify_add_watch(events, "file", IN_ACCESS | IN_CLOSE));
    ++*step;
    CHECK_EXITS(earlier, 0);
    step_until(own_step, 4);
    struct inotify_event got[3];
    CHECK_EQ(read(events, got, sizeof got), 2 * sizeof *got);
    CHECK(got[0].mask == IN_ACCESS && got[1].mask == IN_CLOSE_NOWRITE);
    ++*own_step;
    CHECK_EXITS(later, 0);
}

TEST(a_closed_descriptor_keeps_no_later_flock_alive) {
    prepare("file", "text");
    int fd = hot_open("file");
    atomic_int *step = shared_counter();
    pid_t child = IN_CHILD(hot_read(fd, 1), hot_close(fd), step_until(step, 2));
    await_count(step, 1);
    CHECK_OK(flock(fd, LOCK_EX));
    close(fd);
    CHECK_OK(flock(hot_open("file"), LOCK_EX | LOCK_NB));
    ++*step;
    CHECK_EXITS(child, 0);
}

TEST(a_close_releases_record_locks_at_once) {
    prepare("file", "text");
    struct flock shared = {.l_type = F_RDLCK}, exclusive = {.l_type = F_WRLCK};
    atomic_int *step = shared_counter();
    pid_t child = IN_CHILD({
        CHECK_OK(fcntl(hot_open("file"), F_SETLK, &shared));
        hot_close(hot_open("file"));
        step_until(step, 2);
    });
    await_count(step, 1);
    CHECK_OK(fcntl(CHECK_OK(open("file", O_RDWR)), F_SETLK, &exclusive));
    ++*step;
    CHECK_EXITS(child, 0);
}
