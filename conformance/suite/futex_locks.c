// Futexes with owners, waits on several words, and memory barriers.
#include "streams.h"

#include <linux/futex.h>
#include <linux/membarrier.h>
#include <pthread.h>
#include <sys/mman.h>
#include <time.h>

enum { WAKE = 454, WAIT = 455, REQUEUE = 456, U32 = 2 };

static long futex(int *word, int op, int value, long second, int *word2, int value3) {
    return syscall(SYS_futex, word, op, value, second, word2, value3);
}

static long lock(int *word) { return futex(word, FUTEX_LOCK_PI, 0, 0, NULL, 0); }
static long unlock(int *word) { return futex(word, FUTEX_UNLOCK_PI, 0, 0, NULL, 0); }

static void *shared_page(void) {
    return CHECK_OK(mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
}

static void await_waiter(volatile int *word, pid_t waiter) {
    while (!(*word & FUTEX_WAITERS)) usleep(1000);
    await_sleep(waiter);
}

TEST(a_lock_knows_its_owner) {
    int *word = shared_page();
    struct timespec past = {1, 0};
    CHECK_ERRNO(unlock(word), EPERM);
    CHECK_OK(lock(word));
    CHECK_EQ(*word, gettid());
    CHECK_ERRNO(lock(word), EDEADLK);
    pid_t other = IN_CHILD({
        CHECK_ERRNO(futex(word, FUTEX_TRYLOCK_PI, 0, 0, NULL, 0), EAGAIN);
        CHECK_ERRNO(futex(word, FUTEX_LOCK_PI2, 0, (long)&past, NULL, 0), ETIMEDOUT);
        CHECK_ERRNO(unlock(word), EPERM);
    });
    CHECK_EXITS(other, 0);
    CHECK_OK(unlock(word));
    CHECK_EQ(*word, 0);
    *word = other;
    CHECK_ERRNO(lock(word), ESRCH);
    CHECK_ERRNO(lock(NULL), EFAULT);
}

TEST(an_unlock_hands_the_lock_over_whatever_signals_came) {
    int *word = shared_page();
    struct pair end = new_pipe(0);
    CHECK_OK(lock(word));
    catch_signal(SIGUSR1, 0);
    pid_t next = IN_CHILD(CHECK_OK(lock(word)), hear(end.in));
    await_waiter(word, next);
    CHECK_OK(kill(next, SIGUSR1));
    await_sleep(next);
    CHECK_OK(unlock(word));
    while ((*(volatile int *)word & FUTEX_TID_MASK) != next) usleep(1000);
    say(end.out, "x");
    CHECK_EXITS(next, 0);
}

TEST(a_waiter_inherits_the_lock_of_an_owner_that_dies) {
    int *word = shared_page();
    pid_t owner = IN_CHILD(CHECK_OK(lock(word)), await_waiter(word, getppid()));
    while (!*(volatile int *)word) usleep(1000);
    CHECK_OK(lock(word));
    CHECK_EQ(*word & ~FUTEX_WAITERS, gettid() | FUTEX_OWNER_DIED);
    CHECK_EXITS(owner, 0);
}

TEST(a_circle_of_locks_is_a_deadlock) {
    int *words = shared_page();
    CHECK_OK(lock(words));
    pid_t other = IN_CHILD(CHECK_OK(lock(words + 1)), CHECK_OK(lock(words)));
    await_waiter(words, other);
    CHECK_ERRNO(lock(words + 1), EDEADLK);
    CHECK_OK(unlock(words));
    CHECK_EXITS(other, 0);
}

TEST(a_requeued_waiter_returns_with_the_lock) {
    int *condition = shared_page(), *word = condition + 1;
    CHECK_ERRNO(futex(condition, FUTEX_WAIT_REQUEUE_PI, 0, 0, condition, 0), EINVAL);
    CHECK_ERRNO(futex(condition, FUTEX_WAIT_REQUEUE_PI, 1, 0, word, 0), EAGAIN);
    CHECK_ERRNO(futex(condition, FUTEX_CMP_REQUEUE_PI, 2, 0, word, 0), EINVAL);
    pid_t waiter = IN_CHILD({
        CHECK_OK(futex(condition, FUTEX_WAIT_REQUEUE_PI, 0, 0, word, 0));
        CHECK_EQ(*word & FUTEX_TID_MASK, gettid());
    });
    CHECK_OK(lock(word));
    while (CHECK_OK(futex(condition, FUTEX_CMP_REQUEUE_PI, 1, 1, word, 0)) == 0) usleep(1000);
    CHECK_OK(unlock(word));
    CHECK_EXITS(waiter, 0);
}

static pthread_mutex_t mutex;
static long counter;

static void *count_and_die_holding(void *unused) {
    for (int round = 0;; round++) {
        int error = pthread_mutex_lock(&mutex);
        CHECK_EQ(error == EOWNERDEAD ? pthread_mutex_consistent(&mutex) : error, 0);
        if (round == 500) return NULL;
        long seen = counter;
        if (round % 8 == 0) sched_yield();
        counter = seen + 1;
        CHECK_EQ(pthread_mutex_unlock(&mutex), 0);
    }
}

TEST(robust_mutexes_that_inherit_priority_exclude_and_recover) {
    pthread_mutexattr_t kind;
    pthread_t threads[4];
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setprotocol(&kind, PTHREAD_PRIO_INHERIT);
    pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    CHECK_EQ(pthread_mutex_init(&mutex, &kind), 0);
    for (int i = 0; i < 4; i++) CHECK_EQ(pthread_create(threads + i, NULL, count_and_die_holding, NULL), 0);
    for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
    CHECK_EQ(counter, 2000);
    CHECK_EQ(pthread_mutex_lock(&mutex), EOWNERDEAD);
}

TEST(a_wait_on_several_words_says_which_was_woken) {
    int *words = shared_page();
    struct timespec past = {1, 0};
    struct futex_waitv both[2] = {{0, (long)words, U32}, {1, (long)(words + 1), U32}};
    CHECK_ERRNO(syscall(SYS_futex_waitv, both, 2, 0, NULL, 0), EAGAIN);
    words[1] = 1;
    CHECK_ERRNO(syscall(SYS_futex_waitv, both, 2, 0, &past, CLOCK_MONOTONIC), ETIMEDOUT);
    CHECK_ERRNO(syscall(SYS_futex_waitv, both, 2, 0, &past, CLOCK_TAI), EINVAL);
    CHECK_ERRNO(syscall(SYS_futex_waitv, both, 129, 0, NULL, 0), EINVAL);
    pid_t waker = IN_CHILD(while (CHECK_OK(syscall(WAKE, words + 1, 1L, 1, U32)) == 0) usleep(1000));
    CHECK_EQ(syscall(SYS_futex_waitv, both, 2, 0, NULL, 0), 1);
    CHECK_EXITS(waker, 0);
    interrupt_next_wait(0);
    CHECK_ERRNO(syscall(SYS_futex_waitv, both, 2, 0, NULL, 0), EINTR);
}

TEST(the_newer_calls_wait_requeue_and_wake) {
    int *words = shared_page();
    struct futex_waitv ends[2] = {{0, (long)words, U32}, {0, (long)(words + 1), U32}};
    CHECK_ERRNO(syscall(WAIT, words, 0L, 1L, 0, NULL, 0), EINVAL);
    CHECK_ERRNO(syscall(WAIT, words, 0L, 0L, U32, NULL, 0), EINVAL);
    CHECK_ERRNO(syscall(WAIT, words, 1L << 32, 1L, U32, NULL, 0), EINVAL);
    CHECK_ERRNO(syscall(WAIT, words, 1L, 1L, U32, NULL, 0), EAGAIN);
    pid_t waiter = IN_CHILD(CHECK_OK(syscall(WAIT, words, 0L, 2L, U32, NULL, 0)));
    while (CHECK_OK(syscall(REQUEUE, ends, 0, 0, 1)) == 0) usleep(1000);
    CHECK_EQ(syscall(WAKE, words + 1, 1L, 1, U32), 0);
    CHECK_EQ(syscall(WAKE, words + 1, 2L, 0, U32), 0);
    CHECK_EQ(syscall(WAKE, words + 1, 2L, 1, U32), 1);
    CHECK_EXITS(waiter, 0);
}

static long barrier(int command) { return syscall(SYS_membarrier, command, 0, 0); }
static volatile int theirs, ours, seen_by_them;

static void *store_then_load(void *unused) {
    for (int round = 1; round <= 200; round++) {
        while (seen_by_them != 0) continue;
        theirs = round;
        seen_by_them = ours == round ? 1 : -1;
    }
    return NULL;
}

TEST(a_barrier_orders_another_thread_once_registered) {
    pthread_t thread;
    CHECK(barrier(MEMBARRIER_CMD_QUERY) & MEMBARRIER_CMD_PRIVATE_EXPEDITED);
    CHECK_ERRNO(barrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED), EPERM);
    CHECK_ERRNO(barrier(3), EINVAL);
    CHECK_ERRNO(syscall(SYS_membarrier, MEMBARRIER_CMD_QUERY, 1, 0), EINVAL);
    CHECK_OK(barrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED));
    CHECK_OK(barrier(MEMBARRIER_CMD_GLOBAL_EXPEDITED));
    CHECK_EQ(pthread_create(&thread, NULL, store_then_load, NULL), 0);
    for (int round = 1; round <= 200; round++) {
        ours = round;
        CHECK_OK(barrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED));
        bool seen_by_us = theirs == round;
        while (seen_by_them == 0) sched_yield();
        CHECK(seen_by_us || seen_by_them == 1);
        seen_by_them = 0;
    }
}
