//! Ravelin under Podman, as root and rootless.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use crate::bundle::eventually;
use crate::harness::{Run, User};
use crate::images::node_with_busybox;
use crate::node::Node;

/// What the ordinary user's id 1 is to the host.
const FIRST_SUBORDINATE: u32 = 200_000;

struct Podman {
    node: Node,
    user: User,
}

impl Podman {
    fn new(user: User) -> Option<Self> {
        let node = node_with_busybox(&["podman", "catatonit", "newuidmap"])?;
        // Podman's own limits are higher than some hosts allow.
        let config = format!(
            r#"
            [containers]
            default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
            [engine]
            cgroup_manager = "cgroupfs"
            events_logger = "none"
            runtime = "ravelin"
            [engine.runtimes]
            ravelin = [{:?}]"#,
            node.site.binary
        );
        node.site.write("containers.conf", config);
        node.site.write("ids", format!("nobody:{FIRST_SUBORDINATE}:65536\n"));
        node.site.make_folder("volume");
        let set_up = "mkdir /run/own; mount --bind ids /etc/subuid; mount --bind ids /etc/subgid";
        node.shell(set_up);
        if user == User::Ordinary {
            node.command(&["chown", "-R", "nobody:", ".", "../home", "/run/own"]).succeeds();
        }
        let podman = Self { node, user };
        podman.says("import busybox.tar busybox");
        Some(podman)
    }

    fn command(&self, line: &str) -> Command {
        let user = match self.user {
            User::Root => &[][..],
            User::Ordinary => &["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"],
        };
        let mut command = self.node.command(user);
        command.env("CONTAINERS_CONF", self.node.path("containers.conf"));
        command.env("XDG_RUNTIME_DIR", "/run/own");
        command.args(["podman", "--storage-driver=overlay", "--root"]).arg(self.node.path("data"));
        command.args(line.split(' '));
        command
    }

    #[track_caller]
    fn says(&self, line: &str) -> String {
        self.command(line).succeeds()
    }
}

fn runs_a_pod(user: User) {
    let Some(podman) = Podman::new(user) else { return };
    let Podman { node, .. } = &podman;
    let volume = node.path("volume");
    podman.says("pod create --network none --name pod");
    podman.says(&format!(
        "run -d --pod pod --name web -v {}:/volume busybox httpd -f -h /tmp",
        volume.display()
    ));

    node.site.write("index.html", "copied in\n");
    podman.says("cp index.html web:/tmp");
    let mut fetch = podman.command("run --rm --pod pod busybox wget -qO- http://127.0.0.1");
    let mut listens = podman.command("exec web wget -qO- http://127.0.0.1");
    eventually("the server", || listens.outcome().status == 0);
    assert_eq!(fetch.succeeds(), "copied in\n");

    assert_eq!(podman.command("logs web").outcome().stderr.matches("ravelin:").count(), 0);

    let script = "uname -r > /kernel; cd /volume; touch file; chown 7:8 file; chmod 4755 file";
    podman.command("exec web sh -ec").arg(script).succeeds();
    podman.says("cp web:/kernel taken");
    assert!(fs::read_to_string(node.path("taken")).unwrap().ends_with("-ravelin\n"));
    let file = fs::metadata(volume.join("file")).unwrap();
    let shift = if user == User::Root { 0 } else { FIRST_SUBORDINATE - 1 };
    assert_eq!((file.uid(), file.gid(), file.mode() & 0o7777), (7 + shift, 8 + shift, 0o4755));

    assert!(podman.says("exec -t web tty").starts_with("/dev/pts/"));
    assert_eq!(podman.command("exec web missing").outcome().status, 127);
    assert_eq!(podman.command("run --rm --pod pod busybox /etc").outcome().status, 126);
    podman.says("pod rm --force --time 0 pod");
}

#[test]
fn root_runs_a_pod() {
    runs_a_pod(User::Root);
}

#[test]
fn an_ordinary_user_runs_a_pod() {
    runs_a_pod(User::Ordinary);
}
