//! The life of a thread: run guest code, serve what stopped it, attend to signals.
//!
//! Between two turns of this loop a thread holds no lock, and all its state is in its
//! [`CurrentTask`]. `rest` has the other places at which it can be saved.

use ravelin_abi::{Errno, Result};
use ravelin_platform::Stop;

use super::{CurrentTask, Place};

impl CurrentTask {
    /// Runs the guest thread to its end.
    pub(super) fn serve(self) {
        self.wake_enforcer();
        loop {
            if self.has_ring_work() {
                self.settle_stub();
                self.do_ring_work();
            }
            if self.interrupted_call().is_some() || self.signal_is_due() {
                self.finish_deferred_change();
                self.finish_deferred_requests();
                self.handle_signals();
                if self.task().signals.must_exit() {
                    return self.end();
                }
            }
            if self.is_paused() {
                self.finish_deferred_change();
                self.recall_all();
                self.wait_while_paused();
                continue;
            }
            self.prepare_shortcuts();
            self.limit_run_to_finishing();
            self.limit_run_to_deferral();
            let stop = match self.task().is_traced() {
                true => self.run_traced(),
                false => {
                    self.context().map_or(Stop::Gone, |mut it| it.run(&mut self.registers_mut()))
                }
            };
            self.finish_deferred_change();
            self.finish_lent_file();
            self.finish_deferred_requests_before(stop);
            self.call.set(-1);
            self.serve_with_shortcuts(stop, || self.serve_stop(stop));
        }
    }

    fn serve_stop(&self, stop: Stop) {
        match stop {
            Stop::Syscall | Stop::PatchedSyscall => {
                let is_patched = stop == Stop::PatchedSyscall;
                if !is_patched {
                    self.count_trap();
                }
                match self.kernel().statistics() {
                    None => self.serve_syscall(),
                    Some(all) => all.count(self, is_patched, || self.serve_syscall()),
                }
            }
            Stop::ForeignSyscall => {
                if self.kernel().should_log_missing(u32::MAX) {
                    tracing::warn!(tid = %self.tid(), "32-bit syscalls are not implemented");
                }
                self.registers_mut().set_result(Errno::ENOSYS.to_register());
            }
            Stop::Fault(fault) if self.resolve_fault(&fault) => {}
            Stop::Fault(fault) => self.raise_fault(&fault),
            Stop::Interrupted => {}
            Stop::Gone => self.kernel().end_lost(self.task()),
        }
    }

    fn serve_syscall(&self) {
        self.call.set((self.registers().syscall_number() as i32).into());
        self.registers_mut().set_result(Errno::ENOSYS.to_register());
        self.progress.take();
        if !(self.task().dispatches() && self.dispatch_call()) {
            self.serve_call();
        }
    }

    /// A tracer may change the call, or cancel it by changing its number to -1.
    pub(super) fn serve_call(&self) {
        if self.task().is_traced() {
            self.set_place(Place::CallEntry);
            if !self.halt_before_call() {
                return self.conclude_call(None);
            }
        }
        self.filter_and_make_call();
    }

    pub(super) fn filter_and_make_call(&self) {
        let task = self.task();
        let passes_filters = || {
            self.set_place(Place::Filters);
            self.passes_filters()
        };
        let is_wanted = (!task.is_filtered() || passes_filters()) && self.call.get() as i32 != -1;
        if is_wanted && (task.is_traced() || task.is_filtered()) {
            // A tracer or a listener may have changed the prefetched argument.
            let _ = self.flush_writes();
        }
        self.conclude_call(is_wanted.then(|| self.make_call(self.call.get() as u32)));
    }

    /// `result` is missing if the call was not made, or has its result already.
    pub(super) fn conclude_call(&self, result: Option<Result<u64>>) {
        if let Some(result) = result {
            self.count_io(self.call.get() as u32, result);
            self.registers_mut().set_result(result.unwrap_or_else(Errno::to_register));
        }
        if self.task().is_traced() {
            self.finish_deferred_change();
            self.set_place(Place::CallExit);
            self.halt_after_call();
        }
    }
}
