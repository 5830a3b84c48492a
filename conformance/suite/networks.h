// Helpers for the cases that need a network namespace of their own. Include this in place of check.h.
#pragma once

#include "internet.h"

#include <net/if.h>
#include <sys/prctl.h>

#include <linux/filter.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

// Becomes root of a new user namespace, in a new network namespace whose loopback is down.
static inline void enter_empty_network(void) {
    become_ordinary_user();
    CHECK_OK(prctl(PR_SET_DUMPABLE, 1));
    char users[32], groups[32];
    snprintf(users, sizeof users, "0 %u 1", geteuid());
    snprintf(groups, sizeof groups, "0 %u 1", getegid());
    CHECK_OK(unshare(CLONE_NEWUSER | CLONE_NEWNET));
    CHECK_OK(write_to("/proc/self/setgroups", "deny"));
    CHECK_OK(write_to("/proc/self/uid_map", users));
    CHECK_OK(write_to("/proc/self/gid_map", groups));
}

static inline int set_loopback_flags(int fd, int flags) {
    return ioctl(fd, SIOCSIFFLAGS, &(struct ifreq){.ifr_name = "lo", .ifr_flags = flags});
}

static inline void raise_loopback(void) {
    int fd = socket_for(LOOPBACK, SOCK_DGRAM);
    CHECK_OK(set_loopback_flags(fd, IFF_UP));
    close(fd);
}

static inline void enter_network(void) {
    enter_empty_network();
    raise_loopback();
}

// Whether a receive finds nothing. Send a marker the same way first if something could be late.
static inline bool is_silent(int fd) {
    return recv(fd, &(char){0}, 1, MSG_DONTWAIT) == -1 && errno == EAGAIN;
}

struct received {
    int len, flags;
    unsigned char bytes[256];
    struct address from;
    size_t control_len;
    struct cmsghdr control[32];
};

// Receives a message with its sender and control messages. It lasts until the next call.
static inline struct received *receive(int fd, int flags) {
    static struct received it;
    struct iovec part = {it.bytes, sizeof it.bytes};
    struct msghdr header = {&it.from.bytes, sizeof it.from.bytes, &part, 1, it.control, sizeof it.control};
    it.len = CHECK_OK(recvmsg(fd, &header, flags));
    it.flags = header.msg_flags, it.from.len = header.msg_namelen, it.control_len = header.msg_controllen;
    return &it;
}

// The data of a control message that must be there.
static inline void *control_of(struct received *it, int level, int type) {
    struct msghdr header = {.msg_control = it->control, .msg_controllen = it->control_len};
    for (struct cmsghdr *each = CMSG_FIRSTHDR(&header); each; each = CMSG_NXTHDR(&header, each))
        if (each->cmsg_level == level && each->cmsg_type == type) return CMSG_DATA(each);
    FAIL("there is no control message %d of level %d", type, level);
}

#define ATTACH(fd, ...)                                                                            \
    ({                                                                                             \
        struct sock_filter code_[] = {__VA_ARGS__};                                                \
        struct sock_fprog program_ = {COUNT(code_), code_};                                        \
        setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &program_, sizeof program_);                  \
    })
