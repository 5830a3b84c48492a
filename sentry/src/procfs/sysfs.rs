//! `/sys`: only the network interfaces, and the lists from which runtimes count processors.

use ravelin_abi::Result;

use super::entry::{Entry, Numbered, Scope};
use super::text::Text;
use crate::{CurrentTask, Kernel};

pub static ROOT: Entry = Entry::folder(
    "",
    &[
        Entry::folder("class", &[super::network::CLASS]),
        Entry::folder("devices", &[Entry::folder("system", &[CPU])]),
    ],
);

const CPU: Entry = Entry::folder(
    "cpu",
    &[
        Entry::fixed("offline", "\n"),
        Entry::global("online", all),
        Entry::global("possible", all),
        Entry::global("present", all),
    ],
)
.and(&Numbered { list, find, each: Entry::folder("cpu", &[Entry::number("online", 1)]) });

fn all(kernel: &Kernel, out: &mut Text) -> Result<()> {
    out.push_ranges(0..kernel.machine().cpus);
    Ok(())
}

fn list(reader: &CurrentTask, _: &Scope) -> Result<Vec<i32>> {
    Ok((0..reader.kernel().machine().cpus as i32).collect())
}

fn find(reader: &CurrentTask, scope: &Scope, cpu: i32) -> Option<Scope> {
    ((cpu as usize) < reader.kernel().machine().cpus).then(|| scope.clone())
}
