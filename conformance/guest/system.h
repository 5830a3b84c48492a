// Every constant that sequences/calls.txt may name.
#pragma once

#define _GNU_SOURCE
#include <ctype.h>
#include <dirent.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

// Where a sequence may map pages, and an address where nothing ever is.
#define MEMORY 0x200000000000
#define BAD_ADDRESS 0x100000000000
enum { PAGES = 12, PORTS = 2 };

// Addresses as they lie in memory.
#define LOOPBACK 0x0100007f
#define OTHER_LOOPBACK 0x0200007f
#define LOOPBACK6_END 0x0100000000000000
#define MAPPED_LOOPBACK_END 0x0100007fffff0000
