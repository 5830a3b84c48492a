//! Measures stubs for the Sentry, which has no host `/proc`.
//!
//! The Sentry names a stub by its id in the Sentry's pid namespace. The launcher answers only for
//! children of the Sentry, so a question tells nothing about any other process.

use std::collections::HashMap;
use std::fs;
use std::sync::{Mutex, PoisonError};

use ravelin_platform::{HostPid, Meter, Resident};

use super::channel::Channel;

const MAX_KNOWN: usize = 1 << 16;

/// Resident bytes: all, and those that are shared.
type Reading = Option<(u64, u64)>;

/// The launcher's end.
pub type Questions = Channel<Reading, i32>;

/// The Sentry's end.
pub struct RemoteMeter(Mutex<Channel<i32, Reading>>);

impl RemoteMeter {
    pub fn new(launcher: Channel<i32, Reading>) -> Self {
        Self(Mutex::new(launcher))
    }
}

impl Meter for RemoteMeter {
    fn resident(&self, process: HostPid) -> Option<Resident> {
        let launcher = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        launcher.write(&process.0);
        launcher.receive()?.map(|(total, shared)| Resident { total, shared })
    }
}

/// The Sentry's children.
pub struct Census {
    sentry: i32,
    /// The launcher's id for each, by the Sentry's. Ids are reused, so this is only a hint.
    known: HashMap<i32, i32>,
}

struct Status {
    inner_pid: i32,
    reading: Reading,
}

impl Census {
    pub fn new(sentry: i32) -> Self {
        Self { sentry, known: HashMap::new() }
    }

    pub fn measure(&mut self, stub: i32) -> Reading {
        let hint = self.known.get(&stub).and_then(|&pid| self.status(pid));
        if let Some(status) = hint.filter(|status| status.inner_pid == stub) {
            return status.reading;
        }
        if self.known.len() > MAX_KNOWN {
            self.known.clear();
        }
        // The newest child is the likeliest.
        for pid in self.candidates().into_iter().rev() {
            let Some(status) = self.status(pid) else { continue };
            self.known.insert(status.inner_pid, pid);
            if status.inner_pid == stub {
                return status.reading;
            }
        }
        None
    }

    /// The Sentry's children, or all processes on a host that does not list children.
    fn candidates(&self) -> Vec<i32> {
        let folder = |path: String| fs::read_dir(path).into_iter().flatten().flatten();
        let threads = folder(format!("/proc/{}/task", self.sentry));
        let lists = threads.filter_map(|it| fs::read_to_string(it.path().join("children")).ok());
        match lists.reduce(|all, list| all + &list) {
            Some(list) => list.split_whitespace().filter_map(|pid| pid.parse().ok()).collect(),
            None => {
                let entries = folder("/proc".into());
                entries.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect()
            }
        }
    }

    /// Gives nothing unless `pid` is a child of the Sentry.
    fn status(&self, pid: i32) -> Option<Status> {
        let text = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let last_number = |label: &str| {
            let line = text.lines().find_map(|line| line.strip_prefix(label))?;
            line.split_whitespace().rev().find_map(|word| word.parse::<u64>().ok())
        };
        if last_number("PPid:")? != self.sentry as u64 {
            return None;
        }
        let bytes = |label| last_number(label).map(|kilobytes| kilobytes * 1024);
        let reading = bytes("VmRSS:").zip(bytes("RssAnon:"));
        Some(Status {
            inner_pid: last_number("NSpid:")? as i32,
            reading: reading.map(|(total, private)| (total, total.saturating_sub(private))),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::process::{self, Command, Stdio};

    use super::*;

    #[test]
    fn only_children_are_measured() {
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let mut census = Census::new(process::id() as i32);
        let (total, shared) = census.measure(child.id() as i32).unwrap();
        assert!(shared <= total);
        assert_eq!(census.measure(process::id() as i32), None);
        child.wait().unwrap();
        assert_eq!(census.measure(child.id() as i32), None);
    }
}
