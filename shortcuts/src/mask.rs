//! The signal mask. The Sentry lends it while no signal is pending, and takes it back before it
//! queues one. So a change that the stub makes never has a signal to deliver or to pass on.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::SeqCst;

use crate::guest;

const SIG_BLOCK: u64 = 0;
const SIG_UNBLOCK: u64 = 1;
const SIG_SETMASK: u64 = 2;

/// The bits of `SIGKILL` and `SIGSTOP`.
const UNBLOCKABLE: u64 = 1 << 8 | 1 << 18;
/// No mask has these bits, so they are free to mark the loan.
const IS_LENT: u64 = UNBLOCKABLE;

#[repr(C)]
#[derive(Default)]
pub struct Mask(AtomicU64);

impl Mask {
    pub fn lend(&self, mask: u64) {
        self.0.store(mask | IS_LENT, SeqCst);
    }

    /// The mask as the stub has left it so far.
    pub fn get(&self) -> u64 {
        self.0.load(SeqCst) & !UNBLOCKABLE
    }

    /// Ends the loan, and returns the mask.
    pub fn recall(&self) -> u64 {
        self.0.fetch_and(!IS_LENT, SeqCst) & !UNBLOCKABLE
    }

    pub(crate) fn answer(&self, [how, set, old_set, len, ..]: [u64; 6]) -> Option<u64> {
        let word = self.0.load(SeqCst);
        // The Sentry starts over if the loan ends meanwhile, so `set` must stay as it is.
        let overwrites_set = set != 0 && set.abs_diff(old_set) < len;
        if word & IS_LENT == 0 || len != size_of::<u64>() as u64 || overwrites_set {
            return None;
        }
        let old = word & !UNBLOCKABLE;
        let new = match how {
            _ if set == 0 => old,
            SIG_BLOCK => old | guest::read::<u64>(set)?,
            SIG_UNBLOCK => old & !guest::read::<u64>(set)?,
            SIG_SETMASK => guest::read(set)?,
            _ => return None,
        };
        if old_set != 0 {
            guest::write(old_set, &old, len)?;
        }
        self.0.compare_exchange(word, new | IS_LENT, SeqCst, SeqCst).ok().and(Some(0))
    }
}
