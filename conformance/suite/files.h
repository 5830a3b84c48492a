// Helpers for the cases about files. Include this in place of check.h.
#pragma once

#include "check.h"

#include <dirent.h>
#include <sys/mman.h>
#include <sys/resource.h>

enum { PAGE = 4096, MEGABYTE = 1 << 20 };

static inline void put(const char *path, const char *text) {
    int fd = CHECK_OK(open(path, O_WRONLY | O_CREAT | O_TRUNC, 0644));
    CHECK_EQ(write(fd, text, strlen(text)), strlen(text));
    CHECK_OK(close(fd));
}

// A new file that holds `text`, open for reading and writing at its start.
static inline int file_with(const char *path, const char *text) {
    put(path, text);
    return CHECK_OK(open(path, O_RDWR));
}

// These give strings that last until the next call.
static inline const char *text_in(int fd) {
    static char text[PAGE];
    text[CHECK_OK(pread(fd, text, sizeof text - 1, 0))] = 0;
    return text;
}

static inline const char *text_of(const char *path) {
    int fd = CHECK_OK(open(path, O_RDONLY));
    const char *text = text_in(fd);
    close(fd);
    return text;
}

static inline const char *target_of(const char *path) {
    static char target[PATH_MAX];
    target[CHECK_OK(readlink(path, target, sizeof target - 1))] = 0;
    return target;
}

static inline const char *proc_path(int fd) {
    static char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    return path;
}

// The names in a directory, sorted, each followed by a space.
static inline const char *names_in(const char *path) {
    static char names[PAGE];
    struct dirent **entries;
    int count = CHECK_OK(scandir(path, &entries, NULL, alphasort));
    names[0] = 0;
    for (int i = 0; i < count; i++) strcat(strcat(names, entries[i]->d_name), " ");
    return names;
}

static inline struct stat status_of(const char *path) {
    struct stat status;
    CHECK_OK(lstat(path, &status));
    return status;
}

static inline struct stat status_in(int fd) {
    struct stat status;
    CHECK_OK(fstat(fd, &status));
    return status;
}

static inline char *map_file(int fd, size_t size, int protection, int flags) {
    return CHECK_OK((char *)mmap(NULL, size, protection, flags, fd, 0));
}

// The first address past a page of memory, where nothing may be read or written.
static inline char *edge_of_memory(void) {
    char *pages = map_file(-1, 2 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS);
    CHECK_OK(mprotect(pages + PAGE, PAGE, PROT_NONE));
    return pages + PAGE;
}

static inline void set_soft_limit(int resource, rlim_t soft) {
    struct rlimit limit;
    CHECK_OK(getrlimit(resource, &limit));
    limit.rlim_cur = soft;
    CHECK_OK(setrlimit(resource, &limit));
}
