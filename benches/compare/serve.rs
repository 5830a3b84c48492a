//! `ravelin serve`: the requests that the SDK makes to create a sandbox and run a first command.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::bench::Bench;
use crate::run::Run;
use crate::samples::Sample;
use crate::target::Target;

const KEY: &str = "compare";
const TIMEOUT: Duration = Duration::from_secs(90);
/// What the SDK makes of the command `true`.
const COMMAND: [&str; 4] = ["/bin/bash", "-l", "-c", "true"];
pub const START: &str = "POST /process.Process/Start";
pub const NAMES: [&str; 2] = ["do", "serve"];

pub struct Server {
    address: String,
    pub process: Run,
}

impl Server {
    pub fn start(bench: &Bench, columns: &[Target], flags: &[&str]) -> io::Result<Self> {
        let Some(Target::Ravelin { program, platform, .. }) = columns.first() else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        let mut command = Command::new(program);
        command.args(["serve", "--platform", platform, "--listen", "127.0.0.1:0"]).args(flags);
        command.env_clear().env("RAVELIN_API_KEY", KEY).env("RAVELIN_HOME", bench.store());
        let mut process = Run::start(command)?;
        let address = process.hear()?.rsplit('/').next().unwrap_or_default().into();
        Ok(Self { address, process })
    }

    /// Seconds until the command has ended. The sandbox is killed after that.
    pub fn measure(&self, bench: &Bench, column: &Target) -> io::Result<Sample> {
        if column.name() == NAMES[0] {
            return bench.time(bench.guest(column, &COMMAND));
        }
        let (used, start) = (bench.meter.read(), Instant::now());
        let (id, headers) = self.create("base")?;
        let events = self.ask(START, &streaming(&headers), &start_message(&COMMAND, false))?;
        let sample = Sample { value: start.elapsed().as_secs_f64(), cpu: bench.meter.since(used) };
        self.kill(&id)?;
        events.contains(r#""exitCode":0"#).then_some(sample).ok_or_else(|| io::Error::other(events))
    }

    /// The new sandbox's id, and the headers of a request to it.
    pub fn create(&self, template: &str) -> io::Result<(String, String)> {
        let body = json!({ "templateID": template, "timeout": 3600 }).to_string();
        let made = self.ask("POST /v2/sandboxes", &format!("X-API-KEY: {KEY}"), body.as_bytes())?;
        let made: Value = serde_json::from_str(&made)?;
        let [id, token] =
            ["sandboxID", "envdAccessToken"].map(|it| made[it].as_str().unwrap_or(""));
        Ok((id.into(), format!("E2b-Sandbox-Id: {id}\r\nX-Access-Token: {token}")))
    }

    pub fn kill(&self, id: &str) -> io::Result<()> {
        self.ask(&format!("DELETE /sandboxes/{id}"), &format!("X-API-KEY: {KEY}"), b"").map(drop)
    }

    /// Sends a request on a connection of its own.
    pub fn send(&self, route: &str, headers: &str, body: &[u8]) -> io::Result<TcpStream> {
        let (mut stream, len) = (TcpStream::connect(&self.address)?, body.len());
        stream.set_read_timeout(Some(TIMEOUT))?;
        let head = format!(
            "{route} HTTP/1.1\r\nHost: compare\r\nConnection: close\r\nContent-Length: {len}\r\n{headers}\r\n\r\n"
        );
        stream.write_all(&[head.as_bytes(), body].concat()).map(|()| stream)
    }

    /// The body of a response that is no error.
    pub fn ask(&self, route: &str, headers: &str, body: &[u8]) -> io::Result<String> {
        let mut stream = self.send(route, headers, body)?;
        let mut response = Vec::new();
        stream.read_to_end(&mut response)?;
        let response = String::from_utf8_lossy(&response);
        match response.split_once("\r\n\r\n") {
            Some((head, body)) if head.starts_with("HTTP/1.1 2") => Ok(body.into()),
            _ => Err(io::Error::other(format!("{route}: {response}"))),
        }
    }
}

/// The headers of a call that is answered by a stream.
pub fn streaming(headers: &str) -> String {
    format!("{headers}\r\nContent-Type: application/connect+json")
}

/// The body of a request to [`START`].
pub fn start_message(command: &[&str], has_input: bool) -> Vec<u8> {
    let process = json!({ "cmd": command[0], "args": command[1..] });
    let message = json!({ "process": process, "stdin": has_input, "tag": command[0] }).to_string();
    [&[0][..], &(message.len() as u32).to_be_bytes(), message.as_bytes()].concat()
}
