//! `iperf3` from a client on the host to a server behind `--publish`.

use std::{io, iter};

use crate::bench::{Bench, free_port};
use crate::run::Run;
use crate::samples::Sample;
use crate::target::Target;

const SECONDS: &str = "1";

/// Gigabits a second. With `reverse`, the server sends.
pub fn measure(bench: &Bench, target: &Target, reverse: bool) -> io::Result<Sample> {
    let port = free_port()?;
    let publish = format!("--publish={port}:{port}");
    let server = ["iperf3", "--server", "--bind", "127.0.0.1", "--port", &port, "--forceflush"];
    let mut server = Run::start(target.command(bench.folder(), &[publish], &server))?;
    while !server.hear()?.contains("listening") {}

    let mut client = vec!["iperf3", "--client", "127.0.0.1", "--port", &port, "--json"];
    client.extend(["--time", SECONDS].into_iter().chain(reverse.then_some("--reverse")));
    let mut client = Run::start(bench.guest(&Target::Native, &client))?;
    let report: String =
        iter::from_fn(|| client.next_line().transpose()).collect::<Result<_, _>>()?;

    let report: serde_json::Value = serde_json::from_str(&report)?;
    let rate = report["end"]["sum_received"]["bits_per_second"].as_f64();
    rate.map(|rate| (rate / 1e9).into())
        .ok_or_else(|| io::Error::other(report["error"].to_string()))
}
