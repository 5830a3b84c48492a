//! What the Sentry relies on, checked on every platform.

/// Turns each function into one test for each platform.
macro_rules! contract {
    ($(fn $name:ident($platform:ident) $body:block)*) => {$(
        fn $name($platform: &dyn Platform) $body

        mod $name {
            contract! { @on $name: kvm Kvm, seccomp Seccomp, ptrace Ptrace }
        }
    )*};
    (@on $name:ident: $($test:ident $kind:ident),*) => {$(
        #[test]
        fn $test() {
            if let Some(platform) = crate::rig::platform(ravelin_platform::Kind::$kind) {
                super::$name(&*platform);
            }
        }
    )*};
}

mod machine;
mod memory;
mod rig;
mod takeover;
mod threads;

use std::fs::File;
use std::thread;

use ravelin_abi::signal::Signal;
use ravelin_abi::{Errno, GuestAddr};
use ravelin_platform::{Context, GUEST_RANGE, ProcFile, Stop};

const SYSCALL: [u8; 2] = [0x0f, 0x05];
/// `jmp .`
const FOR_EVER: [u8; 2] = [0xeb, 0xfe];
/// `1: lock incq (%rdi); jmp 1b`
const COUNT: [u8; 6] = [0xf0, 0x48, 0xff, 0x07, 0xeb, 0xfa];

/// One page of each region that some platform keeps next to its guest: the stub's code, shortcuts and boot
/// script, scratch space, the mailbox, a vCPU's state, the shim's three parts, and page tables.
const PLATFORMS_OWN: [GuestAddr; 10] = {
    const fn at(offset: u64) -> GuestAddr {
        GuestAddr(GUEST_RANGE.end.0 + offset)
    }
    [
        at(0),
        at(0x1000),
        at(0x2000),
        at(0x5000),
        at(0x1_0000),
        at(1 << 31),
        SHIM,
        at(0x1_0000_1000),
        at(0x1_0000_2000),
        at(0x1_0001_2000),
    ]
};
const SHIM: GuestAddr = GuestAddr(GUEST_RANGE.end.0 + (1 << 32));

/// Opens all memory of a stub, including the pages that its guest cannot reach.
fn stub_memory(context: &dyn Context) -> File {
    context.space().open(ProcFile::Memory).unwrap()
}

fn word(context: &mut dyn Context, at: GuestAddr) -> Result<u64, Errno> {
    let mut bytes = [0; 8];
    context.read(at, &mut bytes).map(|()| u64::from_le_bytes(bytes))
}

fn fault(stop: Stop) -> (Signal, GuestAddr) {
    let Stop::Fault(fault) = stop else { panic!("{stop:?} is no fault") };
    (fault.signal, fault.address)
}

fn is_syscall(stop: Stop) -> bool {
    matches!(stop, Stop::Syscall | Stop::PatchedSyscall)
}

/// Waits until a thread that runs [`COUNT`] has incremented `counter`.
fn await_count(context: &mut dyn Context, counter: GuestAddr) {
    let before = word(context, counter).unwrap();
    while word(context, counter) == Ok(before) {
        thread::yield_now();
    }
}
