"""Servers that need a host of another shape, and so new network and mount namespaces."""

import os
import socket
import subprocess
import tempfile
import unittest
from unittest import mock

from harness import Server, run
from test_templates import reached

PUBLIC, PRIVATE = "192.0.2.1", "10.9.9.9"
# Sandboxes see it, and neither Python nor the checkout is likely to lie in it.
SYSTEM_FOLDER = "/usr/games"


class Isolated(unittest.TestCase):
    def setUp(self) -> None:
        for kind in ["net", "mnt"]:
            own, parents = (os.readlink(f"/proc/{it}/ns/{kind}") for it in ["self", os.getppid()])
            self.assertNotEqual(own, parents, "run this under unshare --net --mount")
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)

    def test_templates_in_a_system_folder_are_hidden(self) -> None:
        subprocess.run(["mount", "-t", "tmpfs", "none", SYSTEM_FOLDER], check=True)
        self.addCleanup(subprocess.run, ["umount", "--lazy", SYSTEM_FOLDER], check=True)
        with mock.patch.object(tempfile, "tempdir", SYSTEM_FOLDER):
            server = Server(templates={"other": 'env = ["SECRET=1"]'})
        self.addCleanup(server.stop)
        server.folder.chmod(0o755)
        (server.folder / "shown").touch()
        for template in ["base", "other"]:
            self.assertEqual(run(server.create(template), f"ls {server.folder}"), "shown\n")

    def test_no_guest_reaches_a_server_that_listens_everywhere(self) -> None:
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
