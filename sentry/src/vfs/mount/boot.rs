//! The mounts that a sandbox starts with.

use std::sync::Arc;

use ravelin_abi::fs::{AtFlags, FileType, Mode, MountFlags};
use ravelin_abi::{Errno, Result};

use super::Mount;
use super::Superblock;
use super::topology::edit;
use crate::CurrentTask;
use crate::vfs::Name;
use crate::vfs::{Inode, Location, Path, names, resolve};

/// Mounts the file system whose root is `root`, a directory or a single file, at `path`. `flags`
/// are as for mount(2). If they make it read-only, no guest can change that.
///
/// A mount at `/` becomes the task's root and working directory, and must come first. Any other
/// mount point is made if it is missing, with the directories that lead to it.
pub fn mount_at_boot(
    task: &CurrentTask,
    path: &[u8],
    root: Arc<Inode>,
    flags: MountFlags,
) -> Result<()> {
    let place = match path {
        b"/" => task.namespaces().mount.root_at_boot(task)?,
        _ if root.is_directory() => make_mount_point(task, path, FileType::Directory)?,
        _ => make_mount_point(task, path, FileType::Regular)?,
    };
    if place.inode().is_directory() && !root.is_directory() {
        return Err(Errno::EISDIR);
    }
    task.audit(|it| it.note_mount(&root, path));
    let source = root.fs().name.as_bytes().into();
    let fs = task.kernel().vfs().superblocks.add(Superblock::new(root, None, flags));
    // The list is for snapshots, and would grow with each container that a pod starts.
    if task.process().container().is_none() {
        task.kernel().vfs().boot_mounts.lock().push((path.into(), Arc::downgrade(&fs)));
    }
    let mut edit = edit(task);
    let place = edit.target(task, &place)?;
    edit.reserve(1)?;
    let mount = edit.create(&fs, source, flags.for_mount());
    mount.relations.lock().locked_flags = flags & MountFlags::RDONLY;
    edit.attach(&mount, &place)?;
    if path == b"/" {
        task.fs().start_at(mount.root());
    }
    Ok(())
}

/// The file systems that a restored sandbox had mounted at boot and still has, with their paths then.
/// Also tells the audit log of them.
pub fn mounted_at_boot(task: &CurrentTask) -> Vec<(Name, Location)> {
    let all = task.kernel().vfs().boot_mounts.lock().clone().into_iter();
    let left = all.filter_map(|(path, fs)| Some((path, Mount::outside(fs.upgrade()?).root())));
    left.inspect(|(path, root)| _ = task.audit(|it| it.note_mount(root.inode(), path))).collect()
}

/// Finds what is at `path`, or makes it, even on a mount that is read-only.
pub fn make_mount_point(task: &CurrentTask, path: &[u8], kind: FileType) -> Result<Location> {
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
