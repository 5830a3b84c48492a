//! Compares Ravelin's platforms with native Linux, and with gVisor if given its `runsc`.
//!
//! ```text
//! cargo bench --bench compare [-- --runsc PATH] [FILTER]...
//! ```
//!
//! The targets take turns within each round, so that a change in the machine's load hits all of
//! them alike. Only the ratios carry over to another machine.

mod container;
mod report;
mod target;
mod throughput;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{fs, io};

use clap::Parser;

use report::{Samples, Table};
use target::Target;

/// The host file that the file rows use, relative to the scratch folder.
const DEEP_FILE: &str = "a/b/c/d/file";

/// The names that `syscalls.c` knows, and what each times.
const SYSCALL_ROWS: [(&str, &str); 10] = [
    ("read", "Read 1 byte of /dev/zero"),
    ("pread", "pread 4 KiB of a host file"),
    ("stat", "stat a host file five levels deep"),
    ("open", "open and close it"),
    ("pipe", "Pipe ping-pong between processes"),
    ("tcp", "Loopback TCP ping-pong"),
    ("mmap", "Map, touch and unmap 256 KiB"),
    ("thread", "Create and join a thread"),
    ("fork", "Fork and wait"),
    ("exec", "Fork, exec true and wait"),
];

/// Start-up is one short event, so it takes more rounds to find its median.
const STARTS_PER_ROUND: usize = 5;

#[derive(Parser)]
#[command(about = "Compares Ravelin with native Linux and gVisor")]
struct Options {
    /// Also measure this gVisor binary
    #[arg(long, value_name = "PATH")]
    runsc: Option<PathBuf>,
    /// How often each target runs each row
    #[arg(long, default_value_t = 5)]
    rounds: usize,
    /// Run only these rows: read, pread, stat, open, pipe, tcp, mmap, thread, fork, exec,
    /// iperf3, start, container
    filters: Vec<String>,
    /// Passed by `cargo bench`, but not by `cargo test`
    #[arg(long, hide = true)]
    bench: bool,
}

impl Options {
    fn wants(&self, row: &str) -> bool {
        self.filters.is_empty() || self.filters.iter().any(|filter| filter == row)
    }

    /// The baseline, and then the sandboxes.
    fn targets(&self, baseline: Target) -> io::Result<Vec<Target>> {
        let mut targets = vec![baseline, Target::Ravelin("seccomp"), Target::Ravelin("ptrace")];
        if let Some(path) = &self.runsc {
            targets.push(Target::Runsc(path.canonicalize().map_err(about(path.display()))?));
        }
        Ok(targets)
    }
}

fn main() -> ExitCode {
    let options = Options::parse();
    if !options.bench {
        return ExitCode::SUCCESS;
    }
    match compare(&options) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("compare: {error}");
            ExitCode::FAILURE
        }
    }
}

fn compare(options: &Options) -> io::Result<()> {
    let is_row = |name: &str| {
        ["iperf3", "start", "container"].contains(&name)
            || SYSCALL_ROWS.iter().any(|row| row.0 == name)
    };
    if let Some(name) = options.filters.iter().find(|name| !is_row(name)) {
        return Err(io::Error::other(format!("no row is named {name}; --help lists them")));
    }
    let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let folder = scratch.path();
    prepare(folder)?;

    let targets = options.targets(Target::Native)?;
    let mut table = Table::new("Syscalls, µs", &targets);
    for (name, title) in SYSCALL_ROWS.into_iter().filter(|(name, _)| options.wants(name)) {
        table.row(
            title,
            &alternate(&targets, options.rounds, |target| {
                let printed = target.run(folder, &["./syscalls", name])?.output;
                printed.trim().parse().map_err(|_| io::Error::other(format!("printed {printed:?}")))
            }),
        );
    }
    table.finish();

    if options.wants("iperf3") {
        // gVisor cannot publish a port by itself.
        let targets = &targets[..targets.len() - usize::from(options.runsc.is_some())];
        let mut table = Table::new("Throughput, Gbit/s", targets);
        for (title, reverse) in [("iperf3 through --publish, in", false), ("The same, out", true)] {
            let measure = |target: &Target| throughput::measure(target, folder, reverse);
            table.row(title, &alternate(targets, options.rounds, measure));
        }
        table.finish();
    }

    if options.wants("start") {
        let targets = options.targets(Target::Bwrap)?;
        let samples = alternate(&targets, options.rounds * STARTS_PER_ROUND, |target| {
            Ok(target.run(folder, &["true"])?.elapsed.as_secs_f64() * 1e3)
        });
        let mut table = Table::new("Start-up, ms", &targets);
        table.row("Run true, start to exit", &samples);
        table.finish();
    }

    if options.wants("container") {
        let targets = options.targets(Target::Runc)?;
        container::prepare(folder)?;
        let rounds = options.rounds * STARTS_PER_ROUND;
        let samples = alternate(&targets, rounds, |target| container::measure(target, folder));
        let mut table = Table::new("An OCI container, ms", &targets);
        table.row("`run` of true, start to exit", &samples);
        table.finish();
    }
    Ok(())
}

/// Fills the scratch folder, which every target sees as its working folder.
fn prepare(folder: &Path) -> io::Result<()> {
    let file = folder.join(DEEP_FILE);
    fs::create_dir_all(file.parent().unwrap_or(folder))?;
    fs::write(file, [1; 4096])?;
    let status = Command::new("cc")
        .args(["-O2", "-Wall", "-pthread", &format!("-DDEEP_FILE=\"{DEEP_FILE}\""), "-o"])
        .arg(folder.join("syscalls"))
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/compare/syscalls.c"))
        .status()
        .map_err(about("cc"))?;
    if status.success() { Ok(()) } else { Err(io::Error::other("cc cannot build syscalls.c")) }
}

/// Measures each target in turn, `rounds` times.
fn alternate(
    targets: &[Target],
    rounds: usize,
    measure: impl Fn(&Target) -> io::Result<f64>,
) -> Vec<Samples> {
    let mut all: Vec<_> = targets.iter().map(|_| Samples::default()).collect();
    for _ in 0..rounds {
        for (target, samples) in targets.iter().zip(&mut all) {
            samples.add(measure(target));
        }
    }
    all
}

/// Names the thing that an error is about.
fn about(thing: impl std::fmt::Display) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::other(format!("{thing}: {error}"))
}
