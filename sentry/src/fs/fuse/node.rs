//! Inodes of FUSE. Each stands for one node of the server's, and turns the VFS's calls into requests.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use ravelin_abi::fs::{Access, FileType, Mode, OpenFlags, StatFs};
use ravelin_abi::fuse::{Features, StatFsOut, opcode};
use ravelin_abi::{Errno, PAGE_SIZE, Result, Tid, raw};

use super::connection::Connection;
use super::directory::Entry;
use super::pages::Pages;
use super::remote::{Handle, Remote};
use super::request::Request;
use super::{OpenDirectory, OpenFile};
use crate::CurrentTask;
use crate::snapshot::Persist;
use crate::sync::Mutex;
use crate::task::Credentials;
use crate::time::Instant;
use crate::vfs::{
    Attributes, Change, FileOps, Inode, InodeOps, Link, Name, NamedFile, NewFile, Opened, Rename,
    XattrChange,
};

/// The flags of `open` that are the kernel's own business.
const UNTOLD: OpenFlags =
    OpenFlags::CREAT.union(OpenFlags::EXCL).union(OpenFlags::NOCTTY).union(OpenFlags::CLOEXEC);

#[derive(Persist)]
pub struct Node {
    pub(super) remote: Arc<Remote>,
    pub(super) kind: FileType,
    /// Tells this from an earlier node that had the same number.
    pub(super) generation: u64,
    pub(super) state: Mutex<State>,
    last_names_version: AtomicU64,
}

#[derive(Default, Persist)]
pub(super) struct State {
    pub attributes: Attributes,
    pub attributes_expire: Instant,
    pub version: u64,
    /// The name under which the server has last shown this node.
    pub entry: Option<Entry>,
    /// Counts the times that the server has withdrawn the entries of this directory.
    pub epoch: u64,
    /// The file that the server has opened for the thread that created it.
    pub created: Option<(Tid, Arc<Handle>)>,
    pub pages: Weak<Pages>,
}

impl Node {
    pub(super) fn new(remote: Arc<Remote>, kind: FileType, generation: u64) -> Self {
        Self { remote, kind, generation, state: Mutex::default(), last_names_version: 0.into() }
    }

    pub(super) fn of(inode: &Inode) -> Result<&Self> {
        inode.downcast().ok_or(Errno::EXDEV)
    }

    pub(super) fn is(&self, inode: &Inode) -> bool {
        inode.downcast().is_some_and(|it| std::ptr::eq(self, it))
    }

    pub(super) fn connection(&self) -> &Arc<Connection> {
        &self.remote.connection
    }

    pub(super) fn admit(&self, task: &CurrentTask) -> Result<()> {
        self.check_user(&task.credentials())
    }

    pub(super) fn pages(&self) -> Option<Arc<Pages>> {
        self.state.lock().pages.upgrade()
    }

    pub(super) fn expire_pages(&self) {
        self.pages().inspect(|it| it.expire());
    }

    /// Has the name looked up again if the server no longer knows the node.
    pub(super) fn failed(&self, errno: Errno) {
        if matches!(errno, Errno::ESTALE | Errno::ENOENT) {
            self.expire_entry();
        }
    }

    fn call_for_xattr(&self, task: &CurrentTask, request: Request) -> Result<Vec<u8>> {
        self.admit(task)?;
        self.connection().call_optional(task, request)?.ok_or(Errno::EOPNOTSUPP)
    }

    /// Asks for a value, or for the list of names, with room for the largest.
    fn read_xattr(&self, task: &CurrentTask, opcode: u32, name: Option<&[u8]>) -> Result<Vec<u8>> {
        let request = self.remote.request(opcode).with(&[raw::XATTR_SIZE_MAX, 0]);
        let request = name.into_iter().fold(request, Request::with_name);
        self.call_for_xattr(task, request.expecting_up_to(raw::XATTR_SIZE_MAX as usize))
    }
}

impl InodeOps for Node {
    fn attributes(&self, task: &CurrentTask) -> Result<Attributes> {
        self.admit(task)?;
        self.current_attributes(task, None)
    }

    fn permissions(&self, task: &CurrentTask) -> Result<Attributes> {
        if !self.checks_permissions() {
            return self.attributes(task);
        }
        let last = self.last_attributes();
        Ok(Attributes { mode: last.mode - Mode::STICKY, ..last })
    }

    fn checks_permissions(&self) -> bool {
        !self.connection().settings.has_default_permissions
    }

    fn check_user(&self, who: &Credentials) -> Result<()> {
        self.connection().settings.admit(who)
    }

    fn confirm_access(&self, task: &CurrentTask, access: Access) -> Result<()> {
        self.admit(task)?;
        if !self.checks_permissions() {
            return Ok(());
        }
        let request = self.remote.request(opcode::ACCESS).with(&[access.bits(), 0]);
        self.connection().call_optional(task, request).map(drop)
    }

    fn applies_umask(&self) -> bool {
        self.connection().terms_now().is_ok_and(|it| it.has(Features::DONT_MASK))
    }

    fn enforces_acls(&self) -> bool {
        false
    }

    fn change(&self, task: &CurrentTask, _: &Arc<Inode>, change: &Change) -> Result<()> {
        self.apply(task, change)
    }

    fn may_be_privileged(&self) -> bool {
        self.last_attributes().mode.intersects(Mode::SET_UID | Mode::SET_GID)
    }

    fn usage(&self, task: &CurrentTask) -> Result<StatFs> {
        // `df` lists the mounts of other users without an error, as empty.
        if self.admit(task).is_err() {
            return Ok(StatFs::default());
        }
        let reply: StatFsOut = self.connection().ask(task, self.remote.request(opcode::STATFS))?;
        Ok(StatFs {
            block_size: reply.block_size.into(),
            fragment_size: reply.fragment_size.into(),
            blocks: reply.blocks,
            free_blocks: reply.free_blocks,
            available_blocks: reply.available_blocks,
            files: reply.files,
            free_files: reply.free_files,
            name_max: reply.name_max.into(),
            ..StatFs::default()
        })
    }

    fn options(&self) -> Vec<String> {
        self.connection().settings.describe()
    }

    fn abort(&self) {
        self.connection().abort();
    }

    fn unmounted(&self) {
        self.connection().unmounted();
    }

    fn open(&self, task: &CurrentTask, _: &Arc<Inode>, flags: OpenFlags) -> Opened {
        let created = self.state.lock().created.take_if(|it| it.0 == task.tid());
        // If the `open` that created the file has failed, this is another one.
        let mode = |flags: OpenFlags| flags & (OpenFlags::ACCESS_MODE | OpenFlags::TRUNC);
        if let Some((_, handle)) = created.filter(|it| mode(it.1.flags) == mode(flags)) {
            return Ok(Box::new(OpenFile::new(handle)));
        }
        let truncates = flags.contains(OpenFlags::TRUNC);
        let mut told = flags - UNTOLD;
        if !self.connection().terms(task)?.has(Features::ATOMIC_TRUNCATE) {
            told -= OpenFlags::TRUNC;
        }
        let handle = self.remote.open(task, told, false).inspect_err(|&it| self.failed(it))?;
        if told.contains(OpenFlags::TRUNC) && !self.connection().lacks(opcode::OPEN) {
            self.expire_attributes();
            self.pages().map_or(Ok(()), |it| it.resize(task, 0))?;
        } else if truncates {
            self.resize(task, 0, None)?;
        }
        Ok(Box::new(OpenFile::new(handle)))
    }

    fn open_directory(
        &self,
        task: &CurrentTask,
        _: &Arc<Inode>,
        flags: OpenFlags,
    ) -> Result<Option<Box<dyn FileOps>>> {
        let handle =
            self.remote.open(task, flags - UNTOLD, true).inspect_err(|&it| self.failed(it))?;
        Ok(Some(Box::new(OpenDirectory(handle))))
    }

    fn truncate(&self, task: &CurrentTask, _: &Arc<Inode>, size: u64) -> Result<()> {
        self.resize(task, size, None)
    }

    fn read_link(&self, task: &CurrentTask) -> Result<Link> {
        let request = self.remote.request(opcode::READLINK).expecting_up_to(PAGE_SIZE as usize - 1);
        let reply = self.connection().call(task, request)?;
        Ok(Link::Path(reply.split(|&byte| byte == 0).next().unwrap_or_default().into()))
    }

    /// Each name has a lifetime of its own, so no version vouches for any.
    fn names_version(&self, _: &CurrentTask) -> Option<u64> {
        Some(self.last_names_version.fetch_add(1, Relaxed))
    }

    fn still_has_name(&self, task: &CurrentTask, directory: &Inode, name: &[u8]) -> bool {
        Self::of(directory).is_ok_and(|it| self.is_entry_valid(task, it, name))
    }

    fn lookup(&self, task: &CurrentTask, this: &Arc<Inode>, name: &[u8]) -> Result<Arc<Inode>> {
        self.find(task, this, name)
    }

    fn create(
        &self,
        task: &CurrentTask,
        this: &Arc<Inode>,
        name: &[u8],
        new: &NewFile,
    ) -> Result<Arc<Inode>> {
        self.make(task, this, name, new).inspect(|_| self.expire_attributes())
    }

    fn link(&self, task: &CurrentTask, entry: NamedFile) -> Result<()> {
        self.add_link(task, entry)
    }

    fn remove(&self, task: &CurrentTask, NamedFile { name, file, .. }: NamedFile) -> Result<()> {
        let opcode = if file.is_directory() { opcode::RMDIR } else { opcode::UNLINK };
        let outcome = self.connection().call(task, self.remote.request(opcode).with_name(name));
        self.expire_attributes();
        Self::of(file)?.expire_entry();
        outcome.map(drop)
    }

    fn rename(&self, task: &CurrentTask, rename: &Rename) -> Result<()> {
        self.move_entry(task, rename)
    }

    fn xattr(&self, task: &CurrentTask, name: &[u8]) -> Result<Vec<u8>> {
        self.read_xattr(task, opcode::GETXATTR, Some(name))
    }

    fn xattr_names(&self, task: &CurrentTask) -> Result<Vec<Name>> {
        let list = self.read_xattr(task, opcode::LISTXATTR, None)?;
        let name =
            |text: &[u8]| text.strip_suffix(b"\0").filter(|it| !it.is_empty()).map(Name::from);
        list.split_inclusive(|&byte| byte == 0).map(|it| name(it).ok_or(Errno::EIO)).collect()
    }

    fn set_xattr(&self, task: &CurrentTask, _: &Arc<Inode>, new: XattrChange) -> Result<()> {
        let request = match new.value {
            None => self.remote.request(opcode::REMOVEXATTR).with_name(new.name),
            Some(value) => {
                let request = self.remote.request(opcode::SETXATTR);
                request
                    .with(&[value.len() as u32, new.flags.bits()])
                    .with_name(new.name)
                    .with_bytes(value)
            }
        };
        self.call_for_xattr(task, request).map(|_| self.expire_attributes())
    }
}
