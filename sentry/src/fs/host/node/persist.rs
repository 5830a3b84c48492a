//! A host file is saved as the way to it: its grant, and the names that lead from there.
//!
//! A restore follows that way in the grant that the restoring side has made under the same name. A file
//! that is not there counts as unlinked. The data of one that was unlinked already is saved with it.

use std::sync::{Arc, Weak};

use foldhash::{HashMap, HashSet};
use ravelin_abi::fs::OpenFlags;
use ravelin_abi::{Errno, Gid, Uid};
use ravelin_gofer::{Attributes, FileOwner, Stat};
use ravelin_platform::HostFile;

use super::super::directory::{Directory, Found};
use super::super::file::Writer;
use super::super::{Key, Volume, kind};
use super::{Alias, Locator, Node};
use crate::fs::host_io;
use crate::limits::Scratch;
use crate::snapshot::{Error, Loader, Persist, Result, Saver};
use crate::vfs::{Inode, Name};

#[derive(Persist)]
enum Way {
    Root,
    Entry {
        parent: Arc<Inode>,
        name: Name,
        is_link: bool,
    },
    /// The file has no name. If it `has_data`, that follows.
    Lost {
        has_data: bool,
    },
}

/// A nameless host file that stands for a saved one.
pub(super) struct Replica {
    pub read_write: Arc<HostFile>,
    pub read_only: Arc<HostFile>,
    _scratch: Arc<Scratch>,
}

/// The inode of each [`Directory`], by address, for the volumes that the saver has met.
#[derive(Default)]
pub(crate) struct KnownDirectories {
    volumes: HashSet<usize>,
    inodes: HashMap<usize, Weak<Inode>>,
}

impl KnownDirectories {
    fn inode_of(&mut self, volume: &Arc<Volume>, directory: &Arc<Directory>) -> Option<Arc<Inode>> {
        if self.volumes.insert(Arc::as_ptr(volume).addr()) {
            let all =
                Vec::from_iter(volume.inodes.lock().values().chain(volume.root.get()).cloned());
            self.inodes.extend(all.into_iter().filter_map(|weak| {
                let address =
                    Arc::as_ptr(Node::of(&*weak.upgrade()?).ok()?.directory().ok()?).addr();
                Some((address, weak))
            }));
        }
        self.inodes.get(&Arc::as_ptr(directory).addr())?.upgrade()
    }
}

impl Persist for Volume {
    fn save(&self, to: &mut Saver) -> Result<()> {
        let Self {
            grant,
            fs,
            file_owner,
            owner,
            shares_locks,
            // These come from the restoring host, or are caches.
            host: _,
            host_owner: _,
            root_device: _,
            other_devices: _,
            root: _,
            inodes: _,
            discovering: _,
        } = self;
        let name = to.options.grants.get(*grant as usize).ok_or(Errno::ENOENT)?.clone();
        to.put(&(name, fs.clone(), *owner, [*file_owner == FileOwner::Container, *shares_locks]))
    }

    fn load(from: &mut Loader) -> Result<Self> {
        let (name, fs, owner, [is_containers, shares_locks]): (String, _, (Uid, Gid), [bool; 2]) =
            from.take()?;
        let Some(&(_, grant)) = from.grants.iter().find(|it| it.0 == name) else {
            return Err(Error::refused(format_args!(
                "it had {name}, and this sandbox is not given that"
            )));
        };
        let file_owner = if is_containers { FileOwner::Container } else { FileOwner::Caller };
        let attached = Self::attach(&from.blank.host, grant, fs, (file_owner, owner), shares_locks);
        Ok(attached.map_err(|errno| Error::refused(format_args!("cannot show {name}: {errno}")))?.0)
    }
}

impl Persist for Stat {
    fn save(&self, to: &mut Saver) -> Result<()> {
        let Self {
            dev: _,
            ino,
            nlink: _,
            blocks: _,
            mode,
            uid,
            gid,
            rdev,
            size,
            atime,
            mtime,
            ctime,
            btime,
        } = *self;
        to.put(&([mode, uid, gid], [ino, rdev, size], [atime, mtime, ctime], btime))
    }

    fn load(from: &mut Loader) -> Result<Self> {
        let ([mode, uid, gid], [ino, rdev, size], [atime, mtime, ctime], btime) = from.take()?;
        Ok(Self { ino, mode, uid, gid, rdev, size, atime, mtime, ctime, btime, ..Self::default() })
    }
}

impl Persist for Node {
    fn save(&self, to: &mut Saver) -> Result<()> {
        let way = self.way(to)?;
        let data =
            matches!(way, Way::Lost { has_data: true }).then(|| self.reader()).transpose()?;
        let state = self.state.lock();
        let stat = match (data.clone().or_else(|| state.reader.upgrade()), state.writer()) {
            (Some(reader), _) => state.stat_of(&reader)?,
            (_, Some(writer)) => state.stat_of(&writer.file)?,
            _ => state.last.stat,
        };
        to.put(&(self.volume.clone(), stat, state.last.target.clone(), way))?;
        data.map_or(Ok(()), |file| to.put_contents(&file))
    }

    fn load(from: &mut Loader) -> Result<Self> {
        let (volume, stat, target, way): (Arc<Volume>, Stat, _, _) = from.take()?;
        let found = match &way {
            Way::Root => Self::of_root(&volume, volume.host.gofer().attach(volume.grant)?),
            Way::Entry { parent, name, is_link } => Self::of(parent)?.find_again(name, *is_link),
            Way::Lost { .. } => Err(Errno::ENOENT),
        };
        match found {
            Ok(node) if kind(&node.state.lock().last.stat) == kind(&stat) => {
                node.state.lock().saved = Some(stat.into());
                return Ok(node);
            }
            Ok(_) | Err(Errno::ENOENT | Errno::ENOTDIR | Errno::EACCES) => {}
            Err(errno) => return Err(errno.into()),
        }
        let locator = if stat.is_directory() { Locator::Gone } else { Locator::ByName };
        // The host may have given the number to another file.
        let mut node = Self::new(&volume, Found { stat: Stat { ino: 0, ..stat }, target }, locator);
        if let Way::Lost { has_data: true } = way {
            let (replica, state) = (Replica::load(from, stat.size)?, node.state.get_mut());
            (state.reader, state.replica) = (Arc::downgrade(&replica.read_only), Some(replica));
        }
        Ok(node)
    }
}

impl Replica {
    fn load(from: &mut Loader, size: u64) -> Result<Self> {
        let (gofer, limits) = (from.blank.gofer(), from.blank.limits());
        let on_disk = gofer.spill().map(|files| (files, false));
        let (files, is_in_memory) =
            on_disk.or_else(|_| gofer.memory(b"unlinked").map(|files| (files, true)))?;
        let [read_write, read_only] =
            [files.read_write, files.read_only].map(|it| Arc::new(HostFile::new(it)));
        let _scratch = limits.hold(&read_write, is_in_memory)?;
        from.take_contents(&read_write)?;
        host_io::truncate(&read_write, size)?;
        Ok(Self { read_write, read_only, _scratch })
    }
}

impl Node {
    fn is(&self, inode: &Inode) -> bool {
        Self::of(inode).is_ok_and(|it| std::ptr::eq(it, self))
    }

    fn way(&self, to: &mut Saver) -> Result<Way> {
        if self.volume.root.get().and_then(Weak::upgrade).is_some_and(|root| self.is(&root)) {
            return Ok(Way::Root);
        }
        let mut state = self.state.lock();
        let alias = match self.alias_by(&mut state, |it, host, name| Ok(it.find(host, name)?.0)) {
            Err(Errno::ESTALE | Errno::EACCES) => None,
            found => Some(found?.0),
        };
        let has_data = state.reader.strong_count() > 0 || state.writer().is_some();
        drop(state);
        let entry = alias.and_then(|Alias(directory, name)| {
            let parent = to.directories.inode_of(&self.volume, &directory)?;
            Some(Way::Entry { parent, name, is_link: self.is_link() })
        });
        Ok(entry.unwrap_or(Way::Lost { has_data }))
    }

    /// The node for this directory's entry `name`.
    fn find_again(&self, name: &[u8], is_link: bool) -> Result<Self, Errno> {
        let (parent, host) = (self.directory()?, self.host());
        let (file, handle) = parent.find(host, name)?;
        let locator = match handle {
            _ if !file.stat.is_directory() => {
                if is_link {
                    Locator::Link
                } else {
                    Locator::ByName
                }
            }
            Some(handle) => Locator::Directory(Directory::new(handle, file.stat, host.epoch())),
            None => Locator::Directory(host.enter(&self.volume, parent, name)?.1),
        };
        let mut node = Self::new(&self.volume, file, locator);
        node.state.get_mut().add_alias(parent, name);
        Ok(node)
    }

    /// Has later lookups find `this`, a restored inode.
    pub(super) fn register(&self, this: &Arc<Inode>) {
        let alias = self.state.lock().aliases.last().cloned();
        match (&self.locator, alias) {
            (Locator::Directory(_) | Locator::Handle(_), None) => {
                _ = self.volume.root.set(Arc::downgrade(this))
            }
            (_, None) => {}
            (_, Some(Alias(parent, name))) => {
                let parent = self.is_link().then(|| parent.stat(self.host()).ok()).flatten();
                let link = parent.map(|it| (it.identity(), name));
                self.volume.inodes.lock().insert(Key { identity: self.identity, link }, this);
            }
        }
    }

    /// Fails if another file has taken the place of a restored one, unless that looks like its copy. A
    /// descriptor's offset means nothing in that file.
    pub(in crate::fs) fn check_unreplaced(&self) -> Result<(), Errno> {
        let state = self.state.lock();
        let Some(stat) = state.saved.as_deref() else { return Ok(()) };
        let now = state.last.stat;
        // The birth time tells the file from a later one with the same number.
        let is_younger = stat.btime.zip(now.btime).is_some_and(|(old, new)| old != new);
        let differs = (stat.size, stat.mtime) != (now.size, now.mtime);
        if differs && (stat.ino != now.ino || is_younger) { Err(Errno::ESTALE) } else { Ok(()) }
    }

    /// The guest had this file open for writing, which its mode need not have allowed any more.
    pub(in crate::fs::host) fn open_writer_again(
        &self,
        flags: OpenFlags,
    ) -> Result<Arc<Writer>, Errno> {
        let open = || self.open_writer(&mut self.state.lock(), flags);
        let set_mode =
            |mode| self.set_attributes(Attributes { mode: Some(mode), ..Attributes::default() });
        let opened = open();
        let (mode, saved) = {
            let state = self.state.lock();
            (state.last.stat.mode & 0o7777, state.saved.as_ref().map(|it| it.mode & 0o7777))
        };
        let writer = match opened {
            Err(Errno::EACCES) if saved == Some(mode) && set_mode(mode | 0o600).is_ok() => {
                let opened = open();
                set_mode(mode).and(opened)
            }
            opened => opened,
        }?;
        self.state.lock().add_writer(&writer);
        Ok(writer)
    }
}
