//! The code interpreter: a new sandbox and its first cell, against a Jupyter kernel that starts cold.

use std::io;
use std::time::Instant;

use serde_json::json;

use crate::bench::Bench;
use crate::run::Run;
use crate::samples::Sample;
use crate::serve::Server;
use crate::target::Target;

pub const COLUMNS: [&str; 3] = ["cold, in a sandbox", "cold, on the host", "serve"];
const CELL: &str = "import pandas; int(pandas.Series([40, 2]).sum())";
/// `guest/prepare.sh` makes the folder of packages.
const COLD: [&str; 6] =
    ["env", "PYTHONPATH=packages", "IPYTHONDIR=./ipython", "/usr/bin/python3", "kernel.py", CELL];

/// Returns once the template is warm.
pub fn start(bench: &Bench, columns: &[Target]) -> io::Result<Server> {
    let column = columns.first().ok_or(io::ErrorKind::Unsupported)?;
    let mut add = bench.ravelin(column, &["serve", "add-interpreter", "--packages"]);
    add.arg(bench.folder().join("packages"));
    Run::start(add)?.finish()?;
    let server = Server::start(bench, columns, &[])?;
    first_cell(&server).and(Ok(server))
}

/// Seconds until the cell's result. A cold kernel's client and sandbox have started before that time.
pub fn measure(bench: &Bench, server: &Server, column: &Target) -> io::Result<Sample> {
    let target = match COLUMNS.iter().position(|it| *it == column.name()) {
        Some(0) => column,
        Some(1) => &Target::Native,
        _ => return first_cell(server),
    };
    let mut run = Run::start(bench.guest(target, &COLD))?;
    let seconds: f64 = run.hear()?.parse().map_err(io::Error::other)?;
    run.finish().and(Ok(seconds.into()))
}

fn first_cell(server: &Server) -> io::Result<Sample> {
    let (start, cell) = (Instant::now(), json!({ "code": CELL }).to_string());
    let (id, headers) = server.create("code-interpreter-v1")?;
    let headers = format!("{headers}\r\nE2b-Sandbox-Port: 49999");
    let events = server.ask("POST /execute", &headers, cell.as_bytes())?;
    let seconds = start.elapsed().as_secs_f64();
    server.kill(&id)?;
    events
        .contains(r#""text": "42""#)
        .then(|| seconds.into())
        .ok_or_else(|| io::Error::other(events))
}
