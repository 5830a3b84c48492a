//! The bytes of a regular file.
//!
//! A file starts on the heap. It moves to a host file when it is first mapped or when it grows
//! large, and a file that has been mapped never moves again. Reads and writes then go through the
//! host's page cache, which keeps them coherent with the mappings.

use std::sync::Arc;

use ravelin_abi::fs::{AllocateFlags, Seals};
use ravelin_abi::{Errno, PAGE_SIZE, Result};
use ravelin_platform::HostFile;

use super::pages::Pages;
use super::space::{Charge, Space};
use crate::CurrentTask;
use crate::fs::host_io;

/// The largest file on the heap. A larger one costs two host descriptors.
const HEAP_LIMIT: u64 = Pages::BYTES;

/// A file that is given a size in one step is likely to be mapped, and is kept in memory up to here.
const MEMORY_LIMIT: u64 = 256 << 20;

pub struct Contents {
    store: Store,
    /// While it is on the heap, the pages that are not holes.
    written: Pages,
    size: u64,
    /// Only a `memfd` lacks `SEAL`.
    seals: Seals,
    /// Seals need a host `memfd`, whatever the size.
    stays_in_memory: bool,
    charge: Charge,
}

enum Store {
    Heap(Vec<u8>),
    Host { read_write: Arc<HostFile>, read_only: Arc<HostFile>, medium: Medium, was_mapped: bool },
}

#[derive(Clone, Copy, PartialEq)]
enum Medium {
    Memory,
    Disk,
}

impl Contents {
    pub fn new(task: &CurrentTask) -> Self {
        let store = Store::Heap(Vec::new());
        Self {
            store,
            written: Pages::default(),
            size: 0,
            seals: Seals::SEAL,
            stays_in_memory: false,
            charge: Charge::new(task),
        }
    }

    pub fn sealable(task: &CurrentTask, seals: Seals) -> Self {
        Self { seals, stays_in_memory: true, ..Self::new(task) }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// In units of 512 bytes.
    pub fn blocks(&self) -> Result<u64> {
        match self.host_file() {
            Some(file) => Ok(host_io::stat(file)?.blocks),
            None => Ok(self.written.count() * PAGE_SIZE / 512),
        }
    }

    fn host_file(&self) -> Option<&HostFile> {
        match &self.store {
            Store::Heap(_) => None,
            Store::Host { read_write, .. } => Some(read_write),
        }
    }

    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let len = self.size.saturating_sub(offset).min(buffer.len() as u64) as usize;
        match &self.store {
            _ if len == 0 => {}
            Store::Heap(bytes) => buffer[..len].copy_from_slice(&bytes[offset as usize..][..len]),
            Store::Host { read_write, .. } => {
                return host_io::read(read_write, offset, &mut buffer[..len]);
            }
        }
        Ok(len)
    }

    /// How many of `len` bytes at `offset` can be stored if the file may take `room` bytes more.
    pub fn fitting(&self, offset: u64, len: u64, room: u64) -> u64 {
        if len.saturating_add(2 * PAGE_SIZE) <= room {
            return len;
        }
        let page = offset - offset % PAGE_SIZE;
        let hole =
            if page < self.size { self.next_extent(page, true).unwrap_or(page) } else { page };
        hole.next_multiple_of(PAGE_SIZE).saturating_add(room).saturating_sub(offset).min(len)
    }

    /// Writes as much of `bytes` as is [`fitting`](Self::fitting).
    pub fn write_within(
        &mut self,
        task: &CurrentTask,
        offset: u64,
        bytes: &[u8],
        room: u64,
    ) -> Result<usize> {
        match self.fitting(offset, bytes.len() as u64, room) {
            0 => Err(Errno::ENOSPC),
            len => self.write(task, offset, &bytes[..len as usize]),
        }
    }

    pub fn write(&mut self, task: &CurrentTask, offset: u64, bytes: &[u8]) -> Result<usize> {
        let end = offset.checked_add(bytes.len() as u64).ok_or(Errno::EFBIG)?;
        self.check_seals(Seals::ANY_WRITE, end.max(self.size))?;
        self.make_room(task, offset, end, Medium::Disk)?;
        if self.is_in_host_memory() {
            self.charge_write(task, bytes.len(), end)?;
        }
        let count = match &mut self.store {
            Store::Host { read_write, .. } => host_io::write(read_write, offset, bytes)?,
            Store::Heap(stored) => {
                self.written.mark(offset..end, true);
                let offset = offset as usize;
                stored.resize(stored.len().max(offset), 0);
                let (over, beyond) = bytes.split_at(bytes.len().min(stored.len() - offset));
                stored[offset..][..over.len()].copy_from_slice(over);
                stored.extend_from_slice(beyond);
                bytes.len()
            }
        };
        self.size = self.size.max(offset + count as u64);
        Ok(count)
    }

    pub fn resize(&mut self, task: &CurrentTask, size: u64) -> Result<()> {
        self.check_seals(Seals::empty(), size)?;
        if size == 0 && !matches!(self.store, Store::Host { was_mapped: true, .. }) {
            self.store = Store::Heap(Vec::new());
            (self.written, self.size) = (Pages::default(), 0);
            self.charge.set(0);
        }
        self.make_room(task, size, size, medium_for(size))?;
        match &mut self.store {
            Store::Heap(bytes) => {
                bytes.resize(size as usize, 0);
                self.written.mark(size.next_multiple_of(PAGE_SIZE)..self.size, false);
            }
            Store::Host { read_write, .. } => host_io::truncate(read_write, size)?,
        }
        self.size = size;
        self.recount()
    }

    pub fn allocate(
        &mut self,
        task: &CurrentTask,
        mode: AllocateFlags,
        at: u64,
        len: u64,
    ) -> Result<()> {
        let (end, punches) = (at + len, mode.contains(AllocateFlags::PUNCH_HOLE));
        if !(mode - AllocateFlags::KEEP_SIZE - AllocateFlags::PUNCH_HOLE).is_empty() {
            return Err(Errno::EOPNOTSUPP);
        }
        match punches {
            true => self.check_seals(Seals::ANY_WRITE, self.size)?,
            false => self.check_seals(Seals::empty(), end.max(self.size))?,
        }
        // The host puts no bound on a `memfd`, and would run out of memory within this one call.
        if !punches {
            Space::check(task, len as usize)?;
        }
        // Only a host file has room beyond its end.
        self.move_to_host(task, medium_for(end))?;
        host_io::allocate(self.host_file().ok_or(Errno::EIO)?, mode, at, len)?;
        if !mode.contains(AllocateFlags::KEEP_SIZE) {
            self.size = self.size.max(end);
        }
        self.recount()
    }

    pub fn next_extent(&self, offset: u64, hole: bool) -> Result<u64> {
        match self.host_file() {
            Some(file) => host_io::next_extent(file, offset, hole),
            None => match self.written.next(offset, self.size, !hole) {
                None if hole => Ok(self.size),
                found => found.ok_or(Errno::ENXIO),
            },
        }
    }

    /// The host file to map, which can be written only if that is asked for and no seal forbids it.
    pub fn for_mapping(&mut self, task: &CurrentTask, writable: bool) -> Result<Arc<HostFile>> {
        self.move_to_host(task, Medium::Memory)?;
        let Store::Host { read_write, read_only, was_mapped, .. } = &mut self.store else {
            return Err(Errno::EIO);
        };
        *was_mapped = true;
        let writable = writable && !self.seals.intersects(Seals::ANY_WRITE);
        Ok(if writable { read_write } else { read_only }.clone())
    }

    pub fn seals(&self) -> Seals {
        self.seals
    }

    pub fn add_seals(&mut self, seals: Seals) -> Result<()> {
        if self.seals.contains(Seals::SEAL) {
            return Err(Errno::EPERM);
        }
        // Only the host knows whether a writable mapping is left, which makes this `EBUSY`.
        if let Some(file) = self.host_file().filter(|_| seals.contains(Seals::WRITE)) {
            host_io::add_seals(file, Seals::WRITE)?;
        }
        self.seals |= seals;
        Ok(())
    }

    /// Fails if there is any of the `forbidden` seals, or one against having this size.
    fn check_seals(&self, mut forbidden: Seals, size: u64) -> Result<()> {
        forbidden.set(Seals::GROW, size > self.size);
        forbidden.set(Seals::SHRINK, size < self.size);
        if self.seals.intersects(forbidden) { Err(Errno::EPERM) } else { Ok(()) }
    }

    /// Prepares for data from `start` to `end`, with a hole between the present end and `start`.
    fn make_room(
        &mut self,
        task: &CurrentTask,
        start: u64,
        end: u64,
        overflow: Medium,
    ) -> Result<()> {
        /// A hole of this size is worth keeping as one.
        const LARGE_HOLE: u64 = 64 << 10;
        let Store::Heap(bytes) = &mut self.store else { return Ok(()) };
        if end > HEAP_LIMIT || start.saturating_sub(self.size) >= LARGE_HOLE {
            return self.move_to_host(task, overflow);
        }
        if end as usize > bytes.capacity() {
            let capacity = end.max(2 * bytes.capacity() as u64).min(HEAP_LIMIT) as usize;
            Space::check(task, capacity - bytes.capacity())?;
            bytes.reserve_exact(capacity - bytes.len());
            self.charge.set(capacity);
        }
        Ok(())
    }

    fn move_to_host(&mut self, task: &CurrentTask, medium: Medium) -> Result<()> {
        let Store::Heap(bytes) = &self.store else { return Ok(()) };
        let gofer = task.kernel().vfs().gofer();
        let on_disk = (medium == Medium::Disk && !self.stays_in_memory).then(|| gofer.spill().ok());
        let medium = if matches!(on_disk, Some(Some(_))) { Medium::Disk } else { Medium::Memory };
        let scratch = on_disk.flatten().map_or_else(|| gofer.memory(b"tmpfs"), Ok)?;
        let [read_write, read_only] =
            [scratch.read_write, scratch.read_only].map(|fd| Arc::new(HostFile::new(fd)));
        let mut end = 0;
        while let Some(start) = self.written.next(end, self.size, true) {
            end = self.written.next(start, self.size, false).unwrap_or(self.size);
            host_io::write_all(&read_write, start, &bytes[start as usize..end as usize])?;
        }
        if end < self.size {
            host_io::truncate(&read_write, self.size)?;
        }
        self.store = Store::Host { read_write, read_only, medium, was_mapped: false };
        self.charge.set(if medium == Medium::Memory { self.size as usize } else { 0 });
        Ok(())
    }

    fn is_in_host_memory(&self) -> bool {
        matches!(self.store, Store::Host { medium: Medium::Memory, .. })
    }

    /// Charges for a write to a `memfd` as if it all went into holes, which saves asking the host.
    fn charge_write(&mut self, task: &CurrentTask, len: usize, end: u64) -> Result<()> {
        let holes = (self.size.max(end) as usize).saturating_sub(self.charge.bytes());
        // Each end of the write may fill a page of its own.
        let cost = holes.min(len + 2 * PAGE_SIZE as usize);
        if Space::check(task, cost).is_err() {
            self.recount()?;
            Space::check(task, cost)?;
        }
        self.charge.add(cost);
        Ok(())
    }

    /// Charges for exactly what a `memfd` takes.
    fn recount(&mut self) -> Result<()> {
        if self.is_in_host_memory() {
            self.charge.set(self.blocks()? as usize * 512);
        }
        Ok(())
    }
}

fn medium_for(size: u64) -> Medium {
    if size > MEMORY_LIMIT { Medium::Disk } else { Medium::Memory }
}
