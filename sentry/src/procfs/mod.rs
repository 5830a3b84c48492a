//! `/proc`.

use std::sync::Arc;

use crate::CurrentTask;
use crate::vfs::Inode;

pub fn proc(task: &CurrentTask) -> Arc<Inode> {
    crate::fs::tmpfs(task, ravelin_abi::fs::Mode::new(0o555))
}

pub fn sys(task: &CurrentTask) -> Arc<Inode> {
    proc(task)
}
