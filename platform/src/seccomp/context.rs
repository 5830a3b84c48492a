//! A guest thread on the `seccomp` platform.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use ravelin_abi::arch::{Registers, SignalFrame, UContext};
use ravelin_abi::signal::{SigInfo, SigSet, SigStack};
use ravelin_abi::time::Timespec;
use ravelin_abi::{Errno, GuestAddr, Result};
use ravelin_shortcuts::Lent;
use zerocopy::IntoBytes;

use super::channel::Channel;
use super::protocol::{Header, LENT, Order, Report, SLOT_LEN, SMALL_COPY, STACK};
use super::supervisor::{Permit, Thread};
use super::{Shared, Shortcuts};
use crate::arch::stub;
use crate::stub::layout::check_copy;
use crate::stub::{
    HostCall, HostProcess, Interrupter, Space, Spares, SyscallTimer, Template, stop_for_signal,
};
use crate::sync::{Mutex, assert_may_sleep, rank};
use crate::{AddressSpace, Change, Context, FpState, Interrupt, Stop, Width};

const UCONTEXT: usize = offset_of!(SignalFrame, ucontext);
const FRAME_REGISTERS: usize = UCONTEXT + offset_of!(UContext, context.general);
/// The maximum age of a cached reading of a thread's CPU clock.
const RECENT: Duration = Duration::from_millis(1);

/// What the threads of one stub share.
#[derive(Default)]
pub struct StubState {
    pub(super) idle: Spares<Arc<Thread>>,
    /// Threads that were ordered to exit, or that failed to start. Their slots are reused.
    pub(super) vacant: Mutex<Vec<Arc<Thread>>>,
    /// Held while queued orders depend on which file is at the stub's descriptor for mapping.
    pub changing: Mutex<(), { rank::STUB_FILE }>,
}

/// Where the floating-point state of a stopped thread is.
enum FpLocation {
    /// Still in the processor: the thread came through a patched call site.
    Live,
    /// In the host's signal frame, at this offset in the slot.
    Frame(usize),
    /// In this value, until the thread resumes from a signal frame that the Sentry builds.
    Pending(FpState),
}

pub struct MailboxContext {
    pub(super) channel: Channel,
    pub(super) space: Arc<Space<StubState>>,
    pub(super) interrupter: Arc<Interrupter>,
    syscall_timer: SyscallTimer,
    fp: FpLocation,
    shortcuts: Shortcuts,
    /// The changes to the memory map that go with the next run.
    deferred: Vec<Permit>,
    /// The result of the changes that went with the last run.
    deferred_result: Result<()>,
    /// No guest code ever runs in a template.
    pub(super) is_template: bool,
}

impl MailboxContext {
    /// Takes over a thread that has made its first report.
    pub(super) fn new(channel: Channel, space: Arc<Space<StubState>>) -> Result<Self> {
        let id = *channel.thread.id.get().ok_or_else(|| channel.kill_for_bad_report())?;
        Ok(Self {
            interrupter: Interrupter::new(space.process.clone(), id),
            syscall_timer: SyscallTimer::new(),
            fp: FpLocation::Pending(FpState::initial()),
            shortcuts: Shortcuts::new(channel.slot()),
            deferred: Vec::new(),
            deferred_result: Ok(()),
            is_template: false,
            channel,
            space,
        })
    }

    /// Takes over the template, once it has booted.
    pub(super) fn template(shared: Arc<Shared>, thread: Arc<Thread>) -> Result<Self> {
        let space = Space { process: thread.stub.process.clone(), platform: StubState::default() };
        let mut channel = Channel::new(shared, thread);
        channel.await_report(channel.spin_budget(), None)?;
        Self::new(channel, Arc::new(space)).map(Self::into_template)
    }

    fn into_template(mut self) -> Self {
        self.is_template = true;
        self
    }

    /// Makes the host save the floating-point state in a signal frame, if it is still in the
    /// processor.
    pub(super) fn save_fp(&mut self) -> Result<()> {
        if let FpLocation::Live = self.fp {
            self.channel.finish(Order::TRAP, Report::TRAPPED)?;
            self.fp = FpLocation::Frame(self.reported_frame()?);
        }
        Ok(())
    }

    fn reported_frame(&self) -> Result<usize> {
        let slot = self.channel.slot();
        let frame = slot.locate(slot.get(offset_of!(Header, frame)), size_of::<SignalFrame>());
        frame.ok_or_else(|| self.channel.kill_for_bad_report())
    }

    fn fp_in_frame(&self, frame: usize) -> Result<usize> {
        let slot = self.channel.slot();
        let address = slot.get(frame + UCONTEXT + offset_of!(UContext, context.fp_state));
        slot.locate(address, FpState::len()).ok_or_else(|| self.channel.kill_for_bad_report())
    }

    /// Puts `registers` where the stub will resume from.
    fn load(&mut self, registers: &Registers) -> Result<()> {
        if stub::needs_frame(registers) {
            self.save_fp()?;
        }
        let frame = match &self.fp {
            FpLocation::Live => None,
            FpLocation::Frame(frame) => {
                self.channel.slot().update(frame + FRAME_REGISTERS, registers.general);
                Some(*frame)
            }
            FpLocation::Pending(state) => {
                let fp = self.channel.reserve(FpState::len() + size_of::<SignalFrame>() + 8)?;
                let (slot, frame) =
                    (self.channel.slot(), (fp + FpState::len()).next_multiple_of(8));
                // `rt_sigreturn` installs this signal stack, so a new thread needs no
                // `sigaltstack`.
                let size = (SLOT_LEN - STACK) as u64;
                let stack = SigStack { base: slot.address(STACK), size, ..SigStack::default() };
                slot.write(fp, state.as_bytes());
                let context =
                    UContext::new(registers.general, slot.address(fp), stack, SigSet::EMPTY);
                slot.put(frame + UCONTEXT, context);
                Some(frame)
            }
        };
        let slot = self.channel.slot();
        let gs_base = if registers.gs_base == 0 { slot.address(0).0 } else { registers.gs_base };
        slot.update(offset_of!(Header, registers), Registers { gs_base, ..*registers });
        let frame = frame.map_or(GuestAddr::NULL, |it| slot.address(it));
        slot.update(offset_of!(Header, frame), frame);
        Ok(())
    }

    /// Must precede each run. Returns false if an interrupt is pending, and the run must end at
    /// once.
    pub fn begin_run(&mut self) -> bool {
        self.channel.moving_waiter = None;
        self.channel.set_busy(true);
        self.interrupter.may_run()
    }

    /// Sends a list of orders that runs guest code.
    pub fn run_guest(&mut self, last: Order) -> Result<Report> {
        assert_may_sleep();
        if self.channel.slot().stub_is_asleep() || self.syscall_timer.is_new() {
            self.charge_syscall_time();
        }
        self.channel.rebalance(self.interrupter.thread());
        self.channel.exchange(last, Some(&self.interrupter))
    }

    pub fn end_run(&mut self, stop: Result<Stop>, registers: &mut Registers) -> Stop {
        self.interrupter.stopped();
        self.channel.run_limit = None;
        match stop {
            Ok(stop) => stop,
            // A deferred write has failed.
            Err(Errno::EFAULT) => {
                registers.set_result(Errno::EFAULT.to_register());
                Stop::Interrupted
            }
            Err(Errno::ESRCH) => Stop::Gone,
            Err(_) => {
                self.channel.kill_for_bad_report();
                Stop::Gone
            }
        }
    }

    fn resume(&mut self, registers: &mut Registers) -> Result<Stop> {
        let has_changes = !self.deferred.is_empty();
        let sent = self.push_deferred().and_then(|()| self.load(registers));
        let report = match sent.and_then(|()| self.run_guest(Order::RESUME)) {
            Err(errno) if has_changes && errno != Errno::ESRCH => {
                self.deferred_result = Err(errno);
                return Ok(Stop::Interrupted);
            }
            report => report?,
        };
        // The guest has stopped, which is all that an interrupt asks for.
        self.channel.slot().clear(offset_of!(Header, interrupt_seen));
        let has_answered = self.channel.slot().clear(LENT + offset_of!(Lent, has_answered));
        match report {
            Report::INTERRUPTED if !has_answered => return Ok(Stop::Interrupted),
            Report::INTERRUPTED => {}
            _ => self.channel.note_prefetched(),
        }
        let slot = self.channel.slot();
        *registers = slot.get(offset_of!(Header, registers));
        if registers.gs_base == slot.address(0).0 {
            registers.gs_base = 0;
        }
        match report {
            Report::CALLED => {
                self.fp = FpLocation::Live;
                Ok(Stop::PatchedSyscall)
            }
            Report::INTERRUPTED => {
                self.fp = FpLocation::Live;
                Ok(Stop::Interrupted)
            }
            Report::TRAPPED => {
                let frame = self.reported_frame()?;
                self.fp = FpLocation::Frame(frame);
                let context = slot.get::<UContext>(frame + UCONTEXT).context;
                registers.general = context.general;
                if registers.ip() == stub::entry_without_gs() {
                    stub::finish_patched_call(registers);
                    return Ok(Stop::PatchedSyscall);
                }
                let info: SigInfo = slot.get(frame + offset_of!(SignalFrame, info));
                Ok(stop_for_signal(&info, context.trap))
            }
            _ => Err(self.channel.kill_for_bad_report()),
        }
    }

    fn push_deferred(&mut self) -> Result<()> {
        self.deferred.drain(..).try_for_each(|permit| self.channel.push_call(permit))
    }

    /// A stub that lies about when it reported only lowers the CPU time that it is charged.
    fn charge_syscall_time(&mut self) {
        let reported_at = self.channel.slot().get(offset_of!(Header, reported_at));
        self.syscall_timer.since = self.syscall_timer.since.max(reported_at);
        self.syscall_timer.end(&self.interrupter);
    }

    /// Whether the stub can copy `len` bytes faster than a host syscall of the Sentry's would.
    fn stub_copies_faster(&self, len: usize) -> bool {
        len <= SMALL_COPY
            && (self.channel.has_orders()
                || !self.channel.slot().stub_is_asleep()
                    && self.channel.spin_budget().is_spinning())
    }

    /// Copies with a host syscall. Returns `None` if the host forbids that, and the stub must copy.
    fn copy_directly(
        &mut self,
        copy: impl FnOnce(&HostProcess) -> Result<()>,
    ) -> Option<Result<()>> {
        let copied = self.channel.flush().and_then(|()| copy(&self.space.process));
        (copied != Err(Errno::EPERM)).then_some(copied)
    }
}

impl Template for MailboxContext {
    fn copy(&mut self) -> Result<Self> {
        self.fork_stub().map(Self::into_template)
    }

    fn process(&self) -> &Arc<HostProcess> {
        &self.space.process
    }
}

impl Context for MailboxContext {
    fn space(&self) -> Arc<dyn AddressSpace> {
        self.space.clone()
    }

    fn interrupter(&self) -> Arc<dyn Interrupt> {
        self.interrupter.clone()
    }

    fn run(&mut self, registers: &mut Registers) -> Stop {
        let stop = if self.begin_run() { self.resume(registers) } else { Ok(Stop::Interrupted) };
        self.end_run(stop, registers)
    }

    fn spin_until(&mut self, is_over: &dyn Fn() -> bool) {
        self.channel.moving_waiter = None;
        self.channel.spin_until(is_over);
    }

    fn expect_long_stop(&mut self) {
        self.channel.let_stub_sleep();
    }

    fn set_sleeping(&mut self, is_sleeping: bool) {
        self.channel.drop_prefetched();
        if is_sleeping {
            self.charge_syscall_time()
        } else {
            self.syscall_timer.begin()
        }
        self.channel.set_busy(!is_sleeping);
    }

    fn change(&mut self, changes: &[Change<'_>]) -> Result<()> {
        let space = self.space.clone();
        let _changing = space.platform.changing.lock();
        let queued = self.change_soon(changes);
        self.finish_changes().and(queued)
    }

    fn change_soon(&mut self, changes: &[Change<'_>]) -> Result<()> {
        changes.iter().try_for_each(|change| {
            let (call, file) = HostCall::for_change(change)?;
            self.deferred.push(Permit::new(call, file.cloned()));
            Ok(())
        })
    }

    fn finish_changes(&mut self) -> Result<()> {
        if self.deferred.is_empty() {
            return std::mem::replace(&mut self.deferred_result, Ok(()));
        }
        self.push_deferred().and_then(|()| self.channel.flush())
    }

    fn shortcuts(&self) -> Option<&Shortcuts> {
        Some(&self.shortcuts)
    }

    fn limit_next_run(&mut self, limit: Duration) {
        self.channel.run_limit = Some(limit);
    }

    fn wake_on_host(&mut self, futex: GuestAddr, count: usize) -> usize {
        self.channel.moving_waiter = None;
        let may_have_waiters = self.shortcuts.waiters_on(futex).on_host.load(Ordering::SeqCst) > 0;
        if !may_have_waiters || count == 0 || self.channel.reserve(0).is_err() {
            return 0;
        }
        self.channel.push(Order::call_unaided(HostCall::wake_private(futex, count)));
        let woken = self.channel.flush().and_then(|()| Errno::check(self.channel.result()));
        count.min(woken.unwrap_or(0) as usize)
    }

    fn fork(&mut self) -> Result<Box<dyn Context>> {
        Ok(Box::new(self.fork_stub()?))
    }

    fn spawn(&mut self) -> Result<Box<dyn Context>> {
        Ok(Box::new(self.add_thread()?))
    }

    fn read(&mut self, from: GuestAddr, buffer: &mut [u8]) -> Result<()> {
        check_copy(from, buffer.len())?;
        if self.channel.take_prefetched(from, buffer) {
            return Ok(());
        }
        if !self.stub_copies_faster(buffer.len())
            && let Some(copied) = self.copy_directly(|process| process.read(from, buffer))
        {
            return copied;
        }
        for (index, part) in buffer.chunks_mut(Channel::CAPACITY).enumerate() {
            let (from, offset) =
                (from + (index * Channel::CAPACITY) as u64, self.channel.reserve(part.len())?);
            self.channel.push(Order::copy(self.channel.slot().address(offset), from, part.len()));
            self.channel.flush()?;
            self.channel.slot().read(offset, part);
        }
        Ok(())
    }

    fn write(&mut self, to: GuestAddr, bytes: &[u8]) -> Result<()> {
        check_copy(to, bytes.len())?;
        if !self.stub_copies_faster(bytes.len())
            && let Some(copied) = self.copy_directly(|process| process.write(to, bytes))
        {
            return copied;
        }
        for (index, part) in bytes.chunks(Channel::CAPACITY).enumerate() {
            self.channel.push_write(to + (index * Channel::CAPACITY) as u64, part)?;
        }
        self.channel.flush()
    }

    fn write_soon(&mut self, to: GuestAddr, bytes: &[u8]) -> Result<()> {
        if bytes.len() <= SMALL_COPY {
            check_copy(to, bytes.len())?;
            self.channel.push_write(to, bytes)
        } else {
            self.write(to, bytes)
        }
    }

    fn flush(&mut self) -> Result<()> {
        self.channel.flush()
    }

    fn residency(&mut self, start: GuestAddr, pages: &mut [u8]) -> Result<()> {
        let count = pages.len();
        self.channel.ask(pages, |to| HostCall::residency(start, count, to))
    }

    fn compare_exchange(&mut self, at: GuestAddr, width: Width, old: u64, new: u64) -> Result<u64> {
        check_copy(at, width.bytes())?;
        self.channel.reserve(0)?;
        self.channel.push(Order::exchange(at, width, old, new));
        self.channel.flush()?;
        Ok(width.truncate(self.channel.result()))
    }

    fn fp_state(&mut self) -> Result<FpState> {
        self.save_fp()?;
        match &self.fp {
            FpLocation::Pending(state) => Ok(state.clone()),
            FpLocation::Frame(frame) => {
                let mut area = vec![0; FpState::len()];
                self.channel.slot().read(self.fp_in_frame(*frame)?, &mut area);
                Ok(FpState::from_host(&area))
            }
            FpLocation::Live => Err(Errno::ESRCH),
        }
    }

    fn set_fp_state(&mut self, state: &FpState) -> Result<()> {
        match self.fp {
            FpLocation::Frame(frame) => {
                self.channel.slot().write(self.fp_in_frame(frame)?, state.as_bytes())
            }
            _ => self.fp = FpLocation::Pending(state.clone()),
        }
        Ok(())
    }

    fn cpu_time(&mut self) -> Result<Duration> {
        if self.channel.slot().mailbox().has_one_slot() {
            return Ok(self.space.process.exact_time() + self.interrupter.charged());
        }
        let mut time = Timespec::default();
        let asked_at = Instant::now();
        self.channel.ask(time.as_mut_bytes(), HostCall::thread_time)?;
        let time = time.duration()?;
        *self.channel.thread.clock.lock() = (asked_at, time);
        Ok(time + self.interrupter.charged())
    }

    fn recent_cpu_time(&mut self) -> Result<Duration> {
        let (read_at, time) = *self.channel.thread.clock.lock();
        if read_at.elapsed() < RECENT {
            Ok(time + self.interrupter.charged())
        } else {
            self.cpu_time()
        }
    }
}

impl Drop for MailboxContext {
    fn drop(&mut self) {
        self.channel.set_busy(false);
        let (StubState { idle, vacant, .. }, thread) =
            (&self.space.platform, self.channel.thread.clone());
        // The thread-group leader's id names the process, so that thread never exits.
        let is_first = self.space.process.pid() == Some(self.interrupter.thread());
        if is_first || self.channel.shared.spares.has_room() {
            idle.keep(thread, &self.channel.shared.spares);
        } else {
            self.channel.order_exit();
            vacant.lock().push(thread);
        }
    }
}
