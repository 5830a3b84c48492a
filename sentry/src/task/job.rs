//! Programs that are started from outside the sandbox: its command, and any that join it later.

use std::sync::Weak;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use ravelin_abi::fs::AtFlags;
use ravelin_abi::poll::Events;
use ravelin_abi::signal::{SigInfo, SigSet, Signal};
use ravelin_abi::{Errno, Fd, Pid, Result, Uid, raw};
use ravelin_platform::{Context, HostPid};

use super::thread::Resources;
use super::{ChildEvent, CurrentTask, ExitStatus, Process, Session, Task, workers};
use crate::Kernel;
use crate::dev::HostStream;
use crate::loader::{Command, LoadError, Program};
use crate::mm::Memory;
use crate::snapshot::Persist;
use crate::tty::Terminal;
use crate::vfs::FdTable;
use crate::wait::{Sleeper, Watcher, poll_until};

/// A child of process 1 of the first pid namespace. It can be signalled before it runs.
#[derive(Clone, Persist)]
pub struct Job {
    pub(super) kernel: Arc<Kernel>,
    pub(super) task: Arc<Task>,
    session: Arc<Session>,
}

/// A job whose client was still there when the sandbox was saved.
#[derive(Persist)]
pub struct SavedJob {
    pub id: u64,
    pub job: Job,
    /// By the number of the descriptor that each began as.
    pub streams: Vec<(usize, Weak<HostStream>)>,
    pub terminal: Option<Arc<Terminal>>,
}

/// What a job runs.
#[derive(Clone, Debug)]
pub struct Init {
    /// The first is looked up in the `PATH` of `env`, unless it has a slash.
    pub args: Vec<Vec<u8>>,
    pub env: Vec<Vec<u8>>,
    /// Signals that start out ignored, as under `nohup`.
    pub ignored: SigSet,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Started,
    /// Job control has stopped the job.
    Suspended,
}

/// Why a job did not start. Each is one line that names the cause.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("{0}")]
    Setup(String),
    #[error("{0}")]
    CannotRun(String),
    #[error("{0}")]
    NotFound(String),
}

impl Job {
    pub(super) fn new(kernel: &Arc<Kernel>, task: Arc<Task>) -> Self {
        Self { kernel: kernel.clone(), session: task.process.group().session().clone(), task }
    }

    pub fn process(&self) -> &Arc<Process> {
        &self.task.process
    }

    /// Sends the job a signal from outside the sandbox.
    pub fn signal(&self, signal: Signal) {
        self.process().signal(from_outside(signal));
    }

    /// Sends a signal to the job's process group, as the host's terminal does.
    pub fn signal_group(&self, signal: Signal) {
        self.process().group().signal(SigInfo::kernel(signal));
    }

    /// Sends a signal to the processes in the session in which the job began.
    pub fn signal_session(&self, signal: Signal) {
        let processes = self.kernel.tasks().processes();
        let members =
            processes.iter().filter(|it| Arc::ptr_eq(it.group().session(), &self.session));
        members.chain([self.process()]).for_each(|it| it.signal(from_outside(signal)));
    }

    /// Sends a signal to every process of the sandbox or, in a pod, of the job's container.
    pub fn signal_all(&self, signal: Signal) {
        self.all().for_each(|it| it.signal(from_outside(signal)));
    }

    fn all(&self) -> impl Iterator<Item = Arc<Process>> {
        let processes = self.kernel.tasks().processes().into_iter();
        processes.filter(|it| it.shares_container_with(self.process()))
    }

    /// The stubs of those same processes. Each is first given its program's command line on the host.
    pub fn show_stubs(&self) -> Vec<HostPid> {
        let show = |process: Arc<Process>| {
            let thread = process.threads().into_iter().next()?;
            thread.memory()?.show_command_line(&thread.name())
        };
        self.all().filter_map(show).collect()
    }

    /// Asks every process of the sandbox to end, and waits a moment for that.
    pub fn terminate_all(&self) {
        const TIMEOUT: Duration = Duration::from_secs(2);
        [Signal::SIGTERM, Signal::SIGCONT].into_iter().for_each(|it| self.signal_all(it));
        poll_until(TIMEOUT, || self.have_all_ended());
    }

    /// Kills every process of the sandbox, and waits a while for them to end.
    pub fn end_all(&self) {
        const TIMEOUT: Duration = Duration::from_secs(10);
        poll_until(TIMEOUT, || {
            self.signal_all(Signal::SIGKILL);
            self.have_all_ended()
        });
    }

    fn have_all_ended(&self) -> bool {
        self.all().all(|it| Arc::ptr_eq(&it, &self.kernel.reaper) || it.exit_status().is_some())
    }

    /// Runs the job, and returns when it has ended.
    ///
    /// `prepare` runs first, as the job's own task but with root's rights. It sets up all that the
    /// program inherits. `hold` is called once the program has
    /// been found, and the program starts when `hold` returns.
    pub fn run(
        &self,
        prepare: impl FnOnce(&CurrentTask) -> Result<Init, String> + Send + 'static,
        hold: impl FnOnce() + Send + 'static,
        observe: impl Fn(Progress),
    ) -> Result<ExitStatus, StartError> {
        let (job, (report, started)) = (self.clone(), mpsc::channel());
        let serve = move || match job.first_thread() {
            Ok(task) => {
                let outcome = start(&task, prepare, hold);
                if outcome.is_err() {
                    task.exit_thread(ExitStatus::Exited(1));
                }
                let _ = report.send(outcome);
                task.serve();
            }
            Err(errno) => drop(report.send(Err(job.abandon("a stub", errno)))),
        };
        workers::spawn(serve).map_err(|errno| self.abandon("a thread", errno))?;
        // The caller serves no task, so it waits on a channel and then in its own sleeper.
        started.recv().unwrap_or(Ok(()))?;
        observe(Progress::Started);
        Ok(self.wait(observe))
    }

    /// Returns when a job that has started has ended.
    pub fn wait(&self, observe: impl Fn(Progress)) -> ExitStatus {
        let sleeper = Arc::new(Sleeper::default());
        let mut watcher = Watcher::new(sleeper.clone(), Events::all());
        watcher.watch(&self.kernel.reaper.child_events);
        watcher.watch(&self.process().own_events);
        sleeper.wait_for(|| {
            let event = self.process().signals.lock().unreported.take();
            let status = self.process().exit_status();
            if status.is_none()
                && matches!(event, Some(ChildEvent::Stopped(it)) if it != Signal::SIGSTOP)
            {
                observe(Progress::Suspended);
            }
            status
        })
    }

    pub(crate) fn first_thread(&self) -> Result<CurrentTask> {
        let context = self.kernel.new_stub(self.process())?;
        Ok(CurrentTask::without_parent(&self.kernel, self.task.clone(), Some(context)))
    }

    /// Takes a job that never had a thread out of the tree.
    pub fn withdraw(&self) {
        self.task.leave_process(ExitStatus::Exited(1)).inspect(|&it| self.process().end(it));
    }

    fn abandon(&self, missing: &str, errno: Errno) -> StartError {
        self.withdraw();
        StartError::Setup(format!("cannot start {missing}: {errno}"))
    }
}

impl CurrentTask {
    /// A task for the calling host thread, with no parent to inherit from.
    pub(super) fn without_parent(
        kernel: &Arc<Kernel>,
        task: Arc<Task>,
        context: Option<Box<dyn Context>>,
    ) -> Self {
        let memory = Arc::new(Memory::new(context.as_ref().map(|it| it.space())));
        let namespaces =
            task.process.container().map_or(kernel.namespaces(), |it| &it.namespaces).clone();
        let files = Arc::new(FdTable::new(kernel));
        let resources = Resources { memory, files, fs: Arc::default(), namespaces };
        let task = Self::new(kernel.clone(), task, context, resources);
        task.sleeper().bind();
        task.enter_root();
        task
    }

    /// Moves a new task to the root of its mount namespace, if anything has been mounted there yet.
    pub fn enter_root(&self) {
        let _ = self.namespaces().mount.enter(self, &self.fs());
    }
}

fn from_outside(signal: Signal) -> SigInfo {
    SigInfo::sent(signal, raw::SI_USER as i32, Pid::default(), Uid::ROOT)
}

fn start(
    task: &CurrentTask,
    prepare: impl FnOnce(&CurrentTask) -> Result<Init, String>,
    hold: impl FnOnce(),
) -> Result<(), StartError> {
    let init = prepare(task).map_err(StartError::Setup)?;
    task.process().ignore_signals(init.ignored);
    let name = String::from_utf8_lossy(init.args.first().map_or(&[], Vec::as_slice)).into_owned();
    let explain = |error: LoadError| match (error.errno, &error.cause) {
        (Errno::ENOENT, None) if name.contains('/') => {
            StartError::NotFound(format!("{name}: {error}"))
        }
        (Errno::ENOENT, None) => StartError::NotFound(format!("{name}: command not found")),
        (Errno::ESRCH, _) => StartError::Setup(format!("cannot start {name}: its stub was killed")),
        _ => StartError::CannotRun(format!("{name}: {error}")),
    };
    let program = init.find(task).map_err(explain)?;
    program.check_whole(task).map_err(explain)?;
    let who = program.credentials(task).map_err(|errno| explain(errno.into()))?;
    hold();
    let loaded = program.load(task, &who, &mut **task.context().map_err(|it| explain(it.into()))?);
    task.start_program(loaded.map_err(explain)?, who);
    Ok(())
}

impl Init {
    /// Searches as execvp(3) does, but takes no file for a shell script.
    fn find(&self, task: &CurrentTask) -> Result<Program, LoadError> {
        let at = |path| {
            let (args, env) = (self.args.clone(), self.env.clone());
            let command = Command { start: Fd::CWD, path, flags: AtFlags::empty(), args, env };
            Program::find(task, command)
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
