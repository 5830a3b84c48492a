// The calls that work on mounts by descriptor, and those that ask about mounts.
#include "mounts.h"

enum { STATMOUNT = 457, LISTMOUNT = 458, OPEN_TREE_ATTR = 467, UNIQUE_ID = 0x4000, BENEATH = 0x200 };
enum { MOUNT_BASIC = 0x2, MOUNT_ROOT = 0x8, MOUNT_POINT = 0x10, FS_TYPE = 0x20 };

struct request {
    uint32_t size, spare;
    uint64_t mount, parameter;
};

struct status {
    uint32_t size, options;
    uint64_t mask, device, magic;
    uint32_t fs_flags, fs_type;
    uint64_t id, parent_id, old_ids, attributes, propagation, groups[3];
    uint32_t root, mount_point;
    uint64_t spare[50];
    char strings[PATH_MAX];
};

static uint64_t id_of(const char *path) {
    struct statx status;
    CHECK_OK(statx(AT_FDCWD, path, 0, UNIQUE_ID, &status));
    CHECK(status.stx_mask & UNIQUE_ID);
    return status.stx_mnt_id;
}

static int attach(int tree, const char *path, int flags) {
    mkdir(path, 0755);
    return move_mount(tree, "", AT_FDCWD, path, MOVE_MOUNT_F_EMPTY_PATH | flags);
}

TEST(a_file_system_is_configured_made_and_attached_in_steps) {
    enter_own_mounts();
    CHECK_ERRNO(fsopen("nonesuch", 0), ENODEV);
    CHECK_ERRNO(fsopen("tmpfs", 2), EINVAL);
    int context = CHECK_OK(fsopen("tmpfs", FSOPEN_CLOEXEC));
    CHECK_OK(fsconfig(context, FSCONFIG_SET_STRING, "size", "8k", 0));
    CHECK_OK(fsconfig(context, FSCONFIG_SET_STRING, "source", "steps", 0));
    CHECK_OK(fsconfig(context, FSCONFIG_SET_FLAG, "sync", NULL, 0));
    CHECK_ERRNO(fsconfig(context, FSCONFIG_SET_FLAG, "nonesuch", NULL, 0), EINVAL);
    CHECK_ERRNO(fsconfig(context, FSCONFIG_SET_FLAG, "ro", "value", 0), EINVAL);
    CHECK_ERRNO(fsconfig(context, 99, NULL, NULL, 0), EOPNOTSUPP);
    CHECK_ERRNO(fsmount(context, 0, 0), EINVAL);
    CHECK_OK(fsconfig(context, FSCONFIG_CMD_CREATE, NULL, NULL, 0));
    CHECK_ERRNO(fsconfig(context, FSCONFIG_CMD_CREATE, NULL, NULL, 0), EBUSY);
    int tree = CHECK_OK(fsmount(context, 0, MOUNT_ATTR_NOEXEC));
    CHECK_OK(mkdirat(tree, "early", 0755));
    CHECK_OK(attach(tree, "a", 0));
    close(tree);
    CHECK(is_there("a/early"));
    CHECK_DESCRIBED("a", " rw,noexec,relatime - tmpfs steps rw,sync,size=8k");
}

TEST(a_picked_file_system_can_be_reconfigured) {
    enter_own_mounts();
    new_tmpfs("a", 0, "size=8k");
    CHECK_OK(mkdir("plain", 0755));
    CHECK_ERRNO(fspick(AT_FDCWD, "plain", 0), EINVAL);
    int context = CHECK_OK(fspick(AT_FDCWD, "a", 0));
    CHECK_OK(fsconfig(context, FSCONFIG_SET_STRING, "size", "16k", 0));
    CHECK_OK(fsconfig(context, FSCONFIG_SET_FLAG, "ro", NULL, 0));
    CHECK_OK(fsconfig(context, FSCONFIG_CMD_RECONFIGURE, NULL, NULL, 0));
    CHECK_DESCRIBED("a", " memory ro,size=16k");
}

TEST(a_cloned_tree_lasts_only_if_it_is_attached) {
    enter_own_mounts();
    new_tmpfs("a", 0, NULL);
    new_tmpfs("a/inner", 0, NULL);
    put("a/inner/file", "");
    CHECK_ERRNO(open_tree(AT_FDCWD, "a", AT_RECURSIVE), EINVAL);
    CHECK_EQ(fcntl(open_tree(AT_FDCWD, "a", 0), F_GETFL), O_PATH);
    int tree = CHECK_OK(open_tree(AT_FDCWD, "a", OPEN_TREE_CLONE | AT_RECURSIVE));
    int inside = CHECK_OK(openat(tree, ".", O_PATH));
    CHECK_OK(faccessat(inside, "inner/file", F_OK, 0));
    close(tree);
    CHECK_EQ(attach(inside, "b", 0), -1);
    struct mount_attr attr = {.attr_set = MOUNT_ATTR_RDONLY};
    int flags = OPEN_TREE_CLONE | AT_RECURSIVE;
    CHECK_OK(attach(syscall(OPEN_TREE_ATTR, AT_FDCWD, "a", flags, &attr, sizeof attr), "b", 0));
    CHECK_ERRNO(unlink("b/inner/file"), EROFS);
}

TEST(a_mount_can_be_put_beneath_another) {
    enter_own_mounts();
    new_tmpfs("old", 0, "size=4k");
    new_tmpfs("new", 0, "size=8k");
    CHECK_OK(attach(open_tree(AT_FDCWD, "new", OPEN_TREE_CLONE), "old", BENEATH));
    CHECK_EQ(usage_of("old").f_blocks, 1);
    CHECK_OK(umount("old"));
    CHECK_EQ(usage_of("old").f_blocks, 2);
}

TEST(mount_setattr_changes_all_mounts_or_none) {
    enter_own_mounts();
    new_tmpfs("a", 0, NULL);
    new_tmpfs("a/inner", 0, NULL);
    int fd = file_with("a/inner/file", "");
    struct mount_attr attr = {MOUNT_ATTR_RDONLY | MOUNT_ATTR_NOATIME, 0, MS_SHARED, 0};
    CHECK_ERRNO(mount_setattr(AT_FDCWD, "a", AT_RECURSIVE, &attr, sizeof attr), EINVAL);
    attr.attr_clr = MOUNT_ATTR__ATIME;
    CHECK_ERRNO(mount_setattr(AT_FDCWD, "a", AT_RECURSIVE, &attr, 8), EINVAL);
    CHECK_ERRNO(mount_setattr(AT_FDCWD, "a", AT_RECURSIVE, &attr, sizeof attr), EBUSY);
    CHECK_DESCRIBED("a", " rw,relatime - ");
    close(fd);
    CHECK_OK(mount_setattr(AT_FDCWD, "a", AT_RECURSIVE, &attr, sizeof attr));
    CHECK_DESCRIBED("a/inner", " ro,noatime shared:");
}

TEST(statmount_describes_a_mount) {
    struct status status;
    char path[PATH_MAX];
    enter_own_mounts();
    CHECK_OK(mkdir("part", 0755));
    new_bind("part", "a", 0);
    struct request request = {sizeof request, 0, id_of("a"), MOUNT_BASIC | MOUNT_ROOT};
    request.parameter |= MOUNT_POINT | FS_TYPE;
    CHECK_OK(syscall(STATMOUNT, &request, &status, sizeof status, 0));
    CHECK_EQ(status.mask, request.parameter);
    CHECK_EQ(status.parent_id, id_of("."));
    CHECK_EQ(status.propagation, MS_PRIVATE);
    CHECK_STR(status.strings + status.fs_type, "tmpfs");
    CHECK_STR(status.strings + status.root, "/part");
    CHECK_STR(status.strings + status.mount_point, realpath("a", path));
    CHECK_ERRNO(syscall(STATMOUNT, &request, &status, 512, 0), EOVERFLOW);
    CHECK_OK(umount("a"));
    CHECK_ERRNO(syscall(STATMOUNT, &request, &status, sizeof status, 0), ENOENT);
}

TEST(listmount_goes_on_from_the_last_id) {
    uint64_t ids[4];
    enter_own_mounts();
    new_tmpfs("a", 0, NULL);
    new_tmpfs("a/inner", 0, NULL);
    struct request request = {sizeof request, 0, id_of("."), 0};
    CHECK_EQ(syscall(LISTMOUNT, &request, ids, 1, 0), 1);
    CHECK_EQ(request.parameter = ids[0], id_of("a"));
    CHECK_EQ(syscall(LISTMOUNT, &request, ids, 4, 0), 1);
    CHECK_EQ(ids[0], id_of("a/inner"));
    CHECK_ERRNO(syscall(LISTMOUNT, &request, ids, 4, 2), EINVAL);
}

TEST(ustat_counts_what_is_free) {
    uint64_t usage[4];
    enter_own_mounts();
    new_tmpfs("a", 0, "size=8k,nr_inodes=5");
    CHECK_OK(syscall(SYS_ustat, status_of("a").st_dev, usage));
    CHECK_EQ((int)usage[0], 2);
    CHECK_EQ(usage[1], 4);
    CHECK_ERRNO(syscall(SYS_ustat, -1, usage), EINVAL);
}

TEST(sysfs_translates_between_types_and_their_numbers) {
    char name[64];
    long index = CHECK_OK(syscall(SYS_sysfs, 1, "tmpfs"));
    CHECK_OK(syscall(SYS_sysfs, 2, index, name));
    CHECK_STR(name, "tmpfs");
    CHECK_ERRNO(syscall(SYS_sysfs, 2, syscall(SYS_sysfs, 3), name), EINVAL);
    CHECK_ERRNO(syscall(SYS_sysfs, 1, "nonesuch"), EINVAL);
}
