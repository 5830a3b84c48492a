//! Compares Ravelin's platforms with native Linux, and with gVisor if given its `runsc`.
//!
//! ```text
//! cargo bench --bench compare -- --help
//! ```
//!
//! The targets take turns within each round, so that a change in the machine's load hits all of
//! them alike. Only the ratios carry over to another machine.

mod bench;
mod chart;
mod container;
mod density;
mod load;
mod meter;
mod options;
mod page;
mod report;
mod rows;
mod run;
mod serve;
mod target;
mod throughput;

use std::io;
use std::process::ExitCode;

use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use bench::Bench;
use load::Load;
use options::Options;
use report::{Sample, Samples, Table};
use rows::{GROUPS, Group, Method};
use target::Target;

/// Start-up is one short event, so it takes more rounds to find its median.
const STARTS_PER_ROUND: usize = 10;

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
    let bench = Bench::new(GROUPS.iter().flat_map(|it| options.rows(it)).map(|(name, _)| name))?;
    container::prepare(bench.folder(), &options.ravelin)?;
    let sandboxes = options.sandboxes(bench.folder())?;

    let mut tables = Vec::new();
    for &load in &options.loads {
        let _rivals = load.start_rivals(&bench.meter)?;
        for group in GROUPS.iter().filter(|group| group.loads.contains(&load)) {
            let (rows, rounds) = (options.rows(group), options.rounds.into());
            if !rows.is_empty() {
                let targets = columns(group.method, load, &sandboxes, options.names_platforms());
                tables.push(Trial { bench: &bench, targets, load, rounds }.table(group, &rows));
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
        Method::Container => Target::Runc,
        Method::Serve => return serve::columns(sandboxes),
        _ => Target::Native,
    };
    // gVisor cannot publish a port by itself, and 500 of it would need 10 GB.
    let suits_all = !matches!(method, Method::Throughput | Method::Density);
    // The slower platforms would take most of an hour over these.
    let is_long = load != Load::Idle || matches!(method, Method::Scale | Method::Density);
    let others = sandboxes.iter().filter(|target| match target {
        Target::Ravelin { platform, .. } => are_named || !is_long || *platform == "seccomp",
        _ => suits_all,
    });
    [baseline].into_iter().chain(others.cloned()).collect()
}

/// The conditions of one table.
struct Trial<'a> {
    bench: &'a Bench,
    targets: Vec<Target>,
    load: Load,
    rounds: usize,
}

impl Trial<'_> {
    fn table(&self, group: &Group, rows: &[(&'static str, &'static str)]) -> Table {
        let (name, title) = self.load.suffixes();
        let (name, title) = (group.name.to_owned() + name, group.title.to_owned() + &title);
        let mut table = Table::new(name, title, &self.targets);
        rows.iter().for_each(|&(name, title)| self.add_row(&mut table, group.method, name, title));
        table.finish()
    }

    fn add_row(&self, table: &mut Table, method: Method, name: &str, title: &'static str) {
        let (bench, size) = (self.bench, rows::size(title));
        let micro =
            |target: &_, args: &[_]| Ok(bench.ask(vec![bench.guest(target, args)])?.times(1e6));
        let milli = |command| Ok(bench.time(command)?.times(1e3));
        let samples = match method {
            Method::Syscalls => self.alternate(1, |it| micro(it, &["./syscalls", name])),
            Method::Work => self.alternate(1, |it| {
                let copies = (0..self.load.copies()).map(|_| bench.worker(it, name));
                Ok(bench.ask(copies.collect::<Result<_, _>>()?)?.times(1e3))
            }),
            Method::Throughput => {
                self.alternate(1, |it| throughput::measure(bench, it, name == "out"))
            }
            Method::Start => {
                self.alternate(STARTS_PER_ROUND, |it| milli(bench.guest(it, &["true"])))
            }
            Method::Container => {
                self.alternate(STARTS_PER_ROUND, |it| milli(container::command(it, bench.folder())))
            }
            Method::Serve => {
                let server = serve::Server::start(&self.targets).map_err(|error| error.to_string());
                self.alternate(STARTS_PER_ROUND, |it| {
                    Ok(server
                        .as_ref()
                        .map_err(|why| io::Error::other(why.as_str()))?
                        .measure(bench, it)?
                        .times(1e3))
                })
            }
            Method::Memory => self.alternate(1, |it| density::memory(bench, it, size)),
            Method::Scale => {
                let sizes = [size / 10, size].map(|size| size.to_string());
                let at = |size| self.alternate(1, |it| micro(it, &["./scale", name, size]));
                return table.growth(title, &at(&sizes[0]), &at(&sizes[1]));
            }
            Method::Density => {
                let all = self.targets.iter().map(|it| density::measure(bench, it, size));
                return table.figures(title, density::FIGURES, &all.collect::<Vec<_>>());
            }
        };
        table.row(title, &samples);
    }

    /// Measures each target in turn, `per_round` times in each round.
    fn alternate(
        &self,
        per_round: usize,
        measure: impl Fn(&Target) -> io::Result<Sample>,
    ) -> Vec<Samples> {
        let mut all: Vec<_> = self.targets.iter().map(|_| Samples::default()).collect();
        for _ in 0..self.rounds * per_round {
            for (target, samples) in self.targets.iter().zip(&mut all) {
                if !samples.has_hung() {
                    samples.add(measure(target));
                }
            }
        }
        all
    }
}

/// Names the thing that an error is about.
fn about(thing: impl std::fmt::Display) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::other(format!("{thing}: {error}"))
}
