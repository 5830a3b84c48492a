//! Watches that need no inotify instance: the `F_NOTIFY` of fcntl(2).
//!
//! The gofer holds the directory open. At the first change in the directory, the host sends the
//! Sentry a signal that carries the gofer's descriptor number, and the watch ends. The signal is
//! queued before the syscall that made the change returns, so it is as timely as an inotify event.
//! It does not say which file has changed.
#![expect(unsafe_code, reason = "no crate wraps F_NOTIFY, or takes real-time signals")]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use libc::c_int;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::io::Result;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{Change, Watch, last_errno};

/// A real-time signal, because those are queued. When the queue is full, the host sends `SIGIO`
/// instead.
pub const SIGNAL: c_int = 40;
pub const F_SETSIG: c_int = 10;

/// Queued signals count against a limit that the user's other programs share.
const MAX_QUEUED: u64 = 64;

pub(crate) const ACCESS: c_int = 0x01;
/// `DN_MODIFY`, `DN_CREATE`, `DN_DELETE`, `DN_RENAME` and `DN_ATTRIB`.
pub(crate) const CHANGES: c_int = 0x3e;

/// Makes the host signal the process `sentry` at the first of these `events` in `directory`.
pub(crate) fn arm(directory: &OwnedFd, sentry: i32, events: c_int) -> Result<Watch> {
    let fd = directory.as_raw_fd();
    for (request, value) in [(libc::F_SETOWN, sentry), (F_SETSIG, SIGNAL), (libc::F_NOTIFY, events)]
    {
        // SAFETY: each of these requests takes a number, and touches no memory of ours.
        if unsafe { libc::fcntl(fd, request, value) } != 0 {
            return Err(last_errno());
        }
    }
    Ok(Watch::Signal(fd))
}

/// One client's share of the signalfd on which the Sentry receives these signals.
///
/// A signal does not say which gofer's descriptor it is about. So in a pod, whichever client reads it
/// passes it to all, and the others at worst renew a watch that had not ended.
pub struct Signals {
    queue: Arc<Queue>,
    inbox: Arc<Inbox>,
}

struct Queue {
    fd: SignalFd,
    inboxes: Mutex<Vec<Weak<Inbox>>>,
    /// Set while signals that have left the host's queue may not be in the inboxes yet.
    is_being_read: AtomicBool,
}

#[derive(Default)]
struct Inbox {
    changes: Mutex<Vec<Change>>,
    has_changes: AtomicBool,
}

impl Signals {
    /// Must be called before this process has a second thread, since every thread must block the
    /// signals.
    pub fn catch() -> io::Result<Self> {
        let mut set = *SigSet::from(Signal::SIGIO).as_ref();
        // SAFETY: the set has been initialized, and stays so.
        let set = unsafe {
            libc::sigaddset(&mut set, SIGNAL);
            SigSet::from_sigset_t_unchecked(set)
        };
        set.thread_block()?;
        let fd = SignalFd::with_flags(&set, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        Ok(Self::of(Arc::new(Queue { fd, inboxes: Mutex::default(), is_being_read: false.into() })))
    }

    fn of(queue: Arc<Queue>) -> Self {
        let (inbox, mut inboxes) = (Arc::default(), lock(&queue.inboxes));
        inboxes.retain(|it| it.strong_count() > 0);
        inboxes.push(Arc::downgrade(&inbox));
        drop(inboxes);
        Self { queue, inbox }
    }

    /// The share of one more client.
    pub(crate) fn share(&self) -> Self {
        Self::of(self.queue.clone())
    }

    /// Keeps an idle Sentry from using up the user's quota of queued signals. Children that are
    /// started later inherit the limit.
    pub fn bound_queue(&self) -> io::Result<()> {
        let Rlimit { current, maximum } = getrlimit(Resource::Sigpending);
        let current = Some(current.map_or(MAX_QUEUED, |it| it.min(MAX_QUEUED)));
        Ok(setrlimit(Resource::Sigpending, Rlimit { current, maximum })?)
    }

    /// Whether another client may have read signals for this one. Ask this after polling.
    pub(crate) fn may_have_been_read(&self) -> bool {
        self.queue.is_being_read.load(SeqCst) || self.inbox.has_changes.load(SeqCst)
    }

    pub(crate) fn drain(&self) -> Vec<Change> {
        let Queue { fd, inboxes, is_being_read } = &*self.queue;
        let inboxes = lock(inboxes);
        is_being_read.store(true, SeqCst);
        let signals = std::iter::from_fn(|| fd.read_signal().ok()?);
        let read = Vec::from_iter(signals.map(|info| match info.ssi_signo as c_int {
            SIGNAL => Change::Ended(Watch::Signal(info.ssi_fd)),
            _ => Change::SignalsLost,
        }));
        inboxes.iter().filter_map(Weak::upgrade).for_each(|inbox| inbox.add(&read));
        is_being_read.store(false, SeqCst);
        self.inbox.has_changes.store(false, SeqCst);
        std::mem::take(&mut lock(&self.inbox.changes))
    }
}

impl Inbox {
    fn add(&self, new: &[Change]) {
        let mut changes = lock(&self.changes);
        changes.extend_from_slice(new);
        if changes.len() as u64 > 4 * MAX_QUEUED {
            *changes = vec![Change::SignalsLost];
        }
        self.has_changes.store(!changes.is_empty(), SeqCst);
    }
}

/// Nothing but this module's own locks is taken under these, so they need no rank.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.fd.as_fd()
    }
}
