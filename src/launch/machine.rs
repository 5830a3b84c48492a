//! What the Sentry needs to know about the host, and cannot find out once it is confined.

use std::fs::File;
use std::io::{BufRead, BufReader};

use ravelin_sentry::Machine;
use rustix::process::{Resource, getrlimit};

use crate::spec::Limits;

pub fn describe(limits: &Limits) -> Machine {
    let host = rustix::system::sysinfo();
    let cpus = rustix::thread::sched_getaffinity(None).map_or(1, |set| set.count() as usize);
    Machine {
        // Programs start a thread for each processor that they see.
        cpus: limits.cpus.map_or(cpus, |limit| cpus.min(limit.ceil() as usize)),
        descriptors: getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX),
        memory: host.totalram * u64::from(host.mem_unit),
        cpuinfo: first_processor().unwrap_or_default(),
    }
}

/// The host renders only as many entries as are read, and each takes it a while.
fn first_processor() -> Option<String> {
    let lines = BufReader::with_capacity(512, File::open("/proc/cpuinfo").ok()?).lines();
    let entry = lines.map_while(Result::ok).take_while(|line| !line.is_empty());
    Some(entry.map(|line| line + "\n").collect())
}
