//! Memory barriers on other threads: membarrier(2).
//!
//! A thread passes a full barrier whenever it enters or leaves guest code. So each thread in guest
//! code is interrupted, and the caller waits until all have left.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use ravelin_abi::memory::Barriers;
use ravelin_abi::{Errno, Result};

use crate::CurrentTask;
use crate::task::Task;

impl CurrentTask {
    /// Carries out one command, or with none says which there are.
    pub fn memory_barrier(&self, command: Barriers) -> Result<u32> {
        let registered = &self.memory().barriers;
        let has = |it: Barriers| registered.load(Ordering::Relaxed) & it.bits() != 0;
        match command {
            _ if command.is_empty() => return Ok(Barriers::all().bits()),
            Barriers::GET_REGISTRATIONS => return Ok(registered.load(Ordering::Relaxed)),
            Barriers::REGISTER_GLOBAL_EXPEDITED
            | Barriers::REGISTER_PRIVATE
            | Barriers::REGISTER_SYNC_CORE => {
                _ = registered.fetch_or(command.bits(), Ordering::Relaxed)
            }
            Barriers::GLOBAL | Barriers::GLOBAL_EXPEDITED => self.await_barriers(|_| true),
            Barriers::PRIVATE if !has(Barriers::REGISTER_PRIVATE) => return Err(Errno::EPERM),
            Barriers::SYNC_CORE if !has(Barriers::REGISTER_SYNC_CORE) => return Err(Errno::EPERM),
            Barriers::PRIVATE | Barriers::SYNC_CORE => self.await_barriers(|thread| {
                thread.memory().is_some_and(|memory| Arc::ptr_eq(&memory, &self.memory()))
            }),
            _ => return Err(Errno::EINVAL),
        }
        Ok(0)
    }

    /// Returns once each thread that `is_meant` has left guest code, if it was in it.
    pub(crate) fn await_barriers(&self, is_meant: impl Fn(&Task) -> bool) {
        fence(Ordering::SeqCst);
        let mut runs = Vec::new();
        for thread in self.kernel().tasks().threads().iter().filter(|it| is_meant(it)) {
            if let Some(context) = thread.interrupter()
                && let Some(run) = context.current_run()
            {
                context.interrupt();
                runs.push((context, run));
            }
        }
        // A stub that ignores an interrupt is killed in the end, which ends its run.
        self.poll_until(|| {
            runs.retain(|(context, run)| context.current_run() == Some(*run));
            runs.is_empty()
        });
    }
}
