//! Where containers are put, under each version of cgroups and each driver.

use std::process::Command;

use serde_json::{Value, json};

use crate::bundle::{Bundle, bundle_tests, eventually};
use crate::harness::{Platform, Run, Site, User};
use crate::node::{Layout, Node};

/// The bundle's runtime in a node, whose `/run` holds the state.
struct Runtime<'a> {
    bundle: &'a Bundle,
    node: &'a Node,
    /// The command up to its subcommand.
    start: String,
}

impl<'a> Runtime<'a> {
    fn new(bundle: &'a Bundle, node: &'a Node, flags: &str) -> Self {
        Self { bundle, node, start: format!("{} {flags}", bundle.site.binary.display()) }
    }

    fn command(&self, rest: &str) -> Command {
        self.bundle.site.write("config.json", self.bundle.config.to_string());
        self.node.command(&["sh", "-c", &format!("{} {rest}", self.start)])
    }

    /// Starts the container `a`, and gives the lines of its `/proc/PID/cgroup`.
    #[track_caller]
    fn start(&self) -> Vec<String> {
        let status = self.command("run --detach --pid-file a.pid a >a.out 2>&1").outcome().status;
        assert_eq!(status, 0, "{}", self.bundle.read("a.out"));
        let groups = self.node.shell("cat /proc/$(cat a.pid)/cgroup");
        groups.lines().map(String::from).collect()
    }

    /// Has it do all that takes a cgroup, but no controller, and deletes it while it is paused.
    #[track_caller]
    fn exercise_and_delete(&self, group: &str) {
        let json = |rest| serde_json::from_str::<Value>(&self.command(rest).succeeds()).unwrap();
        let groups = |pid: &Value| self.node.shell(&format!("cat /proc/{pid}/cgroup"));
        assert_eq!(groups(&json("ps --format json a")[0]), groups(&json("state a")["pid"]));
        assert!(json("events --stats a")["data"]["cpu"]["usage"]["total"].as_u64() > Some(0));
        for step in ["pause a", "resume a", "exec a true", "pause a", "delete --force a"] {
            self.command(step).succeeds();
        }
        assert_eq!(self.node.shell(&format!("find /sys/fs/cgroup -name '{group}'")), "");
    }
}

#[track_caller]
fn assert_refused(mut command: Command, complaint: &str) {
    let outcome = command.outcome();
    assert!(outcome.status != 0 && outcome.stderr.contains(complaint), "{outcome:?}");
}

bundle_tests! {
    fn a_relative_path_stays_below_the_caller_in_every_hierarchy(bundle: &mut Bundle) {
        bundle.script("sleep 600").set("/linux/cgroupsPath", json!("jobs/mine"));
        let node = Node::new(&bundle.site, Layout::Host);
        let mut runtime = Runtime::new(bundle, &node, "");
        // Under v2 the caller is in a leaf, and its parent is what counts.
        let join = "for it in /sys/fs/cgroup/pids/caller /sys/fs/cgroup/caller/leaf; do
            mkdir -p $it; [ ! -e $it/cgroup.procs ] || echo 0 >$it/cgroup.procs; done;";
        runtime.start.insert_str(0, join);
        let groups = runtime.start();
        assert!(groups.iter().all(|it| it.ends_with("/jobs/mine")), "{groups:?}");
        assert!(groups.iter().any(|it| it.ends_with(":/caller/jobs/mine")), "{groups:?}");
        runtime.exercise_and_delete("mine");
    }

    fn a_group_in_use_is_refused_and_left_alone(bundle: &mut Bundle) {
        bundle.script("sleep 600").set("/linux/cgroupsPath", json!("/jobs/mine"));
        let node = Node::new(&bundle.site, Layout::V2);
        let runtime = Runtime::new(bundle, &node, "");
        assert!(runtime.start().contains(&"0::/jobs/mine".into()));
        assert_refused(runtime.command("run b"), "already has processes");
        runtime.exercise_and_delete("mine");
    }

    fn a_limit_that_the_host_lacks_is_refused(bundle: &mut Bundle) {
        bundle.script("true");
        for (layout, file) in [(Layout::Host, "memory.none"), (Layout::V2, "memory.none"), (Layout::V2, "../cgroup.freeze")] {
            bundle.set("/linux/resources", json!({"unified": {file: "0"}}));
            let node = Node::new(&bundle.site, layout);
            assert_refused(Runtime::new(bundle, &node, "").command("run a"), "cgroup");
            assert_eq!(node.shell("find /sys/fs/cgroup /run/ravelin -name 'ravelin-*' -o -name a"), "");
        }
    }

    fn the_systemd_driver_needs_systemd_and_its_kind_of_path(bundle: &mut Bundle) {
        for (path, complaint) in [("/a/b", "SLICE:PREFIX:NAME"), ("a.slice:b:c", "have systemd set up b-c.scope")] {
            bundle.script("true").set("/linux/cgroupsPath", json!(path));
            let node = Node::new(&bundle.site, Layout::Host);
            assert_refused(Runtime::new(bundle, &node, "--systemd-cgroup").command("run a"), complaint);
        }
    }

    fn systemd_makes_a_scope_under_v2(bundle: &mut Bundle) {
        bundle.script("sleep 600").set("/linux/cgroupsPath", json!("jobs-mine.slice:test:a"));
        let Some(node) = Node::with_systemd(&bundle.site, Layout::V2) else { return };
        let runtime = Runtime::new(bundle, &node, "--systemd-cgroup");
        // The name is free again at once.
        for _ in 0..2 {
            assert!(runtime.start().contains(&"0::/jobs.slice/jobs-mine.slice/test-a.scope".into()));
            assert_refused(runtime.command("run b"), "test-a.scope");
            runtime.exercise_and_delete("test-a.scope");
        }
    }

    fn limits_outlast_a_reload_of_systemd(bundle: &mut Bundle) {
        let limits = json!({"memory": {"limit": 128 << 20}, "pids": {"limit": 300}, "cpu": {"quota": 50_000}});
        bundle.script("sleep 600").set("/linux/resources", limits);
        let Some(node) = Node::with_systemd(&bundle.site, Layout::Host) else { return };
        let runtime = Runtime::new(bundle, &node, "--systemd-cgroup");
        let groups = runtime.start();
        assert!(groups.iter().all(|it| it.contains(":/system.slice/ravelin-a-")), "{groups:?}");
        runtime.command("update --memory 256M --cpu-share 512 a").succeeds();
        node.shell("systemctl daemon-reload; systemctl set-property --runtime $(basename $(find /sys/fs/cgroup -name 'ravelin-a-*' | head -1)) IOAccounting=yes");
        let read = |files| node.shell(&format!("find /sys/fs/cgroup -path '*/ravelin-a-*' \\( {files} \\) -exec cat {{}} +"));
        assert_eq!(read("-name memory.max -o -name memory.limit_in_bytes"), "268435456\n");
        assert_eq!(read("-name pids.max"), "300\n");
        assert!(read("-name cpu.max -o -name cpu.cfs_quota_us").starts_with("50000"));
        runtime.exercise_and_delete("ravelin-a-*");
    }

    fn a_guest_process_is_killed_though_the_sentry_is_larger(bundle: &mut Bundle) {
        bundle.set("/linux/resources", json!({"memory": {"limit": 96 << 20, "swap": 96 << 20}}));
        bundle.script("sleep 600").start("a");
        // The files are on the Sentry's heap. Each process is smaller, and sleeps when it is killed.
        // Those that survive must not hold the streams, whose end is waited for.
        let script = "exec 2>/dev/null
            for i in $(seq 20); do dd if=/dev/zero of=/dev/shm/$i bs=1M count=1; done
            for i in $(seq 8); do
                (dd if=/dev/zero bs=14M count=1; echo $? >>/dev/shm/ends) | sleep 600 >/dev/null &
            done
            until [ -s /dev/shm/ends ]; do sleep 0.1; done; head -1 /dev/shm/ends; head -1 /proc/meminfo";
        assert_eq!(bundle.exec("a", script), "137\nMemTotal:          98304 kB\n");
    }

    fn events_tell_of_running_out_of_memory(bundle: &mut Bundle) {
        bundle.set("/linux/resources", json!({"memory": {"limit": 64 << 20, "swap": 64 << 20}}));
        bundle.script("sleep 600").start("a");
        let mut events = bundle.detached("events", &["events", "--interval", "20ms", "a"]).spawn().unwrap();
        eventually("statistics", || bundle.read("events.out").contains(r#""type":"stats""#));
        bundle.exec("a", "dd if=/dev/zero of=/dev/null bs=200M count=1 || true");
        eventually("the event", || bundle.read("events.out").contains(r#"{"type":"oom","id":"a"}"#));
        bundle.ravelin(&["kill", "a", "KILL"]).succeeds();
        assert!(events.wait().unwrap().success());
    }
}

#[test]
fn an_ordinary_user_has_what_is_delegated_and_else_no_limits() {
    let Some(root) = Site::new(Platform::Seccomp, User::Root) else { return };
    let Some(node) = Node::with_systemd(&root, Layout::V2) else { return };
    let mut bundle = Bundle::of(Platform::Seccomp, User::Ordinary).unwrap();
    bundle.script("sleep 600");
    // The node's commands start in its own site.
    let become_user = format!(
        "ln -sf {0}/a.pid {0}/a.out .; cd {0}; XDG_RUNTIME_DIR=/run/user/65534 setpriv --reuid 65534 --regid 65534 --clear-groups ",
        bundle.site.work.display()
    );
    let runtime = |flags| {
        let mut runtime = Runtime::new(&bundle, &node, flags);
        runtime.start.insert_str(0, &become_user);
        runtime
    };
    let (plain, with_systemd) = (runtime(""), runtime("--systemd-cgroup"));

    assert!(plain.start().contains(&"0::/init.scope".into()));
    assert_refused(plain.command("update --memory 100M a"), "it has no cgroup");
    plain.command("delete --force a").succeeds();

    node.shell("systemctl start user@65534.service");
    node.await_success(&["test", "-S", "/run/user/65534/bus"]);
    let groups = with_systemd.start();
    assert!(
        groups.iter().any(|it| it.contains("/user@65534.service/user.slice/ravelin-a-")),
        "{groups:?}"
    );
    with_systemd.exercise_and_delete("ravelin-a-*");
}
