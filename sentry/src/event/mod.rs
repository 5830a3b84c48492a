//! Waiting for many files at once, and the files that exist only to be waited for.

mod epoll;
mod eventfd;
mod poll;
mod signalfd;
mod timerfd;

use std::sync::Arc;

pub use epoll::{Epoll, Interest, Nesting};
pub use eventfd::EventFd;
pub use poll::{DescriptorSets, poll, poll_restartably, select};
use ravelin_abi::fs::OpenFlags;
use ravelin_abi::{Errno, Result};
pub use signalfd::SignalFd;
pub use timerfd::TimerFd;

use crate::CurrentTask;
use crate::vfs::{Anonymous, File, FileOps};

fn open(task: &CurrentTask, name: &'static str, flags: OpenFlags, ops: impl FileOps) -> Arc<File> {
    File::anonymous(task, Anonymous::Other(name), flags | OpenFlags::RDWR, ops)
}

/// Answers a read with the count that `take` gives, if there is room for it.
fn read_count(buffer: &mut [u8], take: impl FnOnce() -> Result<u64>) -> Result<usize> {
    let place = buffer.first_chunk_mut().ok_or(Errno::EINVAL)?;
    *place = take()?.to_ne_bytes();
    Ok(place.len())
}
