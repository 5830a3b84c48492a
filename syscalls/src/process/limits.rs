//! What a process may use, and what it has used.

use ravelin_abi::Pid;
use ravelin_abi::process::{Resource, Rlimit, Rusage, Times};
use ravelin_abi::time::ticks;

use super::find_task;
use crate::prelude::*;

enum_args! {
    Resource: |number| Resource::ALL.get(number as usize).copied();
}

pub fn getrlimit(task: &CurrentTask, resource: Resource, limit: UserPtr<Rlimit>) -> Result<()> {
    task.write(limit, &task.process().limit(resource))
}

pub fn setrlimit(task: &CurrentTask, resource: Resource, limit: UserPtr<Rlimit>) -> Result<()> {
    task.change_limit(task.task(), resource, Some(task.read(limit)?)).map(drop)
}

pub fn prlimit64(
    task: &CurrentTask,
    pid: Pid,
    resource: Resource,
    new: UserPtr<Rlimit>,
    old: UserPtr<Rlimit>,
) -> Result<()> {
    let new = task.read_optional(new)?;
    task.write_optional(old, &task.change_limit(&*find_task(task, pid)?, resource, new)?)
}

pub fn getrusage(task: &CurrentTask, who: i32, to: UserPtr<Rusage>) -> Result<()> {
    const SELF: i32 = raw::RUSAGE_SELF as i32;
    const THREAD: i32 = raw::RUSAGE_THREAD as i32;
    let usage = match who {
        SELF => task.process().usage(),
        THREAD => task.usage()?,
        raw::RUSAGE_CHILDREN => task.process().children_usage(),
        _ => return Err(Errno::EINVAL),
    };
    task.write(to, &usage.into())
}

pub fn times(task: &CurrentTask, to: UserPtr<Times>) -> Result<u64> {
    let (own, children) = (task.process().cpu_time(), task.process().children_usage().cpu);
    let [user, system, children_user, children_system] =
        [own.user, own.system, children.user, children.system].map(ticks);
    task.write_optional(to, &Times { user, system, children_user, children_system })?;
    Ok(ticks(task.kernel().uptime()))
}
