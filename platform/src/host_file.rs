//! Host files that can be mapped into a guest.

use std::fs::File;
use std::num::NonZero;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use memfd::{FileSeal, MemfdOptions};
use nix::sys::mman::{self, MapFlags, ProtFlags};
use ravelin_abi::{Errno, Result};

/// An open host file. Mapping any of it hands the descriptor to the guest's stub, so its access
/// mode must be one that the guest has to the whole file.
#[derive(Debug)]
pub struct HostFile {
    file: File,
    id: u64,
}

impl HostFile {
    pub fn new(fd: impl Into<OwnedFd>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self { file: fd.into().into(), id: NEXT_ID.fetch_add(1, Ordering::Relaxed) }
    }

    /// `len` bytes of zeroed memory, which can neither grow nor shrink.
    pub fn memory(name: &str, len: u64) -> Result<Self> {
        let memfd = MemfdOptions::new().allow_sealing(true).create(name).map_err(errno)?;
        memfd.as_file().set_len(len)?;
        memfd.add_seals(&[FileSeal::SealShrink, FileSeal::SealGrow]).map_err(errno)?;
        Ok(Self::new(memfd.into_file()))
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Tells this open file from every other, even after it is closed.
    pub fn id(&self) -> u64 {
        self.id
    }
}

impl AsFd for HostFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// The Sentry's own view of a [`HostFile::memory`], which cannot shrink under it.
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: this only owns addresses. Those who reach through them allow for other writers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(file: &HostFile, offset: usize, len: usize) -> Result<Self> {
        let prot = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        let size = NonZero::new(len).ok_or(Errno::EINVAL)?;
        // SAFETY: the host picks free addresses.
        let start =
            unsafe { mman::mmap(None, size, prot, MapFlags::MAP_SHARED, file, offset as i64) }?;
        Ok(Self { start: start.cast(), len })
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned and this long, and any bytes are valid atomics.
        unsafe { std::slice::from_raw_parts(self.start.cast().as_ptr(), self.len / 8) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the addresses are ours, and references into them borrow `self`.
        let _ = unsafe { mman::munmap(self.start.cast(), self.len) };
    }
}

fn errno(error: memfd::Error) -> Errno {
    use memfd::Error::{AddSeals, Create, GetSeals};
    let (Create(error) | AddSeals(error) | GetSeals(error)) = error;
    error.into()
}
