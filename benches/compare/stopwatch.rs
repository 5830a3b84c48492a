//! The benchmark's side of `guest/stopwatch.h`: guests that start work together and time themselves.

use std::io;
use std::process::Command;

use crate::run::Run;

/// The guests wait before and after their work, so that meters can be read around the work alone.
pub struct Guests(Vec<Run>);

/// Sums over all the guests.
#[derive(Default)]
pub struct Work {
    pub seconds: f64,
    pub units: f64,
}

impl Guests {
    /// Returns when all are ready to work.
    pub fn start(commands: Vec<Command>) -> io::Result<Self> {
        let mut runs: Vec<_> = commands.into_iter().map(Run::start).collect::<Result<_, _>>()?;
        runs.iter_mut().try_for_each(|run| run.hear().map(drop))?;
        Ok(Self(runs))
    }

    pub fn work(&mut self) -> io::Result<Work> {
        self.0.iter_mut().try_for_each(|run| run.tell(""))?;
        let mut work = Work::default();
        for run in &mut self.0 {
            let line = run.hear()?;
            let numbers: Result<Vec<f64>, _> = line.split(' ').map(str::parse).collect();
            let Ok(&[seconds, units]) = numbers.as_deref() else {
                return Err(io::Error::other(format!("printed {line:?}")));
            };
            work.seconds += seconds;
            work.units += units;
        }
        Ok(work)
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.0.iter_mut().try_for_each(|run| run.tell("").and_then(|()| run.finish()))
    }
}
