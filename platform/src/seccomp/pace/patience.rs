//! How long one side of a mailbox waits before it sleeps. `stub.S` has the same loop.

use std::{hint, thread};

use crate::seccomp::mailbox::Slot;

/// Look `spins` more times, and do so again after each of `yields` yields.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Patience {
    pub spins: u32,
    pub yields: u32,
}

impl Patience {
    pub const NONE: Self = Self { spins: 0, yields: 0 };
    /// Whoever we wait for needs this processor.
    pub(super) const HAND_OVER: Self = Self { spins: 0, yields: 8 };
    /// Others need it. The spins take about as long as a context switch.
    pub(super) const GLANCE: Self = Self { spins: 100, yields: 8 };
    /// The spins take about as long as a sleep and a wake-up, and all rounds as a request to the gofer.
    pub(super) const SPIN: Self = Self { spins: 600, yields: 16 };

    /// Whether a round trip is cheaper than a host call.
    pub fn is_quick(self) -> bool {
        self.spins > 0
    }

    /// For while the other side is away. With no yields, that is asleep and has just been woken.
    fn curtailed(self) -> Self {
        if self.yields == 0 {
            self
        } else {
            Self { spins: self.spins.min(Self::GLANCE.spins), ..self }
        }
    }

    /// Waits until `is_over`, and says whether that came in time. Meanwhile the stub of `slot` is
    /// told not to spin for long when we are away.
    pub fn wait(self, slot: &Slot, is_over: impl Fn() -> bool) -> bool {
        let curtailed = self.curtailed();
        for round in 0..=self.yields {
            if round > 0 {
                thread::yield_now();
                slot.advise(self);
            }
            for spin in 0..=self.spins {
                if is_over() {
                    return true;
                } else if spin >= curtailed.spins && slot.stub_is_away() {
                    break;
                }
                hint::spin_loop();
            }
            slot.advise(curtailed);
        }
        false
    }
}
