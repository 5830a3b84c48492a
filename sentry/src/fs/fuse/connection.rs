//! The queues between the users of one mount and its server.
//!
//! A request is *pending* until the server reads it, and then *sent* until it is answered. Requests
//! hold nodes and open files, whose end queues more requests, so none is dropped under the lock.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::RandomState;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ravelin_abi::fuse::{self, Features, INTERRUPT_BIT, InitOut, opcode};
use ravelin_abi::poll::Events;
use ravelin_abi::{Errno, PAGE_SIZE, Plain, Result};
use zerocopy::FromBytes;

use super::options::Settings;
use super::request::Request;
use crate::CurrentTask;
use crate::fs::inode_table::InodeTable;
use crate::limits::{Quota, ResourceKind};
use crate::snapshot::Persist;
use crate::sync::{Mutex, rank};
use crate::wait::WaitQueue;

/// The most data in one request or reply.
pub(super) const MAX_TRANSFER: usize = 32 * PAGE_SIZE as usize;
/// The first version whose messages have their present layouts.
const OLDEST_MINOR: u32 = 12;
/// The size of the reply to `INIT` in the newest versions.
const LONGEST_INIT_REPLY: usize = 64;

#[derive(Persist)]
pub(super) struct Connection {
    pub settings: Settings,
    pub quota: Quota,
    state: Mutex<State, { rank::FUSE_QUEUES }>,
    /// By the server's numbers for them.
    pub inodes: Mutex<InodeTable<u64>, { rank::FILE_SYSTEM }>,
    /// A bit for each opcode that the server has answered with `ENOSYS`.
    missing: AtomicU64,
    /// Disguises the owners of locks, which are addresses in the Sentry.
    #[persist(skip)]
    pub scrambler: RandomState,
    /// Notified when there is something to read, when the phase changes, and after a late store.
    pub changed: WaitQueue,
}

#[derive(Default, Persist)]
struct State {
    phase: Phase,
    last_unique: u64,
    pending: BTreeMap<u64, Arc<Request>>,
    /// Each with whether its caller has been killed.
    sent: BTreeMap<u64, (Arc<Request>, bool)>,
    /// The sent requests whose interrupts the server has yet to read.
    interrupts: BTreeSet<u64>,
    /// How many open devices serve this.
    devices: usize,
    is_unmounted: bool,
}

#[derive(Clone, Copy, Default, Persist)]
enum Phase {
    #[default]
    Starting,
    Running(Terms),
    /// The server's reply to `INIT` was of no use.
    Refused,
    Aborted,
}

/// What the server has agreed to.
#[derive(Clone, Copy, Persist)]
pub(super) struct Terms {
    features: u32,
    max_write: u32,
}

impl State {
    fn late_stores(&self) -> impl Iterator<Item = &Arc<Request>> {
        self.pending
            .values()
            .chain(self.sent.values().map(|it| &it.0))
            .filter(|it| it.is_late_store())
    }
}

impl Terms {
    pub fn has(self, feature: Features) -> bool {
        self.features & feature.bits() != 0
    }

    pub fn max_write(self) -> usize {
        (self.max_write as usize).clamp(PAGE_SIZE as usize, MAX_TRANSFER)
    }
}

impl Connection {
    pub fn new(task: &CurrentTask, settings: Settings) -> Arc<Self> {
        Arc::new(Self {
            settings,
            quota: task.quota(ResourceKind::Fuse).clone(),
            state: Mutex::default(),
            inodes: Mutex::default(),
            missing: AtomicU64::new(0),
            scrambler: RandomState::new(),
            changed: WaitQueue::default(),
        })
    }

    /// Greets the server. The mount does not wait for the answer, since its caller may be the server.
    pub fn start(&self) -> Result<()> {
        let greeting = [fuse::MAJOR, fuse::MINOR, MAX_TRANSFER as u32, Features::all().bits()];
        self.post(Request::new(opcode::INIT, 0).with(&greeting).expecting_up_to(LONGEST_INIT_REPLY))
    }

    /// Waits until the server has answered the greeting.
    pub fn terms(&self, task: &CurrentTask) -> Result<Terms> {
        self.terms_now().or_else(|_| task.wait_for_server(&self.changed, || self.terms_now()))
    }

    pub fn terms_now(&self) -> Result<Terms> {
        match self.state.lock().phase {
            Phase::Starting => Err(Errno::EAGAIN),
            Phase::Running(terms) => Ok(terms),
            Phase::Refused => Err(Errno::ECONNREFUSED),
            Phase::Aborted => Err(Errno::ENOTCONN),
        }
    }

    pub fn lacks(&self, opcode: u32) -> bool {
        self.missing.load(Relaxed) & 1 << opcode != 0
    }

    /// As [`Self::call`], for a request that a server need not implement. Returns `None` if it does
    /// not, and then never asks again.
    pub fn call_optional(&self, task: &CurrentTask, request: Request) -> Result<Option<Vec<u8>>> {
        let opcode = request.opcode;
        if self.lacks(opcode) {
            return self.await_late_stores(task, request.node).and(Ok(None));
        }
        match self.call(task, request) {
            Err(Errno::ENOSYS) => {
                self.missing.fetch_or(1 << opcode, Relaxed);
                Ok(None)
            }
            reply => reply.map(Some),
        }
    }

    /// As [`Self::call`], for a reply that is one `T`.
    pub fn ask<T: Plain>(&self, task: &CurrentTask, request: Request) -> Result<T> {
        decode(&self.call(task, request.expecting::<T>())?)
    }

    /// Sends a request, and waits for the reply. A signal only tells the server to hurry, since the
    /// caller could not know what the server has done.
    pub fn call(&self, task: &CurrentTask, request: Request) -> Result<Vec<u8>> {
        // The server may tell the host's processes of this syscall.
        task.finish_deferred_requests();
        self.terms(task)?;
        self.await_late_stores(task, request.node)?;
        let mut request = request.made_by(task, self)?;
        request.share = self.quota.take(request.cost())?;
        let request = Arc::new(request);
        let unique = self.queue(&request)?;
        let mut has_interrupted = false;
        let reply = task.wait_for_server(&request.changed, || {
            if request.reply.get().is_none() && !has_interrupted && task.signal_is_due() {
                has_interrupted = self.interrupt(unique);
            }
            request.reply.get().ok_or(Errno::EAGAIN)
        });
        reply.inspect_err(|_| self.abandon(unique))?.clone()
    }

    /// Sends a request that nobody waits for. One that has a share already has been paid for.
    pub fn post(&self, mut request: Request) -> Result<()> {
        if request.share.count() == 0 {
            request.share = self.quota.take(request.cost())?;
        }
        request.is_posted = true;
        self.queue(&Arc::new(request)).map(drop)
    }

    fn queue(&self, request: &Arc<Request>) -> Result<u64> {
        let mut state = self.state.lock();
        if matches!(state.phase, Phase::Aborted) {
            return Err(Errno::ENOTCONN);
        }
        let unique = state.last_unique.wrapping_add(2 * INTERRUPT_BIT);
        state.last_unique = unique;
        let _replaced = state.pending.insert(unique, request.clone());
        drop(state);
        self.changed.notify(Events::READABLE);
        Ok(unique)
    }

    /// Returns false if the server has yet to read the request.
    fn interrupt(&self, unique: u64) -> bool {
        let mut state = self.state.lock();
        let is_sent = state.sent.contains_key(&unique);
        if is_sent && !self.lacks(opcode::INTERRUPT) {
            state.interrupts.insert(unique);
            drop(state);
            self.changed.notify(Events::READABLE);
        }
        is_sent
    }

    fn abandon(&self, unique: u64) {
        let mut state = self.state.lock();
        let _unread = state.pending.remove(&unique);
        if let Some((_, is_abandoned)) = state.sent.get_mut(&unique) {
            *is_abandoned = true;
        }
        drop(state);
    }

    pub fn readiness(&self) -> Events {
        let state = self.state.lock();
        match state.phase {
            Phase::Aborted => Events::ERR,
            _ if state.pending.is_empty() && state.interrupts.is_empty() => Events::WRITABLE,
            _ => Events::READABLE | Events::WRITABLE,
        }
    }

    /// Gives the server its next message.
    pub fn take_request(&self, buffer: &mut [u8]) -> Result<usize> {
        loop {
            let mut state = self.state.lock();
            if matches!(state.phase, Phase::Aborted) {
                return Err(Errno::ENODEV);
            }
            if let Some(unique) = state.interrupts.pop_first() {
                drop(state);
                let interrupt = Request::new(opcode::INTERRUPT, 0).with(&unique);
                return interrupt.encode(unique | INTERRUPT_BIT, buffer).ok_or(Errno::EINVAL);
            }
            let (unique, request) = state.pending.pop_first().ok_or(Errno::EAGAIN)?;
            if request.len() <= buffer.len() && request.opcode != opcode::FORGET {
                state.sent.insert(unique, (request.clone(), false));
            }
            drop(state);
            let Some(len) = request.encode(unique, buffer) else {
                let is_xattr = request.opcode == opcode::SETXATTR;
                request.finish(Err(if is_xattr { Errno::E2BIG } else { Errno::EIO }));
                continue;
            };
            // A caller that has a signal can now interrupt the request.
            request.changed.notify_all();
            return Ok(len);
        }
    }

    /// Takes the server's answer to the request `unique`.
    pub fn take_reply(self: &Arc<Self>, unique: u64, reply: Result<&[u8]>) -> Result<()> {
        if unique & INTERRUPT_BIT != 0 {
            return self.take_reply_to_interrupt(unique - INTERRUPT_BIT, reply);
        }
        let mut state = self.state.lock();
        let (request, is_abandoned) = state.sent.remove(&unique).ok_or(Errno::ENOENT)?;
        state.interrupts.remove(&unique);
        drop(state);
        let (least, most) = request.reply_len;
        let fits = reply.map_or(true, |it| (least..=most).contains(&it.len()));
        let reply = if fits { reply } else { Err(Errno::EIO) };
        match (reply, &request.write_back) {
            _ if request.opcode == opcode::INIT => self.agree(reply),
            (Ok(bytes), _) if is_abandoned => request.undo(self, bytes),
            (Ok(_), Some((pages, next))) => pages.write_back_later(*next),
            _ => request.finish(reply.map(Vec::from)),
        }
        if request.is_late_store() {
            self.end_if_unused();
            self.changed.notify_all();
        }
        if fits { Ok(()) } else { Err(Errno::EINVAL) }
    }

    fn take_reply_to_interrupt(&self, unique: u64, reply: Result<&[u8]>) -> Result<()> {
        if !self.state.lock().sent.contains_key(&unique) {
            return Err(Errno::ENOENT);
        }
        match reply {
            Ok([_, ..]) => return Err(Errno::EINVAL),
            Err(Errno::ENOSYS) => _ = self.missing.fetch_or(1 << opcode::INTERRUPT, Relaxed),
            // The interrupt has overtaken its request in the server.
            Err(Errno::EAGAIN) => _ = self.interrupt(unique),
            _ => {}
        }
        Ok(())
    }

    fn agree(&self, reply: Result<&[u8]>) {
        let init = reply.ok().and_then(|it| InitOut::read_from_prefix(it).ok()).map(|it| it.0);
        let init = init.filter(|it| it.major == fuse::MAJOR && it.minor >= OLDEST_MINOR);
        let terms = init.map(|InitOut { features, max_write, .. }| Terms { features, max_write });
        let mut state = self.state.lock();
        if matches!(state.phase, Phase::Starting) {
            state.phase = terms.map_or(Phase::Refused, Phase::Running);
        }
        drop(state);
        self.changed.notify_all();
    }

    /// Fails all requests, now and from now on, and tells the server to stop.
    pub fn abort(&self) {
        let mut state = self.state.lock();
        state.phase = Phase::Aborted;
        state.interrupts.clear();
        let (pending, sent) = (mem::take(&mut state.pending), mem::take(&mut state.sent));
        drop(state);
        let all = pending.into_values().chain(sent.into_values().map(|it| it.0));
        all.for_each(|request| request.finish(Err(Errno::ECONNABORTED)));
        self.changed.notify_all();
    }

    pub fn unmounted(&self) {
        self.state.lock().is_unmounted = true;
        self.end_if_unused();
    }

    /// Waits until the server has all that earlier users of `node` have left for it. That must not
    /// overtake a later request, and some servers store a file only when it is closed.
    fn await_late_stores(&self, task: &CurrentTask, node: u64) -> Result<()> {
        let attempt = || match self.state.lock().late_stores().any(|it| it.node == node) {
            true => Err(Errno::EAGAIN),
            false => Ok(()),
        };
        attempt().or_else(|_| task.wait_for_server(&self.changed, attempt))
    }

    /// The server still gets the late stores after an unmount.
    fn end_if_unused(&self) {
        let state = self.state.lock();
        if state.is_unmounted && state.late_stores().next().is_none() {
            drop(state);
            self.abort();
        }
    }

    pub fn add_device(&self) {
        self.state.lock().devices += 1;
    }

    pub fn remove_device(&self) {
        let mut state = self.state.lock();
        state.devices = state.devices.saturating_sub(1);
        if state.devices == 0 {
            drop(state);
            self.abort();
        }
    }
}

impl Request {
    fn finish(&self, reply: Result<Vec<u8>>) {
        let _ = self.reply.set(reply);
        self.changed.notify_all();
    }
}

pub(super) fn decode<T: Plain>(reply: &[u8]) -> Result<T> {
    T::read_from_bytes(reply).or(Err(Errno::EIO))
}
