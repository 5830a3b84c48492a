//! The way out of the sandbox: host sockets that the network gofer or the launcher has made.
//!
//! The Sentry decides nothing here. It asks for an address, and moves bytes on what it is given.

mod link;
mod port;

use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

pub use link::{Link, Tuning, accept_from};
pub use port::Port;
use ravelin_abi::{Errno, Result};
use ravelin_gofer::net::{
    Authorities, AuthorityId, Client, Connection, Notices, RESOLVER, Refusal, Step, Subject,
    Transport, Verdict, shared,
};

use super::endpoint::Endpoint;
use crate::dev::Poller;
use crate::wait::WaitQueue;

pub enum Gofer {
    /// Makes the connections that its policy allows.
    Guarded(Client),
    /// Shares the network namespace of a container.
    Shared(Arc<shared::Client>),
}

/// Connects to the host's Unix sockets that are grants of their own.
pub trait NamedSockets: Send + Sync {
    fn connect(&self, grant: u32, is_datagram: bool) -> Result<OwnedFd>;
}

pub struct Outside {
    /// `None` if the policy allows nothing.
    gofer: Option<Gofer>,
    named: Option<Arc<dyn NamedSockets>>,
    /// Reports refusals when there is no gofer to report them.
    notices: Notices,
    poller: Arc<Poller>,
    max_links: usize,
    links: AtomicUsize,
}

impl Outside {
    /// `max_links` is the most host sockets that the guest may have at a time.
    pub fn new(
        gofer: Option<Gofer>,
        named: Option<Arc<dyn NamedSockets>>,
        notices: Notices,
        max_links: usize,
    ) -> Arc<Self> {
        Arc::new(Self { gofer, named, notices, poller: Arc::default(), max_links, links: 0.into() })
    }

    /// Starts a connection whose events go to `waiters`, and returns the address that it comes from.
    pub(super) fn connect(
        self: &Arc<Self>,
        transport: Transport,
        target: SocketAddr,
        waiters: &WaitQueue,
    ) -> Result<(Link, IpAddr)> {
        let gofer = self.gofer_for(transport, target)?;
        self.check_room()?;
        let Connection { socket, source, is_relayed } = gofer.connect(transport, target)?;
        Ok((Link::new(self, socket, is_relayed, waiters)?, source))
    }

    /// As [`Self::connect`], for TCP in a container, where the source port is the host's real one.
    pub(super) fn dial(
        self: &Arc<Self>,
        target: SocketAddr,
        waiters: &WaitQueue,
    ) -> Result<(Link, SocketAddr)> {
        self.check_room()?;
        let (source, socket) = self.shared()?.dial(target)?;
        Ok((self.adopt(socket, waiters)?, source))
    }

    /// Connects `endpoint` to the Unix socket that is this grant of `through`, or else of the sandbox.
    pub(super) fn connect_named(
        self: &Arc<Self>,
        through: Option<&Arc<dyn NamedSockets>>,
        grant: u32,
        endpoint: &Endpoint,
    ) -> Result<Link> {
        self.check_room()?;
        let named = through.or(self.named.as_ref()).ok_or(Errno::ECONNREFUSED)?;
        self.adopt(named.connect(grant, !endpoint.is_stream())?, &endpoint.waiters)
    }

    /// Takes over a host socket, such as a connection that has come to a listener.
    pub(super) fn adopt(self: &Arc<Self>, socket: OwnedFd, waiters: &WaitQueue) -> Result<Link> {
        Link::new(self, socket, false, waiters)
    }

    /// The address from which `target` would be reached.
    pub(super) fn route(&self, target: SocketAddr) -> Result<IpAddr> {
        match self.shared() {
            Ok(gofer) => gofer.route(target),
            Err(_) => self.gofer_for(Transport::Udp, target)?.route(target),
        }
    }

    pub(super) fn authorities(&self, id: Option<AuthorityId>) -> Result<Authorities> {
        match &self.gofer {
            Some(Gofer::Guarded(gofer)) => gofer.authorities(id),
            _ => Err(Errno::ENETDOWN),
        }
    }

    pub(super) fn has_resolver(&self) -> bool {
        matches!(self.gofer, Some(Gofer::Guarded(_)))
    }

    pub(super) fn is_shared(&self) -> bool {
        self.shared().is_ok()
    }

    pub(super) fn shared(&self) -> Result<&Arc<shared::Client>> {
        match &self.gofer {
            Some(Gofer::Shared(gofer)) => Ok(gofer),
            _ => Err(Errno::ENETDOWN),
        }
    }

    fn check_room(&self) -> Result<()> {
        (self.links.load(Ordering::Relaxed) < self.max_links).then_some(()).ok_or(Errno::ENOBUFS)
    }

    /// An eighth of the links is closed to inbound clients, so that they cannot block outbound ones.
    pub(super) fn has_room_for_inbound(&self) -> bool {
        self.links.load(Ordering::Relaxed) < self.max_links - self.max_links / 8
    }

    /// Refuses a datagram to a name server if there is no gofer, and tells which name it was for.
    pub(super) fn screen(&self, target: SocketAddr, datagram: &[u8]) -> Result<()> {
        if self.gofer.is_some() || target.port() != RESOLVER.port() {
            return Ok(());
        }
        if let Some(name) = Refusal::name_in_query(datagram) {
            self.notices.note(|| Subject::lookup(&name), Verdict::NO_RULE);
            self.notices.tell(&Refusal::Lookup(name));
        }
        Err(unreachable(target))
    }

    fn gofer_for(&self, transport: Transport, target: SocketAddr) -> Result<&Client> {
        if let Some(Gofer::Guarded(gofer)) = &self.gofer {
            return Ok(gofer);
        }
        self.notices.note(|| Subject::at(Step::Connect(transport), target), Verdict::NO_RULE);
        if transport == Transport::Icmp {
            self.notices.tell(&Refusal::Ping(target.ip()));
        } else if target.port() == RESOLVER.port() {
            self.notices.tell(&Refusal::AnyLookup);
        } else if !target.ip().is_loopback() {
            self.notices.tell(&Refusal::Address(target));
        }
        Err(unreachable(target))
    }
}

fn unreachable(target: SocketAddr) -> Errno {
    if target.ip().is_loopback() { Errno::ECONNREFUSED } else { Errno::ENETUNREACH }
}

/// Turns an IPv4-mapped IPv6 address into plain IPv4.
fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}
