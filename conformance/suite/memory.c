// The mmap family and the program break.
#include "check.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>

enum { PAGE = 4096, RW = PROT_READ | PROT_WRITE, ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS };

static char *map(size_t pages, int prot, int flags, int fd) {
    return CHECK_OK(mmap(NULL, pages * PAGE, prot, flags, fd, 0));
}

static int file_of(size_t pages) {
    int fd = CHECK_OK(open("file", O_RDWR | O_CREAT, 0600));
    CHECK_OK(ftruncate(fd, pages * PAGE));
    return fd;
}

static bool is_mapped(void *page) { return msync(page, PAGE, MS_ASYNC) == 0; }

TEST(mmap_refuses_bad_arguments) {
    int fd = file_of(1);
    CHECK_ERRNO(mmap(NULL, 0, RW, ANONYMOUS, -1, 0), EINVAL);
    CHECK_ERRNO(mmap(NULL, PAGE, RW, MAP_ANONYMOUS, -1, 0), EINVAL);
    CHECK_ERRNO(mmap(NULL, -PAGE, RW, ANONYMOUS, -1, 0), ENOMEM);
    CHECK_ERRNO(mmap(NULL, -1, RW, ANONYMOUS, -1, 0), ENOMEM);
    CHECK_ERRNO(mmap((void *)0x10000001, PAGE, RW, ANONYMOUS | MAP_FIXED, -1, 0), EINVAL);
    CHECK_ERRNO(mmap((void *)-PAGE, PAGE, RW, ANONYMOUS | MAP_FIXED, -1, 0), ENOMEM);
    CHECK_ERRNO(mmap(NULL, PAGE, RW, MAP_PRIVATE, 99, 0), EBADF);
    CHECK_ERRNO(syscall(SYS_mmap, NULL, PAGE, RW, MAP_PRIVATE, fd, 1), EINVAL);
    CHECK_ERRNO(mmap(NULL, 2 * PAGE, RW, MAP_PRIVATE, fd, -PAGE), EOVERFLOW);
    CHECK_ERRNO(mmap(NULL, PAGE, RW, MAP_SHARED_VALIDATE | 0x400000, fd, 0), EOPNOTSUPP);
    CHECK_ERRNO(mmap(NULL, PAGE, RW, MAP_PRIVATE, open("file", O_WRONLY), 0), EACCES);
    CHECK_ERRNO(mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, open(".", O_RDONLY), 0), ENODEV);
    CHECK_ERRNO(munmap((void *)1, PAGE), EINVAL);
    CHECK_ERRNO(munmap(NULL, 0), EINVAL);
    CHECK_ERRNO(munmap((void *)PAGE, -2 * PAGE), EINVAL);
}

TEST(addresses_are_hints_unless_fixed) {
    char *pages = map(3, RW, ANONYMOUS, -1);
    pages[0] = pages[PAGE] = 1;
    CHECK(mmap(pages, PAGE, RW, ANONYMOUS, -1, 0) != pages);
    CHECK_ERRNO(mmap(pages, PAGE, RW, ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0), EEXIST);
    CHECK(mmap(pages + PAGE, PAGE, RW, ANONYMOUS | MAP_FIXED, -1, 0) == pages + PAGE);
    CHECK(pages[0] == 1 && pages[PAGE] == 0);
    CHECK_OK(munmap(pages + PAGE, 1));
    CHECK(is_mapped(pages) && !is_mapped(pages + PAGE) && is_mapped(pages + 2 * PAGE));
    CHECK(mmap(pages + PAGE, PAGE, RW, ANONYMOUS, -1, 0) == pages + PAGE);
    CHECK_LT((uintptr_t)map(1, RW, ANONYMOUS | MAP_32BIT, -1), 1ul << 31);
}

TEST(a_shared_mapping_is_coherent_with_read_write_and_fork) {
    int fd = file_of(2);
    char *shared = map(2, RW, MAP_SHARED, fd), *private = map(2, RW, MAP_PRIVATE, fd), byte;
    private[0] = 'p';
    CHECK_EQ(pwrite(fd, "w", 1, PAGE), 1);
    CHECK(shared[PAGE] == 'w' && private[PAGE] == 'w' && shared[0] == 0);
    CHECK_EXITS(IN_CHILD(shared[0] = 'c'), 0);
    CHECK(pread(fd, &byte, 1, 0) == 1 && byte == 'c' && private[0] == 'p');
    CHECK_OK(unlink("file") + close(fd) + msync(shared, PAGE, MS_SYNC));
    CHECK_EQ(shared[0], 'c');
}

TEST(shared_anonymous_memory_survives_fork_and_discard) {
    char *shared = map(1, RW, MAP_SHARED | MAP_ANONYMOUS, -1);
    CHECK_EXITS(IN_CHILD(shared[0] = 1), 0);
    CHECK_OK(madvise(shared, PAGE, MADV_DONTNEED));
    CHECK_EQ(shared[0], 1);
    CHECK_OK(madvise(shared, PAGE, MADV_REMOVE));
    CHECK_EQ(shared[0], 0);
}

TEST(syscalls_respect_protections_and_the_end_of_a_file) {
    int zero = CHECK_OK(open("/dev/zero", O_RDONLY));
    char *pages = map(2, RW, ANONYMOUS, -1);
    for (int i = 0; i < 50; i++) CHECK_EQ(read(zero, pages + PAGE, 1), 1);
    CHECK_OK(mprotect(pages + PAGE, PAGE, PROT_READ));
    CHECK_ERRNO(read(zero, pages + PAGE, 1), EFAULT);
    CHECK_EQ(read(zero, pages + PAGE - 10, 20), 10);
    CHECK_OK(mprotect(pages, PAGE, PROT_NONE));
    CHECK_ERRNO(chdir(pages), EFAULT);
    int fd = file_of(1);
    CHECK_ERRNO(read(zero, map(2, RW, MAP_PRIVATE, fd) + PAGE, 1), EFAULT);
    CHECK_ERRNO(read(zero, map(2, RW, MAP_SHARED, fd) + PAGE, 1), EFAULT);
}

TEST(mprotect_stops_at_gaps_and_at_the_rights_of_the_file) {
    close(file_of(1));
    char *pages = map(3, PROT_READ, ANONYMOUS, -1);
    munmap(pages + PAGE, PAGE);
    CHECK_ERRNO(mprotect(pages, 3 * PAGE, RW), ENOMEM);
    CHECK_ERRNO(mprotect(pages + 1, 1, RW), EINVAL);
    CHECK_ERRNO(mprotect(pages, 1, 0x100), EINVAL);
    CHECK_OK(mprotect(pages + PAGE, 0, RW));
    CHECK_ERRNO(mprotect(map(1, PROT_READ, MAP_SHARED, open("file", O_RDONLY)), 1, RW), EACCES);
    CHECK_OK(mprotect(map(1, PROT_READ, MAP_PRIVATE, open("file", O_RDONLY)), 1, RW));
}

TEST(mremap_grows_moves_and_shrinks) {
    char *pages = map(4, RW, ANONYMOUS, -1);
    pages[0] = 1;
    CHECK_ERRNO(mremap(pages, PAGE, 2 * PAGE, 0), ENOMEM);
    CHECK_ERRNO(mremap(pages, PAGE, 0, 0), EINVAL);
    CHECK_ERRNO(mremap(pages, 2 * PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, pages + PAGE), EINVAL);
    CHECK(mremap(pages, 3 * PAGE, PAGE, 0) == pages && !is_mapped(pages + PAGE));
    CHECK_ERRNO(mremap(pages + PAGE, PAGE, PAGE, 0), EFAULT);
    CHECK(mremap(pages, PAGE, 3 * PAGE, 0) == pages);
    char *moved = CHECK_OK(mremap(pages, PAGE, 100 * PAGE, MREMAP_MAYMOVE));
    CHECK(moved[0] == 1 && moved[99 * PAGE] == 0 && !is_mapped(pages));
    CHECK(mremap(moved, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP, pages) == pages);
    CHECK(pages[0] == 1 && moved[0] == 0);
}

TEST(mremap_keeps_the_place_in_a_file_and_can_map_twice) {
    int fd = file_of(3);
    CHECK_EQ(pwrite(fd, "x", 1, 2 * PAGE), 1);
    char *pages = CHECK_OK(mremap(map(2, RW, MAP_SHARED, fd) + PAGE, PAGE, 2 * PAGE, MREMAP_MAYMOVE));
    char *twin = CHECK_OK(mremap(pages + PAGE, 0, PAGE, MREMAP_MAYMOVE));
    CHECK_EQ(twin[0]++, 'x');
    CHECK_EQ(pages[PAGE], 'y');
}

TEST(realloc_of_large_blocks_keeps_their_contents) {
    char *blocks[3] = {0};
    for (size_t size = 1 << 18; size <= 1 << 25; size *= 2)
        for (int i = 0; i < 3; i++) {
            CHECK(blocks[i] = realloc(blocks[i], size));
            CHECK(size == 1 << 18 || blocks[i][size / 2 - 1] == i + 1);
            blocks[i][size - 1] = i + 1;
        }
}

TEST(advice_discards_and_shapes_a_fork) {
    char *pages = map(3, RW, ANONYMOUS, -1);
    pages[0] = pages[PAGE] = pages[2 * PAGE] = 1;
    CHECK_OK(madvise(pages, PAGE, MADV_WIPEONFORK));
    CHECK_OK(madvise(pages + PAGE, PAGE, MADV_DONTFORK));
    CHECK_EXITS(IN_CHILD(CHECK(pages[0] == 0 && !is_mapped(pages + PAGE) && pages[2 * PAGE] == 1)), 0);
    munmap(pages + PAGE, PAGE);
    CHECK_ERRNO(madvise(pages, 3 * PAGE, MADV_DONTNEED), ENOMEM);
    CHECK(pages[0] == 0 && pages[2 * PAGE] == 0);
    CHECK_ERRNO(madvise(pages, PAGE, 999), EINVAL);
    CHECK_OK(mlock(pages, 1));
    CHECK_ERRNO(madvise(pages, PAGE, MADV_DONTNEED), EINVAL);
}

TEST(the_break_moves_and_comes_back_zeroed) {
    char *start = (char *)(((uintptr_t)sbrk(0) + PAGE) & -PAGE);
    CHECK_OK(brk(start + PAGE));
    start[0] = 1;
    CHECK_OK(brk(start));
    CHECK_OK(brk(start + 1));
    CHECK_EQ(start[0], 0);
    CHECK_OK(mmap(start + 8 * PAGE, PAGE, RW, ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0));
    CHECK_ERRNO(brk(start + 20 * PAGE), ENOMEM);
    CHECK_EQ(syscall(SYS_brk, -1L), start + 1);
}

TEST(limits_cap_the_address_space_and_its_data) {
    CHECK_OK(setrlimit(RLIMIT_AS, &(struct rlimit){1 << 30, 1 << 30}));
    CHECK_ERRNO(mmap(NULL, 1 << 30, PROT_NONE, ANONYMOUS, -1, 0), ENOMEM);
    CHECK_OK(setrlimit(RLIMIT_DATA, &(struct rlimit){1 << 24, 1 << 24}));
    CHECK_ERRNO(mmap(NULL, 1 << 24, RW, ANONYMOUS, -1, 0), ENOMEM);
    CHECK_ERRNO(mprotect(map((1 << 24) / PAGE, PROT_READ, ANONYMOUS, -1), 1 << 24, RW), ENOMEM);
}

static int descend(int depth) {
    volatile char frame[1 << 16];
    frame[0] = 1;
    return depth ? descend(depth - 1) + frame[0] : 0;
}

TEST(the_stack_grows_to_a_raised_limit) {
    struct rlimit limit;
    CHECK_OK(getrlimit(RLIMIT_STACK, &limit));
    if (limit.rlim_max < 64 << 20) SKIP("the hard limit of the stack is low");
    CHECK_OK(setrlimit(RLIMIT_STACK, &(struct rlimit){64 << 20, limit.rlim_max}));
    CHECK_EQ(descend(600), 600);
}

// mov $SYS_getppid,%eax; syscall; ret, some way into a file.
static const unsigned char code[80] = {[0 ... 63] = 0x90, 0xb8, SYS_getppid, 0, 0, 0, 0x0f, 0x05, 0xc3};

static unsigned char *hot_code(void) {
    int fd = CHECK_OK(memfd_create("code", 0));
    CHECK_EQ(write(fd, code, sizeof code), sizeof code);
    unsigned char *text = (unsigned char *)map(1, PROT_READ | PROT_EXEC, MAP_PRIVATE, fd);
    for (int i = 0; i < 100; i++) CHECK_EQ(((long (*)(void))text)(), getppid());
    return text;
}

TEST(hot_code_can_be_rewritten) {
    unsigned char *text = hot_code();
    CHECK_OK(mprotect(text, PAGE, RW | PROT_EXEC));
    CHECK_MEM(text, code, sizeof code);
    text[65] = SYS_getpid;
    CHECK_EQ(((long (*)(void))text)(), getpid());
}

TEST(hot_code_can_be_moved_and_forked) {
    unsigned char *text = hot_code();
    CHECK_EXITS(IN_CHILD(CHECK_EQ(((long (*)(void))text)(), getppid())), 0);
    text = CHECK_OK(mremap(text, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, map(1, RW, ANONYMOUS | MAP_32BIT, -1)));
    CHECK_EQ(((long (*)(void))text)(), getppid());
}

static void *churn(void *unused) {
    for (int i = 0; i < 300; i++) {
        char *pages = map(1 + i % 5, RW, ANONYMOUS, -1);
        CHECK_EQ(pages[0]++, 0);
        CHECK_OK(mprotect(pages, PAGE, PROT_READ) + munmap(pages, (1 + i % 5) * PAGE));
    }
    return unused;
}

TEST(threads_map_and_unmap_at_once) {
    pthread_t threads[4];
    for (int i = 0; i < 4; i++) CHECK_EQ(pthread_create(&threads[i], NULL, churn, NULL), 0);
    for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
}

static void nothing(int signal) { (void)signal; }

TEST(a_signal_frame_grows_the_stack) {
    char *stack = (char *)mmap((void *)(1ul << 40), PAGE, RW, ANONYMOUS | MAP_GROWSDOWN, -1, 0) + 64;
    long result = SYS_kill;
    signal(SIGUSR1, nothing);
    __asm__ volatile("xchg %1,%%rsp; syscall; xchg %1,%%rsp" : "+a"(result), "+b"(stack) : "D"(getpid()), "S"(SIGUSR1) : "rcx", "r11", "memory");
    CHECK_EQ(result, 0);
}

TEST(an_unused_stack_counts_against_no_limit) {
    become_ordinary_user();
    CHECK_OK(setrlimit(RLIMIT_AS, &(struct rlimit){7 << 20, 7 << 20}));
    CHECK_EXITS(IN_CHILD(execl("/bin/true", "true", NULL), _exit(1)), 0);
}

TEST(a_hole_stays_free_through_hot_syscalls_and_is_used_again) {
    char *pages[50];
    for (int i = 0; i < 50; i++) pages[i] = map(1, i % 2 ? RW : PROT_READ, ANONYMOUS, -1);
    CHECK_OK(munmap(pages[0], PAGE));
    for (int i = 0; i < 100; i++) getppid();
    CHECK(map(1, RW, ANONYMOUS, -1) == pages[0]);
}

TEST(mincore_shows_the_pages_that_were_touched) {
    unsigned char resident[3];
    char *pages = map(4, RW, ANONYMOUS, -1);
    munmap(pages + 3 * PAGE, PAGE);
    pages[PAGE] = 1;
    CHECK_OK(mincore(pages, 3 * PAGE, resident));
    CHECK_MEM(resident, "\0\1\0", 3);
    CHECK_ERRNO(mincore(pages + 2 * PAGE, 2 * PAGE, resident), ENOMEM);
    CHECK_ERRNO(mincore(pages + 1, 1, resident), EINVAL);
}

TEST(a_file_of_huge_pages_has_whole_pages_and_no_more_than_are_reserved) {
    const off_t huge = 2 << 20, vast = 1L << 42;
    CHECK_OK(access("/sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages", R_OK));
    CHECK_ERRNO(memfd_create("odd", MFD_HUGETLB | 16 << MAP_HUGE_SHIFT), ENODEV);
    CHECK_ERRNO(memfd_create("plain", 21 << MAP_HUGE_SHIFT), EINVAL);
    int fd = CHECK_OK(memfd_create("huge", MFD_HUGETLB | 21 << MAP_HUGE_SHIFT));
    CHECK_ERRNO(write(fd, "a", 1), EINVAL);
    CHECK_ERRNO(ftruncate(fd, 4096), EINVAL);
    CHECK_OK(ftruncate(fd, huge));
    char byte = 1;
    CHECK_EQ(pread(fd, &byte, 1, huge - 1), 1);
    CHECK_EQ(byte, 0);
    CHECK_ERRNO(mmap(NULL, vast, PROT_READ, MAP_SHARED, fd, 0), ENOMEM);
}
