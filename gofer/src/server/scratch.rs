//! Host files without a name, which hold the sandbox's own data.
//!
//! Each comes with a read-only twin, for stubs whose guest may map it but not write to it. The
//! Sentry could not make one: that takes `open`.

use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{MemfdFlags, Mode, OFlags};
use rustix::io::Result;

use super::reopen;

pub fn memory(name: &[u8]) -> Result<[OwnedFd; 2]> {
    with_twin(rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?)
}

pub fn spill(folder: &Path) -> Result<[OwnedFd; 2]> {
    // With O_EXCL, the file can never be given a name.
    let flags = OFlags::TMPFILE | OFlags::EXCL | OFlags::RDWR | OFlags::CLOEXEC;
    with_twin(rustix::fs::open(folder, flags, Mode::RUSR | Mode::WUSR)?)
}

fn with_twin(fd: OwnedFd) -> Result<[OwnedFd; 2]> {
    let twin = reopen(&fd, OFlags::RDONLY)?;
    Ok([fd, twin])
}
