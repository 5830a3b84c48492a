//! Host threads whose guest thread has ended, and that wait for the next.
//!
//! To use one again is far cheaper than to make one. But no limit of the guest's counts them, so a
//! platform keeps only so many over all of its stubs, and the others exit.

use std::sync::{Arc, Mutex};

use super::lock;

const MOST: usize = 64;

/// Each spare thread of a platform holds a clone.
#[derive(Clone, Default)]
pub struct SpareCount(Arc<()>);

impl SpareCount {
    pub fn has_room(&self) -> bool {
        Arc::strong_count(&self.0) <= MOST
    }
}

/// Those of one stub.
pub struct Spares<T>(Mutex<Vec<(T, SpareCount)>>);

impl<T> Default for Spares<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Spares<T> {
    pub fn keep(&self, thread: T, count: &SpareCount) {
        lock(&self.0).push((thread, count.clone()));
    }

    pub fn take(&self) -> Option<T> {
        lock(&self.0).pop().map(|(thread, _)| thread)
    }
}
