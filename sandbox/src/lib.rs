//! Starts Ravelin sandboxes, and runs commands in them.
//!
//! ```no_run
//! use ravelin_sandbox::{Command, Sandbox, Spec};
//!
//! fn main() -> ravelin_sandbox::Result<()> {
//!     ravelin_sandbox::init();
//!     let sandbox = Sandbox::start(Spec::default())?;
//!     sandbox.files().write("/tmp/a.py", "print(6 * 7)")?;
//!     let output = sandbox.run(Command::new("python3").arg("/tmp/a.py"))?;
//!     assert_eq!(output.stdout, b"42\n");
//!     Ok(())
//! }
//! ```
//!
//! A [`Sandbox`] boots empty from a [`Spec`]. It then runs any number of [`Command`]s side by side,
//! and its [`Files`] and ports can be reached from outside. Every method blocks and may be called
//! from any thread. Dropping the sandbox ends all of its processes.
//!
//! Each sandbox has a *launcher*, a process that starts its kernel and looks after it. A launcher
//! must have one thread, so `Sandbox` gets one by running this program again: see [`init`]. A
//! program that has one thread and runs one command can instead become the launcher itself, which
//! is cheaper. That is [`Foreground`], which `ravelin do` and the OCI runtime use. A sandbox that
//! outlasts its commands has a [`Background`] launcher, and each command comes from a [`Client`].
#![warn(missing_docs)]
// To prove that the kernel is `Send`, the compiler follows all that hangs from it.
#![recursion_limit = "256"]

mod api;
mod approval;
mod audit;
mod background;
mod calls;
mod client;
mod foreground;
mod gofers;
mod launcher;
mod log_trimmer;
mod proxies;
mod reexec;
mod sentry;
mod shim;
mod snapshot;

pub use ravelin_control::{Difference, Entry, Exit, FileState, JobId, Link, TerminalSize, Usage};
pub use ravelin_spec::failure::{Cause, Failure, Result};
pub use ravelin_spec::{Limit, Limits, Platform, Publication, Reach, Spec};

pub use self::api::{Child, Command, Differences, Files, Notices, Output, Pipes, Sandbox, Stdio};
pub use self::background::Background;
pub use self::client::Client;
pub use self::foreground::Foreground;
pub use self::launcher::Joining;
pub use self::log_trimmer::LogTrimmer;
pub use self::reexec::{init, launcher_command};
pub use self::shim::{Shim, Stage};
pub use self::snapshot::{Draft, Frozen, Restoring, Snapshot};
