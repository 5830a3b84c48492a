//! Starting the command that a sandbox runs.

use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};

use ravelin_abi::fs::AtFlags;
use ravelin_abi::poll::Events;
use ravelin_abi::signal::{SigSet, Signal};
use ravelin_abi::{Errno, Fd, Gid, Pid, Result, Uid};

use super::thread::Resources;
use super::{
    ChildEvent, Credentials, CurrentTask, ExitStatus, Process, ProcessGroup, Task, Tasks, workers,
};
use crate::Kernel;
use crate::loader::{Command, LoadError, Program};
use crate::mm::Memory;
use crate::namespace::{PidNamespace, UserNamespace, View};
use crate::signal::Actions;
use crate::wait::{Sleeper, Watcher};

/// The command that a sandbox runs.
#[derive(Clone, Debug)]
pub struct Init {
    /// The first is looked up in the `PATH` of `env`, unless it has a slash.
    pub args: Vec<Vec<u8>>,
    pub env: Vec<Vec<u8>>,
    pub uid: Uid,
    pub gid: Gid,
    /// Signals that start out ignored, as under `nohup`.
    pub ignored: SigSet,
}

/// Why the command did not start. Each is one line that names the cause.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("{0}")]
    Setup(String),
    #[error("{0}")]
    CannotRun(String),
    #[error("{0}")]
    NotFound(String),
}

impl Kernel {
    /// Runs the command, and returns when it has ended.
    ///
    /// `prepare` runs first, as the command's own task but with root's rights. It mounts the file
    /// systems, sets the root and working directory, and opens the standard streams. `suspended` is
    /// called whenever job control has stopped the command.
    pub fn run(
        self: &Arc<Self>,
        init: Init,
        prepare: impl FnOnce(&CurrentTask) -> Result<(), String> + Send + 'static,
        suspended: impl Fn(),
    ) -> Result<ExitStatus, StartError> {
        let cannot = |errno| StartError::Setup(format!("cannot start the first process: {errno}"));
        let sleeper = Arc::new(Sleeper::default());
        sleeper.bind();
        let mut watcher = Watcher::new(sleeper.clone(), Events::all());
        watcher.watch(&self.reaper().child_events);

        self.command().process.ignore_signals(init.ignored);
        let (kernel, (report, started)) = (self.clone(), mpsc::channel());
        let serve = move || match kernel.start(init, prepare) {
            Ok(task) => {
                drop(report);
                task.serve();
            }
            Err(error) => drop(report.send(error)),
        };
        workers::spawn(serve).map_err(cannot)?;
        if let Ok(error) = started.recv() {
            return Err(error);
        }
        let command = &self.command().process;
        loop {
            let event = command.signals.lock().unreported.take();
            match (command.exit_status(), event) {
                (Some(status), _) => return Ok(status),
                (_, Some(ChildEvent::Stopped(signal))) if signal != Signal::SIGSTOP => suspended(),
                _ => sleeper.sleep(None),
            }
        }
    }

    fn start(
        self: Arc<Self>,
        init: Init,
        prepare: impl FnOnce(&CurrentTask) -> Result<(), String>,
    ) -> Result<CurrentTask, StartError> {
        let context = self.platform().create();
        let context =
            context.map_err(|errno| StartError::Setup(format!("cannot start a stub: {errno}")))?;
        let memory = Arc::new(Memory::new(context.space()));
        let namespaces = self.namespaces().clone();
        let resources = Resources { memory, files: Arc::default(), fs: Arc::default(), namespaces };
        let command = self.command().clone();
        let task = CurrentTask::new(self, command, context, resources);
        task.sleeper().bind();
        prepare(&task).map_err(StartError::Setup)?;

        task.set_credentials(Credentials::new(task.view().users, init.uid, init.gid));
        let name =
            String::from_utf8_lossy(init.args.first().map_or(&[], Vec::as_slice)).into_owned();
        let explain = |error: LoadError| match (error.errno, &error.cause) {
            (Errno::ENOENT, None) if name.contains('/') => {
                StartError::NotFound(format!("{name}: {error}"))
            }
            (Errno::ENOENT, None) => StartError::NotFound(format!("{name}: command not found")),
            _ => StartError::CannotRun(format!("{name}: {error}")),
        };
        let program = init.find(&task).map_err(explain)?;
        program.check_whole(&task).map_err(explain)?;
        let who = program.credentials(&task).map_err(|errno| explain(errno.into()))?;
        let loaded = program.load(&task, &who, &mut **task.context());
        task.start_program(loaded.map_err(explain)?, who);
        Ok(task)
    }
}

impl Init {
    /// Searches as execvp(3) does, but takes no file for a shell script.
    fn find(&self, task: &CurrentTask) -> Result<Program, LoadError> {
        let at = |path| {
            let (args, env) = (self.args.clone(), self.env.clone());
            Program::find(
                task,
                Command { start: Fd::CWD, path, flags: AtFlags::empty(), args, env },
            )
        };
        let name = self.args.first().cloned().unwrap_or_default();
        if name.is_empty() || name.contains(&b'/') {
            return at(name);
        }
        let path = self.env.iter().find_map(|entry| entry.strip_prefix(b"PATH="));
        let mut best = LoadError::from(Errno::ENOENT);
        for folder in path.unwrap_or(b"/bin:/usr/bin").split(|&byte| byte == b':') {
            match at([if folder.is_empty() { b"." } else { folder }, b"/", &name].concat()) {
                Err(LoadError { errno: Errno::ENOENT | Errno::ENOTDIR, cause: None }) => {}
                Err(error) if error.errno == Errno::EACCES => best = error,
                found => return found,
            }
        }
        Err(best)
    }
}

impl Tasks {
    /// Makes process 1, and the command's process below it. As under a shell that is not interactive,
    /// the command leads neither its session nor its group, and so is free to found either.
    pub(crate) fn boot(
        &self,
        users: &Arc<UserNamespace>,
        pids: &Arc<PidNamespace>,
    ) -> (Arc<Process>, Arc<Task>) {
        let mut tree = self.write();
        let [init, job, pid] = [(); 3].map(|()| tree.new_id(pids, &[]).unwrap_or_default());
        let first_group = ProcessGroup::found_session(init, self.clone());
        let mut found = |pid, parent, group| {
            let view = View { pids: pids.clone(), users: users.clone() };
            let process = Arc::new(Process::new(pid, view, group, Actions::default()));
            let root = Arc::new(Credentials::new(users.clone(), Uid::ROOT, Gid::ROOT));
            let task =
                Arc::new(Task::new((pid, pid.0 as u64), process.clone(), root, Default::default()));
            tree.add_process(&process, (parent, parent), Some(Signal::SIGCHLD));
            tree.tasks.insert(pid, task.clone());
            process.signals.lock().threads.push(task.clone());
            task
        };
        let reaper = found(init, Pid::default(), first_group.clone());
        let command = found(pid, init, first_group.sibling(job));
        reaper.set_name(b"ravelin");
        reaper.is_asleep.store(true, Ordering::Relaxed);
        (reaper.process.clone(), command)
    }
}
