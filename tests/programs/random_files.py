"""Does seeded random things to the current folder, and prints all that it sees.

    random_files.py SEED STEPS

With no steps it only prints the tree. Nothing in the output depends on the file system.
"""

import ctypes
import errno
import os
import random
import stat
import sys

libc = ctypes.CDLL(None, use_errno=True)
chance = random.Random(int(sys.argv[1]))
open_files = []


def path():
    return "/".join(chance.choices("abcde", k=chance.choice([1, 1, 2, 2, 2, 3])))


def describe(status):
    is_directory = stat.S_ISDIR(status.st_mode)
    return oct(status.st_mode), None if is_directory else (status.st_nlink, status.st_size)


def write(name, flags):
    with open(os.open(name, os.O_WRONLY | flags, 0o644), "wb", buffering=0) as file:
        return file.write(chance.randbytes(chance.randrange(9)))


def read(name):
    with open(name, "rb") as file:
        return file.read()


def keep_open(name):
    open_files.append(os.open(name, chance.choice([os.O_RDONLY, os.O_RDWR])))
    if len(open_files) > 6:
        os.close(open_files.pop(0))


def look_at_open_files(_):
    return [(describe(os.fstat(fd)), os.path.isfile(fd) and os.pread(fd, 99, 0)) for fd in open_files]


def exchange(name):
    if libc.renameat2(-100, name.encode(), -100, path().encode(), 2):
        raise OSError(ctypes.get_errno(), "renameat2")


ACTIONS = {
    "append": lambda name: write(name, os.O_APPEND),
    "chmod": lambda name: os.chmod(name, 0o700 | chance.randrange(0o100)),
    "create": lambda name: write(name, os.O_CREAT | os.O_TRUNC),
    "exchange": exchange,
    "link": lambda name: os.link(name, path(), follow_symlinks=False),
    "list": lambda name: sorted(os.listdir(name)),
    "look": look_at_open_files,
    "mkdir": os.mkdir,
    "open": keep_open,
    "overwrite": lambda name: write(name, 0),
    "read": read,
    "rename": lambda name: os.rename(name, path()),
    "rmdir": os.rmdir,
    "stat": lambda name: describe(os.lstat(name)),
    "symlink": lambda name: os.symlink(path(), name),
    "truncate": lambda name: os.truncate(name, chance.randrange(9)),
    "unlink": os.unlink,
}


def print_tree(folder, first_names):
    for name in sorted(os.listdir(folder)):
        name = f"{folder}/{name}"
        status = os.lstat(name)
        print(name, describe(status), first_names.setdefault(status.st_ino, name))
        if stat.S_ISDIR(status.st_mode):
            print_tree(name, first_names)
        else:
            print(os.readlink(name) if stat.S_ISLNK(status.st_mode) else read(name))


os.umask(0o022)
for step in range(int(sys.argv[2])):
    action, name = chance.choice(list(ACTIONS)), path()
    try:
        print(step, action, name, ACTIONS[action](name))
    except OSError as error:
        print(step, action, name, errno.errorcode[error.errno])
print_tree(".", {})
