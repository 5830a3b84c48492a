//! Inodes, and what a file system implements.

use std::any::Any;
use std::sync::atomic::{AtomicI32, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use ravelin_abi::fs::{DeviceId, FileType, Mode, OpenFlags, Seals, StatFs, XattrFlags};
use ravelin_abi::time::Timespec;
use ravelin_abi::{Errno, Gid, Result, Uid};

use super::events::Listeners;
use super::locks::Locks;
use super::mount::Writing;
use super::{Dentry, FileOps, Location};
use crate::CurrentTask;
use crate::fs::Options;

/// A name in a directory, or the target of a symlink.
pub type Name = Arc<[u8]>;

/// One instance of a file system.
#[derive(Debug)]
pub struct FileSystem {
    /// Its type, as in `/proc/mounts`.
    pub name: &'static str,
    pub magic: u32,
    pub device: DeviceId,
    /// Whether it shows host files, which change behind the VFS's back.
    follows_host: bool,
    last_number: AtomicU64,
    /// How many its files have.
    pub(super) listeners: AtomicUsize,
}

impl FileSystem {
    /// Where the host numbers the files, ours start here. That is out of the host's way, and still
    /// exact as a JavaScript number.
    const BEYOND_HOST_NUMBERS: u64 = 1 << 42;

    pub(super) fn new(
        name: &'static str,
        magic: u32,
        device: DeviceId,
        follows_host: bool,
    ) -> Arc<Self> {
        let last_number = AtomicU64::new(if follows_host { Self::BEYOND_HOST_NUMBERS } else { 0 });
        Arc::new(Self {
            name,
            magic,
            device,
            follows_host,
            last_number,
            listeners: AtomicUsize::new(0),
        })
    }

    /// An inode number that this has not returned before.
    pub fn next_number(&self) -> u64 {
        self.last_number.fetch_add(1, Ordering::Relaxed) + 1
    }
}

/// Tells a file from every other that exists: `st_dev` and `st_ino`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileId {
    pub device: DeviceId,
    pub number: u64,
}

/// What `stat` tells of a file, other than its identity and type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Attributes {
    pub mode: Mode,
    pub uid: Uid,
    pub gid: Gid,
    pub links: u32,
    pub size: u64,
    /// In units of 512 bytes.
    pub blocks: u64,
    /// The device that a device node stands for.
    pub device: DeviceId,
    pub accessed: Timespec,
    pub modified: Timespec,
    pub changed: Timespec,
}

impl Attributes {
    /// Those of an empty file with one name, made at `now`.
    pub fn new(mode: Mode, uid: Uid, gid: Gid, now: Timespec) -> Self {
        let (accessed, modified, changed) = (now, now, now);
        Self { mode, uid, gid, links: 1, accessed, modified, changed, ..Self::default() }
    }

    pub fn apply(&mut self, change: &Change, now: Timespec) {
        self.mode = change.mode.unwrap_or(self.mode);
        self.uid = change.uid.unwrap_or(self.uid);
        self.gid = change.gid.unwrap_or(self.gid);
        self.accessed = change.accessed.unwrap_or(self.accessed);
        self.modified = change.modified.unwrap_or(self.modified);
        self.changed = now;
    }
}

/// New values for some of a file's [`Attributes`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Change {
    pub mode: Option<Mode>,
    pub uid: Option<Uid>,
    pub gid: Option<Gid>,
    pub accessed: Option<Timespec>,
    pub modified: Option<Timespec>,
    /// Whether both times are the present, which takes less than the owner's rights.
    pub is_touch: bool,
}

/// A file to be made.
#[derive(Clone, Copy, Debug)]
pub struct NewFile<'a> {
    pub kind: FileType,
    pub mode: Mode,
    pub uid: Uid,
    pub gid: Gid,
    /// For a device node.
    pub device: DeviceId,
    /// For a symlink.
    pub target: &'a [u8],
    /// For a regular file that is opened next.
    pub flags: Option<OpenFlags>,
}

/// A rename that has passed every check but whether a replaced directory is empty.
pub struct Rename<'a> {
    pub from: &'a Arc<Inode>,
    pub old_name: &'a [u8],
    pub to: &'a Arc<Inode>,
    pub new_name: &'a [u8],
    pub moved: &'a Arc<Inode>,
    /// What has the new name now.
    pub replaced: Option<&'a Arc<Inode>>,
    /// Whether `replaced` gets the old name.
    pub exchange: bool,
    /// What is left under the old name, for `RENAME_WHITEOUT`.
    pub whiteout: Option<NewFile<'a>>,
}

#[derive(Clone, Debug)]
pub struct DirEntry {
    pub name: Name,
    pub number: u64,
    pub kind: FileType,
}

/// Where a symlink leads.
pub enum Link {
    Path(Name),
    /// Straight to a file, whatever its name is by now, as the links in `/proc/pid/fd` do.
    Magic(Location),
}

/// What a file system does for one inode, which is `this`.
///
/// The VFS has checked permissions and types first: only a directory is asked for names, only a
/// symlink for its target, and so on. Names are never empty, `.` or `..`.
#[allow(unused_variables)]
pub trait InodeOps: Any + Send + Sync {
    fn attributes(&self, task: &CurrentTask) -> Result<Attributes>;

    /// Attributes of which only the mode and the owners need be current, if those come cheaper.
    fn permissions(&self, task: &CurrentTask) -> Result<Attributes> {
        self.attributes(task)
    }

    fn change(&self, task: &CurrentTask, this: &Arc<Inode>, change: &Change) -> Result<()> {
        Err(Errno::EPERM)
    }

    /// False if a write need not ask for the attributes to look for set-id bits and capabilities.
    fn may_be_privileged(&self) -> bool {
        false
    }

    /// Whether the file may be given inode flags, which the VFS then keeps.
    fn keeps_flags(&self) -> bool {
        false
    }

    /// Has the host's edits in this directory reported to `dentry`, which is its own.
    fn relay_host_edits(&self, task: &CurrentTask, dentry: &Arc<Dentry>) {}

    /// Whether such an edit of an entry or, with an empty name, of the directory can be seen.
    fn shows_host_entry(&self, name: &[u8]) -> bool {
        true
    }

    /// The counts and sizes of `statfs`.
    fn usage(&self, task: &CurrentTask) -> Result<StatFs> {
        Ok(StatFs::default())
    }

    /// Asked of a root: the file system's own options, as `/proc/mounts` lists them.
    fn options(&self) -> Vec<String> {
        Vec::new()
    }

    /// Asked of a root, by a remount.
    fn reconfigure(&self, task: &CurrentTask, options: &Options) -> Result<()> {
        Ok(())
    }

    /// Makes all that has been written to the file system durable.
    fn sync_all(&self, task: &CurrentTask) -> Result<()> {
        Ok(())
    }

    /// Opens a regular file, and empties it on `TRUNC`. The VFS opens directories, devices and
    /// FIFOs itself.
    fn open(
        &self,
        task: &CurrentTask,
        this: &Arc<Inode>,
        flags: OpenFlags,
    ) -> Result<Box<dyn FileOps>> {
        Err(Errno::ENXIO)
    }

    /// Sets the size of a regular file. Files that have none, as in `/proc`, ignore it.
    fn truncate(&self, task: &CurrentTask, this: &Arc<Inode>, size: u64) -> Result<()> {
        Ok(())
    }

    /// Makes a directory's entries durable.
    fn sync(&self, task: &CurrentTask) -> Result<()> {
        Ok(())
    }

    fn read_link(&self, task: &CurrentTask) -> Result<Link> {
        Err(Errno::EINVAL)
    }

    /// A number that changes whenever this directory's names change other than through the VFS.
    /// The results of [`lookup`](Self::lookup), found or not, are cached while it stays the same.
    /// With `None`, nothing is cached and no lock is held during a lookup.
    fn names_version(&self, task: &CurrentTask) -> Option<u64> {
        None
    }

    /// Fails with `ENOENT` if there is no such name.
    fn lookup(&self, task: &CurrentTask, this: &Arc<Inode>, name: &[u8]) -> Result<Arc<Inode>> {
        Err(Errno::ENOENT)
    }

    /// Every entry but `.` and `..`.
    fn list(&self, task: &CurrentTask) -> Result<Vec<DirEntry>> {
        Ok(Vec::new())
    }

    fn create(
        &self,
        task: &CurrentTask,
        this: &Arc<Inode>,
        name: &[u8],
        new: &NewFile,
    ) -> Result<Arc<Inode>> {
        Err(if new.kind == FileType::Regular { Errno::EACCES } else { Errno::EPERM })
    }

    /// Makes a regular file with no name, for `O_TMPFILE`.
    fn create_unnamed(
        &self,
        task: &CurrentTask,
        this: &Arc<Inode>,
        new: &NewFile,
    ) -> Result<Arc<Inode>> {
        Err(Errno::EOPNOTSUPP)
    }

    /// Gives `file`, which is of the same file system, another name.
    fn link(
        &self,
        task: &CurrentTask,
        this: &Arc<Inode>,
        name: &[u8],
        file: &Arc<Inode>,
    ) -> Result<()> {
        Err(Errno::EPERM)
    }

    /// Removes a name of `file`. Fails with `ENOTEMPTY` for a directory that has entries.
    fn remove(
        &self,
        task: &CurrentTask,
        this: &Arc<Inode>,
        name: &[u8],
        file: &Arc<Inode>,
    ) -> Result<()> {
        Err(Errno::EPERM)
    }

    /// Called on the directory that the file leaves.
    fn rename(&self, task: &CurrentTask, rename: &Rename) -> Result<()> {
        Err(Errno::EPERM)
    }

    fn xattr(&self, task: &CurrentTask, name: &[u8]) -> Result<Vec<u8>> {
        Err(Errno::EOPNOTSUPP)
    }

    fn xattr_names(&self, task: &CurrentTask) -> Result<Vec<Name>> {
        Ok(Vec::new())
    }

    /// Sets an extended attribute, or removes it if there is no `value`.
    fn set_xattr(
        &self,
        task: &CurrentTask,
        this: &Arc<Inode>,
        name: &[u8],
        value: Option<&[u8]>,
        flags: XattrFlags,
    ) -> Result<()> {
        Err(Errno::EOPNOTSUPP)
    }

    /// `None` for a file that cannot have seals.
    fn seals(&self) -> Option<Seals> {
        None
    }

    fn add_seals(&self, task: &CurrentTask, seals: Seals) -> Result<()> {
        Err(Errno::EINVAL)
    }
}

/// A file. A file system that has locks, FIFOs or sockets keeps one of these for each live file.
pub struct Inode {
    fs: Arc<FileSystem>,
    number: u64,
    kind: FileType,
    ops: Box<dyn InodeOps>,
    /// How many have it open for writing or, negated, how many are running it.
    writers: AtomicI32,
    attached: OnceLock<Arc<dyn Any + Send + Sync>>,
    pub(super) locks: OnceLock<Box<Locks>>,
    pub(super) listeners: OnceLock<Box<Listeners>>,
    pub(super) flags: AtomicU32,
    /// How many open files there are of a regular one.
    pub(super) opens: AtomicU32,
    /// `F_SET_RW_HINT`, which nothing here has a use for.
    pub write_hint: AtomicU8,
}

impl Inode {
    pub fn new(fs: &Arc<FileSystem>, number: u64, kind: FileType, ops: impl InodeOps) -> Arc<Self> {
        Arc::new(Self {
            fs: fs.clone(),
            number,
            kind,
            ops: Box::new(ops),
            writers: AtomicI32::new(0),
            attached: OnceLock::new(),
            locks: OnceLock::new(),
            listeners: OnceLock::new(),
            flags: AtomicU32::new(0),
            opens: AtomicU32::new(0),
            write_hint: AtomicU8::new(0),
        })
    }

    pub fn fs(&self) -> &Arc<FileSystem> {
        &self.fs
    }

    pub fn number(&self) -> u64 {
        self.number
    }

    pub fn id(&self) -> FileId {
        FileId { device: self.fs.device, number: self.number }
    }

    pub fn kind(&self) -> FileType {
        self.kind
    }

    pub fn is_directory(&self) -> bool {
        self.kind == FileType::Directory
    }

    pub fn is_regular(&self) -> bool {
        self.kind == FileType::Regular
    }

    pub fn ops(&self) -> &dyn InodeOps {
        &*self.ops
    }

    pub fn downcast<T: InodeOps>(&self) -> Option<&T> {
        (self.ops() as &dyn Any).downcast_ref()
    }

    pub fn downcast_mut<T: InodeOps>(&mut self) -> Option<&mut T> {
        (&mut *self.ops as &mut dyn Any).downcast_mut()
    }

    pub fn attributes(&self, task: &CurrentTask) -> Result<Attributes> {
        self.ops.attributes(task)
    }

    pub(super) fn is_being_written(&self) -> bool {
        self.writers.load(Ordering::Acquire) > 0
    }

    pub(super) fn open_files(&self) -> u32 {
        self.opens.load(Ordering::Acquire)
    }

    /// Catches up with the host's edits if this can show any, and says whether it can. A syscall
    /// does this once, before it relies on what is cached.
    pub fn refresh(&self, task: &CurrentTask) -> bool {
        if self.fs.follows_host {
            task.kernel().vfs().host.refresh();
        }
        self.fs.follows_host
    }

    /// What lives behind a FIFO or a socket's name: the result of the first `make`. It stays for
    /// as long as the inode does. Fails with `ENXIO` if something other than a `T` is there.
    pub fn attach<T: Any + Send + Sync>(&self, make: impl FnOnce() -> Arc<T>) -> Result<Arc<T>> {
        self.attached.get_or_init(|| make()).clone().downcast().map_err(|_| Errno::ENXIO)
    }

    pub fn attached<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        self.attached.get()?.clone().downcast().ok()
    }
}

/// The right to write a file or to run it. Nobody has the one while anybody has the other.
pub(super) struct Claim {
    inode: Arc<Inode>,
    sign: i32,
    _mount: Option<Writing>,
}

impl Claim {
    pub fn write(place: &Location) -> Result<Self> {
        Self::new(place.inode(), 1, Some(Writing::new(&place.mount)?))
    }

    pub fn run(inode: &Arc<Inode>) -> Result<Self> {
        Self::new(inode, -1, None)
    }

    fn new(inode: &Arc<Inode>, sign: i32, _mount: Option<Writing>) -> Result<Self> {
        let claim = |count: i32| count.checked_add(sign).filter(|_| count.signum() != -sign);
        match inode.writers.fetch_update(Ordering::AcqRel, Ordering::Acquire, claim) {
            Ok(_) => Ok(Self { inode: inode.clone(), sign, _mount }),
            Err(_) => Err(Errno::ETXTBSY),
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.inode.writers.fetch_sub(self.sign, Ordering::AcqRel);
    }
}
