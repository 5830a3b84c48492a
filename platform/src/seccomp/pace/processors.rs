//! The processors that a sandbox may use: who wants them, and moving a thread among them.
//!
//! We count our own threads. Those of others show as turns that are taken late.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

use super::LATE;
use crate::HostPid;

pub const CURRENT_THREAD: HostPid = HostPid(0);

pub struct Processors {
    allowed: CpuSet,
    /// The same, as a list.
    numbers: Vec<usize>,
    /// The guest threads that are neither blocked nor finished.
    busy: AtomicUsize,
    /// Those of them that take up a processor: in all, and by its number.
    seated: AtomicUsize,
    seats: Vec<AtomicUsize>,
    /// Others want the processors.
    strangers: Grudge<32>,
    /// They keep one for as long as the host lets them, so nobody should yield.
    hogs: Grudge<64>,
}

/// Holds while more than one part in `FACTOR` of the recent time was lost. So no more than that is
/// spent on finding out whether the cause is still there.
#[derive(Default)]
struct Grudge<const FACTOR: u64> {
    forgotten_at: AtomicU64,
}

impl<const FACTOR: u64> Grudge<FACTOR> {
    /// About one time slice of the host's.
    const FORGIVEN: u64 = 10 * LATE;

    fn add(&self, now: u64, lost: u64) {
        let owed = self.forgotten_at.load(Relaxed).saturating_sub(now);
        let owed = owed + FACTOR * lost.min(Self::FORGIVEN);
        self.forgotten_at.store(now + owed.min(3 * FACTOR * Self::FORGIVEN), Relaxed);
    }

    fn holds(&self, now: u64) -> bool {
        self.forgotten_at.load(Relaxed) > now + FACTOR * Self::FORGIVEN
    }
}

pub fn current_cpu() -> Option<usize> {
    sched_getcpu().ok()
}

impl Processors {
    pub fn new() -> Self {
        let allowed = sched_getaffinity(Pid::from_raw(CURRENT_THREAD.0)).unwrap_or_default();
        let numbers: Vec<_> =
            (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).collect();
        let seats = (0..numbers.last().map_or(0, |last| last + 1)).map(|_| 0.into()).collect();
        let (busy, seated, strangers, hogs) = Default::default();
        Self { allowed, numbers, busy, seated, seats, strangers, hogs }
    }

    pub(super) fn count_busy(&self, busy: bool) {
        match busy {
            true => self.busy.fetch_add(1, Relaxed),
            false => self.busy.fetch_sub(1, Relaxed),
        };
    }

    pub(super) fn change_seat(&self, seat: &mut Option<usize>, new: Option<usize>) {
        let new = new.filter(|&cpu| cpu < self.seats.len());
        if *seat != new {
            let counters = |cpu: usize| [&self.seated, &self.seats[cpu]];
            seat.map(counters).into_iter().flatten().for_each(|it| _ = it.fetch_sub(1, Relaxed));
            new.map(counters).into_iter().flatten().for_each(|it| _ = it.fetch_add(1, Relaxed));
            *seat = new;
        }
    }

    pub(super) fn note_delay(&self, now: u64, delay: u64, is_by_hog: bool) {
        self.strangers.add(now, delay);
        if is_by_hog {
            self.hogs.add(now, delay);
        }
    }

    /// Whether there are not two for each busy thread.
    pub(super) fn is_crowded(&self, now: u64) -> bool {
        self.busy.load(Relaxed) * 2 > self.numbers.len() || self.strangers.holds(now)
    }

    /// Whether there are two that only chatty threads of ours want.
    pub(super) fn has_two_free(&self) -> bool {
        self.seated.load(Relaxed) + 2 <= self.numbers.len()
    }

    pub(super) fn has_hogs(&self, now: u64) -> bool {
        self.hogs.holds(now)
    }

    /// One to which a thread on `cpu` should move. The search starts there, since other sandboxes
    /// make it too.
    pub(super) fn emptier_than(&self, cpu: usize) -> Option<usize> {
        let most = self.seats[cpu].load(Relaxed).checked_sub(2)?;
        let (before, after) = self.numbers.split_at(self.numbers.partition_point(|&it| it <= cpu));
        after.iter().chain(before).copied().find(|&other| self.seats[other].load(Relaxed) <= most)
    }

    /// Says whether it has moved. Only a Sentry with a pid namespace may move any but itself.
    pub(super) fn move_to(&self, thread: HostPid, cpu: usize) -> bool {
        let mut only = CpuSet::new();
        self.allowed.is_set(cpu) == Ok(true) && only.set(cpu).is_ok() && self.nudge(thread, &only)
    }

    pub(super) fn move_off(&self, thread: HostPid, cpu: usize) -> bool {
        let mut others = self.allowed;
        others.unset(cpu).is_ok() && self.nudge(thread, &others)
    }

    /// Nothing stays pinned: the host may move the thread again, and its children start free.
    fn nudge(&self, thread: HostPid, to: &CpuSet) -> bool {
        [to, &self.allowed]
            .into_iter()
            .all(|set| sched_setaffinity(Pid::from_raw(thread.0), set).is_ok())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_lost_time_slice_is_forgiven_and_a_second_is_held_against_for_a_while() {
        let (grudge, slice, now) = (Grudge::<8>::default(), Grudge::<8>::FORGIVEN, 1 << 40);
        grudge.add(now, u64::MAX);
        assert!(!grudge.holds(now));
        grudge.add(now, slice);
        assert!(grudge.holds(now + 7 * slice) && !grudge.holds(now + 8 * slice));
        (0..100).for_each(|_| grudge.add(now, slice));
        assert!(!grudge.holds(now + 16 * slice));
    }

    #[test]
    fn threads_spread_until_no_processor_has_two_more_than_another() {
        let seats = (0..6).map(|_| 0.into()).collect();
        let all = Processors { numbers: vec![1, 3, 5], seats, ..Processors::new() };
        let mut threads = [None; 4];
        for seat in &mut threads {
            all.change_seat(seat, Some(3));
            all.change_seat(seat, all.emptier_than(3).or(Some(3)));
        }
        assert_eq!(threads, [3, 5, 1, 3].map(Some));
        assert!(!all.has_two_free());
        threads.iter_mut().for_each(|seat| all.change_seat(seat, Some(usize::MAX)));
        assert!(all.has_two_free());
    }

    #[test]
    fn a_thread_that_was_moved_is_not_pinned() {
        let all = Processors::new();
        assert!(all.move_to(CURRENT_THREAD, all.numbers[0]));
        assert_eq!(sched_getaffinity(Pid::from_raw(0)), Ok(all.allowed));
    }
}
