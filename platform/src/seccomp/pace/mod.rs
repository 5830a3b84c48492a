//! Where the two sides of a mailbox run, and how each waits for its turn.
//!
//! | Wait | Costs | Works |
//! | --- | --- | --- |
//! | Spinning | Less than a host call | While both run at once, on two processors |
//! | Yielding | Several host calls | Unless a hog keeps the processor for milliseconds |
//! | Sleeping | Most | Always |
//!
//! So a pair runs *apart* and spins while there are processors to spare. When there are none it
//! runs *together*, and takes turns on one. The exception is a *chatty* thread, which does less
//! between two syscalls than a hand-over on one processor costs: it is better off with two for half
//! of the time. Each side soon yields if the other is away, so chatty pairs fall into step.
//!
//! All that a stub says here may be a lie, which makes only its own sandbox slower.

mod patience;
mod processors;

pub use self::patience::Patience;
pub use self::processors::Processors;
use self::processors::{CURRENT_THREAD, current_cpu};
use crate::{HostPid, arch};

/// Times are in cycles. A turn is late if it waits this long to be taken: a few hundred microseconds.
const LATE: u64 = 1 << 20;
/// A thread becomes chatty below the first mean time from turn to turn, and stops above the second.
const CHATTY: (u64, u64) = (20 << 10, 30 << 10);
/// About how many turns that is the mean of.
const MEMORY: u64 = 128;
/// What a sleep in the Sentry counts for, however long it was.
const SLEEP: u64 = 48 << 10;
/// How long a pair stays in the wrong place, since a move takes tens of microseconds and the need
/// often passes. To wake an idle processor is dearer still, and no use to a program that soon ends.
const BEFORE_JOINING: u64 = LATE / 4;
const BEFORE_PARTING: u64 = 2 * LATE;
/// A hog lets this many turns through between two late ones, or fewer.
const FEW_TURNS: u32 = 3;

/// What is known of one pair.
pub struct Pace {
    /// The mean time that both sides work from one turn to the next.
    stride: u64,
    is_chatty: bool,
    /// When the Sentry got its turn.
    turn_since: u64,
    turns_since_late: u32,
    /// Since when it has been in the wrong place.
    misplaced_since: Option<u64>,
    is_busy: bool,
    /// The processor that it takes up, unless it is chatty or at rest.
    seat: Option<usize>,
}

/// When the stub did what, in one of its turns.
pub struct Timing {
    pub given_at: u64,
    /// Earlier than that, unless it had yielded or slept.
    pub woke_at: u64,
    pub reported_at: u64,
}

impl Pace {
    pub fn new() -> Self {
        Self {
            stride: 2 * CHATTY.0,
            is_chatty: false,
            turn_since: arch::rough_cycles(),
            turns_since_late: u32::MAX,
            misplaced_since: None,
            is_busy: false,
            seat: None,
        }
    }

    /// Counts the pair among those that want a processor, or not. Says whether that is news.
    pub fn set_busy(&mut self, all: &Processors, busy: bool) -> bool {
        let is_news = std::mem::replace(&mut self.is_busy, busy) != busy;
        if is_news {
            all.count_busy(busy);
            self.misplaced_since = None;
            all.change_seat(&mut self.seat, None);
            self.turn_since = arch::rough_cycles().saturating_sub(SLEEP);
        }
        is_news
    }

    /// Comes as the Sentry gets its turn.
    pub fn note_turn(
        &mut self,
        all: &Processors,
        Timing { given_at, woke_at, reported_at }: Timing,
    ) {
        let (now, taken_at) = (arch::rough_cycles(), woke_at.max(given_at));
        let ours = given_at.saturating_sub(std::mem::replace(&mut self.turn_since, now));
        let work = ours.saturating_add(reported_at.saturating_sub(taken_at)).min(2 * LATE);
        self.stride = (self.stride * (MEMORY - 1) + work) / MEMORY;
        self.is_chatty = self.stride < if self.is_chatty { CHATTY.1 } else { CHATTY.0 };

        let delay = (taken_at - given_at).max(now.saturating_sub(reported_at));
        self.turns_since_late = self.turns_since_late.saturating_add(1);
        if delay > LATE {
            all.note_delay(now, delay, std::mem::take(&mut self.turns_since_late) <= FEW_TURNS);
        }
    }

    fn belongs_together(&self, all: &Processors) -> bool {
        if self.is_chatty { !all.has_two_free() } else { all.is_crowded(self.turn_since) }
    }

    /// Moves the calling thread, and perhaps the stub's, to where they belong. The host does not know
    /// that they are a pair, and is slow to spread threads that never sleep. Gives the stub's new
    /// processor, if it has one.
    pub fn settle(&mut self, all: &Processors, stub: HostPid, stub_cpu: usize) -> Option<usize> {
        all.change_seat(&mut self.seat, Some(stub_cpu).filter(|_| !self.is_chatty));
        let (together, emptier) =
            (self.belongs_together(all), self.seat.and_then(|own| all.emptier_than(own)));
        let is_misplaced = emptier.is_some() || together != (current_cpu() == Some(stub_cpu));
        let since = self.misplaced_since.take().unwrap_or(self.turn_since);
        let grace = if together || emptier.is_some() { BEFORE_JOINING } else { BEFORE_PARTING };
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
            all.change_seat(&mut self.seat, moved);
        }
        moved
    }

    /// The patience for a stub that last ran on `stub_cpu`, and for the calling thread.
    pub fn patience(&self, all: &Processors, stub_cpu: usize) -> Patience {
        let wanted = match () {
            _ if current_cpu() == Some(stub_cpu) => Patience::HAND_OVER,
            _ if self.belongs_together(all) => Patience::GLANCE,
            _ => Patience::SPIN,
        };
        self.mindful(all, wanted)
    }

    /// The patience for another guest thread, which often answers at once.
    pub fn lingering(&self, all: &Processors) -> Patience {
        self.mindful(all, Patience::HAND_OVER)
    }

    fn mindful(&self, all: &Processors, wanted: Patience) -> Patience {
        if all.has_hogs(self.turn_since) { Patience { yields: 0, ..wanted } } else { wanted }
    }
}
