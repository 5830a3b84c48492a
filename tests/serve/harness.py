"""Starts `ravelin serve` for the tests here, which tests/e2e/serve.rs runs.

By hand, after `tests/serve/install` and from this folder:

    PYTHONPATH=../../target/e2b/python RAVELIN=../../target/debug/ravelin python3 -m unittest

With SERVER_UID set, root runs the server as that user.
"""

import copy
import http.client
import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import tempfile
import time
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, TypeVar
from unittest import mock

import e2b
from e2b import CommandExitException, CommandHandle, Sandbox

# Far longer than anything takes. It turns a hang into a failure.
TIMEOUT = 120
KEY = "e2b_" + "5e" * 20
UID = int(os.environ.get("SERVER_UID", os.getuid()))

T = TypeVar("T")
Headers = dict[str, str]


def until(condition: Callable[[], T]) -> T:
    """The first true value that `condition` gives."""
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def read(path: str) -> str:
    """Nothing for a process that has gone."""
    try:
        return Path(path).read_text()
    except (FileNotFoundError, ProcessLookupError):
        return ""


def children(pid: int) -> list[int]:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except (FileNotFoundError, ProcessLookupError):
        return []
    return [int(it) for tid in threads for it in read(f"/proc/{pid}/task/{tid}/children").split()]


def descendants(pid: int) -> list[int]:
    return [it for child in children(pid) for it in [child, *descendants(child)]]


def is_alive(pid: int) -> bool:
    return read(f"/proc/{pid}/stat").rpartition(") ")[2][:1] not in ("", "Z", "X")


def envelope(message: object) -> bytes:
    """One message of a Connect stream."""
    text = json.dumps(message).encode()
    return struct.pack(">BI", 0, len(text)) + text


def messages(stream: bytes) -> list[Any]:
    found = []
    while stream:
        (size,) = struct.unpack(">I", stream[1:5])
        found.append(json.loads(stream[5 : 5 + size]))
        stream = stream[5 + size :]
    return found


def headers_of(sandbox: Sandbox, port: int = 49983) -> Headers:
    return sandbox.connection_config.sandbox_headers | {"E2b-Sandbox-Port": str(port)}


def run(sandbox: Sandbox, command: str, **options: Any) -> str:
    """The output of a command that must succeed. A login shell would only take longer."""
    return sandbox.commands.run(command, shell=["sh", "-c"], timeout=TIMEOUT, **options).stdout


def start(sandbox: Sandbox, command: str, timeout: float = 0) -> CommandHandle:
    """A command in the background, with a stdin."""
    return sandbox.commands.run(
        command, shell=["sh", "-c"], background=True, stdin=True, timeout=timeout
    )


def pids(sandbox: Sandbox) -> list[int]:
    return sorted(it.pid for it in sandbox.commands.list())


def answer(sandbox: Sandbox, pid: int, text: str) -> str:
    """What a command that runs already writes, if `text` is the rest of its input."""
    command = sandbox.commands.connect(pid, timeout=TIMEOUT)
    sandbox.commands.send_stdin(pid, text)
    sandbox.commands.close_stdin(pid)
    return command.wait().stdout


def succeeds(sandbox: Sandbox, command: str) -> bool:
    try:
        run(sandbox, command)
    except CommandExitException:
        return False
    return True


def node(script: str, env: dict[str, str]) -> str:
    """The output of one of the scripts here, which finds the npm packages."""
    modules = Path(e2b.__file__).parents[2] / "node_modules"
    env = env | {"NODE_PATH": str(modules), "PATH": os.environ["PATH"]}
    command = ["node", Path(__file__).with_name(script)]
    return subprocess.check_output(command, env=env, timeout=TIMEOUT, text=True)


def scratch_folder() -> Path:
    """One that the server's user owns."""
    folder = Path(tempfile.mkdtemp(prefix="ravelin-serve."))
    os.chown(folder, UID, -1)
    return folder


class Server:
    """One `ravelin serve`, in a folder of its own."""

    host = "127.0.0.1"
    more_env: ClassVar[dict[str, str]] = {}

    def __init__(
        self,
        *flags: str,
        templates: dict[str, str] | None = None,
        listen: str = "127.0.0.1:0",
        key: str = KEY,
        store: Path | None = None,
    ) -> None:
        self.folder = scratch_folder()
        self.store = store or self.folder / "store"
        (self.folder / "templates").mkdir()
        for name, text in (templates or {}).items():
            (self.folder / "templates" / f"{name}.toml").write_text(text)
        self.launch(*flags, listen=listen, key=key)
        self.await_greeting(key)

    def launch(self, *flags: str, listen: str, key: str = KEY) -> None:
        env = {name: os.environ[name] for name in ["RAVELIN_PLATFORM"] if name in os.environ}
        env |= {"RAVELIN_API_KEY": key, "E2B_API_KEY": key}
        env |= {"TMPDIR": str(self.folder), "HOST_SECRET": "hush"}
        env |= {"RAVELIN_HOME": str(self.store)} | self.more_env
        program = os.path.abspath(os.environ["RAVELIN"])
        ids: dict[str, Any] = {"user": UID, "group": UID, "extra_groups": []}
        self.process = subprocess.Popen(
            [program, "serve", "--listen", listen, "--templates", "templates", *flags],
            cwd=self.folder,
            env=env,
            stdout=subprocess.PIPE,
            text=True,
            **(ids if UID != os.getuid() else {}),
        )

    def await_greeting(self, key: str = KEY) -> None:
        assert self.process.stdout
        lines = [self.process.stdout.readline()]
        more = (0 if lines[0].startswith("E2B_DOMAIN=") else 2) + (0 if key else 1)
        lines += [self.process.stdout.readline() for _ in range(more)]
        # What a client's environment needs.
        self.env = {"E2B_API_KEY": key} | dict(line.strip().split("=") for line in lines)
        self.port = int(lines[0].rpartition(":")[2])
        self.take_key(self.env["E2B_API_KEY"])

    def take_key(self, key: str) -> None:
        self.key, self.url = key, f"http://{self.host}:{self.port}"
        self.options: dict[str, Any] = {
            "api_url": self.url,
            "sandbox_url": self.url,
            "api_key": self.key,
            "request_timeout": TIMEOUT,
            "retries": 0,
        }

    def end(self, number: int = signal.SIGTERM) -> int:
        """Keeps the folder, and returns the exit status."""
        self.process.send_signal(number)
        self.process.communicate(timeout=TIMEOUT)
        return self.process.returncode

    def start_again(self, *flags: str) -> None:
        """On the same port, so that the clients of the last server reach this one."""
        self.launch(*flags, listen=f"127.0.0.1:{self.port}")
        self.await_greeting()

    def images(self) -> list[Path]:
        """The folders of the saved sandboxes and snapshots."""
        folders = self.folder.glob("store/serve/*/*")
        return sorted(it for it in folders if it.name not in ("templates", "uploads", "volumes"))

    def create(self, *args: Any, **options: Any) -> Sandbox:
        return Sandbox.create(*args, **options, **self.options)

    def with_key(self, key: str) -> "Server":
        """The same server, for a client that has another key."""
        other = copy.copy(self)
        other.key, other.options = key, self.options | {"api_key": key}
        return other

    def listed(self) -> dict[str, str]:
        """The state of each sandbox, by its id."""
        status, found = self.api("GET", "/v2/sandboxes?limit=1000")
        assert status == 200, found
        return {it["sandboxID"]: it["state"] for it in found}

    def ask(
        self, method: str, path: str, headers: Headers, body: bytes | None = None
    ) -> tuple[int, bytes]:
        connection = http.client.HTTPConnection(self.host, self.port, timeout=TIMEOUT)
        try:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def api(self, method: str, path: str, body: object = None) -> tuple[int, Any]:
        sent = None if body is None else json.dumps(body).encode()
        status, answer = self.ask(method, path, {"X-API-KEY": self.key}, sent)
        return status, json.loads(answer or "null")

    def begin(self, line: str, headers: Headers, body: bytes = b"") -> socket.socket:
        """Sends a request's head and as much of its body as is given, and reads nothing."""
        connection = socket.create_connection((self.host, self.port), timeout=TIMEOUT)
        fields = {"Host": "test", "Content-Length": str(len(body))} | headers
        head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        connection.sendall(f"{line} HTTP/1.1\r\n{head}\r\n".encode() + body)
        return connection

    def metric(self, name: str) -> float:
        page = self.ask("GET", "/metrics", {"Authorization": f"Bearer {self.key}"})[1].decode()
        samples = dict(line.rsplit(" ", 1) for line in page.splitlines() if line[0] != "#")
        return float(samples[f"ravelin_{name}"])

    def descriptors(self) -> int:
        """Those that are neither clients' connections nor there from the start."""
        folder = f"/proc/{self.process.pid}/fd"
        return len(os.listdir(folder)) - int(self.metric("http_connections"))

    def peak_memory(self) -> int:
        status = read(f"/proc/{self.process.pid}/status")
        return int(status.partition("VmHWM:")[2].split()[0]) << 10

    def stop(self) -> None:
        self.end(signal.SIGINT)
        shutil.rmtree(self.folder)


class Case(unittest.TestCase):
    """Its tests share a server, and one sandbox for those that leave it fit for use."""

    flags: ClassVar[list[str]] = []
    server: ClassVar[Server]
    sandbox: ClassVar[Sandbox]

    @classmethod
    def templates(cls) -> dict[str, str]:
        return {}

    @classmethod
    def setUpClass(cls) -> None:
        cls.server = Server(*cls.flags, templates=cls.templates())
        cls.addClassCleanup(cls.server.stop)
        # Without these, a call that names no server would go to E2B's own.
        cls.enterClassContext(mock.patch.dict(os.environ, cls.server.env))
        cls.sandbox = cls.server.create(timeout=3600)

    def create(self, *args: Any, **options: Any) -> Sandbox:
        return self.enterContext(self.server.create(*args, **options))

    def start(self, *flags: str, **options: Any) -> Server:
        """A server for this test alone."""
        server = Server(*flags, **options)
        self.addCleanup(server.stop)
        return server
