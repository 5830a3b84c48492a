//! The limit enforcer. It holds a sandbox that has no control group to its memory and processor
//! time, and keeps any sandbox out of the host's [reserve](super::reserve) of memory.
//!
//! One thread measures both while any guest thread is awake, and sleeps without a timeout when none
//! is. It serves no task, so it parks by itself. To slow the guest down, it pauses the sandbox for
//! a while. It also looks for sleeping processes whose stubs the host has killed.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::allowance::Allowance;
use super::memory_watch::MemoryWatch;
use super::sleepers::{Sleepers, is_awake};
use super::{Accuracy, GroupLimits, LimitEvent, Scratch, Supervisor};
use crate::pause::PauseReason;
use crate::sync::Mutex;
use crate::wait::park;
use crate::{CurrentTask, Kernel};

/// The bounds of the time between two measurements of memory.
const SHORTEST_WAIT: Duration = Duration::from_millis(4);
const LONGEST_WAIT: Duration = Duration::from_millis(250);
/// The time between two measurements of processor time.
const SLICE: Duration = Duration::from_millis(25);
/// About the most bytes that one processor faults in each second.
const FASTEST_GROWTH: f64 = 4e9;
/// A wait is at least so many times as long as the measurement before it.
const WAIT_FACTOR: u32 = 4;

#[derive(Default)]
pub struct LimitEnforcer {
    thread: OnceLock<(Thread, Enforcer)>,
    /// Whether a guest thread has woken since the last measurement.
    has_woken: AtomicBool,
    /// Whether the supervisor is stopped.
    pub(super) is_unwatched: AtomicBool,
    /// The host files that hold guest memory. There is a list only if memory is being measured.
    pub(super) files: OnceLock<Mutex<Vec<Weak<Scratch>>>>,
}

/// Who holds a sandbox to its memory and processor time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Enforcer {
    Host,
    Sentry,
}

/// The reasons that the enforcer's thread sets, and must stay awake to clear.
const OWN_PAUSES: [PauseReason; 3] =
    [PauseReason::CpuThrottled, PauseReason::OutOfMemory, PauseReason::InReserve];

impl LimitEnforcer {
    pub(super) fn count(&self, file: &Arc<Scratch>) {
        self.files.get().inspect(|files| files.lock().push(Arc::downgrade(file)));
    }

    pub(super) fn file_memory(&self) -> u64 {
        let Some(mut files) = self.files.get().map(Mutex::lock) else { return 0 };
        files.retain(|file| file.strong_count() > 0);
        let alive: Vec<_> = files.iter().filter_map(Weak::upgrade).collect();
        drop(files);
        alive.iter().map(|file| file.size()).sum()
    }
}

impl Kernel {
    /// Starts enforcing the group's limits on memory and processor time, and the reserves. Only the
    /// first call that finds anything to enforce counts. For [`Enforcer::Sentry`], that call must
    /// come before any guest runs.
    pub fn enforce_limits(self: &Arc<Self>, by: Enforcer) -> std::io::Result<()> {
        let (kernel, enforcer, group) =
            (self.clone(), &self.limits().enforcer, self.limits().group());
        let own = if by == Enforcer::Sentry { group } else { GroupLimits::default() };
        let reserves = self.limits().reserves();
        let limits_memory = group.memory.is_some()
            || self.containers().iter().any(|it| it.limits().memory.is_some());
        let is_needed = limits_memory || own.cpu.is_some() || reserves.memory || reserves.disk;
        if !is_needed || enforcer.thread.get().is_some() {
            return Ok(());
        }
        let by = if own.memory.is_some() || own.cpu.is_some() { by } else { Enforcer::Host };
        if own.memory.is_some() || (reserves.memory && group.memory.is_none()) {
            enforcer.files.get_or_init(Mutex::default);
        }
        let builder = thread::Builder::new().name("limits".into());
        let started = builder.spawn(move || kernel.enforce(own))?;
        enforcer.thread.get_or_init(|| (started.thread().clone(), by));
        Ok(())
    }

    /// While the supervisor is stopped, the Sentry can measure nothing, and so lets nothing run.
    pub fn set_unwatched(&self, is_unwatched: bool) {
        self.limits().enforcer.is_unwatched.store(is_unwatched, Ordering::SeqCst);
        if let Some((_, Enforcer::Sentry)) = self.limits().enforcer.thread.get() {
            self.set_paused_for(PauseReason::Unwatched, is_unwatched);
        }
    }

    fn enforce(&self, own: GroupLimits) {
        let enforcer = &self.limits().enforcer;
        let Some(supervisor) = self.limits().reporter.supervisor.get() else { return };
        let (mut allowance, mut sleepers) = (own.cpu.map(Allowance::new), None);
        let mut memory_watch = MemoryWatch::default();
        let has_woken = || enforcer.has_woken.load(Ordering::SeqCst);
        loop {
            enforcer.has_woken.swap(false, Ordering::SeqCst);
            let is_busy = self.tasks().threads().iter().any(|it| is_awake(it));
            let start = Instant::now();
            let for_memory = own.memory.and_then(|limit| self.check_memory(&**supervisor, limit));
            let rooms = [memory_watch.check(self, &**supervisor), self.check_mapped_files()];
            let for_reserves = rooms.into_iter().flatten().map(|room| self.time_to_fill(room));
            let for_memory = for_reserves.chain(for_memory).min();
            let for_time = allowance.as_mut().and_then(|it| self.check_time(&**supervisor, it));
            // Each measurement costs the guest time, and a throttled guest takes no memory.
            let is_throttled = allowance.as_ref().is_some_and(|it| it.held.is_some());
            let waits = for_memory.filter(|_| !is_throttled).into_iter().chain(for_time);
            let next_timer = self.timers().serve_if_threadless();
            let wait = waits.min().unwrap_or(LONGEST_WAIT).min(next_timer.unwrap_or(Duration::MAX));
            let is_pausing = OWN_PAUSES.iter().any(|&it| self.is_paused_for(it));
            if is_pausing || !is_busy {
                sleepers.get_or_insert_with(|| Sleepers::of(self));
            }

            sleep_unless(wait.max(start.elapsed() * WAIT_FACTOR), || false);
            if !is_busy && !is_pausing {
                sleep_unless(LONGEST_WAIT, has_woken);
            }
            sleepers.take_if(|_| !is_pausing && (is_busy || has_woken()));
            let is_still = sleepers.as_mut().is_some_and(Sleepers::are_still);
            if own.memory.is_none() || sleepers.is_some() {
                self.end_lost_sleepers();
            }
            if is_still && !is_pausing && next_timer.is_none() {
                sleepers = None;
                while !has_woken() {
                    park(None);
                }
            }
        }
    }

    /// Pauses the guest until it has made up for the time that it has overused, and says when to
    /// measure again. The guest then always gets a slice, since measuring may itself have overused.
    fn check_time(
        &self,
        supervisor: &dyn Supervisor,
        allowance: &mut Allowance,
    ) -> Option<Duration> {
        let now = Instant::now();
        allowance.held = match allowance.held {
            Some(held) => Some(held).filter(|&(until, _)| now < until),
            None => {
                let debt = allowance.debt(supervisor.cpu_time()?);
                (!debt.is_zero()).then(|| (now + debt, LONGEST_WAIT.max(debt / 4)))
            }
        };
        self.set_paused_for(PauseReason::CpuThrottled, allowance.held.is_some());
        Some(allowance.held.map_or(SLICE, |(until, step)| step.min(until - now)))
    }

    /// Kills processes until the sandbox fits, and says for how long it will surely go on fitting.
    fn check_memory(&self, supervisor: &dyn Supervisor, limit: u64) -> Option<Duration> {
        let measure =
            |accuracy| Some(supervisor.memory(accuracy)? + self.limits().enforcer.file_memory());
        let room = loop {
            let used = match measure(Accuracy::Rough) {
                Some(rough) if rough > limit => measure(Accuracy::Exact),
                rough => rough,
            };
            let is_over = used.is_some_and(|used| used > limit);
            self.set_paused_for(PauseReason::OutOfMemory, is_over);
            if !is_over || !self.kill_largest(LimitEvent::Killed) {
                break limit.saturating_sub(used?);
            }
        };
        Some(self.time_to_fill(room))
    }

    /// How long `room` bytes will surely last.
    fn time_to_fill(&self, room: u64) -> Duration {
        let growth = FASTEST_GROWTH * self.machine().cpus as f64;
        Duration::from_secs_f64(room as f64 / growth).clamp(SHORTEST_WAIT, LONGEST_WAIT)
    }
}

fn sleep_unless(time: Duration, is_over: impl Fn() -> bool) {
    let end = Instant::now() + time;
    while let Some(left) = end.checked_duration_since(Instant::now()).filter(|_| !is_over()) {
        park(Some(left));
    }
}

impl CurrentTask {
    /// Called after each sleep, and when a thread starts.
    pub(crate) fn wake_enforcer(&self) {
        let enforcer = &self.kernel().limits().enforcer;
        if let Some((thread, _)) = enforcer.thread.get()
            && !enforcer.has_woken.load(Ordering::SeqCst)
            && !enforcer.has_woken.swap(true, Ordering::SeqCst)
        {
            thread.unpark();
        }
    }
}
