//! containerd, by `ctr` with the cgroupfs driver, and by its CRI with systemd's.

use std::fs;

use serde_json::json;

use crate::bundle::{Bundle, bundle_tests, eventually};
use crate::checkpoints::COUNTER;
use crate::cri::{Message, call, message, try_call};
use crate::harness::Run;
use crate::node::{Layout, Node, has_programs};

const PROGRAMS: [&str; 3] = ["containerd", "curl", "/usr/lib/cni/bridge"];
const IMAGE: &str = "localhost/busybox:latest";
/// The image's own command, which makes it a pause image too.
const PAUSE: &str = "trap exit TERM; while :; do sleep 600 & wait; done";

/// What a node has besides `deploy/containerd.toml`.
const NODE_SETTINGS: &str = r#"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/busybox:latest"
disable_apparmor = true
restrict_oom_score_adj = true
cni = { bin_dir = "/usr/lib/cni", conf_dir = "/run/cni" }
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
[plugins."io.containerd.internal.v1.opt"]
path = "/run/opt"
"#;

/// Starts containerd, and gives it the bundle's root as an image.
fn start_containerd(node: &Node) {
    let site = &node.site;
    let deployed = include_str!("../../deploy/containerd.toml");
    let deployed = deployed.replace("/usr/local/bin/ravelin", site.binary.to_str().unwrap());
    let deployed = deployed.replace("version = 3", "version = 2");
    let deployed = deployed.replace("cri.v1.runtime", "grpc.v1.cri");
    site.write("containerd.toml", deployed + NODE_SETTINGS);
    let addresses = json!({"type": "host-local", "subnet": "10.88.0.0/24"});
    let bridge = json!({"type": "bridge", "bridge": "pods", "isGateway": true, "ipam": addresses});
    let network = json!({"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]});
    site.write("pods.conflist", network.to_string());
    node.shell(
        "install -D pods.conflist /run/cni/pods.conflist
        setsid containerd --config containerd.toml >containerd.log 2>&1 &",
    );

    site.write("rootfs/etc/passwd", "root:x:0:0::/:/bin/sh\n");
    // Other tests make links to the same BusyBox, which `tar` would take for a change.
    let sum =
        node.shell("cp -a rootfs /run; tar -C /run/rootfs -cf layer.tar .; sha256sum layer.tar");
    let image = json!({
        "architecture": "amd64",
        "os": "linux",
        "config": {"Env": ["PATH=/bin"], "Cmd": ["sh", "-c", PAUSE]},
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", &sum[..64])]},
    });
    site.write("image.json", image.to_string());
    let manifest = json!([{"Config": "image.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]);
    site.write("manifest.json", manifest.to_string());
    node.await_success(&["test", "-S", "/run/containerd/containerd.sock"]);
    node.shell("tar -c manifest.json image.json layer.tar | ctr -n k8s.io images import -");
}

#[track_caller]
fn assert_nothing_is_left(bundle: &Bundle, node: &Node, name: &str) {
    eventually("all processes to end", || bundle.processes().is_empty());
    assert_eq!(node.shell("ls /run/containerd/runc/k8s.io"), "");
    assert_eq!(node.shell(&format!("find /sys/fs/cgroup -name '{name}'")), "");
}

/// A pod on the `ravelin` handler.
struct Pod<'a> {
    node: &'a Node,
    id: String,
    config: Message,
}

/// `NamespaceOption`: each container has its own processes, as by default in Kubernetes.
fn namespaces() -> Message {
    message().with_number(2, 1)
}

/// `LinuxContainerResources`: half a processor, and this many mebibytes.
fn resources(memory: u64) -> Message {
    let cpu = message().with_number(1, 100_000).with_number(2, 50_000).with_number(3, 512);
    cpu.with_number(4, memory << 20)
}

impl<'a> Pod<'a> {
    fn run(node: &'a Node) -> Self {
        let is_ready = |reply: Message| !reply.text(&[1, 1]).is_empty();
        let image = || {
            try_call(node, "ImageService/ImageStatus", message().with(1, message().with(1, IMAGE)))
        };
        eventually("the image to be known", || image().is_ok_and(is_ready));
        let metadata = message().with(1, "web").with(2, "uid").with(3, "default");
        let allows_privileges = message().with(1, namespaces()).with_number(6, 1);
        let linux = message().with(1, "kubepods-web.slice").with(2, allows_privileges);
        let config = message()
            .with(1, metadata)
            .with(2, "web")
            .with(3, node.site.make_folder("logs").to_str().unwrap())
            .with(4, message().with(1, "10.88.0.1"))
            .with(8, linux);
        let id =
            call(node, "RunPodSandbox", message().with(1, &config).with(2, "ravelin")).text(&[1]);
        Self { node, id, config }
    }

    /// Starts a container with containerd's seccomp profile, and gives its id.
    fn start(&self, name: &str, script: &str) -> String {
        self.start_with(name, script, message().with(3, namespaces()).with(15, message()))
    }

    /// Each has the volume `/shared`.
    fn start_with(&self, name: &str, script: &str, security: Message) -> String {
        let shared = self.node.site.make_folder("shared");
        let config = message()
            .with(1, message().with(1, name))
            .with(2, message().with(1, IMAGE))
            .with_each(3, &["sh", "-c", script])
            .with(7, message().with(1, "/shared").with(2, shared.to_str().unwrap()))
            .with(11, name)
            .with(15, message().with(1, resources(128)).with(2, security));
        let request = message().with(1, &self.id).with(2, config).with(3, &self.config);
        let id = call(self.node, "CreateContainer", request).text(&[1]);
        self.ask("StartContainer", &id);
        id
    }

    #[track_caller]
    fn ask(&self, method: &str, id: &str) -> Message {
        call(self.node, method, message().with(1, id))
    }

    /// Gives the output, the errors and the exit status.
    #[track_caller]
    fn exec(&self, id: &str, script: &str) -> (String, String, u64) {
        let request = message().with(1, id).with_each(2, &["sh", "-c", script]);
        let reply = call(self.node, "ExecSync", request);
        (reply.text(&[1]), reply.text(&[2]), reply.number(&[3]))
    }

    #[track_caller]
    fn await_log(&self, name: &str, text: &str) {
        let log = self.node.site.work.join("logs").join(name);
        eventually(text, || fs::read_to_string(&log).is_ok_and(|log| log.contains(text)));
    }

    /// Gives the exit status and the reason.
    fn await_exit(&self, id: &str) -> (u64, String) {
        const EXITED: u64 = 2;
        eventually("an exit", || self.ask("ContainerStatus", id).number(&[1, 3]) == EXITED);
        let status = self.ask("ContainerStatus", id);
        (status.number(&[1, 7]), status.text(&[1, 10]))
    }
}

bundle_tests! {
    fn ctr_runs_execs_pauses_and_kills(bundle: &mut Bundle) {
        if !has_programs(&PROGRAMS) {
            return;
        }
        let node = Node::new(&bundle.site, Layout::Host);
        start_containerd(&node);
        let ctr = |args: &str| node.command(&["sh", "-c", &format!("ctr -n k8s.io {args}")]);
        let run = format!("run --runc-binary {}", bundle.site.binary.display());
        let is = |status| ctr("tasks list").succeeds().contains(status);

        let ended = ctr(&format!("{run} --rm {IMAGE} job-a sh -c 'echo $$; echo no >&2; exit 3'")).outcome();
        assert_eq!((ended.status, &*ended.stdout, &*ended.stderr), (3, "1\n", "no\n"));
        let refused = ctr(&format!("{run} --rm {IMAGE} job-b nothing")).outcome();
        assert!(refused.stderr.contains("executable file not found in $PATH"), "{refused:?}");

        ctr(&format!("{run} --detach --null-io --memory-limit 134217728 {IMAGE} job-c")).succeeds();
        let exec = |script| ctr(&format!("tasks exec --exec-id e job-c sh -c '{script}'")).outcome();
        let ended = exec("cat /proc/1/comm; exit 4");
        assert_eq!((ended.status, &*ended.stdout), (4, "sh\n"));
        assert!(ctr("tasks metrics job-c").succeeds().contains("134217728"));
        ctr("tasks pause job-c").succeeds();
        assert!(is("PAUSED"));
        ctr("tasks resume job-c").succeeds();
        assert_eq!(exec("until pidof sleep; do :; done").status, 0);
        ctr("tasks kill job-c").succeeds();
        eventually("it to stop", || is("STOPPED"));
        ctr("tasks delete job-c").outcome();
        ctr("containers delete job-c").succeeds();
        assert_nothing_is_left(bundle, &node, "job-*");
    }

    fn ctr_checkpoints_and_restores(bundle: &mut Bundle) {
        if !has_programs(&PROGRAMS) {
            return;
        }
        let node = Node::new(&bundle.site, Layout::Host);
        start_containerd(&node);
        let ctr = |args: &str| node.command(&["ctr", "-n", "k8s.io"]).args(args.split(' ')).succeeds();
        let run = format!("ctr -n k8s.io run -d --null-io --runc-binary {} {IMAGE} saved-a", bundle.site.binary.display());
        let script = format!("exec > /dev/shm/out; echo root > /written; {COUNTER}");
        node.command(&[]).args(run.split(' ')).args(["sh", "-c", &script]).succeeds();
        let shown = |id: &str| ctr(&format!("tasks exec --exec-id e {id} cat /written /dev/shm/out"));
        let has_started = ["ctr", "-n", "k8s.io", "tasks", "exec", "--exec-id", "e", "saved-a", "grep", "up", "/dev/shm/out"];
        node.await_success(&has_started);
        ctr("tasks kill -s USR1 saved-a");
        eventually("the count", || shown("saved-a") == "root\nup\ncount 1\n");

        ctr("containers checkpoint --rw --task saved-a localhost/saved:1");
        let counts_on = |id: &str| {
            ctr(&format!("tasks kill -s USR1 {id}"));
            eventually("the next count", || shown(id) == "root\nup\ncount 1\ncount 2\n");
        };
        counts_on("saved-a");
        // The checkpoint names the cgroup of the first container.
        ctr("tasks delete --force saved-a");
        ctr("containers restore --rw --live saved-b localhost/saved:1");
        counts_on("saved-b");

        ctr(&format!("tasks checkpoint --exit --image-path {} saved-b", node.path("image").display()));
        assert!(node.path("image/ravelin-snapshot/manifest.json").exists());
        eventually("it to stop", || ctr("tasks list").contains("STOPPED"));
        node.command(&["ctr", "-n", "k8s.io", "tasks", "delete", "saved-b"]).outcome();
        assert_nothing_is_left(bundle, &node, "saved-*");
    }

    fn a_pod_runs_as_a_kubelet_would_have_it(bundle: &mut Bundle) {
        if !has_programs(&PROGRAMS) {
            return;
        }
        let Some(node) = Node::with_systemd(&bundle.site, Layout::Host) else { return };
        start_containerd(&node);
        let pod = Pod::run(&node);
        let serve = "echo hi >/shared/page; httpd -p 8080 -h /shared; trap 'exit 7' TERM";
        let server = pod.start("server", &format!("{serve}; echo up; echo oh >&2; sleep 600 & wait"));
        let client = pod.start("client", "exec sleep 600");
        pod.await_log("server", "stdout F up\n");
        pod.await_log("server", "stderr F oh\n");
        assert_eq!(pod.exec(&client, "echo a; echo b >&2; exit 3"), ("a\n".into(), "b\n".into(), 3));

        // They share a name, volumes, /dev/shm and a network, but no processes.
        pod.exec(&server, "echo memory >/dev/shm/note");
        let seen = pod.exec(&client, "hostname; cat /shared/page /dev/shm/note; pidof httpd");
        assert_eq!(seen, ("web\nhi\nmemory\n".into(), "".into(), 1));
        assert_eq!(pod.exec(&client, "wget -qO- 127.0.0.1:8080/page"), ("hi\n".into(), "".into(), 0));
        let address = pod.ask("PodSandboxStatus", &pod.id).text(&[1, 5, 1]);
        assert_eq!(node.shell(&format!("curl -sS {address}:8080/page")), "hi\n");

        // A privileged container that asks for the pod's processes runs, but has only its own.
        let loose = message().with_number(2, 1).with(3, message());
        let debugger = pod.start_with("debugger", "pidof httpd || exit 5", loose);
        assert_eq!(pod.await_exit(&debugger).0, 5);

        // A probe that runs out of time is killed.
        let probe = message().with(1, &client).with_each(2, &["sleep", "700"]).with_number(3, 1);
        assert!(try_call(&node, "RuntimeService/ExecSync", probe).is_err());
        eventually("the probe to end", || !pod.exec(&client, "ps").0.contains("sleep 700"));

        let used = pod.ask("ContainerStats", &server);
        assert!(used.number(&[1, 2, 2, 1]) > 0, "no processor time");
        assert!((1..128 << 20).contains(&used.number(&[1, 3, 2, 1])), "no working set");
        call(&node, "UpdateContainerResources", message().with(1, &server).with(2, resources(256)));
        let limit = || pod.exec(&server, "cat /sys/fs/cgroup/memory.max").0;
        eventually("the new limit", || limit() == "268435456\n");
        let glutton = pod.start("glutton", "exec dd if=/dev/zero of=/dev/null bs=300M count=1");
        assert_eq!(pod.await_exit(&glutton).0, 137);

        // The first ends of its own accord, and the second when its second is up.
        call(&node, "StopContainer", message().with(1, &server).with_number(2, 150));
        call(&node, "StopContainer", message().with(1, &client).with_number(2, 1));
        assert_eq!([&server, &client].map(|id| pod.await_exit(id).0), [7, 137]);
        pod.ask("RemoveContainer", &server);
        pod.ask("StopPodSandbox", &pod.id);
        pod.ask("RemovePodSandbox", &pod.id);
        assert_nothing_is_left(bundle, &node, "cri-containerd-*");
    }
}
