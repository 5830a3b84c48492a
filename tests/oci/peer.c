// One end of each way in which containers reach one another, or their host. Prints what it receives.
//
//   peer listen PATH      answers each line that comes to a Unix socket, with the sender's process id
//   peer accept FD        the same, on a listener that it has inherited
//   peer call PATH TEXT   sends a line there
//   peer post PATH TEXT   sends a datagram; `peer tell` first connects to its receiver
//   peer wait FILE        sleeps on a futex in the file until `peer wake FILE` has woken it
//   peer lock FILE        locks the file for good, or fails at once
//   peer send TEXT        sends a System V message, for `peer receive`
//
// A PATH that starts with @ is an abstract name.
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/futex.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/msg.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#define TRY(call) ({ long result = (call); if (result == -1) { perror(#call); exit(1); } result; })
#define IS(name) (strcmp(argv[1], name) == 0)

static void serve(int listener) {
    TRY(listen(listener, 8));
    puts("listening");
    for (;;) {
        char line[256] = {0};
        struct ucred sender;
        socklen_t size = sizeof sender;
        int client = TRY(accept(listener, NULL, NULL));
        TRY(getsockopt(client, SOL_SOCKET, SO_PEERCRED, &sender, &size));
        TRY(read(client, line, sizeof line - 1));
        dprintf(client, "%s from %s\n", line, sender.pid ? "a visible process" : "elsewhere");
        close(client);
    }
}

static int *word_in(const char *path) {
    int file = TRY(open(path, O_RDWR | O_CREAT, 0666));
    TRY(ftruncate(file, sizeof(int)));
    return (int *)TRY((long)mmap(NULL, sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
}

int main(int argc, char **argv) {
    struct { long type; char text[256]; } message = {1};
    struct sockaddr_un name = {AF_UNIX};
    struct sockaddr *address = (struct sockaddr *)&name;
    strncpy(name.sun_path, argc > 2 ? argv[2] : "", sizeof name.sun_path - 1);
    socklen_t size = offsetof(struct sockaddr_un, sun_path) + strlen(name.sun_path);
    if (name.sun_path[0] == '@') name.sun_path[0] = 0;
    int own = IS("accept") ? atoi(argv[2]) : socket(AF_UNIX, IS("post") || IS("tell") ? SOCK_DGRAM : SOCK_STREAM, 0);
    setvbuf(stdout, NULL, _IOLBF, 0);

    if (IS("listen")) {
        unlink(name.sun_path);
        TRY(bind(own, address, size));
        serve(own);
    } else if (IS("accept")) {
        serve(own);
    } else if (IS("call") || IS("tell")) {
        TRY(connect(own, address, size));
        TRY(write(own, argv[3], strlen(argv[3])));
        if (IS("call")) TRY(read(own, message.text, sizeof message.text - 1));
    } else if (IS("post")) {
        TRY(sendto(own, argv[3], strlen(argv[3]), 0, address, size));
    } else if (IS("wait")) {
        TRY(syscall(SYS_futex, word_in(argv[2]), FUTEX_WAIT, 0, NULL));
        puts("woken");
    } else if (IS("wake")) {
        for (int *word = word_in(argv[2]); TRY(syscall(SYS_futex, word, FUTEX_WAKE, 1)) == 0;) usleep(1000);
    } else if (IS("lock")) {
        TRY(flock(open(argv[2], O_RDWR | O_CREAT, 0666), LOCK_EX | LOCK_NB));
        puts("locked");
        pause();
    } else if (IS("send")) {
        snprintf(message.text, sizeof message.text, "%s\n", argv[2]);
        TRY(msgsnd(TRY(msgget(7, IPC_CREAT | 0666)), &message, sizeof message.text, 0));
    } else if (IS("receive")) {
        TRY(msgrcv(TRY(msgget(7, IPC_CREAT | 0666)), &message, sizeof message.text, 0, IPC_NOWAIT));
    } else {
        return 2;
    }
    if (!IS("send")) fputs(message.text, stdout);
}
