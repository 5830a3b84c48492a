//! Creating, limiting and waiting for processes.

use crate::time::Timeval;
use crate::{GuestAddr, raw};

/// The flag of personality(2) that turns off address space layout randomisation.
pub const ADDR_NO_RANDOMIZE: u32 = 0x4_0000;
/// The flag of personality(2) that keeps `select`, `pselect6` and `ppoll` from updating their
/// timeouts.
pub const STICKY_TIMEOUTS: u32 = 0x400_0000;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct CloneFlags: u64 {
        const NEWTIME = raw::CLONE_NEWTIME as u64;
        const VM = raw::CLONE_VM as u64;
        const FS = raw::CLONE_FS as u64;
        const FILES = raw::CLONE_FILES as u64;
        const SIGHAND = raw::CLONE_SIGHAND as u64;
        const PIDFD = raw::CLONE_PIDFD as u64;
        const PTRACE = raw::CLONE_PTRACE as u64;
        const VFORK = raw::CLONE_VFORK as u64;
        const PARENT = raw::CLONE_PARENT as u64;
        const THREAD = raw::CLONE_THREAD as u64;
        const NEWNS = raw::CLONE_NEWNS as u64;
        const SYSVSEM = raw::CLONE_SYSVSEM as u64;
        const SETTLS = raw::CLONE_SETTLS as u64;
        const PARENT_SETTID = raw::CLONE_PARENT_SETTID as u64;
        const CHILD_CLEARTID = raw::CLONE_CHILD_CLEARTID as u64;
        const DETACHED = raw::CLONE_DETACHED as u64;
        const UNTRACED = raw::CLONE_UNTRACED as u64;
        const CHILD_SETTID = raw::CLONE_CHILD_SETTID as u64;
        const NEWCGROUP = raw::CLONE_NEWCGROUP as u64;
        const NEWUTS = raw::CLONE_NEWUTS as u64;
        const NEWIPC = raw::CLONE_NEWIPC as u64;
        const NEWUSER = raw::CLONE_NEWUSER as u64;
        const NEWPID = raw::CLONE_NEWPID as u64;
        const NEWNET = raw::CLONE_NEWNET as u64;
        const IO = raw::CLONE_IO as u64;
        const CLEAR_SIGHAND = raw::CLONE_CLEAR_SIGHAND;
        const INTO_CGROUP = raw::CLONE_INTO_CGROUP;
    }

    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct WaitFlags: u32 {
        const NOHANG = raw::WNOHANG;
        const STOPPED = raw::WSTOPPED;
        const EXITED = raw::WEXITED;
        const CONTINUED = raw::WCONTINUED;
        const NOWAIT = raw::WNOWAIT;
        const NOTHREAD = raw::__WNOTHREAD;
        const ALL = raw::__WALL;
        const CLONE = raw::__WCLONE;
    }

    /// Each even bit changes how root is treated, and the next one locks it: capabilities(7).
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct SecureBits: u32 {
        const NOROOT = 1;
        const NO_SETUID_FIXUP = 1 << 2;
        const KEEP_CAPS = 1 << 4;
        const KEEP_CAPS_LOCKED = 1 << 5;
        const NO_AMBIENT_RAISE = 1 << 6;
        /// The bits that only advise script interpreters, and their lock bits. Anyone may set them.
        const ADVISORY = 0xf00;
        const _ = 0xfff;
    }

    /// A set of capabilities. Only those that the kernel asks about are named.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Caps: u64 {
        const CHOWN = 1 << raw::CAP_CHOWN;
        const DAC_OVERRIDE = 1 << raw::CAP_DAC_OVERRIDE;
        const DAC_READ_SEARCH = 1 << raw::CAP_DAC_READ_SEARCH;
        const FOWNER = 1 << raw::CAP_FOWNER;
        const FSETID = 1 << raw::CAP_FSETID;
        const KILL = 1 << raw::CAP_KILL;
        const SETGID = 1 << raw::CAP_SETGID;
        const SETUID = 1 << raw::CAP_SETUID;
        const SETPCAP = 1 << raw::CAP_SETPCAP;
        const LINUX_IMMUTABLE = 1 << raw::CAP_LINUX_IMMUTABLE;
        const NET_BIND_SERVICE = 1 << raw::CAP_NET_BIND_SERVICE;
        const NET_ADMIN = 1 << raw::CAP_NET_ADMIN;
        const NET_RAW = 1 << raw::CAP_NET_RAW;
        const IPC_LOCK = 1 << raw::CAP_IPC_LOCK;
        const IPC_OWNER = 1 << raw::CAP_IPC_OWNER;
        const SYS_CHROOT = 1 << raw::CAP_SYS_CHROOT;
        const SYS_PTRACE = 1 << raw::CAP_SYS_PTRACE;
        const SYS_ADMIN = 1 << raw::CAP_SYS_ADMIN;
        const SYS_NICE = 1 << raw::CAP_SYS_NICE;
        const SYSLOG = 1 << raw::CAP_SYSLOG;
        const SYS_RESOURCE = 1 << raw::CAP_SYS_RESOURCE;
        const SYS_TIME = 1 << raw::CAP_SYS_TIME;
        const SYS_TTY_CONFIG = 1 << raw::CAP_SYS_TTY_CONFIG;
        const MKNOD = 1 << raw::CAP_MKNOD;
        const LEASE = 1 << raw::CAP_LEASE;
        const SETFCAP = 1 << raw::CAP_SETFCAP;
        const PERFMON = 1 << raw::CAP_PERFMON;
        const CHECKPOINT_RESTORE = 1 << raw::CAP_CHECKPOINT_RESTORE;
        const MAC_OVERRIDE = 1 << raw::CAP_MAC_OVERRIDE;
        const WAKE_ALARM = 1 << raw::CAP_WAKE_ALARM;
        const _ = (1 << (raw::CAP_LAST_CAP + 1)) - 1;
    }
}

impl CloneFlags {
    pub const NAMESPACES: Self = Self::NEWNS
        .union(Self::NEWCGROUP)
        .union(Self::NEWUTS)
        .union(Self::NEWIPC)
        .union(Self::NEWUSER)
        .union(Self::NEWPID)
        .union(Self::NEWNET)
        .union(Self::NEWTIME);
}

/// What a resource limit limits, in Linux's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    Cpu,
    FileSize,
    Data,
    Stack,
    Core,
    Rss,
    Processes,
    OpenFiles,
    LockedMemory,
    AddressSpace,
    Locks,
    PendingSignals,
    MessageQueue,
    Nice,
    RealtimePriority,
    RealtimeCpu,
}

impl Resource {
    pub const ALL: [Self; 16] = [
        Self::Cpu,
        Self::FileSize,
        Self::Data,
        Self::Stack,
        Self::Core,
        Self::Rss,
        Self::Processes,
        Self::OpenFiles,
        Self::LockedMemory,
        Self::AddressSpace,
        Self::Locks,
        Self::PendingSignals,
        Self::MessageQueue,
        Self::Nice,
        Self::RealtimePriority,
        Self::RealtimeCpu,
    ];
}

layouts! {
    pub struct Rlimit {
        pub soft: u64,
        pub hard: u64,
    }

    #[derive(Default)]
    pub struct Rusage {
        pub user: Timeval,
        pub system: Timeval,
        pub max_rss_kib: i64,
        pub unused: [u64; 3],
        pub minor_faults: u64,
        pub major_faults: u64,
        pub transfers: [u64; 6],
        pub voluntary_switches: u64,
        pub involuntary_switches: u64,
    }

    /// The argument of `clone3`.
    #[derive(Default)]
    pub struct CloneArgs {
        pub flags: u64,
        pub pidfd: GuestAddr,
        pub child_tid: GuestAddr,
        pub parent_tid: GuestAddr,
        pub exit_signal: u64,
        pub stack: GuestAddr,
        pub stack_size: u64,
        pub tls: u64,
        pub set_tid: GuestAddr,
        pub set_tid_size: u64,
        pub cgroup: u64,
    }

    /// `struct pidfd_info`.
    #[derive(Default)]
    pub struct PidInfo {
        pub mask: u64,
        pub cgroup: u64,
        /// The ids of the thread, of its process, and of that process's parent.
        pub ids: [crate::Pid; 3],
        /// A user and a group each: real, effective, saved and file-system.
        pub credentials: [[u32; 2]; 4],
        pub exit_code: i32,
    }

    /// `struct tms`, in ticks.
    pub struct Times {
        pub user: u64,
        pub system: u64,
        pub children_user: u64,
        pub children_system: u64,
    }

    pub struct RobustListHead {
        pub next: GuestAddr,
        pub futex_offset: i64,
        pub pending: GuestAddr,
    }

    pub struct CapHeader {
        pub version: u32,
        pub pid: crate::Pid,
    }

    /// One 32-bit half of each capability set.
    pub struct CapData {
        pub effective: u32,
        pub permitted: u32,
        pub inheritable: u32,
    }

    pub struct Utsname {
        pub sysname: [u8; 65],
        pub nodename: [u8; 65],
        pub release: [u8; 65],
        pub version: [u8; 65],
        pub machine: [u8; 65],
        pub domainname: [u8; 65],
    }

    #[derive(Default)]
    pub struct Sysinfo {
        pub uptime: i64,
        pub loads: [u64; 3],
        pub total_ram: u64,
        pub free_ram: u64,
        pub shared_ram: u64,
        pub buffer_ram: u64,
        pub total_swap: u64,
        pub free_swap: u64,
        pub procs: u16,
        pub padding: [u16; 3],
        pub total_high: u64,
        pub free_high: u64,
        pub mem_unit: u32,
        pub tail: u32,
    }

    /// `struct futex_waitv`.
    pub struct FutexEntry {
        pub expected: u64,
        pub address: GuestAddr,
        pub flags: u32,
        pub reserved: u32,
    }

    /// `struct sched_attr`.
    #[derive(Default)]
    pub struct SchedAttr {
        pub size: u32,
        pub policy: u32,
        pub flags: u64,
        pub nice: i32,
        pub priority: i32,
        /// The runtime, deadline and period.
        pub reservation: [u64; 3],
        pub utilisation: [u32; 2],
    }
}

impl PidInfo {
    pub const FIRST_LEN: usize = 64;
    pub const PID: u64 = 1;
    pub const CREDS: u64 = 1 << 1;
    pub const EXIT: u64 = 1 << 3;
}

impl Rlimit {
    pub const INFINITY: u64 = u64::MAX;
}
