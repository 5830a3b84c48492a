//! The caller's standard streams, on their way to the guest.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};

use ravelin_sentry::tty::ConsoleConfig;
use rustix::fs::FileType;
use rustix::stdio::{self, stderr, stdin, stdout};
use rustix::termios::isatty;

use super::terminal::Terminal;

pub struct Streams {
    /// Input, output and error. One that is missing is the console.
    pub plain: [Option<OwnedFd>; 3],
    /// The caller's terminal, and its size.
    pub console: Option<(ConsoleConfig, [u16; 4])>,
}

impl Streams {
    pub(super) fn take(terminal: Option<&Terminal>) -> io::Result<Self> {
        let plain = |stream: BorrowedFd| {
            // The Sentry must hold no directory descriptor.
            if FileType::from_raw_mode(rustix::fs::fstat(stream)?.st_mode).is_dir() {
                return Err(io::Error::from_raw_os_error(libc::EISDIR));
            }
            let is_console = terminal.is_some_and(|terminal| terminal.is(stream));
            (!is_console).then(|| stream.try_clone_to_owned()).transpose()
        };
        Ok(Self {
            plain: [plain(stdin())?, plain(stdout())?, plain(stderr())?],
            console: terminal.map(Terminal::console).transpose()?.zip(terminal.map(Terminal::size)),
        })
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        let console = self.console.iter().flat_map(|(it, _)| it.input.iter().chain([&it.output]));
        self.plain.iter().flatten().chain(console).map(AsRawFd::as_raw_fd)
    }
}

/// Closes the launcher's copies of input and output, so that the other end of a pipe notices when
/// the guest closes its own.
pub fn let_go() {
    let Ok(null) = File::open("/dev/null") else { return };
    if !isatty(stdin()) {
        let _ = stdio::dup2_stdin(&null);
    }
    if !isatty(stdout()) {
        let _ = stdio::dup2_stdout(&null);
    }
}
