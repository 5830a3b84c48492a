//! A guest thread on the `kvm` platform.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ravelin_abi::arch::Registers;
use ravelin_abi::{Errno, GuestAddr, Result};
use ravelin_platform::monitor::{Monitor, lock};
use ravelin_platform::{AddressSpace, Change, Context, FpState, Interrupt, Stop, Width};

use crate::Model;
use crate::arch::{Arrival, Exception, RunState, Shim, Tables, Witness};
use crate::memory::{FIRST_PIECE, Memory, Rights};
use crate::pool::Pool;
use crate::request::Vcpu;

/// A thread is given up on once KVM has failed this often to find it a page, with no progress in
/// between and nothing wrong with any of its pages. A race with another thread explains a few.
const MOST_SEARCHES: u32 = 256;

/// What the threads of one address space share. Neither lock is taken with the other held.
struct Machine {
    model: Arc<Model>,
    shim: Shim,
    memory: Mutex<Memory>,
    pool: Pool,
}

pub struct KvmContext {
    monitor: Monitor,
    machine: Arc<Machine>,
    state: Box<RunState>,
}

impl KvmContext {
    /// Makes a machine in `monitor`, whose guest has `rights`.
    pub fn first(mut monitor: Monitor, model: Arc<Model>, rights: Rights) -> Result<Self> {
        let build = || {
            let memory = Memory::new(&mut monitor, rights, model.limits.windows)?;
            let (model, shim) = (model.clone(), memory.shim.clone());
            let pool = Pool::new(&mut monitor, model.clone(), memory.vm, shim.clone())?;
            Ok(Machine { model, shim, memory: Mutex::new(memory), pool })
        };
        let machine = build().map_err(|errno: Errno| {
            tracing::warn!("cannot make a virtual machine: {errno}");
            if errno == Errno::ENOMEM { errno } else { Errno::EAGAIN }
        })?;
        Ok(Self::new(monitor, Arc::new(machine)))
    }

    fn new(monitor: Monitor, machine: Arc<Machine>) -> Self {
        machine.pool.set_fp_state(monitor.id(), FpState::initial());
        Self { monitor, machine, state: Box::new(RunState::new(Tables::root(FIRST_PIECE))) }
    }
}

impl Drop for KvmContext {
    fn drop(&mut self) {
        self.machine.pool.forget(self.monitor.id());
    }
}

/// One run of a thread, on the vCPU that it has been lent.
struct Run<'a> {
    monitor: &'a mut Monitor,
    machine: &'a Machine,
    state: &'a mut RunState,
    vcpu: Vcpu,
    /// Where it was when KVM last could not find it a page, if it is searching for that page.
    stuck_at: Option<Registers>,
    searches: u32,
}

impl Run<'_> {
    fn until_stop(&mut self, registers: &mut Registers) -> Result<Stop> {
        loop {
            let arrival = match Exception::on_entry(registers) {
                Some(exception) => Arrival::Exception(exception),
                None => match self.until_halt(registers)? {
                    Some(arrival) => arrival,
                    None => return Ok(Stop::Interrupted),
                },
            };
            let stop = match arrival {
                Arrival::Syscall => Some(Stop::Syscall),
                Arrival::ForeignSyscall => Some(Stop::ForeignSyscall),
                Arrival::Exception(exception) => self.handle(exception, registers)?,
            };
            if let Some(stop) = stop {
                return Ok(stop);
            }
        }
    }

    /// Gives nothing if the thread was interrupted first.
    fn until_halt(&mut self, registers: &mut Registers) -> Result<Option<Arrival>> {
        let mut was_interrupted = false;
        self.state.load(registers, self.vcpu.index);
        loop {
            match self.vcpu.enter(self.monitor, self.state)? {
                Ok(()) => break,
                Err(Errno::EINTR) => {
                    self.monitor.take_interrupt()?;
                    if !self.state.is_in_transit() {
                        *registers = self.state.registers();
                        return Ok(None);
                    }
                    was_interrupted = true;
                }
                Err(Errno::EFAULT) => self.search()?,
                Err(errno) => {
                    return Err(self.monitor.condemn(format!("KVM cannot run it: {errno}")));
                }
            }
        }
        let arrival = self.state.arrive(&self.machine.shim, self.vcpu.index, registers);
        match arrival.map_err(|diagnosis| self.monitor.condemn(diagnosis))? {
            // Mending this would hide the interrupt. It comes again.
            Arrival::Exception(it) if was_interrupted && it.access().is_some() => Ok(None),
            arrival => Ok(Some(arrival)),
        }
    }

    /// Gives nothing if the thread can go on.
    fn handle(&mut self, exception: Exception, registers: &mut Registers) -> Result<Option<Stop>> {
        let Some(access) = exception.access() else {
            let unheard_of = format!("its vCPU raised {exception:x?} at {}", registers.ip());
            let stop = exception.stop(registers, self)?;
            return stop.map(Some).ok_or_else(|| self.monitor.condemn(unheard_of));
        };
        if self.stuck_at.is_some_and(|stuck| stuck.ip() != registers.ip()) {
            self.end_search();
        }
        match lock(&self.machine.memory).mend(self.monitor, access) {
            Ok(refusal) => {
                Ok(refusal.map(|(signal, code)| exception.fault(signal, code, access.address)))
            }
            Err(Errno::ESRCH) => Err(Errno::ESRCH),
            Err(errno) => Err(self.monitor.condemn(format!("KVM refuses it memory: {errno}"))),
        }
    }

    fn search(&mut self) -> Result<()> {
        let now = self.state.registers();
        self.searches = if self.stuck_at == Some(now) { self.searches + 1 } else { 0 };
        if self.searches == MOST_SEARCHES {
            return Err(self
                .monitor
                .condemn(format!("KVM cannot reach its memory at {}", now.ip())));
        }
        self.end_search();
        lock(&self.machine.memory).begin_search();
        self.stuck_at = Some(now);
        Ok(())
    }

    fn end_search(&mut self) {
        if self.stuck_at.take().is_some() {
            lock(&self.machine.memory).end_search();
        }
    }
}

impl Witness for Run<'_> {
    fn fp_state(&mut self) -> Result<FpState> {
        self.vcpu.fp_state(self.monitor)
    }

    fn read(&mut self, from: GuestAddr, buffer: &mut [u8]) -> Result<()> {
        self.monitor.stub().read(from, buffer)
    }
}

impl Context for KvmContext {
    fn space(&self) -> Arc<dyn AddressSpace> {
        self.monitor.space()
    }

    fn interrupter(&self) -> Arc<dyn Interrupt> {
        self.monitor.interrupter()
    }

    fn run(&mut self, registers: &mut Registers) -> Stop {
        let (machine, state) = (&*self.machine, &mut *self.state);
        self.monitor.run(registers, |monitor, registers| {
            let lease = machine.pool.lease(monitor)?;
            let mut run =
                Run { monitor, machine, state, vcpu: lease.vcpu, stuck_at: None, searches: 0 };
            let stop = run.until_stop(registers);
            run.end_search();
            stop
        })
    }

    fn linger(&mut self, is_over: &dyn Fn() -> bool) {
        self.monitor.stub().linger(is_over);
    }

    fn rest(&mut self, resting: bool) {
        self.monitor.stub().rest(resting);
    }

    fn change(&mut self, changes: &[Change<'_>]) -> Result<()> {
        let mut memory = lock(&self.machine.memory);
        changes.iter().try_for_each(|&change| memory.change(&mut self.monitor, change))
    }

    fn fork(&mut self) -> Result<Box<dyn Context>> {
        let memory = lock(&self.machine.memory);
        let (monitor, rights) = (self.monitor.fork()?, memory.rights.clone());
        drop(memory);
        Ok(Box::new(Self::first(monitor, self.machine.model.clone(), rights)?))
    }

    fn spawn(&mut self) -> Result<Box<dyn Context>> {
        Ok(Box::new(Self::new(self.monitor.spawn()?, self.machine.clone())))
    }

    fn read(&mut self, from: GuestAddr, buffer: &mut [u8]) -> Result<()> {
        self.monitor.stub().read(from, buffer)
    }

    fn write(&mut self, to: GuestAddr, bytes: &[u8]) -> Result<()> {
        self.monitor.stub().write(to, bytes)
    }

    fn write_soon(&mut self, to: GuestAddr, bytes: &[u8]) -> Result<()> {
        self.monitor.stub().write_soon(to, bytes)
    }

    fn flush(&mut self) -> Result<()> {
        self.monitor.stub().flush()
    }

    fn residency(&mut self, start: GuestAddr, pages: &mut [u8]) -> Result<()> {
        self.monitor.stub().residency(start, pages)
    }

    fn compare_exchange(&mut self, at: GuestAddr, width: Width, old: u64, new: u64) -> Result<u64> {
        self.monitor.stub().compare_exchange(at, width, old, new)
    }

    fn fp_state(&mut self) -> Result<FpState> {
        self.machine.pool.fp_state(&mut self.monitor)
    }

    fn set_fp_state(&mut self, state: &FpState) -> Result<()> {
        self.machine.pool.set_fp_state(self.monitor.id(), state.clone());
        Ok(())
    }

    fn cpu_time(&mut self) -> Result<Duration> {
        self.monitor.stub().cpu_time()
    }

    fn recent_cpu_time(&mut self) -> Result<Duration> {
        self.monitor.stub().recent_cpu_time()
    }
}
