//! The files about the sandbox's memory as a whole. The host's page cache is not the sandbox's, and
//! there is no swap, so many of their lines are always zero.

use ravelin_abi::PAGE_SIZE;
use ravelin_abi::memory::HUGE_PAGE_SIZE;

use super::text::Text;
use crate::Kernel;
use crate::load::MemoryUse;

/// The percentage of memory that `CommitLimit` shows. Nothing is refused for exceeding it.
pub const OVERCOMMIT_RATIO: u64 = 50;

/// The counters of `vmstat` that programs read, and that never move here.
const IDLE_COUNTERS: &str = "\
    nr_inactive_anon nr_inactive_file nr_active_file nr_unevictable nr_slab_reclaimable \
    nr_slab_unreclaimable nr_dirty nr_writeback nr_dirtied nr_written pgpgin pgpgout pswpin pswpout \
    pgalloc_normal pgfree pgactivate pgdeactivate pgrefill pgsteal_kswapd pgsteal_direct \
    pgscan_kswapd pgscan_direct";

/// The lines of `meminfo` that are sizes, in kibibytes.
pub fn lines(kernel: &Kernel) -> impl Iterator<Item = (&'static str, u64)> {
    let (total, MemoryUse { private, files, free }) =
        (kernel.limits().memory(), kernel.memory_use());
    let lines = [
        ("MemTotal:", total),
        ("MemFree:", free),
        ("MemAvailable:", free),
        ("Buffers:", 0),
        ("Cached:", files),
        ("SwapCached:", 0),
        ("Active:", private + files),
        ("Inactive:", 0),
        ("Active(anon):", private + files),
        ("Inactive(anon):", 0),
        ("Active(file):", 0),
        ("Inactive(file):", 0),
        ("Unevictable:", 0),
        ("Mlocked:", 0),
        ("SwapTotal:", 0),
        ("SwapFree:", 0),
        ("Dirty:", 0),
        ("Writeback:", 0),
        ("AnonPages:", private),
        ("Mapped:", 0),
        ("Shmem:", files),
        ("KReclaimable:", 0),
        ("Slab:", 0),
        ("SReclaimable:", 0),
        ("SUnreclaim:", 0),
        ("KernelStack:", 0),
        ("PageTables:", 0),
        ("SecPageTables:", 0),
        ("NFS_Unstable:", 0),
        ("Bounce:", 0),
        ("WritebackTmp:", 0),
        ("CommitLimit:", total / 100 * OVERCOMMIT_RATIO),
        ("Committed_AS:", private + files),
        ("VmallocTotal:", 0),
        ("VmallocUsed:", 0),
        ("VmallocChunk:", 0),
        ("Percpu:", 0),
    ];
    lines.into_iter().map(|(label, bytes)| (label, bytes / 1024))
}

pub fn meminfo(kernel: &Kernel, out: &mut Text) {
    lines(kernel).for_each(|(label, size)| writeln!(out, "{label:<15} {size:8} kB"));
    for pages in ["Total:", "Free:", "Rsvd:", "Surp:"] {
        writeln!(out, "HugePages_{pages:<9}{:5}", 0);
    }
    writeln!(out, "Hugepagesize:   {:8} kB\nHugetlb:        {:8} kB", HUGE_PAGE_SIZE / 1024, 0);
}

pub fn vmstat(kernel: &Kernel, out: &mut Text) {
    // Asking for a process's usage brings its count of faults up to date.
    kernel.tasks().processes().iter().for_each(|process| _ = process.usage());
    let (MemoryUse { private, files, free }, used) = (kernel.memory_use(), kernel.tasks().usage());
    for (label, bytes) in [
        ("free_pages", free),
        ("active_anon", private + files),
        ("anon_pages", private),
        ("file_pages", files),
        ("shmem", files),
    ] {
        writeln!(out, "nr_{label} {}", bytes / PAGE_SIZE);
    }
    IDLE_COUNTERS.split(' ').for_each(|label| writeln!(out, "{label} 0"));
    writeln!(out, "pgfault {}", used.minor_faults + used.major_faults);
    writeln!(out, "pgmajfault {}\noom_kill {}", used.major_faults, kernel.limits().oom_kills());
}

/// One zone, with no reserves.
pub fn zoneinfo(kernel: &Kernel, out: &mut Text) {
    let [total, free] =
        [kernel.limits().memory(), kernel.memory_use().free].map(|it| it / PAGE_SIZE);
    writeln!(out, "Node 0, zone   Normal\n  pages free     {free}");
    let marks = ["min", "low", "high"].map(|label| (label, 0));
    for (label, pages) in
        marks.into_iter().chain(["spanned", "present", "managed"].map(|it| (it, total)))
    {
        writeln!(out, "        {label:<8} {pages}");
    }
    writeln!(out, "        protection: (0, 0, 0, 0)");
}

/// The host hands out single pages, so free memory is never fragmented.
pub fn buddyinfo(kernel: &Kernel, out: &mut Text) {
    const MOST_ORDER: u32 = 10;
    let free = kernel.memory_use().free / PAGE_SIZE;
    write!(out, "Node 0, zone   Normal ");
    (0..MOST_ORDER).for_each(|order| write!(out, "{:6} ", free >> order & 1));
    writeln!(out, "{:6} ", free >> MOST_ORDER);
}
