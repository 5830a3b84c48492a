// threads COUNT ROUNDS: threads that share a lock and a barrier, and take signals and faults, while
// each keeps a sum in a vector register and another in thread-local storage.
#include <assert.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t barrier;
static long rounds, total;
static atomic_long signals, faults;
static _Thread_local long own;
static _Thread_local sigjmp_buf recovery;

static void on_signal(int number) {
    if (number == SIGSEGV) {
        faults++;
        siglongjmp(recovery, 1);
    }
    signals++;
}

static void write_to_a_page_that_was_writable(void) {
    volatile char *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *page = 1;
    mprotect((void *)page, 4096, PROT_READ);
    if (!sigsetjmp(recovery, 1))
        *page = 2;
    assert(*page == 1);
    munmap((void *)page, 4096);
}

static void *work(void *argument) {
    long mark = (long)argument;
    double sum = 0;
    for (long round = 0; round < rounds; round++) {
        for (int step = 0; step < 20000; step++)
            sum += mark;
        own += mark;
        pthread_mutex_lock(&lock);
        total += mark;
        pthread_mutex_unlock(&lock);
        pthread_kill(pthread_self(), SIGUSR1);
        write_to_a_page_that_was_writable();
        pthread_barrier_wait(&barrier);
    }
    assert(own == mark * rounds && sum == 20000.0 * own);
    return NULL;
}

int main(int count, char **arguments) {
    assert(count == 3);
    long threads = atol(arguments[1]);
    rounds = atol(arguments[2]);
    signal(SIGUSR1, on_signal);
    signal(SIGSEGV, on_signal);
    pthread_barrier_init(&barrier, NULL, threads);
    pthread_t ids[threads];
    for (long index = 0; index < threads; index++)
        if (pthread_create(&ids[index], NULL, work, (void *)(index + 1)))
            abort();
    for (long index = 0; index < threads; index++)
        pthread_join(ids[index], NULL);
    printf("total %ld, signals %ld, faults %ld\n", total, signals, faults);
}
