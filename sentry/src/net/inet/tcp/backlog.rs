//! A listener's connections, from the request until they can be accepted.

use std::sync::{Arc, Weak};

use ravelin_abi::{Errno, Result};

use super::options::open_windows;
use super::peer::tell;
use crate::CurrentTask;
use crate::net::Event;
use crate::net::endpoint::{Endpoint, Ends, State};
use crate::net::inet::Packet;
use crate::snapshot::Persist;
use crate::time::Armed;

/// Keeps a connection from its listener, until its client sends something or time is up.
#[derive(Persist)]
pub struct Deferral {
    listener: Weak<Endpoint>,
    timer: Armed,
}

impl Deferral {
    /// For a restored endpoint.
    pub fn aim(&self, endpoint: &Arc<Endpoint>) {
        self.timer.aim(Arc::downgrade(endpoint) as Weak<_>);
    }
}

/// Makes the other end of the connection of `client`. Returns false if `listener` has stopped listening.
pub(super) fn join(
    task: &CurrentTask,
    client: &Arc<Endpoint>,
    listener: &Arc<Endpoint>,
    ends: Ends,
) -> Result<bool> {
    let mut accepted = State::with_peer(client);
    accepted.ends = Some(ends);
    let accepted = listener.offspring(accepted);
    accepted.register(task).map_err(|_| Errno::ENOBUFS)?;
    open_windows(client, &accepted);
    let mut own = client.lock();
    (own.peer, own.is_connecting) = (Some(accepted.clone()), true);
    drop(own);

    let is_let_in = lets_in(listener, ends);
    let defer_time =
        listener.lock().backlog.as_ref().filter(|it| !it.is_full()).and_then(|it| it.defer_time);
    let deferral = defer_time.filter(|_| is_let_in).map(|time| {
        let (timers, target) = (task.kernel().timers(), Arc::downgrade(&accepted));
        let timer = timers.arm(timers.clocks().now() + time, target as Weak<_>);
        Deferral { listener: Arc::downgrade(listener), timer }
    });
    let is_deferred = deferral.map(|it| accepted.lock().deferral = Some(it)).is_some();

    let mut state = listener.lock();
    let Some(backlog) = &mut state.backlog else { return Ok(false) };
    let statistics = &listener.network.statistics;
    statistics.note(
        if backlog.is_full() { Event::TcpListenOverflow } else { Event::TcpPassiveOpen },
        ends.0.ip(),
    );
    // A client that has given up no longer holds its peer.
    backlog.overflow.retain(|waiting| Arc::strong_count(waiting) > 1);
    backlog.filtered.retain(|waiting| Arc::strong_count(waiting) > 1);
    match is_let_in {
        true if is_deferred => backlog.deferred.push(accepted.clone()),
        true => backlog.overflow.push_back(accepted.clone()),
        false => backlog.filtered.push(accepted.clone()),
    }
    drop(state);
    match is_deferred {
        true => tell(client, &accepted, |state| state.is_connecting = false),
        false => admit(listener),
    }
    Ok(true)
}

/// Whether the listener's filter, if it has one, takes a request.
fn lets_in(listener: &Endpoint, (local, remote): Ends) -> bool {
    listener.filter(|| Packet::plain(remote.ip(), local).syn(remote.port())).is_some()
}

/// Offers the requests that a filter has dropped again, as their clients would.
pub(super) fn retry_filtered(listener: &Endpoint) {
    let dropped = listener.lock().backlog.as_ref().map_or(Vec::new(), |it| it.filtered.clone());
    for accepted in dropped {
        let ends = accepted.lock().ends;
        if ends.is_some_and(|ends| lets_in(listener, ends))
            && let Some(backlog) = &mut listener.lock().backlog
        {
            backlog
                .overflow
                .extend(backlog.filtered.extract_if(.., |it| Arc::ptr_eq(it, &accepted)));
        }
    }
    admit(listener);
}

/// Completes the handshakes that the listener has room for. The others wait, as they would for
/// their SYN to be sent again.
pub(super) fn admit(listener: &Endpoint) {
    loop {
        let mut state = listener.lock();
        let Some(backlog) = state.backlog.as_mut().filter(|it| !it.is_full()) else { return };
        let Some(accepted) = backlog.overflow.pop_front() else { return };
        backlog.pending.push_back(accepted.clone());
        drop(state);
        let client = accepted.lock().peer.clone();
        client.inspect(|client| tell(client, &accepted, |state| state.is_connecting = false));
        listener.announce_data();
    }
}

impl Endpoint {
    /// Hands a deferred connection to its listener, unless its client has reset it.
    pub(in crate::net) fn end_deferral(&self) {
        let mut own = self.lock();
        let (deferral, is_reset) = (own.deferral.take(), own.peer.is_none());
        drop(own);
        let Some(listener) = deferral.and_then(|it| it.listener.upgrade()) else { return };
        if let Some(backlog) = &mut listener.lock().backlog {
            let this = backlog.deferred.extract_if(.., |it| std::ptr::eq(&**it, self));
            backlog.overflow.extend(this.filter(|_| !is_reset));
        }
        admit(&listener);
    }
}
