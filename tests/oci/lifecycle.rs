//! The commands, as an engine uses them.

use std::fs::{self, File};
use std::io::{IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::unix::net::UnixListener;
use std::thread;
use std::time::Duration;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::process::{Pid, Signal, kill_process};
use rustix::termios::{Winsize, tcsetwinsize};
use serde_json::json;

use crate::bundle::{Bundle, bundle_tests, eventually};
use crate::harness::{Platform, Run, Start, User};

fn kill(pid: i32, signal: Signal) {
    kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
}

/// Runs `commands` under a subreaper, and gives the exit status of the process in the file `pid`.
pub fn reaped_status(bundle: &Bundle, commands: &str) -> String {
    let reaper = "import ctypes, os, sys
ctypes.CDLL(None).prctl(36, 1)
os.system(sys.argv[1])
print(os.waitstatus_to_exitcode(os.waitpid(int(open('pid').read()), 0)[1]))";
    bundle.ravelin(&[]);
    let commands = commands.replace("ravelin", "../ravelin --root state");
    bundle.site.native(&["python3", "-c", reaper, &commands]).succeeds()
}

pub fn receive_master(listener: &UnixListener) -> File {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, socket) =
        (RecvAncillaryBuffer::new(&mut space), listener.accept().unwrap().0);
    recvmsg(socket, &mut [IoSliceMut::new(&mut [0; 64])], &mut control, RecvFlags::CMSG_CLOEXEC)
        .unwrap();
    let Some(RecvAncillaryMessage::ScmRights(mut files)) = control.drain().next() else {
        panic!("no master")
    };
    files.next().unwrap().into()
}

pub fn read_until(master: &mut File, wanted: &str) {
    let (mut seen, mut byte) = (String::new(), [0]);
    while !seen.ends_with(wanted) {
        master.read_exact(&mut byte).unwrap_or_else(|_| panic!("no {wanted:?} in {seen:?}"));
        seen.push(byte[0].into());
    }
}

#[test]
fn a_container_runs_on_every_platform_as_root_and_rootless() {
    for (platform, user) in [
        (Platform::Kvm, User::Root),
        (Platform::Ptrace, User::Root),
        (Platform::Seccomp, User::Ordinary),
        (Platform::Ptrace, User::Ordinary),
    ] {
        let Some(mut bundle) = Bundle::of(platform, user) else { continue };
        let outcome = bundle.script("echo $$ $(id -u); uname -r | grep -o ravelin; exit 3").run();
        assert_eq!((outcome.status, &*outcome.stdout), (3, "1 0\nravelin\n"), "{outcome:?}");
    }
}

bundle_tests! {
    fn a_container_goes_from_created_by_running_to_stopped(bundle: &mut Bundle) {
        bundle.script("trap 'exit 5' TERM; echo up; sleep 600 & wait").set("/annotations/a", json!("b"));
        let pid = bundle.create("life");
        let state = bundle.json(&["state", "life"]);
        assert_eq!((&state["status"], &state["pid"]), (&json!("created"), &json!(pid)));
        assert_eq!((&state["bundle"], &state["annotations"]), (&json!(bundle.site.work), &json!({"a": "b"})));
        assert_eq!(bundle.read("life.out"), "");

        bundle.ravelin(&["start", "life"]).succeeds();
        bundle.await_output("life", "up\n");
        assert_eq!(bundle.json(&["list", "--format=json"])[0]["status"], "running");
        assert_eq!(bundle.ravelin(&["list", "-q"]).succeeds(), "life\n");
        let listed = || bundle.ravelin(&["ps", "life", "-eo", "pid,args"]).succeeds();
        eventually("both processes", || listed().contains(" sh -c trap") && listed().contains(" sleep 600\n"));
        assert_eq!(bundle.json(&["ps", "--format", "json", "life"]).as_array().unwrap().len(), 2);
        for refused in [["start", "life"], ["delete", "life"], ["resume", "life"]] {
            assert_eq!(bundle.ravelin(&refused).outcome().status, 1, "{refused:?}");
        }

        bundle.ravelin(&["kill", "life"]).succeeds();
        eventually("it to stop", || bundle.status("life") == "stopped");
        assert!(bundle.ravelin(&["kill", "life", "9"]).outcome().stderr.contains("container not running"));
        bundle.ravelin(&["kill", "--all", "life", "9"]).succeeds();
        bundle.ravelin(&["delete", "life"]).succeeds();
        assert!(bundle.ravelin(&["state", "life"]).outcome().stderr.contains("does not exist"));
        bundle.ravelin(&["delete", "--force", "life"]).succeeds();
        bundle.assert_clean("life");
    }

    fn the_process_in_the_pid_file_exits_with_the_status_of_the_workload(bundle: &mut Bundle) {
        bundle.script("exit 42");
        assert_eq!(reaped_status(bundle, "ravelin create --pid-file pid a && ravelin start a"), "42\n");
        bundle.script("sleep 600").start("b");
        assert_eq!(reaped_status(bundle, "ravelin exec -d --pid-file pid b sh -c 'kill -TERM $$'"), "143\n");
    }

    fn process_one_ignores_what_it_does_not_catch_but_not_before_it_starts(bundle: &mut Bundle) {
        bundle.script("trap 'echo usr1' USR1; echo up; while :; do sleep 1 & wait; done").start("a");
        bundle.await_output("a", "up\n");
        bundle.ravelin(&["kill", "a", "TERM"]).succeeds();
        bundle.ravelin(&["kill", "a", "SIGUSR1"]).succeeds();
        bundle.await_output("a", "usr1\n");
        bundle.create("b");
        bundle.ravelin(&["kill", "b"]).succeeds();
        eventually("it to stop", || bundle.status("b") == "stopped");
    }

    fn run_passes_signals_and_streams_on(bundle: &mut Bundle) {
        bundle.script("trap 'read line; echo $line >&2; exit 9' INT; echo up; sleep 600 & wait");
        let mut run = bundle.ravelin(&["run", "pass"]).start_until("up");
        run.stdin.as_mut().unwrap().write_all(b"typed\n").unwrap();
        kill(run.id() as i32, Signal::INT);
        let outcome = run.outcome();
        assert_eq!((outcome.status, &*outcome.stderr), (9, "typed\n"));
        bundle.assert_clean("pass");
    }

    fn exec_shares_the_container_and_takes_its_own_settings(bundle: &mut Bundle) {
        bundle.script("echo shared > /dev/shm/file; echo up; exec sleep 600").start("a");
        bundle.await_output("a", "up\n");
        // Process 1 says that it is up before it has become `sleep`.
        let look = "cat /dev/shm/file; echo $PPID; until grep -x sleep /proc/1/comm; do :; done";
        assert_eq!(bundle.exec("a", look), "shared\n0\nsleep\n");
        let flags = ["exec", "-u", "5:6", "-g", "7", "-e", "A=b", "--cwd", "/bin", "a"];
        let said = bundle.ravelin(&flags).args(["sh", "-c", "id; echo $A $PWD"]).succeeds();
        assert_eq!(said, "uid=5 gid=6 groups=7\nb /bin\n");
        let process = json!({"args": ["/bin/sh", "-c", "exit 8"], "cwd": "/", "user": {"uid": 0, "gid": 0}});
        bundle.site.write("process.json", process.to_string());
        assert_eq!(bundle.ravelin(&["exec", "--process", "process.json", "a"]).outcome().status, 8);
        let missing = bundle.ravelin(&["exec", "a", "nope"]).outcome();
        assert_eq!(missing.status, 255);
        assert!(missing.stderr.contains("executable file not found in"));
        eventually("the failed job to go", || bundle.exec("a", "set -- /proc/[0-9]*; echo $#") == "2\n");
    }

    fn a_job_dies_with_its_stand_in_and_with_its_container(bundle: &mut Bundle) {
        bundle.script("sleep 600").start("a");
        bundle.detached("e", &["exec", "--detach", "--pid-file", "e.pid", "a", "sleep", "601"]).succeeds();
        assert!(bundle.exec("a", "ps").contains("sleep 601"));
        kill(bundle.read("e.pid").parse().unwrap(), Signal::KILL);
        eventually("the job to end", || !bundle.exec("a", "ps").contains("sleep 601"));

        let mut job = bundle.ravelin(&["exec", "a", "sh", "-c", "echo up; sleep 600"]).start_until("up");
        bundle.ravelin(&["kill", "a", "KILL"]).succeeds();
        assert_eq!(job.outcome().status, 137);
    }

    fn descriptors_are_passed_on_only_if_asked_for(bundle: &mut Bundle) {
        bundle.script("cat <&3; ls /proc/1/fd; exit").ravelin(&[]);
        bundle.site.write("input", "third\n");
        let command = "../ravelin --root state run --preserve-fds 1 a 3<input 4<input";
        assert_eq!(bundle.site.native(&["sh", "-c", command]).succeeds(), "third\n0\n1\n2\n3\n");
    }

    fn more_descriptors_are_passed_on_than_fit_in_one_message(bundle: &mut Bundle) {
        bundle.script("ls /proc/1/fd | wc -l; exit").ravelin(&[]);
        let command = "for fd in {3..602}; do eval \"exec $fd<config.json\"; done
            ../ravelin --root state run --preserve-fds 600 a";
        let count: u32 = bundle.site.native(&["bash", "-c", command]).succeeds().trim().parse().unwrap();
        // The shell may have the ends of its pipe open too.
        assert!((603..=605).contains(&count), "{count}");
    }

    fn a_container_that_another_release_runs_can_only_be_stopped(bundle: &mut Bundle) {
        bundle.script("trap 'echo down; exit' TERM; echo up; sleep 600 & wait").start("a");
        bundle.await_output("a", "up\n");
        let mut record: serde_json::Value = bundle.read("state/a/state.json").parse().unwrap();
        record.as_object_mut().unwrap().remove("protocol").unwrap();
        fs::write(bundle.path("state/a/state.json"), record.to_string()).unwrap();
        for command in [&["exec", "a", "true"][..], &["kill", "a", "USR1"]] {
            assert!(bundle.ravelin(command).outcome().stderr.contains("another release"));
        }
        bundle.ravelin(&["kill", "a", "TERM"]).succeeds();
        bundle.await_output("a", "up\ndown\n");
    }

    fn a_terminal_goes_to_the_console_socket(bundle: &mut Bundle) {
        let listener = UnixListener::bind(bundle.path("console")).unwrap();
        bundle.set("/process/terminal", json!(true)).set("/process/consoleSize", json!({"height": 11, "width": 22}));
        bundle.script("stty size; test /dev/console -ef $(tty) && echo console; trap 'stty size; a=1' WINCH; echo up; until [ $a ]; do sleep 0.01; done; read x; echo got $x; sleep 600");
        bundle.detached("a", &["run", "-d", "--console-socket", "console", "a"]).succeeds();
        let mut master = receive_master(&listener);
        read_until(&mut master, "11 22\r\nconsole\r\nup\r\n");
        tcsetwinsize(&master, Winsize { ws_row: 33, ws_col: 44, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
        read_until(&mut master, "33 44\r\n");
        master.write_all(b"ax\x7fb\r").unwrap();
        read_until(&mut master, "got ab\r\n");

        bundle.detached("a", &["exec", "-d", "-t", "--console-socket", "console", "a", "tty"]).succeeds();
        read_until(&mut receive_master(&listener), "/dev/pts/1\r\n");
    }

    fn a_paused_container_stands_still_and_can_be_killed(bundle: &mut Bundle) {
        bundle.script("while :; do echo .; sleep 0.01; done").start("still");
        bundle.await_output("still", ".\n");
        bundle.ravelin(&["pause", "still"]).succeeds();
        assert_eq!(bundle.status("still"), "paused");
        let so_far = bundle.read("still.out");
        thread::sleep(Duration::from_millis(100));
        assert_eq!(bundle.read("still.out"), so_far);
        assert!(bundle.ravelin(&["exec", "still", "true"]).outcome().stderr.contains("paused"));
        bundle.ravelin(&["resume", "still"]).succeeds();
        eventually("it to go on", || bundle.read("still.out") != so_far);
        bundle.ravelin(&["pause", "still"]).succeeds();
        bundle.ravelin(&["delete", "--force", "still"]).succeeds();
        bundle.assert_clean("still");
    }

    fn a_pause_makes_no_fork_fail(bundle: &mut Bundle) {
        bundle.script("echo .; while /bin/true; do :; done").start("forks");
        bundle.await_output("forks", ".\n");
        for _ in 0..200 {
            ["pause", "resume"].iter().for_each(|verb| _ = bundle.ravelin(&[verb, "forks"]).succeeds());
        }
        assert_eq!((bundle.status("forks").as_str(), bundle.read("forks.out").as_str()), ("running", ".\n"));
        bundle.ravelin(&["delete", "--force", "forks"]).succeeds();
    }

    fn hooks_run_in_order_with_the_state_as_input(bundle: &mut Bundle) {
        let log = bundle.site.make_folder("log");
        bundle.push("/mounts", json!({"destination": log, "source": log, "options": ["bind"]}));
        for point in ["poststop", "poststart", "startContainer", "createContainer", "createRuntime", "prestart"] {
            let script = format!("echo $POINT $(grep -o '\"status\":\"[a-z]*' | cut -c11-) >> {}/hooks", log.display());
            let env = [format!("POINT={point}"), "PATH=/bin".into()];
            bundle.push(&format!("/hooks/{point}"), json!({"path": "/bin/sh", "args": ["sh", "-c", script], "env": env}));
        }
        bundle.output_of("true");
        let expected = "prestart creating\ncreateRuntime creating\ncreateContainer creating\n\
            startContainer created\npoststart running\npoststop stopped\n";
        assert_eq!(bundle.read("log/hooks"), expected);
    }

    fn a_hook_has_no_signal_blocked(bundle: &mut Bundle) {
        let args = ["grep", "-q", "SigBlk:.0*$", "/proc/self/status"];
        bundle.push("/hooks/createContainer", json!({"path": "/bin/grep", "args": args}));
        assert_eq!(bundle.script("true").run().status, 0);
    }

    fn a_hook_that_fails_or_hangs_undoes_create(bundle: &mut Bundle) {
        bundle.push("/hooks/poststop", json!({"path": "/bin/touch", "args": ["touch", "undone"]}));
        for (script, cause) in [("echo no luck; exit 3", "no luck"), ("exec sleep 600", "timeout")] {
            bundle.set("/hooks/prestart", json!([{"path": "/bin/sh", "args": ["sh", "-c", script], "timeout": 1}]));
            let outcome = bundle.ravelin(&["create", "hooked"]).outcome();
            assert!(outcome.status == 1 && outcome.stderr.contains("hooks.prestart[0]") && outcome.stderr.contains(cause), "{outcome:?}");
            fs::remove_file(bundle.path("undone")).unwrap();
            bundle.assert_clean("hooked");
        }
    }

    fn of_racing_creates_one_wins(bundle: &mut Bundle) {
        bundle.script("sleep 600");
        let racers: Vec<_> = (0..6).map(|_| bundle.detached("race", &["create", "race"]).spawn().unwrap()).collect();
        assert_eq!(racers.into_iter().map(|mut it| it.outcome().status).filter(|&it| it == 0).count(), 1);
        let commands = [&["start", "race"][..], &["delete", "-f", "race"], &["kill", "race"], &["delete", "-f", "race"]];
        commands.map(|args| bundle.ravelin(args).spawn().unwrap()).iter_mut().for_each(|it| drop(it.outcome()));
        bundle.assert_clean("race");
    }

    fn a_create_that_is_killed_at_any_moment_can_be_cleared(bundle: &mut Bundle) {
        bundle.script("sleep 600");
        for delay in (0..60).step_by(2) {
            let mut create = bundle.detached("cut", &["create", "cut"]).spawn().unwrap();
            thread::sleep(Duration::from_millis(delay));
            create.kill().and_then(|()| create.wait()).unwrap();
            bundle.ravelin(&["delete", "--force", "cut"]).succeeds();
            bundle.assert_clean("cut");
        }
    }

    fn two_hundred_cycles_leak_nothing(bundle: &mut Bundle) {
        let bundle = &*bundle.script("sleep 600");
        thread::scope(|scope| {
            for worker in 0..8 {
                scope.spawn(move || {
                    for id in (0..25).map(|round| format!("cycle-{worker}-{round}")) {
                        bundle.start(&id);
                        assert_eq!(bundle.exec(&id, &format!("echo {id}")).trim(), id);
                        bundle.ravelin(&["delete", "--force", &id]).succeeds();
                    }
                });
            }
        });
        bundle.assert_clean("cycle");
        let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap();
        assert!(!mounts.contains(bundle.site.work.to_str().unwrap()), "{mounts}");
    }
}
