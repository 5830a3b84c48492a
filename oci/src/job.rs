//! How a container's process is tied to the engine: its descriptors, its terminal and its errors.
//!
//! For a terminal, the engine gets the master of a host terminal. The process shim has the slave,
//! raw, and the guest has a terminal of the Sentry's behind that, as under `ravelin do`.

use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::{env, io};

use clap::Args;
use oci_spec::runtime::Process;
use ravelin_host::{Terminal, open_pty};
use ravelin_spec::ResolvedSpec;
use ravelin_spec::failure::{Attempt, Failure, Result};
use rustix::termios::{Winsize, tcsetwinsize};
use rustix::{process, stdio};

/// How a job is tied to the engine.
#[derive(Args)]
pub struct JobOptions {
    /// The socket that is sent the master of the terminal
    #[arg(long, value_name = "PATH")]
    pub console_socket: Option<PathBuf>,

    /// Write the id of the host process that represents it to FILE
    #[arg(long, value_name = "FILE")]
    pub pid_file: Option<PathBuf>,

    /// Pass on this many descriptors, from 3 on
    #[arg(long, value_name = "N", default_value = "0")]
    pub preserve_fds: u16,
}

impl JobOptions {
    /// Must be called before this process opens any file, which could take one of the numbers.
    pub fn take_preserved(&self) -> Result<Vec<OwnedFd>> {
        self.take_after(0)
    }

    /// As [`Self::take_preserved`], for a container's own process. It first gets the sockets with which
    /// systemd has activated this process: sd_listen_fds(3).
    pub fn take_activated_and_preserved(&self) -> Result<Vec<OwnedFd>> {
        let is_ours = env::var("LISTEN_PID").is_ok_and(|it| it.parse() == Ok(std::process::id()));
        let count = env::var("LISTEN_FDS").ok().filter(|_| is_ours).map(|text| {
            text.parse().map_err(|_| {
                Failure::new(format_args!("cannot use $LISTEN_FDS: {text:?} is not a count"))
            })
        });
        self.take_after(count.transpose()?.unwrap_or(0))
    }

    fn take_after(&self, activated: u16) -> Result<Vec<OwnedFd>> {
        let take = |fd| {
            // SAFETY: the call takes no pointers.
            let is_open = unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) } == 0;
            // SAFETY: the descriptor is open, and nothing else in this process knows of it.
            is_open.then(|| unsafe { OwnedFd::from_raw_fd(fd) }).ok_or_else(|| {
                let source =
                    if fd < 3 + i32::from(activated) { "$LISTEN_FDS" } else { "--preserve-fds" };
                Failure::new(format_args!("cannot use {source}: descriptor {fd} is not open"))
            })
        };
        (3..3 + i32::from(activated) + i32::from(self.preserve_fds)).map(take).collect()
    }
}

/// Tells the container's program that its first `count` descriptors from 3 on are activated sockets.
pub fn announce_activation(spec: &mut ResolvedSpec, count: usize) {
    if count > 0 {
        set_variable(spec, "LISTEN_FDS", &count.to_string());
        // As under runc, the program must be process 1 to take them for its own.
        set_variable(spec, "LISTEN_PID", "1");
        env::var("LISTEN_FDNAMES").iter().for_each(|it| set_variable(spec, "LISTEN_FDNAMES", it));
    }
}

pub fn set_variable(spec: &mut ResolvedSpec, name: &str, value: &str) {
    let (env, start) = (&mut spec.command.env, format!("{name}="));
    env.retain(|entry| !entry.starts_with(start.as_bytes()));
    env.push((start + value).into());
}

/// A process that is detached can show its terminal only through the socket.
pub fn check_console(job: &Process, socket: Option<&Path>, is_detached: bool) -> Result<()> {
    let cause = match (job.terminal() == Some(true), socket) {
        (true, None) if is_detached => "process.terminal is set, so --console-socket must be given",
        (false, Some(_)) => "--console-socket is given, but process.terminal is not set",
        _ => return Ok(()),
    };
    Err(Failure::new(cause))
}

/// Returns the job's terminal, if it has one. With `socket`, a new terminal becomes this process's
/// controlling terminal, in a new session.
pub fn open_terminal(job: &Process, socket: Option<&Path>) -> Result<Option<Terminal>> {
    match socket {
        Some(socket) => {
            offer(job, socket).to(format_args!("use --console-socket {}", socket.display()))
        }
        None if job.terminal() == Some(true) => {
            let terminal = Terminal::take(false).to("set up the terminal")?;
            let cause = "process.terminal is set, but no standard stream is a terminal";
            terminal.map(Some).ok_or_else(|| Failure::new(cause))
        }
        None => Ok(None),
    }
}

fn offer(job: &Process, socket: &Path) -> io::Result<Option<Terminal>> {
    let engine = UnixStream::connect(socket)?;
    let (master, slave) = open_pty()?;
    if let Some(size) = job.console_size() {
        let (ws_row, ws_col) = (size.height() as u16, size.width() as u16);
        tcsetwinsize(&slave, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 })?;
    }
    // Only a controlling terminal sends `SIGWINCH`.
    let _ = process::setsid();
    process::ioctl_tiocsctty(&slave)?;
    stdio::dup2_stdin(&slave).and(stdio::dup2_stdout(&slave)).and(stdio::dup2_stderr(&slave))?;
    // The terminal must be raw before the engine types into it.
    let terminal = Terminal::take_own()?;
    ravelin_wire::send_with(engine, b"/dev/ptmx", &[master.as_fd()])?;
    Ok(terminal)
}

/// Words a program's failure to start as runc does, since engines take their exit status from that.
pub fn in_engine_words(failure: Failure, args: &[Vec<u8>]) -> Failure {
    let name = String::from_utf8_lossy(args.first().map_or(&[], Vec::as_slice));
    let cause = match failure.status {
        Failure::NOT_FOUND if name.contains('/') => {
            format!("stat {name}: no such file or directory")
        }
        Failure::NOT_FOUND => "executable file not found in $PATH".into(),
        Failure::CANNOT_RUN => {
            let cause =
                failure.message.strip_prefix(&format!("{name}: ")).unwrap_or(&failure.message);
            cause.replace("Permission denied", "permission denied").replace("No such", "no such")
        }
        _ => return failure,
    };
    Failure { message: format!("exec: {name:?}: {cause}"), ..failure }
}

pub fn not_running(action: &str) -> Failure {
    // containerd looks for these words.
    Failure::new(format_args!("cannot {action} the container: container not running"))
}
