//! The process that stands for a container: its sandbox's launcher.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{SocketFlags, accept_with};
use serde::{Deserialize, Serialize};

use super::bundle::Config;
use super::create::CreateOptions;
use super::hooks::Point;
use super::store::Record;
use super::view::View;
use super::{Runtime, console, isolate, mount_points, process};
use crate::failure::{Attempt, Failure, Result};
use crate::launch::channel::{Channel, Order, Report, Verdict};
use crate::launch::{self, Inheritance, Sandbox, Signals};
use crate::spec::SandboxSpec;

/// How long a caller has to say what it wants.
const PATIENCE: Duration = Duration::from_secs(5);

/// How far the supervisor has come.
#[derive(Serialize, Deserialize)]
pub enum Step {
    HasUserNamespace,
    HasNamespaces,
    Ready,
    Failed(Failure),
}

/// The way to `create`, whose leave to go on is the supervisor's id as the host sees it.
pub type Creator = Channel<Step, i32>;

type Caller = Channel<Report, Order>;

pub struct Mission<'a> {
    pub runtime: &'a Runtime,
    pub options: &'a CreateOptions,
    pub config: &'a Config,
    pub spec: SandboxSpec,
    pub record: &'a Record,
    /// The command's descriptors from 3 on.
    pub files: Vec<OwnedFd>,
    /// Where other commands call.
    pub door: OwnedFd,
    pub creator: Creator,
}

/// Gives the exit status.
pub fn run(mission: Mission) -> u8 {
    let Mission { runtime, options, config, spec, record, files, door, creator } = mission;
    let own = [door.as_fd(), creator.as_fd()].into_iter().chain(files.iter().map(AsFd::as_fd));
    let keep = own.map(|fd| fd.as_raw_fd()).chain(0..3).chain(runtime.log).collect();
    let set_up = || {
        launch::close_all_but(keep).to("close inherited descriptors")?;
        let signals = Signals::catch().to("catch signals")?;
        let pid = creator.receive().ok_or_else(abandoned)?;
        let terminal = console::open(config.process()?, options.job.console_socket.as_deref())?;
        if terminal.is_none() {
            rustix::process::setsid().to("start a session")?;
        }
        let inheritance = Inheritance { signals, terminal, files, log: runtime.log };
        let sandbox =
            build(options, config, spec, &record.supervised_by(pid), inheritance, &creator)?;
        step(&creator, &Step::Ready).map(|()| sandbox)
    };
    match set_up() {
        Ok(sandbox) => {
            drop(creator);
            serve(sandbox, &door).unwrap_or_else(crate::report)
        }
        Err(failure) => {
            creator.offer(&Step::Failed(failure.shortened()));
            Failure::OURS
        }
    }
}

fn abandoned() -> Failure {
    Failure::new("create has gone")
}

pub fn step(creator: &Creator, step: &Step) -> Result<()> {
    creator.offer(step);
    creator.receive().map(drop).ok_or_else(abandoned)
}

/// Gives a sandbox whose command waits to be started.
fn build(
    options: &CreateOptions,
    config: &Config,
    mut spec: SandboxSpec,
    record: &Record,
    inheritance: Inheritance,
    creator: &Creator,
) -> Result<Sandbox> {
    isolate::enter(config, creator)?;
    step(creator, &Step::HasNamespaces)?;
    Point::CreateContainer.run(config, record)?;
    isolate::adopt_names(&mut spec);
    isolate::adopt_settings(&mut spec);
    let volumes = mount_points::settle(&mut spec)?;
    let (view, title) = (View::of(config, volumes, options.no_pivot), spec.command.args.clone());

    // The gofers and the Sentry keep this one.
    process::take_title(&[b"ravelin".into()]);
    let mut sandbox = launch::start(spec, inheritance)?;
    process::take_title(&title);
    view.map_or(Ok(()), View::enter)?;
    match sandbox.wait(None)? {
        Some(Report::Ready) => {
            sandbox.spare_our_own();
            Ok(sandbox)
        }
        Some(Report::Ended(Err(failure))) => Err(failure),
        _ => Err(Failure::new("the container ended while it was being set up")),
    }
}

/// Passes the orders of callers on to the Sentry, until the command has ended.
fn serve(mut sandbox: Sandbox, door: &OwnedFd) -> Verdict {
    let (mut has_started, mut starters) = (false, Vec::<Caller>::new());
    loop {
        match sandbox.wait(Some(door.as_fd()))? {
            Some(Report::Ended(verdict)) => {
                let report = Report::Ended(verdict.clone());
                starters.iter().for_each(|starter| starter.offer(&report));
                return verdict;
            }
            Some(Report::Started) if !has_started => has_started = true,
            Some(_) => return Err(launch::out_of_turn()),
            None => {
                let Some(caller) = admit(door) else { continue };
                let Some((order, files)) = caller.receive_with() else { continue };
                let files: Vec<_> = files.iter().map(AsFd::as_fd).collect();
                sandbox.stand_in.sentry.offer_with(&order, &files);
                starters.extend(matches!(order, Order::Start).then_some(caller));
            }
        }
        if has_started {
            starters.drain(..).for_each(|starter| starter.offer(&Report::Started));
        }
    }
}

fn admit(door: &OwnedFd) -> Option<Caller> {
    let socket = accept_with(door, SocketFlags::CLOEXEC).ok()?;
    set_socket_timeout(&socket, Timeout::Recv, Some(PATIENCE)).ok().map(|()| socket.into())
}
