//! Starts a sandbox's processes. Each is a fork of the launcher that keeps only its own descriptors.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use ravelin_changes::run::Session;
use ravelin_control::Control;
use ravelin_gofer::{Client, Journal};
use ravelin_host::cgroup::{OomKills, OwnGroups, Pools};
use ravelin_host::confine::namespaces;
use ravelin_host::signals::Signals;
use ravelin_host::{Child, Orphans, channel, socket_pair};
use ravelin_spec::failure::{Attempt, Result};
use ravelin_spec::{ResolvedSpec, SandboxKind, store_folder};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::{Launcher, LimitMonitor, NETWORK_GOFER, NamedSockets, Processes, machine};
use crate::approval::ApprovalBroker;
use crate::audit::{Audit, Journals};
use crate::gofers::network::Observers;
use crate::gofers::{files, network};
use crate::proxies::launcher::LauncherClient;
use crate::proxies::signals::{self, SignalProxy};
use crate::sentry::{self, Boot};
use crate::snapshot::{Opened, Restoring};

/// With fewer, a program fails in its dynamic loader, with a message that does not name the cause.
const LEAST_DESCRIPTORS: u64 = 24;

impl Launcher {
    /// Returns while the Sentry is still booting. `control` is the client's end of the control
    /// socket and then the Sentry's, if another process has made them. `streams` are the host files
    /// that the Sentry will be sent, if they are known.
    pub fn start(
        mut spec: ResolvedSpec,
        control: Option<(OwnedFd, OwnedFd)>,
        signals: &mut Signals,
        streams: &[BorrowedFd],
    ) -> Result<Self> {
        let restoring = Restoring::open(&mut spec)?;
        Self::start_from(spec, restoring, control, signals, streams)
    }

    /// As [`Self::start`], for a caller that has opened the spec's snapshot already.
    pub fn start_from(
        mut spec: ResolvedSpec,
        restoring: Restoring,
        control: Option<(OwnedFd, OwnedFd)>,
        signals: &mut Signals,
        streams: &[BorrowedFd],
    ) -> Result<Self> {
        ravelin_host::raise_descriptor_limit();
        if let Some(limit @ ..LEAST_DESCRIPTORS) = getrlimit(Resource::Nofile).current {
            let action = format!("start with `ulimit -Hn` at {limit}, below {LEAST_DESCRIPTORS}");
            return Err(Errno::MFILE).to(action);
        }
        let Restoring { image: snapshot, files, blobs } = restoring;
        let (blobs, _snapshot) = blobs.unzip();
        let changes_folder = spec.changes.as_ref().map(|it| it.folder.clone());
        let changes = spec.changes.take().map(|changes| Session::open(changes, &mut spec));
        let (changes, handover) = changes.transpose()?.unzip();
        let handover = handover.or(files);
        let audit =
            spec.oversight.audit.as_deref().map(|it| Audit::start(it, &spec.command.unlogged));
        let (audit, journals) = audit.transpose()?.unzip();
        let Journals { launcher, events, refusals, decisions } = journals.unwrap_or_default();
        let mut limits = LimitMonitor::new(spec.limits, launcher);
        let broker =
            spec.oversight.needs_approval().then(|| ApprovalBroker::start(&spec.oversight));
        let (broker, approvals) = broker.transpose()?.unzip();
        signals.terminal_proxy = broker.as_ref().and_then(|it| it.process.as_ref()).map(Child::pid);
        let observers = Observers { approvals, journal: decisions };
        let (mut sockets, network_gofer) = network::open(&spec, observers, refusals)?;

        let mut policy = spec.policy();
        let _image = spec.image.take();
        // Ravelin's own store is searched for the users of an image, and its names are used again.
        let is_outside = |folder: &PathBuf| store_folder().is_none_or(|it| !folder.starts_with(it));
        if let Some((image, folder)) =
            _image.as_ref().zip(changes_folder).filter(|it| is_outside(&it.1))
        {
            ravelin_images::keep_for(image, &folder)?;
        }
        policy.grants.extend(changes.as_ref().map(Session::blobs).or(blobs));
        let named_sockets = NamedSockets::open(&policy.grants)?;
        sockets.has_named = !named_sockets.is_empty();
        let (rename_helper, way_to_helper) = files::start_rename_helper(&policy)?.unzip();
        let (gofer_socket, served) = socket_pair()?;
        let (control, requests) = control.map_or_else(socket_pair, Ok)?;
        let (questions, asking) = channel()?;
        let (signal_proxy, signal_server) = signals::offer()?.unzip();
        // A container's engine says what its limits are.
        let groups = (!matches!(spec.kind, SandboxKind::Container { .. })).then(OwnGroups::own);
        let pools = groups.as_ref().map(Pools::find).unwrap_or_default();
        let machine = machine::describe(&spec.limits, pools.limits());
        machine::show_cgroup(&mut spec);

        let keep =
            [gofer_socket.as_fd(), requests.as_fd(), asking.as_fd()].map(|it| it.as_raw_fd());
        let keep = keep.into_iter().chain(sockets.descriptors()).chain(pools.descriptors());
        let keep = keep.chain(signal_proxy.as_ref().map(SignalProxy::descriptor));
        let keep = keep.chain(snapshot.iter().flat_map(Opened::descriptors));
        let keep = keep.chain(events.as_ref().map(Journal::descriptor));
        let saver = handover.iter().flat_map(|it| &it.saver).map(AsRawFd::as_raw_fd);
        let keep = Vec::from_iter(keep.chain(saver));
        let owner = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let thread_reserve = spec.limits.reserves().tasks.then(machine::ThreadReserve::take);
        let choices = namespaces::choices(streams);
        let sentry = Child::spawn(c"ravelin-sentry", choices, keep, |in_namespaces| {
            let signal_proxy = signal_proxy.filter(|_| !in_namespaces);
            let gofer = Client::new(gofer_socket, owner);
            let mut launcher = LauncherClient::new(asking, signal_proxy, pools);
            launcher.wants_titles = matches!(spec.kind, SandboxKind::Container { .. });
            let boot = Boot { spec, machine, gofer, sockets, events, handover, snapshot };
            sentry::run(boot, &requests.into(), launcher, in_namespaces)
        });
        drop(thread_reserve);
        let sentry = sentry.to("start the Sentry")?;

        policy.sentry = Some(sentry.pid());
        let _orphans = (!sentry.is_isolated).then(|| Orphans::adopt(sentry.id()));
        // The gofer starts after the Sentry, which has much to do before its first request.
        let gofer = files::start(&policy, served, way_to_helper)?;
        let signal_server = signal_server.filter(|_| !sentry.is_isolated);
        let helpers = [
            ("gofer", Some(gofer)),
            ("rename helper", rename_helper),
            ("signal proxy", signal_server.map(|it| it.start(sentry.id())).transpose()?),
            (NETWORK_GOFER, network_gofer),
        ];
        let helpers =
            Vec::from_iter(helpers.into_iter().filter_map(|(name, it)| Some((name, it?))));
        let helper_ids = helpers.iter().map(|(_, child)| child.outer_pid()).collect();
        let processes = Processes::new(sentry.outer_pid(), helper_ids);
        limits.host_kills = groups.as_ref().map(OomKills::watch).unwrap_or_default();
        Ok(Self {
            sentry: Some(sentry),
            _orphans,
            helpers,
            questions: Some(questions),
            failure: None,
            processes,
            named_sockets,
            approvals: broker,
            control: Control::from(control).into(),
            clients: Default::default(),
            limits,
            audit,
            changes,
            _snapshot,
            _image,
        })
    }
}
