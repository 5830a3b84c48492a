//! Signals that have been sent and not yet taken.

use std::collections::VecDeque;

use ravelin_abi::signal::{SigInfo, SigSet, Signal};
use ravelin_abi::{Errno, Result, raw};

/// Faults go first, so that their handlers see the state in which they happened.
const SYNCHRONOUS: SigSet = SigSet::of(&[
    Signal::SIGSEGV,
    Signal::SIGBUS,
    Signal::SIGILL,
    Signal::SIGTRAP,
    Signal::SIGFPE,
    Signal::SIGSYS,
]);
/// The most that one queue holds, whatever the guest sets its limit to.
const MOST_QUEUED: u64 = 1 << 16;

#[derive(Default)]
pub struct Pending {
    set: SigSet,
    /// Oldest first. Every signal in `set` is here at least once.
    queue: VecDeque<SigInfo>,
}

impl Pending {
    pub fn set(&self) -> SigSet {
        self.set
    }

    /// Adds a signal, unless it merges with one that is pending. `limit` is `RLIMIT_SIGPENDING`.
    pub fn add(&mut self, info: SigInfo, limit: u64) -> Result<()> {
        let signal = info.signal();
        let is_full = self.queue.len() as u64 >= limit.min(MOST_QUEUED);
        if info.code == raw::SI_TIMER
            && let Some(earlier) =
                self.queue.iter_mut().find(|it| it.is_from_timer(info.timer_id()))
        {
            earlier.add_overruns(info.overruns().saturating_add(1));
        } else if is_full
            && signal.is_realtime()
            && ![raw::SI_USER as i32, raw::SI_TIMER].contains(&info.code)
        {
            return Err(Errno::EAGAIN);
        } else if !self.set.contains(signal) || (signal.is_realtime() && !is_full) {
            self.queue.push_back(info);
            self.set = self.set | signal.into();
        }
        Ok(())
    }

    /// Takes the oldest of the most urgent signal in `wanted`.
    pub fn take(&mut self, wanted: SigSet) -> Option<SigInfo> {
        let ready = self.set & wanted;
        let signal = (ready & SYNCHRONOUS).lowest().or(ready.lowest())?;
        let index = self.queue.iter().position(|info| info.signal() == signal)?;
        let info = self.queue.remove(index);
        if !self.queue.range(index..).any(|info| info.signal() == signal) {
            self.set = self.set & !SigSet::from(signal);
        }
        info
    }

    pub fn discard(&mut self, is_unwanted: impl Fn(&SigInfo) -> bool) {
        self.queue.retain(|info| !is_unwanted(info));
        self.set = self.queue.iter().map(SigInfo::signal).collect();
    }
}
