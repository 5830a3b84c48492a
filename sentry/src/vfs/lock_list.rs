//! Lists locks and leases, as `/proc/locks` and `fdinfo` do.

use std::sync::{Arc, Weak};

use ravelin_abi::Pid;
use ravelin_abi::fs::MAX_OFFSET;

use super::locks::Record;
use super::{Inode, LockKind, LockOwner, Vfs};
use crate::sync::Mutex;

/// The files that have ever been locked.
#[derive(Default)]
pub(super) struct LockedFiles(Mutex<Vec<Weak<Inode>>>);

impl LockedFiles {
    pub fn add(&self, inode: &Arc<Inode>) {
        let mut all = self.0.lock();
        if all.len() == all.capacity() {
            all.retain(|it| it.strong_count() > 0);
        }
        all.push(Arc::downgrade(inode));
    }
}

pub struct HeldLock {
    pub owner: LockOwner,
    pub pid: Pid,
    /// Its class and its state, as Linux spaces them.
    pub class: &'static str,
    /// None for a lease that is being taken away.
    pub kind: Option<LockKind>,
    pub first: u64,
    /// None if it runs on for ever.
    pub last: Option<u64>,
}

impl Vfs {
    pub fn locked_files(&self) -> Vec<Arc<Inode>> {
        self.locked_files.0.lock().iter().filter_map(Weak::upgrade).collect()
    }
}

impl Inode {
    pub fn held_locks(&self) -> Vec<HeldLock> {
        let Some(locks) = self.locks.get() else { return Vec::new() };
        let describe = |&Record { owner, pid, kind, first, last }: &Record, class| HeldLock {
            owner,
            pid,
            class,
            kind: Some(kind),
            first,
            last: (last < MAX_OFFSET).then_some(last),
        };
        let mut all: Vec<_> =
            locks.whole.lock().held.iter().map(|it| describe(it, "FLOCK  ADVISORY ")).collect();
        all.extend(locks.records.lock().held.iter().map(|it| match it.owner {
            LockOwner::Table(_) => describe(it, "POSIX  ADVISORY "),
            LockOwner::File(_) => describe(it, "OFDLCK ADVISORY "),
        }));
        all.extend(locks.leases.lock().iter().map(|it| {
            let (class, kind) = match it.breaking {
                Some((left, _)) => ("LEASE  BREAKING ", left),
                None => ("LEASE  ACTIVE   ", Some(it.kind)),
            };
            HeldLock { owner: it.owner, pid: it.pid, class, kind, first: 0, last: None }
        }));
        all
    }
}
