//! The OCI runtime.
//!
//! A container is a sandbox whose launcher, the [`supervisor`], outlives the command that made it.
//! That process is the one in the pid file: it is in the container's cgroup and namespaces, and it
//! exits with the workload's status. Each later command finds it through the [`store`], and gives it
//! orders through a socket there.

pub mod bundle;
pub mod cgroup;
mod console;
pub mod create;
pub mod describe;
pub mod exec;
mod hooks;
pub mod inspect;
pub mod install;
mod isolate;
pub mod lifecycle;
mod mount_points;
mod process;
pub mod resources;
mod store;
mod supervisor;
mod view;

use std::os::fd::RawFd;

pub use self::store::Store;
use crate::cli::IsolationOptions;
use crate::failure::Failure;

/// The newest version of the runtime specification that we follow.
const SPEC_VERSION: &str = "1.2.1";

/// What the flags before the command say.
pub struct Runtime {
    pub store: Store,
    pub isolation: IsolationOptions,
    pub uses_systemd: bool,
    /// Whether a container may do without the cgroup that it cannot have.
    pub is_rootless: bool,
    pub log: Option<RawFd>,
}

/// Words a program's failure to start as runc does, since engines take their exit status from that.
fn in_engine_words(failure: Failure, args: &[Vec<u8>]) -> Failure {
    let name = String::from_utf8_lossy(args.first().map_or(&[], Vec::as_slice));
    let cause = match failure.status {
        Failure::NOT_FOUND if name.contains('/') => {
            format!("stat {name}: no such file or directory")
        }
        Failure::NOT_FOUND => "executable file not found in $PATH".into(),
        Failure::CANNOT_RUN => {
            let cause =
                failure.message.strip_prefix(&format!("{name}: ")).unwrap_or(&failure.message);
            cause.replace("Permission denied", "permission denied").replace("No such", "no such")
        }
        _ => return failure,
    };
    Failure { message: format!("exec: {name:?}: {cause}"), ..failure }
}
