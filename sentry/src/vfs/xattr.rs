//! Who may read and change which extended attributes: xattr(7).

use ravelin_abi::fs::{Access, InotifyMask, Mode, XattrFlags};
use ravelin_abi::process::Caps;
use ravelin_abi::{Errno, Result};

use super::Location;
use crate::CurrentTask;

impl Location {
    pub fn xattr(&self, task: &CurrentTask, name: &[u8]) -> Result<Vec<u8>> {
        self.check_xattr(task, name, Access::READ)?;
        self.inode().ops().xattr(task, name)
    }

    /// The names that `task` may know of, each followed by a NUL.
    pub fn xattr_names(&self, task: &CurrentTask) -> Result<Vec<u8>> {
        let is_trusted = task.credentials().has(Caps::SYS_ADMIN);
        let mut names = self.inode().ops().xattr_names(task)?;
        names.retain(|name| is_trusted || !name.starts_with(b"trusted."));
        Ok(names.iter().flat_map(|name| name.iter().copied().chain([0])).collect())
    }

    /// Sets an attribute, or removes it if there is no `value`.
    pub fn set_xattr(
        &self,
        task: &CurrentTask,
        name: &[u8],
        value: Option<&[u8]>,
        flags: XattrFlags,
    ) -> Result<()> {
        self.mount.check_writable()?;
        self.check_xattr(task, name, Access::WRITE)?;
        let flags = if value.is_some() { flags } else { XattrFlags::REPLACE };
        self.inode().ops().set_xattr(task, self.inode(), name, value, flags)?;
        self.notify(InotifyMask::ATTRIB);
        Ok(())
    }

    fn check_xattr(&self, task: &CurrentTask, name: &[u8], access: Access) -> Result<()> {
        let (who, inode, writes) = (task.credentials(), self.inode(), access == Access::WRITE);
        let denied = Err(if writes { Errno::EPERM } else { Errno::ENODATA });
        let dot = name.iter().position(|&byte| byte == b'.').ok_or(Errno::EOPNOTSUPP)?;
        match &name[..dot] {
            b"trusted" if !who.has(Caps::SYS_ADMIN) => return denied,
            b"security" if writes && !who.has(Caps::SYS_ADMIN) => return denied,
            b"trusted" | b"security" => {}
            // The modes of other files say nothing about who may store data in them.
            b"user" if !inode.is_regular() && !inode.is_directory() => return denied,
            b"user" => {
                let file = self.attributes(task)?;
                let is_shared = inode.is_directory() && file.mode.contains(Mode::STICKY);
                if writes && is_shared && !file.is_owned_by(&who) {
                    return denied;
                }
                inode.check_access(task, &who, access)?;
            }
            // That includes access control lists, which nothing here would enforce.
            _ => return Err(Errno::EOPNOTSUPP),
        }
        if dot + 1 == name.len() { Err(Errno::EINVAL) } else { Ok(()) }
    }
}
