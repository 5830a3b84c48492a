//! Advisory locks on host files, which the host and other sandboxes then see.
//!
//! To the host, a whole sandbox is one lock owner. No request blocks, and every lock ends when its
//! handle is released.

use std::os::fd::{AsRawFd, OwnedFd};
use std::rc::Rc;

use rustix::fs::{self, FlockOperation, Mode, OFlags};
use rustix::io::{Errno, Result};

use super::read::{check_regular, open_directory};
use super::resolve::Located;
use super::{Server, fd_links, reopen, write};
use crate::protocol::{At, Id};
use crate::{Lock, LockKind, last_errno};

impl Server {
    pub(super) fn open_to_lock(&mut self, at: At, for_writing: bool) -> Result<Id> {
        let file = self.locate(at)?;
        if !self.roots[file.place.grant].shares_locks || file.place.opaque {
            return Err(Errno::OPNOTSUPP);
        }
        let fd = match check_regular(&file.stat) {
            Ok(()) if for_writing => {
                despite_mode(&file, || write::open_to_change(&file, OFlags::RDWR))
            }
            Ok(()) => despite_mode(&file, || reopen(&file.fd, OFlags::RDONLY)),
            Err(_) => open_directory(&file),
        }?;
        self.handles.pin(Located { fd: Rc::new(fd), ..file })
    }

    pub(super) fn flock(&mut self, id: Id, kind: Option<LockKind>) -> Result<()> {
        let operation = match kind {
            Some(LockKind::Shared) => FlockOperation::NonBlockingLockShared,
            Some(LockKind::Exclusive) => FlockOperation::NonBlockingLockExclusive,
            None => FlockOperation::Unlock,
        };
        fs::flock(&self.file_of(id)?.fd, operation)
    }

    /// The host refuses this on any handle that was not opened for locking.
    pub(super) fn lock(&mut self, id: Id, lock: Lock) -> Result<()> {
        set(&self.file_of(id)?.fd, lock)
    }

    pub(super) fn conflicting_lock(&mut self, id: Id, lock: Lock) -> Result<Lock> {
        conflict(&self.file_of(id)?.fd, lock)
    }
}

/// `F_OFD_SETLK`.
pub fn set(file: &OwnedFd, lock: Lock) -> Result<()> {
    control(file, libc::F_OFD_SETLK, lock).map(drop)
}

/// `F_OFD_GETLK`: a lock that conflicts with `lock`. Its kind is `None` if there is no
/// conflict.
pub fn conflict(file: &OwnedFd, lock: Lock) -> Result<Lock> {
    let found = control(file, libc::F_OFD_GETLK, lock)?;
    let kind = match found.l_type.into() {
        libc::F_RDLCK => Some(LockKind::Shared),
        libc::F_WRLCK => Some(LockKind::Exclusive),
        _ => None,
    };
    let last = if found.l_len == 0 { i64::MAX } else { found.l_start + (found.l_len - 1) };
    Ok(Lock { kind, first: found.l_start as u64, last: last as u64 })
}

#[expect(unsafe_code, reason = "`rustix` has no open file description locks")]
fn control(file: &OwnedFd, command: i32, lock: Lock) -> Result<libc::flock> {
    let mut flock = encode(lock)?;
    // SAFETY: both commands take a pointer to a `flock`.
    let result = unsafe { libc::fcntl(file.as_raw_fd(), command, &mut flock) };
    if result == 0 { Ok(flock) } else { Err(last_errno()) }
}

/// Calls `open`, and if the file's mode forbids that, retries with the mode briefly widened. A
/// program may lock a file that it has open, whatever the file's mode has become since.
fn despite_mode(file: &Located, open: impl Fn() -> Result<OwnedFd>) -> Result<OwnedFd> {
    let set_mode = |mode| fd_links::chmod(&file.fd, mode);
    let mode = Mode::from_raw_mode(file.stat.mode);
    match open() {
        Err(Errno::ACCESS) if !write::is_set_id(&file.stat) => {
            file.check_changeable()?;
            set_mode(mode | Mode::RUSR | Mode::WUSR)?;
            let opened = open();
            set_mode(mode).and(opened)
        }
        opened => opened,
    }
}

fn encode(Lock { kind, first, last }: Lock) -> Result<libc::flock> {
    let last = i64::try_from(last).ok().filter(|_| first <= last).ok_or(Errno::INVAL)?;
    let kind = match kind {
        Some(LockKind::Shared) => libc::F_RDLCK,
        Some(LockKind::Exclusive) => libc::F_WRLCK,
        None => libc::F_UNLCK,
    };
    Ok(libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: first as i64,
        l_len: if last == i64::MAX { 0 } else { last - first as i64 + 1 },
        l_pid: 0,
    })
}
