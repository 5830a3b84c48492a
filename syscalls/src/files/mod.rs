//! The syscalls of files and descriptors.

mod attributes;
mod control;
mod descriptor;
mod directory;
mod inotify;
mod names;
mod open;
mod status;
mod transfer;
mod xattr;

use ravelin_abi::fs::{
    Access, AtFlags, CloseRangeFlags, InotifyMask, MemfdFlags, Mode, OpenFlags, RenameFlags,
    TransferFlags, XattrFlags,
};
use ravelin_sentry::vfs::{self, Location, Path};

use crate::arg::Arg;
use crate::prelude::*;

pub const TABLE: &[crate::Entry] = syscalls! {
    open => full(open::open),
    openat => full(open::openat),
    openat2 => partial(open::openat2, "RESOLVE_CACHED always returns EAGAIN"),
    creat => full(open::creat),
    memfd_create => partial(open::memfd_create, "MFD_HUGETLB returns EINVAL"),
    name_to_handle_at => refused(EOPNOTSUPP, "no file system here has handles"),
    open_by_handle_at => refused(EPERM, "would get around mounts and permissions"),

    close => full(descriptor::close),
    close_range => full(descriptor::close_range),
    dup => full(descriptor::dup),
    dup2 => full(descriptor::dup2),
    dup3 => full(descriptor::dup3),
    fcntl => partial(control::fcntl, "O_ASYNC sends no signal; leases and F_NOTIFY return EINVAL; the host does not see locks"),
    flock => partial(control::flock, "the host does not see locks"),
    ioctl => partial(control::ioctl, "inode flags and extent maps return ENOTTY"),

    read => full(transfer::read),
    readv => full(transfer::readv),
    pread64 => full(transfer::pread64),
    preadv => full(transfer::preadv),
    preadv2 => full(transfer::preadv2),
    write => full(transfer::write),
    writev => full(transfer::writev),
    pwrite64 => full(transfer::pwrite64),
    pwritev => full(transfer::pwritev),
    pwritev2 => full(transfer::pwritev2),
    lseek => full(transfer::lseek),
    sendfile => partial(transfer::sendfile, "a socket as the source returns EINVAL"),
    copy_file_range => full(transfer::copy_file_range),
    fadvise64 => full(transfer::fadvise64),
    readahead => full(transfer::readahead),
    fsync => full(transfer::fsync),
    fdatasync => full(transfer::fdatasync),
    sync_file_range => full(transfer::sync_file_range),
    sync => partial(transfer::sync, "flushes only the host files that the caller has open"),
    syncfs => partial(transfer::syncfs, "flushes only the host files that the caller has open"),

    stat => full(status::stat),
    lstat => full(status::lstat),
    fstat => full(status::fstat),
    newfstatat => full(status::newfstatat),
    statx => full(status::statx),
    statfs => full(status::statfs),
    fstatfs => full(status::fstatfs),
    access => full(status::access),
    faccessat => full(status::faccessat),
    faccessat2 => full(status::faccessat2),
    readlink => full(status::readlink),
    readlinkat => full(status::readlinkat),

    chmod => full(attributes::chmod),
    fchmod => full(attributes::fchmod),
    fchmodat => full(attributes::fchmodat),
    fchmodat2 => full(attributes::fchmodat2),
    chown => full(attributes::chown),
    lchown => full(attributes::lchown),
    fchown => full(attributes::fchown),
    fchownat => full(attributes::fchownat),
    utime => full(attributes::utime),
    utimes => full(attributes::utimes),
    futimesat => full(attributes::futimesat),
    utimensat => full(attributes::utimensat),
    truncate => full(attributes::truncate),
    ftruncate => full(attributes::ftruncate),
    fallocate => full(attributes::fallocate),

    mkdir => full(names::mkdir),
    mkdirat => full(names::mkdirat),
    mknod => full(names::mknod),
    mknodat => full(names::mknodat),
    symlink => full(names::symlink),
    symlinkat => full(names::symlinkat),
    link => full(names::link),
    linkat => full(names::linkat),
    unlink => full(names::unlink),
    unlinkat => full(names::unlinkat),
    rmdir => full(names::rmdir),
    rename => full(names::rename),
    renameat => full(names::renameat),
    renameat2 => partial(names::renameat2, "RENAME_WHITEOUT returns EINVAL"),

    getdents => full(directory::getdents),
    getdents64 => full(directory::getdents64),
    getcwd => full(directory::getcwd),
    chdir => full(directory::chdir),
    fchdir => full(directory::fchdir),
    chroot => full(directory::chroot),
    umask => full(directory::umask),

    getxattr => partial(xattr::getxattr, "no ACLs, and no attributes of host files"),
    lgetxattr => partial(xattr::lgetxattr, "no ACLs, and no attributes of host files"),
    fgetxattr => partial(xattr::fgetxattr, "no ACLs, and no attributes of host files"),
    setxattr => partial(xattr::setxattr, "ACLs and host mounts return EOPNOTSUPP"),
    lsetxattr => partial(xattr::lsetxattr, "ACLs and host mounts return EOPNOTSUPP"),
    fsetxattr => partial(xattr::fsetxattr, "ACLs and host mounts return EOPNOTSUPP"),
    listxattr => full(xattr::listxattr),
    llistxattr => full(xattr::llistxattr),
    flistxattr => full(xattr::flistxattr),
    removexattr => full(xattr::removexattr),
    lremovexattr => full(xattr::lremovexattr),
    fremovexattr => full(xattr::fremovexattr),

    inotify_init => full(inotify::inotify_init),
    inotify_init1 => full(inotify::inotify_init1),
    inotify_add_watch => partial(inotify::inotify_add_watch, "the host's edits raise no events"),
    inotify_rm_watch => full(inotify::inotify_rm_watch),
};

flag_args! {
    lenient OpenFlags;
    retained AtFlags;
    retained TransferFlags;
    strict Access;
    strict CloseRangeFlags;
    strict InotifyMask;
    strict MemfdFlags;
    strict RenameFlags;
    strict XattrFlags;
}

impl Arg for Mode {
    fn decode(register: u64) -> Result<Self> {
        Ok(Self::new(register as u32))
    }

    fn show(register: u64, _task: &CurrentTask) -> String {
        format!("0{:03o}", register as u32)
    }
}

const FOLLOW: AtFlags = AtFlags::empty();
const NOFOLLOW: AtFlags = AtFlags::SYMLINK_NOFOLLOW;
/// The flags that say how a path is resolved, which most `*at` calls take.
const RESOLUTION: AtFlags = NOFOLLOW.union(AtFlags::EMPTY_PATH);

fn only(flags: AtFlags, allowed: AtFlags) -> Result<AtFlags> {
    if allowed.contains(flags) { Ok(flags) } else { Err(Errno::EINVAL) }
}

fn find(task: &CurrentTask, at: Fd, path: UserStr, flags: AtFlags) -> Result<Location> {
    vfs::resolve(task, Path::at(at, &task.read_path(path)?), flags)
}

/// Where the file that is open as `fd` is.
fn opened(task: &CurrentTask, fd: Fd) -> Result<Location> {
    let file = task.files().get(fd)?;
    file.inode().refresh(task);
    Ok(file.location().clone())
}

/// An offset or a size, which the guest passes with a sign.
fn unsigned(offset: i64) -> Result<u64> {
    u64::try_from(offset).map_err(|_| Errno::EINVAL)
}
