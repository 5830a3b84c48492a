//! `create` and `run`.

use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;

use clap::Args;
use oci_spec::runtime::LinuxNamespaceType;
use rustix::event::{PollFd, PollFlags, poll};

use super::bundle::{Config, invalid};
use super::cgroup::Cgroup;
use super::hooks::Point;
use super::process::{Identity, write_pid_file};
use super::store::{Container, Status};
use super::supervisor::{self, Mission, Step};
use super::{Runtime, console, isolate, lifecycle, resources};
use crate::failure::{Attempt, Failure, Result};
use crate::launch::channel::{Channel, Order};
use crate::launch::{Child, Event, Signals};
use crate::spec::SandboxSpec;

#[derive(Args)]
pub struct CreateOptions {
    /// The folder with config.json
    #[arg(long, short, value_name = "DIR", default_value = ".")]
    bundle: PathBuf,

    #[command(flatten)]
    pub job: JobOptions,

    /// Enter the root without pivot_root, which a host that runs from a ramdisk lacks
    #[arg(long)]
    pub no_pivot: bool,

    /// Changes nothing: a container never sees the host's keyrings
    #[arg(long)]
    no_new_keyring: bool,

    id: String,
}

/// How a job is tied to the engine.
#[derive(Args)]
pub struct JobOptions {
    /// The socket that is sent the master of the terminal
    #[arg(long, value_name = "PATH")]
    pub console_socket: Option<PathBuf>,

    /// Write the id of the host process that stands for it to FILE
    #[arg(long, value_name = "FILE")]
    pub pid_file: Option<PathBuf>,

    /// Pass on this many descriptors, from 3 on
    #[arg(long, value_name = "N", default_value = "0")]
    pub preserve_fds: u16,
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
}

impl JobOptions {
    /// Must come before this process opens anything, or that could take their numbers.
    pub fn take_preserved(&self) -> Result<Vec<OwnedFd>> {
        let take = |fd| {
            // SAFETY: the call takes no pointers.
            let is_open = unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) } == 0;
            // SAFETY: it is open, and nothing else in this process knows of it.
            is_open.then(|| unsafe { OwnedFd::from_raw_fd(fd) }).ok_or_else(|| {
                Failure::new(format_args!("cannot use --preserve-fds: descriptor {fd} is not open"))
            })
        };
        (3..3 + i32::from(self.preserve_fds)).map(take).collect()
    }
}

pub fn create(runtime: &Runtime, options: &CreateOptions, files: Vec<OwnedFd>) -> Result<u8> {
    make(runtime, options, files, true)?.1.release();
    Ok(0)
}

pub fn run(runtime: &Runtime, options: &RunOptions, files: Vec<OwnedFd>) -> Result<u8> {
    let signals = Signals::catch().to("catch signals")?;
    let (mut container, mut supervisor) = make(runtime, &options.create, files, options.detach)?;
    let ended = lifecycle::start_locked(&mut container).and_then(|()| match options.detach {
        true => Ok(0),
        false => attend(&container, &mut supervisor, &signals),
    });
    container.unlock();
    if ended.is_ok() && options.detach {
        supervisor.release();
        return ended;
    }
    drop(supervisor);
    if ended.is_err() || !options.keep {
        lifecycle::destroy(container)?;
    }
    ended
}

/// Passes signals on until the supervisor has exited.
fn attend(container: &Container, supervisor: &mut Child, signals: &Signals) -> Result<u8> {
    crate::launch::let_go_of_streams();
    loop {
        if let Some(status) = supervisor.try_wait() {
            return Ok(status.code().or(status.signal().map(|it| 128 + it)).unwrap_or(1) as u8);
        }
        let _ = poll(&mut [PollFd::from_borrowed_fd(signals.as_fd(), PollFlags::IN)], None);
        match signals.next() {
            // A supervisor that has our terminal hears of that itself.
            None | Some(Event::Child | Event::Resized(Order::SignalGroup(_))) => {}
            Some(Event::Resized(order) | Event::Suspend(order) | Event::Relay(order)) => {
                container.connect().iter().for_each(|supervisor| supervisor.offer(&order));
            }
        }
    }
}

/// Gives the container, still locked, and its supervisor. A failure leaves nothing behind.
fn make(
    runtime: &Runtime,
    options: &CreateOptions,
    files: Vec<OwnedFd>,
    is_detached: bool,
) -> Result<(Container, Child)> {
    runtime.store.check_id(&options.id)?;
    let config = Config::load(&options.bundle)?;
    console::check(config.process()?, options.job.console_socket.as_deref(), is_detached)?;
    let spec = config.sandbox(runtime)?;
    let cgroup = Cgroup::for_container(runtime, &options.id, &config)?;
    if cgroup.exists() {
        check_unclaimed(runtime, &cgroup, &options.id)?;
    }
    let mut container = runtime.store.add(&options.id, &config, Some(cgroup))?;
    let args = spec.command.args.clone();
    match raise(runtime, options, &config, spec, files, &mut container) {
        Ok(supervisor) => Ok((container, supervisor)),
        Err(failure) => {
            let _ = lifecycle::destroy(container).inspect_err(|it| crate::warn(&it.message));
            Err(super::in_engine_words(failure, &args))
        }
    }
}

/// Deleting a container that has stopped would kill another in the same group.
fn check_unclaimed(runtime: &Runtime, cgroup: &Cgroup, id: &str) -> Result<()> {
    let ids = runtime.store.ids()?;
    let mut others =
        ids.iter().filter(|&other| other != id).flat_map(|other| runtime.store.open(other));
    match others.find(|it| it.record.cgroup.as_ref().is_some_and(|theirs| theirs.overlaps(cgroup)))
    {
        Some(owner) => Err(invalid(
            "linux.cgroupsPath",
            format_args!("container {} has that group", owner.record.id),
        )),
        None => Ok(()),
    }
}

/// Starts the supervisor, and does for it what takes this process's rights or namespaces. It waits
/// for leave after each step, and exits if this process dies before it has given the last.
fn raise(
    runtime: &Runtime,
    options: &CreateOptions,
    config: &Config,
    spec: SandboxSpec,
    files: Vec<OwnedFd>,
    container: &mut Container,
) -> Result<Child> {
    let (door, (channel, creator)) = (container.listen()?, Channel::pair()?);
    // As process 1 of a pid namespace, it takes all of the sandbox with it when it is killed.
    let own_pids = config.namespace(LinuxNamespaceType::Pid) == Some(None);
    let record = &container.record;
    let mission = Mission { runtime, options, config, spec, record, files, door, creator };
    let supervisor = Child::fork(own_pids.then_some(libc::CLONE_NEWPID).as_slice(), |_| {
        supervisor::run(mission)
    });
    let supervisor = supervisor.to("start the supervisor")?;
    let pid = supervisor.pid();
    container.record.supervisor = Identity::of(pid);
    container.save()?;
    resources::confine(runtime, config, container, pid)?;
    loop {
        channel.offer(&pid);
        match channel.receive() {
            Some(Step::HasUserNamespace) => isolate::map_ids(config, pid)?,
            Some(Step::HasNamespaces) => {
                Point::Prestart.run(config, &container.record)?;
                Point::CreateRuntime.run(config, &container.record)?;
            }
            Some(Step::Ready) => break,
            Some(Step::Failed(failure)) => return Err(failure),
            None => {
                return Err(Failure::new(
                    "the container's supervisor ended while it was being set up",
                ));
            }
        }
    }
    container.record.stage = Status::Created;
    container.save()?;
    container.connect()?.offer(&Order::ShowLimits(container.record.limits));
    if let Some(path) = &options.job.pid_file {
        write_pid_file(path, pid)?;
    }
    channel.offer(&pid);
    Ok(supervisor)
}
