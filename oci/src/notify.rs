//! `NOTIFY_SOCKET`: how a container tells systemd that it is ready. See sd_notify(3).
//!
//! The guest never reaches the service manager's own socket. It sends to one in the container's folder,
//! and the command that has made the container passes on what cannot harm the host.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use ravelin_abi::fs::MountFlags;
use ravelin_host::Child;
use ravelin_spec::failure::{Attempt, Result};
use ravelin_spec::{Mount, ResolvedSpec, Source};
use ravelin_wire::wait_ready;
use rustix::event::PollFlags;

use crate::bundle::grant;
use crate::job::set_variable;
use crate::process::close_inherited;
use crate::store::{Container, Record};

const VARIABLE: &str = "NOTIFY_SOCKET";
/// Where runc and Podman put the socket.
const IN_GUEST: &str = "/run/notify/notify.sock";
/// What is passed on. The rest would name host processes, or change how the service is run.
const HARMLESS: [&str; 7] =
    ["READY=1", "RELOADING=1", "STOPPING=1", "WATCHDOG=1", "STATUS=", "ERRNO=", "MONOTONIC_USEC="];
/// The longest message that systemd takes.
const MAX_MESSAGE: usize = 4096;
/// The most messages that are taken at once, so that a guest cannot keep signals from being relayed.
const MAX_BATCH: usize = 64;

pub struct Notices {
    from_guest: UnixDatagram,
    manager: SocketAddr,
}

impl Notices {
    /// Gives the guest a socket, if this process has one. Otherwise lets it reach the socket that its
    /// engine has made for it, if any.
    pub fn offer(spec: &mut ResolvedSpec, container: &Container) -> Result<Option<Self>> {
        let Some(name) = env::var_os(VARIABLE).filter(|it| !it.is_empty()) else {
            engines_socket(spec).inspect(|it| mount(spec, it));
            return Ok(None);
        };
        let mut open = || -> io::Result<Self> {
            let manager = match name.as_bytes() {
                [b'@', rest @ ..] => SocketAddr::from_abstract_name(rest)?,
                [b'/', ..] => SocketAddr::from_pathname(&name)?,
                _ => return Err(io::Error::other("it starts with neither / nor @")),
            };
            let (short, real) = container.paths_of("notify");
            let from_guest = UnixDatagram::bind(&short)?;
            from_guest.set_nonblocking(true)?;
            fs::set_permissions(short, fs::Permissions::from_mode(0o777))?;
            mount(spec, &real.canonicalize()?);
            set_variable(spec, VARIABLE, IN_GUEST);
            Ok(Self { from_guest, manager })
        };
        open().map(Some).to(format_args!("use ${VARIABLE} {}", name.display()))
    }

    /// Passes on the messages that have come, and says whether one has told of readiness. With that,
    /// the manager is also told to watch the process `main` from now on.
    pub fn pass_on(&self, main: Option<i32>) -> bool {
        let (mut buffer, mut is_ready) = ([0; MAX_MESSAGE], false);
        for _ in 0..MAX_BATCH {
            let Ok(len) = self.from_guest.recv(&mut buffer) else { break };
            let text = String::from_utf8_lossy(&buffer[..len]);
            let mut lines = Vec::from_iter(harmless_lines(&text).map(String::from));
            if lines.iter().any(|it| it == "READY=1") {
                is_ready = true;
                lines.extend(main.map(|pid| format!("MAINPID={pid}")));
            }
            let send =
                |it: UnixDatagram| it.send_to_addr(lines.join("\n").as_bytes(), &self.manager);
            if !lines.is_empty()
                && let Err(error) = UnixDatagram::unbound().and_then(send)
            {
                tracing::warn!("cannot send to ${VARIABLE}: {error}");
            }
        }
        is_ready
    }

    /// Returns once the container is ready, or has ended.
    pub fn await_readiness(&self, record: &Record) {
        let Some(supervisor) = record.alive() else { return };
        let sources = [self.as_fd(), supervisor.as_fd()].map(|it| (it, PollFlags::IN));
        while let Ok(ready) = wait_ready(&sources, None) {
            if self.pass_on(record.supervisor.map(|it| it.pid)) || ready[1] {
                return;
            }
        }
    }

    /// For `create`, which must return before the container starts.
    pub fn await_readiness_in_background(self, record: &Record) {
        let forked = Child::fork(&[], |_| {
            ravelin_host::let_go_of_all_streams();
            close_inherited([self.as_fd()], &[]).map_or(1, |()| {
                self.await_readiness(record);
                0
            })
        });
        match forked.to(format_args!("start the process that serves ${VARIABLE}")) {
            Ok(child) => child.release(),
            Err(failure) => ravelin_spec::warn(&failure.message),
        }
    }
}

impl AsFd for Notices {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.from_guest.as_fd()
    }
}

fn harmless_lines(text: &str) -> impl Iterator<Item = &str> {
    let is_like = |line: &str, it: &str| line == it || (it.ends_with('=') && line.starts_with(it));
    // systemd also ends a line at a carriage return.
    text.split(['\n', '\r', '\0']).filter(move |line| HARMLESS.iter().any(|it| is_like(line, it)))
}

/// Podman mounts the folder of its socket. A socket in a folder leads nowhere, unless it is also mounted.
fn engines_socket(spec: &ResolvedSpec) -> Option<PathBuf> {
    let (path, entry) = (Path::new(IN_GUEST), format!("{VARIABLE}={IN_GUEST}"));
    spec.command.env.iter().find(|it| **it == entry.as_bytes())?;
    let folder = spec.mounts.iter().rfind(|it| Some(&*it.path) == path.parent())?;
    folder
        .on_host(path)
        .filter(|it| it.symlink_metadata().is_ok_and(|it| it.file_type().is_socket()))
}

fn mount(spec: &mut ResolvedSpec, socket: &Path) {
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    spec.mounts.push(Mount::new(IN_GUEST, Source::Volume(grant(socket, flags), flags)));
}

#[test]
fn a_guest_cannot_name_a_process_or_store_descriptors() {
    let text = "MAINPID=1\nREADY=1\nFDSTORE=1\nSTATUS=up\rMAINPID=2\nREADY=12";
    assert_eq!(Vec::from_iter(harmless_lines(text)), ["READY=1", "STATUS=up"]);
}
