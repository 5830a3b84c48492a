// System V message queues.
#include "ipc.h"

#include <sys/msg.h>

static struct {
    long kind;
    char text[8192];
} message;

static int new_queue(void) {
    own_ipc_namespace();
    return CHECK_OK(msgget(IPC_PRIVATE, 0600));
}

static int post(int id, long kind, const char *text, int flags) {
    message.kind = kind;
    return msgsnd(id, &message, strlen(strcpy(message.text, text)), flags);
}

static const char *fetch(int id, long kind, int flags) {
    message.text[CHECK_OK(msgrcv(id, &message, 100, kind, flags))] = 0;
    return message.text;
}

static struct msqid_ds queue_status(int id) {
    struct msqid_ds status;
    CHECK_OK(msgctl(id, IPC_STAT, &status));
    return status;
}

static int resize(int id, int capacity) {
    struct msqid_ds status = queue_status(id);
    status.msg_qbytes = capacity;
    return msgctl(id, IPC_SET, &status);
}

TEST(messages_are_picked_by_type) {
    int id = new_queue();
    const char *texts[] = {"3a", "2a", "1a", "2b", "1b"};
    for (int i = 0; i < 5; i++) CHECK_OK(post(id, texts[i][0] - '0', texts[i], 0));
    CHECK_STR(fetch(id, 3, MSG_COPY | IPC_NOWAIT), "2b");
    CHECK_ERRNO(msgrcv(id, &message, 100, 5, MSG_COPY | IPC_NOWAIT), ENOMSG);
    CHECK_ERRNO(msgrcv(id, &message, 100, 0, MSG_COPY), EINVAL);
    CHECK_ERRNO(msgrcv(id, &message, 100, 4, IPC_NOWAIT), ENOMSG);
    CHECK_STR(fetch(id, -2, 0), "1a");
    CHECK_STR(fetch(id, 3, MSG_EXCEPT), "2a");
    CHECK_STR(fetch(id, 1, 0), "1b");
    CHECK_STR(fetch(id, 0, 0), "3a");
    CHECK_ERRNO(msgrcv(id, &message, 1, 0, 0), E2BIG);
    CHECK_EQ(msgrcv(id, &message, 1, LONG_MIN, MSG_NOERROR), 1);
    struct msqid_ds status = queue_status(id);
    CHECK(status.msg_qnum == 0 && status.msg_cbytes == 0 && status.msg_stime && status.msg_rtime);
    CHECK(status.msg_lspid == getpid() && status.msg_lrpid == getpid());
}

TEST(bad_messages_and_strangers_are_refused) {
    int id = new_queue(), closed = CHECK_OK(msgget(7, IPC_CREAT | 0400));
    CHECK_ERRNO(post(id, 0, "x", 0), EINVAL);
    CHECK_ERRNO(msgsnd(id, NULL, 1, 0), EFAULT);
    CHECK_ERRNO(post(id + 100, 1, "x", 0), EINVAL);
    CHECK_ERRNO(msgsnd(id, &message, 8193, 0), EINVAL);
    CHECK_ERRNO(msgctl(id, 99, NULL), EINVAL);
    CHECK_ERRNO(resize(id, 1 << 20), EPERM);
    CHECK_OK(post(closed, 1, "x", 0));
    drop_capabilities();
    CHECK_ERRNO(post(closed, 1, "x", 0), EACCES);
    CHECK_ERRNO(msgget(7, 0200), EACCES);
    CHECK_STR(fetch(closed, 0, 0), "x");
}

TEST(a_sender_waits_for_room) {
    int id = new_queue();
    CHECK_OK(resize(id, 4));
    CHECK_OK(post(id, 1, "abc", 0));
    CHECK_ERRNO(post(id, 1, "de", IPC_NOWAIT), EAGAIN);
    pid_t reader = WHEN_ASLEEP(CHECK_STR(fetch(id, 0, 0), "abc"));
    CHECK_OK(post(id, 1, "de", 0));
    CHECK_EXITS(reader, 0);
    WHEN_ASLEEP(msgctl(id, IPC_RMID, NULL));
    CHECK_ERRNO(post(id, 1, "fgh", 0), EIDRM);
}

TEST(a_waiting_receiver_gets_its_message_even_if_the_queue_goes_next) {
    int id = new_queue();
    interrupt_next_wait(SA_RESTART);
    CHECK_ERRNO(msgrcv(id, &message, 100, 0, 0), EINTR);
    WHEN_ASLEEP(post(id, 1, "other", 0), post(id, 2, "ours", 0), msgctl(id, IPC_RMID, NULL));
    CHECK_STR(fetch(id, 2, 0), "ours");
}

TEST(a_namespace_has_its_own_queues_and_limits) {
    int id = new_queue();
    struct msginfo info;
    struct msqid_ds status;
    write_setting("/proc/sys/kernel/msgmni", "2");
    write_setting("/proc/sys/kernel/msgmax", "0x3\n");
    CHECK_ERRNO(write(open("/proc/sys/kernel/msgmni", O_WRONLY), "99999", 5), EINVAL);
    CHECK_ERRNO(write(open("/proc/sys/kernel/msgmni", O_WRONLY), "many", 4), EINVAL);
    CHECK_ERRNO(post(id, 1, "four", 0), EINVAL);
    CHECK_OK(post(id, 1, "two", 0));
    int second = CHECK_OK(msgget(123456, IPC_CREAT | 0600));
    CHECK_ERRNO(msgget(IPC_PRIVATE, 0600), ENOSPC);
    CHECK_EQ(msgctl(0, MSG_INFO, (void *)&info), 1);
    CHECK(info.msgpool == 2 && info.msgmap == 1 && info.msgtql == 3 && info.msgmax == 3);
    CHECK_EQ(msgctl(1, MSG_STAT, &status), second);
    CHECK(strstr(text_of("/proc/sysvipc/msg"), "\n    123456          1   600           0          0 "));
    CHECK_OK(unshare(CLONE_NEWIPC));
    CHECK_ERRNO(msgget(123456, 0), ENOENT);
    CHECK_STR(text_of("/proc/sys/kernel/msgmax"), "8192\n");
}
