//! How a thread comes to rest for the [freezer](crate::freezer), and goes on afterwards.
//!
//! A thread rests only where all of its state is data. A call that blocks is *unwound*: its wait ends
//! as if for a signal, it keeps its [`CallProgress`], and the run loop later makes it again. The waits
//! that no signal may end, such as for a tracer, rest where they are, and a [`Place`] says how a
//! restored thread gets back into them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ravelin_abi::arch::{Registers, Sysno};
use ravelin_abi::{Errno, GuestAddr, Result};
use ravelin_platform::FpState;

use super::clone::{Cloned, Vfork};
use super::{CurrentTask, ExitStatus, Restart, Task};
use crate::futex::Futex;
use crate::mm::ResidentPages;
use crate::signal::SavedSignals;
use crate::snapshot::{self, Persist};
use crate::time::Instant;
use crate::wait::WaitMode;

/// Where a thread is in its run loop.
#[derive(Clone, Default, Persist)]
pub(crate) enum Place {
    /// About to run guest code.
    #[default]
    Guest,
    /// About to make this syscall again.
    Unwound(u32),
    /// Halted for its tracer before a syscall.
    CallEntry,
    /// Waiting for a tracer or a listener, because a seccomp filter says so.
    Filters,
    /// In `clone`, after the child has started.
    Cloned(Cloned),
    /// Halted for its tracer at the end of `execve`.
    Execed,
    CallExit,
    /// Stopped, or halted for its tracer on the way to a signal's action.
    Signals,
    /// Halted for its tracer before it exits.
    Exit,
}

/// What a sleep of this thread does when the kernel is being frozen.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum OnFreeze {
    /// The freeze has to wait.
    #[default]
    Delay,
    /// An interruptible wait ends.
    Unwind,
    /// One has ended, and the syscall is on its way back to the run loop.
    Unwound,
    /// The same has happened with no freeze, so that the thread can run its io_uring requests.
    Yielded,
    Rest,
}

/// How far a syscall has come. It lasts while the call is unwound and made again.
#[derive(Clone, Copy, Default, Persist)]
pub struct CallProgress {
    /// When the call first needed to know.
    pub(crate) start: Option<Instant>,
    pub(crate) is_resumed: bool,
    /// How many bytes or events it had transferred when it was last unwound.
    pub(crate) done: usize,
    /// How many whole messages of a batch it has transferred.
    pub messages: usize,
    /// Whether an interruptible wait fails with `EAGAIN` at once.
    pub(crate) may_not_wait: bool,
    /// Whether it has [waited for a server](crate::server_wait).
    pub(crate) is_client: bool,
    /// The futex to which its wait has been moved.
    pub(crate) requeued: Option<Futex>,
}

/// What a thread at rest has besides its [`Task`].
#[derive(Clone, Persist)]
pub(crate) struct SavedThread {
    pub task: Arc<Task>,
    pub(super) place: Place,
    pub(super) progress: CallProgress,
    pub(super) registers: Registers,
    pub(super) fp_state: FpState,
    pub(super) cpu_time: Duration,
    pub(super) call: i64,
    pub(super) restart: Option<Restart>,
    pub(super) clear_tid: GuestAddr,
    pub(super) vfork: Option<Arc<Vfork>>,
    pub(super) own_status: ExitStatus,
    pub(super) signals: SavedSignals,
    /// Only a thread can ask the host for this, and only the saver needs it.
    #[persist(skip)]
    pub resident: ResidentPages,
}

impl SavedThread {
    pub fn is_unwound(&self) -> bool {
        matches!(self.place, Place::Unwound(_))
    }

    /// Fails for a thread that could not go on in a fresh stub.
    pub fn check(&self) -> snapshot::Result<()> {
        let refuse = |cause| {
            Err(snapshot::Error::refused(format!("{} {cause}; try again", self.task.describe())))
        };
        match self.task.memory() {
            Some(memory) if memory.is_gone() => refuse("has just been killed"),
            Some(memory) if memory.is_trampoline(self.registers.ip()) => {
                refuse("is in a patch that was just undone")
            }
            _ => Ok(()),
        }
    }

    /// The order in which `threads` go on: that in which they began to wait.
    pub fn in_turns<'a>(threads: impl Iterator<Item = &'a Self>) -> VecDeque<Arc<Task>> {
        let mut threads = Vec::from_iter(threads);
        threads.sort_by_key(|it| it.progress.start);
        threads.into_iter().map(|it| it.task.clone()).collect()
    }
}

impl CurrentTask {
    pub fn progress(&self) -> CallProgress {
        self.progress.get()
    }

    pub fn change_progress(&self, change: impl FnOnce(&mut CallProgress)) {
        let mut progress = self.progress.get();
        change(&mut progress);
        self.progress.set(progress);
    }

    /// When this syscall began. Its timeouts count from then.
    pub fn call_start(&self) -> Instant {
        let start = self.progress().start.unwrap_or_else(|| self.kernel().clocks().now());
        self.change_progress(|it| it.start = Some(start));
        start
    }

    /// Counts one message of a batch. The next starts afresh.
    pub fn finish_message(&self) {
        let messages = self.progress().messages + 1;
        self.progress.set(CallProgress { messages, ..CallProgress::default() });
    }

    /// Whether a wait must end for a freeze, or for io_uring. It then fails as it would for a signal.
    pub(crate) fn must_unwind(&self) -> bool {
        if self.on_freeze.get() == OnFreeze::Unwind {
            if self.kernel().freezer.is_unwinding() {
                self.on_freeze.set(OnFreeze::Unwound);
            } else if self.has_ring_work() {
                self.on_freeze.set(OnFreeze::Yielded);
            }
        }
        self.has_unwound()
    }

    /// Whether a wait of this syscall has been unwound. If the call now fails with `EINTR` or a
    /// restart code, it is made again, so it must leave its arguments as they were.
    pub fn has_unwound(&self) -> bool {
        matches!(self.on_freeze.get(), OnFreeze::Unwound | OnFreeze::Yielded)
    }

    /// Runs a transfer that a signal would cut short, so that a freeze does not. `transfer` is told
    /// how much was done before the call was unwound, and returns how much more it has done.
    pub fn resumable(&self, transfer: impl FnOnce(usize) -> Result<usize>) -> Result<usize> {
        let done = self.progress().done;
        match transfer(done) {
            Ok(more) if self.has_unwound() => {
                self.change_progress(|it| it.done = done + more);
                Err(Errno::ERESTARTSYS)
            }
            Ok(more) => Ok(done + more),
            Err(_) if done > 0 && !self.has_unwound() => Ok(done),
            Err(error) => Err(error),
        }
    }

    /// Runs `work`, which could not be made again. A freeze waits for it.
    pub fn without_unwinding<T>(&self, work: impl FnOnce() -> T) -> T {
        self.with_on_freeze(OnFreeze::Delay, work)
    }

    /// Runs `work`, which is no part of the syscall that the thread may be in.
    pub(crate) fn apart_from_call<T>(&self, work: impl FnOnce() -> T) -> T {
        let progress = self.progress.take();
        let outcome = self.without_unwinding(work);
        // A freeze must hold a thread that has used a FUSE server in either.
        let is_client = progress.is_client || self.progress().is_client;
        self.progress.set(CallProgress { is_client, ..progress });
        outcome
    }

    /// Runs `work` as if every file had `O_NONBLOCK`.
    pub(crate) fn without_waiting<T>(&self, work: impl FnOnce() -> T) -> T {
        self.change_progress(|it| it.may_not_wait = true);
        let outcome = work();
        self.change_progress(|it| it.may_not_wait = false);
        outcome
    }

    /// Runs `wait`, in which the thread may rest at the last place that was [set](Self::set_place).
    pub(crate) fn restably<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.with_on_freeze(OnFreeze::Rest, wait)
    }

    fn with_on_freeze<T>(&self, on_freeze: OnFreeze, work: impl FnOnce() -> T) -> T {
        let outer = self.on_freeze.replace(on_freeze);
        let outcome = work();
        self.on_freeze.set(outer);
        outcome
    }

    pub(crate) fn set_place(&self, place: Place) {
        self.place.replace(place);
    }

    /// Makes a syscall, and makes it again each time that it has been unwound.
    pub(super) fn make_call(&self, mut number: u32) -> Result<u64> {
        loop {
            let args = self.registers().syscall_args();
            self.on_freeze.set(OnFreeze::Unwind);
            let result = (self.kernel().syscalls)(self, number, args);
            let has_unwound = self.has_unwound();
            let is_for_freeze = self.on_freeze.take() == OnFreeze::Unwound;
            match result {
                Err(Errno::ERESTART_RESTARTBLOCK) if has_unwound => {
                    number = Sysno::restart_syscall as u32;
                }
                Err(errno) if has_unwound && (errno == Errno::EINTR || errno.is_restart()) => {}
                result => return result,
            }
            // Other threads have run unless there is a freeze, so a futex wait must look again.
            self.change_progress(|it| it.is_resumed = is_for_freeze);
            if !is_for_freeze {
                self.settle_stub();
                self.do_ring_work();
                continue;
            }
            self.set_place(Place::Unwound(number));
            self.await_turn()?;
        }
    }

    /// Returns when the thaw has come to this thread. Fails if the thread is killed first.
    pub(super) fn await_turn(&self) -> Result<()> {
        let is_turn = || self.kernel().freezer.is_turn_of(self.task());
        let outcome = self.restably(|| self.block_until(WaitMode::Killable, is_turn));
        self.has_turn.set(true);
        outcome
    }

    /// Must precede each sleep, and the thread's end.
    pub(crate) fn pass_turn(&self) {
        if self.has_turn.take() {
            self.kernel().pass_turn(self.task());
        }
    }

    /// Lets a freeze happen, in a kernel task that is between two steps of its work.
    pub fn allow_freeze(&self) {
        while self.rest(None) {}
    }

    /// If the kernel is being frozen and this thread can rest, sleeps as a thread that is not present.
    /// Returns whether it has slept.
    pub(crate) fn rest(&self, timeout: Option<Duration>) -> bool {
        let (freezer, sleeper) = (&self.kernel().freezer, self.sleeper());
        if !freezer.is_unwinding() {
            return false;
        }
        let is_guest = self.context.borrow().is_some();
        if is_guest && self.on_freeze.get() != OnFreeze::Rest {
            let call = Sysno::new(self.call.get() as usize).map_or("its start", |it| it.name());
            let who = self.task().describe();
            freezer.report_obstacle(format!("{who} waits in {call}, where it cannot be saved"));
            return false;
        }
        if !sleeper.take_wake_up() {
            let thread = is_guest.then(|| self.capture());
            self.task().is_asleep.store(true, Relaxed);
            self.context().iter_mut().for_each(|it| it.set_sleeping(true));
            // The wake-up stays, so that the freezer can tell a thread which is about to return.
            freezer.rest(thread, || sleeper.await_wake_up(timeout));
            self.context().iter_mut().for_each(|it| it.set_sleeping(false));
            self.task().is_asleep.store(false, Relaxed);
            self.wake_enforcer();
        }
        true
    }

    /// Completes all that was left to the stub, and takes back all that it was lent.
    pub(super) fn settle_stub(&self) {
        self.finish_deferred_change();
        self.recall_all();
        self.settle_writes();
    }

    /// Copies the thread's state.
    fn capture(&self) -> SavedThread {
        self.settle_stub();
        self.back_out_of_patch();
        // These fail only once the address space is gone, which the saver finds out.
        let fp_state = self.context().and_then(|mut it| it.fp_state());
        let (cpu_time, resident) = (self.cpu_time().unwrap_or_default(), self.resident_pages());
        let Self {
            task,
            place,
            progress,
            registers,
            call,
            restart,
            clear_tid,
            vfork,
            own_status,
            signals,
            // The task has copies of these.
            resources: _,
            credentials: _,
            // These are the host thread's, or were emptied above.
            kernel: _,
            context: _,
            blocked: _,
            shortcuts: _,
            writable: _,
            deferred_change: _,
            requests_due: _,
            on_freeze: _,
            has_turn: _,
            presence: _,
            _freezes: _,
        } = self;
        let parent = vfork.take();
        vfork.set(parent.clone());
        SavedThread {
            task: task.clone(),
            place: place.borrow().clone(),
            progress: progress.get(),
            registers: *registers.borrow(),
            fp_state: fp_state.unwrap_or_else(|_| FpState::initial()),
            cpu_time,
            call: call.get(),
            restart: restart.get(),
            clear_tid: clear_tid.get(),
            vfork: parent,
            own_status: own_status.get(),
            signals: signals.saved(),
            resident,
        }
    }
}
