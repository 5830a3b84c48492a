//! One connected host socket. Nothing here waits.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use ravelin_abi::poll::Events;
use ravelin_abi::{Errno, Result};
use ravelin_platform::HostFile;
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{self, RecvFlags, Shutdown, sockopt};

use super::{Outside, errno};
use crate::sync::Mutex;
use crate::wait::WaitQueue;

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

    /// How connecting has ended, or `EAGAIN`. It can be asked until it has given an outcome.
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
        sockopt::socket_error(&self.socket).flatten().map_err(errno)
    }

    pub fn readiness(&self) -> Events {
        let interest = Events::READABLE | Events::WRITABLE | Events::RDHUP;
        let interest = PollFlags::from_bits_retain(interest.bits() as u16);
        let mut fds = [PollFd::new(&self.socket, interest)];
        match rustix::io::retry_on_intr(|| poll(&mut fds, Some(&Default::default()))) {
            Ok(_) => Events::from_bits_truncate(fds[0].revents().bits().into()),
            Err(_) => Events::ERR,
        }
    }

    /// Whether the gofer has closed its end, which it does early only to pass on a reset.
    pub fn is_cut_off(&self) -> bool {
        self.is_relayed && self.readiness().contains(Events::HUP)
    }

    pub fn unread_len(&self) -> usize {
        rustix::io::ioctl_fionread(&self.socket).map_or(0, |len| len as usize)
    }

    pub fn receive(&self, limit: usize, peek: bool) -> Result<Vec<u8>> {
        // The standard library promises exactly this capacity.
        let mut bytes = Vec::with_capacity(limit);
        let flags = if peek { RecvFlags::PEEK } else { RecvFlags::empty() };
        net::recv(&self.socket, spare_capacity(&mut bytes), flags).map_err(errno)?;
        Ok(bytes)
    }

    pub fn read(&self, buffer: &mut [u8]) -> Result<usize> {
        rustix::io::read(&self.socket, buffer).map_err(errno)
    }

    pub fn send(&self, bytes: &[u8]) -> Result<usize> {
        rustix::io::write(&self.socket, bytes).map_err(errno)
    }

    pub fn finish_sending(&self) -> Result<()> {
        net::shutdown(&self.socket, Shutdown::Write).map_err(errno)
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

impl Drop for Link {
    fn drop(&mut self) {
        self.outside.poller.forget(&self.socket);
        self.outside.links.fetch_sub(1, Ordering::Relaxed);
    }
}
