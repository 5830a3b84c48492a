//! The virtual file system.

use std::sync::Arc;

use ravelin_abi::poll::Events;
use ravelin_abi::{Errno, GuestAddr, Result};
use ravelin_platform::HostFile;

use crate::CurrentTask;
use crate::wait::Watcher;

pub struct Vfs;

impl Vfs {
    pub fn new(_gofer: ravelin_gofer::Client) -> Self {
        todo!()
    }
}

pub struct FdTable;
pub struct FsContext;
pub struct File;

/// What mapping a file maps.
pub enum Backing {
    /// Writable only if the guest opened the file for writing.
    Host(Arc<HostFile>),
    /// Fresh zeroed memory, as from `/dev/zero`.
    Zero,
}

/// What an open file does. Nothing here blocks: it fails with `EAGAIN`, and [`File`] waits.
pub trait FileOps: std::any::Any + Send + Sync {
    fn read(
        &self,
        _task: &CurrentTask,
        _file: &File,
        _offset: u64,
        _buffer: &mut [u8],
    ) -> Result<usize> {
        Err(Errno::EINVAL)
    }

    fn write(
        &self,
        _task: &CurrentTask,
        _file: &File,
        _offset: u64,
        _bytes: &[u8],
    ) -> Result<usize> {
        Err(Errno::EINVAL)
    }

    fn readiness(&self, _task: &CurrentTask) -> Events {
        Events::READABLE | Events::WRITABLE
    }

    /// Subscribes to the queues that are notified when readiness may have changed.
    fn watch(&self, _task: &CurrentTask, _watcher: &mut Watcher) {}

    fn ioctl(
        &self,
        _task: &CurrentTask,
        _file: &File,
        _request: u32,
        _arg: GuestAddr,
    ) -> Result<u64> {
        Err(Errno::ENOTTY)
    }

    fn backing(&self, _task: &CurrentTask, _file: &File) -> Result<Backing> {
        Err(Errno::ENODEV)
    }
}
