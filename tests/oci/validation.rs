//! The validation programs of opencontainers/runtime-tools, held to `validation.txt`.
//!
//! `RAVELIN_VALIDATION` names a folder with each program as `NAME.t`, and beside them the
//! `runtimetest` and `rootfs-amd64.tar.gz` that they look for.

use std::{env, fs};

use crate::harness::{Outcome, Platform, Run, Site, User, cannot_run};
use crate::node::{Layout, Node};

/// How many of a program's checks failed. Ending badly counts as one.
fn misses(Outcome { status, stdout, .. }: &Outcome) -> usize {
    let count = |start| stdout.lines().filter(|line| line.starts_with(start)).count();
    // The programs for hooks list no checks, and only speak up if something is wrong.
    let complains = count("ok") + count("not ok") == 0 && stdout.contains("\"error\":");
    count("not ok") + usize::from(*status != 0 || complains)
}

#[test]
#[ignore = "it needs a folder of built programs in RAVELIN_VALIDATION"]
fn only_the_listed_checks_of_runtime_tools_fail() {
    let Ok(folder) = env::var("RAVELIN_VALIDATION") else {
        return cannot_run("RAVELIN_VALIDATION is not set");
    };
    let Some(site) = Site::new(Platform::Seccomp, User::Root) else { return };
    let (node, folder) = (Node::new(&site, Layout::Host), fs::canonicalize(folder).unwrap());
    let mut surprises = Vec::new();
    for line in
        include_str!("validation.txt").lines().filter(|it| it.starts_with(char::is_lowercase))
    {
        let mut words = line.split_whitespace();
        let name = words.next().unwrap();
        let count = words.next();
        assert!(count.is_none() || words.next().is_some(), "{name} has no cause");
        let expected = count.unwrap_or("0");
        let mut program = node.command(&[&format!("./{name}.t")]);
        program.current_dir(&folder).env("RUNTIME", &site.binary).env("TMPDIR", "/run");
        let outcome = program.outcome();
        if !expected.split('|').any(|it| it.parse() == Ok(misses(&outcome))) {
            println!("--- {name}\n{}{}", outcome.stdout, outcome.stderr);
            surprises.push(format!("{name}: {} for {expected}", misses(&outcome)));
        }
    }
    assert!(surprises.is_empty(), "{surprises:#?}");
}
