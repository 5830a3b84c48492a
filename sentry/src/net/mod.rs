//! Sockets: socket(7).
//!
//! | Type | Is |
//! | --- | --- |
//! | [`Socket`] | The open file. It does the waiting and the copying, alike for every protocol |
//! | `Protocol` | The rules of one kind of socket: names, connections, and where data goes |
//! | `Endpoint` | The part of a socket that others reach: its queue, its peer and its waiters |
//! | [`NetworkNamespace`] | An interface and ports, through which sockets find each other |
//! | `Link` | A host socket, which stands for a peer that is [`Outside`] |
//!
//! There are no packets: a send puts bytes straight on the receiver's queue. No thread holds the
//! locks of two endpoints, and nothing that can hold an open file is dropped under any lock.

mod budget;
mod control;
mod cork;
mod endpoint;
mod filter;
mod inet;
mod inherited;
mod interface;
mod metadata;
mod namespace;
mod netlink;
mod options;
mod outside;
mod protocol;
mod queue;
mod rights;
mod socket;
mod socket_table;
mod statistics;
mod summary;
mod transfer;
mod tunables;
mod unix;
mod urgent;

use std::sync::Arc;

pub use control::Ancillary;
pub use inet::{Published, connect_inside};
pub use inherited::{Listener, ListenerAddress};
pub use interface::{Interface, LOOPBACK_INDEX, LOOPBACK_NAME, Prefix};
pub use namespace::NetworkNamespace;
pub use netlink::KERNEL_PROTOCOLS as NETLINK_PROTOCOLS;
pub use outside::{Gofer, NamedSockets, Outside};
pub use protocol::Address;
use ravelin_abi::fs::OpenFlags;
use ravelin_abi::socket::SocketType;
use ravelin_abi::{Errno, Result, net};
use ravelin_gofer::net::{Authorities, AuthorityId};
pub use socket::Socket;
pub use statistics::Event;
pub use summary::Summary;
pub use transfer::Receipt;
pub use tunables::NetworkTunables;

use crate::CurrentTask;
use crate::limits::Limits;
use crate::snapshot::Persist;
use crate::vfs::File;
pub(crate) use endpoint::Endpoint;
pub(crate) use inet::{Datagram, Tcp};
pub(crate) use netlink::Netlink;
pub(crate) use protocol::Protocol;
pub(crate) use unix::Unix;

/// What all of a sandbox's sockets share, whatever their namespaces.
#[derive(Persist)]
pub struct Network {
    budget: Arc<budget::Budget>,
    in_flight: Arc<rights::InFlight>,
    #[persist(anew = from.blank.network().outside.clone())]
    outside: Arc<Outside>,
}

impl Network {
    /// Closes the Unix sockets that only each other's queues still hold.
    pub(crate) fn close_forgotten(&self) {
        self.in_flight.collect_cycles();
    }

    pub(crate) fn new(outside: Arc<Outside>, limits: &Limits) -> Self {
        Self { budget: Arc::new(budget::Budget::new(limits)), in_flight: Arc::default(), outside }
    }

    /// The certificate authorities that the network gofer wants the guest to trust. `id` is that of the
    /// sandbox's own, if it had one when it was saved.
    pub fn authorities(&self, id: Option<AuthorityId>) -> Result<Authorities> {
        self.outside.authorities(id)
    }
}

/// The arguments of `socket`.
#[derive(Clone, Copy, Debug, Persist)]
pub struct Kind {
    pub family: u32,
    pub style: SocketType,
    pub protocol: u32,
}

impl Kind {
    pub fn is_internet(self) -> bool {
        matches!(self.family, net::AF_INET | net::AF_INET6)
    }

    pub fn is_tcp(self) -> bool {
        self.is_internet() && self.style == SocketType::Stream
    }

    pub fn is_udp(self) -> bool {
        self.is_internet() && self.style == SocketType::Datagram && !self.is_icmp()
    }

    pub fn is_ping(self) -> bool {
        self.style == SocketType::Datagram && self.is_icmp()
    }

    pub fn is_raw(self) -> bool {
        self.is_internet() && self.style == SocketType::Raw
    }

    /// Whether the protocol is the ICMP of the family.
    pub fn is_icmp(self) -> bool {
        let is_v4 = self.family == net::AF_INET;
        let icmp = if is_v4 { net::IPPROTO_ICMP as u32 } else { net::IPPROTO_ICMPV6 };
        self.is_internet() && self.protocol == icmp
    }
}

pub fn open(task: &CurrentTask, kind: Kind, flags: OpenFlags) -> Result<Arc<File>> {
    let socket = match kind.family {
        net::AF_UNIX => Socket::new(Unix::new(task, kind)?),
        net::AF_INET | net::AF_INET6 => inet::open(task, kind)?,
        net::AF_NETLINK => netlink::open(task, kind)?,
        _ => return Err(Errno::EAFNOSUPPORT),
    };
    socket.endpoint().register(task)?;
    Ok(socket.into_file(task, flags))
}

/// Makes two sockets that are connected to each other.
pub fn open_pair(task: &CurrentTask, kind: Kind, flags: OpenFlags) -> Result<[Arc<File>; 2]> {
    if kind.family != net::AF_UNIX {
        return open(task, kind, flags).and(Err(Errno::EOPNOTSUPP));
    }
    Ok(Unix::pair(task, kind)?.map(|end| Socket::new(end).into_file(task, flags)))
}
