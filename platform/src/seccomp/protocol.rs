//! The layout of a mailbox, and the messages that the Sentry and a stub exchange in it.
//!
//! A stub has one mailbox, with a slot for each thread. A slot holds a [`Header`], a list of
//! [`Order`]s, the data that they copy, what the thread has been lent for its shortcuts, and its
//! signal stack. The two sides take turns: the stub carries out the orders and leaves a [`Report`].

use ravelin_abi::arch::Registers;
use ravelin_abi::{GuestAddr, PAGE_SIZE, layouts, prctl};
use ravelin_shortcuts::Lent;
use ravelin_shortcuts::file::Window;
use ravelin_shortcuts::futex::Waiters;

use crate::Width;
use crate::arch::CACHE_LINE;
use crate::stub::{HostCall, fd, layout};

pub const SLOT_LEN: usize = 64 << 10;
/// The most threads that an address space can have.
pub const SLOTS: usize = 16 << 10;
pub const MAILBOX_LEN: usize = SLOTS * SLOT_LEN;

pub const ORDERS: usize = size_of::<Header>().next_multiple_of(size_of::<Order>());
pub const MAX_ORDERS: usize = 20;
pub const LENT: usize = ORDERS + MAX_ORDERS * size_of::<Order>();
pub const DATA: usize = (LENT + size_of::<Lent>()).next_multiple_of(CACHE_LINE);
pub const DATA_END: usize = 20 << 10;
/// Only the first slot's counts are used.
pub const WAITERS: usize = DATA_END;
pub const WINDOW: usize = WAITERS + size_of::<Waiters>();
pub const STACK: usize = 48 << 10;
const _: () = assert!(DATA + SMALL_COPY <= DATA_END && WINDOW + size_of::<Window>() <= STACK);
/// Up to this many bytes, two copies through the mailbox are cheaper than one host syscall.
pub const SMALL_COPY: usize = 16 << 10;

/// The bits of [`Header::turn`]. A new slot starts with the stub's turn.
pub mod turn {
    pub const STUB: u32 = 0;
    pub const SENTRY: u32 = 1;
    /// Set if the waiting side is asleep on the word, and needs a futex wake-up.
    pub const ASLEEP: u32 = 2;
}

#[repr(C)]
pub struct Header {
    pub turn: u32,
    pub report: Report,
    /// The processor on which the stub made its report.
    pub cpu: u16,
    /// Set while the stub yields or sleeps.
    pub is_off_cpu: u16,
    /// How long the stub should wait for its turn before it sleeps: see [`super::placement`].
    pub spins: u32,
    pub yields: u32,
    /// Set if an interrupt hit the stub's own code, until the stub reports it instead of resuming.
    pub interrupt_seen: u32,
    /// The result of the last order. With the report of a syscall, the address and length of the
    /// prefetched argument at [`DATA`] instead.
    pub result: u64,
    /// The cycle counter when the stub made its report, and when it last got its turn after a yield
    /// or a sleep.
    pub reported_at: u64,
    pub woke_at: u64,
    /// The signal frame that holds the guest's state, or null if `registers` does.
    pub frame: GuestAddr,
    /// The signal and its code, if an order has failed by a fault.
    pub fault: [i32; 2],
    /// These start on a new cache line, since the waiting side keeps reading the line of `turn`.
    pub registers: Registers,
}

layouts! {
    pub struct Report(pub u32);

    pub struct Order {
        operands: [u64; 7],
        op: u64,
    }
}

impl Report {
    /// All orders were carried out.
    pub const DONE: Self = Self(1);
    /// An order failed, with [`Header::result`].
    pub const FAILED: Self = Self(2);
    /// The guest came through a patched call site.
    pub const CALLED: Self = Self(3);
    /// A host signal stopped the thread, and left a frame.
    pub const TRAPPED: Self = Self(4);
    /// An interrupt came before the guest could be resumed, from the orders or from a shortcut.
    pub const INTERRUPTED: Self = Self(5);
}

pub enum Op {
    Done,
    Resume,
    Copy,
    Call,
    CallUnaided,
    Clone,
    Exchange32,
    Exchange64,
    Trap,
}

impl Order {
    // Every list ends with one of these three.
    pub const DONE: Self = Self::new(Op::Done, []);
    pub const RESUME: Self = Self::new(Op::Resume, []);
    /// Enters the signal handler, which saves the floating-point state and blocks interrupts.
    pub const TRAP: Self = Self::new(Op::Trap, []);

    const fn new<const N: usize>(op: Op, given: [u64; N]) -> Self {
        let mut operands = [0; 7];
        operands.split_at_mut(N).0.copy_from_slice(&given);
        Self { operands, op: op as u64 }
    }

    pub fn copy(to: GuestAddr, from: GuestAddr, len: usize) -> Self {
        Self::new(Op::Copy, [to.0, from.0, len as u64])
    }

    pub fn call(HostCall { number, args: [a, b, c, d, e, f] }: HostCall) -> Self {
        Self::new(Op::Call, [number as u64, a, b, c, d, e, f])
    }

    /// Makes a host syscall that needs no consent. The order succeeds even if the syscall fails.
    pub fn call_unaided(call: HostCall) -> Self {
        Self { op: Op::CallUnaided as u64, ..Self::call(call) }
    }

    /// Makes a `clone` syscall. The child first makes the syscall [`check_in`]. A new process then
    /// makes [`MAP_MAILBOX`] and uses the first slot, and a new thread uses the slot that holds its
    /// stack.
    pub fn clone(call: HostCall, token: u64) -> Self {
        Self::new(Op::Clone, [call.args[0], call.args[1], token])
    }

    pub fn exchange(at: GuestAddr, width: Width, old: u64, new: u64) -> Self {
        let op = if width == Width::Bits32 { Op::Exchange32 } else { Op::Exchange64 };
        Self::new(op, [at.0, new, old])
    }
}

/// The first syscall of every new thread, by which the supervisor learns its id. It turns on
/// Syscall User Dispatch, which also traps the syscalls that new kernels exempt from seccomp.
/// `token` is passed in an argument that the host ignores.
pub const fn check_in(token: u64) -> HostCall {
    let (option, on) =
        (prctl::PR_SET_SYSCALL_USER_DISPATCH as u64, prctl::PR_SYS_DISPATCH_ON as u64);
    HostCall::new(libc::SYS_prctl, [option, on, layout::BASE.0, PAGE_SIZE, 0, token])
}

pub const MAP_MAILBOX: HostCall =
    HostCall::map_shared(layout::MAILBOX, MAILBOX_LEN as u64, fd::FILE);
