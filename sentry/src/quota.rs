//! A count of things that the Sentry holds for guests, across the whole sandbox.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// No more than `MOST` are ever taken, whatever limit a guest gives itself.
#[derive(Default)]
pub struct Quota<const MOST: u64>(Arc<AtomicU64>);

/// Some of them. Dropping this gives them back.
pub struct Share(Arc<AtomicU64>, u64);

impl<const MOST: u64> Quota<MOST> {
    /// Gives nothing if `limit` are taken already.
    pub fn take(&self, limit: u64) -> Option<Share> {
        self.take_many(1, limit)
    }

    /// Gives nothing if more than `limit` would then be taken.
    pub fn take_many(&self, count: u64, limit: u64) -> Option<Share> {
        let next = |taken: u64| taken.checked_add(count).filter(|&all| all <= limit.min(MOST));
        self.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, next).ok()?;
        Some(Share(self.0.clone(), count))
    }

    pub fn taken(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

impl Share {
    pub fn count(&self) -> u64 {
        self.1
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Ordering::Relaxed);
    }
}
