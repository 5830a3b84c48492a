//! The program break: brk(2).

use ravelin_abi::memory::Prot;
use ravelin_abi::{Errno, GuestAddr, GuestRange, PAGE_SIZE, Result};
use ravelin_platform::{Hints, Source};

use super::{Editor, Mapping};
use crate::CurrentTask;

impl CurrentTask {
    /// Gives the break, which stays where it was if it cannot be moved to `end`.
    pub fn set_heap_end(&self, end: GuestAddr) -> GuestAddr {
        self.edit_memory_deferring(|editor| {
            if editor.resize_heap(end).is_ok() {
                editor.set_heap_end_on_failure(editor.memory.heap_end());
                editor.memory.map.write().heap_end = end;
            }
            editor.memory.heap_end()
        })
    }
}

impl Editor<'_> {
    fn resize_heap(&mut self, end: GuestAddr) -> Result<()> {
        let (old, new) =
            self.memory.heap_end().page_up().zip(end.page_up()).ok_or(Errno::ENOMEM)?;
        if end < self.memory.image.heap_start {
            return Err(Errno::ENOMEM);
        }
        if new <= old {
            return self.unmap(GuestRange::new(new, old));
        }
        // Linux keeps a page between the heap and the next mapping.
        let with_gap = GuestRange::at(old, (new - old).saturating_add(PAGE_SIZE));
        if !self.look(|map| map.is_free(with_gap)) {
            return Err(Errno::ENOMEM);
        }
        let mapping = Mapping::anonymous(Prot::READ_WRITE);
        self.map(GuestRange::new(old, new), mapping, Source::Zero, Hints::empty())
    }
}
