//! Readiness, as `poll`, `select` and `epoll` report it, and the files that exist to be waited for.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::signal::SigInfo;
use crate::{Fd, GuestAddr, raw};

bitflags::bitflags! {
    /// What a file is ready for.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Events: u32 {
        const IN = raw::POLLIN;
        const PRI = raw::POLLPRI;
        const OUT = raw::POLLOUT;
        const ERR = raw::POLLERR;
        const HUP = raw::POLLHUP;
        const NVAL = raw::POLLNVAL;
        const RDNORM = raw::POLLRDNORM;
        const RDBAND = raw::POLLRDBAND;
        const WRNORM = raw::POLLWRNORM;
        const WRBAND = raw::POLLWRBAND;
        const RDHUP = raw::POLLRDHUP;
    }
}

impl Events {
    pub const READABLE: Self = Self::IN.union(Self::RDNORM);
    pub const WRITABLE: Self = Self::OUT.union(Self::WRNORM);
    /// Reported whether asked for or not.
    pub const ALWAYS: Self = Self::ERR.union(Self::HUP);
}

bitflags::bitflags! {
    /// How an epoll instance watches a file. These share a word with the [`Events`].
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct EpollMode: u32 {
        const EXCLUSIVE = raw::EPOLLEXCLUSIVE;
        const WAKEUP = raw::EPOLLWAKEUP;
        const ONESHOT = raw::EPOLLONESHOT;
        const EDGE = raw::EPOLLET;
    }

    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct EpollFlags: u32 {
        const CLOEXEC = raw::EPOLL_CLOEXEC;
    }

    /// The flags of most calls that make a descriptor: `signalfd4`, `timerfd_create`, `accept4`.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct NewFileFlags: u32 {
        const CLOEXEC = raw::O_CLOEXEC;
        const NONBLOCK = raw::O_NONBLOCK;
    }

    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct EventFdFlags: u32 {
        const CLOEXEC = raw::EFD_CLOEXEC;
        const NONBLOCK = raw::EFD_NONBLOCK;
        const SEMAPHORE = raw::EFD_SEMAPHORE;
    }

    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct TimerFdSetFlags: u32 {
        const ABSTIME = raw::TFD_TIMER_ABSTIME;
        const CANCEL_ON_SET = raw::TFD_TIMER_CANCEL_ON_SET;
    }

    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct PipeFlags: u32 {
        const CLOEXEC = raw::O_CLOEXEC;
        const NONBLOCK = raw::O_NONBLOCK;
        const DIRECT = raw::O_DIRECT;
    }

    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct SpliceFlags: u32 {
        const MOVE = raw::SPLICE_F_MOVE;
        const NONBLOCK = raw::SPLICE_F_NONBLOCK;
        const MORE = raw::SPLICE_F_MORE;
        const GIFT = raw::SPLICE_F_GIFT;
    }
}

/// `epoll_event`, which x86-64 packs so that it matches i386's.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
#[cfg_attr(target_arch = "x86_64", repr(packed))]
pub struct EpollEvent {
    pub events: u32,
    pub data: u64,
}

layouts! {
    pub struct PollFd {
        pub fd: Fd,
        pub events: u16,
        pub revents: u16,
    }

    /// The last argument of `pselect6`, which has no register left for the size.
    pub struct SigSetArg {
        pub set: GuestAddr,
        pub size: u64,
    }

    /// `signalfd_siginfo`.
    #[derive(Default)]
    pub struct SignalRecord {
        pub signo: u32,
        pub errno: i32,
        pub code: i32,
        pub pid: u32,
        pub uid: u32,
        pub fd: i32,
        pub timer: u32,
        pub band: u32,
        pub overrun: u32,
        pub trap: u32,
        pub status: i32,
        pub int: i32,
        pub ptr: u64,
        pub user_time: u64,
        pub system_time: u64,
        pub addr: u64,
        pub padding: [u64; 6],
    }
}

/// Spreads out the union in `siginfo_t`, by the member that the signal and its code select.
impl From<SigInfo> for SignalRecord {
    fn from(info: SigInfo) -> Self {
        let [first, second, third, fourth, ..] = info.fields;
        let (low, high) = (first as u32, (first >> 32) as u32);
        let SigInfo { signo, errno, code, .. } = info;
        let plain = Self { signo: signo as u32, errno, code, ..Self::default() };
        let sent = Self { pid: low, uid: high, ..plain };
        let from_kernel = (1..raw::SI_KERNEL as i32).contains(&code);
        match signo as u32 {
            raw::SIGCHLD if from_kernel => {
                Self { status: second as i32, user_time: third, system_time: fourth, ..sent }
            }
            raw::SIGILL | raw::SIGFPE | raw::SIGSEGV | raw::SIGBUS | raw::SIGTRAP
                if from_kernel =>
            {
                Self { addr: first, ..plain }
            }
            _ if from_kernel || code == raw::SI_SIGIO => {
                Self { band: low, fd: second as i32, ..plain }
            }
            _ if code == raw::SI_TIMER => {
                Self { timer: low, overrun: high, int: second as i32, ptr: second, ..plain }
            }
            _ if code < 0 => Self { int: second as i32, ptr: second, ..sent },
            _ => sent,
        }
    }
}
