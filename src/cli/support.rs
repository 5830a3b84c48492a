//! `ravelin syscalls`: the syscall table, for people and for programs.

use ravelin_abi::Errno;
use ravelin_syscalls::Support;
use serde::Serialize;

#[derive(Serialize)]
struct Row {
    number: i32,
    name: &'static str,
    support: &'static str,
    /// What it always fails with.
    errno: Option<&'static str>,
    note: Option<&'static str>,
}

fn rows() -> impl Iterator<Item = Row> {
    ravelin_syscalls::entries().map(|(sysno, support)| {
        let (support, errno, note) = match support {
            Support::Full => ("full", None, None),
            Support::Partial(note) => ("partial", None, Some(note)),
            Support::Refused(errno, note) => ("refused", errno.name(), Some(note)),
            Support::Missing => ("missing", Errno::ENOSYS.name(), None),
        };
        Row { number: sysno.id(), name: sysno.name(), support, errno, note }
    })
}

pub fn table() -> String {
    let line = |number: &str, name: &str, support: &str, note: &str| {
        format!("{number:>3}  {name:<24} {support:<8} {note}").trim_end().to_owned() + "\n"
    };
    let lines = rows().map(|row| {
        let note: Vec<_> = row.errno.into_iter().chain(row.note).collect();
        line(&row.number.to_string(), row.name, row.support, &note.join(": "))
    });
    line("NR", "NAME", "SUPPORT", "NOTE") + &lines.collect::<String>()
}

pub fn json() -> String {
    let rows: Vec<_> = rows().collect();
    serde_json::to_string_pretty(&rows).expect("rows are plain data") + "\n"
}
