//! `iperf3` from a client on the host to a server behind `--publish`.

use std::io::{self, BufRead, BufReader};
use std::net::TcpListener;
use std::path::Path;
use std::process::Stdio;

use crate::target::Target;

const SECONDS: &str = "2";

/// Gigabits a second. With `reverse`, the server sends.
pub fn measure(target: &Target, folder: &Path, reverse: bool) -> io::Result<f64> {
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().to_string();
    let publish = format!("--publish={port}:{port}");
    let server = ["iperf3", "--server", "--bind", "127.0.0.1", "--port", &port, "--forceflush"];
    let mut server = target.command(folder, &[&publish], &server);
    let mut server =
        server.current_dir(folder).stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let mut lines = server.stdout.take().into_iter().flat_map(|it| BufReader::new(it).lines());

    let mut client = vec!["iperf3", "--client", "127.0.0.1", "--port", &port, "--json"];
    client.extend(["--time", SECONDS].into_iter().chain(reverse.then_some("--reverse")));
    let run = match lines.any(|line| line.is_ok_and(|line| line.contains("listening"))) {
        true => Target::Native.run(folder, &client),
        false => Err(io::Error::other("the iperf3 server did not start")),
    };
    server.kill().and_then(|()| server.wait())?;

    let report: serde_json::Value = serde_json::from_str(&run?.output)?;
    let rate = report["end"]["sum_received"]["bits_per_second"].as_f64();
    rate.map(|rate| rate / 1e9).ok_or_else(|| io::Error::other(report["error"].to_string()))
}
