//! Changes on the host, as the Sentry reads them from the gofer's inotify descriptor.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use rustix::fs::inotify::{ReadFlags, Reader};

/// The most changes taken at once, so that a busy host cannot keep a reader for ever.
const MAX_CHANGES: usize = 16 * 1024;

/// A watched host directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Watch(pub(crate) i32);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// Something happened to an entry or, with an empty name, to the directory itself. `mask` holds
    /// inotify's `IN_*` bits.
    Event { watch: Watch, name: Vec<u8>, mask: u32, cookie: u32 },
    /// This directory is no longer watched.
    Ended(Watch),
    /// Changes were lost: anything may have changed.
    Overflow,
}

pub(crate) fn pending(notifier: &OwnedFd) -> bool {
    rustix::io::ioctl_fionread(notifier) != Ok(0)
}

pub(crate) fn drain(notifier: &OwnedFd) -> Vec<Change> {
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut reader = Reader::new(notifier, &mut buffer);
    let mut changes = Vec::new();
    while let Ok(event) = reader.next() {
        let (watch, mask) = (Watch(event.wd()), event.events());
        changes.push(if mask.contains(ReadFlags::QUEUE_OVERFLOW) {
            Change::Overflow
        } else if mask.contains(ReadFlags::IGNORED) {
            Change::Ended(watch)
        } else {
            let name = event.file_name().map(|name| name.to_bytes().to_vec()).unwrap_or_default();
            Change::Event { watch, name, mask: mask.bits(), cookie: event.cookie() }
        });
        if changes.len() >= MAX_CHANGES && reader.is_buffer_empty() {
            changes.push(Change::Overflow);
            break;
        }
    }
    changes
}
