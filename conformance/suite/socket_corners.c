// Corking, urgent data, peek offsets and the error queue, and what generated sequences have found
// in sockets.
#include "internet.h"

#include <linux/errqueue.h>
#include <netinet/udp.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/un.h>

static struct pair unix_pair(int type) {
    int fds[2];
    CHECK_OK(socketpair(AF_UNIX, type, 0, fds));
    return (struct pair){fds[0], fds[1]};
}

static struct address path(const char *name) {
    struct address address = {{AF_UNIX}, sizeof(struct sockaddr_un)};
    strcpy(((struct sockaddr_un *)&address.bytes)->sun_path, name);
    return address;
}

static struct pair udp_pair(void) {
    int in = bound(LOOPBACK, SOCK_DGRAM);
    return (struct pair){in, connected(name_of(in), SOCK_DGRAM)};
}

static void send_text(int fd, const char *text, int flags) {
    CHECK_EQ(send(fd, text, strlen(text), flags), strlen(text));
}

static const char *received(int fd, size_t room, int flags) {
    static char text[64];
    text[CHECK_OK(recv(fd, text, room, flags))] = 0;
    return text;
}

static void wait_for_events(int fd, short events) {
    CHECK_EQ(poll(&(struct pollfd){fd, events}, 1, -1), 1);
}

static int is_at_mark(int fd) { return CHECK_OK(sockatmark(fd)); }

#define CHECK_SILENT(fd) CHECK_ERRNO(recv(fd, &(char){0}, 1, MSG_DONTWAIT), EAGAIN)

TEST(a_unix_stream_has_urgent_data) {
    struct pair ends = unix_pair(SOCK_STREAM);
    CHECK_ERRNO(send(ends.out, "", 0, MSG_OOB), EOPNOTSUPP);
    send_text(ends.out, "ab!", MSG_OOB);
    send_text(ends.out, "cd", 0);
    wait_for_events(ends.in, POLLPRI);
    CHECK(!is_at_mark(ends.in));
    CHECK_STR(received(ends.in, 9, 0), "ab");
    CHECK(is_at_mark(ends.in));
    CHECK_EQ(recv(ends.in, NULL, 0, MSG_OOB | MSG_PEEK), 1);
    CHECK_STR(received(ends.in, 9, MSG_OOB), "!");
    CHECK_ERRNO(recv(ends.in, &(char){0}, 1, MSG_OOB), EINVAL);
    CHECK_STR(received(ends.in, 9, 0), "cd");
}

TEST(a_second_urgent_byte_makes_the_first_ordinary) {
    struct pair ends = unix_pair(SOCK_STREAM);
    send_text(ends.out, "1", MSG_OOB);
    send_text(ends.out, "2", MSG_OOB);
    CHECK_STR(received(ends.in, 9, MSG_WAITALL), "1");
    CHECK_OK(set_option(ends.in, SOL_SOCKET, SO_OOBINLINE, 1));
    CHECK_STR(received(ends.in, 9, 0), "2");
}

TEST(a_second_urgent_byte_of_tcp_replaces_the_first) {
    struct pair ends = connection();
    send_text(ends.out, "1", MSG_OOB);
    send_text(ends.out, "a2", MSG_OOB);
    CHECK_STR(received(ends.in, 9, 0), "a");
    CHECK_STR(received(ends.in, 9, MSG_OOB), "2");
}

TEST(only_streams_have_a_mark) {
    CHECK_ERRNO(ioctl(unix_pair(SOCK_DGRAM).in, SIOCATMARK, &(int){0}), EOPNOTSUPP);
    struct pair ends = udp_pair();
    CHECK_ERRNO(ioctl(ends.in, SIOCATMARK, &(int){0}), ENOTTY);
    send_text(ends.out, "plain", 0);
    CHECK_STR(received(ends.in, 9, MSG_OOB), "plain");
}

TEST(peeks_go_on_from_the_peek_offset) {
    struct pair all[] = {unix_pair(SOCK_STREAM), unix_pair(SOCK_DGRAM), udp_pair()};
    for (struct pair *ends = all; ends < all + 3; ends++) {
        CHECK_EQ(option(ends->in, SOL_SOCKET, SO_PEEK_OFF), -1);
        CHECK_OK(set_option(ends->in, SOL_SOCKET, SO_PEEK_OFF, 0));
        send_text(ends->out, "abcd", 0);
        send_text(ends->out, "ef", 0);
        CHECK_STR(received(ends->in, 2, MSG_PEEK), "ab");
        CHECK_STR(received(ends->in, 2, MSG_PEEK), "cd");
        CHECK_STR(received(ends->in, 1, MSG_PEEK), "e");
        CHECK_STR(received(ends->in, 4, 0), "abcd");
        CHECK_EQ(option(ends->in, SOL_SOCKET, SO_PEEK_OFF), 1);
    }
}

TEST(corking_joins_datagrams) {
    struct pair ends = udp_pair();
    send_text(ends.out, "one ", MSG_MORE);
    CHECK_SILENT(ends.in);
    send_text(ends.out, "two", 0);
    CHECK_STR(received(ends.in, 20, 0), "one two");
    CHECK_OK(set_option(ends.out, SOL_UDP, UDP_CORK, 1));
    send_text(ends.out, "a", 0);
    send_text(ends.out, "b", 0);
    CHECK_SILENT(ends.in);
    CHECK_OK(set_option(ends.out, SOL_UDP, UDP_CORK, 0));
    CHECK_STR(received(ends.in, 20, 0), "ab");
}

TEST(corked_tcp_data_comes_with_the_rest_or_in_time) {
    struct pair ends = connection();
    send_text(ends.out, "one ", MSG_MORE);
    send_text(ends.out, "two", 0);
    CHECK_STR(received(ends.in, 7, MSG_WAITALL), "one two");
    CHECK_OK(set_option(ends.out, SOL_TCP, TCP_CORK, 1));
    send_text(ends.out, "late", 0);
    CHECK_STR(received(ends.in, 20, 0), "late");
    send_text(ends.out, "last", 0);
    close(ends.out);
    CHECK_STR(received(ends.in, 20, MSG_WAITALL), "last");
}

TEST(fast_open_connects_and_sends) {
    int listener = listening(LOOPBACK, SOCK_STREAM, 1), out = socket_for(LOOPBACK, SOCK_STREAM);
    struct address name = name_of(listener);
    CHECK_EQ(sendto(out, "early", 5, MSG_FASTOPEN, ADDRESS(name)), 5);
    CHECK_STR(received(accepted(listener), 20, 0), "early");
    CHECK_ERRNO(sendto(out, "again", 5, MSG_FASTOPEN, ADDRESS(name)), EISCONN);
}

TEST(the_error_queue_tells_of_a_refused_datagram) {
    struct pair ends = udp_pair();
    struct address closed = name_of(ends.in), from;
    close(ends.in);
    CHECK_OK(set_option(ends.out, SOL_IP, IP_RECVERR, 1));
    send_text(ends.out, "lost", 0);
    wait_for_events(ends.out, 0);
    char text[9], control[128];
    struct msghdr message = {&from.bytes, sizeof from.bytes, &(struct iovec){text, 9}, 1, control, 128};
    CHECK_EQ(recvmsg(ends.out, &message, MSG_ERRQUEUE), 4);
    from.len = message.msg_namelen;
    CHECK(is_same(from, closed));
    CHECK_EQ(message.msg_flags, MSG_ERRQUEUE);
    struct sock_extended_err *error = (void *)CMSG_DATA(CMSG_FIRSTHDR(&message));
    CHECK_EQ(error->ee_errno, ECONNREFUSED);
    CHECK_EQ(error->ee_origin, SO_EE_ORIGIN_ICMP);
    CHECK_EQ(option(ends.out, SOL_SOCKET, SO_ERROR), 0);
    CHECK_ERRNO(recvmsg(ends.out, &message, MSG_ERRQUEUE), EAGAIN);
}

TEST(tcp_has_timestamps) {
    struct pair ends = connection();
    CHECK_OK(set_option(ends.in, SOL_SOCKET, SO_TIMESTAMP, 1));
    char control[128];
    struct msghdr message;
    // Linux takes a moment to start adding timestamps.
    do {
        send_text(ends.out, "x", 0);
        message = (struct msghdr){.msg_iov = &(struct iovec){control, 1}, 1, control, 128};
        CHECK_EQ(recvmsg(ends.in, &message, 0), 1);
    } while (message.msg_controllen == 0);
    CHECK_EQ(CMSG_FIRSTHDR(&message)->cmsg_type, SO_TIMESTAMP);
}

TEST(a_write_of_nothing_finds_a_socket_unconnected) {
    signal(SIGPIPE, SIG_IGN);
    CHECK_ERRNO(write(socket(AF_UNIX, SOCK_STREAM, 0), "", 0), ENOTCONN);
    CHECK_ERRNO(write(socket(AF_INET, SOCK_STREAM, 0), "", 0), EPIPE);
}

TEST(shutdown_ends_datagrams_and_accepting_only_for_those_who_would_wait) {
    struct pair ends = unix_pair(SOCK_DGRAM);
    CHECK_OK(shutdown(ends.in, SHUT_RD));
    CHECK_SILENT(ends.in);
    CHECK_STR(received(ends.in, 1, 0), "");
    int listener = listening(path("a"), SOCK_STREAM, 1);
    CHECK_OK(shutdown(listener, SHUT_RD));
    CHECK_ERRNO(accept(listener, NULL, NULL), EINVAL);
    CHECK_OK(fcntl(listener, F_SETFL, O_NONBLOCK));
    CHECK_ERRNO(accept(listener, NULL, NULL), EAGAIN);
}

TEST(a_second_bind_has_the_errors_of_its_path_and_leaves_no_file) {
    int fd = bound(path("a"), SOCK_STREAM);
    CHECK_ERRNO(bind_to(fd, path("a")), EADDRINUSE);
    CHECK_ERRNO(bind_to(fd, path("b")), EINVAL);
    CHECK_ERRNO(access("b", F_OK), ENOENT);
}

TEST(a_sender_goes_by_the_name_that_it_has_when_it_is_heard) {
    struct pair ends = unix_pair(SOCK_SEQPACKET);
    send_text(ends.out, "x", 0);
    CHECK_OK(bind_to(ends.out, path("a")));
    CHECK(is_same(sender_to(ends.in), name_of(ends.out)));
}

TEST(leaving_a_peer_with_datagrams_unread_resets_it) {
    struct pair ends = unix_pair(SOCK_DGRAM);
    send_text(ends.out, "x", 0);
    CHECK_OK(connect_to(ends.in, (struct address){{AF_UNSPEC}, 16}));
    CHECK_ERRNO(send(ends.out, "x", 1, 0), ECONNRESET);
    CHECK_EQ(option(ends.in, SOL_SOCKET, SO_PEERCRED), getpid());
}

TEST(each_read_by_the_peer_is_an_edge) {
    struct pair ends = unix_pair(SOCK_STREAM);
    struct epoll_event event = {EPOLLOUT | EPOLLET};
    int epoll = CHECK_OK(epoll_create1(0));
    CHECK_OK(epoll_ctl(epoll, EPOLL_CTL_ADD, ends.out, &event));
    CHECK_EQ(epoll_wait(epoll, &event, 1, 0), 1);
    send_text(ends.out, "x", 0);
    CHECK_STR(received(ends.in, 1, 0), "x");
    CHECK_EQ(epoll_wait(epoll, &event, 1, 0), 1);
}

TEST(data_for_an_end_that_is_shut_both_ways_resets_the_connection) {
    struct pair ends = connection();
    CHECK_OK(shutdown(ends.in, SHUT_RDWR));
    wait_for_events(ends.out, POLLIN);
    send_text(ends.out, "x", 0);
    wait_for_events(ends.out, 0);
    CHECK_EQ(option(ends.out, SOL_SOCKET, SO_ERROR), EPIPE);
    CHECK_EQ(option(ends.in, SOL_SOCKET, SO_ERROR), ECONNRESET);
}

TEST(a_connection_is_over_once_both_ends_have_finished) {
    struct pair ends = connection();
    CHECK_OK(shutdown(ends.out, SHUT_WR));
    wait_for_events(ends.in, POLLIN);
    CHECK_OK(shutdown(ends.in, SHUT_WR));
    wait_for_events(ends.out, POLLIN);
    CHECK_ERRNO(shutdown(ends.out, SHUT_RD), ENOTCONN);
}

TEST(a_socket_that_calls_its_own_address_answers_itself) {
    int fd = bound(LOOPBACK, SOCK_STREAM);
    CHECK_OK(connect_to(fd, name_of(fd)));
    send_text(fd, "echo", 0);
    CHECK_STR(received(fd, 9, 0), "echo");
}

TEST(disconnecting_resets_both_ends) {
    struct pair ends = connection();
    CHECK_OK(connect_to(ends.out, (struct address){{AF_UNSPEC}, 16}));
    CHECK_ERRNO(recv(ends.out, &(char){0}, 1, 0), ECONNRESET);
    CHECK_ERRNO(recv(ends.in, &(char){0}, 1, 0), ECONNRESET);
}

TEST(the_unspecified_address_means_the_senders_own) {
    int fd = bound(ip("127.0.0.2", 0), SOCK_DGRAM);
    CHECK_EQ(send_to(fd, ip("0.0.0.0", port_of(name_of(fd))), "me"), 2);
    CHECK_STR(received(fd, 9, 0), "me");
    CHECK_ERRNO(set_option(fd, SOL_IP, IP_TTL, 0), EINVAL);
    CHECK_ERRNO(getsockopt(fd, SOL_TCP, 1, &(int){0}, &(socklen_t){4}), EOPNOTSUPP);
}

TEST(a_connect_to_no_name_gives_the_socket_none) {
    int own = CHECK_OK(socket(AF_UNIX, SOCK_DGRAM, 0));
    struct sockaddr_un address = {AF_UNIX, "name"};
    CHECK_OK(setsockopt(own, SOL_SOCKET, SO_PASSCRED, &(int){1}, sizeof(int)));
    CHECK_ERRNO(connect(own, (void *)&address, sizeof address.sun_family), EINVAL);
    CHECK_OK(bind(own, (void *)&address, sizeof address));
}

TEST(losing_a_datagram_peer_is_no_edge_for_a_reader) {
    int ends[2], epoll = CHECK_OK(epoll_create1(0));
    struct epoll_event event = {EPOLLIN | EPOLLET};
    CHECK_OK(socketpair(AF_UNIX, SOCK_DGRAM, 0, ends));
    CHECK_OK(shutdown(ends[0], SHUT_RD));
    CHECK_OK(epoll_ctl(epoll, EPOLL_CTL_ADD, ends[0], &event));
    CHECK_EQ(epoll_wait(epoll, &event, 1, 0), 1);
    close(ends[1]);
    CHECK_ERRNO(write(ends[0], "a", 1), ECONNREFUSED);
    CHECK_EQ(epoll_wait(epoll, &event, 1, 0), 0);
}
