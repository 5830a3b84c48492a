//! Inodes of host files.
//!
//! The gofer has handles for directories only, so any other file is reached by one of its names.
//! Whether that name still stands for it is checked at each use.
//!
//! A container's root is usually an overlay, where a change through one of a file's hard links gives
//! that name a copy of its own. So there each link gets an inode, which follows its name.

mod create;
mod look_ahead;
mod new_file;
mod ops;
mod persist;
mod reader;

use std::sync::{Arc, Weak};

use ravelin_abi::time::Timespec;
use ravelin_abi::{Errno, Result};
use ravelin_gofer::{self as gofer, Access, Client, Entry, FileOwner, Handle, Opened, Stat};
use ravelin_platform::HostFile;

use self::new_file::Birth;
pub(crate) use self::persist::KnownDirectories;
use self::persist::Replica;
use super::directory::Found;
use super::file::Writer;
use super::relay::OwnEdit;
use super::{Directory, Host, Key, Volume, kind};
use crate::fs::host_io;
use crate::sync::{Mutex, rank};
use crate::vfs::{Attributes, Inode, Name};

pub struct Node {
    pub(super) volume: Arc<Volume>,
    identity: (u64, u64),
    locator: Locator,
    state: Mutex<State, { rank::HOST_INODE }>,
}

/// How requests to the gofer identify the file.
enum Locator {
    Directory(Arc<Directory>),
    /// A file that is granted on its own.
    Handle(Handle),
    ByName,
    /// One hard link on an overlay.
    Link,
    /// A restored directory that the host does not have.
    Gone,
}

struct State {
    /// Where the file has been seen. Some of these may stand for other files by now.
    aliases: Vec<Alias>,
    /// As last seen, which is all there is once the file has no name.
    last: Found,
    /// The read-only descriptor that all readers share.
    reader: Weak<HostFile>,
    /// The time of the file's last change when that was opened.
    reader_since: Timespec,
    writers: Vec<Weak<Writer>>,
    /// The descriptor that made the file, on its way to `open`. Its mode may allow no other.
    first_writer: Option<Arc<Writer>>,
    birth: Option<Birth>,
    /// The data of a restored file that had no name on the host.
    replica: Option<Replica>,
    /// How a restored file was when it was saved.
    saved: Option<Box<Stat>>,
    /// Whether the file was made with `O_TMPFILE | O_EXCL`.
    stays_unnamed: bool,
    /// The cached `security.capability`, which every `execve` reads, and the ctime when it was fetched.
    capabilities: Option<(Timespec, Result<Vec<u8>>)>,
}

#[derive(Clone)]
struct Alias(Arc<Directory>, Name);

impl Alias {
    fn is(&self, directory: &Arc<Directory>, name: &[u8]) -> bool {
        Arc::ptr_eq(&self.0, directory) && *self.1 == *name
    }
}

impl State {
    fn writer(&self) -> Option<Arc<Writer>> {
        self.writers.iter().find_map(Weak::upgrade)
    }

    fn add_alias(&mut self, directory: &Arc<Directory>, name: &[u8]) {
        if !self.aliases.iter().any(|alias| alias.is(directory, name)) {
            self.aliases.push(Alias(directory.clone(), name.into()));
            // No watch reports a new link to the folders of the file's other names.
            if self.aliases.len() > 1 {
                self.attributes_changed();
            }
        }
    }

    fn remove_alias(&mut self, directory: &Arc<Directory>, name: &[u8]) {
        self.aliases.retain(|alias| !alias.is(directory, name));
    }

    /// The status that a descriptor of this file gives. The Sentry's user namespace hides owners
    /// from it and `fstat` has no birth time, so those are the last that the gofer reported.
    fn stat_of(&self, file: &HostFile) -> Result<Stat> {
        let (now, last) = (host_io::stat(file)?, self.last.stat);
        Ok(match self.replica {
            Some(_) => Stat { size: now.size, blocks: now.blocks, ..last },
            None => Stat { uid: last.uid, gid: last.gid, btime: last.btime, ..now },
        })
    }

    fn add_writer(&mut self, writer: &Arc<Writer>) {
        self.writers.retain(|it| it.strong_count() > 0 && it.as_ptr() != Arc::as_ptr(writer));
        self.writers.push(Arc::downgrade(writer));
    }

    /// Records that this file's names may stand for another by now.
    fn replaced(&self) {
        self.aliases.iter().for_each(|Alias(directory, name)| directory.replaced(name));
    }

    fn attributes_changed(&mut self) {
        self.capabilities = None;
        self.aliases.iter().for_each(|Alias(directory, name)| directory.attributes_changed(name));
    }
}

impl Node {
    pub(super) fn root(volume: &Arc<Volume>, entry: Entry) -> Result<Arc<Inode>> {
        let root = Self::of_root(volume, entry)?.into_inode();
        volume.root.get_or_init(|| Arc::downgrade(&root));
        Ok(root)
    }

    fn of_root(volume: &Arc<Volume>, entry: Entry) -> Result<Self> {
        let handle = entry.handle.ok_or(Errno::EIO)?;
        let locator = match entry.stat.is_directory() {
            true => Locator::Directory(Directory::new(handle, entry.stat, 0)),
            false => Locator::Handle(handle),
        };
        Ok(Self::new(volume, Found { stat: entry.stat, target: None }, locator))
    }

    fn into_inode(mut self) -> Arc<Inode> {
        let (volume, stat) = (self.volume.clone(), self.state.get_mut().last.stat);
        Inode::new(&volume.fs, volume.number(&stat), kind(&stat), self)
    }

    fn new(volume: &Arc<Volume>, last: Found, locator: Locator) -> Self {
        let stat = last.stat;
        let (aliases, reader, reader_since, writers) = Default::default();
        let state = Mutex::new(State {
            aliases,
            last,
            reader,
            reader_since,
            writers,
            first_writer: None,
            birth: None,
            replica: None,
            saved: None,
            stays_unnamed: false,
            capabilities: None,
        });
        Self { volume: volume.clone(), identity: stat.identity(), locator, state }
    }

    pub(super) fn of(inode: &Inode) -> Result<&Self> {
        inode.downcast().ok_or(Errno::EXDEV)
    }

    /// The host's device and inode numbers.
    pub(crate) fn identity(&self) -> (u64, u64) {
        self.identity
    }

    pub(crate) fn birth_time(&self) -> Option<(i64, u32)> {
        self.state.lock().last.stat.btime
    }

    pub(crate) fn host(&self) -> &Host {
        &self.volume.host
    }

    fn gofer(&self) -> &Client {
        self.host().gofer()
    }

    fn directory(&self) -> Result<&Arc<Directory>> {
        match &self.locator {
            Locator::Directory(directory) => Ok(directory),
            Locator::Gone => Err(Errno::ENOENT),
            _ => Err(Errno::ENOTDIR),
        }
    }

    /// The inode of the entry `name` of this directory. A new directory takes `handle`.
    fn child(&self, name: &[u8], file: Found, handle: Option<Handle>) -> Result<Arc<Inode>> {
        let stat = file.stat;
        self.child_with(name, file, || match handle {
            Some(handle) => Ok((stat, Directory::new(handle, stat, self.host().epoch()))),
            None => self.host().enter(&self.volume, self.directory()?, name),
        })
    }

    /// As [`Self::child`]. `enter` gives the status and the cache of a new directory.
    fn child_with(
        &self,
        name: &[u8],
        file: Found,
        enter: impl FnOnce() -> Result<(Stat, Arc<Directory>)>,
    ) -> Result<Arc<Inode>> {
        let (parent, stat) = (self.directory()?, file.stat);
        // If two walks each made an inode, the later would replace the one that the earlier is in.
        let _discovering = stat.is_directory().then(|| self.volume.discovering.lock());
        let inode = if stat.is_directory() {
            let known = self.volume.inodes.lock().get(&Key::of(&stat));
            // A directory has one name, so a directory that the host has moved gets a new inode.
            let is_here =
                |node: &Self| node.state.lock().aliases.iter().any(|it| it.is(parent, name));
            match known.filter(|it| it.is_directory() && it.downcast().is_some_and(is_here)) {
                Some(known) => return Ok(known),
                None => self.directory_inode(enter()?),
            }
        } else {
            self.file_inode(name, &file)?
        };
        let mut state = Self::of(&inode)?.state.lock();
        state.last = file;
        state.add_alias(parent, name);
        drop(state);
        Ok(inode)
    }

    fn file_inode(&self, name: &[u8], file: &Found) -> Result<Arc<Inode>> {
        let may_part = self.volume.file_owner == FileOwner::Container
            && file.stat.is_regular()
            && file.stat.nlink > 1
            && self.directory()?.is_on_overlay(self.host());
        let mut inodes = self.volume.inodes.lock();
        let find = |key: &Key| inodes.get(key).filter(|it| it.kind() == kind(&file.stat));
        let whole = Key::of(&file.stat);
        let link = may_part.then(|| Key { link: Some((self.identity, name.into())), ..whole });
        // Links that have been made since the file was first seen are to a copy, and stay together.
        if let Some(known) = link.as_ref().and_then(find).or_else(|| find(&whole)) {
            return Ok(known);
        }
        let locator = if may_part { Locator::Link } else { Locator::ByName };
        let inode = Self::new(&self.volume, file.clone(), locator).into_inode();
        inodes.insert(link.unwrap_or(whole), &inode);
        Ok(inode)
    }

    fn is_link(&self) -> bool {
        matches!(self.locator, Locator::Link)
    }

    fn directory_inode(&self, (stat, directory): (Stat, Arc<Directory>)) -> Arc<Inode> {
        let file = Found { stat, target: None };
        let inode = Self::new(&self.volume, file, Locator::Directory(directory)).into_inode();
        self.volume.inodes.lock().insert(Key::of(&stat), &inode);
        inode
    }

    /// Marks a change that the guest makes to this file, or to these entries of this directory.
    pub(super) fn own_edit(&self, entries: &[&[u8]]) -> OwnEdit<'_> {
        self.volume.host.own_edit(|| {
            let (aliases, entries) = match entries {
                [] => (self.state.lock().aliases.clone(), &[&b""[..]][..]),
                _ => (Vec::new(), entries),
            };
            let inside = |&name: &&[u8]| Some((self.directory().ok()?.clone(), name.into()));
            let outside = aliases.into_iter().map(|Alias(directory, name)| (directory, name));
            outside.chain(entries.iter().filter_map(inside)).collect()
        })
    }

    /// A name that still stands for this file. Brings `state.last` up to date.
    fn alias(&self, state: &mut State) -> Result<Alias> {
        let (alias, file) = self.alias_by(state, Directory::stat_entry)?;
        state.last = file;
        Ok(alias)
    }

    /// A name that still stands for this file, and what `look_up` has told of it.
    fn alias_by(
        &self,
        state: &mut State,
        look_up: impl Fn(&Arc<Directory>, &Host, &[u8]) -> Result<Found>,
    ) -> Result<(Alias, Found)> {
        while let Some(alias) = state.aliases.last() {
            match look_up(&alias.0, self.host(), &alias.1) {
                Ok(file) if file.stat.identity() == self.identity || self.is_link() => {
                    return Ok((alias.clone(), file));
                }
                Ok(_) | Err(Errno::ENOENT) => _ = state.aliases.pop(),
                Err(error) => return Err(error),
            }
        }
        Err(Errno::ESTALE)
    }

    /// Makes a request about this file, with a handle and a name that lead to it.
    fn request<T>(
        &self,
        state: &mut State,
        request: impl FnOnce(&Handle, &[u8]) -> Result<T>,
    ) -> Result<T> {
        match &self.locator {
            Locator::Directory(directory) => request(directory.handle(), b""),
            Locator::Handle(handle) => request(handle, b""),
            _ if let Some(writer) = state.writer()
                && let Some(handle) = &writer.handle =>
            {
                request(handle, b"")
            }
            _ => {
                // Which file has the name is known even when its attributes are out of date.
                let (alias, _) =
                    self.alias_by(state, |it, host, name| Ok(it.find(host, name)?.0))?;
                request(alias.0.handle(), &alias.1)
            }
        }
    }

    /// A status whose mode and owners are current, if one is cached.
    fn cached_permissions(&self) -> Option<Stat> {
        match &self.locator {
            Locator::Directory(directory) => directory.permissions(self.host()),
            Locator::ByName => {
                let state = self.state.lock();
                if let Some(stat) = self.deferred_permissions(&state) {
                    return Some(stat);
                }
                let Alias(directory, name) = state.aliases.last()?;
                let is_own = |it: &Stat| it.identity() == self.identity && state.writer().is_none();
                directory.permissions_of(self.host(), name).filter(is_own)
            }
            Locator::Handle(_) | Locator::Link | Locator::Gone => None,
        }
    }

    fn stat(&self) -> Result<Stat> {
        match &self.locator {
            Locator::Directory(directory) => return directory.stat(self.host()),
            Locator::Handle(handle) => return self.gofer().stat(handle, b""),
            Locator::ByName | Locator::Link | Locator::Gone => {}
        }
        let mut state = self.state.lock();
        self.finish_deferred_changes(&mut state);
        if let Some(writer) = state.writer() {
            return state.stat_of(&writer.file);
        }
        if let Some(stat) = self.stat_by_reader(&state) {
            return Ok(stat);
        }
        match (self.alias(&mut state), state.reader.upgrade()) {
            (Err(Errno::ESTALE), Some(reader)) => state.stat_of(&reader),
            (Err(Errno::ESTALE), None) => Ok(Stat { nlink: 0, ..state.last.stat }),
            (found, _) => found.map(|_| state.last.stat),
        }
    }

    /// No watch reports a change through another hard link. The open descriptor shows it, faster than
    /// the gofer, but hides the owners. So this returns a status only if nothing has changed.
    fn stat_by_reader(&self, state: &State) -> Option<Stat> {
        let last = &state.last.stat;
        if last.nlink <= 1 || self.volume.file_owner == FileOwner::Container {
            return None;
        }
        let stat = state.stat_of(&*state.reader.upgrade()?).ok()?;
        (Stat { atime: last.atime, ..stat } == *last).then_some(stat)
    }

    fn open_on_host(&self, state: &mut State, access: Access, truncate: bool) -> Result<Opened> {
        let ask = |at: &Handle, name: &[u8]| match access {
            Access::Read if !truncate => self.gofer().open_to_read(at, name),
            _ => self.gofer().open(at, name, access, truncate),
        };
        let mut open = || self.request(state, ask);
        let opened = match open() {
            Err(Errno::ENFILE) => {
                self.host().release_all();
                open()
            }
            opened => opened,
        };
        // The gofer returns `ESTALE` when it has put a copy in the file's place.
        if matches!(opened, Err(Errno::ESTALE)) {
            state.replaced();
        }
        let opened = opened?;
        if opened.stat.identity() != self.identity {
            state.replaced();
            if !self.is_link() || access != Access::Read {
                return Err(Errno::ESTALE);
            }
        }
        state.last.stat = opened.stat;
        Ok(opened)
    }

    /// This file's attributes, from a descriptor of it.
    pub fn attributes_of(&self, file: &HostFile) -> Result<Attributes> {
        let mut state = self.state.lock();
        self.finish_deferred_changes(&mut state);
        Ok(self.volume.attributes(&state.stat_of(file)?))
    }

    fn set_attributes(&self, new: gofer::Attributes) -> Result<()> {
        let _own = self.own_edit(&[]);
        let mut state = self.state.lock();
        let stat = self.request(&mut state, |at, name| self.gofer().set_attributes(at, name, new));
        state.last.stat = stat.map_err(gone)?;
        self.changed(&mut state);
        self.directory().iter().for_each(|directory| directory.attributes_changed(b""));
        Ok(())
    }

    /// Makes the next status come from the host, with the links that no watch has reported.
    pub(in crate::fs) fn forget_attributes(&self) {
        self.state.lock().attributes_changed();
    }

    /// Records a change of this file's attributes.
    fn changed(&self, state: &mut State) {
        state.attributes_changed();
        if self.is_link() {
            state.replaced();
        }
    }

    /// Records that this file has lost a name.
    fn unlinked(&self, directory: &Arc<Directory>, name: &[u8]) {
        let mut state = self.state.lock();
        state.remove_alias(directory, name);
        state.attributes_changed();
        self.directory().iter().for_each(|directory| directory.attributes_changed(b""));
        // A cached descriptor would keep the host from freeing the file's space.
        if let Some(reader) = state.reader.upgrade() {
            self.host().release(|file| Arc::ptr_eq(file, &reader));
        }
    }

    fn moved(&self, from: (&Arc<Directory>, &[u8]), to: (&Arc<Directory>, &[u8])) {
        let mut state = self.state.lock();
        state.remove_alias(from.0, from.1);
        state.add_alias(to.0, to.1);
    }
}

/// To a call by path, a file that lost its name since the walk was simply not there.
fn gone(error: Errno) -> Errno {
    if error == Errno::ESTALE { Errno::ENOENT } else { error }
}
