// What a TCP connection leaves behind: when its ports can be bound or connected from again.
#include "networks.h"

#include <pthread.h>

static int new_socket(bool reuses) {
    int fd = socket_for(LOOPBACK, SOCK_STREAM);
    CHECK_OK(set_option(fd, SOL_SOCKET, SO_REUSEADDR, reuses));
    return fd;
}

static int try_bind(struct address address, bool reuses) {
    int fd = new_socket(reuses), result = bind_to(fd, address), error = errno;
    close(fd);
    errno = error;
    return result;
}

// A connection whose listener has closed. `in` is the server's end.
static struct pair served(bool reuses) {
    int listener = new_socket(reuses);
    CHECK_OK(bind_to(listener, LOOPBACK));
    CHECK_OK(listen(listener, 1));
    int client = connected(name_of(listener), SOCK_STREAM), server = accepted(listener);
    close(listener);
    return (struct pair){server, client};
}

static void close_in_order(int first, int second) {
    close(first);
    CHECK_STR(hear(second), "");
    close(second);
}

// The last segments of a connection may take a moment.
static void await_free(struct address address) {
    while (try_bind(address, false) < 0) sched_yield();
}

TEST(the_end_that_closes_first_keeps_its_port) {
    enter_network();
    struct pair ends = served(false);
    struct address server = name_of(ends.in), client = name_of(ends.out);
    close(ends.in);
    CHECK_ERRNO(try_bind(server, false), EADDRINUSE);
    CHECK_STR(hear(ends.out), "");
    close(ends.out);
    await_free(client);
    CHECK_ERRNO(try_bind(server, false), EADDRINUSE);
    CHECK_ERRNO(try_bind(server, true), EADDRINUSE);
    CHECK_OK(try_bind(ip("127.0.0.2", port_of(server)), false));
    char line[64];
    snprintf(line, sizeof line, "0100007F:%04X 0100007F:%04X 06 ", port_of(server), port_of(client));
    CHECK(strstr(text_of("/proc/net/tcp"), line));
}

TEST(a_server_that_reuses_addresses_can_start_again) {
    struct pair ends = served(true);
    struct address server = name_of(ends.in);
    close_in_order(ends.in, ends.out);
    CHECK_ERRNO(try_bind(server, false), EADDRINUSE);
    int again = new_socket(true);
    CHECK_OK(bind_to(again, server));
    CHECK_OK(listen(again, 1));
    connected(server, SOCK_STREAM);
}

TEST(a_socket_cannot_listen_again_while_its_closed_connection_holds_the_port) {
    enter_network();
    int listener = new_socket(false);
    CHECK_OK(bind_to(listener, ip("127.0.0.1", 4000)));
    CHECK_OK(listen(listener, 1));
    connected(name_of(listener), SOCK_STREAM);
    int server = accepted(listener);
    CHECK_OK(shutdown(listener, SHUT_RD));
    close(server);
    CHECK_ERRNO(listen(listener, 1), EADDRINUSE);
}

TEST(a_half_close_counts_as_closing_first) {
    enter_network();
    struct pair ends = served(false);
    struct address server = name_of(ends.in), client = name_of(ends.out);
    CHECK_OK(shutdown(ends.out, SHUT_WR));
    CHECK_STR(hear(ends.in), "");
    CHECK_OK(shutdown(ends.in, SHUT_WR));
    // The other end gives up its port even though it is still open.
    await_free(server);
    close(ends.out);
    CHECK_ERRNO(try_bind(client, false), EADDRINUSE);
}

TEST(a_reset_frees_the_port_at_once) {
    enter_network();
    struct pair ends = served(false);
    struct address server = name_of(ends.in);
    close(ends.in);
    CHECK_STR(hear(ends.out), "");
    say(ends.out, "too late");
    await_free(server);

    ends = served(false);
    server = name_of(ends.in);
    CHECK_OK(setsockopt(ends.in, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger)));
    close(ends.in);
    CHECK_OK(try_bind(server, false));
}

TEST(an_accepted_connection_holds_only_its_own_address_by_its_own_options) {
    enter_network();
    int listener = listening(ip("0.0.0.0", 80), SOCK_STREAM, 1);
    connected(ip("127.0.0.1", 80), SOCK_STREAM);
    int server = accepted(listener);
    close(listener);
    CHECK_OK(try_bind(ip("127.0.0.2", 80), false));
    CHECK_ERRNO(try_bind(name_of(server), true), EADDRINUSE);
    CHECK_OK(set_option(server, SOL_SOCKET, SO_REUSEADDR, 1));
    CHECK_OK(try_bind(name_of(server), true));
}

TEST(a_socket_that_is_bound_to_any_address_holds_only_one_while_it_is_connected) {
    enter_network();
    int listener = listening(LOOPBACK, SOCK_STREAM, 1), client = new_socket(false);
    CHECK_OK(bind_to(client, ip("0.0.0.0", 90)));
    CHECK_OK(connect_to(client, name_of(listener)));
    CHECK_ERRNO(try_bind(ip("127.0.0.1", 90), false), EADDRINUSE);
    CHECK_OK(try_bind(ip("127.0.0.2", 90), false));
    CHECK_OK(connect(client, &(struct sockaddr){AF_UNSPEC}, sizeof(struct sockaddr)));
    CHECK_ERRNO(try_bind(ip("127.0.0.2", 90), false), EADDRINUSE);
}

TEST(two_sockets_at_one_port_cannot_have_the_same_peer_at_once) {
    int listener = listening(LOOPBACK, SOCK_STREAM, 2), one = new_socket(true), two = new_socket(true);
    CHECK_OK(bind_to(one, LOOPBACK));
    CHECK_OK(bind_to(two, name_of(one)));
    CHECK_OK(connect_to(one, name_of(listener)));
    CHECK_ERRNO(connect_to(two, name_of(listener)), EADDRNOTAVAIL);
    close_in_order(one, accepted(listener));
    while (connect_to(two, name_of(listener)) < 0) CHECK_EQ(errno, EADDRNOTAVAIL);
}

static void *receive_nothing(void *fd) { return (void *)recv((intptr_t)fd, NULL, 0, 0); }

TEST(shutdown_ends_a_receive_of_nothing_from_a_socket_that_is_its_own_peer) {
    int fd = bound(LOOPBACK, SOCK_STREAM);
    CHECK_OK(connect_to(fd, name_of(fd)));
    pthread_t receiver;
    void *result;
    CHECK_EQ(pthread_create(&receiver, NULL, receive_nothing, (void *)(intptr_t)fd), 0);
    CHECK_OK(shutdown(fd, SHUT_RD));
    CHECK_EQ(pthread_join(receiver, &result), 0);
    CHECK_EQ(result, 0);
}
