//! A Docker daemon of the tests' own.

use std::fs::{self, File};
use std::process::{Child, Command};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use serde_json::json;

use crate::bundle::eventually;
use crate::harness::Run;
use crate::images::node_with_busybox;
use crate::node::Node;

/// Makes a test of each function. Those that run at the same time share a daemon, and must not use
/// the same names.
macro_rules! docker_tests {
    ($($(#[$meta:meta])* fn $name:ident($docker:ident: &Docker) $body:block)*) => {$(
        #[test]
        $(#[$meta])*
        fn $name() {
            let Some($docker) = &$crate::daemon::Docker::shared() else { return };
            $body
        }
    )*};
}
pub(crate) use docker_tests;

/// It has the image `busybox`, and Ravelin for its default runtime.
pub struct Docker {
    pub node: Node,
    /// Whether it is Docker 20.
    pub is_old: bool,
    /// After the node, which ends it.
    daemon: Daemon,
}

struct Daemon(Child);

impl Docker {
    pub fn shared() -> Option<Arc<Self>> {
        static RUNNING: Mutex<Weak<Docker>> = Mutex::new(Weak::new());
        let mut running = RUNNING.lock().unwrap_or_else(PoisonError::into_inner);
        let docker = running.upgrade().or_else(|| Self::start().map(Arc::new))?;
        *running = Arc::downgrade(&docker);
        Some(docker)
    }

    fn start() -> Option<Self> {
        let node = node_with_busybox(&["dockerd", "docker"])?;
        let mut config = json!({
            "data-root": node.path("data"),
            "exec-opts": ["native.cgroupdriver=cgroupfs"],
            "default-runtime": "ravelin",
            "experimental": true,
        });
        let is_old = node.shell("dockerd --version").starts_with("Docker version 20.");
        // Docker 20 would put this in `/etc`, and later ones refuse the setting.
        if is_old {
            config["deprecated-key-path"] = json!(node.path("key.json"));
        }
        node.site.write("daemon.json", config.to_string());
        node.site.ravelin(&["install", "--config", "daemon.json"]).succeeds();
        let log = File::create(node.path("daemon.log")).unwrap();
        let mut command = node.command(&["dockerd", "--config-file", "daemon.json"]);
        let daemon = Daemon(command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
        let mut docker = Self { node, is_old, daemon };
        eventually("the daemon to answer", || {
            let log = fs::read_to_string(docker.node.path("daemon.log")).unwrap();
            assert_eq!(docker.daemon.0.try_wait().unwrap(), None, "{log}");
            log.contains("API listen on")
        });
        docker.says("import busybox.tar busybox");
        Some(docker)
    }

    /// `docker`, with arguments that are parted by spaces.
    pub fn command(&self, line: &str) -> Command {
        let mut command = self.node.command(&["docker"]);
        command.args(line.split(' '));
        command
    }

    /// What it prints, if it succeeds.
    #[track_caller]
    pub fn says(&self, line: &str) -> String {
        self.command(line).succeeds()
    }

    /// The same, with a shell script for the container's command.
    #[track_caller]
    pub fn script(&self, line: &str, script: &str) -> String {
        self.command(line).args(["sh", "-ec", script]).succeeds()
    }

    /// Returns once the container has printed `text` so many times.
    #[track_caller]
    pub fn await_log(&self, name: &str, text: &str, times: usize) {
        eventually(text, || {
            let state = self.says(&format!("inspect -f {{{{.State.Status}}}} {name}"));
            let log = self.command("logs").arg(name).outcome();
            let is_there =
                log.stdout.matches(text).count() + log.stderr.matches(text).count() >= times;
            assert!(is_there || state == "running\n", "{log:?}");
            is_there
        });
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}
