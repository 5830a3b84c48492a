//! What becomes of a packet that arrives on loopback: the sockets that get it, and ICMP's answers.

use std::net::SocketAddr;
use std::sync::Arc;

use super::{Packet, address};
use crate::CurrentTask;
use crate::net::endpoint::Endpoint;
use crate::net::inet::wire::{ICMP_HEADER_LEN, UDP_HEADER_LEN};
use crate::net::inet::{Ports, UDP};
use crate::net::interface::Reach;
use crate::net::queue::{Envelope, Segment};
use crate::net::{Event, NetworkNamespace};

/// The types of ICMP messages, for IPv4 and for IPv6.
pub const ECHO: [u8; 2] = [8, 128];
pub const ECHO_REPLY: [u8; 2] = [0, 129];
const UNREACHABLE: [u8; 2] = [3, 1];
const PORT_UNREACHABLE: [u8; 2] = [3, 4];
/// How much of a packet an error message quotes.
pub const MAX_QUOTE: [usize; 2] = [548, 1232];

#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub task: &'a CurrentTask,
    pub network: &'a NetworkNamespace,
    pub packet: Packet,
}

impl Input<'_> {
    /// Hands a datagram from a UDP socket to `receiver`, or to all that listen to a group.
    pub fn udp(&self, source_port: u16, receiver: Option<Arc<Endpoint>>, bytes: &[u8]) {
        let packet = self.packet;
        self.copy_to_raw(UDP as u8, || packet.encode(UDP as u8, &packet.udp(source_port, bytes)));
        self.deliver_udp(source_port, receiver, bytes);
    }

    /// Takes a whole packet from a raw or an ICMP socket, whose payload begins at `start`. Returns
    /// whether it was for a UDP port that nobody has.
    pub fn ip(mut self, protocol: u8, whole: &[u8], start: usize) -> bool {
        self.copy_to_raw(protocol, || whole.into());
        let payload = &whole[start..];
        if protocol == self.packet.icmp() {
            self.icmp(payload);
        }
        let Some((header, rest)) = payload.split_first_chunk::<UDP_HEADER_LEN>() else {
            return false;
        };
        let [source_port, port, len, sum] =
            [0, 2, 4, 6].map(|at| u16::from_be_bytes([header[at], header[at + 1]]));
        let is_unchecked = sum == 0 && self.packet.target.is_ipv4();
        let bytes = usize::from(len).checked_sub(UDP_HEADER_LEN).and_then(|len| rest.get(..len));
        let Some(bytes) = bytes.filter(|_| u32::from(protocol) == UDP) else { return false };
        if !is_unchecked && self.packet.checksum(protocol, &payload[..len.into()]) != [0; 2] {
            return false;
        }
        self.packet.target.set_port(port);
        let source = SocketAddr::new(self.packet.source, source_port);
        let receiver = self.network.udp_ports.find(source, self.packet.target, false);
        let is_refused = receiver.is_none() && !self.packet.is_for_group();
        self.deliver_udp(source_port, receiver, bytes);
        is_refused.then(|| self.refuse(|| whole.into())).is_some()
    }

    /// Answers that nobody has the port. Only raw sockets see the message itself.
    pub fn refuse(&self, whole: impl FnOnce() -> Vec<u8>) {
        self.note(Event::UdpNoPort);
        self.note(Event::IcmpUnreachable);
        let (packet, version) = (self.packet.error_answer(), self.packet.version());
        Self { packet, ..*self }.copy_to_raw(packet.icmp(), || {
            let mut message =
                vec![UNREACHABLE[version], PORT_UNREACHABLE[version], 0, 0, 0, 0, 0, 0];
            message.extend(whole().into_iter().take(MAX_QUOTE[version]));
            packet.encode_icmp(message)
        });
    }

    fn note(&self, event: Event) {
        self.network.statistics.note(event, self.packet.source);
    }

    /// The sockets at `port` that want the packet.
    fn all_at(&self, ports: &Ports, source_port: u16, port: u16) -> Vec<Arc<Endpoint>> {
        let (source, target) = (self.packet.source, self.packet.target.ip());
        let mut all = ports.find_all((source, source_port).into(), (target, port).into());
        if self.packet.reach == Reach::Multicast {
            let is_joined = self.network.is_in_group(target);
            all.retain(|it| is_joined && it.interests.lock().wants(target, source));
        }
        all
    }

    fn deliver_udp(&self, source_port: u16, receiver: Option<Arc<Endpoint>>, bytes: &[u8]) {
        let (packet, port) = (self.packet, self.packet.target.port());
        let group =
            packet.is_for_group().then(|| self.all_at(&self.network.udp_ports, source_port, port));
        for receiver in group.iter().flatten().chain(receiver.iter().filter(|_| group.is_none())) {
            let whole = || packet.encode(UDP as u8, &packet.udp(source_port, bytes));
            // A filter counts the header among the bytes that it keeps.
            let kept = receiver.filter(|| packet.frame(whole(), packet.header_len()));
            let kept =
                kept.map(|len| &bytes[..len.saturating_sub(UDP_HEADER_LEN).min(bytes.len())]);
            let is_queued = self.deliver(receiver, source_port, kept);
            kept.inspect(|_| {
                self.note(if is_queued { Event::UdpIn } else { Event::UdpBufferFull })
            });
        }
    }

    /// A raw socket of IPv4 gets the header too.
    fn copy_to_raw(&self, protocol: u8, whole: impl FnOnce() -> Vec<u8>) {
        let receivers = self.all_at(&self.network.raw_ports, 0, protocol.into());
        if receivers.is_empty() {
            return;
        }
        let (packet, whole) = (self.packet, whole());
        let is_v4 = packet.target.is_ipv4();
        let header_len = if is_v4 { usize::from(whole[0] & 0xf) * 4 } else { packet.header_len() };
        let start = if is_v4 { 0 } else { header_len };
        let icmp_type = whole.get(header_len).filter(|_| protocol == packet.icmp());
        for receiver in receivers {
            if icmp_type.is_none_or(|&kind| receiver.interests.lock().wants_type(kind)) {
                self.deliver_part(&receiver, &whole, start);
            }
        }
    }

    fn icmp(&self, message: &[u8]) {
        let (packet, version, all) = (self.packet, self.packet.version(), &self.network.tunables);
        let Some(&[kind, _, _, _, high, low, ..]) = message.first_chunk::<ICMP_HEADER_LEN>() else {
            return;
        };
        if packet.checksum(packet.icmp(), message) != [0; 2] {
            return;
        }
        if kind == ECHO_REPLY[version] {
            self.note(Event::IcmpEchoReply);
            let target = (packet.target.ip(), u16::from_be_bytes([high, low])).into();
            if let Some(receiver) =
                self.network.ping_ports.find((packet.source, 0).into(), target, false)
            {
                self.deliver_part(
                    &receiver,
                    &packet.encode(packet.icmp(), message),
                    packet.header_len(),
                );
            }
            return;
        }
        self.note(if kind == ECHO[version] { Event::IcmpEcho } else { Event::IcmpOther });
        let is_ignored = [&all.icmp_echo_ignore_all, &all.icmpv6_echo_ignore_all][version].get()
            != 0
            || (packet.is_for_group() && all.icmp_echo_ignore_broadcasts.get() != 0)
            || (packet.reach == Reach::Multicast && !self.network.is_in_group(packet.target.ip()));
        if kind == ECHO[version] && !is_ignored {
            let packet = packet.answer(self.network);
            let reply = packet.encode_icmp([&[ECHO_REPLY[version]], &message[1..]].concat());
            Self { packet, ..*self }.ip(packet.icmp(), &reply, packet.header_len());
        }
    }

    /// Queues what the receiver's filter keeps of the part of a packet from `start` on.
    fn deliver_part(&self, receiver: &Arc<Endpoint>, whole: &[u8], start: usize) {
        let (kept, part) =
            (receiver.filter(|| self.packet.frame(whole.into(), start)), &whole[start..]);
        self.deliver(receiver, 0, kept.map(|len| &part[..len.min(part.len())]));
    }

    fn deliver(&self, receiver: &Arc<Endpoint>, source_port: u16, kept: Option<&[u8]>) -> bool {
        let Some(bytes) = kept else {
            receiver.count_drop();
            return false;
        };
        let envelope = Envelope::stamped(self.task, receiver);
        deliver(
            receiver,
            (self.packet.source, source_port).into(),
            envelope,
            Some(self.packet),
            bytes,
        )
    }
}

impl Packet {
    /// The whole packet for an ICMP message that lacks only its checksum.
    pub(super) fn encode_icmp(&self, mut message: Vec<u8>) -> Vec<u8> {
        // Every caller has a whole header.
        let _ = self.seal(self.icmp(), &mut message, 2);
        self.encode(self.icmp(), &message)
    }
}

/// Queues a datagram at the receiver's expense, and returns whether it had room.
pub fn deliver(
    receiver: &Arc<Endpoint>,
    source: SocketAddr,
    mut envelope: Envelope,
    packet: Option<Packet>,
    bytes: &[u8],
) -> bool {
    envelope.from = Some(address::encode(receiver.kind.family, source));
    envelope.packet = packet.map(|it| Packet { drops: receiver.drops(), ..it }.into());
    let mut state = receiver.lock();
    if state.is_closed || !receiver.has_receive_room(bytes.len()) {
        receiver.count_drop();
        return false;
    }
    state.queue.push_message(Segment::new(bytes, envelope, receiver.charge(bytes)));
    drop(state);
    receiver.announce_data();
    true
}
