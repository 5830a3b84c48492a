//! What a thread has asked of the scheduler: sched(7).
//!
//! It is checked, kept, inherited and reported as in Linux. The host does the scheduling, and is
//! not told.

use std::time::Duration;

use ravelin_abi::process::{Caps, Resource};
use ravelin_abi::{Errno, Result, raw};

use super::{CurrentTask, Task};
use crate::mm::NodePolicy;

#[derive(Clone, Copy, Debug)]
pub struct Scheduling {
    pub nice: i32,
    pub policy: u32,
    pub priority: i32,
    pub reset_on_fork: bool,
    /// The processors that it may use, of those that exist.
    pub affinity: [u64; Self::AFFINITY_WORDS],
    pub timer_slack: Duration,
    pub node_policy: NodePolicy,
}

impl Default for Scheduling {
    fn default() -> Self {
        Self {
            nice: 0,
            policy: raw::SCHED_NORMAL,
            priority: 0,
            reset_on_fork: false,
            affinity: [u64::MAX; _],
            timer_slack: Duration::from_micros(50),
            node_policy: NodePolicy::default(),
        }
    }
}

impl Scheduling {
    pub const AFFINITY_WORDS: usize = 16;

    /// The lowest and highest priority of a policy.
    pub fn priorities(policy: u32) -> Result<(i32, i32)> {
        match policy {
            raw::SCHED_FIFO | raw::SCHED_RR => Ok((1, 99)),
            raw::SCHED_NORMAL | raw::SCHED_BATCH | raw::SCHED_IDLE | raw::SCHED_DEADLINE => {
                Ok((0, 0))
            }
            _ => Err(Errno::EINVAL),
        }
    }

    /// The processors that it may use, on a machine that has `count`.
    pub fn cpus(&self, count: usize) -> impl Iterator<Item = usize> {
        (0..count.min(Self::AFFINITY_WORDS * 64))
            .filter(|cpu| self.affinity[cpu / 64] >> (cpu % 64) & 1 != 0)
    }

    pub(super) fn for_child(self) -> Self {
        match self.reset_on_fork {
            true => Self {
                nice: self.nice.max(0),
                affinity: self.affinity,
                node_policy: self.node_policy,
                ..Self::default()
            },
            false => self,
        }
    }
}

impl Task {
    pub fn scheduling(&self) -> Scheduling {
        *self.scheduling.lock()
    }

    pub fn set_scheduling(&self, scheduling: Scheduling) {
        *self.scheduling.lock() = scheduling;
    }
}

impl CurrentTask {
    pub fn yield_now(&self) {
        std::thread::yield_now();
    }

    fn check_may_schedule(&self, target: &Task) -> Result<()> {
        let (who, owner) = (self.credentials(), target.credentials().uid);
        let is_own = [owner.real, owner.effective].contains(&who.uid.effective);
        if is_own { Ok(()) } else { who.require(Caps::SYS_NICE) }
    }

    pub fn set_nice(&self, target: &Task, nice: i32) -> Result<()> {
        self.check_may_schedule(target)?;
        let (nice, old) = (nice.clamp(-20, 19), target.scheduling());
        let is_within_limit = (20 - nice) as u64 <= target.process().limit(Resource::Nice).soft;
        if nice < old.nice && !is_within_limit && !self.credentials().has(Caps::SYS_NICE) {
            return Err(Errno::EACCES);
        }
        target.set_scheduling(Scheduling { nice, ..old });
        Ok(())
    }

    /// `policy` may have `SCHED_RESET_ON_FORK` in it.
    pub fn set_policy(&self, target: &Task, policy: u32, priority: i32) -> Result<()> {
        let reset_on_fork = policy & raw::SCHED_RESET_ON_FORK != 0;
        let policy = policy & !raw::SCHED_RESET_ON_FORK;
        let (lowest, highest) = Scheduling::priorities(policy)?;
        if !(lowest..=highest).contains(&priority) || policy == raw::SCHED_DEADLINE {
            return Err(Errno::EINVAL);
        }
        self.check_may_schedule(target)?;
        let (old, limit) =
            (target.scheduling(), target.process().limit(Resource::RealtimePriority));
        if (priority > old.priority && priority as u64 > limit.soft)
            || (old.reset_on_fork && !reset_on_fork)
        {
            self.credentials().require(Caps::SYS_NICE)?;
        }
        target.set_scheduling(Scheduling { policy, priority, reset_on_fork, ..old });
        Ok(())
    }

    pub fn set_affinity(
        &self,
        target: &Task,
        affinity: [u64; Scheduling::AFFINITY_WORDS],
    ) -> Result<()> {
        self.check_may_schedule(target)?;
        let new = Scheduling { affinity, ..target.scheduling() };
        new.cpus(self.kernel().machine().cpus).next().ok_or(Errno::EINVAL)?;
        target.set_scheduling(new);
        Ok(())
    }
}
