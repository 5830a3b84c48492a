//! The defaults and options of `ravelin do`, and the other commands.

use std::fs::{self, File};
use std::io::Write;
use std::process::Stdio;

use crate::harness::{Outcome, PATH, Platform, Run, Site, User, share};

fn shell(site: &Site, options: &[&str], script: &str) -> String {
    site.sandbox(options, &["sh", "-ec", script]).succeeds()
}

sandbox_tests! {
    fn the_exit_status_is_the_commands(site: &Site) {
        for (script, status) in [("exit 0", 0), ("exit 42", 42), ("kill -INT $$", 130)] {
            let outcome = site.sandbox(&[], &["sh", "-c", script]).outcome();
            assert_eq!(outcome, Outcome { status, stdout: "".into(), stderr: "".into() });
        }
    }

    fn options_end_at_the_command(site: &Site) {
        assert_eq!(site.ravelin(&["do", "echo", "--strace", "--"]).succeeds(), "--strace --\n");
    }

    fn standard_streams_pass_through(site: &Site) {
        let mut command = site.sandbox(&[], &["sh", "-c", "wc -c; echo error >&2"]);
        let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
        child.stdin.as_ref().unwrap().write_all(&[0; 1 << 20]).unwrap();
        let (stdout, stderr) = ("1048576\n".into(), "error\n".into());
        assert_eq!(child.outcome(), Outcome { status: 0, stdout, stderr });

        let (input, output) = (site.write("../input", "a\nb\n"), site.write("../output", "z\n"));
        let append = File::options().append(true).open(&output).unwrap();
        site.sandbox(&[], &["tac"]).stdin(File::open(input).unwrap()).stdout(append).succeeds();
        assert_eq!(fs::read_to_string(output).unwrap(), "z\nb\na\n");
    }

    fn the_command_is_not_pid_1_and_orphans_are_reaped(site: &Site) {
        let script = "[ $$ != 1 ]; orphan=$(sh -c 'true & echo $!')
            while [ -e /proc/$orphan ]; do sleep 0.01; done; echo reaped";
        assert_eq!(shell(site, &[], script), "reaped\n");
    }

    fn ignored_signals_stay_ignored(site: &Site) {
        let ravelin = site.binary.to_str().unwrap();
        let mut command = site.native(&["nohup", ravelin, "do", "sh", "-c", "kill -HUP $$; echo on"]);
        assert_eq!(command.succeeds(), "on\n");
    }

    fn the_environment_is_clean_but_for_what_is_asked(site: &Site) {
        let options = ["A=b=c", "PASSED", "UNSET", "LANG=C"].map(|it| ["--env", it]).concat();
        let mut command = site.sandbox(&options, &["env"]);
        let found = command.envs([("SECRET", "1"), ("PASSED", "2"), ("TERM", "vt100")]).succeeds();
        let home = site.make_folder("../home").display().to_string();
        assert_eq!(found, format!("PATH={PATH}\nHOME={home}\nTERM=vt100\nA=b=c\nPASSED=2\nLANG=C\n"));
    }

    fn the_callers_files_belong_to_the_guests_user(site: &Site) {
        site.write("file", "");
        let script = "id -u; id -g; echo >>file; touch new ~/new /tmp/new; stat -c %u:%g file /usr";
        assert_eq!(shell(site, &[], script), "0\n0\n0:0\n0:0\n");
        assert_eq!(shell(site, &["--user", "7:8"], script), "7\n8\n7:8\n0:0\n");
        assert_eq!(shell(site, &["--user", "7:8"], "touch /usr/new 2>/dev/null || echo no"), "no\n");
    }

    fn cwd_chooses_or_makes_the_first_folder(site: &Site) {
        let work = site.work.display();
        assert_eq!(shell(site, &[], "pwd"), format!("{work}\n"));
        assert_eq!(shell(site, &["--cwd", "/usr"], "pwd"), "/usr\n");
        assert_eq!(shell(site, &["--cwd", "new/folder"], "pwd"), format!("{work}/new/folder\n"));
        assert!(!site.work.join("new").exists());
    }

    fn files_and_folders_are_mounted_where_asked(site: &Site) {
        site.write("../folder/file", "in a folder\n");
        let single = site.write("../single", "single\n");
        let options = ["--ro", "../folder:/a/b", "--rw", "../single:/etc/single", "--ro", "../folder"];
        let script = "cat /a/b/file /etc/single ../folder/file; echo edited >/etc/single";
        assert_eq!(shell(site, &options, script), "in a folder\nsingle\nin a folder\n");
        assert_eq!(fs::read_to_string(single).unwrap(), "edited\n");
    }

    fn the_current_folder_is_writable_through_a_symlink_to_it(site: &Site) {
        std::os::unix::fs::symlink("work", site.work.join("../alias")).unwrap();
        shell(site, &["--rw", "../alias"], "echo >here; echo >../alias/there");
        assert!(site.work.join("here").exists() && site.work.join("there").exists());
    }

    fn any_folder_can_be_the_current_one(site: &Site) {
        for folder in ["/", "/dev", "/etc", "/proc", "/tmp", "/usr/bin", "/var", "/var/lib"] {
            let mut command = site.sandbox(&[], &["pwd"]);
            assert_eq!(command.current_dir(folder).succeeds(), format!("{folder}\n"));
        }
        let script = r#"mkdir -p locked/inner; cd locked/inner; chmod 0 ..
            "$0" do pwd; status=$?; chmod 700 "$OLDPWD/locked"; exit $status"#;
        let found = site.native(&["sh", "-c", script, site.binary.to_str().unwrap()]).succeeds();
        assert!(found.ends_with("/locked/inner\n"));
    }

    fn rootfs_replaces_the_system_folders(site: &Site) {
        let busybox = site.native(&["sh", "-c", "command -v busybox"]).succeeds();
        share(busybox.trim().as_ref(), &site.make_folder("../root/bin").join("busybox"));
        site.write("../root/etc/secret", "");
        site.write("file", "current\n");
        let options = ["--rootfs", "../root", "--hide", "/etc/secret"];
        let script = "ls / /etc; cat file; echo >/new";
        let found = site.sandbox(&options, &["busybox", "sh", "-ec", script]).succeeds();
        assert!(found.starts_with("/:\nbin\ndev\netc\n") && found.ends_with("/etc:\ncurrent\n"));
        assert!(!found.contains("usr") && !site.work.join("../root/new").exists());
    }

    fn strace_decodes_syscalls_on_standard_error(site: &Site) {
        let outcome = site.sandbox(&["--strace"], &["cat", "/missing"]).outcome();
        let open = outcome.stderr.lines().find(|line| line.contains(r#""/missing", "#));
        assert!(open.is_some_and(|line| line.contains("openat(") && line.contains("-1 ENOENT")));
    }

    fn stats_count_each_syscall_and_tell_sleep_from_work(site: &Site) {
        let script = "getppid() for 1..500; rmdir '/missing'; select undef, undef, undef, 0.05; exit 3";
        let outcome = site.sandbox(&["--stats"], &["perl", "-e", script]).outcome();
        assert_eq!((outcome.status, outcome.stdout.as_str()), (3, ""));
        let row = |name: &str| -> Vec<f64> {
            let line = outcome.stderr.lines().find_map(|line| line.strip_prefix(name)).unwrap();
            line.split_whitespace().map(|it| it.trim_end_matches('%').parse().unwrap()).collect()
        };
        assert_eq!((&row("getppid ")[..2], &row("rmdir ")[..2]), (&[500.0, 0.0][..], &[1.0, 1.0][..]));
        assert!(row("getppid ")[5] == 0.0 && row("pselect6 ")[5] > 0.0);
    }

    fn the_log_stays_apart_from_the_guests_output(site: &Site) {
        let options = ["--log", "log", "--log-level", "trace"];
        let outcome = site.sandbox(&options, &["ls", "/proc/self/fd"]).outcome();
        assert_eq!(outcome, Outcome { status: 0, stdout: "0\n1\n2\n3\n".into(), stderr: "".into() });
        let platform = format!("platform={:?}", site.platform).to_lowercase();
        assert!(fs::read_to_string(site.work.join("log")).unwrap().contains(&platform));
    }

    fn process_tools_read_the_sandboxs_proc(site: &Site) {
        let script = "sleep 1000 & until pgrep -x sleep >/dev/null; do :; done
            ps -o user=,args= -p $!; top -b -n 1 | grep -c ' sleep$'
            free | grep -c ^Mem:; uptime | grep -c 'load average'";
        let found = shell(site, &[], script);
        assert_eq!(found.split_whitespace().collect::<Vec<_>>(), ["root", "sleep", "1000", "1", "1", "1"]);
    }
}

fn ravelin(args: &[&str]) -> String {
    Site::new(Platform::Seccomp, User::Ordinary).unwrap().ravelin(args).succeeds()
}

#[test]
fn the_syscall_table_is_the_same_as_text_and_as_json() {
    let text = ravelin(&["syscalls"]);
    let rows: Vec<serde_json::Value> =
        serde_json::from_str(&ravelin(&["syscalls", "--json"])).unwrap();
    assert_eq!(rows[0]["name"], "read");
    assert_eq!(rows.len(), text.lines().skip(1).count());
    for (row, line) in rows.iter().zip(text.lines().skip(1)) {
        let words: Vec<_> = line.split_whitespace().collect();
        assert_eq!(row["number"].to_string(), words[0]);
        assert!(row["name"] == words[1] && row["support"] == words[2], "{line}");
    }
}

#[test]
fn completions_know_the_options() {
    assert!(ravelin(&["completions", "bash"]).contains("--rootfs"));
}

fn help(site: &Site) {
    let help = |args: &[&str]| site.ravelin(&[args, &["--help"]].concat()).succeeds();
    let all = help(&[]);
    let place = |command: &str| all.find(&format!("\n  {command} ")).unwrap();
    assert!(
        ["do", "serve", "doctor", "help"].iter().all(|it| place(it) < place("create")),
        "{all}"
    );
    for (command, isolates, logs) in
        [("do", true, true), ("kill", false, true), ("diff", false, false)]
    {
        let own = help(&[command]);
        assert_eq!((own.contains("--platform"), own.contains("--log ")), (isolates, logs), "{own}");
    }
    let points_to_do =
        |args: &[&str]| site.ravelin(args).outcome().stderr.contains("ravelin do --");
    assert!(
        points_to_do(&["run", "--", "echo", "hi"])
            && points_to_do(&["run", "bash"])
            && points_to_do(&["bash"])
    );
    site.write("config.json", "{}");
    assert!(points_to_do(&["run", "--", "echo", "hi"]));
}

site_tests! { help; help_groups_commands_and_run_points_to_do: Seccomp Ordinary }

#[test]
fn output_that_nobody_reads_is_no_failure() {
    let site = Site::new(Platform::Seccomp, User::Ordinary).unwrap();
    let (_, closed) = std::io::pipe().unwrap();
    assert!(site.ravelin(&["syscalls"]).stdout(closed).status().unwrap().success());
}

/// Each further library would add to the start of every sandbox.
#[test]
fn the_program_loads_only_the_c_library() {
    let site = Site::new(Platform::Seccomp, User::Ordinary).unwrap();
    let listing = site.native(&["ldd", site.binary.to_str().unwrap()]).succeeds();
    let mut libraries = listing.lines().filter(|line| line.contains("=>"));
    assert!(libraries.all(|it| it.contains("libc.so")), "{listing}");
}
