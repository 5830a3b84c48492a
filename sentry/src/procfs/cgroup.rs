//! The control group file system: one group, which is the whole sandbox and cannot be changed.

use ravelin_abi::Result;

use super::entry::{Entry, Subject};
use super::process;
use super::text::Text;
use crate::Kernel;

pub static ROOT: Entry = Entry::folder(
    "",
    &[
        Entry::fixed("cgroup.controllers", "cpu memory pids\n"),
        Entry::of_task("cgroup.procs", processes),
        Entry::fixed("cgroup.subtree_control", ""),
        Entry::fixed("cgroup.type", "domain\n"),
        Entry::global("cpu.max", cpu_limit),
        Entry::global("memory.current", memory_used),
        Entry::global("memory.max", |kernel, out| limit(kernel.group_limits().memory, out)),
        Entry::global("pids.current", task_count),
        Entry::global("pids.max", |kernel, out| limit(kernel.group_limits().tasks, out)),
    ],
);

fn limit(value: Option<u64>, out: &mut Text) -> Result<()> {
    out.push_line(value.map_or("max".into(), |value| value.to_string()).as_bytes());
    Ok(())
}

fn cpu_limit(kernel: &Kernel, out: &mut Text) -> Result<()> {
    match kernel.group_limits().cpu {
        Some((quota, period)) => writeln!(out, "{quota} {period}"),
        None => writeln!(out, "max 100000"),
    }
    Ok(())
}

fn memory_used(kernel: &Kernel, out: &mut Text) -> Result<()> {
    let used = kernel.memory_use();
    limit(Some(used.private + used.files), out)
}

fn task_count(kernel: &Kernel, out: &mut Text) -> Result<()> {
    let (threads, namespace) = (kernel.tasks().threads(), &kernel.namespaces().pid_for_children);
    limit(Some(threads.iter().filter_map(|it| namespace.number_of(it.tid())).count() as u64), out)
}

fn processes(it: &Subject, out: &mut Text) -> Result<()> {
    process::all(it.reader, it.scope)?.iter().for_each(|number| writeln!(out, "{number}"));
    Ok(())
}
