//! Prints measurements as Markdown tables, a row at a time.

use std::io;

use crate::target::Target;

/// What one target measured for one row.
#[derive(Default)]
pub struct Samples {
    /// Sorted.
    values: Vec<f64>,
    failures: Vec<io::Error>,
}

impl Samples {
    pub fn add(&mut self, sample: io::Result<f64>) {
        match sample {
            Ok(value) => self.values.insert(self.values.partition_point(|&it| it < value), value),
            Err(error) => self.failures.push(error),
        }
    }

    /// The value that `share` of the others lie below.
    fn quantile(&self, share: f64) -> Option<f64> {
        let place = self.values.len().checked_sub(1)? as f64 * share;
        let (below, above) = (self.values[place as usize], self.values[place.ceil() as usize]);
        Some(below + (above - below) * place.fract())
    }

    fn median(&self) -> Option<f64> {
        self.quantile(0.5)
    }

    /// The median, and half the interquartile range as a share of it.
    fn summary(&self) -> Option<String> {
        let median = self.median()?;
        let spread = (self.quantile(0.75)? - self.quantile(0.25)?) / 2.0 / median;
        Some(format!("{} ±{:.0}%", three_digits(median), spread * 100.0))
    }
}

/// A table whose first target is the baseline of the ratios.
pub struct Table<'a> {
    title: &'a str,
    targets: &'a [Target],
    /// For each row, each target's ratio.
    ratios: Vec<Vec<Option<f64>>>,
    notes: Vec<String>,
}

impl<'a> Table<'a> {
    pub fn new(title: &'a str, targets: &'a [Target]) -> Self {
        Self { title, targets, ratios: Vec::new(), notes: Vec::new() }
    }

    pub fn row(&mut self, title: &str, all: &[Samples]) {
        if self.ratios.is_empty() {
            print_line(self.title, self.targets.iter().map(|target| target.name().into()));
            print_line("---", self.targets.iter().map(|_| "---:".into()));
        }
        let ratios: Vec<_> = all.iter().map(|it| Some(it.median()? / all[0].median()?)).collect();
        let cells = all.iter().zip(&ratios).enumerate().map(|(column, (samples, ratio))| {
            let summary = samples.summary().unwrap_or_else(|| "failed".into());
            match ratio {
                Some(ratio) if column > 0 => format!("{summary} ({}x)", three_digits(*ratio)),
                _ => summary,
            }
        });
        print_line(title, cells);
        self.ratios.push(ratios);
        for (target, Samples { values, failures }) in self.targets.iter().zip(all) {
            if let Some(error) = failures.first() {
                let (name, failed, runs) = (target.name(), failures.len(), values.len());
                let count = format!("{failed} of {} runs failed", failed + runs);
                self.notes.push(format!("{title}, {name}: {count} ({error})"));
            }
        }
    }

    pub fn finish(self) {
        if self.ratios.len() > 1 {
            let means = (0..self.targets.len()).map(|column| {
                let logs = self.ratios.iter().map(|row| row[column].map(f64::ln));
                let mean = logs.sum::<Option<f64>>().map(|sum| sum / self.ratios.len() as f64);
                mean.map_or("incomplete".into(), |mean| format!("{}x", three_digits(mean.exp())))
            });
            print_line("Geometric mean of the ratios", means);
        }
        if !self.ratios.is_empty() {
            println!("\nMedian ± half the interquartile range (ratio to the first column).");
            self.notes.iter().for_each(|note| println!("- {note}"));
            println!();
        }
    }
}

fn print_line(title: &str, cells: impl Iterator<Item = String>) {
    let cells: Vec<_> = cells.map(|cell| format!("{cell:>20}")).collect();
    println!("| {title:<34} | {} |", cells.join(" | "));
}

fn three_digits(value: f64) -> String {
    let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
    format!("{value:.decimals$}")
}
