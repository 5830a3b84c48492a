//! Files that the sandbox keeps to itself: tmpfs, `memfd`, and the upper layer of an overlay.
//!
//! A [`Node`] holds all of its file. In an overlay it may instead show a host file, until
//! [`overlay`](mod@overlay) copies that up. No two nodes are ever locked at once.

mod contents;
mod directory;
mod file;
mod node;
mod overlay;
mod space;

use std::sync::Arc;

use contents::Contents;
use node::{Body, Node};
pub use overlay::overlay;
use ravelin_abi::fs::{FileType, MemfdFlags, Mode, OpenFlags, Seals};
use ravelin_abi::{Gid, Result, Uid, raw};
pub(crate) use space::Space;

use crate::CurrentTask;
use crate::vfs::{Attributes, File, Inode, Location, open_unchecked};

/// An empty file system, whose root has `mode` and belongs to root.
pub fn tmpfs(task: &CurrentTask, mode: Mode) -> Arc<Inode> {
    let fs = task.kernel().vfs().new_file_system("tmpfs", raw::TMPFS_MAGIC);
    let now = task.kernel().clocks().realtime();
    let attributes = Attributes { links: 2, ..Attributes::new(mode, Uid::ROOT, Gid::ROOT, now) };
    let root = Node::new(task, attributes, Body::Directory(Default::default()));
    Inode::new(&fs, fs.next_number(), FileType::Directory, root)
}

/// An open file that has no name but a label, as `memfd_create` makes.
pub fn memfd(task: &CurrentTask, label: &[u8], flags: MemfdFlags) -> Result<Arc<File>> {
    Space::check(task, space::INODE_COST)?;
    let (who, now) = (task.credentials(), task.kernel().clocks().realtime());
    let attributes = Attributes::new(Mode::new(0o777), who.uid.fs, who.gid.fs, now);
    let seals =
        if flags.contains(MemfdFlags::ALLOW_SEALING) { Seals::empty() } else { Seals::SEAL };
    let body = Body::File(Contents::sealable(task, seals));
    let node = Node::new(task, Attributes { links: 0, ..attributes }, body);
    let description = [b"/memfd:", label, b" (deleted)"].concat();
    let place = Location::in_memory(task, &description, node);
    open_unchecked(task, place, OpenFlags::RDWR | OpenFlags::LARGEFILE)
}
