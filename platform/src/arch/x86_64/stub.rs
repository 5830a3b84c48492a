//! Assembles `stub.S`, and gives the addresses that its labels have in a stub.

use std::mem::offset_of;
use std::os::fd::RawFd;

use ravelin_abi::GuestAddr;
use ravelin_abi::arch::{Registers, UContext, flag};
use ravelin_shortcuts::Lent;

use crate::seccomp::protocol::{self, Header, Op, Report, turn};
use crate::stub::{INTERRUPT_SIGNAL, fd, layout};

std::arch::global_asm!(
    include_str!("stub.S"),
    BASE = const layout::BASE.0,
    LESS_BASE_HIGH_SWAPPED = const -((layout::BASE.0 >> 32) as i32).swap_bytes(),
    IMAGE_LEN = const layout::IMAGE_LEN,
    SCRIPT = const layout::SCRIPT.0,
    SHORTCUTS = const layout::SHORTCUTS.0 - layout::BASE.0,
    CODE_LEN = const layout::SCRIPT.0 - layout::BASE.0,
    CLOCK = const layout::CLOCK.0,
    MAILBOX = const layout::MAILBOX.0,
    MAILBOX_LEN = const protocol::MAILBOX_LEN,
    MAILBOX_PROT = const protocol::MAP_MAILBOX.args[2],
    MAILBOX_FLAGS = const protocol::MAP_MAILBOX.args[3],
    FILE_SLOT = const fd::FILE,
    SLOT_LEN = const protocol::SLOT_LEN,
    ORDERS = const protocol::ORDERS,
    REPORT = const offset_of!(Header, report),
    CPU = const offset_of!(Header, cpu),
    IS_OFF_CPU = const offset_of!(Header, is_off_cpu),
    SPINS = const offset_of!(Header, spins),
    YIELDS = const offset_of!(Header, yields),
    INTERRUPT_SEEN = const offset_of!(Header, interrupt_seen),
    REPORTED_AT = const offset_of!(Header, reported_at),
    WOKE_AT = const offset_of!(Header, woke_at),
    DATA = const protocol::DATA,
    LENT = const protocol::LENT,
    ARE_SHORTCUTS_ENABLED = const protocol::LENT + offset_of!(Lent, is_enabled),
    WAITERS = const protocol::WAITERS,
    WINDOW = const protocol::WINDOW,
    DECLINED = const ravelin_shortcuts::DECLINED as i64,
    SMALL_COPY = const protocol::SMALL_COPY,
    LOWEST_ADDRESS = const layout::GUEST_RANGE.start.0,
    RESULT = const offset_of!(Header, result),
    FAULT = const offset_of!(Header, fault),
    FRAME = const offset_of!(Header, frame),
    REGISTERS = const offset_of!(Header, registers.general),
    FS_BASE = const offset_of!(Header, registers.fs_base),
    GS_BASE = const offset_of!(Header, registers.gs_base),
    FRAME_REGISTERS = const offset_of!(UContext, context.general),
    SENTRYS_TURN = const turn::SENTRY,
    ASLEEP = const turn::ASLEEP,
    DONE = const Report::DONE.0,
    FAILED = const Report::FAILED.0,
    CALLED = const Report::CALLED.0,
    TRAPPED = const Report::TRAPPED.0,
    INTERRUPTED = const Report::INTERRUPTED.0,
    RESUME = const Op::Resume as u64,
    COPY = const Op::Copy as u64,
    CALL = const Op::Call as u64,
    CALL_UNAIDED = const Op::CallUnaided as u64,
    CLONE = const Op::Clone as u64,
    EXCHANGE32 = const Op::Exchange32 as u64,
    EXCHANGE64 = const Op::Exchange64 as u64,
    TRAP = const Op::Trap as u64,
    INTERRUPT = const INTERRUPT_SIGNAL.number(),
    SIGSYS = const libc::SIGSYS,
    EFAULT = const libc::EFAULT,
    EINTR = const libc::EINTR,
    F_GETLK = const libc::F_GETLK,
    F_SETLKW = const libc::F_SETLKW,
    CLONE_VM = const libc::CLONE_VM,
    FUTEX_WAIT = const libc::FUTEX_WAIT,
    FUTEX_WAKE = const libc::FUTEX_WAKE,
    FUTEX_WAIT_PRIVATE = const ravelin_shortcuts::futex::WAIT,
    PR_SET_SYSCALL_USER_DISPATCH = const ravelin_abi::prctl::PR_SET_SYSCALL_USER_DISPATCH,
    SYS_CLONE = const libc::SYS_clone,
    SYS_EXIT = const libc::SYS_exit,
    SYS_FUTEX = const libc::SYS_futex,
    SYS_MMAP = const libc::SYS_mmap,
    SYS_PAUSE = const libc::SYS_pause,
    SYS_PRCTL = const libc::SYS_prctl,
    SYS_RT_SIGRETURN = const libc::SYS_rt_sigreturn,
    SYS_SCHED_YIELD = const libc::SYS_sched_yield,
);

unsafe extern "C" {
    safe static ravelin_stub_image: u8;
    safe static ravelin_stub_image_end: u8;
}

/// The stub's first page: an ELF header and all of its assembly code.
pub fn code() -> &'static [u8] {
    super::between(&raw const ravelin_stub_image, &raw const ravelin_stub_image_end)
}

macro_rules! labels {
    ($($name:ident = $symbol:ident,)*) => {$(
        pub fn $name() -> GuestAddr {
            unsafe extern "C" {
                safe static $symbol: u8;
            }
            layout::BASE + ((&raw const $symbol).addr() - code().as_ptr().addr()) as u64
        }
    )*};
}

labels! {
    boot = ravelin_stub_boot,
    gate = ravelin_stub_gate,
    gate_end = ravelin_stub_gate_end,
    exchange32 = ravelin_stub_exchange32,
    exchange64 = ravelin_stub_exchange64,
    after_clone = ravelin_stub_after_clone,
    stop = ravelin_stub_stop,
    park = ravelin_stub_park,
    entry = ravelin_stub_entry,
    entry_without_gs = ravelin_stub_entry_without_gs,
    first_report = ravelin_stub_first_report,
    handler = ravelin_stub_handler,
}

/// `ARCH_SET_FS`, for `arch_prctl`.
pub const SET_THREAD_POINTER: u64 = 0x1002;

/// If [`enter`] cannot map the image, it exits with this number plus the errno.
pub const CANNOT_MAP: i32 = 128;

/// Maps the file `image` at the stub's base address, clears the vector registers, and jumps to the
/// boot code.
///
/// # Safety
///
/// The process must not use its memory again: the image may replace some of it.
pub unsafe fn enter(image: RawFd) -> ! {
    /// x87, SSE, AVX, MPX and AVX-512.
    const COMPONENTS: u32 = 0xff;
    /// An `XSAVE` area whose header has every component in its initial state.
    #[repr(align(64))]
    struct Area([u32; 1024]);
    let mut area = Area([0; 1024]);
    // MXCSR is loaded whatever the header says.
    area.0[6] = 0x1f80;
    // SAFETY: the area is aligned, and longer than these components. No stack is used after it.
    unsafe {
        std::arch::asm!(
            "xrstor [r13]",
            "mov edx, {PROT}",
            "mov eax, {SYS_MMAP}",
            "syscall",
            "cmp rax, rdi",
            "jne 2f",
            "jmp r12",
            "2: mov edi, {CANNOT_MAP}",
            "sub edi, eax",
            "mov eax, {SYS_EXIT}",
            "syscall",
            PROT = const libc::PROT_READ | libc::PROT_EXEC,
            SYS_MMAP = const libc::SYS_mmap,
            SYS_EXIT = const libc::SYS_exit,
            CANNOT_MAP = const CANNOT_MAP,
            in("eax") COMPONENTS,
            in("edx") 0,
            in("rdi") layout::BASE.0,
            in("rsi") layout::IMAGE_LEN,
            in("r10") (libc::MAP_PRIVATE | libc::MAP_FIXED) as u64,
            in("r8") i64::from(image),
            in("r9") 0_u64,
            in("r12") boot().0,
            in("r13") area.0.as_ptr(),
            options(noreturn, nostack),
        )
    }
}

/// Gives a thread that stopped at [`entry_without_gs`] the state that `syscall` would have left.
pub fn finish_patched_call(registers: &mut Registers) {
    let general = &mut registers.general;
    (general.rip, general.rcx, general.r11) = (general.r11, general.r11, general.rflags);
}

/// Whether restoring these registers takes `rt_sigreturn`, because a direct jump cannot do it.
pub fn needs_frame(registers: &Registers) -> bool {
    registers.gs_base != 0 || registers.general.rflags & flag::TRAP != 0
}
