// Many processes map the file `code`, which tests/e2e/shortcuts.rs has made, and do to it all that
// must undo a sandbox's shared patches. Prints how many of them found a patch there from the start.
#define _GNU_SOURCE
#include <assert.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PAGE = 4096, ENTRY = 256, SPARE = 2048, ROUNDS = 60, MSEAL = 462, RX = PROT_READ | PROT_EXEC };

static char original[2 * PAGE];
static long expected;

static void call(char *code) {
    for (int i = 0; i < 12; i++) assert(((long (*)(void))(code + ENTRY))() == expected);
}

// Linux has had mseal since 6.10.
static void a_refused_mapping_leaves_nothing(int fd) {
    char *sealed = mmap(NULL, PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (syscall(MSEAL, sealed, PAGE, 0) != 0) return;
    assert(mmap(sealed, PAGE, RX, MAP_PRIVATE | MAP_FIXED, fd, 0) == MAP_FAILED);
    assert(msync(sealed - (1 << 30), PAGE, 0) == -1);
}

static int try(int fd, int round) {
    a_refused_mapping_leaves_nothing(fd);
    char *code = mmap(NULL, PAGE, RX, MAP_PRIVATE, fd, 0), seen[PAGE];
    int was_patched = memcmp(code, original, PAGE) != 0, memory = open("/proc/self/mem", O_RDWR);
    call(code);
    assert(pread(memory, seen, PAGE, (long)code) == PAGE && memcmp(seen, original, PAGE) == 0);
    if (round % 4 == 0) {
        assert(madvise(code, PAGE, MADV_DONTNEED) == 0 && memcmp(code, original, PAGE) == 0);
    } else if (round % 4 == 1) {
        assert(mprotect(code, PAGE, RX | PROT_WRITE) == 0);
        code[SPARE] = 7;
        code = mremap(code, PAGE, 2 * PAGE, MREMAP_MAYMOVE);
        assert(code[SPARE] == 7 && memcmp(code + PAGE, original + PAGE, PAGE) == 0);
    } else if (round % 4 == 2) {
        // The byte after the opcode of `mov $number,%eax`.
        assert(pwrite(memory, "\x27", 1, (long)code + ENTRY + 1) == 1);
        expected = getpid();
    } else {
        assert(munmap(code - (1 << 30), 4 * PAGE) == 0);
    }
    call(code);
    return was_patched;
}

int main(int argc, char **argv) {
    int fd = open("code", O_RDONLY), patched = 0, status;
    assert(read(fd, original, sizeof original) == sizeof original);
    expected = strcmp(argv[1], "getppid") == 0 ? getpid() : getpgrp();
    for (int round = 0; round < ROUNDS; round++) {
        if (fork() == 0) _exit(try(fd, round));
        assert(wait(&status) > 0 && WIFEXITED(status));
        patched += WEXITSTATUS(status);
    }
    printf("%d\n", patched);
}
