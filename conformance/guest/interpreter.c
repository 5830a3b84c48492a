// Runs sequences of syscalls, and prints what each call gives in a form that is the same on every
// correct kernel. docs/reference/conformance.md describes the language.
//
// Standard input has a call on each line, and an empty line after each sequence. Standard output
// has one line for each line of input. A sequence runs in a process of its own, with no descriptors, an
// empty folder for its root, and ports of its own.
#include "arguments.h"

#include <linux/capability.h>
#include <setjmp.h>
#include <sys/wait.h>

enum { TIMEOUT_SECONDS = 20, OPEN_FILES = 64, FIRST_PORT = 2000, PORTS_IN_ALL = 28000 };

static sigjmp_buf escape;
static volatile sig_atomic_t caught;

static void note_signal(int signal) { caught = signal; }
static void escape_fault(int signal) { siglongjmp(escape, signal); }

// Gives the signal that the copy raises, if any.
static int copy(volatile char *to, const volatile char *from, long len) {
    int signal = sigsetjmp(escape, 0);
    if (!signal)
        for (long i = 0; i < len; i++) to[i] = from[i];
    return signal;
}

// The first byte of each page at MEMORY, and whether it can be written.
static void show_pages(void) {
    for (char *page = (char *)MEMORY; page < (char *)MEMORY + PAGES * 4096; page += 4096) {
        char byte;
        int signal = copy(&byte, page, 1);
        if (signal) emit(signal == SIGBUS ? " bus" : " -");
        else emit(" %02hhx%s", byte, copy(page, &byte, 1) ? "" : "w");
    }
}

static long perform(const char *name, long *args) {
    if (strcmp(name, "copy") == 0) {
        caught = copy((char *)args[0], (char *)args[1], args[2]);
        return 0;
    }
    if (strcmp(name, "pages") == 0) return 0;
    // The tool has put the syscall's number in place of its name.
    long number = atol(name);
    long result = syscall(number, args[0], args[1], args[2], args[3], args[4], args[5]);
    // Without TCP_NODELAY, Linux would hold a small send back until a timer has run out.
    if (number == SYS_socket && result >= 0) setsockopt(result, SOL_TCP, TCP_NODELAY, &(int){1}, 4);
    return result;
}

static void run_call(char *line) {
    begin_call(line);
    const char *name = word(), *result_name = NULL;
    if (take('=')) result_name = name, name = word();
    long args[6] = {0};
    expect('(');
    for (int i = 0; !take(')'); i++, take(',')) {
        if (i == 6) reject("there are more than six arguments");
        args[i] = argument();
    }
    if (*cursor) reject("the call should end");

    long result = perform(name, args);
    if (result == -1) {
        emit("%s", strerrorname_np(errno) ?: "unknown error");
    } else {
        emit(result >= MEMORY ? "%#lx" : "%ld", result);
        if (result_name) *variable(result_name) = result;
        show_outputs(result);
        if (strcmp(name, "pages") == 0) show_pages();
    }
    if (caught) emit(" SIG%s", sigabbrev_np(caught));
    caught = 0;
    emit("\n");
}

static void or_exit(long result, const char *action) {
    if (result == -1) err(2, "cannot %s", action);
}

// Confines the process to its folder, with only the capabilities that every target grants.
static void isolate(const char *folder) {
    uint32_t kept = 1 << CAP_CHOWN | 1 << CAP_DAC_OVERRIDE | 1 << CAP_FOWNER | 1 << CAP_FSETID |
                    1 << CAP_SETGID | 1 << CAP_SETUID;
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3};
    or_exit(chroot(folder), "change the root");
    or_exit(chdir("/"), "enter the root");
    or_exit(syscall(SYS_capset, &header, (struct __user_cap_data_struct[2]){{kept, kept}}), "capset");
    for (int fd = 0; fd < 3; fd++) close(fd);
    own_pid = getpid();
    alarm(TIMEOUT_SECONDS);
}

static void run_sequence(char *text, int index) {
    char folder[32];
    sprintf(folder, "sequence-%d", index);
    or_exit(mkdir(folder, 0755), "make a folder");
    first_port = FIRST_PORT + index * PORTS % PORTS_IN_ALL;
    transcript->len = 0;
    int status, child = fork();
    or_exit(child, "fork");
    if (child == 0) {
        isolate(folder);
        while (text) run_call(strsep(&text, "\n"));
        _exit(0);
    }
    or_exit(waitpid(child, &status, 0), "wait");
    if (WIFEXITED(status) && WEXITSTATUS(status)) errx(2, "%.*s", (int)transcript->len, transcript->text);
    if (status) emit(WTERMSIG(status) == SIGALRM ? "hangs\n" : "dies of signal %d\n", WTERMSIG(status));
    emit("\n");
    fwrite(transcript->text, 1, transcript->len, stdout);
    fflush(stdout);
}

int main(void) {
    char *input = NULL;
    if (getdelim(&input, &(size_t){0}, '\0', stdin) < 0) errx(2, "no input");
    transcript = mmap(NULL, sizeof *transcript, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    or_exit((long)transcript, "map memory");
    or_exit(setrlimit(RLIMIT_NOFILE, &(struct rlimit){OPEN_FILES, OPEN_FILES}), "limit open files");
    // This fails in a user namespace, where nothing depends on it.
    setgroups(0, NULL);
    umask(022);
    prepare_arguments();
    struct sigaction fault = {.sa_handler = escape_fault, .sa_flags = SA_NODEFER};
    sigaction(SIGSEGV, &fault, NULL);
    sigaction(SIGBUS, &fault, NULL);
    signal(SIGPIPE, note_signal);
    signal(SIGXFSZ, note_signal);

    // A sandbox may take shortcuts at a call site that is used often, so every call should come from one.
    for (int i = 0; i < 32; i++) syscall(SYS_getppid);

    char *end;
    for (int index = 0; (end = strstr(input, "\n\n")); index++, input = end + 2) {
        // A copy, since a write to the input would make each fork slower than the last.
        char *text = strndup(input, end - input);
        run_sequence(text, index);
        free(text);
    }
}
