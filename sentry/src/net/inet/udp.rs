//! UDP: udp(7). A send never waits: a datagram that finds no room is lost.

mod outside;

use std::net::SocketAddr;
use std::sync::Arc;

use ravelin_abi::poll::Events;
use ravelin_abi::socket::Shutdown;
use ravelin_abi::{Errno, Result, net};

use super::{Addressing, Packet, address};
use crate::CurrentTask;
use crate::net::endpoint::{CAN_SEND, Endpoint, State};
use crate::net::options::Options;
use crate::net::protocol::{Outgoing, Protocol};
use crate::net::queue::{Delivery, Envelope, Request, Segment};
use crate::net::{Address, Ancillary, Kind, Socket};
use crate::sync::{Mutex, rank};

/// What fits in a packet, less the headers.
const MAX_V4_PAYLOAD: usize = 65_507;
const MAX_V6_PAYLOAD: usize = 65_527;

struct Udp {
    endpoint: Arc<Endpoint>,
    addressing: Mutex<Addressing, { rank::SOCKET }>,
    /// Locked only while `addressing` is.
    peers: Mutex<outside::Peers, { rank::SOCKET }>,
}

pub fn open(task: &CurrentTask, kind: Kind) -> Socket {
    let addressing = Mutex::new(Addressing::new(kind.family, &task.kernel().network().udp_ports));
    Socket::new(Udp {
        endpoint: Endpoint::new(kind, Options::default(), State::default()),
        addressing,
        peers: Mutex::default(),
    })
}

impl Udp {
    /// Decodes a destination. An IPv6 socket takes IPv4 addresses as they are, too.
    fn destination(&self, address: &[u8]) -> Result<SocketAddr> {
        match address::family_of(address)? {
            net::AF_INET => address::parse(net::AF_INET, address),
            _ => address::parse(self.endpoint.kind.family, address),
        }
    }
}

impl Protocol for Udp {
    fn endpoint(&self) -> &Arc<Endpoint> {
        &self.endpoint
    }

    fn bind(&self, task: &CurrentTask, address: &[u8]) -> Result<()> {
        self.addressing.lock().bind(task, &self.endpoint, address)
    }

    fn connect(&self, task: &CurrentTask, address: &[u8]) -> Result<()> {
        let mut addressing = self.addressing.lock();
        if address::family_of(address)? == net::AF_UNSPEC {
            addressing.forget_peer();
        } else {
            let (mut source, target) = addressing.route(self.destination(address)?)?;
            if !target.ip().is_loopback() {
                source = task.kernel().network().outside.route(target)?;
            }
            addressing.lease(task, &self.endpoint)?;
            addressing.local.set_ip(source);
            addressing.remote = Some(target);
        }
        if let Some(lease) = &addressing.lease {
            lease.update(|binding| binding.remote = addressing.remote);
        }
        Ok(())
    }

    fn send(
        &self,
        task: &CurrentTask,
        Outgoing { bytes, to, ancillary }: Outgoing,
    ) -> Result<usize> {
        let mut addressing = self.addressing.lock();
        let port = addressing.lease(task, &self.endpoint)?.address.port();
        let wanted = match to {
            [] => addressing.remote.ok_or(Errno::EDESTADDRREQ)?,
            _ => Some(self.destination(to)?).filter(|it| it.port() != 0).ok_or(Errno::EINVAL)?,
        };
        let (source, target) = addressing.route(wanted)?;
        if bytes.len() > if target.is_ipv4() { MAX_V4_PAYLOAD } else { MAX_V6_PAYLOAD } {
            return Err(Errno::EMSGSIZE);
        }
        self.endpoint.lock().check_can_send()?;
        let packet = Packet::new([source, target.ip()], &addressing.settings, ancillary)?;
        let source = SocketAddr::new(packet.source, port);
        if let Some(receiver) = addressing.ports.find(source, target, false) {
            let stamped = Envelope::stamped(task, &receiver);
            deliver(&receiver, source, Envelope { packet: Some(packet.into()), ..stamped }, bytes);
            return Ok(bytes.len());
        }
        let hears = addressing.remote == Some(target) || addressing.settings.reports_errors();
        match self.send_outside(task, &mut self.peers.lock_nested(), target, bytes) {
            Err(error @ Errno::ECONNREFUSED) if hears => {
                self.endpoint.update(|state| state.error = Some(error));
            }
            Ok(()) | Err(Errno::ECONNREFUSED) => {}
            Err(error) => return Err(error),
        }
        Ok(bytes.len())
    }

    fn annotate(&self, envelope: &Envelope, ancillary: &mut Ancillary) {
        if let Some(packet) = &envelope.packet {
            packet.describe(&self.addressing.lock().settings, ancillary);
        }
    }

    fn receive(&self, request: Request) -> Result<Delivery> {
        self.catch_up();
        self.endpoint.receive(request)
    }

    fn catch_up(&self) {
        self.collect();
    }

    fn shutdown(&self, how: Shutdown) -> Result<()> {
        // It takes effect even where it fails, which programs use to wake a receiver.
        self.endpoint.update(|state| state.shutdown |= how);
        self.peer_address().map(drop)
    }

    fn local_address(&self) -> Address {
        self.addressing.lock().local_address()
    }

    fn peer_address(&self) -> Result<Address> {
        self.addressing.lock().remote_address()
    }

    fn readiness(&self) -> Events {
        self.catch_up();
        self.endpoint.lock().readiness() | CAN_SEND
    }

    fn option(&self, level: u32, name: u32) -> Result<Vec<u8>> {
        self.addressing.lock().settings.get(self.endpoint.kind, level, name)
    }

    fn set_option(&self, level: u32, name: u32, value: &[u8]) -> Result<()> {
        self.addressing.lock().set_option(self.endpoint.kind, level, name, value)
    }
}

impl Drop for Udp {
    fn drop(&mut self) {
        self.endpoint.close();
    }
}

/// Queues a datagram at the receiver's expense.
fn deliver(receiver: &Arc<Endpoint>, source: SocketAddr, mut envelope: Envelope, bytes: &[u8]) {
    envelope.from = Some(address::encode(receiver.kind.family, source));
    let mut state = receiver.lock();
    if !state.is_closed && receiver.has_receive_room(bytes.len()) {
        state.queue.push_message(Segment::new(bytes, envelope, receiver.charge(bytes)));
        drop(state);
        receiver.waiters.notify(Events::READABLE);
    }
}
