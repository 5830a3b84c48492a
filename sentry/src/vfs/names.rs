//! Making, removing and moving names.

use std::sync::Arc;

use ravelin_abi::fs::{Access, DeviceId, FileType, InotifyMask, Mode, RenameFlags};
use ravelin_abi::process::Caps;
use ravelin_abi::{Errno, Result};

use super::dentry::Locked;
use super::permission::may_set_gid;
use super::walk::{Component, Parent, Walk};
use super::{Dentry, Inode, Location, NewFile, Path, Rename};
use crate::CurrentTask;

/// What making or removing a name takes of its directory.
const CHANGE_NAMES: Access = Access::WRITE.union(Access::EXEC);

/// Describes a file that `task` makes in `directory`: who owns it, and what is left of `mode`.
pub(super) fn new_file(
    task: &CurrentTask,
    directory: &Inode,
    kind: FileType,
    mut mode: Mode,
) -> Result<NewFile<'static>> {
    let (who, parent) = (task.credentials(), directory.ops().permissions(task)?);
    let inherits = parent.mode.contains(Mode::SET_GID);
    let gid = if inherits { parent.gid } else { who.gid.fs };
    if kind == FileType::Directory {
        mode.set(Mode::SET_GID, inherits);
    } else if mode.contains(Mode::GROUP_EXEC) && !may_set_gid(&who, gid) {
        mode -= Mode::SET_GID;
    }
    if kind != FileType::Symlink {
        mode -= task.fs().umask();
    }
    let (uid, device) = (who.uid.fs, DeviceId::default());
    Ok(NewFile { kind, mode, uid, gid, device, target: b"", flags: None })
}

/// Gives a name that is free to the inode that `make` returns. Fails with `EEXIST` otherwise.
pub(super) fn add_name(
    task: &CurrentTask,
    parent: &Parent,
    kind: FileType,
    make: impl FnOnce(&Arc<Inode>, &[u8]) -> Result<Arc<Inode>>,
) -> Result<Location> {
    let Parent { directory, last: Component::Name(name), trailing_slash } = parent else {
        return Err(Errno::EEXIST);
    };
    let names = directory.dentry.lock(task);
    if names.child(name)?.is_some() {
        return Err(Errno::EEXIST);
    }
    // Linux's /proc fails the lookup of a new name, before any permission is checked.
    let is_proc = directory.inode().fs().magic == ravelin_abi::raw::PROC_SUPER_MAGIC;
    if is_proc || (*trailing_slash && kind != FileType::Directory) {
        return Err(Errno::ENOENT);
    }
    directory.check_access(task, &task.credentials(), CHANGE_NAMES)?;
    let inode = make(directory.inode(), name)?;
    directory.inode().notify_entry(InotifyMask::CREATE, 0, name, &inode);
    Ok(directory.with(names.added(name, inode)))
}

/// Makes a mount point, whatever the directory's permissions and its mount's flags say.
pub(super) fn create_unchecked(
    task: &CurrentTask,
    directory: &Location,
    name: &[u8],
    kind: FileType,
    mode: Mode,
) -> Result<Location> {
    let (names, inode) = (directory.dentry.lock(task), directory.inode());
    if !matches!(name.into(), Component::Name(_)) || names.child(name)?.is_some() {
        return Err(Errno::ENOENT);
    }
    let made = inode.ops().create(task, inode, name, &new_file(task, inode, kind, mode)?)?;
    Ok(directory.with(names.added(name, made)))
}

pub fn make_directory(task: &CurrentTask, path: Path, mode: Mode) -> Result<Location> {
    make_node(task, path, FileType::Directory, mode - Mode::SET_UID, DeviceId::default())
}

/// Makes any kind of file but a symlink. A socket is bound by attaching it to the new inode.
pub fn make_node(
    task: &CurrentTask,
    path: Path,
    kind: FileType,
    mode: Mode,
    device: DeviceId,
) -> Result<Location> {
    add_name(task, &Walk::plain(task).parent(path)?, kind, |directory, name| {
        let mut new = new_file(task, directory, kind, mode)?;
        if kind.is_device() {
            task.credentials().require(Caps::MKNOD)?;
            new.device = device;
        }
        directory.ops().create(task, directory, name, &new)
    })
}

pub fn make_symlink(task: &CurrentTask, path: Path, target: &[u8]) -> Result<Location> {
    if target.is_empty() {
        return Err(Errno::ENOENT);
    }
    add_name(task, &Walk::plain(task).parent(path)?, FileType::Symlink, |directory, name| {
        let new = new_file(task, directory, FileType::Symlink, Mode::new(0o777))?;
        directory.ops().create(task, directory, name, &NewFile { target, ..new })
    })
}

/// Gives `file` another name.
pub fn link(task: &CurrentTask, file: &Location, path: Path) -> Result<()> {
    let (parent, inode) = (Walk::plain(task).parent(path)?, file.inode());
    add_name(task, &parent, FileType::Regular, |directory, name| {
        if !file.shares_mount_with(&parent.directory) {
            return Err(Errno::EXDEV);
        }
        if inode.is_directory() || !may_link(task, inode)? {
            return Err(Errno::EPERM);
        }
        directory.ops().link(task, directory, name, inode)?;
        inode.notify(InotifyMask::ATTRIB);
        Ok(inode.clone())
    })
    .map(drop)
}

/// Linux's `protected_hardlinks`, which distributions turn on.
fn may_link(task: &CurrentTask, inode: &Inode) -> Result<bool> {
    let (who, file) = (task.credentials(), inode.attributes(task)?);
    let is_privileged =
        file.mode.contains(Mode::SET_UID) || file.mode.contains(Mode::SET_GID | Mode::GROUP_EXEC);
    let is_open_to_all = || inode.check_access(task, &who, Access::READ | Access::WRITE).is_ok();
    Ok(file.is_owned_by(&who) || (inode.is_regular() && !is_privileged && is_open_to_all()))
}

pub fn unlink(task: &CurrentTask, path: Path) -> Result<()> {
    let parent = Walk::plain(task).parent(path)?;
    let Component::Name(name) = parent.last else { return Err(Errno::EISDIR) };
    remove(task, &parent, name, false)
}

pub fn remove_directory(task: &CurrentTask, path: Path) -> Result<()> {
    let parent = Walk::plain(task).parent(path)?;
    match parent.last {
        Component::Root => Err(Errno::EBUSY),
        Component::Dot => Err(Errno::EINVAL),
        Component::DotDot => Err(Errno::ENOTEMPTY),
        Component::Name(name) => remove(task, &parent, name, true),
    }
}

fn remove(task: &CurrentTask, parent: &Parent, name: &[u8], is_directory: bool) -> Result<()> {
    parent.directory.mount.check_writable()?;
    let (names, directory) = (parent.directory.dentry.lock(task), parent.directory.inode());
    let victim = names.child(name)?.ok_or(Errno::ENOENT)?;
    if parent.trailing_slash && !is_directory {
        return Err(if victim.inode().is_directory() { Errno::EISDIR } else { Errno::ENOTDIR });
    }
    check_victim(task, directory, &victim, is_directory)?;
    // Nothing may be made in a directory between the check that it is empty and its end.
    let _inside = is_directory.then(|| victim.lock(task));
    directory.ops().remove(task, directory, name, victim.inode())?;
    names.forget(name);
    victim.disown();
    victim.inode().notify_unlinked(task);
    directory.notify_entry(InotifyMask::DELETE, 0, name, victim.inode());
    Ok(())
}

/// Whether `victim` may lose its name in `directory`, to a call that expects a directory or not.
fn check_victim(
    task: &CurrentTask,
    directory: &Inode,
    victim: &Dentry,
    expects_directory: bool,
) -> Result<()> {
    directory.check_removal(task, &task.credentials(), victim.inode())?;
    match (expects_directory, victim.inode().is_directory()) {
        (true, false) => Err(Errno::ENOTDIR),
        (false, true) => Err(Errno::EISDIR),
        _ if victim.is_mount_point() => Err(Errno::EBUSY),
        _ => Ok(()),
    }
}

pub fn rename(task: &CurrentTask, old: Path, new: Path, flags: RenameFlags) -> Result<()> {
    if flags.contains(RenameFlags::EXCHANGE | RenameFlags::NOREPLACE) {
        return Err(Errno::EINVAL);
    }
    let mut walk = Walk::plain(task);
    let (old, new) = (walk.parent(old)?, walk.parent(new)?);
    if !old.directory.shares_mount_with(&new.directory) {
        return Err(Errno::EXDEV);
    }
    let Component::Name(old_name) = old.last else { return Err(Errno::EBUSY) };
    let Component::Name(new_name) = new.last else {
        return Err(if flags == RenameFlags::NOREPLACE { Errno::EEXIST } else { Errno::EBUSY });
    };
    old.directory.mount.check_writable()?;

    let (from, to) = (&old.directory.dentry, &new.directory.dentry);
    let is_across = !Arc::ptr_eq(from, to);
    let _tree = is_across.then(|| task.kernel().vfs().renames.lock());
    let (source, target) = match is_across {
        false => (from.lock(task), None),
        true if to.is_within(from) => (from.lock(task), Some(to.lock(task))),
        true => {
            let target = to.lock(task);
            (from.lock(task), Some(target))
        }
    };
    let old = End { parent: &old, names: &source, name: old_name };
    let new = End { parent: &new, names: target.as_ref().unwrap_or(&source), name: new_name };
    rename_locked(task, &old, &new, flags)
}

/// The old or the new name in a rename.
struct End<'a> {
    parent: &'a Parent<'a>,
    names: &'a Locked<'a>,
    name: &'a [u8],
}

fn rename_locked(task: &CurrentTask, old: &End, new: &End, flags: RenameFlags) -> Result<()> {
    let (from, to) = (&old.parent.directory, &new.parent.directory);
    let exchange = flags == RenameFlags::EXCHANGE;
    let moved = old.names.child(old.name)?.ok_or(Errno::ENOENT)?;
    let replaced = new.names.child(new.name)?;
    match &replaced {
        Some(_) if flags == RenameFlags::NOREPLACE => return Err(Errno::EEXIST),
        None if exchange => return Err(Errno::ENOENT),
        _ => {}
    }
    let moves_directory = moved.inode().is_directory();
    let swapped = replaced.as_ref().filter(|_| exchange);
    let new_is_directory = swapped.map_or(moves_directory, |it| it.inode().is_directory());
    if (old.parent.trailing_slash && !moves_directory)
        || (new.parent.trailing_slash && !new_is_directory)
    {
        return Err(Errno::ENOTDIR);
    }
    if moves_directory && to.dentry.is_within(&moved) {
        return Err(Errno::EINVAL);
    }
    if let Some(replaced) = &replaced {
        if replaced.inode().is_directory() && from.dentry.is_within(replaced) {
            return Err(if exchange { Errno::EINVAL } else { Errno::ENOTEMPTY });
        }
        if Arc::ptr_eq(replaced.inode(), moved.inode()) {
            return Ok(());
        }
    }

    let who = task.credentials();
    check_victim(task, from.inode(), &moved, moves_directory)?;
    match &replaced {
        Some(replaced) => check_victim(task, to.inode(), replaced, new_is_directory)?,
        None => to.inode().check_access(task, &who, CHANGE_NAMES)?,
    }
    // A directory that gets another parent has its `..` rewritten.
    for traveller in swapped.into_iter().chain([&moved]) {
        if traveller.inode().is_directory() && from != to {
            traveller.inode().check_access(task, &who, Access::WRITE)?;
        }
    }

    let victim = replaced.as_ref().filter(|_| !exchange);
    let _inside = victim.filter(|_| moves_directory).map(|victim| victim.lock(task));
    let request = Rename {
        from: from.inode(),
        old_name: old.name,
        to: to.inode(),
        new_name: new.name,
        moved: moved.inode(),
        replaced: replaced.as_ref().map(|it| it.inode()),
        exchange,
    };
    from.inode().ops().rename(task, &request)?;
    new.names.moved_in(new.name, &moved);
    match swapped {
        Some(swapped) => old.names.moved_in(old.name, swapped),
        None => old.names.forget(old.name),
    }
    victim.into_iter().for_each(Dentry::disown);
    if request.from.may_be_watched() {
        report_rename(task, &request);
    }
    Ok(())
}

fn report_rename(task: &CurrentTask, rename: &Rename) {
    let report = |file: &Inode, (from, old_name): (&Inode, _), (to, new_name): (&Inode, _)| {
        let cookie = task.kernel().vfs().inotify.next_cookie();
        from.notify_entry(InotifyMask::MOVED_FROM, cookie, old_name, file);
        to.notify_entry(InotifyMask::MOVED_TO, cookie, new_name, file);
        file.notify(InotifyMask::MOVE_SELF);
    };
    let (old, new) = ((&**rename.from, rename.old_name), (&**rename.to, rename.new_name));
    report(rename.moved, old, new);
    match rename.replaced {
        Some(swapped) if rename.exchange => report(swapped, new, old),
        Some(victim) => victim.notify_unlinked(task),
        None => {}
    }
}
