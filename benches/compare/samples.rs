//! What the runs of one cell measured, and the statistics of that.

use std::io;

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
pub struct Samples<T = Sample> {
    pub taken: Vec<T>,
    pub failures: Vec<io::Error>,
}

impl<T> Samples<T> {
    pub fn new() -> Self {
        Self { taken: Vec::new(), failures: Vec::new() }
    }

    pub fn add(&mut self, sample: io::Result<T>) {
        match sample {
            Ok(sample) => self.taken.push(sample),
            Err(error) => self.failures.push(error),
        }
    }

    pub fn runs(&self) -> usize {
        self.taken.len() + self.failures.len()
    }

    pub fn has_hung(&self) -> bool {
        self.failures.iter().any(|error| error.kind() == io::ErrorKind::TimedOut)
    }

    /// The value that `share` of the others lie below.
    pub fn quantile(&self, share: f64, of: impl Fn(&T) -> Option<f64>) -> Option<f64> {
        let mut values: Vec<_> = self.taken.iter().filter_map(of).collect();
        values.sort_by(f64::total_cmp);
        let place = values.len().checked_sub(1)? as f64 * share;
        let (below, above) = (values[place as usize], values[place.ceil() as usize]);
        Some(below + (above - below) * place.fract())
    }
}

impl Samples {
    pub fn median(&self) -> Option<Sample> {
        let value = self.quantile(0.5, |it| Some(it.value))?;
        Some(Sample { value, cpu: self.quantile(0.5, |it| it.cpu) })
    }

    pub fn ratio_to(&self, other: &Self) -> Option<Sample> {
        let (own, other) = (self.median()?, other.median()?);
        let cpu = own.cpu.zip(other.cpu).map(|(own, other)| own / other);
        Some(Sample { value: own.value / other.value, cpu })
    }

    /// Half the interquartile range, as a share of the median.
    pub fn spread(&self) -> Option<f64> {
        let [low, median, high] =
            [0.25, 0.5, 0.75].map(|at| self.quantile(at, |it| Some(it.value)));
        Some((high? - low?) / 2.0 / median?)
    }
}
