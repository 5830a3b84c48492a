//! send(2) and recv(2): between guest memory and a protocol, with the flags that steer them.

use ravelin_abi::poll::Events;
use ravelin_abi::signal::Signal;
use ravelin_abi::socket::{MessageFlags, PeerCredentials, SocketType};
use ravelin_abi::{Errno, Result, net};

use super::protocol::Outgoing;
use super::queue::{Delivery, Request};
use super::{Address, Ancillary, Socket};
use crate::CurrentTask;
use crate::vfs::{CHUNK, File, UserBuffers, with_scratch};

/// More than any socket takes in one message, or holds of a stream.
const MAX_MESSAGE: usize = 4 << 20;

/// What a receive brought, other than the bytes.
#[derive(Default)]
pub struct Receipt {
    /// What the call returns.
    pub len: usize,
    /// Whether a message was longer than the buffers.
    pub is_cut: bool,
    /// `OOB` or `ERRQUEUE`, if it did not come from the ordinary queue.
    pub origin: MessageFlags,
    pub from: Option<Address>,
    pub ancillary: Ancillary,
}

impl Socket {
    /// `to` is empty if the guest names no receiver.
    pub fn send(
        &self,
        task: &CurrentTask,
        file: &File,
        mut buffers: UserBuffers,
        to: &[u8],
        mut ancillary: Ancillary,
        flags: MessageFlags,
    ) -> Result<usize> {
        task.resumable(|done| {
            let flags = if done > 0 { flags - MessageFlags::FASTOPEN } else { flags };
            buffers.skip(done);
            (done > 0).then(|| ancillary.files.clear());
            self.send_rest(task, file, buffers, to, ancillary, flags)
        })
    }

    fn send_rest(
        &self,
        task: &CurrentTask,
        file: &File,
        mut buffers: UserBuffers,
        to: &[u8],
        mut ancillary: Ancillary,
        flags: MessageFlags,
    ) -> Result<usize> {
        let is_stream = self.endpoint().is_stream();
        if !is_stream && buffers.len() > MAX_MESSAGE {
            return Err(Errno::EMSGSIZE);
        }
        // There is no handshake to carry the data, so connect first and then send.
        if flags.contains(MessageFlags::FASTOPEN) && self.endpoint().kind.is_tcp() {
            self.connect(task, file, to)?;
        }
        let mut done = 0;
        let mut send_chunk = |buffers: &mut UserBuffers, chunk: &mut [u8]| {
            if buffers.gather(task, chunk)? < chunk.len() {
                return Err(Errno::EFAULT);
            }
            let mut bytes = &*chunk;
            loop {
                // Only the very last byte is urgent.
                let flags = if buffers.is_empty() { flags } else { flags - MessageFlags::OOB };
                let outgoing = Outgoing { bytes, to, ancillary: &ancillary, flags };
                let attempt = || self.protocol.send(task, outgoing);
                let len = retry(task, file, Events::WRITABLE, flags, attempt)?;
                // Descriptors travel with the first bytes only.
                ancillary.files.clear();
                done += len;
                bytes = &bytes[len..];
                if bytes.is_empty() {
                    return Ok(());
                }
            }
        };
        let outcome = loop {
            let len = if is_stream { buffers.len().min(CHUNK) } else { buffers.len() };
            let outcome = with_scratch(len, |chunk| send_chunk(&mut buffers, chunk));
            if outcome.is_err() || buffers.is_empty() {
                break outcome;
            }
        };
        match outcome {
            Err(error) if done == 0 => {
                if error == Errno::EPIPE && is_stream && !flags.contains(MessageFlags::NOSIGNAL) {
                    task.raise(Signal::SIGPIPE);
                }
                Err(error)
            }
            _ => Ok(done),
        }
    }

    pub fn receive(
        &self,
        task: &CurrentTask,
        file: &File,
        mut buffers: UserBuffers,
        flags: MessageFlags,
    ) -> Result<Receipt> {
        let mut receipt = Receipt::default();
        let len = task.resumable(|done| {
            buffers.skip(done);
            receipt = self.receive_rest(task, file, buffers, flags)?;
            Ok(receipt.len)
        })?;
        Ok(Receipt { len, ..receipt })
    }

    fn receive_rest(
        &self,
        task: &CurrentTask,
        file: &File,
        mut buffers: UserBuffers,
        flags: MessageFlags,
    ) -> Result<Receipt> {
        let endpoint = self.endpoint();
        let (is_stream, is_unix) = (endpoint.is_stream(), endpoint.kind.family == net::AF_UNIX);
        if flags.contains(MessageFlags::ERRQUEUE) && endpoint.kind.is_internet() {
            return self.receive_error(task, buffers);
        }
        // UDP ignores the flag.
        if flags.contains(MessageFlags::OOB) && (is_stream || !endpoint.kind.is_internet()) {
            return self.receive_urgent(task, buffers, flags);
        }
        let peek = flags.contains(MessageFlags::PEEK);
        let may_wait = !flags.contains(MessageFlags::DONTWAIT) && !file.is_nonblocking();
        let wants_all = is_stream && flags.contains(MessageFlags::WAITALL);
        // To TCP, `MSG_TRUNC` means to skip the bytes.
        let discards = is_stream && !is_unix && flags.contains(MessageFlags::TRUNC);

        let mut receipt = Receipt::default();
        loop {
            let most = (buffers.len() - if discards { receipt.len } else { 0 }).min(MAX_MESSAGE);
            let limit = if discards { most } else { buffers.writable_len(task, most) };
            let minimum = match wants_all && peek && may_wait && !is_unix {
                true => limit,
                false => self.low_water(limit, may_wait),
            };
            // A stream keeps what cannot be delivered.
            let faults = is_stream && limit == 0 && most > 0;
            let (is_continuation, peek) = (receipt.len > 0, peek || faults);
            let request = Request::up_to(limit.max(faults.into()));
            let request = Request { minimum, peek, may_wait, is_continuation, ..request };
            let attempt = || self.protocol.receive(request);
            let delivery = match retry(task, file, Events::READABLE, flags, attempt) {
                Ok(delivery) if delivery.full_len.min(most) <= limit || (is_stream && !faults) => {
                    delivery
                }
                _ if receipt.len > 0 => return Ok(receipt),
                outcome => return Err(outcome.err().unwrap_or(Errno::EFAULT)),
            };
            let len = delivery.bytes.len();
            if !discards {
                buffers.scatter(task, &delivery.bytes)?;
            }
            receipt.is_cut = delivery.full_len > len;
            receipt.len +=
                if flags.contains(MessageFlags::TRUNC) { delivery.full_len } else { len };
            self.add_metadata(task, delivery.envelope, &mut receipt);
            let is_full = buffers.is_empty() || (discards && receipt.len == buffers.len());
            let is_done = len == 0 || is_full || !receipt.ancillary.files.is_empty();
            if !wants_all || peek || is_done || self.has_other_sender_next(&receipt) {
                return Ok(receipt);
            }
        }
    }

    /// One receive returns the credentials of only one sender.
    fn has_other_sender_next(&self, receipt: &Receipt) -> bool {
        receipt.ancillary.credentials.is_some_and(|own| {
            let next = self.endpoint().lock().queue.next_credentials();
            next.is_some_and(|next| next.unwrap_or(PeerCredentials::UNKNOWN) != own)
        })
    }

    fn receive_urgent(
        &self,
        task: &CurrentTask,
        mut buffers: UserBuffers,
        flags: MessageFlags,
    ) -> Result<Receipt> {
        let endpoint = self.endpoint();
        if !endpoint.is_stream() {
            let is_idle =
                endpoint.kind.style == SocketType::SeqPacket && self.peer_address().is_err();
            return Err(if is_idle { Errno::ENOTCONN } else { Errno::EOPNOTSUPP });
        }
        let byte = [endpoint.receive_urgent(flags.contains(MessageFlags::PEEK))?];
        let (len, is_tcp) = (buffers.len().min(1), endpoint.kind.is_tcp());
        if !(is_tcp && flags.contains(MessageFlags::TRUNC)) {
            buffers.scatter(task, &byte[..len])?;
        }
        // A Unix socket reports the byte even if there was no room for it.
        let len = len.max(usize::from(!is_tcp));
        Ok(Receipt { len, is_cut: len == 0, origin: MessageFlags::OOB, ..Receipt::default() })
    }

    fn receive_error(&self, task: &CurrentTask, mut buffers: UserBuffers) -> Result<Receipt> {
        let mut ancillary = Ancillary::default();
        let Delivery { bytes, envelope, .. } = self.protocol.receive_error(&mut ancillary)?;
        // The time comes before what the protocol has to say.
        let own = std::mem::take(&mut ancillary.notes);
        self.add_time(task, &envelope, &mut ancillary);
        ancillary.notes.extend(own);
        let (len, origin) = (bytes.len().min(buffers.len()), MessageFlags::ERRQUEUE);
        buffers.scatter(task, &bytes[..len])?;
        Ok(Receipt { len, is_cut: len < bytes.len(), origin, from: envelope.from, ancillary })
    }
}

/// Tries once under `MSG_DONTWAIT`, and otherwise for as long as the file allows.
fn retry<T>(
    task: &CurrentTask,
    file: &File,
    events: Events,
    flags: MessageFlags,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    match flags.contains(MessageFlags::DONTWAIT) {
        true => attempt(),
        false => file.block_on(task, events, attempt),
    }
}
