//! TCP: tcp(7).
//!
//! Both ends are here, so a handshake, a FIN or a reset is a change to the peer's endpoint. Nothing
//! is ever lost or late, and a closed connection does not linger in `TIME_WAIT`. A peer that is
//! not here is the business of [`outside`].

mod call;
mod outside;
mod peer;

use std::sync::Arc;

use call::admit;
use peer::{end_if_finished, reset_peer, take_fin, tell};
use ravelin_abi::poll::Events;
use ravelin_abi::socket::{Linger, Shutdown};
use ravelin_abi::{Errno, Result, net};

use super::{Addressing, address};
use crate::CurrentTask;
use crate::net::endpoint::{Endpoint, State};
use crate::net::options::Options;
use crate::net::protocol::{Outgoing, Protocol};
use crate::net::queue::{Delivery, Request};
use crate::net::{Address, Kind, Socket};
use crate::sync::{Mutex, rank};

/// What Linux's buffers grow to on loopback.
const SEND_BUFFER: usize = 2_626_560;
const RECEIVE_BUFFER: usize = 131_072;

struct Tcp {
    endpoint: Arc<Endpoint>,
    setup: Mutex<Setup, { rank::SOCKET }>,
}

struct Setup {
    addressing: Addressing,
    call: Call,
    /// Whether a listener's next caller should be from outside, so that neither kind is starved.
    favours_outside: bool,
}

/// How far `connect` has got, as the guest knows it. The connection itself may be further on.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Call {
    None,
    Started,
    Succeeded,
    /// It had failed, unknown to the guest, when that shut the socket down.
    Abandoned,
}

pub fn open(task: &CurrentTask, kind: Kind) -> Socket {
    let mut options = Options::default();
    (options.send_buffer, options.receive_buffer) = (SEND_BUFFER, RECEIVE_BUFFER);
    let addressing = Addressing::new(task, kind);
    let setup = Mutex::new(Setup { addressing, call: Call::None, favours_outside: false });
    Socket::new(Tcp { endpoint: Endpoint::new(kind, options, State::default()), setup })
}

impl Tcp {
    /// Gives up the port of a connection that has ended, unless the guest chose it.
    fn settle(&self, setup: &mut Setup) {
        let state = self.endpoint.lock();
        if setup.call != Call::None && !has_peer(&state) {
            drop(state);
            setup.addressing.release_port();
        }
    }

    /// Ends any connection or listening at once, and leaves the socket fit to start again.
    fn disconnect(&self, setup: &mut Setup) {
        setup.call = Call::None;
        let remains = self.endpoint.update(|state| {
            let old = std::mem::take(state);
            state.error = if has_peer(&old) { Some(Errno::ECONNRESET) } else { old.error };
            old
        });
        // A host socket cannot stop listening, but by being closed.
        setup.addressing.port.take_if(|_| remains.backlog.is_some());
        self.abort(remains, &setup.addressing);
        setup.addressing.forget_peer();
    }

    /// Resets every connection in what `remains` of this socket's state.
    fn abort(&self, remains: State, addressing: &Addressing) {
        reset_peer(&self.endpoint, remains.peer);
        if let (Some(backlog), Some(lease)) = (remains.backlog, &addressing.lease) {
            lease.update(|binding| binding.is_listening = false);
            for unaccepted in backlog.pending.iter().chain(&backlog.overflow) {
                reset_peer(unaccepted, unaccepted.close().peer);
            }
        }
    }
}

impl Protocol for Tcp {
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
        match setup.call {
            Call::None if self.endpoint.lock().backlog.is_none() => {
                self.start_call(task, &mut setup.addressing, address)?;
                setup.call = Call::Started;
                Err(Errno::EINPROGRESS)
            }
            Call::Started => match self.finish_call(&mut setup, false) {
                Err(Errno::EAGAIN) => Err(Errno::EALREADY),
                outcome => outcome,
            },
            Call::Abandoned => Err(Errno::EINVAL),
            _ => Err(Errno::EISCONN),
        }
    }

    fn finish_connect(&self) -> Result<()> {
        self.finish_call(&mut self.setup.lock(), true)
    }

    fn listen(&self, task: &CurrentTask, limit: usize) -> Result<()> {
        let mut setup = self.setup.lock();
        if setup.call != Call::None {
            return Err(Errno::EINVAL);
        }
        let lease = setup.addressing.lease(task, &self.endpoint)?;
        let door = self.listen_outside(&mut setup.addressing, limit)?;
        let mut state = self.endpoint.lock();
        if state.backlog.is_none() {
            lease.listen(&self.endpoint)?;
        }
        let backlog = state.backlog.get_or_insert_default();
        (backlog.limit, backlog.door) = (limit, door);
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
        let mut addressing =
            Addressing { local, remote: Some(remote), port: None, ..listener.addressing.clone() };
        addressing.chosen.set_port(0);
        let setup = Mutex::new(Setup { addressing, call: Call::Succeeded, favours_outside: false });
        drop(listener);
        let accepted = Self { endpoint, setup };
        accepted.retune();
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
            self.endpoint.update(|state| state.shutdown |= how);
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
        let (peer, sends_fin) =
            (state.peer.clone(), (how - state.shutdown).contains(Shutdown::WRITE));
        if setup.call == Call::Started {
            setup.call = if peer.is_some() { Call::Succeeded } else { Call::Abandoned };
        }
        // It takes effect even where it fails.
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
            let has_callers = !backlog.pending.is_empty()
                || backlog
                    .door
                    .as_ref()
                    .is_some_and(|it| it.readiness().contains(Events::READABLE));
            return if has_callers { Events::READABLE } else { Events::empty() };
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

    fn retune(&self) {
        let setup = self.setup.lock();
        setup.addressing.follow_options(&self.endpoint);
        self.tune(&setup.addressing);
    }

    fn option(&self, level: u32, name: u32) -> Result<Vec<u8>> {
        self.setup.lock().addressing.settings.get(self.endpoint.kind, level, name)
    }

    fn set_option(&self, _: &CurrentTask, level: u32, name: u32, value: &[u8]) -> Result<()> {
        let mut setup = self.setup.lock();
        self.settle(&mut setup);
        let addressing = &mut setup.addressing;
        addressing.set_option(self.endpoint.kind, level, name, value)?;
        let is_corked = addressing.settings.is_on(net::SOL_TCP, net::TCP_CORK);
        self.endpoint.options.lock().is_corked = is_corked;
        let pushes = level == net::SOL_TCP && (name == net::TCP_NODELAY || !is_corked);
        let peer = self.endpoint.lock().peer.clone().filter(|_| pushes);
        peer.inspect(|peer| tell(peer, &self.endpoint, |state| state.withheld = None));
        Ok(())
    }
}

impl Drop for Tcp {
    fn drop(&mut self) {
        let is_abrupt = self.endpoint.options.lock().linger == Linger { enabled: 1, seconds: 0 };
        let remains = self.endpoint.close();
        match &remains.peer {
            Some(peer) if remains.queue.is_empty() && !is_abrupt => {
                tell(peer, &self.endpoint, take_fin);
            }
            _ => self.abort(remains, &self.setup.lock().addressing),
        }
    }
}

fn has_peer(state: &State) -> bool {
    state.peer.is_some() || state.link.is_some()
}

/// Whether a socket has no connection, and none that has ended.
fn is_idle(state: &State) -> bool {
    !has_peer(state) && !state.shutdown.contains(Shutdown::READ)
}
