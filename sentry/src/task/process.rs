//! What the threads of a process share.

use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};

use ravelin_abi::Pid;
use ravelin_abi::signal::Signal;

use super::core_dump::{CoreFilter, ThreadNotes};
use super::limits::Limits;
use super::usage::Account;
use super::{ProcessGroup, Task, Tasks};
use crate::cgroup::Group;
use crate::namespace::{PidNamespace, UserNamespace, View};
use crate::pod::Container;
use crate::signal::{Actions, ProcessSignals};
use crate::snapshot::{Early, Persist};
use crate::sync::{Mutex, rank};
use crate::time::ProcessTimers;
use crate::wait::WaitQueue;

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Persist)]
pub enum ExitStatus {
    Exited(u8),
    Killed(Signal),
    /// Killed, and a core file was written.
    Dumped(Signal),
}

impl ExitStatus {
    /// The status word of `wait4`.
    pub fn wait_status(self) -> i32 {
        match self {
            Self::Exited(code) => i32::from(code) << 8,
            Self::Killed(signal) => signal.number(),
            Self::Dumped(signal) => signal.number() | 0x80,
        }
    }
}

#[derive(Persist)]
pub struct Process {
    pid: Pid,
    pid_namespace: Arc<PidNamespace>,
    /// The user namespace in which the process began to run its program.
    #[persist(with = Early)]
    pub(super) exec_namespace: Mutex<Arc<UserNamespace>>,
    pub(crate) tasks: Tasks,
    /// Changed only with the tree locked for writing.
    #[persist(with = Early)]
    pub(super) group: Mutex<Arc<ProcessGroup>>,
    pub(crate) signals: Mutex<ProcessSignals, { rank::SIGNALS }>,
    signal_arrivals: WaitQueue,
    /// Notified when a child exits, stops or continues.
    pub(crate) child_events: WaitQueue,
    /// Notified when the process or one of its threads ends or is reaped, and after an `execve`.
    pub(crate) own_events: WaitQueue,
    /// The threads that have exited so far, while another is about to write a core file.
    #[persist(skip)]
    pub(super) core: Mutex<Option<Vec<ThreadNotes>>>,
    /// Set, with the tree locked, when the last thread has gone.
    pub(super) exit_status: OnceLock<ExitStatus>,
    pub(super) limits: Mutex<Limits>,
    pub(super) account: Mutex<Account>,
    pub(crate) timers: ProcessTimers,
    pub(super) has_had_threads: AtomicBool,
    /// The word of personality(2).
    pub personality: AtomicU32,
    /// Whether the process adopts its orphaned descendants.
    pub is_subreaper: AtomicBool,
    /// The signal that the process gets when its parent exits, or zero.
    pub parent_death_signal: AtomicI32,
    /// `/proc/PID/oom_score_adj`.
    pub oom_score_adjustment: AtomicI32,
    /// The bits of a [`CoreFilter`].
    pub core_filter: AtomicU32,
    /// `None` stands for the root. Changed only with the tree locked for writing.
    pub(crate) cgroup: Mutex<Option<Arc<Group>>>,
    /// In a pod, set before the process runs.
    #[persist(skip)]
    pub(crate) container: OnceLock<Arc<Container>>,
}

impl Process {
    pub(super) fn new(pid: Pid, view: View, group: Arc<ProcessGroup>, actions: Actions) -> Self {
        let is_init = view.pids.init() == Some(pid);
        Self {
            pid,
            pid_namespace: view.pids,
            exec_namespace: Mutex::new(view.users),
            tasks: group.tasks.clone(),
            group: Mutex::new(group),
            signals: Mutex::new(ProcessSignals::new(actions, is_init)),
            signal_arrivals: WaitQueue::default(),
            child_events: WaitQueue::default(),
            own_events: WaitQueue::default(),
            core: Mutex::default(),
            exit_status: OnceLock::new(),
            limits: Mutex::default(),
            account: Mutex::default(),
            timers: ProcessTimers::default(),
            has_had_threads: false.into(),
            personality: 0.into(),
            is_subreaper: false.into(),
            parent_death_signal: 0.into(),
            oom_score_adjustment: 0.into(),
            core_filter: CoreFilter::DEFAULT.bits().into(),
            cgroup: Mutex::default(),
            container: OnceLock::new(),
        }
    }

    /// A child, with what it inherits.
    pub(super) fn fork(&self, pid: Pid, pids: Arc<PidNamespace>, actions: Actions) -> Self {
        let limits = *self.limits.lock();
        let cgroup = self.cgroup.lock().clone();
        let view = View { pids, users: self.exec_namespace() };
        Self {
            limits: Mutex::new(limits),
            cgroup: Mutex::new(cgroup),
            container: self.container.clone(),
            personality: self.personality.load(Ordering::Relaxed).into(),
            oom_score_adjustment: self.oom_score_adjustment.load(Ordering::Relaxed).into(),
            core_filter: self.core_filter.load(Ordering::Relaxed).into(),
            ..Self::new(pid, view, self.group(), actions)
        }
    }

    pub fn pid(&self) -> Pid {
        self.pid
    }

    pub fn pid_namespace(&self) -> &Arc<PidNamespace> {
        &self.pid_namespace
    }

    /// Whether this is process 1 of its namespace.
    pub fn is_init(&self) -> bool {
        self.pid_namespace.init() == Some(self.pid)
    }

    pub(super) fn exec_namespace(&self) -> Arc<UserNamespace> {
        self.exec_namespace.lock().clone()
    }

    /// Zero for process 1, and once reaped. Takes `rank::TASKS`.
    pub fn parent(&self) -> Pid {
        self.tasks.read().node(self).map(|node| node.parent).unwrap_or_default()
    }

    /// Takes `rank::TASKS`.
    pub fn children(&self) -> Vec<Pid> {
        self.tasks.read().node(self).map(|node| node.children.clone()).unwrap_or_default()
    }

    /// What the parent is sent when this exits. Takes `rank::TASKS`.
    pub fn exit_signal(&self) -> Option<Signal> {
        self.tasks.read().node(self)?.exit_signal
    }

    pub fn group(&self) -> Arc<ProcessGroup> {
        self.group.lock().clone()
    }

    /// The threads that have not exited. Takes `rank::SIGNALS`.
    pub fn threads(&self) -> Vec<Arc<Task>> {
        self.signals.lock().threads.clone()
    }

    /// Whether one of the threads is ending the others, to write a core file.
    pub fn is_dumping_core(&self) -> bool {
        self.core.lock().is_some()
    }

    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.exit_status.get().copied()
    }

    /// Notified when a signal becomes pending for the process or for any of its threads.
    pub fn signal_arrivals(&self) -> &WaitQueue {
        &self.signal_arrivals
    }
}
