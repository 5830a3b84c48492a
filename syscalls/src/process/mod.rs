//! Processes and threads: their lives, who they are, and what they may use.

pub mod control;
pub mod filter;
pub mod identity;
pub mod landlock;
pub mod life;
pub mod limits;
pub mod perf;
pub mod pidfd;
pub mod scheduling;
pub mod trace;

use std::sync::Arc;

use ravelin_abi::Tid;
use ravelin_sentry::task::Task;

use crate::prelude::*;

/// The thread with this id. Zero is the caller.
pub fn find_task(task: &CurrentTask, id: Tid) -> Result<Arc<Task>> {
    match id {
        Tid(0) => Ok(task.task().clone()),
        _ => task.kernel().tasks().task(id).ok_or(Errno::ESRCH),
    }
}
