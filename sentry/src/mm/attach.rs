//! Attaching and detaching System V segments: shmop(2).

use ravelin_abi::ipc::AttachFlags;
use ravelin_abi::memory::{MapFlags, Prot};
use ravelin_abi::{Errno, GuestAddr, GuestRange, PAGE_SIZE, Result};
use ravelin_platform::{GUEST_RANGE, Hints, Source};

use super::segment::now;
use super::{Mapping, Marks, Object};
use crate::CurrentTask;

impl CurrentTask {
    pub fn attach(&self, id: i32, address: GuestAddr, flags: AttachFlags) -> Result<GuestAddr> {
        let (start, replaces) = (address.page_down(), flags.contains(AttachFlags::REMAP));
        if (start != address && !flags.contains(AttachFlags::RND)) || (start.is_null() && replaces)
        {
            return Err(Errno::EINVAL);
        }
        let segment = self.kernel().segments().find(self.kernel(), id)?;
        let (writes, runs) =
            (!flags.contains(AttachFlags::RDONLY), flags.contains(AttachFlags::EXEC));
        segment.check_access(self, 0o4 | u32::from(writes) << 1 | u32::from(runs))?;
        let (rights, host) = match writes {
            true => (Prot::all(), &segment.read_write),
            false => (Prot::READ_EXEC, &segment.read_only),
        };
        let prot = if runs { rights } else { rights - Prot::EXEC };
        let placement = match () {
            _ if address.is_null() => MapFlags::empty(),
            _ if replaces => MapFlags::FIXED,
            _ => MapFlags::FIXED_NOREPLACE,
        };
        let len = segment.status.lock().size.next_multiple_of(PAGE_SIZE);
        let mapping = Mapping::of(Object::Segment(segment.clone()), prot, rights);
        let start = self.edit_memory(|editor| {
            let range = editor.place(start, len, placement);
            let range = range.map_err(|it| if it == Errno::EEXIST { Errno::EINVAL } else { it })?;
            let mapping = mapping.marked(Marks::SHARED).placed(range.start, 0);
            editor
                .map(range, mapping, Source::Shared(host, 0), Hints::empty())
                .map(|()| range.start)
        })?;
        let (now, mut status) = (now(self), segment.status.lock());
        (status.attached, status.last_user) = (now, self.process().pid());
        Ok(start)
    }

    /// Unmaps whatever is left of the segment that was attached at `address`.
    pub fn detach(&self, address: GuestAddr) -> Result<()> {
        let segment = self.edit_memory(|editor| {
            let above = GuestRange::new(address.min(GUEST_RANGE.end), GUEST_RANGE.end);
            let parts: Vec<_> = editor.look(|map| {
                let parts = map.within(above).filter_map(|(part, mapping)| {
                    let Object::Segment(segment) = &mapping.object else { return None };
                    let is_part = mapping.offset_at(part.start) == part.start - address;
                    is_part.then(|| (part, segment.clone()))
                });
                parts.collect()
            });
            let (_, first) = parts.first().ok_or(Errno::EINVAL)?;
            let mut own = parts.iter().filter(|(_, segment)| segment.id == first.id);
            own.try_for_each(|(part, _)| editor.unmap(*part)).map(|()| first.clone())
        })?;
        let (now, mut status) = (now(self), segment.status.lock());
        (status.detached, status.last_user) = (now, self.process().pid());
        Ok(())
    }
}
