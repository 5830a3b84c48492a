//! Copies of programs' and libraries' code, in which the call sites are patched already.
//!
//! A short-lived process would pay for a trap at nearly every syscall. So the sandbox learns where
//! the processes that map a piece of code trap. Once those traps have cost as much as a copy does,
//! it makes a sealed, patched copy, which later processes map in place of the file.
//!
//! A guest can claim a trap anywhere, and other users' processes run the copy. So a site is patched
//! only if the code itself shows that it is a syscall.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use foldhash::HashMap;
use ravelin_abi::fs::Seals;
use ravelin_abi::memory::Prot;
use ravelin_abi::{Errno, GuestAddr, GuestRange, PAGE_SIZE, Result};
use ravelin_platform::patch::{self, CONTEXT, Patch, Site, TRAMPOLINE_LEN};
use ravelin_platform::{Change, Hints, HostFile, Source};

use super::patches::NEVER_PATCHED;
use super::{Editor, Mapping, Marks, Object};
use crate::CurrentTask;
use crate::fs::host_io;
use crate::sync::Mutex;
use crate::vfs::{Backing, CHUNK, with_scratch};

const LONGEST_CODE: u64 = 4 << 20;
/// A sandbox copies at most this much in its life, and at most this part of its memory.
const MOST_COPIED: u64 = 32 << 20;
const MEMORY_DIVISOR: u64 = 64;
const MOST_PIECES: usize = 1024;
const MOST_SITES: usize = 256;
const TRAMPOLINES_LEN: u64 = MOST_SITES as u64 * TRAMPOLINE_LEN;
/// How far below the code its trampolines are. The guest is unlikely to want those addresses.
const TRAMPOLINES_DISTANCE: u64 = 1 << 30;
/// The patches of a copy are planned for code at this address, and moved for each mapping.
const PLANNED_AT: GuestAddr = GuestAddr(2 * TRAMPOLINES_DISTANCE);
/// A copy costs about as much as this many traps, and one more for each page.
const TRAPS_FOR_COPY: u64 = 100;
/// The host's timestamps are coarse, so a file that has changed this recently could change unseen.
const SETTLED_SECONDS: i64 = 2;

#[derive(Default)]
pub(crate) struct CodeCache {
    pieces: Mutex<HashMap<Key, Arc<Piece>>>,
    copied: AtomicU64,
}

/// A range of one version of a host file.
#[derive(PartialEq, Eq, Hash)]
struct Key {
    file: (u64, u64),
    changed: (i64, i64),
    offset: u64,
    len: u64,
}

/// What is known of the code that a [`Key`] names.
#[derive(Default)]
struct Piece(Mutex<Learned>);

#[derive(Default)]
struct Learned {
    /// The offsets at which guests have trapped, and whether a copy has been made since.
    sites: BTreeMap<u64, bool>,
    /// How many traps the sites that are new since the last copy have cost.
    traps: u64,
    /// Each copy must have been worth twice as much as the one before it.
    copies: u32,
    copy: Option<Arc<PatchedCopy>>,
}

struct PatchedCopy {
    /// The code, and then the trampolines.
    file: Arc<HostFile>,
    patches: Vec<(GuestAddr, Patch)>,
}

/// A piece of code, as one address space maps it.
#[derive(Clone)]
pub(crate) struct Code {
    pub range: GuestRange,
    piece: Arc<Piece>,
    copy: Option<Arc<PatchedCopy>>,
}

impl Code {
    /// `None` unless `mapping` is of code that can be copied. `host` is the file behind it, and
    /// `is_free` says whether trampolines may be mapped in a range.
    pub fn find(
        task: &CurrentTask,
        range: GuestRange,
        mapping: &Mapping,
        host: &HostFile,
        is_free: impl FnOnce(GuestRange) -> bool,
    ) -> Option<Self> {
        let (kernel, Object::File(file)) = (task.kernel(), &mapping.object) else { return None };
        let entry = kernel.platform.syscall_entry()?;
        let is_code = mapping.prot == Prot::READ_EXEC && !mapping.is_shared();
        if !is_code || range.len() > LONGEST_CODE || file.inode().is_being_written() {
            return None;
        }
        let (stat, offset) = (host_io::stat(host).ok()?, mapping.offset_at(range.start));
        // The Sentry's own files have no name on the host, and no trustworthy times.
        let is_settled =
            stat.nlink > 0 && stat.ctime.sec < kernel.clocks().realtime().sec - SETTLED_SECONDS;
        if !is_settled || offset + range.len() > stat.size.next_multiple_of(PAGE_SIZE) {
            return None;
        }
        let changed = (stat.ctime.sec, stat.ctime.nsec);
        let piece =
            kernel.code.piece(Key { file: stat.identity(), changed, offset, len: range.len() });
        let may_copy = || kernel.code.take_room(range.len(), kernel.limits().memory());
        if let Some(sites) = piece.take_sites(range.len()).filter(|_| may_copy())
            && let Ok(copy) = PatchedCopy::new(host, offset, range.len(), &sites, entry)
        {
            let _old = piece.0.lock().copy.replace(Arc::new(copy));
        }
        let copy = piece.0.lock().copy.clone();
        let mut code = Self { range, piece, copy };
        if !code.trampolines().is_some_and(is_free) || task.task().is_traced() {
            code.copy = None;
        }
        Some(code)
    }

    /// `None` if the file itself is mapped, or if the patches have been taken.
    pub fn trampolines(&self) -> Option<GuestRange> {
        let start = self.copy.as_ref().and(self.range.start.0.checked_sub(TRAMPOLINES_DISTANCE))?;
        Some(GuestRange::at(GuestAddr(start), TRAMPOLINES_LEN))
    }

    /// The trampolines and the patched code, each with its place.
    pub fn parts(&self) -> Option<[(GuestRange, Source<'_>); 2]> {
        let (file, trampolines) = (&self.copy.as_ref()?.file, self.trampolines()?);
        let source = |offset| Source::Private(file, offset);
        Some([(trampolines, source(self.range.len())), (self.range, source(0))])
    }

    /// Whether `range` has any of the code or of its trampolines.
    pub(super) fn touches(&self, range: GuestRange) -> bool {
        self.trampolines().into_iter().chain([self.range]).any(|it| it.overlaps(range))
    }

    /// Hands each patch of the copy, with its site, over to the caller.
    pub(super) fn take_patches(&mut self) -> impl Iterator<Item = (GuestAddr, Patch)> {
        let distance = self.range.start - PLANNED_AT;
        let patches = self.copy.take().map(|copy| copy.patches.clone()).unwrap_or_default();
        patches.into_iter().map(move |(site, patch)| (site + distance, patch.moved(distance)))
    }

    /// The entry of the copy's patch that a thread at `ip` is inside.
    pub(super) fn entry_behind(&self, ip: GuestAddr) -> Option<GuestAddr> {
        let copy = self.copy.as_ref().filter(|_| self.touches(GuestRange::at(ip, 1)))?;
        let distance = self.range.start - PLANNED_AT;
        let (_, patch) =
            copy.patches.iter().find(|(_, patch)| patch.is_under_way(ip - distance))?;
        Some(patch.entry + distance)
    }

    pub(super) fn note_traps(&self, site: GuestAddr, count: u64) {
        let (mut learned, offset) = (self.piece.0.lock(), site - self.range.start);
        if learned.sites.len() < MOST_SITES && !*learned.sites.entry(offset).or_default() {
            learned.traps += count;
        }
    }
}

impl CodeCache {
    fn piece(&self, key: Key) -> Arc<Piece> {
        let mut pieces = self.pieces.lock();
        if pieces.len() >= MOST_PIECES {
            pieces.clear();
        }
        pieces.entry(key).or_default().clone()
    }

    /// Nothing is ever given back, since a stub could keep a copy mapped without saying so.
    fn take_room(&self, len: u64, memory: u64) -> bool {
        let most = MOST_COPIED.min(memory / MEMORY_DIVISOR);
        let add = |copied| Some(copied + len).filter(|&sum| sum <= most);
        self.copied.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).is_ok()
    }
}

impl Piece {
    /// The sites to patch, if it is time for a new copy of these `len` bytes.
    fn take_sites(&self, len: u64) -> Option<Vec<u64>> {
        let mut learned = self.0.lock();
        if learned.traps.unbounded_shr(learned.copies) < TRAPS_FOR_COPY + len / PAGE_SIZE {
            return None;
        }
        (learned.traps, learned.copies) = (0, learned.copies + 1);
        learned.sites.values_mut().for_each(|is_tried| *is_tried = true);
        Some(learned.sites.keys().copied().collect())
    }
}

impl PatchedCopy {
    /// Copies `len` bytes at `offset` of `original`, and patches the `sites` in them that it can.
    fn new(
        original: &HostFile,
        offset: u64,
        len: u64,
        sites: &[u64],
        entry: GuestAddr,
    ) -> Result<Self> {
        let file = HostFile::memory("ravelin-code", len + TRAMPOLINES_LEN)?;
        for start in (0..len).step_by(CHUNK) {
            with_scratch(CHUNK.min((len - start) as usize), |chunk| {
                let count = host_io::read(original, offset + start, chunk)?;
                let is_whole =
                    start + (count as u64).next_multiple_of(PAGE_SIZE) >= len || count == CHUNK;
                is_whole.then_some(()).ok_or(Errno::EIO)?;
                host_io::write_all(&file, start, &chunk[..count])
            })?;
        }
        let mut patches: Vec<(GuestAddr, Patch)> = Vec::new();
        for &site in sites {
            let start = site.saturating_sub(CONTEXT);
            let mut text = vec![0; (len.min(site + CONTEXT) - start) as usize];
            host_io::read(original, offset + start, &mut text)?;
            let (address, text_start) = (PLANNED_AT + site, PLANNED_AT + start);
            let nearby = patches.iter().filter(|(other, _)| address - *other < 2 * CONTEXT);
            let neighbours: &Vec<_> = &nearby.map(|(_, patch)| patch).collect();
            let used = patches.len() as u64 * TRAMPOLINE_LEN;
            let site = Site { address, number: 0, text, text_start, neighbours }.verify();
            let site = site.filter(|it| !NEVER_PATCHED.contains(&it.number));
            let trampoline = PLANNED_AT - TRAMPOLINES_DISTANCE + used;
            let Some(patch) = site.and_then(|it| patch::plan(it, trampoline, entry)) else {
                continue;
            };
            host_io::write_all(&file, len + used, &patch.code)?;
            for edit in &patch.edits {
                host_io::write_all(&file, edit.at - PLANNED_AT, &edit.new)?;
            }
            patches.push((address, patch));
        }
        tracing::debug!(len, sites = sites.len(), patched = patches.len(), "copied code");
        host_io::add_seals(&file, Seals::WRITE | Seals::SEAL)?;
        Ok(Self { file: Arc::new(file), patches })
    }
}

impl Editor<'_> {
    /// Maps the patched copy of `code` if there is one, and else `original`.
    pub(super) fn map_code(
        &mut self,
        mut code: Code,
        mapping: Mapping,
        original: Source,
        hints: Hints,
    ) -> Result<()> {
        match code.parts() {
            Some([(trampolines, first), (range, second)])
                if self.map(trampolines, Mapping::trampolines(), first, Hints::empty()).is_ok() =>
            {
                let mapped = self.map(range, mapping.marked(Marks::PATCHED_COPY), second, hints);
                mapped.inspect_err(|_| _ = self.unmap(trampolines))?
            }
            _ => {
                code.copy = None;
                self.map(code.range, mapping, original, hints)?
            }
        }
        self.patches.add(code);
        Ok(())
    }

    /// Has the host map the file itself wherever it maps a patched copy in `range`, before pages are
    /// dropped or added there. The patches have been undone, and what the guest has written stays.
    pub(super) fn leave_patched_copy(&self, range: GuestRange) -> Result<()> {
        let is_copy = |it: &Mapping| it.marks.contains(Marks::PATCHED_COPY);
        if !self.look(|map| map.within(range).any(|(_, it)| is_copy(it))) {
            return Ok(());
        }
        for (range, mapping) in
            self.look(|map| map.pieces(range)).into_iter().filter(|it| is_copy(&it.1))
        {
            let Object::File(file) = &mapping.object else { continue };
            let Backing::Host(host) = file.backing(self.task)? else { continue };
            let (space, mut bytes) = (self.memory.space()?, vec![0; range.len() as usize]);
            space.force_read(range.start, &mut bytes)?;
            let source = Source::Private(&host, mapping.offset_at(range.start));
            self.order(Change::Map { range, prot: mapping.prot, source, hints: Hints::empty() })?;
            self.record(range, |map| map.update(range, |it| it.marks -= Marks::PATCHED_COPY));
            space.force_write(range.start, &bytes)?;
        }
        Ok(())
    }
}
