//! Lends a machine's vCPUs to its threads.
//!
//! A thread keeps the vCPU that it last ran on, with its floating-point state in it, until another
//! needs it. That is only when a machine can have no more vCPUs. If all of them are running, threads
//! queue, and the first in the queue interrupts the one that has run longest.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use ravelin_abi::{Errno, Result};
use ravelin_platform::monitor::{Monitor, lock};
use ravelin_platform::{FpState, HostPid, Interrupt};

use crate::Model;
use crate::arch::Shim;
use crate::request::{Vcpu, Vm};

/// How long a thread may run while another waits.
const SLICE: Duration = Duration::from_millis(5);

pub struct Pool {
    model: Arc<Model>,
    vm: Vm,
    shim: Shim,
    state: Mutex<State>,
}

struct State {
    seats: Vec<Seat>,
    /// Lowered if the host refuses a vCPU.
    most_seats: usize,
    /// The floating-point state of each thread whose vCPU does not hold it.
    parked: HashMap<HostPid, FpState>,
    queue: VecDeque<Thread>,
}

struct Seat {
    vcpu: Vcpu,
    /// The thread that has had it last.
    owner: HostPid,
    /// Whether the guest thread whose state it holds has ended.
    is_vacant: bool,
    activity: Activity,
    since: Instant,
}

enum Activity {
    Idle,
    /// It is being made ready for its owner, whose slice has not begun.
    Loading,
    Running(Arc<dyn Interrupt>),
}

/// A thread's right to run on a vCPU, until this is dropped.
pub struct Lease<'a> {
    pool: &'a Pool,
    pub vcpu: Vcpu,
}

impl Pool {
    /// Starts with one vCPU, so that a machine that exists can run.
    pub fn new(monitor: &mut Monitor, model: Arc<Model>, vm: Vm, shim: Shim) -> Result<Self> {
        let (most_seats, parked, queue) = (model.limits.vcpus, HashMap::new(), VecDeque::new());
        let state = Mutex::new(State { seats: Vec::new(), most_seats, parked, queue });
        let pool = Self { model, vm, shim, state };
        let seat = pool.new_seat(monitor, 0)?;
        // KVM starts a host thread at the first entry, and may not be allowed one.
        seat.vcpu.rehearse(monitor)?;
        lock(&pool.state).seats.push(seat);
        Ok(pool)
    }

    /// Waits for a vCPU with the state of the thread of `monitor` in it.
    pub fn lease(&self, monitor: &mut Monitor) -> Result<Lease<'_>> {
        let (thread, bell) = (monitor.id(), monitor.interrupter());
        let mut state = lock(&self.state);
        if let Some(index) = state.seat_of(thread)
            && state.queue.is_empty()
            && !state.parked.contains_key(&thread)
        {
            let vcpu = state.seats[index].begin(Activity::Running(bell));
            return Ok(Lease { pool: self, vcpu });
        }
        drop(state);

        // From here on, any failure is the end of the address space.
        monitor.stub().flush()?;
        let lease = self.lease_slowly(monitor).map_err(|errno| match errno {
            Errno::ESRCH => errno,
            _ => monitor.condemn(format!("KVM refuses it a vCPU: {errno}")),
        })?;
        lock(&self.state).seats[lease.vcpu.index].begin(Activity::Running(bell));
        Ok(lease)
    }

    fn lease_slowly(&self, monitor: &mut Monitor) -> Result<Lease<'_>> {
        let (mut state, index) = self.wait_for_seat(monitor);
        let (thread, &Seat { vcpu, owner, is_vacant, .. }) = (monitor.id(), &state.seats[index]);
        if owner != thread && !is_vacant && !state.parked.contains_key(&owner) {
            state.parked.insert(owner, vcpu.fp_state(monitor)?);
        }
        (state.seats[index].owner, state.seats[index].is_vacant) = (thread, false);
        state.seats[index].begin(Activity::Loading);
        let fp = state.parked.remove(&thread);
        drop(state);

        let lease = Lease { pool: self, vcpu };
        if let Some(fp) = fp {
            vcpu.set_fp_area(monitor, &self.model.processor.fp_area(&fp))?;
        }
        if owner != thread {
            // Before Linux 6.13, the first entry from another host thread can take a whole slice.
            vcpu.rehearse(monitor)?;
        }
        Ok(lease)
    }

    fn wait_for_seat(&self, monitor: &mut Monitor) -> (MutexGuard<'_, State>, usize) {
        let (mut state, waiter) = (lock(&self.state), thread::current());
        state.queue.push_back(waiter.clone());
        loop {
            let is_first = state.queue[0].id() == waiter.id();
            if is_first && let Some(index) = self.find_seat(&mut state, monitor) {
                state.queue.pop_front();
                state.wake_first();
                return (state, index);
            }
            let wait = is_first.then(|| state.end_longest_slice());
            drop(state);
            wait.map_or_else(thread::park, thread::park_timeout);
            state = lock(&self.state);
        }
    }

    /// The thread's own, else a vacant one, else a new one, else the one that has been idle longest.
    fn find_seat(&self, state: &mut State, monitor: &mut Monitor) -> Option<usize> {
        let vacant = || state.seats.iter().position(|seat| seat.is_vacant);
        if let free @ Some(_) = state.seat_of(monitor.id()).or_else(vacant) {
            return free;
        }
        let count = state.seats.len();
        if count < state.most_seats {
            match self.new_seat(monitor, count) {
                Ok(seat) => state.seats.push(seat),
                Err(_) => state.most_seats = count,
            }
            return self.find_seat(state, monitor);
        }
        let idle = state.seats.iter().filter(|seat| matches!(seat.activity, Activity::Idle));
        idle.min_by_key(|seat| seat.since).map(|seat| seat.vcpu.index)
    }

    fn new_seat(&self, monitor: &mut Monitor, index: usize) -> Result<Seat> {
        self.shim.add_task(index);
        let vcpu = self.vm.add_vcpu(monitor, index, &self.model.processor)?;
        Ok(Seat {
            vcpu,
            owner: monitor.id(),
            is_vacant: true,
            activity: Activity::Idle,
            since: Instant::now(),
        })
    }

    pub fn fp_state(&self, monitor: &mut Monitor) -> Result<FpState> {
        let (state, thread) = (lock(&self.state), monitor.id());
        match state.parked.get(&thread) {
            Some(parked) => Ok(parked.clone()),
            None => state.seats[state.seat_of(thread).ok_or(Errno::ESRCH)?].vcpu.fp_state(monitor),
        }
    }

    pub fn set_fp_state(&self, thread: HostPid, fp: FpState) {
        lock(&self.state).parked.insert(thread, fp);
    }

    /// For a thread that has ended.
    pub fn forget(&self, thread: HostPid) {
        let mut state = lock(&self.state);
        state.parked.remove(&thread);
        if let Some(index) = state.seat_of(thread) {
            state.seats[index].is_vacant = true;
        }
    }
}

impl State {
    fn seat_of(&self, thread: HostPid) -> Option<usize> {
        self.seats.iter().position(|seat| seat.owner == thread)
    }

    fn wake_first(&self) {
        self.queue.front().inspect(|first| first.unpark());
    }

    /// Interrupts the thread that has run longest if its slice is over. Says when to look again.
    fn end_longest_slice(&self) -> Duration {
        let running = self.seats.iter().filter_map(|seat| match &seat.activity {
            Activity::Running(bell) => Some((seat.since.elapsed(), bell)),
            _ => None,
        });
        match running.max_by_key(|&(time, _)| time) {
            Some((time, _)) if time < SLICE => return SLICE - time,
            Some((_, bell)) => bell.interrupt(),
            None => {}
        }
        SLICE
    }
}

impl Seat {
    fn begin(&mut self, activity: Activity) -> Vcpu {
        (self.activity, self.since) = (activity, Instant::now());
        self.vcpu
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.pool.state);
        state.seats[self.vcpu.index].begin(Activity::Idle);
        state.wake_first();
    }
}
