//! The `kvm` platform: guest code runs in ring 3 of a virtual machine, and never in a host process.
//!
//! Each address space has a machine of its own, held by a [monitor](ravelin_platform::monitor). The
//! monitor's memory *is* the guest's, at the same addresses, so the host still does the paging and a
//! `fork` still copies on write.
//!
//! | Module | Job |
//! | --- | --- |
//! | [`host`] | Finds out whether KVM works here, and how |
//! | `memory` | Shows the machine the guest's memory, and nothing else |
//! | `pool` | Lends vCPUs to threads |
//! | `context` | Runs a thread until the Sentry is needed |
//! | `request` | The KVM requests that a monitor makes |
//!
//! There is no guest kernel. All that runs in ring 0 is one `hlt` for each way into it.

mod arch;
mod context;
pub mod host;
mod memory;
mod pool;
mod request;

use std::os::fd::RawFd;
use std::sync::Arc;

use ravelin_abi::{GuestAddr, Result};
use ravelin_platform::monitor::Monitors;
use ravelin_platform::{Context, Kind, Platform, Timekeeper};

use self::context::KvmContext;
pub use self::host::{Flavour, Host, Limits};
pub use self::request::REQUESTS;

/// What all machines have in common.
struct Model {
    processor: arch::Processor,
    limits: Limits,
}

struct Kvm {
    monitors: Monitors,
    model: Arc<Model>,
}

impl Platform for Kvm {
    fn kind(&self) -> Kind {
        Kind::Kvm
    }

    fn create(&self) -> Result<Box<dyn Context>> {
        let monitor = self.monitors.create()?;
        Ok(Box::new(KvmContext::first(monitor, self.model.clone(), Default::default())?))
    }

    fn clock(&self) -> &Timekeeper {
        self.monitors.clock()
    }

    fn syscall_entry(&self) -> Option<GuestAddr> {
        None
    }

    fn host_syscalls(&self) -> Vec<libc::c_long> {
        self.monitors.host_syscalls()
    }

    fn handover_socket(&self) -> Option<RawFd> {
        None
    }
}
