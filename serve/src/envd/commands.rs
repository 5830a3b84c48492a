//! The calls of `process.Process`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_PAD_INDIFFERENT, URL_SAFE_PAD_INDIFFERENT};
use ravelin_control::{Order, Recipients, Request, TerminalSize};
use ravelin_sandbox::{Command, Stdio};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::rpc::{self, Caller, Rpc};
use crate::error::{Error, Kind, Result};
use crate::http::Response;
use crate::sandbox::{Process, ProcessRequest};
use crate::server::Server;
use crate::sync::lock;

/// How long the answer to a `SIGKILL` waits for the end, so that the next request finds it dead.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
struct Start {
    process: Config,
    pty: Option<Terminal>,
    tag: Option<String>,
    /// Old clients omit this, and expect a stdin.
    stdin: Option<bool>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cwd: Option<String>,
}

#[derive(Deserialize)]
struct Terminal {
    #[serde(default)]
    size: TerminalSize,
}

/// A message about one process.
#[derive(Deserialize)]
pub struct About<T> {
    process: Selector,
    #[serde(flatten)]
    rest: T,
}

#[derive(Deserialize)]
pub struct Nothing {}

#[derive(Deserialize)]
struct Selector {
    pid: Option<u32>,
    tag: Option<String>,
}

impl Selector {
    fn find(&self, caller: &Caller) -> Result<Arc<Process>> {
        let all = lock(&caller.sandbox.processes);
        let (found, name) = match (self.pid, &self.tag) {
            (Some(pid), _) => (all.get(&pid), format!("pid {pid}")),
            (_, Some(tag)) => {
                (all.values().find(|it| it.tag.as_ref() == Some(tag)), format!("tag '{tag}'"))
            }
            _ => return Kind::Invalid.fail("process must have a pid or a tag"),
        };
        let missing = || Kind::Missing.because(format!("process with {name} not found"));
        found.cloned().ok_or_else(missing)
    }
}

fn keepalive() -> Value {
    json!({ "event": { "keepalive": {} } })
}

pub async fn start(server: &Server, mut rpc: Rpc) -> Result<Response> {
    let Start { process, pty, tag, stdin } = rpc.only().await?;
    let Caller { sandbox, user } = rpc.caller.clone();
    let config = json!(process);
    let events = async {
        let input = if stdin == Some(false) { Stdio::Null } else { Stdio::Piped };
        let command = Command::new(process.cmd).args(process.args);
        let command = command.current_dir(process.cwd.unwrap_or_default());
        let mut command = command.streams(input, Stdio::Piped, Stdio::Piped);
        for (name, value) in sandbox.config.env.iter().chain(&process.envs) {
            command = command.env(name, value);
        }
        command = user.into_iter().fold(command, Command::user);
        command = pty.iter().map(|it| it.size).fold(command, Command::terminal);
        let order = ProcessRequest {
            awaits_children: true,
            command,
            terminal: pty.map(|it| it.size),
            tag,
            config,
            time: rpc.time,
        };
        // In a task of its own, the start is not cancelled if the client hangs up just now.
        tokio::spawn(Process::start(sandbox, order)).await.map_err(std::io::Error::from)?
    };
    let events =
        events.await.inspect(|_| _ = server.metrics.commands.fetch_add(1, Ordering::Relaxed));
    Ok(rpc.stream(events, &keepalive()))
}

pub async fn connect(mut rpc: Rpc) -> Result<Response> {
    let About::<Nothing> { process, .. } = rpc.only().await?;
    let events = process.find(&rpc.caller).and_then(|process| process.listen());
    Ok(rpc.stream(events, &keepalive()))
}

pub async fn list(caller: Caller, _: Nothing) -> Result<Value> {
    let show = |it: &Arc<Process>| json!({ "pid": it.pid, "tag": it.tag, "config": it.config });
    let all: Value = lock(&caller.sandbox.processes).values().map(show).collect();
    Ok(json!({ "processes": all }))
}

#[derive(Deserialize)]
pub struct Sending {
    input: Input,
}

/// In base64.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Input {
    Stdin(String),
    Pty(String),
}

impl Input {
    async fn write_to(&self, process: &Process) -> Result<()> {
        let text = match (self, process.terminal.is_some()) {
            (Self::Stdin(text), false) | (Self::Pty(text), true) => text,
            (_, true) => {
                return Kind::Unready.fail("the process has a terminal; send its input to the pty");
            }
            (_, false) => return Err(no_terminal()),
        };
        let bytes = STANDARD_PAD_INDIFFERENT.decode(text);
        let bytes = bytes.or_else(|_| URL_SAFE_PAD_INDIFFERENT.decode(text));
        let bytes = bytes.map_err(|_| Kind::Invalid.because("the input is not in base64"))?;
        process.write(&bytes).await
    }
}

fn no_terminal() -> Error {
    Kind::Unready.because("the process has no pty")
}

pub async fn send_input(caller: Caller, About { process, rest }: About<Sending>) -> Result<Value> {
    rest.input.write_to(&*process.find(&caller)?).await.map(|()| json!({}))
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum InputEvent {
    Start(About<Nothing>),
    Data(Sending),
    Keepalive(Nothing),
}

pub async fn stream_input(mut rpc: Rpc) -> Result<Response> {
    let Some(InputEvent::Start(start)) = rpc.next().await? else {
        return Kind::Invalid.fail("the stream must begin with a start event");
    };
    let time = rpc.time;
    let relay = async {
        let mut process = start.process.find(&rpc.caller)?;
        while let Some(event) = rpc.next().await? {
            match event {
                InputEvent::Start(start) => process = start.process.find(&rpc.caller)?,
                InputEvent::Data(data) => data.input.write_to(&process).await?,
                InputEvent::Keepalive(Nothing {}) => {}
            }
        }
        Ok(())
    };
    Ok(rpc::conclude(rpc::within(time, relay).await))
}

pub async fn close_input(caller: Caller, About { process, .. }: About<Nothing>) -> Result<Value> {
    let process = process.find(&caller)?;
    if process.terminal.is_some() {
        return Kind::Unready.fail("the input of a pty cannot be closed; send Ctrl-D instead");
    }
    process.close_input().await.map(|()| json!({}))
}

#[derive(Deserialize)]
pub struct Signalling {
    signal: Value,
}

/// Besides the two names that E2B has, it takes any signal's number.
pub async fn signal(caller: Caller, About { process, rest }: About<Signalling>) -> Result<Value> {
    let signal = match (rest.signal.as_str(), rest.signal.as_i64()) {
        (Some("SIGNAL_SIGKILL"), _) => libc::SIGKILL,
        (Some("SIGNAL_SIGTERM"), _) => libc::SIGTERM,
        (_, Some(number @ 1..=64)) => number as i32,
        _ => {
            let message = "signal must be SIGNAL_SIGKILL, SIGNAL_SIGTERM or a number from 1 to 64";
            return Kind::Invalid.fail(message);
        }
    };
    let process = process.find(&caller)?;
    // `SIGKILL` leaves a shell no time to pass it on, so it goes to the whole group.
    let recipients = if signal == libc::SIGKILL { Recipients::Group } else { Recipients::Process };
    process.signal(&caller.sandbox, signal, recipients).await?;
    if signal == libc::SIGKILL {
        let _ = timeout(KILL_TIMEOUT, process.end()).await;
    }
    Ok(json!({}))
}

#[derive(Deserialize)]
pub struct Resizing {
    pty: Option<Terminal>,
}

pub async fn resize(caller: Caller, About { process, rest }: About<Resizing>) -> Result<Value> {
    let process = process.find(&caller)?;
    if let Some(Terminal { size }) = rest.pty {
        let known = process.terminal.as_ref().ok_or_else(no_terminal)?;
        caller.sandbox.ask::<()>(Request::Order(process.job, Order::Resize(size))).await?;
        *lock(known) = size;
    }
    Ok(json!({}))
}
