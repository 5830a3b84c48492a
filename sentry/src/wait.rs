//! Waiting for something to happen.
//!
//! Objects offer operations that never block, and a [`WaitQueue`] that they notify after each
//! change. The loop that tries, subscribes, tries again and sleeps is written once, in
//! [`CurrentTask::block_on`], and a signal always interrupts it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::Duration;

use ravelin_abi::poll::Events;
use ravelin_abi::{Errno, Result};

use crate::CurrentTask;
use crate::sync::{Mutex, rank};
use crate::time::Instant;

/// Something that wants to hear of events.
pub trait Wake: Send + Sync {
    /// Runs with the queue locked: it may take leaf locks and notify other queues, and no more.
    fn wake(&self, events: Events);

    /// Whether a thread sleeps that a wake-up would set to work.
    fn is_idle(&self) -> bool {
        false
    }
}

/// How a waiter is woken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Manner {
    Always,
    /// Of such waiters, those after the first idle one hear only of hang-ups: `EPOLLEXCLUSIVE`.
    Exclusively,
    /// Once the queue is unlocked, so that it can send signals. Only for the queues of files that
    /// have `O_ASYNC`, which are never notified under `rank::TASKS` or any later lock.
    Afterwards,
}

/// Those who wait for one object. Clones are the same queue.
#[derive(Clone, Default)]
pub struct WaitQueue(Arc<Mutex<Subscribers, { rank::WAIT_QUEUE }>>);

#[derive(Default)]
struct Subscribers {
    next_id: u64,
    by_id: BTreeMap<u64, (Events, Manner, Arc<dyn Wake>)>,
}

impl WaitQueue {
    /// Wakes everyone who is interested in any of `events`.
    pub fn notify(&self, events: Events) {
        let (mut is_taken, mut afterwards) = (false, Vec::new());
        // An epoll instance notifies its own queue from here. Instances form no cycle.
        for (interest, manner, target) in self.0.lock_nested().by_id.values() {
            match manner {
                _ if !interest.intersects(events) => {}
                Manner::Always => target.wake(events),
                Manner::Exclusively if is_taken => {}
                Manner::Exclusively => {
                    is_taken = !events.contains(Events::HUP) && target.is_idle();
                    target.wake(events);
                }
                Manner::Afterwards => afterwards.push(target.clone()),
            }
        }
        afterwards.iter().for_each(|target| target.wake(events));
    }

    pub fn notify_all(&self) {
        self.notify(Events::all());
    }
}

/// Subscriptions of one waiter to any number of queues. They end when this is dropped.
pub struct Watcher {
    target: Arc<dyn Wake>,
    interest: Events,
    manner: Manner,
    subscriptions: Vec<(WaitQueue, u64)>,
}

impl Watcher {
    pub fn new(target: Arc<dyn Wake>, interest: Events) -> Self {
        let interest = interest | Events::ALWAYS;
        Self { target, interest, manner: Manner::Always, subscriptions: Vec::new() }
    }

    pub fn woken(mut self, manner: Manner) -> Self {
        self.manner = manner;
        self
    }

    /// Sets the events that later subscriptions are for. Errors and hang-ups always count.
    pub fn interested_in(&mut self, interest: Events) -> &mut Self {
        self.interest = interest | Events::ALWAYS;
        self
    }

    pub fn interest(&self) -> Events {
        self.interest
    }

    pub fn watch(&mut self, queue: &WaitQueue) {
        let mut subscribers = queue.0.lock();
        let id = subscribers.next_id;
        subscribers.next_id += 1;
        subscribers.by_id.insert(id, (self.interest, self.manner, self.target.clone()));
        self.subscriptions.push((queue.clone(), id));
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        for (queue, id) in &self.subscriptions {
            let _removed = queue.0.lock().by_id.remove(id);
        }
    }
}

/// Wakes the host thread that serves one task. A wake-up that comes early is kept.
#[derive(Default)]
pub struct Sleeper {
    woken: AtomicBool,
    thread: OnceLock<Thread>,
}

impl Sleeper {
    /// Makes the calling thread the one that sleeps here.
    pub(crate) fn bind(&self) {
        self.thread.get_or_init(thread::current);
        std::sync::atomic::fence(Ordering::SeqCst);
    }

    pub(crate) fn rouse(&self) {
        if !self.woken.swap(true, Ordering::SeqCst)
            && let Some(thread) = self.thread.get()
        {
            thread.unpark();
        }
    }

    pub(crate) fn is_roused(&self) -> bool {
        self.woken.load(Ordering::Relaxed)
    }

    /// Returns when roused, after `timeout`, or for no reason.
    pub(crate) fn sleep(&self, timeout: Option<Duration>) {
        if !self.woken.swap(false, Ordering::SeqCst) {
            match timeout {
                Some(timeout) => thread::park_timeout(timeout),
                None => thread::park(),
            }
            self.woken.swap(false, Ordering::SeqCst);
        }
    }
}

impl Wake for Sleeper {
    fn wake(&self, _events: Events) {
        self.rouse();
    }
}

impl CurrentTask {
    /// Calls `attempt` until it gives anything but `EAGAIN`, sleeping in between until one of the
    /// queues that `subscribe` names is notified. No lock may be held.
    ///
    /// Fails with `ETIMEDOUT` at `deadline`, and with `ERESTARTSYS` when a signal is due.
    pub fn block_on<T>(
        &self,
        deadline: Option<Instant>,
        subscribe: impl FnOnce(&mut Watcher),
        mut attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        match attempt() {
            Err(Errno::EAGAIN) => {}
            done => return done,
        }
        let mut watcher = Watcher::new(self.sleeper().clone(), Events::all());
        subscribe(&mut watcher);
        loop {
            match attempt() {
                Err(Errno::EAGAIN) => {}
                done => return done,
            }
            let left = deadline.map(|deadline| deadline.since(self.kernel().clocks().now()));
            if left.is_some_and(|left| left.is_zero()) {
                return Err(Errno::ETIMEDOUT);
            }
            if self.signal_is_due() {
                return Err(Errno::ERESTARTSYS);
            }
            self.sleep(left);
        }
    }
}
