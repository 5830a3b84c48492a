//! Opens a file in one step, on hosts that can guarantee to open only a regular file (Linux 7.2).
//! Other hosts need three steps (locate, check and reopen), which take twice as long.

use std::ffi::CStr;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::io::{Errno, Result};
use rustix::path::Arg;

/// openat2(2) fails with `EINVAL` where it does not know this flag.
const OPENAT2_REGULAR: u64 = 1 << 32;

/// Opens an entry of `directory` for reading. Fails for a symlink, a mount point, and any file that
/// is not regular.
pub fn open(directory: &OwnedFd, name: &[u8]) -> Result<OwnedFd> {
    static IS_UNSUPPORTED: AtomicBool = AtomicBool::new(false);
    if IS_UNSUPPORTED.load(Ordering::Relaxed) {
        return Err(Errno::INVAL);
    }
    let opened = name.into_with_c_str(|name| openat2(directory, name));
    IS_UNSUPPORTED.store(matches!(opened, Err(Errno::INVAL | Errno::NOSYS)), Ordering::Relaxed);
    opened
}

#[expect(unsafe_code, reason = "no wrapper has room for the flag")]
fn openat2(directory: &OwnedFd, name: &CStr) -> Result<OwnedFd> {
    let flags = (libc::O_RDONLY | libc::O_CLOEXEC) as u64 | OPENAT2_REGULAR;
    let how = [flags, 0, libc::RESOLVE_BENEATH | libc::RESOLVE_NO_SYMLINKS | libc::RESOLVE_NO_XDEV];
    let (at, size) = (directory.as_raw_fd(), size_of_val(&how));
    // SAFETY: the name is a string, and `how` has the layout of an `open_how`.
    match unsafe { libc::syscall(libc::SYS_openat2, at, name.as_ptr(), &how, size) } {
        -1 => Err(crate::last_errno()),
        // SAFETY: the descriptor is new, and nothing else owns it.
        fd => Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) }),
    }
}
