//! The Sentry's process.
//!
//! The order of its boot is forced. Stubs must be inside its namespaces and its Landlock domain but
//! outside its seccomp filter, so the platform starts between the two. Threads come last.

mod allocator;
mod changes;
mod files;
#[cfg(test)]
mod listing;
mod platform;
mod prepare;
mod restore;
mod server;

use std::sync::Arc;
use std::{panic, thread};

use ravelin_changes::run::Handover;
use ravelin_gofer::Journal;
use ravelin_gofer::dnotify::Signals;
use ravelin_host::{OomScore, confine};
use ravelin_sentry::fs::kept::Log;
use ravelin_sentry::vfs::audit::{Audit, AuditEvent};
use ravelin_sentry::{Kernel, KernelConfig, Machine};
use ravelin_spec::failure::{Attempt, Failure, Result};
use ravelin_spec::{Platform, ResolvedSpec, SandboxKind};

use self::changes::Restorer;
use self::platform::Choice;
use self::server::{Requests, Server};
use crate::gofers::network::Sockets;
use crate::proxies::launcher::LauncherClient;
use crate::snapshot::Opened;

/// All that the launcher gives the Sentry.
pub struct Boot {
    pub spec: ResolvedSpec,
    pub machine: Machine,
    pub gofer: ravelin_gofer::Client,
    pub sockets: Sockets,
    pub events: Option<Journal<AuditEvent>>,
    pub handover: Option<Handover>,
    pub snapshot: Option<Opened>,
}

/// Boots the kernel, and serves the control socket until the launcher kills this process.
/// The socket is only borrowed, so that the launcher hears of a failure before any call breaks off.
pub fn run(boot: Boot, requests: &Requests, launcher: LauncherClient, in_namespaces: bool) -> ! {
    allocator::tune(boot.machine.cpus);
    allocator::reserve_descriptors(requests);
    let launcher = Arc::new(launcher);
    let or_else = if boot.snapshot.is_some() { ", or a forged snapshot" } else { "" };
    let for_panics = launcher.clone();
    panic::set_hook(Box::new(move |panic| {
        let text = panic.to_string().replace('\n', " ");
        for_panics.fail(Failure::new(format_args!("a bug in the Sentry{or_else}: {text}")))
    }));
    let has_changes = boot.handover.as_ref().is_some_and(|it| it.saver.is_some());
    match serve(boot, requests, &launcher, in_namespaces) {
        // Other threads send the last changes, and the launcher then kills this process.
        Ok(()) if has_changes => loop {
            thread::park();
        },
        Ok(()) => launcher.fail(Failure::new("the control socket has closed")),
        Err(failure) => launcher.fail(failure),
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    thread::Builder::new().name(name.into()).spawn(work).map(drop).to("start a thread")
}

fn serve(
    boot: Boot,
    requests: &Requests,
    launcher: &Arc<LauncherClient>,
    in_namespaces: bool,
) -> Result<()> {
    let Boot { spec, machine, gofer, sockets, events, handover, snapshot } = boot;
    let strace = spec.strace.then(|| rustix::stdio::stderr().try_clone_to_owned());
    let strace = strace.transpose().to("trace to standard error")?.map(Into::into);

    let signals = Signals::catch().to("catch the signals that tell of the host's edits")?;
    let choice = Choice::make(Platform::to_try(&spec.isolation.platform));
    let allows_weak = spec.isolation.allow_weak_confinement;
    let score = spec.limits.reserves().memory.then(OomScore::open).flatten();
    confine::sentry(in_namespaces, launcher.has_signal_proxy(), allows_weak)?;
    // The template inherits the score, and so a host that is out of memory kills stubs first.
    let raised = score.and_then(OomScore::raise);
    let platform = choice.start(launcher.clone())?;
    drop(raised);
    tracing::info!(platform = %platform.kind(), "started the platform");
    signals.bound_queue().to("limit the queue of signals")?;
    gofer.take_signals(signals);
    let filter = confine::seccomp::sentry(&platform.host_syscalls(), platform.handover_socket());
    let filter = if launcher.has_signal_proxy() { filter.without_signals() } else { filter };
    let filter = if in_namespaces { filter } else { filter.among_strangers() };
    let is_container = matches!(spec.kind, SandboxKind::Container { .. });
    let filter = if is_container { filter } else { filter.with_statfs() };
    sockets.widen(filter).install()?;

    let (syscalls, hostname) = (ravelin_syscalls::dispatch, spec.hostname.clone().into());
    let is_command_init = matches!(spec.kind, SandboxKind::Container { is_init: true, .. });
    let (outside, published) = sockets.into_parts(launcher.clone());
    let config = KernelConfig {
        platform,
        gofer,
        outside,
        syscalls,
        ring_operations: ravelin_syscalls::RING_OPERATIONS,
        machine,
        hostname,
        is_command_init,
        strace,
        statistics: spec.stats.then(Default::default),
        audit: events.map(Audit::new),
    };
    let log = handover.is_some().then(Arc::<Log>::default);
    let impose = |kernel: &Arc<Kernel>| launcher.clone().impose(kernel, &spec.limits);
    let (kernel, restored) = match snapshot {
        Some(snapshot) => {
            let restored = restore::load(config, snapshot, &spec, log.clone(), impose)?;
            (restored.kernel().clone(), Some(restored))
        }
        None => {
            let kernel = Kernel::new(config);
            matches!(spec.kind, SandboxKind::Container { starts_pod: true, .. })
                .then(|| kernel.start_pod());
            impose(&kernel).map(|()| (kernel, None))?
        }
    };
    kernel.namespaces().network.publish(published).to("start a thread")?;
    let restorer =
        handover.zip(log).map(|(it, log)| Restorer::start(it, log, &spec, kernel.clone()));
    let server = match restored {
        Some(restored) => Server::restore(restored, spec, restorer.transpose()?),
        None => Server::boot(kernel, spec, restorer.transpose()?, requests),
    };
    server?.serve(requests)
}
