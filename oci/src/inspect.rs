//! `state`, `list` and `ps`.

use std::collections::BTreeSet;
use std::process::{Command, Stdio};

use clap::ValueEnum;
use nix::unistd::User;
use ravelin_control::Request;
use ravelin_spec::failure::{Attempt, Failure, Result};
use ravelin_spec::print;
use ravelin_wire::is_readable;
use serde_json::{Value, json};

use super::store::{Container, Status};
use crate::lifecycle;
use crate::runtime::Runtime;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    Json,
}

/// The state of the specification, with what runc adds to it.
fn describe(container: &Container, owner: String) -> Value {
    let mut state = container.record.state(container.status());
    state["rootfs"] = json!(container.record.rootfs.to_string_lossy());
    state["created"] = json!(container.record.created);
    state["owner"] = json!(owner);
    state
}

pub fn state(runtime: &Runtime, id: &str) -> Result<u8> {
    print(format!("{:#}\n", describe(&runtime.store.open(id)?, String::new())).as_bytes())
}

pub fn list(runtime: &Runtime, format: Format, is_quiet: bool) -> Result<u8> {
    let owner = |container: &Container| {
        let uid = container.owner().unwrap_or_default();
        User::from_uid(uid.into()).ok().flatten().map_or(format!("#{uid}"), |user| user.name)
    };
    // Containers that do not open are being made or deleted, or belong to another runtime.
    let containers = runtime.store.ids()?.into_iter().flat_map(|id| runtime.store.open(&id));
    let states: Vec<_> = containers.map(|it| describe(&it, owner(&it))).collect();
    let text = match format {
        _ if is_quiet => table(&states, &["id"]).split_inclusive('\n').skip(1).collect(),
        Format::Table => table(&states, &["id", "pid", "status", "bundle", "created", "owner"]),
        Format::Json => format!("{}\n", json!(states)),
    };
    print(text.as_bytes())
}

fn table(states: &[Value], columns: &[&str]) -> String {
    let cell = |value: &Value| value.as_str().map_or(value.to_string(), String::from);
    let heads = columns.iter().map(|name| name.to_uppercase()).collect();
    let cells = states.iter().map(|state| columns.iter().map(|&name| cell(&state[name])).collect());
    let rows: Vec<Vec<_>> = [heads].into_iter().chain(cells).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].len() + 3).max().unwrap_or(0);
    let widths: Vec<_> = (0..columns.len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let padded: String =
            row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        format!("{}\n", padded.trim_end())
    };
    rows.iter().map(line).collect()
}

/// The stubs of the guest's processes, which from now on show their command lines. A container that is
/// frozen cannot tell, and neither can one of another release.
fn stubs(container: &Container, members: &[i32]) -> Option<Vec<i32>> {
    let record = &container.record;
    let is_frozen = record.stage == Status::Paused && record.pod.is_none();
    let sentry = record.sentry.filter(|_| !is_frozen)?;
    let mut call = lifecycle::ask(&container.connect().ok()?, Request::ShowStubs)?;
    is_readable(&call, Some(lifecycle::ANSWER_TIMEOUT)).then_some(())?;
    let shown = BTreeSet::from_iter(call.reply::<Vec<i32>>().ok()?.ok()?);
    let is_shown = |&pid: &i32| sentry.inner_id_of_child(pid).is_some_and(|it| shown.contains(&it));
    let candidates = if record.cgroup.is_some() { members.into() } else { sentry.family() };
    Some(candidates.into_iter().filter(is_shown).collect())
}

/// Lists the host processes in which the guest's run, or else all of the container's host processes.
pub fn ps(runtime: &Runtime, id: &str, format: Format, options: &[String]) -> Result<u8> {
    let container = runtime.store.open(id)?;
    let record = &container.record;
    let pids = match (&record.cgroup, record.supervisor) {
        (Some(cgroup), _) => cgroup.members(),
        (None, Some(supervisor)) if container.status() != Status::Stopped => supervisor.family(),
        (None, _) => Vec::new(),
    };
    let pids = stubs(&container, &pids).unwrap_or(pids);
    if format == Format::Json {
        return print(format!("{}\n", json!(pids)).as_bytes());
    }
    let mut command = Command::new("ps");
    command.args(options).args(options.is_empty().then_some("-ef")).stderr(Stdio::inherit());
    let listing = command.output().to("run ps")?.stdout;
    let listing = String::from_utf8_lossy(&listing);
    let head = listing.lines().next().unwrap_or_default();
    let column = head.split_whitespace().position(|name| name == "PID");
    let column = column.ok_or(Failure::new("the output of ps has no PID column"))?;
    let pid = |line: &str| line.split_whitespace().nth(column)?.parse().ok();
    let is_ours = |line: &&str| pid(line).is_some_and(|pid| pids.contains(&pid));
    let lines = [head].into_iter().chain(listing.lines().filter(is_ours));
    print(lines.map(|line| format!("{line}\n")).collect::<String>().as_bytes())
}
