//! Sending through a Unix socket.

use std::sync::Arc;

use ravelin_abi::poll::Events;
use ravelin_abi::socket::{MessageFlags, Shutdown};
use ravelin_abi::{Errno, Result};

use super::Unix;
use super::names::Name;
use crate::CurrentTask;
use crate::bpf::Frame;
use crate::namespace::PidNumbers;
use crate::net::control::credentials_of;
use crate::net::endpoint::{Endpoint, State};
use crate::net::protocol::{Outgoing, Protocol};
use crate::net::queue::{Envelope, Segment};

/// A stream is sent in pieces of this size, or more where there is room. A send up to this size
/// is never split, which programs that share a socket rely on.
const PIECE: usize = 32 << 10;

impl Unix {
    pub(super) fn send_bytes(&self, task: &CurrentTask, outgoing: Outgoing) -> Result<usize> {
        let is_urgent = outgoing.flags.contains(MessageFlags::OOB);
        let ordinary_len = outgoing.bytes.len().checked_sub(is_urgent.into());
        let ordinary_len = ordinary_len.ok_or(Errno::EOPNOTSUPP)?;
        let mut own = self.endpoint.lock();
        let peer = match (own.peer.clone(), outgoing.to) {
            (Some(peer), []) => peer,
            (None, []) => return Err(Errno::ENOTCONN),
            (Some(_), _) => return Err(Errno::EISCONN),
            (None, _) => return Err(Errno::EOPNOTSUPP),
        };
        if own.shutdown.contains(Shutdown::WRITE) {
            return Err(Errno::EPIPE);
        }
        if outgoing.bytes.is_empty() {
            return Ok(0);
        }
        own.take_error()?;
        drop(own);
        let piece = if self.endpoint.is_over_budget() { 0 } else { PIECE };
        let len = ordinary_len.clamp(1, self.endpoint.send_room()?.max(piece));
        let segment =
            self.segment(task, Outgoing { bytes: &outgoing.bytes[..len], ..outgoing }, &peer)?;
        let mut state = peer.lock();
        if state.shutdown.contains(Shutdown::READ) {
            return Err(Errno::EPIPE);
        }
        if ordinary_len > 0 {
            state.queue.push_bytes(segment);
            drop(state);
        } else {
            state.queue.push_urgent(segment);
            drop(state);
            peer.waiters.notify(Events::PRI);
        }
        peer.announce_data();
        Ok(len)
    }

    pub(super) fn send_message(&self, task: &CurrentTask, outgoing: Outgoing) -> Result<usize> {
        self.check_connected()?;
        if outgoing.flags.contains(MessageFlags::OOB) {
            return Err(Errno::EOPNOTSUPP);
        }
        let to = Some(outgoing.to).filter(|to| !to.is_empty() && !self.makes_connections());
        let name = to.map(Name::parse).transpose()?;
        if name == Some(Name::Unnamed) {
            return Err(Errno::EINVAL);
        }
        self.name_if_needed(task)?;
        self.endpoint.check_message_len(outgoing.bytes.len())?;
        self.endpoint.lock().check_can_send()?;
        self.endpoint.send_room()?;
        let receiver = match name {
            Some(name) => name.find(task, &self.endpoint)?,
            None => self.endpoint.lock().peer.clone().ok_or(Errno::ENOTCONN)?,
        };
        let Some(kept) = receiver.filter(|| Frame::of(outgoing.bytes)) else {
            return Ok(outgoing.bytes.len());
        };
        let bytes = &outgoing.bytes[..kept.min(outgoing.bytes.len())];
        let segment = self.segment(task, Outgoing { bytes, ..outgoing }, &receiver)?;
        let mut state = receiver.lock();
        if state.is_closed && !self.makes_connections() {
            drop(state);
            if name.is_none() {
                self.redirect(None);
            }
            return Err(Errno::ECONNREFUSED);
        }
        self.check_accepts_sender(&state)?;
        if state.shutdown.contains(Shutdown::READ) {
            return Err(Errno::EPIPE);
        }
        self.check_room(&mut state)?;
        state.queue.push_message(segment);
        drop(state);
        receiver.announce_data();
        Ok(outgoing.bytes.len())
    }

    /// A connected datagram socket receives only from its peer.
    pub(super) fn check_accepts_sender(&self, receiver: &State) -> Result<()> {
        let is_welcome = receiver.peer.is_none() || receiver.is_connected_to(&self.endpoint);
        if is_welcome { Ok(()) } else { Err(Errno::EPERM) }
    }

    pub(super) fn check_room(&self, receiver: &mut State) -> Result<()> {
        let most = self.endpoint.network.tunables.max_dgram_qlen.get();
        let has_room = receiver.queue.message_count() as u64 <= most;
        if has_room || receiver.is_connected_to(&self.endpoint) {
            return Ok(());
        }
        receiver.add_blocked_sender(&self.endpoint);
        Err(Errno::EAGAIN)
    }

    fn segment(&self, task: &CurrentTask, send: Outgoing, to: &Arc<Endpoint>) -> Result<Segment> {
        let Outgoing { bytes, ancillary, .. } = send;
        let asks = |endpoint: &Endpoint| endpoint.options.lock().passes_credentials;
        // A connection that is not accepted yet has had no chance to set `SO_PASSCRED`.
        let is_signed = asks(&self.endpoint) || asks(to) || to.lock().listener.is_some();
        let credentials = ancillary.credentials.or_else(|| is_signed.then(|| credentials_of(task)));
        let is_own = credentials.is_some_and(|it| it.pid == task.process().pid());
        let pid_numbers =
            if is_own { PidNumbers::of(task.process()) } else { PidNumbers::default() };
        let files = Some(&ancillary.files).filter(|files| !files.is_empty());
        if files.is_some() && to.options.lock().refuses_rights {
            return Err(Errno::EPERM);
        }
        let rights = files.map(|files| self.in_flight.pack(task, files, to)).transpose()?;
        let sender = Some(self.endpoint.clone());
        let envelope =
            Envelope { sender, credentials, pid_numbers, rights, ..Envelope::stamped(task, to) };
        Ok(Segment::new(bytes, envelope, self.endpoint.charge(bytes)))
    }
}
