//! Ravelin under Docker.

use std::fs;
use std::io::Write;
use std::process::Stdio;

use crate::bundle::eventually;
use crate::checkpoints::COUNTER;
use crate::daemon::{Docker, docker_tests};
use crate::harness::Run;
use crate::window::Window;

/// Setting up a network is most of what Docker does for a container.
const RUN: &str = "run --rm --network none";

/// Changes files in the root, which is an overlay, and in a volume, and shows what comes of it.
const FILES: &str = r#"
    chmod 700 /bin/yes; echo parted > /bin/tac; ln /bin/od /od; mv /bin/nl /nl; mv /root /moved
    stat -c '%n %a %h %s' /bin/yes /bin/tac /bin/wc /bin/od /od /nl
    exec 3< /etc/passwd; echo user:x:12:34::/:/bin/sh >> /etc/passwd; cat <&3
    cd /volume; chmod 777 .; mkdir -m 2777 group; chown 7:56 group
    touch kept taken; chmod 4777 kept taken; ln kept link; : > kept
    su user -c 'touch file group/file; mkdir folder group/folder; ln -s file symlink; mkfifo fifo
        chmod 6755 file; : > taken; touch /denied || chown 0 file || id' 2>&1"#;

fn window(docker: &Docker, line: &str) -> Window {
    let mut command = docker.node.command(&["setsid", "--wait", "--ctty", "docker"]);
    command.args(line.split(' ')).args(["env", "PS1=ready> ", "sh"]);
    Window::new(command)
}

docker_tests! {
    fn run_takes_its_flags_and_gives_the_exit_status(docker: &Docker) {
        let mut cat = docker.command(&format!("{RUN} -i --runtime ravelin busybox"));
        let mut cat = cat.args(["sh", "-c", "uname -r; cat; exit 7"]).stdin(Stdio::piped()).spawn().unwrap();
        cat.stdin.as_mut().unwrap().write_all(b"typed\n").unwrap();
        let outcome = cat.outcome();
        assert!(outcome.status == 7 && outcome.stdout.ends_with("-ravelin\ntyped\n"), "{outcome:?}");

        let flags = format!("{RUN} -u 12:34 --group-add 56 --init --read-only busybox");
        let shown = docker.script(&flags, "id; cat /proc/1/comm; ! touch /tmp/new 2>&1");
        assert_eq!(shown, "uid=12 gid=34 groups=34,56\ndocker-init\ntouch: /tmp/new: Read-only file system\n");

        let status = |rest| docker.command(&format!("{RUN} {rest}")).outcome().status;
        assert_eq!(status("busybox missing"), 127);
        assert_eq!(status("busybox /etc/passwd"), 126);
        assert_eq!(status("--memory 64m --memory-swap 64m busybox dd if=/dev/zero of=/dev/null bs=200M count=1"), 137);
    }

    fn a_detached_container_is_watched_and_controlled(docker: &Docker) {
        let script = "trap 'exit 3' TERM; echo err >&2; echo up; sleep 1000 & wait";
        docker.script("run -d --network none --name watched busybox", script);
        docker.await_log("watched", "up", 1);
        let log = docker.command("logs watched").outcome();
        assert_eq!((&*log.stdout, &*log.stderr), ("up\n", "err\n"));
        eventually("both processes", || docker.says("top watched").contains(" sleep 1000\n"));
        let listed = docker.says("top watched");
        assert!(listed.contains(script) && listed.lines().count() == 3, "{listed}");
        let usage = docker.says("stats --no-stream --format {{.MemUsage}} watched");
        assert!(!usage.starts_with("0B"), "{usage}");

        assert_eq!(docker.script("exec -u 5 -w /tmp watched", "id -u; pwd; pidof sleep | wc -w"), "5\n/tmp\n1\n");
        assert_eq!(docker.command("exec watched false").outcome().status, 1);
        assert_eq!(docker.command("exec watched missing").outcome().status, if docker.is_old { 126 } else { 127 });

        docker.says("pause watched");
        assert_eq!(docker.says("inspect -f {{.State.Status}} watched"), "paused\n");
        docker.says("unpause watched");
        docker.says("restart -t 100 watched");
        docker.await_log("watched", "up", 2);
        docker.says("stop -t 100 watched");
        assert_eq!(docker.says("wait watched"), "3\n");
        docker.says("start watched");
        docker.says("kill watched");
        assert_eq!(docker.says("wait watched"), "137\n");
    }

    fn run_and_exec_have_terminals_that_follow_the_window(docker: &Docker) {
        let mut first = window(docker, "run --rm --network none -it --name typed busybox");
        first.expect("ready> ");
        let mut second = window(docker, "exec -it typed");
        second.expect("ready> ");
        for (mut window, name) in [(second, "/dev/pts/1"), (first, "/dev/pts/0")] {
            window.press("tty\r").expect(name);
            window.expect("ready> ");
            window.resize(31, 97);
            window.press("until stty size | grep '31 9[7]'; do sleep .01; done\r").expect("31 97");
            window.expect("ready> ");
            window.press("sh -c 'echo wait''ing; exec sleep 1000'\r").expect("waiting");
            window.press("\x03").expect("ready> ");
            window.press("exit\r");
            assert_eq!(window.close(), 130);
        }
    }

    fn files_end_up_as_under_runc(docker: &Docker) {
        let [theirs, ours] = ["runc", "ravelin"].map(|runtime| {
            let volume = docker.node.site.make_folder(runtime);
            let run = format!("{RUN} --runtime {runtime} -v {}:/volume busybox", volume.display());
            let list = ["sh", "-c", "stat -c '%n %A %u %g %h' * group/*"];
            docker.script(&run, FILES) + &docker.node.site.native(&list).current_dir(volume).succeeds()
        });
        assert_eq!(ours, theirs);
        assert!(ours.contains("\nfile -rwsr-sr-x 12 34 1\n"), "{ours}");
    }

    fn cp_diff_and_commit_see_what_the_container_sees(docker: &Docker) {
        docker.says("run -d --network none --name copied busybox sleep 1000");
        // So much is read that the caches come into use.
        docker.script("exec copied", "ls -l /bin/* /etc/*; echo inside > /new; rm /bin/yes; cat /etc/hosts");
        let mut changes: Vec<_> = docker.says("diff copied").lines().map(String::from).collect();
        changes.sort();
        assert_eq!(changes, ["A /new", "C /bin", "D /bin/yes"]);

        docker.says("cp copied:/new taken");
        assert_eq!(fs::read_to_string(docker.node.path("taken")).unwrap(), "inside\n");
        docker.node.site.write("given", "outside\n");
        docker.says("cp given copied:/new");
        docker.says("cp given copied:/etc");
        fs::write(docker.says("inspect -f {{.HostsPath}} copied").trim(), "rewritten\n").unwrap();
        assert_eq!(docker.says("exec copied cat /new /etc/given /etc/hosts"), "outside\noutside\nrewritten\n");

        docker.says("commit copied committed");
        assert_eq!(docker.script(&format!("{RUN} committed"), "[ ! -e /bin/yes ]; cat /new"), "outside\n");
    }

    fn build_keeps_what_its_steps_write(docker: &Docker) {
        docker.node.site.write("context/Dockerfile", "
            FROM busybox
            RUN uname -r > /kernel && chown 5:6 /kernel && chmod 4755 /kernel
            USER 7
            RUN touch /tmp/mine");
        docker.says("build --network none -t built context");
        let shown = docker.script(&format!("{RUN} built"), "stat -c '%u %g %a' /kernel /tmp/mine; cat /kernel");
        assert!(shown.starts_with("5 6 4755\n7 0 644\n") && shown.ends_with("-ravelin\n"), "{shown}");
    }

    fn a_server_starts_again_from_its_checkpoint(docker: &Docker) {
        let script = format!("echo kept > /dev/shm/index.html; httpd -p 8081 -h /dev/shm; {COUNTER}");
        // Docker 28 looks for the container's network namespace before it has the runtime restore it.
        let network = if docker.is_old { "-p 127.0.0.1:8081:8081" } else { "--network host" };
        docker.script(&format!("run -d --name saved --memory 128m {network} busybox"), &script);
        docker.await_log("saved", "up", 1);
        docker.says("checkpoint create --leave-running saved early");
        docker.says("kill -s USR1 saved");
        docker.await_log("saved", "count 1", 1);
        docker.says("checkpoint create saved late");
        docker.says("wait saved");

        docker.says("start --checkpoint late saved");
        docker.says("kill -s USR1 saved");
        docker.await_log("saved", "count 2", 1);
        let mut fetch = docker.node.command(&["busybox", "wget", "-qO-", "http://127.0.0.1:8081"]);
        assert_eq!(fetch.succeeds(), "kept\n");
        assert_eq!(docker.says("exec saved wget -qO- http://127.0.0.1:8081"), "kept\n");
        docker.says("stop -t 100 saved");
        assert_eq!(docker.says("wait saved"), "5\n");
    }

    fn a_server_is_found_by_name_and_by_its_published_port(docker: &Docker) {
        docker.says("network create named");
        let serve = "echo served > /tmp/index.html; httpd -h /tmp; echo up; sleep 1000";
        docker.script("run -d --network named --name web -p 127.0.0.1:8080:80 busybox", serve);
        docker.await_log("web", "up", 1);
        assert_eq!(docker.says("run --rm --network named busybox wget -qO- http://web"), "served\n");
        let mut fetch = docker.node.command(&["busybox", "wget", "-qO-", "http://127.0.0.1:8080"]);
        eventually("the published port", || fetch.outcome().stdout == "served\n");
    }
}
