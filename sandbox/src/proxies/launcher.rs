//! What the Sentry asks and tells its launcher. Most of it is about the host's `/proc`, which the
//! Sentry cannot open.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use ravelin_abi::{Errno, GuestAddr};
use ravelin_host::cgroup::Pools;
use ravelin_platform::{HostPid, ProcFile, ProcfsProxy, Resident};
use ravelin_sentry::limits::{Accuracy, Enforcer, LimitEvent, Pool, Supervisor};
use ravelin_sentry::net::NamedSockets;
use ravelin_sentry::{GroupLimits, Kernel};
use ravelin_spec::Limits;
use ravelin_spec::failure::{Attempt, Failure, Result};
use ravelin_wire::Channel;
use serde::{Deserialize, Serialize};

use super::resident::KeptFiles;
use super::signals::SignalProxy;

#[derive(Serialize, Deserialize)]
pub enum Question {
    Stub(i32, Topic),
    /// Puts the sandbox in a control group that has its limits. The answer is 1 if that has worked.
    JoinCgroup,
    /// The memory of the whole sandbox.
    Memory(Accuracy),
    CpuTime,
    /// Connects to the socket that is this grant. The answer is the connection, or an error's number.
    Connect {
        grant: u32,
        is_datagram: bool,
    },
    // These get no answer.
    LimitEvent(LimitEvent),
    NoTemplate,
    /// Why the Sentry is about to exit.
    Failed(Failure),
}

#[derive(Serialize, Deserialize)]
pub enum Topic {
    /// Answered with [figures and files](super::resident).
    Resident,
    ThreadTime(i32),
    ThreadCount,
    Group,
    /// Whether the OOM killer is to kill the stub no sooner than the Sentry.
    ProtectFromOom(bool),
    /// An address, and what to write there whatever its protections.
    Write(u64, Vec<u8>),
    // These are answered with a file.
    Memory,
    Pages,
    Mappings,
}

/// The numbers that were asked for, or none.
pub type Answer = Vec<u64>;

/// The launcher's end.
pub type Questions = Channel<Answer, Question>;

/// The Sentry's end.
pub struct LauncherClient {
    launcher: Channel<Question, Answer>,
    /// Held from a question to its answer.
    turn: Mutex<()>,
    kept: Mutex<KeptFiles>,
    signal_proxy: Option<SignalProxy>,
    pools: Pools,
    /// Whether `ps` on the host is to show the guest's programs.
    pub wants_titles: bool,
}

impl LauncherClient {
    pub fn new(
        launcher: Channel<Question, Answer>,
        signal_proxy: Option<SignalProxy>,
        pools: Pools,
    ) -> Self {
        Self { kept: KeptFiles::new().into(), signal_proxy, pools, ..Self::of_container(launcher) }
    }

    /// For the launcher of a container that joins a pod, which is asked only to connect to sockets.
    pub fn of_container(launcher: Channel<Question, Answer>) -> Self {
        let (turn, kept, pools) = Default::default();
        Self { launcher, turn, kept, signal_proxy: None, pools, wants_titles: false }
    }

    /// Tells the launcher why the Sentry cannot go on, and exits.
    pub fn fail(&self, failure: Failure) -> ! {
        tracing::error!("{}", failure.message);
        self.launcher.write(&Question::Failed(failure.shortened()));
        ravelin_host::exit(Failure::OURS)
    }

    pub fn has_signal_proxy(&self) -> bool {
        self.signal_proxy.is_some()
    }

    /// Has the launcher or else the kernel enforce `limits`. Call this before any guest runs.
    pub fn impose(self: Arc<Self>, kernel: &Arc<Kernel>, limits: &Limits) -> Result<()> {
        let group = limits.of_group();
        kernel.limits().report_to(self.clone(), limits.reserves());
        kernel.limits().set_group(group);
        limits.disk_bytes().inspect(|&bytes| kernel.limits().set_disk(bytes));
        let has_cgroup =
            group != GroupLimits::default() && self.number(Question::JoinCgroup) == Some(1);
        let enforcer = if has_cgroup { Enforcer::Host } else { Enforcer::Sentry };
        kernel.enforce_limits(enforcer).to("start a thread")
    }

    fn ask<T>(&self, question: Question, receive: fn(&Channel<Question, Answer>) -> T) -> T {
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        self.launcher.write(&question);
        receive(&self.launcher)
    }

    fn number(&self, question: Question) -> Option<u64> {
        self.ask(question, Channel::receive)?.pop()
    }
}

impl Supervisor for LauncherClient {
    fn report(&self, event: LimitEvent) {
        self.launcher.write(&Question::LimitEvent(event));
    }

    fn memory(&self, accuracy: Accuracy) -> Option<u64> {
        // No guest should be killed for what the Sentry has freed.
        if accuracy == Accuracy::Exact {
            ravelin_host::release_free_memory();
        }
        self.number(Question::Memory(accuracy))
    }

    fn cpu_time(&self) -> Option<Duration> {
        self.number(Question::CpuTime).map(Duration::from_nanos)
    }

    fn memory_pools(&self) -> Vec<Pool> {
        self.pools.memory()
    }

    fn task_pools(&self) -> Vec<Pool> {
        self.pools.tasks()
    }
}

impl NamedSockets for LauncherClient {
    fn connect(&self, grant: u32, is_datagram: bool) -> Result<OwnedFd, Errno> {
        let answer = self.ask(Question::Connect { grant, is_datagram }, Channel::receive_with);
        let (error, mut files) = answer.ok_or(Errno::ECONNREFUSED)?;
        files.pop().ok_or(error.first().map_or(Errno::ENFILE, |&it| Errno::from_raw(it as i32)))
    }
}

impl ProcfsProxy for LauncherClient {
    fn send_signal(&self, process: HostPid, thread: Option<HostPid>, signal: i32) -> Option<bool> {
        Some(self.signal_proxy.as_ref()?.send(process, thread, signal))
    }

    fn resident(&self, process: HostPid) -> Option<Resident> {
        let kept = || self.kept.lock().unwrap_or_else(PoisonError::into_inner);
        let ask = || {
            let question = Question::Stub(process.0, Topic::Resident);
            let (figures, files) = self.ask(question, Channel::receive_with)?;
            kept().keep(process, files);
            figures.try_into().ok()
        };
        let figures = kept().measure(process);
        let [total, private, peak, page_tables, minor_faults, major_faults] =
            figures.or_else(ask)?;
        let shared = total.saturating_sub(private);
        Some(Resident { total, shared, peak, page_tables, minor_faults, major_faults })
    }

    fn thread_time(&self, process: HostPid, thread: HostPid) -> Option<Duration> {
        self.number(Question::Stub(process.0, Topic::ThreadTime(thread.0)))
            .map(Duration::from_nanos)
    }

    fn thread_count(&self, process: HostPid) -> Option<usize> {
        self.number(Question::Stub(process.0, Topic::ThreadCount)).map(|count| count as usize)
    }

    fn protect_from_oom(&self, process: HostPid, is_protected: bool) {
        self.number(Question::Stub(process.0, Topic::ProtectFromOom(is_protected)));
    }

    fn write_as_tracer(&self, process: HostPid, to: GuestAddr, bytes: &[u8]) -> bool {
        self.number(Question::Stub(process.0, Topic::Write(to.0, bytes.into()))).is_some()
    }

    fn wants_titles(&self) -> bool {
        self.wants_titles
    }

    fn report_no_template(&self) {
        self.launcher.write(&Question::NoTemplate);
    }

    fn group(&self, member: HostPid) -> Vec<HostPid> {
        let ids = self.ask(Question::Stub(member.0, Topic::Group), Channel::receive);
        ids.into_iter().flatten().map(|id| HostPid(id as i32)).collect()
    }

    fn open(&self, process: HostPid, file: ProcFile) -> Option<File> {
        let topic = match file {
            ProcFile::Memory => Topic::Memory,
            ProcFile::Pages => Topic::Pages,
            ProcFile::Mappings => Topic::Mappings,
        };
        self.ask(Question::Stub(process.0, topic), Channel::receive_with)?.1.pop().map(File::from)
    }
}
