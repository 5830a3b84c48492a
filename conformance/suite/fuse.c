// File systems that a process serves through /dev/fuse.
#include "fuse.h"
#include "landlock.h"

#include <sys/sendfile.h>
#include <sys/vfs.h>

TEST(fuse_device_is_of_no_use_before_a_mount) {
    char buffer[FUSE_MIN_READ_BUFFER] = {0};
    SKIP_UNLESS_ROOT();
    enter_own_mounts();
    int fd = open_device();
    CHECK_ERRNO(read(fd, buffer, sizeof buffer), EPERM);
    CHECK_ERRNO(write(fd, buffer, 16), EPERM);
    CHECK(strstr(text_of("/proc/filesystems"), "nodev\tfuse\n"));
}

TEST(fuse_mount_checks_its_options) {
    SKIP_UNLESS_ROOT();
    enter_own_mounts();
    int fd = open_device();
    CHECK_ERRNO(mount_with(file_with("plain", ""), "mnt", "fuse", ""), EINVAL);
    CHECK_ERRNO(mount_with(fd, "mnt", "fuse", ",nonsense"), EINVAL);
    CHECK_ERRNO(mount_with(fd, "mnt", "fuse", ",rootmode=0"), EINVAL);
    CHECK_ERRNO(mount_with(fd, "mnt", "fuse.", ""), EINVAL);
    CHECK_ERRNO(mount_with(fd, "mnt", "tmpfs.test", ""), ENODEV);
    CHECK_ERRNO(mount("served", "mnt", "fuse", 0, "rootmode=40000,user_id=0,group_id=0"), EINVAL);
    CHECK_OK(mount_with(fd, "mnt", "fuse.test", ",allow_other,default_permissions,max_read=8192"));
    char here[PATH_MAX], line[2 * PATH_MAX];
    snprintf(line, sizeof line, "served %s/mnt fuse.test rw,relatime,%s", getcwd(here, sizeof here),
             "user_id=0,group_id=0,default_permissions,allow_other,max_read=8192 0 0\n");
    CHECK(strstr(text_of("/proc/self/mounts"), line));
}

TEST(fuse_device_checks_what_the_server_reads_and_writes) {
    static char buffer[MOST_DATA];
    SKIP_UNLESS_ROOT();
    enter_own_mounts();
    device = open_device();
    CHECK_OK(mount_with(device, "mnt", "fuse", ""));
    CHECK_EQ(poll(&(struct pollfd){device, POLLIN, 0}, 1, -1), 1);
    CHECK_ERRNO(read(device, buffer, PAGE), EINVAL);
    int size = CHECK_OK(read(device, buffer, sizeof buffer));
    struct fuse_in_header *in = (void *)buffer;
    CHECK(in->opcode == FUSE_INIT && (int)in->len == size && *(uint32_t *)(in + 1) == 7);
    CHECK_OK(fcntl(device, F_SETFL, O_NONBLOCK));
    CHECK_ERRNO(read(device, buffer + PAGE, sizeof buffer - PAGE), EAGAIN);
    CHECK_ERRNO(write(device, buffer, 8), EINVAL);
    CHECK_ERRNO(write(device, &(struct fuse_out_header){99, 0, in->unique}, 16), EINVAL);
    CHECK_ERRNO(reply(in->unique, 600, NULL, 0), EINVAL);
    CHECK_ERRNO(reply(in->unique + 1000, EIO, NULL, 0), ENOENT);
    CHECK_OK(reply(in->unique, EPROTO, NULL, 0));
    CHECK_ERRNO(access("mnt/file", F_OK), ECONNREFUSED);
}

TEST(fuse_splice_waits_for_a_request_whatever_the_pipe) {
    int ends[2];
    struct {
        struct fuse_out_header header;
        struct fuse_init_out init;
    } out = {{sizeof out, 0, 0}, {.major = 7, .minor = 31}};
    static struct fuse_in_header in[FUSE_MIN_READ_BUFFER];
    SKIP_UNLESS_ROOT();
    enter_own_mounts();
    device = open_device();
    CHECK_OK(mount_with(device, "mnt", "fuse", ""));
    CHECK_OK(read(device, in, sizeof in));
    out.header.unique = in->unique;
    CHECK_OK(pipe2(ends, O_NONBLOCK));
    CHECK_EQ(write(ends[1], &out, sizeof out), sizeof out);
    CHECK_EQ(splice(ends[0], NULL, device, NULL, sizeof out, 0), sizeof out);
    pid_t client = IN_CHILD(close(device), usleep(20000), CHECK(!is_there("mnt/file")));
    int size = CHECK_OK(splice(device, NULL, ends[1], NULL, 16 * PAGE, 0));
    CHECK_EQ(read(ends[0], in, sizeof in), size);
    CHECK_EQ(in->opcode, FUSE_LOOKUP);
    CHECK_OK(reply(in->unique, ENOENT, NULL, 0));
    CHECK_EXITS(client, 0);
}

TEST(fuse_files_are_read_and_written_by_the_server) {
    static char sent[MEGABYTE + 5], got[sizeof sent + 1];
    enter_fuse("");
    put("back/old", "before");
    CHECK_STR(text_of("mnt/old"), "before");
    put("mnt/old", "new");
    int fd = CHECK_OK(open("mnt/old", O_WRONLY | O_APPEND));
    CHECK_EQ(write(fd, "er", 2), 2);
    CHECK_STR(text_of("back/old"), "newer");
    CHECK_OK(ftruncate(fd, 2));
    CHECK_OK(fsync(fd));
    CHECK_EQ(shared->counts[FUSE_FSYNC], 1);
    CHECK_STR(text_of("mnt/old"), "ne");

    for (size_t i = 0; i < sizeof sent; i++) sent[i] = i % 251;
    fd = CHECK_OK(open("mnt/large", O_RDWR | O_CREAT | O_EXCL, 0666));
    CHECK_EQ(write(fd, sent, sizeof sent), sizeof sent);
    CHECK_EQ(lseek(fd, 0, SEEK_END), sizeof sent);
    CHECK_EQ(pread(fd, got, sizeof got, 0), sizeof sent);
    CHECK_MEM(got, sent, sizeof sent);
    CHECK_EQ(status_of("back/large").st_mode, S_IFREG | 0644);
    CHECK_ERRNO(fallocate(fd, 0, 0, 1), EOPNOTSUPP);
}

TEST(fuse_names_are_made_moved_and_removed) {
    enter_fuse("");
    CHECK_OK(mkdir("mnt/folder", 0777));
    CHECK(shared->last.pid == (uint32_t)getpid() && shared->last.uid == 0);
    put("mnt/file", "text");
    CHECK_OK(symlink("folder/moved", "mnt/link"));
    CHECK_OK(mkfifo("mnt/fifo", 0600));
    CHECK_OK(link("mnt/file", "mnt/twin"));
    CHECK_OK(rename("mnt/file", "mnt/folder/moved"));
    CHECK_STR(names_in("mnt"), ". .. fifo folder link twin ");
    CHECK_STR(target_of("mnt/link"), "folder/moved");
    CHECK_STR(text_of("mnt/link"), "text");
    CHECK_EQ(status_of("mnt/twin").st_nlink, 2);
    CHECK_EQ(status_of("mnt/twin").st_ino, status_of("back/twin").st_ino);
    CHECK_ERRNO(rmdir("mnt/folder"), ENOTEMPTY);
    CHECK_ERRNO(renameat2(AT_FDCWD, "mnt/twin", AT_FDCWD, "mnt/fifo", RENAME_EXCHANGE), EINVAL);
    CHECK_OK(unlink("mnt/folder/moved"));
    CHECK_OK(rmdir("mnt/folder"));
    CHECK_STR(names_in("back"), ". .. fifo link twin ");
}

TEST(fuse_lists_a_folder_that_takes_many_replies) {
    char name[64];
    enter_fuse("");
    for (int i = 0; i < 300; i++) {
        snprintf(name, sizeof name, "back/%040d", i);
        put(name, "");
    }
    struct dirent **all;
    CHECK_EQ(scandir("mnt", &all, NULL, alphasort), 302);
    CHECK(atoi(all[301]->d_name) == 299 && all[301]->d_type == DT_REG);
}

TEST(fuse_server_may_ask_for_unmasked_modes_and_for_listings_with_nodes) {
    SKIP_UNLESS_ROOT();
    enter_own_mounts();
    start_server("", FUSE_DONT_MASK | FUSE_DO_READDIRPLUS);
    CHECK_OK(mkdir("mnt/folder", 0777));
    CHECK(shared->mode == 0777 && shared->umask == 022);
    put("back/file", "");
    CHECK_STR(names_in("mnt"), ". .. file folder ");
    CHECK_EQ(shared->counts[FUSE_READDIR], 0);
}

TEST(fuse_attributes_and_usage_are_the_servers) {
    char value[32];
    struct statfs usage;
    enter_fuse("");
    put("mnt/file", "four");
    CHECK_OK(chmod("mnt/file", 0604));
    CHECK_OK(utimensat(AT_FDCWD, "mnt/file", (struct timespec[]){{1, 2}, {3, 4}}, 0));
    struct stat it = status_of("mnt/file");
    CHECK(it.st_mode == (S_IFREG | 0604) && it.st_size == 4 && it.st_blksize == 2 * PAGE);
    CHECK(it.st_mtim.tv_sec == 3 && it.st_mtim.tv_nsec == 4);
    CHECK_OK(statfs("mnt", &usage));
    CHECK(usage.f_type == 0x65735546 && usage.f_blocks == 70 && usage.f_bfree == 7);
    CHECK(usage.f_bsize == 1024 && usage.f_frsize == 512 && usage.f_namelen == 99);

    CHECK_OK(setxattr("mnt/file", "trusted.key", "value", 5, 0));
    CHECK_ERRNO(setxattr("mnt/file", "trusted.key", "", 0, XATTR_CREATE), EEXIST);
    CHECK_EQ(getxattr("mnt/file", "trusted.key", NULL, 0), 5);
    CHECK_ERRNO(getxattr("mnt/file", "trusted.key", value, 2), ERANGE);
    CHECK_EQ(listxattr("mnt/file", value, sizeof value), sizeof "trusted.key");
    CHECK_OK(removexattr("mnt/file", "trusted.key"));
    CHECK_ERRNO(getxattr("mnt/file", "trusted.key", value, sizeof value), ENODATA);
}

TEST(fuse_caches_for_as_long_as_the_server_says) {
    SKIP_UNLESS_ROOT();
    enter_own_mounts();
    start_server("", 0);
    put("back/file", "");
    status_of("mnt/file");
    CHECK_OK(chmod("back/file", 0600));
    shared->lifetime = 1000;
    CHECK_EQ(status_of("mnt/file").st_mode & 0777, 0600);
    CHECK_OK(unlink("back/file"));
    CHECK(is_there("mnt/file"));
    struct {
        struct fuse_notify_inval_entry_out head;
        char name[5];
    } __attribute__((packed)) notice = {{.parent = FUSE_ROOT_ID, .namelen = 4}, "file"};
    CHECK_OK(reply(0, -FUSE_NOTIFY_INVAL_ENTRY, &notice, sizeof notice));
    CHECK(!is_there("mnt/file"));
}

TEST(fuse_server_hears_of_close_release_and_forget) {
    enter_fuse("");
    put("back/file", "");
    int fd = CHECK_OK(open("mnt/file", O_RDWR)), twin = dup(fd);
    shared->flush_error = ENOSPC;
    CHECK_ERRNO(close(fd), ENOSPC);
    CHECK_ERRNO(close(fd), EBADF);
    CHECK_EQ(shared->counts[FUSE_RELEASE], 0);
    shared->flush_error = 0;
    CHECK_OK(close(twin));
    CHECK_EQ(shared->counts[FUSE_FLUSH], 2);
    await_count(&shared->counts[FUSE_RELEASE], 1);
    CHECK_OK(unlink("mnt/file"));
    while (!shared->counts[FUSE_FORGET] && !shared->counts[FUSE_BATCH_FORGET]) usleep(1000);
}

TEST(fuse_mount_is_only_for_its_owner) {
    struct stat it;
    enter_fuse("");
    put("back/file", "");
    CHECK_OK(chmod("back/file", 0));
    become_ordinary_user();
    CHECK_ERRNO(stat("mnt", &it), EACCES);
    CHECK_ERRNO(open("mnt/file", O_RDONLY), EACCES);
    CHECK_EQ(usage_of("mnt").f_blocks, 0);
}

TEST(fuse_leaves_permissions_to_the_server) {
    enter_fuse(",allow_other");
    put("back/file", "secret");
    CHECK_OK(chmod("back/file", 0));
    become_ordinary_user();
    CHECK_STR(text_of("mnt/file"), "secret");
    CHECK_OK(chmod("mnt/file", 0600));
    CHECK_OK(mkdir("mnt/folder", 0755));
    CHECK_EQ(shared->last.uid, CHECK_NOBODY);
    CHECK_OK(access("mnt/file", W_OK));
    CHECK_OK(access("mnt/file", X_OK));
    shared->access_error = EROFS;
    CHECK_ERRNO(access("mnt/file", W_OK), EROFS);
    CHECK_ERRNO(chdir("mnt"), EROFS);
}

TEST(fuse_checks_modes_under_default_permissions) {
    enter_fuse(",allow_other,default_permissions");
    put("back/file", "open");
    become_ordinary_user();
    CHECK_STR(text_of("mnt/file"), "open");
    CHECK_ERRNO(open("mnt/file", O_WRONLY), EACCES);
    CHECK_ERRNO(chmod("mnt/file", 0666), EPERM);
    CHECK_ERRNO(mkdir("mnt/folder", 0755), EACCES);
    CHECK_OK(access("mnt/file", R_OK));
    CHECK_EQ(shared->counts[FUSE_ACCESS], 0);
}

TEST(fuse_mounts_in_the_user_namespace_that_opened_the_device) {
    SKIP_UNLESS_ROOT();
    enter_own_mounts();
    int outer = open_device();
    enter_less_privileged();
    CHECK_ERRNO(mount_with(outer, "mnt", "fuse", ""), EINVAL);
    start_server("", 0);
    put("mnt/file", "text");
    CHECK_STR(text_of("back/file"), "text");
}

TEST(fuse_mappings_agree_with_reads_and_writes) {
    enter_fuse("");
    put("back/file", "first");
    int fd = CHECK_OK(open("mnt/file", O_RDWR));
    char *memory = map_file(fd, 2 * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED);
    CHECK_STR(memory, "first");
    CHECK_EQ(pwrite(fd, "w", 1, 0), 1);
    CHECK_STR(memory, "wirst");
    memory[1] = 'o';
    CHECK_STR(text_in(fd), "worst");
    CHECK_OK(msync(memory, PAGE, MS_SYNC));
    CHECK_STR(text_of("back/file"), "worst");

    CHECK_OK(ftruncate(fd, 2 * PAGE));
    CHECK_OK(close(fd));
    strcpy(memory + PAGE, "last");
    CHECK_OK(munmap(memory, 2 * PAGE));
    CHECK_STR(map_file(open("back/file", O_RDONLY), 2 * PAGE, PROT_READ, MAP_SHARED) + PAGE,
              "last");
}

TEST(fuse_stores_of_a_mapping_that_has_gone_do_not_overtake_a_truncation) {
    enter_fuse("");
    const size_t size = 4 << 20;
    put("back/file", "");
    int fd = CHECK_OK(open("mnt/file", O_RDWR));
    CHECK_OK(ftruncate(fd, size));
    char *memory = map_file(fd, size, PROT_READ | PROT_WRITE, MAP_SHARED);
    CHECK_OK(close(fd));
    memset(memory, 'a', size);
    CHECK_OK(mmap(memory, size, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    CHECK_OK(truncate("mnt/file", 3));
    await_count(&shared->counts[FUSE_RELEASE], 1);
    CHECK_STR(text_of("back/file"), "aaa");
}

TEST(fuse_stores_that_undo_a_write_reach_the_server) {
    enter_fuse("");
    put("back/file", "first");
    int fd = CHECK_OK(open("mnt/file", O_RDWR)), back = CHECK_OK(open("back/file", O_RDONLY));
    char *memory = map_file(fd, 2 * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED), byte;
    CHECK_EQ(pwrite(fd, "w", 1, 0), 1);
    CHECK_EQ(pwrite(fd, "w", 1, PAGE), 1);
    memory[0] = 'f';
    memory[PAGE] = 0;
    CHECK_OK(msync(memory, 2 * PAGE, MS_SYNC));
    CHECK_STR(text_in(back), "first");
    CHECK(pread(back, &byte, 1, PAGE) == 1 && byte == 0);

    CHECK_OK(ftruncate(fd, 4));
    CHECK_OK(ftruncate(fd, 5));
    memory[4] = 't';
    CHECK_OK(msync(memory, PAGE, MS_SYNC));
    CHECK_STR(text_in(back), "first");
}

TEST(fuse_direct_files_are_mapped_only_privately) {
    enter_fuse("");
    put("back/file", "text");
    shared->open_flags = FOPEN_DIRECT_IO;
    int fd = CHECK_OK(open("mnt/file", O_RDONLY));
    CHECK_ERRNO(mmap(NULL, PAGE, PROT_READ, MAP_SHARED, fd, 0), ENODEV);
    CHECK_STR(map_file(fd, PAGE, PROT_READ, MAP_PRIVATE), "text");
}

TEST(fuse_programs_run) {
    enter_fuse("");
    int own = CHECK_OK(open("/proc/self/exe", O_RDONLY));
    int copy = CHECK_OK(open("back/program", O_WRONLY | O_CREAT, 0644));
    while (CHECK_OK(sendfile(copy, own, NULL, MEGABYTE)) > 0) {}
    close(copy);
    CHECK_ERRNO(execl("mnt/program", "program", NULL), EACCES);
    CHECK_OK(chmod("mnt/program", 0755));
    int out = file_with("out", "");
    CHECK_EXITS(IN_CHILD(dup2(out, 1), execl("mnt/program", "program", "--list", NULL), _exit(1)),
                0);
    CHECK(strstr(text_in(out), "fuse_programs_run\n"));
}

// The stopped server makes the two lookups overlap.
TEST(fuse_folder_below_an_overlay_is_found_by_two_processes_at_once) {
    pid_t readers[2];
    enter_fuse("");
    const char *folders[] = {"back/folder", "top", "all"};
    for (int i = 0; i < 3; i++) CHECK_OK(mkdir(folders[i], 0755));
    put("back/folder/file", "text");
    shared->lifetime = 60;
    CHECK_OK(mount("layers", "all", "overlay", 0, "lowerdir=top:mnt"));
    CHECK_OK(access("all/.", X_OK));
    CHECK_OK(kill(server, SIGSTOP));
    for (int i = 0; i < 2; i++) {
        readers[i] = IN_CHILD(CHECK_OK(chdir("all/folder")), usleep(100000),
                              CHECK_OK(access("file", F_OK)));
    }
    usleep(200000);
    CHECK_OK(kill(server, SIGCONT));
    for (int i = 0; i < 2; i++) CHECK_EXITS(readers[i], 0);
}

TEST(fuse_file_is_opened_anew_after_its_creator_was_refused) {
    enter_fuse("");
    enforce(new_ruleset(WRITE_FILE, 0, 0));
    CHECK_ERRNO(open("mnt/new", O_WRONLY | O_CREAT, 0644), EACCES);
    CHECK_OK(open("mnt/new", O_RDONLY));
    CHECK_EQ(shared->counts[FUSE_OPEN], 1);
}

TEST(fuse_replies_that_make_no_sense_are_errors) {
    enter_fuse("");
    CHECK_ERRNO(access("mnt/bad_type", F_OK), EIO);
    CHECK_ERRNO(access("mnt/bad_size", F_OK), EIO);
    CHECK_ERRNO(access("mnt/bad_short", F_OK), EIO);
    CHECK_ERRNO(access("mnt/bad_long", F_OK), EIO);
    CHECK_OK(mkdir("back/folder", 0755));
    put("back/folder/slash", "");
    char buffer[PAGE];
    int fd = CHECK_OK(open("mnt/folder", O_RDONLY));
    while (syscall(SYS_getdents64, fd, buffer, sizeof buffer) > 0) errno = 0;
    CHECK_EQ(errno, EIO);
    put("mnt/file", "still works");
}

static void ignore(int signal) { (void)signal; }

TEST(fuse_signal_interrupts_a_request) {
    enter_fuse("");
    CHECK_OK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, NULL));
    pid_t client = IN_CHILD(CHECK_ERRNO(access("mnt/patient", F_OK), EINTR));
    await_count(&shared->stuck, 1);
    CHECK_OK(kill(client, SIGUSR1));
    CHECK_EXITS(client, 0);
    CHECK_EQ(shared->counts[FUSE_INTERRUPT], 1);
}

TEST(fuse_stuck_request_holds_up_nothing_else) {
    enter_fuse("");
    CHECK_OK(mkdir("mnt/from", 0755));
    CHECK_OK(mkdir("mnt/to", 0755));
    put("mnt/from/file", "");
    pid_t client = IN_CHILD(CHECK_ERRNO(rename("mnt/from/file", "mnt/to/stuck"), ECONNABORTED));
    await_count(&shared->stuck, 1);
    put("mnt/other", "text");
    CHECK_OK(rename("back/other", "moved"));
    new_tmpfs("more", 0, NULL);
    CHECK_OK(kill(server, SIGKILL));
    CHECK_EXITS(client, 0);
    CHECK_ERRNO(access("mnt/other", F_OK), ENOTCONN);
    CHECK_OK(umount("mnt"));
}

TEST(fuse_client_of_a_server_that_reads_nothing_can_be_killed) {
    enter_fuse("");
    put("mnt/file", "");
    await_count(&shared->counts[FUSE_RELEASE], 1);
    CHECK_OK(kill(server, SIGSTOP));
    CHECK_OK(waitpid(server, NULL, WUNTRACED));
    pid_t clients[] = {IN_CHILD(mkdir("mnt/one", 0755)), IN_CHILD(access("mnt/file", F_OK))};
    usleep(20000);
    CHECK_OK(kill(clients[0], SIGTERM));
    CHECK_OK(kill(clients[1], SIGKILL));
    CHECK_KILLED(clients[0], SIGTERM);
    CHECK_KILLED(clients[1], SIGKILL);
    CHECK_OK(kill(server, SIGCONT));
    CHECK_STR(names_in("mnt"), ". .. file ");
}

TEST(fuse_forced_unmount_aborts_requests) {
    enter_fuse("");
    pid_t client = IN_CHILD(CHECK_ERRNO(access("mnt/stuck", F_OK), ECONNABORTED));
    await_count(&shared->stuck, 1);
    CHECK_ERRNO(umount("mnt"), EBUSY);
    CHECK(umount2("mnt", MNT_FORCE) == 0 || errno == EBUSY);
    CHECK_EXITS(client, 0);
    CHECK_EXITS(server, 0);
}

TEST(fuse_unmount_ends_the_server) {
    enter_fuse("");
    put("mnt/file", "");
    CHECK_OK(umount("mnt"));
    CHECK_EXITS(server, 0);
}

TEST(fuse_folder_can_be_a_layer_of_an_overlay) {
    enter_fuse("");
    put("back/file", "lower");
    CHECK(mkdir("upper", 0755) == 0 && mkdir("work", 0755) == 0 && mkdir("merged", 0755) == 0);
    CHECK_OK(mount("layers", "merged", "overlay", 0, "lowerdir=mnt,upperdir=upper,workdir=work"));
    CHECK_STR(map_file(open("merged/file", O_RDONLY), PAGE, PROT_READ, MAP_PRIVATE), "lower");
    CHECK_OK(chmod("merged/file", 0600));
    CHECK_STR(text_of("upper/file"), "lower");
}
