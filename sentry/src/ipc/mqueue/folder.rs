//! The names of POSIX message queues: mq_open(3), mq_unlink(3) and the `mqueue` file system.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use ravelin_abi::fs::{Access, FileType, Mode, OpenFlags};
use ravelin_abi::ipc::QueueAttributes;
use ravelin_abi::process::Caps;
use ravelin_abi::{Errno, Gid, Result, Uid, raw};

use super::{OpenQueue, Queue};
use crate::CurrentTask;
use crate::limits::Quota;
use crate::snapshot::Persist;
use crate::sync::{Mutex, rank};
use crate::vfs::{
    self, Attributes, Change, DirEntry, File, Inode, InodeOps, Location, Name, NamedFile, NewFile,
};

const MQUEUE_MAGIC: u32 = 0x1980_0202;
/// The size that Linux reports for every queue.
const FILE_SIZE: u64 = 80;

/// Made when it is first needed.
#[derive(Default, Persist)]
pub struct QueueFolder(OnceLock<Arc<Inode>>);

#[derive(Persist)]
pub(crate) struct Folder {
    attributes: Mutex<Attributes>,
    queues: Mutex<BTreeMap<Name, Arc<Inode>>, { rank::IPC_TABLE }>,
    /// Counts unlinked queues too.
    count: Quota,
}

/// The root of the `mqueue` file system of the task's IPC namespace.
pub fn mqueue(task: &CurrentTask) -> Arc<Inode> {
    let make = || {
        let fs = task.kernel().vfs().new_file_system("mqueue", MQUEUE_MAGIC);
        let now = task.kernel().clocks().realtime();
        let root = Attributes::new(Mode::new(0o1777), Uid::ROOT, Gid::ROOT, now);
        let attributes = Mutex::new(Attributes { links: 2, ..root });
        let folder = Folder { attributes, queues: Mutex::default(), count: Quota::default() };
        Inode::new(&fs, fs.next_number(), FileType::Directory, folder)
    };
    task.ipc().posix_queues.0.get_or_init(make).clone()
}

impl Folder {
    fn add(
        &self,
        task: &CurrentTask,
        this: &Inode,
        name: &[u8],
        mode: Mode,
        sizes: Option<QueueAttributes>,
    ) -> Result<Arc<Inode>> {
        let (who, mut queues) = (task.credentials(), self.queues.lock());
        if queues.contains_key(name) {
            return Err(Errno::EEXIST);
        }
        let most =
            if who.has(Caps::SYS_RESOURCE) { u64::MAX } else { task.ipc().limits.queues_max.get() };
        let place = self.count.take_within(1, most).ok_or(Errno::ENOSPC)?;
        let (now, fs) = (task.kernel().clocks().realtime(), this.fs());
        let attributes = Attributes::new(mode, who.uid.fs, who.gid.fs, now);
        let queue = Queue::new(task, Attributes { size: FILE_SIZE, ..attributes }, sizes, place)?;
        let inode = Inode::new(fs, fs.next_number(), FileType::Regular, OpenQueue(Arc::new(queue)));
        queues.insert(name.into(), inode.clone());
        Ok(inode)
    }
}

/// The VFS caches none of these names, so `mq_open` and `mq_unlink` can change them directly.
impl InodeOps for Folder {
    fn attributes(&self, _task: &CurrentTask) -> Result<Attributes> {
        Ok(*self.attributes.lock())
    }

    fn change(&self, task: &CurrentTask, _: &Arc<Inode>, change: &Change) -> Result<()> {
        self.attributes.lock().apply(change, task.kernel().clocks().realtime());
        Ok(())
    }

    fn lookup(&self, _: &CurrentTask, _: &Arc<Inode>, name: &[u8]) -> Result<Arc<Inode>> {
        self.queues.lock().get(name).cloned().ok_or(Errno::ENOENT)
    }

    fn list(&self, _task: &CurrentTask) -> Result<Vec<DirEntry>> {
        Ok(self.queues.lock().iter().map(|(name, it)| DirEntry::of(name, it)).collect())
    }

    fn create(
        &self,
        task: &CurrentTask,
        this: &Arc<Inode>,
        name: &[u8],
        new: &NewFile,
    ) -> Result<Arc<Inode>> {
        match new.kind {
            FileType::Regular => self.add(task, this, name, new.mode, None),
            _ => Err(Errno::EPERM),
        }
    }

    fn remove(&self, _: &CurrentTask, NamedFile { name, file, .. }: NamedFile) -> Result<()> {
        let mut queues = self.queues.lock();
        queues.get(name).filter(|it| Arc::ptr_eq(it, file)).ok_or(Errno::ENOENT)?;
        queues.remove(name);
        file.downcast::<OpenQueue>().into_iter().for_each(|it| it.0.attributes.lock().links = 0);
        Ok(())
    }
}

impl CurrentTask {
    /// `mode` and `sizes` are for a new queue.
    pub fn open_queue(
        &self,
        name: &[u8],
        flags: OpenFlags,
        mode: Mode,
        sizes: Option<QueueAttributes>,
    ) -> Result<Arc<File>> {
        let root = self.queue_folder_for(name)?;
        let folder = root.downcast::<Folder>().ok_or(Errno::ENOENT)?;
        let place = |inode| Location::nameless(self, &[b"/", name].concat(), inode);
        let kept = flags & (OpenFlags::ACCESS_MODE | OpenFlags::NONBLOCK);
        loop {
            match folder.lookup(self, &root, name) {
                Ok(_) if flags.contains(OpenFlags::CREAT | OpenFlags::EXCL) => {
                    return Err(Errno::EEXIST);
                }
                Ok(_) if flags.contains(OpenFlags::ACCESS_MODE) => return Err(Errno::EINVAL),
                Ok(inode) => {
                    self.credentials().domain.check_queue(&root, &inode, kept)?;
                    return vfs::open_location(self, place(inode), kept);
                }
                Err(errno) if !flags.contains(OpenFlags::CREAT) => return Err(errno),
                Err(_) => root.check_access(self, &self.credentials(), Access::WRITE)?,
            }
            match folder.add(self, &root, name, mode - self.fs().umask(), sizes) {
                // Another task has made the queue meanwhile.
                Err(Errno::EEXIST) => {}
                made => {
                    let inode = made?;
                    self.credentials().domain.check_queue(&root, &inode, kept)?;
                    return vfs::open_unchecked(self, place(inode), kept);
                }
            }
        }
    }

    pub fn unlink_queue(&self, name: &[u8]) -> Result<()> {
        let root = self.queue_folder_for(name)?;
        let queue = root.ops().lookup(self, &root, name)?;
        root.check_removal(self, &self.credentials(), &queue)?;
        root.ops().remove(self, NamedFile { directory: &root, name, file: &queue })
    }

    /// The folder, if `name` is valid and this task may search the folder.
    fn queue_folder_for(&self, name: &[u8]) -> Result<Arc<Inode>> {
        let root = mqueue(self);
        match name {
            b"" => Err(Errno::ENOENT),
            b"." | b".." => Err(Errno::EACCES),
            _ if name.contains(&b'/') => Err(Errno::EACCES),
            _ if name.len() > raw::NAME_MAX as usize => Err(Errno::ENAMETOOLONG),
            _ => root.check_access(self, &self.credentials(), Access::EXEC).map(|()| root),
        }
    }
}
