//! One host socket. Nothing here waits.

use std::io::IoSliceMut;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use nix::sys::socket::{ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg};
use ravelin_abi::poll::Events;
use ravelin_abi::{Errno, Result};
use ravelin_platform::HostFile;
use rustix::buffer::spare_capacity;
use rustix::net::{self, RecvFlags, Shutdown, SocketFlags, sockopt};

use super::{Outside, canonical};
use crate::dev::host_readiness;
use crate::net::endpoint::Ends;
use crate::sync::Mutex;
use crate::wait::WaitQueue;

/// Room for all the control messages of a datagram.
const CONTROL_LEN: usize = 512;

pub struct Link {
    socket: HostFile,
    /// See [`ravelin_gofer::net::Connection::is_relayed`].
    is_relayed: bool,
    tuning: Mutex<Tuning>,
    outside: Arc<Outside>,
}

/// The guest's options that matter on a wire.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Tuning {
    pub sends_at_once: bool,
    pub resets_on_close: bool,
    /// Seconds before the first probe and between probes, and how many there are.
    pub keepalive: Option<[u32; 3]>,
}

impl Link {
    pub(super) fn new(
        outside: &Arc<Outside>,
        socket: OwnedFd,
        is_relayed: bool,
        waiters: &WaitQueue,
    ) -> Result<Self> {
        let socket = HostFile::new(socket);
        outside.poller.report(&socket, waiters.clone())?;
        outside.links.fetch_add(1, Ordering::Relaxed);
        Ok(Self { socket, is_relayed, tuning: Mutex::default(), outside: outside.clone() })
    }

    /// The outcome of connecting, or `EAGAIN`. Must not be called again after it gives an outcome.
    pub fn outcome(&self) -> Result<()> {
        if self.is_relayed {
            return match self.receive(1, false)?[..] {
                [0] => Ok(()),
                [error] => Err(Errno::from_raw(error.into())),
                _ => Err(Errno::ENETDOWN),
            };
        }
        if self.readiness().is_empty() { Err(Errno::EAGAIN) } else { self.take_error() }
    }

    pub fn take_error(&self) -> Result<()> {
        sockopt::socket_error(&self.socket).flatten().map_err(Errno::from)
    }

    pub fn readiness(&self) -> Events {
        let interest = Events::READABLE | Events::WRITABLE | Events::RDHUP;
        host_readiness(&self.socket, interest)
    }

    /// Whether the gofer has closed its end, which it does early only to pass on a reset.
    pub fn is_cut_off(&self) -> bool {
        self.is_relayed && self.readiness().contains(Events::HUP)
    }

    pub fn unread_len(&self) -> usize {
        rustix::io::ioctl_fionread(&self.socket).map_or(0, |len| len as usize)
    }

    pub fn receive(&self, limit: usize, peek: bool) -> Result<Vec<u8>> {
        if peek {
            let (mut bytes, control) = (vec![0; limit], &mut Default::default());
            let parts = &mut [IoSliceMut::new(&mut bytes)];
            let seen = net::recvmsg(&self.socket, parts, control, RecvFlags::PEEK)?;
            bytes.truncate(seen.bytes);
            return Ok(bytes);
        }
        // The standard library promises exactly this capacity.
        let mut bytes = Vec::with_capacity(limit);
        rustix::io::read(&self.socket, spare_capacity(&mut bytes))?;
        Ok(bytes)
    }

    /// Returns the sender, the bytes and the control messages. `rustix` cannot parse those of IP.
    /// From the error queue, the address is the one that the quoted datagram was sent to.
    pub fn receive_datagram(
        &self,
        limit: usize,
        flags: MsgFlags,
    ) -> Result<(SocketAddr, Vec<u8>, Vec<ControlMessageOwned>)> {
        let (mut bytes, mut control) = (vec![0; limit], [0; CONTROL_LEN]);
        let (socket, parts) = (self.socket.file().as_raw_fd(), &mut [IoSliceMut::new(&mut bytes)]);
        let received = recvmsg::<SockaddrStorage>(socket, parts, Some(&mut control), flags)?;
        let source = received.address.and_then(|it| {
            let v4 = it.as_sockaddr_in().map(|it| SocketAddr::from(*it));
            v4.or(it.as_sockaddr_in6().map(|it| SocketAddr::from(*it)))
        });
        let (len, notes) = (received.bytes, received.cmsgs()?.collect());
        bytes.truncate(len);
        Ok((canonical(source.ok_or(Errno::EAGAIN)?), bytes, notes))
    }

    /// Takes a listener's next connection, whose events go to `waiters`.
    pub fn accept(&self, waiters: &WaitQueue) -> Result<(Self, Ends)> {
        self.check_room_to_accept()?;
        let (socket, remote) = accept_from(&self.socket)?;
        let local = net::getsockname(&socket).and_then(SocketAddr::try_from)?;
        Ok((self.outside.adopt(socket, waiters)?, (canonical(local), remote)))
    }

    /// As [`Self::accept`], for a Unix socket.
    pub fn accept_unnamed(&self, waiters: &WaitQueue) -> Result<Self> {
        self.check_room_to_accept()?;
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        self.outside.adopt(net::accept_with(&self.socket, flags)?, waiters)
    }

    fn check_room_to_accept(&self) -> Result<()> {
        match self.outside.has_room_for_inbound() {
            true => Ok(()),
            false if self.readiness().is_empty() => Err(Errno::EAGAIN),
            false => Err(Errno::ENOBUFS),
        }
    }

    pub fn read(&self, buffer: &mut [u8]) -> Result<usize> {
        rustix::io::read(&self.socket, buffer).map_err(Errno::from)
    }

    pub fn send(&self, bytes: &[u8]) -> Result<usize> {
        rustix::io::write(&self.socket, bytes).map_err(Errno::from)
    }

    pub fn finish_sending(&self) -> Result<()> {
        net::shutdown(&self.socket, Shutdown::Write).map_err(Errno::from)
    }

    pub fn tune(&self, wanted: Tuning) {
        let (mut tuning, socket) = (self.tuning.lock(), &self.socket);
        if self.is_relayed || std::mem::replace(&mut *tuning, wanted) == wanted {
            return;
        }
        // The values have passed the same checks as the host makes.
        let _ = sockopt::set_tcp_nodelay(socket, wanted.sends_at_once);
        let _ = sockopt::set_socket_linger(socket, wanted.resets_on_close.then(Duration::default));
        let _ = sockopt::set_socket_keepalive(socket, wanted.keepalive.is_some());
        if let Some([idle, interval, count]) = wanted.keepalive {
            let _ = sockopt::set_tcp_keepidle(socket, Duration::from_secs(idle.into()));
            let _ = sockopt::set_tcp_keepintvl(socket, Duration::from_secs(interval.into()));
            let _ = sockopt::set_tcp_keepcnt(socket, count);
        }
    }
}

/// A listener's next connection, and where it comes from.
pub fn accept_from(listener: impl AsFd) -> rustix::io::Result<(OwnedFd, SocketAddr)> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let (socket, origin) = net::acceptfrom_with(listener, flags)?;
    Ok((socket, canonical(origin.ok_or(rustix::io::Errno::CONNABORTED)?.try_into()?)))
}

impl Drop for Link {
    fn drop(&mut self) {
        self.outside.poller.forget(&self.socket);
        self.outside.links.fetch_sub(1, Ordering::Relaxed);
    }
}
