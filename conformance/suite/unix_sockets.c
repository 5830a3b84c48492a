// Unix sockets, and what all sockets have in common.
#include "sockets.h"

#include <sys/un.h>

static char big[MEGABYTE];
static const struct address UNNAMED = {{AF_UNIX}, sizeof(sa_family_t)};

static struct address path(const char *text) {
    struct address address = {{AF_UNIX}, sizeof(sa_family_t) + strlen(text) + 1};
    strcpy(((struct sockaddr_un *)&address.bytes)->sun_path, text);
    return address;
}

static struct pair socket_pair(int type) {
    int fds[2];
    CHECK_OK(socketpair(AF_UNIX, type, 0, fds));
    return (struct pair){fds[0], fds[1]};
}

static int send_control(int fd, const char *text, int type, const void *data, size_t size) {
    struct cmsghdr *header = calloc(1, CMSG_SPACE(size));
    *header = (struct cmsghdr){CMSG_LEN(size), SOL_SOCKET, type};
    memcpy(CMSG_DATA(header), data, size);
    struct iovec bytes = {(void *)text, strlen(text)};
    return sendmsg(fd, &(struct msghdr){NULL, 0, &bytes, 1, header, CMSG_SPACE(size)}, 0);
}

static int send_fd(int through, const char *text, int fd) {
    return send_control(through, text, SCM_RIGHTS, &fd, sizeof fd);
}

// The result of a receive that has `room` for control messages.
struct received {
    char text[64];
    int flags;
    size_t control_len;
    struct {
        size_t len;
        int level, type, values[8];
    } first;
};

static struct received receive(int fd, size_t room, int flags) {
    struct received it = {0};
    struct msghdr message = {NULL, 0, &(struct iovec){it.text, 63}, 1, &it.first, room};
    CHECK_OK(recvmsg(fd, &message, flags));
    it.flags = message.msg_flags, it.control_len = message.msg_controllen;
    return it;
}

static int receive_fd(int through) { return receive(through, CMSG_SPACE(4), 0).first.values[0]; }

static struct ucred peer_credentials(int fd) {
    struct ucred who;
    CHECK_OK(getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &who, &(socklen_t){sizeof who}));
    return who;
}

TEST(socket_checks_its_arguments_and_takes_flags) {
    CHECK_ERRNO(socket(999, SOCK_STREAM, 0), EAFNOSUPPORT);
    CHECK_ERRNO(socket(AF_UNIX, SOCK_STREAM | 0x100, 0), EINVAL);
    CHECK_ERRNO(socket(AF_UNIX, SOCK_RDM, 0), ESOCKTNOSUPPORT);
    CHECK_ERRNO(socket(AF_UNIX, SOCK_STREAM, 6), EPROTONOSUPPORT);
    CHECK_ERRNO(listen(new_pipe(0).in, 1), ENOTSOCK);
    int fd = socket_for(UNNAMED, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC);
    CHECK_EQ(fcntl(fd, F_GETFL), O_RDWR | O_NONBLOCK);
    CHECK_EQ(fcntl(fd, F_GETFD), FD_CLOEXEC);
    CHECK_EQ(option(fd, SOL_SOCKET, SO_TYPE), SOCK_SEQPACKET);
    CHECK(S_ISSOCK(status_in(fd).st_mode));
}

TEST(an_unconnected_socket_cannot_transfer) {
    int stream = socket_for(UNNAMED, SOCK_STREAM), datagram = socket_for(UNNAMED, SOCK_DGRAM);
    CHECK_EQ(events_of(stream), POLLOUT | POLLHUP);
    CHECK_ERRNO(write(stream, "x", 1), ENOTCONN);
    CHECK_ERRNO(read(stream, big, 1), EINVAL);
    CHECK_ERRNO(listen(stream, 1), EINVAL);
    CHECK_ERRNO(accept(stream, NULL, NULL), EINVAL);
    CHECK_ERRNO(getpeername(stream, (void *)big, &(socklen_t){16}), ENOTCONN);
    CHECK_ERRNO(write(datagram, "x", 1), ENOTCONN);
    CHECK_ERRNO(listen(datagram, 1), EOPNOTSUPP);
}

TEST(a_stream_joins_writes_and_can_be_peeked_at) {
    struct pair ends = socket_pair(SOCK_STREAM);
    CHECK_ERRNO(recv(ends.in, big, 1, MSG_DONTWAIT), EAGAIN);
    say(ends.out, "one"), say(ends.out, "two");
    CHECK_EQ(recv(ends.in, big, 4, MSG_PEEK), 4);
    CHECK_ERRNO(recv(ends.in, edge_of_memory(), 4, 0), EFAULT);
    CHECK_EQ(ask(ends.in, FIONREAD), 6);
    CHECK_STR(hear(ends.in), "onetwo");
}

TEST(waitall_gathers_more_than_the_buffers_hold) {
    struct pair ends = socket_pair(SOCK_STREAM);
    IN_CHILD({
        for (size_t i = 0; i < sizeof big; i++) big[i] = i % 251;
        CHECK_EQ(send(ends.out, big, sizeof big, 0), sizeof big);
        say(ends.out, "end");
    });
    close(ends.out);
    CHECK_EQ(recv(ends.in, big, sizeof big, MSG_WAITALL), sizeof big);
    for (size_t i = 0; i < sizeof big; i++) CHECK_EQ(big[i], (char)(i % 251));
    CHECK_EQ(recv(ends.in, big, 10, MSG_WAITALL), 3);
}

TEST(a_full_socket_is_writable_again_once_it_is_read) {
    struct pair ends = socket_pair(SOCK_STREAM);
    long held = fill(ends.out);
    CHECK_EQ(events_of(ends.out), 0);
    CHECK_GE(ask(ends.out, TIOCOUTQ), held);
    WHEN_ASLEEP(recv(ends.in, big, held, MSG_WAITALL));
    CHECK_EQ(await_events(ends.out, POLLOUT), POLLOUT);
}

TEST(shutdown_ends_one_direction) {
    struct pair ends = socket_pair(SOCK_STREAM);
    say(ends.out, "last");
    CHECK_OK(shutdown(ends.out, SHUT_WR));
    CHECK_EQ(events_of(ends.in), POLLIN | POLLOUT | POLLRDHUP);
    CHECK_EQ(drain(ends.in), 4);
    say(ends.in, "back");
    CHECK_STR(hear(ends.out), "back");
    CHECK_ERRNO(send(ends.out, "x", 1, MSG_NOSIGNAL), EPIPE);
    CHECK_KILLED(IN_CHILD(send(ends.out, "x", 1, 0)), SIGPIPE);
    CHECK_ERRNO(shutdown(ends.out, 3), EINVAL);
}

TEST(closing_with_unread_data_resets_the_peer) {
    struct pair ends = socket_pair(SOCK_STREAM);
    say(ends.out, "unread"), say(ends.in, "sent");
    close(ends.in);
    CHECK_EQ(events_of(ends.out), POLLIN | POLLOUT | POLLRDHUP | POLLHUP | POLLERR);
    CHECK_STR(hear(ends.out), "sent");
    CHECK_ERRNO(read(ends.out, big, 1), ECONNRESET);
    CHECK_STR(hear(ends.out), "");
}

TEST(messages_keep_their_bounds) {
    for (int i = 0; i < 2; i++) {
        struct pair ends = socket_pair(i ? SOCK_DGRAM : SOCK_SEQPACKET);
        say(ends.out, "first"), say(ends.out, ""), say(ends.out, "third");
        CHECK_EQ(write(ends.out, big, 100), 100);
        CHECK_EQ(ask(ends.in, FIONREAD), i ? 5 : 110);
        CHECK_EQ(recv(ends.in, NULL, 0, MSG_PEEK | MSG_TRUNC), 5);
        CHECK_STR(hear_up_to(ends.in, 2), "fi");
        CHECK_STR(hear(ends.in), "");
        CHECK_STR(hear(ends.in), "third");
        CHECK_EQ(receive(ends.in, 0, 0).flags, MSG_TRUNC);
        CHECK_ERRNO(write(ends.out, big, option(ends.out, SOL_SOCKET, SO_SNDBUF)), EMSGSIZE);
    }
}

TEST(a_connection_knows_both_names_and_its_maker) {
    int listener = listening(path("server"), SOCK_STREAM, 1);
    CHECK_EQ(status_of("server").st_mode, S_IFSOCK | 0755);
    CHECK_EQ(option(listener, SOL_SOCKET, SO_ACCEPTCONN), 1);
    pid_t child = WHEN_ASLEEP({
        int fd = bound(path("client"), SOCK_STREAM);
        CHECK_OK(connect_to(fd, path("./server")));
        CHECK(is_same(peer_of(fd), path("server")));
        CHECK_EQ(peer_credentials(fd).pid, getppid());
        CHECK_ERRNO(connect_to(fd, path("server")), EISCONN);
    });
    struct address from = {.len = 3};
    int fd = CHECK_OK(accept4(listener, (void *)&from.bytes, &from.len, SOCK_NONBLOCK));
    CHECK_EXITS(child, 0);
    CHECK_EQ(from.len, path("client").len);
    CHECK_STR(((struct sockaddr_un *)&from.bytes)->sun_path, "c");
    CHECK(is_same(name_of(fd), path("server")) && is_same(peer_of(fd), path("client")));
    CHECK(peer_credentials(fd).pid == child && peer_credentials(fd).uid == geteuid());
    CHECK_EQ(fcntl(fd, F_GETFL), O_RDWR | O_NONBLOCK);
}

TEST(bind_and_connect_say_what_is_wrong_with_a_path) {
    become_ordinary_user();
    int server = bound(path("server"), SOCK_STREAM), fd = socket_for(UNNAMED, SOCK_STREAM);
    put("file", "");
    CHECK_ERRNO(bind_to(fd, path("server")), EADDRINUSE);
    CHECK_ERRNO(bind_to(fd, path("missing/name")), ENOENT);
    CHECK_ERRNO(bind_to(fd, (struct address){{AF_INET}, 16}), EINVAL);
    CHECK_ERRNO(bind_to(fd, (struct address){{AF_UNIX}, 111}), EINVAL);
    CHECK_ERRNO(bind_to(server, path("second")), EINVAL);
    CHECK_ERRNO(connect_to(fd, path("second")), ENOENT);
    CHECK_ERRNO(connect_to(fd, path("file")), ECONNREFUSED);
    CHECK_ERRNO(connect_to(fd, path("server")), ECONNREFUSED);
    CHECK_ERRNO(connect_to(socket_for(UNNAMED, SOCK_DGRAM), path("server")), EPROTOTYPE);
    CHECK_OK(listen(server, 1));
    CHECK_OK(rename("server", "moved"));
    connected(path("moved"), SOCK_STREAM);
    close(server);
    CHECK_ERRNO(connect_to(fd, path("moved")), ECONNREFUSED);
    CHECK_OK(chmod("moved", 0500));
    CHECK_ERRNO(connect_to(fd, path("moved")), EACCES);
}

TEST(an_abstract_name_lasts_as_long_as_its_socket) {
    int listener = listening(UNNAMED, SOCK_STREAM, 1);
    struct address name = name_of(listener);
    CHECK_EQ(name.len, 8);
    CHECK_ERRNO(bind_to(socket_for(name, SOCK_STREAM), name), EADDRINUSE);
    int client = connected(name, SOCK_STREAM);
    CHECK(is_same(name_of(client), UNNAMED));
    close(listener);
    CHECK_ERRNO(read(client, big, 1), ECONNRESET);
    bound(name, SOCK_STREAM);
}

TEST(a_full_backlog_makes_connect_wait) {
    int listener = listening(path("server"), SOCK_SEQPACKET, 0);
    say(connected(path("server"), SOCK_SEQPACKET), "early");
    int impatient = socket_for(UNNAMED, SOCK_SEQPACKET | SOCK_NONBLOCK);
    CHECK_ERRNO(connect_to(impatient, path("server")), EAGAIN);
    pid_t child = WHEN_ASLEEP(CHECK_STR(hear(accepted(listener)), "early"));
    connected(path("server"), SOCK_SEQPACKET);
    CHECK_EXITS(child, 0);
}

TEST(datagrams_go_where_they_are_addressed_and_welcome) {
    int one = bound(path("one"), SOCK_DGRAM), two = bound(path("two"), SOCK_DGRAM);
    int stranger = connected(path("two"), SOCK_DGRAM);
    CHECK_OK(send_to(one, path("two"), "x"));
    CHECK(is_same(sender_to(two), path("one")));
    say(stranger, "x");
    CHECK_EQ(sender_to(two).len, 0);
    CHECK_OK(connect_to(two, path("one")));
    CHECK_ERRNO(write(stranger, "x", 1), EPERM);
    CHECK_OK(connect_to(two, (struct address){{AF_UNSPEC}, 2}));
    say(stranger, "x");
    close(two);
    CHECK_ERRNO(write(stranger, "x", 1), ECONNREFUSED);
    CHECK_ERRNO(write(stranger, "x", 1), ENOTCONN);
}

TEST(a_full_datagram_queue_makes_senders_wait) {
    int server = bound(path("server"), SOCK_DGRAM), sender;
    // One sender may run out of its own buffer first.
    do sender = connected(path("server"), SOCK_DGRAM);
    while (fill(sender) > 0);
    CHECK_EQ(events_of(sender), 0);
    WHEN_ASLEEP(hear(server));
    CHECK_EQ(await_events(sender, POLLOUT), POLLOUT);
}

TEST(timeouts_end_a_wait_and_forbid_a_restart) {
    struct pair ends = socket_pair(SOCK_STREAM);
    struct timeval time = {0, 10000};
    CHECK_OK(setsockopt(ends.in, SOL_SOCKET, SO_RCVTIMEO, &time, sizeof time));
    CHECK_OK(setsockopt(ends.in, SOL_SOCKET, SO_SNDTIMEO, &time, sizeof time));
    CHECK_ERRNO(read(ends.in, big, 1), EAGAIN);
    CHECK_LT(CHECK_OK(send(ends.in, big, sizeof big, 0)), sizeof big);
    time.tv_sec = 3600;
    CHECK_OK(setsockopt(ends.in, SOL_SOCKET, SO_RCVTIMEO, &time, sizeof time));
    interrupt_next_wait(SA_RESTART);
    CHECK_ERRNO(recv(ends.in, big, 1, 0), EINTR);
    time.tv_usec = -1;
    CHECK_ERRNO(setsockopt(ends.in, SOL_SOCKET, SO_RCVTIMEO, &time, sizeof time), EDOM);
}

TEST(options_are_checked_and_read_back) {
    int fd = socket_for(UNNAMED, SOCK_STREAM);
    CHECK_OK(set_option(fd, SOL_SOCKET, SO_SNDBUF, 10000));
    CHECK_EQ(option(fd, SOL_SOCKET, SO_SNDBUF), 20000);
    CHECK_OK(set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 5));
    CHECK_EQ(option(fd, SOL_SOCKET, SO_KEEPALIVE), 1);
    CHECK_EQ(option(fd, SOL_SOCKET, SO_DOMAIN), AF_UNIX);
    CHECK_EQ(peer_credentials(fd).uid, (uid_t)-1);
    CHECK_ERRNO(set_option(fd, SOL_SOCKET, SO_TYPE, 1), ENOPROTOOPT);
    CHECK_ERRNO(set_option(fd, 6, 1, 1), EOPNOTSUPP);
    CHECK_ERRNO(setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, big, 3), EINVAL);
    CHECK_ERRNO(getsockopt(fd, SOL_SOCKET, 9999, big, &(socklen_t){4}), ENOPROTOOPT);
    CHECK_ERRNO(getsockopt(fd, SOL_SOCKET, SO_TYPE, big, &(socklen_t){-1}), EINVAL);
}

TEST(a_passed_descriptor_shares_its_open_file_and_ends_a_read) {
    struct pair ends = socket_pair(SOCK_STREAM);
    int file = file_with("file", "text");
    say(ends.out, "a"), send_fd(ends.out, "b", file), say(ends.out, "c");
    int peeked = receive(ends.in, CMSG_SPACE(4), MSG_PEEK).first.values[0];
    struct received it = receive(ends.in, CMSG_SPACE(8), MSG_CMSG_CLOEXEC);
    CHECK_STR(it.text, "ab");
    CHECK(it.first.len == CMSG_LEN(4) && it.control_len == CMSG_SPACE(4));
    CHECK_EQ(fcntl(it.first.values[0], F_GETFD), FD_CLOEXEC);
    CHECK_STR(hear_up_to(it.first.values[0], 2), "te");
    CHECK_STR(hear(peeked), "xt");
    CHECK_EQ(receive(ends.in, CMSG_SPACE(4), 0).control_len, 0);
}

TEST(descriptors_that_find_no_room_are_closed) {
    struct pair ends = socket_pair(SOCK_DGRAM), carried = new_pipe(0);
    CHECK_OK(send_control(ends.out, "x", SCM_RIGHTS, (int[]){0, carried.out}, 8));
    CHECK_OK(send_fd(ends.out, "y", carried.out));
    close(carried.out);
    struct received it = receive(ends.in, CMSG_LEN(4), 0);
    CHECK(it.flags == MSG_CTRUNC && it.first.len == CMSG_LEN(4));
    CHECK_EQ(events_of(carried.in), 0);
    CHECK_STR(hear(ends.in), "y");
    CHECK_EQ(await_events(carried.in, 0), POLLHUP);
}

TEST(bad_control_messages_are_refused) {
    struct pair ends = socket_pair(SOCK_STREAM);
    CHECK_ERRNO(send_fd(ends.out, "x", 999), EBADF);
    CHECK_ERRNO(send_control(ends.out, "x", SCM_RIGHTS, big, 254 * 4), EINVAL);
    CHECK_ERRNO(send_control(ends.out, "x", 999, big, 4), EINVAL);
    CHECK_ERRNO(send_control(ends.out, "x", SCM_CREDENTIALS, big, 4), EINVAL);
    for (size_t len = 15; len <= 17; len += 2) {
        struct cmsghdr header = {len, SOL_SOCKET, SCM_RIGHTS};
        CHECK_ERRNO(sendmsg(ends.out, &(struct msghdr){NULL, 0, NULL, 0, &header, 16}, 0), EINVAL);
    }
    CHECK_ERRNO(sendmsg(ends.out, &(struct msghdr){NULL, 0, (void *)big, 1025}, 0), EMSGSIZE);
    CHECK_EQ(events_of(ends.in), POLLOUT);
}

TEST(descriptors_in_flight_are_limited) {
    become_ordinary_user();
    struct pair ends = socket_pair(SOCK_STREAM);
    set_soft_limit(RLIMIT_NOFILE, 20);
    for (int sent = 0; send_fd(ends.out, "x", 0) == 1; sent++) CHECK_LE(sent, 20);
    CHECK_EQ(errno, ETOOMANYREFS);
}

TEST(a_cycle_of_sockets_is_collected_once_nothing_reaches_it) {
    struct pair cycle = socket_pair(SOCK_STREAM), holder = socket_pair(SOCK_STREAM);
    struct pair witness = new_pipe(0);
    send_fd(cycle.out, "x", cycle.in), send_fd(cycle.out, "x", witness.out);
    send_fd(holder.out, "x", cycle.in);
    close(witness.out), close(cycle.in), close(cycle.out);
    int rescued = receive_fd(holder.in);
    CHECK_EQ(ask(rescued, FIONREAD), 2);
    CHECK_EQ(events_of(witness.in), 0);
    close(rescued);
    // Linux looks for cycles when some Unix socket is closed.
    do close(socket_for(UNNAMED, SOCK_DGRAM));
    while (events_after(witness.in, 0, 10) != POLLHUP);
}

TEST(a_listener_in_its_own_backlog_is_collected) {
    int listener = listening(path("server"), SOCK_STREAM, 1);
    int client = connected(path("server"), SOCK_STREAM);
    send_fd(client, "x", listener);
    close(listener);
    do close(socket_for(UNNAMED, SOCK_DGRAM));
    while (!(events_after(client, 0, 10) & POLLHUP));
}

TEST(a_long_chain_of_sockets_in_flight_can_be_closed) {
    struct pair witness = new_pipe(0);
    int last = witness.out;
    for (int i = 0; i < 300; i++) {
        struct pair link = socket_pair(SOCK_DGRAM);
        CHECK_OK(send_fd(link.out, "x", last));
        close(last), close(link.out);
        last = link.in;
    }
    close(last);
    CHECK_EQ(await_events(witness.in, 0), POLLHUP);
}

TEST(credentials_come_with_data_and_cannot_be_forged) {
    become_ordinary_user();
    struct pair ends = socket_pair(SOCK_STREAM);
    CHECK_OK(set_option(ends.in, SOL_SOCKET, SO_PASSCRED, 1));
    pid_t child = IN_CHILD(say(ends.out, "child"));
    CHECK_EXITS(child, 0);
    struct ucred own = {getpid(), getuid(), getgid()}, root = {getpid(), 0, getgid()};
    CHECK_ERRNO(send_control(ends.out, "x", SCM_CREDENTIALS, &root, sizeof root), EPERM);
    CHECK_OK(send_control(ends.out, "parent", SCM_CREDENTIALS, &own, sizeof own));
    struct received it = receive(ends.in, CMSG_SPACE(sizeof own), 0);
    CHECK_STR(it.text, "child");
    CHECK(it.first.type == SCM_CREDENTIALS && it.first.values[0] == child);
    it = receive(ends.in, CMSG_SPACE(sizeof own), 0);
    CHECK_MEM(it.first.values, &own, sizeof own);
}

TEST(messages_can_be_sent_and_received_in_batches) {
    struct pair ends = socket_pair(SOCK_DGRAM);
    struct iovec buffers[] = {{big, 1}, {big, 2}, {edge_of_memory(), 3}};
    struct mmsghdr batch[3] = {0};
    for (int i = 0; i < 3; i++) batch[i].msg_hdr = (struct msghdr){NULL, 0, &buffers[i], 1};
    CHECK_EQ(sendmmsg(ends.out, batch, 3, 0), 2);
    CHECK_ERRNO(sendmmsg(ends.out, batch + 2, 1, 0), EFAULT);
    batch[1].msg_len = 0;
    CHECK_EQ(recvmmsg(ends.in, batch, 3, MSG_WAITFORONE, NULL), 2);
    CHECK_EQ(batch[1].msg_len, 2);
    CHECK_ERRNO(recvmmsg(ends.in, batch, 3, MSG_DONTWAIT, NULL), EAGAIN);
}
