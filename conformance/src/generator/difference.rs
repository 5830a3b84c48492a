//! Where two transcripts part, and whether `sequences/tolerated.toml` explains it.

use regex_lite::Regex;
use serde::{Deserialize, Deserializer};

use super::sequence::{Sequence, split};

/// The first call of a sequence that gives something else on a target. Later calls say nothing,
/// since the two kernels are no longer in the same state.
#[derive(Clone)]
pub struct Difference {
    /// It ends with that call, unless the sandbox ended.
    pub sequence: Sequence,
    /// What each call gave on Linux.
    expected: Vec<String>,
    actual: String,
}

impl Difference {
    pub fn between(sequence: &Sequence, linux: &str, target: &str) -> Option<Self> {
        let count = match linux.lines().zip(target.lines()).position(|(one, other)| one != other) {
            _ if target.starts_with("the sandbox") => sequence.calls.len(),
            index => sequence.calls.len().min(index? + 1),
        };
        Some(Self {
            sequence: Sequence::new(sequence.calls[..count].into()),
            expected: linux
                .lines()
                .chain(std::iter::repeat(""))
                .take(count)
                .map(String::from)
                .collect(),
            actual: target.lines().take(count).last().unwrap_or_default().into(),
        })
    }

    fn call(&self) -> &str {
        self.sequence.calls.last().map_or("", |call| call)
    }

    fn wanted(&self) -> &str {
        self.expected.last().map_or("", |result| result)
    }

    pub fn syscall(&self) -> &str {
        if self.actual.starts_with("the sandbox") { "crash" } else { split(self.call()).1 }
    }

    /// The same for differences that probably have the same cause.
    pub fn kind(&self) -> String {
        let [wanted, actual] = [self.wanted(), &self.actual].map(|result| {
            result.split(' ').next().filter(|it| it.starts_with('E')).unwrap_or("ok")
        });
        match self.syscall() {
            "crash" => "crash".into(),
            syscall => format!("{syscall}-{wanted}-{actual}"),
        }
    }

    pub fn summary(&self) -> String {
        format!("{} gives {}, not {}", self.call(), self.actual, self.wanted())
    }

    /// The calls, each with what it gives on Linux. `replay` takes this text.
    pub fn listing(&self) -> String {
        let lines = self.sequence.calls.iter().zip(&self.expected);
        lines.map(|(call, result)| format!("{call}  # {result}\n")).collect()
    }

    pub fn describe(&self, target: &str) -> String {
        format!("{}# On {target}, that gives: {}\n", self.listing(), self.actual)
    }
}

#[derive(Deserialize)]
pub struct Tolerances {
    difference: Vec<Tolerance>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tolerance {
    pub name: String,
    pub reason: String,
    when: Vec<Pattern>,
    after: Option<Pattern>,
}

impl Tolerances {
    pub fn new() -> Self {
        basic_toml::from_str(include_str!("../../sequences/tolerated.toml")).expect("it is valid")
    }

    pub fn explain(&self, difference: &Difference) -> Option<&Tolerance> {
        let ((_, name, args), listing) = (split(difference.call()), difference.listing());
        let line = format!("{name}{args} # {} / {}", difference.wanted(), difference.actual);
        self.difference.iter().filter(|_| difference.syscall() != "crash").find(|it| {
            it.when.iter().any(|pattern| pattern.0.is_match(&line))
                && it.after.as_ref().is_none_or(|pattern| pattern.0.is_match(&listing))
        })
    }
}

struct Pattern(Regex);

impl<'de> Deserialize<'de> for Pattern {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Regex::new(&String::deserialize(from)?).map(Self).map_err(serde::de::Error::custom)
    }
}
