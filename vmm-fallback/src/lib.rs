//! The `kvm` platform: guest code runs in ring 3 of a virtual machine, and never in a host process.
//!
//! Each address space has a machine of its own, held by a [monitor](ravelin_platform::monitor). The
//! monitor's memory *is* the guest's, at the same addresses, so the host still does the paging and a
//! `fork` still copies on write.
//!
//! | Module | Job |
//! | --- | --- |
//! | [`host`] | Finds out whether KVM works here, and how |
//! | `memory` | Maps the guest's memory, and nothing else, into the machine |
//! | `pool` | Leases vCPUs to threads |
//! | `context` | Runs a thread until the Sentry is needed |
//! | `request` | The KVM requests that a monitor makes |
//!
//! There is no guest kernel. The only code that runs in ring 0 is one `hlt` for each entry point.

mod arch;
mod context;
pub mod host;
mod memory;
mod pool;
mod request;
mod sync;

use std::sync::Arc;

use ravelin_abi::Result;
use ravelin_platform::monitor::{MonitorSource, Monitors};
use ravelin_platform::{Context, HostPid, Kind, Platform, StubSource, Timekeeper};

use self::context::KvmContext;
pub use self::host::{Flavour, Host, Limits};
pub use self::request::REQUESTS;

/// What all machines have in common.
struct MachineConfig {
    processor: arch::Processor,
    limits: Limits,
}

struct Kvm {
    monitors: Monitors,
    config: Arc<MachineConfig>,
}

struct Source {
    monitors: MonitorSource,
    config: Arc<MachineConfig>,
}

impl StubSource for Source {
    fn create(&self) -> Result<Box<dyn Context>> {
        let monitor = self.monitors.create()?;
        Ok(Box::new(KvmContext::first(monitor, self.config.clone(), Default::default())?))
    }
}

impl Platform for Kvm {
    fn kind(&self) -> Kind {
        Kind::Kvm
    }

    fn create(&self) -> Result<Box<dyn Context>> {
        let monitor = self.monitors.create()?;
        Ok(Box::new(KvmContext::first(monitor, self.config.clone(), Default::default())?))
    }

    fn new_source(&self) -> Result<(Box<dyn StubSource>, HostPid)> {
        let (monitors, template) = self.monitors.new_source()?;
        Ok((Box::new(Source { monitors, config: self.config.clone() }), template))
    }

    fn clock(&self) -> &Timekeeper {
        self.monitors.clock()
    }

    fn host_syscalls(&self) -> Vec<libc::c_long> {
        self.monitors.host_syscalls()
    }
}
