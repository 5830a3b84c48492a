//! The files about the whole machine. It has the host's size, and only the sandbox's load.

use std::time::Duration;

use ravelin_abi::time::ticks;
use ravelin_abi::{PAGE_SIZE, Result};
use ravelin_platform::CpuTime;

use super::text::Text;
use crate::Kernel;
use crate::task::State;
use crate::time::Clock;

/// Repeats the host's first processor, as one core each of a single package.
pub fn cpuinfo(kernel: &Kernel, out: &mut Text) -> Result<()> {
    let machine = kernel.machine();
    for cpu in 0..machine.cpus {
        writeln!(out, "processor\t: {cpu}");
        for (label, value) in machine.cpuinfo.lines().filter_map(|line| line.split_once(':')) {
            match label.trim_end() {
                "processor" => {}
                "core id" | "apicid" | "initial apicid" => writeln!(out, "{label}: {cpu}"),
                "siblings" | "cpu cores" => writeln!(out, "{label}: {}", machine.cpus),
                _ => writeln!(out, "{label}:{value}"),
            }
        }
        writeln!(out);
    }
    Ok(())
}

pub fn meminfo(kernel: &Kernel, out: &mut Text) -> Result<()> {
    let (total, used) = (kernel.machine().memory, kernel.memory_in_use());
    let free = total.saturating_sub(used);
    for (label, bytes) in [
        ("MemTotal:", total),
        ("MemFree:", free),
        ("MemAvailable:", free),
        ("Buffers:", 0),
        ("Cached:", 0),
        ("SwapCached:", 0),
        ("Active:", used),
        ("Inactive:", 0),
        ("SwapTotal:", 0),
        ("SwapFree:", 0),
        ("Dirty:", 0),
        ("AnonPages:", used),
        ("Shmem:", 0),
        ("Slab:", 0),
        ("SReclaimable:", 0),
    ] {
        writeln!(out, "{label:<15} {:8} kB", bytes / 1024);
    }
    Ok(())
}

pub fn vmstat(kernel: &Kernel, out: &mut Text) -> Result<()> {
    let used = kernel.memory_in_use();
    writeln!(out, "nr_free_pages {}", kernel.machine().memory.saturating_sub(used) / PAGE_SIZE);
    writeln!(out, "nr_anon_pages {}", used / PAGE_SIZE);
    writeln!(out, "pgpgin 0\npgpgout 0\npswpin 0\npswpout 0");
    Ok(())
}

/// The host decides where guest code runs, so its time is spread evenly over the processors.
pub fn stat(kernel: &Kernel, out: &mut Text) -> Result<()> {
    let (busy, cpus) = (busy_time(kernel), kernel.machine().cpus);
    let times = [busy.user, busy.system, idle_time(kernel, busy)];
    let mut line = |name: &dyn std::fmt::Display, share: usize| {
        let [user, system, idle] = times.map(|time| ticks(time) / share as u64);
        writeln!(out, "cpu{name} {user} 0 {system} {idle} 0 0 0 0 0 0");
    };
    line(&" ", 1);
    (0..cpus).for_each(|cpu| line(&cpu, cpus));
    let (_, created) = kernel.tasks().statistics();
    writeln!(out, "intr 0\nctxt 0\nbtime {}\nprocesses {created}", boot_time(kernel));
    writeln!(out, "procs_running {}\nprocs_blocked 0", count_threads(kernel).0);
    Ok(())
}

pub fn uptime(kernel: &Kernel, out: &mut Text) -> Result<()> {
    let idle = idle_time(kernel, busy_time(kernel));
    writeln!(out, "{:.2} {:.2}", kernel.uptime().as_secs_f64(), idle.as_secs_f64());
    Ok(())
}

/// Sampling the load would wake an idle sandbox, so all three figures are the mean since boot.
pub fn loadavg(kernel: &Kernel, out: &mut Text) -> Result<()> {
    let load =
        busy_time(kernel).total().div_duration_f64(kernel.uptime().max(Duration::from_secs(1)));
    let ((running, all), (last, _)) = (count_threads(kernel), kernel.tasks().statistics());
    writeln!(out, "{load:.2} {load:.2} {load:.2} {running}/{all} {last}");
    Ok(())
}

pub fn version(_: &Kernel, out: &mut Text) -> Result<()> {
    writeln!(out, "Linux version {} (ravelin) (rustc) {}", Kernel::RELEASE, Kernel::VERSION);
    Ok(())
}

/// In seconds since 1970.
pub fn boot_time(kernel: &Kernel) -> i64 {
    kernel.clocks().read(Clock::Realtime).saturating_sub(kernel.uptime()).as_secs() as i64
}

/// How many threads are running, and how many there are.
fn count_threads(kernel: &Kernel) -> (usize, usize) {
    let threads = kernel.tasks().threads();
    (threads.iter().filter(|thread| thread.state() == State::Running).count(), threads.len())
}

fn busy_time(kernel: &Kernel) -> CpuTime {
    let processes = kernel.tasks().processes();
    let times = processes.iter().map(|process| process.cpu_time() + process.children_usage().cpu);
    times.fold(CpuTime::default(), |sum, time| sum + time)
}

fn idle_time(kernel: &Kernel, busy: CpuTime) -> Duration {
    kernel.uptime().saturating_mul(kernel.machine().cpus as u32).saturating_sub(busy.total())
}
