// Control groups of version 2. Each case works in a new group below its own.
#include "cgroups.h"

#include <linux/sched.h>
#include <poll.h>

static const char *number(int value) {
    static char text[16];
    snprintf(text, sizeof text, "%d\n", value);
    return text;
}

// The line of the unified hierarchy.
static const char *group_of(pid_t pid) {
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/cgroup", pid);
    const char *text = text_of(path);
    return strncmp(text, "0::", 3) == 0 ? text + 3 : strstr(text, "\n0::") + 4;
}

static pid_t sleeper_in(const char *procs) {
    pid_t child = IN_CHILD(pause());
    CHECK_OK(write_to(procs, number(child)));
    return child;
}

TEST(cgroup_is_mounted_only_by_the_owner_of_its_namespace) {
    enter_less_privileged();
    CHECK_OK(mkdir("groups", 0755));
    CHECK_ERRNO(mount("groups", "groups", "cgroup2", 0, NULL), EPERM);
    CHECK_OK(unshare(CLONE_NEWCGROUP));
    CHECK_OK(mount("groups", "groups", "cgroup2", 0, NULL));
    CHECK_STR(group_of(getpid()), "/\n");
    CHECK(is_there("groups/cgroup.procs") && is_there("groups/cgroup.controllers"));
}

TEST(cgroup_lists_each_member_to_a_reader_that_removes_them_as_it_goes) {
    enter_own_group();
    CHECK_OK(mkdir("a", 0755));
    for (int i = 0; i < 6; i++) sleeper_in("a/cgroup.procs");
    FILE *list = fopen("a/cgroup.procs", "r");
    setbuf(list, NULL);
    int count = 0;
    for (char line[16]; fgets(line, sizeof line, list); count++) {
        CHECK_GT(atoi(line), 0);
        CHECK_OK(kill(atoi(line), SIGKILL));
        CHECK_KILLED(atoi(line), SIGKILL);
    }
    CHECK_EQ(count, 6);
}

TEST(cgroup_starts_empty_and_without_controllers) {
    enter_own_group();
    CHECK_OK(mkdir("a", 0755));
    CHECK_STR(text_of("a/cgroup.procs"), "");
    CHECK_STR(text_of("a/cgroup.controllers"), "");
    CHECK_STR(text_of("a/cgroup.subtree_control"), "");
    CHECK_STR(text_of("a/cgroup.type"), "domain\n");
    CHECK_STR(text_of("a/cgroup.events"), "populated 0\nfrozen 0\n");
    CHECK_ERRNO(write_to("a/cgroup.subtree_control", "+memory"), ENOENT);
    CHECK_ERRNO(write_to("a/cgroup.subtree_control", "+nonsense"), EINVAL);
    CHECK_ERRNO(write_to("a/cgroup.type", "domain"), EINVAL);
    CHECK_ERRNO(open("a/new", O_WRONLY | O_CREAT, 0644), EACCES);
    CHECK_ERRNO(unlink("a/cgroup.procs"), EPERM);
    CHECK_ERRNO(mkdir("a", 0755), EEXIST);
    CHECK_ERRNO(mkdir("two\nlines", 0755), EINVAL);
    int procs = CHECK_OK(open("a/cgroup.procs", O_WRONLY));
    CHECK_OK(rmdir("a"));
    CHECK_ERRNO(write(procs, "0", 1), ENODEV);
}

TEST(cgroup_has_the_processes_that_are_moved_or_born_there) {
    enter_own_group();
    CHECK(mkdir("a", 0755) == 0 && mkdir("a/b", 0755) == 0);
    pid_t child = sleeper_in("a/b/cgroup.procs");
    CHECK_STR(group_of(child), "/a/b\n");
    CHECK_STR(text_of("a/b/cgroup.procs"), number(child));
    CHECK_STR(text_of("a/b/cgroup.threads"), number(child));
    CHECK_STR(text_of("a/cgroup.procs"), "");
    CHECK_STR(text_of("a/cgroup.events"), "populated 1\nfrozen 0\n");
    CHECK_ERRNO(rmdir("a/b"), EBUSY);
    CHECK_ERRNO(rmdir("a"), EBUSY);
    CHECK_ERRNO(write_to("a/cgroup.procs", "pid"), EINVAL);
    CHECK_ERRNO(write_to("a/cgroup.procs", "30000"), ESRCH);
    CHECK_OK(write_to("a/cgroup.procs", "0"));
    CHECK_EXITS(IN_CHILD(CHECK_STR(group_of(getpid()), "/a\n")), 0);
}

TEST(cgroup_kill_ends_all_below_and_events_tell_of_it) {
    enter_own_group();
    CHECK(mkdir("a", 0755) == 0 && mkdir("a/b", 0755) == 0);
    pid_t near = sleeper_in("a/cgroup.procs"), far = sleeper_in("a/b/cgroup.procs");
    struct pollfd events = {CHECK_OK(open("a/cgroup.events", O_RDONLY)), POLLPRI, 0};
    CHECK_STR(text_in(events.fd), "populated 1\nfrozen 0\n");
    CHECK_ERRNO(write_to("a/cgroup.kill", "2"), ERANGE);
    CHECK_OK(write_to("a/cgroup.kill", "1"));
    do CHECK_EQ(poll(&events, 1, -1), 1);
    while (strstr(text_in(events.fd), "populated 1"));
    CHECK_KILLED(near, SIGKILL);
    CHECK_KILLED(far, SIGKILL);
    CHECK(rmdir("a/b") == 0 && rmdir("a") == 0);
}

TEST(cgroup_namespace_has_its_own_root) {
    enter_own_group();
    CHECK(mkdir("a", 0755) == 0 && mkdir("a/inner", 0755) == 0 && mkdir("b", 0755) == 0);
    pid_t other = sleeper_in("b/cgroup.procs");
    CHECK_OK(write_to("a/cgroup.procs", "0"));
    CHECK_OK(unshare(CLONE_NEWCGROUP));
    CHECK_STR(group_of(getpid()), "/\n");
    CHECK_STR(group_of(other), "/../b\n");
    CHECK_OK(mkdir("../../view", 0755));
    CHECK_OK(mount("groups", "../../view", "cgroup2", 0, NULL));
    CHECK(is_there("../../view/inner") && !is_there("../../view/a"));
}

TEST(cgroup_limits_the_groups_below_it) {
    enter_own_group();
    CHECK_STR(text_of("cgroup.max.depth"), "max\n");
    CHECK_OK(write_to("cgroup.max.depth", "1"));
    CHECK_OK(write_to("cgroup.max.descendants", "2"));
    CHECK_OK(mkdir("a", 0755));
    CHECK_ERRNO(mkdir("a/deeper", 0755), EAGAIN);
    CHECK_OK(mkdir("b", 0755));
    CHECK_ERRNO(mkdir("c", 0755), EAGAIN);
    CHECK(strstr(text_of("cgroup.stat"), "nr_descendants 2\n"));
}

TEST(cgroup_move_needs_the_right_to_the_common_ancestor) {
    enter_own_group();
    CHECK(mkdir("given", 0755) == 0 && mkdir("other", 0755) == 0);
    CHECK_OK(chown("given", CHECK_NOBODY, CHECK_NOBODY));
    CHECK_OK(chown("given/cgroup.procs", CHECK_NOBODY, CHECK_NOBODY));
    pid_t outsider = sleeper_in("other/cgroup.procs");
    CHECK_OK(write_to("given/cgroup.procs", "0"));
    CHECK_OK(setuid(CHECK_NOBODY));
    CHECK_OK(mkdir("given/own", 0755));
    CHECK_OK(write_to("given/own/cgroup.procs", "0"));
    CHECK_ERRNO(write_to("given/own/cgroup.procs", number(outsider)), EACCES);
    CHECK_ERRNO(open("given/cgroup.kill", O_WRONLY), EACCES);
    CHECK_ERRNO(mkdir("other/own", 0755), EACCES);
}

TEST(cgroup_can_be_chosen_by_clone3) {
    enter_own_group();
    CHECK_OK(mkdir("a", 0755));
    struct clone_args args = {.flags = CLONE_INTO_CGROUP, .exit_signal = SIGCHLD};
    args.cgroup = CHECK_OK(open("/", O_RDONLY));
    CHECK_ERRNO(syscall(SYS_clone3, &args, sizeof args), EBADF);
    args.cgroup = CHECK_OK(open("a", O_RDONLY));
    pid_t child = CHECK_OK(syscall(SYS_clone3, &args, sizeof args));
    if (child == 0) pause();
    CHECK_STR(group_of(child), "/a\n");
}
