//! How each side of a mailbox waits for its turn.
//!
//! Spinning costs less than a host call, but works only while the other side runs on another
//! processor. Yielding costs several, and works only while nobody else wants this one: a stranger
//! would keep it for milliseconds. Sleeping always works, and costs most.
//!
//! We know how many of our own threads are busy. Strangers show as yields that come back late.

use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::{hint, thread};

use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu};
use nix::unistd::Pid;

use crate::arch;

/// A yield is late if it outlasts the wait by this many cycles: a few hundred microseconds.
const LATE: u64 = 1 << 20;
/// After a late yield there are none for up to 2 to the power of this times as long.
const MOST_STRIKES: u32 = 7;

/// Look `spins` more times, and do so again after each of `yields` yields.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Patience {
    pub spins: u32,
    pub yields: u32,
}

impl Patience {
    pub const NONE: Self = Self { spins: 0, yields: 0 };
    /// Whoever we wait for may need this processor.
    const HAND_OVER: Self = Self { spins: 0, yields: 8 };
    /// About as long as a sleep and a wake-up take.
    const SPIN: Self = Self { spins: 300, yields: 0 };
    /// Tens of microseconds. The yields let the other side in, should it have moved here.
    const SPIN_AND_YIELD: Self = Self { spins: 100, yields: 16 };

    /// Whether a round trip is cheaper than a host call.
    pub fn is_quick(self) -> bool {
        self.spins > 0
    }

    /// The host may put a thread that it wakes on the waker's processor, behind any spinning.
    pub fn after_waking(self) -> Self {
        if self.yields == 0 { Self::NONE } else { self }
    }

    /// Waits until `is_over`. If that comes in time, says whether it came during a yield.
    pub fn wait(self, is_over: impl Fn() -> bool) -> Option<bool> {
        for round in 0..=self.yields {
            if round > 0 {
                thread::yield_now();
            }
            for spin in 0..=self.spins {
                if is_over() {
                    return Some(round > 0 && spin == 0);
                }
                hint::spin_loop();
            }
        }
        None
    }
}

pub struct Pace {
    cpus: usize,
    /// The guest threads that are neither blocked nor finished. Each needs two processors to spin.
    busy: AtomicUsize,
    /// Nobody yields until the cycle counter shows this.
    shy_until: AtomicU64,
    /// How many late yields have come hard on each other's heels.
    strikes: AtomicU32,
}

impl Pace {
    pub fn new() -> Self {
        let count =
            |set: CpuSet| (0..CpuSet::count()).filter(|&cpu| set.is_set(cpu) == Ok(true)).count();
        let cpus = sched_getaffinity(Pid::from_raw(0)).map_or(1, count);
        Self { cpus, busy: 0.into(), shy_until: 0.into(), strikes: 0.into() }
    }

    pub fn count(&self, busy: bool) {
        match busy {
            true => self.busy.fetch_add(1, Relaxed),
            false => self.busy.fetch_sub(1, Relaxed),
        };
    }

    /// Notes a yield that could have ended at `due`, and did at `ended`. Either may be a stub's lie.
    pub fn note_yield(&self, due: u64, ended: u64) {
        let late = ended.saturating_sub(due).min(16 * LATE);
        if late > LATE {
            let (now, shy_until) = (arch::rough_cycles(), self.shy_until.load(Relaxed));
            if now > shy_until {
                let is_again = now - shy_until < 4 * late;
                let strikes =
                    if is_again { self.strikes.load(Relaxed) + 1 } else { 0 }.min(MOST_STRIKES);
                self.strikes.store(strikes, Relaxed);
                self.shy_until.store(now + (late << strikes), Relaxed);
            }
        }
    }

    /// Waits a moment for another guest thread, which often answers at once.
    pub fn linger(&self, is_over: impl Fn() -> bool) {
        if self.may_yield() {
            Patience::HAND_OVER.wait(is_over);
        }
    }

    fn may_yield(&self) -> bool {
        arch::rough_cycles() > self.shy_until.load(Relaxed)
    }

    /// The patience for a stub that last ran on `stub_cpu`, and for the calling thread.
    pub fn patience(&self, stub_cpu: u32) -> Patience {
        let is_crowded = self.busy.load(Relaxed) * 2 > self.cpus;
        let may_spin = !is_crowded && sched_getcpu() != Ok(stub_cpu as usize);
        match (may_spin, self.may_yield()) {
            (true, true) => Patience::SPIN_AND_YIELD,
            (true, false) => Patience::SPIN,
            (false, true) => Patience::HAND_OVER,
            (false, false) => Patience::NONE,
        }
    }
}
