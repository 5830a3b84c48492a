//! A pair of pipes between the Sentry and the gofer, on which a round trip costs a third less than
//! on their socket.
//!
//! A busy sandbox asks for them, and from then on sends every request that way. A reply comes back
//! the same way, unless its request [needs the socket](crate::protocol::Request::needs_socket).

use std::fs::File;
use std::io::{self, BufReader, Write};
use std::os::fd::OwnedFd;

use ravelin_wire::frame;
use rustix::pipe::{PipeFlags, fcntl_setpipe_size, pipe_with};

use crate::protocol::MAX_MESSAGE;

/// The least that the host allows. Capacity counts against a quota that all the user's pipes share.
const CAPACITY: usize = 4096;

/// One side's ends.
pub struct Pipes {
    incoming: BufReader<File>,
    outgoing: File,
}

impl Pipes {
    /// Also returns the other side's ends, in the order that [`From`] takes.
    pub fn new() -> rustix::io::Result<(Self, [OwnedFd; 2])> {
        let pipe = || {
            let ends = pipe_with(PipeFlags::CLOEXEC)?;
            fcntl_setpipe_size(&ends.0, CAPACITY).and(Ok(ends))
        };
        let ((incoming, their_outgoing), (their_incoming, outgoing)) = (pipe()?, pipe()?);
        Ok(([incoming, outgoing].into(), [their_incoming, their_outgoing]))
    }

    pub fn send(&mut self, message: &[u8]) -> io::Result<()> {
        self.outgoing.write_all(&frame::of(message))
    }

    /// Fails with `UnexpectedEof` once the other side has gone.
    pub fn receive(&mut self) -> io::Result<Vec<u8>> {
        frame::Reader::new(MAX_MESSAGE).read(&mut self.incoming)
    }
}

impl From<[OwnedFd; 2]> for Pipes {
    fn from([incoming, outgoing]: [OwnedFd; 2]) -> Self {
        let incoming = BufReader::with_capacity(CAPACITY, incoming.into());
        Self { incoming, outgoing: outgoing.into() }
    }
}
