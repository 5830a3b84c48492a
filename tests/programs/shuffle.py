"""Random file operations, the same for the same seed and tree.

    shuffle.py SEED COUNT FOLDER...

In each folder it makes COUNT of them, and then prints their outcomes and the whole tree.
"""

import errno
import hashlib
import mmap
import os
import random
import shutil
import stat
import sys
from collections.abc import Callable

NAMES = [b"a", b"b", b"c", b"a.b", b"d e", b"new\nline", b"\x1b[2J", b"\xff\xfe", b'"q\\', b"-"]
# A time that `touch` has set is below this. Any other differs from run to run.
SET_TIMES = 1_000_000_000


def walk(folder: bytes) -> list[bytes]:
    found = []
    for name in sorted(os.listdir(folder)):
        found.append(path := os.path.join(folder, name))
        if stat.S_ISDIR(os.lstat(path).st_mode):
            found += walk(path)
    return found


class Shuffler:
    def __init__(self, seed: str) -> None:
        self.dice = random.Random(seed)
        self.paths: list[tuple[bytes, int]] = []

    def old(self, is_wanted: Callable[[int], bool] = bool) -> bytes:
        paths = [path for path, mode in self.paths if is_wanted(mode)]
        return self.dice.choice(paths or [b"missing"])

    def file(self) -> bytes:
        return self.old(stat.S_ISREG)

    def new(self) -> bytes:
        folders = [b"."] + [path for path, mode in self.paths if stat.S_ISDIR(mode)]
        return os.path.join(self.dice.choice(folders), self.dice.choice(NAMES))

    def data(self) -> bytes:
        if self.dice.random() < 0.2:
            return self.dice.randbytes(self.dice.choice([1, 5000, 70_000, 1_200_000]))
        return b"".join(b"line %d\n" % self.dice.randrange(9) for _ in range(self.dice.randrange(9)))

    def put(self, path: bytes, flags: int, offset: int = 0) -> None:
        data = self.data()
        with open(os.open(path, flags | os.O_RDWR | os.O_NOFOLLOW, 0o666), "wb") as file:
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                file.seek(offset)
                file.write(data)

    def map(self) -> None:
        with open(path := self.file(), "r+b") as file:
            if os.path.getsize(path):
                with mmap.mmap(file.fileno(), 0) as memory:
                    memory[0] ^= 1
                os.utime(path)

    def remove(self, path: bytes) -> None:
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            return os.unlink(path)
        for folder in [path, *walk(path)]:
            if stat.S_ISDIR(mode := os.lstat(folder).st_mode):
                os.chmod(folder, mode | 0o700)
        return shutil.rmtree(path)

    def replace(self) -> None:
        self.remove(path := self.old())
        self.dice.choice([os.mkdir, lambda it: self.put(it, os.O_CREAT), self.symlink])(path)

    def symlink(self, path: bytes) -> None:
        os.symlink(self.dice.choice([*NAMES, b"..", b"/nowhere"]), path)

    def step(self) -> str:
        self.paths = [(path, os.lstat(path).st_mode) for path in walk(b".")]
        pick = self.dice.choice
        operations: list[Callable[[], object]] = [
            *[lambda: self.put(self.new(), os.O_CREAT | os.O_TRUNC)] * 5,
            *[lambda: os.mkdir(self.new())] * 4,
            lambda: self.put(self.file(), os.O_APPEND),
            lambda: self.put(self.file(), 0, pick([0, 3, 200_000])),
            lambda: open(self.file(), "r+b").close(),
            lambda: os.truncate(self.file(), pick([0, 4, 300_000])),
            self.map,
            lambda: self.symlink(self.new()),
            lambda: os.mkfifo(self.new()),
            *[lambda: os.link(self.file(), self.new())] * 2,
            *[lambda: os.rename(self.old(), self.new())] * 2,
            lambda: os.rename(self.old(stat.S_ISDIR), self.new()),
            lambda: os.rename(self.old(), self.old()),
            lambda: os.unlink(self.file()),
            lambda: self.remove(self.old()),
            self.replace,
            lambda: os.chmod(self.file(), pick([0o444, 0o600, 0o644, 0o755])),
            lambda: os.chmod(self.old(stat.S_ISDIR), pick([0o555, 0o700, 0o755, 0o1777])),
            lambda: os.utime(self.file(), (0, self.dice.randrange(SET_TIMES))),
        ]
        try:
            pick(operations)()
        except OSError as error:
            # Linux's file systems differ on which of these they give.
            return "EEXIST" if error.errno == errno.ENOTEMPTY else errno.errorcode[error.errno]
        return "ok"


def describe(counts_links: bool) -> None:
    first_names: dict[int, bytes] = {}
    for path in walk(b"."):
        about = os.lstat(path)
        facts: list[object] = [stat.filemode(about.st_mode)]
        if stat.S_ISLNK(about.st_mode):
            facts.append(os.readlink(path))
        elif stat.S_ISREG(about.st_mode):
            with open(path, "rb") as file:
                facts += [about.st_size, hashlib.md5(file.read()).hexdigest()]
            facts += [counts_links and about.st_nlink, first_names.setdefault(about.st_ino, path)]
            facts.append(min(about.st_mtime, SET_TIMES))
        print(path, *facts)


def main() -> None:
    seed, count, *folders = sys.argv[1:]
    os.umask(0o022)
    for folder in [os.path.abspath(folder) for folder in folders]:
        os.chdir(folder)
        shuffler = Shuffler(f"{seed} {os.path.basename(folder)}")
        print(os.path.basename(folder), *(shuffler.step() for _ in range(int(count))))
        # In a sandbox, a host file's count includes the names that earlier runs have removed.
        describe(counts_links=count == "0")


main()
