//! The Sentry's end of the socket to the gofer. A request makes no host syscall but `write` and
//! `recvmsg`.
//!
//! Each method is one round trip. Most take a handle and a name. The name is one component in the
//! handle's directory or, where the method allows it, empty for the handle's own file.

use std::fmt;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use ravelin_abi::{Errno, Result};
use rustix::io::retry_on_intr;
use serde::de::DeserializeOwned;

use crate::dnotify::Signals;
use crate::protocol::{
    At, Found, Id, MAX_FDS, MAX_MESSAGE, MAX_WALK, MAX_XATTR, Message, Request, WatchOptions,
};
use crate::scm_rights;
use crate::sync::{Mutex, assert_may_sleep, rank};
use crate::watch::{Change, Sources, Watch};
use crate::{
    Access, Attributes, Creation, Listed, Listing, Lock, LockKind, NewNode, Rename, Stat, StatFs,
};

/// The most dropped handles that one message reports.
const MAX_RELEASED: usize = 4096;

/// A connection to the gofer. Clones share it. Once the gofer is gone, every call gives `EIO`.
#[derive(Clone)]
pub struct Client(Arc<Connection>);

struct Connection {
    socket: OwnedFd,
    /// Held from sending a request until its reply has been decoded.
    buffer: Mutex<Box<[u8]>, { rank::CONNECTION }>,
    released: Arc<Mutex<Vec<Id>>>,
    sources: Sources,
    owner: (u32, u32),
}

/// A host directory, the root of a grant, or a file that is open in a writable grant. A handle
/// follows its file through renames. If too many handles exist, calls fail with `ENFILE`.
///
/// Dropping a handle costs no round trip, unless the gofer must act at once: when the handle holds
/// locks, or its file is held back from the host.
pub struct Handle {
    id: Id,
    released: Arc<Mutex<Vec<Id>>>,
    release_through: Option<Client>,
}

/// A file that was looked up or made.
#[derive(Debug)]
pub struct Entry {
    pub stat: Stat,
    /// Set for a directory, and for the root of a grant even if that is a single file.
    pub handle: Option<Handle>,
    /// Where a symlink points. Following it is the Sentry's job.
    pub target: Option<Vec<u8>>,
}

/// The result of looking up a sequence of names.
#[derive(Debug)]
pub struct Walk {
    /// One entry for each name that was found. All but the last are directories.
    pub entries: Vec<Entry>,
    /// Why the next name could not be looked up, if it was tried.
    pub error: Option<Errno>,
}

/// A directory that is about to be used.
#[derive(Debug)]
pub struct Entered {
    pub handle: Handle,
    pub stat: Stat,
    /// Reports every change since `stat` and `entries` were read.
    pub watch: Option<Watch>,
    /// The whole listing, if it was requested, fits in one reply, and `watch` is set.
    pub entries: Option<Vec<Listed>>,
}

/// An open regular file.
#[derive(Debug)]
pub struct Opened {
    pub fd: OwnedFd,
    pub stat: Stat,
    /// Set in a writable grant. It names this file even after a rename or an unlink, as `fchmod`
    /// needs. It takes up one of the gofer's descriptors, so keep it only while the file is open.
    pub handle: Option<Handle>,
}

/// Two descriptors of one empty host file that has no name.
#[derive(Debug)]
pub struct Scratch {
    pub read_write: OwnedFd,
    pub read_only: OwnedFd,
}

impl Client {
    /// `owner` is the host user and group that the gofer runs as.
    pub fn new(socket: OwnedFd, owner: (u32, u32)) -> Self {
        Self(Arc::new(Connection {
            socket,
            buffer: Mutex::new(ravelin_wire::buffer(MAX_MESSAGE).into()),
            released: Arc::default(),
            sources: Sources::default(),
            owner,
        }))
    }

    /// Lets the gofer use watches that report through `signals`.
    pub fn take_signals(&self, signals: Signals) {
        let _ = self.0.sources.signals.set(signals);
    }

    /// The host user and group of the caller, whose files the guest sees as its own.
    pub fn owner(&self) -> (u32, u32) {
        self.0.owner
    }

    /// The root of the grant with this index in the policy: a directory or a single file.
    pub fn attach(&self, grant: u32) -> Result<Entry> {
        self.call(Request::Attach { grant }).map(|found| self.entry(found))
    }

    /// Looks up each name in the directory that the previous name led to. Stops after a file that
    /// is not a directory, at an error, and after 64 names. `.` and `..` are not valid names.
    pub fn walk(&self, from: &Handle, names: &[&[u8]]) -> Result<Walk> {
        let names = names.iter().copied().take(MAX_WALK).collect();
        let (found, error): (Vec<Found>, Option<i32>) =
            self.call(Request::Walk { from: from.id, names })?;
        let entries = found.into_iter().map(|found| self.entry(found)).collect();
        Ok(Walk { entries, error: error.map(Errno::from_raw) })
    }

    /// A walk of one name.
    pub fn lookup(&self, directory: &Handle, name: &[u8]) -> Result<Entry> {
        let Walk { mut entries, error } = self.walk(directory, &[name])?;
        entries.pop().ok_or(error.unwrap_or(Errno::EIO))
    }

    /// Looks up a directory, watches it if possible, and lists it if `lists` is set.
    pub fn enter(&self, parent: &Handle, name: &[u8], lists: bool) -> Result<Entered> {
        let request =
            Request::Enter { at: parent.at(name), lists, options: self.watch_options(false) };
        let (found, watch, entries): (_, Option<Watch>, Option<_>) = self.call(request)?;
        let Entry { stat, handle, .. } = self.entry(found);
        let watch = watch.and_then(|watch| self.begin(watch).ok());
        Ok(Entered { handle: handle.ok_or(Errno::EIO)?, stat, watch, entries: watch.and(entries) })
    }

    /// The name may be empty.
    pub fn stat(&self, handle: &Handle, name: &[u8]) -> Result<Stat> {
        self.call(Request::Stat(handle.at(name)))
    }

    pub fn stat_fs(&self, handle: &Handle) -> Result<StatFs> {
        self.call(Request::StatFs(handle.id))
    }

    /// Lists the next few hundred entries of a directory. The first cookie is 0.
    pub fn list(&self, directory: &Handle, cookie: u64) -> Result<Listing> {
        self.call(Request::List { directory: directory.id, cookie })
    }

    /// Opens a regular file with exactly this access mode. The name may be empty.
    pub fn open(
        &self,
        handle: &Handle,
        name: &[u8],
        access: Access,
        truncate: bool,
    ) -> Result<Opened> {
        self.opened(Request::Open { at: handle.at(name), access, truncate })
    }

    /// Opens the first few of these regular files for reading, and leaves out any that fail.
    pub fn open_several<'a>(
        &self,
        directory: &Handle,
        names: impl Iterator<Item = &'a [u8]>,
    ) -> Vec<Opened> {
        let request =
            Request::OpenSeveral { directory: directory.id, names: names.take(MAX_FDS).collect() };
        let (found, fds): (Vec<Found>, _) = self.exchange(request).unwrap_or_default();
        let mut fds = fds.into_iter();
        found.into_iter().filter_map(|found| self.unpack_opened(found, fds.next()).ok()).collect()
    }

    /// Creates and opens a regular file, or fails with `EEXIST`. An empty name creates an unnamed
    /// file, as `O_TMPFILE` does.
    pub fn create(
        &self,
        directory: &Handle,
        name: &[u8],
        access: Access,
        new: Creation,
    ) -> Result<Opened> {
        self.opened(Request::Create { at: directory.at(name), access, new })
    }

    /// Creates any type of file but a regular one.
    pub fn make(
        &self,
        directory: &Handle,
        name: &[u8],
        node: NewNode,
        new: Creation,
    ) -> Result<Entry> {
        let request = Request::Make { at: directory.at(name), node, new };
        self.call(request).map(|found| self.entry(found))
    }

    /// Creates a hard link within one grant. The old name may be empty.
    pub fn link(&self, from: &Handle, old: &[u8], to: &Handle, new: &[u8]) -> Result<Stat> {
        self.call(Request::Link { from: from.at(old), to: to.at(new) })
    }

    pub fn unlink(&self, directory: &Handle, name: &[u8]) -> Result<()> {
        self.call(Request::Remove { at: directory.at(name), directory: false })
    }

    pub fn remove_directory(&self, directory: &Handle, name: &[u8]) -> Result<()> {
        self.call(Request::Remove { at: directory.at(name), directory: true })
    }

    pub fn rename(
        &self,
        from: &Handle,
        old: &[u8],
        to: &Handle,
        new: &[u8],
        how: Rename,
    ) -> Result<()> {
        self.call(Request::Rename { from: from.at(old), to: to.at(new), how })
    }

    /// Returns the attributes as they are afterwards. The name may be empty.
    pub fn set_attributes(&self, handle: &Handle, name: &[u8], new: Attributes) -> Result<Stat> {
        self.call(Request::SetAttributes(handle.at(name), new))
    }

    /// The value of the extended attribute `name` of `file`. `file` may be empty.
    pub fn xattr(&self, handle: &Handle, file: &[u8], name: &[u8]) -> Result<Vec<u8>> {
        self.call(Request::Xattr { at: handle.at(file), name })
    }

    pub fn xattr_names(&self, handle: &Handle, file: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.call(Request::XattrNames(handle.at(file)))
    }

    /// Removes the attribute if there is no `value`. `flags` are those of `setxattr`.
    pub fn set_xattr(
        &self,
        handle: &Handle,
        file: &[u8],
        name: &[u8],
        value: Option<&[u8]>,
        flags: u32,
    ) -> Result<()> {
        if value.is_some_and(|it| it.len() > MAX_XATTR) {
            return Err(Errno::ENOSPC);
        }
        self.call(Request::SetXattr { at: handle.at(file), name, value, flags })
    }

    /// Opens a handle that can hold locks on a file or directory, if its grant shares locks with
    /// the host. An exclusive record lock needs a handle opened `for_writing`. The name may be
    /// empty.
    pub fn open_to_lock(&self, handle: &Handle, name: &[u8], for_writing: bool) -> Result<Handle> {
        self.call(Request::OpenToLock { at: handle.at(name), for_writing })
            .map(|id| self.handle(id, true))
    }

    /// `flock`, which fails with `EAGAIN` rather than wait.
    pub fn flock(&self, file: &Handle, kind: Option<LockKind>) -> Result<()> {
        self.call(Request::Flock(file.id, kind))
    }

    /// `F_OFD_SETLK`.
    pub fn lock(&self, file: &Handle, lock: Lock) -> Result<()> {
        self.call(Request::Lock(file.id, lock))
    }

    /// `F_OFD_GETLK`.
    pub fn conflicting_lock(&self, file: &Handle, lock: Lock) -> Result<Lock> {
        self.call(Request::ConflictingLock(file.id, lock))
    }

    /// `syncfs`, in a writable grant.
    pub fn sync_all(&self, handle: &Handle) -> Result<()> {
        self.call(Request::SyncAll(handle.id))
    }

    /// `fsync` of a directory.
    pub fn sync(&self, directory: &Handle) -> Result<()> {
        self.call(Request::Sync(directory.id))
    }

    /// A `memfd` that allows sealing. The name is only a label.
    pub fn memory(&self, name: &[u8]) -> Result<Scratch> {
        self.scratch(Request::Memory { name })
    }

    /// An unlinked file on a host disk, for data that should not stay in RAM.
    pub fn spill(&self) -> Result<Scratch> {
        self.scratch(Request::Spill)
    }

    /// Makes [`changes`](Self::changes) report on this directory and its entries, until the handle
    /// is dropped or watched again. Handles of one directory may get the same [`Watch`]. If the
    /// caller `needs_events`, the gofer tries harder to use inotify.
    ///
    /// Fails if the host cannot report every change. The caller must then revalidate what it
    /// caches.
    pub fn watch(&self, directory: &Handle, needs_events: bool) -> Result<Watch> {
        self.begin(self.call(Request::Watch(directory.id, self.watch_options(needs_events)))?)
    }

    /// Whether [`changes`](Self::changes) would return anything. This costs one host syscall, or
    /// none before the first watch.
    pub fn has_changes(&self) -> bool {
        self.0.sources.has_changes()
    }

    /// Takes all pending changes in watched directories, whether the host or the guest made them.
    /// Makes no round trip, and never blocks.
    pub fn changes(&self) -> Vec<Change> {
        self.0.sources.changes()
    }

    /// The descriptor that becomes readable when there are events, once any watch uses inotify.
    pub fn notifier(&self) -> Option<&OwnedFd> {
        self.0.sources.inotify()
    }

    fn watch_options(&self, needs_events: bool) -> WatchOptions {
        let takes_signals = self.0.sources.test_signals(|| self.call(Request::TestSignal));
        WatchOptions { needs_events, takes_signals }
    }

    /// Fetches the inotify descriptor, if this is the first watch that needs it.
    fn begin(&self, watch: Watch) -> Result<Watch> {
        let fetch = || self.exchange::<()>(Request::Notifier).ok()?.1.pop();
        let lacks_notifier =
            watch.has_events() && self.0.sources.inotify.get_or_init(fetch).is_none();
        if lacks_notifier { Err(Errno::ENFILE) } else { Ok(watch) }
    }

    fn handle(&self, id: Id, needs_prompt_release: bool) -> Handle {
        let release_through = needs_prompt_release.then(|| self.clone());
        Handle { id, released: Arc::clone(&self.0.released), release_through }
    }

    fn entry(&self, Found { stat, handle, target, needs_prompt_release }: Found) -> Entry {
        Entry { stat, handle: handle.map(|id| self.handle(id, needs_prompt_release)), target }
    }

    fn opened(&self, request: Request) -> Result<Opened> {
        let (found, mut fds) = self.exchange(request)?;
        self.unpack_opened(found, fds.pop())
    }

    fn unpack_opened(&self, found: Found, fd: Option<OwnedFd>) -> Result<Opened> {
        let Entry { stat, handle, .. } = self.entry(found);
        Ok(Opened { fd: fd.ok_or(Errno::ENFILE)?, stat, handle })
    }

    fn scratch(&self, request: Request) -> Result<Scratch> {
        let ((), fds) = self.exchange(request)?;
        let [read_write, read_only] = fds.try_into().map_err(|_| Errno::ENFILE)?;
        Ok(Scratch { read_write, read_only })
    }

    fn call<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        self.exchange(request).map(|(reply, _)| reply)
    }

    /// Descriptors are missing from the result if the Sentry has no room for them.
    fn exchange<T: DeserializeOwned>(&self, request: Request) -> Result<(T, Vec<OwnedFd>)> {
        assert_may_sleep();
        let Connection { socket, released, .. } = &*self.0;
        let buffer = &mut **self.0.buffer.lock();
        let message = {
            let mut released = released.lock();
            let keep = released.len().saturating_sub(MAX_RELEASED);
            Message { released: released.split_off(keep), request }
        };
        let Ok(bytes) = postcard::to_slice(&message, buffer) else {
            released.lock().extend(message.released);
            return Err(Errno::ENAMETOOLONG);
        };
        retry_on_intr(|| rustix::io::write(socket, bytes)).map_err(|_| Errno::EIO)?;
        let (len, fds) = scm_rights::receive(socket, buffer).map_err(|_| Errno::EIO)?;
        let reply: Result<T, i32> = postcard::from_bytes(&buffer[..len]).map_err(|_| Errno::EIO)?;
        Ok((reply.map_err(Errno::from_raw)?, fds))
    }
}

impl Handle {
    fn at<'a>(&self, name: &'a [u8]) -> At<'a> {
        At { handle: self.id, name }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.released.lock().push(self.id);
        if let Some(client) = &self.release_through {
            let _ = client.call::<()>(Request::Release);
        }
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "Handle({})", self.id)
    }
}
