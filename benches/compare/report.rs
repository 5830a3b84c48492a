//! Measurements as Markdown tables, which are printed a row at a time.

use std::io;

use crate::target::Target;

#[derive(Clone, Copy)]
pub struct Sample {
    pub value: f64,
    /// The processor time that went with a value that is a time, in the same unit.
    pub cpu: Option<f64>,
}

impl Sample {
    pub fn times(self, factor: f64) -> Self {
        Self { value: self.value * factor, cpu: self.cpu.map(|cpu| cpu * factor) }
    }
}

impl From<f64> for Sample {
    fn from(value: f64) -> Self {
        Self { value, cpu: None }
    }
}

/// What one target measured for one row.
#[derive(Default)]
pub struct Samples {
    taken: Vec<Sample>,
    failures: Vec<io::Error>,
}

impl Samples {
    pub fn add(&mut self, sample: io::Result<Sample>) {
        match sample {
            Ok(sample) => self.taken.push(sample),
            Err(error) => self.failures.push(error),
        }
    }

    pub fn has_hung(&self) -> bool {
        self.failures.iter().any(|error| error.kind() == io::ErrorKind::TimedOut)
    }

    /// The value that `share` of the others lie below.
    fn quantile(&self, share: f64, of: impl Fn(&Sample) -> Option<f64>) -> Option<f64> {
        let mut values: Vec<_> = self.taken.iter().filter_map(of).collect();
        values.sort_by(f64::total_cmp);
        let place = values.len().checked_sub(1)? as f64 * share;
        let (below, above) = (values[place as usize], values[place.ceil() as usize]);
        Some(below + (above - below) * place.fract())
    }

    fn median(&self) -> Option<Sample> {
        let value = self.quantile(0.5, |it| Some(it.value))?;
        Some(Sample { value, cpu: self.quantile(0.5, |it| it.cpu) })
    }

    fn ratio_to(&self, other: &Self) -> Option<Sample> {
        let (own, other) = (self.median()?, other.median()?);
        let cpu = own.cpu.zip(other.cpu).map(|(own, other)| own / other);
        Some(Sample { value: own.value / other.value, cpu })
    }

    /// The median, and half the interquartile range as a share of it.
    fn summary(&self) -> Option<String> {
        let [low, median, high] =
            [0.25, 0.5, 0.75].map(|at| self.quantile(at, |it| Some(it.value)));
        let spread = (high? - low?) / 2.0 / median?;
        Some(format!("{} ±{:.0}%", three_digits(median?), spread * 100.0))
    }
}

/// A table whose first target is the baseline of the ratios.
pub struct Table {
    /// Marks its place in a page.
    pub name: String,
    pub title: String,
    pub columns: Vec<String>,
    /// Each row's title, and each target's ratio.
    pub ratios: Vec<(&'static str, Vec<Option<Sample>>)>,
    pub markdown: String,
    notes: Vec<String>,
}

impl Table {
    pub fn new(name: String, title: String, targets: &[Target]) -> Self {
        let columns: Vec<_> = targets.iter().map(|target| target.name().to_owned()).collect();
        let (ratios, markdown, notes) = Default::default();
        let mut table =
            Self { name, title: title.clone(), columns: columns.clone(), ratios, markdown, notes };
        table.line(&title, columns);
        table.line("---", targets.iter().map(|_| "---:".into()));
        table
    }

    pub fn row(&mut self, title: &'static str, all: &[Samples]) {
        let ratios: Vec<_> = all.iter().map(|samples| samples.ratio_to(&all[0])).collect();
        let cells = all.iter().zip(&ratios).enumerate().map(|(column, (samples, ratio))| {
            let aside = match column {
                0 => samples.median().and_then(|it| Some(format!("CPU {}", three_digits(it.cpu?)))),
                _ => ratio.map(show_ratio),
            };
            let summary = samples.summary().unwrap_or_else(|| "failed".into());
            summary + &aside.map(|aside| format!(" ({aside})")).unwrap_or_default()
        });
        self.line(title, cells);
        self.note_failures(title, all);
        self.ratios.push((title, ratios));
    }

    /// A row whose ratios are those of each target to itself at a smaller size.
    pub fn growth(&mut self, title: &str, small: &[Samples], large: &[Samples]) {
        let cells = small.iter().zip(large).map(|(small, large)| {
            let (growth, from) = (large.ratio_to(small)?.value, small.median()?.value);
            Some(format!(
                "{} → {} ({}x)",
                three_digits(from),
                large.summary()?,
                three_digits(growth)
            ))
        });
        self.line(title, cells.map(|cell| cell.unwrap_or_else(|| "failed".into())));
        self.note_failures(title, small);
        self.note_failures(title, large);
    }

    /// Rows of bare figures, which each target has measured once.
    pub fn figures<const N: usize>(
        &mut self,
        title: &str,
        names: [&str; N],
        all: &[io::Result<[Option<f64>; N]>],
    ) {
        for (index, name) in names.into_iter().enumerate() {
            let cells = all.iter().map(|figures| match figures {
                Ok(figures) => figures[index].map(three_digits).unwrap_or_default(),
                Err(error) => format!("failed ({error})"),
            });
            self.line(&format!("{title}: {name}"), cells);
        }
    }

    /// The geometric mean of each target's ratios, unless one of its rows has none.
    pub fn means(&self) -> Vec<Option<Sample>> {
        let mean = |column: usize, of: fn(Sample) -> Option<f64>| {
            let logs = self.ratios.iter().map(|(_, row)| row[column].and_then(of).map(f64::ln));
            Some((logs.sum::<Option<f64>>()? / self.ratios.len() as f64).exp())
        };
        let both = |column| {
            let value = mean(column, |it| Some(it.value))?;
            Some(Sample { value, cpu: mean(column, |it| it.cpu) })
        };
        (0..self.columns.len()).map(both).collect()
    }

    pub fn finish(mut self) -> Self {
        if self.ratios.len() > 1 {
            let cells =
                self.means().into_iter().map(|it| it.map_or("incomplete".into(), show_ratio));
            self.line("**Geometric mean of the ratios**", cells);
        }
        if !self.notes.is_empty() {
            self.add(format!("\n{}", self.notes.concat()));
        }
        println!();
        self
    }

    fn note_failures(&mut self, title: &str, all: &[Samples]) {
        for (name, Samples { taken, failures }) in self.columns.iter().zip(all) {
            if let Some(error) = failures.first() {
                let (failed, runs) = (failures.len(), failures.len() + taken.len());
                self.notes
                    .push(format!("- {title}, {name}: {failed} of {runs} runs failed ({error})\n"));
            }
        }
    }

    fn line(&mut self, title: &str, cells: impl IntoIterator<Item = String>) {
        let cells: Vec<_> = cells.into_iter().collect();
        self.add(format!("| {title} | {} |\n", cells.join(" | ")));
    }

    fn add(&mut self, text: String) {
        print!("{text}");
        self.markdown += &text;
    }
}

fn show_ratio(Sample { value, cpu }: Sample) -> String {
    let cpu = cpu.map(|cpu| format!(", CPU {}x", three_digits(cpu)));
    format!("{}x{}", three_digits(value), cpu.unwrap_or_default())
}

pub fn three_digits(value: f64) -> String {
    let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
    format!("{value:.decimals$}")
}
