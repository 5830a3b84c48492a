//! TCP: tcp(7).
//!
//! Both ends are here, so a handshake, a FIN or a reset is a change to the peer's endpoint. Nothing
//! is ever lost or late. [`outside`] handles peers outside the sandbox.

mod backlog;
mod connect;
mod options;
mod outside;
mod peer;

use std::sync::Arc;

pub use backlog::Deferral;
use backlog::admit;
use peer::{end_if_finished, reset_peer, take_fin, tell};
use ravelin_abi::poll::Events;
use ravelin_abi::socket::{Linger, Shutdown};
use ravelin_abi::{Errno, Result, net};

pub(in crate::net) use self::options::{segment_size, window_of};
pub(in crate::net) use self::peer::abort_with;
use super::{Addressing, Lingering, address};
use crate::CurrentTask;
use crate::limits::{Quota, ResourceKind};
use crate::net::endpoint::{Endpoint, State};
use crate::net::options::Options;
use crate::net::protocol::{Outgoing, Protocol};
use crate::net::queue::{Delivery, Request};
use crate::net::{Address, Kind, Socket};
use crate::snapshot::{Early, Persist};
use crate::sync::{Mutex, rank};
use crate::time::Clocks;

#[derive(Persist)]
pub(crate) struct Tcp {
    endpoint: Arc<Endpoint>,
    #[persist(with = Early)]
    setup: Mutex<Setup, { rank::SOCKET }>,
    /// For the time for which the port lingers, and what that is charged to.
    #[persist(anew = from.blank.clocks().clone())]
    clocks: Clocks,
    quota: Quota,
}

#[derive(Persist)]
struct Setup {
    addressing: Addressing,
    phase: Phase,
    /// Whether a connection has begun, and its end has yet to release the port.
    is_port_in_use: bool,
    /// Whether a listener's next client should be from outside, so that neither kind is starved.
    favours_outside: bool,
}

/// How far `connect` has got, as the guest knows it. The connection itself may be further on.
#[derive(Clone, Copy, PartialEq, Eq, Persist)]
enum Phase {
    None,
    Started,
    Succeeded,
    /// The guest shut the socket down before it learned that connecting had failed.
    Abandoned,
}

pub fn open(task: &CurrentTask, kind: Kind) -> Socket {
    let endpoint = Endpoint::open(task, kind);
    let setup = Mutex::new(Setup::new(Addressing::new(&endpoint), Phase::None));
    let (clocks, quota) =
        (task.kernel().clocks().clone(), task.quota(ResourceKind::SocketData).clone());
    Socket::new(Tcp { endpoint, setup, clocks, quota })
}

impl Setup {
    fn new(addressing: Addressing, phase: Phase) -> Self {
        let is_port_in_use = phase != Phase::None;
        Self { addressing, phase, is_port_in_use, favours_outside: false }
    }
}

impl Tcp {
    /// Releases the port of a connection that has ended, unless the guest chose it. As on Linux,
    /// that happens once, so the port of a later `bind` stays.
    fn settle(&self, setup: &mut Setup) {
        if setup.is_port_in_use && !has_peer(&self.endpoint.lock()) {
            setup.is_port_in_use = false;
            if std::mem::take(&mut self.endpoint.lock().has_closed_first) {
                self.linger(&setup.addressing);
            }
            self.endpoint.lock().port = None;
            setup.addressing.release_port();
        }
    }

    /// Keeps the port of a connection that this end has closed first.
    fn linger(&self, addressing: &Addressing) -> Option<Lingering> {
        let ends = (addressing.local, addressing.remote?);
        let times = (self.clocks.now(), addressing.seconds(net::TCP_LINGER2));
        addressing.lease.as_ref()?.linger(&self.endpoint, ends, times, &self.quota)
    }

    /// Ends any connection or listening at once, and leaves the socket fit to start again.
    fn disconnect(&self, setup: &mut Setup) {
        setup.phase = Phase::None;
        let remains = self.endpoint.update(|state| {
            let old = std::mem::take(state);
            state.error = if has_peer(&old) { Some(Errno::ECONNRESET) } else { old.error };
            old
        });
        // A host socket cannot stop listening, but by being closed.
        setup.addressing.port.take_if(|_| remains.backlog.is_some());
        let was_open = std::mem::take(&mut setup.is_port_in_use) || remains.backlog.is_some();
        self.abort(remains, &setup.addressing);
        setup.addressing.forget_peer();
        if was_open {
            setup.addressing.release_port();
        }
    }

    /// Resets every connection in what `remains` of this socket's state.
    fn abort(&self, remains: State, addressing: &Addressing) {
        reset_peer(&self.endpoint, remains.peer);
        if let (Some(backlog), Some(lease)) = (remains.backlog, &addressing.lease) {
            lease.update(|binding| binding.is_listening = false);
            let waiting = backlog.overflow.iter().chain(&backlog.deferred).chain(&backlog.filtered);
            for unaccepted in backlog.pending.iter().chain(waiting) {
                reset_peer(unaccepted, unaccepted.close().peer);
            }
        }
    }
}

impl Protocol for Tcp {
    /// In a container, a listener listens on the host again. Any other port is bound when it is needed.
    fn restored(&self) -> Result<()> {
        let mut setup = self.setup.lock();
        let Some(limit) = self.endpoint.lock().backlog.as_ref().map(|it| it.limit) else {
            return Ok(());
        };
        let host_listener = self.listen_outside(&mut setup.addressing, limit)?;
        self.endpoint
            .lock()
            .backlog
            .iter_mut()
            .for_each(|it| it.host_listener = host_listener.clone());
        Ok(())
    }

    fn endpoint(&self) -> &Arc<Endpoint> {
        &self.endpoint
    }

    fn bind(&self, task: &CurrentTask, address: &[u8]) -> Result<()> {
        let mut setup = self.setup.lock();
        self.settle(&mut setup);
        setup.addressing.bind(task, &self.endpoint, address)
    }

    fn connect(&self, task: &CurrentTask, address: &[u8]) -> Result<()> {
        let mut setup = self.setup.lock();
        if address::family_of(address)? == net::AF_UNSPEC {
            self.disconnect(&mut setup);
            return Ok(());
        }
        match setup.phase {
            Phase::None if self.endpoint.lock().backlog.is_none() => {
                let was_bound = setup.addressing.lease.is_some();
                let started = self.start_connect(task, &mut setup.addressing, address);
                if started.is_err() && !was_bound {
                    setup.addressing.release_port();
                }
                started?;
                tie_port(&self.endpoint, &setup.addressing);
                (setup.phase, setup.is_port_in_use) = (Phase::Started, true);
                Err(Errno::EINPROGRESS)
            }
            Phase::Started => match self.complete_connect(&mut setup, false) {
                Err(Errno::EAGAIN) => Err(Errno::EALREADY),
                outcome => outcome,
            },
            Phase::Abandoned => Err(Errno::EINVAL),
            _ => Err(Errno::EISCONN),
        }
    }

    fn finish_connect(&self) -> Result<()> {
        self.complete_connect(&mut self.setup.lock(), true)
    }

    fn listen(&self, task: &CurrentTask, limit: usize) -> Result<()> {
        let mut setup = self.setup.lock();
        if setup.phase != Phase::None {
            return Err(Errno::EINVAL);
        }
        let lease = setup.addressing.lease(task, &self.endpoint)?;
        let host_listener = self.listen_outside(&mut setup.addressing, limit)?;
        let mut state = self.endpoint.lock();
        if state.backlog.is_none() {
            lease.listen(&self.endpoint, self.clocks.now())?;
        }
        let backlog = state.backlog.get_or_insert_default();
        (backlog.limit, backlog.host_listener) = (limit, host_listener);
        backlog.defer_time = setup.addressing.defer_time();
        drop(state);
        admit(&self.endpoint);
        Ok(())
    }

    fn accept(&self) -> Result<Socket> {
        let mut listener = self.setup.lock();
        listener.favours_outside ^= true;
        let endpoint = match listener.favours_outside {
            true => self.accept_outside().or_else(|error| self.accept_inside().or(Err(error))),
            false => self.accept_inside().or_else(|_| self.accept_outside()),
        }?;
        let (local, remote) = endpoint.lock().ends.take().ok_or(Errno::ECONNABORTED)?;
        let lease = listener.addressing.lease.as_ref();
        let lease =
            lease.and_then(|it| it.for_connection(&endpoint, (local, remote))).map(Arc::new);
        let mut addressing = Addressing {
            local,
            remote: Some(remote),
            lease,
            port: None,
            ..listener.addressing.clone()
        };
        addressing.chosen.set_port(0);
        tie_port(&endpoint, &addressing);
        let setup = Mutex::new(Setup::new(addressing, Phase::Succeeded));
        drop(listener);
        let accepted =
            Self { endpoint, setup, clocks: self.clocks.clone(), quota: self.quota.clone() };
        options::grow_send_buffer(&accepted.endpoint);
        accepted.apply_options();
        Ok(Socket::new(accepted))
    }

    fn send(&self, task: &CurrentTask, outgoing: Outgoing) -> Result<usize> {
        self.transmit(task, outgoing)
    }

    fn receive(&self, request: Request) -> Result<Delivery> {
        if let Some(link) = self.link() {
            return self.receive_outside(&link, request);
        }
        match self.endpoint.receive(request) {
            Ok(end) if end.bytes.is_empty() && self.endpoint.lock().backlog.is_some() => {
                Err(Errno::ENOTCONN)
            }
            Err(Errno::EAGAIN) if is_idle(&self.endpoint.lock()) => Err(Errno::ENOTCONN),
            outcome => outcome,
        }
    }

    fn read(&self, buffer: &mut [u8]) -> Option<Result<usize>> {
        self.read_outside(&*self.link()?, buffer)
    }

    fn shutdown(&self, how: Shutdown) -> Result<()> {
        if let Some(link) = self.link() {
            self.endpoint.update(|state| {
                state.shutdown |= how;
                state.has_sent_fin |= how.contains(Shutdown::WRITE);
            });
            return if how.contains(Shutdown::WRITE) { link.finish_sending() } else { Ok(()) };
        }
        let mut setup = self.setup.lock();
        let mut state = self.endpoint.lock();
        if state.backlog.is_some() || state.is_connecting {
            let ends = state.is_connecting || how.contains(Shutdown::READ);
            drop(state);
            if ends {
                self.disconnect(&mut setup);
            }
            return Ok(());
        }
        let peer = state.peer.clone();
        let sends_fin = peer.is_some() && how.contains(Shutdown::WRITE) && !state.has_sent_fin;
        state.has_sent_fin |= sends_fin;
        state.has_closed_first |= sends_fin && !state.has_fin;
        if setup.phase == Phase::Started {
            setup.phase = if peer.is_some() { Phase::Succeeded } else { Phase::Abandoned };
        }
        // As on Linux, the shutdown takes effect even if it fails with `ENOTCONN`.
        state.shutdown |= how;
        end_if_finished(&mut state);
        drop(state);
        self.endpoint.waiters.notify_all();
        let peer = peer.ok_or(Errno::ENOTCONN)?;
        if sends_fin {
            tell(&peer, &self.endpoint, take_fin);
        }
        Ok(())
    }

    fn local_address(&self) -> Address {
        self.setup.lock().addressing.local_address()
    }

    fn peer_address(&self) -> Result<Address> {
        let origin = self.origin()?;
        self.link();
        let state = self.endpoint.lock();
        if has_peer(&state) && !state.is_connecting { Ok(origin) } else { Err(Errno::ENOTCONN) }
    }

    fn origin(&self) -> Result<Address> {
        self.setup.lock().addressing.remote_address()
    }

    fn readiness(&self) -> Events {
        let Options { low_water, keeps_urgent_inline, .. } = *self.endpoint.options.lock();
        if let Some(link) = self.link() {
            return self.readiness_outside(&link, low_water);
        }
        let state = self.endpoint.lock();
        let mut ready = state.readiness();
        if let Some(backlog) = &state.backlog {
            let outside = backlog.host_listener.as_ref();
            let has_outside =
                || outside.is_some_and(|it| it.readiness().contains(Events::READABLE));
            let has_pending = !backlog.pending.is_empty() || has_outside();
            return if has_pending { Events::READABLE } else { Events::empty() };
        }
        if state.is_connecting {
            return ready;
        }
        let len =
            state.ordinary_len(false) + usize::from(keeps_urgent_inline && state.is_at_mark());
        if len < low_water && !ready.contains(Events::RDHUP) {
            ready -= Events::READABLE;
        }
        if state.peer.is_none() {
            ready |= Events::HUP;
        }
        // A send that is sure to fail does not wait.
        let fails = state.peer.is_none() || state.shutdown.contains(Shutdown::WRITE);
        ready.set(Events::WRITABLE, fails || self.endpoint.is_writable());
        ready
    }

    fn catch_up(&self) {
        if let Some(Err(error)) = self.link().map(|link| link.take_error()) {
            self.endpoint.lock().error = Some(error);
        }
    }

    fn apply_options(&self) {
        let setup = self.setup.lock();
        setup.addressing.follow_options(&self.endpoint);
        self.tune(&setup.addressing);
        self.advertise_window();
        let defer_time = setup.addressing.defer_time();
        if self.endpoint.lock().backlog.as_mut().map(|it| it.defer_time = defer_time).is_some() {
            backlog::retry_filtered(&self.endpoint);
        }
    }

    fn option(&self, level: u32, name: u32) -> Result<Vec<u8>> {
        let addressing = &self.setup.lock().addressing;
        match level {
            net::SOL_TCP => self.tcp_option(addressing, name),
            _ => addressing.option(&self.endpoint, level, name),
        }
    }

    fn set_option(&self, task: &CurrentTask, level: u32, name: u32, value: &[u8]) -> Result<()> {
        let mut setup = self.setup.lock();
        self.settle(&mut setup);
        match level {
            net::SOL_TCP => self.set_tcp_option(task, &mut setup, name, value),
            _ => setup.addressing.set_option(task, &self.endpoint, (level, name), value),
        }
    }
}

impl Drop for Tcp {
    fn drop(&mut self) {
        let is_abrupt = self.endpoint.options.lock().linger == Linger { enabled: 1, seconds: 0 };
        let (remains, setup) = (self.endpoint.close(), self.setup.lock());
        match &remains.peer {
            Some(peer) if remains.queue.is_empty() && !is_abrupt => {
                if !remains.has_fin && !remains.is_connecting {
                    let lingering = self.linger(&setup.addressing);
                    self.endpoint.lock().lingering = lingering;
                }
                tell(peer, &self.endpoint, take_fin);
            }
            None if remains.has_closed_first => drop(self.linger(&setup.addressing)),
            _ => self.abort(remains, &setup.addressing),
        }
    }
}

/// Has the end of a connection free its port at once, unless the guest chose the port.
fn tie_port(endpoint: &Endpoint, addressing: &Addressing) {
    if let Some(lease) = addressing.lease.as_ref().filter(|_| addressing.chosen.port() == 0) {
        let mut state = endpoint.lock();
        state.port = Some(lease.twin()).filter(|_| has_peer(&state));
    }
}

fn has_peer(state: &State) -> bool {
    state.peer.is_some() || state.link.is_some()
}

/// Whether a socket has no connection, and none that has ended.
fn is_idle(state: &State) -> bool {
    !has_peer(state) && !state.shutdown.contains(Shutdown::READ)
}
