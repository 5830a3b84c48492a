//! From a handle and a name to a host file that the policy shows.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustix::fs::{Mode, OFlags, PROC_SUPER_MAGIC};
use rustix::io::{Errno, Result};

use super::Server;
use crate::protocol::{At, Id};
use crate::{Grant, Rights, Stat};

/// Names a file without opening it, and a symlink without following it.
pub const LOCATE: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

const NAME_MAX: usize = 255;

pub struct Root {
    pub path: PathBuf,
    rights: Rights,
    fd: Result<Rc<OwnedFd>>,
}

/// Where a file is, and what may be done there.
#[derive(Clone)]
pub struct Place {
    pub grant: usize,
    pub path: PathBuf,
    pub rights: Rights,
    /// A directory that shows as empty.
    pub opaque: bool,
}

/// A file that the policy shows.
pub struct Located {
    pub place: Place,
    pub stat: Stat,
    pub fd: Rc<OwnedFd>,
}

impl Root {
    pub fn open(Grant { path, rights }: &Grant) -> Self {
        let fd = rustix::fs::open(path, LOCATE, Mode::empty()).map(Rc::new);
        Self { path: path.clone(), rights: *rights, fd }
    }
}

impl Place {
    /// The path of an entry. Only a single, ordinary component is a name.
    pub fn join(&self, name: &[u8]) -> Result<PathBuf> {
        if matches!(name, b"" | b"." | b"..") || name.iter().any(|byte| b"/\0".contains(byte)) {
            return Err(Errno::INVAL);
        }
        if name.len() > NAME_MAX {
            return Err(Errno::NAMETOOLONG);
        }
        Ok(self.path.join(OsStr::from_bytes(name)))
    }

    pub fn check_writable(&self) -> Result<()> {
        if self.rights == Rights::Write { Ok(()) } else { Err(Errno::ROFS) }
    }
}

impl Server {
    pub(super) fn root(&self, grant: usize) -> Result<Located> {
        let Root { path, rights, fd } = self.roots.get(grant).ok_or(Errno::BADF)?;
        let place = Place { grant, path: path.clone(), rights: *rights, opaque: false };
        self.admit(place, fd.clone()?, None)
    }

    /// The file that `at` names, with its present attributes.
    pub(super) fn locate(&mut self, at: At) -> Result<Located> {
        let mut own = self.held(at.handle)?;
        if !at.name.is_empty() {
            return self.child(&own, at.name);
        }
        own.stat = rustix::fs::fstat(&own.fd)?.into();
        self.check_shown(&own.place.path, own.place.rights, &own.stat)?;
        Ok(own)
    }

    /// The file of a handle. Of its attributes, only the identity and the type are current.
    pub(super) fn held(&mut self, id: Id) -> Result<Located> {
        let node = self.handles.get(id)?;
        if let Some(fd) = node.fd.clone() {
            return Ok(Located { place: node.place.clone(), stat: node.stat, fd });
        }
        let root = self.root(node.place.grant)?;
        let below = node.place.path.strip_prefix(&root.place.path).map_err(|_| Errno::NOENT)?;
        let found = below.iter().try_fold(root, |at, name| self.child(&at, name.as_bytes()))?;
        if found.stat.identity() != node.stat.identity() || !found.stat.is_directory() {
            return Err(Errno::NOENT);
        }
        self.handles.keep(id, Rc::clone(&found.fd));
        Ok(found)
    }

    pub(super) fn child(&self, directory: &Located, name: &[u8]) -> Result<Located> {
        let Place { grant, rights, opaque, .. } = directory.place;
        let path = directory.place.join(name)?;
        if opaque {
            return Err(Errno::NOENT);
        }
        let fd = rustix::fs::openat(&directory.fd, name, LOCATE, Mode::empty())?;
        self.admit(Place { grant, path, rights, opaque }, Rc::new(fd), Some(directory.stat.dev))
    }

    /// Applies the policy to a file that was reached from a directory on `parent_device`.
    fn admit(
        &self,
        mut place: Place,
        fd: Rc<OwnedFd>,
        parent_device: Option<u64>,
    ) -> Result<Located> {
        let stat = Stat::from(rustix::fs::fstat(&fd)?);
        self.check_shown(&place.path, place.rights, &stat)?;
        if place.rights == Rights::Write && self.guards.freezes(&place.path, Some(&stat)) {
            place.rights = Rights::Read;
        }
        // The host's /proc holds the memory of its processes, the gofer's own among them.
        if parent_device != Some(stat.dev) && rustix::fs::fstatfs(&fd)?.f_type == PROC_SUPER_MAGIC {
            if !stat.is_directory() {
                return Err(Errno::NOENT);
            }
            (place.opaque, place.rights) = (true, Rights::Read);
        }
        Ok(Located { place, stat, fd })
    }

    pub(super) fn check_shown(&self, path: &Path, rights: Rights, stat: &Stat) -> Result<()> {
        let needed = if stat.is_directory() { Mode::XOTH } else { Mode::ROTH };
        let private = rights == Rights::Public && stat.mode & needed.bits() == 0;
        if private || self.guards.hides(path, Some(stat)) { Err(Errno::NOENT) } else { Ok(()) }
    }
}
