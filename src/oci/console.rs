//! The terminal of a job that asks for one.
//!
//! The engine gets the master of a host terminal. The stand-in has its other end, raw, and the job a
//! terminal of the Sentry's behind that, as under `ravelin do`.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use oci_spec::runtime::Process;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{Winsize, tcsetwinsize};
use rustix::{process, stdio};

use crate::failure::{Attempt, Failure, Result};
use crate::launch::Terminal;

/// Whether these go together. A job that is detached has only the socket to show its terminal on.
pub fn check(job: &Process, socket: Option<&Path>, is_detached: bool) -> Result<()> {
    match (job.terminal() == Some(true), socket) {
        (true, None) if is_detached => {
            Err(Failure::new("process.terminal is set, so --console-socket must be given"))
        }
        (false, Some(_)) => {
            Err(Failure::new("--console-socket is given, but process.terminal is not set"))
        }
        _ => Ok(()),
    }
}

/// Gives the job's terminal, if it has one. With `socket` that becomes this process's own, in a new
/// session.
pub fn open(job: &Process, socket: Option<&Path>) -> Result<Option<Terminal>> {
    match socket {
        Some(socket) => {
            offer(job, socket).to(format_args!("use --console-socket {}", socket.display()))
        }
        None if job.terminal() == Some(true) => {
            match Terminal::take(false).to("set up the terminal")? {
                None => Err(Failure::new(
                    "process.terminal is set, but no standard stream is a terminal",
                )),
                terminal => Ok(terminal),
            }
        }
        None => Ok(None),
    }
}

fn offer(job: &Process, socket: &Path) -> io::Result<Option<Terminal>> {
    let engine = UnixStream::connect(socket)?;
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags)?;
    pty::unlockpt(&master)?;
    let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
    if let Some(size) = job.console_size() {
        let (ws_row, ws_col) = (size.height() as u16, size.width() as u16);
        tcsetwinsize(&slave, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 })?;
    }
    // That is how it hears of resizes.
    let _ = process::setsid();
    process::ioctl_tiocsctty(&slave)?;
    stdio::dup2_stdin(&slave).and(stdio::dup2_stdout(&slave)).and(stdio::dup2_stderr(&slave))?;
    // It must be raw before the engine types into it.
    let terminal = Terminal::take_own()?;

    let (files, mut space) =
        ([master.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    sendmsg(&engine, &[IoSlice::new(b"/dev/ptmx")], &mut control, SendFlags::NOSIGNAL)?;
    Ok(terminal)
}
