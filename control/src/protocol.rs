//! Requests, and the messages about commands.

use std::ffi::OsString;
use std::fmt;
use std::time::Duration;

use ravelin_sentry::GroupLimits;
use ravelin_sentry::pod::ContainerId;
use ravelin_spec::Process;
use ravelin_spec::failure::Failure;
use serde::{Deserialize, Serialize};

use crate::streams::{Layout, TerminalSize};

/// Goes up with every change to the protocol. Both ends must have the same.
pub const VERSION: u32 = 5;
/// The most that a client reads of one frame, and that either side puts in a frame of plain bytes.
pub const MAX_FRAME: usize = 128 << 10;

/// A packet on the control socket.
///
/// The Sentry carries out `Order`, `SetLimits` and `Start` at once and in sequence, so they work in a
/// sandbox that can start no thread. The call of the first two is optional.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Request {
    Order(JobId, Order),
    /// Sets the limits that a container's guest is shown.
    SetLimits(GroupLimits),
    /// Runs a command. The client sends its streams and a [`Spawn`], and the Sentry answers with a
    /// `Result` of [`Progress`] at each step. The first command of a sandbox that has a main command
    /// is that one.
    Spawn,
    /// Lets a main command that is [held](Mode::Held) run. The reply comes once it runs.
    Start,
    /// The client sends a [`FileRequest`](crate::FileRequest).
    File,
    /// After the reply, the call carries the bytes of a TCP connection to a guest's server.
    Connect {
        port: u16,
        /// Whether a server that listens only on loopback may be reached.
        may_be_local: bool,
    },
    /// A sandbox that was restored as paused is resumed this way too.
    SetPaused(bool),
    /// The reply is a [`Usage`].
    Measure,
    /// Makes the client's file calls count as one command, for `undo`. The client sends a name for
    /// that command, and after the reply and its work, an empty frame. The second reply comes once the
    /// changes are saved.
    Edit,
    /// Sends `SIGTERM` to every process. The reply comes once all have ended, or after a short while.
    Terminate,
    /// Freezes the sandbox and saves it. The client sends a [`Save`], and the Sentry answers with a
    /// `Result` of [`Saving`] at each step. After the last, or a failure, the sandbox stays frozen until
    /// the call is closed. If the client first sends an empty frame, no guest code runs again.
    Save,
    /// Kills every process, and leaves the sandbox's files. The reply comes once all have ended. A
    /// sandbox that was restored as paused is resumed, and none of its guest code runs.
    KillAll,
    /// Adds a container to a pod. The client sends three sockets, and then a [`Join`](crate::Join). They
    /// lead to the container's gofer, its clients and its launcher. The first reply is the id of the
    /// container's template stub, and the second comes once its files are mounted. The container has its
    /// own control socket from then on, and ends when that is closed.
    Join,
    /// The reply comes once the pod has no such container, and holds none of its files.
    AwaitEnd(ContainerId),
    /// Has the host show each stub of a container with its guest's command line. The reply has their
    /// ids in the Sentry's pid namespace.
    ShowStubs,
}

#[derive(Serialize, Deserialize)]
pub struct Save {
    /// Whether the client puts the blobs of the sandbox's changes folder into the snapshot.
    pub has_blobs: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Saving {
    /// The client sends an empty file for the snapshot's next part.
    NeedsPart,
    /// That of the next part, once all have been written.
    Checksum(u64),
    Done,
}

/// What a lasting sandbox's launcher tells every client.
#[derive(Serialize, Deserialize)]
pub enum Notice {
    /// A line for the user.
    Line(String),
    /// Why the sandbox has ended, if it was not asked to or has not saved everything.
    Failed(Failure),
}

/// Names a command until its call is closed. Unlike a process id, it is never used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct JobId(pub u64);

impl JobId {
    pub const MAIN: Self = Self(0);
}

/// What can be done to a running command.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Order {
    Signal(i32, Recipients),
    /// Stops the command, whatever it makes of `SIGTSTP`, because its shim is about to stop.
    Suspend,
    Resume,
    Resize(TerminalSize),
}

/// Who gets a signal.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Recipients {
    /// The command's first process.
    Process,
    /// Its process group, as from a terminal.
    Group,
    /// Every process of the sandbox.
    All,
    /// Every process of its session, which also has the groups that it has made.
    Session,
}

#[derive(Serialize, Deserialize)]
pub struct Spawn {
    pub program: Program,
    pub mode: Mode,
    pub streams: Layout,
}

#[derive(Serialize, Deserialize)]
pub enum Program {
    /// With everything that it inherits spelled out.
    Exact(Box<Process>),
    /// With the sandbox's defaults and the user's account supplying the rest.
    AsUser(Login),
    /// A command of the snapshot from which the sandbox was restored as paused. It gets the streams in
    /// place of those that it had.
    Restored(JobId),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Login {
    /// A name in the sandbox's `/etc/passwd`, if not the sandbox's own user.
    pub user: Option<String>,
    pub args: Vec<OsString>,
    /// Of two variables with one name, the later counts.
    pub env: Vec<(OsString, OsString)>,
    /// Empty for the sandbox's own working folder.
    pub cwd: OsString,
}

/// How a command is tied to its client.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    /// It runs on if its call is closed.
    Detached,
    /// It is killed if its call is closed.
    Attached,
    /// It is a job of the client's shell, which is told when job control stops it.
    Foreground,
    /// As `Foreground`, in a sandbox that outlasts it. Its session is killed if its call is closed
    /// before it has ended.
    Joined,
    /// Once its program is found, it waits for [`Request::Start`].
    Held,
}

impl Mode {
    pub fn is_job_of_shell(self) -> bool {
        matches!(self, Self::Foreground | Self::Joined)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Progress {
    Held(JobId),
    /// The job, and its process id in the sandbox.
    Started(JobId, u32),
    Stopped,
    Exited(Exit),
    /// The absent paths that a shell's job may have failed for. Comes just before its end, if at all.
    Missed(Vec<Vec<u8>>),
}

/// How a command has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    /// It exited with this code.
    Code(u8),
    /// This signal killed it.
    Signal(i32),
}

impl Exit {
    /// The status that a shell would give: the code, or 128 plus the signal.
    pub fn status(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(number) => 128 | number as u8,
        }
    }

    /// Whether the command exited with code 0.
    pub fn success(self) -> bool {
        self == Self::Code(0)
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Code(code) => write!(out, "exit status {code}"),
            Self::Signal(number) => write!(out, "signal {number}"),
        }
    }
}

/// What a sandbox has and uses, as its Sentry counts it. Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    pub cpus: u32,
    pub cpu_time: Duration,
    pub memory: u64,
    pub memory_used: u64,
    pub memory_in_files: u64,
    pub disk: u64,
    pub disk_used: u64,
}
