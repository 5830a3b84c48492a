//! Monitors: stubs that hold a virtual machine, and run no guest code themselves.
//!
//! KVM accepts requests only from the process whose memory backs the machine. So the `kvm` platform
//! keeps guest memory in stubs, as the other platforms do, and has those stubs make its KVM
//! requests, through the mailbox and the consent mechanism of the `seccomp` platform. The interrupt
//! signal stays blocked in a monitor, except during `KVM_RUN`.

use std::mem::offset_of;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use ravelin_abi::arch::Registers;
use ravelin_abi::signal::{SigSet, Signal};
use ravelin_abi::{Errno, GuestAddr, Plain, Result};
use zerocopy::IntoBytes;

use super::Seccomp;
use super::context::MailboxContext;
use super::protocol::{Header, Order, Report};
use super::supervisor::Permit;
pub use crate::arch::cycles;
pub use crate::host_file::Mapping;
use crate::stub::Templates;
use crate::stub::boot::Script;
pub use crate::stub::filter::Requests;
pub use crate::stub::layout::{CLOCK, GUEST_VISIBLE, MACHINE};
pub use crate::stub::{HostCall, INTERRUPT_SIGNAL, fd};
use crate::{
    AddressSpace, Context, HostFile, HostPid, Interrupt, Platform, ProcfsProxy, Stop, Timekeeper,
    Width, arch,
};

/// The host syscalls that a monitor makes besides those of any stub. Each needs consent.
pub const CALLS: [libc::c_long; 2] = [libc::SYS_close_range, libc::SYS_rt_sigtimedwait];

/// Creates monitors, by forking a template.
pub struct Monitors(Seccomp);

impl Monitors {
    /// Every monitor has `device` at [`fd::DEVICE`], and can make no `ioctl` but `requests`.
    pub fn start(
        device: OwnedFd,
        requests: Requests,
        procfs: Arc<dyn ProcfsProxy>,
    ) -> Result<Self, String> {
        arch::check_mailbox_support()?;
        let boot = || {
            let mut script = Script::new(MACHINE.end)?;
            let device = script.inherit(device)?;
            script.call("hold the device", libc::SYS_dup2, [device, fd::DEVICE]);
            super::boot(script, &CALLS, requests, procfs)
        };
        boot().map(Self).map_err(|error| error.to_string())
    }

    pub fn create(&self) -> Result<Monitor> {
        self.0.fresh_stub().map(Monitor)
    }

    /// As [`Platform::new_source`].
    pub fn new_source(&self) -> Result<(MonitorSource, HostPid)> {
        let (templates, first) = self.0.templates()?.copy()?;
        Ok((MonitorSource(templates), first))
    }

    pub fn clock(&self) -> &Timekeeper {
        self.0.clock()
    }

    /// Stops the vDSO from using the cycle counter, for machines whose counter is not the host's.
    pub fn disable_cycle_counter(&mut self) {
        self.0.clock.disable_cycle_counter();
    }

    pub fn host_syscalls(&self) -> Vec<libc::c_long> {
        self.0.host_syscalls()
    }
}

/// Creates monitors from a template of its own.
pub struct MonitorSource(Arc<Templates<MailboxContext>>);

impl MonitorSource {
    pub fn create(&self) -> Result<Monitor> {
        self.0.fork(MailboxContext::fork_stub).map(Monitor)
    }
}

/// One thread of a monitor.
pub struct Monitor(MailboxContext);

impl Monitor {
    /// The underlying context, for every operation except running guest code and creating threads.
    pub fn stub(&mut self) -> &mut dyn Context {
        &mut self.0
    }

    pub fn space(&self) -> Arc<dyn AddressSpace> {
        self.0.space()
    }

    pub fn interrupter(&self) -> Arc<dyn Interrupt> {
        self.0.interrupter()
    }

    /// The host thread's id, which no other thread of the monitor has while this one exists.
    pub fn id(&self) -> HostPid {
        self.0.interrupter.thread()
    }

    /// Forks the monitor. The child has the guest's memory, but no mapping or descriptor of the
    /// parent's virtual machine.
    pub fn fork(&mut self) -> Result<Self> {
        let mut child = Self(self.0.fork_stub()?);
        child.call(HostCall::new(libc::SYS_munmap, [MACHINE.start.0, MACHINE.len()]), None)?;
        child
            .call(HostCall::new(libc::SYS_close_range, [fd::DEVICE + 1, u32::MAX.into()]), None)?;
        Ok(child)
    }

    pub fn spawn(&mut self) -> Result<Self> {
        self.0.add_thread().map(Self)
    }

    /// Makes a host syscall, with `file` installed as descriptor [`fd::FILE`].
    pub fn call(&mut self, call: HostCall, file: Option<&Arc<HostFile>>) -> Result<u64> {
        let _changing = file.map(|_| self.0.space.platform.changing.lock());
        let channel = &mut self.0.channel;
        channel.push_call(Permit::new(call, file.cloned()))?;
        channel.flush().map(|()| channel.result())
    }

    /// Makes a host syscall on a copy of `data` in the mailbox, and then copies the bytes back.
    pub fn call_on(
        &mut self,
        data: &mut [u8],
        call: impl FnOnce(GuestAddr, &mut [u8]) -> HostCall,
    ) -> Result<u64> {
        let channel = &mut self.0.channel;
        let offset = channel.reserve(data.len())?;
        let call = call(channel.slot().address(offset), data);
        channel.slot().write(offset, data);
        channel.push_with_permit(Order::call(call), Permit::new(call, None));
        channel.flush()?;
        channel.slot().read(offset, data);
        Ok(channel.result())
    }

    /// Calls `guest` with the bookkeeping that [`Context::run`] does around guest code. `guest`
    /// must fail with `EFAULT` if a deferred write fails, and with `ESRCH` for any other failure.
    pub fn run(
        &mut self,
        registers: &mut Registers,
        guest: impl FnOnce(&mut Self, &mut Registers) -> Result<Stop>,
    ) -> Stop {
        let stop = if self.0.begin_run() { guest(self, registers) } else { Ok(Stop::Interrupted) };
        self.0.end_run(stop, registers)
    }

    /// Makes the host syscall that enters the machine, and returns its result. `state` is copied to
    /// the monitor's address `home` before the syscall, and back afterwards.
    pub fn enter(
        &mut self,
        call: HostCall,
        home: GuestAddr,
        state: &mut impl Plain,
    ) -> Result<Result<u64>> {
        let (channel, state) = (&mut self.0.channel, state.as_mut_bytes());
        let offset = channel.reserve_for(3, state.len())?;
        let copy = channel.slot().address(offset);
        channel.slot().write(offset, state);
        channel.push(Order::copy(home, copy, state.len()));
        channel.push(Order::call_unaided(call));
        channel.push(Order::copy(copy, home, state.len()));
        if self.0.run_guest(Order::DONE)? != Report::DONE {
            return Err(self.0.channel.kill_for_bad_report());
        }
        self.0.channel.slot().read(offset, state);
        Ok(Errno::check(self.0.channel.result()))
    }

    /// Consumes the pending signal that interrupted [`Self::enter`], and would interrupt the next
    /// entry.
    pub fn take_interrupt(&mut self) -> Result<()> {
        let mut set_and_timeout = [SigSet::from(INTERRUPT_SIGNAL), SigSet::EMPTY, SigSet::EMPTY];
        let taken = self.call_on(set_and_timeout.as_mut_bytes(), |at, _| {
            HostCall::new(libc::SYS_rt_sigtimedwait, [at.0, 0, at.0 + 8, 8])
        });
        match taken {
            Ok(_) | Err(Errno::EAGAIN | Errno::EINTR) => Ok(()),
            Err(errno) => Err(errno),
        }
    }

    /// Reads a guest page, or rewrites it without changing it. If the access faults, returns the
    /// host's signal and its code.
    pub fn touch(&mut self, at: GuestAddr, for_writing: bool) -> Result<Option<(Signal, i32)>> {
        let (channel, page) = (&mut self.0.channel, at.page_down());
        let offset = channel.reserve(1)?;
        channel.push(match for_writing {
            true => Order::exchange(page, Width::Bits32, 0, 0),
            false => Order::copy(channel.slot().address(offset), page, 1),
        });
        match channel.flush() {
            Err(Errno::EFAULT) => {
                let [signal, code]: [i32; 2] = channel.slot().get(offset_of!(Header, fault));
                let signal = if signal == libc::SIGBUS { Signal::SIGBUS } else { Signal::SIGSEGV };
                Ok(Some((signal, code)))
            }
            touched => touched.map(|()| None),
        }
    }

    /// Kills the address space, and returns the error for a dead stub.
    pub fn kill_with_reason(&self, diagnosis: String) -> Errno {
        self.0.channel.kill_with_reason(diagnosis)
    }
}
