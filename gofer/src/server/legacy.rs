//! Leaves the last close of a file to the host, for after this process has ended.
//!
//! The last close of an inotify instance waits for many milliseconds, and whoever started the
//! sandbox would wait with it. So a copy of the descriptor is sent to a socket that nobody reads,
//! along with that socket itself. When we exit, the two are garbage, which Linux collects on a thread
//! of its own.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Result;
use rustix::net::{
    self, AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags,
    SocketType,
};

pub struct Legacy {
    /// Closed first: it is the release of the other end that sets the collector off.
    unread: OwnedFd,
    sender: OwnedFd,
}

impl Legacy {
    pub fn new() -> Result<Self> {
        let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
        let (unread, sender) = net::socketpair(family, kind, SocketFlags::CLOEXEC, None)?;
        Ok(Self { unread, sender })
    }

    /// A failure costs only the wait.
    pub fn add(&self, file: BorrowedFd) {
        let files = [file, self.unread.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        let _ =
            net::sendmsg(&self.sender, &[IoSlice::new(&[0])], &mut control, SendFlags::DONTWAIT);
    }
}
