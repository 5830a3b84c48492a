//! Watching files.

use ravelin_abi::fs::{InotifyMask, OpenFlags};
use ravelin_sentry::vfs::Inotify;

use super::{FOLLOW, NOFOLLOW, find};
use crate::prelude::*;

pub fn inotify_init(task: &CurrentTask) -> Result<Fd> {
    inotify_init1(task, 0)
}

pub fn inotify_init1(task: &CurrentTask, flags: u32) -> Result<Fd> {
    let flags = OpenFlags::from_bits_retain(flags);
    if !(OpenFlags::CLOEXEC | OpenFlags::NONBLOCK).contains(flags) {
        return Err(Errno::EINVAL);
    }
    task.files().install(task, Inotify::open(task, flags)?, flags.fd_flags())
}

pub fn inotify_add_watch(
    task: &CurrentTask,
    fd: Fd,
    path: UserStr,
    mask: InotifyMask,
) -> Result<i32> {
    if mask.is_empty() || mask.contains(InotifyMask::MASK_ADD | InotifyMask::MASK_CREATE) {
        return Err(Errno::EINVAL);
    }
    let file = task.files().get(fd)?;
    let inotify = file.downcast::<Inotify>().ok_or(Errno::EINVAL)?;
    let flags = if mask.contains(InotifyMask::DONT_FOLLOW) { NOFOLLOW } else { FOLLOW };
    inotify.add(task, find(task, Fd::CWD, path, flags)?, mask)
}

pub fn inotify_rm_watch(task: &CurrentTask, fd: Fd, watch: i32) -> Result<()> {
    task.files().get(fd)?.downcast::<Inotify>().ok_or(Errno::EINVAL)?.remove(watch)
}
