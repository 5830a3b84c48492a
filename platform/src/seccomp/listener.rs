//! The Sentry's end of the seccomp filter that holds a stub's calls: seccomp_unotify(2).

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use libc::{seccomp_notif, seccomp_notif_addfd, seccomp_notif_resp};
use ravelin_abi::{Errno, Result};

use crate::HostPid;
use crate::stub::HostCall;

/// `SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP`.
const SYNC_WAKE_UP: usize = 1;

pub struct Listener(OwnedFd);

/// A call that is being held. All of it comes from the host kernel.
pub struct Held {
    id: u64,
    pub thread: HostPid,
    pub call: HostCall,
}

impl Listener {
    pub fn new(fd: OwnedFd) -> Self {
        // From Linux 6.6, the stub and the listener can hand over on one processor.
        // SAFETY: the request takes a number.
        unsafe { libc::ioctl(fd.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP) };
        Self(fd)
    }

    /// Fails with `ENOENT` if the call was interrupted meanwhile, as do all that follow.
    pub fn receive(&self) -> Result<Held> {
        // SAFETY: zeroes are a valid value, and the one that the host asks for.
        let mut notice: seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: the request takes this type.
        unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut notice) }?;
        let call = HostCall { number: notice.data.nr.into(), args: notice.data.args };
        Ok(Held { id: notice.id, thread: HostPid(notice.pid as i32), call })
    }

    /// Puts `file` at the stub's descriptor `number`, in place of what was there.
    pub fn hand_in(&self, held: &Held, file: impl AsFd, number: u64) -> Result<()> {
        let mut addition = seccomp_notif_addfd {
            id: held.id,
            flags: libc::SECCOMP_ADDFD_FLAG_SETFD as u32,
            srcfd: file.as_fd().as_raw_fd() as u32,
            newfd: number as u32,
            newfd_flags: 0,
        };
        // SAFETY: the request takes this type.
        unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut addition) }
    }

    /// Lets the call run, or makes it fail.
    pub fn answer(&self, held: Held, verdict: Result<()>) {
        let (error, flags) = match verdict {
            Ok(()) => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Err(errno) => (-errno.raw(), 0),
        };
        let mut answer = seccomp_notif_resp { id: held.id, val: 0, error, flags };
        // A call that was interrupted needs no answer: it comes again.
        // SAFETY: the request takes this type.
        let _ = unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut answer) };
    }

    /// # Safety
    ///
    /// `request` must take a pointer to a `T`.
    unsafe fn request<T>(&self, request: libc::Ioctl, argument: &mut T) -> Result<()> {
        // SAFETY: the caller says so.
        let result = unsafe { libc::ioctl(self.0.as_raw_fd(), request, argument) };
        nix::errno::Errno::result(result).map(drop).map_err(Errno::from)
    }
}
