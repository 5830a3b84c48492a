//! Lifts the code under test out of Ravelin's sources, word for word, so that it can be compiled
//! against `loom`'s atomics and threads while the product knows nothing of them.

use std::{env, fs};

fn main() {
    let (mailbox, interrupter) =
        (read("platform/src/seccomp/mailbox.rs"), read("platform/src/stub/interrupter.rs"));
    let lifted = [
        item(&read("platform/src/seccomp/protocol.rs"), "", "pub mod turn "),
        methods("Mailbox", &mailbox, &["is_closed", "close"]),
        methods("Slot", &mailbox, &["give_turn", "poll", "sleep"]),
        methods("Interrupter", &interrupter, &["may_run", "stopped", "count_edge", "interrupt"]),
        interrupter.lines().filter(|line| line.starts_with("const ")).collect(),
    ];
    write("mailbox.rs", lifted.concat());

    let wait = read("sentry/src/wait.rs");
    // The method `CurrentTask::sleep` does the task's accounting, so the model has its own.
    let body = wait[wait.find("\n/// ").expect("wait.rs has items")..]
        .replace("std::sync::atomic::", "loom::sync::atomic::");
    let sleep = &body[body.rfind("    /// Returns when woken").expect("a task sleeps")..];
    // The model has no clock to poll by.
    let poll = item(&body, "    ", "/// Waits for a condition that notifies no queue and");
    write("wait.rs", body.replace(&item(sleep, "    ", "/// "), "").replace(&poll, ""));
}

fn methods(owner: &str, source: &str, names: &[&str]) -> String {
    let bodies = names.iter().map(|name| item(source, "    ", &format!("fn {name}(")));
    format!("impl {owner} {{\n{}}}\n", bodies.collect::<String>())
}

/// From `opening` to the brace that rustfmt has put at `indent`.
fn item(source: &str, indent: &str, opening: &str) -> String {
    let rest = &source[source.find(opening).unwrap_or_else(|| panic!("{opening} has gone"))..];
    let closing = format!("\n{indent}}}\n");
    rest[..rest.find(&closing).expect("an item ends") + closing.len()].into()
}

fn read(path: &str) -> String {
    println!("cargo::rerun-if-changed=../../{path}");
    fs::read_to_string(format!("../../{path}")).unwrap()
}

fn write(name: &str, code: String) {
    fs::write(format!("{}/{name}", env::var("OUT_DIR").unwrap()), code).unwrap();
}
