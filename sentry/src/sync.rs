//! The Sentry's locks, and the order in which they are taken, which debug builds check.
//!
//! Copying guest memory may wait for the guest's stub, so it is done with no lock held that
//! another address space needs. No lock at all is held while a thread sleeps.

pub use ravelin_sync::{MutexGuard, ReadGuard, WriteGuard, assert_none_held};

pub type Mutex<T, const RANK: u8 = { rank::LEAF }> = ravelin_sync::Mutex<T, RANK>;
pub type RwLock<T, const RANK: u8 = { rank::LEAF }> = ravelin_sync::RwLock<T, RANK>;

/// The lock order: outermost first.
pub mod rank {
    ravelin_sync::ranks! {
        Sentry:
        /// Held across a change to the word of a priority-inheritance futex.
        FUTEX_GATE,
        /// The position of an open file.
        FILE_POSITION,
        /// Held across a change to an address space.
        MEMORY_CHANGE,
        /// An epoll instance's interest list, held while its files are polled.
        EPOLL,
        /// Held across a change to the trees of mounts.
        MOUNTS,
        /// Serialises renames between directories.
        RENAME,
        /// Held across a change to the names in a directory.
        DIRECTORY,
        /// Held while the host's changes are applied to the caches.
        HOST_CHANGES,
        /// A tmpfs or overlay inode, with its contents.
        TMPFS_INODE,
        /// The last listing of a host directory that cannot be watched.
        HOST_SCAN,
        /// Held while the inode of a host directory is looked for and, if need be, made.
        HOST_DISCOVERY,
        HOST_INODE,
        /// What is cached of a host directory. Held across requests to the gofer.
        HOST_DIRECTORY,
        /// The contents of a file.
        FILE_DATA,
        /// State shared by a whole file system, such as its caches.
        FILE_SYSTEM,
        DENTRY,
        /// A table of System V objects.
        IPC_TABLE,
        /// The contents of a message queue or of a set of semaphores.
        IPC_OBJECT,
        /// Tables that name sockets or terminals.
        NAMES,
        /// A socket's connection state.
        SOCKET,
        TERMINAL,
        /// The buffer of a pipe or socket, or a counter that can be waited on.
        BUFFER,
        /// The setting of an interval timer.
        TIMER,
        /// Who is whose parent, in which group and session.
        TASKS,
        /// One control group.
        CGROUP,
        /// Pending signals and job-control state of one process.
        SIGNALS,
        FUTEX,
        MEMORY_MAP,
        FD_TABLE,
        /// The requests to one FUSE server.
        FUSE_QUEUES,
        /// The containers of a pod.
        CONTAINERS,
        /// Held while waiters are woken. Nests as deep as epoll instances do.
        WAIT_QUEUE,
        /// Held while the loan of an inode is recalled.
        INODE_LOAN,
        /// Only the ranks after this one are taken while such a lock is held.
        LEAF,
        /// A pid namespace's numbers, which are looked up wherever an id is shown.
        PID_NUMBERS,
        /// The overlays' unsaved changes. Last, since an inode may be dropped under any lock.
        CHANGE_LOG,
    }
}
