//! Connections that come to a published port of the host.
//!
//! One thread takes them from the host's listeners and puts each in the backlog of the guest's,
//! whatever its limit: they are made already, and count among the sandbox's host sockets.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use ravelin_abi::poll::Events;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{self, SocketFlags, sockopt};

use super::Ports;
use crate::net::endpoint::{Endpoint, State};
use crate::net::{Network, Outside};

/// How long callers are left in the host's backlog when the sandbox can take no more.
const RESPITE: Duration = Duration::from_millis(10);

/// A host socket that listens and does not block, and the guest's port that it leads to.
pub struct Published {
    pub listener: OwnedFd,
    pub port: u16,
}

struct Doorman {
    ports: Arc<Ports>,
    outside: Arc<Outside>,
}

impl Network {
    pub fn publish(&self, all: Vec<Published>) -> io::Result<()> {
        if !all.is_empty() {
            let doorman = Doorman { ports: self.tcp_ports.clone(), outside: self.outside.clone() };
            thread::Builder::new().name("publish".into()).spawn(move || doorman.serve(&all))?;
        }
        Ok(())
    }
}

impl Doorman {
    fn serve(&self, all: &[Published]) {
        let mut ready: Vec<_> =
            all.iter().map(|it| PollFd::new(&it.listener, PollFlags::IN)).collect();
        loop {
            // Only a signal makes this fail.
            let _ = poll(&mut ready, None);
            for (published, _) in all.iter().zip(&ready).filter(|(_, it)| !it.revents().is_empty())
            {
                match self.accept(published) {
                    Ok(()) | Err(Errno::AGAIN | Errno::CONNABORTED) => {}
                    Err(_) => thread::park_timeout(RESPITE),
                }
            }
        }
    }

    fn accept(&self, published: &Published) -> Result<(), Errno> {
        if self.outside.is_full() {
            return Err(Errno::NOBUFS);
        }
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (socket, origin) = net::acceptfrom_with(&published.listener, flags)?;
        let origin = SocketAddr::try_from(origin.ok_or(Errno::CONNABORTED)?)?;
        let origin = SocketAddr::new(origin.ip().to_canonical(), origin.port());
        let Some((listener, ends)) = self.find(origin, published.port) else {
            return sockopt::set_socket_linger(&socket, Some(Duration::ZERO));
        };
        let options = *listener.options.lock();
        let accepted = Endpoint::new(listener.kind, options, State::default());
        let link = self.outside.adopt(socket, &accepted.waiters).map_err(|_| Errno::NOBUFS)?;
        accepted.update(|state| (state.link, state.ends) = (Some(Arc::new(link)), Some(ends)));
        if let Some(backlog) = &mut listener.lock().backlog {
            backlog.pending.push_back(accepted);
        }
        listener.waiters.notify(Events::READABLE);
        Ok(())
    }

    /// The guest's listener for a caller, and the local and remote address that it is to see. One
    /// that has only the other version of IP sees the caller at its loopback address.
    fn find(
        &self,
        origin: SocketAddr,
        port: u16,
    ) -> Option<(Arc<Endpoint>, (SocketAddr, SocketAddr))> {
        let mut targets: [SocketAddr; 2] =
            [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()];
        targets.rotate_left(origin.is_ipv6().into());
        targets.into_iter().find_map(|target| {
            let ip = if origin.is_ipv4() == target.is_ipv4() { origin.ip() } else { target.ip() };
            let source = SocketAddr::new(ip, origin.port());
            Some((self.ports.find(source, target, true)?, (target, source)))
        })
    }
}
