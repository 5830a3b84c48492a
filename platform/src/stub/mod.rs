//! Stubs: the host processes in which guest code runs, one for each address space.
//!
//! All platforms share this module. A guest's private memory is the stub's own, and a guest's
//! `fork` is a host fork of its stub. Each fresh stub is a fork of a *template*, a freestanding
//! program of four pages in which no guest code ever runs.

pub mod boot;
mod call;
pub mod filter;
mod interrupter;
mod process;
pub mod sealed;
mod spare;
mod spawn;
mod syscall_timer;
mod templates;

pub use call::HostCall;
pub use interrupter::Interrupter;
pub use process::{HostProcess, Space, cpu_clock, wait};
use ravelin_abi::arch::{AUDIT_ARCH, TrapInfo};
use ravelin_abi::signal::{SigInfo, Signal};
use ravelin_abi::{GuestAddr, Result};
pub use spare::{SpareCount, Spares};
pub use syscall_timer::SyscallTimer;
pub use templates::{Template, Templates};

use crate::{Fault, Stop};

/// Stops a thread that is running guest code. Its default action is to ignore it, so a signal that
/// arrives late is harmless.
pub const INTERRUPT_SIGNAL: Signal = Signal::SIGURG;

/// The wait status of a traced thread that is about to exit.
pub const EXIT_STOP: i32 = libc::SIGTRAP | libc::PTRACE_EVENT_EXIT << 8;

/// The signals by which the host reports exceptions.
pub const FAULT_SIGNALS: [Signal; 5] =
    [Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGFPE, Signal::SIGILL, Signal::SIGTRAP];

/// The host syscalls that the Sentry makes for every platform.
pub const HOST_SYSCALLS: &[libc::c_long] = &[
    libc::SYS_clock_gettime,
    libc::SYS_close,
    libc::SYS_kill,
    libc::SYS_munmap,
    libc::SYS_process_vm_readv,
    libc::SYS_process_vm_writev,
    libc::SYS_tgkill,
    libc::SYS_waitid,
];

/// Translates the host signal that stopped guest code. A signal that a process sent, and not the
/// host kernel, is only an interrupt.
pub fn stop_for_signal(info: &SigInfo, trap: TrapInfo) -> Stop {
    let (signal, code, address) = (info.signal(), info.code, GuestAddr(info.fields[0]));
    match signal {
        _ if code <= 0 => Stop::Interrupted,
        Signal::SIGSYS if (info.fields[1] >> 32) as u32 == AUDIT_ARCH => Stop::Syscall,
        Signal::SIGSYS => Stop::ForeignSyscall,
        _ if FAULT_SIGNALS.contains(&signal) => Stop::Fault(Fault { signal, code, address, trap }),
        _ => Stop::Interrupted,
    }
}

/// Converts the result of a C library call that returns -1 and sets `errno` on failure.
pub fn host_result<T: PartialEq + From<i8>>(result: T) -> Result<T> {
    if result == T::from(-1) { Err(std::io::Error::last_os_error().into()) } else { Ok(result) }
}

/// A stub's addresses. Its own pages lie above all of the guest's.
pub mod layout {
    use ravelin_abi::{Errno, GuestAddr, GuestRange, PAGE_SIZE, Result};

    /// The stub's code.
    pub const BASE: GuestAddr = GuestAddr(0x7ff0_0000_0000);
    /// The code that [answers some syscalls](ravelin_shortcuts). It makes no host syscall itself.
    pub const SHORTCUTS: GuestAddr = page(1);
    const _: () = assert!(SHORTCUTS.0 == ravelin_shortcuts::ADDRESS);
    pub const SCRIPT: GuestAddr = page(2);
    /// The vDSO, which every address space has.
    pub const VDSO: GuestRange = GuestRange::new(page(3), page(4));
    pub const IMAGE_LEN: u64 = 4 * PAGE_SIZE;
    pub const CLOCK: GuestAddr = page(4);
    /// The page that holds the pointer arguments of the syscalls that the `ptrace` platform
    /// injects.
    pub const SCRATCH: GuestAddr = page(5);
    /// The page that the host shows as the stub's command line, if the stub has it.
    pub const TITLE: GuestAddr = page(6);
    pub const MAILBOX: GuestAddr = page(16);

    /// The addresses at which the Sentry may map things.
    pub const GUEST_RANGE: GuestRange = GuestRange::new(GuestAddr(0x1_0000), BASE);

    /// The vDSO and its clock page: the only pages of the stub's own that a guest needs.
    pub const GUEST_VISIBLE: GuestRange = GuestRange::new(VDSO.start, SCRATCH);
    /// What a [monitor](crate::monitor) may map for its virtual machine.
    pub const MACHINE: GuestRange = GuestRange::new(page(1 << 19), page(1 << 21));

    /// Fails unless a guest's syscall may read or write these bytes. A guest in a virtual machine
    /// cannot reach its monitor's own pages, and must not reach them through a syscall either.
    pub fn check_copy(start: GuestAddr, len: usize) -> Result<()> {
        let range = start.checked_add(len as u64).map(|end| GuestRange::new(start, end));
        let is_guests = range.is_some_and(|it| GUEST_RANGE.covers(it) || GUEST_VISIBLE.covers(it));
        (is_guests || len == 0).then_some(()).ok_or(Errno::EFAULT)
    }

    const fn page(index: u64) -> GuestAddr {
        GuestAddr(BASE.0 + index * PAGE_SIZE)
    }
}

/// All the descriptors that a stub has.
pub mod fd {
    /// A pipe that makes the host kill every stub when the Sentry's end closes.
    pub const LIVENESS_PIPE: u64 = 0;
    /// The file that the Sentry last passed to the stub, for mapping.
    pub const FILE: u64 = 1;
    /// The socket over which the `ptrace` platform passes files.
    pub const HANDOVER: u64 = 2;
    /// `/dev/kvm`, in a monitor. Higher numbers are the monitor's virtual machine and its vCPUs.
    pub const DEVICE: u64 = 2;
}
