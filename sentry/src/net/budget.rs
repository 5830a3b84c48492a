//! Bounds what all of a sandbox's sockets take together.
//!
//! Once the queues hold [`MAX_QUEUED`], each socket may still have [`RESERVE`] bytes under way, so
//! that those who read go on being served whatever the others hoard.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use ravelin_abi::{Errno, Result};

/// Each end of a connection counts, from the moment that it is made.
pub const MAX_SOCKETS: usize = 1 << 16;
pub const MAX_QUEUED: usize = 256 << 20;
pub const RESERVE: usize = 4096;

#[derive(Default)]
pub struct Budget {
    sockets: AtomicUsize,
    queued: AtomicUsize,
    /// What has passed between Internet sockets.
    pub loopback: Counter,
}

impl Budget {
    pub fn admit(self: &Arc<Self>) -> Result<Place> {
        let one_more = |count| (count < MAX_SOCKETS).then_some(count + 1);
        let counted = self.sockets.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more);
        counted.map(|_| Place(self.clone())).map_err(|_| Errno::ENFILE)
    }

    pub fn sockets(&self) -> usize {
        self.sockets.load(Ordering::Relaxed)
    }

    pub fn is_spent(&self) -> bool {
        self.queued.load(Ordering::Relaxed) >= MAX_QUEUED
    }

    pub fn spend(&self, bytes: usize) {
        self.queued.fetch_add(bytes, Ordering::Relaxed);
    }

    pub fn refund(&self, bytes: usize) {
        self.queued.fetch_sub(bytes, Ordering::Relaxed);
    }
}

/// One socket's place among all. Dropping it makes room for another.
pub struct Place(pub Arc<Budget>);

impl Drop for Place {
    fn drop(&mut self) {
        self.0.sockets.fetch_sub(1, Ordering::Relaxed);
    }
}

/// An amount of data, and in how many sends it came.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub bytes: u64,
    pub packets: u64,
}

#[derive(Default)]
pub struct Counter {
    bytes: AtomicU64,
    packets: AtomicU64,
}

impl Counter {
    pub fn add(&self, bytes: usize) {
        self.bytes.fetch_add(bytes as u64, Ordering::Relaxed);
        self.packets.fetch_add(1, Ordering::Relaxed);
    }

    pub fn read(&self) -> Traffic {
        let [bytes, packets] = [&self.bytes, &self.packets].map(|it| it.load(Ordering::Relaxed));
        Traffic { bytes, packets }
    }
}
