"""Lists and runs cases of CPython's regression tests, inside a sandbox.

    cpython.py list MODULE   prints the name of each case
    cpython.py run MODULE    runs the cases named on standard input, and prints a verdict on
                             each as a line of JSON, in the same order
"""

import importlib
import json
import os
import sys
import tempfile
import time
import unittest

from test import support


def load(module):
    """Gives the cases of a module, by name."""

    def flatten(suite):
        for test in suite:
            yield from flatten(test) if isinstance(test, unittest.TestSuite) else [test]

    suite = unittest.TestLoader().loadTestsFromModule(importlib.import_module(f"test.{module}"))
    cases = {}
    for test in flatten(suite):
        name = test.id().removeprefix("test.").removeprefix(f"{module}.")
        cases.setdefault(f"{module}/{name}", test)
    return cases


class Verdicts(unittest.TestResult):
    """Reports every case once, even one that never starts because its class fails to."""

    def __init__(self, tests, out):
        super().__init__()
        self.waiting, self.out, self.pid = list(tests), out, os.getpid()
        self.start = time.monotonic()

    def startTest(self, test):
        while self.waiting[0] is not test:
            self.report()
        self.forget()
        self.start = time.monotonic()

    def stopTest(self, test):
        self.report(ran=True)
        self.forget()

    def forget(self):
        self.errors, self.failures, self.skipped, self.unexpectedSuccesses = [], [], [], []

    def report(self, ran=False):
        test = self.waiting.pop(0)
        problems = [text for _, text in self.errors + self.failures]
        problems += ["unexpected success" for _ in self.unexpectedSuccesses]
        # A case that skips only some of its subtests has still passed.
        skips = [reason for skipped, reason in self.skipped if skipped is test or not ran]
        if problems or not (ran or skips):
            status, output = "fail", "".join(problems) or "it did not run"
        else:
            status, output = ("skip", skips[-1]) if skips else ("pass", "")
        verdict = {
            "status": status,
            "seconds": time.monotonic() - self.start,
            "summary": output.strip().rpartition("\n")[2],
            "output": output.encode(errors="replace").decode(),
        }
        # A child that a case has forked may come back here.
        if os.getpid() == self.pid:
            print(json.dumps(verdict), file=self.out, flush=True)


def main(action, module):
    names = sys.stdin.read().splitlines()
    # The cases get nothing to read, and what they print is kept apart from the verdicts.
    out = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    os.chdir(tempfile.mkdtemp())
    support.use_resources, support.verbose = [], 0
    cases = load(module)
    if action == "list":
        print(*cases, sep="\n", file=out, flush=True)
        return

    def absent():
        raise unittest.SkipTest("the module does not define this case here")

    tests = [cases.get(name) or unittest.FunctionTestCase(absent) for name in names]
    verdicts = Verdicts(tests, out)
    unittest.TestSuite(tests).run(verdicts)
    while verdicts.waiting:
        verdicts.report()
    # A thread that a case has left behind must not hold up the end.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
