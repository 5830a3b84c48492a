//! A count of things that the Sentry holds for guests, across the whole sandbox.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// No more than `MOST` are ever taken, whatever limit a guest gives itself.
#[derive(Default)]
pub struct Quota<const MOST: u64>(Arc<AtomicU64>);

/// One of them. Dropping it gives it back.
pub struct Share(Arc<AtomicU64>);

impl<const MOST: u64> Quota<MOST> {
    /// Gives nothing if `limit` are taken already.
    pub fn take(&self, limit: u64) -> Option<Share> {
        let next = |taken| (taken < limit.min(MOST)).then_some(taken + 1);
        self.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, next).ok()?;
        Some(Share(self.0.clone()))
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
