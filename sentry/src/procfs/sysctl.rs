//! `/proc/sys`: the kernel's limits and names. A write takes effect at once.
//!
//! To add one, declare it in [`Tunables`](crate::tunables::Tunables) or in its namespace, and list
//! it here with `tunable!`.

use std::sync::atomic::Ordering::Relaxed;

use ravelin_abi::process::Caps;
use ravelin_abi::{Errno, Result, Uid};

use super::entry::{Entry, Subject};
use super::text::Text;
use super::{memory_use, namespaces, numbers};
use crate::limits::ResourceKind;
use crate::namespace::Kind;
use crate::task::Tasks;
use crate::tunables::{INT_MAX, Tunable};
use crate::{CurrentTask, Kernel};

/// A file that shows one of the sandbox's tunables, or fields of a holder reached from the reader.
macro_rules! tunable {
    ($name:literal, $field:ident) => {
        tunable!($name, |task| task.kernel().tunables(), $field)
    };
    ($name:literal, |$task:ident| $holder:expr, $($field:ident),+) => {
        Entry::of_task($name, |it, out| {
            let $task = it.reader;
            show(&[$(&$holder.$field),+], out)
        })
        .writable(|it, text| {
            let $task = it.reader;
            store(&[$(&$holder.$field),+], text)
        })
    };
}
pub(super) use tunable;

/// Limits of the user's IPC namespace, whose root may change them.
macro_rules! ipc_limit {
    ($name:literal, $($field:ident),+) => {
        tunable!($name, |task| task.ipc().limits, $($field),+).owned_by(ipc_root)
    };
}

/// The id of the next object in a table, or -1 for any.
macro_rules! next_id {
    ($name:literal, $table:ident) => {
        Entry::of_task($name, |it, out| {
            writeln!(out, "{}", it.reader.ipc().$table.next_id().unwrap_or(-1));
            Ok(())
        })
        .writable(|it, text| parse_id(text).map(|id| it.reader.ipc().$table.set_next_id(id)))
        .owned_by(ipc_root)
    };
}

/// How many namespaces of a kind the reader's user namespace may have below it.
macro_rules! namespace_limit {
    ($name:literal, $kind:ident) => {
        Entry::of_task($name, |it, out| show_namespace_limit(it, Kind::$kind, out))
            .writable(|it, text| set_namespace_limit(it, Kind::$kind, text))
            .owned_by(resource_admin)
    };
}

/// What an id is shown as in a user namespace that does not map it.
const OVERFLOW_ID: u64 = 65534;

pub const ENTRIES: &[Entry] = &[
    Entry::folder("fs", FS),
    Entry::folder("kernel", KERNEL),
    Entry::folder("net", super::net_sysctl::ENTRIES),
    Entry::folder("user", USER),
    Entry::folder("vm", VM),
];

const FS: &[Entry] = &[
    tunable!("aio-max-nr", aio_max_nr),
    Entry::global("aio-nr", |kernel, out| writeln!(out, "{}", kernel.aio.events())),
    Entry::number("dir-notify-enable", 1),
    Entry::folder(
        "epoll",
        &[Entry::global("max_user_watches", |kernel, out| most(kernel, ResourceKind::Polled, out))],
    ),
    Entry::global("file-max", |kernel, out| most(kernel, ResourceKind::OpenFiles, out)),
    Entry::global("file-nr", open_files),
    Entry::folder("inotify", INOTIFY),
    Entry::folder("mqueue", MQUEUE),
    tunable!("lease-break-time", lease_break_time),
    Entry::number("leases-enable", 1),
    Entry::global("mount-max", |kernel, out| most(kernel, ResourceKind::Mounts, out)),
    tunable!("nr_open", nr_open),
    Entry::number("overflowgid", OVERFLOW_ID),
    Entry::number("overflowuid", OVERFLOW_ID),
    tunable!("pipe-max-size", pipe_max_size).writable(set_pipe_max_size),
    tunable!("protected_fifos", protected_fifos),
    tunable!("protected_hardlinks", protected_hardlinks),
    tunable!("protected_regular", protected_regular),
    tunable!("protected_symlinks", protected_symlinks),
    Entry::number("suid_dumpable", 0),
];

const MQUEUE: &[Entry] = &[
    ipc_limit!("msg_default", msg_default),
    ipc_limit!("msg_max", msg_max),
    ipc_limit!("msgsize_default", msgsize_default),
    ipc_limit!("msgsize_max", msgsize_max),
    ipc_limit!("queues_max", queues_max),
];

const KERNEL: &[Entry] = &[
    Entry::fixed("arch", "x86_64\n"),
    Entry::number("cap_last_cap", ravelin_abi::raw::CAP_LAST_CAP as u64),
    Entry::fixed("core_pattern", "core\n"),
    Entry::number("core_pipe_limit", 0),
    Entry::number("core_uses_pid", 0),
    Entry::number("dmesg_restrict", 1),
    namespaces::DOMAIN_NAME,
    namespaces::HOSTNAME,
    Entry::number("io_uring_disabled", 0),
    Entry::folder("keys", KEYS),
    Entry::number("kptr_restrict", 2),
    next_id!("msg_next_id", queues),
    ipc_limit!("msgmax", msgmax),
    ipc_limit!("msgmnb", msgmnb),
    ipc_limit!("msgmni", msgmni),
    Entry::number("ngroups_max", ravelin_abi::raw::NGROUPS_MAX as u64),
    Entry::global("osrelease", |_, out| out.push_line(Kernel::RELEASE.as_bytes())),
    Entry::fixed("ostype", "Linux\n"),
    Entry::number("overflowgid", OVERFLOW_ID),
    Entry::number("overflowuid", OVERFLOW_ID),
    Entry::number("perf_event_paranoid", 2),
    Entry::number("pid_max", Tasks::ID_LIMIT as u64),
    Entry::folder("pty", PTY),
    Entry::folder("random", RANDOM),
    tunable!("randomize_va_space", randomize_va_space),
    tunable!("sched_rr_timeslice_ms", sched_rr_timeslice_ms),
    Entry::folder("seccomp", &[Entry::fixed("actions_avail", SECCOMP_ACTIONS)]),
    ipc_limit!("sem", semmsl, semmns, semopm, semmni),
    next_id!("sem_next_id", sets),
    next_id!("shm_next_id", segments),
    ipc_limit!("shm_rmid_forced", shm_rmid_forced),
    ipc_limit!("shmall", shmall),
    ipc_limit!("shmmax", shmmax),
    ipc_limit!("shmmni", shmmni),
    Entry::number("tainted", 0),
    tunable!("threads-max", threads_max),
    Entry::global("version", |_, out| out.push_line(Kernel::VERSION.as_bytes())),
];

const SECCOMP_ACTIONS: &str = "kill_process kill_thread trap errno user_notif trace log allow\n";

const PTY: &[Entry] = &[
    Entry::global("max", |kernel, out| most(kernel, ResourceKind::Terminals, out)),
    Entry::global("nr", |kernel, out| {
        writeln!(out, "{}", kernel.limits()[ResourceKind::Terminals].taken())
    }),
];

const KEYS: &[Entry] = &[
    tunable!("maxbytes", keys_maxbytes),
    tunable!("maxkeys", keys_maxkeys),
    tunable!("root_maxbytes", keys_root_maxbytes),
    tunable!("root_maxkeys", keys_root_maxkeys),
];

/// Since Linux 5.18 the pool is always full.
const RANDOM: &[Entry] = &[
    Entry::of_task("boot_id", |it, out| it.reader.kernel().boot_id().map(|id| write_uuid(id, out))),
    Entry::number("entropy_avail", 256),
    Entry::number("poolsize", 256),
    Entry::of_task("uuid", uuid),
];

const INOTIFY: &[Entry] = &[
    tunable!("max_queued_events", inotify_max_queued_events),
    tunable!("max_user_instances", inotify_max_user_instances),
    tunable!("max_user_watches", inotify_max_user_watches),
];

const USER: &[Entry] = &[
    namespace_limit!("max_cgroup_namespaces", Cgroup),
    namespace_limit!("max_ipc_namespaces", Ipc),
    namespace_limit!("max_mnt_namespaces", Mount),
    namespace_limit!("max_net_namespaces", Network),
    namespace_limit!("max_pid_namespaces", Pid),
    namespace_limit!("max_time_namespaces", Time),
    namespace_limit!("max_user_namespaces", User),
    namespace_limit!("max_uts_namespaces", Uts),
];

const VM: &[Entry] = &[
    Entry::number("drop_caches", 0).writable(drop_caches).private(0o200),
    tunable!("max_map_count", max_map_count),
    Entry::number("min_free_kbytes", 0),
    Entry::number("mmap_min_addr", ravelin_platform::GUEST_RANGE.start.0),
    Entry::number("nr_hugepages", 0),
    Entry::number("overcommit_kbytes", 0),
    tunable!("overcommit_memory", overcommit_memory),
    Entry::number("overcommit_ratio", memory_use::OVERCOMMIT_RATIO),
    Entry::number("panic_on_oom", 0),
    tunable!("swappiness", swappiness),
];

fn most(kernel: &Kernel, kind: ResourceKind, out: &mut Text) {
    writeln!(out, "{}", kernel.limits()[kind].most());
}

fn open_files(kernel: &Kernel, out: &mut Text) {
    write!(out, "{}\t0\t", kernel.limits()[ResourceKind::OpenFiles].taken());
    most(kernel, ResourceKind::OpenFiles, out)
}

pub(super) fn show(tunables: &[&Tunable], out: &mut Text) -> Result<()> {
    let values: Vec<_> = tunables.iter().map(|it| it.get().to_string()).collect();
    out.push_line(values.join("\t").as_bytes());
    Ok(())
}

/// Sets as many as there are numbers in `text`, or none if one of them is wrong.
pub(super) fn store(tunables: &[&Tunable], text: &[u8]) -> Result<()> {
    let old: Vec<_> = tunables.iter().map(|it| it.get()).collect();
    let set_all = |values: Vec<_>| tunables.iter().zip(values).try_for_each(|(it, to)| it.set(to));
    set_all(parse(text, tunables.len())?).inspect_err(|_| _ = set_all(old))
}

/// At least one and at most `count` numbers, each written as in C.
pub(super) fn parse(text: &[u8], count: usize) -> Result<Vec<u64>> {
    let words = text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    let numbers = words.take(count).map(numbers::unsigned).collect::<Result<Vec<_>>>()?;
    if numbers.is_empty() { Err(Errno::EINVAL) } else { Ok(numbers) }
}

fn parse_id(text: &[u8]) -> Result<Option<i32>> {
    match text.trim_ascii() {
        b"-1" => Ok(None),
        text => parse(text, 1)?[0].try_into().map(Some).map_err(|_| Errno::EINVAL),
    }
}

fn ipc_root(reader: &CurrentTask) -> Uid {
    reader.ipc().header.owner().and_then(|users| users.root()).unwrap_or_default()
}

/// Whoever may change the limits of its own user namespace sees itself as their owner.
fn resource_admin(reader: &CurrentTask) -> Uid {
    let who = reader.credentials();
    if who.has_here(Caps::SYS_RESOURCE) { who.uid.effective } else { Uid::ROOT }
}

fn show_namespace_limit(it: &Subject, kind: Kind, out: &mut Text) -> Result<()> {
    writeln!(out, "{}", it.reader.credentials().namespace.count(kind).most.load(Relaxed));
    Ok(())
}

fn set_namespace_limit(it: &Subject, kind: Kind, text: &[u8]) -> Result<()> {
    let who = it.reader.credentials();
    who.require_here(Caps::SYS_RESOURCE)?;
    let most = Some(parse(text, 1)?[0]).filter(|&most| most <= INT_MAX).ok_or(Errno::EINVAL)?;
    who.namespace.count(kind).most.store(most, Relaxed);
    Ok(())
}

/// Rounded up as the size of a pipe is.
fn set_pipe_max_size(it: &Subject, text: &[u8]) -> Result<()> {
    let size = parse(text, 1)?[0].checked_next_power_of_two().ok_or(Errno::EINVAL)?;
    it.reader.kernel().tunables().pipe_max_size.set(size.max(ravelin_abi::PAGE_SIZE))
}

/// The page cache is the host's, so there is none to drop.
fn drop_caches(_: &Subject, text: &[u8]) -> Result<()> {
    (1..=4).contains(&parse(text, 1)?[0]).then_some(()).ok_or(Errno::EINVAL)
}

fn uuid(it: &Subject, out: &mut Text) -> Result<()> {
    let mut bytes = [0; 16];
    it.reader.kernel().random(&mut bytes).map(|()| write_uuid(bytes, out))
}

/// As version 4 of RFC 9562.
fn write_uuid(mut bytes: [u8; 16], out: &mut Text) {
    bytes[6] = bytes[6] & 0x0f | 0x40;
    bytes[8] = bytes[8] & 0x3f | 0x80;
    for (index, byte) in bytes.iter().enumerate() {
        write!(out, "{}{byte:02x}", if [4, 6, 8, 10].contains(&index) { "-" } else { "" });
    }
    writeln!(out);
}
