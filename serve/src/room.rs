//! How much of the server's room for sandboxes is taken.

use ravelin_host::cgroup::{OwnGroups, Pools};

use crate::sandbox::Registry;

/// The memory that is left for sandboxes to grow into: this much, or a quarter if that is less.
const HEADROOM: u64 = 2 << 30;

pub struct Room(Pools);

impl Room {
    pub fn find() -> Self {
        Self(Pools::find(&OwnGroups::own()))
    }

    /// The share that is taken of `--max-sandboxes`, of the memory of the server's control group, or of
    /// the host's memory, whichever is largest.
    pub fn load(&self, sandboxes: &Registry) -> f64 {
        let memory = self.0.memory().into_iter().map(|pool| {
            let usable = pool.size - HEADROOM.min(pool.size / 4);
            pool.size.saturating_sub(pool.free) as f64 / usable as f64
        });
        memory.fold(sandboxes.count() as f64 / sandboxes.most as f64, f64::max)
    }
}
