//! When a thread may go on before the gofer has carried out a request of its.
//!
//! A deferred request travels with the next request of any thread, so the gofer sees them all in
//! order. It remains to keep the world outside from hearing of the syscall before its effect is
//! there. So the thread that has deferred a request, which shares its memory with nobody, may make
//! only *silent* syscalls until the request is finished, and only for [`LONGEST_DELAY`].

use std::time::Duration;

use ravelin_abi::arch::Sysno;
use ravelin_abi::fs::OpenFlags;
use ravelin_abi::{Fd, raw};
use ravelin_platform::Stop;

use super::CurrentTask;
use crate::fs::HostNode;
use crate::vfs::Inode;

pub(super) const LONGEST_DELAY: Duration = Duration::from_millis(2);

impl CurrentTask {
    /// Whether the Sentry would learn in time of any attempt of this thread to tell something.
    pub(crate) fn may_defer_requests(&self) -> bool {
        self.shortcuts().is_some()
            && self.is_unobserved()
            && self.kernel().audit.is_none()
            && self.is_alone()
    }

    /// Must follow whatever may have deferred a request, or may have seen the effect of one.
    pub(crate) fn note_deferred_requests(&self) {
        let gofer = self.host().gofer();
        if !gofer.has_deferred() {
            self.requests_due.set(None);
        } else if !self.may_defer_requests() {
            gofer.flush();
        } else if self.requests_due.get().is_none() {
            self.requests_due.set(Some(self.kernel().clocks().now() + LONGEST_DELAY));
        }
    }

    /// As [`Self::note_deferred_requests`], after a change to the locks on `inode`. In a pod, that file
    /// may be another container's, whose gofer this thread keeps no track of.
    pub(crate) fn note_deferred_unlocks(&self, inode: &Inode) {
        let host = inode.downcast::<HostNode>().map(HostNode::host);
        host.filter(|&it| !std::ptr::eq(it, &**self.host())).inspect(|it| it.gofer().flush());
        self.note_deferred_requests();
    }

    /// Must precede anything by which another process could tell how far this thread has come.
    pub(crate) fn finish_deferred_requests(&self) {
        if self.requests_due.take().is_some() {
            self.host().gofer().flush();
        }
    }

    /// Must precede each run of guest code.
    pub(super) fn limit_run_to_deferral(&self) {
        let Some(due) = self.requests_due.get() else { return };
        let left = due.since(self.kernel().clocks().now());
        if left.is_zero() || !self.host().gofer().has_deferred() {
            self.finish_deferred_requests();
        } else if let Ok(mut context) = self.context() {
            context.limit_next_run(left);
        }
    }

    /// Must precede the serving of `stop`.
    pub(super) fn finish_deferred_requests_before(&self, stop: Stop) {
        let is_syscall = matches!(stop, Stop::Syscall | Stop::PatchedSyscall);
        if self.requests_due.get().is_some() && !(is_syscall && self.is_call_silent()) {
            self.finish_deferred_requests();
        }
    }

    /// Whether the syscall at which the thread has stopped never sleeps, and changes nothing that
    /// another process could wait for, except by a request to the gofer.
    fn is_call_silent(&self) -> bool {
        use Sysno::*;
        let (number, [fd, arg1, arg2, ..]) =
            (self.registers().syscall_number(), self.registers().syscall_args());
        let host_file = || {
            let inode = self.files().get(Fd(fd as i32)).ok()?.inode().clone();
            Some(inode)
                .filter(|it| it.is_regular() && it.ops().is_on_host() && !it.may_be_watched())
        };
        let is_on_host = || host_file().is_some();
        // The VFS finishes the requests if the new file is not on the host.
        let only_creates = |flags| {
            let flags = OpenFlags::from_bits_retain(flags as u32);
            flags.contains(OpenFlags::CREAT | OpenFlags::EXCL) && !flags.contains(OpenFlags::PATH)
        };
        match Sysno::new(number as usize) {
            Some(stat | lstat | fstat | newfstatat | statx | access) => true,
            Some(brk | getpid | geteuid) => true,
            Some(fchmod | fchown | pread64) => is_on_host(),
            Some(close) => host_file().is_some_and(|it| !it.has_been_locked()),
            Some(utimensat) => arg1 == 0 && is_on_host(),
            Some(fcntl) => matches!(arg1 as u32, raw::F_SETLK | raw::F_OFD_SETLK) && is_on_host(),
            Some(open) => only_creates(arg1),
            Some(openat) => only_creates(arg2),
            _ => false,
        }
    }
}
