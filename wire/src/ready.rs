//! Waiting for descriptors.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};

/// Waits until one of `sources` is ready, and says which are. After `timeout`, none is.
pub fn wait_ready(
    sources: &[(BorrowedFd, PollFlags)],
    timeout: Option<Duration>,
) -> io::Result<Vec<bool>> {
    let mut polled: Vec<_> = sources.iter().map(|(fd, events)| PollFd::new(fd, *events)).collect();
    let deadline = timeout.and_then(|it| Instant::now().checked_add(it));
    let left = || deadline?.saturating_duration_since(Instant::now()).try_into().ok();
    rustix::io::retry_on_intr(|| poll(&mut polled, left().as_ref()))?;
    Ok(polled.iter().map(|fd| !fd.revents().is_empty()).collect())
}

/// Whether `source` can be read before `timeout` has passed.
pub fn is_readable(source: impl AsFd, timeout: Option<Duration>) -> bool {
    wait_ready(&[(source.as_fd(), PollFlags::IN)], timeout).is_ok_and(|ready| ready[0])
}
