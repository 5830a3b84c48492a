//! Connections to the host's Unix sockets.
//!
//! Only a socket that the user has named as a mount of its own can be reached, and the launcher makes
//! the connection. It carries bytes alone: no descriptors, and none of the guest's credentials. So do
//! the connections to a listener that a container has inherited.

use std::sync::{Arc, Weak};
use std::time::Duration;

use ravelin_abi::poll::Events;
use ravelin_abi::socket::{MessageFlags, Shutdown};
use ravelin_abi::{Errno, Result};

use super::Unix;
use super::names::Name;
use crate::CurrentTask;
use crate::net::endpoint::{CAN_SEND, Endpoint, State};
use crate::net::outside::Link;
use crate::net::protocol::Outgoing;
use crate::net::queue::{Delivery, Request};
use crate::net::{Address, NamedSockets, Socket};
use crate::time::Expire;
use crate::vfs::{CHUNK, Location};

/// Nothing tells when the host's listener has room again, so a blocked `connect` tries this often.
const RETRY: Duration = Duration::from_millis(10);

/// A socket that is the root of a grant.
pub(super) struct HostSocket {
    pub grant: u32,
    /// For the grant of a container that has joined a pod.
    pub through: Option<Arc<dyn NamedSockets>>,
    pub place: Location,
}

pub struct Retry(Weak<Endpoint>);

impl Expire for Retry {
    fn expire(&self) {
        self.0.upgrade().inspect(|it| it.waiters.notify(Events::WRITABLE));
    }
}

impl Unix {
    pub(super) fn call_host(
        &self,
        task: &CurrentTask,
        host: HostSocket,
        name: Address,
    ) -> Result<()> {
        let check_eligible = |state: &State| match state {
            State { peer: Some(_), .. } | State { host_peer: Some(_), .. } => Err(Errno::EISCONN),
            State { backlog: Some(_), .. } => Err(Errno::EINVAL),
            _ => Ok(()),
        };
        if self.makes_connections() {
            check_eligible(&self.endpoint.lock())?;
        }
        let link = self.link_to(task, &host)?;
        if !self.makes_connections() {
            self.redirect(None);
        }
        let _setup = self.claim.lock();
        self.endpoint.update(|state| {
            check_eligible(state)?;
            (state.link, state.host_peer) = (Some(Arc::new(link)), Some(name));
            Ok(())
        })
    }

    fn link_to(&self, task: &CurrentTask, host: &HostSocket) -> Result<Link> {
        let outside = &task.kernel().network().outside;
        let link = outside.connect_named(host.through.as_ref(), host.grant, &self.endpoint);
        match link {
            Ok(_) => _ = task.audit(|it| it.connected(task, &host.place)),
            Err(Errno::EAGAIN) => self.retry_soon(task),
            Err(_) => {}
        }
        link
    }

    /// Sends a datagram that names its receiver. Any descriptors are dropped, as they are for a
    /// receiver that has no room for them.
    pub(super) fn post_to_host(&self, task: &CurrentTask, to: Name, bytes: &[u8]) -> Result<usize> {
        let link = self.link_to(task, &to.find_on_host(task).ok_or(Errno::ECONNREFUSED)?)?;
        link.send(bytes).inspect_err(|&it| _ = (it == Errno::EAGAIN).then(|| self.retry_soon(task)))
    }

    /// The next client of an inherited listener.
    pub(super) fn accept_from_host(&self, listener: &Link) -> Result<Socket> {
        let accepted = self.endpoint.offspring(State::default());
        let link = Arc::new(listener.accept_unnamed(&accepted.waiters)?);
        let name = self.endpoint.lock().name.clone();
        accepted.update(|state| {
            (state.name, state.link) = (name, Some(link));
            state.host_peer = Some(Name::Unnamed.address());
        });
        Ok(Socket::new(Self::around(accepted, &self.in_flight)))
    }

    fn retry_soon(&self, task: &CurrentTask) {
        let (kernel, retry) = (task.kernel(), Arc::new(Retry(Arc::downgrade(&self.endpoint))));
        let target: Weak<Retry> = Arc::downgrade(&retry);
        let armed = kernel.timers().arm(kernel.clocks().now() + RETRY, target);
        let _old = self.endpoint.lock().retry.replace((armed, retry));
    }

    /// `Some` for a connection to the host. It has no link once a restore has reset it.
    pub(super) fn host_link(&self) -> Option<Option<Arc<Link>>> {
        let state = self.endpoint.lock();
        state.host_peer.as_ref().map(|_| state.link.clone())
    }

    pub(super) fn send_to_host(&self, link: Option<&Link>, outgoing: Outgoing) -> Result<usize> {
        let has_files = self.makes_connections() && !outgoing.ancillary.files.is_empty();
        if !outgoing.to.is_empty() {
            return Err(Errno::EISCONN);
        } else if outgoing.flags.contains(MessageFlags::OOB) || has_files {
            return Err(Errno::EOPNOTSUPP);
        }
        link.ok_or(Errno::EPIPE)?.send(outgoing.bytes)
    }

    pub(super) fn receive_from_host(
        &self,
        link: Option<&Link>,
        request: Request,
    ) -> Result<Delivery> {
        let Some(link) = link else { return self.endpoint.receive(request) };
        let has_ended = self.endpoint.lock().shutdown.contains(Shutdown::READ);
        let is_short = request.minimum > 1 && link.unread_len() < request.minimum;
        if is_short && !has_ended && !link.readiness().contains(Events::RDHUP) {
            return Err(Errno::EAGAIN);
        }
        match link.receive(request.limit.min(request.minimum.max(CHUNK)), request.peek) {
            Err(Errno::EAGAIN) if has_ended => Ok(Delivery::default()),
            Ok(bytes) if bytes.is_empty() => Ok(Delivery::default()),
            bytes => Ok(Delivery::of(bytes?, Default::default())),
        }
    }

    pub(super) fn host_readiness(&self, link: Option<&Link>) -> Events {
        link.map_or(CAN_SEND, Link::readiness) | self.endpoint.lock().readiness()
    }
}
