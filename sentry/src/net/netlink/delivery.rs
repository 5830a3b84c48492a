//! The netlink ports of a namespace, and how messages get to a port or to the members of a group.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use ravelin_abi::netlink::NETLINK_ROUTE;
use ravelin_abi::socket::PeerCredentials;
use ravelin_abi::{Errno, Result};

use super::message::Body;
use super::{NetlinkAddress, Setup, encode_address};
use crate::CurrentTask;
use crate::bpf::Frame;
use crate::net::NetworkNamespace;
use crate::net::endpoint::Endpoint;
use crate::net::queue::{Envelope, Segment};
use crate::snapshot::Persist;
use crate::sync::Mutex;

/// The bound sockets, by protocol and port, each with a copy of its setup.
#[derive(Default, Persist)]
pub struct Ports(pub(super) Mutex<BTreeMap<(u32, u32), Member>>);

pub(super) type Member = (Weak<Endpoint>, Setup);

/// Who sends a message, and to which groups. The kernel has port zero.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    pub address: NetlinkAddress,
    pub credentials: PeerCredentials,
}

impl Origin {
    pub fn kernel(groups: u32) -> Self {
        let address = NetlinkAddress { groups, ..NetlinkAddress::default() };
        Self { address, credentials: PeerCredentials::KERNEL }
    }

    /// Queues a datagram at the receiver's expense, if its filter lets it through.
    pub fn deliver(self, mut envelope: Envelope, receiver: &Arc<Endpoint>, bytes: &[u8]) {
        let Some(len) = receiver.filter(|| Frame::of(bytes)) else { return };
        let bytes = &bytes[..len.min(bytes.len())];
        envelope.from = Some(encode_address(self.address.port, self.address.groups));
        envelope.credentials = Some(self.credentials);
        let mut state = receiver.lock();
        if !state.is_closed {
            state.queue.push_message(Segment::new(bytes, envelope, receiver.charge(bytes)));
            drop(state);
            receiver.announce_data();
        }
    }
}

/// Tells a socket that a message has been lost, unless it has asked not to be told.
pub(super) fn overrun(receiver: &Endpoint, setup: Setup) {
    receiver.count_drop();
    if setup.hears_overruns() {
        receiver.update(|state| state.error = Some(Errno::ENOBUFS));
    }
}

impl Ports {
    /// The socket at a port. One that is connected takes messages only from its peer.
    pub(super) fn find(&self, protocol: u32, port: u32, sender: u32) -> Result<Arc<Endpoint>> {
        let member = self.0.lock().get(&(protocol, port)).cloned();
        let is_open = |(_, it): &Member| it.peer.is_none_or(|(peer, _)| peer == sender);
        member.filter(is_open).and_then(|it| it.0.upgrade()).ok_or(Errno::ECONNREFUSED)
    }

    /// Sends to all members of the one group of `origin`, but for the sender and the port `except`.
    pub(super) fn broadcast(
        &self,
        task: &CurrentTask,
        (protocol, except): (u32, u32),
        origin: Origin,
        bytes: &[u8],
    ) {
        let NetlinkAddress { port, groups, .. } = origin.address;
        let is_wanted = |(_, it): &&Member| {
            it.groups & u64::from(groups) != 0 && ![port, except].contains(&it.port)
        };
        let table = self.0.lock();
        let all = table.range((protocol, 0)..=(protocol, u32::MAX)).map(|(_, member)| member);
        let members = Vec::from_iter(all.filter(is_wanted).cloned());
        drop(table);
        for (receiver, setup) in members.iter().filter_map(|it| Some((it.0.upgrade()?, it.1))) {
            match receiver.has_receive_room(bytes.len()) {
                true => origin.deliver(Envelope::stamped(task, &receiver), &receiver, bytes),
                false => overrun(&receiver, setup),
            }
        }
    }
}

impl NetworkNamespace {
    /// Tells a group of rtnetlink(7) about a change.
    pub(in crate::net) fn notify(&self, task: &CurrentTask, group: u32, kind: u16, body: Body) {
        let origin = Origin::kernel(1 << (group - 1));
        self.netlink_ports.broadcast(
            task,
            (NETLINK_ROUTE, 0),
            origin,
            &body.into_notification(kind),
        );
    }
}
