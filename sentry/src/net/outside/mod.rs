//! The way out of the sandbox: host sockets that the network gofer or the launcher has made.
//!
//! The Sentry decides nothing here. It asks for an address, and moves bytes on what it is given.

mod link;

use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

pub use link::{Link, Tuning};
use ravelin_abi::{Errno, Result};
use ravelin_gofer::net::{Client, Connection, Notices, RESOLVER, Refusal, Transport};

use crate::dev::Poller;
use crate::wait::WaitQueue;

pub struct Outside {
    /// There is none if nothing is allowed.
    gofer: Option<Client>,
    /// For the refusals that there is no gofer to tell of.
    notices: Notices,
    poller: Arc<Poller>,
    max_links: usize,
    links: AtomicUsize,
}

impl Outside {
    /// `max_links` is the most host sockets that the guest may have at a time.
    pub fn new(gofer: Option<Client>, notices: Notices, max_links: usize) -> Arc<Self> {
        Arc::new(Self { gofer, notices, poller: Arc::default(), max_links, links: 0.into() })
    }

    /// Starts a connection whose events go to `waiters`, and gives the address that it comes from.
    pub(super) fn connect(
        self: &Arc<Self>,
        transport: Transport,
        target: SocketAddr,
        waiters: &WaitQueue,
    ) -> Result<(Link, IpAddr)> {
        let gofer = self.gofer_for(target)?;
        if self.links.load(Ordering::Relaxed) >= self.max_links {
            return Err(Errno::ENOBUFS);
        }
        let Connection { socket, source, is_relayed } = gofer.connect(transport, target)?;
        Ok((Link::new(self, socket, is_relayed, waiters)?, source))
    }

    /// Takes over a connection that has come to a published port.
    pub(super) fn adopt(self: &Arc<Self>, socket: OwnedFd, waiters: &WaitQueue) -> Result<Link> {
        Link::new(self, socket, false, waiters)
    }

    /// The address from which `target` would be reached.
    pub(super) fn route(&self, target: SocketAddr) -> Result<IpAddr> {
        self.gofer_for(target)?.route(target)
    }

    pub(super) fn has_resolver(&self) -> bool {
        self.gofer.is_some()
    }

    /// An eighth of the links is kept from callers, so that they cannot cut off the way out.
    pub(super) fn has_room_for_caller(&self) -> bool {
        self.links.load(Ordering::Relaxed) < self.max_links - self.max_links / 8
    }

    /// Refuses a datagram to a name server if there is no gofer, and tells which name it was for.
    pub(super) fn screen(&self, target: SocketAddr, datagram: &[u8]) -> Result<()> {
        if self.gofer.is_some() || target.port() != RESOLVER.port() {
            return Ok(());
        }
        if let Some(refusal) = Refusal::of_query(datagram) {
            self.notices.tell(&refusal);
        }
        Err(unreachable(target))
    }

    fn gofer_for(&self, target: SocketAddr) -> Result<&Client> {
        self.gofer.as_ref().ok_or_else(|| {
            if target.port() == RESOLVER.port() {
                self.notices.tell(&Refusal::AnyLookup);
            } else if !target.ip().is_loopback() {
                self.notices.tell(&Refusal::Address(target));
            }
            unreachable(target)
        })
    }
}

fn unreachable(target: SocketAddr) -> Errno {
    if target.ip().is_loopback() { Errno::ECONNREFUSED } else { Errno::ENETUNREACH }
}

pub fn errno(error: rustix::io::Errno) -> Errno {
    Errno::from_raw(error.raw_os_error())
}
