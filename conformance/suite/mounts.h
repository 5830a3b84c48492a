// Helpers for the cases that mount. Include this in place of check.h.
#pragma once

#include "files.h"

#include <sched.h>
#include <sys/mount.h>
#include <sys/statvfs.h>

// Becomes root of a new user namespace, with a mount namespace that it owns.
static inline void enter_less_privileged(void) {
    char users[32], groups[32];
    snprintf(users, sizeof users, "0 %d 1", geteuid());
    snprintf(groups, sizeof groups, "0 %d 1", getegid());
    CHECK_OK(unshare(CLONE_NEWUSER | CLONE_NEWNS));
    put("/proc/self/setgroups", "deny");
    put("/proc/self/uid_map", users);
    put("/proc/self/gid_map", groups);
}

static inline void set_propagation(const char *path, unsigned long kind) {
    CHECK_OK(mount(NULL, path, NULL, kind, NULL));
}

// Moves to a mount namespace that shares nothing, and to the root of an empty tmpfs there.
static inline void enter_own_mounts(void) {
    char here[PATH_MAX];
    if (geteuid() != 0 || unshare(CLONE_NEWNS) != 0) enter_less_privileged();
    set_propagation("/", MS_REC | MS_PRIVATE);
    CHECK(getcwd(here, sizeof here));
    CHECK_OK(mount("scratch", here, "tmpfs", 0, "mode=755"));
    CHECK_OK(chdir(here));
}

static inline void new_tmpfs(const char *path, unsigned long flags, const char *options) {
    mkdir(path, 0755);
    CHECK_OK(mount("memory", path, "tmpfs", flags, options));
}

static inline void new_bind(const char *source, const char *path, unsigned long flags) {
    mkdir(path, 0755);
    CHECK_OK(mount(source, path, NULL, MS_BIND | flags, NULL));
}

static inline bool is_there(const char *path) { return access(path, F_OK) == 0; }

static inline struct statvfs usage_of(const char *path) {
    struct statvfs usage;
    CHECK_OK(statvfs(path, &usage));
    return usage;
}

// The last line of mountinfo for the mount at `path`, from its root on and without that path.
static inline const char *described(const char *path) {
    static char text[PATH_MAX + 64];
    char line[2 * PATH_MAX], wanted[PATH_MAX], root[PATH_MAX / 2], point[PATH_MAX];
    FILE *list = fopen("/proc/self/mountinfo", "r");
    CHECK(list && realpath(path, wanted));
    text[0] = 0;
    for (int rest; fgets(line, sizeof line, list);) {
        CHECK_EQ(sscanf(line, "%*d %*d %*d:%*d %2047s %4095s%n", root, point, &rest), 2);
        if (strcmp(point, wanted) == 0) snprintf(text, sizeof text, "%s%.999s", root, line + rest);
    }
    fclose(list);
    return text;
}

#define CHECK_DESCRIBED(path, part)                                                                \
    (strstr(described(path), part) ? (void)0 : FAIL("no \"%s\" in %s", part, described(path)))
