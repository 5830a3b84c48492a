//! Threads, processes, process groups and sessions.

mod credentials;

use std::sync::Arc;
use std::time::Duration;

pub use credentials::{Credentials, Ids};
use ravelin_abi::process::{Resource, Rlimit};
use ravelin_abi::signal::{SigInfo, SigSet, Signal};
use ravelin_abi::{Errno, Gid, Pid, Tid, Uid};

use crate::Kernel;
use crate::tty::Terminal;
use crate::vfs::{FdTable, FsContext};
use crate::wait::{Sleeper, WaitQueue};

/// The command that a sandbox runs.
#[derive(Clone, Debug)]
pub struct Init {
    /// The first is looked up in the `PATH` of `env`, unless it has a slash.
    pub args: Vec<Vec<u8>>,
    pub env: Vec<Vec<u8>>,
    pub uid: Uid,
    pub gid: Gid,
    /// Signals that start out ignored, as under `nohup`.
    pub ignored: SigSet,
}

/// Why the command did not start. Each is one line that names the cause.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("{0}")]
    Setup(String),
    #[error("{0}")]
    CannotRun(String),
    #[error("{0}")]
    NotFound(String),
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExitStatus {
    Exited(u8),
    Killed(Signal),
}

/// Every thread, process and group in the sandbox.
pub struct Tasks;

impl Tasks {
    pub fn group(&self, _id: Pid) -> Option<Arc<ProcessGroup>> {
        todo!()
    }
    pub fn process(&self, _id: Pid) -> Option<Arc<Process>> {
        todo!()
    }
}

pub struct Session;

impl Session {
    pub fn id(&self) -> Pid {
        todo!()
    }
    /// The controlling terminal. A leaf lock.
    pub fn terminal(&self) -> Option<Arc<Terminal>> {
        todo!()
    }
    pub fn set_terminal(&self, _terminal: Option<Arc<Terminal>>) {
        todo!()
    }
}

pub struct ProcessGroup;

impl ProcessGroup {
    pub fn id(&self) -> Pid {
        todo!()
    }
    pub fn session(&self) -> &Arc<Session> {
        todo!()
    }
    /// Takes `rank::TASKS`.
    pub fn is_orphaned(&self) -> bool {
        todo!()
    }
    /// Takes `rank::TASKS`.
    pub fn signal(&self, _info: SigInfo) {
        todo!()
    }
}

pub struct Process;

impl Process {
    pub fn pid(&self) -> Pid {
        todo!()
    }
    /// Takes `rank::TASKS`.
    pub fn group(&self) -> Arc<ProcessGroup> {
        todo!()
    }
    pub fn limit(&self, _resource: Resource) -> Rlimit {
        todo!()
    }
    /// Takes `rank::TASKS`.
    pub fn signal(&self, _info: SigInfo) {
        todo!()
    }
    /// Notified (`Events::READABLE`) when a signal becomes pending for the process or any thread.
    pub fn signal_arrivals(&self) -> &WaitQueue {
        todo!()
    }
}

/// A guest thread, as the host thread that serves it sees it. Not `Sync`.
pub struct CurrentTask(std::cell::Cell<()>);

impl CurrentTask {
    pub fn kernel(&self) -> &Arc<Kernel> {
        todo!()
    }
    pub fn tid(&self) -> Tid {
        todo!()
    }
    pub fn process(&self) -> &Arc<Process> {
        todo!()
    }
    pub fn credentials(&self) -> Arc<Credentials> {
        todo!()
    }
    pub fn files(&self) -> Arc<FdTable> {
        todo!()
    }
    /// Gives this task a descriptor table that it shares with nobody.
    pub fn unshare_files(&self) {
        todo!()
    }
    pub fn fs(&self) -> Arc<FsContext> {
        todo!()
    }

    /// Sends a signal to this thread, as from itself: `SIGPIPE` and `SIGXFSZ`.
    pub fn raise(&self, _signal: Signal) {
        todo!()
    }
    /// Whether a long operation should stop, so that a signal can be delivered.
    pub fn signal_is_due(&self) -> bool {
        todo!()
    }
    pub fn blocks_or_ignores(&self, _signal: Signal) -> bool {
        todo!()
    }
    /// Signals pending for this thread or its process.
    pub fn pending_signals(&self) -> SigSet {
        todo!()
    }
    /// Takes a pending signal that is in `wanted`.
    pub fn take_signal(&self, _wanted: SigSet) -> Option<SigInfo> {
        todo!()
    }
    /// Runs `wait` under another signal mask, as `ppoll` does. If it is interrupted (`EINTR` or
    /// any restart code), the mask stays until the signal has been delivered.
    pub fn with_signal_mask<T>(
        &self,
        _mask: Option<SigSet>,
        _wait: impl FnOnce() -> Result<T, Errno>,
    ) -> Result<T, Errno> {
        todo!()
    }
    /// Saves how to go on with an interrupted call, and returns `ERESTART_RESTARTBLOCK`.
    pub fn restart_with(&self, _restart: Restart) -> Errno {
        todo!()
    }

    pub(crate) fn sleeper(&self) -> &Arc<Sleeper> {
        todo!()
    }
    pub(crate) fn sleep(&self, _timeout: Option<Duration>) {
        todo!()
    }
}

/// How `restart_syscall` goes on with an interrupted call.
#[derive(Clone, Copy, Debug)]
pub enum Restart {
    Poll { fds: ravelin_abi::GuestAddr, count: u32, deadline: Option<crate::time::Instant> },
}
