//! How long each side of a mailbox waits for its turn before it sleeps.
//!
//! Spinning is a hundred times cheaper than a sleep and a wake-up, but only while the other side is
//! running on another processor, and only while nobody else wants this one.

use std::sync::atomic::{AtomicUsize, Ordering};

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

/// Look at the mailbox `spins` more times, and do so again after each of `yields` yields.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Patience {
    pub spins: u32,
    pub yields: u32,
}

impl Patience {
    pub const NONE: Self = Self { spins: 0, yields: 0 };
    /// The other side needs this processor.
    const HAND_OVER: Self = Self { spins: 0, yields: 4 };
    /// Tens of microseconds. The yields let the other side in, should it have moved here.
    const SPIN: Self = Self { spins: 100, yields: 16 };

    /// Whether a round trip is cheaper than a host call.
    pub fn is_quick(self) -> bool {
        self.spins > 0
    }
}

pub struct Pace {
    cpus: usize,
    /// The guest threads that are neither blocked nor finished. Each needs two processors to spin.
    busy: AtomicUsize,
}

impl Pace {
    pub fn new() -> Self {
        let count =
            |set: CpuSet| (0..CpuSet::count()).filter(|&cpu| set.is_set(cpu) == Ok(true)).count();
        Self { cpus: sched_getaffinity(Pid::from_raw(0)).map_or(1, count), busy: 0.into() }
    }

    pub fn count(&self, busy: bool) {
        match busy {
            true => self.busy.fetch_add(1, Ordering::Relaxed),
            false => self.busy.fetch_sub(1, Ordering::Relaxed),
        };
    }

    /// The patience for a stub that last ran on `stub_cpu`, and for the calling thread.
    pub fn patience(&self, stub_cpu: u32) -> Patience {
        let is_crowded = self.busy.load(Ordering::Relaxed) * 2 > self.cpus;
        let is_here = nix::sched::sched_getcpu() == Ok(stub_cpu as usize);
        if is_crowded || is_here { Patience::HAND_OVER } else { Patience::SPIN }
    }
}
