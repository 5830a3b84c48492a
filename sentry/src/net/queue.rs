//! What has been sent to a socket and not yet received, as a stream or as messages.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use ravelin_abi::socket::PeerCredentials;

use super::Address;
use super::budget::Traffic;
use super::endpoint::{Charge, Endpoint};
use super::inet::Packet;
use super::rights::Parcel;
use crate::CurrentTask;
use crate::time::Clock;

/// Small writes to a stream share a segment up to this size.
const MERGE_LIMIT: usize = 4096;

/// What comes with some bytes.
#[derive(Clone, Default)]
pub struct Envelope {
    pub from: Option<Address>,
    pub credentials: Option<PeerCredentials>,
    pub rights: Option<Arc<Parcel>>,
    /// When a message arrived, since 1970.
    pub time: Option<Duration>,
    pub packet: Option<Box<Packet>>,
}

impl Envelope {
    /// One that has the time, if `receiver` wants to know it.
    pub fn stamped(task: &CurrentTask, receiver: &Endpoint) -> Self {
        let is_wanted = !receiver.is_stream() && receiver.options.lock().timestamp.is_some();
        let time = is_wanted.then(|| task.kernel().clocks().read(Clock::Realtime));
        Self { time, ..Self::default() }
    }
}

/// What a receiver asks for.
#[derive(Clone, Copy)]
pub struct Request {
    /// The most bytes that it has room for.
    pub limit: usize,
    /// The fewest bytes of a stream that it wants, unless the stream has ended.
    pub minimum: usize,
    /// Whether to leave them on the queue.
    pub peek: bool,
}

/// What a receiver gets. The default is the end of the data.
#[derive(Default)]
pub struct Delivery {
    pub bytes: Vec<u8>,
    /// More than the length of `bytes` if a message was cut short.
    pub full_len: usize,
    pub envelope: Envelope,
}

pub struct Segment {
    bytes: Vec<u8>,
    /// How much of `bytes` has been received.
    start: usize,
    envelope: Envelope,
    charge: Charge,
}

impl Segment {
    pub fn new(bytes: &[u8], envelope: Envelope, charge: Charge) -> Self {
        Self { bytes: bytes.to_vec(), start: 0, envelope, charge }
    }

    fn unread(&self) -> &[u8] {
        &self.bytes[self.start..]
    }
}

#[derive(Default)]
pub struct Queue {
    segments: VecDeque<Segment>,
    len: usize,
    received: Traffic,
}

impl Queue {
    /// All that has ever been on it.
    pub fn received(&self) -> Traffic {
        self.received
    }

    fn count(&mut self, segment: &Segment) {
        self.len += segment.bytes.len();
        self.received.bytes += segment.bytes.len() as u64;
        self.received.packets += 1;
    }

    /// How many bytes there are in all.
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.segments.is_empty()
    }

    pub fn message_count(&self) -> usize {
        self.segments.len()
    }

    pub fn next_message_len(&self) -> usize {
        self.segments.front().map_or(0, |segment| segment.bytes.len())
    }

    pub fn push_message(&mut self, segment: Segment) {
        self.count(&segment);
        self.segments.push_back(segment);
    }

    /// Adds to a stream, which has only one sender.
    pub fn push_bytes(&mut self, segment: Segment) {
        self.count(&segment);
        match self.segments.back_mut() {
            Some(last)
                if last.bytes.len() + segment.bytes.len() <= MERGE_LIMIT
                    && last.envelope.credentials == segment.envelope.credentials
                    && last.envelope.rights.is_none()
                    && segment.envelope.rights.is_none() =>
            {
                last.bytes.extend(&segment.bytes);
                last.charge.absorb(segment.charge);
            }
            _ => self.segments.push_back(segment),
        }
    }

    /// Takes the first message, of which all beyond the request's limit is lost.
    pub fn take_message(&mut self, request: Request) -> Option<Delivery> {
        let (mut bytes, envelope) = if request.peek {
            self.segments.front().map(|first| (first.bytes.clone(), first.envelope.clone()))?
        } else {
            let first = self.segments.pop_front()?;
            self.len -= first.bytes.len();
            (first.bytes, first.envelope)
        };
        let full_len = bytes.len();
        bytes.truncate(request.limit);
        Some(Delivery { bytes, full_len, envelope })
    }

    /// Takes bytes of a stream. They end with the first segment that has descriptors and, if
    /// `by_sender`, before the first that has other credentials.
    pub fn take_bytes(&mut self, request: Request, by_sender: bool) -> Option<Delivery> {
        let mut envelope = self.segments.front()?.envelope.clone();
        let mut bytes = Vec::new();
        let mut index = 0;
        while let Some(segment) = self.segments.get_mut(index) {
            if by_sender && segment.envelope.credentials != envelope.credentials {
                break;
            }
            let len = segment.unread().len().min(request.limit - bytes.len());
            let is_last = len == segment.unread().len();
            if bytes.is_empty() && len == segment.bytes.len() && !request.peek {
                bytes = mem::take(&mut segment.bytes);
            } else {
                bytes.extend(&segment.unread()[..len]);
            }
            if request.peek {
                envelope.rights = segment.envelope.rights.clone();
                index += 1;
            } else {
                envelope.rights = segment.envelope.rights.take();
                segment.start += len;
                self.len -= len;
                self.segments.pop_front_if(|_| is_last);
            }
            if envelope.rights.is_some() || bytes.len() == request.limit {
                break;
            }
        }
        Some(Delivery { full_len: bytes.len(), bytes, envelope })
    }
}

#[cfg(test)]
mod tests {
    use ravelin_abi::socket::SocketType;
    use ravelin_abi::{Gid, Tid, Uid, net};

    use super::super::{Kind, options::Options};
    use super::*;

    fn sender() -> Arc<Endpoint> {
        let kind = Kind { family: net::AF_UNIX, style: SocketType::Stream, protocol: 0 };
        Endpoint::new(kind, Options::default(), Default::default())
    }

    fn from(sender: &Arc<Endpoint>, pid: i32, bytes: &[u8]) -> Segment {
        let credentials = Some(PeerCredentials { pid: Tid(pid), uid: Uid::ROOT, gid: Gid::ROOT });
        Segment::new(bytes, Envelope { credentials, ..Envelope::default() }, sender.charge(bytes))
    }

    fn up_to(limit: usize) -> Request {
        Request { limit, minimum: 1, peek: false }
    }

    #[test]
    fn a_stream_is_read_across_segments_unless_senders_are_told_apart() {
        let (sender, mut queue) = (sender(), Queue::default());
        for (pid, bytes) in [(1, b"ab"), (1, b"cd"), (2, b"ef"), (3, b"gh")] {
            queue.push_bytes(from(&sender, pid, bytes));
        }
        assert_eq!(queue.take_bytes(up_to(1), true).unwrap().bytes, b"a");
        assert_eq!(queue.take_bytes(up_to(9), true).unwrap().bytes, b"bcd");
        let peek = Request { peek: true, ..up_to(3) };
        assert_eq!(queue.take_bytes(peek, false).unwrap().bytes, b"efg");
        assert_eq!(queue.take_bytes(up_to(9), false).unwrap().bytes, b"efgh");
        assert_eq!((queue.len(), sender.charged()), (0, 0));
    }

    #[test]
    fn a_message_that_is_cut_short_tells_its_length_and_loses_its_tail() {
        let (sender, mut queue) = (sender(), Queue::default());
        queue.push_message(from(&sender, 1, b"first"));
        queue.push_message(from(&sender, 1, b""));
        let first = queue.take_message(up_to(2)).unwrap();
        assert_eq!((&first.bytes[..], first.full_len), (&b"fi"[..], 5));
        assert!(sender.charged() > 0, "an empty message takes room too");
        assert_eq!(queue.take_message(up_to(2)).unwrap().full_len, 0);
        assert!(queue.take_message(up_to(2)).is_none());
    }
}
