//! Interrupting a thread of a stub, with a host signal only if it is running guest code.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};
use std::time::Duration;

use super::{HostProcess, INTERRUPT_SIGNAL};
use crate::{HostPid, Interrupt};

const STOPPED: u8 = 0;
const RUNNING: u8 = 1;
const RUNG: u8 = 2;

pub struct Doorbell {
    state: AtomicU8,
    /// Goes up at the start and at the end of each run.
    edges: AtomicU64,
    /// Nanoseconds of [`Overtime`](super::Overtime).
    charged: AtomicU64,
    process: Arc<HostProcess>,
    thread: HostPid,
}

impl Doorbell {
    pub fn new(process: Arc<HostProcess>, thread: HostPid) -> Arc<Self> {
        Arc::new(Self {
            state: AtomicU8::new(STOPPED),
            edges: 0.into(),
            charged: 0.into(),
            process,
            thread,
        })
    }

    pub fn thread(&self) -> HostPid {
        self.thread
    }

    /// Comes before each run. False if the bell has rung since the last one.
    pub fn may_run(&self) -> bool {
        self.count_edge();
        self.state.swap(RUNNING, Ordering::SeqCst) != RUNG
    }

    /// Comes after each [`Self::may_run`], and answers every ring so far.
    pub fn stopped(&self) {
        self.count_edge();
        self.state.swap(STOPPED, Ordering::SeqCst);
    }

    /// Only the context's own thread counts, so this needs no locked instruction.
    fn count_edge(&self) {
        self.edges.store(self.edges.load(Ordering::Relaxed) + 1, Ordering::Release);
    }

    pub fn charge(&self, time: Duration) {
        for account in [&self.charged, &self.process.charged] {
            account.fetch_add(time.as_nanos() as u64, Ordering::Relaxed);
        }
    }

    pub fn charged(&self) -> Duration {
        Duration::from_nanos(self.charged.load(Ordering::Relaxed))
    }

    pub fn has_rung(&self) -> bool {
        self.state.load(Ordering::Relaxed) == RUNG
    }
}

impl Interrupt for Doorbell {
    fn interrupt(&self) {
        if self.state.swap(RUNG, Ordering::SeqCst) == RUNNING {
            self.process.signal_thread(self.thread, INTERRUPT_SIGNAL.number());
        }
    }

    fn current_run(&self) -> Option<u64> {
        Some(self.edges.load(Ordering::SeqCst)).filter(|edges| edges % 2 == 1)
    }

    fn cpu_time(&self) -> Option<Duration> {
        Some(self.process.thread_time(self.thread)? + self.charged())
    }
}
