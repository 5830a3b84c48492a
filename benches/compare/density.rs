//! Many sandboxes at once, each of which runs `cat` and has shown that it answers.

use std::time::{Duration, Instant};
use std::{fs, io, thread};

use crate::bench::Bench;
use crate::run::Run;
use crate::samples::Sample;
use crate::target::Target;

/// What [`measure`] gives, in its order.
pub const FIGURES: [&str; 4] = [
    "ms to start each",
    "ms for each to answer",
    "PSS of each, MB",
    "CPU of each when idle, µs a second",
];

pub const SETTLE: Duration = Duration::from_millis(500);
const WATCH: Duration = Duration::from_secs(3);

/// Megabytes for each of `count` sandboxes.
pub fn memory(bench: &Bench, target: &Target, count: usize) -> io::Result<Sample> {
    let all = start(bench, target, count)?;
    thread::sleep(SETTLE);
    Ok(megabytes_each(&all)?.into())
}

pub fn measure(bench: &Bench, target: &Target, count: usize) -> io::Result<[Option<f64>; 4]> {
    Ok(figures(bench, || start(bench, target, count), echo, megabytes_each)?.1)
}

/// Gives the sandboxes that `start` has made, and their [`FIGURES`].
pub fn figures<T>(
    bench: &Bench,
    start: impl FnOnce() -> io::Result<Vec<T>>,
    echo: impl FnMut(&mut T) -> io::Result<()>,
    megabytes_each: impl FnOnce(&[T]) -> io::Result<f64>,
) -> io::Result<(Vec<T>, [Option<f64>; 4])> {
    let began = Instant::now();
    let mut all = start()?;
    let count = all.len() as f64;
    let milliseconds_each = |since: Instant| since.elapsed().as_secs_f64() * 1e3 / count;
    let starting = milliseconds_each(began);

    thread::sleep(WATCH);
    let used = bench.meter.read();
    thread::sleep(WATCH);
    let idling = bench.meter.since(used).map(|it| it * 1e6 / WATCH.as_secs_f64() / count);

    let began = Instant::now();
    all.iter_mut().try_for_each(echo)?;
    let answering = milliseconds_each(began);
    let megabytes = megabytes_each(&all)?;
    Ok((all, [Some(starting), Some(answering), Some(megabytes), idling]))
}

fn start(bench: &Bench, target: &Target, count: usize) -> io::Result<Vec<Run>> {
    let start = |_| {
        let mut run = Run::start(bench.guest(target, &["cat"]))?;
        echo(&mut run).map(|()| run)
    };
    (0..count).map(start).collect()
}

fn echo(run: &mut Run) -> io::Result<()> {
    let word = run.pid().to_string();
    run.tell(&word)?;
    if run.hear()? == word { Ok(()) } else { Err(io::Error::other("a wrong answer")) }
}

fn megabytes_each(all: &[Run]) -> io::Result<f64> {
    Ok(all.iter().map(|run| tree_megabytes(run.pid())).sum::<io::Result<f64>>()? / all.len() as f64)
}

/// The proportional set size of a process.
pub fn megabytes(pid: impl std::fmt::Display) -> io::Result<f64> {
    let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup"))?;
    let kibibytes = rollup.lines().find_map(|line| line.strip_prefix("Pss:")?.strip_suffix("kB"));
    Ok(kibibytes.and_then(|it| it.trim().parse().ok()).unwrap_or(0.0) * 1024.0 / 1e6)
}

/// The same, with all of its descendants.
pub fn tree_megabytes(pid: u32) -> io::Result<f64> {
    let mut total = megabytes(pid)?;
    for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
        let children = fs::read_to_string(thread?.path().join("children"))?;
        for child in children.split_whitespace().flat_map(str::parse) {
            total += tree_megabytes(child)?;
        }
    }
    Ok(total)
}
