//! Reading and changing what is known about a file: its status, mode, owner, times and size.

use std::sync::Arc;

use ravelin_abi::fs::{
    Access, AllocateFlags, FileType, InotifyMask, MAX_OFFSET, Mode, NAME_MAX, Stat, StatFs, Statx,
};
use ravelin_abi::process::{Caps, Resource};
use ravelin_abi::signal::Signal;
use ravelin_abi::time::Timespec;
use ravelin_abi::{Errno, Gid, PAGE_SIZE, Result, Uid, raw};

use super::inode::Claim;
use super::permission::may_set_gid;
use super::{Attributes, Change, File, Inode, Location};
use crate::CurrentTask;

/// What `utimensat` does to one of a file's times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NewTime {
    Unchanged,
    Now,
    At(Timespec),
}

impl Attributes {
    /// The mode without the bits that a change of owner or contents takes away, if it has any.
    fn unprivileged_mode(&self) -> Option<Mode> {
        let mut mode = self.mode - Mode::SET_UID;
        if mode.contains(Mode::GROUP_EXEC) {
            mode -= Mode::SET_GID;
        }
        (mode != self.mode).then_some(mode)
    }
}

impl Inode {
    /// Clears the set-uid and set-gid bits of a file that `task` is about to write.
    pub(super) fn drop_privileges(self: &Arc<Self>, task: &CurrentTask) -> Result<()> {
        if task.credentials().has(Caps::FSETID) || !self.ops().may_be_privileged() {
            return Ok(());
        }
        match self.attributes(task)?.unprivileged_mode() {
            None => Ok(()),
            mode => self.ops().change(task, self, &Change { mode, ..Change::default() }),
        }
    }

    /// Enforces `RLIMIT_FSIZE`.
    fn check_growth(&self, task: &CurrentTask, size: u64) -> Result<()> {
        let limit = task.process().limit(Resource::FileSize).soft;
        if size > limit && size > self.attributes(task)?.size {
            task.raise(Signal::SIGXFSZ);
            return Err(Errno::EFBIG);
        }
        Ok(())
    }
}

impl Location {
    pub fn stat(&self, file: &Attributes) -> Stat {
        let inode = self.inode();
        Stat {
            dev: inode.fs().device.encode(),
            ino: inode.number(),
            nlink: file.links.into(),
            mode: inode.kind() as u32 | file.mode.bits(),
            uid: file.uid,
            gid: file.gid,
            rdev: file.device.encode(),
            size: file.size,
            blksize: PAGE_SIZE,
            blocks: file.blocks,
            atime: file.accessed,
            mtime: file.modified,
            ctime: file.changed,
            ..Stat::default()
        }
    }

    pub fn statx(&self, file: &Attributes) -> Statx {
        let (stat, fs) = (self.stat(file), self.inode().fs());
        let mount_root = u64::from(raw::STATX_ATTR_MOUNT_ROOT);
        Statx {
            mask: raw::STATX_BASIC_STATS | raw::STATX_MNT_ID,
            blksize: stat.blksize as u32,
            attributes: if self.is_mount_root() { mount_root } else { 0 },
            attributes_mask: mount_root,
            nlink: file.links,
            uid: stat.uid,
            gid: stat.gid,
            mode: stat.mode,
            ino: stat.ino,
            size: stat.size,
            blocks: stat.blocks,
            atime: stat.atime,
            ctime: stat.ctime,
            mtime: stat.mtime,
            rdev: [file.device.major, file.device.minor],
            dev: [fs.device.major, fs.device.minor],
            mount_id: self.mount.id().into(),
            ..Statx::default()
        }
    }

    pub fn stat_fs(&self, task: &CurrentTask) -> Result<StatFs> {
        /// `ST_VALID`: the other flags mean something.
        const VALID: u32 = 0x20;
        let (usage, fs) = (self.inode().ops().usage(task)?, self.inode().fs());
        let block_size = if usage.block_size == 0 { PAGE_SIZE } else { usage.block_size };
        Ok(StatFs {
            magic: if usage.magic == 0 { fs.magic.into() } else { usage.magic },
            block_size,
            fragment_size: block_size,
            id: fs.device.encode(),
            name_max: NAME_MAX as u64,
            flags: (self.mount.flags().bits() | VALID).into(),
            ..usage
        })
    }

    pub fn set_mode(&self, task: &CurrentTask, mut mode: Mode) -> Result<()> {
        self.mount.check_writable()?;
        if self.inode().kind() == FileType::Symlink {
            return Err(Errno::EOPNOTSUPP);
        }
        let (who, file) = (task.credentials(), self.attributes(task)?);
        if !file.is_owned_by(&who) {
            return Err(Errno::EPERM);
        }
        if !may_set_gid(&who, file.gid) {
            mode -= Mode::SET_GID;
        }
        self.change(task, Change { mode: Some(mode), ..Change::default() })
    }

    pub fn set_owner(&self, task: &CurrentTask, uid: Option<Uid>, gid: Option<Gid>) -> Result<()> {
        self.mount.check_writable()?;
        let (who, file) = (task.credentials(), self.attributes(task)?);
        let is_owner = who.uid.fs == file.uid;
        let keeps_user = uid.is_none_or(|uid| is_owner && uid == file.uid);
        let joins_own_group =
            gid.is_none_or(|gid| is_owner && (gid == file.gid || who.in_group(gid)));
        if !(keeps_user && joins_own_group) {
            who.require(Caps::CHOWN)?;
        }
        let mode = file.unprivileged_mode().filter(|_| !self.inode().is_directory());
        if mode.is_some() && !file.is_owned_by(&who) {
            return Err(Errno::EPERM);
        }
        self.change(task, Change { mode, uid, gid, ..Change::default() })
    }

    /// Sets the times of the last access and of the last modification.
    pub fn set_times(&self, task: &CurrentTask, times: [NewTime; 2]) -> Result<()> {
        self.mount.check_writable()?;
        let who = task.credentials();
        if !self.attributes(task)?.is_owned_by(&who) {
            // Whoever may write a file may touch it, but not choose its times.
            if times != [NewTime::Now; 2] {
                return Err(Errno::EPERM);
            }
            self.inode().check_access(task, &who, Access::WRITE)?;
        }
        let now = task.kernel().clocks().realtime();
        let [accessed, modified] = times.map(|time| match time {
            NewTime::Unchanged => None,
            NewTime::Now => Some(now),
            NewTime::At(time) => Some(time),
        });
        let is_touch = times == [NewTime::Now; 2];
        self.change(task, Change { accessed, modified, is_touch, ..Change::default() })
    }

    fn change(&self, task: &CurrentTask, change: Change) -> Result<()> {
        self.inode().ops().change(task, self.inode(), &change)?;
        self.notify(match (change.accessed, change.modified) {
            (Some(_), None) => InotifyMask::ACCESS,
            (None, Some(_)) => InotifyMask::MODIFY,
            _ => InotifyMask::ATTRIB,
        });
        Ok(())
    }

    pub fn truncate(&self, task: &CurrentTask, size: u64) -> Result<()> {
        match self.inode().kind() {
            FileType::Regular => self.check_access(task, &task.credentials(), Access::WRITE)?,
            FileType::Directory => return Err(Errno::EISDIR),
            _ => return Err(Errno::EINVAL),
        }
        let _writing = Claim::write(self.inode())?;
        self.resize(task, size)
    }

    fn resize(&self, task: &CurrentTask, size: u64) -> Result<()> {
        let inode = self.inode();
        inode.check_growth(task, size)?;
        inode.drop_privileges(task)?;
        inode.ops().truncate(task, inode, size).inspect(|()| self.notify(InotifyMask::MODIFY))
    }
}

impl File {
    pub fn truncate(&self, task: &CurrentTask, size: u64) -> Result<()> {
        if !self.inode().is_regular() || !self.flags().can_write() {
            return Err(Errno::EINVAL);
        }
        self.location().resize(task, size)
    }

    /// `fallocate`.
    pub fn allocate(&self, task: &CurrentTask, mode: u32, offset: i64, len: i64) -> Result<()> {
        let (offset @ 0.., len @ 1..) = (offset, len) else { return Err(Errno::EINVAL) };
        let mode = AllocateFlags::from_bits(mode).ok_or(Errno::EOPNOTSUPP)?;
        let (operation, keeps_size) =
            (mode - AllocateFlags::KEEP_SIZE, mode.contains(AllocateFlags::KEEP_SIZE));
        let shifts = mode.intersects(AllocateFlags::COLLAPSE_RANGE | AllocateFlags::INSERT_RANGE);
        if operation.bits().count_ones() > 1
            || mode == AllocateFlags::PUNCH_HOLE
            || (shifts && keeps_size)
        {
            return Err(Errno::EOPNOTSUPP);
        }
        if !self.flags().can_write() {
            return Err(Errno::EBADF);
        }
        match self.inode().kind() {
            FileType::Regular => {}
            FileType::Fifo => return Err(Errno::ESPIPE),
            _ => return Err(Errno::ENODEV),
        }
        let end = offset as u64 + len as u64;
        if end > MAX_OFFSET {
            return Err(Errno::EFBIG);
        }
        if !keeps_size && !shifts {
            self.inode().check_growth(task, end)?;
        }
        self.inode().drop_privileges(task)?;
        self.ops().allocate(task, self, mode, offset as u64, len as u64)?;
        self.location().notify(InotifyMask::MODIFY);
        Ok(())
    }
}
