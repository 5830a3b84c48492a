//! A sandbox whose launcher is this very process, which also represents its main command.

use std::ops::ControlFlow::{Break, Continue};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use ravelin_control::{JobId, Mode, Program, Request};
use ravelin_host::Terminal;
use ravelin_host::signals::Signals;
use ravelin_sentry::GroupLimits;
use ravelin_spec::failure::{Attempt, ExitResult, Result};
use ravelin_spec::{ResolvedSpec, SandboxKind, advise};
use rustix::stdio::{stderr, stdin, stdout};

use crate::launcher::{Joining, Launcher};
use crate::shim::{Shim, Stage};
use crate::snapshot::Restoring;

/// A sandbox that takes this process over: its signals, its standard streams and its current folder.
/// The process must have only one thread. Dropping it ends the sandbox, and only then restores the
/// terminal.
pub struct Foreground {
    launcher: Launcher,
    shim: Shim,
    /// Set once the sandbox has ended.
    result: Option<ExitResult>,
}

impl Foreground {
    /// Runs a sandbox to its end, on the caller's terminal if there is one.
    pub fn run(spec: ResolvedSpec) -> ExitResult {
        let signals = Signals::catch()?;
        let terminal = Terminal::take(spec.strace || spec.stats).to("set up the terminal")?;
        let (mounts, cwd) = (spec.mounts.clone(), PathBuf::from(&spec.command.cwd));
        let mut sandbox = Self::start(spec, signals, terminal, Vec::new())?;
        let result = sandbox.wait_for_end();
        let result = sandbox.shim.add_hint(result, |missed| advise(&mounts, &cwd, missed));
        sandbox.launcher.close(result)
    }

    /// Starts the sandbox and its main command, which gets `files` from descriptor 3 on. That of a
    /// container is [held](Stage::Held) until a client starts it.
    pub fn start(
        spec: ResolvedSpec,
        mut signals: Signals,
        terminal: Option<Terminal>,
        files: Vec<OwnedFd>,
    ) -> Result<Self> {
        let mode = if spec.kind == SandboxKind::Command { Mode::Foreground } else { Mode::Held };
        let command = spec.command.clone();
        let launcher = Launcher::start(spec, None, &mut signals, &with_standard_streams(&files))?;
        Self::with(launcher, (Program::Exact(command.into()), mode), signals, terminal, files)
    }

    /// As [`Self::start`], for a container that runs on the Sentry of a pod. `adopt` must put the host
    /// process whose id it gets in the container's cgroup, where all of the guest's processes then start.
    pub fn join(
        spec: ResolvedSpec,
        (pod, adopt): (Joining, impl FnOnce(i32) -> Result<()>),
        signals: Signals,
        terminal: Option<Terminal>,
        files: Vec<OwnedFd>,
    ) -> Result<Self> {
        let launcher = Launcher::join(&spec, pod, adopt)?;
        Self::with(
            launcher,
            (Program::Exact(spec.command.into()), Mode::Held),
            signals,
            terminal,
            files,
        )
    }

    fn with(
        launcher: Launcher,
        command: (Program, Mode),
        signals: Signals,
        terminal: Option<Terminal>,
        files: Vec<OwnedFd>,
    ) -> Result<Self> {
        let shim = Shim::represent(launcher.control.clone(), command, signals, terminal, files)?;
        ravelin_host::let_go_of_streams();
        Ok(Self { launcher, shim, result: None })
    }

    /// Goes on from the snapshot of a container, whose main command gets this process's streams and
    /// `files` in place of its own. It is never held. The guest is shown `limits` from the start.
    pub fn restore(
        spec: ResolvedSpec,
        snapshot: Restoring,
        limits: GroupLimits,
        mut signals: Signals,
        terminal: Option<Terminal>,
        files: Vec<OwnedFd>,
    ) -> Result<Self> {
        let streams = with_standard_streams(&files);
        let launcher = Launcher::start_from(spec, snapshot, None, &mut signals, &streams)?;
        launcher.control.offer(&Request::SetLimits(limits));
        Self::with(launcher, (Program::Restored(JobId::MAIN), Mode::Held), signals, terminal, files)
    }

    /// Looks after the sandbox until its main command reaches its next stage. The result of
    /// [`Stage::Ended`] is that of the whole sandbox, and says why if the Sentry was lost.
    pub fn wait(&mut self) -> Stage {
        let result = match self.result.take() {
            Some(result) => result,
            None => match self.shim.wait_with(Some(&mut self.launcher)) {
                Continue(Stage::Ended(result)) => self.launcher.conclude(Some(result)),
                Continue(Stage::Lost) => self.launcher.conclude(None),
                Continue(stage) => return stage,
                Break(result) => result,
            },
        };
        Stage::Ended(self.result.insert(result).clone())
    }

    /// Looks after the sandbox until its main command has ended, and cleans up.
    pub fn finish(mut self) -> ExitResult {
        let result = self.wait_for_end();
        self.launcher.close(result)
    }

    fn wait_for_end(&mut self) -> ExitResult {
        loop {
            if let Stage::Ended(result) = self.wait() {
                return result;
            }
        }
    }

    /// Lets other processes control the sandbox, by connecting to `listener`.
    pub fn listen(&mut self, listener: OwnedFd) {
        self.launcher.listen(listener);
    }

    /// The id of the Sentry's process on the host.
    pub fn sentry_id(&self) -> i32 {
        self.launcher.sentry_id()
    }

    /// Has the host kill a guest's process, and none of Ravelin's, when the cgroup that the caller
    /// has made for the sandbox is out of memory.
    pub fn protect_from_oom(&self) {
        self.launcher.protect_from_oom();
    }
}

fn with_standard_streams(files: &[OwnedFd]) -> Vec<BorrowedFd<'_>> {
    [stdin(), stdout(), stderr()].into_iter().chain(files.iter().map(AsFd::as_fd)).collect()
}
