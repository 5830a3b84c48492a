//! Pipes and FIFOs: pipe(7) and fifo(7).
//!
//! A [`Pipe`] is attached to an inode, and each open file of that inode is a [`PipeEnd`]. What it
//! holds is discarded when the last end closes.

mod buffer;
mod splice;

use std::sync::Arc;

use ravelin_abi::fs::OpenFlags;
use ravelin_abi::poll::Events;
use ravelin_abi::process::Caps;
use ravelin_abi::{Errno, GuestAddr, Result, ioctl, raw};

use crate::CurrentTask;
use crate::dev::HostStream;
use crate::limits::{ResourceKind, Share};
use crate::pod::SharedFile;
use crate::snapshot::Persist;
use crate::sync::{Mutex, rank};
use crate::vfs::{Anonymous, File, FileOps, Inode, Location, Opened};
use crate::wait::{WaitQueue, Watcher};
use buffer::Buffer;
pub use splice::{splice, tee, try_splice, vmsplice};

/// The largest pipe of all. The guest's root is not trusted with the Sentry's memory.
const MAX_PRIVILEGED_CAPACITY: usize = 16 << 20;

#[derive(Default, Persist)]
pub struct Pipe {
    state: Mutex<State, { rank::BUFFER }>,
    waiters: WaitQueue,
}

#[derive(Default, Persist)]
struct State {
    buffer: Buffer,
    /// What the buffer takes, while any end is open.
    share: Option<Share>,
    readers: Side,
    writers: Side,
    /// A splice is writing the first bytes elsewhere, and has yet to say how many were taken.
    is_lent: bool,
}

impl State {
    /// Runs `put` on the buffer, and charges for its growth. Once half of the quota is taken, pipes
    /// stop growing, which leaves the rest for the first page of new ones.
    fn put<T>(&mut self, put: impl FnOnce(&mut Buffer) -> T) -> T {
        let Self { buffer, share: Some(share), .. } = self else { return put(&mut self.buffer) };
        if share.quota().taken() > share.quota().most() / 2 {
            buffer.stop_growing();
        }
        let result = put(buffer);
        share.settle(buffer.allocated() as u64);
        result
    }

    fn can_read(&self) -> bool {
        !self.buffer.is_empty() && !self.is_lent
    }

    fn has_ended(&self) -> bool {
        self.buffer.is_empty() && self.writers.open == 0
    }
}

/// The open files that read, or those that write.
#[derive(Clone, Copy, Default, Persist)]
struct Side {
    open: usize,
    /// How many have ever been opened. A blocking `open` also returns for a partner that has opened
    /// and closed again.
    ever: u64,
}

impl Side {
    fn add(&mut self, count: bool) {
        self.open += usize::from(count);
        self.ever += u64::from(count);
    }

    /// `ever`, if none is open now. A later change of `ever` then shows that a partner has come.
    fn absence(self) -> Option<u64> {
        (self.open == 0).then_some(self.ever)
    }
}

impl Pipe {
    /// Makes a pipe, and opens it for reading and for writing.
    pub fn open(task: &CurrentTask, flags: OpenFlags) -> Result<[Arc<File>; 2]> {
        let place = Location::anonymous(task, Anonymous::Pipe);
        let pipe = place.inode().attach(Arc::<Self>::default)?;
        let (writer, reader) =
            (pipe.end(task, OpenFlags::WRONLY)?, pipe.end(task, OpenFlags::RDONLY)?);
        Ok([
            File::with_ops(place.clone(), flags - OpenFlags::DIRECT, reader),
            File::with_ops(place, flags | OpenFlags::WRONLY, writer),
        ])
    }

    fn end(self: &Arc<Self>, task: &CurrentTask, flags: OpenFlags) -> Result<PipeEnd> {
        let (reads, writes) = (flags.can_read(), flags.can_write());
        let mut state = self.state.lock();
        if state.share.is_none() {
            state.share =
                Some(task.quota(ResourceKind::PipeData).take(state.buffer.allocated() as u64)?);
        }
        state.readers.add(reads);
        state.writers.add(writes);
        let missing_partner = if reads { state.writers } else { state.readers }.absence();
        drop(state);
        self.waiters.notify(Events::ALWAYS);
        Ok(PipeEnd { pipe: self.clone(), reads, writes, missing_partner })
    }

    /// Runs `take` on the contents. Fails with `EAGAIN` if there are none yet, and returns the
    /// default at the end of the data.
    fn drain<T: Default>(&self, take: impl FnOnce(&mut Buffer) -> T) -> Result<T> {
        let mut state = self.state.lock();
        if !state.can_read() {
            return if state.has_ended() { Ok(T::default()) } else { Err(Errno::EAGAIN) };
        }
        let was_full = state.buffer.room() == 0;
        let taken = take(&mut state.buffer);
        drop(state);
        if was_full {
            self.waiters.notify(Events::WRITABLE);
        }
        Ok(taken)
    }

    /// Runs `put`, which says how much it has added. Fails with `EAGAIN` if that is nothing.
    fn fill(&self, put: impl FnOnce(&mut Buffer) -> usize) -> Result<usize> {
        let mut state = self.state.lock();
        if state.readers.open == 0 {
            return Err(Errno::EPIPE);
        }
        let len = state.put(put);
        drop(state);
        if len == 0 {
            return Err(Errno::EAGAIN);
        }
        self.waiters.notify(Events::READABLE);
        Ok(len)
    }

    fn resize(&self, task: &CurrentTask, size: u32) -> Result<usize> {
        if size > 1 << 31 {
            return Err(Errno::EINVAL);
        }
        let capacity = Buffer::round_capacity(size);
        let is_privileged = task.credentials().has(Caps::SYS_RESOURCE);
        let most = task.kernel().tunables().pipe_max_size.get() as usize;
        let mut state = self.state.lock();
        if capacity > most.max(state.buffer.capacity()) && !is_privileged {
            return Err(Errno::EPERM);
        }
        if capacity > MAX_PRIVILEGED_CAPACITY {
            return Err(Errno::ENOMEM);
        }
        state.buffer.set_capacity(capacity)?;
        self.waiters.notify(Events::WRITABLE);
        Ok(capacity)
    }
}

/// Opens an end of the pipe that is attached to `inode`. May block; no lock is held.
pub(crate) fn open_fifo(task: &CurrentTask, inode: &Arc<Inode>, flags: OpenFlags) -> Opened {
    if HostStream::behind(inode).is_some() {
        return inode.ops().open(task, inode, flags);
    }
    if flags.contains(OpenFlags::ACCESS_MODE) {
        return Err(Errno::EINVAL);
    }
    let pipe = match SharedFile::of(task, inode) {
        Some(file) => file.get_or(Arc::<Pipe>::default()).ok_or(Errno::ENXIO)?,
        None => inode.attach(Arc::<Pipe>::default)?,
    };
    // A pipe that is opened again through `/proc` never waits for a partner.
    let is_named = inode.fs().magic != raw::PIPEFS_MAGIC;
    let may_wait = !flags.contains(OpenFlags::NONBLOCK);
    if is_named && !may_wait && !flags.can_read() && pipe.state.lock().readers.open == 0 {
        return Err(Errno::ENXIO);
    }
    let mut end = pipe.end(task, flags)?;
    if !is_named {
        end.missing_partner = None;
    } else if may_wait {
        let subscribe = |watcher: &mut Watcher| watcher.watch(&pipe.waiters);
        task.block_on(None, subscribe, || match end.has_seen_other_end(&pipe.state.lock()) {
            true => Ok(()),
            false => Err(Errno::EAGAIN),
        })?;
    }
    Ok(Box::new(end))
}

/// An open file of a pipe.
#[derive(Persist)]
pub struct PipeEnd {
    pipe: Arc<Pipe>,
    reads: bool,
    writes: bool,
    /// The other side's [`Side::absence`] when this was opened.
    missing_partner: Option<u64>,
}

impl PipeEnd {
    fn has_seen_other_end(&self, state: &State) -> bool {
        let partners = if self.reads { state.writers } else { state.readers };
        self.missing_partner != Some(partners.ever)
    }
}

impl FileOps for PipeEnd {
    fn read(&self, _: &CurrentTask, _: &File, _offset: u64, buffer: &mut [u8]) -> Result<usize> {
        self.pipe.drain(|contents| contents.read(buffer))
    }

    fn deliverable(&self, room: usize) -> usize {
        self.pipe.state.lock().buffer.whole_pages_within(room)
    }

    fn write(&self, _: &CurrentTask, file: &File, _offset: u64, bytes: &[u8]) -> Result<usize> {
        self.pipe.fill(|contents| contents.write(bytes, file.flags().contains(OpenFlags::DIRECT)))
    }

    fn readiness(&self, _task: &CurrentTask) -> Events {
        let state = self.pipe.state.lock();
        let mut ready = Events::empty();
        if self.reads {
            ready.set(Events::READABLE, state.can_read());
            ready.set(Events::HUP, state.writers.open == 0 && self.has_seen_other_end(&state));
        }
        if self.writes {
            ready.set(Events::WRITABLE, state.buffer.room() > 0);
            ready.set(Events::ERR, state.readers.open == 0);
        }
        ready
    }

    fn watch(&self, _task: &CurrentTask, watcher: &mut Watcher) {
        // Events of the other end must not trigger an edge at this end.
        let (all, mut own) = (watcher.interest(), Events::empty());
        own.set(Events::READABLE, self.reads);
        own.set(Events::WRITABLE, self.writes);
        watcher.interested_in(all & own).watch(&self.pipe.waiters);
        watcher.interested_in(all);
    }

    fn ioctl(&self, task: &CurrentTask, _: &File, request: u32, arg: GuestAddr) -> Result<u64> {
        if request != ioctl::FIONREAD {
            return Err(Errno::ENOTTY);
        }
        let len = self.pipe.state.lock().buffer.len();
        task.write(arg.into(), &(len as u32)).map(|()| 0)
    }

    fn fcntl(&self, task: &CurrentTask, command: u32, arg: u64) -> Result<u64> {
        Ok(match command {
            raw::F_SETPIPE_SZ => self.pipe.resize(task, arg as u32)?,
            _ => self.pipe.state.lock().buffer.capacity(),
        } as u64)
    }
}

impl Drop for PipeEnd {
    fn drop(&mut self) {
        let mut state = self.pipe.state.lock();
        state.readers.open -= usize::from(self.reads);
        state.writers.open -= usize::from(self.writes);
        match (state.readers.open, state.writers.open) {
            (0, 0) => (state.buffer, state.share) = Default::default(),
            (0, _) | (_, 0) => self.pipe.waiters.notify_all(),
            _ => {}
        }
    }
}
