//! The files of the root control group that show the limits and usage of the sandbox or, in a pod, of
//! the reader's container. None can be changed.

use ravelin_abi::Result;

use super::entry::{Entry, Subject};
use super::text::Text;
use crate::CurrentTask;
use crate::load::MemoryUse;

pub static ROOT: Entry = Entry::folder("", FILES);

const FILES: &[Entry] = &[
    Entry::of_reader("cpu.max", cpu_limit),
    Entry::of_reader("cpu.stat", cpu_used),
    Entry::of_reader("memory.current", memory_used),
    Entry::fixed("memory.high", "max\n"),
    Entry::of_reader("memory.max", |reader, out| limit(reader.shown_limits().memory, out)),
    Entry::of_reader("memory.stat", memory_details),
    Entry::number("memory.swap.current", 0),
    Entry::number("memory.swap.max", 0),
    Entry::of_reader("pids.current", |reader, out| writeln!(out, "{}", reader.shown_task_count())),
    Entry::of_reader("pids.max", |reader, out| limit(reader.shown_limits().tasks, out)),
];

/// `/proc/cgroups`, where Java learns that there are controllers, and that none is of version 1.
pub const CONTROLLERS: &str = "#subsys_name\thierarchy\tnum_cgroups\tenabled
cpuset\t0\t1\t1
cpu\t0\t1\t1
cpuacct\t0\t1\t1
blkio\t0\t1\t1
memory\t0\t1\t1
pids\t0\t1\t1
";

fn limit(value: Option<u64>, out: &mut Text) {
    out.push_line(value.map_or("max".into(), |value| value.to_string()).as_bytes());
}

fn cpu_limit(reader: &CurrentTask, out: &mut Text) {
    match reader.shown_limits().cpu {
        Some((quota, period)) => writeln!(out, "{quota} {period}"),
        None => writeln!(out, "max 100000"),
    }
}

fn memory_used(reader: &CurrentTask, out: &mut Text) {
    let used = reader.present_memory_use();
    writeln!(out, "{}", used.private + used.files);
}

fn memory_details(reader: &CurrentTask, out: &mut Text) {
    let MemoryUse { private, files, .. } = reader.present_memory_use();
    writeln!(out, "anon {private}\nfile {files}\nshmem {files}");
    writeln!(out, "inactive_anon 0\nactive_anon {}", private + files);
    writeln!(out, "inactive_file 0\nactive_file 0");
}

fn cpu_used(reader: &CurrentTask, out: &mut Text) {
    let used = reader.shown_cpu_time();
    for (label, time) in [("usage", used.total()), ("user", used.user), ("system", used.system)] {
        writeln!(out, "{label}_usec {}", time.as_micros());
    }
}

/// `/proc/PID/cgroup`.
pub fn membership(it: &Subject, out: &mut Text) -> Result<()> {
    out.push_line(&crate::cgroup::describe(it.reader, it.task.process()));
    Ok(())
}
