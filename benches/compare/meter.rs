//! The processor time of all that the benchmark starts.
//!
//! `getrusage` misses a process that dies with its pid namespace, as a sandbox's do. So the benchmark
//! moves into a cgroup of its own, which misses nothing and limits nothing.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io, process, thread};

use crate::about;

const TEARDOWN_TIMEOUT: Duration = Duration::from_secs(1);
const TEARDOWN_POLL: Duration = Duration::from_millis(2);

pub struct CpuMeter {
    /// Missing if the caller may not make one.
    cgroup: Option<PathBuf>,
}

impl CpuMeter {
    pub fn new() -> Self {
        let explain = |error: &io::Error| {
            eprintln!("compare: no CPU times ({error}); run as root or in a delegated cgroup");
        };
        Self { cgroup: enter_new_cgroup().inspect_err(explain).ok() }
    }

    pub fn cgroup(&self) -> Option<&Path> {
        self.cgroup.as_deref()
    }

    /// Seconds so far.
    pub fn read(&self) -> Option<f64> {
        let statistics = fs::read_to_string(self.cgroup()?.join("cpu.stat")).ok()?;
        let usage = statistics.lines().find_map(|line| line.strip_prefix("usage_usec "))?;
        Some(usage.parse::<f64>().ok()? / 1e6)
    }

    /// Seconds since an earlier reading.
    pub fn since(&self, before: Option<f64>) -> Option<f64> {
        Some(self.read()? - before?)
    }

    /// The ids of the processes that are being counted.
    pub fn processes(&self) -> BTreeSet<u32> {
        let list = self.cgroup().and_then(|it| fs::read_to_string(it.join("cgroup.procs")).ok());
        list.unwrap_or_default().lines().flat_map(str::parse).collect()
    }

    /// Waits until only `earlier` processes are left. A sandbox's teardown may outlast its command,
    /// and would otherwise be charged to the next target.
    pub fn await_all_but(&self, earlier: &BTreeSet<u32>) {
        let deadline = Instant::now() + TEARDOWN_TIMEOUT;
        while !self.processes().is_subset(earlier) && Instant::now() < deadline {
            thread::sleep(TEARDOWN_POLL);
        }
    }

    /// Stops counting a process.
    pub fn exempt(&self, pid: u32) -> io::Result<()> {
        self.cgroup().and_then(Path::parent).map_or(Ok(()), |parent| enter(parent, pid))
    }
}

impl Drop for CpuMeter {
    fn drop(&mut self) {
        if let Some(cgroup) = &self.cgroup {
            let _ = self.exempt(process::id()).and_then(|()| fs::remove_dir(cgroup));
        }
    }
}

fn enter_new_cgroup() -> io::Result<PathBuf> {
    let mut roots = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].map(Path::new).into_iter();
    let root = roots.find(|root| root.join("cgroup.controllers").exists());
    let memberships = fs::read_to_string("/proc/self/cgroup")?;
    let own = memberships.lines().find_map(|line| line.strip_prefix("0::/"));
    let (root, own) = root.zip(own).ok_or_else(|| io::Error::other("no cgroup v2"))?;
    let cgroup = root.join(own).join(format!("compare-{}", process::id()));
    fs::create_dir(&cgroup).map_err(about(cgroup.display()))?;
    enter(&cgroup, process::id()).map(|()| cgroup)
}

fn enter(cgroup: &Path, pid: u32) -> io::Result<()> {
    fs::write(cgroup.join("cgroup.procs"), pid.to_string()).map_err(about(cgroup.display()))
}
