//! The host's files, reached through the gofer.
//!
//! All that is known of a file, its attributes too, is cached in the [`Directory`] that names it,
//! and [`changes`] decides for how long. An inode remembers its names to look there. Data goes
//! straight through descriptors that the gofer hands over.

mod changes;
mod directory;
mod file;
mod locks;
mod node;
mod read_ahead;
mod relay;

use std::sync::Arc;
use std::sync::{OnceLock, Weak};

pub(crate) use changes::Host;
use directory::Directory;
pub(crate) use file::OpenFile;
pub(crate) use node::{KnownDirectories, Node};
use ravelin_abi::fs::{DeviceId, FileType, Mode};
use ravelin_abi::time::Timespec;
use ravelin_abi::{Gid, Result, Uid};
use ravelin_gofer::Entry;
use ravelin_gofer::{FileOwner, Stat};

use super::inode_table::InodeTable;
use crate::CurrentTask;
use crate::sync::{Mutex, rank};
use crate::vfs::{Attributes, FileSystem, Inode, Name};

/// The folder or file that the gofer grants under this index. The caller's files appear as those
/// of `owner`. Mount it `RDONLY` unless the grant is writable.
pub fn host(task: &CurrentTask, grant: u32, owner: (Uid, Gid)) -> Result<Arc<Inode>> {
    attach(task, grant, FileOwner::Caller, owner, true)
}

/// As [`host`], for a container's root or volume, whose owners are the guest's users as they are. If it
/// `is_shared` with other containers, they see its locks.
pub fn volume(task: &CurrentTask, grant: u32, is_shared: bool) -> Result<Arc<Inode>> {
    let (uid, gid) = task.host().gofer().owner();
    attach(task, grant, FileOwner::Container, (Uid(uid), Gid(gid)), is_shared)
}

/// Runs `work` as if it were one syscall, so that it asks the host about each name only once. No guest
/// may run meanwhile, since it would miss the host's edits.
pub fn in_one_epoch<T>(task: &CurrentTask, work: impl FnOnce() -> T) -> T {
    let host = task.host();
    host.hold_epoch(true);
    let result = work();
    host.hold_epoch(false);
    result
}

/// Whether a change to this file is a change on the host.
pub fn is_host(inode: &Inode) -> bool {
    inode.downcast::<Node>().is_some()
}

/// The grant whose root this file is: its gofer's files, and its index.
pub(crate) fn grant_of_root(inode: &Arc<Inode>) -> Option<(&Arc<Host>, u32)> {
    let volume = &inode.downcast::<Node>()?.volume;
    let root = volume.root.get().filter(|root| root.as_ptr() == Arc::as_ptr(inode));
    root.map(|_| (&volume.host, volume.grant))
}

fn attach(
    task: &CurrentTask,
    grant: u32,
    file_owner: FileOwner,
    owner: (Uid, Gid),
    shares_locks: bool,
) -> Result<Arc<Inode>> {
    // `statfs` reports the host's own type.
    let fs = task.kernel().vfs().new_host_file_system("hostfs", 0);
    let (volume, root) = Volume::attach(task.host(), grant, fs, (file_owner, owner), shares_locks)?;
    Node::root(&Arc::new(volume), root)
}

/// The file system of one grant.
struct Volume {
    grant: u32,
    root: OnceLock<Weak<Inode>>,
    fs: Arc<FileSystem>,
    host: Arc<Host>,
    file_owner: FileOwner,
    shares_locks: bool,
    host_owner: (u32, u32),
    owner: (Uid, Gid),
    root_device: u64,
    /// The device numbers of the host's mounts below the root.
    other_devices: Mutex<Vec<u64>>,
    inodes: Mutex<InodeTable<Key>, { rank::FILE_SYSTEM }>,
    discovering: Mutex<(), { rank::HOST_DISCOVERY }>,
}

/// Which file an inode stands for.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Key {
    identity: (u64, u64),
    /// The directory and the name, if each name of the file has an inode of its own.
    link: Option<((u64, u64), Name)>,
}

impl Key {
    fn of(stat: &Stat) -> Self {
        Self { identity: stat.identity(), link: None }
    }
}

impl Volume {
    /// Also returns the grant's root.
    fn attach(
        host: &Arc<Host>,
        grant: u32,
        fs: Arc<FileSystem>,
        (file_owner, owner): (FileOwner, (Uid, Gid)),
        shares_locks: bool,
    ) -> Result<(Self, Entry)> {
        let root = host.gofer().attach(grant)?;
        let volume = Self {
            grant,
            root: OnceLock::new(),
            fs,
            host: host.clone(),
            file_owner,
            shares_locks,
            host_owner: host.gofer().owner(),
            owner,
            root_device: root.stat.dev,
            other_devices: Default::default(),
            inodes: Default::default(),
            discovering: Mutex::default(),
        };
        Ok((volume, root))
    }

    /// The host's inode number, with high bits that keep the host's mounts apart.
    fn number(&self, stat: &Stat) -> u64 {
        if stat.dev == self.root_device {
            return stat.ino;
        }
        let mut devices = self.other_devices.lock();
        let index = devices.iter().position(|&device| device == stat.dev).unwrap_or_else(|| {
            devices.push(stat.dev);
            devices.len() - 1
        });
        stat.ino ^ ((index as u64 + 1) << 44)
    }

    fn attributes(&self, stat: &Stat) -> Attributes {
        Attributes {
            mode: Mode::new(stat.mode),
            uid: if stat.uid == self.host_owner.0 { self.owner.0 } else { Uid(stat.uid) },
            gid: if stat.gid == self.host_owner.1 { self.owner.1 } else { Gid(stat.gid) },
            links: stat.nlink as u32,
            size: stat.size,
            blocks: stat.blocks,
            device: DeviceId::decode(stat.rdev as u32),
            accessed: stat.atime,
            modified: stat.mtime,
            changed: stat.ctime,
            born: stat.btime.map(|(sec, nsec)| Timespec { sec, nsec: nsec.into() }),
            block_size: 0,
        }
    }

    fn host_uid(&self, uid: Uid) -> u32 {
        if uid == self.owner.0 { self.host_owner.0 } else { uid.0 }
    }

    fn host_gid(&self, gid: Gid) -> u32 {
        if gid == self.owner.1 { self.host_owner.1 } else { gid.0 }
    }
}

fn kind(stat: &Stat) -> FileType {
    FileType::from_mode(stat.mode).unwrap_or(FileType::Anonymous)
}
