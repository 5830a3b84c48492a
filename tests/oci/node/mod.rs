//! A machine within this one, as `start.sh` makes it. All that runs there ends when it is dropped.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use crate::bundle::eventually;
use crate::harness::{PATH, Run, Site, cannot_run};

const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/oci/node");

/// Names a folder from `install-engines`, whose engines a node then has in place of the host's.
const ENGINES: &str = "RAVELIN_ENGINES";

/// Which of the host's cgroup hierarchies a node has.
#[derive(Clone, Copy)]
pub enum Layout {
    Host,
    /// On a hybrid host, this has no controllers.
    V2,
}

pub struct Node {
    pub site: Site,
    keeper: Child,
    /// The host's id for its first process.
    init: String,
}

/// Says so if one is missing.
pub fn has_programs(programs: &[&str]) -> bool {
    let exists = |name: &str| PATH.split(':').any(|it| Path::new(it).join(name).exists());
    let missing = programs.iter().find(|name| !exists(name));
    missing.inspect(|name| cannot_run(&format!("it needs {name}"))).is_none()
}

impl Node {
    pub fn new(site: &Site, layout: Layout) -> Self {
        Self::start(site, layout, &["sh", "-c", "sleep infinity & wait"])
    }

    pub fn with_systemd(site: &Site, layout: Layout) -> Option<Self> {
        if !has_programs(&["/lib/systemd/systemd", "dbus-daemon"]) {
            return None;
        }
        let node = Self::start(site, layout, &[&format!("{SCRIPTS}/systemd.sh")]);
        node.await_success(&["busctl", "status", "org.freedesktop.systemd1"]);
        Some(node)
    }

    fn start(site: &Site, layout: Layout, first: &[&str]) -> Self {
        let layout = match layout {
            Layout::Host => "host",
            Layout::V2 => "v2",
        };
        let mut command = site.native(&[&format!("{SCRIPTS}/start.sh"), layout]);
        command.envs(std::env::var_os(ENGINES).map(|folder| (ENGINES, folder)));
        command.args(first).stdin(Stdio::piped()).stderr(Stdio::inherit());
        let mut node =
            Self { site: site.clone(), keeper: command.spawn().unwrap(), init: String::new() };
        let line = BufReader::new(node.keeper.stdout.take().unwrap()).lines().next();
        node.init = line.expect("the node did not start").unwrap();
        node
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.site.work.join(name)
    }

    /// A command in the node, in the site's folder.
    pub fn command(&self, args: &[&str]) -> Command {
        self.site.native(&[&[&format!("{SCRIPTS}/enter.sh"), &*self.init], args].concat())
    }

    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        self.command(&["sh", "-ec", script]).succeeds()
    }

    #[track_caller]
    pub fn await_success(&self, args: &[&str]) {
        eventually(&args.join(" "), || self.command(args).outcome().status == 0);
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // Waiting closes its input.
        let is_clean = self.keeper.wait().is_ok_and(|status| status.success());
        assert!(is_clean || std::thread::panicking(), "the node's cgroups are left");
    }
}
