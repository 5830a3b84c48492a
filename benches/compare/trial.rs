//! Measures one table. The targets take turns within each round, so that a change in the machine's
//! load hits all of them alike.

use std::io;

use crate::bench::Bench;
use crate::counters::Counters;
use crate::load::Load;
use crate::report::Table;
use crate::rows::{self, Group, Method, Row};
use crate::samples::Samples;
use crate::target::Target;
use crate::{
    container, crowd, density, folder, images, interpreter, lasting, pod, pull, review, secret,
    serve, snapshots, throughput,
};

/// Start-up is one short event, so it takes more rounds to find its median.
const STARTS_PER_ROUND: usize = 10;

/// The conditions of one table.
pub struct Trial<'a> {
    pub bench: &'a Bench,
    pub targets: Vec<Target>,
    pub load: Load,
    pub rounds: usize,
}

impl Trial<'_> {
    /// Nothing, if the host does not allow the measurement.
    pub fn table(&self, group: &Group, rows: &[Row]) -> Option<Table> {
        if group.method == Method::Counts {
            return self.count(group, rows);
        }
        let mut table = self.empty_table(group);
        rows.iter().for_each(|&row| self.add_row(&mut table, group.method, row));
        if group.method == Method::Snapshots {
            // Each row has a baseline of another kind, so they have no mean.
            return Some(table.finish_without_summary());
        }
        Some(table.finish(group.method != Method::Throughput))
    }

    fn empty_table(&self, group: &Group) -> Table {
        let (name, title) = self.load.suffixes();
        Table::new(group.name.to_owned() + name, group.title.to_owned() + &title, &self.targets)
    }

    fn count(&self, group: &Group, rows: &[Row]) -> Option<Table> {
        let explain = |error: &io::Error| {
            eprintln!("compare: no table of counts ({error}); run as root, with tracefs mounted");
        };
        let mut counters = Counters::open(&self.bench.meter).inspect_err(explain).ok()?;
        let mut table = self.empty_table(group);
        for (name, title) in rows {
            let count = |it: &_| counters.measure(self.bench.guest(it, &["./syscalls", name]));
            table.counts(title, &self.alternate(1, count));
        }
        Some(table.finish(false))
    }

    fn add_row(&self, table: &mut Table, method: Method, (name, title): Row) {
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
            Method::Folder(writes) => {
                self.alternate(1, |it| Ok(folder::measure(bench, it, writes, name)?.times(1e3)))
            }
            Method::Review => {
                self.alternate(1, |it| Ok(review::measure(bench, it, name, size)?.times(1e3)))
            }
            Method::Throughput => {
                self.alternate(1, |it| throughput::measure(bench, it, name == "out"))
            }
            Method::Secret => {
                let server = secret::Server::start(bench, size).map_err(|it| it.to_string());
                self.alternate(1, |it| {
                    let server = server.as_ref().map_err(|why| io::Error::other(why.as_str()))?;
                    Ok(server.measure(it, name)?.times(1e3))
                })
            }
            Method::Start => {
                self.alternate(STARTS_PER_ROUND, |it| milli(bench.guest(it, &["true"])))
            }
            Method::Container => {
                self.alternate(STARTS_PER_ROUND, |it| milli(container::command(it, bench.folder())))
            }
            Method::PodStart => {
                self.alternate(STARTS_PER_ROUND, |it| Ok(pod::start_time(bench, it)?.times(1e3)))
            }
            Method::PodMemory => self.alternate(1, |it| pod::memory(bench, it, size)),
            Method::Serve => {
                let server = serve::Server::start(bench, &self.targets, &[])
                    .map_err(|error| error.to_string());
                self.alternate(STARTS_PER_ROUND, |it| {
                    Ok(server
                        .as_ref()
                        .map_err(|why| io::Error::other(why.as_str()))?
                        .measure(bench, it)?
                        .times(1e3))
                })
            }
            Method::Interpreter => {
                let server = interpreter::start(bench, &self.targets).map_err(|it| it.to_string());
                self.alternate(1, |it| {
                    let server = server.as_ref().map_err(|why| io::Error::other(why.as_str()))?;
                    Ok(interpreter::measure(bench, server, it)?.times(1e3))
                })
            }
            Method::Images => {
                let loaded = images::load(bench, &self.targets[0]).map_err(|it| it.to_string());
                self.alternate(STARTS_PER_ROUND, |it| {
                    loaded.clone().map_err(io::Error::other)?;
                    Ok(images::measure(bench, it)?.times(1e3))
                })
            }
            Method::Pull => {
                let registry = pull::Registry::start(bench, name).map_err(|it| it.to_string());
                self.alternate(1, |it| {
                    let registry =
                        registry.as_ref().map_err(|why| io::Error::other(why.as_str()))?;
                    Ok(registry.measure(it)?.times(1e3))
                })
            }
            Method::Lasting => {
                let all =
                    lasting::Sandboxes::start(bench, &self.targets).map_err(|it| it.to_string());
                self.alternate(STARTS_PER_ROUND, |it| {
                    let all = all.as_ref().map_err(|why| io::Error::other(why.as_str()))?;
                    Ok(all.measure(it, name)?.times(1e3))
                })
            }
            Method::Snapshots => {
                let warm = snapshots::Warm::start(bench, &self.targets[1], size)
                    .map_err(|it| it.to_string());
                let warm = || warm.as_ref().map_err(|why| io::Error::other(why.as_str()));
                if name == "idle-fork" {
                    let each = warm().and_then(|it| Ok([Some(it.memory_of_a_fork()?)]));
                    return table.figures(
                        title,
                        ["PSS of each idle fork, MB"],
                        &[Ok([None]), each],
                    );
                }
                let per_round = if name == "forks" { 1 } else { STARTS_PER_ROUND };
                self.alternate(per_round, |it| Ok(warm()?.measure(it, name)?.times(1e3)))
            }
            Method::Memory => self.alternate(1, |it| density::memory(bench, it, size)),
            Method::Scale => {
                let sizes = [size / 10, size].map(|size| size.to_string());
                let at = |size| self.alternate(1, |it| micro(it, &["./scale", name, size]));
                return table.growth(title, &at(&sizes[0]), &at(&sizes[1]));
            }
            Method::Counts => unreachable!("the rows share their counters"),
            Method::Crowd => {
                let figures = crowd::measure(bench, &self.targets, size);
                return table.figures(title, density::FIGURES, &[figures]);
            }
            Method::Density => {
                let all = self.targets.iter().map(|it| density::measure(bench, it, size));
                return table.figures(title, density::FIGURES, &all.collect::<Vec<_>>());
            }
        };
        table.row(title, &samples);
    }

    /// Measures each target in turn, `per_round` times in each round.
    fn alternate<T>(
        &self,
        per_round: usize,
        mut measure: impl FnMut(&Target) -> io::Result<T>,
    ) -> Vec<Samples<T>> {
        let mut all: Vec<_> = self.targets.iter().map(|_| Samples::new()).collect();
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
