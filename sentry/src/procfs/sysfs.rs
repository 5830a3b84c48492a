//! `/sys`: the network interfaces, and the processors: one core each, of one package and node.

use ravelin_abi::Result;

use super::entry::{Entry, Numbered, Scope, Subject};
use super::memory_use;
use super::text::Text;
use crate::task::Scheduling;
use crate::{CurrentTask, Kernel};

pub static ROOT: Entry = Entry::folder(
    "",
    &[
        Entry::folder("block", &[]),
        Entry::folder("bus", &[]),
        Entry::folder(
            "class",
            &[
                Entry::folder("block", &[]),
                super::interfaces::CLASS,
                Entry::folder("power_supply", &[]),
            ],
        ),
        Entry::folder("dev", &[Entry::folder("block", &[]), Entry::folder("char", &[])]),
        Entry::folder("devices", &[Entry::folder("system", &[CPU, NODE])]),
        Entry::folder("fs", &[Entry::folder("cgroup", &[])]),
        Entry::folder(
            "kernel",
            &[Entry::number("address_bits", 64), Entry::fixed("cpu_byteorder", "little\n"), MEMORY],
        ),
    ],
)
.plain();

const MEMORY: Entry = Entry::folder(
    "mm",
    &[Entry::folder("hugepages", &[Entry::folder("hugepages-2048kB", NO_HUGE_PAGES)])],
);

const NO_HUGE_PAGES: &[Entry] = &[
    Entry::number("free_hugepages", 0),
    Entry::number("nr_hugepages", 0),
    Entry::number("nr_overcommit_hugepages", 0),
    Entry::number("resv_hugepages", 0),
    Entry::number("surplus_hugepages", 0),
];

const CPU: Entry = Entry::folder(
    "cpu",
    &[
        Entry::fixed("isolated", "\n"),
        Entry::number("kernel_max", Scheduling::AFFINITY_WORDS as u64 * 64 - 1),
        Entry::fixed("offline", "\n"),
        Entry::global("online", all),
        Entry::global("possible", all),
        Entry::global("present", all),
        Entry::folder(
            "smt",
            &[Entry::number("active", 0), Entry::fixed("control", "notsupported\n")],
        ),
    ],
)
.and(&Numbered { list, find, each: Entry::folder("cpu", EACH_CPU) });

const EACH_CPU: &[Entry] = &[
    super::caches::CACHE,
    Entry::link("node0", |_, _| Ok("../../node/node0".into())),
    Entry::number("online", 1),
    Entry::folder("topology", TOPOLOGY),
];

const TOPOLOGY: &[Entry] = &[
    Entry::of_task("core_cpus", own_mask),
    Entry::of_task("core_cpus_list", own_number),
    Entry::of_task("core_id", own_number),
    Entry::global("core_siblings", mask_of_all),
    Entry::global("core_siblings_list", all),
    Entry::global("die_cpus", mask_of_all),
    Entry::global("die_cpus_list", all),
    Entry::number("die_id", 0),
    Entry::global("package_cpus", mask_of_all),
    Entry::global("package_cpus_list", all),
    Entry::number("physical_package_id", 0),
    Entry::of_task("thread_siblings", own_mask),
    Entry::of_task("thread_siblings_list", own_number),
];

const NODE: Entry = Entry::folder(
    "node",
    &[
        Entry::number("has_cpu", 0),
        Entry::number("has_memory", 0),
        Entry::number("has_normal_memory", 0),
        Entry::folder(
            "node0",
            &[
                Entry::global("cpulist", all),
                Entry::global("cpumap", mask_of_all),
                Entry::number("distance", 10),
                Entry::global("meminfo", node_memory),
            ],
        ),
        Entry::number("online", 0),
        Entry::number("possible", 0),
    ],
);

fn all(kernel: &Kernel, out: &mut Text) {
    out.push_ranges(0..kernel.machine().cpus);
}

fn mask_of_all(kernel: &Kernel, out: &mut Text) {
    out.push_mask(0..kernel.machine().cpus, kernel.machine().cpus);
}

fn own_number(it: &Subject, out: &mut Text) -> Result<()> {
    writeln!(out, "{}", it.scope.cpu);
    Ok(())
}

fn own_mask(it: &Subject, out: &mut Text) -> Result<()> {
    out.push_mask([it.scope.cpu].into_iter(), it.reader.kernel().machine().cpus);
    Ok(())
}

fn node_memory(kernel: &Kernel, out: &mut Text) {
    let lines: Vec<_> = memory_use::lines(kernel).collect();
    let (total, free) = (lines[0], lines[1]);
    let files = ("FilePages:", kernel.memory_use().files / 1024);
    for (label, size) in [total, free, ("MemUsed:", total.1 - free.1), files] {
        writeln!(out, "Node 0 {label:<15} {size:8} kB");
    }
}

fn list(reader: &CurrentTask, _: &Scope) -> Result<Vec<i32>> {
    Ok((0..reader.kernel().machine().cpus as i32).collect())
}

fn find(reader: &CurrentTask, scope: &Scope, cpu: i32) -> Option<Scope> {
    ((cpu as usize) < reader.kernel().machine().cpus)
        .then(|| Scope { cpu: cpu as usize, ..scope.clone() })
}
