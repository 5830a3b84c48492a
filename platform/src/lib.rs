//! Runs guest code and reports why it stopped.
//!
//! The Sentry owns the memory *map* and decides every change to it; a platform owns *paging*. So
//! this interface speaks of ranges, never of pages, and nothing above it knows which platform runs.
//!
//! A platform is made by a process that is already in its namespaces and its Landlock domain, and
//! that has no other children. It starts no thread until its first address space is asked for, so
//! that the Sentry can install its seccomp filter in between.

mod clock;
mod host_file;
mod interface;

use std::sync::Arc;

pub use clock::Timekeeper;
pub use host_file::HostFile;
pub use interface::*;

/// Starts a platform: the given one, or the best that works on this host.
pub fn start(_kind: Option<Kind>, _meter: Arc<dyn Meter>) -> Result<Arc<dyn Platform>, StartError> {
    todo!()
}
