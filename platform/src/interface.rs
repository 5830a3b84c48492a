//! What every platform offers. `tests/contract.rs` holds each of them to it.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, str};

use ravelin_abi::Result;

/// The platforms, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Seccomp,
    Ptrace,
}

impl Kind {
    pub const ALL: [Self; 2] = [Self::Seccomp, Self::Ptrace];
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Seccomp => "seccomp",
            Self::Ptrace => "ptrace",
        })
    }
}

/// Why a platform does not work on this host.
#[derive(Debug, thiserror::Error)]
#[error("cannot use --platform {kind}: {cause}")]
pub struct StartError {
    pub kind: Kind,
    pub cause: String,
}

/// A host process or thread, as the Sentry's pid namespace numbers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HostPid(pub i32);

/// Bytes of memory that an address space has in RAM.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Resident {
    pub total: u64,
    /// The part that belongs to files and shared memory.
    pub shared: u64,
}

/// Measures the Sentry's child processes. The Sentry cannot: it has no host `/proc`.
pub trait Meter: Send + Sync {
    fn resident(&self, process: HostPid) -> Option<Resident>;
}

pub trait Platform: Send + Sync {
    fn kind(&self) -> Kind;

    /// The one socket on which the platform calls `sendmsg`, if it does so at all.
    fn handover_socket(&self) -> Option<RawFd>;
}
