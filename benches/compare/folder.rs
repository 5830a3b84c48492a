//! Jobs that write to a host folder, which is a new copy of one small project for each run.

use std::fs::File;
use std::io;
use std::process::Command;

use rustix::fs::syncfs;

use crate::bench::Bench;
use crate::run::Run;
use crate::samples::Sample;
use crate::target::{Target, Writes};

/// What `guest/prepare.sh` calls the project, and the folder that it puts it in.
pub const PROJECT: &str = "project";

/// Seconds for the job that `guest/folder.sh` has for `row`.
pub fn measure(bench: &Bench, target: &Target, writes: Writes, row: &str) -> io::Result<Sample> {
    let parent = tempfile::tempdir_in(bench.folder())?;
    let folder = parent.path().join(PROJECT);
    let mut copy = Command::new("cp");
    copy.arg("-r").arg(bench.folder().join(PROJECT)).arg(&folder);
    Run::start(copy)?.finish()?;
    // Otherwise the job would pay for writing back the copy, and the run before it.
    syncfs(File::open(&folder)?)?;

    let sample =
        bench.ask(vec![target.command_with(writes, &folder, &[], &["./folder.sh", row])])?;

    let should_reach_host = writes == Writes::Through || matches!(target, Target::Native);
    match (folder.join("finished").exists(), should_reach_host) {
        (true, false) => Err(io::Error::other("its writes reached the host")),
        (false, true) => Err(io::Error::other("its writes did not reach the host")),
        _ => Ok(sample),
    }
}
