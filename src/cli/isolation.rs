//! The flags that say how a sandbox is kept from the host.

use clap::{Args, ValueEnum};
use ravelin_platform::Kind;

#[derive(Args, Clone, Copy)]
#[command(next_help_heading = "Isolation")]
pub struct IsolationOptions {
    /// How syscalls are caught; a named platform never falls back [default: auto]
    #[arg(long, global = true, env = "RAVELIN_PLATFORM")]
    pub platform: Option<Platform>,

    /// Run even on a host that offers neither namespaces nor Landlock
    #[arg(long, global = true)]
    pub allow_weak_confinement: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Platform {
    /// The best that works on this host
    Auto,
    /// In virtual machines; needs /dev/kvm
    Kvm,
    /// The fast one
    Seccomp,
    /// Slower, for hosts that allow no seccomp listener
    Ptrace,
}

impl IsolationOptions {
    pub fn platform(self) -> Option<Kind> {
        self.platform?.kind()
    }
}

impl Platform {
    pub fn kind(self) -> Option<Kind> {
        match self {
            Self::Auto => None,
            Self::Kvm => Some(Kind::Kvm),
            Self::Seccomp => Some(Kind::Seccomp),
            Self::Ptrace => Some(Kind::Ptrace),
        }
    }
}
