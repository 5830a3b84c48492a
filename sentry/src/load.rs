//! How much of the machine the sandbox uses, for `/proc` and sysinfo(2) alike.

use std::sync::Arc;
use std::time::Duration;

use crate::limits::ResourceKind;
use crate::mm::{self, Memory};
use crate::snapshot::Persist;
use crate::sync::Mutex;
use crate::{CurrentTask, Kernel};

/// Bytes of RAM.
#[derive(Clone, Copy, Default)]
pub struct MemoryUse {
    /// The private pages of all processes. Those of a fork count on both sides.
    pub private: u64,
    /// Files in memory.
    pub files: u64,
    pub free: u64,
}

/// The load figures as last computed.
#[derive(Default, Persist)]
pub(crate) struct Load {
    averages: [f64; 3],
    uptime: Duration,
    busy: Duration,
    /// Of [`MemoryUse::private`].
    #[persist(skip)]
    private: Option<Measurement>,
    #[persist(skip)]
    is_measuring: bool,
}

#[derive(Clone, Copy)]
struct Measurement {
    bytes: u64,
    /// The uptime at its end.
    taken: Duration,
    lifetime: Duration,
}

impl CurrentTask {
    /// For sysinfo(2). Many programs call it at start-up for the machine's size, some of them a few
    /// times in a row, so those first answers may be slightly stale. Later answers are fresh, since
    /// the program may be monitoring.
    pub fn memory_use(&self) -> MemoryUse {
        const AT_FIRST: Duration = Duration::from_millis(250);
        // In this time a program takes a few megabytes at most, by which Linux's count may lag too.
        const IN_A_ROW: Duration = Duration::from_millis(1);
        let now = self.kernel().uptime();
        let is_first = now < *self.memory().first_asked_size.get_or_init(|| now) + IN_A_ROW;
        self.memory_use_within(if is_first { AT_FIRST } else { Duration::ZERO })
    }

    /// What this task's container uses now, or else the sandbox.
    pub(crate) fn present_memory_use(&self) -> MemoryUse {
        self.memory_use_within(Duration::ZERO)
    }

    fn memory_use_within(&self, age: Duration) -> MemoryUse {
        let (kernel, process) = (self.kernel(), self.process());
        let Some(container) = process.container() else { return kernel.memory_use_within(age) };
        let spaces = || mm::spaces_of(&kernel.threads_beside(process));
        let private = kernel.private_memory(&container.load, spaces, age);
        // The Sentry's files are the whole pod's.
        MemoryUse { private, files: 0, free: self.total_memory().saturating_sub(private) }
    }
}

impl Kernel {
    pub fn memory_use(&self) -> MemoryUse {
        self.memory_use_within(Duration::ZERO)
    }

    fn memory_use_within(&self, age: Duration) -> MemoryUse {
        let private = self.private_memory(&self.load, || self.address_spaces(), age);
        let files = self.limits()[ResourceKind::FileMemory].taken();
        MemoryUse { private, files, free: self.limits().memory().saturating_sub(private + files) }
    }

    /// Measuring an address space may take a round trip to the launcher. So a sum over many is made by
    /// one thread at a time, and is kept for ten times as long as it took, whatever `age` says.
    fn private_memory(
        &self,
        load: &Mutex<Load>,
        spaces: impl FnOnce() -> Vec<Arc<Memory>>,
        age: Duration,
    ) -> u64 {
        const FEW: usize = 16;
        let began = self.uptime();
        let last = load.lock().private;
        if let Some(last) = last.filter(|it| began < it.taken + age.max(it.lifetime)) {
            return last.bytes;
        }
        let spaces = spaces();
        let are_many = spaces.len() > FEW;
        if are_many {
            let mut load = load.lock();
            if let Some(last) = load.private.filter(|_| load.is_measuring) {
                return last.bytes;
            }
            load.is_measuring = true;
        }
        let resident = spaces.into_iter().map(|memory| memory.resident());
        let bytes = resident.map(|it| it.total.saturating_sub(it.shared)).sum();
        let taken = self.uptime();
        let lifetime = if are_many { taken.saturating_sub(began) * 10 } else { Duration::ZERO };
        let mut load = load.lock();
        load.private = Some(Measurement { bytes, taken, lifetime });
        load.is_measuring &= !are_many;
        bytes
    }

    /// How many processors were busy over about 1, 5 and 15 minutes. Sampling would wake an idle
    /// sandbox, so the load counts as constant between two calls.
    pub fn load_averages(&self) -> [f64; 3] {
        // Linux's sampling interval.
        const INTERVAL: Duration = Duration::from_secs(5);
        let uptime = self.uptime();
        let is_due = |load: &Load| uptime >= load.uptime + INTERVAL;
        let may_be_due = is_due(&self.load.lock());
        let busy = may_be_due.then(|| self.tasks().usage().cpu.total());
        let mut load = self.load.lock();
        if let Some(busy) = busy.filter(|_| is_due(&load)) {
            let passed = (uptime - load.uptime).as_secs_f64();
            let mean = busy.saturating_sub(load.busy).as_secs_f64() / passed;
            for (average, period) in load.averages.iter_mut().zip([60.0, 300.0, 900.0]) {
                *average = mean + (*average - mean) * (-passed / period).exp();
            }
            (load.uptime, load.busy) = (uptime, busy);
        }
        load.averages
    }
}
