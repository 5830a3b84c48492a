//! A restored file stays in its snapshot, where all copies share it, until it is changed or mapped. It
//! is then written as a guest would write it, so the restoring side's limits decide where it goes.

use ravelin_abi::Errno;
use ravelin_abi::fs::{AllocateFlags, Seals};

use super::{Contents, Store};
use crate::CurrentTask;
use crate::snapshot::{Error, Loader, Part, Persist, Result, Saver, ensure};
use crate::vfs::Allocation;

impl Persist for Contents {
    fn save(&self, to: &mut Saver) -> Result<()> {
        let Self {
            store,
            written,
            size,
            seals,
            stays_in_memory,
            is_huge,
            reach,
            // These follow from the rest.
            is_prepaid: _,
            guessed: _,
            charge: _,
        } = self;
        // Room that was allocated reads as a hole, and only the count of blocks tells of it.
        let allocated = if self.blocks()? * 512 >= *reach { *reach } else { 0 };
        to.put(&(*size, *seals, [*stays_in_memory, *is_huge], allocated))?;
        match store {
            Store::Host { read_write, .. } => return to.put_contents(read_write),
            Store::Saved(..) => self.for_each_chunk(*size, |at, chunk| to.put_extent(at, chunk))?,
            Store::Heap(bytes) => {
                let mut end = 0;
                while let Some(start) = written.next(end, *size, true) {
                    end = written.next(start, *size, false).unwrap_or(*size);
                    to.put_extent(start, &bytes[start as usize..end as usize])?;
                }
            }
        }
        to.end_extents()
    }

    fn load(from: &mut Loader) -> Result<Self> {
        let ((size, seals, [stays_in_memory, is_huge], allocated), task): ((u64, _, _, u64), _) =
            (from.take()?, from.task()?);
        ensure(size.max(allocated) <= i64::MAX as u64)?;
        let mut contents = Self { stays_in_memory, ..Self::sealable(&task, Seals::empty()) };
        let is_plain = !stays_in_memory && allocated <= size;
        if let Some((part, position)) =
            is_plain.then(|| from.take_dense(size)).transpose()?.flatten()
        {
            contents.charge.resize([0, size]).map_err(Error::too_large)?;
            (contents.store, contents.size) = (Store::Saved(part, position), size);
        } else {
            from.take_extents(|offset, bytes| contents.write_all(&task, offset, bytes))?;
            contents.resize(&task, size)?;
            let mode = AllocateFlags::KEEP_SIZE;
            (allocated > 0)
                .then(|| contents.allocate(&task, Allocation { mode, at: 0, len: allocated }))
                .transpose()?;
        }
        contents.add_seals(seals)?;
        Ok(contents.of_huge_pages(is_huge))
    }
}

impl Contents {
    pub(super) fn is_saved(&self) -> bool {
        matches!(self.store, Store::Saved(..))
    }

    /// If the file is still in a snapshot, gives it a copy of its first `len` bytes in place of that.
    pub(super) fn leave_snapshot(&mut self, task: &CurrentTask, len: u64) -> Result<(), Errno> {
        if !self.is_saved() {
            return Ok(());
        }
        let mut own = Self { seals: self.seals, ..Self::new(task) };
        // The copy may need the room that this is charged for.
        self.charge.settle([0; 2]);
        let copied = self.for_each_chunk(len, |offset, chunk| own.write_all(task, offset, chunk));
        copied.map(|()| *self = own).or_else(|errno| self.recount().and(Err(errno)))
    }

    fn for_each_chunk<E: From<Errno>>(
        &self,
        len: u64,
        mut each: impl FnMut(u64, &[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut buffer, mut offset) = (vec![0; len.min(Part::CHUNK as u64) as usize], 0);
        while offset < len {
            let wanted = buffer.len().min((len - offset) as usize);
            let count = Some(self.read(offset, &mut buffer[..wanted])?)
                .filter(|&it| it > 0)
                .ok_or(Errno::EIO)?;
            each(offset, &buffer[..count])?;
            offset += count as u64;
        }
        Ok(())
    }

    fn write_all(
        &mut self,
        task: &CurrentTask,
        mut offset: u64,
        mut bytes: &[u8],
    ) -> Result<(), Errno> {
        while !bytes.is_empty() {
            let len =
                Some(self.write(task, offset, bytes)?).filter(|&len| len > 0).ok_or(Errno::EIO)?;
            (offset, bytes) = (offset + len as u64, &bytes[len..]);
        }
        Ok(())
    }
}
