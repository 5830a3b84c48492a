//! The caller's standard streams, on their way to the guest.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use ravelin_abi::tty::Termios;
use ravelin_sentry::dev::StreamSource;
use ravelin_sentry::tty::ConsoleConfig;
use rustix::fs::{FileType, Mode, OFlags};
use rustix::stdio::{self, stderr, stdin, stdout};
use rustix::termios::isatty;
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, IntoBytes};

use super::terminal::Terminal;

pub struct Streams {
    /// Input, output, error and any more. One that is missing is the console.
    pub plain: Vec<Option<StreamSource>>,
    /// The caller's terminal, and its size.
    pub console: Option<(ConsoleConfig, [u16; 4])>,
}

/// All of [`Streams`] but its descriptors.
#[derive(Serialize, Deserialize)]
pub struct Layout {
    /// For each plain stream, whether it has a private twin.
    plain: Vec<Option<bool>>,
    console: Option<ConsoleLayout>,
}

#[derive(Serialize, Deserialize)]
struct ConsoleLayout {
    has_input: bool,
    settings: Vec<u8>,
    is_raw: bool,
    size: [u16; 4],
}

impl Streams {
    /// The standard streams, and after them `more`.
    pub fn take(terminal: Option<&Terminal>, more: &[OwnedFd]) -> io::Result<Self> {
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
        let all = [stdin(), stdout(), stderr()].into_iter().chain(more.iter().map(AsFd::as_fd));
        Ok(Self {
            plain: all.map(plain).collect::<io::Result<_>>()?,
            console: terminal.map(Terminal::console).transpose()?.zip(terminal.map(Terminal::size)),
        })
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let console = self.console.iter().flat_map(|(it, _)| it.input.iter().chain([&it.output]));
        let plain =
            self.plain.iter().flatten().flat_map(|it| it.private.iter().chain([&it.shared]));
        plain.chain(console).map(AsFd::as_fd)
    }

    pub fn layout(&self) -> Layout {
        let plain =
            self.plain.iter().map(|it| it.as_ref().map(|it| it.private.is_some())).collect();
        let console = self.console.as_ref().map(|&(ref config, size)| ConsoleLayout {
            has_input: config.input.is_some(),
            settings: config.settings.as_bytes().into(),
            is_raw: config.is_raw,
            size,
        });
        Layout { plain, console }
    }

    /// `files` come in the order of [`Self::descriptors`].
    pub fn assemble(layout: Layout, files: &mut impl Iterator<Item = OwnedFd>) -> Option<Self> {
        let mut pair =
            |has_first: bool| Some((has_first.then(|| files.next()).flatten(), files.next()?));
        let mut streams = Self { plain: Vec::new(), console: None };
        for stream in layout.plain {
            streams.plain.push(match stream {
                Some(has_twin) => {
                    Some(pair(has_twin).map(|(private, shared)| StreamSource { shared, private })?)
                }
                None => None,
            });
        }
        if let Some(ConsoleLayout { has_input, settings, is_raw, size }) = layout.console {
            let ((input, output), settings) =
                (pair(has_input)?, Termios::read_from_bytes(&settings).ok()?);
            streams.console = Some((ConsoleConfig { input, output, settings, is_raw }, size));
        }
        Some(streams)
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
pub fn let_go_of_streams() {
    let Ok(null) = File::open("/dev/null") else { return };
    if !isatty(stdin()) {
        let _ = stdio::dup2_stdin(&null);
    }
    if !isatty(stdout()) {
        let _ = stdio::dup2_stdout(&null);
    }
}

/// The same for standard error too, for a process that has nothing more to say there.
pub fn let_go_of_all_streams() {
    let_go_of_streams();
    if let Ok(null) = File::options().write(true).open("/dev/null")
        && !isatty(stderr())
    {
        let _ = stdio::dup2_stderr(&null);
    }
}
