//! The root of all of a sandbox's state.

use std::sync::Arc;
use std::time::Duration;

use ravelin_abi::Result;
use ravelin_abi::signal::Signal;
use ravelin_platform::Platform;

use crate::CurrentTask;
use crate::dev::Devices;
use crate::net::Network;
use crate::task::{ExitStatus, Init, StartError, Tasks};
use crate::time::{Clocks, Timers};
use crate::vfs::Vfs;

/// Serves the syscall with the given number and arguments.
pub type SyscallHandler = fn(&CurrentTask, u32, [u64; 6]) -> Result<u64>;

/// What the launcher learned about the host before the Sentry was confined.
#[derive(Clone, Debug, Default)]
pub struct Machine {
    /// How many processors the sandbox may use.
    pub cpus: usize,
    /// Bytes of RAM.
    pub memory: u64,
    /// The first processor's entry in the host's `/proc/cpuinfo`.
    pub cpuinfo: String,
}

pub struct KernelConfig {
    pub platform: Arc<dyn Platform>,
    pub gofer: ravelin_gofer::Client,
    pub syscalls: SyscallHandler,
    pub machine: Machine,
    pub hostname: Vec<u8>,
    /// Where decoded syscalls go, if anywhere.
    pub strace: Option<std::fs::File>,
}

pub struct Kernel {
    machine: Machine,
    clocks: Clocks,
    timers: Timers,
    tasks: Tasks,
    vfs: Vfs,
    devices: Devices,
    network: Network,
    strace: Option<std::fs::File>,
}

impl Kernel {
    pub const RELEASE: &str = "6.1.0-ravelin";
    pub const VERSION: &str = concat!("#1 SMP Ravelin ", env!("CARGO_PKG_VERSION"));

    pub fn new(_config: KernelConfig) -> Arc<Self> {
        todo!()
    }

    /// Runs the command on the calling thread's behalf, and returns when it has ended.
    ///
    /// `prepare` runs first, as the command's own task but with root's rights. It mounts the file
    /// systems, sets the root and working directory, and opens the standard streams.
    pub fn run(
        self: &Arc<Self>,
        _init: Init,
        _prepare: impl FnOnce(&CurrentTask) -> Result<(), String> + Send + 'static,
    ) -> Result<ExitStatus, StartError> {
        todo!()
    }

    /// Sends a signal from outside the sandbox to the command.
    pub fn signal_command(&self, _signal: Signal) {
        todo!()
    }

    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    pub fn clocks(&self) -> &Clocks {
        &self.clocks
    }

    pub fn timers(&self) -> &Timers {
        &self.timers
    }

    pub fn tasks(&self) -> &Tasks {
        &self.tasks
    }

    pub fn vfs(&self) -> &Vfs {
        &self.vfs
    }

    pub fn devices(&self) -> &Devices {
        &self.devices
    }

    pub fn network(&self) -> &Network {
        &self.network
    }

    pub fn strace(&self) -> Option<&std::fs::File> {
        self.strace.as_ref()
    }

    pub fn hostname(&self) -> Vec<u8> {
        todo!()
    }

    pub fn uptime(&self) -> Duration {
        todo!()
    }

    /// Fills `buffer` with the host's randomness.
    pub fn random(&self, buffer: &mut [u8]) -> Result<()> {
        getrandom::fill(buffer).map_err(|_| ravelin_abi::Errno::EIO)
    }
}
