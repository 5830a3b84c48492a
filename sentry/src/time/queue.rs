//! The queue of pending timers, and the one thread that serves it. That starts with the first timer.
//! If the host has no thread to give, the one that waits for the command stands in.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::thread::{self, Thread};
use std::time::Duration;

use super::{Clocks, Instant};
use crate::sync::Mutex;

/// Something that a timer sets off.
pub trait Expire: Send + Sync {
    /// Runs on the timer thread with no lock held. It can race with cancelling, so the target
    /// checks its own deadline.
    fn expire(&self, now: Instant);
}

/// Clones are the same queue.
#[derive(Clone)]
pub struct Timers {
    clocks: Clocks,
    queue: Arc<Mutex<Queue>>,
}

#[derive(Default)]
struct Queue {
    pending: BTreeMap<Key, Weak<dyn Expire>>,
    last_id: u64,
    thread: Option<Thread>,
    /// It serves the queue for as long as there is no `thread`.
    deputy: Option<Thread>,
    /// When the thread will look at the queue of its own accord.
    next_look: Option<Instant>,
}

type Key = (Instant, u64);

/// A place in the queue of timers. Dropping it cancels the timer.
pub struct Armed {
    queue: Arc<Mutex<Queue>>,
    key: Key,
}

impl Timers {
    pub(crate) fn new(clocks: Clocks) -> Self {
        Self { clocks, queue: Arc::default() }
    }

    pub fn clocks(&self) -> &Clocks {
        &self.clocks
    }

    /// Takes only a leaf lock, as does dropping the result.
    pub fn arm(&self, deadline: Instant, target: Weak<dyn Expire>) -> Armed {
        let mut queue = self.queue.lock();
        queue.last_id += 1;
        let key = (deadline, queue.last_id);
        queue.pending.insert(key, target);
        match &queue.thread {
            Some(_) if queue.next_look.is_some_and(|look| look <= deadline) => {}
            Some(thread) => thread.unpark(),
            None => {
                let timers = self.clone();
                match thread::Builder::new().name("timers".into()).spawn(move || timers.serve()) {
                    Ok(started) => queue.thread = Some(started.thread().clone()),
                    Err(_) => queue.deputy.iter().for_each(Thread::unpark),
                }
            }
        }
        Armed { queue: self.queue.clone(), key }
    }

    /// For the deputy, before each of its sleeps. Says how long that may be.
    pub(crate) fn stand_in(&self) -> Option<Duration> {
        let mut queue = self.queue.lock();
        queue.deputy.get_or_insert_with(thread::current);
        let is_needed = queue.thread.is_none();
        drop(queue);
        is_needed.then(|| self.expire_all_due()).flatten()
    }

    fn serve(&self) {
        loop {
            self.expire_all_due().map_or_else(thread::park, thread::park_timeout);
        }
    }

    /// Says how long it is until the next.
    fn expire_all_due(&self) -> Option<Duration> {
        loop {
            let now = self.clocks.now();
            let mut queue = self.queue.lock();
            let next = queue.pending.first_key_value().map(|(&(deadline, _), _)| deadline);
            queue.next_look = next;
            let due = next.filter(|&next| next <= now).and_then(|_| queue.pending.pop_first());
            drop(queue);
            let Some((_, target)) = due else { return next.map(|next| next.since(now)) };
            target.upgrade().inspect(|it| it.expire(now));
        }
    }
}

impl Drop for Armed {
    fn drop(&mut self) {
        self.queue.lock().pending.remove(&self.key);
    }
}
