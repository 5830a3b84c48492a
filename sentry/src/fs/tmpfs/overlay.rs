//! The overlay: a tmpfs whose nodes may begin as views of host files.
//!
//! A view holds nothing, follows the host's edits, and lives only while it is in use. The first
//! change copies it up *in place*: the same inode gets attributes and data of its own, and an entry
//! in its parent, which is copied up in turn. So inode numbers, open files, locks and hard links
//! all survive. A directory keeps showing the host's entries under its own, wherever it is moved.
//! One that the guest makes has no host half, and is opaque.

use std::sync::Arc;

use foldhash::HashMap;
use ravelin_abi::fs::FileType;
use ravelin_abi::{Errno, Result, raw};
use ravelin_platform::HostFile;

use super::Contents;
use super::node::{Body, Node, State};
use super::space::{INODE_COST, Space};
use crate::CurrentTask;
use crate::fs::inode_table::InodeTable;
use crate::fs::{host, host_io};
use crate::sync::{Mutex, RwLock, rank};
use crate::vfs::{CHUNK, FileSystem, Inode, InodeOps, Link, Name, with_scratch};

/// A copy-on-write view of `lower`, the root of a [`host`](host::host) file system.
pub fn overlay(task: &CurrentTask, lower: Arc<Inode>) -> Result<Arc<Inode>> {
    lower.downcast::<host::Node>().ok_or(Errno::EINVAL)?;
    let fs = task.kernel().vfs().new_host_file_system("overlay", raw::OVERLAYFS_SUPER_MAGIC);
    Ok(Lower { inode: lower, views: Arc::default() }.into_view(task, &fs))
}

/// The host's half of a node.
pub struct Lower {
    inode: Arc<Inode>,
    views: Arc<Mutex<Views, { rank::FILE_SYSTEM }>>,
}

/// The nodes of one overlay, by the address of their host inode.
#[derive(Default)]
struct Views {
    by_lower: InodeTable<usize>,
    /// Copies of files that have several names on the host, kept for the names not yet looked up.
    linked: HashMap<usize, Arc<Inode>>,
}

/// A directory, and a name in it.
pub type Origin = (Arc<Inode>, Name);

/// What copying up does with the data of a regular file.
#[derive(Clone, Copy, PartialEq)]
pub enum Data {
    Copy,
    /// It is about to be truncated.
    Drop,
    /// It is about to be removed, and those who have it open can go on reading the host's.
    Leave,
}

impl Lower {
    fn key(&self) -> usize {
        Arc::as_ptr(&self.inode) as usize
    }

    fn into_view(self, task: &CurrentTask, fs: &Arc<FileSystem>) -> Arc<Inode> {
        let (number, kind) = (self.inode.number(), self.inode.kind());
        let body = if self.inode.is_directory() {
            Body::Directory(Default::default())
        } else {
            Body::Lower
        };
        let state = RwLock::new(State::new(task, None, body));
        Inode::new(fs, number, kind, Node { lower: Some(self), state })
    }

    /// The node for the host's entry `name`, in the directory `parent` whose lower half this is.
    pub fn show(&self, task: &CurrentTask, parent: &Arc<Inode>, name: &[u8]) -> Result<Arc<Inode>> {
        let inode = self.inode.ops().lookup(task, &self.inode, name)?;
        let lower = Self { inode, views: self.views.clone() };
        let (key, mut views) = (lower.key(), self.views.lock());
        let view = views.by_lower.get(&key).unwrap_or_else(|| {
            let view = lower.into_view(task, parent.fs());
            views.by_lower.insert(key, &view);
            view
        });
        drop(views);
        let mut state = Node::of(&view)?.state.write();
        let is_known = |(at, as_): &Origin| Arc::ptr_eq(at, parent) && **as_ == *name;
        if state.attributes.is_none() && !state.origin.as_ref().is_some_and(is_known) {
            state.origin = Some((parent.clone(), name.into()));
        }
        drop(state);
        Ok(view)
    }

    /// This overlay's copies of files that have several names on the host.
    pub fn linked(&self) -> Vec<Arc<Inode>> {
        self.views.lock().linked.values().cloned().collect()
    }

    /// Unties the node from its host file, whose inode number the host may give to another.
    pub fn forget(&self) {
        let mut views = self.views.lock();
        views.by_lower.remove(&self.key());
        views.linked.remove(&self.key());
    }
}

impl Node {
    pub fn lower(&self) -> Result<&host::Node> {
        self.lower.as_ref().and_then(|lower| lower.inode.downcast()).ok_or(Errno::EINVAL)
    }

    /// Whether the host has an entry that this directory's own would uncover by going away.
    pub fn hides(&self, task: &CurrentTask, name: &[u8]) -> bool {
        self.lower.as_ref().is_some_and(|Lower { inode, .. }| {
            !matches!(inode.ops().lookup(task, inode, name), Err(Errno::ENOENT))
        })
    }

    /// Makes this node, which is that of `this`, and the directories above it the sandbox's own.
    pub fn copy_up(&self, task: &CurrentTask, this: &Arc<Inode>, data: Data) -> Result<()> {
        if self.lower.is_none() {
            return Ok(());
        }
        let mut next = Some(this.clone());
        while let Some(inode) = next.take() {
            let node = Self::of(&inode)?;
            let (origin, links) = node.take_over(task, inode.kind(), data)?;
            let (Some((parent, name)), Some(lower)) = (origin, &node.lower) else { break };
            let mut directory = Self::of(&parent)?.state.write();
            if !directory.entries()?.contains_key(&name) {
                directory.set_entry(&name, Some(Some(inode.clone())))?;
            }
            drop(directory);
            if links > 1 && !inode.is_directory() {
                lower.views.lock().linked.insert(lower.key(), inode.clone());
            } else {
                lower.forget();
            }
            next = Some(parent);
        }
        Ok(())
    }

    /// Copies what is still the host's. Returns where the node now needs an entry, and its links.
    fn take_over(
        &self,
        task: &CurrentTask,
        kind: FileType,
        data: Data,
    ) -> Result<(Option<Origin>, u32)> {
        let mut state = self.state.write();
        let attributes = state.attributes.map_or_else(|| self.lower()?.attributes(task), Ok)?;
        if matches!(state.body, Body::Lower) && data != Data::Leave {
            Space::check(task, INODE_COST)?;
            state.body = match kind {
                FileType::Regular if data == Data::Drop => Body::File(Contents::new(task)),
                FileType::Regular => {
                    Body::File(Contents::copy_of(task, &*self.lower()?.reader(task)?)?)
                }
                FileType::Symlink => match self.lower()?.read_link(task)? {
                    Link::Path(target) => Body::Symlink(target),
                    Link::Magic(_) => return Err(Errno::EINVAL),
                },
                _ => Body::Special,
            };
            if kind == FileType::Regular {
                self.adopt_xattrs(task, &mut state);
            }
        }
        if state.attributes.replace(attributes).is_some() {
            return Ok((None, attributes.links));
        }
        state.charge.add(INODE_COST);
        state.lower_mode = Some(attributes.mode);
        Ok((state.origin.clone(), attributes.links))
    }
}

impl Contents {
    pub fn copy_of(task: &CurrentTask, source: &HostFile) -> Result<Self> {
        let mut contents = Self::new(task);
        let size = host_io::stat(source)?.size;
        let mut offset = 0;
        with_scratch(CHUNK.min(size as usize), |chunk| {
            while offset < size {
                // Holes stay holes. Past the last data, the host answers `ENXIO`.
                match host_io::next_extent(source, offset, false) {
                    Err(Errno::ENXIO) => break,
                    data => offset = data.unwrap_or(offset),
                }
                match host_io::read(source, offset, chunk)? {
                    0 => break,
                    count => offset += contents.write(task, offset, &chunk[..count])? as u64,
                }
            }
            Ok::<_, Errno>(())
        })?;
        contents.resize(task, size.max(contents.size()))?;
        Ok(contents)
    }
}
