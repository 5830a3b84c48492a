"""Several API keys, and files that are replaced while the server runs."""

import os
import shutil
import socket
import ssl
import subprocess
import unittest

from domain import openssl
from e2b import AuthenticationException, RateLimitException, SandboxException, Template
from harness import TIMEOUT, Server, run, scratch_folder
from oci_images import LOGIN, Image, registry
from tenants import ANN, BOB, check_apart


class WithKeys(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = scratch_folder()
        self.addCleanup(shutil.rmtree, self.folder)

    def write_keys(self, text: str) -> None:
        (self.folder / "new").write_text(text)
        (self.folder / "new").rename(self.folder / "keys.toml")

    def start(self, more: str = "", **templates: str) -> Server:
        """`more` has Bob's settings."""
        self.write_keys(f'[ann]\nkey = "{ANN}"\n[bob]\nkey = "{BOB}"\n{more}')
        self.flags = ["--keys", str(self.folder / "keys.toml"), "--instance", "a"]
        server = Server(*self.flags, templates=templates)
        self.addCleanup(server.stop)
        return server


class Keys(WithKeys):
    def test_one_key_reaches_nothing_of_another(self) -> None:
        server = self.start()
        check_apart(self, server.with_key(ANN), server.with_key(BOB))
        self.assertEqual(server.listed(), {})
        self.assertEqual(server.metric('sandboxes{state="running"}'), 2)

    def test_a_key_has_its_quota_and_its_things_after_a_restart(self) -> None:
        limits = 'max-sandboxes = 1\nmax-saved = "1K"\nmax-volumes = 0\ntemplates = "base"'
        server = self.start(limits, shows=f'ro = ["{self.folder}:/keys"]')
        ann, bob = server.with_key(ANN), server.with_key(BOB)
        his, hers = bob.create(), ann.create("shows")
        self.assertEqual(run(hers, "ls /keys"), "")
        self.assertRaisesRegex(RateLimitException, "this key may have 1 sandboxes", bob.create)
        self.assertRegex(str(his.fork()[0]), "this key may have 1 sandboxes")
        self.assertRaisesRegex(SandboxException, "this key may keep at most 1K", his.pause)
        self.assertRaisesRegex(SandboxException, "this server has base$", bob.create, "shows")
        self.assertEqual(bob.api("POST", "/volumes", {"name": "data"})[0], 429)
        hers.create_snapshot("saved")
        server.end()
        server.start_again(*self.flags)
        self.assertEqual(
            [it.listed() for it in (ann, bob, server)],
            [{hers.sandbox_id: "running"}, {his.sandbox_id: "running"}, {}],
        )
        self.assertEqual([len(it.api("GET", "/snapshots")[1]) for it in (ann, bob)], [1, 0])

        # Ann gets another key, and Bob loses his. A file that is wrong then changes nothing.
        for text in [f'\ufeff[ann]\r\nkey = ["{ANN}00"]\r\n', "[ann"]:
            self.write_keys(text)
            self.assertEqual(len(server.with_key(f"{ANN}00").listed()), 1)
            self.assertEqual([it.api("GET", "/sandboxes")[0] for it in (ann, bob)], [401, 401])
            self.assertEqual(run(hers, "echo on"), "on\n")
            self.assertRaisesRegex(AuthenticationException, "taken away", run, his, "true")

    def test_a_renewed_certificate_is_used_once_its_key_has_come(self) -> None:
        def replace(kind: str, name: str) -> None:
            (self.folder / "new").symlink_to(f"{name}.{kind}")
            (self.folder / "new").rename(self.folder / f"live.{kind}")

        def shown() -> bytes | None:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            with context.wrap_socket(socket.create_connection(("127.0.0.1", port))) as connection:
                return connection.getpeercert(binary_form=True)

        certificates = {}
        for name in ["old", "renewed"]:
            openssl(self.folder, name)
            certificates[name] = ssl.PEM_cert_to_DER_cert((self.folder / f"{name}.pem").read_text())
        replace("pem", "old")
        replace("key", "old")
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        files = [f"--tls-cert={self.folder}/live.pem", f"--tls-key={self.folder}/live.key"]
        self.addCleanup(Server(*files, f"--domain=test:{port}", listen=str(port)).stop)
        replace("pem", "renewed")
        self.assertEqual(shown(), certificates["old"])
        replace("key", "renewed")
        self.assertEqual(shown(), certificates["renewed"])

    def test_a_wrong_file_keeps_the_server_from_starting(self) -> None:
        command = [os.environ["RAVELIN"], "serve", "--listen=0", f"--keys={self.folder}/keys.toml"]
        for text, words in [("", "it has no key"), (f"[ann]\n\nkey = {ANN}", "line 3: ")]:
            self.write_keys(text)
            done = subprocess.run(
                command, capture_output=True, text=True, check=False, timeout=TIMEOUT, env={}
            )
            self.assertEqual((done.returncode, done.stdout), (125, ""))
            self.assertIn(words, done.stderr)
            self.assertNotIn(ANN, done.stderr)


class Images(WithKeys):
    def test_a_pulled_image_and_a_cached_step_are_not_for_another_key(self) -> None:
        address = self.enterContext(registry())
        Image().push(address, "private")
        server = self.start(base=f'allow-registries = "{address}"')

        def draw(key: str, **login: str) -> str:
            client = server.with_key(key)
            template = Template().from_image(f"{address}/private", **login)
            template = template.run_cmd("cat /proc/sys/kernel/random/uuid >draw")
            Template.build(template, "app", **client.options)
            with client.create("app") as sandbox:
                return sandbox.files.read("draw")

        hers = draw(ANN, **LOGIN)
        self.assertRaisesRegex(Exception, "401", draw, BOB)
        self.assertEqual(draw(ANN, **LOGIN), hers)
        self.assertNotEqual(draw(BOB, **LOGIN), hers)

        forged = Image("/bin/true")
        forged.config = Image().config
        forged.push(address, "private")
        self.assertRaisesRegex(Exception, "digest", draw, BOB, **LOGIN)
