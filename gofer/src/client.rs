//! The Sentry's end of the connection to the gofer. A request makes no host syscall but `write`, and
//! `recvmsg` or `read`.
//!
//! Each method is one round trip, except for those that *defer* a request, which then travels with
//! the next one. Most take a handle and a name. The name is one component in the handle's directory
//! or, where the method allows it, empty for the handle's own file.

use std::fmt;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use ravelin_abi::{Errno, Result};
use serde::de::DeserializeOwned;

use crate::dnotify::Signals;
use crate::link::Link;
use crate::outbox::{KeptOpen, Outbox};
use crate::protocol::{
    At, Deferred, Found, FoundDirectory, Id, MAX_FDS, MAX_WALK, MAX_XATTR, Request, WatchOptions,
};
use crate::sync::{Mutex, assert_may_sleep, rank};
use crate::watch::{Change, Pending, Sources, Watch};
use crate::{
    Access, Attributes, Creation, Listed, Listing, Lock, LockKind, NewNode, Prefetch, Rename, Stat,
    StatFs,
};

/// A connection to the gofer. Clones share it. Once the gofer is gone, every call gives `EIO`.
#[derive(Clone)]
pub struct Client(Arc<Connection>);

struct Connection {
    /// Held from sending a request until its reply has been decoded.
    link: Mutex<Link, { rank::CONNECTION }>,
    /// The link's socket, to see without that lock whether the gofer has gone.
    socket: Arc<OwnedFd>,
    outbox: Arc<Outbox>,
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
    outbox: Arc<Outbox>,
    release_through: Option<Client>,
    /// For a new file that is not held back, the number of the message that created it.
    created_by: Option<u64>,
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
    /// The files of the listing that were opened for reading.
    pub opened: Vec<Opened>,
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
        let socket = Arc::new(socket);
        Self(Arc::new(Connection {
            link: Mutex::new(Link::new(socket.clone())),
            socket,
            outbox: Arc::default(),
            sources: Sources::default(),
            owner,
        }))
    }

    /// Lets the gofer use watches that report through `signals`.
    pub fn take_signals(&self, signals: Signals) {
        let _ = self.0.sources.signals.set(signals);
    }

    /// Lets the gofer use watches that report through the signals that `other` has taken.
    pub fn share_signals(&self, other: &Self) {
        other.0.sources.signals.get().inspect(|signals| self.take_signals(signals.share()));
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

    /// Looks up a directory, and watches it if possible.
    pub fn enter(&self, parent: &Handle, name: &[u8], prefetch: Prefetch) -> Result<Entered> {
        let options = self.watch_options(false);
        self.entered(Request::Enter { at: parent.at(name), prefetch, options })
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

    /// As [`open`](Self::open) for reading, but cheaper, since the result has no handle.
    pub fn open_to_read(&self, handle: &Handle, name: &[u8]) -> Result<Opened> {
        let (stat, mut fds) = self.exchange(Request::OpenToRead(handle.at(name)))?;
        Ok(Opened::without_handle((stat, fds.pop().ok_or(Errno::ENFILE)?)))
    }

    /// Opens the first few of these regular files for reading, and leaves out any that fail.
    pub fn open_several<'a>(
        &self,
        directory: &Handle,
        names: impl Iterator<Item = &'a [u8]>,
    ) -> Vec<Opened> {
        let request =
            Request::OpenSeveral { directory: directory.id, names: names.take(MAX_FDS).collect() };
        let (stats, fds): (Vec<Stat>, _) = self.exchange(request).unwrap_or_default();
        stats.into_iter().zip(fds).map(Opened::without_handle).collect()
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
        // If another thread's message comes in between, this is too low, and the file is never
        // taken for the newest.
        let message = self.0.outbox.messages() + 1;
        let mut opened = self.opened(Request::Create { at: directory.at(name), access, new })?;
        if let Some(handle) = opened.handle.as_mut().filter(|it| it.release_through.is_none()) {
            handle.created_by = Some(message);
        }
        Ok(opened)
    }

    /// Whether the last request was the one that created `file`, and the file is not held back.
    pub fn is_newest(&self, file: &Handle) -> bool {
        file.created_by == Some(self.0.outbox.messages())
    }

    /// Creates a directory and enters it. It is watched and listed only if the watch would outlast
    /// the guest's own changes in it.
    pub fn make_directory(&self, parent: &Handle, name: &[u8], new: Creation) -> Result<Entered> {
        self.entered(Request::MakeDirectory { at: parent.at(name), new })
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

    /// Defers a change of attributes that the host will not refuse, if the file [is the
    /// newest](Self::is_newest). Returns whether it did. `open` stays open until the change is
    /// made, so that a watcher on the host that hears of the close finds the file finished.
    pub fn defer_attributes(&self, file: &Handle, new: Attributes, open: KeptOpen) -> bool {
        let request = Deferred::SetAttributes(file.id, new);
        file.created_by.is_some_and(|message| self.0.outbox.defer_after(message, request, open))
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
        // In one message, a release and a new lock would give nobody else a turn.
        if lock.kind.is_some() && self.0.outbox.gives_up(file.id, lock) {
            self.flush();
        }
        self.call(Request::Lock(file.id, lock))
    }

    /// Defers a [`lock`](Self::lock) that only gives something up, and so meets no conflict.
    pub fn defer_unlock(&self, file: &Handle, lock: Lock) {
        if !self.0.outbox.defer(Deferred::Lock(file.id, lock)) {
            let _ = self.lock(file, lock);
        }
    }

    /// Whether any deferred request has yet to be carried out.
    pub fn has_deferred(&self) -> bool {
        self.0.outbox.has_unfinished()
    }

    /// Returns once all requests that have been deferred are carried out.
    pub fn flush(&self) {
        if self.has_deferred() {
            let _ = self.call::<()>(Request::Flush);
        }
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
        self.several_memories(name, 1)?.pop().ok_or(Errno::ENFILE)
    }

    /// Up to `count` files like that of [`memory`](Self::memory), and at most 16.
    pub fn several_memories(&self, name: &[u8], count: usize) -> Result<Vec<Scratch>> {
        self.scratch(Request::Memory { name, count })
    }

    /// A read-only descriptor of the index of the sandbox's image.
    pub fn image_index(&self) -> Result<OwnedFd> {
        self.exchange::<()>(Request::ImageIndex)?.1.pop().ok_or(Errno::ENFILE)
    }

    /// A read-only descriptor of the regular file that has this number in the image's index.
    pub fn image_data(&self, number: u32) -> Result<OwnedFd> {
        self.exchange::<()>(Request::ImageData(number))?.1.pop().ok_or(Errno::ENFILE)
    }

    /// An unlinked file on a host disk, for data that should not stay in RAM.
    pub fn spill(&self) -> Result<Scratch> {
        self.scratch(Request::Spill)?.pop().ok_or(Errno::ENFILE)
    }

    /// Makes [`changes`](Self::changes) report on this directory and its entries, until the handle
    /// is dropped or watched again. Handles of one directory may get the same [`Watch`]. If the
    /// caller `needs_events`, the gofer tries harder to use inotify. Also returns the directory's
    /// status, as it was after the watch began.
    ///
    /// Fails if the host cannot report every change. The caller must then revalidate what it
    /// caches.
    pub fn watch(&self, directory: &Handle, needs_events: bool) -> Result<(Watch, Stat)> {
        let options = self.watch_options(needs_events);
        let (watch, stat) = self.call(Request::Watch(directory.id, options))?;
        Ok((self.begin(watch)?, stat))
    }

    /// Where there are [`changes`](Self::changes) to take. This costs one host syscall, or none
    /// before the first watch.
    pub fn pending(&self) -> Pending {
        self.0.sources.pending()
    }

    /// Takes the `pending` changes in watched directories, whether the host or the guest made them.
    /// Makes no round trip, and never blocks.
    pub fn changes(&self, pending: Pending) -> Vec<Change> {
        self.0.sources.changes(pending)
    }

    /// Waits until a watch that uses inotify has events. Gives false if none has ever used inotify, or
    /// once the gofer has gone.
    pub fn wait_for_events(&self) -> bool {
        assert_may_sleep();
        self.0.sources.wait_for_events(&self.0.socket)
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
        Handle { id, outbox: self.0.outbox.clone(), release_through, created_by: None }
    }

    fn entry(&self, Found { stat, handle, target, needs_prompt_release }: Found) -> Entry {
        Entry { stat, handle: handle.map(|id| self.handle(id, needs_prompt_release)), target }
    }

    fn entered(&self, request: Request) -> Result<Entered> {
        let (FoundDirectory { handle, stat, watch, entries, opened }, fds) =
            self.exchange(request)?;
        let stats = opened.iter().map_while(|&index| Some(entries.as_ref()?.get(index)?.stat));
        let opened = stats.zip(fds).map(Opened::without_handle).collect();
        let (handle, watch) =
            (self.handle(handle, false), watch.and_then(|it| self.begin(it).ok()));
        Ok(Entered { handle, stat, watch, entries: watch.and(entries), opened })
    }

    fn opened(&self, request: Request) -> Result<Opened> {
        let (found, mut fds) = self.exchange(request)?;
        let Entry { stat, handle, .. } = self.entry(found);
        Ok(Opened { fd: fds.pop().ok_or(Errno::ENFILE)?, stat, handle })
    }

    fn scratch(&self, request: Request) -> Result<Vec<Scratch>> {
        let mut fds = self.exchange::<()>(request)?.1.into_iter();
        let next = || Some(Scratch { read_write: fds.next()?, read_only: fds.next()? });
        Ok(std::iter::from_fn(next).collect())
    }

    fn call<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        self.exchange(request).map(|(reply, _)| reply)
    }

    /// Descriptors are missing from the result if the Sentry has no room for them.
    fn exchange<T: DeserializeOwned>(&self, request: Request) -> Result<(T, Vec<OwnedFd>)> {
        assert_may_sleep();
        let mut link = self.0.link.lock();
        let reply = self.0.outbox.send_with(request, |message| link.exchange(message));
        reply.unwrap_or(Err(Errno::ENAMETOOLONG))
    }
}

impl Opened {
    fn without_handle((stat, fd): (Stat, OwnedFd)) -> Self {
        Self { fd, stat, handle: None }
    }
}

impl Handle {
    fn at<'a>(&self, name: &'a [u8]) -> At<'a> {
        At { handle: self.id, name }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.outbox.release(self.id);
        if let Some(client) = &self.release_through {
            let _ = client.call::<()>(Request::Flush);
        }
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "Handle({})", self.id)
    }
}
