//! Flags of the `mmap` family.

use crate::{GuestAddr, raw};

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Prot: u32 {
        const READ = raw::PROT_READ;
        const WRITE = raw::PROT_WRITE;
        const EXEC = raw::PROT_EXEC;
    }

    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct MapFlags: u32 {
        const SHARED = raw::MAP_SHARED;
        const PRIVATE = raw::MAP_PRIVATE;
        const FIXED = raw::MAP_FIXED;
        const ANONYMOUS = raw::MAP_ANONYMOUS;
        const BELOW_2G = raw::MAP_32BIT;
        const GROWSDOWN = raw::MAP_GROWSDOWN;
        const DENYWRITE = raw::MAP_DENYWRITE;
        const EXECUTABLE = raw::MAP_EXECUTABLE;
        const LOCKED = raw::MAP_LOCKED;
        const NORESERVE = raw::MAP_NORESERVE;
        const POPULATE = raw::MAP_POPULATE;
        const NONBLOCK = raw::MAP_NONBLOCK;
        const STACK = raw::MAP_STACK;
        const HUGETLB = raw::MAP_HUGETLB;
        const FIXED_NOREPLACE = raw::MAP_FIXED_NOREPLACE;
    }

    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct RemapFlags: u32 {
        const MAYMOVE = raw::MREMAP_MAYMOVE;
        const FIXED = raw::MREMAP_FIXED;
        const DONTUNMAP = raw::MREMAP_DONTUNMAP;
    }

    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct SyncFlags: u32 {
        const ASYNC = raw::MS_ASYNC;
        const INVALIDATE = raw::MS_INVALIDATE;
        const SYNC = raw::MS_SYNC;
    }

    /// The commands of membarrier(2), less those for restartable sequences.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Barriers: u32 {
        const GLOBAL = 1;
        const GLOBAL_EXPEDITED = 1 << 1;
        const REGISTER_GLOBAL_EXPEDITED = 1 << 2;
        const PRIVATE = 1 << 3;
        const REGISTER_PRIVATE = 1 << 4;
        const SYNC_CORE = 1 << 5;
        const REGISTER_SYNC_CORE = 1 << 6;
        const GET_REGISTRATIONS = 1 << 9;
    }
}

impl Prot {
    pub const READ_WRITE: Self = Self::READ.union(Self::WRITE);
    pub const READ_EXEC: Self = Self::READ.union(Self::EXEC);
}

layouts! {
    /// `struct procmap_query`. The low bits of `wanted` and `access` are those of [`Prot`].
    pub struct MapQuery {
        pub size: u64,
        pub wanted: u64,
        pub address: GuestAddr,
        pub start: GuestAddr,
        pub end: GuestAddr,
        pub access: u64,
        pub page_size: u64,
        pub offset: u64,
        pub inode: u64,
        pub device: [u32; 2],
        pub name_size: u32,
        pub build_id_size: u32,
        pub name: GuestAddr,
        pub build_id: GuestAddr,
    }
}

impl MapQuery {
    pub const REQUEST: u32 = 0xc068_6611;
    pub const SHARED: u64 = 0x08;
    pub const OR_NEXT: u64 = 0x10;
    pub const FILE_BACKED: u64 = 0x20;
}
