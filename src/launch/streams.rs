//! The caller's standard streams, on their way to the guest.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};

use ravelin_sentry::dev::StreamSource;
use ravelin_sentry::tty::ConsoleConfig;
use rustix::fs::{FileType, Mode, OFlags};
use rustix::stdio::{self, stderr, stdin, stdout};
use rustix::termios::isatty;

use super::terminal::Terminal;

pub struct Streams {
    /// Input, output and error. One that is missing is the console.
    pub plain: [Option<StreamSource>; 3],
    /// The caller's terminal, and its size.
    pub console: Option<(ConsoleConfig, [u16; 4])>,
}

impl Streams {
    pub(super) fn take(terminal: Option<&Terminal>) -> io::Result<Self> {
        let plain = |stream: BorrowedFd| {
            // The Sentry must hold no directory descriptor.
            let kind = FileType::from_raw_mode(rustix::fs::fstat(stream)?.st_mode);
            if kind.is_dir() {
                return Err(io::Error::from_raw_os_error(libc::EISDIR));
            }
            if terminal.is_some_and(|terminal| terminal.is(stream)) {
                return Ok(None);
            }
            let private = kind.is_fifo().then(|| reopen_nonblocking(stream)).flatten();
            Ok(Some(StreamSource { shared: stream.try_clone_to_owned()?, private }))
        };
        Ok(Self {
            plain: [plain(stdin())?, plain(stdout())?, plain(stderr())?],
            console: terminal.map(Terminal::console).transpose()?.zip(terminal.map(Terminal::size)),
        })
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        let console = self.console.iter().flat_map(|(it, _)| it.input.iter().chain([&it.output]));
        let plain =
            self.plain.iter().flatten().flat_map(|it| it.private.iter().chain([&it.shared]));
        plain.chain(console).map(AsRawFd::as_raw_fd)
    }
}

/// Opens the same end of a pipe again, which its owner's permissions may forbid.
fn reopen_nonblocking(pipe: BorrowedFd) -> Option<OwnedFd> {
    let flags = rustix::fs::fcntl_getfl(pipe).ok().filter(|flags| !flags.contains(OFlags::PATH))?;
    let flags = flags & OFlags::ACCMODE | OFlags::NONBLOCK | OFlags::CLOEXEC;
    rustix::fs::open(format!("/proc/self/fd/{}", pipe.as_raw_fd()), flags, Mode::empty()).ok()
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
