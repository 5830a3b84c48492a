//! Copying to and from an address space from any thread: process_vm_readv(2), ptrace(2) and
//! proc_pid_mem(5).
//!
//! Each copy goes as far as it can, and says how far that was. The caller bounds the length, and
//! holds no lock.

use ravelin_abi::memory::Prot;
use ravelin_abi::{GuestAddr, GuestRange, PAGE_SIZE, Result};

use super::Memory;

impl Memory {
    /// Reads only memory that the guest could read.
    pub fn read_remote(&self, from: GuestAddr, buffer: &mut [u8]) -> usize {
        let len = self.accessible_len(GuestRange::at(from, buffer.len() as u64), Prot::READ);
        as_far_as_possible(from, len, |done, end| {
            let (from, part) = (from + done as u64, &mut buffer[done..end]);
            // Some hosts deny one process the memory of another.
            self.space()?.read(from, part).or_else(|_| self.space()?.force_read(from, part))
        })
    }

    /// Writes only memory that the guest could write.
    pub fn write_remote(&self, to: GuestAddr, bytes: &[u8]) -> usize {
        let len = self.accessible_len(GuestRange::at(to, bytes.len() as u64), Prot::WRITE);
        as_far_as_possible(to, len, |done, end| {
            let (to, part) = (to + done as u64, &bytes[done..end]);
            self.space()?.write(to, part).or_else(|_| self.space()?.force_write(to, part))
        })
    }

    /// Reads whatever is mapped. Code reads as if it had never been patched.
    pub fn read_forced(&self, from: GuestAddr, buffer: &mut [u8]) -> usize {
        let mut patches = self.changing.lock();
        let len = as_far_as_possible(from, buffer.len(), |done, end| {
            self.space()?.force_read(from + done as u64, &mut buffer[done..end])
        });
        patches.hide_in(from, &mut buffer[..len]);
        len
    }

    /// Writes to whatever is mapped, unless it is shared and not writable. Patches that are in the
    /// way are taken back, and none is made from now on.
    pub fn write_forced(&self, to: GuestAddr, bytes: &[u8]) -> usize {
        let mut patches = self.changing.lock();
        let Ok(space) = self.space() else { return 0 };
        patches.unpatch_for_write(GuestRange::at(to, bytes.len() as u64), space);
        as_far_as_possible(to, bytes.len(), |done, end| {
            space.force_write(to + done as u64, &bytes[done..end])
        })
    }
}

/// Has `copy` move the bytes between two offsets: all at once, or failing that page by page.
fn as_far_as_possible(
    start: GuestAddr,
    len: usize,
    mut copy: impl FnMut(usize, usize) -> Result<()>,
) -> usize {
    let mut done = if len > 0 && copy(0, len).is_ok() { len } else { 0 };
    while done < len {
        let end = len.min(done + (PAGE_SIZE - (start + done as u64).page_offset()) as usize);
        if copy(done, end).is_err() {
            break;
        }
        done = end;
    }
    done
}
