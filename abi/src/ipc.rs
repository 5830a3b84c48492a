//! System V interprocess communication: sysvipc(7).

use crate::{Gid, Pid, Uid};

/// The key that always makes a new object.
pub const IPC_PRIVATE: i32 = 0;
pub const IPC_CREAT: u32 = 0o1000;
pub const IPC_EXCL: u32 = 0o2000;

pub const IPC_RMID: u32 = 0;
pub const IPC_SET: u32 = 1;
pub const IPC_STAT: u32 = 2;
pub const IPC_INFO: u32 = 3;
pub const SHM_LOCK: u32 = 11;
pub const SHM_UNLOCK: u32 = 12;
pub const SHM_STAT: u32 = 13;
pub const SHM_INFO: u32 = 14;
pub const SHM_STAT_ANY: u32 = 15;

/// Flags of `shmget`.
pub const SHM_HUGETLB: u32 = 0o4000;
pub const SHM_NORESERVE: u32 = 0o10000;

/// Bits of a segment's mode.
pub const SHM_DEST: u32 = 0o1000;
pub const SHM_LOCKED: u32 = 0o2000;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct AttachFlags: u32 {
        const RDONLY = 0o10000;
        const RND = 0o20000;
        const REMAP = 0o40000;
        const EXEC = 0o100000;
    }
}

layouts! {
    /// `ipc64_perm`.
    pub struct Ownership {
        pub key: i32,
        pub uid: Uid,
        pub gid: Gid,
        pub creator_uid: Uid,
        pub creator_gid: Gid,
        pub mode: u32,
        pub sequence: u16,
        pub unused: [u16; 11],
    }

    /// `shmid64_ds`. Times are in seconds since 1970.
    pub struct SegmentStatus {
        pub ownership: Ownership,
        pub size: u64,
        pub attached: i64,
        pub detached: i64,
        pub changed: i64,
        pub creator: Pid,
        pub last_user: Pid,
        pub attachments: u64,
        pub unused: [u64; 2],
    }

    /// `shminfo64`.
    pub struct SegmentLimits {
        pub max_size: u64,
        pub min_size: u64,
        pub max_count: u64,
        pub max_per_process: u64,
        pub max_pages: u64,
        pub unused: [u64; 4],
    }

    /// `shm_info`.
    #[derive(Default)]
    pub struct SegmentUsage {
        pub count: u32,
        pub padding: u32,
        pub pages: u64,
        pub resident_pages: u64,
        pub swap: [u64; 3],
    }
}
