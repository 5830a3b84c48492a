//! Flags of the `mmap` family.

use crate::{GuestAddr, raw};

flags! {
    Prot {
        READ = raw::PROT_READ,
        WRITE = raw::PROT_WRITE,
        EXEC = raw::PROT_EXEC,
    }

    MapFlags {
        SHARED = raw::MAP_SHARED,
        PRIVATE = raw::MAP_PRIVATE,
        FIXED = raw::MAP_FIXED,
        ANONYMOUS = raw::MAP_ANONYMOUS,
        BELOW_2G = raw::MAP_32BIT,
        GROWSDOWN = raw::MAP_GROWSDOWN,
        DENYWRITE = raw::MAP_DENYWRITE,
        EXECUTABLE = raw::MAP_EXECUTABLE,
        LOCKED = raw::MAP_LOCKED,
        NORESERVE = raw::MAP_NORESERVE,
        POPULATE = raw::MAP_POPULATE,
        NONBLOCK = raw::MAP_NONBLOCK,
        STACK = raw::MAP_STACK,
        HUGETLB = raw::MAP_HUGETLB,
        FIXED_NOREPLACE = raw::MAP_FIXED_NOREPLACE,
    }

    RemapFlags {
        MAYMOVE = raw::MREMAP_MAYMOVE,
        FIXED = raw::MREMAP_FIXED,
        DONTUNMAP = raw::MREMAP_DONTUNMAP,
    }

    SyncFlags {
        ASYNC = raw::MS_ASYNC,
        INVALIDATE = raw::MS_INVALIDATE,
        SYNC = raw::MS_SYNC,
    }

    /// The commands of membarrier(2), less those for restartable sequences.
    Barriers {
        GLOBAL = 1,
        GLOBAL_EXPEDITED = 1 << 1,
        REGISTER_GLOBAL_EXPEDITED = 1 << 2,
        PRIVATE = 1 << 3,
        REGISTER_PRIVATE = 1 << 4,
        SYNC_CORE = 1 << 5,
        REGISTER_SYNC_CORE = 1 << 6,
        GET_REGISTRATIONS = 1 << 9,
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

/// The one size of huge page that a guest is told of.
pub const HUGE_PAGE_SIZE: u64 = 2 << 20;
