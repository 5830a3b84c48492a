//! The tool as its users run it. Ravelin must have been built beside it, as `cargo test` at the top
//! of the workspace does.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

const TOOL: &str = env!("CARGO_BIN_EXE_ravelin-conformance");

/// A current folder that has a make-believe install of LTP, and room for lists.
struct Desk(TempDir);

impl Desk {
    fn new(entries: &str) -> Self {
        let desk = Self(TempDir::new().unwrap());
        desk.write("ltp/runtest/syscalls", entries);
        desk.write("lists/ltp.misses", "");
        desk
    }

    fn write(&self, name: &str, text: &str) {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    /// Gives all that the tool printed.
    #[track_caller]
    fn run(&self, args: &str, status: i32) -> String {
        let output =
            Command::new(TOOL).args(args.split(' ')).current_dir(&self.0).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.code(), Some(status), "{args}\n{text}");
        text
    }

    /// The status of each case in `out.json`, on the first target.
    fn statuses(&self) -> Vec<Value> {
        let report: Value = serde_json::from_str(&self.read("out.json")).unwrap();
        let cases = report["cases"].as_array().unwrap();
        cases.iter().map(|case| case["results"][0]["status"].clone()).collect()
    }
}

#[test]
fn each_format_has_every_result_and_survives_what_a_case_prints() {
    let desk = Desk::new("read01 true\nread02 printf '</script>\\033&'; false\nwrite01 exit 32\n");
    let table = desk.run("ltp ltp --json out.json --junit out.xml --html out.html", 1);
    assert!(table.contains("read02  FAIL") && !table.contains('\x1b'), "{table}");
    assert_eq!(desk.statuses(), ["pass", "fail", "skip"]);
    let junit = desk.read("out.xml");
    assert!(junit.contains(r#"tests="3" failures="1" skipped="1""#) && !junit.contains('\x1b'));
    assert_eq!(desk.read("out.html").matches("</script>").count(), 2);
    desk.run("ltp ltp read --exclude 02", 0);
}

#[test]
fn a_timeout_leaves_no_process_behind() {
    let mark = format!("987.{}", std::process::id());
    let desk = Desk::new(&format!("hang setsid sleep {mark} & sleep {mark}\n"));
    // Only root can run a container.
    let container = if rustix::process::geteuid().is_root() { " -t oci:runc" } else { "" };
    desk.run(&format!("ltp ltp --timeout 2s --json out.json -t ptrace{container}"), 1);
    assert_eq!(desk.statuses(), ["timeout"]);
    let is_left = || {
        let mut commands =
            fs::read_dir("/proc").unwrap().flatten().map(|it| it.path().join("cmdline"));
        commands.any(|path| fs::read_to_string(path).is_ok_and(|it| it.contains(&mark)))
    };
    // The host takes its time to end what has been killed.
    let pause = || std::thread::sleep(std::time::Duration::from_millis(50));
    assert!((0..600).inspect(|_| pause()).any(|_| !is_left()));
}

#[test]
fn lists_only_grow_and_every_miss_needs_a_cause() {
    let desk = Desk::new("good true\nbad false\n");
    desk.run("ltp ltp --lists lists --update", 1);
    let passing = desk.read("lists/ltp.passing");
    assert!(passing.ends_with("\ngood\tseccomp\n"), "{passing}");
    desk.write("lists/ltp.misses", "bad\tIt is false\n");
    desk.run("ltp ltp --lists lists", 0);

    desk.write("ltp/runtest/syscalls", "good exit 32\nbad false\n");
    assert!(desk.run("ltp ltp --lists lists --update", 1).contains("REGRESSED"));
    desk.write("ltp/runtest/syscalls", "bad false\n");
    assert!(desk.run("ltp ltp --lists lists --update", 1).contains("good is listed as passing"));
    assert_eq!(desk.read("lists/ltp.passing"), passing);
}

#[test]
fn a_difference_is_shrunk_saved_and_replayed() {
    let desk = Desk::new("");
    let ravelin = Path::new(TOOL).with_file_name("ravelin");
    let script = format!("#!/bin/sh\n{} \"$@\" | sed -u s/^ELOOP/EIO/\n", ravelin.display());
    desk.write("faulty", &script);
    desk.run("generate --ravelin faulty --theme files -n 30 --shrink 99 --save found", 1);
    let found = fs::read_dir(desk.0.path().join("found")).unwrap().next().unwrap().unwrap().path();
    let text = fs::read_to_string(&found).unwrap();
    assert!(text.lines().count() <= 8 && text.ends_with("that gives: EIO\n"), "{text}");
    desk.run(&format!("replay {} --ravelin faulty", found.display()), 1);
    desk.run(&format!("replay {}", found.display()), 0);
}

#[test]
fn a_case_is_tied_to_its_own_syscalls_only() {
    let desk = Desk::new("");
    desk.run("suite an_eventfd_takes_exactly_eight_bytes --json out.json", 0);
    assert!(desk.read("out.json").contains(r#""syscalls":["eventfd2","write"]"#));
}

#[test]
fn bad_input_is_named_and_has_a_status_of_its_own() {
    let desk = Desk::new("a true\n");
    desk.write("bad.calls", "close(1\n");
    desk.write("broken/ltp.passing", "no tab\n");
    for (args, wanted) in [
        ("ltp ltp --target linux", "does not run on the target linux"),
        ("ltp ltp --reference host=linux", "does not run on the target linux"),
        ("ltp nowhere", "not an install of LTP"),
        ("ltp ltp --lists broken", "ltp.passing:1"),
        ("ltp ltp --target runc", "say oci:runc"),
        ("ltp ltp --target /no/runtime", "cannot use the target runtime"),
        ("ltp ltp --json no/folder", "cannot write no/folder"),
        ("ltp ltp nothing", "no case matches"),
        ("suite --timeout 0", "above zero"),
        ("generate --theme gardening", "no theme is gardening"),
        ("replay bad.calls", "bad.calls: on linux: a name or a number is missing"),
    ] {
        let text = desk.run(args, 2);
        assert!(text.contains(wanted), "{args}: {text}");
    }
}
