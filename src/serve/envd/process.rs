//! A program that runs in a sandbox, and the clients that listen to it.
//!
//! Its output goes to whoever listens at the time, and with nobody there it is thrown away. A client
//! that is behind holds the program up, as a pipe would, but only for so long.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use ravelin_abi::signal::Signal;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, timeout, timeout_at};

use super::rpc::{self, Event};
use crate::serve::call::Call;
use crate::serve::error::{Error, Kind, Result};
use crate::serve::lock;
use crate::serve::sandbox::Sandbox;
use crate::serve::wire::{Exit, Program, Request};

const CHUNK: usize = 32 << 10;
const MOST_LISTENERS: usize = 64;
/// How long a client may take nothing before it is cut off.
const PATIENCE: Duration = Duration::from_secs(60);
/// The same, while another has taken all that there is.
const PATIENCE_IN_COMPANY: Duration = Duration::from_secs(3);
/// How long after a program's end its children may still add to its output.
const GRACE: Duration = Duration::from_millis(250);

pub struct Process {
    pub pid: u32,
    pub tag: Option<String>,
    /// What the client asked for.
    pub config: Value,
    pub has_terminal: bool,
    input: tokio::sync::Mutex<Option<pipe::Sender>>,
    /// Missing once they have been told of the end.
    listeners: Mutex<Option<Vec<mpsc::Sender<Event>>>>,
    has_ended: watch::Sender<bool>,
}

pub struct Order {
    pub program: Program,
    pub tag: Option<String>,
    pub config: Value,
    pub has_input: bool,
    /// For how long it may run.
    pub time: Option<Duration>,
}

/// A pipe from the program, with the name of its events.
type Output = (&'static str, pipe::Receiver);

impl Process {
    /// Gives the events of its first listener.
    pub async fn start(sandbox: Arc<Sandbox>, order: Order) -> Result<mpsc::Receiver<Event>> {
        let Order { program, tag, config, has_input, time } = order;
        let has_terminal = program.terminal.is_some();
        let (input, its_input) = match has_input || has_terminal {
            true => io::pipe().and_then(|(its, ours)| {
                Ok((Some(pipe::Sender::from_owned_fd(ours.into())?), its.into()))
            })?,
            // Programs such as rg take an empty pipe for something to search.
            false => (None, OwnedFd::from(File::open("/dev/null")?)),
        };
        let (mut streams, mut outputs) = (vec![its_input], Vec::new());
        for &name in if has_terminal { &["pty"][..] } else { &["stdout", "stderr"] } {
            let (ours, its) = io::pipe()?;
            outputs.push((name, pipe::Receiver::from_owned_fd(ours.into())?));
            streams.push(its.into());
        }
        let mut call = sandbox.call(&Request::Run(program), streams).await?;
        let process = Arc::new(Self {
            pid: call.reply().await?,
            tag,
            config,
            has_terminal,
            input: input.into(),
            listeners: Mutex::new(Some(Vec::new())),
            has_ended: watch::Sender::new(false),
        });
        let events = process.listen();
        lock(&sandbox.processes).insert(process.pid, process.clone());
        tokio::spawn(process.attend(sandbox, call, outputs, time));
        events
    }

    /// The events from now on, after one with its id.
    pub fn listen(&self) -> Result<mpsc::Receiver<Event>> {
        let mut listeners = lock(&self.listeners);
        let listeners = listeners.as_mut().ok_or_else(|| self.ended())?;
        listeners.retain(|it| !it.is_closed());
        if listeners.len() == MOST_LISTENERS {
            return Err(Kind::Exhausted
                .because(format_args!("{MOST_LISTENERS} clients listen to it already")));
        }
        let (sender, events) = rpc::events();
        let _ = sender.try_send(Event::of(&json!({ "event": { "start": { "pid": self.pid } } })));
        listeners.push(sender);
        Ok(events)
    }

    /// Waits while the program is behind.
    pub async fn write(&self, bytes: &[u8]) -> Result<()> {
        let mut input = self.input.lock().await;
        let closed =
            || Kind::Unready.because("the input of the process is closed, or it has no stdin");
        tokio::select! {
            biased;
            written = input.as_mut().ok_or_else(closed)?.write_all(bytes) => written.map_err(|_| closed()),
            () = self.end() => Err(self.ended()),
        }
    }

    pub async fn close_input(&self) {
        *self.input.lock().await = None;
    }

    pub async fn signal(&self, sandbox: &Arc<Sandbox>, signal: i32) -> Result<()> {
        sandbox.ask(&Request::Signal { pid: self.pid, signal }).await
    }

    /// Returns when it has ended.
    pub async fn end(&self) {
        let _ = self.has_ended.subscribe().wait_for(|&it| it).await;
    }

    fn ended(&self) -> Error {
        Kind::Missing.because(format_args!("process {} has ended", self.pid))
    }

    async fn attend(
        self: Arc<Self>,
        sandbox: Arc<Sandbox>,
        mut call: Call,
        mut outputs: Vec<Output>,
        time: Option<Duration>,
    ) {
        let wait = async {
            let exit = tokio::select! {
                exit = call.receive() => exit,
                never = self.kill_after(&sandbox, time) => never,
            };
            lock(&sandbox.processes).remove(&self.pid);
            self.has_ended.send_replace(true);
            exit
        };
        let (first, second) = outputs.split_at_mut(1);
        let (exit, (), ()) = tokio::join!(wait, self.relay(first), self.relay(second));
        let listeners = lock(&self.listeners).take().unwrap_or_default();
        for listener in listeners {
            let last = exit.clone().map(|exit| Event::of(&describe(exit)));
            tokio::spawn(timeout(PATIENCE, async move {
                for event in last.iter().cloned().chain([Event::End(last.clone().map(drop))]) {
                    let _ = listener.send(event).await;
                }
            }));
        }
        drop(self);
        // A child that lives on must neither wait for a reader nor get `SIGPIPE`. Until it is done,
        // it keeps the program's place.
        let (_, _place) = call.into_parts();
        let (first, second) = outputs.split_at_mut(1);
        tokio::join!(discard(first), discard(second));
    }

    async fn kill_after(&self, sandbox: &Arc<Sandbox>, time: Option<Duration>) -> Result<Exit> {
        if let Some(time) = time {
            sandbox.run_for(time).await;
            let _ = self.signal(sandbox, libc::SIGKILL).await;
        }
        std::future::pending().await
    }

    /// Passes on all that was written before the program's end, however long that takes, and then
    /// what comes within [`GRACE`].
    async fn relay(&self, output: &mut [Output]) {
        let [(name, pipe)] = output else { return };
        let mut buffer = Vec::with_capacity(CHUNK);
        loop {
            tokio::select! {
                biased;
                () = self.end() => break,
                read = pipe.read_buf(&mut buffer) => if !matches!(read, Ok(1..)) { return },
            }
            self.publish(name, &mut buffer).await;
        }
        let (mut owed, end) =
            (rustix::io::ioctl_fionread(&*pipe).unwrap_or(0), Instant::now() + GRACE);
        while owed > 0 || Instant::now() < end {
            let deadline = if owed > 0 { Instant::now() + PATIENCE } else { end };
            let Ok(Ok(len @ 1..)) = timeout_at(deadline, pipe.read_buf(&mut buffer)).await else {
                return;
            };
            owed = owed.saturating_sub(len as u64);
            self.publish(name, &mut buffer).await;
        }
    }

    /// Empties `bytes`.
    async fn publish(&self, name: &str, bytes: &mut Vec<u8>) {
        let mut listeners = lock(&self.listeners).clone().unwrap_or_default();
        listeners.retain(|it| !it.is_closed());
        if listeners.is_empty() {
            return bytes.clear();
        }
        let data = BASE64_STANDARD.encode(&bytes);
        let event = Event::of_text(&format!(r#"{{"event":{{"data":{{"{name}":"{data}"}}}}}}"#));
        bytes.clear();
        listeners.retain(|it| it.try_send(event.clone()).is_err());
        let start = Instant::now();
        for listener in listeners {
            while timeout(PATIENCE_IN_COMPANY, listener.send(event.clone())).await.is_err() {
                let mut all = lock(&self.listeners);
                let Some(all) = all.as_mut() else { return };
                let is_starving =
                    |it: &mpsc::Sender<_>| !it.is_closed() && it.capacity() == it.max_capacity();
                if start.elapsed() >= PATIENCE || all.iter().any(is_starving) {
                    all.retain(|it| !it.same_channel(&listener));
                    break;
                }
            }
        }
    }
}

async fn discard(output: &mut [Output]) {
    for (_, pipe) in output {
        let _ = tokio::io::copy(pipe, &mut tokio::io::sink()).await;
    }
}

/// In the words of E2B's agent.
fn describe(exit: Exit) -> Value {
    let (code, status) = match exit {
        Exit::Code(code) => (code.into(), format!("exit status {code}")),
        Exit::Signal(libc::SIGKILL) => (-1, "signal: killed".into()),
        Exit::Signal(libc::SIGTERM) => (-1, "signal: terminated".into()),
        Exit::Signal(number) => (
            -1,
            format!(
                "signal: {}",
                Signal::new(number).map_or("unknown".into(), |it| format!("{it:?}"))
            ),
        ),
    };
    let mut end = json!({ "exitCode": code, "exited": code >= 0, "status": status });
    if code != 0 {
        end["error"] = status.into();
    }
    json!({ "event": { "end": end } })
}
