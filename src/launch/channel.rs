//! Messages between the launcher and the Sentry.

use std::io::IoSlice;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::cmsg_space;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::failure::{Attempt, Result};

const MAX_MESSAGE: usize = 16 * 1024;

/// What the launcher tells a running sandbox.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Order {
    /// A signal for the command.
    Signal(i32),
    /// A signal for the command's process group, as from a terminal.
    SignalGroup(i32),
    /// The launcher is about to stop, so the job must, whatever it makes of `SIGTSTP`.
    Suspend,
    Resume,
    /// The terminal's rows and columns, then its width and height in pixels.
    Resize([u16; 4]),
}

/// What the Sentry tells the launcher.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// Job control has stopped the command.
    Suspended,
    Ended(Verdict),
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

    /// As [`Self::offer`], and hands `file` over.
    pub fn offer_with(&self, message: &Out, file: BorrowedFd) {
        let (files, mut space) = ([file], [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let _ = sendmsg(&self.0, &[IoSlice::new(&encode(message))], &mut control, flags);
    }

    /// Gives nothing once the peer has gone, or if it speaks nonsense.
    pub fn receive(&self) -> Option<In> {
        let mut buffer = [0; MAX_MESSAGE];
        loop {
            match rustix::io::read(&self.0, &mut buffer) {
                // A peer that exits with unread messages causes one reset, ahead of its last words.
                Err(Errno::INTR | Errno::CONNRESET) => {}
                len => return postcard::from_bytes(&buffer[..len.ok()?]).ok(),
            }
        }
    }

    /// Takes the next message only for the file that comes with it, if one does.
    pub fn receive_file(&self) -> Option<OwnedFd> {
        let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        retry_on_intr(|| recvmsg(&self.0, &mut [], &mut control, RecvFlags::CMSG_CLOEXEC)).ok()?;
        control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        })
    }
}

impl<Out, In> AsFd for Channel<Out, In> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).expect("messages are plain data")
}
