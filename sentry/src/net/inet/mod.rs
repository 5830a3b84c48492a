//! TCP, UDP, ICMP and raw sockets over IPv4 and IPv6: ip(7) and ipv6(7).
//!
//! Inside the kernel an IPv4 address is always an IPv4 address, whichever family of socket has it.

pub mod address;
mod addressing;
mod connect_inside;
mod datagram;
mod multicast;
mod options;
mod packet;
mod ports;
mod publish;
mod shared;
mod tcp;
mod wire;

use std::net::SocketAddr;

use addressing::{Addressing, Path};
pub use connect_inside::connect_inside;
pub(crate) use datagram::Datagram;
pub use datagram::PublishedPort;
pub use multicast::{Groups, Interests};
pub use packet::Packet;
pub use ports::{Lease, Lingering, Ports};
pub use publish::Published;
use ravelin_abi::socket::SocketType;
use ravelin_abi::{Errno, Result, net};
pub use tcp::Deferral;
pub(crate) use tcp::Tcp;
pub(super) use tcp::{abort_with, segment_size, window_of};

use super::{Kind, Socket};
use crate::CurrentTask;

const TCP: u32 = net::IPPROTO_TCP as u32;
const UDP: u32 = net::IPPROTO_UDP as u32;

/// A TCP socket that has `address`, but no port in the sandbox.
pub(super) fn open_inherited(task: &CurrentTask, kind: Kind, address: SocketAddr) -> Socket {
    tcp::open_at(task, Kind { protocol: TCP, ..kind }, Some(address))
}

pub fn open(task: &CurrentTask, kind: Kind) -> Result<Socket> {
    match (kind.style, kind.protocol) {
        (_, protocol) if protocol >= net::IPPROTO_MAX as u32 => Err(Errno::EINVAL),
        (SocketType::Stream, 0 | TCP) => Ok(tcp::open(task, Kind { protocol: TCP, ..kind })),
        (SocketType::Datagram, 0 | UDP) => datagram::open(task, Kind { protocol: UDP, ..kind }),
        (SocketType::Datagram, _) if kind.is_ping() => datagram::open(task, kind),
        (SocketType::Raw, 1..) => datagram::open(task, kind),
        (SocketType::SeqPacket, _) => Err(Errno::ESOCKTNOSUPPORT),
        _ => Err(Errno::EPROTONOSUPPORT),
    }
}
