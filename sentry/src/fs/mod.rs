//! The file systems that store files. Each function here returns the root of a new one, for
//! [`mount_at_boot`](crate::vfs::mount_at_boot).

use std::sync::Arc;

use ravelin_abi::Result;
use ravelin_abi::fs::Mode;

use crate::CurrentTask;
use crate::vfs::Inode;

/// An empty file system in memory, whose root has `mode` and belongs to root.
pub fn tmpfs(_task: &CurrentTask, _mode: Mode) -> Arc<Inode> {
    todo!()
}

/// The host's folder or file that the gofer grants under this index. The caller's files appear
/// as those of `owner`. Mount it `RDONLY` unless the grant is writable.
pub fn host(
    _task: &CurrentTask,
    _grant: u32,
    _owner: (ravelin_abi::Uid, ravelin_abi::Gid),
) -> Result<Arc<Inode>> {
    todo!()
}

/// A copy-on-write view of `lower`, a folder or a file.
pub fn overlay(_task: &CurrentTask, _lower: Arc<Inode>) -> Result<Arc<Inode>> {
    todo!()
}
