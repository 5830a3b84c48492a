//! Tunes how the C library allocates the Sentry's memory, and the host its descriptors.

use std::os::fd::AsFd;

use rustix::process::{Resource, getrlimit};

/// Room for this many descriptors takes 32 KiB of the host's memory.
const RESERVED_DESCRIPTORS: u64 = 4096;

/// By default each thread gets an arena, up to eight for each processor. An arena takes four host
/// syscalls to make, and one more each time that it grows by a page. But the Sentry's threads share
/// the processors with their stubs, so few of them run at once.
#[cfg(target_env = "gnu")]
pub fn tune(cpus: usize) {
    // SAFETY: the call takes no pointers.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, (cpus / 2).max(1) as libc::c_int) };
}

#[cfg(not(target_env = "gnu"))]
pub fn tune(_cpus: usize) {}

/// Makes the host enlarge this process's table of descriptors, by briefly giving a copy of `any` a
/// high number. Once the process has threads, each doubling of the table would stall the thread that
/// needs it for an RCU grace period, which is many milliseconds.
pub fn reserve_descriptors(any: impl AsFd) {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let _ = rustix::io::fcntl_dupfd_cloexec(any, limit.min(RESERVED_DESCRIPTORS) as i32 - 1);
}
