//! Compares Ravelin's platforms with native Linux, and with gVisor if given its `runsc`.
//!
//! ```text
//! cargo bench --bench compare -- --help
//! ```
//!
//! Only the ratios carry over to another machine.

mod bench;
mod chart;
mod container;
mod counters;
mod crowd;
mod density;
mod folder;
mod images;
mod interpreter;
mod lasting;
mod load;
mod meter;
mod options;
mod page;
mod pod;
mod pull;
mod report;
mod review;
mod rows;
mod run;
mod samples;
mod secret;
mod serve;
mod snapshots;
mod stopwatch;
mod target;
mod throughput;
mod trial;

use std::io;
use std::process::ExitCode;

use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use bench::Bench;
use load::Load;
use options::Options;
use rows::{GROUPS, Method};
use target::Target;
use trial::Trial;

fn main() -> ExitCode {
    let mut options = Options::parse();
    if !options.bench {
        return ExitCode::SUCCESS;
    }
    match options.check().and_then(|()| compare(&options)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("compare: {error}");
            ExitCode::FAILURE
        }
    }
}

fn compare(options: &Options) -> io::Result<()> {
    // Each sandbox that is alive takes three.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let bench = Bench::new(options.inputs())?;
    container::prepare(bench.folder(), &options.ravelin)?;
    let sandboxes = options.sandboxes(bench.folder())?;

    let mut tables = Vec::new();
    for &load in &options.loads {
        let _rivals = load.start_rivals(&bench.meter)?;
        for group in GROUPS.iter().filter(|group| group.loads.contains(&load)) {
            let (rows, rounds) = (options.rows(group), options.rounds.into());
            if !rows.is_empty() {
                let targets = columns(group.method, load, &sandboxes, options.names_platforms());
                tables.extend(Trial { bench: &bench, targets, load, rounds }.table(group, &rows));
                // After each, so that a run that is cut short has not been in vain.
                options.update.iter().try_for_each(|page| page::update(page, &tables))?;
            }
        }
    }
    Ok(())
}

/// The baseline, and then those of `sandboxes` that `method` suits.
fn columns(method: Method, load: Load, sandboxes: &[Target], are_named: bool) -> Vec<Target> {
    let baseline = match method {
        Method::Start | Method::Memory | Method::Density => Target::Bwrap,
        Method::Container | Method::PodStart | Method::PodMemory => Target::Runc,
        Method::Serve => return one_platform(sandboxes, &serve::NAMES),
        Method::Crowd => return one_platform(sandboxes, &crowd::COLUMNS),
        Method::Interpreter => return one_platform(sandboxes, &interpreter::COLUMNS),
        Method::Images => return one_platform(sandboxes, &images::COLUMNS),
        Method::Pull => return one_platform(sandboxes, &pull::COLUMNS),
        Method::Secret => return one_platform(sandboxes, &secret::COLUMNS),
        Method::Lasting => return one_platform(sandboxes, &lasting::COLUMNS),
        Method::Snapshots => return one_platform(sandboxes, &snapshots::COLUMNS),
        _ => Target::Native,
    };
    // gVisor cannot publish a port by itself, 500 of it would need 10 GB, and it keeps no changes.
    let suits_all = !matches!(method, Method::Throughput | Method::Density | Method::Review);
    // The slower platforms would take most of an hour over these.
    let is_long =
        load != Load::Idle || matches!(method, Method::Scale | Method::Density | Method::Review);
    let others = sandboxes.iter().filter(|target| match target {
        Target::Ravelin { platform, .. } => are_named || !is_long || *platform == "seccomp",
        _ => suits_all,
    });
    [baseline].into_iter().chain(others.cloned()).collect()
}

/// The best platform under each of these names, for ways to use Ravelin that are compared with the first.
fn one_platform(sandboxes: &[Target], names: &[&str]) -> Vec<Target> {
    let ours = sandboxes.iter().filter_map(|target| match target {
        Target::Ravelin { program, platform, .. } => Some((program, *platform)),
        _ => None,
    });
    let Some((program, platform)) = ours.min_by_key(|&(_, platform)| platform != "seccomp") else {
        return Vec::new();
    };
    let column =
        |&name: &&str| Target::Ravelin { name: name.into(), program: program.clone(), platform };
    names.iter().map(column).collect()
}

/// Names the thing that an error is about.
fn about(thing: impl std::fmt::Display) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::other(format!("{thing}: {error}"))
}
