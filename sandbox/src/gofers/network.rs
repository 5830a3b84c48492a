//! A sandbox's ways to the host's network, made before the guest starts.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::{io, thread};

use ravelin_control::MAX_FRAME;
use ravelin_gofer::Journal;
use ravelin_gofer::net::{
    ApprovalBroker, Broker, Client, Decision, HostSettings, Notices, published, shared,
};
use ravelin_host::confine::seccomp::Allowlist;
use ravelin_host::{Child, confine};
use ravelin_sentry::net::{Gofer, NamedSockets, Outside, Published};
use ravelin_spec::failure::{Attempt, Cause, Result};
use ravelin_spec::{Network, Publication, ResolvedSpec, SandboxKind, store_folder};
use ravelin_wire::frame;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use rustix::process::{Resource, getrlimit};

const MAX_HOST_SOCKETS: u64 = 65_536;
/// The file in the store from which the keys of sandboxes' certificate authorities are derived.
const AUTHORITY_SEED: &str = "authority-seed";

/// Whom the network gofer asks about connections, and where it records its decisions.
pub struct Observers {
    pub approvals: Option<ApprovalBroker>,
    pub journal: Option<Journal<Decision>>,
}

/// What the Sentry gets.
pub struct Sockets {
    gofer: Option<OwnedFd>,
    is_shared: bool,
    /// Whether the launcher may send connections to the host's Unix sockets.
    pub has_named: bool,
    published: Vec<Published>,
    notices: Notices,
    limit: usize,
}

/// Listens on the published ports, and starts the network gofer if anything is or may be allowed.
/// `refusals` is the Sentry's journal.
pub fn open(
    spec: &ResolvedSpec,
    observers: Observers,
    refusals: Option<Journal<Decision>>,
) -> Result<(Sockets, Option<Child>)> {
    // The rest of the Sentry's descriptors are for files.
    let share = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 4 * 3;
    let limit = share.min(MAX_HOST_SOCKETS) as usize;
    let notices = Notices::on_standard_error(refusals);
    let is_shared = matches!(spec.network, Network::Shared { .. });
    let mut sockets =
        Sockets { gofer: None, is_shared, has_named: false, published: Vec::new(), notices, limit };
    let mut relayed = Vec::new();
    if let Network::Guarded { policy, published } = &spec.network {
        sockets.published =
            published.iter().map(|it| publish(it, &mut relayed)).collect::<Result<_>>()?;
        if policy.allows_nothing() && !policy.needs_trust_store() && observers.approvals.is_none() {
            return Ok((
                sockets,
                (!relayed.is_empty()).then(|| start_relay(&relayed)).transpose()?,
            ));
        }
    }
    let (socket, gofer) = start(spec, observers, relayed)?;
    Ok((Sockets { gofer: Some(socket), ..sockets }, Some(gofer)))
}

fn descriptors_of(ports: &[published::Port]) -> Vec<RawFd> {
    ports.iter().flat_map(|it| [&it.socket, &it.sentry]).map(AsRawFd::as_raw_fd).collect()
}

/// Starts a network gofer that has no policy to serve, but only UDP ports to relay.
fn start_relay(ports: &[published::Port]) -> Result<Child> {
    let relay = |(), _| confine::network_gofer().map(|()| published::relay(ports));
    Child::spawn_after(|| (), c"ravelin-network", &[], descriptors_of(ports), relay)
        .to("start the network gofer")
}

/// Only the gofer reads the secrets and the proxies' passwords. If there are any, this waits to hear
/// whether they can be used.
fn start(
    spec: &ResolvedSpec,
    observers: Observers,
    relayed: Vec<published::Port>,
) -> Result<(OwnedFd, Child)> {
    let (socket, served) = ravelin_host::socket_pair()?;
    let (verdict, report) =
        spec.needs_trust_store().then(io::pipe).transpose().to("make a pipe")?.unzip();
    let can_be_restored = spec.kind != SandboxKind::Command || spec.restore.is_some();
    let read_settings = || {
        let Network::Guarded { policy, .. } = &spec.network else {
            return Ok(HostSettings::default());
        };
        let seed = store_folder().filter(|_| can_be_restored).map(|it| it.join(AUTHORITY_SEED));
        let settings = HostSettings::read(policy, seed.as_deref());
        report.as_ref().inspect(|&it| _ = frame::write(it, &settings.as_ref().map(drop)));
        settings
    };
    let approvals = observers.approvals.as_ref().map(|approvals| approvals.0.as_raw_fd());
    let journal = observers.journal.as_ref().map(Journal::descriptor);
    let keep = [approvals, journal, Some(served.as_raw_fd())].into_iter().flatten();
    let keep = keep.chain(descriptors_of(&relayed));
    let gofer = Child::spawn_after(read_settings, c"ravelin-network", &[], keep, |settings, _| {
        settings.map_or(Ok(()), |it| serve(&spec.network, it, observers, relayed, served.as_fd()))
    });
    let gofer = gofer.to("start the network gofer")?;
    drop(report);
    let verdict = verdict.map(|it| frame::read::<Result<(), String>>(it, MAX_FRAME));
    let verdict = verdict.transpose().to("start the network gofer")?.unwrap_or(Ok(()));
    verdict.map(|()| (socket, gofer)).map_err(|why| Cause::Invalid.because(why))
}

fn serve(
    network: &Network,
    settings: HostSettings,
    observers: Observers,
    relayed: Vec<published::Port>,
    socket: BorrowedFd,
) -> Result<()> {
    match network {
        Network::Guarded { policy, .. } => {
            let notices = Notices::on_standard_error(observers.journal);
            let broker = Broker::new(policy.clone(), settings, notices, observers.approvals);
            confine::network_gofer()?;
            if !relayed.is_empty() {
                thread::Builder::new()
                    .spawn(move || published::relay(&relayed))
                    .to("start a thread")?;
            }
            broker.serve(socket)
        }
        &Network::Shared { binds_low_ports } => {
            let mut server = shared::Server::new().to("open a netlink socket")?;
            confine::shared_network_gofer(binds_low_ports)?;
            server.serve(socket)
        }
    }
    .to("serve the Sentry")
}

/// The host's socket for a UDP port goes to `relayed`, and the Sentry gets one that leads to that.
fn publish(
    publication @ &Publication { host, guest, is_udp }: &Publication,
    relayed: &mut Vec<published::Port>,
) -> Result<Published> {
    let mut open = || -> rustix::io::Result<_> {
        let family = if host.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let style = if is_udp { SocketType::DGRAM } else { SocketType::STREAM };
        let socket = net::socket_with(family, style, flags, None)?;
        // For UDP, the option would let two sandboxes have one port.
        sockopt::set_socket_reuseaddr(&socket, !is_udp)?;
        if host.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, true)?;
        }
        net::bind(&socket, &host)?;
        if !is_udp {
            // The host cuts this down to its own limit.
            return net::listen(&socket, i32::MAX).map(|()| socket);
        }
        let (own, sentry) =
            net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
        relayed.push(published::Port { socket, sentry });
        Ok(own)
    };
    let socket = open().to(format_args!("use --publish {publication}"))?;
    Ok(Published { socket, port: guest, is_udp })
}

impl Sockets {
    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        let journal = self.notices.journal().map(Journal::descriptor);
        let published = self.published.iter().map(|it| it.socket.as_raw_fd());
        self.gofer.iter().map(AsRawFd::as_raw_fd).chain(journal).chain(published)
    }

    fn listeners(&self) -> impl Iterator<Item = RawFd> {
        self.published.iter().filter(|it| !it.is_udp).map(|it| it.socket.as_raw_fd())
    }

    /// Adds the syscalls that the Sentry needs to use these sockets.
    pub fn widen(&self, filter: Allowlist) -> Allowlist {
        match (&self.gofer, self.listeners().next()) {
            _ if self.is_shared => filter.with_sockets().with_any_listener(),
            (None, None) if !self.has_named => filter,
            (_, None) => filter.with_sockets(),
            _ => filter.with_sockets().with_listeners(self.listeners()),
        }
    }

    pub fn into_parts(self, launcher: Arc<dyn NamedSockets>) -> (Arc<Outside>, Vec<Published>) {
        let gofer = self.gofer.map(|socket| match self.is_shared {
            true => Gofer::Shared(shared::Client::new(socket).into()),
            false => Gofer::Guarded(Client::new(socket)),
        });
        (Outside::new(gofer, Some(launcher), self.notices, self.limit), self.published)
    }
}
