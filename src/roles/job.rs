//! The Sentry's side of a job. Each has a channel to a host process that stands in for it.

use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::{fs, thread};

use ravelin_abi::signal::Signal;
use ravelin_abi::tty::WindowSize;
use ravelin_sentry::limits::Enforcer;
use ravelin_sentry::task::{ExitStatus, Job, Progress};
use ravelin_sentry::tty::Console;
use ravelin_sentry::{CurrentTask, Kernel};

use super::prepare;
use crate::failure::{Attempt, Failure, Result};
use crate::launch::channel::{Channel, Errand, Order, Report, Verdict};
use crate::launch::{self, Streams};
use crate::spec::{Manner, Process};

pub type StandIn = Channel<Report, Order>;

/// The signals that ask for an end.
pub const ENDING: [Signal; 5] =
    [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGKILL, Signal::SIGTERM];

/// Runs one job, and carries out the orders of its stand-in.
pub struct Runner {
    kernel: Arc<Kernel>,
    job: Job,
    stand_in: Arc<StandIn>,
    console: Arc<Console>,
    /// For the command. Other jobs have none.
    manner: Option<Manner>,
    /// Holds a container's command up until it is dropped.
    gate: Mutex<Option<mpsc::Sender<()>>>,
}

impl Runner {
    pub fn new(
        kernel: Arc<Kernel>,
        job: Job,
        stand_in: Arc<StandIn>,
        manner: Option<Manner>,
    ) -> Arc<Self> {
        Arc::new(Self {
            kernel,
            job,
            stand_in,
            console: Arc::default(),
            manner,
            gate: Mutex::default(),
        })
    }

    /// Returns when the job has ended, and its terminal has shown all. `first` comes before all else.
    pub fn run(
        self: &Arc<Self>,
        process: Process,
        streams: Streams,
        first: impl FnOnce(&CurrentTask) -> Result<(), String> + Send + 'static,
    ) -> Verdict {
        let (gate, opened) = mpsc::channel();
        let waits = matches!(self.manner, Some(Manner::Container { .. }));
        *self.gate() = waits.then_some(gate);
        streams.console.iter().for_each(|&(_, size)| self.console.resize(window(size)));
        let this = self.clone();
        spawn("relay", move || this.take_orders())?;

        let (console, stand_in) = (self.console.clone(), self.stand_in.clone());
        let prepare = move |task: &CurrentTask| {
            first(task).and_then(|()| prepare::process(task, process, streams, &console))
        };
        let hold = move || {
            if waits {
                stand_in.write(&Report::Ready);
                let _ = opened.recv();
            }
        };
        let status = self.job.run(prepare, hold, |progress| match (progress, self.manner) {
            (Progress::Started, Some(Manner::Job)) => {}
            (Progress::Started, _) => self.stand_in.write(&Report::Started),
            (Progress::Suspended, Some(Manner::Job)) => {
                self.console.pause_input(true);
                self.stand_in.write(&Report::Suspended);
            }
            (Progress::Suspended, _) => {}
        });
        self.console.finish();
        Ok(match status? {
            ExitStatus::Exited(code) => code,
            ExitStatus::Killed(signal) | ExitStatus::Dumped(signal) => status_for(signal),
        })
    }

    fn gate(&self) -> std::sync::MutexGuard<'_, Option<mpsc::Sender<()>>> {
        self.gate.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A job ends when its stand-in has gone, and with the command, the sandbox does.
    fn take_orders(&self) {
        while let Some((order, files)) = self.stand_in.receive_with() {
            match order {
                Order::Signal(number) => self.signal(number, Job::signal),
                Order::SignalGroup(number) => self.signal(number, Job::signal_group),
                Order::SignalAll(number) => self.signal(number, Job::signal_all),
                Order::Suspend => {
                    self.console.pause_input(true);
                    self.job.signal_group(Signal::SIGSTOP);
                    self.kernel.set_unwatched(true);
                }
                Order::Resume => {
                    self.console.pause_input(false);
                    self.job.signal_group(Signal::SIGCONT);
                    self.kernel.set_unwatched(false);
                }
                Order::Resize(size) => self.console.resize(window(size)),
                Order::Start => *self.gate() = None,
                Order::ShowLimits(limits) => {
                    self.kernel.limits().set_group(limits);
                    // Without its thread, a killed sleeper is missed only until it wakes.
                    let _ = self.kernel.govern(Enforcer::Host);
                }
                Order::Spawn => {
                    let kernel = self.kernel.clone();
                    // If that fails, the stand-in finds its channel closed.
                    let _ = spawn("job", move || serve_errand(&kernel, files));
                }
            }
        }
        match self.manner {
            Some(_) => launch::exit(Failure::OURS),
            None => self.job.signal(Signal::SIGKILL),
        }
    }

    /// A container that has not been started has no program that could ignore a request to end.
    fn signal(&self, number: i32, send: fn(&Job, Signal)) {
        match Signal::new(number) {
            Ok(signal) if ENDING.contains(&signal) && self.gate().is_some() => {
                self.stand_in.write(&Report::Ended(Ok(status_for(signal))));
                launch::exit(0)
            }
            Ok(signal) => send(&self.job, signal),
            Err(_) => {}
        }
    }
}

/// Runs the job that an [`Order::Spawn`] has brought.
fn serve_errand(kernel: &Arc<Kernel>, files: Vec<OwnedFd>) {
    let mut files = files.into_iter();
    let Some(stand_in) = files.next().map(|socket| Arc::new(StandIn::from(socket))) else { return };
    let mut run = || {
        let Errand { process, layout } = read_errand(files.next()).to("read what is to be run")?;
        let streams =
            Streams::assemble(layout, &mut files).ok_or(Failure::new("streams are missing"))?;
        let job = kernel.new_job().to("start a process")?;
        Runner::new(kernel.clone(), job, stand_in.clone(), None).run(process, streams, |_| Ok(()))
    };
    stand_in.write(&Report::Ended(run().map_err(Failure::shortened)));
}

fn read_errand(file: Option<OwnedFd>) -> io::Result<Errand> {
    let mut bytes = Vec::new();
    // `take` spares the file the questions about its size, which the Sentry may not ask by path.
    fs::File::from(file.ok_or(io::ErrorKind::NotFound)?).take(u64::MAX).read_to_end(&mut bytes)?;
    serde_json::from_slice(&bytes).map_err(io::Error::other)
}

pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    thread::Builder::new().name(name.into()).spawn(work).map(drop).to("start a thread")
}

pub fn status_for(signal: Signal) -> u8 {
    128 + signal.number() as u8
}

pub fn window([rows, columns, width, height]: [u16; 4]) -> WindowSize {
    WindowSize { rows, columns, width, height }
}
