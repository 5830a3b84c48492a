//! Files in the sandbox's own memory: tmpfs and `memfd`.
//!
//! A [`State`] is all of one file. The overlay uses it too, for its upper layer. No two nodes are
//! ever locked at once.

mod contents;
mod directory;
mod file;
mod node;
mod pages;
mod space;
mod spare_files;
mod volume;
mod xattrs;

use std::sync::Arc;

pub(super) use contents::{Contents, HEAP_LIMIT};
pub(super) use directory::{Entries, drop_tree};
pub(super) use node::{Body, ENTRY_COST, State};
use ravelin_abi::fs::{FileType, MemfdFlags, Mode, OpenFlags, Seals};
use ravelin_abi::memory::HUGE_PAGE_SIZE;
use ravelin_abi::{Errno, Gid, Result, Uid, raw};
use ravelin_platform::HostFile;
pub(super) use space::{INODE_COST, Space};
pub(super) use spare_files::SpareFiles;
pub(super) use xattrs::{Xattrs, cost as xattr_cost};

use self::volume::{Volume, VolumeUsage};
use super::Options;
use crate::CurrentTask;
use crate::vfs::{Attributes, File, Inode, Location, open_unclaimed};
pub(crate) use file::OpenFile;
pub(crate) use node::Node;

/// An empty file system, whose root has `mode` and belongs to root. Only `Space` limits it.
pub fn tmpfs(task: &CurrentTask, mode: Mode) -> Arc<Inode> {
    tmpfs_of(task, mode, (Uid::ROOT, Gid::ROOT))
}

/// As [`tmpfs`], with a root that belongs to `owner`.
pub fn tmpfs_of(task: &CurrentTask, mode: Mode, owner: (Uid, Gid)) -> Arc<Inode> {
    new_root(task, mode, owner, None)
}

/// An empty file system with limits of its own.
pub fn tmpfs_with(task: &CurrentTask, options: &Options) -> Arc<Inode> {
    let (who, mode) = (task.credentials(), options.mode.unwrap_or(Mode::new(0o1777)));
    let (uid, gid) = (options.uid.unwrap_or(who.uid.fs), options.gid.unwrap_or(who.gid.fs));
    let volume = Volume::new(task, Options { uid: Some(uid), gid: Some(gid), ..options.clone() });
    new_root(task, mode, (uid, gid), Some(volume.admit()))
}

fn new_root(
    task: &CurrentTask,
    mode: Mode,
    (uid, gid): (Uid, Gid),
    volume_usage: Option<VolumeUsage>,
) -> Arc<Inode> {
    let fs = task.kernel().vfs().new_file_system("tmpfs", raw::TMPFS_MAGIC);
    let now = task.kernel().clocks().realtime();
    let attributes = Attributes { links: 2, ..Attributes::born(mode, uid, gid, now) };
    let mut root = State::new(task, attributes, Body::Directory(Entries::new()));
    root.volume_usage = volume_usage;
    Inode::new(&fs, fs.next_number(), FileType::Directory, Node::new(root))
}

/// An open file that has no name but a label, as `memfd_create` makes.
pub fn memfd(task: &CurrentTask, label: &[u8], flags: MemfdFlags) -> Result<Arc<File>> {
    let (is_huge, page_size) = (flags.contains(MemfdFlags::HUGETLB), flags.page_size());
    let (mode, seals) = match flags - MemfdFlags::CLOEXEC {
        it if it.contains(MemfdFlags::EXEC | MemfdFlags::NOEXEC_SEAL) => return Err(Errno::EINVAL),
        _ if page_size.is_some() && !is_huge => return Err(Errno::EINVAL),
        _ if page_size.is_some_and(|it| it != HUGE_PAGE_SIZE) => return Err(Errno::ENODEV),
        it if it.contains(MemfdFlags::NOEXEC_SEAL) => (0o666, Seals::EXEC),
        it if it.contains(MemfdFlags::ALLOW_SEALING) => (0o777, Seals::empty()),
        _ => (0o777, Seals::SEAL),
    };
    Space::check(task, INODE_COST)?;
    let (who, now) = (task.credentials(), task.kernel().clocks().realtime());
    let attributes = Attributes::born(Mode::new(mode), who.uid.fs, who.gid.fs, now);
    let body = Body::File(Contents::sealable(task, seals).of_huge_pages(is_huge));
    let node = Node::new(State::new(task, Attributes { links: 0, ..attributes }, body));
    let description = [b"/memfd:", label, b" (deleted)"].concat();
    let place = Location::in_memory(task, &description, node);
    open_unclaimed(task, place, OpenFlags::RDWR | OpenFlags::LARGEFILE)
}

/// The host file for restoring a writable mapping of a tmpfs file, which may predate a seal.
pub fn writable_despite_seals(inode: &Inode) -> Option<Arc<HostFile>> {
    Node::of(inode).ok()?.state.read().contents().ok()?.for_earlier_mapping()
}
