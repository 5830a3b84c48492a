//! The one runner of commands, whichever front asks for them.
//!
//! A command is a *job* of the kernel: a child of process 1. The thread of its call waits for it, and
//! the thread of the control socket carries out orders about it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, PoisonError, mpsc};
use std::time::Duration;

use ravelin_abi::Errno;
use ravelin_abi::signal::Signal;
use ravelin_control::{Exit, JobId, Mode, Order, Program, Progress, Recipients, Spawn, Streams};
use ravelin_platform::HostFile;
use ravelin_sentry::freezer::Presence;
use ravelin_sentry::limits::ResourceKind;
use ravelin_sentry::pod::{Container, ContainerId};
use ravelin_sentry::sync::Mutex;
use ravelin_sentry::task::{self, ExitStatus, Job};
use ravelin_sentry::task::{SavedJob, StartError};
use ravelin_sentry::{CurrentTask, Kernel};
use ravelin_spec::Process;
use ravelin_spec::failure::{Attempt, Cause, Failure};
use ravelin_wire::{frame, receive_files};

use super::context::UserContext;
use super::{MAX_REQUEST, Outcome, Server, login, refuse, reply};
use crate::sentry::prepare::{self, Ties};
use crate::sentry::spawn;

/// The signals that end a command which is still held, and so has no program that could handle them.
const ENDING: [Signal; 5] =
    [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGKILL, Signal::SIGTERM];

pub struct Jobs {
    /// The process that the kernel has reserved for the main command, if the sandbox has one.
    pub main: Option<Job>,
    next_id: AtomicU64,
    /// Each stays until its call is closed, since its process group may outlive it.
    running: Mutex<BTreeMap<JobId, Arc<Running>>>,
    /// The commands that have a timeout, each with the uptime at which that is over. The kernel's
    /// locks are taken while this is held, so it has no rank.
    deadlines: std::sync::Mutex<Vec<(Job, Duration)>>,
}

struct Running {
    id: JobId,
    job: Job,
    mode: Mode,
    ties: Ties,
    /// A held command waits until this is dropped.
    hold: Mutex<Option<mpsc::Sender<()>>>,
    /// The call that has asked for a held command to start, until that call is answered.
    starter: Mutex<Option<File>>,
}

/// What a call is to run.
enum Work {
    /// The sandbox is not frozen until the command has started, since it has no state to save before.
    New(Box<Process>, Presence),
    Restored(SavedJob),
}

impl Server {
    /// Serves a `Request::Spawn`. Returns when the command has ended and the client has hung up.
    pub(super) fn run(&self, call: File) {
        let call = Arc::new(call);
        let (running, work, streams) = match self.admit(&call) {
            Ok(admitted) => admitted,
            Err(failure) => return reply(&call, Outcome::<()>::Err(failure)),
        };
        let keeper = self.keeper.as_ref().filter(|_| self.jobs.main.is_none());
        let is_awaited = running.mode != Mode::Detached;
        let begun = keeper.map(|it| it.begin(running.id, &work.name(), is_awaited));
        let misses_before = self.kernel.vfs().misses.mark();
        let exit = running.run(self, work, streams);
        // The saver may answer with changes to the files.
        let exit = begun.map_or(Ok(()), |it| (self.kernel.enter(), it.end()).1).and(exit);
        if running.id == JobId::MAIN {
            // The Sentry ends with the first container, whose program the others do not depend on.
            if self.jobs.container().is_some_and(|it| it.id() == ContainerId::FIRST) {
                self.kernel.await_containers(|it| it != ContainerId::FIRST);
            }
            let _ = exit.as_ref().inspect_err(|failure| tracing::error!("{}", failure.message));
            let statistics = self.kernel.statistics().map(ToString::to_string);
            statistics.inspect(|text| _ = io::stderr().write_all(text.as_bytes()));
        }
        let status = exit.as_ref().map_or_else(|it| it.status, |it| it.status());
        if status != 0 && running.mode.is_job_of_shell() {
            let has_not_run = matches!(status, Failure::CANNOT_RUN | Failure::NOT_FOUND);
            let missed = self.kernel.vfs().misses.since(&self.kernel, misses_before, has_not_run);
            (!missed.is_empty()).then(|| running.report(Ok(Progress::Missed(missed))));
        }
        running.report(exit.map(Progress::Exited));
        wait_for_hang_up(&call);
        let _ended = self.jobs.running.lock().remove(&running.id);
    }

    /// Reads what is to be run, and makes its process.
    fn admit(&self, call: &Arc<File>) -> Outcome<(Arc<Running>, Work, Streams)> {
        let files = receive_files(call).to("receive the command's streams")?;
        let Spawn { program, mode, streams } =
            frame::read(&**call, MAX_REQUEST).to("read the command")?;
        let streams = Streams::assemble(streams, &mut files.into_iter());
        // The host drops the descriptors for which the Sentry has no room.
        let streams = streams.ok_or(Errno::EMFILE).to("receive the command's streams")?;
        let process = match program {
            Program::Restored(id) => {
                let saved = self.take_saved_job(id)?;
                let running = self.jobs.add(id, saved.job.clone(), mode, call);
                return Ok((running, Work::Restored(saved), streams));
            }
            Program::Exact(process) => process,
            Program::AsUser(login) => {
                let task = self.kernel.kernel_task();
                let context = UserContext::new(&task, &self.defaults, login.user.as_deref())?;
                login::process(&context, login)?.into()
            }
        };
        let (presence, id) = (self.kernel.enter(), self.jobs.new_id());
        let main = self.jobs.main.clone().filter(|_| id == JobId::MAIN);
        let job = main
            .map_or_else(|| self.kernel.new_job_in(self.jobs.container(), mode == Mode::Joined), Ok)
            .to("start a process")?;
        // Only detached commands are refused, since an engine may enter a full container.
        let most = self.kernel.limits()[ResourceKind::Tasks].most();
        if mode == Mode::Detached && self.kernel.tasks().count() > most {
            job.withdraw();
            let message = format_args!("the sandbox has {most} processes and threads, its limit");
            return refuse(Cause::Exhausted, message);
        }
        Ok((self.jobs.add(id, job, mode, call), Work::New(process, presence), streams))
    }
}

impl Running {
    /// Returns when the command has ended, and its terminal has shown all.
    fn run(self: &Arc<Self>, server: &Server, work: Work, mut streams: Streams) -> Outcome<Exit> {
        let (mode, log) = (self.mode, streams.log.take());
        streams.console.iter().for_each(|&(_, size)| self.ties.console.resize(size.into()));
        if matches!(mode, Mode::Attached | Mode::Joined) {
            let this = self.clone();
            let watch = move || {
                wait_for_hang_up(&this.ties.call);
                match mode {
                    Mode::Joined if this.job.process().exit_status().is_some() => {}
                    Mode::Joined => this.job.signal_session(Signal::SIGKILL),
                    _ => this.job.signal(Signal::SIGKILL),
                }
            };
            spawn("hang-up", watch).inspect_err(|_| self.job.withdraw())?;
        }
        let start_timer =
            |it| Outcome::Ok((server.jobs.start_timer(&server.kernel, &self.job, it)?, it));
        let timer = work.timeout().map(start_timer);
        let timer = timer.transpose().inspect_err(|_| self.job.withdraw())?;
        let observe = |progress| match progress {
            task::Progress::Started => {
                let pid = self.job.process().pid().0.cast_unsigned();
                // If the client has given up, nobody would ever know of the command.
                if !self.report(Ok(Progress::Started(self.id, pid))) {
                    self.job.signal_group(Signal::SIGKILL);
                }
            }
            task::Progress::Suspended if mode.is_job_of_shell() => {
                self.ties.console.pause_input(true);
                self.report(Ok(Progress::Stopped));
            }
            task::Progress::Suspended => {}
        };
        let status = match work {
            Work::New(process, presence) => {
                self.start(*process, streams, server.booted.clone(), presence, observe)
            }
            Work::Restored(saved) => {
                prepare::attach(&server.kernel, saved, streams, &self.ties)
                    .to("attach to the command")?;
                (self.id == JobId::MAIN).then(|| server.resume_restored()).transpose()?;
                observe(task::Progress::Started);
                Ok(self.job.wait(observe))
            }
        };
        let is_killed = matches!(status, Ok(ExitStatus::Killed(Signal::SIGKILL)));
        match log {
            Some(log) => self
                .release(&server.kernel, HostFile::new(log).into())
                .to("let go of the streams")?,
            None => self.ties.console.finish(),
        }
        if let Some((_, timeout)) = timer.filter(|(timer, _)| is_killed && timer.send(()).is_err())
        {
            let message = format_args!("out of time: killed the command (--timeout {timeout:?})");
            return Err(Failure { status: Failure::TIMED_OUT, ..Failure::new(message) });
        }
        Ok(match status? {
            ExitStatus::Exited(code) => Exit::Code(code),
            ExitStatus::Killed(signal) | ExitStatus::Dumped(signal) => {
                Exit::Signal(signal.number())
            }
        })
    }

    /// Runs a new command to its end.
    fn start(
        self: &Arc<Self>,
        process: Process,
        streams: Streams,
        booted: Arc<OnceLock<()>>,
        presence: Presence,
        observe: impl Fn(task::Progress),
    ) -> Result<ExitStatus, StartError> {
        let mode = self.mode;
        let this = self.clone();
        let prepare = move |task: &CurrentTask| {
            // From here on, the task itself is present.
            drop(presence);
            booted.wait();
            task.enter_root();
            prepare::process(task, process, streams, &this.ties)
        };
        let this = self.clone();
        let hold = move || {
            if mode == Mode::Held {
                let (hold, released) = mpsc::channel();
                *this.hold.lock() = Some(hold);
                this.report(Ok(Progress::Held(this.id)));
                // Whoever has closed the container may have looked for the hold already.
                if !this.job.process().container().is_some_and(|it| it.is_closed()) {
                    let _ = released.recv();
                }
            }
        };
        self.job.run(prepare, hold, observe)
    }

    /// Gives the client its streams back, though processes that the command has left may hold them.
    fn release(&self, kernel: &Kernel, log: Arc<HostFile>) -> Result<(), Errno> {
        let streams = std::mem::take(&mut *self.ties.streams.lock());
        streams
            .iter()
            .filter_map(|(_, it)| it.upgrade())
            .try_for_each(|it| it.release(kernel, &log))?;
        self.ties.console.release(&log)
    }

    /// Returns whether the report was sent.
    fn report(&self, progress: Outcome<Progress>) -> bool {
        // The starter hears first, since the client may end the sandbox as soon as it has heard.
        let (starter, progress) =
            (self.starter.lock().take(), progress.map_err(Failure::shortened));
        starter.inspect(|starter| reply(starter, progress.clone().map(drop)));
        frame::write(&*self.ties.call, &progress).is_ok()
    }
}

impl Jobs {
    pub fn new(main: Option<Job>) -> Self {
        Self {
            next_id: u64::from(main.is_none()).into(),
            main,
            running: Mutex::default(),
            deadlines: Default::default(),
        }
    }

    fn add(&self, id: JobId, job: Job, mode: Mode, call: &Arc<File>) -> Arc<Running> {
        let (hold, starter) = Default::default();
        let ties =
            Ties { call: call.clone(), console: Default::default(), streams: Mutex::default() };
        let running = Arc::new(Running { id, job, mode, ties, hold, starter });
        self.running.lock().insert(id, running.clone());
        running
    }

    /// Kills the session of `job` after `timeout`, unless the sender is used first. From then on, the
    /// sender fails.
    pub fn start_timer(
        &self,
        kernel: &Kernel,
        job: &Job,
        timeout: Duration,
    ) -> Outcome<mpsc::Sender<()>> {
        let deadline = (job.clone(), kernel.uptime().saturating_add(timeout));
        self.change_deadlines(|all| all.push(deadline));
        let (job, (sender, ended)) = (job.clone(), mpsc::channel());
        spawn("timeout", move || {
            if ended.recv_timeout(timeout).is_err() && job.process().exit_status().is_none() {
                drop(ended);
                job.signal_session(Signal::SIGKILL);
            }
        })?;
        Ok(sender)
    }

    pub fn deadlines(&self) -> Vec<(Job, Duration)> {
        self.change_deadlines(|all| all.clone())
    }

    /// Forgets the commands that have ended first.
    fn change_deadlines<T>(&self, change: impl FnOnce(&mut Vec<(Job, Duration)>) -> T) -> T {
        let mut all = self.deadlines.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|(job, _)| job.process().exit_status().is_none());
        change(&mut all)
    }

    /// The commands for a snapshot, and the id of the next.
    pub fn for_snapshot(&self) -> (Vec<SavedJob>, u64) {
        let running = Vec::from_iter(self.running.lock().values().cloned());
        let saved = running.iter().map(|it| SavedJob {
            id: it.id.0,
            job: it.job.clone(),
            streams: it.ties.streams.lock().clone(),
            terminal: it.ties.console.terminal(),
        });
        (saved.collect(), self.next_id.load(Relaxed))
    }

    /// For a restored sandbox whose commands keep their ids.
    pub fn starting_at(self, next_id: u64) -> Self {
        Self { next_id: next_id.max(1).into(), ..self }
    }

    /// In a pod, the container that these commands are in.
    pub fn container(&self) -> Option<&Arc<Container>> {
        self.main.as_ref()?.process().container()
    }

    /// Kills every process of a pod's container, whichever stage its commands have reached.
    pub fn end_container(&self) {
        let (Some(main), Some(container)) = (&self.main, self.container()) else { return };
        container.close();
        (self.new_id() == JobId::MAIN).then(|| main.withdraw());
        main.signal_all(Signal::SIGKILL);
        drop(self.find(JobId::MAIN).map(|main| main.hold.lock().take()));
        main.end_all();
    }

    pub fn new_id(&self) -> JobId {
        JobId(self.next_id.fetch_add(1, Relaxed))
    }

    pub fn awaits_main(&self) -> bool {
        JobId(self.next_id.load(Relaxed)) == JobId::MAIN
    }

    pub fn start_main(&self, starter: File) {
        let main = self.find(JobId::MAIN).ok();
        let hold = main.as_ref().and_then(|main| main.hold.lock().take());
        match main.zip(hold) {
            Some((main, _hold)) => *main.starter.lock() = Some(starter),
            None => reply(&starter, refuse::<()>(Cause::Invalid, "the container has been started")),
        }
    }

    pub fn order(&self, kernel: &Kernel, id: JobId, order: Order) -> Outcome<()> {
        let running = match (self.find(id), order, &self.main) {
            // The main command can be signalled before it has been spawned.
            (Err(_), Order::Signal(number, _), Some(main)) if id == JobId::MAIN => {
                return Ok(Signal::new(number).map(|signal| main.signal(signal))?);
            }
            (found, ..) => found?,
        };
        let Running { job, mode, ties: Ties { console, .. }, hold, .. } = &*running;
        match order {
            Order::Signal(0, _) => {}
            Order::Signal(number, recipients) => {
                let signal = Signal::new(number).to(format_args!("send signal {number}"))?;
                let is_held = hold.lock().is_some();
                match recipients {
                    _ if is_held && ENDING.contains(&signal) => {
                        running.report(Ok(Progress::Exited(Exit::Signal(number))));
                    }
                    Recipients::Process => job.signal(signal),
                    Recipients::Group => job.signal_group(signal),
                    Recipients::All => job.signal_all(signal),
                    Recipients::Session => job.signal_session(signal),
                }
            }
            Order::Suspend | Order::Resume => {
                let stops = matches!(order, Order::Suspend);
                console.pause_input(stops);
                job.signal_group(if stops { Signal::SIGSTOP } else { Signal::SIGCONT });
                // Only a main command's shim is also the launcher.
                (*mode == Mode::Foreground).then(|| kernel.set_unwatched(stops));
            }
            Order::Resize(size) => console.resize(size.into()),
        }
        Ok(())
    }

    fn find(&self, id: JobId) -> Outcome<Arc<Running>> {
        let found = self.running.lock().get(&id).cloned();
        found.ok_or_else(|| Cause::Missing.because("the command has ended"))
    }
}

impl Work {
    /// The command line, as a person would know it.
    fn name(&self) -> String {
        match self {
            Self::New(process, _) => String::from_utf8_lossy(&process.args.join(&b' ')).into(),
            Self::Restored(_) => "a restored command".into(),
        }
    }

    fn timeout(&self) -> Option<Duration> {
        if let Self::New(process, _) = self { process.timeout } else { None }
    }
}

/// A client sends nothing after its `Spawn`.
fn wait_for_hang_up(mut call: &File) {
    let _ = call.read_exact(&mut [0]);
}
