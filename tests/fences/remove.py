#!/usr/bin/env python3
"""Shows that each containment test fails when its fence is removed.

    tests/fences/remove.py [NAME...]   every fence, or those with NAME in their own or their round's
    tests/fences/remove.py --check     only whether each patch still applies, which builds nothing

The fences are in the TOML files beside this one:

    [[fence]]
    name = "what is taken away"
    round = "shared"    # optional: see below
    tests = [["e2e", "edges::no_symlink_leads_out_of_a_writable_mount"]]   # a Cargo test, or "lib"
    patches = [{ file = "gofer/src/server/resolve.rs", old = "text that is there once", new = "" }]

The patches go into a copy of the source, in target/fences. Each round is one build. Fences share a
round only if none of their tests depends on another's patch; with --apart, none do. Each test must
pass before any patch, and fail after. Run it as root, on a machine that you can spare.
"""

import os
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
SOURCE = HERE.parent.parent
COPY = SOURCE / "target/fences/source"


@dataclass
class Fence:
    name: str
    tests: list[list[str]]
    patches: list[dict[str, str]]
    round: str = ""


def patched(fences: list[Fence]) -> dict[str, str]:
    """The new text of each file that changes."""
    files: dict[str, str] = {}
    for fence in fences:
        for patch in fence.patches:
            name, old = patch["file"], patch["old"]
            text = files.get(name) or (SOURCE / name).read_text()
            if text.count(old) != 1:
                sys.exit(f"{fence.name}: {name} has {old!r} {text.count(old)} times, not once")
            files[name] = text.replace(old, patch["new"])
    return files


def read_source() -> dict[str, bytes]:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=SOURCE, text=True).split("\0")
    return {name: (SOURCE / name).read_bytes() for name in names if (SOURCE / name).is_file()}


def lay_out(source: dict[str, bytes], changes: dict[str, str]) -> None:
    """Writes only what differs, so that Cargo builds no more than it must."""
    for name, original in source.items():
        path, wanted = COPY / name, changes[name].encode() if name in changes else original
        if not path.exists() or path.read_bytes() != wanted:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(wanted)
            path.chmod((SOURCE / name).stat().st_mode)


def passes(target: str, test: str) -> bool:
    """A build that fails, or a test that is missing or skipped, proves nothing and ends the run."""
    which = ["--lib"] if target == "lib" else ["--test", target]
    run = subprocess.run(
        ["cargo", "test", "--locked", *which, "--", "--exact", "--include-ignored", test],
        cwd=COPY,
        env=os.environ | {"CARGO_TARGET_DIR": str(COPY.parent)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    with (COPY.parent / "log").open("a") as log:
        log.write(run.stdout)
    if "running 1 test\n" not in run.stdout or "SKIPPED" in run.stdout:
        sys.exit(f"{run.stdout}\n{test} has not run")
    return run.returncode == 0


def main(args: list[str]) -> int:
    tables = [tomllib.loads(path.read_text()) for path in sorted(HERE.glob("*.toml"))]
    wanted = [arg for arg in args if not arg.startswith("--")] or [""]
    rounds: dict[str, list[Fence]] = {}
    for fence in (Fence(**entry) for table in tables for entry in table["fence"]):
        if any(word in fence.name or word in fence.round for word in wanted):
            is_shared = fence.round and "--apart" not in args
            rounds.setdefault(fence.round if is_shared else fence.name, []).append(fence)
    plan = [(fences, patched(fences)) for fences in rounds.values()]
    if "--check" in args:
        return 0

    source = read_source()
    lay_out(source, {})
    (COPY.parent / "log").write_text("")
    tests = {(target, test) for fences, _ in plan for it in fences for target, test in it.tests}
    if failing := [test for target, test in sorted(tests) if not passes(target, test)]:
        sys.exit(f"these fail with every fence up: {failing}; see {COPY.parent / 'log'}")

    unmoved = 0
    for fences, changes in plan:
        lay_out(source, changes)
        for fence in fences:
            print(f"without {fence.name}:")
            for target, test in fence.tests:
                still_passes = passes(target, test)
                unmoved += still_passes
                print(f"    {'STILL PASSES' if still_passes else 'fails'}: {test}", flush=True)
    return 1 if unmoved else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
