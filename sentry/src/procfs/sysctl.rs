//! `/proc/sys`: the kernel's limits and names. None can be changed here.

use ravelin_abi::Result;

use super::entry::Entry;
use super::text::Text;
use crate::Kernel;
use crate::mm::Segments;
use crate::task::Tasks;

pub const ENTRIES: &[Entry] = &[
    Entry::folder("fs", FS),
    Entry::folder("kernel", KERNEL),
    Entry::folder("net", super::network::SETTINGS),
    Entry::folder("vm", VM),
];

const FS: &[Entry] = &[
    Entry::number("file-max", i64::MAX as u64),
    Entry::folder(
        "inotify",
        &[
            Entry::number("max_queued_events", 16384),
            Entry::number("max_user_instances", 128),
            Entry::number("max_user_watches", 1 << 17),
        ],
    ),
    Entry::number("nr_open", 1 << 20),
    Entry::number("pipe-max-size", 1 << 20),
];

const KERNEL: &[Entry] = &[
    Entry::number("cap_last_cap", ravelin_abi::raw::CAP_LAST_CAP as u64),
    Entry::global("domainname", |kernel, out| line(out, &kernel.domain_name())),
    Entry::global("hostname", |kernel, out| line(out, &kernel.hostname())),
    Entry::number("ngroups_max", ravelin_abi::raw::NGROUPS_MAX as u64),
    Entry::global("osrelease", |_, out| line(out, Kernel::RELEASE.as_bytes())),
    Entry::fixed("ostype", "Linux\n"),
    Entry::number("overflowgid", 65534),
    Entry::number("overflowuid", 65534),
    Entry::number("pid_max", Tasks::ID_LIMIT as u64),
    Entry::folder("random", &[Entry::global("boot_id", boot_id), Entry::global("uuid", uuid)]),
    Entry::number("shmall", Segments::LIMITS.max_pages),
    Entry::number("shmmax", Segments::LIMITS.max_size),
    Entry::number("shmmni", Segments::LIMITS.max_count),
    Entry::number("threads-max", Tasks::ID_LIMIT as u64),
    Entry::global("version", |_, out| line(out, Kernel::VERSION.as_bytes())),
];

const VM: &[Entry] = &[
    Entry::number("max_map_count", 65530),
    Entry::number("mmap_min_addr", ravelin_platform::GUEST_RANGE.start.0),
    Entry::number("overcommit_memory", 0),
];

fn line(out: &mut Text, bytes: &[u8]) -> Result<()> {
    out.push_line(bytes);
    Ok(())
}

fn boot_id(kernel: &Kernel, out: &mut Text) -> Result<()> {
    write_uuid(kernel.boot_id()?, out)
}

fn uuid(kernel: &Kernel, out: &mut Text) -> Result<()> {
    let mut bytes = [0; 16];
    kernel.random(&mut bytes)?;
    write_uuid(bytes, out)
}

/// As version 4 of RFC 9562.
fn write_uuid(mut bytes: [u8; 16], out: &mut Text) -> Result<()> {
    bytes[6] = bytes[6] & 0x0f | 0x40;
    bytes[8] = bytes[8] & 0x3f | 0x80;
    for (index, byte) in bytes.iter().enumerate() {
        write!(out, "{}{byte:02x}", if [4, 6, 8, 10].contains(&index) { "-" } else { "" });
    }
    line(out, b"")
}
