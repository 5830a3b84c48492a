//! Inodes of tmpfs and of the overlay.

use std::collections::BTreeMap;
use std::sync::Arc;

use ravelin_abi::fs::{FileType, Mode, OpenFlags, Seals, StatFs, XattrFlags};
use ravelin_abi::{Errno, Result};

use super::directory::Entries;
use super::file::OpenFile;
use super::overlay::{Data, Lower, Origin};
use super::space::{Charge, INODE_COST};
use super::{Contents, Space};
use crate::CurrentTask;
use crate::sync::{RwLock, WriteGuard, rank};
use crate::vfs::{
    Attributes, Change, DirEntry, FileOps, Inode, InodeOps, Link, Name, NewFile, Rename,
};

/// About what an entry of a map takes besides its bytes.
pub const ENTRY_COST: usize = 96;

pub struct Node {
    /// The host file that this began as.
    pub lower: Option<Lower>,
    pub state: RwLock<State, { rank::TMPFS_INODE }>,
}

pub struct State {
    /// `None` while they are the host file's. A regular file's size is in its contents.
    pub attributes: Option<Attributes>,
    pub body: Body,
    /// Where an overlay's node was found, until it is copied up and has an entry there.
    pub origin: Option<Origin>,
    xattrs: BTreeMap<Name, Box<[u8]>>,
    /// Whether it may be given a name though it has none, as after `O_TMPFILE`.
    pub is_linkable: bool,
    pub charge: Charge,
}

pub enum Body {
    /// The data or the target is the host file's.
    Lower,
    File(Contents),
    Directory(Entries),
    Symlink(Name),
    /// A device, FIFO or socket, which is nothing but its attributes.
    Special,
}

impl State {
    pub fn new(task: &CurrentTask, attributes: Option<Attributes>, body: Body) -> Self {
        let (xattrs, charge) = (BTreeMap::new(), Charge::new(task));
        Self { attributes, body, origin: None, xattrs, is_linkable: false, charge }
    }

    pub fn contents(&mut self) -> Result<&mut Contents> {
        match &mut self.body {
            Body::File(contents) => Ok(contents),
            _ => Err(Errno::EINVAL),
        }
    }

    /// Records a change to the attributes, and makes it through the result.
    pub fn touch(&mut self, task: &CurrentTask) -> &mut Attributes {
        let attributes = self.attributes.get_or_insert_default();
        attributes.changed = task.kernel().clocks().realtime();
        attributes
    }

    /// Records a change to the contents.
    pub fn modified(&mut self, task: &CurrentTask) {
        let attributes = self.touch(task);
        attributes.modified = attributes.changed;
    }
}

impl Node {
    pub fn new(task: &CurrentTask, attributes: Attributes, body: Body) -> Self {
        let mut state = State::new(task, Some(attributes), body);
        state.charge.add(INODE_COST);
        Self { lower: None, state: RwLock::new(state) }
    }

    pub fn of(inode: &Inode) -> Result<&Self> {
        inode.downcast().ok_or(Errno::EXDEV)
    }

    /// Locks the node of `inode` for a change, having copied it up if it was the host's.
    pub fn edit<'a>(task: &CurrentTask, inode: &'a Arc<Inode>) -> Result<WriteGuard<'a, State>> {
        let node = Self::of(inode)?;
        node.copy_up(task, inode, Data::Copy)?;
        Ok(node.state.write())
    }

    /// A new inode of the file system that `directory` is in.
    pub fn make(
        task: &CurrentTask,
        directory: &Inode,
        new: &NewFile,
        links: u32,
    ) -> Result<Arc<Inode>> {
        Space::check(task, INODE_COST + new.target.len())?;
        let now = task.kernel().clocks().realtime();
        let (device, size) = (new.device, new.target.len() as u64);
        let attributes =
            Attributes { links, device, size, ..Attributes::new(new.mode, new.uid, new.gid, now) };
        let body = match new.kind {
            FileType::Regular => Body::File(Contents::new(task)),
            FileType::Directory => Body::Directory(Entries::default()),
            FileType::Symlink => Body::Symlink(new.target.into()),
            _ => Body::Special,
        };
        let mut node = Self::new(task, attributes, body);
        node.state.get_mut().charge.add(new.target.len());
        let fs = directory.fs();
        Ok(Inode::new(fs, fs.next_number(), new.kind, node))
    }

    pub fn accessed(&self, task: &CurrentTask) {
        if let Some(attributes) = &mut self.state.write().attributes {
            attributes.accessed = task.kernel().clocks().realtime();
        }
    }
}

impl InodeOps for Node {
    fn attributes(&self, task: &CurrentTask) -> Result<Attributes> {
        /// What Linux's tmpfs counts for each entry in the size of a directory.
        const DIRENT_SIZE: u64 = 20;
        let state = self.state.read();
        let Some(own) = state.attributes else { return self.lower()?.attributes(task) };
        Ok(match &state.body {
            Body::File(contents) => {
                Attributes { size: contents.size(), blocks: contents.blocks()?, ..own }
            }
            Body::Directory(entries) if self.lower.is_none() => {
                Attributes { size: (entries.len() as u64 + 2) * DIRENT_SIZE, ..own }
            }
            _ => own,
        })
    }

    fn permissions(&self, task: &CurrentTask) -> Result<Attributes> {
        self.state.read().attributes.map_or_else(|| self.lower()?.permissions(task), Ok)
    }

    fn change(&self, task: &CurrentTask, this: &Arc<Inode>, change: &Change) -> Result<()> {
        let mut state = Self::edit(task, this)?;
        let attributes = state.touch(task);
        attributes.apply(change, attributes.changed);
        Ok(())
    }

    fn may_be_privileged(&self) -> bool {
        let privileges = Mode::SET_UID | Mode::SET_GID;
        self.state.read().attributes.is_none_or(|own| own.mode.intersects(privileges))
    }

    fn usage(&self, task: &CurrentTask) -> Result<StatFs> {
        Ok(Space::usage(task))
    }

    fn open(
        &self,
        task: &CurrentTask,
        this: &Arc<Inode>,
        flags: OpenFlags,
    ) -> Result<Box<dyn FileOps>> {
        if flags.contains(OpenFlags::TRUNC) {
            self.truncate(task, this, 0)?;
        } else if flags.can_write() {
            self.copy_up(task, this, Data::Copy)?;
        }
        let is_lower = matches!(self.state.read().body, Body::Lower);
        let lower = is_lower.then(|| self.lower()?.reader(task)).transpose()?;
        Ok(Box::new(OpenFile { lower }))
    }

    fn truncate(&self, task: &CurrentTask, this: &Arc<Inode>, size: u64) -> Result<()> {
        self.copy_up(task, this, if size == 0 { Data::Drop } else { Data::Copy })?;
        let mut state = self.state.write();
        state.contents()?.resize(task, size)?;
        state.modified(task);
        Ok(())
    }

    fn read_link(&self, task: &CurrentTask) -> Result<Link> {
        match &self.state.read().body {
            Body::Symlink(target) => Ok(Link::Path(target.clone())),
            _ => self.lower()?.read_link(task),
        }
    }

    fn names_version(&self, task: &CurrentTask) -> Option<u64> {
        self.lower().map_or(Some(0), |lower| lower.names_version(task))
    }

    fn lookup(&self, task: &CurrentTask, this: &Arc<Inode>, name: &[u8]) -> Result<Arc<Inode>> {
        self.find(task, this, name)
    }

    fn list(&self, task: &CurrentTask) -> Result<Vec<DirEntry>> {
        self.merged_entries(task)
    }

    fn create(
        &self,
        task: &CurrentTask,
        this: &Arc<Inode>,
        name: &[u8],
        new: &NewFile,
    ) -> Result<Arc<Inode>> {
        let inode =
            Self::make(task, this, new, if new.kind == FileType::Directory { 2 } else { 1 })?;
        Self::edit(task, this)?.add(task, name, &inode)?;
        Ok(inode)
    }

    fn create_unnamed(
        &self,
        task: &CurrentTask,
        this: &Arc<Inode>,
        new: &NewFile,
    ) -> Result<Arc<Inode>> {
        let inode = Self::make(task, this, new, 0)?;
        Self::edit(task, &inode)?.is_linkable =
            new.flags.is_some_and(|flags| !flags.contains(OpenFlags::EXCL));
        Ok(inode)
    }

    fn link(
        &self,
        task: &CurrentTask,
        this: &Arc<Inode>,
        name: &[u8],
        file: &Arc<Inode>,
    ) -> Result<()> {
        Space::check(task, ENTRY_COST + name.len())?;
        self.copy_up(task, this, Data::Copy)?;
        Self::edit(task, file)?.linked(task)?;
        self.state.write().add(task, name, file)
    }

    fn remove(
        &self,
        task: &CurrentTask,
        this: &Arc<Inode>,
        name: &[u8],
        file: &Arc<Inode>,
    ) -> Result<()> {
        self.remove_entry(task, this, name, file)
    }

    fn rename(&self, task: &CurrentTask, rename: &Rename) -> Result<()> {
        self.move_entry(task, rename)
    }

    fn xattr(&self, _task: &CurrentTask, name: &[u8]) -> Result<Vec<u8>> {
        self.state.read().xattrs.get(name).map(|value| value.to_vec()).ok_or(Errno::ENODATA)
    }

    fn xattr_names(&self, _task: &CurrentTask) -> Result<Vec<Name>> {
        Ok(self.state.read().xattrs.keys().cloned().collect())
    }

    fn set_xattr(
        &self,
        task: &CurrentTask,
        this: &Arc<Inode>,
        name: &[u8],
        value: Option<&[u8]>,
        flags: XattrFlags,
    ) -> Result<()> {
        let cost = |value: &[u8]| ENTRY_COST + name.len() + value.len();
        Space::check(task, value.map_or(0, cost))?;
        let mut state = Self::edit(task, this)?;
        match state.xattrs.contains_key(name) {
            true if flags.contains(XattrFlags::CREATE) => return Err(Errno::EEXIST),
            false if flags.contains(XattrFlags::REPLACE) => return Err(Errno::ENODATA),
            _ => {}
        }
        let old = match value {
            Some(value) => state.xattrs.insert(name.into(), value.into()),
            None => state.xattrs.remove(name),
        };
        state.charge.add(value.map_or(0, cost));
        state.charge.subtract(old.as_deref().map_or(0, cost));
        state.touch(task);
        Ok(())
    }

    fn seals(&self) -> Option<Seals> {
        match &self.state.read().body {
            Body::File(contents) => Some(contents.seals()),
            _ => None,
        }
    }

    fn add_seals(&self, _task: &CurrentTask, seals: Seals) -> Result<()> {
        self.state.write().contents()?.add_seals(seals)
    }
}
