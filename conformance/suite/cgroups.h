// Lets a case work in a new control group below its own.
#pragma once
#include "mounts.h"

static char top[64];

static int remove_group(const char *path, const struct stat *stat, int type, struct FTW *walk) {
    (void)stat, (void)walk;
    return type == FTW_DP ? rmdir(path) : 0;
}

// Goes on in a child that is in a new group, which is its current folder and the root of its cgroup
// namespace. The parent removes the group however the child ends, since the groups are the host's.
static void enter_own_group(void) {
    SKIP_UNLESS_ROOT();
    enter_own_mounts();
    CHECK_OK(unshare(CLONE_NEWCGROUP));
    CHECK_OK(mkdir("outer", 0755));
    CHECK_OK(mount("groups", "outer", "cgroup2", 0, NULL));
    CHECK(mkdtemp(strcpy(top, "outer/check.XXXXXX")));
    pid_t child = CHECK_OK(fork());
    if (child == 0) {
        CHECK_OK(chmod(top, 0755));
        CHECK_OK(chdir(top));
        CHECK_OK(write_to("cgroup.procs", "0"));
        CHECK_OK(unshare(CLONE_NEWCGROUP));
        return;
    }
    int status = check_wait(child);
    CHECK_OK(chdir(top));
    write_to("cgroup.kill", "1");
    while (strstr(text_of("cgroup.events"), "populated 1")) usleep(1000);
    CHECK_OK(chdir("../.."));
    CHECK_OK(nftw(top, remove_group, 8, FTW_DEPTH | FTW_PHYS));
    close(CHECK_END);
    _exit(status != 0);
}
