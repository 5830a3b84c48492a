//! The time and memory that processes have used. The host measures both, for each address space.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use ravelin_abi::Result;
use ravelin_abi::process::Rusage;
use ravelin_platform::{AddressSpace, CpuTime};

use super::{CurrentTask, Process};

/// Measuring memory takes a round trip to the launcher. That is spared when a program ends after
/// less time than this.
const WORTH_MEASURING: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub cpu: CpuTime,
    /// The most bytes that were found resident.
    pub peak_memory: u64,
}

impl Usage {
    pub(super) fn and(self, other: Self) -> Self {
        Self { cpu: self.cpu + other.cpu, peak_memory: self.peak_memory.max(other.peak_memory) }
    }
}

impl From<Usage> for Rusage {
    fn from(usage: Usage) -> Self {
        Self {
            user: usage.cpu.user.into(),
            system: usage.cpu.system.into(),
            max_rss_kib: (usage.peak_memory / 1024) as i64,
            ..Self::default()
        }
    }
}

#[derive(Default)]
pub(super) struct Account {
    /// What was used in earlier address spaces.
    settled: Usage,
    /// The present one, and the time that others had used in it before.
    open: Option<(Arc<dyn AddressSpace>, CpuTime)>,
    /// The time that was last reported. Neither part may ever shrink.
    reported: CpuTime,
    /// What the children that were waited for have used.
    pub children: Usage,
}

impl Account {
    fn cpu_time(&mut self) -> CpuTime {
        let open = self.open.as_ref().map(|(space, before)| space.cpu_time() - *before);
        self.reported =
            self.reported + (self.settled.cpu + open.unwrap_or_default() - self.reported);
        self.reported
    }
}

impl Process {
    pub fn cpu_time(&self) -> CpuTime {
        self.account.lock().cpu_time()
    }

    pub fn usage(&self) -> Usage {
        let space = self.account.lock().open.as_ref().map(|(space, _)| space.clone());
        let resident = space.map_or(0, |space| space.resident().total);
        let mut account = self.account.lock();
        account.settled.peak_memory = account.settled.peak_memory.max(resident);
        Usage { cpu: account.cpu_time(), ..account.settled }
    }

    pub fn children_usage(&self) -> Usage {
        self.account.lock().children
    }

    /// Measures no memory, so that it can be asked with locks held.
    pub(super) fn usage_with_children(&self) -> Usage {
        let mut account = self.account.lock();
        Usage { cpu: account.cpu_time(), ..account.settled }.and(account.children)
    }

    /// Settles the account of the present address space, and opens that of the next.
    pub(super) fn move_account(&self, next: Option<(Arc<dyn AddressSpace>, CpuTime)>) {
        let mut cpu = self.cpu_time();
        if cpu.total() > WORTH_MEASURING {
            cpu = self.usage().cpu;
        }
        let mut account = self.account.lock();
        account.settled.cpu = cpu;
        let old = std::mem::replace(&mut account.open, next);
        drop(account);
        drop(old);
    }
}

impl CurrentTask {
    /// What this thread has used. Its time is split as that of its process is.
    pub fn usage(&self) -> Result<Usage> {
        let (total, whole) = (self.cpu_time()?, self.process().usage());
        let share =
            whole.cpu.system.as_secs_f64() / whole.cpu.total().as_secs_f64().max(f64::MIN_POSITIVE);
        let system = total.mul_f64(share).min(total);
        Ok(Usage { cpu: CpuTime { user: total - system, system }, ..whole })
    }

    /// The time that this thread has used.
    pub fn cpu_time(&self) -> Result<Duration> {
        if !self.process().has_had_threads() {
            return Ok(self.process().cpu_time().total());
        }
        let used = self.context().cpu_time()?.saturating_sub(self.cpu_time_base.get());
        self.task().last_cpu_time.store(used.as_nanos() as u64, Ordering::Relaxed);
        Ok(used)
    }
}
