//! Mounts: where each file system appears in the tree.

use std::sync::Arc;

use ravelin_abi::fs::{AtFlags, DeviceId, FileType, Mode, MountFlags};
use ravelin_abi::{Errno, Result};

use super::{Dentry, FileSystem, Inode, Location, Name, Path, names, resolve};
use crate::CurrentTask;
use crate::sync::{RwLock, rank};

pub struct Mount {
    id: u32,
    root: Arc<Dentry>,
    flags: MountFlags,
    /// What this covers. The first mount, and those of anonymous files, cover nothing.
    covered: Option<Location>,
    children: RwLock<Vec<Arc<Mount>>>,
}

impl Mount {
    pub(super) fn new(
        id: u32,
        root: Arc<Inode>,
        flags: MountFlags,
        covered: Option<Location>,
    ) -> Arc<Self> {
        let root = Dentry::new(None, Name::default(), root);
        Arc::new(Self { id, root, flags, covered, children: Default::default() })
    }

    pub fn id(&self) -> u32 {
        self.id
    }

    pub fn flags(&self) -> MountFlags {
        self.flags
    }

    pub fn root(self: &Arc<Self>) -> Location {
        Location { mount: self.clone(), dentry: self.root.clone() }
    }

    pub(super) fn has_root(&self, dentry: &Arc<Dentry>) -> bool {
        Arc::ptr_eq(&self.root, dentry)
    }

    pub(super) fn covered(&self) -> Option<&Location> {
        self.covered.as_ref()
    }

    /// The mount that covers `dentry` of this one.
    pub(super) fn child_at(&self, dentry: &Arc<Dentry>) -> Option<Arc<Self>> {
        let covers = |it: &Location| Arc::ptr_eq(&it.dentry, dentry);
        self.children.read().iter().find(|child| child.covered().is_some_and(covers)).cloned()
    }

    pub fn check_writable(&self) -> Result<()> {
        if self.flags.contains(MountFlags::RDONLY) { Err(Errno::EROFS) } else { Ok(()) }
    }
}

/// Every mount in the tree, oldest first.
#[derive(Default)]
pub(super) struct MountTree(RwLock<Vec<Arc<Mount>>, { rank::MOUNTS }>);

impl MountTree {
    fn add(&self, root: Arc<Inode>, flags: MountFlags, covered: Option<Location>) -> Arc<Mount> {
        let mut all = self.0.write();
        let mount = Mount::new(all.last().map_or(1, |last| last.id + 1), root, flags, covered);
        if let Some(covered) = mount.covered() {
            covered.mount.children.write().push(mount.clone());
            covered.dentry.anchor();
        }
        all.push(mount.clone());
        mount
    }

    fn all(&self) -> Vec<Arc<Mount>> {
        self.0.read().clone()
    }

    /// Forgets the cached names that are not in use.
    pub fn prune(&self) {
        self.all().iter().for_each(|mount| mount.root.prune());
    }
}

/// Mounts the file system whose root is `root`, a directory or a single file, at `path`.
///
/// A mount at `/` becomes the task's root and working directory, and must come first. Any other
/// mount point is made if it is missing, with the directories that lead to it.
pub fn mount_at_boot(
    task: &CurrentTask,
    path: &[u8],
    root: Arc<Inode>,
    flags: MountFlags,
) -> Result<()> {
    let tree = &task.kernel().vfs().mounts;
    let covered = match path {
        b"/" => task.fs().root().ok(),
        _ if root.is_directory() => Some(make_mount_point(task, path, FileType::Directory)?),
        _ => Some(make_mount_point(task, path, FileType::Regular)?),
    };
    if covered.as_ref().is_none_or(|it| it.inode().is_directory()) != root.is_directory() {
        return Err(if root.is_directory() { Errno::ENOTDIR } else { Errno::EISDIR });
    }
    let mount = tree.add(root, flags, covered);
    if path == b"/" {
        task.fs().start_at(mount.root());
    }
    Ok(())
}

fn make_mount_point(task: &CurrentTask, path: &[u8], kind: FileType) -> Result<Location> {
    match resolve(task, Path::new(path), AtFlags::empty()) {
        Err(Errno::ENOENT) => {}
        found => return found,
    }
    let path = &path[..path.iter().rposition(|&byte| byte != b'/').map_or(0, |last| last + 1)];
    let slash = path.iter().rposition(|&byte| byte == b'/').ok_or(Errno::ENOENT)?;
    let parent = make_mount_point(task, &path[..=slash], FileType::Directory)?;
    let mode = Mode::new(if kind == FileType::Directory { 0o755 } else { 0o644 });
    names::create_unchecked(task, &parent, &path[slash + 1..], kind, mode)
}

/// A line of `/proc/mounts` or `/proc/pid/mountinfo`.
pub struct MountInfo {
    pub id: u32,
    pub parent_id: u32,
    pub device: DeviceId,
    pub path: Vec<u8>,
    pub flags: MountFlags,
    pub fs: Arc<FileSystem>,
}

/// The mounts that can be reached from `root`, oldest first.
pub fn mounts(task: &CurrentTask, root: &Location) -> Vec<MountInfo> {
    let describe = |mount: &Arc<Mount>| {
        let fs = mount.root.inode().fs().clone();
        Some(MountInfo {
            id: mount.id,
            parent_id: mount.covered().map_or(mount.id, |covered| covered.mount.id),
            device: fs.device,
            path: mount.root().path_within(root)?,
            flags: mount.flags,
            fs,
        })
    };
    task.kernel().vfs().mounts.all().iter().filter_map(describe).collect()
}
