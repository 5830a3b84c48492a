//! Requests that change the host.
//!
//! No device node is ever made or changed. Among the caller's files, nothing else that a guest leaves
//! behind may give privilege either: no set-uid bit, set-gid bit or file capability on contents that
//! it could write.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustix::fs::{self, AtFlags, CWD, FileType, Gid, Mode, OFlags, RenameFlags, Timestamps, Uid};
use rustix::io::{Errno, Result};

use super::read::{access_flags, check_regular, open_directory};
use super::resolve::{Located, Place};
use super::{Server, path_of, reopen};
use crate::protocol::{At, Found, Id};
use crate::{Access, Attributes, Creation, Custody, NewNode, Rename, Stat, Time};

pub const SET_ID: Mode = Mode::SUID.union(Mode::SGID);

impl Server {
    pub(super) fn create(
        &mut self,
        at: At,
        access: Access,
        new: Creation,
    ) -> Result<(Found, OwnedFd)> {
        let ((directory, path), name, how) = match at.name {
            b"" => (self.changeable_directory(at.handle)?, &b"."[..], OFlags::TMPFILE),
            name => (self.changeable_entry(at)?, name, OFlags::CREATE | OFlags::EXCL),
        };
        self.handles.check_room()?;
        let flags = access_flags(access) | how | OFlags::CLOEXEC;
        let fd =
            directory.place.make_as(new, |mode| fs::openat(&directory.fd, name, flags, mode))?;
        let file = Located {
            place: Place { path, ..directory.place },
            stat: fs::fstat(&fd)?.into(),
            fd: Rc::new(reopen(&fd, OFlags::PATH)?),
        };
        Ok((self.opened(file)?, fd))
    }

    pub(super) fn make(&mut self, at: At, node: NewNode, new: Creation) -> Result<Found> {
        let (directory, path) = self.changeable_entry(at)?;
        // It would lead a guarded path to where the guest may write.
        if matches!(node, NewNode::Symlink(_)) && directory.place.guards.anchors(&path) {
            return Err(Errno::BUSY);
        }
        self.handles.check_room()?;
        let fd = &directory.fd;
        directory.place.make_as(new, |mode| match node {
            NewNode::Directory => fs::mkdirat(fd, at.name, mode),
            NewNode::Symlink(target) => fs::symlinkat(target, fd, at.name),
            NewNode::Fifo => fs::mknodat(fd, at.name, FileType::Fifo, mode, 0),
            NewNode::Socket => fs::mknodat(fd, at.name, FileType::Socket, mode, 0),
        })?;
        let file = directory.child(at.name)?;
        self.found(file)
    }

    pub(super) fn link(&mut self, from: At, to: At) -> Result<Stat> {
        let file = self.locate(from)?;
        let (directory, path) = self.changeable_entry(to)?;
        if file.stat.is_symlink() && directory.place.guards.anchors(&path) {
            return Err(Errno::BUSY);
        }
        // The new name would be a way to write to a file that is read-only under its old one.
        if file.place.grant != directory.place.grant || file.place.check_writable().is_err() {
            return Err(Errno::XDEV);
        }
        if is_device(&file.stat) || (is_set_id(&file.stat) && file.place.custody == Custody::Caller)
        {
            return Err(Errno::PERM);
        }
        fs::linkat(CWD, path_of(&file.fd), &directory.fd, to.name, AtFlags::SYMLINK_FOLLOW)?;
        Ok(fs::fstat(&file.fd)?.into())
    }

    pub(super) fn remove(&mut self, at: At, is_directory: bool) -> Result<()> {
        let (directory, _) = self.existing_entry(at)?;
        let flags = if is_directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        fs::unlinkat(&directory.fd, at.name, flags)
    }

    pub(super) fn rename(&mut self, from: At, to: At, how: Rename) -> Result<()> {
        let (source, file) = self.existing_entry(from)?;
        let (destination, new) = self.changeable_entry(to)?;
        let old = &file.place.path;
        if source.place.grant != destination.place.grant {
            return Err(Errno::XDEV);
        }
        if source.place.guards.anchors(old) || source.place.guards.anchors(&new) {
            return Err(Errno::BUSY);
        }
        let flags = match (how, destination.child(to.name)) {
            (Rename::Exchange, other) => {
                other?.place.check_writable().and(Ok(RenameFlags::EXCHANGE))
            }
            (Rename::NoReplace, _) => Ok(RenameFlags::NOREPLACE),
            (Rename::Replace, Ok(other)) => {
                other.place.check_writable().and(Ok(RenameFlags::empty()))
            }
            (Rename::Replace, Err(_)) => Ok(RenameFlags::empty()),
        }?;
        fs::renameat_with(&source.fd, from.name, &destination.fd, to.name, flags)?;

        let exchanged = how == Rename::Exchange;
        if file.stat.is_directory() || exchanged {
            let moved = |path: &Path| {
                rebase(path, old, &new).or_else(|| rebase(path, &new, old).filter(|_| exchanged))
            };
            self.handles.relocate(moved);
            for root in &mut self.roots {
                root.path = moved(&root.path).unwrap_or_else(|| root.path.clone());
            }
        }
        Ok(())
    }

    pub(super) fn set_attributes(&mut self, at: At, new: Attributes) -> Result<Stat> {
        let file = self.locate(at)?;
        file.place.check_writable()?;
        if is_device(&file.stat) {
            return Err(Errno::PERM);
        }
        if let Some(size) = new.size {
            check_regular(&file.stat)?;
            fs::ftruncate(open_to_change(&file, OFlags::WRONLY)?, size)?;
        }
        if new.uid.is_some() || new.gid.is_some() {
            let uid = new.uid.filter(|&id| id != u32::MAX).map(Uid::from_raw);
            let gid = new.gid.filter(|&id| id != u32::MAX).map(Gid::from_raw);
            fs::chownat(&file.fd, c"", uid, gid, AtFlags::EMPTY_PATH)?;
        }
        if let Some(mode) = new.mode.map(Mode::from_raw_mode) {
            if file.stat.is_symlink() {
                return Err(Errno::OPNOTSUPP);
            }
            let keeps_all = file.stat.is_directory() || file.place.custody == Custody::Container;
            let mode = if keeps_all { mode } else { mode - SET_ID };
            fs::chmod(path_of(&file.fd), mode)?;
        }
        if new.atime.is_some() || new.mtime.is_some() {
            let (last_access, last_modification) = (timestamp(new.atime), timestamp(new.mtime));
            let times = Timestamps { last_access, last_modification };
            fs::utimensat(CWD, path_of(&file.fd), &times, AtFlags::empty())?;
        }
        Ok(fs::fstat(&file.fd)?.into())
    }

    pub(super) fn sync(&mut self, id: Id, flush: fn(OwnedFd) -> Result<()>) -> Result<()> {
        let file = self.held(id)?;
        match file.place.check_writable() {
            Ok(()) if file.stat.is_regular() => flush(reopen(&file.fd, OFlags::RDONLY)?),
            Ok(()) => flush(open_directory(&file)?),
            Err(_) => Ok(()),
        }
    }

    /// A directory in which a file without a name may be made, and its path.
    fn changeable_directory(&mut self, id: Id) -> Result<(Located, PathBuf)> {
        let directory = self.listable(id)?;
        let path = directory.place.path.clone();
        directory.place.check_writable().and(Ok((directory, path)))
    }

    /// The directory and the path of an entry that may be made or replaced.
    fn changeable_entry(&mut self, at: At) -> Result<(Located, PathBuf)> {
        let directory = self.held(at.handle)?;
        let path = directory.place.join(at.name)?;
        directory.place.check_writable()?;
        if directory.place.guards.hides(&path, None) {
            return Err(Errno::ACCESS);
        }
        if directory.place.guards.freezes(&path, None) {
            return Err(Errno::ROFS);
        }
        Ok((directory, path))
    }

    /// The directory and the file of an entry that may be taken away.
    fn existing_entry(&mut self, at: At) -> Result<(Located, Located)> {
        let directory = self.held(at.handle)?;
        directory.place.check_writable()?;
        let file = directory.child(at.name)?;
        file.place.check_writable()?;
        Ok((directory, file))
    }
}

/// Opens a regular file in a way that can change its contents.
pub fn open_to_change(file: &Located, flags: OFlags) -> Result<OwnedFd> {
    file.place.check_writable()?;
    let fd = reopen(&file.fd, flags)?;
    // Linux takes privilege from a file on `write`, but not on a store to a shared mapping. A
    // `chown` that changes nothing takes it too.
    let has_capabilities = || fs::fgetxattr(&fd, c"security.capability", &mut [0u8; 0]).is_ok();
    if file.place.custody == Custody::Caller && (is_set_id(&file.stat) || has_capabilities()) {
        fs::fchown(&fd, None, None)?;
    }
    Ok(fd)
}

fn is_device(stat: &Stat) -> bool {
    matches!(FileType::from_raw_mode(stat.mode), FileType::BlockDevice | FileType::CharacterDevice)
}

fn is_set_id(stat: &Stat) -> bool {
    Mode::from_raw_mode(stat.mode).intersects(SET_ID)
}

fn rebase(path: &Path, old: &Path, new: &Path) -> Option<PathBuf> {
    Some(new.iter().chain(path.strip_prefix(old).ok()?).collect())
}

fn timestamp(time: Option<Time>) -> fs::Timespec {
    match time {
        None => fs::Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
        Some(Time::Now) => fs::Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW },
        Some(Time::At(time)) => fs::Timespec { tv_sec: time.sec, tv_nsec: time.nsec },
    }
}
