// System V semaphores.
#include "ipc.h"

#include <pthread.h>
#include <sys/sem.h>

static int set;

static void new_set(int count) {
    own_ipc_namespace();
    set = CHECK_OK(semget(IPC_PRIVATE, count, 0600));
}

static int change(int index, int by, int flags) {
    return syscall(SYS_semop, set, &(struct sembuf){index, by, flags}, 1);
}

static int value(int index) { return CHECK_OK(semctl(set, index, GETVAL)); }

TEST(operations_happen_all_or_not_at_all) {
    new_set(2);
    unsigned short values[2] = {1, 32767};
    struct sembuf blocked[] = {{0, -1, 0}, {0, -1, IPC_NOWAIT}}, over[] = {{0, 5, 0}, {1, 1, 0}};
    struct sembuf fine[] = {{0, -1, 0}, {0, 0, 0}, {1, -7, 0}};
    CHECK_OK(semctl(set, 0, SETALL, values));
    CHECK_ERRNO(semop(set, blocked, 2), EAGAIN);
    CHECK_ERRNO(semop(set, over, 2), ERANGE);
    CHECK_OK(semop(set, fine, 3));
    CHECK_OK(semctl(set, 0, GETALL, values));
    CHECK(values[0] == 0 && values[1] == 32760);
    CHECK_EQ(semctl(set, 1, GETPID), getpid());
}

TEST(bad_operations_are_refused) {
    new_set(2);
    static struct sembuf many[501];
    CHECK_ERRNO(change(2, 1, 0), EFBIG);
    CHECK_ERRNO(semop(set, many, 0), EINVAL);
    CHECK_ERRNO(semop(set, many, 501), E2BIG);
    CHECK_ERRNO(semop(set, NULL, 1), EFAULT);
    CHECK_ERRNO(semtimedop(set, many, 1, &(struct timespec){0, -1}), EINVAL);
    CHECK_ERRNO(semctl(set, 2, GETVAL), EINVAL);
    CHECK_ERRNO(semctl(set, 0, SETVAL, 32768), ERANGE);
    CHECK_ERRNO(semget(IPC_PRIVATE, 0, 0600), EINVAL);
    set = CHECK_OK(semget(5, 1, IPC_CREAT | 0400));
    CHECK_ERRNO(semget(5, 2, 0), EINVAL);
    drop_capabilities();
    CHECK_OK(change(0, 0, 0));
    CHECK_ERRNO(change(0, 1, 0), EACCES);
}

TEST(a_wait_ends_by_timeout_signal_or_removal) {
    new_set(1);
    CHECK_ERRNO(semtimedop(set, &(struct sembuf){0, -1, 0}, 1, &(struct timespec){0, 1000000}), EAGAIN);
    interrupt_next_wait(SA_RESTART);
    CHECK_ERRNO(change(0, -1, 0), EINTR);
    CHECK_EQ(semctl(set, 0, GETNCNT), 0);
    WHEN_ASLEEP(semctl(set, 0, IPC_RMID));
    CHECK_ERRNO(change(0, -1, 0), EIDRM);
    CHECK_ERRNO(change(0, 1, 0), EINVAL);
}

TEST(a_waiter_for_zero_sees_one_that_does_not_last) {
    new_set(1);
    CHECK_OK(change(0, 1, 0));
    pid_t zero = IN_CHILD(CHECK_OK(change(0, 0, 0))), two = IN_CHILD(CHECK_OK(change(0, -2, 0)));
    while (semctl(set, 0, GETZCNT) != 1 || semctl(set, 0, GETNCNT) != 1) usleep(1000);
    CHECK_OK(change(0, 1, 0));
    CHECK_OK(change(0, 1, 0));
    CHECK_EXITS(zero, 0);
    CHECK_EXITS(two, 0);
    CHECK_EQ(value(0), 1);
}

static void *add_one_to_undo(void *unused) {
    CHECK_OK(change(0, 1, SEM_UNDO));
    return NULL;
}

TEST(changes_are_undone_when_all_who_share_them_have_gone) {
    new_set(3);
    pthread_t thread;
    CHECK_EXITS(IN_CHILD({
        CHECK_EQ(pthread_create(&thread, NULL, add_one_to_undo, NULL), 0);
        pthread_join(thread, NULL);
        CHECK_EXITS(IN_CHILD(), 0);
        CHECK_EQ(value(0), 1);
        CHECK_OK(change(1, 5, SEM_UNDO) | change(1, -3, 0) | change(2, 1, SEM_UNDO));
        CHECK_OK(semctl(set, 2, SETVAL, 9));
    }), 0);
    CHECK(value(0) == 0 && value(1) == 0 && value(2) == 9);
    CHECK_OK(change(2, -4, SEM_UNDO));
    CHECK_OK(unshare(CLONE_SYSVSEM));
    CHECK_EQ(value(2), 9);
}

TEST(limits_on_sets_can_be_changed) {
    new_set(3);
    struct seminfo info;
    struct semid_ds status;
    write_setting("/proc/sys/kernel/sem", "4 5");
    CHECK_STR(text_of("/proc/sys/kernel/sem"), "4\t5\t500\t32000\n");
    CHECK_ERRNO(semget(IPC_PRIVATE, 5, 0600), EINVAL);
    CHECK_ERRNO(semget(IPC_PRIVATE, 3, 0600), ENOSPC);
    CHECK_EQ(semctl(0, 0, SEM_INFO, &info), 0);
    CHECK(info.semusz == 1 && info.semaem == 3 && info.semmsl == 4);
    CHECK_EQ(semctl(0, 0, SEM_STAT, &status), set);
    CHECK(status.sem_nsems == 3 && status.sem_perm.uid == 0 && status.sem_otime == 0);
    CHECK(strstr(text_of("/proc/sysvipc/sem"), "\n         0          0   600          3     0 "));
}
