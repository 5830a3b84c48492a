//! What a guest says and asks about its mappings: madvise(2), mlock(2), mincore(2) and msync(2).

use ravelin_abi::memory::{Prot, SyncFlags};
use ravelin_abi::process::{Caps, Resource};
use ravelin_abi::{Errno, GuestAddr, GuestRange, PAGE_SIZE, Result};
use ravelin_platform::{Change, GUEST_RANGE};

use super::mmap::page_range;
use super::{Editor, Mapping, Marks, Object};
use crate::CurrentTask;
use crate::user::UserPtr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Advice {
    /// About speed alone. The host is not told.
    Hint,
    /// `MADV_DONTNEED`, which refuses locked pages unless told otherwise.
    Discard {
        even_locked: bool,
    },
    /// `MADV_FREE`.
    Free,
    /// `MADV_REMOVE`.
    Punch,
    /// Checks that the pages allow this access.
    Populate(Prot),
    Mark(Marks, bool),
}

impl Advice {
    fn check(self, mapping: &Mapping) -> Result<()> {
        let is_locked = mapping.marks.contains(Marks::LOCKED);
        let is_anonymous = mapping.object == Object::Anonymous;
        match self {
            Self::Discard { even_locked: false } | Self::Free | Self::Punch if is_locked => {
                Err(Errno::EINVAL)
            }
            Self::Free | Self::Mark(Marks::WIPED_ON_FORK, true) if !is_anonymous => {
                Err(Errno::EINVAL)
            }
            Self::Punch if is_anonymous => Err(Errno::EINVAL),
            Self::Punch if !mapping.is_shared() || !mapping.rights.contains(Prot::WRITE) => {
                Err(Errno::EACCES)
            }
            Self::Populate(access) if !mapping.prot.contains(access) => Err(Errno::EINVAL),
            _ => Ok(()),
        }
    }
}

impl CurrentTask {
    /// Acts on what is mapped of the range, and then fails if that was not all of it.
    pub fn advise(&self, start: GuestAddr, len: u64, advice: Advice) -> Result<()> {
        let range = page_range(start, len, Errno::EINVAL)?;
        self.edit_memory(|editor| {
            for (part, mapping) in editor.look(|map| map.pieces(range.intersect(GUEST_RANGE))) {
                if let Advice::Populate(_) = advice {
                    // Unlike other advice, this stops at the first hole.
                    editor.check_mapped(GuestRange { end: part.end, ..range })?;
                }
                advice.check(&mapping)?;
                match advice {
                    Advice::Hint | Advice::Populate(_) => {}
                    Advice::Discard { .. } | Advice::Free => editor.discard(part)?,
                    Advice::Punch => editor.order(Change::Punch(part))?,
                    Advice::Mark(marks, on) => editor.mark(part, marks, on)?,
                }
            }
            editor.check_mapped(range)
        })
    }

    /// A child's first act: the host's fork knows nothing of these marks.
    pub(crate) fn apply_fork_advice(&self) -> Result<()> {
        self.edit_memory(|editor| {
            let special = Marks::NOT_FORKED | Marks::WIPED_ON_FORK | Marks::LOCKED;
            let marked: Vec<_> = editor.look(|map| {
                map.all()
                    .filter(|(_, it)| it.marks.intersects(special))
                    .map(|(range, it)| (range, it.marks))
                    .collect()
            });
            editor.memory.map.write().future_marks = Marks::empty();
            marked.into_iter().try_for_each(|(range, marks)| {
                editor.mark(range, Marks::LOCKED, false)?;
                match marks {
                    _ if marks.contains(Marks::NOT_FORKED) => editor.unmap(range),
                    _ if marks.contains(Marks::WIPED_ON_FORK) => editor.discard(range),
                    _ => Ok(()),
                }
            })
        })
    }

    /// Locks or unlocks pages, as far as the guest can tell. The host may still swap them out.
    pub fn lock_memory(&self, start: GuestAddr, len: u64, locked: bool) -> Result<()> {
        let range = GuestRange::pages(start, len).ok_or(Errno::EINVAL)?;
        self.edit_memory(|editor| {
            if locked {
                let elsewhere = editor.look(|map| {
                    let locked = map.all().filter(|(_, it)| it.marks.contains(Marks::LOCKED));
                    locked.map(|(whole, _)| whole.len() - whole.intersect(range).len()).sum::<u64>()
                });
                editor.check_may_lock(elsewhere.saturating_add(range.len()))?;
            }
            editor.mark(editor.look(|map| map.prefix(range, |_| true)), Marks::LOCKED, locked)?;
            editor.check_mapped(range)
        })
    }

    /// Says which mappings are locked: those that exist, if given, and those to come.
    pub fn lock_all_memory(&self, current: Option<bool>, future: bool) -> Result<()> {
        self.edit_memory(|editor| {
            if current != Some(false) {
                editor.check_may_lock(
                    current.map_or(0, |_| editor.look(|map| map.total(|_| true))),
                )?;
            }
            editor.memory.map.write().future_marks.set(Marks::LOCKED, future);
            current.map_or(Ok(()), |locked| editor.mark(GUEST_RANGE, Marks::LOCKED, locked))
        })
    }

    /// mincore(2). The pages of files count as resident, as Linux has it for a caller that must not
    /// learn what others have read.
    pub fn report_residency(&self, start: GuestAddr, len: u64, to: UserPtr<u8>) -> Result<()> {
        const PAGES_AT_ONCE: usize = 1024;
        let range = page_range(start, len, Errno::ENOMEM)?;
        let (pieces, mapped) =
            self.edit_memory(|it| (it.look(|map| map.pieces(range)), it.check_mapped(range)));
        mapped?;
        for (part, mapping) in pieces {
            for first in (part.start.0..part.end.0).step_by(PAGES_AT_ONCE * PAGE_SIZE as usize) {
                let mut pages =
                    vec![1; PAGES_AT_ONCE.min(((part.end.0 - first) / PAGE_SIZE) as usize)];
                if matches!(mapping.object, Object::Anonymous | Object::SharedMemory(_)) {
                    self.context().residency(GuestAddr(first), &mut pages)?;
                }
                self.write_array(to.at(((first - start.0) / PAGE_SIZE) as usize), &pages)?;
            }
        }
        Ok(())
    }

    /// Mappings share the host's page cache with `read` and `write`, so only `MS_SYNC` has work to do.
    pub fn sync_memory(&self, start: GuestAddr, len: u64, flags: SyncFlags) -> Result<()> {
        let range = page_range(start, len, Errno::ENOMEM)?;
        if flags.contains(SyncFlags::ASYNC | SyncFlags::SYNC) {
            return Err(Errno::EINVAL);
        }
        let (pieces, mapped) =
            self.edit_memory(|it| (it.look(|map| map.pieces(range)), it.check_mapped(range)));
        for (_, mapping) in pieces {
            if flags.contains(SyncFlags::INVALIDATE) && mapping.marks.contains(Marks::LOCKED) {
                return Err(Errno::EBUSY);
            }
            if let Object::File(file) = &mapping.object
                && flags.contains(SyncFlags::SYNC)
                && mapping.is_shared()
            {
                file.ops().sync(self, file, true)?;
            }
        }
        mapped
    }
}

impl Editor<'_> {
    fn discard(&mut self, range: GuestRange) -> Result<()> {
        self.retire_patches(range);
        self.order(Change::Discard(range))
    }

    fn mark(&self, range: GuestRange, marks: Marks, on: bool) -> Result<()> {
        self.check_split(range)?;
        self.record(range, |map| map.update(range, |mapping| mapping.marks.set(marks, on)));
        Ok(())
    }

    fn check_mapped(&self, range: GuestRange) -> Result<()> {
        self.look(|map| map.is_mapped(range)).then_some(()).ok_or(Errno::ENOMEM)
    }

    pub(super) fn may_lock_without_limit(&self) -> bool {
        self.task.credentials().has(Caps::IPC_LOCK)
    }

    fn check_may_lock(&self, total: u64) -> Result<()> {
        match self.task.process().limit(Resource::LockedMemory).soft {
            _ if self.may_lock_without_limit() => Ok(()),
            0 => Err(Errno::EPERM),
            limit if total > limit => Err(Errno::ENOMEM),
            _ => Ok(()),
        }
    }
}
