// Helpers for the cases about TCP and UDP. Include this in place of check.h.
#pragma once

#include "sockets.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>

static inline int port_of(struct address address) {
    return ntohs(((struct sockaddr_in *)&address.bytes)->sin_port);
}

static inline struct address ip(const char *text, int port) {
    struct address address = {{AF_INET}, sizeof(struct sockaddr_in)};
    struct sockaddr_in *v4 = (void *)&address.bytes;
    struct sockaddr_in6 *v6 = (void *)&address.bytes;
    v4->sin_port = htons(port);
    if (inet_pton(AF_INET, text, &v4->sin_addr) == 1) return address;
    CHECK_EQ(inet_pton(v6->sin6_family = AF_INET6, text, &v6->sin6_addr), 1);
    address.len = sizeof *v6;
    return address;
}

#define LOOPBACK ip("127.0.0.1", 0)

static inline struct pair connection(void) {
    int listener = listening(LOOPBACK, SOCK_STREAM, 1), out = connected(name_of(listener), SOCK_STREAM);
    struct pair ends = {accepted(listener), out};
    close(listener);
    return ends;
}

static inline void need_ipv6(void) {
    int fd = socket(AF_INET6, SOCK_STREAM, 0);
    if (fd < 0 || bind_to(fd, ip("::1", 0)) < 0) SKIP("the host has no IPv6 loopback");
}
