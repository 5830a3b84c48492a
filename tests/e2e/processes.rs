//! A sandbox's processes on the host: how they are confined, and that none outlives `ravelin`.

use std::fs;
use std::process::{Child, Command};

use rustix::process::{self, Pid, Signal};

use crate::harness::{Run, Start, cannot_run};
use crate::host::{Process, all_end, named, old_landlock, restricted};

/// Starts processes that do their best to stay, then waits for the end of its input.
const STUBBORN: &str = "trap '' HUP TERM
    setsid sleep 1000 &
    sleep 1000 & kill -STOP $!
    sh -c 'while :; do :; done' &
    echo ready; read _; exit 0";

fn start(mut command: Command) -> (Child, Vec<Process>) {
    let child = command.start_until("ready");
    let processes = Process::tree(child.id() as i32);
    assert!(named(&processes, "ravelin-stub").count() >= 4);
    (child, processes)
}

fn survives_no_kill(command: impl Fn() -> Command) {
    for victim in ["ravelin", "ravelin-sentry", "ravelin-gofer", "ravelin-stub"] {
        let (mut child, processes) = start(command());
        named(&processes, victim).for_each(|process| process.signal(Signal::KILL));
        all_end(&processes);
        let outcome = child.outcome();
        match victim {
            "ravelin" => assert_eq!(outcome.status, -9),
            "ravelin-stub" => assert_eq!(outcome.status, 128 + 9, "{outcome:?}"),
            _ => {
                let role = victim.trim_start_matches("ravelin-");
                assert_eq!(outcome.status, 125);
                assert!(outcome.stderr.to_lowercase().contains(role), "{outcome:?}");
            }
        }
    }
}

sandbox_tests! {
    fn memory_is_measured_afresh_in_each_of_many_processes(site: &Site) {
        site.sandbox(&[], &["python3", "-c", include_str!("../programs/measures.py")]).succeeds();
    }

    fn only_stubs_are_the_hosts_first_victims_and_only_for_the_reserve(site: &Site) {
        for (options, raised) in [(&[][..], true), (&["--memory", "none"], false)] {
            let mut child = site.sandbox(options, &["sh", "-c", "echo ready; read _"]).start_until("ready");
            let processes = Process::tree(child.id() as i32);
            let score = |it: &Process| fs::read_to_string(it.folder.join("oom_score_adj")).unwrap();
            let runs_shell = |it: &Process| {
                fs::read_to_string(it.folder.join("maps")).unwrap().contains("libc.so")
            };
            let (stubs, ours): (Vec<_>, Vec<_>) = processes.iter().partition(|it| it.name == "ravelin-stub");
            let (own, guest) = (score(ours[0]), stubs.into_iter().find(|it| runs_shell(it)).unwrap());
            assert!(ours.iter().all(|it| score(it) == own));
            assert_eq!(score(guest), if raised { "1000\n" } else { &own });
            child.outcome();
        }
    }

    fn nothing_is_left_when_the_command_has_ended(site: &Site) {
        let (mut child, processes) = start(site.sandbox(&[], &["sh", "-c", STUBBORN]));
        child.succeeds();
        all_end(&processes);
    }

    fn nothing_outlives_kill_9(site: &Site) {
        survives_no_kill(|| site.sandbox(&[], &["sh", "-c", STUBBORN]));
    }

    fn nothing_outlives_kill_9_without_namespaces(site: &Site) {
        let args = ["do", "--allow-weak-confinement", "sh", "-c", STUBBORN];
        survives_no_kill(|| restricted(site, "namespaces", &args));
    }

    fn the_network_gofer_is_confined_and_there_only_if_needed(site: &Site) {
        let (mut child, processes) = start(site.sandbox(&[], &["sh", "-c", STUBBORN]));
        assert_eq!(named(&processes, "ravelin-network").count(), 0);
        child.succeeds();

        let script = format!(": >/dev/tcp/127.0.0.53/53; {STUBBORN}");
        for victim in ["ravelin", "ravelin-sentry", "ravelin-network"] {
            let command = site.sandbox(&["--allow-net", "a.test"], &["bash", "-c", &script]);
            let (mut child, processes) = start(command);
            let gofer = named(&processes, "ravelin-network").next().unwrap();
            assert_eq!([gofer.status("Seccomp:"), gofer.status("CapPrm:")], ["2", &"0".repeat(16)]);
            named(&processes, victim).for_each(|process| process.signal(Signal::KILL));
            all_end(&processes);
            assert_eq!(child.outcome().status, if victim == "ravelin" { -9 } else { 125 });
        }
    }

    fn landlock_alone_is_enough_and_no_fence_needs_a_flag(site: &Site) {
        let outcome = restricted(site, "namespaces,landlock", &["do", "true"]).outcome();
        assert_eq!(outcome.status, 125);
        assert!(outcome.stderr.contains("--allow-weak-confinement"), "{outcome:?}");
        restricted(site, "namespaces,landlock", &["do", "--allow-weak-confinement", "true"]).succeeds();

        site.sandbox(&["--log", "log"], &["true"]).succeeds();
        match fs::read_to_string(site.work.join("log")).unwrap().contains("landlock=true") {
            true => drop(restricted(site, "namespaces", &["do", "true"]).succeeds()),
            false => cannot_run("this host has no Landlock"),
        }
    }

    fn with_an_old_landlock_alone_a_signal_proxy_signals_the_stubs(site: &Site) {
        let library = old_landlock(site, 5);
        let command = |args: &[&str]| {
            let mut command = restricted(site, "namespaces", &[&["do"], args].concat());
            command.env("LD_PRELOAD", &library);
            command
        };
        // It takes host signals to confirm a new thread, and to interrupt a loop.
        let script = "use threads; threads->create(sub { print 'thread' })->join;
            $SIG{ALRM} = sub { exit 0 }; alarm 1; 1 while 1";
        assert_eq!(command(&["perl", "-e", script]).succeeds(), "thread");

        let (mut child, processes) = start(command(&["sh", "-c", STUBBORN]));
        let signal_proxy = named(&processes, "ravelin-signals").next().unwrap();
        assert_eq!(signal_proxy.status("Seccomp:"), "2");
        signal_proxy.signal(Signal::KILL);
        all_end(&processes);
        assert!(child.outcome().stderr.contains("the signal proxy ended"));
    }

    fn every_process_but_the_launcher_is_confined(site: &Site) {
        let script = r#"exec "$0" do --log log -- sh -c 'echo ready; read _; exit 0' 7<inherited"#;
        let inherited = site.write("inherited", "");
        let mut command = site.native(&["sh", "-c", script, site.binary.to_str().unwrap()]);
        let mut child = command.env("SECRET", "swordfish").start_until("ready");
        let processes = Process::tree(child.id() as i32);
        assert!(named(&processes, "ravelin-stub").count() >= 2);

        for process in &processes[1..] {
            assert_eq!(process.status("Seccomp:"), "2", "{}", process.name);
            assert_eq!(process.status("NoNewPrivs:"), "1", "{}", process.name);
            let environment = fs::read(process.folder.join("environ")).unwrap();
            assert!(!String::from_utf8_lossy(&environment).contains("swordfish"));
            let descriptors = process.descriptors();
            assert!(!descriptors.iter().any(|it| it.read_link().is_ok_and(|it| it == inherited)));
            if process.name != "ravelin-gofer" {
                assert_eq!(process.status("CapPrm:"), "0000000000000000", "{}", process.name);
                assert!(!descriptors.iter().any(|it| it.is_dir()), "{}", process.name);
            }
        }

        if fs::read_to_string(site.work.join("log")).unwrap().contains("empty_root=true") {
            let sentry = named(&processes, "ravelin-sentry").next().unwrap();
            assert_eq!(fs::read_dir(sentry.folder.join("root")).unwrap().count(), 0);
            for kind in ["pid", "mnt", "net", "ipc", "uts"] {
                let namespace = |it: &Process| it.folder.join("ns").join(kind).read_link().unwrap();
                assert_ne!(namespace(sentry), namespace(&processes[0]));
            }
        } else {
            cannot_run("this host allows no mount namespace");
        }
        child.succeeds();
    }

    fn the_command_can_found_a_group_or_a_session(site: &Site) {
        for call in ["setpgid(0, 0)", "setsid()"] {
            let script = format!("import os; os.{call}; print(os.getpgrp() == os.getpid())");
            assert_eq!(site.sandbox(&[], &["python3", "-c", &script]).succeeds(), "True\n");
        }
    }

    fn signals_to_ravelin_reach_the_command(site: &Site) {
        let script = "trap 'echo caught; exit 9' USR1; echo ready; sleep 1000 & wait";
        for (signal, status, output) in [(Signal::USR1, 9, "caught\n"), (Signal::TERM, 143, "")] {
            let mut child = site.sandbox(&[], &["sh", "-c", script]).start_until("ready");
            process::kill_process(Pid::from_child(&child), signal).unwrap();
            let outcome = child.outcome();
            assert_eq!((outcome.status, outcome.stdout.as_str()), (status, output));
        }
    }
}
