//! Messages between the Sentry and the host processes that stand in for its jobs.
//!
//! A container may outlive the release that made it, so variants are only ever added at the end.

use std::io::{IoSlice, IoSliceMut};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use ravelin_sentry::GroupLimits;
use rustix::cmsg_space;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::streams::Layout;
use crate::failure::{Attempt, Result};
use crate::spec::Process;

const MAX_MESSAGE: usize = 16 * 1024;
/// As many as the host passes in one message.
pub const MAX_FILES: usize = 253;

/// What a stand-in tells the Sentry.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Order {
    /// A signal for the job.
    Signal(i32),
    /// A signal for the job's process group, as from a terminal.
    SignalGroup(i32),
    /// The launcher is about to stop, so the job must, whatever it makes of `SIGTSTP`.
    Suspend,
    Resume,
    /// The terminal's rows and columns, then its width and height in pixels.
    Resize([u16; 4]),
    /// A signal for every process of the sandbox.
    SignalAll(i32),
    /// Lets a container's command run.
    Start,
    ShowLimits(GroupLimits),
    /// Runs one more job. With this come its channel, a file with its [`Errand`], and its streams.
    Spawn,
}

/// Travels as JSON, so that fields can be added.
#[derive(Serialize, Deserialize)]
pub struct Errand {
    pub process: Process,
    pub layout: Layout,
}

/// What the Sentry tells a stand-in.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// Job control has stopped the command.
    Suspended,
    Ended(Verdict),
    /// A container is set up, and waits for [`Order::Start`].
    Ready,
    Started,
}

/// The Sentry's last words: the exit status, or why there is none.
pub type Verdict = Result<u8>;

/// One end of a socket that carries `Out` one way and `In` the other.
pub struct Channel<Out, In>(OwnedFd, PhantomData<fn(Out) -> In>);

/// A connection that keeps message boundaries and cannot be aimed elsewhere.
pub fn socket_pair() -> Result<(OwnedFd, OwnedFd)> {
    rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
        .to("make a socket pair")
}

impl<Out: Serialize, In: DeserializeOwned> Channel<Out, In> {
    pub fn pair() -> Result<(Self, Channel<In, Out>)> {
        let (ours, theirs) = socket_pair()?;
        Ok((Self(ours, PhantomData), Channel(theirs, PhantomData)))
    }

    /// For the Sentry, which has no `send`. A failure shows as the lack of an answer.
    pub fn write(&self, message: &Out) {
        let _ = retry_on_intr(|| rustix::io::write(&self.0, &encode(message)));
    }

    /// For the launcher, which must not hang on a Sentry that has stopped reading.
    pub fn offer(&self, message: &Out) {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let _ = rustix::net::send(&self.0, &encode(message), flags);
    }

    /// As [`Self::offer`], and hands over at most [`MAX_FILES`] files. Says whether that worked.
    pub fn offer_with(&self, message: &Out, files: &[BorrowedFd]) -> bool {
        send_with(self.as_fd(), message, files).is_ok()
    }

    /// Gives nothing once the peer has gone, or if it speaks nonsense.
    pub fn receive(&self) -> Option<In> {
        self.receive_into(&mut RecvAncillaryBuffer::default())
    }

    /// With the files that came with it. Only for a peer that is trusted.
    pub fn receive_with(&self) -> Option<(In, Vec<OwnedFd>)> {
        let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(MAX_FILES))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let (message, mut files) = (self.receive_into(&mut control)?, Vec::new());
        for item in control.drain() {
            if let RecvAncillaryMessage::ScmRights(received) = item {
                files.extend(received);
            }
        }
        Some((message, files))
    }

    fn receive_into(&self, control: &mut RecvAncillaryBuffer) -> Option<In> {
        let mut buffer = [0; MAX_MESSAGE];
        loop {
            let parts = &mut [IoSliceMut::new(&mut buffer)];
            match recvmsg(&self.0, parts, control, RecvFlags::CMSG_CLOEXEC) {
                // A peer that exits with unread messages causes one reset, ahead of its last words.
                Err(Errno::INTR | Errno::CONNRESET) => {}
                received => return postcard::from_bytes(&buffer[..received.ok()?.bytes]).ok(),
            }
        }
    }
}

impl<Out, In> From<OwnedFd> for Channel<Out, In> {
    fn from(socket: OwnedFd) -> Self {
        Self(socket, PhantomData)
    }
}

impl<Out, In> AsFd for Channel<Out, In> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Fails with `EAGAIN` if there is no room.
pub fn send_with(
    socket: BorrowedFd,
    message: &impl Serialize,
    files: &[BorrowedFd],
) -> rustix::io::Result<()> {
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(MAX_FILES))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    if !control.push(SendAncillaryMessage::ScmRights(files)) {
        return Err(Errno::TOOMANYREFS);
    }
    sendmsg(socket, &[IoSlice::new(&encode(message))], &mut control, flags).map(drop)
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).expect("messages are plain data")
}
