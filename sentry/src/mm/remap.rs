//! Resizing and moving a mapping: mremap(2).

use ravelin_abi::memory::{MapFlags, RemapFlags};
use ravelin_abi::{Errno, GuestAddr, GuestRange, PAGE_SIZE, Result};
use ravelin_platform::{Change, GUEST_RANGE, Hints, Source};

use super::{Editor, Mapping, Object};
use crate::CurrentTask;

impl CurrentTask {
    pub fn remap(
        &self,
        start: GuestAddr,
        old_len: u64,
        new_len: u64,
        flags: RemapFlags,
        target: GuestAddr,
    ) -> Result<GuestAddr> {
        let round = |len: u64| len.checked_next_multiple_of(PAGE_SIZE).unwrap_or(0);
        let (old, len) = (GuestRange::at(start, round(old_len)), round(new_len));
        let (must_move, keeps_old) = (
            flags.intersects(RemapFlags::FIXED | RemapFlags::DONTUNMAP),
            flags.contains(RemapFlags::DONTUNMAP),
        );
        let wanted = GuestRange::at(target, len);
        let is_invalid = !start.is_page_aligned()
            || !(1..GUEST_RANGE.end.0).contains(&len)
            || (keeps_old && old.len() != len)
            || (must_move && !flags.contains(RemapFlags::MAYMOVE))
            || (must_move
                && (!target.is_page_aligned()
                    || wanted.end > GUEST_RANGE.end
                    || wanted.overlaps(old)));
        if is_invalid {
            return Err(Errno::EINVAL);
        }
        self.edit_memory(|editor| {
            let (whole, mapping) = editor.memory.mapping_at(start).ok_or(Errno::EFAULT)?;
            let kept = GuestRange::at(start, old.len().min(len));
            let cut = GuestRange::new(kept.end, old.end);
            if !must_move && len <= old.len() {
                return editor.unmap(cut).map(|()| start);
            }
            if flags == RemapFlags::MAYMOVE | RemapFlags::FIXED
                && old.len() == len
                && !whole.covers(old)
            {
                return editor.move_several(old, target).map(|()| target);
            }
            if !whole.covers(kept) || matches!(mapping.object, Object::Vdso | Object::Trampolines) {
                return Err(Errno::EFAULT);
            }
            if (kept.is_empty() && !mapping.is_shared())
                || (keeps_old && mapping.object != Object::Anonymous)
            {
                return Err(Errno::EINVAL);
            }
            editor.check_growth(
                &mapping,
                if keeps_old { len } else { len - kept.len() },
                GuestRange::default(),
            )?;

            let in_place = GuestRange::at(start, len);
            let has_room = editor.look(|map| map.is_free(GuestRange::new(kept.end, in_place.end)));
            let new = match () {
                _ if flags.contains(RemapFlags::FIXED) => {
                    editor.place(target, len, MapFlags::FIXED)?
                }
                _ if keeps_old => editor.place(target, len, MapFlags::empty())?,
                _ if has_room => in_place,
                _ if flags.contains(RemapFlags::MAYMOVE) => {
                    editor.place(GuestAddr::NULL, len, MapFlags::empty())?
                }
                _ => return Err(Errno::ENOMEM),
            };
            editor.unmap(cut)?;
            editor.relocate(kept, new, mapping.clone())?;
            if keeps_old {
                editor.map(kept, mapping, Source::Zero, Hints::empty())?;
            }
            Ok(new.start)
        })
    }
}

impl Editor<'_> {
    /// Moves each mapping in `from`. Where that has a hole, what is at the target stays.
    fn move_several(&mut self, from: GuestRange, target: GuestAddr) -> Result<()> {
        for (part, mapping) in self.look(|map| map.pieces(from.intersect(GUEST_RANGE))) {
            if matches!(mapping.object, Object::Vdso | Object::Trampolines) {
                return Err(Errno::EFAULT);
            }
            let to =
                self.place(target + (part.start.0 - from.start.0), part.len(), MapFlags::FIXED)?;
            self.relocate(part, to, mapping)?;
        }
        Ok(())
    }

    fn relocate(&mut self, from: GuestRange, to: GuestRange, mapping: Mapping) -> Result<()> {
        self.retire_patches(from);
        self.retire_patches(to);
        match self.order(Change::Move { from, to }) {
            // The host may keep apart what our map has merged.
            Err(Errno::EFAULT) if mapping.object == Object::Anonymous => {
                self.move_in_pieces(from, to, &mapping)?
            }
            moved => moved?,
        }
        let offset = mapping.offset_at(from.start);
        self.record(from, |map| map.remove(from));
        self.record(to, |map| map.insert(to, mapping.placed(to.start, offset)));
        Ok(())
    }

    /// Does what a move does, in pieces small enough for the host to take.
    fn move_in_pieces(&self, from: GuestRange, to: GuestRange, mapping: &Mapping) -> Result<()> {
        let added = GuestRange::new(to.start + from.len(), to.end);
        if !added.is_empty() {
            self.order(Change::Map {
                range: added,
                prot: mapping.prot,
                source: Source::Zero,
                hints: Hints::empty(),
            })?;
        }
        let mut done = if from.start == to.start { from.len() } else { 0 };
        let mut step = from.len();
        while done < from.len() {
            let piece =
                |whole: GuestRange| GuestRange::at(whole.start + done, step.min(from.len() - done));
            match self.order(Change::Move { from: piece(from), to: piece(to) }) {
                Err(Errno::EFAULT) if step > PAGE_SIZE => {
                    step = (step / 2).next_multiple_of(PAGE_SIZE)
                }
                moved => (done, step) = moved.map(|()| (done + piece(from).len(), step * 2))?,
            }
        }
        Ok(())
    }
}
