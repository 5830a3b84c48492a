// Private futexes at a hot call site, where a sandbox may leave short waits to its host.
#include "shortcuts.h"

#include <linux/futex.h>
#include <sys/time.h>

static atomic_int word, other_word, waiter_id;

static long futex(atomic_int *address, int op, int value, const void *second, atomic_int *address2, int value3) {
    return syscall(SYS_futex, address, op | FUTEX_PRIVATE_FLAG, value, second, address2, value3);
}

static long wake(atomic_int *address) { return CHECK_OK(futex(address, FUTEX_WAKE, INT_MAX, NULL, NULL, 0)); }

static void release(void) {
    word = 1;
    wake(&word);
}

// Waits for `word` to leave zero, as a thread whose waits have lately been short.
static long hot_wait(int op, const struct timespec *timeout) {
    warm_up();
    CHECK_ERRNO(futex(&word, FUTEX_WAIT, -1, NULL, NULL, 0), EAGAIN);
    waiter_id = gettid();
    return futex(&word, op, 0, timeout, NULL, FUTEX_BITSET_MATCH_ANY);
}

static void *wait_once(void *unused) { return (void *)hot_wait(FUTEX_WAIT, NULL); }

// Returns when the new thread has been waiting for about `delay` microseconds.
static pthread_t start_waiter(long delay) {
    word = waiter_id = 0;
    pthread_t thread = start_thread(wait_once, NULL);
    await_count(&waiter_id, 1);
    spin_for(delay);
    return thread;
}

// From a wait that has just begun to one that has lasted for long.
#define FOR_EACH_DELAY for (long delay = 0; delay < 12000; delay = delay * 3 / 2 + 100)

TEST(a_wake_reaches_a_wait_of_any_age) {
    FOR_EACH_DELAY {
        pthread_t thread = start_waiter(delay);
        release();
        join_thread(thread);
    }
}

TEST(every_kind_of_wake_counts_its_waiter) {
    FOR_EACH_DELAY {
        pthread_t thread = start_waiter(delay);
        while (wake(&word) == 0) continue;
        CHECK_EQ(join_thread(thread), 0);
        thread = start_waiter(delay);
        while (CHECK_OK(futex(&word, FUTEX_WAKE_BITSET, 1, NULL, NULL, 4)) == 0) continue;
        CHECK_EQ(join_thread(thread), 0);
        thread = start_waiter(delay);
        while (CHECK_OK(futex(&word, FUTEX_WAKE_OP, 1, NULL, &other_word, 0)) == 0) continue;
        CHECK_EQ(join_thread(thread), 0);
    }
}

static void *wait_again_and_again(void *woken) {
    while (word == 0) *(atomic_int *)woken += hot_wait(FUTEX_WAIT, NULL) == 0;
    return NULL;
}

TEST(a_wake_that_changes_no_word_is_counted_exactly) {
    atomic_int woken = 0;
    int counted = 0;
    pthread_t thread = start_thread(wait_again_and_again, &woken);
    for (long delay = 1500; delay < 5000; delay += 10) {
        spin_for(delay);
        counted += wake(&word);
        await_count(&woken, counted);
    }
    word = 1;
    counted += wake(&word);
    join_thread(thread);
    CHECK_EQ(woken, counted);
}

TEST(a_requeued_waiter_stays_on_its_new_futex) {
    FOR_EACH_DELAY {
        pthread_t thread = start_waiter(delay);
        while (CHECK_OK(futex(&word, FUTEX_CMP_REQUEUE, 0, (void *)1, &other_word, 0)) == 0) continue;
        usleep(delay);
        CHECK_EQ(wake(&word), 0);
        CHECK_EQ(wake(&other_word), 1);
        CHECK_EQ(join_thread(thread), 0);
    }
}

TEST(a_shared_wake_misses_a_private_wait) {
    pthread_t thread = start_waiter(20000);
    CHECK_EQ(syscall(SYS_futex, &word, FUTEX_WAKE, 1), 0);
    release();
    join_thread(thread);
}

TEST(no_timeout_expires_early) {
    for (long duration = 1000; duration < 30000; duration *= 2) {
        long start = microseconds(CLOCK_MONOTONIC);
        CHECK_ERRNO(hot_wait(FUTEX_WAIT, &(struct timespec){0, duration * 1000}), ETIMEDOUT);
        CHECK_GE(microseconds(CLOCK_MONOTONIC) - start, duration);
        for (clockid_t clock = CLOCK_REALTIME; clock <= CLOCK_MONOTONIC; clock++) {
            long end = microseconds(clock) + duration;
            int op = FUTEX_WAIT_BITSET | (clock == CLOCK_REALTIME ? FUTEX_CLOCK_REALTIME : 0);
            CHECK_ERRNO(hot_wait(op, &(struct timespec){end / 1000000, end % 1000000 * 1000}), ETIMEDOUT);
            CHECK_GE(microseconds(clock), end);
        }
    }
    CHECK_ERRNO(hot_wait(FUTEX_WAIT, &(struct timespec){1, 1000000000}), EINVAL);
    CHECK_ERRNO(hot_wait(FUTEX_WAIT, &(struct timespec){-1, 0}), EINVAL);
    CHECK_ERRNO(hot_wait(FUTEX_WAIT, (void *)edge_of_memory()), EFAULT);
}

static void ignore(int signal) {}

TEST(a_signal_ends_a_wait_of_any_age) {
    CHECK_OK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, NULL));
    FOR_EACH_DELAY {
        pthread_t thread = start_waiter(delay);
        void *result;
        // The first signal may come before the wait.
        while (pthread_tryjoin_np(thread, &result) != 0) pthread_kill(thread, SIGUSR1), usleep(1000);
        CHECK_EQ((long)result, -1);
    }
}

TEST(a_process_stops_exits_and_runs_a_program_while_a_thread_waits) {
    CHECK_EXITS(IN_CHILD(start_waiter(300), _exit(3)), 3);
    CHECK_EXITS(IN_CHILD(start_waiter(300), execl("/bin/false", "false", NULL)), 1);
    pid_t child = IN_CHILD({
        pthread_t thread = start_waiter(300);
        raise(SIGSTOP);
        release();
        join_thread(thread);
    });
    int status;
    CHECK_OK(waitpid(child, &status, WUNTRACED));
    CHECK(WIFSTOPPED(status));
    CHECK_OK(kill(child, SIGCONT));
    CHECK_EXITS(child, 0);
}

TEST(a_thread_that_waits_for_long_shows_as_asleep) {
    start_waiter(0);
    char path[64];
    sprintf(path, "/proc/self/task/%d/stat", waiter_id);
    while (!strstr(text_of(path), ") S ")) usleep(1000);
}

enum { TURNS = 3000, PLAYERS = 3 };

static void *play(void *player) {
    for (int turn = (long)player; turn < TURNS; turn += PLAYERS) {
        for (int seen; (seen = word) != turn;) futex(&word, FUTEX_WAIT, seen, NULL, NULL, 0);
        // Now and then, the others wait for about as long as a sandbox leaves them on its host.
        if (turn % 97 == 0) spin_for(1500 + turn);
        word++;
        wake(&word);
    }
    return NULL;
}

TEST(no_wake_is_lost_among_threads_that_take_turns) {
    warm_up();
    pthread_t threads[PLAYERS];
    for (long i = 0; i < PLAYERS; i++) threads[i] = start_thread(play, (void *)i);
    for (long i = 0; i < PLAYERS; i++) join_thread(threads[i]);
    CHECK_EQ(word, TURNS);
}
