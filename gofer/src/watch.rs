//! The Sentry's side of watches: it reads changes to host directories from inotify and from
//! signals.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::OnceLock;

use ravelin_abi::Result;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify::{ReadFlags, Reader};
use rustix::io::retry_on_intr;
use serde::{Deserialize, Serialize};

use crate::dnotify::Signals;
use crate::poller::Poller;
use crate::server::held_names;

/// The most changes that are taken at once, so that a busy host cannot keep a reader for ever.
const MAX_CHANGES: usize = 16 * 1024;

/// How many bytes of events are read at once.
const BUFFER: usize = 4096;

/// A watched host directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Watch {
    /// A watch that reports an event for each change.
    Inotify(i32),
    /// A watch that [ends at the first change](crate::dnotify).
    Signal(i32),
}

impl Watch {
    pub fn has_events(self) -> bool {
        matches!(self, Self::Inotify(_))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// Something happened to an entry or, with an empty name, to the directory itself. `mask` holds
    /// inotify's `IN_*` bits.
    Event { watch: Watch, name: Vec<u8>, mask: u32, cookie: u32 },
    /// This directory is no longer watched.
    Ended(Watch),
    /// Events were lost: anything may have changed.
    Overflow,
    /// Signals were lost: any [`Watch::Signal`] may have ended.
    SignalsLost,
}

/// Which kinds of watch have something to report.
#[derive(Clone, Copy, Debug)]
pub struct Pending {
    events: bool,
    signals: bool,
}

impl Pending {
    pub fn is_any(self) -> bool {
        self.events || self.signals
    }
}

/// Where changes come from.
#[derive(Default)]
pub(crate) struct Sources {
    pub inotify: OnceLock<Option<OwnedFd>>,
    pub signals: OnceLock<Signals>,
    signals_arrive: OnceLock<bool>,
    poller: Poller<2>,
}

impl Sources {
    pub fn inotify(&self) -> Option<&OwnedFd> {
        self.inotify.get()?.as_ref()
    }

    /// Whether signals reach the Sentry. A security module can drop them silently, so the first
    /// call tests that with `send`.
    pub fn test_signals(&self, send: impl FnOnce() -> Result<()>) -> bool {
        let comes = |signals: &Signals| {
            // Those that came for other gofers prove nothing.
            signals.drain();
            send().is_ok() && !signals.drain().is_empty()
        };
        *self.signals_arrive.get_or_init(|| self.signals.get().is_some_and(comes))
    }

    fn signals(&self) -> Option<&Signals> {
        self.signals.get().filter(|_| self.signals_arrive.get() == Some(&true))
    }

    pub fn pending(&self) -> Pending {
        let files = [self.inotify().map(AsFd::as_fd), self.signals().map(AsFd::as_fd)];
        let [events, signals] = self.poller.readable(files);
        Pending {
            events,
            signals: signals || self.signals().is_some_and(Signals::may_have_been_read),
        }
    }

    /// Waits for events. Gives false if there can be none, or once `gofer` has hung up.
    pub fn wait_for_events(&self, gofer: &OwnedFd) -> bool {
        let Some(inotify) = self.inotify() else { return false };
        let mut sources =
            [PollFd::new(inotify, PollFlags::IN), PollFd::new(gofer, PollFlags::empty())];
        retry_on_intr(|| poll(&mut sources, None)).is_ok()
            && sources.map(|it| it.revents()) == [PollFlags::IN, PollFlags::empty()]
    }

    pub fn changes(&self, pending: Pending) -> Vec<Change> {
        let mut changes = self.inotify().filter(|_| pending.events).map(drain).unwrap_or_default();
        let signals = self.signals().filter(|_| pending.signals);
        changes.extend(signals.into_iter().flat_map(Signals::drain));
        changes
    }
}

/// An event's name is padded to a multiple of the size of its header.
fn max_event_size(name_len: usize) -> usize {
    2 * size_of::<libc::inotify_event>() + name_len
}

fn drain(notifier: &OwnedFd) -> Vec<Change> {
    let mut buffer = [MaybeUninit::uninit(); BUFFER];
    let mut reader = Reader::new(notifier, &mut buffer);
    let (mut changes, mut filled) = (Vec::new(), 0);
    while let Ok(event) = reader.next() {
        let stored = event.file_name().map_or(&[][..], |name| name.to_bytes());
        filled += max_event_size(stored.len());
        let (watch, mask) = (Watch::Inotify(event.wd()), event.events());
        if mask.contains(ReadFlags::QUEUE_OVERFLOW) {
            changes.push(Change::Overflow);
        } else if mask.contains(ReadFlags::IGNORED) {
            changes.push(Change::Ended(watch));
        } else {
            // Report a held file under both names, since the name that the guest sees depends on
            // the grant.
            let (mask, cookie) = (mask.bits(), event.cookie());
            for name in held_names::shown(stored).into_iter().chain([stored]) {
                changes.push(Change::Event { watch, name: name.into(), mask, cookie });
            }
        }
        if !reader.is_buffer_empty() {
            continue;
        }
        // A read that has left room for the longest event, and for alignment, has emptied the queue.
        if std::mem::take(&mut filled) + 2 * max_event_size(libc::NAME_MAX as usize) <= BUFFER {
            break;
        }
        if changes.len() >= MAX_CHANGES {
            changes.push(Change::Overflow);
            break;
        }
    }
    changes
}
