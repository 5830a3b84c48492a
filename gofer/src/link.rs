//! Carries the Sentry's requests to the gofer, one at a time, and brings back the replies.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use ravelin_abi::{Errno, Result};
use rustix::io::retry_on_intr;
use serde::de::DeserializeOwned;

use crate::pipes::Pipes;
use crate::protocol::{MAX_MESSAGE, Message, Request};
use crate::scm_rights;

/// A short command makes fewer requests, and would not earn back the setting up of [`Pipes`].
const REQUESTS_BEFORE_PIPES: u64 = 256;

pub struct Link {
    socket: Arc<OwnedFd>,
    pipes: Option<Pipes>,
    buffer: Box<[u8]>,
    requests: u64,
}

impl Link {
    pub fn new(socket: Arc<OwnedFd>) -> Self {
        Self { socket, pipes: None, buffer: ravelin_wire::buffer(MAX_MESSAGE).into(), requests: 0 }
    }

    /// Returns `None`, having sent nothing, if the message is too long. Descriptors are missing from
    /// the result if the Sentry has no room for them.
    pub fn exchange<T: DeserializeOwned>(
        &mut self,
        message: &Message,
    ) -> Option<Result<(T, Vec<OwnedFd>)>> {
        self.requests += 1;
        if self.requests == REQUESTS_BEFORE_PIPES {
            self.pipes = self.switch_to_pipes();
        }
        let len = postcard::to_slice(message, &mut self.buffer).ok()?.len();
        Some(match self.round_trip::<Result<T, i32>>(len, message.request.needs_socket()) {
            Ok((reply, fds)) => reply.map(|reply| (reply, fds)).map_err(Errno::from_raw),
            Err(_) => Err(Errno::EIO),
        })
    }

    /// Sends the first `len` bytes of the buffer.
    fn round_trip<T: DeserializeOwned>(
        &mut self,
        len: usize,
        needs_socket: bool,
    ) -> io::Result<(T, Vec<OwnedFd>)> {
        let Self { socket, pipes, buffer, .. } = self;
        match pipes {
            Some(pipes) => pipes.send(&buffer[..len])?,
            None => _ = retry_on_intr(|| rustix::io::write(&*socket, &buffer[..len]))?,
        }
        if let Some(pipes) = pipes.as_mut().filter(|_| !needs_socket) {
            return Ok((ravelin_wire::decode(&pipes.receive()?)?, Vec::new()));
        }
        let (len, fds) = scm_rights::receive(socket, buffer)?;
        Ok((ravelin_wire::decode(&buffer[..len])?, fds))
    }

    /// This takes two requests, since the gofer must stay on the socket if the pipes do not arrive.
    fn switch_to_pipes(&mut self) -> Option<Pipes> {
        let mut ask = |request: Request| self.exchange::<()>(&request.into())?.ok();
        let ends: [OwnedFd; 2] = ask(Request::MakePipes)?.1.try_into().ok()?;
        ask(Request::UsePipes).map(|_| ends.into())
    }
}
