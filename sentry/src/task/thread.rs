//! A guest thread, as other threads see it.

use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use ravelin_abi::{GuestAddr, Tid};
use ravelin_platform::{Interrupt, Shortcuts};

use super::perf::Counters;
use super::usage::ThreadAccount;
use super::{Credentials, ExitStatus, IoCounts, Process, Scheduling};
use crate::ipc::UndoList;
use crate::keys::Keyrings;
use crate::mm::Memory;
use crate::namespace::Namespaces;
use crate::seccomp::Confinement;
use crate::signal::ThreadSignals;
use crate::snapshot::{Early, Persist};
use crate::sync::Mutex;
use crate::time::Instant;
use crate::trace::Tracing;
use crate::vfs::{FdTable, FsContext};
use crate::wait::Sleeper;

/// The longest name of a thread.
const NAME_LEN: usize = 15;

#[derive(Persist)]
pub struct Task {
    /// Changes only when a thread that is not the first runs a program, and so becomes the first.
    pub(super) tid: AtomicI32,
    pub(super) process: Arc<Process>,
    /// Unique among all threads that the sandbox has had. It changes along with `tid`.
    pub(super) serial: AtomicU64,
    /// Set, with the tree locked, when the thread has left its process.
    pub(super) exit_status: OnceLock<ExitStatus>,
    pub no_new_privs: AtomicBool,
    /// The thread is in an `execve` that may give it more privileges.
    pub(crate) is_in_setuid_exec: AtomicBool,
    pub(crate) confinement: Confinement,
    pub(crate) tracing: Tracing,
    pub(super) started: Instant,
    pub(super) name: Mutex<Vec<u8>>,
    #[persist(with = Early)]
    pub(super) credentials: Mutex<Arc<Credentials>>,
    /// Given up when the thread exits.
    pub(super) resources: Mutex<Option<Resources>>,
    pub(super) scheduling: Mutex<Scheduling>,
    pub(super) robust_list: AtomicU64,
    pub(crate) undo_list: Mutex<Option<Arc<UndoList>>>,
    pub(super) account: ThreadAccount,
    pub(super) counters: Counters,
    pub(super) io_counts: Mutex<IoCounts>,
    pub(crate) keyrings: Mutex<Keyrings>,
    pub(crate) ring_work: crate::uring::Work,
    pub(crate) signals: ThreadSignals,
    pub(crate) sleeper: Arc<Sleeper>,
    pub(crate) is_asleep: AtomicBool,
    #[persist(skip)]
    pub(super) interrupter: Mutex<Option<Arc<dyn Interrupt>>>,
    #[persist(skip)]
    pub(super) shortcuts: Mutex<Option<Shortcuts>>,
}

/// What a thread may share with others, as the flags of `clone` say.
#[derive(Clone, Persist)]
pub(super) struct Resources {
    pub memory: Arc<Memory>,
    pub files: Arc<FdTable>,
    pub fs: Arc<FsContext>,
    pub namespaces: Arc<Namespaces>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Running,
    Sleeping,
    Stopped,
    /// Stopped for a tracer.
    Halted,
    Zombie,
}

impl Task {
    /// A thread with nothing to run yet.
    pub(super) fn new(
        (tid, serial): (Tid, u64),
        process: Arc<Process>,
        who: Arc<Credentials>,
        now: Instant,
    ) -> Self {
        Self {
            tid: tid.0.into(),
            process,
            serial: serial.into(),
            exit_status: OnceLock::new(),
            no_new_privs: false.into(),
            is_in_setuid_exec: false.into(),
            confinement: Confinement::default(),
            tracing: Tracing::default(),
            started: now,
            name: Mutex::default(),
            credentials: Mutex::new(who),
            resources: Mutex::default(),
            scheduling: Mutex::default(),
            robust_list: 0.into(),
            undo_list: Mutex::default(),
            account: ThreadAccount::default(),
            counters: Counters::default(),
            io_counts: Mutex::default(),
            keyrings: Mutex::default(),
            ring_work: Default::default(),
            signals: ThreadSignals::default(),
            sleeper: Arc::default(),
            is_asleep: false.into(),
            interrupter: Mutex::default(),
            shortcuts: Mutex::default(),
        }
    }

    pub fn tid(&self) -> Tid {
        Tid(self.tid.load(Ordering::Relaxed))
    }

    pub fn process(&self) -> &Arc<Process> {
        &self.process
    }

    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.exit_status.get().copied()
    }

    pub fn started(&self) -> Instant {
        self.started
    }

    pub fn name(&self) -> Vec<u8> {
        self.name.lock().clone()
    }

    /// The thread's id and name, for a message.
    pub(crate) fn describe(&self) -> String {
        format!("process {} ({})", self.tid(), self.name().escape_ascii())
    }

    /// Cuts a name that is too long.
    pub fn set_name(&self, name: &[u8]) {
        *self.name.lock() = name[..name.len().min(NAME_LEN)].to_vec();
    }

    pub fn credentials(&self) -> Arc<Credentials> {
        self.credentials.lock().clone()
    }

    pub fn memory(&self) -> Option<Arc<Memory>> {
        self.resources.lock().as_ref().map(|it| it.memory.clone())
    }

    pub fn files(&self) -> Option<Arc<FdTable>> {
        self.resources.lock().as_ref().map(|it| it.files.clone())
    }

    pub fn fs(&self) -> Option<Arc<FsContext>> {
        self.resources.lock().as_ref().map(|it| it.fs.clone())
    }

    pub fn namespaces(&self) -> Option<Arc<Namespaces>> {
        self.resources.lock().as_ref().map(|it| it.namespaces.clone())
    }

    /// The same for threads that share their semaphore adjustments, and zero if it has none.
    pub fn undo_list_address(&self) -> usize {
        self.undo_list.lock().as_ref().map_or(0, |list| Arc::as_ptr(list).addr())
    }

    pub fn robust_list(&self) -> GuestAddr {
        GuestAddr(self.robust_list.load(Ordering::Relaxed))
    }

    pub fn set_robust_list(&self, head: GuestAddr) {
        self.robust_list.store(head.0, Ordering::Relaxed);
    }

    pub(crate) fn is_asleep(&self) -> bool {
        self.is_asleep.load(Ordering::Relaxed)
    }

    pub fn state(&self) -> State {
        if self.is_halted() {
            State::Halted
        } else if self.signals.is_stopped() {
            State::Stopped
        } else if self.is_asleep() {
            State::Sleeping
        } else if self.resources.lock().is_none() {
            State::Zombie
        } else {
            State::Running
        }
    }

    pub(crate) fn interrupter(&self) -> Option<Arc<dyn Interrupt>> {
        self.interrupter.lock().clone()
    }

    /// Brings the thread out of guest code, or out of any sleep.
    pub(crate) fn wake(&self) {
        self.sleeper.wake_up();
        if let Some(interrupter) = &*self.interrupter.lock() {
            interrupter.interrupt();
        }
    }
}
