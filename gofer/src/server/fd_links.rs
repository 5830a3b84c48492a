//! The links in `/proc/self/fd`. Each leads to exactly the file behind a descriptor, which serves
//! the calls that take no `O_PATH` descriptor.

use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::OnceLock;

use rustix::fs::{self, AtFlags, CWD, Mode, OFlags};
use rustix::io::Result;

const FOLDER: &str = "/proc/self/fd";

static OPEN_FOLDER: OnceLock<OwnedFd> = OnceLock::new();

/// Spares the host the walk to the folder at each use of a link. A process that forks afterwards
/// must not use this module in the child, which would reach the parent's files.
pub fn keep_folder_open() {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    if let Ok(folder) = fs::open(FOLDER, flags, Mode::empty()) {
        let _ = OPEN_FOLDER.set(folder);
    }
}

/// The absolute path of the link of `fd`.
pub fn path_of(fd: impl AsFd) -> String {
    format!("{FOLDER}/{}", fd.as_fd().as_raw_fd())
}

/// The link of `fd`, as a directory and a path from there.
pub fn link_of(fd: impl AsFd) -> (BorrowedFd<'static>, String) {
    match OPEN_FOLDER.get() {
        Some(folder) => (folder.as_fd(), fd.as_fd().as_raw_fd().to_string()),
        None => (CWD, path_of(fd)),
    }
}

/// The present path of the file behind `fd`. Fails if the path is too long for the host to report.
pub fn current_path(fd: impl AsFd) -> Result<PathBuf> {
    let (folder, link) = link_of(&fd);
    Ok(OsStr::from_bytes(fs::readlinkat(folder, link, Vec::new())?.as_bytes()).into())
}

/// Opens the file behind `fd` anew.
pub fn reopen(fd: impl AsFd, flags: OFlags) -> Result<OwnedFd> {
    let (folder, link) = link_of(&fd);
    fs::openat(folder, link, flags | OFlags::CLOEXEC, Mode::empty())
}

pub fn chmod(fd: impl AsFd, mode: Mode) -> Result<()> {
    let (folder, link) = link_of(&fd);
    fs::chmodat(folder, link, mode, AtFlags::empty())
}
