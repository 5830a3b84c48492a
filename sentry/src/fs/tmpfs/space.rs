//! Bounds what all tmpfs and overlay files together take of memory: the Sentry's heap, and host
//! `memfd`s. Pages that a guest touches only through a mapping are counted late, or not at all.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ravelin_abi::fs::StatFs;
use ravelin_abi::{Errno, PAGE_SIZE, Result};

use crate::CurrentTask;

/// About what an inode takes, with its dentry.
pub const INODE_COST: usize = 768;

/// The bytes that are in use.
#[derive(Default)]
pub struct Space(AtomicU64);

impl Space {
    pub fn in_use(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    /// Half of the machine's memory, as for Linux's tmpfs.
    pub(super) fn capacity(task: &CurrentTask) -> u64 {
        (task.kernel().machine().memory / 2).max(64 << 20)
    }

    fn free(task: &CurrentTask) -> u64 {
        Self::capacity(task).saturating_sub(task.kernel().vfs().space.0.load(Ordering::Relaxed))
    }

    /// Fails with `ENOSPC` unless `bytes` more would fit.
    pub(super) fn check(task: &CurrentTask, bytes: usize) -> Result<()> {
        if bytes as u64 <= Self::free(task) { Ok(()) } else { Err(Errno::ENOSPC) }
    }

    pub(super) fn usage(task: &CurrentTask) -> StatFs {
        let (capacity, free) = (Self::capacity(task), Self::free(task));
        StatFs {
            blocks: capacity / PAGE_SIZE,
            free_blocks: free / PAGE_SIZE,
            available_blocks: free / PAGE_SIZE,
            files: capacity / INODE_COST as u64,
            free_files: free / INODE_COST as u64,
            ..StatFs::default()
        }
    }
}

/// A share of the space, which dropping gives back.
pub struct Charge {
    space: Arc<Space>,
    bytes: usize,
}

impl Charge {
    pub fn new(task: &CurrentTask) -> Self {
        Self { space: task.kernel().vfs().space.clone(), bytes: 0 }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Takes `bytes` more. The caller has checked that there is room.
    pub fn add(&mut self, bytes: usize) {
        self.set(self.bytes + bytes);
    }

    pub fn subtract(&mut self, bytes: usize) {
        self.set(self.bytes.saturating_sub(bytes));
    }

    pub fn set(&mut self, bytes: usize) {
        self.space.0.fetch_add((bytes as u64).wrapping_sub(self.bytes as u64), Ordering::Relaxed);
        self.bytes = bytes;
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}
