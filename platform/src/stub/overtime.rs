//! Charges a guest thread for the Sentry's work on its long syscalls.
//!
//! A stub spins through a short syscall, so the host counts that as its time. Through a long one it
//! sleeps. Asking the host for the Sentry's time takes a host call, so only long ones do.

use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_gettime};

use super::Doorbell;
use crate::arch;

/// Tens of microseconds.
const LONG: u64 = 1 << 17;

/// Used by the Sentry's thread that serves the guest's.
pub struct Overtime {
    /// In cycles: no work before this is still to be charged.
    pub since: u64,
    /// The cycle counter, the time, and the processor time of this thread, as last read.
    readings: (u64, Instant, Duration),
}

impl Overtime {
    pub fn new() -> Self {
        Self { since: u64::MAX, readings: (arch::rough_cycles(), Instant::now(), Duration::ZERO) }
    }

    /// Until its first end, nothing is charged: a new thread mostly waits for one to serve it.
    pub fn is_new(&self) -> bool {
        self.since == u64::MAX
    }

    pub fn begin(&mut self) {
        self.since = arch::rough_cycles();
    }

    /// Charges for the time since [`Self::since`], as far as this thread can have been running.
    pub fn end(&mut self, thread: &Doorbell) {
        let cycles = arch::rough_cycles();
        let worked = cycles.saturating_sub(std::mem::replace(&mut self.since, cycles));
        if worked > LONG
            && let Ok(used) = clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID)
        {
            let (now, used) = (Instant::now(), Duration::from(used));
            let before = std::mem::replace(&mut self.readings, (cycles, now, used));
            let share = worked as f64 / cycles.saturating_sub(before.0).max(worked) as f64;
            thread.charge((now - before.1).mul_f64(share).min(used.saturating_sub(before.2)));
        }
    }
}
