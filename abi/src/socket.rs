//! Socket types, flags, addresses and messages.

use crate::{Errno, Gid, GuestAddr, Pid, Result, Tid, Uid, net};

/// The size of `sockaddr_storage`, which any address fits in.
pub const MAX_ADDRESS_LEN: usize = 128;
/// The most descriptors that one message can carry.
pub const MAX_RIGHTS: usize = 253;
/// The longest queue of connections that `listen` grants.
pub const MAX_BACKLOG: u32 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(u32)]
pub enum SocketType {
    Stream = net::SOCK_STREAM,
    Datagram = net::SOCK_DGRAM,
    Raw = net::SOCK_RAW,
    SeqPacket = net::SOCK_SEQPACKET,
}

impl SocketType {
    /// The bits of `socket`'s second argument that hold the type. The others are flags.
    pub const MASK: u32 = 0xf;

    pub const fn new(number: u32) -> Result<Self> {
        match number {
            net::SOCK_STREAM => Ok(Self::Stream),
            net::SOCK_DGRAM => Ok(Self::Datagram),
            net::SOCK_RAW => Ok(Self::Raw),
            net::SOCK_SEQPACKET => Ok(Self::SeqPacket),
            0..=10 => Err(Errno::ESOCKTNOSUPPORT),
            _ => Err(Errno::EINVAL),
        }
    }
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct MessageFlags: u32 {
        const OOB = net::MSG_OOB;
        const PEEK = net::MSG_PEEK;
        const DONTROUTE = net::MSG_DONTROUTE;
        const CTRUNC = net::MSG_CTRUNC;
        const TRUNC = net::MSG_TRUNC;
        const DONTWAIT = net::MSG_DONTWAIT;
        const EOR = net::MSG_EOR;
        const WAITALL = net::MSG_WAITALL;
        const ERRQUEUE = net::MSG_ERRQUEUE;
        const NOSIGNAL = net::MSG_NOSIGNAL;
        const MORE = net::MSG_MORE;
        const WAITFORONE = 0x10000;
        const CMSG_CLOEXEC = net::MSG_CMSG_CLOEXEC;
    }

    /// The directions in which a socket has been shut down.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Shutdown: u8 {
        const READ = 1;
        const WRITE = 2;
    }
}

impl Shutdown {
    /// Decodes the argument of `shutdown`.
    pub const fn new(how: u32) -> Result<Self> {
        match how {
            net::SHUT_RD => Ok(Self::READ),
            net::SHUT_WR => Ok(Self::WRITE),
            net::SHUT_RDWR => Ok(Self::all()),
            _ => Err(Errno::EINVAL),
        }
    }

    /// The same directions, as the other end of a connection sees them.
    pub fn mirrored(self) -> Self {
        let mut mirrored = Self::empty();
        mirrored.set(Self::READ, self.contains(Self::WRITE));
        mirrored.set(Self::WRITE, self.contains(Self::READ));
        mirrored
    }
}

layouts! {
    /// `msghdr`.
    pub struct MessageHeader {
        pub name: GuestAddr,
        pub name_len: i32,
        pub padding: u32,
        pub vectors: GuestAddr,
        pub vector_count: u64,
        pub control: GuestAddr,
        pub control_len: u64,
        pub flags: u32,
        pub tail: u32,
    }

    /// `mmsghdr`.
    pub struct BatchEntry {
        pub header: MessageHeader,
        pub len: u32,
        pub padding: u32,
    }

    /// `cmsghdr`. `len` counts the header and the data, but not the padding after them.
    pub struct ControlHeader {
        pub len: u64,
        pub level: u32,
        pub kind: u32,
    }

    /// `ucred`.
    pub struct PeerCredentials {
        pub pid: Pid,
        pub uid: Uid,
        pub gid: Gid,
    }

    #[derive(Default)]
    pub struct Linger {
        pub enabled: i32,
        pub seconds: i32,
    }

    /// `sockaddr_in`. The port is big-endian.
    pub struct Inet4Address {
        pub family: u16,
        pub port: [u8; 2],
        pub address: [u8; 4],
        pub padding: [u8; 8],
    }

    /// `sockaddr_in6`. The port is big-endian.
    pub struct Inet6Address {
        pub family: u16,
        pub port: [u8; 2],
        pub flow: u32,
        pub address: [u8; 16],
        pub scope: u32,
    }
}

impl PeerCredentials {
    /// Of the peer of a socket that has none.
    pub const NONE: Self = Self { pid: Tid(0), uid: Uid(u32::MAX), gid: Gid(u32::MAX) };
    /// Of the sender of a message that was sent before anyone asked.
    pub const UNKNOWN: Self = Self { pid: Tid(0), uid: Uid(65534), gid: Gid(65534) };
}

impl ControlHeader {
    /// Each control message starts at a multiple of this.
    pub const ALIGNMENT: usize = size_of::<u64>();
}
