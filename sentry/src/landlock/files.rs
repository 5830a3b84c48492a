//! What a domain allows in the file system.
//!
//! A rule belongs to an inode, and covers all that is reached through it. So a file's rights are the
//! sum of the rules on the way up from the file, past the task's own root, to the top of the mounts.

use std::sync::Arc;

use foldhash::HashMap;
use ravelin_abi::fs::{FileType, OpenFlags};
use ravelin_abi::landlock::FileRights;
use ravelin_abi::{Errno, Result};

use super::{Domain, Layer};
use crate::vfs::{FileId, Inode, Location};

pub(super) type Index = HashMap<Key, FileRights>;

#[derive(PartialEq, Eq, Hash)]
pub(super) enum Key {
    /// The address of the inode. The host, a FUSE server and an overlay can each give a file's number
    /// to another file.
    Address(usize),
    /// `/proc` makes a new inode at each lookup.
    Numbered(FileId),
}

impl Key {
    fn of(inode: &Arc<Inode>) -> Self {
        match inode.fs().follows_host() || inode.fs().waits() {
            true => Self::Address(Arc::as_ptr(inode).addr()),
            false => Self::Numbered(inode.id()),
        }
    }
}

fn right_to_make(kind: FileType) -> FileRights {
    match kind {
        FileType::Directory => FileRights::MAKE_DIR,
        FileType::Symlink => FileRights::MAKE_SYM,
        FileType::CharDevice => FileRights::MAKE_CHAR,
        FileType::BlockDevice => FileRights::MAKE_BLOCK,
        FileType::Fifo => FileRights::MAKE_FIFO,
        FileType::Socket => FileRights::MAKE_SOCK,
        FileType::Regular | FileType::Anonymous => FileRights::MAKE_REG,
    }
}

fn right_to_remove(is_directory: bool) -> FileRights {
    if is_directory { FileRights::REMOVE_DIR } else { FileRights::REMOVE_FILE }
}

impl Layer {
    fn rule_on(&self, inode: &Arc<Inode>) -> FileRights {
        let index = self.index.get_or_init(|| {
            let mut index = Index::default();
            for (dentry, rights) in &self.rules.files {
                *index.entry(Key::of(dentry.inode())).or_default() |= *rights;
            }
            index
        });
        index.get(&Key::of(inode)).copied().unwrap_or_default()
    }

    fn rights_at(&self, place: &Location) -> FileRights {
        // The first version of Landlock denied `REFER` with no way to handle it, and that stays.
        let unhandled = !(self.handled.files | FileRights::REFER);
        place.ancestry().fold(unhandled, |rights, it| rights | self.rule_on(it.inode()))
    }

    /// Whether `file` would have no new right if it moved from a directory with the rights `from` to
    /// one with the rights `to`.
    fn gains_nothing(&self, file: &Arc<Inode>, from: FileRights, to: FileRights) -> bool {
        let to = if file.is_directory() { to } else { to & FileRights::OF_FILES };
        (from | self.rule_on(file)).contains(to)
    }
}

impl Domain {
    fn file_layers(&self) -> impl Iterator<Item = &Arc<Layer>> {
        self.layers().filter(|layer| !layer.handled.files.is_empty())
    }

    /// Pipes, sockets and `memfd`s have no place that a rule could name, and are not restricted.
    fn rights_at(&self, place: &Location) -> FileRights {
        let layers = self.file_layers().filter(|_| !place.is_nameless());
        layers.fold(FileRights::all(), |rights, layer| rights & layer.rights_at(place))
    }

    pub(crate) fn require(&self, place: &Location, wanted: FileRights) -> Result<()> {
        self.rights_at(place).contains(wanted).then_some(()).ok_or(Errno::EACCES)
    }

    /// Returns the rights that the open file lacks. It lacks them for good, whoever gets it.
    pub(crate) fn check_open(&self, place: &Location, flags: OpenFlags) -> Result<FileRights> {
        let (inode, denied) = (place.inode(), !self.rights_at(place));
        let mut wanted = FileRights::empty();
        let read = if inode.is_directory() { FileRights::READ_DIR } else { FileRights::READ_FILE };
        wanted.set(read, flags.can_read());
        wanted.set(FileRights::WRITE_FILE, flags.can_write());
        wanted.set(FileRights::TRUNCATE, flags.contains(OpenFlags::TRUNC) && inode.is_regular());
        if denied.intersects(wanted) { Err(Errno::EACCES) } else { Ok(denied) }
    }

    /// A message queue is opened by no path, so only the rules on it and on its `folder` count.
    pub(crate) fn check_queue(
        &self,
        folder: &Arc<Inode>,
        queue: &Arc<Inode>,
        flags: OpenFlags,
    ) -> Result<()> {
        let mut wanted = FileRights::empty();
        wanted.set(FileRights::READ_FILE, flags.can_read());
        wanted.set(FileRights::WRITE_FILE, flags.can_write());
        let allows = |it: &Arc<Layer>| {
            (!it.handled.files | it.rule_on(folder) | it.rule_on(queue)).contains(wanted)
        };
        self.file_layers().all(allows).then_some(()).ok_or(Errno::EACCES)
    }

    pub(crate) fn check_make(&self, directory: &Location, kind: FileType) -> Result<()> {
        self.require(directory, right_to_make(kind))
    }

    pub(crate) fn check_remove(&self, directory: &Location, is_directory: bool) -> Result<()> {
        self.require(directory, right_to_remove(is_directory))
    }

    /// Checks a new name for `file` in the directory `to`.
    pub(crate) fn check_link(&self, file: &Location, to: &Location) -> Result<()> {
        self.check_make(to, file.inode().kind())?;
        let parent = file.dentry.parent().filter(|_| !file.is_mount_root());
        let dentry = parent.unwrap_or_else(|| file.dentry.clone());
        self.check_refer(&Location { mount: file.mount.clone(), dentry }, to, file.inode())
    }

    /// Checks the move of a file from one directory to another, where it may replace a file or, with
    /// `exchange`, change places with it.
    pub(crate) fn check_rename(
        &self,
        (from, moved): (&Location, &Arc<Inode>),
        (to, replaced): (&Location, Option<&Arc<Inode>>),
        exchange: bool,
    ) -> Result<()> {
        let swapped = replaced.filter(|_| exchange);
        let made = swapped.map(|it| right_to_make(it.kind())).unwrap_or_default();
        let removed = replaced.map(|it| right_to_remove(it.is_directory())).unwrap_or_default();
        // `EACCES` comes first, because `EXDEV` makes a program try to copy the file instead.
        self.require(from, right_to_remove(moved.is_directory()) | made)?;
        self.require(to, right_to_make(moved.kind()) | removed)?;
        self.check_refer(from, to, moved)?;
        swapped.map_or(Ok(()), |swapped| self.check_refer(to, from, swapped))
    }

    fn check_refer(&self, from: &Location, to: &Location, file: &Arc<Inode>) -> Result<()> {
        let allows = |layer: &Arc<Layer>| {
            let (from, to) = (layer.rights_at(from), layer.rights_at(to));
            (from & to).contains(FileRights::REFER) && layer.gains_nothing(file, from, to)
        };
        (from == to || self.file_layers().all(allows)).then_some(()).ok_or(Errno::EXDEV)
    }

    /// Another tree of mounts would give files other ancestors, and so other rights.
    pub fn check_mount(&self) -> Result<()> {
        self.file_layers().next().map_or(Ok(()), |_| Err(Errno::EPERM))
    }
}
