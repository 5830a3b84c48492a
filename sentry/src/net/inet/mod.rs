//! TCP and UDP over IPv4 and IPv6: ip(7) and ipv6(7). The only interface is loopback.
//!
//! Inside the kernel an IPv4 address is always an IPv4 address, whichever family of socket has it.

pub mod address;
mod options;
mod packet;
mod ports;
mod publish;
mod tcp;
mod udp;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

pub use packet::Packet;
pub use ports::Ports;
pub use publish::Published;
use ravelin_abi::process::Caps;
use ravelin_abi::socket::SocketType;
use ravelin_abi::{Errno, Result, net};

use super::endpoint::Endpoint;
use super::{Address, Kind, Socket};
use crate::CurrentTask;
use options::Settings;
use ports::{Binding, Lease};

const TCP: u32 = net::IPPROTO_TCP as u32;
const UDP: u32 = net::IPPROTO_UDP as u32;
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

pub fn open(task: &CurrentTask, kind: Kind) -> Result<Socket> {
    match (kind.style, kind.protocol) {
        (_, protocol) if protocol >= net::IPPROTO_MAX as u32 => Err(Errno::EINVAL),
        (SocketType::Stream, 0 | TCP) => Ok(tcp::open(task, Kind { protocol: TCP, ..kind })),
        (SocketType::Datagram, 0 | UDP) => Ok(udp::open(task, Kind { protocol: UDP, ..kind })),
        (SocketType::SeqPacket, _) => Err(Errno::ESOCKTNOSUPPORT),
        (SocketType::Raw, 1..) => Err(Errno::EPERM),
        _ => Err(Errno::EPROTONOSUPPORT),
    }
}

/// What TCP and UDP sockets both have: the addresses of two ends, and a hold on a port.
#[derive(Clone)]
struct Addressing {
    family: u32,
    ports: Arc<Ports>,
    settings: Settings,
    /// Accepted connections share their listener's.
    lease: Option<Arc<Lease>>,
    local: SocketAddr,
    remote: Option<SocketAddr>,
}

impl Addressing {
    fn new(family: u32, ports: &Arc<Ports>) -> Self {
        let (local, settings) = (address::unspecified(family), Settings::default());
        Self { family, ports: ports.clone(), settings, lease: None, local, remote: None }
    }

    fn bind(&mut self, task: &CurrentTask, endpoint: &Arc<Endpoint>, address: &[u8]) -> Result<()> {
        let wanted = address::parse(self.family, address)?;
        if !wanted.ip().is_unspecified() && !wanted.ip().is_loopback() {
            return Err(Errno::EADDRNOTAVAIL);
        }
        if (1..FIRST_UNPRIVILEGED_PORT).contains(&wanted.port())
            && !task.credentials().has(Caps::NET_BIND_SERVICE)
        {
            return Err(Errno::EACCES);
        }
        if self.lease.is_some() || (wanted.is_ipv4() && self.settings.is_v6_only()) {
            return Err(Errno::EINVAL);
        }
        self.take_port(task, endpoint, wanted)?;
        if wanted.is_ipv6() && !wanted.ip().is_unspecified() {
            self.settings.give_up_ipv4();
        }
        Ok(())
    }

    /// The hold on the socket's port. One that has none gets any.
    fn lease(&mut self, task: &CurrentTask, endpoint: &Arc<Endpoint>) -> Result<Arc<Lease>> {
        self.lease.clone().map_or_else(|| self.take_port(task, endpoint, self.local), Ok)
    }

    fn take_port(
        &mut self,
        task: &CurrentTask,
        endpoint: &Arc<Endpoint>,
        address: SocketAddr,
    ) -> Result<Arc<Lease>> {
        let (options, owner) = (*endpoint.options.lock(), task.credentials().uid.effective);
        let lease = Arc::new(self.ports.claim(Binding {
            address,
            is_v6_only: self.settings.is_v6_only(),
            shares_address: options.reuses_address,
            shares_port_with: options.reuses_port.then_some(owner),
            is_listening: false,
            remote: None,
            endpoint: Arc::downgrade(endpoint),
        })?);
        self.local = lease.address;
        Ok(self.lease.insert(lease).clone())
    }

    /// The source and destination of what is sent to `wanted`. The source may lack its port,
    /// and is the host's to choose for a destination outside.
    fn route(&self, wanted: SocketAddr) -> Result<(IpAddr, SocketAddr)> {
        let (bound, loopback) = (self.bound().ip(), address::loopback(wanted.ip()));
        let takes_both = bound.is_ipv6() && bound.is_unspecified() && !self.settings.is_v6_only();
        let target = if wanted.ip().is_unspecified() { loopback } else { wanted.ip() };
        if (bound.is_loopback() && !target.is_loopback())
            || (bound.is_ipv4() != target.is_ipv4() && !takes_both)
        {
            return Err(Errno::ENETUNREACH);
        }
        Ok((if bound.is_unspecified() { loopback } else { bound }, (target, wanted.port()).into()))
    }

    /// The address that was bound, which `local` narrows while there is a peer.
    fn bound(&self) -> SocketAddr {
        self.lease.as_ref().map_or(address::unspecified(self.family), |lease| lease.address)
    }

    fn forget_peer(&mut self) {
        (self.local, self.remote) = (self.bound(), None);
    }

    fn local_address(&self) -> Address {
        address::encode(self.family, self.local)
    }

    fn remote_address(&self) -> Result<Address> {
        self.remote.map(|remote| address::encode(self.family, remote)).ok_or(Errno::ENOTCONN)
    }
}
