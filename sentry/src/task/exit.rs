//! The end of a thread, and of a process: exit(2) and exit_group(2).

use std::sync::Arc;
use std::sync::atomic::Ordering;

use ravelin_abi::Pid;
use ravelin_abi::poll::Events;
use ravelin_abi::signal::{ActionFlags, SigAction, SigInfo, Signal};

use super::{ChildEvent, CurrentTask, ExitStatus, Process, Task, Tasks, Tree};
use crate::futex::ANY_BITS;
use crate::wait::Watcher;

impl CurrentTask {
    /// Ends this thread when its syscall returns.
    pub fn exit_thread(&self, code: u8) {
        self.exit_code.set(code);
        self.task().doom();
    }

    /// Tells those who wait in the memory that this thread is about to leave.
    pub(super) fn leave_memory(&self) {
        self.release_robust_futexes();
        if !self.memory_has_other_users() {
            self.note_attachments(ravelin_platform::GUEST_RANGE, false);
        }
        let word = self.clear_tid.take();
        if !word.is_null()
            && self.memory_has_other_users()
            && self.publish(word.into(), &0_u32).is_ok()
        {
            let _ = self.futex_wake(word.into(), ANY_BITS, 1);
        }
    }

    fn memory_has_other_users(&self) -> bool {
        // One reference is this thread's own, and one is in its `Task`.
        Arc::strong_count(&self.memory()) > 2
    }

    /// Gives up all that the thread has. The last thread leaves its process as a zombie.
    pub(super) fn end(self) {
        self.leave_memory();
        self.leave_undo_list();
        let (task, vfork) = (self.task().clone(), self.vfork.take());
        let own_status = ExitStatus::Exited(self.exit_code.get());
        // Files are closed before anyone can hear of the exit, and the stub is ended only after.
        let _context = self.into_context();
        let resources = task.resources.lock().take();
        drop(resources);
        let _interrupter = task.interrupter.lock().take();
        if let Some(vfork) = vfork {
            vfork.release();
        }
        if let Some(status) = task.leave_process(own_status) {
            if task.process.is_init() {
                task.empty_namespace();
            }
            task.process.end(status);
        }
    }
}

impl Task {
    /// Gives the status of the process if this was its last thread.
    fn leave_process(&self, own_status: ExitStatus) -> Option<ExitStatus> {
        let mut tree = self.process.tasks.write();
        if self.tid() != self.process.pid() {
            tree.remove_task(self.tid());
        }
        tree.remove_thread(self, own_status)
    }

    /// Kills the rest of the pid namespace whose process 1 this was, and waits until all are reaped.
    fn empty_namespace(&self) {
        let (process, namespace) = (&self.process, self.process.pid_namespace());
        let mut watcher = Watcher::new(self.sleeper.clone(), Events::all());
        watcher.watch(&namespace.departures);
        watcher.watch(&process.child_events);
        loop {
            let mut reaped = Vec::new();
            let mut tree = process.tasks.write();
            let members = namespace.close().into_iter().filter_map(|id| tree.task(id));
            let others =
                members.map(|it| it.process.clone()).filter(|it| it.pid() != process.pid());
            reaped.extend(others);
            if reaped.is_empty() {
                return;
            }
            for other in &reaped {
                other.begin_exit(ExitStatus::Killed(Signal::SIGKILL));
                let is_child = tree.node(other).is_some_and(|it| it.parent == process.pid());
                if is_child && other.exit_status().is_some() {
                    tree.remove_process(other.pid());
                }
            }
            drop(tree);
            self.sleeper.sleep(None);
        }
    }
}

impl Process {
    fn end(self: &Arc<Self>, status: ExitStatus) {
        self.timers.stop_all();
        self.move_account(None);
        let group = self.group();
        if group.session().id() == self.pid()
            && let Some(terminal) = group.session().terminal()
        {
            terminal.session_ended();
        }

        // Each may hold the last of a session and its terminal, so they outlast the lock.
        let mut reaped = Vec::new();
        let mut tree = self.tasks.write();
        let _ = self.exit_status.set(status);
        tree.find_homes_for_children(self, &mut reaped);
        if tree.parent(self).is_some_and(|parent| Tree::controls(parent, self)) {
            tree.hang_up_if_orphaned(&group);
        }
        tree.announce_exit(self, &mut reaped);
    }
}

impl Tree {
    fn find_homes_for_children(&mut self, dead: &Arc<Process>, reaped: &mut Vec<Arc<Process>>) {
        let Some(node) = self.processes.get_mut(&dead.pid()) else { return };
        let (orphans, guardian) = (std::mem::take(&mut node.children), self.guardian_after(dead));
        if let Some(node) = self.processes.get_mut(&guardian) {
            node.children.extend(&orphans);
        }
        for pid in orphans {
            let Some(node) = self.processes.get_mut(&pid) else { continue };
            (node.parent, node.exit_signal) = (guardian, Some(Signal::SIGCHLD));
            let orphan = node.process.clone();
            if let Ok(signal) = Signal::new(orphan.parent_death_signal.load(Ordering::Relaxed)) {
                let uid = self.task(dead.pid()).map(|task| task.credentials().uid.real);
                let _ = self.send(
                    &orphan,
                    None,
                    SigInfo::sent(signal, 0, dead.pid(), uid.unwrap_or_default()),
                );
            }
            if Self::controls(dead, &orphan) {
                self.hang_up_if_orphaned(&orphan.group());
            }
            if orphan.exit_status().is_some() {
                self.announce_exit(&orphan, reaped);
            }
        }
    }

    /// Orphans stay in the pid namespace of the parent that they had.
    fn guardian_after(&self, dead: &Process) -> Pid {
        let namespace = dead.pid_namespace();
        let ancestors = std::iter::successors(self.parent(dead), |it| self.parent(it));
        let mut near = ancestors.take_while(|it| it.pid_namespace() == namespace);
        let subreaper = near.find(|it| it.is_subreaper.load(Ordering::Relaxed));
        subreaper.map(|it| it.pid()).or(namespace.init()).unwrap_or(Tasks::INIT)
    }

    /// Tells the parent of a zombie, and reaps it if the parent will never wait.
    fn announce_exit(&mut self, zombie: &Arc<Process>, reaped: &mut Vec<Arc<Process>>) {
        let (Some(parent), Some(status)) = (self.parent(zombie).cloned(), zombie.exit_status())
        else {
            return;
        };
        let mut signal = self.node(zombie).and_then(|node| node.exit_signal);
        let action = parent.signal_action(Signal::SIGCHLD);
        let is_unwanted = signal == Some(Signal::SIGCHLD)
            && (action.handler == SigAction::IGNORE || action.has(ActionFlags::NOCLDWAIT));
        if is_unwanted && action.handler == SigAction::IGNORE {
            signal = None;
        }
        if let Some(signal) = signal {
            let _ = self.send(
                &parent,
                None,
                self.report_on(zombie, ChildEvent::Ended(status)).info(signal),
            );
        }
        if is_unwanted || parent.pid() == Tasks::INIT {
            self.remove_process(zombie.pid());
            reaped.push(zombie.clone());
        }
        parent.child_events.notify_all();
    }
}
