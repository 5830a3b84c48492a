//! Ids that only the thread's own syscalls can change. The stub repeats the Sentry's last answer.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use crate::number::*;

pub const CALLS: [u64; 6] = [GETPID, GETTID, GETUID, GETEUID, GETGID, GETEGID];

/// One more than the result of each of [`CALLS`], or zero if that is unknown.
#[repr(C)]
#[derive(Default)]
pub struct Ids([AtomicU32; CALLS.len()]);

impl Ids {
    /// Does nothing unless `call` is one of [`CALLS`].
    pub fn remember(&self, call: u64, id: u32) {
        if let Some(known) = self.of(call) {
            known.store(id.wrapping_add(1), Relaxed);
        }
    }

    pub fn forget(&self) {
        self.0.iter().for_each(|known| known.store(0, Relaxed));
    }

    pub(crate) fn answer(&self, call: u64) -> Option<u64> {
        u64::from(self.of(call)?.load(Relaxed)).checked_sub(1)
    }

    fn of(&self, call: u64) -> Option<&AtomicU32> {
        self.0.get(CALLS.iter().position(|&it| it == call)?)
    }
}
