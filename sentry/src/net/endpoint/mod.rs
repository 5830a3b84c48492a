//! The part of a socket that other sockets reach. It may outlive the socket, empty and closed.

mod charge;
mod persist;

use std::collections::VecDeque;
use std::mem;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

pub use charge::Charge;
use ravelin_abi::poll::Events;
use ravelin_abi::socket::{Shutdown, SocketType};
use ravelin_abi::{Errno, Result};

use super::budget::{Budget, Counter, Slot};
use super::cork::CorkedData;
use super::filter::Filter;
use super::inet::{Deferral, Interests, Lease, Lingering};
use super::options::Options;
use super::outside::Link;
use super::queue::{Delivery, Queue, Request};
use super::unix::{Identity, Retry};
use super::urgent::Mark;
use super::{Address, Kind, NetworkNamespace};
use crate::CurrentTask;
use crate::snapshot::{Early, Persist};
use crate::sync::{Mutex, MutexGuard, rank};
use crate::time::Armed;
use crate::wait::WaitQueue;

pub const CAN_SEND: Events = Events::WRITABLE.union(Events::WRBAND);

/// The local and the remote address of a connection.
pub type Ends = (SocketAddr, SocketAddr);

#[derive(Persist)]
#[persist(restored = Self::take_up)]
pub struct Endpoint {
    pub kind: Kind,
    pub network: Arc<NetworkNamespace>,
    #[persist(with = Early)]
    pub options: Mutex<Options>,
    pub waiters: WaitQueue,
    #[persist(with = persist::ResetOutside)]
    state: Mutex<State, { rank::BUFFER }>,
    #[persist(skip)]
    charged: AtomicUsize,
    /// Whether a sender waits, for want of budget, until nothing is charged.
    is_starved: AtomicBool,
    place: OnceLock<Slot>,
    /// The inode number of its socket, once that has a file.
    pub inode: OnceLock<u64>,
    /// The Landlock domain of the task that made that file.
    pub domain: OnceLock<crate::landlock::Domain>,
    /// All that the endpoint has ever been charged for.
    pub sent: Counter,
    pub(super) filter: Mutex<Option<Arc<Filter>>>,
    /// Which groups and types of ICMP an Internet socket receives. Never locked with `state`.
    pub interests: Mutex<Interests, { rank::BUFFER }>,
    drops: AtomicU32,
    /// When the last datagram that was received arrived, in nanoseconds since 1970. It is zero
    /// before the first, and one if nobody had asked.
    pub last_time: AtomicU64,
}

#[derive(Default, Persist)]
pub struct State {
    pub queue: Queue,
    pub mark: Option<Mark>,
    pub withheld: Option<CorkedData>,
    /// Set while the socket listens.
    pub backlog: Option<Backlog>,
    pub peer: Option<Arc<Endpoint>>,
    /// Stands for a peer that is outside the sandbox.
    #[persist(skip)]
    pub link: Option<Arc<Link>>,
    pub shutdown: Shutdown,
    /// What `SO_ERROR` or the next call reports.
    pub error: Option<Errno>,
    pub is_closed: bool,
    /// The TCP peer has sent its FIN.
    pub has_fin: bool,
    /// This end has sent its FIN. `shutdown` does not tell: a failed shutdown(2) sets `WRITE` too.
    pub has_sent_fin: bool,
    /// This end has sent its FIN before the peer did, so it is the one that lingers.
    pub has_closed_first: bool,
    /// Frees the port of a TCP connection when that ends, unless the guest chose the port.
    pub port: Option<Lease>,
    /// The hold of a closed TCP connection on its port, for as long as the peer has yet to close.
    pub lingering: Option<Lingering>,
    /// Set while a TCP connection is kept from its listener, until the client sends something.
    pub deferral: Option<Deferral>,
    /// The socket has a peer, but the listener has had no room for the connection yet.
    pub is_connecting: bool,
    /// The name of a Unix socket.
    pub name: Option<Address>,
    /// The name of a Unix socket's peer, if that is on the host.
    pub host_peer: Option<Address>,
    /// Wakes a `connect` that has found the host's listener full.
    #[persist(skip)]
    pub retry: Option<(Armed, Arc<Retry>)>,
    /// Who made this end of a Unix connection.
    pub maker: Option<Identity>,
    /// The addresses of a TCP connection, until it is accepted.
    pub ends: Option<Ends>,
    /// The listener in whose backlog a Unix socket is, until it is accepted.
    pub listener: Option<Weak<Endpoint>>,
    /// The senders that have found the queue or the backlog full.
    blocked_senders: Vec<Weak<Endpoint>>,
}

/// Connections that wait to be accepted.
#[derive(Default, Persist)]
pub struct Backlog {
    pub pending: VecDeque<Arc<Endpoint>>,
    /// TCP connections that wait for a place among the pending.
    pub overflow: VecDeque<Arc<Endpoint>>,
    /// Those whose requests the listener's filter has dropped.
    pub filtered: Vec<Arc<Endpoint>>,
    /// TCP connections that wait for their clients to send something.
    pub deferred: Vec<Arc<Endpoint>>,
    /// For how long they do: `TCP_DEFER_ACCEPT`.
    pub defer_time: Option<Duration>,
    pub limit: usize,
    /// In a container, the host's listener, where clients from outside the sandbox wait.
    #[persist(skip)]
    pub host_listener: Option<Arc<Link>>,
}

impl Backlog {
    /// As in Linux, one more than the limit fit.
    pub fn is_full(&self) -> bool {
        self.pending.len() > self.limit
    }
}

impl State {
    pub fn with_peer(peer: &Arc<Endpoint>) -> Self {
        Self { peer: Some(peer.clone()), ..Self::default() }
    }

    pub fn take_error(&mut self) -> Result<()> {
        self.error.take().map_or(Ok(()), Err)
    }

    /// Fails if there is an error to report, or sending has been shut down.
    pub fn check_can_send(&mut self) -> Result<()> {
        self.take_error()?;
        if self.shutdown.contains(Shutdown::WRITE) { Err(Errno::EPIPE) } else { Ok(()) }
    }

    pub fn is_connected_to(&self, other: &Arc<Endpoint>) -> bool {
        self.peer.as_ref().is_some_and(|peer| Arc::ptr_eq(peer, other))
    }

    /// Registers `sender` to be woken by the next [`Self::announce_room`].
    pub fn add_blocked_sender(&mut self, sender: &Arc<Endpoint>) {
        self.blocked_senders
            .retain(|it| it.strong_count() > 0 && it.as_ptr() != Arc::as_ptr(sender));
        self.blocked_senders.push(Arc::downgrade(sender));
    }

    pub fn announce_room(&mut self) {
        for sender in self.blocked_senders.drain(..).filter_map(|sender| sender.upgrade()) {
            sender.waiters.notify(CAN_SEND);
        }
    }

    /// The events that mean the same for every protocol: all but those about sending.
    pub fn readiness(&self) -> Events {
        let has_pending = self.backlog.as_ref().is_some_and(|it| !it.pending.is_empty());
        let has_ended = self.shutdown.contains(Shutdown::READ);
        let mut ready = Events::empty();
        ready.set(Events::READABLE, !self.queue.is_empty() || has_pending || has_ended);
        ready.set(Events::PRI, self.has_urgent_byte());
        ready.set(Events::RDHUP, has_ended);
        ready.set(Events::HUP, self.shutdown.is_all());
        ready.set(Events::ERR, self.error.is_some());
        ready
    }
}

impl Endpoint {
    /// Wakes the readers. As on Linux, any data wakes those who wait for urgent data too.
    pub fn announce_data(&self) {
        self.waiters.notify(Events::READABLE | Events::PRI);
    }

    /// The endpoint of a new socket, in the namespace of `task`.
    pub fn open(task: &CurrentTask, kind: Kind) -> Arc<Self> {
        let (network, all) = (task.network(), task.kernel().tunables());
        let [send, receive] = match kind.is_tcp() {
            true => [&network.tunables.tcp_wmem_default, &network.tunables.tcp_rmem_default],
            false => [&all.wmem_default, &all.rmem_default],
        };
        let options = Options::new(send.get() as usize, receive.get() as usize);
        Self::new(network, kind, options, State::default())
    }

    /// The endpoint of a connection that has come to this TCP listener.
    pub fn offspring(&self, state: State) -> Arc<Self> {
        let options = *self.options.lock();
        let filter = self.filter.lock().clone();
        let new = Self::new(self.network.clone(), self.kind, options, state);
        *new.filter.lock() = filter;
        new
    }

    pub fn new(
        network: Arc<NetworkNamespace>,
        kind: Kind,
        options: Options,
        state: State,
    ) -> Arc<Self> {
        let (options, state) = (Mutex::new(options), Mutex::new(state));
        Arc::new(Self {
            kind,
            network,
            options,
            waiters: WaitQueue::default(),
            state,
            charged: 0.into(),
            is_starved: false.into(),
            place: OnceLock::new(),
            inode: OnceLock::new(),
            domain: OnceLock::new(),
            sent: Counter::default(),
            filter: Mutex::default(),
            interests: Mutex::default(),
            drops: 0.into(),
            last_time: 0.into(),
        })
    }

    pub fn count_drop(&self) {
        self.drops.fetch_add(1, Ordering::Relaxed);
    }

    pub fn drops(&self) -> u32 {
        self.drops.load(Ordering::Relaxed)
    }

    /// Counts the endpoint against the sandbox's budget. Must precede the first charge.
    pub fn register(&self, task: &CurrentTask) -> Result<()> {
        if self.place.get().is_none() {
            let _ = self.place.set(task.kernel().network().budget.admit()?);
        }
        Ok(())
    }

    fn budget(&self) -> Option<&Budget> {
        self.place.get().map(|place| &*place.budget)
    }

    /// Whether the sandbox's queues are so full that the endpoint has only its reserve.
    pub fn is_over_budget(&self) -> bool {
        self.budget().is_some_and(Budget::is_spent)
    }

    /// Zero while the socket has no file.
    pub fn inode(&self) -> u64 {
        self.inode.get().map_or(0, |number| *number)
    }

    #[track_caller]
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Changes the state, and wakes every waiter.
    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.lock());
        self.waiters.notify_all();
        result
    }

    pub fn is_stream(&self) -> bool {
        self.kind.style == SocketType::Stream
    }

    /// Unix streams have no timestamps.
    pub fn has_timestamps(&self) -> bool {
        !self.is_stream() || self.kind.is_tcp()
    }

    pub fn receive(&self, request: Request) -> Result<Delivery> {
        let mut state = self.lock();
        let options = *self.options.lock();
        let request = Request { skip: options.peek_offset.filter(|_| request.peek), ..request };
        let has_ended = state.shutdown.contains(Shutdown::READ);
        let delivery = if !self.is_stream() {
            state.take_error()?;
            state.announce_room();
            state.queue.take_message(request)
        } else if state.mark.is_some() {
            state.take_around_mark(request, &options)
        } else if state.withheld.is_some() {
            let len = state.ordinary_len(false);
            let request = Request { limit: request.limit.min(len), ..request };
            let has_enough = len >= request.minimum.max(1);
            if has_enough { state.queue.take_bytes(request, &options) } else { None }
        } else if state.queue.len() >= request.minimum || has_ended {
            state.queue.take_bytes(request, &options)
        } else {
            None
        };
        if let Some(delivery) = delivery {
            if let Some(offset) = options.peek_offset {
                self.options.lock().peek_offset = Some(match request.peek {
                    true => offset + delivery.bytes.len(),
                    false => offset.saturating_sub(delivery.full_len),
                });
            }
            return Ok(delivery);
        }
        // The error is for the next call, if a TCP stream has given this one all that it needs.
        let is_served = state.has_fin || (request.is_continuation && self.kind.is_tcp());
        if !is_served {
            state.take_error()?;
        }
        // Datagrams have no end, except for a receiver that would otherwise wait for ever.
        let ends = has_ended && (request.may_wait || self.kind.style != SocketType::Datagram);
        if ends { Ok(Delivery::default()) } else { Err(Errno::EAGAIN) }
    }

    /// Marks the endpoint closed, and returns its old state, to be dropped with no lock held.
    pub fn close(&self) -> State {
        let mut state = self.lock();
        state.announce_room();
        let (name, maker, shutdown) = (state.name.clone(), state.maker.clone(), Shutdown::all());
        let closed = State { is_closed: true, shutdown, name, maker, ..State::default() };
        mem::replace(&mut state, closed)
    }
}
