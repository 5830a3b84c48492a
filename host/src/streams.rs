//! The caller's standard streams, on their way to the guest.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use ravelin_control::Streams;
use ravelin_sentry::dev::StreamSource;
use ravelin_sentry::net::{Listener, ListenerAddress};
use rustix::fs::{FileType, Mode, OFlags};
use rustix::net::{SocketAddrUnix, SocketType, getsockname, sockopt};
use rustix::stdio::{self, stderr, stdin, stdout};
use rustix::termios::isatty;

use super::terminal::Terminal;

/// Opens `/dev/null` as each standard stream that the caller has left closed, so that no other file
/// takes its number. Call this before anything else is opened.
pub fn open_missing_streams() {
    for stream in 0..3 {
        // SAFETY: the first call takes no pointers, and the second takes a string.
        let is_open = unsafe {
            libc::fcntl(stream, libc::F_GETFD) >= 0
                || libc::open(c"/dev/null".as_ptr(), libc::O_RDWR) == stream
        };
        assert!(is_open, "descriptor {stream} is closed, and /dev/null does not open");
    }
}

/// This process's standard streams, and after them `more`.
pub fn own_streams(terminal: Option<&Terminal>, more: &[OwnedFd]) -> io::Result<Streams> {
    let plain = |stream: BorrowedFd| {
        if terminal.is_some_and(|terminal| terminal.is(stream)) {
            return Ok(None);
        }
        let kind = FileType::from_raw_mode(rustix::fs::fstat(stream)?.st_mode);
        let private = kind.is_fifo().then(|| reopen_nonblocking(stream)).flatten();
        let listener = (stream.as_raw_fd() > 2).then(|| take_listener(stream)).flatten();
        Ok(Some(StreamSource { shared: stream.try_clone_to_owned()?, private, listener }))
    };
    let all = [stdin(), stdout(), stderr()].into_iter().chain(more.iter().map(AsFd::as_fd));
    Ok(Streams {
        plain: all.map(plain).collect::<io::Result<_>>()?,
        console: terminal.map(Terminal::console).transpose()?.zip(terminal.map(Terminal::size)),
        log: None,
    })
}

/// Describes a listening TCP or Unix stream socket, and makes it non-blocking, as the Sentry needs it.
fn take_listener(socket: BorrowedFd) -> Option<Listener> {
    if !sockopt::socket_acceptconn(socket).ok()?
        || sockopt::socket_type(socket) != Ok(SocketType::STREAM)
    {
        return None;
    }
    let own = getsockname(socket).ok()?;
    let address = match SocketAddrUnix::try_from(own.clone()) {
        Ok(unix) => ListenerAddress::Unix(match unix.path_bytes() {
            Some(path) => [path, &[0]].concat(),
            None => [&[0], unix.abstract_name()?].concat(),
        }),
        Err(_) => ListenerAddress::Tcp(own.try_into().ok()?),
    };
    let flags = rustix::fs::fcntl_getfl(socket).ok()?;
    rustix::fs::fcntl_setfl(socket, flags | OFlags::NONBLOCK).ok()?;
    Some(Listener { address, is_nonblocking: flags.contains(OFlags::NONBLOCK) })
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

/// Closes standard error too, for a process that has nothing more to report.
pub fn let_go_of_all_streams() {
    let_go_of_streams();
    if let Ok(null) = File::options().write(true).open("/dev/null")
        && !isatty(stderr())
    {
        let _ = stdio::dup2_stderr(&null);
    }
}
