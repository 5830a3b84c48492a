//! `create` and `run`, which also make the container for `restore`.

use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;

use clap::Args;
use oci_spec::runtime::LinuxNamespaceType;
use ravelin_control::{JobId, Request};
use ravelin_host::Child;
use ravelin_host::signals::{Caught, Signals};
use ravelin_spec::failure::{Attempt, Failure, Result};
use ravelin_spec::{ResolvedSpec, Restore, SavedProcesses};
use ravelin_wire::wait_ready;
use rustix::event::PollFlags;

use crate::bundle::{Config, Point, invalid};
use crate::cgroup::Cgroup;
use crate::image::ImageOptions;
use crate::job::{JobOptions, announce_activation, check_console, in_engine_words};
use crate::notify::Notices;
use crate::pod::{Pod, Role};
use crate::process::{Identity, write_pid_file};
use crate::runtime::Runtime;
use crate::store::{Container, Record, Status};
use crate::supervisor::{Step, Supervisor};
use crate::{hooks, isolate, lifecycle, resources};

#[derive(Args)]
pub struct CreateOptions {
    /// The folder with config.json
    #[arg(long, short, value_name = "DIR", default_value = ".")]
    bundle: PathBuf,

    #[command(flatten)]
    pub job: JobOptions,

    /// Enter the root without pivot_root, which a host that runs from a ramdisk lacks
    #[arg(long)]
    no_pivot: bool,

    /// Changes nothing: a container never sees the host's keyrings
    #[arg(long)]
    no_new_keyring: bool,

    /// A name for the container
    id: String,
}

#[derive(Args)]
pub struct RunOptions {
    #[command(flatten)]
    pub create: CreateOptions,

    /// Return once the container has started
    #[arg(long, short)]
    detach: bool,

    /// Do not delete the container when it ends
    #[arg(long)]
    keep: bool,

    /// Changes nothing: no guest process is ever a child of this command
    #[arg(long)]
    no_subreaper: bool,
}

pub fn create(runtime: &Runtime, options: &CreateOptions, files: Vec<OwnedFd>) -> Result<u8> {
    let Made { container, supervisor, notices } = make(runtime, options, files, true, None)?;
    container.unlock();
    if let Some(notices) = notices {
        notices.await_readiness_in_background(&container.record);
    }
    supervisor.release();
    Ok(0)
}

pub fn run(runtime: &Runtime, options: &RunOptions, files: Vec<OwnedFd>) -> Result<u8> {
    run_from(runtime, options, files, None)
}

/// With an `image`, its processes go on in place of the bundle's program.
pub(super) fn run_from(
    runtime: &Runtime,
    options: &RunOptions,
    files: Vec<OwnedFd>,
    image: Option<&ImageOptions>,
) -> Result<u8> {
    let signals = Signals::catch()?;
    let Made { mut container, mut supervisor, notices } =
        make(runtime, &options.create, files, options.detach, image)?;
    let started = match image {
        Some(_) => container.config().and_then(|it| lifecycle::announce_start(&mut container, &it)),
        None => lifecycle::start_locked(&mut container),
    };
    let ended = started.and_then(|()| match options.detach {
        true => Ok(0),
        false => relay_signals(&container, &mut supervisor, &signals, notices.as_ref()),
    });
    container.unlock();
    if ended.is_ok() && options.detach {
        supervisor.release();
        if let Some(notices) = notices {
            // The manager may give up waiting.
            ravelin_host::signals::unblock_all()?;
            notices.await_readiness(&container.record);
        }
        return ended;
    }
    drop(supervisor);
    if ended.is_err() || !options.keep {
        lifecycle::destroy(&runtime.store, container)?;
    }
    ended
}

/// Passes signals and notices on until the supervisor has exited.
fn relay_signals(
    container: &Container,
    supervisor: &mut Child,
    signals: &Signals,
    notices: Option<&Notices>,
) -> Result<u8> {
    ravelin_host::let_go_of_streams();
    let sources = [signals.as_fd()].into_iter().chain(notices.map(AsFd::as_fd));
    let sources = Vec::from_iter(sources.map(|it| (it, PollFlags::IN)));
    loop {
        let ended = supervisor.try_wait();
        notices.inspect(|it| _ = it.pass_on(None));
        if let Some(status) = ended {
            return Ok(status.code().or(status.signal().map(|it| 128 + it)).unwrap_or(1) as u8);
        }
        match wait_ready(&sources, None).ok().and_then(|_| signals.next()) {
            None | Some(Caught { number: libc::SIGCHLD, .. }) => {}
            // A supervisor that shares this terminal hears of a resize itself.
            Some(Caught { number: libc::SIGWINCH, is_from_terminal: true }) => {}
            Some(signal) => {
                let request = Request::Order(JobId::MAIN, signal.order());
                container.connect().iter().for_each(|supervisor| supervisor.offer(&request));
            }
        }
    }
}

struct Made {
    /// Still locked.
    container: Container,
    supervisor: Child,
    notices: Option<Notices>,
}

/// A failure leaves nothing behind.
fn make(
    runtime: &Runtime,
    options: &CreateOptions,
    files: Vec<OwnedFd>,
    is_detached: bool,
    image: Option<&ImageOptions>,
) -> Result<Made> {
    runtime.store.check_id(&options.id)?;
    let config = Config::load(&options.bundle)?;
    check_console(config.process()?, options.job.console_socket.as_deref(), is_detached)?;
    let snapshot = image.map(|it| it.snapshot(&config)).transpose()?;
    let restore = snapshot.map(|it| Restore {
        folder: it.path().into(),
        log: None,
        processes: SavedProcesses::Resumed,
    });
    let role = Role::of(&config, &runtime.store, restore.is_some())?;
    let starts_pod = matches!(role, Role::First);
    let mut spec = ResolvedSpec { restore, ..config.sandbox(&runtime.isolation, starts_pod)? };
    announce_activation(&mut spec, files.len() - usize::from(options.job.preserve_fds));
    let (pod_id, pod) = match role {
        Role::Joins(pod) => (Some(pod.id.clone()), Some(pod)),
        _ => (starts_pod.then(|| options.id.clone()), None),
    };
    pod.is_none().then(|| config.warn_of_unshared_namespaces());
    let cgroup =
        Cgroup::for_container(&options.id, &config, runtime.uses_systemd, runtime.is_rootless)?;
    if cgroup.exists() {
        check_unclaimed(runtime, &cgroup, &options.id)?;
    }
    let mut container = runtime.store.add(&options.id, &config, cgroup, pod_id)?;
    let args = spec.command.args.clone();
    let started = Notices::offer(&mut spec, &container).and_then(|notices| {
        Ok((
            start_supervisor(runtime, options, &config, (spec, pod), files, &mut container)?,
            notices,
        ))
    });
    match started {
        Ok((supervisor, notices)) => Ok(Made { container, supervisor, notices }),
        Err(failure) => {
            let pid = container.record.supervisor.map(|it| it.pid.to_string());
            let _ = lifecycle::destroy(&runtime.store, container)
                .inspect_err(|it| ravelin_spec::warn(&it.message));
            let is_ours =
                |path: &&PathBuf| fs::read_to_string(path).is_ok_and(|it| Some(it) == pid);
            options.job.pid_file.as_ref().filter(is_ours).map(fs::remove_file);
            Err(in_engine_words(failure, &args))
        }
    }
}

/// Deleting a container that has stopped would kill another in the same group.
fn check_unclaimed(runtime: &Runtime, cgroup: &Cgroup, id: &str) -> Result<()> {
    let ids = runtime.store.ids()?;
    let others = ids.iter().filter(|&it| it != id).flat_map(|it| runtime.store.open(it));
    for Record { id, cgroup: theirs, .. } in others.map(|it| it.record) {
        if theirs.is_some_and(|it| it.overlaps(cgroup)) {
            return Err(invalid("linux.cgroupsPath", format!("container {id} has that group")));
        }
    }
    Ok(())
}

/// Starts the supervisor, and does the steps that need this process's rights or namespaces. After each
/// step the supervisor waits for permission to go on, and it exits if this process dies first.
fn start_supervisor(
    runtime: &Runtime,
    options: &CreateOptions,
    config: &Config,
    (spec, pod): (ResolvedSpec, Option<Pod>),
    files: Vec<OwnedFd>,
    container: &mut Container,
) -> Result<Child> {
    let listener = container.listen()?;
    let (channel, creator) = ravelin_host::channel()?;
    // As process 1 of a pid namespace, the supervisor takes all of the sandbox with it when it is killed.
    // The processes of a container that joins a pod are the pod's Sentry's to end.
    let own_pids = pod.is_none() && config.namespace(LinuxNamespaceType::Pid) == Some(None);
    let (record, is_restored) = (&container.record, spec.restore.is_some());
    let (job, no_pivot) = (&options.job, options.no_pivot);
    let supervisor = Supervisor { job, no_pivot, config, record, creator };
    let supervisor = Child::fork(own_pids.then_some(libc::CLONE_NEWPID).as_slice(), |_| {
        supervisor.run(spec, pod, files, listener)
    });
    let supervisor = supervisor.to("start the supervisor")?;
    let pid = supervisor.pid();
    container.record.supervisor = Identity::of(pid);
    container.save()?;
    resources::confine(runtime, config, container, pid)?;
    let announce = || options.job.pid_file.iter().try_for_each(|path| write_pid_file(path, pid));
    loop {
        channel.offer(&pid);
        let ended = || Failure::new("the container's supervisor ended while it was being set up");
        match channel.receive().ok_or_else(ended)? {
            Step::HasUserNamespace => isolate::map_ids(config, pid)?,
            Step::HasNamespaces => {
                hooks::run(Point::Prestart, config, &container.record)?;
                hooks::run(Point::CreateRuntime, config, &container.record)?;
                // A restored guest runs as soon as it is ready, so what can fail comes first.
                is_restored.then(announce).transpose()?;
            }
            Step::HasTemplate(template) => {
                container.record.cgroup.iter().try_for_each(|it| it.add_if_present(template))?
            }
            Step::Ready(sentry) => break container.record.sentry = Identity::of(sentry),
            Step::Failed(failure) => return Err(failure),
        }
    }
    if !is_restored {
        container.record.stage = Status::Created;
        container.save()?;
        container.connect()?.offer(&Request::SetLimits(container.record.limits));
        announce()?;
    }
    channel.offer(&pid);
    Ok(supervisor)
}
