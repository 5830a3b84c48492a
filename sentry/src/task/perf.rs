//! Counters of what threads use: perf_event_open(2), for software events, with no sampling.
//!
//! Nothing is counted as it happens. A counter keeps each thread's last reading, and adds the
//! difference when it is read, switched on or off, or loses the thread. A reading may take a round
//! trip to the launcher, so it is taken with no lock held.

use std::sync::{Arc, Weak};
use std::time::Duration;

use ravelin_abi::fs::OpenFlags;
use ravelin_abi::perf::{self, PerfAttr, ReadFormat};
use ravelin_abi::poll::Events;
use ravelin_abi::process::Caps;
use ravelin_abi::{Errno, GuestAddr, Result};
use zerocopy::IntoBytes;

use super::{CurrentTask, Task};
use crate::snapshot::Persist;
use crate::sync::Mutex;
use crate::vfs::{Anonymous, File, FileOps, Location, Shape};

/// How many counters one thread may have.
const MOST_PER_THREAD: usize = 64;

#[derive(Persist)]
pub struct PerfEvent {
    counter: Arc<Counter>,
    id: u64,
}

/// The counters that count a thread.
#[derive(Default, Persist)]
pub(super) struct Counters(Mutex<Vec<Weak<Counter>>>);

#[derive(Persist)]
struct Counter {
    /// As in [`PerfAttr`].
    config: u64,
    options: u64,
    read_format: u64,
    state: Mutex<State>,
}

#[derive(Default, Persist)]
struct State {
    /// What the threads have used while they were counted.
    total: Reading,
    /// The total at the last reset.
    zero: Reading,
    members: Vec<Member>,
}

#[derive(Clone, Persist)]
struct Member {
    task: Arc<Task>,
    last: Reading,
    is_enabled: bool,
    enables_on_exec: bool,
}

#[derive(Clone, Copy, Default, Persist)]
struct Reading {
    time: Duration,
    sleeps: u64,
}

impl Reading {
    fn of(task: &Task) -> Self {
        Self { time: task.cpu_time(), sleeps: task.sleeps() }
    }
}

impl PerfEvent {
    /// Starts to count `target`. The caller has refused what asks for a group or a processor.
    pub fn open(task: &CurrentTask, attr: &PerfAttr, target: &Arc<Task>) -> Result<Arc<File>> {
        let who = task.credentials();
        let is_privileged = who.has(Caps::PERFMON) || who.has(Caps::SYS_ADMIN);
        if !is_privileged && !attr.has(PerfAttr::EXCLUDE_KERNEL) {
            return Err(Errno::EACCES);
        }
        let known = [
            perf::COUNT_CPU_CLOCK,
            perf::COUNT_TASK_CLOCK,
            perf::COUNT_CONTEXT_SWITCHES,
            perf::COUNT_DUMMY,
        ];
        if attr.kind != perf::TYPE_SOFTWARE || !known.contains(&attr.config) {
            return Err(Errno::ENOENT);
        }
        if attr.sample_period != 0 || attr.read_format & u64::from(ReadFormat::GROUP.bits()) != 0 {
            return Err(Errno::EOPNOTSUPP);
        }
        if !is_privileged && task.check_may_trace(target).is_err() {
            return Err(Errno::EACCES);
        }
        if target.exit_status().is_some() {
            return Err(Errno::ESRCH);
        }
        let member = Member {
            task: target.clone(),
            last: Reading::of(target),
            is_enabled: !attr.has(PerfAttr::DISABLED),
            enables_on_exec: attr.has(PerfAttr::ENABLE_ON_EXEC),
        };
        let counter = Arc::new(Counter {
            config: attr.config,
            options: attr.options,
            read_format: attr.read_format,
            state: Mutex::new(State { members: vec![member], ..State::default() }),
        });
        target.counters.add(&counter)?;
        let place = Location::anonymous(task, Anonymous::Other("[perf_event]"));
        let id = place.inode().fs().next_number();
        Ok(File::with_ops(place, OpenFlags::RDWR, Self { counter, id }))
    }
}

impl Counters {
    fn add(&self, counter: &Arc<Counter>) -> Result<()> {
        let mut all = self.0.lock();
        all.retain(|it| it.strong_count() > 0);
        if all.len() >= MOST_PER_THREAD {
            return Err(Errno::ENOSPC);
        }
        all.push(Arc::downgrade(counter));
        Ok(())
    }

    fn all(&self) -> Vec<Arc<Counter>> {
        self.0.lock().iter().filter_map(Weak::upgrade).collect()
    }
}

impl Counter {
    fn has(&self, option: u64) -> bool {
        self.options & option != 0
    }

    /// Brings the total up to date, and then lends the state to `then`.
    fn update<T>(&self, then: impl FnOnce(&mut State) -> T) -> T {
        let tasks: Vec<_> = self.state.lock().members.iter().map(|it| it.task.clone()).collect();
        for task in tasks {
            let now = Reading::of(&task);
            self.state.lock().add(&task, now);
        }
        then(&mut self.state.lock())
    }

    fn remove(&self, task: &Arc<Task>) {
        self.state.lock().members.retain(|it| !Arc::ptr_eq(&it.task, task));
    }

    fn count(&self, state: &State) -> u64 {
        match self.config {
            perf::COUNT_DUMMY => 0,
            // A switch happens in the kernel.
            perf::COUNT_CONTEXT_SWITCHES if self.has(PerfAttr::EXCLUDE_KERNEL) => 0,
            perf::COUNT_CONTEXT_SWITCHES => state.total.sleeps.saturating_sub(state.zero.sleeps),
            _ => state.total.time.saturating_sub(state.zero.time).as_nanos() as u64,
        }
    }
}

impl State {
    fn member(&mut self, task: &Arc<Task>) -> Option<&mut Member> {
        self.members.iter_mut().find(|it| Arc::ptr_eq(&it.task, task))
    }

    /// Takes in a reading of `task`, which another reader may have overtaken.
    fn add(&mut self, task: &Arc<Task>, now: Reading) {
        let Some(Member { last, is_enabled, .. }) = self.member(task) else { return };
        let (time, sleeps) =
            (now.time.saturating_sub(last.time), now.sleeps.saturating_sub(last.sleeps));
        *last = Reading { time: last.time + time, sleeps: last.sleeps + sleeps };
        if *is_enabled {
            self.total.time = self.total.time.saturating_add(time);
            self.total.sleeps = self.total.sleeps.saturating_add(sleeps);
        }
    }

    fn set_enabled(&mut self, is_enabled: bool) {
        self.members.iter_mut().for_each(|it| it.is_enabled = is_enabled);
    }
}

impl FileOps for PerfEvent {
    fn shape(&self) -> Shape {
        Shape::Messages
    }

    fn read(&self, _: &CurrentTask, _: &File, _offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let Self { counter, id } = self;
        let (count, time) =
            counter.update(|it| (counter.count(it), it.total.time.as_nanos() as u64));
        let format = ReadFormat::from_bits_truncate(counter.read_format as u32);
        let fields = [
            (ReadFormat::empty(), count),
            (ReadFormat::TIME_ENABLED, time),
            (ReadFormat::TIME_RUNNING, time),
            (ReadFormat::ID, *id),
            (ReadFormat::LOST, 0),
        ];
        let values: Vec<_> =
            fields.iter().filter(|it| format.contains(it.0)).map(|it| it.1).collect();
        values.write_to_prefix(buffer).map_err(|_| Errno::ENOSPC)?;
        Ok(values.as_bytes().len())
    }

    /// As for any counter that has no buffer of samples.
    fn readiness(&self, _: &CurrentTask) -> Events {
        Events::HUP
    }

    fn ioctl(&self, task: &CurrentTask, _: &File, request: u32, arg: GuestAddr) -> Result<u64> {
        match request {
            perf::IOC_ENABLE => self.counter.update(|it| it.set_enabled(true)),
            perf::IOC_DISABLE => self.counter.update(|it| it.set_enabled(false)),
            perf::IOC_RESET => self.counter.update(|it| it.zero = it.total),
            perf::IOC_ID => task.write(arg.into(), &self.id)?,
            _ => return Err(Errno::ENOTTY),
        }
        Ok(0)
    }
}

impl CurrentTask {
    /// Adds this new thread to those of its parent's counters that follow children.
    pub(super) fn inherit_counters(&self, parent: &Self, is_thread: bool) {
        for counter in parent.task().counters.all() {
            let follows = counter.has(PerfAttr::INHERIT)
                && (is_thread || !counter.has(PerfAttr::INHERIT_THREAD));
            if follows && self.task().counters.add(&counter).is_ok() {
                let mut state = counter.state.lock();
                let model = state.member(parent.task()).cloned();
                let (task, last) = (self.task().clone(), Reading::default());
                state.members.extend(model.map(|model| Member { task, last, ..model }));
            }
        }
    }

    /// Gives each counter of this thread what the thread has used so far.
    pub(super) fn settle_counters(&self) {
        for counter in self.task().counters.all() {
            let time = self.cpu_time().unwrap_or_default();
            counter.state.lock().add(self.task(), Reading { time, sleeps: self.task().sleeps() });
        }
    }

    /// After an `execve`, at which the thread's clock may have jumped to that of its process.
    pub(super) fn restart_counters(&self) {
        for counter in self.task().counters.all() {
            // Whoever opened the counter may not watch a set-uid program.
            if counter.has(PerfAttr::REMOVE_ON_EXEC) || !self.task().is_dumpable() {
                counter.remove(self.task());
                continue;
            }
            let now = Reading::of(self.task());
            if let Some(member) = counter.state.lock().member(self.task()) {
                member.last = now;
                member.is_enabled |= std::mem::take(&mut member.enables_on_exec);
            }
        }
    }

    pub(super) fn leave_counters(&self) {
        self.settle_counters();
        self.task().counters.all().iter().for_each(|it| it.remove(self.task()));
    }
}
