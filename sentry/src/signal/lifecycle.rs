//! What happens to all threads of a process at once: stopping, continuing and exiting.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use ravelin_abi::signal::Signal;
use ravelin_abi::{Errno, Result};

use super::actions::STOPS;
use super::{Phase, ProcessSignals};
use crate::CurrentTask;
use crate::task::{ChildEvent, ExitStatus, Process, Task, Tree};

impl ProcessSignals {
    pub(super) fn begin_exit(&mut self, status: ExitStatus) {
        if !matches!(self.phase, Phase::Exiting(_)) {
            (self.phase, self.unreported) = (Phase::Exiting(status), None);
            self.threads.iter().for_each(|thread| thread.doom());
        }
    }

    /// What sending `SIGCONT` does, whatever its action. True if the process had stopped.
    pub(super) fn resume(&mut self) -> bool {
        self.continues += 1;
        self.discard(|info| STOPS.contains(info.signal()));
        let had_stopped = self.phase == Phase::Stopped;
        if had_stopped {
            self.unreported = Some(ChildEvent::Continued);
        }
        self.phase = Phase::Running;
        for thread in &self.threads {
            if thread.signals.is_stopped.swap(false, Ordering::SeqCst) {
                thread.alert();
            }
        }
        had_stopped
    }

    /// Gives the event for the parent if the last running thread has just stopped or gone.
    fn complete_stop(&mut self) -> Option<ChildEvent> {
        let Phase::Stopping(signal) = self.phase else { return None };
        self.threads.iter().all(|thread| thread.signals.is_stopped()).then(|| {
            self.phase = Phase::Stopped;
            *self.unreported.insert(ChildEvent::Stopped(signal))
        })
    }
}

impl Process {
    /// Ends every thread. The first status given is the one that counts.
    pub fn begin_exit(&self, status: ExitStatus) {
        self.signals.lock().begin_exit(status);
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.signals.lock().phase == Phase::Stopped
    }

    /// Adds a thread that `parent` has made, and that starts with its mask.
    pub(crate) fn add_thread(&self, task: &Arc<Task>, parent: &Task) -> Result<()> {
        let mut signals = self.signals.lock();
        // Whoever doomed the parent counts on having doomed all threads.
        if !signals.threads.is_empty() && parent.signals.is_doomed() {
            return Err(Errno::EINTR);
        }
        task.signals.mask.store(parent.signals.mask().0, Ordering::Relaxed);
        signals.update_due(task);
        signals.threads.push(task.clone());
        Ok(())
    }

    /// Returns when `survivor` is the only thread left. Fails if it is killed first.
    pub(crate) fn end_other_threads(&self, survivor: &CurrentTask) -> Result<()> {
        let signals = self.signals.lock();
        if survivor.task().signals.is_doomed() {
            return Err(Errno::EINTR);
        }
        let others = signals.threads.iter().filter(|thread| !Arc::ptr_eq(thread, survivor.task()));
        others.for_each(|thread| thread.doom());
        drop(signals);
        survivor.sleep_unless_killed(|| self.signals.lock().threads.len() == 1)
    }
}

impl Tree {
    /// Takes `task` out of its process. If it was the last thread, gives the status of the process.
    pub fn remove_thread(&self, task: &Task, own_status: ExitStatus) -> Option<ExitStatus> {
        let mut signals = task.process().signals.lock();
        signals.threads.retain(|thread| !std::ptr::eq(&**thread, task));
        task.signals.is_stopped.store(false, Ordering::SeqCst);
        match (&signals.threads[..], signals.phase) {
            ([], Phase::Exiting(status)) => return Some(status),
            ([], _) => {
                signals.begin_exit(own_status);
                return Some(own_status);
            }
            // It may be waiting to run a program.
            ([last], _) => last.sleeper.rouse(),
            _ => {}
        }
        signals.pass_on(!task.signals.mask());
        let stopped = signals.complete_stop();
        drop(signals);
        if let Some(event) = stopped {
            self.announce_job_event(task.process(), event);
        }
        None
    }
}

impl CurrentTask {
    /// Acts on a stop signal that was taken after `continues` continuations.
    pub(super) fn begin_stop(&self, signal: Signal, continues: u64) {
        // Nobody would ever continue an orphaned group.
        if signal != Signal::SIGSTOP && self.process().group().is_orphaned() {
            return;
        }
        let mut signals = self.process().signals.lock();
        if signals.continues == continues && signals.phase == Phase::Running {
            signals.phase = Phase::Stopping(signal);
            signals.threads.iter().for_each(|thread| thread.alert());
        }
    }

    /// Takes this thread's part in a stop, and returns when that is over.
    pub(super) fn stay_stopped(&self) {
        let (process, own) = (self.process(), &self.task().signals);
        let tree = process.tasks.read();
        let mut signals = process.signals.lock();
        own.is_stopped
            .store(matches!(signals.phase, Phase::Stopping(_) | Phase::Stopped), Ordering::SeqCst);
        let stopped = signals.complete_stop();
        drop(signals);
        if let Some(event) = stopped {
            tree.announce_job_event(process, event);
        }
        drop(tree);
        let _ = self.sleep_unless_killed(|| !own.is_stopped());
    }
}
