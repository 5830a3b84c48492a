//! Running a program: execve(2).
//!
//! The program is loaded into a fresh address space while the old one is still whole. So every
//! failure leaves the caller as it was, and nothing that the old program did to its stub lasts.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use ravelin_abi::signal::Signal;
use ravelin_abi::{Errno, Result, Tid};
use ravelin_platform::CpuTime;

use super::Place;
use super::{Credentials, CurrentTask, ExitStatus, Task};
use crate::loader::{Command, Loaded, Program};

/// Held during the exec of a set-uid program. Nobody can begin to trace the thread meanwhile, since
/// the tracer would be checked against the credentials that the thread still has.
struct SetuidExecGuard<'a>(&'a Task);

impl<'a> SetuidExecGuard<'a> {
    fn begin(task: &'a Task) -> Self {
        let _tree = task.process.tasks.read();
        task.is_in_setuid_exec.store(true, Ordering::SeqCst);
        Self(task)
    }
}

impl Drop for SetuidExecGuard<'_> {
    fn drop(&mut self) {
        self.0.is_in_setuid_exec.store(false, Ordering::SeqCst);
        self.0.process.own_events.notify_all();
    }
}

/// `execve` has no `ESRCH`. What kills a fresh stub is most often the host's lack of memory.
fn lost_stub(errno: Errno) -> Errno {
    if errno == Errno::ESRCH { Errno::ENOMEM } else { errno }
}

impl CurrentTask {
    /// On success, the syscall returns into the new program.
    pub fn exec(&self, command: Command) -> Result<()> {
        let program = Program::find(self, command)?;
        let setuid_guard = SetuidExecGuard::begin(self.task());
        let who = program.credentials(self)?;
        let setuid_guard = who.exceeds(&self.credentials()).then_some(setuid_guard);
        self.context()?.expect_long_stop();
        let mut context = self.kernel().platform.create().map_err(lost_stub)?;
        let loaded = program.load(self, &who, &mut *context).map_err(|it| lost_stub(it.errno))?;

        self.process().end_other_threads(self)?;
        // There is no way back from here.
        let give_up = |_: &_| self.process().begin_exit(ExitStatus::Killed(Signal::SIGSEGV));
        self.unshare_files().inspect_err(give_up)?;
        self.recall_all();
        self.leave_rings();
        self.leave_memory();
        self.settle_counters();
        let old_number = self.number_for_tracer(self.tid());
        self.become_first_thread();
        *self.task().interrupter.lock() = Some(context.interrupter());
        let _old_context = self.context.replace(Some(context));
        self.adopt_shortcuts();
        self.start_program(loaded, who);
        drop(setuid_guard);
        self.set_place(Place::Execed);
        self.halt_after_exec(old_number);
        Ok(())
    }

    /// Takes the id of the process, whose first thread has exited if this is another.
    fn become_first_thread(&self) {
        let (task, pid) = (self.task(), self.process().pid());
        let mut tree = self.process().tasks.write();
        let old = Tid(task.tid.swap(pid.0, Ordering::Relaxed));
        let first = tree.tasks.insert(pid, task.clone());
        if let Some(first) = first.filter(|_| old != pid) {
            task.serial.store(first.serial.load(Ordering::Relaxed), Ordering::Relaxed);
            tree.unlink(&first, None);
            tree.remove_task(old);
            tree.pass_children_on(self.process(), old, pid);
        }
        if let Some(node) = tree.processes.get_mut(&pid) {
            (node.has_execed, node.exit_signal) = (true, Some(Signal::SIGCHLD));
        }
    }

    /// Resets all that a new program does not inherit.
    pub(super) fn start_program(&self, loaded: Loaded, who: Credentials) {
        loaded.launch.map(|launch| self.audit(|it| it.record(self, launch)));
        let process = self.process();
        process.move_account(self.context().ok().map(|it| (it.space(), CpuTime::default())));
        process.has_had_threads.store(false, Ordering::Relaxed);
        process.timers.delete_posix_timers();
        if who.is_privileged_program() {
            process.parent_death_signal.store(0, Ordering::Relaxed);
        }
        *process.exec_namespace.lock() = who.namespace.clone();
        self.set_credentials(who);
        self.task().set_name(&loaded.name);
        self.reset_signals_for_exec();
        self.task().stop_dispatching();
        self.files().close_on_exec();
        let namespaces = self.namespaces().for_new_memory(self.kernel());
        self.change_resources(|it| {
            (it.memory, it.namespaces) = (Arc::new(loaded.memory), namespaces)
        });
        *self.registers_mut() = loaded.registers;
        self.task().account.start_at(Default::default());
        self.task().account.go_on_from(process.account.lock().reported.cpu.total());
        self.restart_counters();
        self.task().keyrings.lock().keep_only_session();
        self.writable.take();
        if let Some(vfork) = self.vfork.take() {
            vfork.release();
        }
    }
}
