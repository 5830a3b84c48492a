//! The C cases in `conformance/suite`, on Linux and on both platforms, each in a sandbox of its own.
//!
//! `CASE=pipe cargo test --test e2e guest::` runs only the cases with `pipe` in their names.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::{env, fs};

use crate::harness::{Outcome, Run, Site, User, cannot_run, share};

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/conformance/suite");

static PROGRAMS: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let names = fs::read_dir(SOURCES).unwrap().map(|it| it.unwrap().file_name());
    names.filter_map(|name| Some(build(name.to_str()?.strip_suffix(".c")?))).collect()
});

site_tests! { |site| PROGRAMS.iter().for_each(|program| run_cases(site, program, natively));
    linux_root: Seccomp Root, linux_user: Seccomp Ordinary
}
site_tests! { |site| PROGRAMS.iter().for_each(|program| run_cases(site, program, sandboxed));
    seccomp_root: Seccomp Root, seccomp_user: Seccomp Ordinary,
    ptrace_root: Ptrace Root, ptrace_user: Ptrace Ordinary
}

pub fn build(subject: &str) -> PathBuf {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(subject);
    // Test runners with a process for each test build it several times at once.
    let partial = program.with_extension(std::process::id().to_string());
    Command::new("gcc")
        .args(["-O1", "-g", "-Wall", "-pthread", &format!("{subject}.c"), "-lm", "-o"])
        .arg(&partial)
        .current_dir(SOURCES)
        .stderr(Stdio::piped())
        .succeeds();
    fs::rename(partial, &program).unwrap();
    program
}

fn natively(site: &Site, args: &[&str]) -> Command {
    site.native(args)
}

/// An ordinary user's cases run as an ordinary user inside too.
fn sandboxed(site: &Site, args: &[&str]) -> Command {
    match site.user {
        User::Root => site.sandbox(&[], args),
        User::Ordinary => site.sandbox(&["--user", "1000:1000"], args),
    }
}

fn run_cases(site: &Site, program: &Path, command: fn(&Site, &[&str]) -> Command) {
    let copy = site.work.join("cases");
    share(program, &copy);
    let (program, wanted) = (copy.to_str().unwrap(), env::var("CASE").unwrap_or_default());
    let names = site.native(&[program, "--list"]).succeeds();
    assert!(!names.is_empty(), "no cases");

    let mut failures = String::new();
    for name in names.lines().filter(|name| name.contains(&wanted)) {
        let Outcome { status, stdout, stderr } = command(site, &[program, name]).outcome();
        if status == 0 && stdout.ends_with(&format!("skipped {name}\n")) {
            cannot_run(&format!("{name}: {}", stderr.trim()));
        } else if status != 0 || !stdout.ends_with(&format!("ok {name}\n")) {
            write!(failures, "\n{name} (status {status})\n{stderr}").unwrap();
        }
    }
    assert!(failures.is_empty(), "{failures}");
}
