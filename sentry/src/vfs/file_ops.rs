//! What each kind of open file implements.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use ravelin_abi::fs::{AllocateFlags, Whence};
use ravelin_abi::poll::Events;
use ravelin_abi::{Errno, GuestAddr, Result};
use ravelin_platform::HostFile;

use super::{Attributes, DirEntry, File, LockOwner};
use crate::CurrentTask;
use crate::snapshot::{Persist, SavedFile};
use crate::wait::Watcher;

/// The memory behind a mapping of a file.
pub enum Backing {
    /// Writable only if the guest opened the file for writing.
    Host(Arc<HostFile>),
    /// Fresh zeroed memory, as from `/dev/zero`.
    Zero,
}

/// How a file's data is laid out, which decides how [`File`] reads and writes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Persist)]
pub enum Shape {
    /// Bytes at offsets, and never a wait: regular files, also those of `/proc`.
    Seekable,
    /// As `Seekable`, but host processes share the position, so [`FileOps::seek`] keeps it: a
    /// standard stream that is a file.
    Shared,
    /// Takes any offset and ignores it, and never a wait: `/dev/null`, `/dev/zero`.
    Endless,
    /// Bytes in order: pipes, terminals, stream sockets. A blocking write goes on until all is
    /// taken, and `EPIPE` comes with `SIGPIPE`.
    Stream,
    /// Each read or write is one whole operation: datagrams, eventfds.
    Messages,
}

impl Shape {
    /// The offset that tells a [`Shape::Shared`] file to use its position.
    pub const SHARED_POSITION: u64 = u64::MAX;
}

/// The arguments of `fallocate`. The range ends within the largest offset.
#[derive(Clone, Copy)]
pub struct Allocation {
    pub mode: AllocateFlags,
    pub at: u64,
    pub len: u64,
}

/// The outcome of opening an inode, a device or a FIFO.
pub type Opened = Result<Box<dyn FileOps>>;

/// What an open file does. Nothing here blocks: it fails with `EAGAIN`, and [`File`] waits. The
/// exception is a file system that [waits](super::FileSystem::waits) for a guest process.
///
/// The value is dropped at the last close. The access mode has been checked before any call.
#[allow(unused_variables)]
pub trait FileOps: Any + Send + Sync + SavedFile {
    /// Called on a restored file once the whole kernel is there, to take up again what was not saved.
    fn restored(&self, task: &CurrentTask, file: &File) -> Result<()> {
        Ok(())
    }

    /// Whether the file was restored without the host's file that it stood for.
    fn is_stale(&self) -> bool {
        false
    }

    /// What a message calls the file, if its path says nothing.
    fn description(&self) -> Option<String> {
        None
    }

    /// Asked once, when the file is opened.
    fn shape(&self) -> Shape {
        Shape::Stream
    }

    /// The offset `at` means something only to a [`Shape::Seekable`] file. `buffer` is empty only for
    /// [`Shape::Messages`].
    fn read(&self, task: &CurrentTask, file: &File, at: u64, buffer: &mut [u8]) -> Result<usize> {
        Err(Errno::EINVAL)
    }

    /// How much a read can deliver from a [`Shape::Stream`] into a buffer that goes bad after `room`
    /// bytes.
    fn deliverable(&self, room: usize) -> usize {
        room
    }

    /// May take only some of `bytes`, which is empty only for [`Shape::Messages`] and for a file
    /// that [takes empty writes](Self::takes_empty_writes).
    fn write(&self, task: &CurrentTask, file: &File, at: u64, bytes: &[u8]) -> Result<usize> {
        Err(Errno::EINVAL)
    }

    /// Writes at the end of a [`Shape::Seekable`] file. Returns where that was, and the count.
    fn append(&self, task: &CurrentTask, file: &File, bytes: &[u8]) -> Result<(u64, usize)> {
        let end = file.inode().attributes(task)?.size;
        Ok((end, self.write(task, file, end, bytes)?))
    }

    /// Whether this is a file that a file system stores, as `O_DIRECT` and `cachestat` ask.
    fn is_stored(&self) -> bool {
        false
    }

    /// Whether a read may change the access time that the guest sees.
    fn keeps_access_time(&self, file: &File) -> bool {
        true
    }

    /// The file's own lines in `fdinfo`.
    fn details(&self, reader: &CurrentTask) -> String {
        String::new()
    }

    /// Whether writes succeed without their bytes being looked at, as on `/dev/null`.
    fn discards_writes(&self) -> bool {
        false
    }

    /// Whether a write of no bytes still reaches [`Self::write`], and so can fail.
    fn takes_empty_writes(&self) -> bool {
        false
    }

    /// Whether a `splice` from this file waits for it even if the call or its pipe is non-blocking.
    fn always_waits_in_splice(&self) -> bool {
        false
    }

    /// `lseek` for a [`Shape::Shared`], [`Shape::Stream`] or [`Shape::Messages`].
    fn seek(&self, offset: i64, whence: Whence) -> Result<u64> {
        Err(Errno::ESPIPE)
    }

    /// Whether `lseek` can find the end of a [`Shape::Seekable`] file, and its holes.
    fn has_end(&self) -> bool {
        true
    }

    /// The first offset from `offset` on that is in data, or in a hole. `offset` is below `size`.
    fn next_extent(&self, file: &File, offset: u64, size: u64, hole: bool) -> Result<u64> {
        Ok(if hole { size } else { offset })
    }

    /// The file's current attributes. Overridden where the open file is faster to ask than the inode.
    fn attributes(&self, task: &CurrentTask, file: &File) -> Result<Attributes> {
        file.inode().refresh(task);
        file.inode().attributes(task)
    }

    fn readiness(&self, task: &CurrentTask) -> Events {
        Events::READABLE | Events::WRITABLE
    }

    /// Whether the file's readiness changes, even if its shape says otherwise.
    fn can_be_polled(&self) -> bool {
        false
    }

    /// Called whenever a descriptor of the file is closed in `table`.
    fn flush(&self, table: LockOwner) {}

    /// Follows [`Self::flush`] in a file system that [waits](super::FileSystem::waits). There is a
    /// `task` if the descriptor is closed by name, and only then may this wait.
    fn close(&self, task: Option<&CurrentTask>, file: &File, table: LockOwner) -> Result<()> {
        Ok(())
    }

    /// Sets the size of a regular file.
    fn truncate(&self, task: &CurrentTask, file: &File, size: u64) -> Result<()> {
        file.inode().ops().truncate(task, file.inode(), size)
    }

    /// Every entry but `.` and `..` of [a directory](super::InodeOps::open_directory).
    fn list(&self, task: &CurrentTask, file: &File) -> Result<Vec<DirEntry>> {
        Err(Errno::ENOTDIR)
    }

    /// Subscribes to the queues that are notified when readiness may have changed.
    fn watch(&self, task: &CurrentTask, watcher: &mut Watcher) {}

    /// How long a read (`Events::READABLE`) or a write waits: `SO_RCVTIMEO` and `SO_SNDTIMEO`.
    fn timeout(&self, direction: Events) -> Option<Duration> {
        None
    }

    /// Handles the requests that are specific to this kind of file. May block.
    fn ioctl(&self, task: &CurrentTask, file: &File, request: u32, arg: GuestAddr) -> Result<u64> {
        Err(Errno::ENOTTY)
    }

    /// Handles `F_GETPIPE_SZ` and `F_SETPIPE_SZ`.
    fn fcntl(&self, task: &CurrentTask, command: u32, arg: u64) -> Result<u64> {
        Err(Errno::EBADF)
    }

    /// The offset in the [backing](Self::backing) that an offset of `mmap` stands for.
    fn map_offset(&self, offset: u64) -> Result<u64> {
        Ok(offset)
    }

    /// Precedes the first [`Self::backing`] for a mapping, in a file system that
    /// [waits](super::FileSystem::waits). Only this of the two may wait.
    fn prepare_mapping(&self, task: &CurrentTask, file: &File, is_shared: bool) -> Result<()> {
        Ok(())
    }

    /// Precedes the `munmap` of a shared mapping, in such a file system.
    fn finish_mapping(&self, task: &CurrentTask, file: &File) -> Result<()> {
        Ok(())
    }

    fn backing(&self, task: &CurrentTask, file: &File) -> Result<Backing> {
        Err(Errno::ENODEV)
    }

    fn sync(&self, task: &CurrentTask, file: &File, data_only: bool) -> Result<()> {
        Err(Errno::EINVAL)
    }

    fn allocate(&self, task: &CurrentTask, file: &File, range: Allocation) -> Result<()> {
        Err(Errno::EOPNOTSUPP)
    }
}
