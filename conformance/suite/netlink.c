// Netlink: changing the loopback interface, hearing of changes, and messages between programs.
#include "networks.h"

#include <linux/fib_rules.h>
#include <linux/genetlink.h>
#include <linux/net_namespace.h>
#include <linux/rtnetlink.h>

struct message {
    struct nlmsghdr header;
    char body[256];
};

static struct address port(int number, int groups) {
    struct address address = {{AF_NETLINK}, sizeof(struct sockaddr_nl)};
    *(struct sockaddr_nl *)&address.bytes = (struct sockaddr_nl){AF_NETLINK, 0, number, groups};
    return address;
}

static int member(int protocol, int number, int groups) {
    int fd = CHECK_OK(socket(AF_NETLINK, SOCK_RAW, protocol));
    CHECK_OK(bind_to(fd, port(number, groups)));
    return fd;
}

static struct message message(int type, int flags, const void *fixed, size_t len) {
    struct message it = {{NLMSG_LENGTH(len), type, NLM_F_REQUEST | flags}};
    memcpy(it.body, fixed, len);
    return it;
}

static void add(struct message *it, int type, const void *value, size_t len) {
    struct rtattr *attribute = (void *)((char *)it + NLMSG_ALIGN(it->header.nlmsg_len));
    *attribute = (struct rtattr){RTA_LENGTH(len), type};
    memcpy(RTA_DATA(attribute), value, len);
    it->header.nlmsg_len = NLMSG_ALIGN(it->header.nlmsg_len) + RTA_SPACE(len);
}

// The first message of the next datagram.
static struct nlmsghdr *next(int fd) {
    static struct nlmsghdr buffer[1024];
    CHECK_GE(recv(fd, buffer, sizeof buffer, 0), sizeof *buffer);
    return buffer;
}

// Sends a request, and gives the error in its acknowledgement.
static int outcome(int protocol, struct message it) {
    int fd = member(protocol, 0, 0);
    it.header.nlmsg_flags |= NLM_F_ACK;
    CHECK_OK(write(fd, &it, it.header.nlmsg_len));
    struct nlmsghdr *answer = next(fd);
    CHECK_EQ(answer->nlmsg_type, NLMSG_ERROR);
    close(fd);
    return -((struct nlmsgerr *)NLMSG_DATA(answer))->error;
}

static int change_link(int index, int flags) {
    struct ifinfomsg link = {.ifi_index = index, .ifi_flags = flags, .ifi_change = IFF_UP};
    return outcome(NETLINK_ROUTE, message(RTM_NEWLINK, 0, &link, sizeof link));
}

static int change_address(int type, const char *text, int len, int index) {
    struct ifaddrmsg fixed = {AF_INET, len, IFA_F_PERMANENT, RT_SCOPE_HOST, index};
    struct message it = message(type, type == RTM_NEWADDR ? NLM_F_CREATE | NLM_F_EXCL : 0, &fixed, sizeof fixed);
    add(&it, IFA_LOCAL, &(in_addr_t){inet_addr(text)}, 4);
    add(&it, IFA_ADDRESS, &(in_addr_t){inet_addr(text)}, 4);
    return outcome(NETLINK_ROUTE, it);
}

static int change_route(int type, int kind, const char *text, int len) {
    int scope = kind == RTN_UNICAST ? RT_SCOPE_LINK : RT_SCOPE_UNIVERSE;
    struct rtmsg fixed = {AF_INET, len, 0, 0, RT_TABLE_MAIN, RTPROT_BOOT, scope, kind};
    struct message it = message(type, type == RTM_NEWROUTE ? NLM_F_CREATE | NLM_F_EXCL : 0, &fixed, sizeof fixed);
    add(&it, RTA_DST, &(in_addr_t){inet_addr(text)}, 4);
    if (kind == RTN_UNICAST) add(&it, RTA_OIF, &(int){1}, 4);
    return outcome(NETLINK_ROUTE, it);
}

static int aim_at(const char *text) { return connect_to(socket_for(LOOPBACK, SOCK_DGRAM), ip(text, 9)); }

TEST(loopback_takes_its_address_before_it_goes_up) {
    enter_empty_network();
    CHECK_EQ(change_address(RTM_NEWADDR, "127.0.0.1", 8, 1), 0);
    CHECK_EQ(change_address(RTM_NEWADDR, "127.0.0.1", 8, 1), EEXIST);
    CHECK_EQ(change_link(999, IFF_UP), ENODEV);
    CHECK_EQ(change_link(1, IFF_UP), 0);
    connection();
}

TEST(an_added_address_makes_its_network_local_until_it_is_deleted) {
    enter_network();
    CHECK_EQ(change_address(RTM_NEWADDR, "10.0.0.1", 33, 1), EINVAL);
    CHECK_EQ(change_address(RTM_NEWADDR, "10.0.0.1", 24, 999), ENODEV);
    CHECK_EQ(change_address(RTM_NEWADDR, "10.0.0.1", 24, 1), 0);
    int client = connected(name_of(listening(ip("10.0.0.7", 0), SOCK_STREAM, 1)), SOCK_STREAM);
    CHECK(is_same(name_of(client), ip("10.0.0.1", port_of(name_of(client)))));
    CHECK_EQ(change_address(RTM_DELADDR, "10.0.0.1", 24, 1), 0);
    CHECK_EQ(change_address(RTM_DELADDR, "10.0.0.1", 24, 1), EADDRNOTAVAIL);
    CHECK_ERRNO(aim_at("10.0.0.7"), ENETUNREACH);
}

TEST(routes_lead_through_loopback_or_refuse) {
    enter_network();
    CHECK_ERRNO(aim_at("239.1.1.1"), ENETUNREACH);
    CHECK_EQ(change_route(RTM_NEWROUTE, RTN_UNICAST, "224.0.0.0", 4), 0);
    CHECK_EQ(change_route(RTM_NEWROUTE, RTN_UNICAST, "224.0.0.0", 4), EEXIST);
    CHECK_OK(aim_at("239.1.1.1"));
    CHECK(strstr(text_of("/proc/net/route"), "lo\t000000E0\t00000000\t0001\t0\t0\t0\t000000F0"));
    CHECK_EQ(change_route(RTM_NEWROUTE, RTN_PROHIBIT, "10.0.0.1", 8), EINVAL);
    CHECK_EQ(change_route(RTM_NEWROUTE, RTN_PROHIBIT, "10.0.0.0", 8), 0);
    CHECK_ERRNO(aim_at("10.1.1.1"), EACCES);
    CHECK_EQ(change_route(RTM_DELROUTE, RTN_UNICAST, "224.0.0.0", 4), 0);
    CHECK_EQ(change_route(RTM_DELROUTE, RTN_UNICAST, "224.0.0.0", 4), ESRCH);
}

TEST(groups_hear_of_changes_in_their_own_namespace) {
    enter_empty_network();
    int elsewhere = member(NETLINK_ROUTE, 0, RTMGRP_LINK | RTMGRP_IPV4_IFADDR);
    CHECK_OK(unshare(CLONE_NEWNET));
    int links = member(NETLINK_ROUTE, 0, RTMGRP_LINK), addresses = member(NETLINK_ROUTE, 0, 0);
    CHECK_OK(set_option(addresses, SOL_NETLINK, NETLINK_ADD_MEMBERSHIP, RTNLGRP_IPV4_IFADDR));
    CHECK_OK(set_option(addresses, SOL_NETLINK, NETLINK_PKTINFO, 1));
    raise_loopback();
    struct nlmsghdr *change = next(links);
    CHECK_EQ(change->nlmsg_type, RTM_NEWLINK);
    CHECK(((struct ifinfomsg *)NLMSG_DATA(change))->ifi_flags & IFF_UP);
    struct received *it = receive(addresses, 0);
    CHECK_EQ(((struct nlmsghdr *)it->bytes)->nlmsg_type, RTM_NEWADDR);
    CHECK(is_same(it->from, port(0, RTMGRP_IPV4_IFADDR)));
    CHECK_EQ(*(int *)control_of(it, SOL_NETLINK, NETLINK_PKTINFO), RTNLGRP_IPV4_IFADDR);
    CHECK(is_silent(elsewhere));
}

TEST(memberships_are_listed_in_as_many_words_as_they_need) {
    int fd = CHECK_OK(socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE));
    unsigned words[4] = {0};
    socklen_t len = 0;
    CHECK_OK(getsockopt(fd, SOL_NETLINK, NETLINK_LIST_MEMBERSHIPS, NULL, &len));
    CHECK_EQ(len, 0);
    CHECK_OK(set_option(fd, SOL_NETLINK, NETLINK_ADD_MEMBERSHIP, 33));
    CHECK_OK(bind_to(fd, port(0, 5)));
    CHECK_OK(set_option(fd, SOL_NETLINK, NETLINK_DROP_MEMBERSHIP, 1));
    CHECK_ERRNO(set_option(fd, SOL_NETLINK, NETLINK_ADD_MEMBERSHIP, 0), EINVAL);
    CHECK_ERRNO(set_option(fd, SOL_NETLINK, NETLINK_ADD_MEMBERSHIP, 64), EINVAL);
    CHECK_OK(getsockopt(fd, SOL_NETLINK, NETLINK_LIST_MEMBERSHIPS, NULL, &len));
    CHECK_EQ(len, 8);
    CHECK_OK(getsockopt(fd, SOL_NETLINK, NETLINK_LIST_MEMBERSHIPS, words, &len));
    CHECK(words[0] == 4 && words[1] == 1);
}

TEST(a_uevent_listener_hears_the_administrator_with_credentials_and_through_its_filter) {
    enter_network();
    int listener = member(NETLINK_KOBJECT_UEVENT, 0, 2), sender = member(NETLINK_KOBJECT_UEVENT, 77, 2);
    CHECK_OK(set_option(listener, SOL_SOCKET, SO_PASSCRED, 1));
    CHECK_OK(ATTACH(listener, BPF_STMT(BPF_LD | BPF_B | BPF_ABS, 0), BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, 'y', 0, 1),
                    BPF_STMT(BPF_RET | BPF_K, -1), BPF_STMT(BPF_RET | BPF_K, 0)));
    CHECK_OK(send_to(sender, port(0, 2), "no"));
    CHECK_OK(send_to(sender, port(0, 2), "yes"));
    struct received *it = receive(listener, 0);
    CHECK(it->len == 3 && is_same(it->from, port(77, 2)));
    CHECK_EQ(((struct ucred *)control_of(it, SOL_SOCKET, SCM_CREDENTIALS))->pid, getpid());
    CHECK(is_silent(sender));
    CHECK(strstr(text_of("/proc/net/netlink"), " 15  77         00000002 "));
}

TEST(an_ordinary_user_listens_for_uevents_but_sends_only_to_the_kernel) {
    become_ordinary_user();
    int fd = member(NETLINK_KOBJECT_UEVENT, 0, 1);
    CHECK_ERRNO(send_to(fd, port(0, 1), "x"), EPERM);
    CHECK_ERRNO(connect_to(fd, port(1, 0)), EPERM);
    CHECK_EQ(change_link(1, IFF_UP), EPERM);
}

TEST(programs_send_to_each_others_ports) {
    enter_network();
    int one = member(NETLINK_USERSOCK, 1, 0), two = member(NETLINK_USERSOCK, 2, 0);
    CHECK_OK(connect_to(one, port(2, 0)));
    CHECK(is_same(peer_of(one), port(2, 0)));
    say(one, "hello");
    CHECK(is_same(sender_to(two), port(1, 0)));
    CHECK_ERRNO(send_to(two, port(3, 0), "x"), ECONNREFUSED);
    CHECK_ERRNO(send_to(member(NETLINK_USERSOCK, 3, 0), port(1, 0), "x"), ECONNREFUSED);
    long filled = fill(one);
    CHECK_GT(filled, 0);
    pid_t reader = WHEN_ASLEEP(while (!is_silent(two)));
    say(one, "at last");
    CHECK_EXITS(reader, 0);
}

TEST(the_rules_lead_to_the_usual_tables) {
    enter_network();
    int fd = member(NETLINK_ROUTE, 0, 0), tables[3];
    struct message it = message(RTM_GETRULE, NLM_F_DUMP, &(struct fib_rule_hdr){AF_INET}, sizeof(struct fib_rule_hdr));
    CHECK_OK(write(fd, &it, it.header.nlmsg_len));
    struct nlmsghdr *each = next(fd);
    for (int i = 0, len = INT_MAX; i < 3; i++, each = NLMSG_NEXT(each, len)) {
        CHECK_EQ(each->nlmsg_type, RTM_NEWRULE);
        tables[i] = ((struct fib_rule_hdr *)NLMSG_DATA(each))->table;
    }
    CHECK(tables[0] == RT_TABLE_LOCAL && tables[1] == RT_TABLE_MAIN && tables[2] == RT_TABLE_DEFAULT);
}

TEST(a_network_namespace_has_no_id_until_it_is_given_one) {
    enter_network();
    struct message question = message(RTM_GETNSID, 0, &(int){0}, sizeof(int));
    add(&question, NETNSA_PID, &(pid_t){getpid()}, sizeof(pid_t));
    int fd = member(NETLINK_ROUTE, 0, 0);
    CHECK_OK(write(fd, &question, question.header.nlmsg_len));
    struct nlmsghdr *answer = next(fd);
    CHECK_EQ(answer->nlmsg_type, RTM_NEWNSID);
    CHECK_EQ(*(int *)RTA_DATA(NLMSG_DATA(answer) + sizeof(int)), NETNSA_NSID_NOT_ASSIGNED);
}

TEST(unknown_requests_have_their_errors) {
    struct ifinfomsg nothing = {0};
    CHECK_EQ(outcome(NETLINK_ROUTE, message(4002, NLM_F_DUMP, &nothing, sizeof nothing)), EOPNOTSUPP);
    CHECK_EQ(outcome(NETLINK_ROUTE, message(RTM_GETLINK, 0, &nothing, sizeof nothing)), EINVAL);
    enter_network();
    CHECK_EQ(outcome(NETLINK_ROUTE, message(RTM_NEWLINK, 0, &nothing, sizeof nothing)), ENODEV);
    struct genlmsghdr question = {CTRL_CMD_GETFAMILY, 1};
    struct message it = message(GENL_ID_CTRL, 0, &question, sizeof question), known = it;
    add(&it, CTRL_ATTR_FAMILY_NAME, "no-such", 8);
    CHECK_EQ(outcome(NETLINK_GENERIC, it), ENOENT);
    add(&known, CTRL_ATTR_FAMILY_NAME, "nlctrl", 7);
    int fd = member(NETLINK_GENERIC, 0, 0);
    CHECK_OK(write(fd, &known, known.header.nlmsg_len));
    CHECK_EQ(((struct genlmsghdr *)NLMSG_DATA(next(fd)))->cmd, CTRL_CMD_NEWFAMILY);
}
