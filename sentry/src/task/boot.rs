//! The processes that have no parent in the guest: process 1, and the jobs below it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use ravelin_abi::signal::Signal;
use ravelin_abi::{Errno, Gid, Pid, Result, Uid};

use super::{Credentials, Job, Process, ProcessGroup, Task, Tasks, Tree};
use crate::Kernel;
use crate::namespace::View;
use crate::pod::Container;
use crate::signal::Actions;
use crate::time::Instant;

impl Tree {
    /// Adds a process owned by root, whose one thread has nothing to run yet.
    fn add_root_process(
        &mut self,
        pid: Pid,
        view: &View,
        group: Arc<ProcessGroup>,
        now: Instant,
    ) -> Arc<Task> {
        let process = Arc::new(Process::new(pid, view.clone(), group, Actions::default()));
        let root = Arc::new(Credentials::new(view.users.clone(), Uid::ROOT, Gid::ROOT));
        let task = Arc::new(Task::new((pid, self.last_serial()), process.clone(), root, now));
        let parent = if pid == Tasks::INIT { Pid::default() } else { Tasks::INIT };
        self.add_process(&process, (parent, parent), Some(Signal::SIGCHLD));
        self.tasks.insert(pid, task.clone());
        process.signals.lock().threads.push(task.clone());
        task
    }
}

impl Tasks {
    /// Makes process 1 in `first`, and the command's process below it in `command`.
    ///
    /// If the views are the same, the command leads neither its session nor its group, as under a
    /// non-interactive shell, and so may create either. In a pid namespace of its own the command
    /// leads both, as a container's first process does.
    pub(crate) fn boot(&self, first: &View, command: &View) -> (Arc<Process>, Arc<Task>) {
        let (mut tree, now) = (self.write(), Instant::default());
        let [init, job] = [(); 2].map(|()| tree.new_id(&first.pids, &[]).unwrap_or_default());
        let first_group = ProcessGroup::new_session_for(Some(Self::COMMAND), init, self.clone());
        let reaper = tree.add_root_process(init, first, first_group.clone(), now);
        reaper.set_name(b"ravelin");
        reaper.is_asleep.store(true, Ordering::Relaxed);

        let pid = tree.new_id(&command.pids, &[]).unwrap_or_default();
        let group = match command.pids.is_first() {
            true => first_group.sibling(job),
            false => ProcessGroup::new_session(pid, self.clone()),
        };
        (reaper.process.clone(), tree.add_root_process(pid, command, group, now))
    }
}

impl Kernel {
    /// The job with which the sandbox starts.
    pub fn command(self: &Arc<Self>) -> Job {
        Job::new(self, self.first_task.clone())
    }

    /// Another job, in a session of its own and the namespaces in which the command began. Fails
    /// with `ENOMEM` once the command has ended, if it was process 1 there.
    ///
    /// A job that `is_of_shell` leads neither its session nor its group, like the command. So its end
    /// does not hang up on the processes that it leaves behind.
    pub fn new_job(self: &Arc<Self>, is_of_shell: bool) -> Result<Job> {
        self.new_job_in(None, is_of_shell)
    }

    /// As [`Self::new_job`], in a container of a pod if one is given. That must not be closed.
    pub fn new_job_in(
        self: &Arc<Self>,
        container: Option<&Arc<Container>>,
        is_of_shell: bool,
    ) -> Result<Job> {
        let pids =
            container.map_or(self.namespaces(), |it| &it.namespaces).pid_for_children.clone();
        let view = View { pids, users: self.reaper.exec_namespace() };
        let (now, mut tree) = (self.clocks().now(), self.tasks().write());
        if container.is_some_and(|it| it.is_closed()) {
            return Err(Errno::ESRCH);
        }
        let session = tree.new_id(&view.pids, &[])?;
        let pid = if is_of_shell { tree.new_id(&view.pids, &[])? } else { session };
        let group = ProcessGroup::new_session_for(
            is_of_shell.then_some(pid),
            session,
            self.tasks().clone(),
        );
        let task = tree.add_root_process(pid, &view, group, now);
        container.inspect(|&it| _ = task.process.container.set(it.clone()));
        Ok(Job::new(self, task))
    }
}
