//! A command's standard streams, and how they cross the control socket.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use ravelin_abi::raw;
use ravelin_abi::tty::{Termios, WindowSize};
use ravelin_sentry::dev::StreamSource;
use ravelin_sentry::net::Listener;
use ravelin_sentry::tty::ConsoleConfig;
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, IntoBytes};

/// The size of a terminal.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TerminalSize {
    pub rows: u16,
    pub cols: u16,
    /// The width and the height in pixels, or zeroes.
    pub pixels: [u16; 2],
}

impl TerminalSize {
    pub fn new(rows: u16, cols: u16) -> Self {
        Self { rows, cols, pixels: [0; 2] }
    }
}

impl From<TerminalSize> for WindowSize {
    fn from(TerminalSize { rows, cols, pixels: [width, height] }: TerminalSize) -> Self {
        Self { rows, columns: cols, width, height }
    }
}

pub struct Streams {
    /// Descriptors 0, 1, 2 and so on. `None` stands for the terminal.
    pub plain: Vec<Option<StreamSource>>,
    /// What the command's terminal is connected to, and its size.
    pub console: Option<(ConsoleConfig, TerminalSize)>,
    /// A regular file that takes the place of the pipes and the terminal when the command ends, for the
    /// processes that it leaves behind.
    pub log: Option<OwnedFd>,
}

/// All of [`Streams`] but its descriptors.
#[derive(Serialize, Deserialize)]
pub struct Layout {
    /// For each plain stream, whether it has a private, non-blocking copy, and what it listens on.
    plain: Vec<Option<(bool, Option<Listener>)>>,
    console: Option<ConsoleLayout>,
    has_log: bool,
}

#[derive(Serialize, Deserialize)]
struct ConsoleLayout {
    has_input: bool,
    settings: Vec<u8>,
    is_raw: bool,
    size: TerminalSize,
}

impl Streams {
    /// Each of `files` becomes the next descriptor of the command.
    pub fn of_files(files: impl IntoIterator<Item = OwnedFd>) -> Self {
        let plain = files.into_iter().map(|shared| Some(shared.into()));
        Self { plain: plain.collect(), console: None, log: None }
    }

    /// A new terminal as all three streams. Keys come from `input`, and its screen goes to `output`.
    pub fn of_terminal(input: OwnedFd, output: OwnedFd, size: TerminalSize) -> Self {
        let mut settings = Termios::default();
        settings.input |= raw::IUTF8;
        let config = ConsoleConfig { input: Some(input), output, settings, is_raw: true };
        Self { plain: vec![None, None, None], console: Some((config, size)), log: None }
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let console = self.console.iter().flat_map(|(it, _)| it.input.iter().chain([&it.output]));
        let plain =
            self.plain.iter().flatten().flat_map(|it| it.private.iter().chain([&it.shared]));
        plain.chain(console).chain(&self.log).map(AsFd::as_fd)
    }

    pub fn layout(&self) -> Layout {
        let plain = self
            .plain
            .iter()
            .map(|it| it.as_ref().map(|it| (it.private.is_some(), it.listener.clone())))
            .collect();
        let console = self.console.as_ref().map(|&(ref config, size)| ConsoleLayout {
            has_input: config.input.is_some(),
            settings: config.settings.as_bytes().into(),
            is_raw: config.is_raw,
            size,
        });
        Layout { plain, console, has_log: self.log.is_some() }
    }

    /// `files` come in the order of [`Self::descriptors`].
    pub fn assemble(layout: Layout, files: &mut impl Iterator<Item = OwnedFd>) -> Option<Self> {
        let mut pair =
            |has_first: bool| Some((has_first.then(|| files.next()).flatten(), files.next()?));
        let mut streams = Self { plain: Vec::new(), console: None, log: None };
        for stream in layout.plain {
            streams.plain.push(match stream {
                Some((has_copy, listener)) => {
                    Some(pair(has_copy).map(|(private, shared)| StreamSource {
                        shared,
                        private,
                        listener,
                    })?)
                }
                None => None,
            });
        }
        if let Some(ConsoleLayout { has_input, settings, is_raw, size }) = layout.console {
            let (input, output) = pair(has_input)?;
            let settings = Termios::read_from_bytes(&settings).ok()?;
            streams.console = Some((ConsoleConfig { input, output, settings, is_raw }, size));
        }
        if layout.has_log {
            streams.log = Some(files.next()?);
        }
        Some(streams)
    }
}
