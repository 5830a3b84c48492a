//! `start`, `kill`, `pause`, `resume` and `delete`.

use std::time::Duration;

use nix::sys::signal::Signal;
use ravelin_control::{Call, Control, JobId, Order, Recipients, Request};
use ravelin_spec::failure::{Failure, Result};

use super::bundle::{Config, Point};
use super::hooks;
use super::store::{Container, Record, Status, Store, missing};
use crate::job::not_running;
use crate::runtime::Runtime;

/// How long the host gets to end a supervisor that has been killed.
const TIMEOUT: Duration = Duration::from_secs(10);
/// How long the Sentry gets to answer a command that can do without.
pub(super) const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

pub fn start(runtime: &Runtime, id: &str) -> Result<u8> {
    start_locked(&mut runtime.store.lock(id)?).map(|()| 0)
}

/// Unlocks the container before the last hooks run.
pub(super) fn start_locked(container: &mut Container) -> Result<()> {
    container.expect("start", &[Status::Created])?;
    let config = container.config()?;
    hooks::run_inside(&config, container).inspect_err(|_| stop(&container.record))?;
    let supervisor = container.connect()?;
    let call = Call::new(Request::Start).and_then(|call| call.submit(&supervisor));
    call.and_then(|mut call| call.reply::<()>()).map_err(|_| not_running("start"))??;
    announce_start(container, &config)
}

/// Records that the container runs, unlocks it, and runs the hooks that wait for that.
pub(super) fn announce_start(container: &mut Container, config: &Config) -> Result<()> {
    container.record.stage = Status::Running;
    container.save()?;
    container.unlock();
    hooks::run(Point::Poststart, config, &container.record)
}

/// A number, or a name with or without `SIG`, in any case.
pub fn parse_signal(text: &str) -> Result<i32, String> {
    let name = text.to_uppercase();
    let name = name.strip_prefix("SIG").unwrap_or(&name);
    let from = |base: &str, number: i32| match name.strip_prefix(base)? {
        "" => Some(number),
        offset => number.checked_add(offset.parse().ok()?),
    };
    let named = format!("SIG{name}").parse::<Signal>().ok().map(|signal| signal as i32);
    let number = text.parse().ok().or(named).or(from("RTMIN", 34)).or(from("RTMAX", 64));
    number.filter(|number| (0..=64).contains(number)).ok_or("unknown signal".into())
}

pub fn kill(runtime: &Runtime, id: &str, signal: i32, to_all: bool) -> Result<u8> {
    let container = runtime.store.open(id)?;
    match container.expect("signal", &[Status::Created, Status::Running, Status::Paused]) {
        // containerd sends `kill --all` after each container has stopped.
        Err(_) if to_all && container.status() == Status::Stopped => {}
        Err(failure) => return Err(failure),
        Ok(()) if signal == libc::SIGKILL => stop(&container.record),
        // The supervisor of any release passes on `SIGTERM`, so a container can always be stopped.
        Ok(()) if signal == libc::SIGTERM && !container.record.speaks_our_protocol() => {
            container.record.alive().inspect(|it| it.signal(rustix::process::Signal::TERM));
        }
        Ok(()) => {
            let recipients = if to_all { Recipients::All } else { Recipients::Process };
            let order = Order::Signal(signal, recipients);
            container.connect()?.offer(&Request::Order(JobId::MAIN, order));
        }
    }
    Ok(0)
}

/// Kills the supervisor, which takes the sandbox with it.
fn stop(record: &Record) {
    record.alive().inspect(|supervisor| supervisor.signal(rustix::process::Signal::KILL));
    // Under cgroup v1, what is frozen cannot die.
    if let Some(cgroup) = record.cgroup.as_ref().filter(|_| record.stage == Status::Paused) {
        let _ = cgroup.thaw();
    }
}

pub fn pause(runtime: &Runtime, id: &str) -> Result<u8> {
    let mut container = runtime.store.lock(id)?;
    container.expect("pause", &[Status::Running])?;
    if container.record.pod.is_some() {
        return pause_in_pod(&mut container, true);
    }
    let cgroup = container.record.require_cgroup("pause")?.clone();
    // The record is saved first, so that whoever finds the container frozen knows to thaw it.
    container.record.stage = Status::Paused;
    container.save()?;
    ask_to_pause(&container, true).inspect(await_answer);
    cgroup.freeze().map(|()| 0).or_else(|failure| {
        ask_to_pause(&container, false);
        container.record.stage = Status::Running;
        container.save().and(Err(failure))
    })
}

pub fn resume(runtime: &Runtime, id: &str) -> Result<u8> {
    let mut container = runtime.store.lock(id)?;
    container.expect("resume", &[Status::Paused])?;
    if container.record.pod.is_some() {
        return pause_in_pod(&mut container, false);
    }
    container.record.require_cgroup("resume")?.thaw()?;
    ask_to_pause(&container, false).inspect(await_answer);
    container.record.stage = Status::Running;
    container.save().map(|()| 0)
}

/// No cgroup of a pod is frozen: its Sentry would stop, or would wait for a frozen gofer.
fn pause_in_pod(container: &mut Container, is_paused: bool) -> Result<u8> {
    let action = if is_paused { "pause" } else { "resume" };
    let mut call = ask(&container.connect()?, Request::SetPaused(is_paused))
        .ok_or_else(|| not_running(action))?;
    if !ravelin_wire::is_readable(&call, Some(TIMEOUT)) {
        ask_to_pause(container, !is_paused);
        return Err(Failure::new(format_args!(
            "cannot {action} the container: its pod's Sentry does not answer"
        )));
    }
    call.reply::<()>().map_err(|_| not_running(action))??;
    container.record.stage = if is_paused { Status::Paused } else { Status::Running };
    container.save().map(|()| 0)
}

/// Never waits.
pub(super) fn ask(supervisor: &Control, request: Request) -> Option<Call> {
    let mut call = Call::new(request).ok()?;
    call.try_submit(supervisor).ok().map(|()| call)
}

/// The Sentry pauses its guest too, so that `checkpoint` can thaw the cgroup and let no guest code run.
/// The cgroup alone pauses a container of another release, or one whose Sentry does not answer.
fn ask_to_pause(container: &Container, is_paused: bool) -> Option<Call> {
    ask(&container.connect().ok()?, Request::SetPaused(is_paused))
}

fn await_answer(call: &Call) {
    ravelin_wire::is_readable(call, Some(ANSWER_TIMEOUT));
}

pub fn delete(runtime: &Runtime, id: &str, by_force: bool) -> Result<u8> {
    let absent = || if by_force { Ok(0) } else { Err(missing(id)) };
    let Some(folder) = runtime.store.folder(id)? else { return absent() };
    // Whoever has the lock may be waiting for the supervisor.
    if by_force && let Ok(Some(record)) = folder.record() {
        stop(&record);
    }
    folder.lock()?;
    match folder.record() {
        Ok(Some(_)) => {}
        Err(failure) if !by_force || !folder.is_damaged() => return Err(failure),
        Ok(None) | Err(_) => return folder.remove().and_then(|()| absent()),
    }
    let container = folder.into_container(id)?;
    if !by_force && matches!(container.status(), Status::Running | Status::Paused) {
        let status = container.status().name();
        return Err(Failure::new(format_args!(
            "cannot delete container {id} that is not stopped: it is {status}; kill it first, or pass --force"
        )));
    }
    destroy(&runtime.store, container).map(|()| 0)
}

/// Ends a container and removes all that it had. The record goes last, so that this can be tried again.
pub(super) fn destroy(store: &Store, container: Container) -> Result<()> {
    if !container.relock()? {
        return Ok(());
    }
    let record = &container.record;
    stop(record);
    if record.alive().is_some_and(|supervisor| !supervisor.ends_within(TIMEOUT)) {
        let id = &record.id;
        return Err(Failure::new(format_args!("cannot delete container {id}: it does not die")));
    }
    ask_for_departure(store, record).inspect(await_answer);
    record.cgroup.iter().try_for_each(|cgroup| cgroup.remove())?;
    if let Ok(config) = container.config() {
        hooks::run(Point::Poststop, &config, record)?;
    }
    container.remove()
}

/// The answer comes once the pod's Sentry has ended the container's processes and closed its files. The
/// engine can then unmount its root, and its successor can bind its ports.
fn ask_for_departure(store: &Store, record: &Record) -> Option<Call> {
    let first = store.open(record.pod.as_ref().filter(|_| !record.is_first_of_pod())?).ok()?;
    ask(&first.connect().ok()?, Request::AwaitEnd(record.supervisor?.container_id()))
}

#[test]
fn signals_go_by_number_and_by_name() {
    let parsed = ["9", "KILL", "sigterm", "RTMIN+3", "SIGRTMAX", "0"].map(parse_signal);
    assert_eq!(parsed, [9, 9, 15, 37, 64, 0].map(Ok));
    assert!(["", "65", "-1", "NOPE", "RTMAX+1"].map(parse_signal).iter().all(Result::is_err));
}
