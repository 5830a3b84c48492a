//! Asking about files.

use ravelin_abi::fs::{Access, AtFlags, FileType, Stat, StatFs, Statx};
use ravelin_sentry::vfs::{self, Attributes, Location, Path};

use super::{FOLLOW, NOFOLLOW, RESOLUTION, find, only};
use crate::prelude::*;

const SYNC: AtFlags = AtFlags::FORCE_SYNC.union(AtFlags::DONT_SYNC);

/// Describes the file at a path. The C library's `fstat` comes this way too, with an empty one.
fn describe<T>(
    task: &CurrentTask,
    at: Fd,
    path: UserStr,
    flags: AtFlags,
    format: fn(&Location, &Attributes) -> T,
) -> Result<T> {
    let may_be_empty =
        only(flags, RESOLUTION | SYNC | AtFlags::NO_AUTOMOUNT)?.contains(AtFlags::EMPTY_PATH);
    let path = if may_be_empty && path.0.is_null() { Vec::new() } else { task.read_path(path)? };
    if may_be_empty && path.is_empty() && at != Fd::CWD {
        let file = task.files().get_any(at)?;
        return Ok(format(file.location(), &file.attributes(task)?));
    }
    let place = vfs::resolve(task, Path::at(at, &path), flags)?;
    Ok(format(&place, &place.attributes(task)?))
}

pub fn stat(task: &CurrentTask, path: UserStr, out: UserPtr<Stat>) -> Result<()> {
    newfstatat(task, Fd::CWD, path, out, FOLLOW)
}

pub fn lstat(task: &CurrentTask, path: UserStr, out: UserPtr<Stat>) -> Result<()> {
    newfstatat(task, Fd::CWD, path, out, NOFOLLOW)
}

pub fn fstat(task: &CurrentTask, fd: Fd, out: UserPtr<Stat>) -> Result<()> {
    let file = task.files().get_any(fd)?;
    task.write(out, &file.location().stat(&file.attributes(task)?))
}

pub fn newfstatat(
    task: &CurrentTask,
    at: Fd,
    path: UserStr,
    out: UserPtr<Stat>,
    flags: AtFlags,
) -> Result<()> {
    task.write(out, &describe(task, at, path, flags, Location::stat)?)
}

pub fn statx(
    task: &CurrentTask,
    at: Fd,
    path: UserStr,
    flags: AtFlags,
    mask: u32,
    out: UserPtr<Statx>,
) -> Result<()> {
    if mask & raw::STATX__RESERVED != 0 || flags.contains(SYNC) {
        return Err(Errno::EINVAL);
    }
    task.write(out, &describe(task, at, path, flags, Location::statx)?)
}

pub fn statfs(task: &CurrentTask, path: UserStr, out: UserPtr<StatFs>) -> Result<()> {
    task.write(out, &find(task, Fd::CWD, path, FOLLOW)?.stat_fs(task)?)
}

pub fn fstatfs(task: &CurrentTask, fd: Fd, out: UserPtr<StatFs>) -> Result<()> {
    task.write(out, &task.files().get_any(fd)?.location().stat_fs(task)?)
}

pub fn access(task: &CurrentTask, path: UserStr, access: Access) -> Result<()> {
    faccessat2(task, Fd::CWD, path, access, FOLLOW)
}

pub fn faccessat(task: &CurrentTask, at: Fd, path: UserStr, access: Access) -> Result<()> {
    faccessat2(task, at, path, access, FOLLOW)
}

pub fn faccessat2(
    task: &CurrentTask,
    at: Fd,
    path: UserStr,
    access: Access,
    flags: AtFlags,
) -> Result<()> {
    let who = match only(flags, RESOLUTION | AtFlags::EACCESS)?.contains(AtFlags::EACCESS) {
        true => task.credentials(),
        false => task.credentials().into_real(),
    };
    let place = Path::at(at, &task.read_path(path)?).resolve_as(task, who.clone(), flags)?;
    if access.is_empty() { Ok(()) } else { place.check_access(task, &who, access) }
}

pub fn readlink(task: &CurrentTask, path: UserStr, out: GuestAddr, size: i32) -> Result<usize> {
    readlinkat(task, Fd::CWD, path, out, size)
}

pub fn readlinkat(
    task: &CurrentTask,
    at: Fd,
    path: UserStr,
    out: GuestAddr,
    size: i32,
) -> Result<usize> {
    if size <= 0 {
        return Err(Errno::EINVAL);
    }
    let path = task.read_path(path)?;
    let link = vfs::resolve(task, Path::at(at, &path), RESOLUTION)?;
    if link.inode().kind() != FileType::Symlink {
        return Err(if path.is_empty() { Errno::ENOENT } else { Errno::EINVAL });
    }
    let text = link.link_text(task)?;
    let text = &text[..text.len().min(size as usize)];
    task.write_bytes(out, text).and(Ok(text.len()))
}
