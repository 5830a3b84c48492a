"""Memory shows in sysinfo and getrusage as soon as it is taken, in however many processes."""

import ctypes
import os
import resource

MIB = 1 << 20


def free():
    about = (ctypes.c_ulong * 16)()
    assert ctypes.CDLL(None).sysinfo(about) == 0
    return about[5]


def usage():
    return resource.getrusage(resource.RUSAGE_SELF)


def take():
    free_before, before = free(), usage()
    taken = b"x" * (16 * MIB)
    assert free() < free_before - 8 * MIB
    assert usage().ru_maxrss > before.ru_maxrss + 8 * 1024
    assert usage().ru_minflt > before.ru_minflt
    return taken


# A chain of more processes than the Sentry keeps files for, and then another in their place.
for _ in range(2):
    depth, kept = 0, []
    while depth < 10 and os.fork() == 0:
        depth += 1
        kept.append(take())
    if depth < 10:
        assert os.wait()[1] == 0
    if depth > 0:
        os._exit(0)
