//! Who may do what to a file: path_resolution(7) and inode(7).

use std::sync::Arc;

use ravelin_abi::fs::{Access, FileType, Mode, MountFlags};
use ravelin_abi::process::Caps;
use ravelin_abi::{Errno, Gid, Result, Uid};

use super::{Attributes, Inode, Location};
use crate::CurrentTask;
use crate::task::Credentials;

impl Attributes {
    /// Whether the mode bits alone allow `access`.
    fn grant(&self, who: &Credentials, access: Access) -> bool {
        let shift = match () {
            _ if who.uid.fs == self.uid => 6,
            _ if who.in_group(self.gid) => 3,
            _ => 0,
        };
        Access::from_bits_truncate(self.mode.bits() >> shift).contains(access)
    }

    /// Whether `who` has the rights of the file's owner.
    pub(super) fn is_owned_by(&self, who: &Credentials) -> bool {
        who.uid.fs == self.uid || who.has(Caps::FOWNER)
    }
}

/// Whether `who` may have a set-gid file that belongs to `gid`.
pub(super) fn may_set_gid(who: &Credentials, gid: Gid) -> bool {
    who.in_group(gid) || who.has(Caps::FSETID)
}

impl Inode {
    pub fn check_access(
        &self,
        task: &CurrentTask,
        who: &Credentials,
        access: Access,
    ) -> Result<()> {
        let runs = access.contains(Access::EXEC) && !self.is_directory();
        let only_looks = !runs && !access.contains(Access::WRITE);
        if (who.has(Caps::DAC_OVERRIDE) && !runs) || (who.has(Caps::DAC_READ_SEARCH) && only_looks)
        {
            return Ok(());
        }
        let file = self.ops().permissions(task)?;
        // Not even root runs a file that nobody may run.
        let overridden = who.has(Caps::DAC_OVERRIDE) && file.mode.intersects(Mode::ANY_EXEC);
        if overridden || file.grant(who, access) { Ok(()) } else { Err(Errno::EACCES) }
    }

    /// Whether `who` may take a name of `file` out of this directory.
    pub(crate) fn check_removal(
        &self,
        task: &CurrentTask,
        who: &Credentials,
        file: &Self,
    ) -> Result<()> {
        self.check_access(task, who, Access::WRITE | Access::EXEC)?;
        if who.has(Caps::FOWNER) {
            return Ok(());
        }
        let directory = self.ops().permissions(task)?;
        let protected = directory.mode.contains(Mode::STICKY) && !directory.is_owned_by(who);
        if protected && !file.attributes(task)?.is_owned_by(who) {
            return Err(Errno::EPERM);
        }
        Ok(())
    }
}

impl Credentials {
    /// Those that `access` checks against: the real ids, and capabilities to match.
    pub fn into_real(self: Arc<Self>) -> Arc<Self> {
        let effective = if self.uid.real == Uid::ROOT { self.permitted } else { Caps::empty() };
        if (self.uid.fs, self.gid.fs, self.effective) == (self.uid.real, self.gid.real, effective) {
            return self;
        }
        let mut real = Arc::unwrap_or_clone(self);
        (real.uid.fs, real.gid.fs, real.effective) = (real.uid.real, real.gid.real, effective);
        Arc::new(real)
    }
}

impl Location {
    /// As [`Inode::check_access`], and with what the mount forbids.
    pub fn check_access(
        &self,
        task: &CurrentTask,
        who: &Credentials,
        access: Access,
    ) -> Result<()> {
        let inode = self.inode();
        let runs = access.contains(Access::EXEC) && inode.is_regular();
        if runs && self.mount.flags().contains(MountFlags::NOEXEC) {
            return Err(Errno::EACCES);
        }
        // Writing to a device, FIFO or socket does not change the file system that names it.
        let is_stored =
            matches!(inode.kind(), FileType::Regular | FileType::Directory | FileType::Symlink);
        if access.contains(Access::WRITE) && is_stored {
            self.mount.check_writable()?;
        }
        inode.check_access(task, who, access)
    }
}
