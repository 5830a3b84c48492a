//! Programs that a bundle asks to have run at points in a container's life.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use oci_spec::runtime::Hook;
use rustix::fs::{MemfdFlags, memfd_create};

use super::bundle::Config;
use super::process::Handle;
use super::store::{Container, Record, Status};
use crate::failure::{Attempt, Failure, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Point {
    Prestart,
    CreateRuntime,
    CreateContainer,
    StartContainer,
    Poststart,
    Poststop,
}

impl Point {
    pub const ALL: [Self; 6] = [
        Self::Prestart,
        Self::CreateRuntime,
        Self::CreateContainer,
        Self::StartContainer,
        Self::Poststart,
        Self::Poststop,
    ];

    pub fn name(self) -> String {
        let name = format!("{self:?}");
        name[..1].to_lowercase() + &name[1..]
    }

    #[allow(deprecated, reason = "Docker sets up its networks in a prestart hook")]
    pub fn hooks(self, config: &Config) -> &[Hook] {
        let listed = config.spec.hooks().as_ref().and_then(|hooks| match self {
            Self::Prestart => hooks.prestart().as_deref(),
            Self::CreateRuntime => hooks.create_runtime().as_deref(),
            Self::CreateContainer => hooks.create_container().as_deref(),
            Self::StartContainer => hooks.start_container().as_deref(),
            Self::Poststart => hooks.poststart().as_deref(),
            Self::Poststop => hooks.poststop().as_deref(),
        });
        listed.unwrap_or_default()
    }

    fn status(self) -> Status {
        match self {
            Self::Prestart | Self::CreateRuntime | Self::CreateContainer => Status::Creating,
            Self::StartContainer => Status::Created,
            Self::Poststart => Status::Running,
            Self::Poststop => Status::Stopped,
        }
    }

    /// Runs its hooks on the host, in this process's namespaces.
    pub fn run(self, config: &Config, record: &Record) -> Result<()> {
        self.run_each(config, record, |hook, input, output| {
            run_on_host(hook, record, input, output)
        })
    }

    /// Runs them inside the container.
    pub fn run_inside(self, config: &Config, container: &Container) -> Result<()> {
        self.run_each(config, &container.record, |hook, input, output| {
            super::exec::run_hook(container, config, hook, input, output)
        })
    }

    /// Stops at the first that fails, unless it is too late for that to matter. `run` gives what is
    /// wrong, if anything.
    fn run_each(
        self,
        config: &Config,
        record: &Record,
        run: impl Fn(&Hook, File, File) -> Result<Option<String>>,
    ) -> Result<()> {
        for (index, hook) in self.hooks(config).iter().enumerate() {
            let input = memory_file(record.state(self.status()).to_string().as_bytes());
            let mut output = memory_file(b"").to("keep a hook's output")?;
            let files = input
                .and_then(|input| Ok((input, output.try_clone()?)))
                .to("give a hook its input")?;
            let Some(cause) = run(hook, files.0, files.1).unwrap_or_else(|it| Some(it.message))
            else {
                continue;
            };
            let said =
                output.rewind().and_then(|()| io::read_to_string(output)).unwrap_or_default();
            let (point, path) = (self.name(), hook.path().display());
            let message = format!("hooks.{point}[{index}] ({path}) {cause}: {:.1000}", said.trim());
            let message = message.trim_end_matches([':', ' ']);
            match self {
                Self::Poststart | Self::Poststop => crate::warn(message),
                _ => return Err(Failure::new(message)),
            }
        }
        Ok(())
    }
}

pub fn memory_file(contents: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create(c"ravelin", MemfdFlags::CLOEXEC)?);
    file.write_all(contents).and_then(|()| file.rewind()).map(|()| file)
}

pub fn timeout(hook: &Hook) -> Option<Duration> {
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
    unsafe { command.pre_exec(|| Ok(nix::sys::signal::SigSet::empty().thread_set_mask()?)) };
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
