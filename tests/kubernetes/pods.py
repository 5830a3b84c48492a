"""What `kubectl` can do with a pod, under runc and under Ravelin. scripts/test-kubernetes runs it."""

import json
import os
import pty
import re
import subprocess
import tempfile
import time
import unittest
import urllib.request
from pathlib import Path

IMAGE = "localhost/peer:1"
TIMEOUT = 120
IDLE = "trap exit TERM; sleep 3600 & wait"
MOUNTS = [{"name": "shared", "mountPath": "/shared"}]


def container(name, script, **more):
    return {"name": name, "image": IMAGE, "command": ["sh", "-c", script], "volumeMounts": MOUNTS, **more}


def probe(**how):
    return {**how, "periodSeconds": 1, "timeoutSeconds": 30}


def eventually(what, get):
    deadline = time.monotonic() + TIMEOUT
    while not (found := get()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.2)
    return found


class Pods:
    """Each runtime has a namespace of its own."""

    runtime = None

    @classmethod
    def setUpClass(cls):
        cls.prefix = ["kubectl", "--namespace", cls.runtime or "runc"]
        cls.kubectl("create", "namespace", cls.prefix[-1])
        eventually("an account", lambda: cls.kubectl("get", "serviceaccounts", "-o", "name"))
        cls.kubectl("create", "configmap", "settings", "--from-literal=colour=red")
        settings = [*MOUNTS, {"name": "settings", "mountPath": "/settings"}]
        serve = "peer call /shared/socket $(cat /shared/prepared) && httpd -p 8080 -h /shared"
        cls.create(
            "web",
            initContainers=[
                container("init", "echo prepared >/shared/prepared; echo page >/shared/index.html"),
                container(
                    "sidecar",
                    "trap exit TERM; peer listen /shared/socket & wait",
                    restartPolicy="Always",
                    startupProbe=probe(exec={"command": ["peer", "call", "/shared/socket", "probe"]}),
                ),
            ],
            containers=[
                container(
                    "app",
                    f"{serve}; echo warning >&2; {IDLE}",
                    volumeMounts=settings,
                    startupProbe=probe(tcpSocket={"port": 8080}, failureThreshold=TIMEOUT),
                    readinessProbe=probe(httpGet={"port": 8080}, failureThreshold=1),
                    resources={"limits": {"memory": "100Mi"}},
                )
            ],
            volumes=[{"name": "settings", "configMap": {"name": "settings"}}],
        )
        cls.await_ready("web")

    @classmethod
    def tearDownClass(cls):
        cls.kubectl("delete", "pods", "--all")
        eventually("the runtime's processes to end", lambda: not cls.kernels())

    @classmethod
    def kubectl(cls, *args, text=None):
        done = subprocess.run(
            [*cls.prefix, *args], input=text or "", capture_output=True, text=True, timeout=TIMEOUT, check=False
        )
        assert done.returncode == 0, done
        return done.stdout

    @classmethod
    def create(cls, name, volumes=(), **spec):
        spec = {"runtimeClassName": cls.runtime, "volumes": [{"name": "shared", "emptyDir": {}}, *volumes], **spec}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": {"app": name}}, "spec": spec}
        cls.kubectl("create", "--filename", "-", text=json.dumps(pod))

    @classmethod
    def await_ready(cls, pod, value="true"):
        cls.kubectl("wait", f"--for=condition=Ready={value}", f"--timeout={TIMEOUT - 5}s", f"pod/{pod}")

    @staticmethod
    def kernels():
        listed = subprocess.run(["ps", "-eo", "comm="], capture_output=True, text=True, check=True)
        return listed.stdout.split().count("ravelin-sentry")

    def shell(self, pod, name, script):
        return self.kubectl("exec", pod, "--container", name, "--", "sh", "-ec", script)

    def status(self, pod, name):
        status = json.loads(self.kubectl("get", "pod", pod, "-o", "json"))["status"]
        lists = [status.get(f"{kind}Statuses", []) for kind in ["container", "initContainer", "ephemeralContainer"]]
        return next((it for each in lists for it in each if it["name"] == name), {})

    def last_end(self, pod, name):
        return eventually("an end", lambda: self.status(pod, name).get("lastState", {}).get("terminated"))

    def test_the_pod_runs_on_the_kernel_that_its_class_names(self):
        for name in ["app", "sidecar"]:
            self.assertEqual("ravelin" in self.shell("web", name, "uname -r"), self.runtime == "ravelin")
        boots = {self.shell("web", it, "cat /proc/sys/kernel/random/boot_id") for it in ["app", "sidecar"]}
        self.assertEqual(len(boots), 1)

    def test_logs_show_the_init_containers_file_and_the_sidecars_answer(self):
        lines = self.kubectl("logs", "web", "--container", "app").splitlines()
        self.assertEqual(sorted(lines), ["prepared from elsewhere", "warning"])
        self.assertEqual(self.status("web", "init")["state"]["terminated"]["reason"], "Completed")

    def test_containers_share_fifos_futexes_and_ipc(self):
        self.shell("web", "app", "mkfifo /shared/fifo; (peer wait /dev/shm/word >/shared/fifo &) >/dev/null 2>&1")
        wake = "peer wake /dev/shm/word & cat /shared/fifo; peer send message"
        self.assertEqual(self.shell("web", "sidecar", wake), "woken\n")
        self.assertEqual(self.shell("web", "app", "peer receive; ! pidof peer"), "message\n")

    def test_readiness_follows_the_probe(self):
        self.shell("web", "sidecar", "mv /shared/index.html /shared/away")
        self.await_ready("web", "false")
        self.shell("web", "sidecar", "mv /shared/away /shared/index.html")
        self.await_ready("web")

    def test_a_failed_liveness_probe_restarts_one_container(self):
        alive = probe(exec={"command": ["test", "!", "-e", "/ill"]}, failureThreshold=1)
        patient = container("patient", f"httpd -p 80 && echo >>/shared/starts && {{ {IDLE}; }}", livenessProbe=alive)
        self.create("clinic", containers=[patient, container("other", IDLE)])
        self.await_ready("clinic")
        self.shell("clinic", "patient", "touch /ill")
        eventually("a second start", lambda: self.shell("clinic", "other", "wc -l </shared/starts") == "2\n")
        self.assertEqual(self.status("clinic", "other")["restartCount"], 0)

    def test_exec_has_a_terminal(self):
        master, slave = pty.openpty()
        command = [*self.prefix, "exec", "-it", "web", "--container", "app", "--", "env", "PS1=ready>", "sh"]
        with subprocess.Popen(command, stdin=slave, stdout=slave, stderr=slave) as session:
            os.close(slave)
            shown = b""
            for expected, keys in [(b"ready>", b"tty\n"), (b"/dev/pts/", b"exit 3\n")]:
                while expected not in shown:
                    shown += os.read(master, 1024)
                os.write(master, keys)
            self.assertEqual(session.wait(TIMEOUT), 3)
        os.close(master)

    def test_cp_goes_both_ways(self):
        with tempfile.TemporaryDirectory() as folder:
            sent, returned = Path(folder, "sent"), Path(folder, "returned")
            sent.write_bytes(os.urandom(1 << 20))
            self.kubectl("cp", "--container", "app", sent, "web:/shared/copy")
            self.kubectl("cp", "--container", "sidecar", "web:/shared/copy", returned)
            self.assertEqual(returned.read_bytes(), sent.read_bytes())

    def test_port_forward_reaches_the_server(self):
        with subprocess.Popen([*self.prefix, "port-forward", "web", ":8080"], stdout=subprocess.PIPE) as forward:
            try:
                address = re.search(rb"127\.0\.0\.1:\d+", forward.stdout.readline())[0].decode()
                with urllib.request.urlopen(f"http://{address}", timeout=TIMEOUT) as page:
                    self.assertEqual(page.read(), b"page\n")
            finally:
                forward.terminate()

    def test_a_service_leads_to_the_pod(self):
        self.kubectl("expose", "pod", "web", "--port=80", "--target-port=8080")
        address = self.kubectl("get", "service", "web", "-o", "jsonpath={.spec.clusterIP}")
        self.create("client", containers=[container("client", IDLE)])
        self.await_ready("client")
        fetch = f"timeout 2 wget -qO- {address} || true"
        eventually("the page", lambda: self.shell("client", "client", fetch) == "page\n")

    def test_a_changed_config_map_reaches_the_container(self):
        self.assertEqual(self.shell("web", "app", "cat /settings/colour"), "red")
        self.kubectl("patch", "configmap", "settings", "--patch", '{"data": {"colour": "blue"}}')
        self.shell("web", "app", "until grep -q blue /settings/colour; do sleep 0.1; done")

    def test_running_out_of_memory_ends_one_container_with_its_reason(self):
        script = f"if mkdir /shared/once; then exec dd if=/dev/zero of=/dev/null bs=200M count=1; fi; {IDLE}"
        glutton = container("glutton", script, resources={"limits": {"memory": "48Mi"}})
        other = container("other", IDLE, resources={"limits": {"memory": "48Mi"}})
        self.create("diner", containers=[other, glutton])
        end = self.last_end("diner", "glutton")
        self.assertEqual((end["reason"], end["exitCode"]), ("OOMKilled", 137))
        self.await_ready("diner")
        self.assertEqual(self.status("diner", "other")["restartCount"], 0)

    def test_processes_are_shared_if_the_pod_says_so(self):
        containers = [container("one", "trap exit TERM; peer listen @name & wait"), container("two", IDLE)]
        self.create("open", shareProcessNamespace=True, containers=containers)
        self.await_ready("open")
        call = "until peer call @name call 2>/dev/null; do sleep 0.1; done; cat /proc/1/comm; pidof peer | wc -w"
        self.assertEqual(self.shell("open", "two", call), "call from a visible process\npause\n1\n")

    def test_a_debug_container_sees_its_target(self):
        look = ["sh", "-c", "pidof httpd | wc -w; cat /proc/1/root/shared/prepared"]
        self.kubectl("debug", "web", "--profile=general", "--image", IMAGE, "--target=app", "-c", "debug", "--", *look)
        eventually("its end", lambda: "terminated" in self.status("web", "debug").get("state", {}))
        count, text = self.kubectl("logs", "web", "--container", "debug").split()
        self.assertTrue(int(count) > 0 and text == "prepared", (count, text))

    def test_deletion_lets_the_app_finish_with_its_sidecar(self):
        sidecar = container(
            "sidecar",
            "trap exit TERM; peer listen /shared/socket & wait",
            restartPolicy="Always",
            startupProbe=probe(exec={"command": ["test", "-S", "/shared/socket"]}),
        )
        goodbye = "trap 'peer call /shared/socket $(cat /shared/hook); exit' TERM; echo up; sleep 3600 & wait"
        hook = {"preStop": {"exec": {"command": ["sh", "-c", "echo goodbye >/shared/hook"]}}}
        app = container("app", goodbye, lifecycle=hook)
        # A pod that had to be killed would outlast the wait for its deletion.
        self.create("leaver", initContainers=[sidecar], containers=[app], terminationGracePeriodSeconds=3600)
        self.await_ready("leaver")
        follow = [*self.prefix, "logs", "--follow", "leaver", "--container", "app"]
        with subprocess.Popen(follow, stdout=subprocess.PIPE, text=True) as logs:
            self.assertEqual(logs.stdout.readline(), "up\n")
            self.kubectl("delete", "pod", "leaver")
            self.assertEqual(logs.stdout.read(), "goodbye from elsewhere\n")


class UnderRunc(Pods, unittest.TestCase):
    pass


class UnderRavelin(Pods, unittest.TestCase):
    runtime = "ravelin"


if __name__ == "__main__":
    unittest.main()
