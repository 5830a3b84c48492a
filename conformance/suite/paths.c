// The path walk, and making, removing, moving and listing names.
#include "files.h"

#include <linux/openat2.h>
#include <pthread.h>

static int open_resolving(int at, const char *path, uint64_t resolve) {
    struct open_how how = {.flags = O_RDONLY, .resolve = resolve};
    return syscall(SYS_openat2, at, path, &how, sizeof how);
}

TEST(bad_paths_get_their_own_errors) {
    char path[PATH_MAX + 1] = {0};
    put("file", "");
    CHECK_ERRNO(open("", O_RDONLY), ENOENT);
    CHECK_ERRNO(open("missing/file", O_RDONLY | O_CREAT, 0644), ENOENT);
    CHECK_ERRNO(open("file/below", O_RDONLY), ENOTDIR);
    CHECK_ERRNO(open("file/.", O_RDONLY), ENOTDIR);
    CHECK_ERRNO(open("file/..", O_RDONLY), ENOTDIR);
    CHECK_ERRNO(syscall(SYS_open, edge_of_memory(), O_RDONLY), EFAULT);
    CHECK_ERRNO(mkdir(memset(path, 'x', NAME_MAX + 1), 0755), ENAMETOOLONG);
    CHECK_OK(mkdir(path + 1, 0755));
    CHECK_ERRNO(chdir(memset(path, '/', PATH_MAX)), ENAMETOOLONG);
    CHECK_OK(chdir(path + 1));
}

TEST(trailing_slash_demands_a_directory) {
    put("file", "");
    CHECK_OK(mkdir("directory//", 0755));
    CHECK_OK(symlink("directory", "link"));
    CHECK(S_ISDIR(status_of("link/").st_mode));
    CHECK_ERRNO(open("file/", O_RDONLY), ENOTDIR);
    CHECK_ERRNO(open("new/", O_WRONLY | O_CREAT, 0644), EISDIR);
    CHECK_ERRNO(unlink("file/"), ENOTDIR);
    CHECK_ERRNO(rmdir("link/"), ENOTDIR);
    CHECK_ERRNO(rename("file", "new/"), ENOTDIR);
    CHECK_ERRNO(symlink("file", "new/"), ENOENT);
    CHECK_ERRNO(link("file", "new/"), ENOENT);
    CHECK_OK(rename("directory/", "new/"));
}

TEST(dot_dot_leads_to_the_real_parent) {
    CHECK_OK(mkdir("a", 0755));
    CHECK_OK(mkdir("a/b", 0755));
    CHECK_OK(symlink("a/b", "link"));
    CHECK_EQ(status_of("link/..").st_ino, status_of("a").st_ino);
    CHECK_EQ(status_of("/../..").st_ino, status_of("/").st_ino);
    CHECK_EQ(status_of("/proc/..").st_dev, status_of("/").st_dev);
}

TEST(forty_symlinks_are_followed_and_no_more) {
    char name[16], target[16];
    put("0", "end");
    for (int i = 1; i <= 41; i++) {
        sprintf(name, "%d", i), sprintf(target, "%d", i - 1);
        CHECK_OK(symlink(target, name));
    }
    CHECK_STR(text_of("40"), "end");
    CHECK_ERRNO(open("41", O_RDONLY), ELOOP);
    CHECK_ERRNO(open("1", O_RDONLY | O_NOFOLLOW), ELOOP);
}

TEST(create_follows_a_dangling_symlink_unless_exclusive) {
    CHECK_OK(symlink("target", "link"));
    CHECK_ERRNO(open("link", O_WRONLY | O_CREAT | O_EXCL, 0644), EEXIST);
    CHECK_ERRNO(open("link", O_WRONLY | O_CREAT | O_NOFOLLOW, 0644), ELOOP);
    CHECK_ERRNO(mkdir("link", 0755), EEXIST);
    put("link", "through");
    CHECK_STR(text_of("target"), "through");
}

TEST(readlink_truncates_and_adds_no_nul) {
    char buffer[8] = "-------";
    CHECK_OK(symlink("target", "link"));
    CHECK_EQ(status_of("link").st_size, 6);
    CHECK_EQ(readlink("link", buffer, 3), 3);
    CHECK_STR(buffer, "tar----");
    CHECK_ERRNO(syscall(SYS_readlink, "link", buffer, 0), EINVAL);
    CHECK_ERRNO(readlink(".", buffer, 8), EINVAL);
    CHECK_ERRNO(symlink("", "empty"), ENOENT);
}

TEST(open_checks_the_type_of_the_file) {
    put("file", "");
    CHECK_ERRNO(open(".", O_WRONLY), EISDIR);
    CHECK_ERRNO(open(".", O_RDONLY | O_CREAT, 0644), EISDIR);
    CHECK_ERRNO(open(".", O_RDONLY | O_CREAT | O_EXCL, 0644), EEXIST);
    CHECK_ERRNO(open("file", O_RDONLY | O_DIRECTORY), ENOTDIR);
    CHECK_OK(mknod("socket", S_IFSOCK | 0644, 0));
    CHECK_ERRNO(open("socket", O_RDONLY), ENXIO);
    CHECK_ERRNO(mknod("directory", S_IFDIR | 0755, 0), EPERM);
}

TEST(maker_of_a_read_only_file_may_write_it) {
    int fd = CHECK_OK(open("file", O_RDWR | O_CREAT | O_EXCL, 0466));
    CHECK_EQ(write(fd, "x", 1), 1);
    CHECK_EQ(status_of("file").st_mode, S_IFREG | 0444);
    CHECK_EQ(umask(07777), 022);
    CHECK_EQ(umask(0), 0777);
}

TEST(relative_paths_start_at_the_descriptor) {
    CHECK_OK(mkdir("old", 0755));
    put("old/file", "inside");
    int directory = CHECK_OK(open("old", O_PATH));
    CHECK_OK(rename("old", "new"));
    int file = CHECK_OK(openat(directory, "file", O_RDONLY));
    CHECK_STR(text_in(file), "inside");
    CHECK_ERRNO(openat(file, "below", O_RDONLY), ENOTDIR);
    CHECK_ERRNO(openat(999, "file", O_RDONLY), EBADF);
    CHECK_OK(openat(999, "/", O_RDONLY));
}

TEST(path_descriptor_names_a_file_and_does_no_more) {
    char buffer[8];
    CHECK_OK(symlink("target", "link"));
    int fd = CHECK_OK(open("link", O_PATH | O_NOFOLLOW | O_RDWR));
    CHECK(S_ISLNK(status_in(fd).st_mode));
    CHECK_EQ(readlinkat(fd, "", buffer, sizeof buffer), 6);
    CHECK_EQ(fcntl(fd, F_GETFL), O_PATH | O_NOFOLLOW);
    CHECK_ERRNO(read(fd, buffer, 1), EBADF);
    CHECK_ERRNO(fchmod(fd, 0600), EBADF);
    CHECK_ERRNO(fcntl(fd, F_SETFL, O_NONBLOCK), EBADF);
}

TEST(openat2_holds_the_walk_to_its_limits) {
    CHECK_OK(mkdir("root", 0755));
    put("root/file", "inside");
    CHECK_OK(symlink("/file", "root/absolute"));
    int root = CHECK_OK(open("root", O_PATH));
    CHECK_ERRNO(open_resolving(root, "../root/file", RESOLVE_BENEATH), EXDEV);
    CHECK_ERRNO(open_resolving(root, "absolute", RESOLVE_BENEATH), EXDEV);
    CHECK_ERRNO(open_resolving(root, "absolute", RESOLVE_NO_SYMLINKS), ELOOP);
    CHECK_STR(text_in(open_resolving(root, "/../../absolute", RESOLVE_IN_ROOT)), "inside");
    CHECK_ERRNO(open_resolving(AT_FDCWD, "/proc/self", RESOLVE_NO_XDEV), EXDEV);
    CHECK_ERRNO(open_resolving(AT_FDCWD, proc_path(root), RESOLVE_NO_MAGICLINKS), ELOOP);
    CHECK_ERRNO(open_resolving(root, "file", RESOLVE_BENEATH | RESOLVE_IN_ROOT), EINVAL);
}

TEST(unlinked_file_lives_on_while_it_is_open) {
    int fd = file_with("file", "old"), reader = CHECK_OK(open("file", O_RDONLY));
    CHECK_OK(unlink("file"));
    put("file", "new");
    CHECK_EQ(status_in(fd).st_nlink, 0);
    CHECK_EQ(pwrite(fd, "er", 2, 3), 2);
    CHECK_OK(fchmod(fd, 0600));
    CHECK_STR(text_in(reader), "older");
    CHECK_STR(text_of(proc_path(fd)), "older");
    CHECK(strstr(target_of(proc_path(fd)), "/file (deleted)"));
    CHECK_EQ(status_of("file").st_mode & 0777, 0644);
}

TEST(hard_links_are_one_file) {
    CHECK_OK(mkdir("directory", 0755));
    put("first", "one");
    CHECK_OK(link("first", "directory/second"));
    CHECK_EQ(status_of("first").st_nlink, 2);
    CHECK_EQ(status_of("first").st_ino, status_of("directory/second").st_ino);
    put("directory/second", "three");
    CHECK_EQ(status_of("first").st_size, 5);
    CHECK_OK(rename("first", "directory/second"));
    CHECK_OK(unlink("first"));
    CHECK_EQ(status_of("directory/second").st_nlink, 1);
    CHECK_STR(text_of("directory/second"), "three");
    CHECK_ERRNO(link("directory", "third"), EPERM);
    CHECK_ERRNO(link("/dev/null", "third"), EXDEV);
}

TEST(link_follows_a_symlink_only_if_asked) {
    put("file", "");
    CHECK_OK(symlink("file", "symlink"));
    CHECK_OK(link("symlink", "same"));
    CHECK_OK(linkat(AT_FDCWD, "symlink", AT_FDCWD, "followed", AT_SYMLINK_FOLLOW));
    CHECK(S_ISLNK(status_of("same").st_mode));
    CHECK(S_ISREG(status_of("followed").st_mode));
}

TEST(removal_checks_the_type_and_the_name) {
    CHECK_OK(mkdir("directory", 0755));
    put("directory/file", "");
    CHECK_ERRNO(unlink("directory"), EISDIR);
    CHECK_ERRNO(rmdir("directory"), ENOTEMPTY);
    CHECK_ERRNO(rmdir("directory/file"), ENOTDIR);
    CHECK_ERRNO(rmdir("directory/."), EINVAL);
    CHECK_ERRNO(rmdir("directory/.."), ENOTEMPTY);
    CHECK_ERRNO(rmdir("/"), EBUSY);
    CHECK_ERRNO(unlinkat(AT_FDCWD, "directory/file", AT_EMPTY_PATH), EINVAL);
}

TEST(removed_directory_takes_no_new_names) {
    char path[PATH_MAX];
    ino_t parent = status_of(".").st_ino;
    CHECK_OK(mkdir("gone", 0755));
    CHECK_OK(chdir("gone"));
    CHECK_OK(rmdir("../gone"));
    CHECK_ERRNO(syscall(SYS_getcwd, path, sizeof path), ENOENT);
    CHECK_ERRNO(mkdir("new", 0755), ENOENT);
    CHECK_EQ(status_of("..").st_ino, parent);
}

TEST(directory_made_again_is_a_new_one) {
    for (int round = 0; round < 3; round++) {
        CHECK_OK(mkdir("directory", 0755));
        CHECK_STR(names_in("directory"), ". .. ");
        put("directory/file", "");
        CHECK_OK(unlink("directory/file"));
        CHECK_OK(rmdir("directory"));
    }
}

TEST(rename_refuses_what_would_break_the_tree) {
    CHECK_OK(mkdir("a", 0755));
    CHECK_OK(mkdir("a/b", 0755));
    CHECK_OK(mkdir("empty", 0755));
    put("file", "");
    CHECK_ERRNO(rename("a", "a/b/c"), EINVAL);
    CHECK_ERRNO(rename("a/b", "a"), ENOTEMPTY);
    CHECK_ERRNO(rename("empty", "a"), ENOTEMPTY);
    CHECK_ERRNO(rename("file", "empty"), EISDIR);
    CHECK_ERRNO(rename("empty", "file"), ENOTDIR);
    CHECK_ERRNO(rename("a/.", "new"), EBUSY);
    CHECK_ERRNO(rename("file", "/proc/file"), EXDEV);
    CHECK_OK(rename("a", "empty"));
    CHECK_STR(names_in("."), ". .. empty file ");
    CHECK_STR(names_in("empty"), ". .. b ");
}

TEST(rename_replaces_or_exchanges_as_asked) {
    int replaced = file_with("first", "1");
    put("second", "2");
    CHECK_OK(mkdir("directory", 0755));
    CHECK_ERRNO(renameat2(AT_FDCWD, "second", AT_FDCWD, "first", RENAME_NOREPLACE), EEXIST);
    CHECK_ERRNO(renameat2(AT_FDCWD, "second", AT_FDCWD, "none", RENAME_EXCHANGE), ENOENT);
    CHECK_OK(rename("second", "first"));
    CHECK_EQ(status_in(replaced).st_nlink, 0);
    CHECK_OK(renameat2(AT_FDCWD, "first", AT_FDCWD, "directory", RENAME_EXCHANGE));
    CHECK_STR(text_of("directory"), "2");
    CHECK_STR(names_in("first"), ". .. ");
}

TEST(working_directory_follows_a_rename) {
    char before[PATH_MAX], after[PATH_MAX];
    CHECK(getcwd(before, sizeof before));
    CHECK_OK(mkdir("old", 0755));
    CHECK_OK(mkdir("other", 0755));
    CHECK_OK(chdir("old"));
    CHECK_OK(rename("../old", "../other/new"));
    CHECK_STR(getcwd(after, sizeof after), strcat(before, "/other/new"));
    CHECK_ERRNO(syscall(SYS_getcwd, after, strlen(before)), ERANGE);
}

TEST(listing_gives_types_and_inode_numbers) {
    put("file", "");
    CHECK_OK(mkdir("directory", 0755));
    CHECK_OK(symlink("file", "link"));
    CHECK_OK(mkfifo("fifo", 0644));
    DIR *directory = opendir(".");
    int count = 0;
    for (struct dirent *entry; (entry = readdir(directory)); count++) {
        struct stat status = status_of(entry->d_name);
        CHECK_EQ(entry->d_type, IFTODT(status.st_mode));
        CHECK_EQ(entry->d_ino, status.st_ino);
    }
    CHECK_EQ(count, 6);
}

TEST(removing_names_while_listing_misses_none) {
    enum { COUNT = 1200 };
    char name[64];
    for (int i = 0; i < COUNT; i++) sprintf(name, "%040d", i), put(name, "");
    DIR *directory = opendir(".");
    int removed = 0;
    for (struct dirent *entry; (entry = readdir(directory));) removed += unlink(entry->d_name) == 0;
    CHECK_EQ(removed, COUNT);
    CHECK_STR(names_in("."), ". .. ");
}

TEST(listing_can_be_resumed_and_rewound) {
    char second[NAME_MAX + 1];
    DIR *directory = opendir(".");
    CHECK(readdir(directory));
    long position = telldir(directory);
    strcpy(second, readdir(directory)->d_name);
    seekdir(directory, position);
    CHECK_STR(readdir(directory)->d_name, second);
    put("late", "");
    rewinddir(directory);
    CHECK(readdir(directory) && readdir(directory) && readdir(directory) && !readdir(directory));
}

TEST(getdents_needs_a_directory_and_room) {
    char buffer[64];
    int fd = CHECK_OK(open(".", O_RDONLY));
    CHECK_ERRNO(syscall(SYS_getdents64, fd, buffer, 8), EINVAL);
    CHECK_ERRNO(syscall(SYS_getdents64, fd, edge_of_memory(), 64), EFAULT);
    CHECK_ERRNO(syscall(SYS_getdents64, file_with("file", ""), buffer, 64), ENOTDIR);
    CHECK_ERRNO(read(fd, buffer, 1), EISDIR);
}

TEST(changing_names_updates_the_directorys_time) {
    const struct timespec long_ago[2] = {{.tv_sec = 1}, {.tv_sec = 1}};
    CHECK_OK(utimensat(AT_FDCWD, ".", long_ago, 0));
    CHECK_EQ(status_of(".").st_mtime, 1);
    put("file", "");
    CHECK_GT(status_of(".").st_mtime, 1);
}

static void *swap_directories(void *names) {
    char **pair = names;
    for (int i = 0; i < 200; i++)
        if (rename(pair[0], pair[1]) == 0) CHECK_OK(rename(pair[1], pair[0]));
    return NULL;
}

TEST(racing_renames_make_no_loop) {
    pthread_t other;
    CHECK_OK(mkdir("a", 0755));
    CHECK_OK(mkdir("b", 0755));
    CHECK_EQ(pthread_create(&other, NULL, swap_directories, (char *[]){"a", "b/a"}), 0);
    swap_directories((char *[]){"b", "a/b"});
    CHECK_EQ(pthread_join(other, NULL), 0);
    CHECK_STR(names_in("."), ". .. a b ");
}
