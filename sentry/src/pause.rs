//! Keeping every thread out of guest code: at the user's request, or to enforce a limit.
//!
//! The sandbox is paused while it has any [`PauseReason`]. A thread that is in a syscall finishes
//! it, and stops before it returns to guest code.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use ravelin_abi::Errno;

use crate::task::{Place, Process, Task};
use crate::wait::{WaitMode, WaitQueue, poll_until};
use crate::{CurrentTask, Kernel};

#[derive(Default)]
pub struct Pause {
    /// A mask of [`PauseReason`]s.
    reasons: AtomicU8,
    resumed: WaitQueue,
}

#[derive(Clone, Copy)]
pub enum PauseReason {
    Requested = 1,
    /// The sandbox has used more than its share of processor time.
    CpuThrottled = 2,
    OutOfMemory = 4,
    /// The sandbox is growing into the host's reserve of memory.
    InReserve = 8,
    /// The supervisor is stopped, so the sandbox's use cannot be measured.
    Unwatched = 16,
    Frozen = 32,
    /// A freeze waits for FUSE servers. This holds only threads whose last syscall has used one.
    Draining = 64,
}

impl Kernel {
    /// Keeps every thread out of guest code, and returns when all have left it. Clocks go on.
    pub fn set_paused(&self, is_paused: bool) {
        self.set_paused_for(PauseReason::Requested, is_paused);
        is_paused.then(|| await_stops(&self.tasks().threads()));
    }

    /// As [`Self::set_paused`]. In a pod, it concerns only the container of `process`.
    pub fn set_paused_beside(&self, process: &Process, is_paused: bool) {
        let Some(container) = process.container() else { return self.set_paused(is_paused) };
        container.is_paused.store(is_paused, Ordering::SeqCst);
        if !is_paused {
            return self.pause.resumed.notify_all();
        }
        let threads = self.threads_beside(process);
        interrupt(&threads);
        await_stops(&threads);
    }

    /// Adds or removes one reason. It does not wait for threads to leave guest code.
    pub(crate) fn set_paused_for(&self, reason: PauseReason, is_paused: bool) {
        let (Pause { reasons, resumed }, bit) = (&self.pause, reason as u8);
        if is_paused {
            reasons.fetch_or(bit, Ordering::SeqCst);
            interrupt(&self.tasks().threads());
        } else if reasons.fetch_and(!bit, Ordering::SeqCst) & bit != 0 {
            resumed.notify_all();
        }
    }

    pub(crate) fn is_paused_for(&self, reason: PauseReason) -> bool {
        self.pause.reasons.load(Ordering::Relaxed) & reason as u8 != 0
    }
}

fn interrupt(threads: &[Arc<Task>]) {
    let awake = threads.iter().filter(|it| !it.is_asleep());
    awake.filter_map(|it| it.interrupter()).for_each(|it| it.interrupt());
}

fn await_stops(threads: &[Arc<Task>]) {
    for thread in threads.iter().filter_map(|it| it.interrupter()) {
        // The platform kills a stub that ignores an interrupt for long.
        let run = thread.current_run();
        poll_until(Duration::MAX, || run.is_none() || thread.current_run() != run);
    }
}

impl CurrentTask {
    pub(crate) fn is_paused(&self) -> bool {
        let reasons = self.kernel().pause.reasons.load(Ordering::SeqCst);
        (reasons != 0 && (reasons != PauseReason::Draining as u8 || self.progress().is_client))
            || self.process().container().is_some_and(|it| it.is_paused.load(Ordering::SeqCst))
    }

    /// Returns early if the thread is killed.
    pub(crate) fn wait_while_paused(&self) {
        let resumed = &self.kernel().pause.resumed;
        let attempt = || if self.is_paused() { Err(Errno::EAGAIN) } else { Ok(()) };
        self.set_place(Place::Guest);
        let _ = self
            .restably(|| self.block_as(WaitMode::Killable, None, |it| it.watch(resumed), attempt));
    }
}
