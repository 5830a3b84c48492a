// Times one kind of operation through the C library.
// Usage: syscalls NAME, in the folder that prepare.sh has filled.
#include "stopwatch.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>

static const char DEEP_FILE[] = "a/b/c/d/file";
static const double WARM_UP = 0.02, MEASURE = 0.15; // seconds

static int input = -1, output = -1;
static char buffer[4096];

static void open_zero(void) { MUST((input = open("/dev/zero", O_RDONLY)) >= 0); }
static void open_file(void) { MUST((input = open(DEEP_FILE, O_RDONLY)) >= 0); }

static void read_byte(void) { MUST(read(input, buffer, 1) == 1); }
static void read_page(void) { MUST(pread(input, buffer, 4096, 0) == 4096); }

static void stat_file(void) {
    struct stat status;
    MUST(stat(DEEP_FILE, &status) == 0);
}

static void open_and_close(void) {
    open_file();
    MUST(close(input) == 0);
}

// Starts a child that sends back each byte, until the parent's ends are closed.
static void start_echo(int from, int to) {
    pid_t child = fork();
    MUST(child >= 0);
    if (child > 0)
        return;
    close(input);
    close(output);
    while (read(from, buffer, 1) == 1)
        MUST(write(to, buffer, 1) == 1);
    _exit(0);
}

static void connect_pipes(void) {
    int there[2], back[2];
    MUST(pipe(there) == 0 && pipe(back) == 0);
    output = there[1];
    input = back[0];
    start_echo(there[0], back[1]);
}

static void connect_tcp(void) {
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {0}};
    socklen_t len = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    MUST(bind(listener, (void *)&address, len) == 0 && listen(listener, 1) == 0);
    MUST(getsockname(listener, (void *)&address, &len) == 0);
    input = output = socket(AF_INET, SOCK_STREAM, 0);
    MUST(connect(output, (void *)&address, len) == 0);
    int server = accept(listener, NULL, NULL);
    MUST(setsockopt(output, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0);
    MUST(setsockopt(server, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0);
    start_echo(server, server);
}

static void ping_pong(void) {
    MUST(write(output, buffer, 1) == 1);
    read_byte();
}

static void map_and_touch(void) {
    const size_t len = 256 << 10;
    volatile char *pages = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    MUST(pages != MAP_FAILED);
    for (size_t offset = 0; offset < len; offset += 4096)
        pages[offset] = 1;
    MUST(munmap((void *)pages, len) == 0);
}

static void *nothing(void *argument) { return argument; }

static void create_and_join(void) {
    pthread_t thread;
    MUST(pthread_create(&thread, NULL, nothing, NULL) == 0 && pthread_join(thread, NULL) == 0);
}

static void fork_and_wait(void) {
    pid_t child = fork();
    if (child == 0)
        _exit(0);
    reap(child);
}

static void fork_and_exec(void) {
    pid_t child = fork();
    if (child == 0) {
        execl("/bin/true", "true", NULL);
        _exit(127);
    }
    reap(child);
}

static const struct {
    const char *name;
    void (*prepare)(void), (*operation)(void);
} ROWS[] = {
    {"read", open_zero, read_byte},     {"pread", open_file, read_page},
    {"stat", NULL, stat_file},          {"open", NULL, open_and_close},
    {"pipe", connect_pipes, ping_pong}, {"tcp", connect_tcp, ping_pong},
    {"mmap", NULL, map_and_touch},      {"thread", NULL, create_and_join},
    {"fork", NULL, fork_and_wait},      {"exec", NULL, fork_and_exec},
};

// The batches grow, so that reading the clock costs next to nothing even where it is a syscall.
static long repeat(void (*operation)(void), double duration) {
    double end = now() + duration;
    long count = 0;
    do {
        for (long batch = count / 4 + 1; batch > 0; batch--, count++)
            operation();
    } while (now() < end);
    return count;
}

int main(int argc, char **argv) {
    for (size_t row = 0; argc == 2 && row < LENGTH(ROWS); row++) {
        if (strcmp(ROWS[row].name, argv[1]) != 0)
            continue;
        if (ROWS[row].prepare)
            ROWS[row].prepare();
        repeat(ROWS[row].operation, WARM_UP);
        start_stopwatch();
        stop_stopwatch(repeat(ROWS[row].operation, MEASURE));
        return 0;
    }
    errx(2, "usage: syscalls NAME");
}
