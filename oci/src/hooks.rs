//! Programs that a bundle asks to have run at points in a container's life.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use oci_spec::runtime::Hook;
use ravelin_control::{Call, Mode, Program, Progress, Streams};
use ravelin_spec::failure::{Attempt, Failure, Result};
use rustix::fs::{MemfdFlags, memfd_create};

use super::bundle::{Config, Point};
use super::job::not_running;
use super::process::Handle;
use super::store::{Container, Record, Status};

/// Runs the hooks of `point` on the host, in this process's namespaces.
pub fn run(point: Point, config: &Config, record: &Record) -> Result<()> {
    run_each(point, config, record, |hook, input, output| run_on_host(hook, record, input, output))
}

/// Runs the `startContainer` hooks inside the container.
pub fn run_inside(config: &Config, container: &Container) -> Result<()> {
    run_each(Point::StartContainer, config, &container.record, |hook, input, output| {
        run_in_container(container, config, hook, input, output)
    })
}

/// Stops at the first hook that fails, except for `poststart` and `poststop`, which only warn. `run`
/// returns the cause of a hook's failure.
fn run_each(
    point: Point,
    config: &Config,
    record: &Record,
    run: impl Fn(&Hook, File, File) -> Result<Option<String>>,
) -> Result<()> {
    let status = match point {
        Point::Prestart | Point::CreateRuntime | Point::CreateContainer => Status::Creating,
        Point::StartContainer => Status::Created,
        Point::Poststart => Status::Running,
        Point::Poststop => Status::Stopped,
    };
    for (index, hook) in point.hooks(config).iter().enumerate() {
        let input = memory_file(record.state(status).to_string().as_bytes());
        let mut output = memory_file(b"").to("keep a hook's output")?;
        let (input, copy) =
            input.and_then(|it| Ok((it, output.try_clone()?))).to("give a hook its input")?;
        let failure = run(hook, input, copy).unwrap_or_else(|it| Some(it.message));
        let Some(cause) = failure else { continue };
        let said = output.rewind().and_then(|()| io::read_to_string(output)).unwrap_or_default();
        let (name, path) = (point.name(), hook.path().display());
        let message = format!("hooks.{name}[{index}] ({path}) {cause}: {:.1000}", said.trim());
        let message = message.trim_end_matches([':', ' ']);
        match point {
            Point::Poststart | Point::Poststop => ravelin_spec::warn(message),
            _ => return Err(Failure::new(message)),
        }
    }
    Ok(())
}

fn memory_file(contents: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create(c"ravelin", MemfdFlags::CLOEXEC)?);
    file.write_all(contents).and_then(|()| file.rewind()).map(|()| file)
}

fn timeout(hook: &Hook) -> Option<Duration> {
    hook.timeout().map(|seconds| Duration::from_secs(seconds.unsigned_abs()))
}

fn run_on_host(hook: &Hook, record: &Record, input: File, output: File) -> Result<Option<String>> {
    let mut command = Command::new(hook.path());
    if let Some([name, rest @ ..]) = hook.args().as_deref() {
        command.arg0(name).args(rest);
    }
    if let Some(env) = hook.env() {
        command.env_clear().envs(env.iter().filter_map(|entry| entry.split_once('=')));
    }
    if record.bundle.is_dir() {
        command.current_dir(&record.bundle);
    }
    // Whoever runs hooks may have signals blocked, to read them from a descriptor.
    // SAFETY: the closure makes one call, which is safe after a fork.
    unsafe { command.pre_exec(ravelin_host::signals::unblock_all) };
    let copy = output.as_fd().try_clone_to_owned().to("start")?;
    let mut child = command.stdin(input).stdout(output).stderr(copy).spawn().to("start")?;
    let is_late = timeout(hook)
        .is_some_and(|limit| !Handle::of_child(&child).is_none_or(|it| it.ends_within(limit)));
    if is_late {
        let _ = child.kill();
    }
    let failed = |status: ExitStatus| (!status.success()).then(|| format!("failed ({status})"));
    let status = child.wait().to("be waited for")?;
    Ok(if is_late { Some("ran past its timeout".into()) } else { failed(status) })
}

/// Runs a hook in the container, as its process would be run.
fn run_in_container(
    container: &Container,
    config: &Config,
    hook: &Hook,
    input: File,
    output: File,
) -> Result<Option<String>> {
    let mut process = config.process()?.clone();
    let rest = hook.args().iter().flatten().skip(1).cloned();
    process.set_args(Some([hook.path().display().to_string()].into_iter().chain(rest).collect()));
    process.set_env(hook.env().clone().or(process.env().clone()));
    let streams =
        Streams::of_files([input, output.try_clone().to("start")?, output].map(OwnedFd::from));
    let (program, control) = (Program::Exact(config.job(&process)?.into()), container.connect()?);
    let call = Call::spawn(program, Mode::Attached, streams).and_then(|it| it.submit(&control));
    let mut call = call.and_then(|mut it| it.flush().map(|()| it)).to("start")?;
    while ravelin_wire::is_readable(&call, timeout(hook)) {
        if let Progress::Exited(exit) = call.reply().map_err(|_| not_running("exec in"))?? {
            let failure = || format!("failed (exit status: {})", exit.status());
            return Ok((!exit.success()).then(failure));
        }
    }
    Ok(Some("ran past its timeout".into()))
}
