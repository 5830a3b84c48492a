"""The Helm chart on a real cluster. scripts/test-service runs this on the cluster's node."""

import base64
import json
import os
import subprocess
import threading
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from e2b import Sandbox, SandboxException, SandboxNotRunningException, Template
from harness import TIMEOUT, Server, answer, run, start, until
from tenants import ANN, BOB, check_apart
from test_ports import ANY, TEAPOT, serve

CHART = Path(__file__).parents[2] / "deploy/helm/ravelin"
# One node has no need of a network file system.
STORE = Path("/var/lib/ravelin-store")
KEYS = f'[ann]\nkey = "{ANN}"\n[bob]\nkey = "{BOB}"\n'
VALUES = {
    "image": {"repository": "localhost/ravelin", "tag": "test"},
    "keysSecret": "keys",
    "maxSandboxes": 6,
    "drainSeconds": 10,
    "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}},
}
RUNNING = 'sandboxes{state="running"}'
# It holds a number in its memory alone, and adds one for each line.
COUNTER = "python3 -uc 'import sys\nfor n, _ in enumerate(sys.stdin, 1): print(n)' <>in 1<>out"


def kubectl(*args: str, given: object = None) -> str:
    text = json.dumps(given) if given else ""
    return subprocess.check_output(["kubectl", *args], input=text, text=True)


def get(*args: str) -> Any:
    return json.loads(kubectl("get", *args, "--output=json"))


def apply(kind: str, name: str, **fields: object) -> None:
    item = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}} | fields
    kubectl("apply", "--filename=-", given=item)


def helm(*more: str) -> None:
    command = [os.environ["HELM"], "upgrade", "--install", "ravelin", CHART, "--values=-", *more]
    subprocess.run(command, input=json.dumps(VALUES), text=True, check=True, stdout=subprocess.PIPE)


def pods() -> list[Any]:
    """The three replicas, once there are no others and they answer. A full one is not ready."""

    def settled() -> list[Any]:
        time.sleep(0.5)
        found = get("pods")["items"]
        started = [
            it
            for it in found
            if "deletionTimestamp" not in it["metadata"]
            and any(state["started"] for state in it["status"].get("containerStatuses", []))
        ]
        return started if len(found) == len(started) == 3 else []

    return until(settled)


class Remote(Server):
    def __init__(self, host: str) -> None:
        self.host, self.port = host, 3000
        self.take_key(base64.b64decode(get("secret", "ravelin-key")["data"]["key"]).decode())
        # As a client has them by default.
        del self.options["retries"]

    def is_reached(self) -> bool:
        with suppress(ConnectionRefusedError):
            return self.ask("GET", "/health", {})[0] == 200
        return False


class Service(unittest.TestCase):
    service: ClassVar[Remote]

    @classmethod
    def setUpClass(cls) -> None:
        kubectl("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
        STORE.mkdir()
        os.chown(STORE, 10001, 10001)
        room = {"capacity": {"storage": "100Gi"}, "accessModes": ["ReadWriteMany"]}
        apply("PersistentVolume", "store", spec=room | {"hostPath": {"path": str(STORE)}})
        apply("Secret", "keys", stringData={"keys.toml": KEYS})
        helm()
        pods()
        cls.service = Remote(get("service", "ravelin")["spec"]["clusterIP"])
        until(cls.service.is_reached)

    def create(self, *args: Any, **options: Any) -> Sandbox:
        return self.enterContext(self.service.create(*args, **options))

    def spread(self) -> list[Sandbox]:
        """Thirteen are more than two replicas have room for. Only four on each are kept."""
        sandboxes = [self.create() for _ in range(13)]
        loads = [Remote(it["status"]["podIP"]).metric(RUNNING) for it in get("pods")["items"]]
        self.assertEqual((sum(loads), min(loads) > 0), (13, True))
        kept: dict[str, list[Sandbox]] = {}
        for sandbox in sandboxes:
            kept.setdefault(self.owner(sandbox), []).append(sandbox)
        for sandbox in (it for own in kept.values() for it in own[4:]):
            sandbox.kill()
        return [it for own in kept.values() for it in own[:4]]

    def owner(self, sandbox: Sandbox) -> str:
        """The address of its pod. Only the test looks into the store."""
        cluster = STORE / "store/serve/ravelin/cluster"
        replica = json.loads((cluster / "sandboxes" / sandbox.sandbox_id).read_text())["replica"]
        record = json.loads((cluster / "replicas" / replica / "replica.json").read_text())
        return record["address"].partition(":")[0]

    def pod_of(self, sandbox: Sandbox) -> Any:
        return next(it for it in pods() if it["status"]["podIP"] == self.owner(sandbox))

    def work_during(self, sandboxes: list[Sandbox], *commands: list[str]) -> None:
        """Has a process in each sandbox count, with no error and no gap, while `kubectl` runs."""
        is_over = threading.Event()
        for sandbox in sandboxes:
            run(sandbox, f"mkfifo in out; {COUNTER} 2>log &")

        def count(sandbox: Sandbox) -> None:
            number, is_last = 0, False
            while not is_last:
                number, is_last = number + 1, is_over.wait(0.3)
                self.assertEqual(run(sandbox, "echo >in; head -n 1 out"), f"{number}\n")

        with ThreadPoolExecutor(len(sandboxes)) as pool:
            clients = [pool.submit(count, it) for it in sandboxes]
            try:
                for command in commands:
                    kubectl(*command)
                pods()
            finally:
                is_over.set()
            for it in clients:
                it.result()

    def test_the_sdk_works_through_one_address(self) -> None:
        template = Template(CHART).from_template("base").copy("Chart.yaml", "/tmp/chart")
        Template.build(template, "app", **self.service.options)
        self.service.api("POST", "/volumes", {"name": "data"})
        first = serve(self.create("app", volume_mounts={"/data": "data"}))
        self.assertEqual(run(first, "head -n 1 /tmp/chart | tee /data/copy"), "apiVersion: v2\n")
        self.assertEqual(run(first, "ls -A /run/ravelin /var/lib/ravelin 2>/dev/null; true"), "")
        first.create_snapshot("serving")
        copies = [self.create("serving") for _ in range(12)]
        self.assertEqual(len({self.owner(it) for it in [first, *copies]}), 3)
        for sandbox in copies:
            self.assertEqual(sandbox.files.read("/data/copy"), "apiVersion: v2\n")
            token = {"E2b-Traffic-Access-Token": sandbox.traffic_access_token}
            status, _ = self.service.ask("GET", "/", token | {"Host": sandbox.get_host(ANY)})
            self.assertEqual(status, TEAPOT)
        listed = Sandbox.list(**self.service.options).next_items()
        self.assertCountEqual(
            *([it.sandbox_id for it in own] for own in (listed, [first, *copies]))
        )

    def test_one_key_reaches_nothing_of_another(self) -> None:
        check_apart(self, self.service.with_key(ANN), self.service.with_key(BOB))

    def test_a_changed_secret_gives_and_takes_keys_with_no_restart(self) -> None:
        replicas = [Remote(it["status"]["podIP"]).with_key(f"{ANN}00") for it in pods()]
        for text, status in [(f'{KEYS}[cid]\nkey = "{ANN}00"', 200), (KEYS, 401)]:
            apply("Secret", "keys", stringData={"keys.toml": text})
            for replica in replicas:
                until(lambda: replica.api("GET", "/sandboxes")[0] == status)  # noqa: B023

    def test_deleting_a_replica_in_mid_work_loses_no_sandbox(self) -> None:
        sandboxes = self.spread()
        pod, waiting = self.pod_of(sandboxes[0]), start(sandboxes[0], "cat")
        sandboxes[-1].pause()
        before = self.service.listed()
        self.work_during(sandboxes[:-1], ["delete", "pod", pod["metadata"]["name"]])
        self.assertNotEqual(self.owner(sandboxes[0]), pod["status"]["podIP"])
        self.assertEqual(self.service.listed(), before)
        # Its stream has outlasted the drain, but the command goes on.
        self.assertRaises(SandboxException, waiting.wait)
        self.assertEqual(answer(sandboxes[0], waiting.pid, "on"), "on")

    def test_replacing_all_replicas_loses_no_sandbox(self) -> None:
        sandboxes, key = self.spread(), self.service.key
        old = {it["metadata"]["name"] for it in pods()}
        helm()
        self.assertEqual(Remote(self.service.host).key, key)
        status = ["rollout", "status", "deployment/ravelin", f"--timeout={3 * TIMEOUT}s"]
        self.work_during(sandboxes, ["rollout", "restart", "deployment/ravelin"], status)
        self.assertFalse(old & {it["metadata"]["name"] for it in pods()})
        self.assertEqual(self.service.listed(), {it.sandbox_id: "running" for it in sandboxes})

    def test_killing_a_replica_loses_only_its_running_sandboxes(self) -> None:
        sandboxes = self.spread()
        owners = [self.owner(it) for it in sandboxes]
        fullest = max(owners, key=owners.count)
        paused, *lost = (it for it in sandboxes if self.owner(it) == fullest)
        kept = [it for it in sandboxes if it not in lost]
        for sandbox in kept:
            sandbox.files.write("file", sandbox.sandbox_id)
        paused.pause()
        state = self.pod_of(paused)["status"]["containerStatuses"][0]
        container = state["containerID"].partition("://")[2]
        subprocess.run(["ctr", "-n", "k8s.io", "task", "kill", "-s", "KILL", container], check=True)
        until(lambda: any(it["status"]["containerStatuses"][0]["restartCount"] for it in pods()))
        for sandbox in lost:
            with self.assertRaisesRegex(
                SandboxNotRunningException, "replica that ran it has ended"
            ):
                run(sandbox, "true")
        states = {it.sandbox_id: "paused" if it is paused else "running" for it in kept}
        self.assertEqual(self.service.listed(), states)
        for sandbox in kept:
            self.assertEqual(sandbox.connect().files.read("file"), sandbox.sandbox_id)

    def test_the_cluster_accepts_the_other_settings(self) -> None:
        settings = "autoscaling.enabled=true,autoscaling.load=700m,tlsSecret=tls,domain=example.org"
        command = [os.environ["HELM"], "template", "other", CHART, f"--set={settings}"]
        command.append("--set=image.repository=localhost/ravelin")
        check = ["kubectl", "apply", "--dry-run=server", "--warnings-as-errors", "--filename=-"]
        said = subprocess.check_output(check, input=subprocess.check_output(command))
        self.assertIn(b"horizontalpodautoscaler.autoscaling/other created", said)


if __name__ == "__main__":
    unittest.main()
