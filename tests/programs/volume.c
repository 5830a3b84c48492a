// What a container does to a volume that a shell cannot.
#define _GNU_SOURCE
#include <assert.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/xattr.h>
#include <unistd.h>

static char *map(int fd, int protection) {
    char *bytes = mmap(NULL, 4, protection, MAP_SHARED, fd, 0);
    assert(bytes != MAP_FAILED);
    return bytes;
}

// Leaves a file with capabilities, one that began with no name, and a socket.
static void make(void) {
    struct vfs_cap_data caps = {VFS_CAP_REVISION_2, {{1 << CAP_NET_RAW, 0}}};
    assert(close(creat("capable", 0755)) == 0);
    assert(setxattr("capable", "security.capability", &caps, sizeof caps, 0) == 0);
    assert(setgid(34) == 0 && setuid(12) == 0);

    int fd = open(".", O_TMPFILE | O_RDWR | O_DSYNC, 0640);
    char path[32];
    sprintf(path, "/proc/self/fd/%d", fd);
    assert(write(fd, "....", 4) == 4);
    char *bytes = memcpy(map(fd, PROT_WRITE), "kept", 4);
    assert(msync(bytes, 4, MS_SYNC) == 0 && fsync(fd) == 0);
    assert(linkat(AT_FDCWD, path, AT_FDCWD, "named", AT_SYMLINK_FOLLOW) == 0);
    assert(fsync(open(".", O_RDONLY)) == 0);

    struct sockaddr_un address = {AF_UNIX, "socket"};
    assert(bind(socket(AF_UNIX, SOCK_STREAM, 0), (void *)&address, sizeof address) == 0);
}

// Maps a file before and after writing to it.
static void remap(const char *path) {
    printf("%.4s ", map(open(path, O_RDONLY), PROT_READ));
    assert(write(open(path, O_WRONLY), "new!", 4) == 4);
    printf("%.4s\n", map(open(path, O_RDONLY), PROT_READ));
}

static int lock(int fd, int command, short type, off_t start, off_t len) {
    return fcntl(fd, command, &(struct flock){type, SEEK_SET, start, len});
}

// Ends up with bytes 0 to 4 shared, and 10 to 19 exclusive. It shares the folder too.
static void hold(const char *path) {
    int reader = open(path, O_RDONLY), writer = open(path, O_RDWR);
    assert(lock(reader, F_OFD_SETLK, F_RDLCK, 0, 5) == 0);
    assert(lock(writer, F_SETLK, F_RDLCK, 0, 10) == 0);
    assert(lock(writer, F_SETLK, F_WRLCK, 10, 10) == 0);
    assert(lock(writer, F_SETLK, F_UNLCK, 0, 10) == 0);
    assert(flock(open(".", O_RDONLY), LOCK_SH) == 0);
    puts("held");
    pause();
}

// Lists the locks on some bytes, and then waits for all of the file.
static void contend(const char *path) {
    int folder = open(".", O_RDONLY), fd = open(path, O_RDWR);
    assert(flock(folder, LOCK_SH | LOCK_NB) == 0 && flock(folder, LOCK_EX | LOCK_NB) == -1);
    for (off_t byte = 0; byte <= 20; byte += 5) {
        struct flock found = {F_WRLCK, SEEK_SET, byte, 1};
        assert(fcntl(fd, F_GETLK, &found) == 0);
        assert((lock(fd, F_SETLK, F_WRLCK, byte, 1) == 0) == (found.l_type == F_UNLCK));
        putchar(found.l_type == F_UNLCK ? '-' : found.l_type == F_RDLCK ? 'r' : 'w');
    }
    putchar('\n');
    assert(lock(fd, F_SETLKW, F_WRLCK, 0, 0) == 0 && flock(folder, LOCK_EX) == 0);
    puts("got it");
}

int main(int argc, char **argv) {
    setbuf(stdout, NULL);
    if (argc == 1) make();
    else if (!strcmp(argv[1], "remap")) remap(argv[2]);
    else if (!strcmp(argv[1], "hold")) hold(argv[2]);
    else contend(argv[2]);
}
