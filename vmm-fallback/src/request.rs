//! The KVM requests that a monitor makes. It can make no others.

use kvm_bindings::*;
use libc::c_long;
use nix::{request_code_none, request_code_read, request_code_write};
use ravelin_abi::{Errno, GuestAddr, GuestRange, PAGE_SIZE, Result};
use ravelin_platform::FpState;
use ravelin_platform::monitor::{HostCall, MACHINE, Monitor, Requests, fd};
use zerocopy::{FromZeros, IntoBytes};

use crate::arch::{Processor, RunState};

macro_rules! requests {
    ($($name:ident = $code:expr,)*) => {
        $(const $name: c_long = $code as c_long;)*

        /// All that a monitor may ask of KVM.
        pub const REQUESTS: Requests = Requests { gated: &[$($name),*], unaided: &[KVM_RUN] };
    };
}

requests! {
    KVM_CREATE_VM = request_code_none!(KVMIO, 0x01),
    KVM_CREATE_VCPU = request_code_none!(KVMIO, 0x41),
    KVM_SET_USER_MEMORY_REGION = request_code_write!(KVMIO, 0x46, size_of::<kvm_userspace_memory_region>()),
    KVM_SET_MSRS = request_code_write!(KVMIO, 0x89, size_of::<kvm_msrs>()),
    KVM_SET_SIGNAL_MASK = request_code_write!(KVMIO, 0x8b, size_of::<kvm_signal_mask>()),
    KVM_SET_CPUID2 = request_code_write!(KVMIO, 0x90, size_of::<kvm_cpuid2>()),
    KVM_GET_XSAVE = request_code_read!(KVMIO, 0xa4, size_of::<kvm_xsave>()),
    KVM_SET_XSAVE = request_code_write!(KVMIO, 0xa5, size_of::<kvm_xsave>()),
    KVM_SET_XCRS = request_code_write!(KVMIO, 0xa7, size_of::<kvm_xcrs>()),
    KVM_SET_DEVICE_ATTR = request_code_write!(KVMIO, 0xe1, size_of::<kvm_device_attr>()),
}

const KVM_RUN: c_long = request_code_none!(KVMIO, 0x80) as c_long;

/// The request that sets a vCPU's cycle counter apart from the host's by the number at `offset`.
/// The vDSO needs that to be zero.
pub fn cycle_offset(offset: u64) -> (c_long, kvm_device_attr) {
    let (group, attr) = (KVM_VCPU_TSC_CTRL, KVM_VCPU_TSC_OFFSET.into());
    (KVM_SET_DEVICE_ATTR, kvm_device_attr { flags: 0, group, attr, addr: offset })
}

/// A descriptor of a monitor's.
#[derive(Clone, Copy)]
struct Descriptor(u64);

impl Descriptor {
    fn call(self, request: c_long, argument: u64) -> HostCall {
        HostCall::new(libc::SYS_ioctl, [self.0, request as u64, argument])
    }

    fn make(self, monitor: &mut Monitor, request: c_long, argument: u64) -> Result<Self> {
        loop {
            match monitor.call(self.call(request, argument), None) {
                // The monitor was stopped or frozen meanwhile.
                Err(Errno::EINTR) => {}
                made => return made.map(Self),
            }
        }
    }

    fn set(self, monitor: &mut Monitor, request: c_long, parts: &[&[u8]]) -> Result<()> {
        monitor.call_on(&mut parts.concat(), |at, _| self.call(request, at.0)).map(drop)
    }

    /// For a request that takes a count and then that many entries.
    fn set_list<T>(self, monitor: &mut Monitor, request: c_long, entries: &[T]) -> Result<()>
    where
        T: IntoBytes + zerocopy::Immutable,
    {
        self.set(monitor, request, &[(entries.len() as u64).as_bytes(), entries.as_bytes()])
    }
}

#[derive(Clone, Copy)]
pub struct Vm(Descriptor);

impl Vm {
    /// [`fd::FILE`] must be taken, or the machine would get that number.
    pub fn create(monitor: &mut Monitor) -> Result<Self> {
        Descriptor(fd::DEVICE).make(monitor, KVM_CREATE_VM, 0).map(Self)
    }

    /// Gives the machine the monitor's `memory` at `physical`. With none, empties the slot, and
    /// makes every vCPU forget all translations.
    pub fn set_slot(
        self,
        monitor: &mut Monitor,
        slot: u32,
        physical: u64,
        memory: GuestRange,
    ) -> Result<()> {
        self.set_region(monitor, slot, 0, physical, memory)
    }

    /// Makes `slot`, or changes its flags. KVM first lets every vCPU finish the fault that it is in.
    pub fn flip_slot(
        self,
        monitor: &mut Monitor,
        slot: u32,
        physical: u64,
        page: GuestAddr,
        is_logged: bool,
    ) -> Result<()> {
        let flags = if is_logged { KVM_MEM_LOG_DIRTY_PAGES } else { 0 };
        self.set_region(monitor, slot, flags, physical, GuestRange::at(page, PAGE_SIZE))
    }

    fn set_region(
        self,
        monitor: &mut Monitor,
        slot: u32,
        flags: u32,
        physical: u64,
        memory: GuestRange,
    ) -> Result<()> {
        // `struct kvm_userspace_memory_region`.
        let region =
            [u64::from(flags) << 32 | u64::from(slot), physical, memory.len(), memory.start.0];
        self.0.set(monitor, KVM_SET_USER_MEMORY_REGION, &[region.as_bytes()])
    }

    pub fn add_vcpu(
        self,
        monitor: &mut Monitor,
        index: usize,
        processor: &Processor,
    ) -> Result<Vcpu> {
        let descriptor = self.0.make(monitor, KVM_CREATE_VCPU, index as u64)?;
        let vcpu = Vcpu { descriptor, index };
        let (prot, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
        let args = [vcpu.run_page().0, PAGE_SIZE, prot as u64, flags as u64, descriptor.0];
        monitor.call(HostCall::new(libc::SYS_mmap, args), None)?;

        descriptor.set_list(monitor, KVM_SET_CPUID2, &processor.cpuid)?;
        descriptor.set_list(monitor, KVM_SET_MSRS, &processor.model_registers())?;
        descriptor.set(monitor, KVM_SET_XCRS, &[processor.control_registers().as_bytes()])?;
        // No signal is blocked while it runs.
        descriptor.set(monitor, KVM_SET_SIGNAL_MASK, &[8_u32.as_bytes(), &[0; 8]])?;
        monitor.call_on(&mut [0; size_of::<kvm_device_attr>() + 8], |at, data| {
            let (request, it) = cycle_offset(at.0 + size_of::<kvm_device_attr>() as u64);
            let _ = [u64::from(it.group) << 32, it.attr, it.addr].write_to_prefix(data);
            descriptor.call(request, at.0)
        })?;
        Ok(vcpu)
    }
}

#[derive(Clone, Copy)]
pub struct Vcpu {
    descriptor: Descriptor,
    pub index: usize,
}

impl Vcpu {
    fn run_page(self) -> GuestAddr {
        MACHINE.start + self.index as u64 * PAGE_SIZE
    }

    /// The outer error is the monitor's, and the inner one KVM's.
    pub fn enter(self, monitor: &mut Monitor, state: &mut RunState) -> Result<Result<()>> {
        let call = self.descriptor.call(KVM_RUN, 0);
        Ok(monitor.enter(call, self.run_page(), state)?.map(drop))
    }

    /// Has KVM do all that comes before an entry, and stop there.
    pub fn rehearse(self, monitor: &mut Monitor) -> Result<()> {
        match self.enter(monitor, &mut RunState::dry())? {
            Err(Errno::EINTR) => Ok(()),
            entered => entered,
        }
    }

    pub fn fp_state(self, monitor: &mut Monitor) -> Result<FpState> {
        let mut area = kvm_xsave::new_zeroed();
        let area = area.region.as_mut_bytes();
        monitor.call_on(area, |at, _| self.descriptor.call(KVM_GET_XSAVE, at.0))?;
        Ok(FpState::from_host(area))
    }

    pub fn set_fp_area(self, monitor: &mut Monitor, area: &kvm_xsave) -> Result<()> {
        self.descriptor.set(monitor, KVM_SET_XSAVE, &[area.region.as_bytes()])
    }
}
