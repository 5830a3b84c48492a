//! x86-64: registers, the syscall convention and signal frames.

pub use syscalls::x86_64::Sysno;

use crate::GuestAddr;
use crate::signal::{SigInfo, SigSet, SigStack};

pub const MACHINE: &str = "x86_64";
/// `EM_X86_64`.
pub const ELF_MACHINE: u16 = 62;
/// `AUDIT_ARCH_X86_64`: how seccomp and ptrace name the native syscall ABI.
pub const AUDIT_ARCH: u32 = 0xc000_003e;
/// The end of user space, as Linux has it.
pub const USER_END: GuestAddr = GuestAddr(0x7fff_ffff_f000);
/// The bytes below the stack pointer that a function may use unannounced.
pub const RED_ZONE: u64 = 128;
/// The `syscall` instruction.
pub const SYSCALL: [u8; 2] = [0x0f, 0x05];

/// Bits of `rflags`.
pub mod flag {
    pub const TRAP: u64 = 1 << 8;
    pub const DIRECTION: u64 = 1 << 10;
    pub const RESUME: u64 = 1 << 16;
    /// The interrupt flag and the bit that is always set.
    pub const INITIAL: u64 = 0x202;
    /// Those that user space may change: Linux's `FIX_EFLAGS`.
    pub const USER: u64 = 0x5_0dd5;
}

layouts! {
    /// The general registers, in the order of a signal frame.
    #[derive(Default)]
    pub struct GeneralRegisters {
        pub r8: u64,
        pub r9: u64,
        pub r10: u64,
        pub r11: u64,
        pub r12: u64,
        pub r13: u64,
        pub r14: u64,
        pub r15: u64,
        pub rdi: u64,
        pub rsi: u64,
        pub rbp: u64,
        pub rbx: u64,
        pub rdx: u64,
        pub rax: u64,
        pub rcx: u64,
        pub rsp: u64,
        pub rip: u64,
        pub rflags: u64,
    }

    /// The state of a thread, less its floating-point state.
    #[derive(Default)]
    pub struct Registers {
        pub general: GeneralRegisters,
        pub fs_base: u64,
        pub gs_base: u64,
    }

    /// What the processor said about a fault.
    #[derive(Default)]
    pub struct TrapInfo {
        pub error_code: u64,
        pub number: u64,
    }

    #[derive(Default)]
    pub struct SigContext {
        pub general: GeneralRegisters,
        /// `cs`, `gs`, `fs` and `ss`.
        pub segments: [u16; 4],
        pub trap: TrapInfo,
        pub old_mask: SigSet,
        pub fault_address: GuestAddr,
        pub fp_state: GuestAddr,
        pub reserved: [u64; 8],
    }

    pub struct UContext {
        pub flags: u64,
        pub link: GuestAddr,
        pub stack: SigStack,
        pub context: SigContext,
        pub mask: SigSet,
    }

    /// What a signal handler finds at its stack pointer.
    pub struct SignalFrame {
        pub return_address: GuestAddr,
        pub ucontext: UContext,
        pub info: SigInfo,
    }
}

impl Registers {
    /// The state in which a program starts.
    pub fn at_entry(entry: GuestAddr, stack: GuestAddr) -> Self {
        let mut registers = Self::default();
        registers.general.rflags = flag::INITIAL;
        registers.set_ip(entry);
        registers.set_sp(stack);
        registers
    }

    pub fn ip(&self) -> GuestAddr {
        GuestAddr(self.general.rip)
    }

    pub fn set_ip(&mut self, ip: GuestAddr) {
        self.general.rip = ip.0;
    }

    pub fn sp(&self) -> GuestAddr {
        GuestAddr(self.general.rsp)
    }

    pub fn set_sp(&mut self, sp: GuestAddr) {
        self.general.rsp = sp.0;
    }

    pub fn set_thread_pointer(&mut self, pointer: u64) {
        self.fs_base = pointer;
    }

    /// Linux looks at the low half of `rax` only.
    pub fn syscall_number(&self) -> u32 {
        self.general.rax as u32
    }

    pub fn syscall_args(&self) -> [u64; 6] {
        let r = &self.general;
        [r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9]
    }

    pub fn set_syscall_args(&mut self, args: [u64; 6]) {
        let r = &mut self.general;
        [r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9] = args;
    }

    /// The address of the syscall instruction that the thread has just run.
    pub fn syscall_site(&self) -> GuestAddr {
        self.ip() - SYSCALL.len() as u64
    }

    pub fn result(&self) -> u64 {
        self.general.rax
    }

    pub fn set_result(&mut self, value: u64) {
        self.general.rax = value;
    }

    /// Makes the thread run its last syscall instruction again, as call `number`.
    pub fn restart_syscall(&mut self, number: u32) {
        self.general.rax = number.into();
        self.set_ip(self.syscall_site());
    }
}

impl UContext {
    /// The context of 64-bit code with extended floating-point state at `fp_state`.
    pub fn new(
        general: GeneralRegisters,
        fp_state: GuestAddr,
        stack: SigStack,
        mask: SigSet,
    ) -> Self {
        /// `UC_FP_XSTATE`, `UC_SIGCONTEXT_SS` and `UC_STRICT_RESTORE_SS`.
        const FLAGS: u64 = 7;
        const SEGMENTS: [u16; 4] = [0x33, 0, 0, 0x2b];
        let context = SigContext {
            general,
            segments: SEGMENTS,
            old_mask: mask,
            fp_state,
            ..SigContext::default()
        };
        Self { flags: FLAGS, link: GuestAddr::NULL, stack, context, mask }
    }
}
