//! Unix sockets: unix(7). Stream and sequenced-packet sockets make connections, and a datagram
//! socket only remembers whom to send to.

mod host;
mod names;
mod send;

use std::sync::{Arc, Weak};

pub(super) use host::Retry;
pub use names::AbstractNames;
use ravelin_abi::fs::{FdFlags, OpenFlags};
use ravelin_abi::poll::Events;
use ravelin_abi::socket::{PeerCredentials, Shutdown, SocketType};
use ravelin_abi::{Errno, Pid, Result, net};

use super::control::show;
use super::endpoint::{CAN_SEND, Endpoint, State};
use super::options::{Options, encode};
use super::protocol::{Outgoing, Protocol};
use super::queue::{Delivery, Request};
use super::rights::InFlight;
use super::{Address, Kind, Socket};
use crate::CurrentTask;
use crate::namespace::PidNumbers;
use crate::snapshot::Persist;
use crate::sync::{Mutex, rank};
use crate::task::{Credentials, PidFd, Task};
use crate::vfs::{self, Path};
use names::{Claim, Name};

/// Who made one end of a connection.
#[derive(Clone, Persist)]
pub struct Identity {
    pid: Pid,
    numbers: PidNumbers,
    who: Arc<Credentials>,
    /// The first thread of the process, for a pidfd.
    first: Weak<Task>,
}

impl Identity {
    fn of(task: &CurrentTask) -> Self {
        let pid = task.process().pid();
        let first = task.kernel().tasks().task(pid).as_ref().map_or(Weak::new(), Arc::downgrade);
        Self { pid, numbers: PidNumbers::of(task.process()), who: task.credentials(), first }
    }
}

#[derive(Persist)]
pub struct Unix {
    endpoint: Arc<Endpoint>,
    /// Held while the socket gets its name, starts to listen or connects.
    claim: Mutex<Option<Claim>, { rank::SOCKET }>,
    in_flight: Arc<InFlight>,
}

impl Unix {
    pub fn new(task: &CurrentTask, kind: Kind) -> Result<Self> {
        if !matches!(kind.protocol, 0 | net::AF_UNIX) {
            return Err(Errno::EPROTONOSUPPORT);
        }
        let style = if kind.style == SocketType::Raw { SocketType::Datagram } else { kind.style };
        let kind = Kind { style, protocol: 0, ..kind };
        let endpoint = Endpoint::open(task, kind);
        Ok(Self::around(endpoint, &task.kernel().network().in_flight))
    }

    fn around(endpoint: Arc<Endpoint>, in_flight: &Arc<InFlight>) -> Self {
        Self { endpoint, claim: Mutex::default(), in_flight: in_flight.clone() }
    }

    pub fn pair(task: &CurrentTask, kind: Kind) -> Result<[Self; 2]> {
        let ends = [Self::new(task, kind)?, Self::new(task, kind)?];
        for (end, other) in ends.iter().zip(ends.iter().rev()) {
            end.endpoint.register(task)?;
            let mut state = end.endpoint.lock();
            (state.peer, state.maker) = (Some(other.endpoint.clone()), Some(Identity::of(task)));
        }
        Ok(ends)
    }

    fn makes_connections(&self) -> bool {
        self.endpoint.kind.style != SocketType::Datagram
    }

    /// A socket with `SO_PASSCRED` is bound to an automatic name before it first sends or connects.
    fn name_if_needed(&self, task: &CurrentTask) -> Result<()> {
        let is_needed = self.endpoint.options.lock().passes_credentials;
        if is_needed { self.bind(task, &Name::Unnamed.address()) } else { Ok(()) }
    }

    fn call(&self, task: &CurrentTask, listener: &Arc<Endpoint>) -> Result<()> {
        let _setup = self.claim.lock();
        let eligible = match &mut *self.endpoint.lock() {
            State { peer: Some(_), .. } | State { host_peer: Some(_), .. } => Err(Errno::EISCONN),
            State { backlog: Some(_), .. } => Err(Errno::EINVAL),
            State { maker, .. } => {
                *maker = Some(Identity::of(task));
                Ok(())
            }
        };
        let (sizes, inherited) = (task.kernel().tunables(), *listener.options.lock());
        let mut options =
            Options::new(sizes.wmem_default.get() as usize, sizes.rmem_default.get() as usize);
        options.passes_credentials = inherited.passes_credentials;
        options.refuses_rights = inherited.refuses_rights;
        let mut accepted = State::with_peer(&self.endpoint);
        accepted.listener = Some(Arc::downgrade(listener));

        let mut state = listener.lock();
        (accepted.name, accepted.maker) = (state.name.clone(), state.maker.clone());
        let is_open = !state.shutdown.contains(Shutdown::READ);
        let backlog = state.backlog.as_mut().filter(|_| is_open).ok_or(Errno::ECONNREFUSED)?;
        if backlog.is_full() {
            state.add_blocked_sender(&self.endpoint);
            return Err(Errno::EAGAIN);
        }
        eligible?;
        let accepted =
            Endpoint::new(self.endpoint.network.clone(), listener.kind, options, accepted);
        accepted.register(task)?;
        backlog.pending.push_back(accepted.clone());
        drop(state);
        self.endpoint.update(|state| state.peer = Some(accepted));
        listener.announce_data();
        Ok(())
    }

    /// Who made the other end. A listener or a datagram socket reports its own `maker`.
    fn peer_identity(&self) -> Option<Identity> {
        let state = self.endpoint.lock();
        if state.backlog.is_some() || !self.makes_connections() {
            return state.maker.clone();
        }
        let other = state.peer.clone()?;
        drop(state);
        other.lock().maker.clone()
    }

    /// Changes a datagram socket's peer. Unread data is dropped, and the old peer gets `ECONNRESET`.
    fn redirect(&self, peer: Option<Arc<Endpoint>>) {
        let mut state = self.endpoint.lock();
        let stays = peer.as_ref().is_some_and(|peer| state.is_connected_to(peer));
        let old = std::mem::replace(&mut state.peer, peer).filter(|_| !stays);
        state.announce_room();
        let left = old.map(|old| (old, std::mem::take(&mut state.queue)));
        drop(state);
        self.endpoint.waiters.notify(CAN_SEND);
        if let Some((old, _unread)) = left.filter(|(_, unread)| !unread.is_empty()) {
            old.update(|state| {
                if state.is_connected_to(&self.endpoint) {
                    state.error = Some(Errno::ECONNRESET);
                }
            });
        }
    }
}

impl Protocol for Unix {
    fn endpoint(&self) -> &Arc<Endpoint> {
        &self.endpoint
    }

    fn bind(&self, task: &CurrentTask, address: &[u8]) -> Result<()> {
        let name = Name::parse(address)?;
        let already_named = if name == Name::Unnamed { Ok(()) } else { Err(Errno::EINVAL) };
        if self.endpoint.lock().name.is_some() && !matches!(name, Name::Path(_)) {
            return already_named;
        }
        // The file system's locks rank before the socket's, and its errors come first too.
        let claim = name.claim(task, &self.endpoint)?;
        let mut own = self.claim.lock();
        if self.endpoint.lock().name.is_some() {
            drop(own);
            if let Name::Path(path) = name {
                let _ = vfs::unlink(task, Path::new(path));
            }
            return already_named;
        }
        self.endpoint.lock().name = Some(claim.address.clone());
        *own = Some(claim);
        Ok(())
    }

    fn connect(&self, task: &CurrentTask, address: &[u8]) -> Result<()> {
        let disconnects = address.starts_with(&(net::AF_UNSPEC as u16).to_ne_bytes());
        if disconnects && !self.makes_connections() {
            self.redirect(None);
            return Ok(());
        }
        let name = Some(Name::parse(address)?).filter(|&it| it != Name::Unnamed);
        let name = name.ok_or(Errno::EINVAL)?;
        self.name_if_needed(task)?;
        let other = match name.find(task, &self.endpoint) {
            Err(Errno::ECONNREFUSED) if self.endpoint.is_stream() => {
                let host = name.find_on_host(task).ok_or(Errno::ECONNREFUSED)?;
                return self.call_host(task, host, name.address());
            }
            other => other?,
        };
        if self.makes_connections() {
            return self.call(task, &other);
        }
        self.check_accepts_sender(&other.lock())?;
        self.redirect(Some(other));
        Ok(())
    }

    fn listen(&self, task: &CurrentTask, limit: usize) -> Result<()> {
        if !self.makes_connections() {
            return Err(Errno::EOPNOTSUPP);
        }
        let _setup = self.claim.lock();
        let mut state = self.endpoint.lock();
        if state.name.is_none() || state.peer.is_some() || state.host_peer.is_some() {
            return Err(Errno::EINVAL);
        }
        state.maker = Some(Identity::of(task));
        state.backlog.get_or_insert_default().limit = limit;
        state.announce_room();
        Ok(())
    }

    fn accept(&self) -> Result<Socket> {
        if !self.makes_connections() {
            return Err(Errno::EOPNOTSUPP);
        }
        let mut state = self.endpoint.lock();
        let next = state.backlog.as_mut().ok_or(Errno::EINVAL)?.pending.pop_front();
        let accepted = next.ok_or(Errno::EAGAIN)?;
        state.announce_room();
        drop(state);
        accepted.lock().listener = None;
        Ok(Socket::new(Self::around(accepted, &self.in_flight)))
    }

    fn check_connected(&self) -> Result<()> {
        if self.endpoint.kind.style != SocketType::SeqPacket {
            return Ok(());
        }
        let mut state = self.endpoint.lock();
        state.take_error()?;
        state.peer.as_ref().map(drop).ok_or(Errno::ENOTCONN)
    }

    fn send(&self, task: &CurrentTask, outgoing: Outgoing) -> Result<usize> {
        if let Some(link) = self.host_link() {
            return self.send_to_host(link.as_deref(), outgoing);
        }
        match self.endpoint.is_stream() {
            true => self.send_bytes(task, outgoing),
            false => self.send_message(task, outgoing),
        }
    }

    fn receive(&self, request: Request) -> Result<Delivery> {
        if let Some(link) = self.host_link() {
            return self.receive_from_host(link.as_deref(), request);
        } else if self.makes_connections() && self.endpoint.lock().peer.is_none() {
            return Err(if self.endpoint.is_stream() { Errno::EINVAL } else { Errno::ENOTCONN });
        }
        self.endpoint.receive(request)
    }

    fn shutdown(&self, how: Shutdown) -> Result<()> {
        if let Some(link) = self.host_link().flatten().filter(|_| how.contains(Shutdown::WRITE)) {
            link.finish_sending()?;
        }
        let peer = self.endpoint.update(|state| {
            state.shutdown |= how;
            state.announce_room();
            state.peer.clone()
        });
        if let Some(peer) = peer.filter(|_| self.makes_connections()) {
            peer.update(|state| state.shutdown |= how.mirrored());
        }
        Ok(())
    }

    fn local_address(&self) -> Address {
        address_of(&self.endpoint)
    }

    fn peer_address(&self) -> Result<Address> {
        let state = self.endpoint.lock();
        let (peer, host_peer) = (state.peer.clone(), state.host_peer.clone());
        drop(state);
        peer.map(|peer| address_of(&peer)).or(host_peer).ok_or(Errno::ENOTCONN)
    }

    fn readiness(&self) -> Events {
        if let Some(link) = self.host_link() {
            return self.host_readiness(link.as_deref());
        }
        let state = self.endpoint.lock();
        let (mut ready, peer) = (state.readiness(), state.peer.clone());
        if state.backlog.is_some() {
            return ready;
        }
        drop(state);
        let has_room = match peer {
            Some(peer) if !self.makes_connections() => self.check_room(&mut peer.lock()).is_ok(),
            None if self.makes_connections() => return ready | Events::HUP | CAN_SEND,
            _ => true,
        };
        ready.set(CAN_SEND, has_room && self.endpoint.is_writable());
        ready
    }

    fn peer_option(&self, task: &CurrentTask, name: u32) -> Result<Vec<u8>> {
        let view = task.view();
        match (name, self.peer_identity()) {
            (net::SO_PEERCRED, None) => Ok(encode(PeerCredentials::NONE)),
            (_, None) => Err(Errno::ENODATA),
            (net::SO_PEERCRED, Some(Identity { pid, numbers, who, .. })) => {
                let (uid, gid) = (who.uid.effective, who.gid.effective);
                Ok(encode(show(&view, PeerCredentials { pid, uid, gid }, &numbers)))
            }
            (net::SO_PEERGROUPS, Some(Identity { who, .. })) => {
                Ok(who.groups.iter().flat_map(|&group| encode(view.show(group))).collect())
            }
            (_, Some(Identity { first, .. })) => {
                let peer = first.upgrade().ok_or(Errno::ESRCH)?;
                let pidfd = PidFd::open(task, &peer, false, OpenFlags::empty());
                task.files().install(task, pidfd, FdFlags::CLOEXEC).map(encode)
            }
        }
    }

    fn option(&self, _level: u32, _name: u32) -> Result<Vec<u8>> {
        Err(Errno::EOPNOTSUPP)
    }

    fn set_option(&self, _: &CurrentTask, _level: u32, _name: u32, _value: &[u8]) -> Result<()> {
        Err(Errno::EOPNOTSUPP)
    }
}

impl Drop for Unix {
    fn drop(&mut self) {
        close(&self.endpoint);
        self.in_flight.collect_cycles();
    }
}

fn close(endpoint: &Endpoint) {
    let remains = endpoint.close();
    if let Some(peer) = remains.peer.filter(|_| endpoint.kind.style != SocketType::Datagram) {
        peer.update(|state| {
            state.shutdown = Shutdown::all();
            if remains.queue.has_unread() || remains.listener.is_some() {
                state.error = Some(Errno::ECONNRESET);
            }
        });
    }
    remains.backlog.iter().flat_map(|backlog| &backlog.pending).for_each(|it| close(it));
}

fn address_of(endpoint: &Endpoint) -> Address {
    endpoint.lock().name.clone().unwrap_or_else(|| Name::Unnamed.address())
}
