// Helpers for the cases about sockets. Include this in place of check.h.
#pragma once

#include "streams.h"

#include <sys/socket.h>

struct address {
    struct sockaddr_storage bytes;
    socklen_t len;
};

#define ADDRESS(address) (struct sockaddr *)&(address).bytes, (address).len

static inline struct address name_of(int fd) {
    struct address name = {.len = sizeof name.bytes};
    CHECK_OK(getsockname(fd, (void *)&name.bytes, &name.len));
    return name;
}

static inline struct address peer_of(int fd) {
    struct address name = {.len = sizeof name.bytes};
    CHECK_OK(getpeername(fd, (void *)&name.bytes, &name.len));
    return name;
}

// Receives something, and gives its sender.
static inline struct address sender_to(int fd) {
    struct address from = {.len = sizeof from.bytes};
    CHECK_OK(recvfrom(fd, &(char){0}, 1, 0, (void *)&from.bytes, &from.len));
    return from;
}

static inline bool is_same(struct address one, struct address other) {
    return one.len == other.len && memcmp(&one.bytes, &other.bytes, one.len) == 0;
}

static inline int socket_for(struct address address, int type) {
    return CHECK_OK(socket(address.bytes.ss_family, type, 0));
}

static inline int bind_to(int fd, struct address address) { return bind(fd, ADDRESS(address)); }
static inline int connect_to(int fd, struct address address) { return connect(fd, ADDRESS(address)); }

static inline int send_to(int fd, struct address address, const char *text) {
    return sendto(fd, text, strlen(text), 0, ADDRESS(address));
}

static inline int bound(struct address address, int type) {
    int fd = socket_for(address, type);
    CHECK_OK(bind_to(fd, address));
    return fd;
}

static inline int listening(struct address address, int type, int backlog) {
    int fd = bound(address, type);
    CHECK_OK(listen(fd, backlog));
    return fd;
}

static inline int connected(struct address address, int type) {
    int fd = socket_for(address, type);
    CHECK_OK(connect_to(fd, address));
    return fd;
}

static inline int accepted(int listener) { return CHECK_OK(accept(listener, NULL, NULL)); }

static inline int option(int fd, int level, int name) {
    int value;
    CHECK_OK(getsockopt(fd, level, name, &value, &(socklen_t){sizeof value}));
    return value;
}

static inline int set_option(int fd, int level, int name, int value) {
    return setsockopt(fd, level, name, &value, sizeof value);
}
