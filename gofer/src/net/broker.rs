//! The network gofer's end of the socket.
//!
//! Its first thread answers the Sentry and never waits for a peer. Each relayed connection and each
//! socket to the resolver has a thread of its own, which ends when the Sentry closes that socket.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicUsize;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use super::inspect::Inspector;
use super::policy::{Resolved, Terms};
use super::protocol::{Granted, MAX_MESSAGE, RESOLVER, Request};
use super::rule::Name;
use super::{HostNames, Notices, Policy, Refusal, Transport, address, relay, resolver};
use crate::client::lock;
use crate::server::{Reply, serve};

type Result<T, E = Errno> = std::result::Result<T, E>;

const MAX_THREADS: usize = 8192;
pub(super) const STACK: usize = 256 << 10;
/// How long the relays may take to deliver a guest's last bytes, once the sandbox has ended.
const GRACE: Duration = Duration::from_secs(5);

/// Serves one Sentry. Every verdict is reached in one of the `admit` methods.
pub struct Broker {
    policy: Policy,
    resolved: Mutex<Resolved>,
    notices: Notices,
    pub(super) host: HostNames,
    /// How many queries are being answered apart from their socket's thread.
    pub(super) lookups: AtomicUsize,
}

impl Broker {
    pub fn new(policy: Policy, host: HostNames, notices: Notices) -> Arc<Self> {
        // The guest may find these in its own copy of /etc/hosts, and never ask.
        let mut resolved = Resolved::default();
        for (name, ip) in &host.fixed {
            let _ = policy.judge_answer(&mut resolved, name, *ip);
        }
        Arc::new(Self { policy, resolved: Mutex::new(resolved), notices, host, lookups: 0.into() })
    }

    /// Answers requests until the Sentry closes its end.
    pub fn serve(self: &Arc<Self>, socket: BorrowedFd) -> io::Result<()> {
        let (relays, all_done) = mpsc::channel();
        serve(socket, MAX_MESSAGE, move |bytes| {
            match postcard::from_bytes(bytes).map_err(|_| Errno::PROTO)? {
                Request::Connect(transport, RESOLVER) => self.open_resolver(transport),
                Request::Connect(transport, target) => self.connect(transport, target, &relays),
                Request::Route(target) => self.route(target),
            }
        })?;
        let _ = all_done.recv_timeout(GRACE);
        Ok(())
    }

    /// A relay holds a copy of `relays` while it runs.
    fn connect(
        self: &Arc<Self>,
        transport: Transport,
        target: SocketAddr,
        relays: &Sender<()>,
    ) -> Result<Reply> {
        let terms = self.admit_connection(transport, target).ok_or(refusal_errno(target))?;
        let (socket, source) = dial(transport, target)?;
        let Terms::Named { is_web } = terms else {
            return Reply::with(Granted { source, is_relayed: false }, [socket]);
        };
        let running = relays.clone();
        self.attend(SocketType::STREAM, source, move |broker, guest| {
            let admit = |name| broker.admit_server(name, target);
            relay::run(&guest, &socket, Inspector::new(is_web, admit));
            drop(running);
        })
    }

    fn open_resolver(self: &Arc<Self>, transport: Transport) -> Result<Reply> {
        let style = match transport {
            Transport::Tcp => SocketType::STREAM,
            Transport::Udp => SocketType::SEQPACKET,
        };
        self.attend(style, RESOLVER.ip(), move |broker, guest| {
            let _ = resolver::serve(broker, transport, guest.into());
        })
    }

    fn route(&self, target: SocketAddr) -> Result<Reply> {
        if !self.policy.reaches(&lock(&self.resolved), target.ip()) {
            self.admit_connection(Transport::Udp, target).ok_or(refusal_errno(target))?;
        }
        Reply::of(Granted { source: dial(Transport::Udp, target)?.1, is_relayed: false })
    }

    /// Starts a thread for one end of a new socket pair, and gives the other end to the Sentry.
    fn attend(
        self: &Arc<Self>,
        style: SocketType,
        source: IpAddr,
        work: impl FnOnce(&Self, OwnedFd) + Send + 'static,
    ) -> Result<Reply> {
        // Each thread holds one reference.
        if Arc::strong_count(self) > MAX_THREADS {
            return Err(Errno::NOBUFS);
        }
        let (ours, theirs) =
            net::socketpair(AddressFamily::UNIX, style, SocketFlags::CLOEXEC, None)?;
        rustix::io::ioctl_fionbio(&theirs, true)?;
        let broker = self.clone();
        let thread = thread::Builder::new().stack_size(STACK);
        thread.spawn(move || work(&broker, ours)).map_err(|_| Errno::NOBUFS)?;
        Reply::with(Granted { source, is_relayed: true }, [theirs])
    }

    fn admit_connection(&self, transport: Transport, target: SocketAddr) -> Option<Terms> {
        let verdict = self.policy.judge(&lock(&self.resolved), transport, target);
        self.conclude(verdict)
    }

    /// `name` is what a request to `target` calls its server, if that can be told.
    fn admit_server(&self, name: Option<Name>, target: SocketAddr) -> bool {
        let name = name.ok_or(Refusal::Unnamed(target));
        self.conclude(name.and_then(|name| self.policy.judge_server(name, target.port()))).is_some()
    }

    pub(super) fn admit_lookup(&self, name: &Name) -> bool {
        let verdict = self.policy.judge_lookup(name);
        if name.is_asked_unbidden() { verdict.is_ok() } else { self.conclude(verdict).is_some() }
    }

    pub(super) fn admit_answer(&self, name: &Name, ip: IpAddr) -> bool {
        let verdict = self.policy.judge_answer(&mut lock(&self.resolved), name, ip);
        self.conclude(verdict).is_some()
    }

    fn conclude<T>(&self, verdict: Result<T, Refusal>) -> Option<T> {
        verdict.inspect_err(|refusal| self.notices.tell(refusal)).ok()
    }
}

/// What the guest would see with no network at all.
fn refusal_errno(target: SocketAddr) -> Errno {
    match address::destination(target.ip()).is_loopback() {
        true => Errno::CONNREFUSED,
        false => Errno::NETUNREACH,
    }
}

/// Starts to connect a socket that does not block, and gives the address that it has got.
fn dial(transport: Transport, target: SocketAddr) -> Result<(OwnedFd, IpAddr)> {
    let target = SocketAddr::new(address::destination(target.ip()), target.port());
    let family = if target.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let style = match transport {
        Transport::Tcp => SocketType::STREAM,
        Transport::Udp => SocketType::DGRAM,
    };
    let socket =
        net::socket_with(family, style, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)
            .map_err(|error| if error == Errno::AFNOSUPPORT { Errno::NETUNREACH } else { error })?;
    match net::connect(&socket, &target) {
        Ok(()) | Err(Errno::INPROGRESS) => {}
        Err(error) => return Err(error),
    }
    let source = SocketAddr::try_from(net::getsockname(&socket)?)?.ip();
    Ok((socket, source))
}
