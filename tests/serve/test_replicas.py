"""Several servers that share a store, as the replicas of a cluster do."""

import json
import os
import shutil
import signal
import socket
import ssl
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

import test_secrets
from e2b import (
    RateLimitException,
    Sandbox,
    SandboxException,
    SandboxNotRunningException,
    Secret,
    Template,
)
from harness import TIMEOUT, Server, answer, children, run, scratch_folder, start, until
from tenants import ANN, BOB, check_apart
from test_ports import ANY, TEAPOT, serve

RUNNING, PAUSED = 'sandboxes{state="running"}', 'sandboxes{state="paused"}'
LOST = "the replica that ran it has ended"


def through(server: Server, sandbox: Sandbox) -> Sandbox:
    """The same sandbox, for a client of another replica."""
    return Sandbox.connect(sandbox.sandbox_id, **server.options)


def is_ready(server: Server) -> bool:
    return server.ask("GET", "/ready", {})[0] == 200


def drain(server: Server) -> None:
    server.process.terminate()
    until(lambda: not is_ready(server))


class Cluster(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = scratch_folder()
        self.addCleanup(shutil.rmtree, self.folder)
        keys = f'[ann]\nkey = "{ANN}"\n[bob]\nkey = "{BOB}"\nmax-sandboxes = 2'
        (self.folder / "keys.toml").write_text(keys)

    def server(self, *flags: str, **templates: str) -> Server:
        flags = ("--instance=all", f"--keys={self.folder}/keys.toml", *flags)
        server = Server(*flags, templates=templates, store=self.folder / "store")
        self.addCleanup(server.stop)
        return server

    def replica(self, *flags: str, **templates: str) -> Server:
        return self.server("--cluster=127.0.0.1:0", *flags, **templates)


class Quick(Cluster):
    def test_a_drained_replica_loses_nothing_and_a_killed_one_only_what_runs(self) -> None:
        first = self.replica()
        running, paused = first.create(), first.create()
        commands = [start(it, "cat") for it in (running, paused)]
        for it in commands:
            it.disconnect()
        paused.pause()
        second = self.replica()
        states = {running.sandbox_id: "running", paused.sandbox_id: "paused"}
        self.assertEqual((second.listed(), second.metric(RUNNING)), (states, 0))

        # A command that is under way finishes, and the sandbox moves only then.
        running = through(second, running)
        waiting = start(running, "cat")
        drain(first)
        running.commands.send_stdin(waiting.pid, "finished")
        running.commands.close_stdin(waiting.pid)
        self.assertEqual(waiting.wait().stdout, "finished")
        self.assertEqual(first.process.wait(TIMEOUT), 0)
        self.assertEqual([second.metric(it) for it in (RUNNING, PAUSED)], [1, 1])
        self.assertEqual(answer(running, commands[0].pid, "moved"), "moved")

        third = self.replica()
        running = through(third, running)
        listening = start(running, "cat")
        second.end(signal.SIGKILL)
        self.assertRaises(SandboxNotRunningException, listening.wait)
        self.assertRaisesRegex(SandboxNotRunningException, LOST, run, running, "true")
        self.assertIn(LOST, third.api("GET", f"/sandboxes/{running.sandbox_id}")[1]["message"])
        self.assertEqual(third.listed(), {paused.sandbox_id: "paused"})
        self.assertEqual(answer(through(third, paused), commands[1].pid, "kept"), "kept")

    def test_one_key_reaches_nothing_of_another(self) -> None:
        check_apart(self, self.replica().with_key(ANN), self.replica().with_key(BOB))


class Requests(Cluster):
    def test_files_ports_and_websockets_pass_through_another_replica(self) -> None:
        owner, other = self.replica(), self.replica()
        sandbox = serve(through(other, owner.create()))
        data = os.urandom(5 << 20)
        sandbox.files.write("large", data)
        self.assertTrue(sandbox.files.read("large", format="bytes") == data)
        link = urlsplit(sandbox.download_url("large"))
        self.assertTrue(other.ask("GET", f"{link.path}?{link.query}", {}) == (200, data))

        headers = {"Host": sandbox.get_host(ANY), "Ravelin-Hops": "99"}
        self.assertEqual(other.ask("GET", "/", headers)[0], 401)
        headers["E2b-Traffic-Access-Token"] = sandbox.traffic_access_token
        status, echo = other.ask("PUT", "/", headers | {"X-API-KEY": ANN}, b"body")
        self.assertEqual((status, json.loads(echo)["body"]), (TEAPOT, "body"))
        self.assertNotRegex(echo.decode().lower(), "hops|e2b[-_]")
        headers |= {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Key": "a"}
        with other.begin("GET /", headers) as connection, connection.makefile("rb") as stream:
            self.assertIn(b" 101 ", b"".join(iter(stream.readline, b"\r\n")))
            connection.sendall(b"\x81\x83\0\0\0\0one")
            self.assertEqual(stream.read(12), b"\x81\x05hello\x81\x03one")

        (fork,) = sandbox.fork()
        self.assertEqual(owner.metric(RUNNING), 2)
        many = f"/sandboxes/metrics?sandbox_ids={sandbox.sandbox_id},{fork.sandbox_id}"
        self.assertEqual(len(other.api("GET", many)[1]["sandboxes"]), 2)
        ids = [other.create().sandbox_id, fork.sandbox_id, sandbox.sandbox_id]
        pages = Sandbox.list(limit=2, **other.options)
        self.assertEqual([it.sandbox_id for it in pages.next_items() + pages.next_items()], ids)

    def test_only_a_replica_is_heard_on_the_port_for_replicas(self) -> None:
        self.replica().create()
        (record,) = self.folder.glob("store/serve/all/cluster/replicas/*/replica.json")
        address = ("127.0.0.1", int(json.loads(record.read_text())["address"].split(":")[1]))
        body = json.dumps({"list": {"tenant": "default"}})
        request = f"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n{body}"
        with socket.create_connection(address, TIMEOUT) as plain:
            plain.sendall(request.encode())
            self.assertNotIn(b"HTTP", plain.recv(4096))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        with context.wrap_socket(socket.create_connection(address, TIMEOUT)) as anonymous:
            self.assertRaisesRegex(ssl.SSLError, "CERTIFICATE_REQUIRED", anonymous.recv, 4096)

    def test_a_full_replica_passes_sandboxes_on_and_is_unready_while_another_has_room(self) -> None:
        full, other = self.replica("--max-sandboxes=1"), self.replica("--max-sandboxes=2")
        full.create()
        self.assertEqual([is_ready(full), is_ready(other), full.metric("load")], [False, True, 1])
        passed = [it.create(idempotency_key="once").sandbox_id for it in (full, full, other)]
        self.assertEqual((len(set(passed)), other.metric(RUNNING)), (1, 1))
        full.create()
        self.assertRaisesRegex(RateLimitException, "no replica has room", full.create)
        self.assertEqual([is_ready(full), is_ready(other)], [True, True])

    def test_a_quota_holds_for_requests_that_come_to_all_replicas_at_once(self) -> None:
        clients = [self.replica().with_key(BOB) for _ in range(3)]
        with ThreadPoolExecutor(9) as pool:
            statuses = pool.map(lambda it: it.api("POST", "/sandboxes", {})[0], clients * 3)
        self.assertEqual(sorted(statuses), [201] * 2 + [429] * 7)


class Shared(Cluster):
    def test_templates_snapshots_and_volumes_are_those_of_all_replicas(self) -> None:
        one, two = self.replica(), self.replica()
        with ThreadPoolExecutor(8) as pool:
            made = pool.map(lambda it: it.api("POST", "/volumes", {"name": "data"}), [one, two] * 4)
        (volume,) = (f"/volumes/{body['volumeID']}" for status, body in made if status == 201)
        template = Template().from_template("base").run_cmd("echo built >file")
        build = Template.build(template, "app", **one.options)
        logs = two.api("GET", f"/templates/app/builds/{build.build_id}/logs")[1]["logs"]
        self.assertEqual(logs[-1]["message"], "The template is ready")
        sandbox = two.create("app", volume_mounts={"/data": "data"})
        self.assertEqual(run(sandbox, "cat file | tee /data/copy"), "built\n")
        self.assertEqual(one.api("DELETE", volume)[0], 409)

        for text in ["old", "new"]:
            run(sandbox, f"echo {text} >file")
            sandbox.create_snapshot("saved")
            with one.create("saved") as copy:
                self.assertEqual(run(copy, "cat file /data/copy"), f"{text}\nbuilt\n")
        self.assertEqual(one.metric("saved_bytes"), two.metric("saved_bytes"))
        sandbox.kill()
        for path in [volume, "/templates/saved", "/templates/app"]:
            self.assertEqual([it.api("DELETE", path)[0] for it in (one, two)], [204, 404], path)
        self.assertEqual(two.metric("saved_bytes"), 0)

    def test_a_build_ends_with_its_replica_or_with_its_template(self) -> None:
        one, two = self.replica(), self.replica()
        endless = Template().from_template("base").run_cmd("echo begun; sleep 9999")

        def begin() -> str:
            build = Template.build_in_background(endless, "app", **one.options)
            path = f"/templates/app/builds/{build.build_id}/status"
            until(
                lambda: {"begun"} & {it["message"] for it in two.api("GET", path)[1]["logEntries"]}
            )
            return path

        begin()
        two.api("DELETE", "/templates/app")
        until(lambda: not children(one.process.pid))
        path = begin()
        one.end(signal.SIGKILL)
        until(lambda: two.api("GET", path)[1].get("status") == "error")
        until(lambda: len(list(self.folder.glob("store/serve/all/cluster/replicas/*"))) == 1)


class Secrets(Cluster):
    def test_a_new_value_reaches_the_sandboxes_of_every_replica(self) -> None:
        echo = test_secrets.Secrets()
        self.addCleanup(echo.doClassCleanups)
        templates = echo.templates()
        owner, other = self.replica(**templates), self.replica(**templates)
        secret = Secret.create("key", "first-value", **other.options)
        sandbox = owner.create("local", network=echo.rules(Authorization=Secret.fill(secret)))
        self.assertEqual(echo.ask(sandbox)[0], "first-value")
        Secret.update("key", "second-value", **other.options)
        self.assertEqual(echo.ask(sandbox)[0], "second-value")


class Moves(Cluster):
    def test_no_command_fails_or_runs_twice_while_replicas_are_replaced(self) -> None:
        owner = self.replica()
        sandboxes = [owner.create() for _ in range(3)]
        # The clients come through a replica that has no room for their sandboxes.
        front, is_over = self.replica("--max-sandboxes=1"), threading.Event()
        ids = {it.sandbox_id for it in [*sandboxes, front.create()]}

        def count(sandbox: Sandbox) -> None:
            number = 0
            while not is_over.is_set():
                number += 1
                self.assertEqual(run(sandbox, "echo >>log; wc -l <log"), f"{number}\n")
                self.assertEqual(front.listed(), dict.fromkeys(ids, "running"))

        with ThreadPoolExecutor(3) as pool:
            clients = [pool.submit(count, through(front, it)) for it in sandboxes]
            try:
                for _ in range(4):
                    old, owner = owner, self.replica()
                    self.assertEqual(old.end(), 0)
                    until(lambda: owner.metric(RUNNING) == len(sandboxes))  # noqa: B023
            finally:
                is_over.set()
            for it in clients:
                it.result()

    def test_a_stream_that_outlasts_the_drain_can_be_joined_again(self) -> None:
        owner, other = self.replica("--drain-time=100ms"), self.replica()
        sandbox = through(other, owner.create())
        command = start(sandbox, "cat")
        self.assertEqual(owner.end(), 0)
        self.assertRaisesRegex(SandboxException, "connect to it again", command.wait)
        self.assertEqual(answer(sandbox, command.pid, "again"), "again")

    def test_a_request_that_begins_during_the_drain_outlasts_its_time(self) -> None:
        owner, other = self.replica("--drain-time=2s"), self.replica()
        sandbox = through(other, owner.create())
        start(sandbox, "cat")
        drain(owner)
        self.assertEqual(run(sandbox, "sleep 3; echo finished"), "finished\n")
        self.assertEqual(owner.process.wait(TIMEOUT), 0)

    def test_sandboxes_wait_on_disk_for_room_and_exactly_one_replica_takes_each(self) -> None:
        owner = self.replica()
        ids = [owner.create().sandbox_id for _ in range(4)]
        full = self.replica("--max-sandboxes=1")
        ids.append(full.create().sandbox_id)
        self.assertEqual(owner.end(), 0)
        self.assertEqual((full.listed(), full.metric(RUNNING)), (dict.fromkeys(ids, "running"), 1))
        self.assertEqual(full.api("DELETE", f"/sandboxes/{ids.pop(0)}")[0], 204)
        with ThreadPoolExecutor(3) as pool:
            others = list(pool.map(lambda _: self.replica(), range(3)))
        for client in others:
            for it in ids:
                self.assertEqual(run(Sandbox.connect(it, **client.options), "echo on"), "on\n")
        self.assertEqual(sum(it.metric(RUNNING) for it in [full, *others]), len(ids))

    def test_a_replica_that_has_lost_its_lock_resumes_nothing_and_ends(self) -> None:
        stale = self.replica()
        (record,) = self.folder.glob("store/serve/all/cluster/replicas/*/replica.json")
        sandbox = stale.create()
        sandbox.pause()
        other = self.replica()
        stale.process.send_signal(signal.SIGSTOP)
        self.addCleanup(stale.process.send_signal, signal.SIGCONT)
        waiting = stale.begin(
            f"POST /sandboxes/{sandbox.sandbox_id}/connect", {"X-API-KEY": stale.key}
        )
        record.unlink()
        sandbox = through(other, sandbox)
        stale.process.send_signal(signal.SIGCONT)
        with waiting, suppress(ConnectionResetError):
            self.assertNotIn(b" 201 ", waiting.recv(20))
        self.assertEqual(stale.process.wait(TIMEOUT), 125)
        self.assertEqual(run(sandbox, "echo on"), "on\n")

    def test_a_store_goes_from_one_server_to_a_cluster_and_back(self) -> None:
        server = self.server()
        sandbox = server.create()
        command = start(sandbox, "cat")
        command.disconnect()
        sandbox.create_snapshot("saved")
        for start_next in [self.replica, self.server]:
            self.assertEqual(server.end(), 0)
            server = start_next()
            self.assertEqual(server.listed(), {sandbox.sandbox_id: "running"})
            self.assertEqual(len(server.api("GET", "/snapshots")[1]), 1)
        self.assertEqual(answer(through(server, sandbox), command.pid, "back"), "back")


class Workspaces(Cluster):
    def call(self, server: Server, session: dict[str, str], method: str, **params: object) -> str:
        kinds = {
            "Accept": "application/json, text/event-stream",
            "Content-Type": "application/json",
        }
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        headers = kinds | session | {"X-API-KEY": server.key}
        request = Request(f"{server.url}/mcp", json.dumps(message).encode(), headers)
        with build_opener(ProxyHandler({})).open(request, timeout=TIMEOUT) as response:
            session.setdefault("Mcp-Session-Id", response.headers["Mcp-Session-Id"])
            return response.read().decode()

    def shell(self, opener: Server, server: Server, command: str) -> str:
        """Opens a session through one replica, and runs `command` in it through another."""
        session: dict[str, str] = {}
        client = {"name": "test", "version": "1"}
        about = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
        self.call(opener, session, "initialize", **about)
        return self.call(server, session, "tools/call", name="run", arguments={"command": command})

    def test_an_mcp_workspace_is_one_for_all_replicas_and_outlasts_its_own(self) -> None:
        one, two, three = (self.replica() for _ in range(3))
        self.shell(one, two, "echo $((6 * 7))-kept >file")
        self.assertIn("42-kept", self.shell(three, one, "cat file"))
        self.assertNotIn("42-kept", self.shell(two.with_key(ANN), two.with_key(ANN), "cat file"))
        self.assertEqual(one.end(), 0)
        self.assertIn("42-kept", self.shell(three, two, "cat file"))
        self.assertEqual(len(two.listed()), 1)
