// Landlock, and the calls that describe security modules.
#include "internet.h"
#include "landlock.h"
#include "mounts.h"
#include "shortcuts.h"

#include <sys/ptrace.h>
#include <sys/sysmacros.h>
#include <sys/uio.h>
#include <sys/un.h>

enum { LSM_GET = 459, LSM_SET = 460, LSM_LIST = 461, ATTR_CURRENT = 100, ID_LANDLOCK = 110 };

static void make_folders(void) {
    CHECK_OK(mkdir("in", 0755));
    CHECK_OK(mkdir("out", 0755));
    put("in/file", "inside");
    put("out/file", "outside");
}

static void scope(uint64_t scopes) { enforce(new_ruleset(0, 0, scopes)); }

TEST(create_ruleset_checks_its_arguments) {
    uint64_t attr[4] = {READ_FILE};
    CHECK_GE(syscall(SYS_landlock_create_ruleset, NULL, 0, 1), 6);
    CHECK_ERRNO(syscall(SYS_landlock_create_ruleset, attr, 0, 1), EINVAL);
    CHECK_ERRNO(syscall(SYS_landlock_create_ruleset, attr, 8, 1 << 20), EINVAL);
    CHECK_ERRNO(syscall(SYS_landlock_create_ruleset, NULL, 8, 0), EFAULT);
    CHECK_ERRNO(syscall(SYS_landlock_create_ruleset, attr, 7, 0), EINVAL);
    CHECK_ERRNO(syscall(SYS_landlock_create_ruleset, attr, PAGE + 1, 0), E2BIG);
    CHECK_ERRNO(syscall(SYS_landlock_create_ruleset, (uint64_t[]){0}, 8, 0), ENOMSG);
    CHECK_ERRNO(syscall(SYS_landlock_create_ruleset, (uint64_t[]){1ull << 40}, 8, 0), EINVAL);
    int ruleset = CHECK_OK(syscall(SYS_landlock_create_ruleset, attr, sizeof attr, 0));
    CHECK_EQ(fcntl(ruleset, F_GETFD), FD_CLOEXEC);
    CHECK_STR(target_of(proc_path(ruleset)), "anon_inode:[landlock-ruleset]");
    CHECK_ERRNO(read(ruleset, attr, 1), EINVAL);
}

TEST(add_rule_checks_its_arguments) {
    int ruleset = new_ruleset(READ_FILE | READ_DIR, BIND_TCP, 0), file = file_with("file", "");
    CHECK_ERRNO(add_path_rule(file, file, READ_FILE), EBADFD);
    CHECK_ERRNO(add_path_rule(ruleset, -1, READ_FILE), EBADF);
    CHECK_ERRNO(add_path_rule(ruleset, file, 0), ENOMSG);
    CHECK_ERRNO(add_path_rule(ruleset, file, WRITE_FILE), EINVAL);
    CHECK_ERRNO(add_path_rule(ruleset, file, READ_DIR), EINVAL);
    CHECK_ERRNO(add_path_rule(ruleset, new_pipe(0).in, READ_FILE), EBADFD);
    CHECK_ERRNO(add_path_rule(ruleset, ruleset, READ_FILE), EBADFD);
    CHECK_ERRNO(add_port_rule(ruleset, 65536, BIND_TCP), EINVAL);
    CHECK_ERRNO(add_port_rule(ruleset, 80, CONNECT_TCP), EINVAL);
    CHECK_ERRNO(syscall(SYS_landlock_add_rule, ruleset, 99, NULL, 0), EINVAL);
    CHECK_ERRNO(syscall(SYS_landlock_add_rule, ruleset, 1, NULL, 0), EFAULT);
}

TEST(restricting_takes_no_new_privs_and_stops_at_sixteen_layers) {
    int ruleset = new_ruleset(MAKE_FIFO, 0, 0), layers = 0;
    become_ordinary_user();
    if (prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0) == 0)
        CHECK_ERRNO(syscall(SYS_landlock_restrict_self, ruleset, 0), EPERM);
    CHECK_OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    CHECK_ERRNO(syscall(SYS_landlock_restrict_self, ruleset, 1 << 20), EINVAL);
    CHECK_ERRNO(syscall(SYS_landlock_restrict_self, -1, 0), EBADF);
    while (layers < 99 && syscall(SYS_landlock_restrict_self, ruleset, 0) == 0) layers++;
    CHECK_EQ(errno, E2BIG);
    CHECK_EQ(layers, 16);
}

TEST(a_rule_covers_what_is_beneath_its_folder) {
    make_folders();
    CHECK_OK(symlink("../out/file", "in/away"));
    int before = CHECK_OK(open("out/file", O_RDWR));
    confine(READ_FILE | READ_DIR | WRITE_FILE, "in", READ_FILE | READ_DIR);
    CHECK_STR(text_of("in/file"), "inside");
    CHECK_STR(names_in("in"), ". .. away file ");
    CHECK_ERRNO(open("in/file", O_WRONLY), EACCES);
    CHECK_ERRNO(open("out/file", O_RDONLY), EACCES);
    CHECK_ERRNO(open("in/away", O_RDONLY), EACCES);
    CHECK_ERRNO(open("in/..", O_RDONLY), EACCES);
    CHECK_ERRNO(open(proc_path(before), O_RDONLY), EACCES);
    CHECK_OK(open("out/file", O_PATH));
    CHECK_OK(access("out/file", R_OK));
    CHECK_STR(text_in(before), "outside");
    CHECK_OK(open(proc_path(new_pipe(0).in), O_RDONLY));
    CHECK_OK(open(proc_path(memfd_create("free", 0)), O_RDWR));
}

TEST(a_message_queue_needs_a_rule_too) {
    char name[32];
    snprintf(name, sizeof name, "landlock-%d", getpid());
    CHECK_OK(syscall(SYS_mq_open, name, O_RDWR | O_CREAT, 0600, NULL));
    enforce(new_ruleset(WRITE_FILE, 0, 0));
    CHECK_OK(syscall(SYS_mq_open, name, O_RDONLY, 0, NULL));
    CHECK_ERRNO(syscall(SYS_mq_open, name, O_WRONLY, 0, NULL), EACCES);
    CHECK_OK(syscall(SYS_mq_unlink, name));
}

TEST(a_rule_stays_with_its_file_under_any_name) {
    make_folders();
    int ruleset = new_ruleset(READ_FILE, 0, 0);
    allow(ruleset, "in", READ_FILE);
    allow(ruleset, "out/file", READ_FILE);
    allow(ruleset, "/proc/self", READ_FILE);
    CHECK_OK(rename("in", "moved"));
    CHECK_OK(link("out/file", "linked"));
    CHECK_OK(mkdir("in", 0755));
    put("in/file", "another");
    enforce(ruleset);
    CHECK_STR(text_of("moved/file"), "inside");
    CHECK_STR(text_of("linked"), "outside");
    CHECK_OK(open("/proc/self/status", O_RDONLY));
    CHECK_ERRNO(open("/proc/uptime", O_RDONLY), EACCES);
    CHECK_ERRNO(open("in/file", O_RDONLY), EACCES);
}

TEST(a_file_that_was_read_often_is_refused_after_the_restriction) {
    make_folders();
    warm_up();
    for (int i = 0; i < 64; i++) {
        int fd = CHECK_OK(syscall(SYS_openat, AT_FDCWD, "out/file", O_RDONLY));
        CHECK_EQ(syscall(SYS_read, fd, (char[16]){0}, 16), 7);
        CHECK_OK(syscall(SYS_close, fd));
    }
    confine(READ_FILE, "in", READ_FILE);
    CHECK_ERRNO(syscall(SYS_openat, AT_FDCWD, "out/file", O_RDONLY), EACCES);
}

TEST(layers_only_take_rights_away_and_later_rules_do_not_count) {
    make_folders();
    int first = new_ruleset(READ_FILE | WRITE_FILE, 0, 0);
    allow(first, ".", READ_FILE);
    allow(first, "in", WRITE_FILE);
    enforce(first);
    allow(first, "out", WRITE_FILE);
    CHECK_OK(open("in/file", O_RDWR));
    CHECK_ERRNO(open("out/file", O_WRONLY), EACCES);
    confine(READ_FILE | WRITE_FILE, "out", READ_FILE | WRITE_FILE);
    CHECK_ERRNO(open("in/file", O_RDONLY), EACCES);
    CHECK_ERRNO(open("out/file", O_WRONLY), EACCES);
    CHECK_STR(text_of("out/file"), "outside");
}

static void *confine_thread(void *unused) {
    confine(READ_FILE, "in", READ_FILE);
    CHECK_ERRNO(open("out/file", O_RDONLY), EACCES);
    return NULL;
}

TEST(a_domain_is_a_threads_own_and_is_inherited) {
    make_folders();
    join_thread(start_thread(confine_thread, NULL));
    CHECK_STR(text_of("out/file"), "outside");
    confine(MAKE_DIR, "in", MAKE_DIR);
    CHECK_EXITS(IN_CHILD(CHECK_ERRNO(mkdir("new", 0755), EACCES)), 0);
    CHECK_EXITS(IN_CHILD(CHECK_OK(unshare(CLONE_NEWUSER)); CHECK_ERRNO(mkdir("new", 0755), EACCES)), 0);
    CHECK_EXITS(IN_CHILD(execl("/bin/sh", "sh", "-c", "mkdir in/new && ! mkdir new 2>&-", NULL), _exit(9)), 0);
    CHECK_STR(names_in("in"), ". .. file new ");
}

TEST(running_a_program_takes_the_rights_to_execute_and_to_read) {
    char *args[] = {"true", NULL};
    CHECK_EXITS(IN_CHILD(confine(EXECUTE, ".", EXECUTE); CHECK_ERRNO(execv("/bin/true", args), EACCES)), 0);
    CHECK_EXITS(IN_CHILD(confine(EXECUTE | READ_FILE, "/", EXECUTE); CHECK_ERRNO(execv("/bin/true", args), EACCES)), 0);
    CHECK_EXITS(IN_CHILD(confine(EXECUTE, "/", EXECUTE), execv("/bin/true", args), _exit(9)), 0);
}

TEST(each_kind_of_file_has_its_own_right_to_be_made) {
    const struct { uint64_t right; mode_t kind; } kinds[] = {
        {MAKE_REG, S_IFREG}, {MAKE_FIFO, S_IFIFO}, {MAKE_SOCK, S_IFSOCK}};
    make_folders();
    for (int i = 0; i < 3; i++) {
        CHECK_EXITS(IN_CHILD({
            confine(ALL_FILE_RIGHTS, "in", kinds[i].right | REMOVE_FILE);
            CHECK_ERRNO(mknod("in/new", kinds[(i + 1) % 3].kind | 0600, 0), EACCES);
            CHECK_ERRNO(mknod("out/new", kinds[i].kind | 0600, 0), EACCES);
            CHECK_OK(mknod("in/new", kinds[i].kind | 0600, 0));
            CHECK_OK(unlink("in/new"));
        }), 0);
    }
    confine(ALL_FILE_RIGHTS, "in", MAKE_DIR | MAKE_SYM);
    CHECK_OK(mkdir("in/folder", 0755));
    CHECK_OK(symlink("file", "in/link"));
    CHECK_ERRNO(mkdir("out/folder", 0755), EACCES);
    CHECK_ERRNO(symlink("file", "out/link"), EACCES);
    CHECK_ERRNO(mkdir("out/file", 0755), EEXIST);
    CHECK_ERRNO(creat("in/new", 0644), EACCES);
    CHECK_ERRNO(open("in", O_TMPFILE | O_RDWR, 0644), EACCES);
    CHECK_ERRNO(mknod("in/null", S_IFCHR | 0600, makedev(1, 3)), EACCES);
    CHECK_ERRNO(mknod("in/disk", S_IFBLK | 0600, makedev(7, 0)), EACCES);
    struct sockaddr_un name = {AF_UNIX, "in/socket"};
    CHECK_ERRNO(bind(socket(AF_UNIX, SOCK_STREAM, 0), (void *)&name, sizeof name), EACCES);
}

TEST(files_and_folders_have_their_own_rights_to_be_removed) {
    make_folders();
    CHECK_OK(mkdir("in/folder", 0755));
    confine(REMOVE_FILE | REMOVE_DIR, "in", REMOVE_FILE);
    CHECK_ERRNO(unlink("out/file"), EACCES);
    CHECK_ERRNO(unlink("out/missing"), ENOENT);
    CHECK_ERRNO(rename("out/file", "out/other"), EACCES);
    CHECK_ERRNO(rmdir("in/folder"), EACCES);
    CHECK_ERRNO(rename("in/folder", "in/other"), EACCES);
    CHECK_OK(rename("in/file", "in/other"));
    CHECK_OK(unlink("in/other"));
}

TEST(a_ruleset_that_does_not_handle_refer_denies_it) {
    make_folders();
    confine(MAKE_FIFO, ".", MAKE_FIFO);
    CHECK_ERRNO(rename("in/file", "out/moved"), EXDEV);
    CHECK_ERRNO(link("in/file", "out/linked"), EXDEV);
    CHECK_OK(link("in/file", "in/linked"));
}

TEST(a_file_moves_only_where_it_gains_no_right) {
    make_folders();
    CHECK_OK(mkdir("closed", 0755));
    put("out/own", "");
    int ruleset = new_ruleset(REFER | MAKE_REG | READ_FILE, 0, 0);
    allow(ruleset, "in", REFER | MAKE_REG | READ_FILE);
    allow(ruleset, "out", REFER | MAKE_REG);
    allow(ruleset, "out/own", READ_FILE);
    enforce(ruleset);
    CHECK_ERRNO(rename("out/file", "in/moved"), EXDEV);
    CHECK_ERRNO(link("out/file", "in/linked"), EXDEV);
    CHECK_ERRNO(renameat2(AT_FDCWD, "in/file", AT_FDCWD, "out/file", RENAME_EXCHANGE), EXDEV);
    CHECK_ERRNO(rename("in/file", "closed/file"), EACCES);
    CHECK_OK(rename("out/own", "in/own"));
    CHECK_OK(rename("in/file", "out/moved"));
    CHECK_ERRNO(open("out/moved", O_RDONLY), EACCES);
}

TEST(the_right_to_truncate_is_fixed_when_a_file_is_opened) {
    make_folders();
    int before = CHECK_OK(open("out/file", O_RDWR));
    confine(TRUNCATE, "in", TRUNCATE);
    CHECK_ERRNO(truncate("out/file", 0), EACCES);
    CHECK_ERRNO(open("out/file", O_RDONLY | O_TRUNC), EACCES);
    CHECK_ERRNO(ftruncate(CHECK_OK(open("out/file", O_RDWR)), 0), EACCES);
    CHECK_STR(text_of("out/file"), "outside");
    CHECK_OK(creat("out/new", 0644));
    CHECK_OK(open("/dev/null", O_WRONLY | O_TRUNC));
    CHECK_OK(ftruncate(before, 3));
    CHECK_OK(truncate("in/file", 2));
    CHECK_OK(ftruncate(CHECK_OK(open("in/file", O_RDWR)), 1));
}

TEST(a_device_that_is_opened_without_the_right_takes_only_common_ioctls) {
    int before = CHECK_OK(open("/dev/null", O_RDWR)), file = file_with("file", "abc");
    struct winsize size;
    confine(IOCTL_DEV, ".", IOCTL_DEV);
    int after = CHECK_OK(open("/dev/null", O_RDWR));
    CHECK_ERRNO(ioctl(before, TIOCGWINSZ, &size), ENOTTY);
    CHECK_ERRNO(ioctl(after, TIOCGWINSZ, &size), EACCES);
    CHECK_OK(ioctl(after, FIOCLEX));
    set_nonblocking(after, 1);
    CHECK_EQ(ask(file, FIONREAD), 3);
}

TEST(rules_reach_through_mounts_and_the_mounts_cannot_change) {
    enter_own_mounts();
    make_folders();
    new_tmpfs("in/mounted", 0, "");
    put("in/mounted/file", "mounted");
    CHECK_OK(mkdir("in/bound", 0755));
    CHECK_OK(mount("out", "in/bound", NULL, MS_BIND, NULL));
    enforce(new_ruleset(0, BIND_TCP, 0));
    new_tmpfs("still", 0, "");
    confine(READ_FILE, "in", READ_FILE);
    CHECK_STR(text_of("in/mounted/file"), "mounted");
    CHECK_STR(text_of("in/bound/file"), "outside");
    CHECK_ERRNO(open("out/file", O_RDONLY), EACCES);
    CHECK_ERRNO(mount("out", "in", NULL, MS_BIND, NULL), EPERM);
    CHECK_ERRNO(mount(NULL, "still", NULL, MS_REMOUNT | MS_RDONLY, NULL), EPERM);
    CHECK_ERRNO(umount("still"), EPERM);
    CHECK_ERRNO(syscall(SYS_move_mount, AT_FDCWD, "still", AT_FDCWD, "in", 0), EPERM);
    CHECK_ERRNO(syscall(SYS_pivot_root, "still", "still"), EPERM);
    CHECK_OK(chroot("in/mounted"));
    CHECK_STR(text_of("/file"), "mounted");
}

TEST(tcp_binds_and_connects_only_to_allowed_ports) {
    struct address open = name_of(listening(LOOPBACK, SOCK_STREAM, 4));
    struct address shut = name_of(listening(LOOPBACK, SOCK_STREAM, 4));
    int ruleset = new_ruleset(0, BIND_TCP | CONNECT_TCP, 0);
    CHECK_OK(add_port_rule(ruleset, port_of(open), CONNECT_TCP));
    CHECK_OK(add_port_rule(ruleset, 0, BIND_TCP));
    enforce(ruleset);
    int fd = socket_for(open, SOCK_STREAM);
    CHECK_ERRNO(bind_to(fd, open), EACCES);
    CHECK_OK(bind_to(fd, LOOPBACK));
    CHECK_ERRNO(connect_to(fd, shut), EACCES);
    CHECK_OK(connect_to(fd, open));
    CHECK_OK(connect(fd, &(struct sockaddr){AF_UNSPEC}, sizeof(struct sockaddr)));
    CHECK_OK(connect_to(socket_for(shut, SOCK_DGRAM), shut));
}

static int unnamed(int type) {
    int fd = CHECK_OK(socket(AF_UNIX, type, 0));
    CHECK_OK(bind(fd, &(struct sockaddr){AF_UNIX}, sizeof(sa_family_t)));
    if (type == SOCK_STREAM) CHECK_OK(listen(fd, 4));
    return fd;
}

TEST(abstract_sockets_outside_a_scope_cannot_be_reached) {
    struct address stream = name_of(unnamed(SOCK_STREAM)), datagram = name_of(unnamed(SOCK_DGRAM));
    int before = connected(datagram, SOCK_DGRAM);
    scope(SCOPE_SOCKETS);
    CHECK_ERRNO(connect_to(socket_for(stream, SOCK_STREAM), stream), EPERM);
    CHECK_ERRNO(send_to(socket_for(datagram, SOCK_DGRAM), datagram, "no"), EPERM);
    say(before, "yes");
    CHECK_OK(send_to(before, datagram, "also by name"));
    struct address inside = name_of(unnamed(SOCK_STREAM));
    connected(inside, SOCK_STREAM);
    confine(MAKE_FIFO, ".", MAKE_FIFO);
    connected(inside, SOCK_STREAM);
    scope(SCOPE_SOCKETS);
    CHECK_ERRNO(connect_to(socket_for(inside, SOCK_STREAM), inside), EPERM);
}

TEST(signals_do_not_leave_their_scope) {
    pid_t outside = IN_CHILD(pause());
    CHECK_EXITS(IN_CHILD({
        scope(SCOPE_SIGNALS);
        CHECK_ERRNO(kill(outside, SIGKILL), EPERM);
        CHECK_ERRNO(kill(getppid(), 0), EPERM);
        CHECK_ERRNO(syscall(SYS_pidfd_send_signal, syscall(SYS_pidfd_open, outside, 0), SIGKILL, NULL, 0), EPERM);
        struct pair ends = new_pipe(0);
        CHECK_OK(fcntl(ends.in, F_SETOWN, outside));
        CHECK_OK(fcntl(ends.in, F_SETFL, O_ASYNC));
        say(ends.out, "SIGIO would kill");
        pid_t inside = IN_CHILD(scope(SCOPE_SIGNALS), pause());
        CHECK_OK(kill(inside, SIGTERM));
        CHECK_KILLED(inside, SIGTERM);
    }), 0);
    CHECK_OK(kill(outside, SIGTERM));
    CHECK_KILLED(outside, SIGTERM);
}

TEST(only_tasks_within_a_domain_can_be_traced_from_it) {
    char path[32], byte = 0;
    struct iovec vector = {&byte, 1};
    pid_t outside = IN_CHILD(pause());
    CHECK_EXITS(IN_CHILD({
        enforce(new_ruleset(0, BIND_TCP, 0));
        CHECK_ERRNO(ptrace(PTRACE_SEIZE, outside, 0, 0), EPERM);
        CHECK_ERRNO(process_vm_readv(outside, &vector, 1, &vector, 1, 0), EPERM);
        snprintf(path, sizeof path, "/proc/%d/mem", outside);
        CHECK_ERRNO(open(path, O_RDONLY), EACCES);
        snprintf(path, sizeof path, "/proc/%d/cwd/.", outside);
        CHECK_ERRNO(open(path, O_PATH), EACCES);
        CHECK_EXITS(IN_CHILD(CHECK_OK(ptrace(PTRACE_TRACEME, 0, 0, 0))), 0);
        pid_t inside = IN_CHILD(enforce(new_ruleset(0, BIND_TCP, 0)), pause());
        CHECK_OK(ptrace(PTRACE_SEIZE, inside, 0, 0));
        kill(inside, SIGKILL);
    }), 0);
    struct pair go = new_pipe(0);
    pid_t early = IN_CHILD(hear(go.in); CHECK_ERRNO(ptrace(PTRACE_TRACEME, 0, 0, 0), EPERM));
    enforce(new_ruleset(0, BIND_TCP, 0));
    say(go.out, "!");
    CHECK_EXITS(early, 0);
}

TEST(landlock_is_among_the_security_modules) {
    uint64_t ids[32], context[8] = {ID_LANDLOCK, 0, 32};
    uint32_t size = 1;
    CHECK_ERRNO(syscall(LSM_LIST, ids, &size, 0), E2BIG);
    CHECK_ERRNO(syscall(LSM_LIST, ids, &size, 1), EINVAL);
    int count = CHECK_OK(syscall(LSM_LIST, ids, &size, 0));
    CHECK_EQ(size, count * sizeof *ids);
    CHECK(memmem(ids, size, &(uint64_t){ID_LANDLOCK}, sizeof *ids));
    size = sizeof context;
    CHECK_ERRNO(syscall(LSM_GET, 0, context, &size, 0), EINVAL);
    CHECK_ERRNO(syscall(LSM_GET, ATTR_CURRENT, context, &size, 1), EOPNOTSUPP);
    CHECK_EQ(size, 0);
    CHECK_ERRNO(syscall(LSM_SET, ATTR_CURRENT, context, 8, 0), EINVAL);
    CHECK_ERRNO(syscall(LSM_SET, ATTR_CURRENT, context, PAGE + 1, 0), E2BIG);
    CHECK_ERRNO(syscall(LSM_SET, ATTR_CURRENT, context, sizeof context, 0), EOPNOTSUPP);
}
