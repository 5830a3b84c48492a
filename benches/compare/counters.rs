//! The context switches and host syscalls of all the processes in the benchmark's cgroup.
//!
//! While the counters exist, every syscall on the host is slower, so nothing is timed meanwhile.

use std::fs::{self, File};
use std::io;
use std::process::Command;

use perf_event::events::Software;
use perf_event::{Builder, Counter};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::about;
use crate::meter::CpuMeter;
use crate::stopwatch::Guests;

/// Not `sys_enter`, which comes after seccomp and so misses the calls that a filter catches.
const SYSCALL_TRACEPOINT: &str = "/sys/kernel/tracing/events/raw_syscalls/sys_exit/id";
const PERF_TYPE_TRACEPOINT: u32 = 2;

pub struct Counts {
    pub switches: f64,
    pub syscalls: f64,
}

/// A cgroup needs a counter on each processor.
pub struct Counters {
    switches: Vec<Counter>,
    syscalls: Vec<Counter>,
}

impl Counters {
    pub fn open(meter: &CpuMeter) -> io::Result<Self> {
        let cgroup = File::open(meter.cgroup().ok_or_else(|| io::Error::other("no cgroup"))?)?;
        let id = fs::read_to_string(SYSCALL_TRACEPOINT).map_err(about(SYSCALL_TRACEPOINT))?;
        let id = id.trim().parse().map_err(io::Error::other)?;
        let switches = || Builder::new().kind(Software::CONTEXT_SWITCHES).observe_cgroup(&cgroup);
        let syscalls = || tracepoint(id).observe_cgroup(&cgroup);
        Ok(Self { switches: on_each_cpu(switches)?, syscalls: on_each_cpu(syscalls)? })
    }

    /// The counts for each unit of the guest's work.
    pub fn measure(&mut self, guest: Command) -> io::Result<Counts> {
        let mut guests = Guests::start(vec![guest])?;
        let before = self.read()?;
        let units = guests.work()?.units;
        let after = self.read()?;
        guests.finish()?;
        Ok(Counts {
            switches: (after.switches - before.switches) / units,
            syscalls: (after.syscalls - before.syscalls) / units,
        })
    }

    fn read(&mut self) -> io::Result<Counts> {
        let sum = |all: &mut [Counter]| all.iter_mut().map(Counter::read).sum::<io::Result<u64>>();
        Ok(Counts {
            switches: sum(&mut self.switches)? as f64,
            syscalls: sum(&mut self.syscalls)? as f64,
        })
    }
}

fn tracepoint<'a>(id: u64) -> Builder<'a> {
    let mut event = Builder::new();
    event.attrs_mut().type_ = PERF_TYPE_TRACEPOINT;
    event.attrs_mut().config = id;
    event
}

fn on_each_cpu<'a>(event: impl Fn() -> Builder<'a>) -> io::Result<Vec<Counter>> {
    let open = |cpu| {
        let mut event = event().one_cpu(cpu);
        event.include_kernel().enabled(true);
        event.build().map_err(about("perf_event_open"))
    };
    let allowed = sched_getaffinity(None)?;
    (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).map(open).collect()
}
