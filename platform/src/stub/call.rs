//! The host syscalls that the Sentry orders a stub to make.

use std::sync::Arc;

use libc::c_long;
use ravelin_abi::memory::Prot;
use ravelin_abi::{Errno, GuestAddr, GuestRange, PAGE_SIZE, Result, raw};

use super::fd;
use super::layout::GUEST_RANGE;
use crate::{Change, Hints, HostFile, Source};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostCall {
    pub number: c_long,
    pub args: [u64; 6],
}

impl HostCall {
    /// The syscalls that stubs make on every platform.
    pub const NUMBERS: [c_long; 9] = [
        libc::SYS_mmap,
        libc::SYS_mprotect,
        libc::SYS_munmap,
        libc::SYS_madvise,
        libc::SYS_mremap,
        libc::SYS_remap_file_pages,
        libc::SYS_mincore,
        libc::SYS_clone,
        libc::SYS_clock_gettime,
    ];

    pub const fn new<const N: usize>(number: c_long, given: [u64; N]) -> Self {
        let mut args = [0; 6];
        args.split_at_mut(N).0.copy_from_slice(&given);
        Self { number, args }
    }

    /// `CLONE_PARENT` makes every stub the Sentry's own child, so that only the Sentry can reap it
    /// and free its id.
    pub const FORK: Self =
        Self::new(libc::SYS_clone, [(libc::CLONE_PARENT | libc::SIGCHLD) as u64]);

    pub const EXIT: Self = Self::new(libc::SYS_exit, []);

    pub const fn thread(stack: GuestAddr) -> Self {
        const FLAGS: i32 = libc::CLONE_VM
            | libc::CLONE_FS
            | libc::CLONE_FILES
            | libc::CLONE_SIGHAND
            | libc::CLONE_THREAD;
        Self::new(libc::SYS_clone, [FLAGS as u64, stack.0])
    }

    /// Reads the thread's CPU clock. The host shows that clock only to threads of the same process.
    pub const fn thread_time(timespec: GuestAddr) -> Self {
        Self::new(libc::SYS_clock_gettime, [libc::CLOCK_THREAD_CPUTIME_ID as u64, timespec.0])
    }

    /// Maps the file at `descriptor` at `start`, shared and writable.
    pub const fn map_shared(start: GuestAddr, len: u64, descriptor: u64) -> Self {
        let (prot, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
        Self::new(libc::SYS_mmap, [start.0, len, prot as u64, flags as u64, descriptor])
    }

    pub fn wake_private(futex: GuestAddr, count: usize) -> Self {
        let (wake, count) = (ravelin_shortcuts::futex::WAKE, count.min(i32::MAX as usize));
        Self::new(libc::SYS_futex, [futex.0, wake.into(), count as u64])
    }

    pub fn residency(start: GuestAddr, pages: usize, to: GuestAddr) -> Self {
        Self::new(libc::SYS_mincore, [start.0, pages as u64 * PAGE_SIZE, to.0])
    }

    /// The syscall that makes `change`, and the file that must be at [`fd::FILE`] for it.
    pub fn for_change<'a>(change: &Change<'a>) -> Result<(Self, Option<&'a Arc<HostFile>>)> {
        let call = match *change {
            Change::Map { range, prot, source, hints } => {
                let [start, len] = span(range)?;
                let (sharing, file, offset) = match source {
                    Source::Zero => (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, None, 0),
                    Source::Private(file, offset) => (libc::MAP_PRIVATE, Some(file), offset),
                    Source::Shared(file, offset) => (libc::MAP_SHARED, Some(file), offset),
                };
                let flags = (libc::MAP_FIXED | sharing | map_flags(hints)) as u64;
                let args = [start, len, host_prot(prot), flags, fd::FILE, offset];
                return Ok((Self::new(libc::SYS_mmap, args), file));
            }
            Change::Unmap(range) => Self::new(libc::SYS_munmap, span(range)?),
            Change::Protect(range, prot) => {
                let [start, len] = span(range)?;
                Self::new(libc::SYS_mprotect, [start, len, host_prot(prot)])
            }
            Change::Move { from, to } => {
                let ([old, old_len], [new, new_len]) = (span(from)?, span(to)?);
                let flags = if old == new { 0 } else { libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED };
                Self::new(libc::SYS_mremap, [old, old_len, new_len, flags as u64, new])
            }
            Change::Discard(range) => Self::advice(range, libc::MADV_DONTNEED)?,
            Change::Punch(range) => Self::advice(range, libc::MADV_REMOVE)?,
            Change::Transfer { from, to } => {
                let ([old, old_len], [new, new_len]) = (span(from)?, span(to)?);
                let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP;
                Self::new(libc::SYS_mremap, [old, old_len, new_len, flags as u64, new])
            }
            Change::Rebase(range, offset) => {
                let [start, len] = span(range)?;
                let flags = libc::MAP_NONBLOCK as u64;
                Self::new(libc::SYS_remap_file_pages, [start, len, 0, offset / PAGE_SIZE, flags])
            }
            Change::Populate { range, for_writing } => {
                let advice =
                    if for_writing { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
                Self::advice(range, advice)?
            }
            Change::Guard(range, on) => {
                let advice = if on { raw::MADV_GUARD_INSTALL } else { raw::MADV_GUARD_REMOVE };
                Self::advice(range, advice as i32)?
            }
        };
        Ok((call, None))
    }

    fn advice(range: GuestRange, advice: i32) -> Result<Self> {
        let [start, len] = span(range)?;
        Ok(Self::new(libc::SYS_madvise, [start, len, advice as u64]))
    }
}

/// Converts `range` to a start and a length. Fails outside the guest's addresses, so that no order
/// touches the stub's own pages: the clock page, for example, is shared by all stubs.
fn span(range: GuestRange) -> Result<[u64; 2]> {
    let is_guests = range.start <= range.end && GUEST_RANGE.covers(range);
    is_guests.then_some([range.start.0, range.len()]).ok_or(Errno::ENOMEM)
}

/// Makes writable pages readable. The processor allows such reads anyway, but `process_vm_readv`
/// checks the flags.
fn host_prot(prot: Prot) -> u64 {
    (if prot.contains(Prot::WRITE) { prot | Prot::READ } else { prot }).bits().into()
}

fn map_flags(hints: Hints) -> i32 {
    let flags = [
        (Hints::SPARSE, libc::MAP_NORESERVE),
        (Hints::STACK, libc::MAP_STACK),
        (Hints::POPULATE, libc::MAP_POPULATE),
    ];
    flags.into_iter().filter(|&(hint, _)| hints.contains(hint)).map(|(_, flag)| flag).sum()
}
