//! Lends a thread's stub the paths that its `readlink` calls have found to be directories.
//!
//! | What could outdate a path | What happens |
//! | --- | --- |
//! | A guest changes a directory or a mount | The VFS recalls all loans first |
//! | The thread changes its user, its root or the like | Any syscall but a few ends the loan |
//! | The host changes a directory | Each stop of the thread suspends the loan. It is renewed if the stub has used it lately, and the host has reported nothing |

use std::sync::Arc;

use ravelin_abi::arch::Sysno;
use ravelin_platform::Shortcuts;
use ravelin_shortcuts::directories::CAPACITY;

use super::CurrentTask;
use crate::fs::HostNode;
use crate::vfs::{DirectoryLoan, Location, may_lend_path};

/// A renewal costs a host syscall, so it is made only for this many runs after each use.
const RENEWALS: u8 = 4;

/// The thread's own record of its loan.
pub(super) struct LentDirectories {
    loan: Arc<DirectoryLoan>,
    /// The count of the host's changes before any of `paths` was checked.
    host_changes: u64,
    /// None is a prefix of another.
    paths: Vec<Box<[u8]>>,
    /// How many more times the loan is renewed, unless the stub uses it.
    renewals: u8,
}

impl LentDirectories {
    fn add(&mut self, path: &[u8]) {
        self.paths.retain(|old| !is_prefix(old, path));
        self.paths.push(path.into());
        while self.paths.iter().map(|it| it.len() + 1).sum::<usize>() > CAPACITY {
            self.paths.remove(0);
        }
    }
}

impl CurrentTask {
    /// Lends `path`, which `readlink` has just found to be a directory, if that is safe.
    pub fn lend_directory(&self, path: &[u8]) {
        let is_fit = path.starts_with(b"/") && path.len() < CAPACITY && self.has_own_gofers_root();
        let Some(shortcuts) = self.shortcuts_to_lend().filter(|_| is_fit && self.is_alone()) else {
            return;
        };
        let kept = self.shortcuts.directories.take().filter(|it| !it.loan.is_recalled());
        let Some(mut lent) = kept.or_else(|| self.begin_directory_loan(&shortcuts)) else { return };
        if lent.paths.iter().any(|known| is_prefix(path, known)) {
            lent.renewals = RENEWALS;
        } else if may_lend_path(self, path) {
            lent.add(path);
            lent.renewals = RENEWALS;
            shortcuts.directories.set_paths(lent.paths.iter().map(|it| &**it));
        }
        self.shortcuts.directories.replace(Some(lent));
    }

    /// In a pod, a thread can enter another container's root, whose changes its own gofer does not count.
    fn has_own_gofers_root(&self) -> bool {
        let is_own = |root: Location| {
            root.inode()
                .downcast::<HostNode>()
                .is_some_and(|it| std::ptr::eq(it.host(), &**self.host()))
        };
        self.process().container().is_none() || self.fs().root().is_ok_and(is_own)
    }

    fn begin_directory_loan(&self, shortcuts: &Shortcuts) -> Option<LentDirectories> {
        let loan = self.kernel().vfs().directory_loans.begin(shortcuts)?;
        let host_changes = self.host().count_changes();
        Some(LentDirectories { loan, host_changes, paths: Vec::new(), renewals: 0 })
    }

    /// Must follow each run of guest code. `call` is the syscall at which it has stopped, if any.
    pub(super) fn suspend_directory_loan(&self, shortcuts: &Shortcuts, call: Option<u32>) {
        let mut slot = self.shortcuts.directories.borrow_mut();
        let Some(lent) = &mut *slot else { return };
        let was_used = shortcuts.directories.recall();
        lent.renewals = if was_used { RENEWALS } else { lent.renewals.saturating_sub(1) };
        slot.take_if(|_| call.is_some_and(|number| !keeps_identity(number)));
    }

    /// Must precede each run of guest code.
    pub(super) fn renew_directory_loan(&self) {
        let mut slot = self.shortcuts.directories.borrow_mut();
        let Some(lent) = slot.as_ref().filter(|it| it.renewals > 0) else { return };
        if self.is_alone() && self.host().count_changes() == lent.host_changes {
            lent.loan.hand_over();
        } else {
            *slot = None;
        }
    }
}

/// Whether a syscall is sure to leave the thread with the same root and the same rights.
fn keeps_identity(number: u32) -> bool {
    use Sysno::*;
    let Some(call) = Sysno::new(number as usize) else { return false };
    matches!(call, readlink | readlinkat | open | openat | access | faccessat | faccessat2 | getcwd)
        || matches!(call, stat | lstat | fstat | newfstatat | statx | getdents64)
        || matches!(call, read | pread64 | write | lseek | close)
        || matches!(call, brk | mmap | munmap | mprotect | madvise)
}

/// Whether `path` is `longer`, or a directory on the way there.
fn is_prefix(path: &[u8], longer: &[u8]) -> bool {
    longer.strip_prefix(path).is_some_and(|rest| matches!(rest.first(), None | Some(b'/')))
}
