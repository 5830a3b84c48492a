//! `/proc` and `/sys`.
//!
//! Each is a constant tree of `Entry`s in which a file is a function that renders
//! it. Nothing is stored or cached, and nothing here comes from the host's `/proc` but the
//! description of a processor.

mod caches;
mod cgroup;
mod config;
mod descriptors;
mod entry;
mod hardware;
mod hiding;
mod interfaces;
mod keys;
mod machine;
mod map_files;
mod maps;
mod memory;
mod memory_use;
mod mounts;
mod namespaces;
mod net_counters;
mod net_sysctl;
mod network;
mod node;
mod numbers;
mod process;
mod route;
mod settings;
mod status;
mod sysctl;
mod sysfs;
mod sysvipc;
mod text;
mod time_offsets;

use std::sync::Arc;

use ravelin_abi::{Result, raw};

use self::entry::{Entry, Numbered};
pub(crate) use self::memory::{OpenMemory, OpenPageMap};
pub use self::node::process_of;
pub(crate) use self::node::{Node, Rendered};
use crate::CurrentTask;
use crate::vfs::Inode;

static PROC: Entry = Entry::folder("", ENTRIES).and(&Numbered {
    list: process::all,
    find: process::find,
    each: process::PROCESS,
});

const ENTRIES: &[Entry] = &[
    Entry::global("buddyinfo", memory_use::buddyinfo),
    Entry::fixed("cgroups", cgroup::CONTROLLERS),
    Entry::fixed("cmdline", "\n"),
    Entry::global("config.gz", config::compressed).plain(),
    Entry::global("cpuinfo", machine::cpuinfo),
    hardware::DEVICES,
    hardware::DISKSTATS,
    Entry::fixed("execdomains", "0-0\tLinux           \t[kernel]\n"),
    Entry::global("filesystems", mounts::file_systems),
    hardware::INTERRUPTS,
    Entry::of_task("key-users", keys::users),
    Entry::of_task("keys", keys::keys),
    Entry::global("loadavg", machine::loadavg),
    Entry::of_task("locks", descriptors::locks),
    Entry::global("meminfo", memory_use::meminfo),
    hardware::MISC,
    Entry::fixed("modules", ""),
    Entry::link("mounts", |_, _| Ok("self/mounts".into())),
    Entry::link("net", |_, _| Ok("self/net".into())),
    hardware::PARTITIONS,
    Entry::link("self", process::own_process),
    hardware::SOFTIRQS,
    Entry::of_task("stat", machine::stat),
    Entry::fixed("swaps", "Filename\t\t\t\tType\t\tSize\t\tUsed\t\tPriority\n"),
    Entry::folder("sys", sysctl::ENTRIES).plain(),
    Entry::folder("sysvipc", sysvipc::ENTRIES),
    Entry::link("thread-self", process::own_thread),
    hardware::TTY,
    Entry::of_task("uptime", machine::uptime),
    Entry::global("version", machine::version),
    Entry::global("vmstat", memory_use::vmstat),
    Entry::global("zoneinfo", memory_use::zoneinfo),
];

/// The root of a new `/proc`.
pub fn proc(task: &CurrentTask) -> Arc<Inode> {
    node::root(task, &task.kernel().vfs().new_file_system("proc", raw::PROC_SUPER_MAGIC), &PROC)
}

/// Writes to a file below `/proc/sys`, whether or not that is mounted or writable anywhere.
pub fn apply_setting(task: &CurrentTask, path: &str, value: &[u8]) -> Result<()> {
    node::store(task, &PROC, &format!("sys/{path}"), value)
}

/// As [`proc`], with the options of a mount.
pub(crate) fn proc_with(task: &CurrentTask, options: &crate::fs::Options) -> Result<Arc<Inode>> {
    let root = proc(task);
    root.ops().reconfigure(task, options).and(Ok(root))
}

/// The files of the root control group that have the sandbox's limits and usage.
pub(crate) fn limits(task: &CurrentTask) -> Node {
    Node::root(task, &cgroup::ROOT)
}

/// The root of a new `/sys`.
pub fn sys(task: &CurrentTask) -> Arc<Inode> {
    node::root(task, &task.kernel().vfs().new_file_system("sysfs", raw::SYSFS_MAGIC), &sysfs::ROOT)
}
