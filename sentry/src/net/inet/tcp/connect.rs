//! Making a connection: the client's side.

use std::net::SocketAddr;
use std::sync::Arc;

use ravelin_abi::socket::Shutdown;
use ravelin_abi::{Errno, Result};

use super::backlog::{self, admit};
use super::options::{grow_send_buffer, open_windows};
use super::peer::{abort_with, take_fin};
use super::{Addressing, Phase, Setup, Tcp, address, has_peer};
use crate::CurrentTask;
use crate::net::Event;
use crate::net::endpoint::Endpoint;
use crate::net::inet::Path;
use crate::net::interface::Reach;

impl Tcp {
    pub(super) fn start_connect(
        &self,
        task: &CurrentTask,
        addressing: &mut Addressing,
        to: &[u8],
    ) -> Result<()> {
        let has_device = self.endpoint.options.lock().has_device;
        let path = addressing.route(address::parse(addressing.kind.family, to)?, has_device)?;
        let Path { source, target, reach } = path;
        if matches!(reach, Reach::Broadcast | Reach::Multicast) {
            return Err(Errno::ENETUNREACH);
        }
        let was_bound = addressing.lease.is_some();
        // The host need not know of an ephemeral port, since nothing can connect to it.
        let is_anonymous = !was_bound && addressing.chosen.ip().is_unspecified();
        let any_port = (addressing.local.ip(), 0).into();
        let lease = match is_anonymous {
            true => addressing.take_inner_port(task, &self.endpoint, any_port),
            false => addressing.lease(task, &self.endpoint),
        };
        let lease = lease.map_err(|_| Errno::EADDRNOTAVAIL)?;
        let mut source = SocketAddr::new(source, addressing.local.port());
        // Sockets that share a port cannot have the same peer.
        if was_bound {
            if addressing.ports().connected(source, target).iter().any(|it| has_peer(&it.lock())) {
                return Err(Errno::EADDRNOTAVAIL);
            }
            lease.update(|binding| (binding.address, binding.remote) = (source, Some(target)));
        }
        drop(lease);
        self.endpoint.lock().error = None;
        let statistics = &self.endpoint.network.statistics;
        statistics.note(Event::TcpActiveOpen, target.ip());
        let listener = addressing.find_inside(source, path, true);
        let joined = listener
            .map(|listener| backlog::join(task, &self.endpoint, &listener, (target, source)));
        let is_joined = joined.transpose()? == Some(true);
        if !is_joined && source == target && was_bound && !addressing.is_shared() {
            // A socket that connects to its own address makes a simultaneous open. Linux then
            // sends the FIN of an earlier shutdown at once.
            open_windows(&self.endpoint, &self.endpoint);
            self.endpoint.update(|state| {
                state.peer = Some(self.endpoint.clone());
                state.has_sent_fin = state.shutdown.contains(Shutdown::WRITE);
                if state.has_sent_fin {
                    take_fin(state);
                }
            });
        } else if !is_joined {
            let outcome = match addressing.may_leave(path) {
                true => self.connect_outside(task, addressing, target),
                false => Err(Errno::ECONNREFUSED),
            };
            match outcome {
                Ok(address) => {
                    grow_send_buffer(&self.endpoint);
                    source = address;
                }
                Err(error @ Errno::ECONNREFUSED) => {
                    statistics.note(Event::TcpAttemptFail, target.ip());
                    self.endpoint.update(|it| abort_with(it, error))
                }
                Err(error) => return Err(error),
            }
            self.tune(addressing);
        }
        (addressing.local, addressing.remote) = (source, Some(target));
        Ok(())
    }

    /// The next client that is in the sandbox, or has come to a published port.
    pub(super) fn accept_inside(&self) -> Result<Arc<Endpoint>> {
        let next = self.endpoint.lock().backlog.as_mut().ok_or(Errno::EINVAL)?.pending.pop_front();
        next.ok_or(Errno::EAGAIN).inspect(|_| admit(&self.endpoint))
    }

    pub(super) fn complete_connect(&self, setup: &mut Setup, has_waited: bool) -> Result<()> {
        self.link();
        let mut state = self.endpoint.lock();
        if state.is_connecting {
            return Err(Errno::EAGAIN);
        }
        // A blocking `connect` would have returned before any reset.
        let was_reset = matches!(state.error, Some(Errno::ECONNRESET | Errno::EPIPE));
        if has_peer(&state) || (was_reset && has_waited) {
            setup.phase = Phase::Succeeded;
            return Ok(());
        }
        let error = state.take_error().and(Err(Errno::ECONNABORTED));
        drop(state);
        self.disconnect(setup);
        error
    }
}
