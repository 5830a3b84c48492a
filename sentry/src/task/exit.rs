//! The end of a thread, and of a process: exit(2) and exit_group(2).

use std::sync::Arc;
use std::sync::atomic::Ordering;

use ravelin_abi::poll::Events;
use ravelin_abi::signal::{ActionFlags, SigAction, SigInfo, Signal};
use ravelin_abi::{Pid, Tid};

use super::Place;
use super::{ChildEvent, CurrentTask, ExitStatus, Process, Task, Tasks, Tree};
use crate::futex::ANY_BITS;
use crate::wait::Watcher;

/// Processes that were taken out of the tree, to be dropped once it is unlocked: each may hold the
/// last reference to a session and its terminal.
pub(crate) type RemovedProcesses = Vec<Arc<Process>>;

impl CurrentTask {
    /// Ends this thread when its syscall returns.
    pub fn exit_thread(&self, status: ExitStatus) {
        self.own_status.set(status);
        self.task().force_exit();
    }

    /// Wakes the futex waiters in the address space that this thread is about to leave.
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

    pub(crate) fn memory_has_other_users(&self) -> bool {
        // One reference is this thread's own, and one is in its `Task`.
        Arc::strong_count(&self.memory()) > 2
    }

    /// Gives up all that the thread has. The last thread leaves its process as a zombie.
    pub(super) fn end(self) {
        let status = self.process().final_status().unwrap_or(self.own_status.get());
        self.recall_all();
        self.set_place(Place::Exit);
        self.halt_before_exit(status);
        self.pass_turn();
        let _presence = self.presence.take();
        self.leave_notes_for_core();
        self.leave_memory();
        self.leave_rings();
        self.leave_undo_list();
        self.leave_counters();
        let (task, vfork) = (self.task().clone(), self.vfork.take());
        // Files are closed before the exit is announced, and the stub is ended only after.
        let (kernel, _context) = (self.kernel().clone(), self.into_context());
        let resources = task.resources.lock().take();
        drop(resources);
        kernel.network().close_forgotten();
        // A seccomp listener is hung up on when the last thread under its filter has exited.
        task.set_seccomp(None);
        let _interrupter = task.interrupter.lock().take();
        task.settle_io_counts();
        let _shortcuts = task.shortcuts.lock().take();
        if let Some(vfork) = vfork {
            vfork.release();
        }
        if let Some(status) = task.leave_process(status) {
            if task.process.is_init() {
                task.empty_namespace();
            }
            task.process.end(status);
        }
    }
}

impl Task {
    /// Gives the status of the process if this was its last thread.
    pub(super) fn leave_process(&self, status: ExitStatus) -> Option<ExitStatus> {
        let (process, mut removed) = (&self.process, RemovedProcesses::new());
        let mut tree = process.tasks.write();
        let _ = self.exit_status.set(status);
        tree.release_tracees(self, &mut removed);
        let last_status = tree.remove_thread(self, status);
        let new_parent = process.signals.lock().threads.first().map(|it| it.tid());
        if let Some(new_parent) = new_parent {
            for child in tree.pass_children_on(process, self.tid(), new_parent) {
                tree.tell_of_parent_death(&child, process);
            }
        }
        if self.tid() == process.pid() {
            process.own_events.notify_all();
        } else if let (Some(tracer), Some(node)) = (self.tracer(), tree.node_mut(process)) {
            node.held_threads += 1;
            tree.notify_waiter(tracer.process(), self.tid(), ChildEvent::Ended(status));
            process.own_events.notify_all();
        } else {
            tree.remove_task(self.tid());
        }
        last_status
    }

    /// Kills the rest of the pid namespace whose process 1 this was, and waits until all are reaped.
    fn empty_namespace(&self) {
        let (process, namespace) = (&self.process, self.process.pid_namespace());
        let mut watcher = Watcher::new(self.sleeper.clone(), Events::all());
        watcher.watch(&namespace.departures);
        watcher.watch(&process.child_events);
        // The thread has given up its stub and its `CurrentTask`, so it cannot use `block_on`.
        self.sleeper.wait_for(|| {
            let mut reaped = Vec::new();
            let mut tree = process.tasks.write();
            let members = namespace.close().into_iter().filter_map(|id| tree.task(id));
            let others =
                members.map(|it| it.process.clone()).filter(|it| it.pid() != process.pid());
            reaped.extend(others);
            for other in &reaped {
                other.begin_exit(ExitStatus::Killed(Signal::SIGKILL));
                let is_child = tree.node(other).is_some_and(|it| it.parent == process.pid());
                if is_child && tree.is_reapable(other) {
                    tree.remove_process(other.pid());
                }
            }
            reaped.is_empty().then_some(())
        });
    }
}

impl Process {
    pub(super) fn end(self: &Arc<Self>, status: ExitStatus) {
        self.timers.stop_all();
        self.move_account(None);
        let group = self.group();
        if group.session().id() == self.pid()
            && let Some(terminal) = group.session().terminal()
        {
            terminal.session_ended();
        }

        let mut removed = RemovedProcesses::new();
        let mut tree = self.tasks.write();
        let _ = self.exit_status.set(status);
        tree.past_usage = tree.past_usage.and(self.account.lock().reported);
        tree.reparent_children(self, &mut removed);
        if tree.parent(self).is_some_and(|parent| Tree::controls(parent, self)) {
            tree.hang_up_if_orphaned(&group);
        }
        tree.announce_end(self, &mut removed);
        drop(tree);
        let cgroup = self.cgroup.lock().clone();
        cgroup.inspect(|it| it.announce_change());
    }
}

impl Tree {
    /// Reparents the children of thread `from` to thread `to`, and returns them.
    pub(super) fn pass_children_on(
        &mut self,
        parent: &Process,
        from: Tid,
        to: Tid,
    ) -> Vec<Arc<Process>> {
        let children = self.node(parent).map(|node| node.children.clone()).unwrap_or_default();
        let pass_on = |pid| {
            let node = self.processes.get_mut(&pid).filter(|node| node.parent_thread == from)?;
            node.parent_thread = to;
            Some(node.process.clone())
        };
        children.into_iter().filter_map(pass_on).collect()
    }

    fn tell_of_parent_death(&self, child: &Process, parent: &Process) {
        if let Ok(signal) = Signal::new(child.parent_death_signal.load(Ordering::Relaxed)) {
            let uid = self.task(parent.pid()).map(|task| task.credentials().uid.real);
            let info = SigInfo::sent(signal, 0, parent.pid(), uid.unwrap_or_default());
            let _ = self.send(child, None, info);
        }
    }

    fn reparent_children(&mut self, dead: &Arc<Process>, removed: &mut RemovedProcesses) {
        let Some(node) = self.node_mut(dead) else { return };
        let (orphans, reaper) = (std::mem::take(&mut node.children), self.reaper_after(dead));
        let Some(node) = self.processes.get_mut(&reaper) else { return };
        node.children.extend(&orphans);
        let thread = node.process.signals.lock().threads.first().map_or(reaper, |it| it.tid());
        for pid in orphans {
            let Some(node) = self.processes.get_mut(&pid) else { continue };
            (node.parent, node.parent_thread) = (reaper, thread);
            node.exit_signal = Some(Signal::SIGCHLD);
            let orphan = node.process.clone();
            self.tell_of_parent_death(&orphan, dead);
            if Self::controls(dead, &orphan) {
                self.hang_up_if_orphaned(&orphan.group());
            }
            if self.is_reapable(&orphan) {
                self.announce_exit(&orphan, removed);
            }
        }
    }

    /// If `process` has ended, tells its tracer or else its parent.
    fn announce_end(&mut self, process: &Arc<Process>, removed: &mut RemovedProcesses) {
        let Some(status) = process.exit_status().filter(|_| self.is_finished(process)) else {
            return;
        };
        process.own_events.notify_all();
        match self.task(process.pid()).and_then(|first| Some((first, first.tracer()?))) {
            Some((first, tracer)) => {
                self.notify_waiter(tracer.process(), first.tid(), ChildEvent::Ended(status))
            }
            None => self.announce_exit(process, removed),
        }
    }

    /// Finishes the exit of a thread that had ended while traced, now that it has lost its tracer.
    pub(crate) fn release_zombie(&mut self, task: &Task, removed: &mut RemovedProcesses) {
        if task.exit_status().is_none() {
            return;
        }
        let (process, is_first) = (&task.process, task.tid() == task.process.pid());
        removed.push(process.clone());
        if let Some(node) = self.node_mut(process).filter(|_| !is_first) {
            node.held_threads -= 1;
            self.remove_task(task.tid());
        }
        self.announce_end(&task.process, removed);
    }

    /// Orphans stay in the pid namespace of the parent that they had.
    fn reaper_after(&self, dead: &Process) -> Pid {
        let namespace = dead.pid_namespace();
        let ancestors = std::iter::successors(self.parent(dead), |it| self.parent(it));
        let mut near = ancestors.take_while(|it| it.pid_namespace() == namespace);
        let subreaper = near.find(|it| it.is_subreaper.load(Ordering::Relaxed));
        subreaper.map(|it| it.pid()).or(namespace.init()).unwrap_or(Tasks::INIT)
    }

    /// Tells the parent of a zombie, and reaps it if the parent will never wait.
    fn announce_exit(&mut self, zombie: &Arc<Process>, removed: &mut RemovedProcesses) {
        let Some(parent) = self.parent(zombie).cloned() else { return };
        let Some(status) = zombie.exit_status() else { return };
        let mut signal = self.node(zombie).and_then(|node| node.exit_signal);
        let action = parent.signal_action(Signal::SIGCHLD);
        let is_unwanted = signal == Some(Signal::SIGCHLD)
            && (action.handler == SigAction::IGNORE || action.has(ActionFlags::NOCLDWAIT));
        if is_unwanted && action.handler == SigAction::IGNORE {
            signal = None;
        }
        if let Some(signal) = signal {
            let report = self.report_on(zombie.pid(), ChildEvent::Ended(status));
            let _ = self.send(&parent, None, report.info(signal));
        }
        if is_unwanted || parent.pid() == Tasks::INIT {
            self.remove_process(zombie.pid());
            removed.push(zombie.clone());
        }
        parent.child_events.notify_all();
    }
}
