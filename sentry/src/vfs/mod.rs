//! The virtual file system: one tree of names over all file systems, and open files.
//!
//! | Type | Is |
//! | --- | --- |
//! | [`Inode`] | A file. Its file system supplies the [`InodeOps`] |
//! | [`Dentry`] | A name of an inode, and the cache of the names below it |
//! | [`Mount`] | A file system's place in the tree |
//! | [`Location`] | A dentry as seen through a mount: what a path resolves to |
//! | [`File`] | An open file. What was opened supplies the [`FileOps`] |
//! | [`FdTable`], [`FsContext`] | A task's descriptors; its root, working directory and umask |
//!
//! Every check of permissions, flags and types is made here, in Linux's order, so that a file
//! system only stores things. The VFS names no file system and no kind of file: each plugs in
//! through the two traits above, or through the `Drivers` that the kernel supplies.

mod acl;
mod anonymous;
mod attributes;
pub mod audit;
mod buffers;
mod context;
mod copy;
mod dentry;
mod directory;
mod directory_loans;
mod dnotify;
mod drivers;
mod events;
mod fd_table;
mod file;
mod file_ops;
mod frozen;
mod gate;
mod hidden_tracked;
mod inode;
mod inode_ops;
mod inotify;
mod io_signal;
mod layer;
mod lease;
mod loan;
mod location;
mod lock_list;
mod lock_mirror;
mod locks;
mod misses;
pub mod mount;
mod names;
mod open;
mod permission;
mod position;
mod protection;
mod rename;
mod rendering;
mod transfer;
mod walk;
mod xattr;

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock, Weak};

pub use anonymous::Anonymous;
pub(crate) use anonymous::Bare;
pub use attributes::NewTime;
pub use buffers::{CHUNK, UserBuffers, with_scratch};
pub use context::FsContext;
pub(crate) use copy::copy;
pub use copy::{CopyEnd, copy_range, send_file};
pub use dentry::Dentry;
pub(crate) use directory_loans::{DirectoryLoan, may_lend_path};
pub(crate) use drivers::Drivers;
pub use fd_table::{Descriptor, FdTable, Reserved};
pub use file::File;
pub use file_ops::{Allocation, Backing, FileOps, Opened, Shape};
pub use hidden_tracked::{HiddenTracked, IndexEntry, read_index, stat_absent};
pub use inode::{Attributes, FileId, FileSystem, Inode, Name};
pub use inode_ops::{Change, DirEntry, InodeOps, Link, NamedFile, NewFile, Rename, XattrChange};
pub use inotify::Inotify;
pub(crate) use loan::WindowSize;
pub use location::Location;
pub use lock_list::HeldLock;
pub use lock_mirror::{ExternalLock, ExternalLocks, LockFamily};
pub use locks::{LockKind, LockOwner};
pub use misses::{Misses, note_write};
pub use mount::{Mount, MountInfo, MountMonitor, mount_at_boot};
pub use names::{link, make_directory, make_node, make_symlink, remove_directory, unlink};
pub use open::{Executable, OpenRequest, open, open_executable, open_location, open_with};
pub(crate) use open::{open_unchecked, open_unclaimed};
use ravelin_abi::fs::DeviceId;
pub use rename::rename;
pub(crate) use rendering::Rendering;
pub use walk::{Path, resolve, resolve_mount, resolve_socket};
pub use xattr::CAPABILITY;

use crate::limits::{Limits, ResourceKind};
use crate::snapshot::Persist;
use crate::sync::{Mutex, rank};
pub(crate) use directory::OpenDirectory;
pub(crate) use open::PathOnly;

/// What all of a sandbox's file systems share.
#[derive(Persist)]
pub struct Vfs {
    #[persist(anew = from.blank.vfs().drivers)]
    drivers: Drivers,
    last_device: AtomicU32,
    mounts: mount::Topology,
    /// Every file system that can be mounted.
    superblocks: WeakList<mount::Superblock>,
    #[persist(skip)]
    cache: dentry::Budget,
    /// What was mounted at boot, and where.
    boot_mounts: Mutex<Vec<(Name, Weak<mount::Superblock>)>>,
    #[persist(anew = from.blank.vfs().directory_loans.clone())]
    pub(crate) directory_loans: directory_loans::DirectoryLoans,
    anonymous: anonymous::Mounts,
    rename_cookies: inotify::Cookies,
    /// The files that have ever been locked.
    locked_files: WeakList<Inode>,
    #[persist(skip)]
    lock_waiters: locks::Waiters,
    #[persist(skip)]
    hidden_tracked: OnceLock<Vec<hidden_tracked::WorkTree>>,
    #[persist(skip)]
    pub misses: Misses,
    /// While this is held, no directory changes its parent.
    #[persist(skip)]
    renames: Mutex<(), { rank::RENAME }>,
}

impl Vfs {
    pub(crate) fn new(drivers: Drivers, limits: &Limits) -> Self {
        let directory_loans = directory_loans::DirectoryLoans::default();
        Self {
            drivers,
            locked_files: WeakList(Mutex::default()),
            last_device: AtomicU32::new(anonymous::LAST_DEVICE),
            mounts: mount::Topology::new(limits[ResourceKind::Mounts].clone(), &directory_loans),
            superblocks: WeakList(Mutex::default()),
            cache: Default::default(),
            boot_mounts: Mutex::default(),
            directory_loans,
            anonymous: Default::default(),
            rename_cookies: Default::default(),
            lock_waiters: Default::default(),
            hidden_tracked: OnceLock::new(),
            misses: Misses::default(),
            renames: Default::default(),
        }
    }

    /// The types that a guest can mount, in the order of `/proc/filesystems`.
    pub fn file_system_types(&self) -> &'static [mount::FileSystemType] {
        self.drivers.file_system_types
    }

    /// Counts names that a file system has cached, which go when their directory's dentry does.
    pub(crate) fn count_cached(&self, names: usize) {
        self.cache.spend(names);
    }

    /// A file system with a device number of its own. `magic` is its type in `statfs`.
    pub fn new_file_system(&self, name: &'static str, magic: u32) -> Arc<FileSystem> {
        Arc::new(FileSystem::new(name, magic, self.next_device(), false))
    }

    /// As [`Self::new_file_system`], for a file system that shows host files.
    pub(crate) fn new_host_file_system(&self, name: &'static str, magic: u32) -> Arc<FileSystem> {
        Arc::new(FileSystem::new(name, magic, self.next_device(), true))
    }

    /// As [`Self::new_file_system`], for one that [waits](FileSystem::waits), and that is stacked on
    /// `depth` others.
    pub(crate) fn new_waiting_file_system(
        &self,
        name: &'static str,
        magic: u32,
        subtype: Option<Name>,
        depth: u8,
    ) -> Arc<FileSystem> {
        let mut fs = FileSystem::new(name, magic, self.next_device(), false);
        (fs.waits, fs.subtype, fs.depth) = (true, subtype, depth);
        Arc::new(fs)
    }

    fn next_device(&self) -> DeviceId {
        DeviceId::new(0, self.last_device.fetch_add(1, Ordering::Relaxed) + 1)
    }
}

/// A list that keeps nothing alive. Dead entries are swept before it grows.
#[derive(Persist)]
struct WeakList<T>(Mutex<Vec<Weak<T>>>);

impl<T> WeakList<T> {
    fn add(&self, item: Arc<T>) -> Arc<T> {
        let mut all = self.0.lock();
        if all.len() == all.capacity() {
            all.retain(|it| it.strong_count() > 0);
        }
        all.push(Arc::downgrade(&item));
        item
    }

    fn all(&self) -> Vec<Arc<T>> {
        self.0.lock().iter().filter_map(Weak::upgrade).collect()
    }
}
