"""Requests for a server inside a sandbox."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from e2b import Sandbox
from harness import KEY, Case, headers_of

ANY, LOCAL, LOCAL6 = 8000, 8001, 8002
TEAPOT = 418


def serve(sandbox: Sandbox) -> Sandbox:
    sandbox.files.write("server.py", Path(__file__).with_name("guest_server.py").read_text())
    command = f"python3 -S server.py 0.0.0.0:{ANY} 127.0.0.1:{LOCAL} ::1:{LOCAL6}"
    next(iter(sandbox.commands.run(command, background=True, timeout=0)))
    return sandbox


class Ports(Case):
    @classmethod
    def setUpClass(cls) -> None:
        super().setUpClass()
        serve(cls.sandbox)

    def status(self, headers: dict[str, str]) -> int:
        return self.server.ask("GET", "/health", headers)[0]

    def test_a_request_arrives_whole_but_for_keys_and_tokens(self) -> None:
        body = "large " * 500_000
        headers = headers_of(self.sandbox, ANY) | {"X-API-KEY": KEY, "Authorization": "its own"}
        status, answer = self.server.ask("PUT", "/sandboxes?x=%20", headers, body.encode())
        echo = json.loads(answer)
        self.assertEqual((status, echo["line"]), (TEAPOT, "PUT /sandboxes?x=%20 HTTP/1.1"))
        self.assertTrue(echo["body"] == body)
        self.assertEqual(echo["headers"]["authorization"], "its own")
        self.assertEqual([it for it in echo["headers"] if it.startswith(("x-", "e2b-"))], [])

    def test_servers_on_loopback_are_reached_by_many_at_once(self) -> None:
        asked = [headers_of(self.sandbox, port) for port in [ANY, LOCAL, LOCAL6] * 10]
        with ThreadPoolExecutor(30) as pool:
            self.assertEqual(set(pool.map(self.status, asked)), {TEAPOT})
        status, answer = self.server.ask("GET", "/", headers_of(self.sandbox, 9))
        self.assertEqual((status, b"port is not open" in answer), (502, True))

    def test_a_port_needs_a_token_of_its_own_sandbox(self) -> None:
        other, host = self.create(), {"Host": self.sandbox.get_host(ANY)}
        traffic = {"E2b-Traffic-Access-Token": self.sandbox.traffic_access_token}
        self.assertEqual(self.status(host | traffic), TEAPOT)
        self.assertEqual(self.status(host), 401)
        self.assertEqual(self.status(host | {"X-API-KEY": KEY}), 401)
        self.assertEqual(
            self.status(headers_of(other, ANY) | {"E2b-Sandbox-Id": self.sandbox.sandbox_id}), 401
        )
        self.assertEqual(self.status(headers_of(other, ANY)), 502)
        self.assertEqual(self.status({"Host": self.sandbox.get_host(49983)} | traffic), 401)

    def test_ports_can_be_public_and_loopback_private(self) -> None:
        network = {
            "allow_public_traffic": True,
            "expose_localhost_ports": False,
            "mask_request_host": "localhost:${PORT}",
        }
        sandbox = serve(self.create(network=network))
        statuses = [
            self.status({"Host": sandbox.get_host(it)}) for it in (ANY, LOCAL, LOCAL6, 49983)
        ]
        self.assertEqual(statuses, [TEAPOT, 502, 502, 401])
        echo = json.loads(self.server.ask("GET", "/", {"Host": sandbox.get_host(ANY)})[1])
        self.assertEqual(echo["headers"]["host"], f"localhost:{ANY}")

    def test_a_websocket_carries_frames_both_ways(self) -> None:
        headers = headers_of(self.sandbox, LOCAL) | {
            "Connection": "keep-alive, Upgrade",
            "Upgrade": "websocket",
            "Sec-WebSocket-Key": "dGhlIHNhbXBsZSBub25jZQ==",
        }
        with (
            self.server.begin("GET /socket", headers) as connection,
            connection.makefile("rb") as stream,
        ):
            head = b"".join(iter(stream.readline, b"\r\n"))
            self.assertIn(b" 101 ", head)
            self.assertIn(b"s3pPLMBiTxaQ9kYGzzhZRbK+xOo=", head)
            self.assertEqual(stream.read(7), b"\x81\x05hello")
            for text in [b"one", b"two"]:
                connection.sendall(b"\x81\x83\x01\x01\x01\x01" + bytes(it ^ 1 for it in text))
                self.assertEqual(stream.read(5), b"\x81\x03" + text)
            connection.shutdown(socket.SHUT_WR)
            self.assertEqual(stream.read(), b"")
