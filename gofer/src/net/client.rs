//! The Sentry's end of the socket. It makes no host call but `write`, `recvmsg` and `close`.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Mutex;

use ravelin_abi::{Errno, Result};
use rustix::io::retry_on_intr;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::protocol::{Granted, MAX_MESSAGE, Request, Transport};
use crate::client::{lock, receive};

/// A connection to the network gofer. Its lock is a leaf, and is never held for a peer's answer.
pub struct Client(Mutex<OwnedFd>);

pub struct Connection {
    /// It does not block. Over TCP it may still be connecting.
    pub socket: OwnedFd,
    /// The host's address on the way to the peer.
    pub source: IpAddr,
    /// Whether `socket` is a Unix socket to the gofer.
    ///
    /// Such a stream opens with one byte: zero once the peer has answered, or else an errno. The
    /// gofer passes on the peer's end of data by a shutdown, and a reset or a refusal by closing.
    pub is_relayed: bool,
}

impl Client {
    pub fn new(socket: OwnedFd) -> Self {
        Self(Mutex::new(socket))
    }

    /// A refusal is `ECONNREFUSED` for a loopback address, and `ENETUNREACH` for any other.
    pub fn connect(&self, transport: Transport, target: SocketAddr) -> Result<Connection> {
        let (Granted { source, is_relayed }, socket) =
            self.call(Request::Connect(transport, target))?;
        Ok(Connection { socket: socket.ok_or(Errno::ENFILE)?, source, is_relayed })
    }

    /// The host's address on the way to `target`, if any port of that is allowed. Nothing is sent.
    pub fn route(&self, target: SocketAddr) -> Result<IpAddr> {
        self.call(Request::Route(target)).map(|(granted, _)| granted.source)
    }

    fn call(&self, request: Request) -> Result<(Granted, Option<OwnedFd>)> {
        exchange(&self.0, &request, &mut [0; MAX_MESSAGE])
    }
}

/// Sends a request, and takes its reply into `buffer`.
pub(super) fn exchange<T: DeserializeOwned>(
    socket: &Mutex<OwnedFd>,
    request: &impl Serialize,
    buffer: &mut [u8],
) -> Result<(T, Option<OwnedFd>)> {
    let (bytes, socket) = (postcard::to_stdvec(request).map_err(|_| Errno::EIO)?, lock(socket));
    retry_on_intr(|| rustix::io::write(&*socket, &bytes)).map_err(|_| Errno::ENETDOWN)?;
    let (len, mut fds) = receive(&socket, buffer)?;
    let reply: Result<_, i32> =
        postcard::from_bytes(&buffer[..len]).map_err(|_| Errno::ENETDOWN)?;
    Ok((reply.map_err(Errno::from_raw)?, fds.pop()))
}
