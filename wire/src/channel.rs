//! Typed sockets that keep message boundaries.

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::io::retry_on_intr;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{decode, encode, files};

const MAX_MESSAGE: usize = 16 * 1024;

/// One end of a socket that carries `Out` one way and `In` the other.
pub struct Channel<Out, In>(OwnedFd, PhantomData<fn(Out) -> In>);

/// A connection that keeps message boundaries and cannot be aimed elsewhere.
pub fn socket_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

impl<Out: Serialize, In: DeserializeOwned> Channel<Out, In> {
    /// Sends with `write`, since the Sentry may not call `send`. A failure shows as the lack of an
    /// answer.
    pub fn write(&self, message: &Out) {
        let _ = retry_on_intr(|| rustix::io::write(&self.0, &encode(message)));
    }

    /// Drops the message if the socket is full, so that a peer that has stopped reading cannot hang
    /// the sender.
    pub fn offer(&self, message: &Out) {
        let _ = self.try_send(message, &[]);
    }

    /// Fails with `WouldBlock` if the socket is full.
    pub fn try_send(&self, message: &Out, files: &[BorrowedFd]) -> io::Result<()> {
        files::send_with(self, &encode(message), files)
    }

    /// Gives nothing once the peer has gone, or if its message is malformed.
    pub fn receive(&self) -> Option<In> {
        self.receive_decoded(false).map(|(message, _)| message)
    }

    /// Also gives the descriptors that came with the message. The peer must be trusted.
    pub fn receive_with(&self) -> Option<(In, Vec<OwnedFd>)> {
        self.receive_decoded(true)
    }

    fn receive_decoded(&self, takes_files: bool) -> Option<(In, Vec<OwnedFd>)> {
        let mut buffer = [0; MAX_MESSAGE];
        let (len, files) = files::receive(self, &mut buffer, takes_files).ok()?;
        Some((decode(&buffer[..len]).ok().filter(|_| len > 0)?, files))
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

impl<Out, In> AsRawFd for Channel<Out, In> {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
