//! The path walk: path_resolution(7), with the limits of openat2(2).

use std::iter;
use std::sync::Arc;

use ravelin_abi::fs::{Access, AtFlags, FileType, MountFlags, ResolveFlags};
use ravelin_abi::{Errno, Fd, Result};

use super::{Dentry, Inode, Link, Location};
use crate::CurrentTask;
use crate::limits::ResourceKind;
use crate::task::Credentials;

/// How many symlinks one walk follows.
const MAX_LINKS: u32 = 40;
/// How many components a file system is told of at once.
const MAX_AHEAD: usize = 16;

/// A path, and the directory that it starts from if it is relative.
#[derive(Clone, Copy, Debug)]
pub struct Path<'a> {
    pub start: Fd,
    pub text: &'a [u8],
}

impl<'a> Path<'a> {
    /// Relative to the working directory.
    pub fn new(text: &'a [u8]) -> Self {
        Self::at(Fd::CWD, text)
    }

    pub fn at(start: Fd, text: &'a [u8]) -> Self {
        Self { start, text }
    }

    /// As [`resolve`], but with the permissions of `who`.
    pub fn resolve_as(
        self,
        task: &CurrentTask,
        who: Arc<Credentials>,
        flags: AtFlags,
    ) -> Result<Location> {
        let mut walk = Walk::new(task, who, ResolveFlags::empty());
        if self.text.is_empty() && flags.contains(AtFlags::EMPTY_PATH) {
            let place = walk.descriptor(self.start)?;
            walk.refresh(&place);
            return Ok(place);
        }
        let follow = !flags.contains(AtFlags::SYMLINK_NOFOLLOW);
        walk.resolve(self, follow).inspect_err(|_| walk.record_miss(self))
    }
}

/// Finds what a path names. Of `flags`, `SYMLINK_NOFOLLOW` and `EMPTY_PATH` count.
pub fn resolve(task: &CurrentTask, path: Path, flags: AtFlags) -> Result<Location> {
    path.resolve_as(task, task.credentials(), flags)
}

/// Finds a mount in order to unmount it. The walk leaves `MNT_EXPIRE` marks alone.
pub fn resolve_mount(task: &CurrentTask, path: Path, follow: bool) -> Result<Location> {
    Walk { is_use: false, ..Walk::plain(task) }.resolve(path, follow)
}

/// Finds the name of a Unix socket, to connect or send to what is attached to its inode.
pub fn resolve_socket(task: &CurrentTask, path: &[u8]) -> Result<Location> {
    let place = resolve(task, Path::new(path), AtFlags::empty())?;
    place.inode().check_access(task, &task.credentials(), Access::WRITE)?;
    if place.inode().kind() == FileType::Socket { Ok(place) } else { Err(Errno::ECONNREFUSED) }
}

/// One part of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Component<'a> {
    /// The last part of a path that is all slashes.
    Root,
    Dot,
    DotDot,
    Name(&'a [u8]),
}

impl<'a> From<&'a [u8]> for Component<'a> {
    fn from(text: &'a [u8]) -> Self {
        match text {
            b"" => Self::Root,
            b"." => Self::Dot,
            b".." => Self::DotDot,
            name => Self::Name(name),
        }
    }
}

/// A path that has been walked up to its last component.
pub(super) struct Parent<'a> {
    pub directory: Location,
    pub last: Component<'a>,
    /// Whether slashes follow, which demand a directory.
    pub trailing_slash: bool,
}

/// The state of one resolution.
pub(super) struct Walk<'a> {
    task: &'a CurrentTask,
    pub who: Arc<Credentials>,
    limits: ResolveFlags,
    /// Where `/` leads and `..` ends. Fetched on first use.
    root: Option<Location>,
    links: u32,
    /// Zero while the last component of the path, or of a symlink in its place, is followed.
    depth: u32,
    refreshed: bool,
    /// Whether entering a mount clears its `MNT_EXPIRE` mark.
    is_use: bool,
    /// For [`InodeOps::look_ahead`](super::InodeOps::look_ahead).
    kept: Vec<Arc<Inode>>,
    /// What the walk has not found, if that is worth [recording](super::Misses).
    missed: Option<Vec<u8>>,
}

impl<'a> Walk<'a> {
    const SCOPED: ResolveFlags = ResolveFlags::BENEATH.union(ResolveFlags::IN_ROOT);

    pub fn new(task: &'a CurrentTask, who: Arc<Credentials>, limits: ResolveFlags) -> Self {
        let vfs = task.kernel().vfs();
        if vfs.cache.take_is_over_limit(task.quota(ResourceKind::CachedNames).most() as usize) {
            // A host directory is watched only while it is cached.
            let _embargo = vfs.directory_loans.embargo();
            vfs.superblocks.all().iter().for_each(|it| it.root.prune());
        }
        let (root, links, depth, refreshed, kept, missed) = Default::default();
        Self { task, who, limits, root, links, depth, refreshed, is_use: true, kept, missed }
    }

    pub fn plain(task: &'a CurrentTask) -> Self {
        Self::new(task, task.credentials(), ResolveFlags::empty())
    }

    pub fn resolve(&mut self, path: Path, follow: bool) -> Result<Location> {
        let parent = self.parent(path)?;
        self.finish(parent, follow)
    }

    /// Call this when the walk of `path` has failed for good.
    pub fn record_miss(&mut self, path: Path) {
        if let Some(missed) = self.missed.take() {
            self.task.kernel().vfs().misses.add(missed, path.text);
        }
    }

    /// Walks all of `path` but its last component.
    pub fn parent<'p>(&mut self, path: Path<'p>) -> Result<Parent<'p>> {
        self.links = 0;
        let is_absolute = *path.text.first().ok_or(Errno::ENOENT)? == b'/';
        let start = if is_absolute && !self.limits.contains(ResolveFlags::IN_ROOT) {
            self.forbid(ResolveFlags::BENEATH, Errno::EXDEV)?;
            self.root()?.clone()
        } else {
            self.descriptor(path.start)?
        };
        if self.limits.intersects(Self::SCOPED) {
            self.root = Some(start.clone());
        }
        self.refresh(&start);
        self.descend(start, path.text)
    }

    /// Walks all but the last component of the target of a symlink in `directory`.
    pub fn link_parent<'p>(&mut self, directory: Location, text: &'p [u8]) -> Result<Parent<'p>> {
        if *text.first().ok_or(Errno::ENOENT)? != b'/' {
            return self.descend(directory, text);
        }
        self.forbid(ResolveFlags::BENEATH, Errno::EXDEV)?;
        let root = self.root()?.clone();
        let root = self.cross(&directory, root)?;
        self.descend(root, text)
    }

    fn descend<'p>(&mut self, mut directory: Location, text: &'p [u8]) -> Result<Parent<'p>> {
        let mut parts = text.split(|&byte| byte == b'/').filter(|part| !part.is_empty());
        let mut last = parts.next().unwrap_or_default();
        loop {
            if !directory.inode().is_directory() {
                return Err(Errno::ENOTDIR);
            }
            if !last.is_empty() {
                directory.inode().check_access(self.task, &self.who, Access::EXEC)?;
            }
            let Some(next) = parts.next() else { break };
            self.depth += 1;
            let ahead = iter::once(next).chain(parts.clone());
            directory = self.step_towards(directory, last.into(), true, ahead)?;
            self.depth -= 1;
            last = next;
        }
        Ok(Parent { directory, last: last.into(), trailing_slash: text.ends_with(b"/") })
    }

    pub fn finish(&mut self, parent: Parent, follow: bool) -> Result<Location> {
        let found = self.step(parent.directory, parent.last, follow || parent.trailing_slash)?;
        if parent.trailing_slash && !found.inode().is_directory() {
            return Err(Errno::ENOTDIR);
        }
        Ok(found)
    }

    pub fn step(&mut self, here: Location, to: Component, follow: bool) -> Result<Location> {
        self.step_towards(here, to, follow, iter::empty())
    }

    /// `ahead` are the components that come after this one.
    fn step_towards<'p>(
        &mut self,
        mut here: Location,
        to: Component<'p>,
        follow: bool,
        ahead: impl Iterator<Item = &'p [u8]> + Clone,
    ) -> Result<Location> {
        let name = match to {
            Component::Root | Component::Dot => return Ok(here),
            Component::DotDot => return self.step_up(here),
            Component::Name(name) => name,
        };
        let found = match here.dentry.cached_child(self.task, name) {
            Err(Errno::EAGAIN) if !self.limits.contains(ResolveFlags::CACHED) => {
                self.look_up(&here.dentry, name, ahead.clone())
            }
            cached => cached,
        };
        if let Err(Errno::ENOENT) = found {
            self.missed = here.missed_path(self.task, iter::once(name).chain(ahead));
        }
        let dentry = found?;
        if dentry.is_mount_point()
            && let Some(mount) = here.mount.child_at(&dentry)
        {
            let top = mount.root().topmost();
            if self.is_use {
                top.mount.mark_used();
            }
            return self.cross(&here, top);
        }
        if !follow || dentry.inode().kind() != FileType::Symlink {
            here.dentry = dentry;
            return Ok(here);
        }
        match self.read_link(&here.with(dentry))? {
            Link::Magic(target) => Ok(target),
            Link::Path(text) => {
                let parent = self.link_parent(here, &text)?;
                self.finish(parent, true)
            }
        }
    }

    fn look_up<'p>(
        &mut self,
        directory: &Arc<Dentry>,
        name: &'p [u8],
        ahead: impl Iterator<Item = &'p [u8]>,
    ) -> Result<Arc<Dentry>> {
        let is_name = |&part: &&[u8]| matches!(part.into(), Component::Name(_));
        let mut ahead = ahead.take_while(is_name).peekable();
        if ahead.peek().is_some() {
            let names: Vec<_> = iter::once(name).chain(ahead).take(MAX_AHEAD).collect();
            directory.inode().ops().look_ahead(self.task, &names, &mut self.kept);
        }
        directory.child(self.task, name)
    }

    fn step_up(&mut self, here: Location) -> Result<Location> {
        let is_scoped = self.limits.intersects(Self::SCOPED);
        let root = self.root()?;
        match here.step_up(root) {
            // A rename has carried the walk out of its scope.
            Some((parent, _)) if is_scoped && !parent.is_below(root) => Err(Errno::EAGAIN),
            // A rename has carried the walk out of the subtree that a bind mount shows.
            Some((parent, _)) if !parent.mount.shows(&parent.dentry) => Err(Errno::ENOENT),
            Some((parent, _)) => self.cross(&here, parent.topmost()),
            None => self.forbid(ResolveFlags::BENEATH, Errno::EXDEV).map(|()| here),
        }
    }

    /// Reads a symlink in order to follow it.
    pub fn read_link(&mut self, link: &Location) -> Result<Link> {
        self.links += 1;
        if self.links > MAX_LINKS || link.mount.flags().contains(MountFlags::NOSYMFOLLOW) {
            return Err(Errno::ELOOP);
        }
        self.forbid(ResolveFlags::NO_SYMLINKS, Errno::ELOOP)?;
        if self.depth == 0 {
            link.check_protected_entry(self.task)?;
        }
        match link.read_link(self.task)? {
            Link::Magic(target) => {
                link.inode().ops().check_follow(self.task)?;
                self.forbid(ResolveFlags::NO_MAGICLINKS, Errno::ELOOP)?;
                self.forbid(Self::SCOPED, Errno::EXDEV)?;
                // In a pod, the link may lead to the files of another gofer.
                self.refreshed &= self.task.process().container().is_none();
                self.cross(link, target).map(Link::Magic)
            }
            path => Ok(path),
        }
    }

    /// Goes to a place that may be in another mount.
    fn cross(&mut self, from: &Location, to: Location) -> Result<Location> {
        if !to.shares_mount_with(from) {
            self.forbid(ResolveFlags::NO_XDEV, Errno::EXDEV)?;
            self.refresh(&to);
        }
        Ok(to)
    }

    fn refresh(&mut self, place: &Location) {
        self.refreshed = self.refreshed || place.inode().refresh(self.task);
    }

    fn descriptor(&self, fd: Fd) -> Result<Location> {
        match fd {
            Fd::CWD => self.task.fs().cwd(),
            _ => Ok(self.task.files().get_any(fd)?.location().clone()),
        }
    }

    fn root(&mut self) -> Result<&Location> {
        match &mut self.root {
            Some(root) => Ok(root),
            unknown => Ok(unknown.insert(self.task.fs().root()?)),
        }
    }

    fn forbid(&self, limits: ResolveFlags, error: Errno) -> Result<()> {
        if self.limits.intersects(limits) { Err(error) } else { Ok(()) }
    }
}
