//! Clocks and timers.

use std::ops::Add;
use std::sync::Weak;
use std::time::Duration;

use ravelin_abi::time::Timespec;

/// A reading of the sandbox's monotonic clock: the time since its boot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instant(pub Duration);

impl Instant {
    /// The time from `earlier` to this, or zero.
    pub fn since(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    fn add(self, time: Duration) -> Self {
        Self(self.0.saturating_add(time))
    }
}

/// The clocks that tell the time, as opposed to measuring CPU use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clock {
    Realtime,
    Monotonic,
}

pub struct Clocks;

impl Clocks {
    pub fn now(&self) -> Instant {
        todo!()
    }

    /// The time of day, for timestamps.
    pub fn realtime(&self) -> Timespec {
        todo!()
    }

    /// When `clock` will show `time`.
    pub fn when(&self, _clock: Clock, _time: Duration) -> Instant {
        todo!()
    }
}

/// Something that a timer sets off.
pub trait Expire: Send + Sync {
    /// Runs on the timer thread with no lock held. It can race with cancelling, so the target
    /// checks its own deadline.
    fn expire(&self, now: Instant);
}

/// The queue of pending timers, served by one thread.
pub struct Timers;

/// A place in the queue of timers. Dropping it cancels the timer.
pub struct Armed;

impl Timers {
    /// Takes only a leaf lock, as does dropping the result.
    pub fn arm(&self, _deadline: Instant, _target: Weak<dyn Expire>) -> Armed {
        todo!()
    }
}
