//! The log of a sandbox or of a build. It is kept in memory, and is bounded.

use std::collections::VecDeque;
use std::fmt::Display;
use std::sync::{Mutex, MutexGuard};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use crate::sync::lock;

const MAX_MESSAGE: usize = 2048;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Debug,
    Info,
    Warn,
    Error,
}

#[derive(Clone, Serialize)]
pub struct Entry {
    pub timestamp: DateTime<Utc>,
    pub level: Level,
    pub message: String,
}

/// Which entries a full log keeps.
#[derive(Clone, Copy)]
pub enum Keep {
    /// For readers that page by position. Errors are still added.
    First(usize),
    Last(usize),
}

pub struct Log {
    keep: Keep,
    entries: Mutex<VecDeque<Entry>>,
}

impl Log {
    pub fn new(keep: Keep) -> Self {
        Self { keep, entries: Mutex::default() }
    }

    pub fn info(&self, message: impl Display) {
        self.add(Level::Info, message);
    }

    pub fn add(&self, mut level: Level, message: impl Display) {
        let mut message: String = message.to_string().chars().take(MAX_MESSAGE).collect();
        let mut entries = self.entries();
        match self.keep {
            Keep::Last(most) if entries.len() == most => _ = entries.pop_front(),
            Keep::First(most) if level != Level::Error && entries.len() > most => return,
            Keep::First(most) if level != Level::Error && entries.len() == most => {
                (level, message) = (Level::Warn, "the log is full, so the rest is left out".into());
            }
            _ => {}
        }
        entries.push_back(Entry { timestamp: Utc::now(), level, message });
    }

    /// Oldest first.
    pub fn entries(&self) -> MutexGuard<'_, VecDeque<Entry>> {
        lock(&self.entries)
    }
}

#[test]
fn a_full_log_keeps_its_first_entries_and_errors_or_else_its_last() {
    let kept = |keep| {
        let log = Log::new(keep);
        (0..5).for_each(|number| log.info(number));
        log.add(Level::Error, "failed");
        Vec::from_iter(log.entries().iter().map(|it| it.message[..1].to_owned())).concat()
    };
    assert_eq!([kept(Keep::First(2)), kept(Keep::Last(2))], ["01tf", "4f"]);
}
