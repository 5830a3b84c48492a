//! What a segment would do to the other end of a connection: data, a FIN or a reset.

use std::sync::Arc;

use ravelin_abi::poll::Events;
use ravelin_abi::socket::{MessageFlags, Shutdown};
use ravelin_abi::{Errno, Result};

use super::Tcp;
use crate::CurrentTask;
use crate::net::endpoint::{Endpoint, State};
use crate::net::inet::Lingering;
use crate::net::protocol::Outgoing;
use crate::net::queue::{Envelope, Segment};

impl Tcp {
    /// Puts bytes on the peer's queue.
    pub(super) fn transmit(&self, task: &CurrentTask, outgoing: Outgoing) -> Result<usize> {
        let Outgoing { bytes, flags, .. } = outgoing;
        let (link, is_urgent) = (self.link(), flags.contains(MessageFlags::OOB));
        let mut own = self.endpoint.lock();
        own.check_can_send()?;
        if let Some(link) = link {
            drop(own);
            return if is_urgent { Err(Errno::EOPNOTSUPP) } else { link.send(bytes) };
        }
        if own.is_connecting {
            return Err(Errno::EAGAIN);
        }
        let peer = own.peer.clone().ok_or(Errno::EPIPE)?;
        drop(own);
        if bytes.is_empty() {
            return Ok(0);
        }
        let len = bytes.len().min(self.endpoint.send_room()?);
        let urgent = bytes.last().filter(|_| is_urgent && len == bytes.len());
        let (bytes, envelope) = (&bytes[..len], Envelope::stamped(task, &peer));
        let segment = Segment::new(bytes, envelope, self.endpoint.charge(bytes));
        let mut state = peer.lock();
        let is_fully_shut = state.has_sent_fin && state.shutdown.contains(Shutdown::READ);
        if !state.is_connected_to(&self.endpoint) || is_fully_shut {
            // The first send to a peer that will never read succeeds, and is answered with a reset.
            let lingering = state.lingering.take();
            drop(state);
            lingering.into_iter().for_each(Lingering::reset);
            tell(&peer, &self.endpoint, |state| abort_with(state, Errno::ECONNRESET));
            reset_peer(&peer, Some(self.endpoint.clone()));
            return Ok(len);
        }
        if let Some(&byte) = urgent {
            let is_inline = peer.options.lock().keeps_urgent_inline;
            state.mark_urgent(byte, len - 1, is_inline);
        }
        state.queue.push_bytes(segment);
        let has_more = flags.contains(MessageFlags::MORE) || self.endpoint.options.lock().is_corked;
        if has_more && state.mark.is_none() {
            state.withhold(task, &peer, len);
        } else {
            state.withheld = None;
        }
        let is_deferred = state.deferral.is_some();
        drop(state);
        if is_deferred {
            peer.end_deferral();
        }
        if urgent.is_some() {
            peer.waiters.notify(Events::PRI);
        }
        peer.announce_data();
        Ok(len)
    }
}

/// Changes the state of `peer`, unless it has left its connection to `from`.
pub(super) fn tell(peer: &Endpoint, from: &Arc<Endpoint>, change: impl FnOnce(&mut State)) {
    let ends_deferral = peer.update(|state| {
        state.is_connected_to(from).then(|| change(state));
        state.deferral.is_some() && state.shutdown.contains(Shutdown::READ)
    });
    if ends_deferral {
        peer.end_deferral();
    }
}

pub(super) fn take_fin(state: &mut State) {
    (state.has_fin, state.shutdown) = (true, state.shutdown | Shutdown::READ);
    state.withheld = None;
    end_if_finished(state);
}

/// A connection is over once each end has sent its FIN.
pub(super) fn end_if_finished(state: &mut State) {
    if state.has_fin && state.has_sent_fin {
        state.peer = None;
        state.port.take_if(|_| !state.has_closed_first);
    }
}

pub(super) fn reset_peer(from: &Arc<Endpoint>, peer: Option<Arc<Endpoint>>) {
    let Some(peer) = peer else { return };
    let lingering = peer.lock().lingering.take();
    lingering.into_iter().for_each(Lingering::reset);
    tell(&peer, from, |state| match state {
        State { is_connecting: true, .. } => abort_with(state, Errno::ECONNREFUSED),
        State { has_fin: true, .. } => abort_with(state, Errno::EPIPE),
        _ => abort_with(state, Errno::ECONNRESET),
    });
}

/// Ends a connection with `error`. What has been received can still be read.
pub(in crate::net) fn abort_with(state: &mut State, error: Errno) {
    state.error.get_or_insert(error);
    (state.link, state.withheld, state.has_closed_first) = (None, None, false);
    state.port = None;
    (state.peer, state.is_connecting, state.shutdown) = (None, false, Shutdown::all());
}
