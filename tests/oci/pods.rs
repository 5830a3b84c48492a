//! Containers that share a Sentry, made as containerd makes a pod's.

use std::fs;

use serde_json::{Value, json};

use crate::bundle::{Bundle, bundle_tests, eventually};
use crate::harness::{Platform, Run, Start, User};

const TYPE: &str = "/annotations/io.kubernetes.cri.container-type";
const IDLE: &str = "trap exit TERM; sleep 600 & wait";

/// Starts the first container, `pod`, and leaves the bundle describing one that joins it. That has the
/// volumes `/shared` and `/dev/shm`. Gives the first container's pid.
fn start_pod(bundle: &mut Bundle) -> i32 {
    bundle.set("/annotations/io.kubernetes.cri.sandbox-id", json!("pod"));
    let namespaces = bundle.config["linux"]["namespaces"].as_array_mut().unwrap();
    namespaces.retain(|it| it["type"] != "network");
    let pid = bundle.set(TYPE, json!("sandbox")).script(IDLE).start("pod");
    for (folder, path) in [("shared", "/shared"), ("shm", "/dev/shm")] {
        let source = bundle.site.make_folder(folder);
        bundle
            .push("/mounts", json!({"destination": path, "source": source, "options": ["rbind"]}));
    }
    let is_rootless = bundle.config["linux"]["uidMappings"].is_array();
    for kind in ["ipc", "uts"].into_iter().chain(is_rootless.then_some("user")) {
        bundle.join(kind, &format!("/proc/{pid}/ns/{kind}"));
    }
    bundle.set(TYPE, json!("container")).set("/hostname", json!(""));
    pid
}

fn stop(bundle: &Bundle, id: &str, signal: &str) {
    bundle.ravelin(&["kill", id, signal]).succeeds();
    eventually("it to stop", || bundle.status(id) == "stopped");
}

/// The files of the host that the pod's Sentry has open.
fn sentrys_files(bundle: &Bundle) -> Vec<String> {
    let state: Value = serde_json::from_str(&bundle.read("state/pod/state.json")).unwrap();
    let all = fs::read_dir(format!("/proc/{}/fd", state["sentry"]["pid"])).unwrap().flatten();
    all.flat_map(|it| fs::read_link(it.path())).map(|it| it.display().to_string()).collect()
}

#[test]
fn a_pod_runs_on_each_platform_and_for_an_ordinary_user() {
    for (platform, user) in [
        (Platform::Ptrace, User::Root),
        (Platform::Kvm, User::Root),
        (Platform::Seccomp, User::Ordinary),
    ] {
        let Some(bundle) = &mut Bundle::of(platform, user) else { continue };
        // An ordinary user may join these only from within the pod's user namespace.
        let namespaces = bundle.config["linux"]["namespaces"].as_array_mut().unwrap();
        namespaces.retain(|it| user == User::Root || it["type"] != "cgroup");
        start_pod(bundle);
        if user == User::Ordinary {
            let namespaces = bundle.config["linux"]["namespaces"].as_array_mut().unwrap();
            namespaces.retain(|it| it["type"] != "ipc" && it["type"] != "uts");
        }
        bundle.script("mkfifo /shared/fifo; echo up; cat /shared/fifo").start("reader");
        bundle.await_output("reader", "up\n");
        assert_eq!(bundle.output_of("echo sent >/shared/fifo; echo $$"), "1\n");
        bundle.await_output("reader", "up\nsent\n");
    }
}

bundle_tests! {
    fn containers_meet_where_they_do_under_runc(bundle: &mut Bundle) {
        start_pod(bundle.add_peer());
        let servers = "peer listen /shared/socket & peer listen @name & peer wait /dev/shm/word; wait";
        bundle.script(servers).start("server");
        bundle.await_output("server", "listening\nlistening\n");
        let calls = "peer call /shared/socket path; peer call @name abstract; peer wake /dev/shm/word";
        assert_eq!(bundle.output_of(calls), "path from elsewhere\nabstract from elsewhere\n");
        bundle.await_output("server", "woken\n");

        bundle.exec("server", "peer send message; echo own >/dev/own; peer lock /shared/lock >/proc/1/fd/1 2>&1 &");
        bundle.await_output("server", "locked\n");
        let script = "peer receive; hostname; ! pidof peer && ! test -e /dev/own && ! peer lock /shared/lock 2>&1";
        let seen = bundle.output_of(script);
        assert!(seen.starts_with("message\nravelin\n") && seen.ends_with("temporarily unavailable\n"), "{seen}");

        // Each container's own gofer enforces its mounts.
        let mounts = bundle.config["mounts"].as_array_mut().unwrap();
        mounts.iter_mut().find(|it| it["destination"] == "/shared").unwrap()["options"] = json!(["rbind", "ro"]);
        let script = "peer call /shared/socket read-only; ! touch /shared/new 2>&1";
        assert_eq!(bundle.output_of(script), "read-only from elsewhere\ntouch: /shared/new: Read-only file system\n");

        let private = bundle.join("ipc", "").script("peer send lost").run();
        assert_eq!(private.status, 0, "{private:?}");
        assert!(bundle.exec("server", "! peer receive 2>&1").contains("No message"));
    }

    fn an_edit_is_seen_at_once_in_another_container(bundle: &mut Bundle) {
        start_pod(bundle);
        // So much is read that the caches come into use.
        let warm = "ls -l /bin/* /shared >/dev/null; ls -l /bin/* /shared >/dev/null";
        let reader = "while read name <ask; do cat $name >answer 2>&1; done";
        bundle.script(&format!("cd /shared; mkfifo ask answer; {warm}; echo up; {reader}")).start("reader");
        bundle.await_output("reader", "up\n");
        let ask = "ask() { echo file >ask; cat answer; }";
        let edits = "for it in 1 2 3; do echo $it >new; mv new file; ask; rm file; ask | wc -w; done";
        assert_eq!(bundle.output_of(&format!("cd /shared; {warm}; {ask}; {edits}")), "1\n9\n2\n9\n3\n9\n");
    }

    fn processes_are_shared_only_where_the_bundle_says(bundle: &mut Bundle) {
        let pod = start_pod(bundle);
        let target = bundle.script("echo note >/dev/note; echo up; exec sleep 601").start("target");
        bundle.await_output("target", "up\n");
        bundle.join("pid", &format!("/proc/{target}/ns/pid"));
        assert_eq!(bundle.output_of("cat /proc/1/cmdline /proc/1/root/dev/note"), "sleep\x00601\0note\n");

        bundle.join("pid", &format!("/proc/{pod}/ns/pid"));
        bundle.script("sleep 602 & echo up; exec sleep 603").start("a");
        bundle.await_output("a", "up\n");
        bundle.script("echo up; exec sleep 604").start("b");
        let sleepers = || bundle.exec("b", "ps -o args | grep '^sleep' | sort | xargs");
        eventually("all to sleep", || sleepers() == "sleep 600 sleep 602 sleep 603 sleep 604\n");
        // What its first process leaves behind ends with a container, and nothing else does.
        stop(bundle, "a", "TERM");
        bundle.ravelin(&["delete", "a"]).succeeds();
        assert_eq!(sleepers(), "sleep 600 sleep 604\n");

        let stranger = bundle.join("pid", "/proc/1/ns/pid").run();
        assert!(stranger.status == 1 && stranger.stderr.contains("linux.namespaces"), "{stranger:?}");
    }

    fn each_container_has_its_own_limits_and_statistics(bundle: &mut Bundle) {
        start_pod(bundle);
        let limit = |mebibytes: u64| json!({"memory": {"limit": mebibytes << 20, "swap": mebibytes << 20}});
        bundle.set("/linux/resources", limit(200)).script("dd if=/dev/zero bs=100M count=1 | (head -c1; exec sleep 600)");
        bundle.start("large");
        bundle.await_output("large", "\0");
        bundle.set("/linux/resources", limit(48)).script(IDLE).start("small");
        let shown = "cat /sys/fs/cgroup/memory.max; head -1 /proc/meminfo; echo $(($(cat /sys/fs/cgroup/memory.current) >> 26))";
        assert_eq!(bundle.exec("large", shown), "209715200\nMemTotal:         204800 kB\n1\n");
        assert_eq!(bundle.exec("small", shown), "50331648\nMemTotal:          49152 kB\n0\n");
        let used = |id| bundle.json(&["events", "--stats", id])["data"]["memory"]["usage"]["usage"].as_u64().unwrap();
        assert!(used("large") > 100 << 20 && used("small") < 48 << 20 && used("pod") < 100 << 20);

        let glutton = bundle.script("exec dd if=/dev/zero of=/dev/null bs=60M count=1").run();
        assert_eq!(glutton.status, 137, "{glutton:?}");
        bundle.ravelin(&["update", "--memory", "100M", "--memory-swap", "100M", "small"]).succeeds();
        let fits = "dd if=/dev/zero of=/dev/null bs=60M count=1 2>/dev/null && cat /sys/fs/cgroup/memory.max";
        assert_eq!(bundle.exec("small", fits), "104857600\n");
        assert_eq!(bundle.exec("large", "pidof dd | wc -w"), "1\n");
    }

    fn a_container_ends_at_any_stage_and_leaves_nothing_in_its_pod(bundle: &mut Bundle) {
        start_pod(bundle.add_peer());
        bundle.script(IDLE).start("other");
        bundle.site.write("shared/file", "text\n");
        let count = |bundle: &Bundle| sentrys_files(bundle).iter().filter(|it| it.starts_with("socket:")).count();
        let before = count(bundle);
        for signal in ["TERM", "KILL"] {
            bundle.script("trap exit TERM; cat /shared/file; peer listen @once & wait").start("again");
            bundle.await_output("again", "text\nlistening\n");
            stop(bundle, "again", signal);
            bundle.ravelin(&["delete", "again"]).succeeds();
            assert!(!sentrys_files(bundle).iter().any(|it| it.ends_with("shared/file")));
            fs::remove_file(bundle.path("again.out")).unwrap();

            bundle.create("held");
            stop(bundle, "held", signal);
            bundle.ravelin(&["delete", "held"]).succeeds();
        }
        let missing = bundle.set("/process/args", json!(["missing"])).run();
        assert!(missing.stderr.contains("executable file not found"), "{missing:?}");
        bundle.script("true").push("/mounts", json!({"destination": "/dev/bad", "type": "tmpfs", "options": ["size=x"]}));
        let refused = bundle.run();
        assert!(refused.stderr.contains("cannot mount tmpfs at /dev/bad"), "{refused:?}");
        eventually("the Sentry to close their sockets", || count(bundle) <= before);
        assert_eq!(bundle.exec("other", "echo alive"), "alive\n");
    }

    fn commands_concern_one_container(bundle: &mut Bundle) {
        start_pod(bundle);
        let script = "trap 'echo signalled' USR1; echo up; while :; do echo >>/shared/$0; sleep 0.01; done";
        for id in ["a", "b"] {
            bundle.set("/process/args", json!(["sh", "-c", script, id])).start(id);
            bundle.await_output(id, "up\n");
        }
        let listed = bundle.ravelin(&["ps", "a"]).succeeds();
        assert!(listed.contains("done a\n") && !listed.contains("done b\n"), "{listed}");

        for id in ["a", "pod"] {
            bundle.ravelin(&["pause", id]).succeeds();
        }
        let grows = |name, by| {
            let before = bundle.read(name).len();
            eventually("more lines", || bundle.read(name).len() >= before + by);
        };
        // A write that was under way may still arrive.
        let paused_at = bundle.read("shared/a").len();
        grows("shared/b", 5);
        assert!(bundle.read("shared/a").len() <= paused_at + 1 && bundle.status("a") == "paused");
        bundle.ravelin(&["resume", "a"]).succeeds();
        grows("shared/a", 2);

        bundle.ravelin(&["kill", "--all", "a", "USR1"]).succeeds();
        eventually("the signal", || bundle.read("a.out").contains("signalled"));
        grows("shared/b", 2);
        assert_eq!(bundle.read("b.out"), "up\n");
        let refused = bundle.ravelin(&["checkpoint", "a"]).outcome();
        assert!(refused.stderr.contains("shares its kernel with the rest of its pod"), "{refused:?}");
    }

    fn a_pod_outlasts_its_first_process_but_not_its_supervisor(bundle: &mut Bundle) {
        start_pod(bundle);
        bundle.script(IDLE).start("last");
        eventually("its handler", || bundle.exec("pod", "pidof sleep | wc -w") == "1\n");
        bundle.ravelin(&["kill", "pod"]).succeeds();
        eventually("the first to end", || bundle.json(&["ps", "--format=json", "pod"]) == json!([]));
        assert_eq!(bundle.exec("last", "echo alive"), "alive\n");

        let mut other = bundle.script("echo up; sleep 600").ravelin(&["run", "other"]).start_until("up");
        stop(bundle, "pod", "KILL");
        assert_eq!(other.outcome().status, 137);
        eventually("the last to stop", || bundle.status("last") == "stopped");
        let late = bundle.set("/linux/namespaces", json!([{"type": "pid"}])).run();
        assert!(late.stderr.contains("cannot join the pod of container pod"), "{late:?}");
        for id in ["pod", "last"] {
            bundle.ravelin(&["delete", id]).succeeds();
        }
        bundle.assert_clean("last");
    }

    fn a_container_that_cannot_share_says_so_and_runs_alone(bundle: &mut Bundle) {
        start_pod(bundle);
        let boot = "cat /proc/sys/kernel/random/boot_id";
        let pods = bundle.exec("pod", boot);
        assert_eq!(bundle.output_of(boot), pods);
        let apart = bundle.push("/linux/namespaces", json!({"type": "network"})).run();
        assert!(apart.stdout != pods && apart.stderr.contains("not in the pod's net namespace"), "{apart:?}");
        // The state of release 0.1.0 has none of these.
        let state = bundle.read("state/pod/state.json");
        let mut old: Value = serde_json::from_str(&state).unwrap();
        old.as_object_mut().unwrap().retain(|key, _| !["protocol", "sentry", "pod"].contains(&&**key));
        fs::write(bundle.path("state/pod/state.json"), old.to_string()).unwrap();
        assert!(bundle.status("pod") == "running" && bundle.run().stderr.contains("this release did not start pod"));

        let alone = bundle.set("/annotations/io.kubernetes.cri.sandbox-id", json!("none")).run();
        assert!(alone.status == 0 && alone.stdout != pods && alone.stderr.is_empty(), "{alone:?}");
        let wrong = bundle.set(TYPE, json!("other")).run();
        assert!(wrong.status == 1 && wrong.stderr.contains("container-type"), "{wrong:?}");
    }
}
