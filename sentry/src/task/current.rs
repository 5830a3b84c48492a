//! A guest thread, as the host thread that serves it sees it.

use std::cell::{Cell, Ref, RefCell, RefMut};
use std::sync::Arc;
use std::time::Duration;

use ravelin_abi::arch::Registers;
use ravelin_abi::poll::Events;
use ravelin_abi::time::{ClockId, Timespec};
use ravelin_abi::{Errno, GuestAddr, Result, Tid};
use ravelin_platform::Context;

use super::clone::Vfork;
use super::rest::{CallProgress, OnFreeze, Place};
use super::shortcuts::LocalShortcuts;
use super::thread::Resources;
use super::{Credentials, ExitStatus, Process, Task};
use crate::Kernel;
use crate::freezer::Presence;
use crate::futex::FutexWait;
use crate::mm::{Memory, Undo, WritableRange};
use crate::namespace::Namespaces;
use crate::signal::LocalSignals;
use crate::snapshot::Persist;
use crate::time::Instant;
use crate::user::UserPtr;
use crate::vfs::{FdTable, FsContext};
use crate::wait::Sleeper;
use crate::wait::Watcher;

/// Only its own thread ever touches this, so nothing here needs a lock.
pub struct CurrentTask {
    pub(super) kernel: Arc<Kernel>,
    pub(super) task: Arc<Task>,
    /// `None` for a kernel task, which has no stub.
    pub(super) context: RefCell<Option<Box<dyn Context>>>,
    pub(super) registers: RefCell<Registers>,
    /// Copies of the fields of `task`, which this thread can read without locking.
    pub(super) resources: RefCell<Resources>,
    pub(super) credentials: RefCell<Arc<Credentials>>,
    pub(super) restart: Cell<Option<Restart>>,
    /// The word that is cleared, and woken as a futex, when this thread exits.
    pub clear_tid: Cell<GuestAddr>,
    /// The parent that waits until this thread gives up the memory that they share.
    pub(super) vfork: Cell<Option<Arc<Vfork>>>,
    /// How this thread ends, unless its whole process does.
    pub(super) own_status: Cell<ExitStatus>,
    /// The syscall that the thread is in or has just left, or else -1.
    pub(crate) call: Cell<i64>,
    /// How long the thread has slept in that call, if statistics are kept.
    pub(crate) blocked: Cell<Duration>,
    pub(crate) signals: LocalSignals,
    pub(crate) shortcuts: LocalShortcuts,
    pub(crate) writable: Cell<WritableRange>,
    /// Set from a change to the memory map until the platform has made it.
    pub(crate) deferred_change: Cell<Option<Undo>>,
    /// By when the gofer must carry out the deferred requests that this thread knows of.
    pub(super) requests_due: Cell<Option<Instant>>,
    pub(super) progress: Cell<CallProgress>,
    /// Where the thread is in its run loop. Set before each wait in which it may rest.
    pub(super) place: RefCell<Place>,
    pub(super) on_freeze: Cell<OnFreeze>,
    /// Whether a thaw waits for this thread to sleep.
    pub(super) has_turn: Cell<bool>,
    /// Taken by the thread's exit, which outlasts this struct.
    pub(super) presence: Cell<Option<Presence>>,
    pub(super) _freezes: Watcher,
}

/// How `restart_syscall` goes on with an interrupted call.
#[derive(Clone, Copy, Persist)]
pub enum Restart {
    Poll { fds: GuestAddr, count: u32, deadline: Option<Instant> },
    Sleep { clock: ClockId, until: Duration, left: UserPtr<Timespec> },
    Futex(FutexWait),
}

impl CurrentTask {
    pub(super) fn new(
        kernel: Arc<Kernel>,
        task: Arc<Task>,
        context: Option<Box<dyn Context>>,
        resources: Resources,
    ) -> Self {
        *task.interrupter.lock() = context.as_ref().map(|it| it.interrupter());
        let mut _freezes = Watcher::new(task.sleeper.clone(), Events::all());
        _freezes.watch(&kernel.freezer.tasks);
        let current = Self {
            presence: Cell::new(Some(kernel.freezer.join())),
            kernel,
            context: RefCell::new(context),
            registers: RefCell::default(),
            resources: RefCell::new(resources),
            credentials: RefCell::new(task.credentials()),
            restart: Cell::default(),
            clear_tid: Cell::default(),
            vfork: Cell::default(),
            own_status: Cell::new(ExitStatus::Exited(0)),
            call: Cell::new(-1),
            blocked: Cell::default(),
            signals: LocalSignals::default(),
            shortcuts: LocalShortcuts::default(),
            writable: Cell::default(),
            deferred_change: Cell::default(),
            requests_due: Cell::default(),
            progress: Cell::default(),
            place: RefCell::default(),
            on_freeze: Cell::default(),
            has_turn: Cell::default(),
            _freezes,
            task,
        };
        current.adopt_shortcuts();
        current
    }

    pub fn kernel(&self) -> &Arc<Kernel> {
        &self.kernel
    }

    /// The part of this thread that other threads can see.
    pub fn task(&self) -> &Arc<Task> {
        &self.task
    }

    pub fn tid(&self) -> Tid {
        self.task.tid()
    }

    pub fn process(&self) -> &Arc<Process> {
        &self.task.process
    }

    pub fn credentials(&self) -> Arc<Credentials> {
        self.credentials.borrow().clone()
    }

    pub fn set_credentials(&self, credentials: Credentials) {
        let credentials = Arc::new(credentials);
        *self.task.credentials.lock() = credentials.clone();
        *self.credentials.borrow_mut() = credentials;
        self.shortcuts().inspect(|it| it.ids.forget());
    }

    /// Runs `work` with the rights of `who`. Other tasks go on seeing this one's own credentials.
    pub(crate) fn acting_as<T>(&self, who: &Arc<Credentials>, work: impl FnOnce() -> T) -> T {
        let own = self.credentials.replace(who.clone());
        let outcome = work();
        self.credentials.replace(own);
        outcome
    }

    pub fn memory(&self) -> Ref<'_, Arc<Memory>> {
        Ref::map(self.resources.borrow(), |resources| &resources.memory)
    }

    pub fn files(&self) -> Arc<FdTable> {
        self.resources.borrow().files.clone()
    }

    pub fn fs(&self) -> Arc<FsContext> {
        self.resources.borrow().fs.clone()
    }

    pub fn namespaces(&self) -> Arc<Namespaces> {
        self.resources.borrow().namespaces.clone()
    }

    /// Gives this task a descriptor table that it shares with nobody.
    pub fn unshare_files(&self) -> Result<()> {
        // One reference is here, and one in `task`.
        if Arc::strong_count(&self.resources.borrow().files) > 2 {
            let files = Arc::new(self.files().fork()?);
            self.change_resources(|resources| resources.files = files);
        }
        Ok(())
    }

    /// Whether another task has the same root, working directory and umask.
    pub(crate) fn shares_fs(&self) -> bool {
        Arc::strong_count(&self.resources.borrow().fs) > 2
    }

    pub(super) fn change_resources(&self, change: impl FnOnce(&mut Resources)) {
        let mut resources = self.resources.borrow().clone();
        change(&mut resources);
        // The old values are dropped with no lock held.
        let _shown = self.task.resources.lock().replace(resources.clone());
        let _own = self.resources.replace(resources);
    }

    pub fn registers(&self) -> Ref<'_, Registers> {
        self.registers.borrow()
    }

    pub fn registers_mut(&self) -> RefMut<'_, Registers> {
        self.registers.borrow_mut()
    }

    /// Fails with `EFAULT` for a kernel task, which has no guest memory.
    pub(crate) fn context(&self) -> Result<RefMut<'_, Box<dyn Context>>> {
        RefMut::filter_map(self.context.borrow_mut(), Option::as_mut).map_err(|_| Errno::EFAULT)
    }

    /// Completes deferred writes to guest memory, and discards the prefetched argument.
    pub(crate) fn flush_writes(&self) -> Result<()> {
        self.context().map_or(Ok(()), |mut it| it.flush())
    }

    /// Completes the deferred writes of the syscall that is returning, which fails if they do.
    pub(crate) fn settle_writes(&self) {
        if self.flush_writes() == Err(Errno::EFAULT) {
            self.registers_mut().set_result(Errno::EFAULT.to_register());
        }
    }

    /// Drops everything else.
    pub(super) fn into_context(self) -> Option<Box<dyn Context>> {
        self.context.into_inner()
    }

    /// Saves how to go on with an interrupted call, and returns `ERESTART_RESTARTBLOCK`.
    pub fn restart_with(&self, restart: Restart) -> Errno {
        self.restart.set(Some(restart));
        Errno::ERESTART_RESTARTBLOCK
    }

    pub fn take_restart(&self) -> Option<Restart> {
        self.restart.take()
    }

    pub(crate) fn sleeper(&self) -> &Arc<Sleeper> {
        &self.task.sleeper
    }
}
