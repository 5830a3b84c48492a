//! Open regular files of FUSE. Each read and write goes to the server, unless the file is mapped.

use std::hash::BuildHasher;
use std::sync::{Arc, OnceLock};

use ravelin_abi::fs::{AllocateFlags, MAX_OFFSET};
use ravelin_abi::fuse::{CloseIn, OpenReplyFlags, TransferIn, opcode};
use ravelin_abi::{Errno, Result};

use super::Node;
use super::pages::Pages;
use super::remote::{Handle, in_pieces};
use crate::CurrentTask;
use crate::snapshot::Persist;
use crate::vfs::{Allocation, Backing, File, FileOps, LockOwner, Shape};

#[derive(Persist)]
pub struct OpenFile {
    handle: Arc<Handle>,
    /// Set once this file has been mapped. A mapping keeps it open.
    pages: OnceLock<Arc<Pages>>,
}

impl OpenFile {
    pub(super) fn new(handle: Arc<Handle>) -> Self {
        Self { handle, pages: OnceLock::new() }
    }

    /// Whether the file's size says nothing of its contents, as in a file that is made up when read.
    fn is_direct(&self) -> bool {
        self.handle.has(OpenReplyFlags::DIRECT_IO)
    }

    fn size(&self, task: &CurrentTask, node: &Node) -> Result<u64> {
        Ok(node.current_attributes(task, Some(&self.handle))?.size)
    }

    fn write_back(task: &CurrentTask, node: &Node) -> Result<()> {
        if node.pages().map_or(Ok(false), |it| it.write_back(task))? {
            node.expire_attributes();
        }
        Ok(())
    }
}

impl FileOps for OpenFile {
    fn shape(&self) -> Shape {
        Shape::Seekable
    }

    fn is_stored(&self) -> bool {
        true
    }

    fn read(&self, task: &CurrentTask, file: &File, at: u64, buffer: &mut [u8]) -> Result<usize> {
        let node = Node::of(file.inode())?;
        if self.is_direct() {
            return self.handle.read(task, at, buffer);
        }
        if let Some(outcome) = node.pages().and_then(|it| it.read(at, buffer)) {
            return outcome;
        }
        let is_within = at.saturating_add(buffer.len() as u64) <= node.last_attributes().size;
        let left = if is_within { u64::MAX } else { self.size(task, node)?.saturating_sub(at) };
        let len = left.min(buffer.len() as u64) as usize;
        self.handle.read(task, at, &mut buffer[..len])
    }

    fn write(&self, task: &CurrentTask, file: &File, at: u64, bytes: &[u8]) -> Result<usize> {
        let (node, handle) = (Node::of(file.inode())?, &self.handle);
        let most = handle.connection().terms(task)?.max_write();
        let outcome = in_pieces(bytes.len(), most, |done, len| {
            let plain = handle.transfer(at + done as u64, len);
            let arguments = TransferIn { open_flags: file.flags().bits(), ..plain };
            handle.write(task, handle.write_request(arguments, &bytes[done..][..len]), len)
        });
        node.expire_attributes();
        match outcome? {
            0 if !self.is_direct() => Err(Errno::EIO),
            count => {
                node.pages().map_or(Ok(()), |it| it.write(task, at, &bytes[..count])).and(Ok(count))
            }
        }
    }

    fn append(&self, task: &CurrentTask, file: &File, bytes: &[u8]) -> Result<(u64, usize)> {
        let node = Node::of(file.inode())?;
        let _only_appender = file.inode().fs().gate(task, node)?;
        let end = self.size(task, node)?;
        if end.saturating_add(bytes.len() as u64) > MAX_OFFSET {
            return Err(Errno::EFBIG);
        }
        Ok((end, self.write(task, file, end, bytes)?))
    }

    fn truncate(&self, task: &CurrentTask, file: &File, size: u64) -> Result<()> {
        Node::of(file.inode())?.resize(task, size, Some(&self.handle))
    }

    fn close(&self, task: Option<&CurrentTask>, file: &File, table: LockOwner) -> Result<()> {
        let (node, connection) = (Node::of(file.inode())?, self.handle.connection());
        let (LockOwner::Table(owner) | LockOwner::File(owner)) = table;
        let lock_owner = connection.scrambler.hash_one(owner);
        let arguments = CloseIn { handle: self.handle.id(), lock_owner, ..CloseIn::default() };
        let request = self.handle.request(opcode::FLUSH).with(&arguments);
        let is_wanted =
            !self.handle.has(OpenReplyFlags::NO_FLUSH) && !connection.lacks(opcode::FLUSH);
        let Some(task) = task else {
            return if is_wanted { connection.post(request) } else { Ok(()) };
        };
        Self::write_back(task, node)?;
        if is_wanted {
            // A process that has changed its user must still be able to close what it has open.
            match connection.call_optional(task, request) {
                Err(Errno::EOVERFLOW) => {}
                outcome => _ = outcome?,
            }
        }
        Ok(())
    }

    fn prepare_mapping(&self, task: &CurrentTask, file: &File, is_shared: bool) -> Result<()> {
        if is_shared && self.is_direct() {
            return Err(Errno::ENODEV);
        }
        let node = Node::of(file.inode())?;
        let pages = self.pages.get().cloned().unwrap_or_else(|| {
            let mut state = node.state.lock();
            let pages = state.pages.upgrade().unwrap_or_default();
            state.pages = Arc::downgrade(&pages);
            pages
        });
        let _only_filler = file.inode().fs().gate(task, &*pages)?;
        pages.fill(task, &self.handle, &node.current_attributes(task, Some(&self.handle))?)?;
        if is_shared && file.flags().can_write() {
            pages.allow_stores(&self.handle)?;
        }
        self.pages.get_or_init(|| pages.clone());
        Ok(())
    }

    fn finish_mapping(&self, task: &CurrentTask, file: &File) -> Result<()> {
        Self::write_back(task, Node::of(file.inode())?)
    }

    fn backing(&self, task: &CurrentTask, file: &File) -> Result<Backing> {
        let pages = self.pages.get().ok_or(Errno::ENODEV)?;
        pages.host_file(task, file.flags().can_write()).map(Backing::Host)
    }

    fn sync(&self, task: &CurrentTask, file: &File, data_only: bool) -> Result<()> {
        Self::write_back(task, Node::of(file.inode())?)?;
        self.handle.sync(task, data_only)
    }

    fn allocate(&self, task: &CurrentTask, file: &File, range: Allocation) -> Result<()> {
        let (node, Allocation { mode, at, len }) = (Node::of(file.inode())?, range);
        if !(AllocateFlags::KEEP_SIZE | AllocateFlags::PUNCH_HOLE).contains(mode) {
            return Err(Errno::EOPNOTSUPP);
        }
        let arguments = [self.handle.id(), at, len, mode.bits().into()];
        let request = self.handle.request(opcode::FALLOCATE).with(&arguments);
        self.handle.connection().call_optional(task, request)?.ok_or(Errno::EOPNOTSUPP)?;
        node.expire_attributes();
        node.pages().map_or(Ok(()), |it| it.allocate(task, range))
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        self.pages.get().inspect(|it| it.write_back_later(0));
    }
}
