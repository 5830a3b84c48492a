//! The caller's terminal, while a guest's own terminal stands behind it.
//!
//! If the sandbox has it to itself, it is made raw, so that the guest's line discipline does the
//! editing and makes the signals. In a pipeline or in the background it stays as it is.
//!
//! A launcher that is killed cannot undo that, so it leaves a process behind that does.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use nix::sys::termios::{self, OutputFlags, SetArg, Termios};
use ravelin_abi::tty as guest;
use ravelin_sentry::tty::ConsoleConfig;
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{isatty, tcgetpgrp, tcgetwinsize};

use super::channel::Order;
use super::heir::Heir;

/// Dropping it restores the terminal's settings.
pub struct Terminal {
    /// The standard stream that output goes to. Under `--ask` it comes to lead to a go-between.
    stream: BorrowedFd<'static>,
    /// The terminal itself.
    device: OwnedFd,
    original: Termios,
    raw: Option<Termios>,
    restorer: Option<Heir>,
}

impl Terminal {
    /// Gives nothing if no standard stream is a terminal. With `shares_output`, lines that bypass
    /// the guest's terminal still start at the left edge.
    pub fn take(shares_output: bool) -> io::Result<Option<Self>> {
        Self::new(shares_output, true)
    }

    /// The same for a terminal that was made for this process, and that nobody uses after it.
    pub fn take_own() -> io::Result<Option<Self>> {
        Self::new(false, false)
    }

    fn new(shares_output: bool, is_borrowed: bool) -> io::Result<Option<Self>> {
        let Some(stream) = [stdout(), stderr(), stdin()].into_iter().find(|it| isatty(it)) else {
            return Ok(None);
        };
        let original = termios::tcgetattr(stream)?;
        let device = stream.try_clone_to_owned()?;
        let mut terminal = Self { stream, device, original, raw: None, restorer: None };
        let in_background = tcgetpgrp(stream).is_ok_and(|it| it != rustix::process::getpgrp());
        if terminal.is(stdin()) && terminal.is(stdout()) && !in_background {
            let mut raw = terminal.original.clone();
            termios::cfmakeraw(&mut raw);
            raw.output_flags.set(OutputFlags::OPOST, shares_output);
            terminal.raw = Some(raw.clone());
            terminal.restorer = is_borrowed.then(|| terminal.start_restorer()).transpose()?;
            termios::tcsetattr(stream, SetArg::TCSANOW, &raw)?;
        }
        Ok(Some(terminal))
    }

    fn start_restorer(&self) -> io::Result<Heir> {
        Heir::start(c"ravelin-tty", Some(self.device.as_raw_fd()), || {
            // A shell may have been quicker, and have put its own settings there.
            let modes = |it: &Termios| (it.input_flags, it.output_flags, it.local_flags);
            let now = termios::tcgetattr(&self.device).ok();
            if now.as_ref().map(modes) == self.raw.as_ref().map(modes) {
                self.restore();
            }
        })
    }

    /// Whether `stream` is this terminal.
    pub fn is(&self, stream: BorrowedFd) -> bool {
        let device = |fd| rustix::fs::fstat(fd).map(|about| about.st_rdev);
        isatty(stream) && device(stream) == device(self.stream)
    }

    pub fn console(&self) -> io::Result<ConsoleConfig> {
        let host = libc::termios::from(self.original.clone());
        Ok(ConsoleConfig {
            input: self.is(stdin()).then(|| stdin().try_clone_to_owned()).transpose()?,
            output: self.stream.try_clone_to_owned()?,
            settings: guest::Termios {
                input: host.c_iflag,
                output: host.c_oflag,
                control: host.c_cflag,
                local: host.c_lflag,
                discipline: host.c_line,
                chars: std::array::from_fn(|index| host.c_cc[index]),
            },
            is_raw: self.raw.is_some(),
        })
    }

    pub fn size(&self) -> [u16; 4] {
        let size = tcgetwinsize(&self.device);
        size.map(|it| [it.ws_row, it.ws_col, it.ws_xpixel, it.ws_ypixel]).unwrap_or_default()
    }

    /// The order that gives the guest's terminal the size of this one.
    pub fn resize(&self) -> Order {
        Order::Resize(self.size())
    }

    /// Takes the terminal back after a stop, during which it may have been resized.
    pub fn resume(&self) -> Order {
        if let Some(raw) = &self.raw {
            let _ = termios::tcsetattr(&self.device, SetArg::TCSANOW, raw);
        }
        self.resize()
    }

    pub fn restore(&self) {
        if self.raw.is_some() {
            let _ = termios::tcsetattr(&self.device, SetArg::TCSANOW, &self.original);
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.restore();
    }
}
