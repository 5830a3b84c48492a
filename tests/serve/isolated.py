"""A server that listens on every address. It needs a network namespace of its own."""

import socket
import subprocess
import unittest

from harness import Server
from test_templates import reached

PUBLIC, PRIVATE = "192.0.2.1", "10.9.9.9"


class Everywhere(unittest.TestCase):
    def test_no_guest_reaches_it_by_any_address(self) -> None:
        self.assertEqual(
            [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))], []
        )
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        subprocess.run(["ip", "address", "add", PUBLIC, "dev", "lo"], check=True)
        wide = 'net = "open"\nallow-net = ["127.0.0.0/8", "10.0.0.0/8", "::1"]'
        server = Server(listen="[::]:0", templates={"wide": wide})
        self.addCleanup(server.stop)
        sandbox = server.create("wide")
        # This one comes when the sandbox is running already.
        subprocess.run(["ip", "address", "add", PRIVATE, "dev", "lo"], check=True)
        hosts = [PUBLIC, PRIVATE, "127.0.0.1", "127.1.2.3", "::1"]
        for host in hosts:
            socket.create_connection((host, server.port)).close()
        with socket.create_server(("::", 0), family=socket.AF_INET6, dualstack_ipv6=True) as other:
            for port, expected in [(other.getsockname()[1], True), (server.port, False)]:
                self.assertEqual(reached(sandbox, *[(it, port) for it in hosts]), [expected] * 5)
