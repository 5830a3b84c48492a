//! Who is bound to which port, for one protocol.

mod closed;

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::{Arc, Weak};

pub use closed::Lingering;
use foldhash::quality::FixedState;
use ravelin_abi::{Errno, Result, Uid};

use crate::net::endpoint::{Endpoint, Ends};
use crate::net::options::Options;
use crate::snapshot::Persist;
use crate::sync::Mutex;
use crate::time::Instant;

/// Set in the ids of accepted connections. They take no packets, so a search for a listener can
/// skip them, however many there are.
const ACCEPTED: u64 = 1 << 63;

#[derive(Clone, Persist)]
pub struct Binding {
    pub address: SocketAddr,
    pub is_v6_only: bool,
    /// `SO_REUSEADDR`.
    pub shares_address: bool,
    /// `SO_REUSEPORT`, which counts among the sockets of one owner.
    pub shares_port: bool,
    pub owner: Uid,
    pub is_listening: bool,
    /// The peer of a connected socket, which receives from no other. Port zero stands for any.
    pub remote: Option<SocketAddr>,
    pub endpoint: Weak<Endpoint>,
}

impl Binding {
    fn covers(&self, ip: IpAddr) -> bool {
        match self.address.ip() {
            own if !own.is_unspecified() => own == ip,
            IpAddr::V4(_) => ip.is_ipv4(),
            IpAddr::V6(_) => ip.is_ipv6() || !self.is_v6_only,
        }
    }

    fn excludes(&self, new: &Self) -> bool {
        let overlaps = self.covers(new.address.ip()) || new.covers(self.address.ip());
        let shares_address = self.shares_address && new.shares_address && !self.is_listening;
        let shares_port = self.shares_port && new.shares_port && self.owner == new.owner;
        overlaps && !shares_address && !shares_port
    }

    /// The binding of a connection of this socket, or of one that it has accepted.
    fn for_connection(&self, options: &Options, (address, remote): Ends) -> Self {
        let (shares_address, shares_port) = (options.reuses_address, options.reuses_port);
        let (remote, endpoint) = (Some(remote), Weak::new());
        Self {
            address,
            remote,
            shares_address,
            shares_port,
            is_listening: false,
            endpoint,
            ..*self
        }
    }

    fn takes(&self, source: SocketAddr, target: SocketAddr) -> bool {
        let is_peer =
            |it: SocketAddr| it.ip() == source.ip() && [0, source.port()].contains(&it.port());
        self.covers(target.ip()) && self.remote.is_none_or(is_peer)
    }

    /// Of the bindings that match a packet, the one with the highest precision gets it.
    fn precision(&self) -> (bool, bool, bool) {
        (self.remote.is_some(), !self.address.ip().is_unspecified(), self.address.is_ipv4())
    }
}

#[derive(Default, Persist)]
pub struct Ports(Mutex<Table>);

#[derive(Default, Persist)]
struct Table {
    /// By port, and then by age.
    bindings: BTreeMap<(u16, u64), Binding>,
    closed: closed::Closed,
    last_id: u64,
    next_ephemeral: u16,
}

impl Table {
    fn at(&self, port: u16) -> impl Iterator<Item = (u64, &Binding)> {
        self.up_to((port, u64::MAX))
    }

    fn up_to(&self, last: (u16, u64)) -> impl Iterator<Item = (u64, &Binding)> {
        self.bindings.range((last.0, 0)..=last).map(|(&(_, id), binding)| (id, binding))
    }

    /// The next port of `range` that is free, or else that only closed connections hold.
    fn free_port(&mut self, range: RangeInclusive<u16>, now: Instant) -> Option<u16> {
        let start =
            Some(self.next_ephemeral).filter(|it| range.contains(it)).unwrap_or(*range.start());
        let all = (start..=*range.end()).chain(*range.start()..start);
        let unused = all.filter(|&port| self.at(port).next().is_none());
        let free = unused.clone().find(|&port| self.closed.at(port, now).next().is_none());
        let port = free.or_else(|| unused.clone().next())?;
        self.next_ephemeral = port.wrapping_add(1);
        Some(port)
    }

    /// Whether another binding is in the way of `new`, which may be in the table itself.
    fn excludes(&self, new: &Binding, now: Instant) -> bool {
        let port = new.address.port();
        let all = self.at(port).map(|(_, old)| old).chain(self.closed.at(port, now));
        all.filter(|&old| !std::ptr::eq(old, new)).any(|old| old.excludes(new))
    }
}

impl Ports {
    /// Takes the port of `binding`, or a free one among the `ephemeral` if that is zero.
    pub fn claim(
        self: &Arc<Self>,
        mut binding: Binding,
        ephemeral: RangeInclusive<u16>,
        now: Instant,
    ) -> Result<Lease> {
        let mut table = self.0.lock();
        table.closed.trim(now, u64::MAX);
        match binding.address.port() {
            0 => {
                binding.address.set_port(table.free_port(ephemeral, now).ok_or(Errno::EADDRINUSE)?)
            }
            _ if table.excludes(&binding, now) => return Err(Errno::EADDRINUSE),
            _ => {}
        }
        table.last_id += 1;
        let (address, id) = (binding.address, table.last_id);
        table.bindings.insert((address.port(), id), binding);
        Ok(Lease { ports: self.clone(), address, id })
    }

    /// The addresses on which something listens at `port`.
    pub fn listening_at(&self, port: u16) -> Vec<IpAddr> {
        let table = self.0.lock();
        table
            .up_to((port, ACCEPTED))
            .filter(|(_, it)| it.is_listening)
            .map(|(_, it)| it.address.ip())
            .collect()
    }

    /// The socket that gets what goes from `source` to `target`, among those that are `listening`
    /// or those that are not, if `target` is an address of the sandbox.
    pub fn find(
        &self,
        source: SocketAddr,
        target: SocketAddr,
        listening: bool,
    ) -> Option<Arc<Endpoint>> {
        let table = self.0.lock();
        let takers = table
            .up_to((target.port(), ACCEPTED))
            .filter(|(_, it)| it.is_listening == listening && it.takes(source, target));
        // Sockets that share a port each get a fixed part of the sources. Else the newest wins.
        let hash =
            |id, it: &Binding| it.shares_port.then(|| FixedState::default().hash_one((id, source)));
        takers.max_by_key(|&(id, it)| (it.precision(), hash(id, it)))?.1.endpoint.upgrade()
    }

    /// Every socket that takes what goes from `source` to `target`.
    pub fn find_all(&self, source: SocketAddr, target: SocketAddr) -> Vec<Arc<Endpoint>> {
        self.select(target.port(), |it| it.takes(source, target))
    }

    /// The sockets that have last connected from `local` to `remote`.
    pub fn connected(&self, local: SocketAddr, remote: SocketAddr) -> Vec<Arc<Endpoint>> {
        self.select(local.port(), |it| it.remote == Some(remote) && it.covers(local.ip()))
    }

    fn select(&self, port: u16, is_wanted: impl Fn(&Binding) -> bool) -> Vec<Arc<Endpoint>> {
        let table = self.0.lock();
        table
            .at(port)
            .filter(|(_, it)| is_wanted(it))
            .filter_map(|(_, it)| it.endpoint.upgrade())
            .collect()
    }
}

/// A hold on a port. Dropping it frees the port.
#[derive(Persist)]
pub struct Lease {
    ports: Arc<Ports>,
    pub address: SocketAddr,
    id: u64,
}

impl Lease {
    /// A hold on the same port, for a connection that has been accepted.
    pub fn for_connection(&self, endpoint: &Arc<Endpoint>, (local, remote): Ends) -> Option<Self> {
        let options = *endpoint.options.lock();
        let mut table = self.ports.0.lock();
        let own = table.bindings.get(&(self.address.port(), self.id))?;
        let binding = Binding {
            endpoint: Arc::downgrade(endpoint),
            ..own.for_connection(&options, (local, remote))
        };
        table.last_id += 1;
        let (address, id) =
            (SocketAddr::new(local.ip(), self.address.port()), table.last_id | ACCEPTED);
        table.bindings.insert((address.port(), id), binding);
        Some(Self { ports: self.ports.clone(), address, id })
    }

    /// Another hold on the same binding. Dropping either frees the port.
    pub fn twin(&self) -> Self {
        Self { ports: self.ports.clone(), ..*self }
    }

    pub fn update(&self, change: impl FnOnce(&mut Binding)) {
        self.ports.0.lock().bindings.get_mut(&(self.address.port(), self.id)).map(change);
    }

    /// Starts to take connections. Of the sockets that share an address, only one can.
    pub fn listen(&self, endpoint: &Arc<Endpoint>, now: Instant) -> Result<()> {
        let (key, mut table) = ((self.address.port(), self.id), self.ports.0.lock());
        let own = table.bindings.get(&key).ok_or(Errno::EINVAL)?;
        if own.is_listening || table.excludes(own, now) {
            return Err(Errno::EADDRINUSE);
        }
        let own = table.bindings.get_mut(&key).ok_or(Errno::EINVAL)?;
        (own.is_listening, own.remote, own.endpoint) = (true, None, Arc::downgrade(endpoint));
        Ok(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.ports.0.lock().bindings.remove(&(self.address.port(), self.id));
    }
}
