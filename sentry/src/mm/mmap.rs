//! Making, protecting and removing mappings: mmap(2), mprotect(2) and munmap(2).

use std::sync::Arc;

use ravelin_abi::arch::USER_END;
use ravelin_abi::memory::{MapFlags, Prot};
use ravelin_abi::process::Resource;
use ravelin_abi::{Errno, GuestAddr, GuestRange, PAGE_SIZE, Result, raw};
use ravelin_platform::{Change, GUEST_RANGE, Hints, HostFile, Source};

use super::SharedMemory;
use super::{Code, Editor, Mapping, Marks, Object};
use crate::CurrentTask;
use crate::limits::ResourceKind;
use crate::vfs::{Backing, File};

/// Where `MAP_32BIT` puts things.
const LOW_AREA: GuestRange = GuestRange::new(GuestAddr(1 << 30), GuestAddr(1 << 31));

pub struct MapRequest {
    pub address: GuestAddr,
    pub len: u64,
    pub prot: Prot,
    pub flags: MapFlags,
    /// `None` for anonymous memory.
    pub file: Option<Arc<File>>,
    pub offset: u64,
}

impl MapRequest {
    fn is_shared(&self) -> Result<bool> {
        match self.flags.bits() & raw::MAP_TYPE {
            raw::MAP_PRIVATE => Ok(false),
            raw::MAP_SHARED => Ok(true),
            raw::MAP_SHARED_VALIDATE if self.file.is_none() => Err(Errno::EINVAL),
            raw::MAP_SHARED_VALIDATE if MapFlags::all().contains(self.flags) => Ok(true),
            raw::MAP_SHARED_VALIDATE => Err(Errno::EOPNOTSUPP),
            _ => Err(Errno::EINVAL),
        }
    }

    fn hints(&self) -> Hints {
        let mut hints = Hints::empty();
        hints.set(Hints::SPARSE, self.flags.contains(MapFlags::NORESERVE));
        hints.set(Hints::STACK, self.flags.intersects(MapFlags::STACK | MapFlags::GROWSDOWN));
        let populates =
            self.flags & (MapFlags::POPULATE | MapFlags::NONBLOCK) == MapFlags::POPULATE;
        hints.set(Hints::POPULATE, populates);
        hints
    }

    /// What is to be mapped, and the host file that holds it unless it is private memory.
    fn resolve(&self, task: &CurrentTask, len: u64) -> Result<(Mapping, Option<Arc<HostFile>>)> {
        let is_shared = self.is_shared()?;
        let grows_down = self.flags.contains(MapFlags::GROWSDOWN);
        let mut marks = Marks::empty();
        marks.set(Marks::SHARED, is_shared);
        marks.set(Marks::STACK, grows_down);
        marks.set(Marks::LOCKED, self.flags.contains(MapFlags::LOCKED));

        let (rights, backing) = match &self.file {
            Some(_) if self.offset.saturating_add(len) > i64::MAX as u64 => {
                return Err(Errno::EOVERFLOW);
            }
            Some(file) => (file.mapping_rights(self.prot, is_shared)?, file.backing(task)?),
            None => (Prot::all(), Backing::Zero),
        };
        if grows_down && (is_shared || self.file.is_some()) {
            return Err(Errno::EINVAL);
        }
        if let Some(file) = self.file.as_ref().filter(|_| is_shared && rights.contains(Prot::WRITE))
        {
            // The Sentry never sees the stores, so mapping the file counts as writing it.
            task.audit(|it| it.written(task, file.location()));
            if let Backing::Host(host) = &backing {
                task.kernel().limits().watch_mapped(host, file.inode());
            }
        }
        let (object, host) = match (backing, &self.file) {
            (Backing::Host(host), Some(file)) => (Object::File(file.clone()), Some(host)),
            _ if is_shared => {
                let (shared, host) = SharedMemory::new(task, len).map_err(|_| Errno::ENOMEM)?;
                (Object::SharedMemory(Arc::new(shared)), Some(host))
            }
            _ => (Object::Anonymous, None),
        };
        Ok((Mapping::of(object, self.prot, rights).marked(marks), host))
    }
}

/// The pages of a call that takes an aligned address and a length.
pub(super) fn page_range(start: GuestAddr, len: u64, overflow: Errno) -> Result<GuestRange> {
    if !start.is_page_aligned() {
        return Err(Errno::EINVAL);
    }
    GuestRange::pages(start, len).ok_or(overflow)
}

impl CurrentTask {
    pub fn map(&self, request: &MapRequest) -> Result<GuestAddr> {
        if request.flags.contains(MapFlags::HUGETLB) {
            // As on a machine that has set no huge pages aside.
            return Err(if request.file.is_some() { Errno::EINVAL } else { Errno::ENOMEM });
        }
        if request.len == 0 {
            return Err(Errno::EINVAL);
        }
        let len = request.len.checked_next_multiple_of(PAGE_SIZE).ok_or(Errno::ENOMEM)?;
        if let Some(file) = request.file.as_ref().filter(|it| it.inode().fs().waits()) {
            let is_shared = request.is_shared()?;
            file.mapping_rights(request.prot, is_shared)?;
            file.ops().prepare_mapping(self, file, is_shared)?;
        }
        self.edit_memory_deferring(|editor| {
            let range = editor.place(request.address, len, request.flags)?;
            if request.flags.contains(MapFlags::LOCKED) {
                editor.check_may_lock(0)?;
            }
            let (mapping, host) = request.resolve(self, len)?;
            let offset = match &mapping.object {
                Object::File(file) => file.ops().map_offset(request.offset)?,
                _ => 0,
            };
            let source = match &host {
                Some(host) if mapping.is_shared() => Source::Shared(host, offset),
                Some(host) => Source::Private(host, offset),
                None => Source::Zero,
            };
            let mapping = mapping.placed(range.start, offset);
            let is_free =
                |range| editor.patches.has_room() && editor.look(|map| map.is_free(range));
            match host.as_ref().and_then(|host| Code::find(self, range, &mapping, host, is_free)) {
                Some(code) => editor.map_code(code, mapping, source, request.hints())?,
                None => editor.map(range, mapping, source, request.hints())?,
            }
            Ok(range.start)
        })
    }

    pub fn unmap(&self, start: GuestAddr, len: u64) -> Result<()> {
        let range = page_range(start, len, Errno::EINVAL)?;
        if range.is_empty() || range.end > USER_END {
            return Err(Errno::EINVAL);
        }
        if self.memory().shares_writable_memory() {
            self.finish_mappings(range);
        }
        self.edit_memory_deferring(|editor| editor.unmap(range))
    }

    /// Gives the servers of shared files what was stored. As on Linux, nobody hears of a failure.
    fn finish_mappings(&self, range: GuestRange) {
        let served = |(_, mapping): (_, &Mapping)| match &mapping.object {
            Object::File(file) if mapping.is_shared() && file.inode().fs().waits() => {
                Some(file.clone())
            }
            _ => None,
        };
        let files = Vec::from_iter(self.memory().map.read().within(range).filter_map(served));
        files.iter().for_each(|file| _ = file.ops().finish_mapping(self, file));
    }

    /// mseal(2).
    pub fn seal(&self, start: GuestAddr, len: u64) -> Result<()> {
        let range = page_range(start, len, Errno::EINVAL)?;
        self.edit_memory(|editor| {
            editor.check_mapped(range)?;
            editor.mark(range, Marks::SEALED, Marks::SEALED)
        })
    }

    /// With `grows_down`, the change reaches to the start of the stack that `start` is in.
    pub fn protect(&self, start: GuestAddr, len: u64, prot: Prot, grows_down: bool) -> Result<()> {
        let mut range = page_range(start, len, Errno::ENOMEM)?;
        self.edit_memory_deferring(|editor| {
            if grows_down && !range.is_empty() {
                let (stack, mapping) = editor.memory.mapping_at(start).ok_or(Errno::ENOMEM)?;
                let is_stack = mapping.marks.contains(Marks::STACK);
                range.start = is_stack.then_some(stack.start).ok_or(Errno::EINVAL)?;
            }
            // As in Linux, what comes before a gap or a refusal is changed all the same.
            let allowed =
                editor.look(|map| map.prefix(range, |mapping| mapping.rights.contains(prot)));
            editor.protect(allowed, prot)?;
            match editor.look(|map| map.at(allowed.end).is_some()) {
                _ if allowed.end == range.end => Ok(()),
                true => Err(Errno::EACCES),
                false => Err(Errno::ENOMEM),
            }
        })
    }
}

impl Editor<'_> {
    /// Picks the addresses for a new mapping.
    pub(super) fn place(&self, hint: GuestAddr, len: u64, flags: MapFlags) -> Result<GuestRange> {
        let mut map = self.memory.map.write();
        let wanted = GuestRange::at(hint.page_down(), len);
        if flags.intersects(MapFlags::FIXED | MapFlags::FIXED_NOREPLACE) {
            return match () {
                _ if wanted.len() < len || wanted.end > GUEST_RANGE.end => Err(Errno::ENOMEM),
                _ if !hint.is_page_aligned() => Err(Errno::EINVAL),
                _ if hint < GUEST_RANGE.start => Err(Errno::EPERM),
                _ if flags.contains(MapFlags::FIXED_NOREPLACE) && !map.is_free(wanted) => {
                    Err(Errno::EEXIST)
                }
                _ => Ok(wanted),
            };
        }
        let is_low = flags.contains(MapFlags::BELOW_2G);
        if map.is_free(wanted) && (!is_low || wanted.end <= LOW_AREA.end) {
            return Ok(wanted);
        }
        if is_low { map.find_free(LOW_AREA, len) } else { map.find_usual_place(len) }
            .ok_or(Errno::ENOMEM)
    }

    /// Whether the limits let `len` bytes of `mapping` be added, in place of what is in `old`.
    pub(super) fn check_growth(&self, mapping: &Mapping, len: u64, old: GuestRange) -> Result<()> {
        let map = self.memory.map.read();
        let exceeds = |resource, counts: fn(&Mapping) -> bool| {
            let limit = self.task.process().limit(resource).soft;
            let replaced = || map.within(old).filter(|(_, it)| counts(it));
            let freed = || replaced().map(|(part, it)| it.charge(part.len()));
            limit < GUEST_RANGE.len()
                && counts(mapping)
                && (map.total(counts) + mapping.charge(len)).saturating_sub(freed().sum()) > limit
        };
        self.task.quota(ResourceKind::Mappings).check(1)?;
        if map.count() > self.most_mappings()
            || exceeds(Resource::AddressSpace, |_| true)
            || exceeds(Resource::Data, Mapping::is_data)
        {
            return Err(Errno::ENOMEM);
        }
        let is_locked = |it: &Mapping| it.marks.contains(Marks::LOCKED);
        if !self.may_lock_without_limit() && exceeds(Resource::LockedMemory, is_locked) {
            return Err(Errno::EAGAIN);
        }
        Ok(())
    }

    pub(super) fn map(
        &mut self,
        range: GuestRange,
        mapping: Mapping,
        source: Source,
        mut hints: Hints,
    ) -> Result<()> {
        if self.task.kernel().tunables().overcommit_memory.get() == 1 {
            hints |= Hints::SPARSE;
        }
        let mapping = mapping.marked(self.look(|map| map.future_marks));
        if mapping.marks & Marks::LOCKING == Marks::LOCKED {
            hints |= Hints::POPULATE;
        }
        self.check_growth(&mapping, range.len(), range)?;
        self.check_unsealed(range)?;
        self.retire_patches(range);
        self.order_soon(range, Change::Map { range, prot: mapping.prot, source, hints })?;
        self.record(range, |map| map.replace(range, mapping));
        Ok(())
    }

    pub(super) fn unmap(&mut self, range: GuestRange) -> Result<()> {
        let range = range.intersect(GUEST_RANGE);
        if !range.is_empty() && !self.look(|map| map.is_free(range)) {
            self.check_split(range)?;
            self.check_unsealed(range)?;
            self.patches.drop_code_within(range);
            self.retire_patches(range);
            self.order_soon(range, Change::Unmap(range))?;
            self.task.note_attachments(range, false);
            self.record(range, |map| map.remove(range));
        }
        Ok(())
    }

    fn protect(&mut self, range: GuestRange, prot: Prot) -> Result<()> {
        self.check_unsealed(range)?;
        if self.look(|map| map.within(range).all(|(_, mapping)| mapping.prot == prot)) {
            return Ok(());
        }
        self.check_split(range)?;
        if prot.contains(Prot::WRITE) {
            self.check_new_data(range)?;
        }
        self.retire_patches(range);
        self.order_soon(range, Change::Protect(range, prot))?;
        self.record(range, |map| map.update(range, |mapping| mapping.prot = prot));
        Ok(())
    }

    /// Whether `RLIMIT_DATA` lets all of `range` become writable.
    fn check_new_data(&self, range: GuestRange) -> Result<()> {
        let limit = self.task.process().limit(Resource::Data).soft;
        let map = self.memory.map.read();
        let gains =
            |it: &Mapping| !it.is_data() && !it.marks.intersects(Marks::SHARED | Marks::STACK);
        let added: u64 =
            map.within(range).filter(|(_, it)| gains(it)).map(|(part, _)| part.len()).sum();
        let fits = added == 0
            || limit >= GUEST_RANGE.len()
            || map.total(Mapping::is_data) + added <= limit;
        fits.then_some(()).ok_or(Errno::ENOMEM)
    }

    pub(super) fn check_unsealed(&self, range: GuestRange) -> Result<()> {
        let is_sealed =
            self.look(|map| map.within(range).any(|(_, it)| it.marks.contains(Marks::SEALED)));
        if is_sealed { Err(Errno::EPERM) } else { Ok(()) }
    }

    pub(super) fn most_mappings(&self) -> usize {
        self.task.kernel().tunables().max_map_count.get() as usize
    }

    /// Fails if a change to `range` could add a mapping to a map that is full.
    pub(super) fn check_split(&self, range: GuestRange) -> Result<()> {
        let map = self.memory.map.read();
        let cuts = |at| map.at(at).is_some_and(|(whole, _)| whole.start != at);
        let quota = self.task.quota(ResourceKind::Mappings);
        let is_full = map.count() >= self.most_mappings() || quota.left() == 0;
        if is_full && (cuts(range.start) || cuts(range.end)) {
            return quota.check(1).and(Err(Errno::ENOMEM));
        }
        Ok(())
    }
}
