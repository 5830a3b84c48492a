//! Chooses the processors on which the two sides of a mailbox run, and how each waits for its turn.
//!
//! | Wait | Costs | Works |
//! | --- | --- | --- |
//! | Spinning | Less than a host syscall | While both sides run at once, on two processors |
//! | Yielding | Several host syscalls | Unless a CPU hog keeps the processor for milliseconds |
//! | Sleeping | The most | Always |
//!
//! A *pair* is a stub thread and the Sentry thread that serves it. While there are processors to
//! spare, a pair runs *apart* and spins. When there are none, it runs *together* on one processor.
//! The exception is a *syscall-bound* thread, which does less work between two syscalls than a
//! context switch costs: it is faster with two processors for half of the time. Each side soon
//! yields if the other is off its processor, so the two sides of such a pair come to run at the
//! same times.
//!
//! A stub may lie about its processor and its times, which slows down only its own sandbox.

mod processors;
mod spin_budget;

pub use self::processors::Processors;
use self::processors::{CURRENT_THREAD, current_cpu};
pub use self::spin_budget::SpinBudget;
use super::mailbox::Slot;
use crate::{HostPid, arch};

/// Times are in cycles. A turn is late if it waits this long to be taken: a few hundred
/// microseconds.
const LATE: u64 = 1 << 20;
/// A thread becomes syscall-bound when its mean work per turn falls below the first value, and
/// stops being so above the second.
const SYSCALL_BOUND: (u64, u64) = (20 << 10, 30 << 10);
/// Roughly how many turns the moving mean covers.
const MEAN_TURNS: u64 = 128;
/// How much work a sleep in the Sentry counts as, however long the sleep was.
const SLEEP: u64 = 48 << 10;
/// How long a pair stays misplaced before it is moved, since a move takes tens of microseconds and
/// the need often passes. Moving apart waits longer: waking an idle processor costs even more, and
/// does not help a program that soon ends.
const BEFORE_MOVING_TOGETHER: u64 = LATE / 4;
const BEFORE_MOVING_APART: u64 = 2 * LATE;
/// Late turns are blamed on a CPU hog if at most this many turns lie between them.
const FEW_TURNS: u32 = 3;

/// The most waits for another thread that begin with a sleep, because spinning has been in vain.
const MOST_SKIPPED_SPINS: u32 = 16;

/// The placement state of one pair.
pub struct Placement {
    /// The mean time that both sides work from one turn to the next.
    mean_work: u64,
    is_syscall_bound: bool,
    /// When the Sentry last got its turn.
    turn_since: u64,
    turns_since_late: u32,
    /// When the pair was first found to be on the wrong processors.
    misplaced_since: Option<u64>,
    is_busy: bool,
    /// How many of the next waits for another thread begin with a sleep.
    spins_to_skip: u32,
    /// What `spins_to_skip` becomes after the next spin that is in vain.
    backoff: u32,
    /// The processor that the pair is counted on. `None` if the pair is syscall-bound or blocked.
    occupied_cpu: Option<usize>,
}

/// The cycle counter at the events of one turn of the stub's.
pub struct Timing {
    pub given_at: u64,
    /// Stale, and earlier than `given_at`, unless the stub had yielded or slept.
    pub woke_at: u64,
    pub reported_at: u64,
}

impl Placement {
    pub fn new() -> Self {
        Self {
            mean_work: 2 * SYSCALL_BOUND.0,
            is_syscall_bound: false,
            turn_since: arch::rough_cycles(),
            turns_since_late: u32::MAX,
            misplaced_since: None,
            is_busy: false,
            spins_to_skip: 1,
            backoff: 1,
            occupied_cpu: None,
        }
    }

    /// Sets whether the pair counts as wanting a processor. Returns whether that has changed.
    pub fn set_busy(&mut self, all: &Processors, busy: bool) -> bool {
        let has_changed = std::mem::replace(&mut self.is_busy, busy) != busy;
        if has_changed {
            all.count_busy(busy);
            self.misplaced_since = None;
            all.set_occupied_cpu(&mut self.occupied_cpu, None);
            self.turn_since = arch::rough_cycles().saturating_sub(SLEEP);
        }
        has_changed
    }

    /// Updates the statistics when the Sentry gets its turn.
    pub fn note_turn(&mut self, all: &Processors, timing: Timing) {
        let Timing { given_at, woke_at, reported_at } = timing;
        let (now, taken_at) = (arch::rough_cycles(), woke_at.max(given_at));
        let ours = given_at.saturating_sub(std::mem::replace(&mut self.turn_since, now));
        let work = ours.saturating_add(reported_at.saturating_sub(taken_at)).min(2 * LATE);
        self.mean_work = (self.mean_work * (MEAN_TURNS - 1) + work) / MEAN_TURNS;
        self.is_syscall_bound =
            self.mean_work < if self.is_syscall_bound { SYSCALL_BOUND.1 } else { SYSCALL_BOUND.0 };

        let delay = (taken_at - given_at).max(now.saturating_sub(reported_at));
        self.turns_since_late = self.turns_since_late.saturating_add(1);
        if delay > LATE {
            all.note_delay(now, delay, std::mem::take(&mut self.turns_since_late) <= FEW_TURNS);
        }
    }

    fn belongs_together(&self, all: &Processors) -> bool {
        if self.is_syscall_bound { !all.has_two_free() } else { all.is_crowded(self.turn_since) }
    }

    /// Moves the calling thread, and perhaps the stub's thread, to the processors where they
    /// belong. The host does not know that the two are a pair, and is slow to spread out threads
    /// that never sleep. Returns the stub's new processor if the stub was moved.
    pub fn rebalance(&mut self, all: &Processors, stub: HostPid, stub_cpu: usize) -> Option<usize> {
        let occupied_cpu = Some(stub_cpu).filter(|_| !self.is_syscall_bound);
        all.set_occupied_cpu(&mut self.occupied_cpu, occupied_cpu);
        let (together, emptier) =
            (self.belongs_together(all), self.occupied_cpu.and_then(|own| all.emptier_than(own)));
        let is_misplaced = emptier.is_some() || together != (current_cpu() == Some(stub_cpu));
        let since = self.misplaced_since.take().unwrap_or(self.turn_since);
        let is_urgent = together || emptier.is_some();
        let grace = if is_urgent { BEFORE_MOVING_TOGETHER } else { BEFORE_MOVING_APART };
        if !is_misplaced || self.turn_since.saturating_sub(since) < grace {
            self.misplaced_since = is_misplaced.then_some(since);
            return None;
        }
        let moved = emptier.filter(|&cpu| all.move_to(stub, cpu));
        match moved.or(together.then_some(stub_cpu)) {
            Some(cpu) => all.move_to(CURRENT_THREAD, cpu),
            None => all.move_off(CURRENT_THREAD, stub_cpu),
        };
        if moved.is_some() {
            all.set_occupied_cpu(&mut self.occupied_cpu, moved);
        }
        moved
    }

    /// The spin budget for both the calling thread and a stub that last ran on `stub_cpu`.
    pub fn spin_budget(&self, all: &Processors, stub_cpu: usize) -> SpinBudget {
        let wanted = match () {
            _ if current_cpu() == Some(stub_cpu) => SpinBudget::YIELD_ONLY,
            _ if self.belongs_together(all) => SpinBudget::SHORT_SPIN,
            _ => SpinBudget::SPIN,
        };
        self.without_yields_if_hogged(all, wanted)
    }

    /// Polls `is_over`, which another guest thread makes true, if such threads have lately answered
    /// at once. Each yield in vain costs two context switches, since the stub yields too.
    pub fn spin_for_other_thread(
        &mut self,
        all: &Processors,
        slot: &Slot,
        is_over: impl Fn() -> bool,
    ) {
        if self.spins_to_skip > 0 {
            self.spins_to_skip -= 1;
        } else if self.without_yields_if_hogged(all, SpinBudget::YIELD_ONLY).wait(slot, is_over) {
            self.backoff = 0;
        } else {
            self.spins_to_skip = self.backoff;
            self.backoff = (2 * self.backoff + 1).min(MOST_SKIPPED_SPINS);
        }
    }

    fn without_yields_if_hogged(&self, all: &Processors, wanted: SpinBudget) -> SpinBudget {
        if all.has_hogs(self.turn_since) { SpinBudget { yields: 0, ..wanted } } else { wanted }
    }
}
