//! Readiness, as `poll`, `select` and `epoll` report it.

use crate::raw;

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
