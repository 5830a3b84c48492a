//! What the VFS asks of a host file, as requests to the gofer.
//!
//! Each change also goes into the caches at once, since a watch reports it only later.

use std::sync::Arc;

use ravelin_abi::fs::{FileType, Mode, OpenFlags, StatFs};
use ravelin_abi::{Errno, Result};
use ravelin_gofer::{self as gofer, Access, Client, FileOwner, Handle, Time};

use super::{Node, gone};
use super::{Replica, State};
use crate::CurrentTask;
use crate::fs::host::file::{OpenFile, Writer};
use crate::fs::host::locks::HostLocks;
use crate::fs::host_io;
use crate::pod::SharedFile;
use crate::vfs::{
    Attributes, CAPABILITY, Change, Dentry, DirEntry, ExternalLocks, Inode, InodeOps, Link, Name,
    NamedFile, NewFile, Opened, Rename, XattrChange,
};

impl Node {
    /// The host's number for the file system.
    pub(in crate::fs::host) fn device(&self) -> u64 {
        self.identity.0
    }

    fn check_new_file(&self, task: &CurrentTask) -> Result<()> {
        task.kernel().limits().check_new_file(self.device(), || self.usage(task))
    }

    pub(super) fn open_writer(&self, state: &mut State, flags: OpenFlags) -> Result<Arc<Writer>> {
        let truncate = flags.contains(OpenFlags::TRUNC);
        if let Some(Replica { read_write, .. }) = &state.replica {
            truncate.then(|| host_io::truncate(read_write, 0)).transpose()?;
            return Ok(Arc::new(Writer { file: read_write.clone(), handle: None }));
        }
        let access = if flags.can_read() { Access::ReadWrite } else { Access::Write };
        let opened = self.open_on_host(state, access, truncate)?;
        // On a host overlay, the open has copied the file up.
        state.attributes_changed();
        Ok(Writer::new(opened))
    }

    fn resize_by_name(&self, size: u64) -> Result<()> {
        let new = gofer::Attributes { size: Some(size), ..Default::default() };
        self.set_attributes(new)
    }
}

impl InodeOps for Node {
    fn restored(&self, this: &Arc<Inode>) {
        self.register(this);
    }

    fn attributes(&self, _: &CurrentTask) -> Result<Attributes> {
        Ok(self.volume.attributes(&self.stat()?))
    }

    fn permissions(&self, task: &CurrentTask) -> Result<Attributes> {
        match self.cached_permissions() {
            Some(stat) => Ok(self.volume.attributes(&stat)),
            None => self.attributes(task),
        }
    }

    fn change(&self, task: &CurrentTask, _this: &Arc<Inode>, change: &Change) -> Result<()> {
        let time = |time| if change.is_touch { Time::Now } else { Time::At(time) };
        let new = gofer::Attributes {
            mode: change.mode.map(|mode| mode.bits()),
            uid: change.uid.map(|uid| self.volume.host_uid(uid)),
            gid: change.gid.map(|gid| self.volume.host_gid(gid)),
            size: None,
            atime: change.accessed.map(time),
            mtime: change.modified.map(time),
        };
        if self.change_new_file(task, new) { Ok(()) } else { self.set_attributes(new) }
    }

    fn sure_changes(&self, _: &CurrentTask) -> Option<(Attributes, Mode)> {
        let file = self.volume.attributes(&self.status_if_new()?);
        Some((file, file.mode | Mode::new(0o666)))
    }

    /// The host clears set-id bits on a write, but not when the gofer truncates for a container.
    fn may_be_privileged(&self) -> bool {
        self.volume.file_owner == FileOwner::Container
            && Mode::new(self.state.lock().last.stat.mode).intersects(Mode::SET_UID | Mode::SET_GID)
    }

    /// A walk refreshes once, and from another container's file a symlink may lead to the task's own.
    fn refresh(&self, task: &CurrentTask) {
        self.host().refresh();
        if !Arc::ptr_eq(&self.volume.host, task.host()) {
            task.host().refresh();
        }
    }

    fn usage(&self, _: &CurrentTask) -> Result<StatFs> {
        let usage = self.request(&mut self.state.lock(), |at, _| self.gofer().stat_fs(at))?;
        Ok(StatFs {
            magic: usage.magic,
            block_size: usage.block_size,
            blocks: usage.blocks,
            free_blocks: usage.blocks_free,
            available_blocks: usage.blocks_available,
            files: usage.files,
            free_files: usage.files_free,
            ..StatFs::default()
        })
    }

    fn open(&self, _: &CurrentTask, this: &Arc<Inode>, flags: OpenFlags) -> Opened {
        let truncate = flags.contains(OpenFlags::TRUNC);
        let _own = truncate.then(|| self.own_edit(&[]));
        let mut state = self.state.lock();
        let first_writer = state.first_writer.take();
        if !flags.can_write() {
            drop(state);
            if truncate {
                self.resize_by_name(0)?;
            }
            return Ok(Box::new(OpenFile::reading(self.reader()?)));
        }
        let writer = first_writer.map_or_else(|| self.open_writer(&mut state, flags), Ok)?;
        state.add_writer(&writer);
        Ok(Box::new(OpenFile::writing(writer, this)))
    }

    fn truncate(&self, _: &CurrentTask, _this: &Arc<Inode>, size: u64) -> Result<()> {
        let _own = self.own_edit(&[]);
        let writer = self.state.lock().writer();
        match writer {
            Some(writer) => host_io::truncate(&writer.file, size),
            None => self.resize_by_name(size),
        }
    }

    fn is_on_host(&self) -> bool {
        true
    }

    fn shares_locks(&self) -> bool {
        self.volume.shares_locks
    }

    fn open_to_lock(&self, for_writing: bool) -> Result<Option<Box<dyn ExternalLocks>>> {
        if !self.shares_locks() {
            return Ok(None);
        }
        let open = |at: &Handle, name: &[u8]| self.gofer().open_to_lock(at, name, for_writing);
        match self.request(&mut self.state.lock(), open) {
            // No host process can reach a file that has no name, or the sandbox's FIFOs.
            Err(Errno::ESTALE | Errno::ENOENT | Errno::ENOTDIR | Errno::EOPNOTSUPP) => Ok(None),
            opened => {
                Ok(Some(Box::new(HostLocks { gofer: self.gofer().clone(), handle: opened? })))
            }
        }
    }

    fn sync(&self) -> Result<()> {
        self.gofer().sync(self.directory()?.handle())
    }

    fn sync_all(&self, _: &CurrentTask) -> Result<()> {
        self.request(&mut self.state.lock(), |at, _| self.gofer().sync_all(at))
    }

    fn relay_host_edits(&self, _task: &CurrentTask, dentry: &Arc<Dentry>) {
        self.directory().iter().for_each(|it| it.relay_to(&self.volume.host, dentry));
    }

    fn xattr(&self, _: &CurrentTask, name: &[u8]) -> Result<Vec<u8>> {
        if !gofer::is_xattr_shown(name) {
            return Err(Errno::EOPNOTSUPP);
        }
        let mut state = self.state.lock();
        let changed = state.last.stat.ctime;
        let cached = state.capabilities.as_ref().filter(|it| name == CAPABILITY && it.0 == changed);
        if let Some((_, known)) = cached {
            return known.clone();
        }
        let value = self.request(&mut state, |at, file| self.gofer().xattr(at, file, name));
        if name == CAPABILITY {
            state.capabilities = Some((changed, value.clone()));
        }
        value.map_err(gone)
    }

    fn xattr_names(&self, _: &CurrentTask) -> Result<Vec<Name>> {
        let names =
            self.request(&mut self.state.lock(), |at, file| self.gofer().xattr_names(at, file));
        Ok(names.map_err(gone)?.into_iter().map(Name::from).collect())
    }

    fn set_xattr(&self, _: &CurrentTask, _: &Arc<Inode>, new: XattrChange) -> Result<()> {
        let XattrChange { name, value, flags } = new;
        if !gofer::is_xattr_shown(name) {
            return Err(Errno::EOPNOTSUPP);
        }
        let _own = self.own_edit(&[]);
        let mut state = self.state.lock();
        let set =
            |at: &Handle, file: &[u8]| self.gofer().set_xattr(at, file, name, value, flags.bits());
        self.request(&mut state, set).map_err(gone)?;
        self.changed(&mut state);
        Ok(())
    }

    fn read_link(&self, _: &CurrentTask) -> Result<Link> {
        let mut state = self.state.lock();
        // The host may have given this inode number to a new symlink. One that is gone keeps its
        // last target.
        let _ = self.alias(&mut state);
        state.last.target.clone().map(Link::Path).ok_or(Errno::EINVAL)
    }

    fn names_version(&self, _: &CurrentTask) -> Option<u64> {
        Some(self.directory().ok()?.version(self.host()))
    }

    fn reports_changes(&self) -> bool {
        self.directory().is_ok_and(|it| it.is_watched())
    }

    fn look_ahead(&self, _: &CurrentTask, names: &[&[u8]], kept: &mut Vec<Arc<Inode>>) {
        let _ = self.walk_ahead(names, kept);
    }

    fn lookup(&self, task: &CurrentTask, _this: &Arc<Inode>, name: &[u8]) -> Result<Arc<Inode>> {
        let (file, handle) = self.directory()?.look_up(task, &self.volume, name)?;
        self.child(name, file, handle)
    }

    fn list(&self, task: &CurrentTask) -> Result<Vec<DirEntry>> {
        self.directory()?.list(task, &self.volume)
    }

    fn create(
        &self,
        task: &CurrentTask,
        _: &Arc<Inode>,
        name: &[u8],
        new: &NewFile,
    ) -> Result<Arc<Inode>> {
        self.check_new_file(task)?;
        let _own = self.own_edit(&[name]);
        let made = self.make(name, new)?;
        if matches!(new.kind, FileType::Fifo | FileType::Socket) {
            SharedFile::of(task, &made).inspect(SharedFile::forget);
        }
        Self::chown_to_creator(made, new)
    }

    fn tmpfile(&self, task: &CurrentTask, _: &Inode, new: &NewFile) -> Result<Arc<Inode>> {
        self.check_new_file(task)?;
        Self::chown_to_creator(self.make_unnamed(new)?, new)
    }

    fn link(&self, task: &CurrentTask, NamedFile { name, file, .. }: NamedFile) -> Result<()> {
        self.check_new_file(task)?;
        let (directory, file) = (self.directory()?, Self::of(file)?);
        let _own = (self.own_edit(&[name]), file.own_edit(&[]));
        let mut state = file.state.lock();
        if state.stays_unnamed {
            return Err(Errno::ENOENT);
        }
        let link = |at: &Handle, old: &[u8]| self.gofer().link(at, old, directory.handle(), name);
        file.request(&mut state, link).map_err(gone)?;
        directory.name_changed(name);
        state.add_alias(directory, name);
        file.changed(&mut state);
        Ok(())
    }

    fn remove(&self, _: &CurrentTask, NamedFile { name, file, .. }: NamedFile) -> Result<()> {
        let directory = self.directory()?;
        let _own = self.own_edit(&[name]);
        let remove = if file.is_directory() { Client::remove_directory } else { Client::unlink };
        directory.edit(self.host(), name, |at| Ok((None, remove(self.gofer(), at, name)?)))?;
        Self::of(file)?.unlinked(directory, name);
        Ok(())
    }

    fn rename(&self, _: &CurrentTask, rename: &Rename) -> Result<()> {
        let moved = Self::of(rename.moved)?;
        let old = (self.directory()?, rename.old_name);
        let new = (Self::of(rename.to)?.directory()?, rename.new_name);
        if rename.whiteout.is_some() {
            return Err(Errno::EINVAL);
        }
        let _own = (self.own_edit(&[old.1]), Self::of(rename.to)?.own_edit(&[new.1]));
        let how = if rename.exchange { gofer::Rename::Exchange } else { gofer::Rename::Replace };
        // Nobody may look for the file by its old name between the rename and the record of it.
        let mut state = moved.state.lock();
        self.gofer().rename(old.0.handle(), old.1, new.0.handle(), new.1, how)?;
        old.0.name_changed(old.1);
        new.0.name_changed(new.1);
        state.remove_alias(old.0, old.1);
        state.add_alias(new.0, new.1);
        drop(state);
        match rename.replaced {
            Some(other) if rename.exchange => Self::of(other)?.moved(new, old),
            Some(other) => Self::of(other)?.unlinked(new.0, new.1),
            None => {}
        }
        Ok(())
    }
}
