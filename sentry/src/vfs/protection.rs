//! Protections that apply on top of a file's mode: inode flags (ioctl_iflags(2)), and the
//! `protected_*` settings of proc_sys_fs(5).

use std::sync::atomic::Ordering;

use ravelin_abi::fs::{Access, FileType, InodeFlags, Mode};
use ravelin_abi::process::Caps;
use ravelin_abi::{Errno, Result};

use super::{Inode, Location};
use crate::CurrentTask;

impl Inode {
    pub fn flags(&self) -> InodeFlags {
        InodeFlags::from_bits_retain(self.flags.load(Ordering::Relaxed))
    }

    /// Fails for a file that is immutable or append-only.
    pub(super) fn check_unprotected(&self) -> Result<()> {
        if self.flags().intersects(InodeFlags::PROTECTIONS) { Err(Errno::EPERM) } else { Ok(()) }
    }

    /// Gives a new file the inheritable flags of its directory.
    pub(super) fn inherit_flags(&self, directory: &Self) {
        if self.is_regular() || self.is_directory() {
            self.flags
                .store((directory.flags() - InodeFlags::PROTECTIONS).bits(), Ordering::Relaxed);
        }
    }

    /// `protected_hardlinks`.
    pub(super) fn check_linkable(&self, task: &CurrentTask) -> Result<()> {
        let (who, file) = (task.credentials(), self.ops().permissions(task)?);
        let is_privileged = file.mode.contains(Mode::SET_UID)
            || file.mode.contains(Mode::SET_GID | Mode::GROUP_EXEC);
        let is_open_to_all = || self.check_access(task, &who, Access::READ | Access::WRITE).is_ok();
        let is_allowed = task.kernel().tunables().protected_hardlinks.get() == 0
            || file.is_owned_by(&who)
            || (self.is_regular() && !is_privileged && is_open_to_all());
        let is_linkable = is_allowed && !self.is_directory();
        if is_linkable { self.check_unprotected() } else { Err(Errno::EPERM) }
    }
}

impl Location {
    /// `None` if the file system keeps no flags for this file.
    pub fn inode_flags(&self) -> Option<InodeFlags> {
        let inode = self.inode();
        let has_flags = inode.ops().keeps_flags() && (inode.is_regular() || inode.is_directory());
        has_flags.then(|| inode.flags())
    }

    pub fn set_inode_flags(&self, task: &CurrentTask, flags: InodeFlags) -> Result<()> {
        let (inode, who) = (self.inode(), task.credentials());
        self.check_writable()?;
        let changed = self.inode_flags().ok_or(Errno::ENOTTY)? ^ flags;
        if !self.attributes(task)?.is_owned_by(&who)
            || (changed.intersects(InodeFlags::PROTECTIONS) && !who.has(Caps::LINUX_IMMUTABLE))
        {
            return Err(Errno::EPERM);
        }
        if !InodeFlags::all().contains(flags) {
            return Err(Errno::EOPNOTSUPP);
        }
        // An empty change copies an overlay's file up, so that the inode and its flags stay.
        inode.ops().change(task, inode, &Default::default())?;
        inode.flags.store(flags.bits(), Ordering::Relaxed);
        inode.recall_loan();
        Ok(())
    }

    /// Fails if another user may have planted this file in a sticky directory, for `task` to follow
    /// as a symlink or to open with `O_CREAT`.
    pub(super) fn check_protected_entry(&self, task: &CurrentTask) -> Result<()> {
        let tunables = task.kernel().tunables();
        let sharers = match self.inode().kind() {
            FileType::Symlink => tunables.protected_symlinks.get(),
            FileType::Regular => tunables.protected_regular.get(),
            FileType::Fifo => tunables.protected_fifos.get(),
            _ => 1,
        };
        let sharers = match sharers {
            0 => return Ok(()),
            1 => Mode::OTHER_WRITE,
            _ => Mode::OTHER_WRITE | Mode::GROUP_WRITE,
        };
        let Some(directory) = self.dentry.parent().filter(|_| !self.is_mount_root()) else {
            return Ok(());
        };
        let directory = directory.inode().ops().permissions(task)?;
        let is_shared = directory.mode.contains(Mode::STICKY) && directory.mode.intersects(sharers);
        let trusted = [directory.uid, task.credentials().uid.fs];
        let is_planted = is_shared && !trusted.contains(&self.attributes(task)?.uid);
        if is_planted { Err(Errno::EACCES) } else { Ok(()) }
    }
}
