//! A program that runs in a sandbox, and the clients that listen to it.
//!
//! Output goes to whoever listens at the time, and with no listener it is discarded. A slow client
//! blocks the program, as a pipe would, but only until a timeout.
//!
//! As with E2B's agent, a program has ended when its process has exited and its children have closed
//! its output. A program that was killed, by a signal or its timeout, does not wait for its children.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use ravelin_abi::signal::Signal;
use ravelin_control::{Exit, JobId, Order, Progress, Recipients, Request};
use ravelin_sandbox::{Command, Failure};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, timeout};

use super::event::{Event, Events, events};
use super::{Call, Sandbox, lock};
use crate::error::{Error, Kind, Result};

const CHUNK: usize = 32 << 10;
const MOST_LISTENERS: usize = 64;
/// How long a client may read nothing before it is cut off.
const TIMEOUT: Duration = Duration::from_secs(60);
/// The shorter timeout that applies while another client has read all that there is.
const SHARED_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Process {
    pub pid: u32,
    pub job: JobId,
    pub tag: Option<String>,
    /// What the client asked for.
    pub config: Value,
    pub has_terminal: bool,
    input: tokio::sync::Mutex<Option<pipe::Sender>>,
    /// `None` once the listeners have been told of the end.
    listeners: Mutex<Option<Vec<mpsc::Sender<Event>>>>,
    state: watch::Sender<State>,
}

#[derive(Clone, Copy, Default)]
struct State {
    has_exited: bool,
    /// Whether the process was sent `SIGKILL` or `SIGTERM`.
    is_killed: bool,
    has_ended: bool,
}

pub struct ProcessRequest {
    pub command: Command,
    pub has_terminal: bool,
    pub tag: Option<String>,
    pub config: Value,
    /// How long the program may run.
    pub time: Option<Duration>,
}

/// A pipe from the program, with the name of its events.
type Output = (&'static str, pipe::Receiver);

impl Process {
    /// Starts the program, and returns the events for its first listener.
    pub async fn start(sandbox: Arc<Sandbox>, request: ProcessRequest) -> Result<Events> {
        let ProcessRequest { command, has_terminal, tag, config, time } = request;
        let (permit, (call, pipes)) = (sandbox.calls.permit_for_command()?, command.into_call()?);
        let input = pipes.stdin.map(|it| pipe::Sender::from_owned_fd(it.into())).transpose()?;
        let mut outputs = Vec::new();
        let names = [if has_terminal { "pty" } else { "stdout" }, "stderr"];
        for (name, output) in names.into_iter().zip(pipes.stdout.into_iter().chain(pipes.stderr)) {
            outputs.push((name, pipe::Receiver::from_owned_fd(output.into())?));
        }
        let mut call = sandbox.submit(call, permit).await?;
        let (job, pid) = match call.receive::<Result<_, Failure>>().await? {
            Ok(Progress::Started(job, pid)) => (job, pid),
            Ok(_) => return Err(super::malformed()),
            Err(it) if it.status == Failure::NOT_FOUND => return Kind::Invalid.fail(it.message),
            Err(failure) => return Err(failure.into()),
        };
        let process = Arc::new(Self {
            pid,
            job,
            tag,
            config,
            has_terminal,
            input: input.into(),
            listeners: Mutex::new(Some(Vec::new())),
            state: watch::Sender::default(),
        });
        let events = process.listen();
        lock(&sandbox.processes).insert(process.pid, process.clone());
        tokio::spawn(process.supervise(sandbox, call, outputs, time));
        events
    }

    /// Adds a listener, whose first event has the process's id.
    pub fn listen(&self) -> Result<Events> {
        let mut listeners = lock(&self.listeners);
        let listeners = listeners.as_mut().ok_or_else(|| self.ended())?;
        listeners.retain(|it| !it.is_closed());
        if listeners.len() == MOST_LISTENERS {
            return Kind::Exhausted.fail(format!("{MOST_LISTENERS} clients listen to it already"));
        }
        let (sender, events) = events();
        let _ = sender.try_send(Event::of(&json!({ "event": { "start": { "pid": self.pid } } })));
        listeners.push(sender);
        Ok(events)
    }

    /// Writes to the program's input, and waits while the pipe is full.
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

    pub async fn signal(
        &self,
        sandbox: &Arc<Sandbox>,
        signal: i32,
        recipients: Recipients,
    ) -> Result<()> {
        let sent = sandbox.ask(Request::Order(self.job, Order::Signal(signal, recipients))).await;
        let kills = matches!(signal, libc::SIGKILL | libc::SIGTERM);
        self.state.send_modify(|it| it.is_killed |= kills);
        sent
    }

    /// Returns when the program has ended.
    pub async fn end(&self) {
        self.until(|it| it.has_ended).await;
    }

    async fn until(&self, has_come: impl Fn(&State) -> bool) {
        let _ = self.state.subscribe().wait_for(has_come).await;
    }

    fn ended(&self) -> Error {
        Kind::Missing.because(format!("process {} has ended", self.pid))
    }

    async fn supervise(
        self: Arc<Self>,
        sandbox: Arc<Sandbox>,
        mut call: Call,
        mut outputs: Vec<Output>,
        time: Option<Duration>,
    ) {
        let wait = async {
            let exit = call.reply().await.and_then(|progress| match progress {
                Progress::Exited(exit) => Ok(exit),
                _ => Err(super::malformed()),
            });
            self.state.send_modify(|it| it.has_exited = true);
            exit
        };
        let (first, second) = outputs.split_at_mut(1);
        let finish = async { tokio::join!(wait, self.relay(first), self.relay(second)).0 };
        let exit = tokio::select! {
            exit = finish => exit,
            never = self.kill_after(&sandbox, time) => never,
            never = self.unlist_once_killed(&sandbox) => never,
        };
        self.unlist(&sandbox);
        let listeners = lock(&self.listeners).take().unwrap_or_default();
        for listener in listeners {
            let last = exit.clone().map(|exit| Event::of(&describe(exit)));
            tokio::spawn(timeout(TIMEOUT, async move {
                for event in last.iter().cloned().chain([Event::End(last.clone().map(drop))]) {
                    let _ = listener.send(event).await;
                }
            }));
        }
        drop(self);
        // A child that lives on must neither wait for a reader nor get `SIGPIPE`. Until that child
        // closes the output, the program counts against the limit on commands.
        let _permit = call.into_permit();
        let (first, second) = outputs.split_at_mut(1);
        tokio::join!(discard(first), discard(second));
    }

    fn unlist(&self, sandbox: &Sandbox) {
        let mut all = lock(&sandbox.processes);
        // A later program may have got the same pid.
        if all.get(&self.pid).is_some_and(|it| std::ptr::eq(&**it, self)) {
            all.remove(&self.pid);
        }
        self.state.send_modify(|it| it.has_ended = true);
    }

    /// A slow client does not keep a killed program listed.
    async fn unlist_once_killed(&self, sandbox: &Sandbox) -> Result<Exit> {
        self.until(|it| it.has_exited && it.is_killed).await;
        self.unlist(sandbox);
        std::future::pending().await
    }

    async fn kill_after(&self, sandbox: &Arc<Sandbox>, time: Option<Duration>) -> Result<Exit> {
        if let Some(time) = time {
            sandbox.run_for(time).await;
            let _ = self.signal(sandbox, libc::SIGKILL, Recipients::Process).await;
        }
        std::future::pending().await
    }

    /// Passes on all that is written before the program's end, however long that takes.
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
        let mut owed = rustix::io::ioctl_fionread(&*pipe).unwrap_or(0);
        while owed > 0 {
            let Ok(Ok(len @ 1..)) = timeout(TIMEOUT, pipe.read_buf(&mut buffer)).await else {
                return;
            };
            owed = owed.saturating_sub(len as u64);
            self.publish(name, &mut buffer).await;
        }
    }

    /// Sends `bytes` to all listeners, and empties it.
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
            while timeout(SHARED_TIMEOUT, listener.send(event.clone())).await.is_err() {
                let mut all = lock(&self.listeners);
                let Some(all) = all.as_mut() else { return };
                let is_starving =
                    |it: &mpsc::Sender<_>| !it.is_closed() && it.capacity() == it.max_capacity();
                if start.elapsed() >= TIMEOUT || all.iter().any(is_starving) {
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
        Exit::Signal(number) => match Signal::new(number) {
            Ok(signal) => (-1, format!("signal: {signal:?}")),
            Err(_) => (-1, "signal: unknown".into()),
        },
    };
    let mut end = json!({ "exitCode": code, "exited": code >= 0, "status": status });
    if code != 0 {
        end["error"] = status.into();
    }
    json!({ "event": { "end": end } })
}
