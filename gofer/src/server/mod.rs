//! The gofer's end of the socket.
//!
//! Every request starts from a handle, and resolves one component at a time to an `O_PATH`
//! descriptor, which opens nothing and follows no symlink. The checks are made on that descriptor,
//! and the operation then uses the same descriptor, so that a rename in between cannot swap the
//! file.

mod deferred_close;
mod guards;
mod handles;
mod hard_links;
pub(crate) mod held_names;
mod hold;
mod inotify;
mod locks;
mod names;
mod owner;
mod read;
mod regular;
mod resolve;
mod scratch;
mod visibility;
mod watches;
mod write;
pub mod xattrs;

use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use ravelin_wire::encode;
use rustix::fs::{self, Mode, OFlags};
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{RecvFlags, SendFlags};
use serde::Serialize;

use self::handles::Handles;
use self::hold::Holds;
use self::resolve::Root;
pub use self::visibility::Visibility;
use self::watches::Watches;
use crate::protocol::{MAX_MESSAGE, Message, Request};
use crate::rename_helper::Renamer;
use crate::{Policy, scm_rights};

/// Serves one Sentry.
pub struct Server {
    roots: Vec<Root>,
    handles: Handles,
    watches: Watches,
    holds: Holds,
    spill: Option<PathBuf>,
    renamer: Renamer,
}

/// An encoded reply, and the descriptors that go with it.
pub(crate) struct Reply(pub Vec<u8>, pub Vec<OwnedFd>);

impl Server {
    /// Opens the roots of the grants. If one fails to open, attaching it reports the error. Also
    /// clears the process's umask, since the Sentry has already applied the guest's.
    pub fn new(policy: &Policy) -> Self {
        rustix::process::umask(Mode::empty());
        Self {
            roots: (0..policy.grants.len())
                .map(|grant| Root::open(grant, &policy.grants))
                .collect(),
            handles: Handles::new(),
            watches: Watches::new(policy.sentry),
            holds: Holds::new(&policy.grants),
            spill: policy.spill.clone(),
            renamer: Renamer::default(),
        }
    }

    /// Uses the [`RenameHelper`](crate::RenameHelper) at the other end of `socket` for the
    /// operations that version 1 of Landlock forbids.
    pub fn use_rename_helper(&mut self, socket: Option<OwnedFd>) {
        self.renamer.helper = socket;
    }

    /// Answers requests until the Sentry closes its end.
    pub fn serve(&mut self, socket: BorrowedFd) -> std::io::Result<()> {
        serve(socket, MAX_MESSAGE, |bytes| self.answer(bytes))
    }

    pub(crate) fn answer(&mut self, bytes: &[u8]) -> Result<Reply> {
        let Message { released, request } =
            postcard::from_bytes(bytes).map_err(|_| Errno::PROTO)?;
        for id in released {
            self.handles.remove(id);
            self.watches.remove(id);
            self.reconcile_released(id);
        }
        let reply = self.dispatch(request);
        self.check_new_git_folders();
        reply
    }

    fn dispatch(&mut self, request: Request) -> Result<Reply> {
        match request {
            Request::Attach { grant } => Reply::of(self.attach(grant as usize)?),
            Request::Walk { from, names } => Reply::of(self.walk(from, &names)?),
            Request::Stat(at) => Reply::of(self.locate(at)?.stat),
            Request::StatFs(id) => Reply::of(self.stat_fs(id)?),
            Request::List { directory, cookie } => Reply::of(self.list(directory, cookie)?),
            Request::Open { at, access, truncate } => {
                let (found, fd) = self.open(at, access, truncate)?;
                Reply::with(found, [fd])
            }
            Request::OpenSeveral { directory, names } => {
                let (found, fds) = self.open_several(directory, &names);
                Reply::with(found, fds)
            }
            Request::Create { at, access, new } => {
                let (found, fd) = self.create(at, access, new)?;
                Reply::with(found, [fd])
            }
            Request::Make { at, node, new } => Reply::of(self.make(at, node, new)?),
            Request::Link { from, to } => Reply::of(self.link(from, to)?),
            Request::Remove { at, directory } => Reply::of(self.remove(at, directory)?),
            Request::Rename { from, to, how } => Reply::of(self.rename(from, to, how)?),
            Request::SetAttributes(at, new) => Reply::of(self.set_attributes(at, new)?),
            Request::Xattr { at, name } => Reply::of(self.xattr(at, name)?),
            Request::XattrNames(at) => Reply::of(self.xattr_names(at)?),
            Request::SetXattr { at, name, value, flags } => {
                Reply::of(self.set_xattr(at, name, value, flags)?)
            }
            Request::OpenToLock { at, for_writing } => {
                Reply::of(self.open_to_lock(at, for_writing)?)
            }
            Request::Flock(id, kind) => Reply::of(self.flock(id, kind)?),
            Request::Lock(id, lock) => Reply::of(self.lock(id, lock)?),
            Request::ConflictingLock(id, lock) => Reply::of(self.conflicting_lock(id, lock)?),
            Request::Sync(id) => Reply::of(self.sync(id, fs::fsync)?),
            Request::SyncAll(id) => Reply::of(self.sync(id, fs::syncfs)?),
            Request::Memory { name } => Reply::with((), scratch::memory(name)?),
            Request::Spill => {
                Reply::with((), scratch::spill(self.spill.as_deref().ok_or(Errno::OPNOTSUPP)?)?)
            }
            Request::Notifier => Reply::with((), [self.watches.notifier()?]),
            Request::TestSignal => Reply::of(self.test_signal()?),
            Request::Enter { at, lists, options } => Reply::of(self.enter(at, lists, options)?),
            Request::Watch(id, options) => Reply::of(self.watch(id, options)?),
            Request::Release => Reply::of(()),
        }
    }
}

/// Sends one reply to each message, until the Sentry closes its end.
pub(crate) fn serve(
    socket: BorrowedFd,
    max_len: usize,
    mut answer: impl FnMut(&[u8]) -> Result<Reply>,
) -> std::io::Result<()> {
    let mut buffer = ravelin_wire::buffer(max_len);
    loop {
        // There is no buffer for control messages, so the host discards any descriptors that are
        // sent.
        let received =
            retry_on_intr(|| rustix::net::recv(socket, &mut buffer[..], RecvFlags::TRUNC));
        let reply = match received {
            Ok((0, _)) | Err(Errno::CONNRESET) => return Ok(()),
            Ok((len, whole)) if len == whole => answer(&buffer[..len]).unwrap_or_else(Reply::error),
            Ok(_) => Reply::error(Errno::MSGSIZE),
            Err(error) => return Err(error.into()),
        };
        match reply.send(socket) {
            Ok(()) => {}
            Err(Errno::PIPE | Errno::CONNRESET) => return Ok(()),
            // The user has too many descriptors in flight, which need not end the sandbox.
            Err(Errno::TOOMANYREFS) => Reply::error(Errno::NFILE).send(socket)?,
            Err(error) => return Err(error.into()),
        }
    }
}

impl Reply {
    pub(crate) fn of(value: impl Serialize) -> Result<Self> {
        Self::with(value, [])
    }

    pub(crate) fn with(value: impl Serialize, fds: impl Into<Vec<OwnedFd>>) -> Result<Self> {
        Ok(Self(encode(&Ok::<_, i32>(value)), fds.into()))
    }

    fn error(error: Errno) -> Self {
        Self(encode(&Err::<(), _>(wire_error(error))), Vec::new())
    }

    fn send(&self, socket: BorrowedFd) -> Result<()> {
        let fds: Vec<_> = self.1.iter().map(AsFd::as_fd).collect();
        scm_rights::send(socket, &self.0, &fds, SendFlags::empty())
    }
}

/// Reports `EMFILE` as `ENFILE`: to a guest, the gofer's descriptor table is a system-wide
/// resource.
fn wire_error(error: Errno) -> i32 {
    if error == Errno::MFILE { Errno::NFILE } else { error }.raw_os_error()
}

/// A path that leads to exactly the file behind `fd`, for calls that take no `O_PATH` descriptor.
pub(crate) fn path_of(fd: impl AsFd) -> String {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd())
}

/// The present path of the file behind `fd`. Fails if the path is too long for the host to report.
pub(crate) fn current_path(fd: impl AsFd) -> Result<PathBuf> {
    let path = fs::readlinkat(fs::CWD, path_of(fd), Vec::new())?;
    Ok(OsStr::from_bytes(path.as_bytes()).into())
}

/// Opens the file behind `fd` anew.
pub(crate) fn reopen(fd: impl AsFd, flags: OFlags) -> Result<OwnedFd> {
    rustix::fs::open(path_of(fd), flags | OFlags::CLOEXEC, Mode::empty())
}
