//! Host files without a name, which hold the sandbox's own data.
//!
//! Each file comes with a second, read-only descriptor, for stubs whose guest may map the file but
//! not write to it. The Sentry cannot make that descriptor itself, since it may not call `open`.

use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{MemfdFlags, Mode, OFlags};
use rustix::io::Result;

use super::reopen;
use crate::protocol::MAX_FDS;

/// At least one file, and up to `count` as far as there are descriptors for them.
pub fn memory(name: &[u8], count: usize) -> Result<Vec<OwnedFd>> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let make = || with_read_only(rustix::fs::memfd_create(name, flags)?);
    let more = (1..count.min(MAX_FDS / 2)).map_while(|_| make().ok());
    Ok([make()?].into_iter().chain(more).flatten().collect())
}

pub fn spill(folder: &Path) -> Result<[OwnedFd; 2]> {
    // With O_EXCL, the file can never be given a name.
    let flags = OFlags::TMPFILE | OFlags::EXCL | OFlags::RDWR | OFlags::CLOEXEC;
    with_read_only(rustix::fs::open(folder, flags, Mode::RUSR | Mode::WUSR)?)
}

fn with_read_only(fd: OwnedFd) -> Result<[OwnedFd; 2]> {
    let read_only = reopen(&fd, OFlags::RDONLY)?;
    Ok([fd, read_only])
}
