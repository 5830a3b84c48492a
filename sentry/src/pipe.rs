//! Pipes.

use std::sync::Arc;

use ravelin_abi::fs::OpenFlags;
use ravelin_abi::{Errno, Result};

use crate::CurrentTask;
use crate::vfs::{FileOps, Inode};

/// Opens an end of the pipe that is attached to `inode`. May block; no lock is held.
pub(crate) fn open_fifo(
    _task: &CurrentTask,
    _inode: &Arc<Inode>,
    _flags: OpenFlags,
) -> Result<Box<dyn FileOps>> {
    Err(Errno::ENXIO)
}
