//! The files about devices and interrupts. The sandbox has no disk and takes no interrupt, so most
//! are only their headings, which is what programs such as `vmstat -d` and `mpstat` need.

use ravelin_abi::fs::DeviceId;

use super::entry::Entry;
use super::text::Text;
use crate::limits::ResourceKind;
use crate::{Kernel, tty};

pub const DEVICES: Entry = Entry::fixed(
    "devices",
    "Character devices:\n  1 mem\n  5 /dev/tty\n  5 /dev/console\n  5 /dev/ptmx\n 10 misc\n\
     128 ptm\n136 pts\n\nBlock devices:\n",
);
pub const DISKSTATS: Entry = Entry::fixed("diskstats", "");
pub const INTERRUPTS: Entry =
    Entry::global("interrupts", |kernel, out| processors(kernel, 11, out));
pub const MISC: Entry = Entry::fixed("misc", "229 fuse\n");
pub const PARTITIONS: Entry = Entry::fixed("partitions", "major minor  #blocks  name\n\n");
pub const SOFTIRQS: Entry = Entry::global("softirqs", soft_interrupts);
pub const TTY: Entry = Entry::folder(
    "tty",
    &[Entry::global("drivers", terminal_drivers), Entry::fixed("ldiscs", "n_tty       0\n")],
);

/// In the order of their numbers.
pub const SOFT_INTERRUPTS: [&str; 10] =
    ["HI", "TIMER", "NET_TX", "NET_RX", "BLOCK", "IRQ_POLL", "TASKLET", "SCHED", "HRTIMER", "RCU"];

fn processors(kernel: &Kernel, indent: usize, out: &mut Text) {
    write!(out, "{:indent$}", "");
    (0..kernel.machine().cpus).for_each(|cpu| write!(out, "CPU{cpu:<8}"));
    writeln!(out);
}

fn soft_interrupts(kernel: &Kernel, out: &mut Text) {
    processors(kernel, 20, out);
    let counts = format!(" {:10}", 0).repeat(kernel.machine().cpus);
    SOFT_INTERRUPTS.iter().for_each(|name| writeln!(out, "{name:>12}:{counts}"));
}

/// `ps` finds the name of a process's terminal here.
fn terminal_drivers(kernel: &Kernel, out: &mut Text) {
    const MASTER_MAJOR: u32 = 128;
    let mut line = |name: &str, path: &str, major: u32, minors: String, kind: &str| {
        writeln!(out, "{name:<20} {path:<13} {major:3} {minors:>7} {kind}");
    };
    let systems =
        [("/dev/tty", tty::CURRENT, "system:/dev/tty"), ("/dev/ptmx", tty::PTMX, "system")];
    for (path, DeviceId { major, minor }, kind) in systems {
        line(path, path, major, minor.to_string(), kind);
    }
    let minors = || format!("0-{}", kernel.limits()[ResourceKind::Terminals].most().max(1) - 1);
    line("pty_slave", "/dev/pts", tty::SLAVE_MAJOR, minors(), "pty:slave");
    line("pty_master", "/dev/ptm", MASTER_MAJOR, minors(), "pty:master");
}
