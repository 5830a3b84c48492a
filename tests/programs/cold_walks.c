// Four threads at once look into each of the folders 0 to 199, which nobody has entered yet.
#include <dirent.h>
#include <err.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/stat.h>

enum { THREADS = 4, FOLDERS = 200 };

static pthread_barrier_t together;

static void *walk(void *unused) {
    for (int folder = 0; folder < FOLDERS; folder++) {
        char path[32];
        struct stat status;
        snprintf(path, sizeof path, "%d/file", folder);
        pthread_barrier_wait(&together);
        if (stat(path, &status) != 0) err(1, "%s", path);
    }
    return unused;
}

int main(void) {
    pthread_t threads[THREADS];
    for (DIR *here = opendir("."); readdir(here);) {}
    pthread_barrier_init(&together, NULL, THREADS);
    for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, walk, NULL);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}
