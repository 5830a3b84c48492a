"""Prints the inotify events of the given paths, one a line, and runs each line of input."""

import ctypes
import os
import select
import struct
import sys

NAMES = {
    0x2: "modify",
    0x4: "attrib",
    0x8: "close",
    0x40: "from",
    0x80: "to",
    0x100: "create",
    0x200: "delete",
    0x400: "gone",
}

libc = ctypes.CDLL(None)
fd = libc.inotify_init()
paths = {libc.inotify_add_watch(fd, path.encode(), sum(NAMES)): path for path in sys.argv[1:]}
print("ready", flush=True)
while True:
    if 0 in select.select([0, fd], [], [])[0]:
        os.system(os.read(0, 4096) or sys.exit())
        continue
    events = os.read(fd, 4096)
    while events:
        watch, mask, _, size = struct.unpack_from("iIII", events)
        name, events = events[16 : 16 + size].rstrip(b"\0").decode(), events[16 + size :]
        if what := NAMES.get(mask & 0xFFF):
            print(what, name or paths[watch], flush=True)
