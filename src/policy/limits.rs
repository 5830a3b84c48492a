//! The options of `ravelin do` that limit a sandbox.

use std::time::Duration;

use clap::Args;
use ravelin_abi::fs::MountFlags;

use crate::cli::quantity;
use crate::spec::{FileSystem, Limits, Mount, Source};

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Limits")]
pub struct LimitOptions {
    /// The most memory, such as 512M; beyond it the largest process is killed
    #[arg(long, value_name = "SIZE", value_parser = memory, allow_hyphen_values = true)]
    pub memory: Option<u64>,

    /// The most processes and threads
    #[arg(long, value_name = "N", value_parser = pids, allow_hyphen_values = true)]
    pub pids: Option<u64>,

    /// The most that the sandbox's own files hold, such as 1G; --rw does not count
    #[arg(long, value_name = "SIZE", value_parser = disk, allow_hyphen_values = true)]
    pub disk: Option<u64>,

    /// The most processor time, in processors, such as 1.5
    #[arg(long, value_name = "N", value_parser = cpus, allow_hyphen_values = true)]
    pub cpus: Option<f64>,

    /// Kill the sandbox after this long, such as 30s, and exit with 124
    #[arg(long, value_name = "TIME", value_parser = timeout, allow_hyphen_values = true)]
    pub timeout: Option<Duration>,
}

impl LimitOptions {
    pub fn over(self, base: Self) -> Self {
        Self {
            memory: self.memory.or(base.memory),
            pids: self.pids.or(base.pids),
            disk: self.disk.or(base.disk),
            cpus: self.cpus.or(base.cpus),
            timeout: self.timeout.or(base.timeout),
        }
    }
}

impl From<LimitOptions> for Limits {
    fn from(LimitOptions { memory, pids, disk, cpus, timeout }: LimitOptions) -> Self {
        Self { memory, pids, disk, cpus, timeout }
    }
}

/// Mounts `/sys/fs/cgroup`, where language runtimes look for their limits.
pub fn show_cgroup(mounts: &mut Vec<Mount>) {
    let Some(sys) = mounts.iter().position(|it| matches!(it.source, Source::Sys)) else { return };
    let group = FileSystem {
        kind: "cgroup2".into(),
        source: "cgroup2".into(),
        flags: MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC,
        options: Vec::new(),
        copies_up: false,
    };
    mounts.insert(sys + 1, Mount::new("/sys/fs/cgroup", Source::FileSystem(group)));
}

pub fn memory(text: &str) -> Result<u64, String> {
    size_from(Limits::LEAST_MEMORY, text)
}

pub fn disk(text: &str) -> Result<u64, String> {
    size_from(Limits::LEAST_DISK, text)
}

fn size_from(least: u64, text: &str) -> Result<u64, String> {
    match quantity::size(text)? {
        bytes if bytes >= least => Ok(bytes),
        _ => Err(format!("a sandbox needs at least {}", quantity::show_size(least))),
    }
}

pub fn pids(text: &str) -> Result<u64, String> {
    let count = text.parse().ok().filter(|count| Limits::PIDS.contains(count));
    count.ok_or(format!("expected a whole number from 1 to {}", Limits::PIDS.end()))
}

pub fn cpus(text: &str) -> Result<f64, String> {
    match quantity::split(text) {
        Some((cpus, "")) if Limits::CPUS.contains(&cpus) => Ok(cpus),
        _ => Err(format!(
            "expected a number from {} to {}",
            Limits::CPUS.start(),
            Limits::CPUS.end()
        )),
    }
}

/// A bare number is of seconds, as for timeout(1).
pub fn timeout(text: &str) -> Result<Duration, &'static str> {
    match quantity::split(text) {
        Some((_, "")) => quantity::time(&format!("{text}s")),
        _ => quantity::time(text),
    }
}
