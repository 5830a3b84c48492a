//! Tells the guest what happens to its files: inotify(7).
//!
//! A watch keeps its file's dentry in the cache, so the inode that it hangs on stays the one that
//! paths lead to. In a file system without watches, reporting an event costs one load.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use ravelin_abi::fs::{Access, InotifyEvent, InotifyMask, OpenFlags};
use ravelin_abi::poll::Events;
use ravelin_abi::{Errno, GuestAddr, Result, ioctl};
use zerocopy::IntoBytes;

use super::{Anonymous, File, FileOps, Inode, Location, Name, Shape};
use crate::CurrentTask;
use crate::sync::{Mutex, rank};
use crate::wait::{WaitQueue, Watcher};

/// The defaults of `/proc/sys/fs/inotify`, for the sandbox as a whole.
const MAX_INSTANCES: usize = 128;
const MAX_WATCHES: usize = 1 << 17;
const MAX_QUEUED: usize = 16384;

/// What all of a sandbox's instances share.
#[derive(Default)]
pub(super) struct Totals {
    instances: AtomicUsize,
    watches: AtomicUsize,
    last_cookie: AtomicU32,
}

impl Totals {
    /// Ties the two halves of a rename together.
    pub fn next_cookie(&self) -> u32 {
        self.last_cookie.fetch_add(1, Ordering::Relaxed).wrapping_add(1)
    }
}

/// The watches on one inode: each one's instance, and its number there.
pub(super) type Watches = Mutex<Vec<(Weak<Instance>, i32)>>;

/// An open inotify instance.
pub struct Inotify(Arc<Instance>);

pub(super) struct Instance {
    state: Mutex<State, { rank::BUFFER }>,
    readable: WaitQueue,
    totals: Arc<Totals>,
}

#[derive(Default)]
struct State {
    watches: BTreeMap<i32, Watch>,
    last_number: i32,
    queue: VecDeque<Event>,
}

struct Watch {
    place: Location,
    mask: InotifyMask,
}

#[derive(PartialEq)]
struct Event {
    watch: i32,
    mask: InotifyMask,
    cookie: u32,
    name: Option<Name>,
}

impl Event {
    fn bare(watch: i32, mask: InotifyMask) -> Self {
        Self { watch, mask, cookie: 0, name: None }
    }

    fn size(&self) -> usize {
        const HEADER: usize = size_of::<InotifyEvent>();
        HEADER + self.name.as_ref().map_or(0, |name| (name.len() + 1).next_multiple_of(HEADER))
    }

    /// `out` is [`Self::size`] bytes long.
    fn encode(&self, out: &mut [u8]) {
        let (header, name) = out.split_at_mut(size_of::<InotifyEvent>());
        let (watch, mask, cookie) = (self.watch, self.mask.bits(), self.cookie);
        header.copy_from_slice(
            InotifyEvent { watch, mask, cookie, len: name.len() as u32 }.as_bytes(),
        );
        let text = self.name.as_deref().unwrap_or_default();
        name.fill(0);
        name[..text.len()].copy_from_slice(text);
    }
}

impl State {
    fn push(&mut self, mut event: Event) {
        if self.queue.len() >= MAX_QUEUED {
            event = Event::bare(-1, InotifyMask::Q_OVERFLOW);
        }
        if self.queue.back() != Some(&event) {
            self.queue.push_back(event);
        }
    }
}

impl Instance {
    fn deliver(self: &Arc<Self>, event: Event, is_unlinked: bool) {
        let mut state = self.state.lock();
        let (number, happened) = (event.watch, event.mask & InotifyMask::ALL_EVENTS);
        let Some(&Watch { mask, .. }) = state.watches.get(&number) else { return };
        let is_wanted =
            mask.intersects(happened) && !(is_unlinked && mask.contains(InotifyMask::EXCL_UNLINK));
        if is_wanted {
            state.push(event);
        }
        drop(state);
        if happened == InotifyMask::DELETE_SELF
            || (is_wanted && mask.contains(InotifyMask::ONESHOT))
        {
            self.remove(number);
        } else if is_wanted {
            self.readable.notify(Events::READABLE);
        }
    }

    /// Says whether there was such a watch.
    fn remove(self: &Arc<Self>, number: i32) -> bool {
        let mut state = self.state.lock();
        let Some(watch) = state.watches.remove(&number) else { return false };
        state.push(Event::bare(number, InotifyMask::IGNORED));
        let inode = watch.place.inode();
        inode.watches().lock().retain(|(instance, _)| instance.as_ptr() != Arc::as_ptr(self));
        drop(state);
        inode.fs().watches.fetch_sub(1, Ordering::Relaxed);
        self.totals.watches.fetch_sub(1, Ordering::Relaxed);
        self.readable.notify(Events::READABLE);
        true
    }
}

impl Inotify {
    pub fn open(task: &CurrentTask, flags: OpenFlags) -> Result<Arc<File>> {
        let totals = task.kernel().vfs().inotify.clone();
        count_up_to(&totals.instances, MAX_INSTANCES, Errno::EMFILE)?;
        let instance = Instance { state: Default::default(), readable: Default::default(), totals };
        Ok(File::anonymous(task, Anonymous::Other("inotify"), flags, Self(Arc::new(instance))))
    }

    /// Watches a file, or changes its watch. Returns the watch's number.
    pub fn add(&self, task: &CurrentTask, place: Location, mask: InotifyMask) -> Result<i32> {
        let inode = place.inode().clone();
        if mask.contains(InotifyMask::ONLYDIR) && !inode.is_directory() {
            return Err(Errno::ENOTDIR);
        }
        inode.check_access(task, &task.credentials(), Access::READ)?;
        let mut state = self.0.state.lock();
        let mut on_inode = inode.watches().lock();
        let own = on_inode.iter().find(|(instance, _)| instance.as_ptr() == Arc::as_ptr(&self.0));
        if let Some(&(_, number)) = own
            && let Some(watch) = state.watches.get_mut(&number)
        {
            watch.mask = match mask {
                _ if mask.contains(InotifyMask::MASK_CREATE) => return Err(Errno::EEXIST),
                _ if mask.contains(InotifyMask::MASK_ADD) => watch.mask | mask,
                _ => mask,
            };
            return Ok(number);
        }
        let number = state.last_number.checked_add(1).ok_or(Errno::ENOSPC)?;
        count_up_to(&self.0.totals.watches, MAX_WATCHES, Errno::ENOSPC)?;
        inode.fs().watches.fetch_add(1, Ordering::Relaxed);
        on_inode.push((Arc::downgrade(&self.0), number));
        state.last_number = number;
        state.watches.insert(number, Watch { place, mask });
        Ok(number)
    }

    pub fn remove(&self, number: i32) -> Result<()> {
        if self.0.remove(number) { Ok(()) } else { Err(Errno::EINVAL) }
    }
}

fn count_up_to(counter: &AtomicUsize, limit: usize, error: Errno) -> Result<()> {
    let next = |count| (count < limit).then_some(count + 1);
    counter.fetch_update(Ordering::Relaxed, Ordering::Relaxed, next).map(drop).map_err(|_| error)
}

impl Drop for Inotify {
    fn drop(&mut self) {
        let numbers: Vec<_> = self.0.state.lock().watches.keys().copied().collect();
        numbers.into_iter().for_each(|number| _ = self.0.remove(number));
        self.0.totals.instances.fetch_sub(1, Ordering::Relaxed);
    }
}

impl FileOps for Inotify {
    fn shape(&self) -> Shape {
        Shape::Messages
    }

    fn read(&self, _: &CurrentTask, _: &File, _offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let mut state = self.0.state.lock();
        let mut done = 0;
        while let Some(event) = state.queue.pop_front_if(|it| it.size() <= buffer.len() - done) {
            event.encode(&mut buffer[done..][..event.size()]);
            done += event.size();
        }
        match done {
            0 if state.queue.is_empty() => Err(Errno::EAGAIN),
            0 => Err(Errno::EINVAL),
            _ => Ok(done),
        }
    }

    fn readiness(&self, _: &CurrentTask) -> Events {
        if self.0.state.lock().queue.is_empty() { Events::empty() } else { Events::READABLE }
    }

    fn watch(&self, _: &CurrentTask, watcher: &mut Watcher) {
        watcher.watch(&self.0.readable);
    }

    fn ioctl(&self, task: &CurrentTask, _: &File, request: u32, arg: GuestAddr) -> Result<u64> {
        if request != ioctl::FIONREAD {
            return Err(Errno::ENOTTY);
        }
        let queued: usize = self.0.state.lock().queue.iter().map(Event::size).sum();
        task.write(arg.into(), &(queued as i32)).map(|()| 0)
    }
}

impl Inode {
    fn watches(&self) -> &Watches {
        self.watches.get_or_init(Box::default)
    }

    /// Whether anything in this file system is watched.
    pub(super) fn may_be_watched(&self) -> bool {
        self.fs().watches.load(Ordering::Relaxed) > 0
    }

    fn report(&self, mask: InotifyMask, cookie: u32, name: Option<&[u8]>, is_unlinked: bool) {
        let Some(watches) = self.watches.get() else { return };
        let watches = watches.lock().clone();
        for (instance, watch) in watches {
            let event = Event { watch, mask, cookie, name: name.map(Name::from) };
            instance.upgrade().inspect(|instance| instance.deliver(event, is_unlinked));
        }
    }

    fn type_mask(&self) -> InotifyMask {
        if self.is_directory() { InotifyMask::ISDIR } else { InotifyMask::empty() }
    }

    /// Tells this file's own watchers.
    pub(super) fn notify(&self, mask: InotifyMask) {
        self.report(mask, 0, None, false);
    }

    /// Tells this directory's watchers what has happened to its entry `name`, which is `file`.
    pub(super) fn notify_entry(&self, mask: InotifyMask, cookie: u32, name: &[u8], file: &Self) {
        self.report(mask | file.type_mask(), cookie, Some(name), false);
    }

    /// Reports that this file has lost a name, which may have been its last.
    pub(super) fn notify_unlinked(&self, task: &CurrentTask) {
        if self.watches.get().is_none() {
            return;
        }
        if !self.is_directory() {
            self.notify(InotifyMask::ATTRIB);
        }
        if self.is_directory() || self.attributes(task).is_ok_and(|file| file.links == 0) {
            self.notify(InotifyMask::DELETE_SELF);
        }
    }
}

impl Location {
    /// Tells the watchers of this file, and those of its directory.
    pub(super) fn notify(&self, mask: InotifyMask) {
        let inode = self.inode();
        if !inode.may_be_watched() {
            return;
        }
        let (mask, is_unlinked) = (mask | inode.type_mask(), self.dentry.is_removed());
        if let Some(parent) = self.dentry.parent() {
            parent.inode().report(mask, 0, Some(&self.dentry.name()), is_unlinked);
        }
        inode.report(mask, 0, None, is_unlinked);
    }
}
