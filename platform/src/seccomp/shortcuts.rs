//! The Sentry's handle on one thread's [shortcuts](ravelin_shortcuts).

use std::mem::offset_of;
use std::ops::Deref;
use std::sync::atomic::Ordering::SeqCst;

use ravelin_abi::GuestAddr;
use ravelin_abi::fs::{Stat, Statx};
use ravelin_shortcuts::Lent;
use ravelin_shortcuts::file::Window;
use ravelin_shortcuts::futex::Bucket;

use super::mailbox::Slot;
use super::protocol::{LENT, WINDOW};

/// Any thread of the Sentry may use this to take something back. Only the one that serves the
/// guest thread may lend, and only between runs.
#[derive(Clone)]
pub struct Shortcuts(Slot);

impl Shortcuts {
    /// Clears what an earlier guest thread in this slot has left.
    pub(super) fn new(slot: &Slot) -> Self {
        slot.write(LENT, &[0; size_of::<Lent>()]);
        Self(slot.clone())
    }

    pub fn set_status(&self, stat: Stat, statx: Statx) {
        self.0.put(WINDOW + offset_of!(Window, stat), stat);
        self.0.put(WINDOW + offset_of!(Window, statx), statx);
    }

    pub fn set_data(&self, bytes: &[u8]) {
        assert!(bytes.len() <= Window::CAPACITY);
        self.0.write(WINDOW + offset_of!(Window, data), bytes);
    }

    /// The counts of the threads in this address space that may be waiting on a private futex.
    pub fn waiters_on(&self, futex: GuestAddr) -> &Bucket {
        self.0.mailbox().waiters().bucket(futex.0)
    }
}

/// A thread whose futex wait is on its way from the host to the Sentry.
pub(super) struct MovingWaiter(Slot, u64);

impl MovingWaiter {
    /// `None` if the thread of `slot` is not waiting on the host.
    pub fn new(slot: &Slot) -> Option<Self> {
        let futex = slot.lent().wait.address()?;
        slot.mailbox().waiters().bucket(futex).moving.fetch_add(1, SeqCst);
        Some(Self(slot.clone(), futex))
    }
}

impl Drop for MovingWaiter {
    fn drop(&mut self) {
        self.0.mailbox().waiters().bucket(self.1).moving.fetch_sub(1, SeqCst);
    }
}

impl Deref for Shortcuts {
    type Target = Lent;

    fn deref(&self) -> &Lent {
        self.0.lent()
    }
}
