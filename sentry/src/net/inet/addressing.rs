//! What all Internet sockets have: the addresses of two ends, a hold on a port, and a route.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Arc;

use ravelin_abi::net::*;
use ravelin_abi::process::Caps;
use ravelin_abi::{Errno, Result};

use super::options::Settings;
use super::ports::{Binding, Lease};
use super::{Ports, address};
use crate::CurrentTask;
use crate::net::endpoint::Endpoint;
use crate::net::interface::Reach;
use crate::net::outside::Port;
use crate::net::{Address, Kind, NetworkNamespace};
use crate::snapshot::Persist;

#[derive(Clone, Persist)]
pub(super) struct Addressing {
    pub kind: Kind,
    pub network: Arc<NetworkNamespace>,
    pub settings: Settings,
    pub lease: Option<Arc<Lease>>,
    /// In a container, the same port on the host.
    #[persist(skip)]
    pub port: Option<Arc<Port>>,
    pub local: SocketAddr,
    pub remote: Option<SocketAddr>,
    /// The address given to `bind`, which is all that outlasts a connection.
    pub chosen: SocketAddr,
    /// Set if `IP_MULTICAST_IF` has chosen loopback: the address that it has named, if any.
    pub group_source: Option<IpAddr>,
}

/// Where something that is sent goes.
#[derive(Clone, Copy)]
pub(super) struct Path {
    /// The host chooses another for a target outside.
    pub source: IpAddr,
    pub target: SocketAddr,
    pub reach: Reach,
}

impl Addressing {
    pub fn new(endpoint: &Endpoint) -> Self {
        let (kind, network) = (endpoint.kind, endpoint.network.clone());
        let (local, mut settings) = (address::unspecified(kind.family), Settings::default());
        if kind.family == AF_INET6 && network.tunables.bindv6only.get() != 0 {
            settings.give_up_ipv4();
        }
        let (lease, port, remote, group_source) = (None, None, None, None);
        Self { kind, network, settings, lease, port, local, remote, chosen: local, group_source }
    }

    pub fn ports(&self) -> &Arc<Ports> {
        match self.kind {
            kind if kind.is_tcp() => &self.network.tcp_ports,
            kind if kind.is_ping() => &self.network.ping_ports,
            kind if kind.is_raw() => &self.network.raw_ports,
            _ => &self.network.udp_ports,
        }
    }

    /// Of the Internet sockets of IPv6, only those of TCP and UDP can also speak IPv4.
    pub fn is_v6_only(&self) -> bool {
        let is_dual = self.kind.is_tcp() || self.kind.is_udp();
        self.settings.is_on(SOL_IPV6, IPV6_V6ONLY) || (self.kind.family == AF_INET6 && !is_dual)
    }

    pub fn bind(
        &mut self,
        task: &CurrentTask,
        endpoint: &Arc<Endpoint>,
        address: &[u8],
    ) -> Result<()> {
        let wanted = self.parse_own(address)?;
        if self.kind.is_raw() {
            return self.bind_raw(wanted.ip());
        }
        let privileged = 1..self.network.tunables.ip_unprivileged_port_start.get();
        let is_privileged = privileged.contains(&wanted.port().into()) && !self.kind.is_ping();
        if is_privileged && !self.network.header.grants(task, Caps::NET_BIND_SERVICE) {
            return Err(Errno::EACCES);
        }
        if self.lease.is_some() || (wanted.is_ipv4() && self.is_v6_only()) {
            return Err(Errno::EINVAL);
        }
        if wanted.port() == 0 && self.settings.is_on(SOL_IP, IP_BIND_ADDRESS_NO_PORT) {
            self.local = wanted;
        } else {
            self.take_port(task, endpoint, wanted)?;
        }
        self.chosen = wanted;
        if wanted.is_ipv6() && !wanted.ip().is_unspecified() {
            self.settings.give_up_ipv4();
        }
        Ok(())
    }

    /// Decodes an address that the socket may be bound to.
    fn parse_own(&self, address: &[u8]) -> Result<SocketAddr> {
        let wanted = match address::parse(self.kind.family, address) {
            Err(Errno::EAFNOSUPPORT) if self.kind.family == AF_INET => {
                let wanted = address::parse_unspecified(address);
                wanted.filter(|it| it.ip().is_unspecified()).ok_or(Errno::EAFNOSUPPORT)?
            }
            wanted => wanted?,
        };
        let (ip, tunables) = (wanted.ip(), &self.network.tunables);
        let any =
            if ip.is_ipv4() { &tunables.ip_nonlocal_bind } else { &tunables.ipv6_nonlocal_bind };
        let is_free =
            [IP_FREEBIND, IP_TRANSPARENT].iter().any(|&it| self.settings.is_on(SOL_IP, it));
        let loopback = self.network.loopback.read();
        match loopback.owner_of(ip) {
            Some(Reach::Multicast)
                if ip.is_ipv6() && !self.kind.is_udp() && !self.kind.is_raw() =>
            {
                Err(Errno::EINVAL)
            }
            Some(Reach::Multicast | Reach::Broadcast) if self.kind.is_ping() => {
                Err(Errno::EADDRNOTAVAIL)
            }
            _ if ip.is_unspecified() || loopback.allows_bind(ip) || is_free || any.get() != 0 => {
                Ok(wanted)
            }
            // In a container, the host decides.
            _ if self.is_shared() && !self.kind.is_raw() => Ok(wanted),
            _ => Err(Errno::EADDRNOTAVAIL),
        }
    }

    /// A raw socket has no port to take, and can be bound again and again.
    fn bind_raw(&mut self, ip: IpAddr) -> Result<()> {
        match ip {
            _ if self.remote.is_some() => return Err(Errno::EINVAL),
            IpAddr::V4(_) if self.is_v6_only() => return Err(Errno::EADDRNOTAVAIL),
            _ => self.local.set_ip(ip),
        }
        self.chosen = self.local;
        self.lease.iter().for_each(|lease| lease.update(|it| it.address = self.local));
        Ok(())
    }

    /// Whether `ip` may be the source of what is sent. In a container, the host decides.
    pub fn could_be_own(&self, ip: IpAddr) -> bool {
        match self.is_shared() {
            _ if ip.is_unspecified() || ip.is_multicast() => false,
            true => true,
            false => self.network.is_local(ip),
        }
    }

    /// The lease on the socket's port. An unbound socket gets an ephemeral port.
    pub fn lease(&mut self, task: &CurrentTask, endpoint: &Arc<Endpoint>) -> Result<Arc<Lease>> {
        let any_port = (self.local.ip(), 0).into();
        self.lease.clone().map_or_else(|| self.take_port(task, endpoint, any_port), Ok)
    }

    /// What the table of ports is to know of the socket, if it has `address`.
    pub fn binding(
        &self,
        task: &CurrentTask,
        endpoint: &Arc<Endpoint>,
        address: SocketAddr,
    ) -> Binding {
        let (owner, options) = (task.credentials().uid.effective, *endpoint.options.lock());
        Binding {
            address,
            is_v6_only: self.is_v6_only(),
            shares_address: options.reuses_address || self.kind.is_raw(),
            shares_port: options.reuses_port,
            owner,
            is_listening: false,
            remote: None,
            endpoint: Arc::downgrade(endpoint),
        }
    }

    /// Takes a port in the Sentry's table alone.
    pub fn take_inner_port(
        &mut self,
        task: &CurrentTask,
        endpoint: &Arc<Endpoint>,
        address: SocketAddr,
    ) -> Result<Arc<Lease>> {
        let (binding, now) = (self.binding(task, endpoint, address), task.kernel().clocks().now());
        let lease = Arc::new(self.ports().claim(binding, self.ephemeral_ports(), now)?);
        self.local = lease.address;
        Ok(self.lease.insert(lease).clone())
    }

    /// The namespace's range, as narrowed by each bound of `IP_LOCAL_PORT_RANGE` that lies in it.
    fn ephemeral_ports(&self) -> RangeInclusive<u16> {
        let tunables = &self.network.tunables;
        let all =
            tunables.ip_local_port_first.get() as u16..=tunables.ip_local_port_last.get() as u16;
        let own = self.settings.value(SOL_IP, IP_LOCAL_PORT_RANGE).unwrap_or(0);
        let within = |port: u16| Some(port).filter(|it| all.contains(it));
        within(own as u16).unwrap_or(*all.start())
            ..=within((own >> 16) as u16).unwrap_or(*all.end())
    }

    /// The path of what is sent to `wanted`. `has_device` says that it must go through loopback.
    pub fn route(&self, wanted: SocketAddr, has_device: bool) -> Result<Path> {
        let own = self.local.ip();
        let usable = Some(own).filter(|&ip| self.could_be_own(ip));
        let source_for = |ip: IpAddr| usable.filter(|own| own.is_ipv4() == ip.is_ipv4());
        let target = match wanted.ip() {
            IpAddr::V6(ip) if ip.is_unspecified() && own.is_ipv4() => address::loopback(own),
            ip if ip.is_unspecified() => source_for(ip).unwrap_or(address::loopback(ip)),
            ip => ip,
        };
        match (own.is_ipv4(), target.is_ipv4()) {
            (true, false) => return Err(Errno::EAFNOSUPPORT),
            (false, true) if self.is_v6_only() => return Err(Errno::ENETUNREACH),
            _ if has_device
                && self.is_shared()
                && !target.is_loopback()
                && !target.is_multicast() =>
            {
                return Err(Errno::ENETUNREACH);
            }
            _ => {}
        }
        let group_source = self.group_source.filter(|_| target.is_multicast() && target.is_ipv4());
        let is_pinned = has_device || group_source.is_some() || self.chosen.ip().is_loopback();
        let (reach, usual) = self.reach(target, is_pinned)?;
        let source = source_for(target).or(group_source.filter(|it| !it.is_unspecified()));
        Ok(Path { source: source.unwrap_or(usual), target: (target, wanted.port()).into(), reach })
    }

    /// Who gets what is sent to `target`, and the source that it has if the socket has no address.
    fn reach(&self, target: IpAddr, is_pinned: bool) -> Result<(Reach, IpAddr)> {
        let (has_outside, loopback) =
            (self.network.outside().is_ok(), self.network.loopback.read());
        if self.is_shared() && !(is_pinned && target.is_multicast()) {
            // Traffic to a container's own address has that address as its source.
            let source = if target.is_loopback() { address::loopback(target) } else { target };
            return Ok((Reach::Outside, source));
        }
        // A machine with a way out has a default route, which brings back what it sends to a group.
        match loopback.route_to(target, is_pinned || has_outside)? {
            Some((reach, source)) if source.is_unspecified() && !is_pinned && has_outside => {
                Ok((reach, address::loopback(target)))
            }
            Some(found) => Ok(found),
            None if target.is_ipv6()
                && !loopback.has_ipv6()
                && (target.is_loopback() || !has_outside) =>
            {
                Err(Errno::EADDRNOTAVAIL)
            }
            None if is_pinned || !has_outside || target.is_loopback() || target.is_multicast() => {
                Err(Errno::ENETUNREACH)
            }
            None => Ok((Reach::Outside, address::loopback(target))),
        }
    }

    pub fn forget_peer(&mut self) {
        self.local.set_ip(self.chosen.ip());
        self.remote = None;
        self.lease.iter().for_each(|lease| lease.update(|it| it.address.set_ip(self.chosen.ip())));
    }

    /// Gives up a port that the guest did not choose.
    pub fn release_port(&mut self) {
        if self.chosen.port() == 0 {
            (self.lease, self.port) = (None, None);
        }
    }

    /// Copies the socket's current options to its port, where later binds check them.
    pub fn follow_options(&self, endpoint: &Endpoint) {
        self.port.iter().for_each(|port| port.apply_options(endpoint));
        let options = *endpoint.options.lock();
        if let Some(lease) = self.lease.as_ref().filter(|_| !self.kind.is_raw()) {
            lease.update(|it| {
                if std::ptr::eq(it.endpoint.as_ptr(), endpoint) {
                    (it.shares_address, it.shares_port) =
                        (options.reuses_address, options.reuses_port);
                }
            });
        }
    }

    pub fn local_address(&self) -> Address {
        address::encode(self.kind.family, self.local)
    }

    /// A socket that is connected to port zero has no peer to name.
    pub fn remote_address(&self) -> Result<Address> {
        let remote = self.remote.filter(|it| it.port() != 0).ok_or(Errno::ENOTCONN)?;
        Ok(address::encode(self.kind.family, remote))
    }
}
