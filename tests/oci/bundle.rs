//! A bundle with BusyBox for its root, and a state folder of its own.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::harness::{Outcome, Platform, Run, Site, TIMEOUT, User, share};

/// Makes a test of each function, which gets a bundle of root's.
macro_rules! bundle_tests {
    ($($(#[$meta:meta])* fn $name:ident($bundle:ident: &mut Bundle) $body:block)*) => {$(
        #[test]
        $(#[$meta])*
        fn $name() {
            let Some($bundle) = &mut $crate::bundle::Bundle::new() else { return };
            $body
        }
    )*};
}
pub(crate) use bundle_tests;

/// Dropping it deletes its containers.
pub struct Bundle {
    /// Its `work` is the bundle's folder.
    pub site: Site,
    /// Written at each `create` and `run`. It starts as `ravelin spec` has it, but with no terminal.
    pub config: Value,
    /// Keeps one thread from writing the configuration while another reads it.
    written: Mutex<Value>,
}

impl Bundle {
    pub fn new() -> Option<Self> {
        Self::of(Platform::Seccomp, User::Root)
    }

    pub fn of(platform: Platform, user: User) -> Option<Self> {
        let site = Site::new(platform, user)?;
        site.make_folder("state");
        let bin = site.make_folder("rootfs/bin");
        share(Path::new("/bin/busybox"), &bin.join("busybox"));
        for applet in
            site.native(&["busybox", "--list"]).succeeds().lines().filter(|it| *it != "busybox")
        {
            symlink("busybox", bin.join(applet)).unwrap();
        }
        site.ravelin(&["spec"]).args((user == User::Ordinary).then_some("--rootless")).succeeds();
        let mut config: Value =
            serde_json::from_slice(&fs::read(site.work.join("config.json")).unwrap()).unwrap();
        config["process"]["terminal"] = json!(false);
        Some(Self { site, config, written: Mutex::default() })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.site.work.join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// Puts the program of `peer.c` in the root.
    pub fn add_peer(&mut self) -> &mut Self {
        let source = self.site.write("peer.c", include_str!("peer.c"));
        self.site.native(&["cc", "-static", "-o", "rootfs/bin/peer"]).arg(source).succeeds();
        self
    }

    pub fn script(&mut self, script: &str) -> &mut Self {
        self.set("/process/args", json!(["sh", "-c", script]))
    }

    /// Sets the value at a path such as `/linux/sysctl`, and makes the objects on the way.
    pub fn set(&mut self, path: &str, value: Value) -> &mut Self {
        *path.split('/').skip(1).fold(&mut self.config, |it, name| &mut it[name]) = value;
        self
    }

    /// Adds to the list at such a path.
    pub fn push(&mut self, path: &str, value: Value) -> &mut Self {
        let mut list =
            self.config.pointer(path).and_then(Value::as_array).cloned().unwrap_or_default();
        list.push(value);
        self.set(path, list.into())
    }

    /// Has the container join the namespace of this type at `path`.
    pub fn join(&mut self, kind: &str, path: &str) -> &mut Self {
        self.config["linux"]["namespaces"].as_array_mut().unwrap().retain(|it| it["type"] != kind);
        self.push("/linux/namespaces", json!({"type": kind, "path": path}))
    }

    /// `ravelin --root STATE ARGS`, in the bundle's folder.
    pub fn ravelin(&self, args: &[&str]) -> Command {
        let mut written = self.written.lock().unwrap();
        if *written != self.config {
            fs::write(self.path("config.json"), self.config.to_string()).unwrap();
            *written = self.config.clone();
        }
        self.site.ravelin(&[&["--root", self.path("state").to_str().unwrap()], args].concat())
    }

    pub fn run(&self) -> Outcome {
        self.ravelin(&["run", "it"]).outcome()
    }

    /// The output of a script that must succeed, and say nothing on standard error.
    #[track_caller]
    pub fn output_of(&mut self, script: &str) -> String {
        let Outcome { status, stdout, stderr } = self.script(script).run();
        assert_eq!((status, &*stderr), (0, ""), "{stdout}");
        stdout
    }

    /// The same as `ravelin`, but with output and errors in the file `ID.out`, since a container that
    /// lives on keeps them open.
    pub fn detached(&self, id: &str, args: &[&str]) -> Command {
        let out = File::options()
            .create(true)
            .append(true)
            .open(self.path(&format!("{id}.out")))
            .unwrap();
        let mut command = self.ravelin(args);
        command.stdout(out.try_clone().unwrap()).stderr(out);
        command
    }

    /// Gives the id of the host process that stands for it.
    #[track_caller]
    pub fn create(&self, id: &str) -> i32 {
        let pid_file = format!("{id}.pid");
        let status = self.detached(id, &["create", "--pid-file", &pid_file, id]).outcome().status;
        assert_eq!(status, 0, "{}", self.read(&format!("{id}.out")));
        self.read(&pid_file).parse().unwrap()
    }

    #[track_caller]
    pub fn start(&self, id: &str) -> i32 {
        let pid = self.create(id);
        self.ravelin(&["start", id]).succeeds();
        pid
    }

    #[track_caller]
    pub fn exec(&self, id: &str, script: &str) -> String {
        self.ravelin(&["exec", id, "sh", "-c", script]).succeeds()
    }

    #[track_caller]
    pub fn json(&self, args: &[&str]) -> Value {
        serde_json::from_str(&self.ravelin(args).succeeds()).unwrap()
    }

    #[track_caller]
    pub fn status(&self, id: &str) -> String {
        self.json(&["state", id])["status"].as_str().unwrap().into()
    }

    /// Returns once the container's output ends with this.
    #[track_caller]
    pub fn await_output(&self, id: &str, text: &str) {
        eventually(text, || self.read(&format!("{id}.out")).ends_with(text));
    }

    /// The processes that were started with this bundle's binary, by whatever name they go now.
    pub fn processes(&self) -> Vec<PathBuf> {
        let all = fs::read_dir("/proc").unwrap().flatten().map(|it| it.path());
        all.filter(|it| fs::read_link(it.join("exe")).is_ok_and(|exe| exe == self.site.binary))
            .collect()
    }

    /// Fails if any state, process or cgroup is left of containers whose ids start with `prefix`.
    #[track_caller]
    pub fn assert_clean(&self, prefix: &str) {
        assert_eq!(fs::read_dir(self.path("state")).unwrap().count(), 0, "state is left");
        eventually("all processes to end", || self.processes().is_empty());
        let pattern = format!("ravelin-{prefix}*");
        let groups = self
            .site
            .native(&["find", "/sys/fs/cgroup", "-maxdepth", "2", "-name", &pattern])
            .outcome();
        assert_eq!(groups.stdout, "");
    }
}

impl Drop for Bundle {
    fn drop(&mut self) {
        for entry in fs::read_dir(self.path("state")).into_iter().flatten().flatten() {
            let _ = self.ravelin(&["delete", "--force"]).arg(entry.file_name()).output();
        }
    }
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !holds() {
        assert!(Instant::now() < deadline, "waited in vain for {what}");
        thread::sleep(Duration::from_millis(10));
    }
}
