//! ptrace(2), seccomp(2) and core(5).

use crate::time::Timeval;
use crate::{Gid, GuestAddr, Pid, Uid, ptrace};

bitflags::bitflags! {
    /// Bit `n` asks for a stop at the event with the number `n`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct TraceOptions: u64 {
        const SYSGOOD = ptrace::PTRACE_O_TRACESYSGOOD as u64;
        const EVENTS = 0xfe;
        const EXITKILL = ptrace::PTRACE_O_EXITKILL as u64;
        const SUSPEND_SECCOMP = ptrace::PTRACE_O_SUSPEND_SECCOMP as u64;
    }

    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct FilterFlags: u32 {
        const TSYNC = ptrace::SECCOMP_FILTER_FLAG_TSYNC;
        const LOG = ptrace::SECCOMP_FILTER_FLAG_LOG;
        const SPEC_ALLOW = ptrace::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
        const NEW_LISTENER = ptrace::SECCOMP_FILTER_FLAG_NEW_LISTENER;
        const TSYNC_ESRCH = ptrace::SECCOMP_FILTER_FLAG_TSYNC_ESRCH;
        const WAIT_KILLABLE_RECV = ptrace::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    }
}

/// What a tracee can stop at, besides signals and syscalls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TraceEvent {
    Fork = 1,
    Vfork,
    Clone,
    Exec,
    VforkDone,
    Exit,
    Seccomp,
    Stop = 128,
}

impl TraceOptions {
    pub fn asks_for(self, event: TraceEvent) -> bool {
        self.bits().checked_shr(event as u32).is_some_and(|bits| bits & 1 != 0)
    }
}

layouts! {
    /// `struct ptrace_syscall_info`. The meaning of `fields` depends on `op`.
    #[derive(Default)]
    pub struct SyscallInfo {
        pub op: u8,
        pub reserved: [u8; 3],
        pub arch: u32,
        pub ip: GuestAddr,
        pub sp: GuestAddr,
        pub fields: [u64; 8],
    }

    /// `struct ptrace_peeksiginfo_args`.
    pub struct PeekSignals {
        pub offset: u64,
        pub flags: u32,
        pub count: i32,
    }

    /// `struct sock_filter`: an instruction of classic BPF.
    pub struct Instruction {
        pub code: u16,
        pub if_true: u8,
        pub if_false: u8,
        pub k: u32,
    }

    /// `struct sock_fprog`.
    pub struct ProgramRef {
        pub len: u16,
        pub padding: [u16; 3],
        pub start: GuestAddr,
    }

    /// `struct seccomp_data`: all that a filter sees.
    pub struct CallData {
        pub number: i32,
        pub arch: u32,
        pub ip: GuestAddr,
        pub args: [u64; 6],
    }

    /// `struct seccomp_notif`.
    pub struct Notification {
        pub id: u64,
        pub pid: Pid,
        pub flags: u32,
        pub data: CallData,
    }

    /// `struct seccomp_notif_resp`.
    pub struct NotificationReply {
        pub id: u64,
        pub value: i64,
        pub error: i32,
        pub flags: u32,
    }

    /// `struct seccomp_notif_addfd`.
    pub struct NotificationFile {
        pub id: u64,
        pub flags: u32,
        pub source: crate::Fd,
        pub target: crate::Fd,
        pub target_flags: u32,
    }

    /// `struct elf_prstatus`.
    #[derive(Default)]
    pub struct CoreThread {
        pub signal: [i32; 3],
        pub current_signal: i32,
        pub pending: u64,
        pub blocked: u64,
        /// The thread, its parent, its group and its session.
        pub ids: [Pid; 4],
        pub times: [Timeval; 4],
        pub registers: crate::arch::UserRegisters,
        pub has_fp_state: u64,
    }

    /// `struct elf_prpsinfo`.
    pub struct CoreProcess {
        pub state: [u8; 8],
        pub flags: u64,
        pub uid: Uid,
        pub gid: Gid,
        pub ids: [Pid; 4],
        pub name: [u8; 16],
        pub args: [u8; 80],
    }
}
