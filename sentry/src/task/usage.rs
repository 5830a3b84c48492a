//! The time and memory that processes have used. The host measures both, for each address space.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use ravelin_abi::Result;
use ravelin_abi::process::Rusage;
use ravelin_platform::{AddressSpace, CpuTime};

use super::{CurrentTask, IoCounts, Process, Task, Tasks};
use crate::snapshot::{self, Loader, Persist, Saver};

/// Measuring memory for the first time takes a round trip to the launcher, so it is skipped for a
/// program that ends with less CPU time than this.
const WORTH_MEASURING: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug, Default, Persist)]
pub struct Usage {
    pub cpu: CpuTime,
    /// The most bytes that were resident.
    pub peak_memory: u64,
    pub minor_faults: u64,
    pub major_faults: u64,
    /// How often a thread slept. The host's own count is mostly of switches to the Sentry.
    pub sleeps: u64,
    /// Of the threads that have exited.
    pub io: IoCounts,
}

impl Usage {
    pub(super) fn and(self, other: Self) -> Self {
        Self {
            cpu: self.cpu + other.cpu,
            peak_memory: self.peak_memory.max(other.peak_memory),
            minor_faults: self.minor_faults + other.minor_faults,
            major_faults: self.major_faults + other.major_faults,
            sleeps: self.sleeps + other.sleeps,
            io: self.io + other.io,
        }
    }
}

impl From<Usage> for Rusage {
    fn from(usage: Usage) -> Self {
        Self {
            user: usage.cpu.user.into(),
            system: usage.cpu.system.into(),
            max_rss_kib: (usage.peak_memory / 1024) as i64,
            minor_faults: usage.minor_faults,
            major_faults: usage.major_faults,
            voluntary_switches: usage.sleeps,
            ..Self::default()
        }
    }
}

/// What one thread has used. Times are in nanoseconds.
#[derive(Default, Persist)]
pub(super) struct ThreadAccount {
    /// What the context's clock showed when the thread had used no time.
    #[persist(skip)]
    base: AtomicU64,
    /// What the thread had used in earlier contexts.
    #[persist(skip)]
    earlier: AtomicU64,
    /// The time that was last reported, which may never shrink.
    #[persist(skip)]
    reported: AtomicU64,
    sleeps: AtomicU64,
}

impl ThreadAccount {
    pub fn start_at(&self, reading: Duration) {
        self.base.store(reading.as_nanos() as u64, Ordering::Relaxed);
        self.earlier.store(0, Ordering::Relaxed);
    }

    /// For a thread that was restored, or has run a program, in a context that is new.
    pub fn go_on_from(&self, used: Duration) {
        self.earlier.store(used.as_nanos() as u64, Ordering::Relaxed);
    }

    fn report(&self, reading: Duration) -> Duration {
        let used = (reading.as_nanos() as u64).saturating_sub(self.base.load(Ordering::Relaxed));
        let used = used.saturating_add(self.earlier.load(Ordering::Relaxed));
        Duration::from_nanos(self.reported.fetch_max(used, Ordering::Relaxed).max(used))
    }
}

#[derive(Default)]
pub(super) struct Account {
    /// What was used in earlier address spaces.
    settled: Usage,
    /// The current address space, and the CPU time that other processes had used in it before.
    open: Option<(Arc<dyn AddressSpace>, CpuTime)>,
    /// What was last reported, including the current address space. No field may ever shrink.
    pub reported: Usage,
    /// What the children that were waited for have used.
    pub children: Usage,
    /// Whether the account is to be opened on the address space that is being restored.
    was_open: bool,
}

impl Account {
    /// Measures no memory, so that it can be asked with locks held.
    fn usage(&mut self) -> Usage {
        let open = self.open.as_ref().map(|(space, before)| space.cpu_time() - *before);
        let cpu = &mut self.reported.cpu;
        *cpu = *cpu + (self.settled.cpu + open.unwrap_or_default() - *cpu);
        self.reported
    }
}

/// All that has been used so far is saved as settled.
impl Persist for Account {
    fn save(&self, to: &mut Saver) -> snapshot::Result<()> {
        let Self { settled, open, reported, children, was_open: _ } = self;
        let cpu = settled.cpu
            + open.as_ref().map(|(space, before)| space.cpu_time() - *before).unwrap_or_default();
        to.put(&(
            Usage { cpu: reported.cpu + (cpu - reported.cpu), ..*reported },
            *children,
            open.is_some(),
        ))
    }

    fn load(from: &mut Loader) -> snapshot::Result<Self> {
        let (reported, children, was_open) = from.take()?;
        Ok(Self { settled: reported, open: None, reported, children, was_open })
    }
}

impl Process {
    /// Each restored thread calls this with its address space.
    pub(super) fn reopen_account(&self, space: Arc<dyn AddressSpace>) {
        let mut account = self.account.lock();
        if std::mem::take(&mut account.was_open) {
            account.open = Some((space, CpuTime::default()));
        }
    }

    pub fn cpu_time(&self) -> CpuTime {
        self.account.lock().usage().cpu
    }

    pub fn usage(&self) -> Usage {
        let space = self.account.lock().open.as_ref().map(|(space, _)| space.clone());
        let now = space.map(|space| space.resident()).unwrap_or_default();
        let mut account = self.account.lock();
        let Account { settled, reported, .. } = &mut *account;
        reported.peak_memory = reported.peak_memory.max(now.peak);
        reported.minor_faults = reported.minor_faults.max(settled.minor_faults + now.minor_faults);
        reported.major_faults = reported.major_faults.max(settled.major_faults + now.major_faults);
        account.usage()
    }

    pub fn children_usage(&self) -> Usage {
        self.account.lock().children
    }

    /// Measures no memory, so that it can be asked with locks held.
    pub(super) fn usage_with_children(&self) -> Usage {
        let mut account = self.account.lock();
        account.usage().and(account.children)
    }

    /// Settles the account of the present address space, and opens that of the next.
    pub(super) fn move_account(&self, next: Option<(Arc<dyn AddressSpace>, CpuTime)>) {
        if self.cpu_time().total() > WORTH_MEASURING {
            self.usage();
        }
        let mut account = self.account.lock();
        account.settled = account.reported;
        let old = std::mem::replace(&mut account.open, next);
        drop(account);
        drop(old);
    }
}

impl Tasks {
    /// What all processes have used since boot. For live processes, memory is as last measured.
    pub fn usage(&self) -> Usage {
        let tree = self.read();
        let living =
            tree.processes.values().map(|it| &it.process).filter(|it| it.exit_status().is_none());
        living.fold(tree.past_usage, |sum, process| sum.and(process.account.lock().usage()))
    }
}

impl Task {
    /// Takes a round trip to the launcher, if the thread's process has had several threads.
    pub fn cpu_time(&self) -> Duration {
        if !self.process.has_had_threads.load(Ordering::Relaxed) {
            return self.process.cpu_time().total();
        }
        self.account.report(self.interrupter().and_then(|it| it.cpu_time()).unwrap_or_default())
    }

    pub fn sleeps(&self) -> u64 {
        self.account.sleeps.load(Ordering::Relaxed)
    }

    pub(crate) fn count_sleep(&self) {
        self.account.sleeps.fetch_add(1, Ordering::Relaxed);
        self.process.account.lock().reported.sleeps += 1;
    }
}

impl CurrentTask {
    /// What this thread has used. The ratio of user to system time, and faults, are per process.
    pub fn usage(&self) -> Result<Usage> {
        let (total, whole) = (self.cpu_time()?, self.process().usage());
        let share =
            whole.cpu.system.as_secs_f64() / whole.cpu.total().as_secs_f64().max(f64::MIN_POSITIVE);
        let system = total.mul_f64(share).min(total);
        let cpu = CpuTime { user: total - system, system };
        Ok(Usage { cpu, sleeps: self.task().sleeps(), ..whole })
    }

    /// The time that this thread has used.
    pub fn cpu_time(&self) -> Result<Duration> {
        if !self.process().has_had_threads.load(Ordering::Relaxed) {
            return Ok(self.process().cpu_time().total());
        }
        Ok(self.task().account.report(self.context()?.cpu_time()?))
    }
}
