//! The bytes of a regular file.
//!
//! A file starts on the heap. It moves to a host file when it is first mapped or when it grows
//! large, and a file that has been mapped never moves again. Reads and writes then go through the
//! host's page cache, which keeps them coherent with the mappings. A restored file is read from its
//! snapshot until it is changed or mapped.

mod persist;

use std::sync::Arc;

use ravelin_abi::fs::{AllocateFlags, Seals};
use ravelin_abi::memory::HUGE_PAGE_SIZE;
use ravelin_abi::{Errno, PAGE_SIZE, Result};
use ravelin_platform::HostFile;

use super::pages::Pages;
use super::space::{Charge, Space};
use crate::CurrentTask;
use crate::fs::host_io;
use crate::limits::{self, ResourceKind, Scratch};
use crate::vfs::Allocation;

/// The largest file on the heap. A larger one costs two host descriptors.
pub const HEAP_LIMIT: u64 = Pages::BYTES;

/// A file that is given a size in one step is likely to be mapped, and is kept in memory up to here.
const MEMORY_LIMIT: u64 = 256 << 20;

/// By how much a file with holes may be overcharged.
const MOST_GUESSED: u64 = 64 << 10;

pub struct Contents {
    store: Store,
    /// While the file is on the heap, the pages that are not holes.
    written: Pages,
    size: u64,
    /// Only a `memfd` lacks `SEAL`.
    seals: Seals,
    /// Seals need a host `memfd`, whatever the size.
    stays_in_memory: bool,
    /// Such a file has a size and no more, since no huge pages are reserved.
    is_huge: bool,
    /// Whether every byte counts against the disk, since a mapping can fill any hole unseen.
    is_prepaid: bool,
    /// How far room has been allocated beyond the end.
    reach: u64,
    /// Bytes charged since the last recount that may only have overwritten other bytes.
    guessed: u64,
    charge: Charge,
}

enum Store {
    Heap(Vec<u8>),
    /// At this position in a part of a snapshot, which has other files too. The file has no holes.
    Saved(Arc<HostFile>, u64),
    Host {
        read_write: Arc<HostFile>,
        read_only: Arc<HostFile>,
        medium: Medium,
        /// The host's number for the file system, if it is in the spill folder.
        device: Option<u64>,
        was_mapped: bool,
        _scratch: Arc<Scratch>,
    },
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
            is_huge: false,
            is_prepaid: false,
            reach: 0,
            guessed: 0,
            charge: Charge::new(task),
        }
    }

    pub fn sealable(task: &CurrentTask, seals: Seals) -> Self {
        Self { seals, stays_in_memory: true, ..Self::new(task) }
    }

    pub fn of_huge_pages(self, is_huge: bool) -> Self {
        Self { is_huge, ..self }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// In units of 512 bytes.
    pub fn blocks(&self) -> Result<u64> {
        match self.host_file() {
            Some(file) => Ok(host_io::stat(file)?.blocks),
            None if self.is_saved() => Ok(self.size.next_multiple_of(PAGE_SIZE) / 512),
            None => Ok(self.written.count() * PAGE_SIZE / 512),
        }
    }

    /// A file that was mapped may have been written without the Sentry's knowledge.
    pub fn was_mapped(&self) -> bool {
        matches!(self.store, Store::Host { was_mapped: true, .. })
    }

    fn host_file(&self) -> Option<&HostFile> {
        match &self.store {
            Store::Heap(_) | Store::Saved(..) => None,
            Store::Host { read_write, .. } => Some(read_write),
        }
    }

    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let len = self.size.saturating_sub(offset).min(buffer.len() as u64) as usize;
        match &self.store {
            _ if len == 0 => {}
            Store::Heap(bytes) => buffer[..len].copy_from_slice(&bytes[offset as usize..][..len]),
            Store::Saved(part, at) => return host_io::read(part, at + offset, &mut buffer[..len]),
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

    pub fn write(&mut self, task: &CurrentTask, offset: u64, bytes: &[u8]) -> Result<usize> {
        if self.is_huge {
            return Err(Errno::EINVAL);
        }
        let end = offset.checked_add(bytes.len() as u64).ok_or(Errno::EFBIG)?;
        self.check_seals(Seals::ANY_WRITE, end.max(self.size))?;
        self.leave_snapshot(task, self.size)?;
        self.make_room(task, offset, end, Medium::Disk)?;
        self.check_host_room(task, offset, bytes.len() as u64)?;
        self.charge_growth(bytes.len() as u64, end)?;
        let count = match &mut self.store {
            Store::Host { read_write, .. } => match host_io::write(read_write, offset, bytes) {
                Ok(count) => count,
                Err(errno) => return self.recount().and(Err(errno)),
            },
            Store::Heap(stored) => {
                self.written.mark(offset..end, true);
                let offset = offset as usize;
                stored.resize(stored.len().max(offset), 0);
                let (over, beyond) = bytes.split_at(bytes.len().min(stored.len() - offset));
                stored[offset..][..over.len()].copy_from_slice(over);
                stored.extend_from_slice(beyond);
                bytes.len()
            }
            Store::Saved(..) => return Err(Errno::EIO),
        };
        self.size = self.size.max(offset + count as u64);
        if self.guessed > MOST_GUESSED {
            self.recount()?;
        }
        Ok(count)
    }

    pub fn resize(&mut self, task: &CurrentTask, size: u64) -> Result<()> {
        if self.is_huge && !size.is_multiple_of(HUGE_PAGE_SIZE) {
            return Err(Errno::EINVAL);
        }
        self.check_seals(Seals::empty(), size)?;
        self.leave_snapshot(task, self.size.min(size))?;
        if size == 0 && !self.was_mapped() {
            self.store = Store::Heap(Vec::new());
            (self.written, self.size) = (Pages::default(), 0);
            self.charge.settle([0; 2]);
        }
        self.make_room(task, size, size, medium_for(task, size))?;
        self.charge_growth(0, size)?;
        match &mut self.store {
            Store::Heap(bytes) => {
                bytes.resize(size as usize, 0);
                self.written.mark(size.next_multiple_of(PAGE_SIZE)..self.size, false);
            }
            Store::Host { read_write, .. } => host_io::truncate(read_write, size)?,
            Store::Saved(..) => return Err(Errno::EIO),
        }
        if size < self.size {
            self.reach = self.reach.min(size);
        }
        self.size = size;
        self.recount()
    }

    pub fn allocate(&mut self, task: &CurrentTask, range: Allocation) -> Result<()> {
        let Allocation { mode, at, len } = range;
        let (end, punches) = (at + len, mode.contains(AllocateFlags::PUNCH_HOLE));
        if !(mode - AllocateFlags::KEEP_SIZE - AllocateFlags::PUNCH_HOLE).is_empty() {
            return Err(Errno::EOPNOTSUPP);
        }
        match punches {
            true => self.check_seals(Seals::ANY_WRITE, self.size)?,
            false => self.check_seals(Seals::empty(), end.max(self.size))?,
        }
        // The range might fit in the spill folder, but one call should not take more than `df` shows.
        let capacity = if self.is_huge { 0 } else { Space::capacity(task) };
        if !punches && len.div_ceil(PAGE_SIZE) > capacity / PAGE_SIZE {
            return Err(Errno::ENOSPC);
        }
        self.leave_snapshot(task, self.size)?;
        // Only a host file has room beyond its end.
        self.move_to_host(task, medium_for(task, end))?;
        if !punches {
            self.check_host_room(task, at, len)?;
            self.charge_growth(len, end)?;
            self.reach = self.reach.max(end);
        }
        let allocated = host_io::allocate(self.host_file().ok_or(Errno::EIO)?, mode, at, len);
        if allocated.is_ok() && !mode.contains(AllocateFlags::KEEP_SIZE) {
            self.size = self.size.max(end);
        }
        self.recount().and(allocated)
    }

    pub fn next_extent(&self, offset: u64, hole: bool) -> Result<u64> {
        match self.host_file() {
            Some(file) => host_io::next_extent(file, offset, hole),
            None if self.is_saved() => Ok(if hole { self.size } else { offset }),
            None => match self.written.next(offset, self.size, !hole) {
                None if hole => Ok(self.size),
                found => found.ok_or(Errno::ENXIO),
            },
        }
    }

    /// The host file to map, which can be written only if that is asked for and no seal forbids it.
    pub fn for_mapping(&mut self, task: &CurrentTask, writable: bool) -> Result<Arc<HostFile>> {
        if self.is_huge {
            return Err(Errno::ENOMEM);
        }
        self.leave_snapshot(task, self.size)?;
        self.move_to_host(task, Medium::Memory)?;
        if writable && !self.is_prepaid && task.kernel().limits().disk().is_some() {
            self.charge.disk.resize(self.prepayment(self.size).max(self.charge.disk.count()))?;
            self.is_prepaid = true;
        }
        let Store::Host { read_write, read_only, was_mapped, .. } = &mut self.store else {
            return Err(Errno::EIO);
        };
        *was_mapped = true;
        let writable = writable && !self.seals.intersects(Seals::ANY_WRITE);
        Ok(if writable { read_write } else { read_only }.clone())
    }

    pub fn for_earlier_mapping(&self) -> Option<Arc<HostFile>> {
        let Store::Host { read_write, .. } = &self.store else { return None };
        (!self.seals.contains(Seals::WRITE)).then(|| read_write.clone())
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

    /// Fails if the file has any of the `forbidden` seals, or a seal against changing to `size`.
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
        let Store::Heap(bytes) = &self.store else { return Ok(()) };
        if end > HEAP_LIMIT || start.saturating_sub(self.size) >= LARGE_HOLE {
            return self.move_to_host(task, overflow);
        }
        if end as usize > bytes.capacity() {
            let capacity = end.max(2 * bytes.capacity() as u64).min(HEAP_LIMIT) as usize;
            let growth = (capacity - bytes.capacity()) as u64;
            if Space::is_tight(task, growth) && self.spill(task) {
                return Ok(());
            }
            task.kernel().limits().check_file_memory(growth)?;
            self.charge.memory.resize(capacity as u64)?;
            if let Store::Heap(bytes) = &mut self.store {
                bytes.reserve_exact(capacity - bytes.len());
            }
        }
        Ok(())
    }

    /// Fails if `len` bytes at `offset` of its host file would reach into one of the host's reserves.
    fn check_host_room(&self, task: &CurrentTask, offset: u64, len: u64) -> Result<()> {
        let Store::Host { read_write, medium, device, .. } = &self.store else { return Ok(()) };
        let limits = task.kernel().limits();
        let holes =
            self.size.max(offset.saturating_add(len)).saturating_sub(self.charge.memory.count());
        if *medium == Medium::Memory {
            limits.check_file_memory(len.min(holes))?;
        }
        device.map_or(Ok(()), |device| limits.check_write(device, read_write, Some(offset), len))
    }

    /// Moves the file to disk, and returns whether that worked. Small files get only half of the host
    /// files, which leaves the rest to files that cannot stay on the heap.
    fn spill(&mut self, task: &CurrentTask) -> bool {
        let files = task.quota(ResourceKind::Scratch);
        !self.stays_in_memory
            && files.taken() < files.most() / 2
            && self.move_to(task, Medium::Disk).is_ok()
    }

    /// The file goes to memory if the disk will not take it.
    fn move_to_host(&mut self, task: &CurrentTask, medium: Medium) -> Result<()> {
        match medium == Medium::Disk && !self.stays_in_memory {
            true => self.move_to(task, medium).or_else(|_| self.move_to(task, Medium::Memory)),
            false => self.move_to(task, Medium::Memory),
        }
    }

    fn move_to(&mut self, task: &CurrentTask, medium: Medium) -> Result<()> {
        let Store::Heap(bytes) = &self.store else { return Ok(()) };
        let (gofer, is_in_memory) = (task.kernel().gofer(), medium == Medium::Memory);
        let spares = &task.kernel().host.spare_files;
        let files = if is_in_memory { spares.take(gofer) } else { gofer.spill() }?;
        let [read_write, read_only] =
            [files.read_write, files.read_only].map(|fd| Arc::new(HostFile::new(fd)));
        let (limits, stored) = (task.kernel().limits(), self.written.count() * PAGE_SIZE);
        let device = if is_in_memory { None } else { Some(host_io::stat(&read_write)?.dev) };
        if let Some(device) = device {
            limits.check_write(device, &read_write, None, stored.max(PAGE_SIZE))?;
        }
        // The spill folder may itself be a tmpfs.
        let is_in_memory =
            is_in_memory || host_io::usage(&read_write).is_ok_and(|it| limits::is_in_memory(&it));
        let medium = if is_in_memory { Medium::Memory } else { Medium::Disk };
        let _scratch = limits.hold(&read_write, is_in_memory)?;
        let mut end = 0;
        while let Some(start) = self.written.next(end, self.size, true) {
            end = self.written.next(start, self.size, false).unwrap_or(self.size);
            host_io::write_all(&read_write, start, &bytes[start as usize..end as usize])?;
        }
        if end < self.size {
            host_io::truncate(&read_write, self.size)?;
        }
        self.store =
            Store::Host { read_write, read_only, medium, device, was_mapped: false, _scratch };
        self.charge.settle(self.cost(stored, self.size));
        Ok(())
    }

    /// The memory and the disk charged for a file of `size` that stores `stored` bytes.
    fn cost(&self, stored: u64, size: u64) -> [u64; 2] {
        let [memory, disk] = match &self.store {
            Store::Heap(bytes) => [bytes.capacity() as u64, size],
            Store::Saved(..) => [0, size],
            Store::Host { medium: Medium::Memory, .. } => [stored, stored],
            Store::Host { medium: Medium::Disk, .. } => [0, stored],
        };
        let prepaid = if self.is_prepaid { self.prepayment(size) } else { 0 };
        [memory, if self.stays_in_memory { 0 } else { disk.max(prepaid) }]
    }

    fn prepayment(&self, size: u64) -> u64 {
        if self.stays_in_memory { 0 } else { size.max(self.reach) }
    }

    /// Charges for `len` bytes up to `end` as if they all went into holes. That saves asking the host,
    /// until it seems that they do not fit.
    fn charge_growth(&mut self, len: u64, end: u64) -> Result<()> {
        let charge = |this: &mut Self| {
            let (size, Charge { memory, disk }) = (this.size.max(end), &this.charge);
            let stored = match this.store {
                Store::Host { medium: Medium::Memory, .. } => memory.count(),
                _ => disk.count(),
            };
            let holes = size.max(this.reach).saturating_sub(stored);
            // Each end may fill a page of its own.
            let filled = if len > 0 { holes.min(len.saturating_add(2 * PAGE_SIZE)) } else { 0 };
            this.guessed += filled.saturating_sub(size - this.size);
            this.charge.resize(this.cost(stored + filled, size))
        };
        charge(self).or_else(|_| self.recount().and_then(|()| charge(self)))
    }

    /// Charges for exactly what the file takes.
    fn recount(&mut self) -> Result<()> {
        self.charge.settle(self.cost(self.blocks()? * 512, self.size));
        self.guessed = 0;
        Ok(())
    }
}

fn medium_for(task: &CurrentTask, size: u64) -> Medium {
    if size > MEMORY_LIMIT || Space::is_tight(task, size) { Medium::Disk } else { Medium::Memory }
}
