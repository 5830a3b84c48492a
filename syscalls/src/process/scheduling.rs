//! Priorities, policies and affinity.

use std::sync::Arc;
use std::time::Duration;

use ravelin_abi::time::Timespec;
use ravelin_abi::{Tid, Uid};
use ravelin_sentry::task::{Scheduling, Task};
use zerocopy::IntoBytes;

use super::find_task;
use crate::prelude::*;

fn find(task: &CurrentTask, id: Tid) -> Result<Arc<Task>> {
    if id.0 < 0 { Err(Errno::EINVAL) } else { find_task(task, id) }
}

/// The threads that `getpriority` and `setpriority` mean.
fn select(task: &CurrentTask, which: u32, who: u32) -> Result<Vec<Arc<Task>>> {
    let group = if who == 0 { task.process().group().id() } else { Tid(who as i32) };
    let user = if who == 0 { task.credentials().uid.real } else { Uid(who) };
    let all = || task.kernel().tasks().threads().into_iter();
    match which {
        raw::PRIO_PROCESS => Ok(vec![find_task(task, Tid(who as i32))?]),
        raw::PRIO_PGRP => Ok(all().filter(|it| it.process().group().id() == group).collect()),
        raw::PRIO_USER => Ok(all().filter(|it| it.credentials().uid.real == user).collect()),
        _ => Err(Errno::EINVAL),
    }
}

/// Gives 20 less the lowest nice value, so that no result looks like an error.
pub fn getpriority(task: &CurrentTask, which: u32, who: u32) -> Result<i32> {
    select(task, which, who)?.iter().map(|it| 20 - it.scheduling().nice).max().ok_or(Errno::ESRCH)
}

pub fn setpriority(task: &CurrentTask, which: u32, who: u32, nice: i32) -> Result<()> {
    let results = select(task, which, who)?.into_iter().map(|target| task.set_nice(&target, nice));
    results.reduce(|earlier, later| later.and(earlier)).unwrap_or(Err(Errno::ESRCH))
}

pub fn sched_yield(task: &CurrentTask) -> Result<()> {
    task.yield_now();
    Ok(())
}

fn read_priority(task: &CurrentTask, param: UserPtr<i32>) -> Result<i32> {
    task.read_optional(param)?.ok_or(Errno::EINVAL)
}

pub fn sched_setscheduler(
    task: &CurrentTask,
    id: Tid,
    policy: u32,
    param: UserPtr<i32>,
) -> Result<()> {
    let priority = read_priority(task, param)?;
    task.set_policy(&*find(task, id)?, policy, priority)
}

pub fn sched_getscheduler(task: &CurrentTask, id: Tid) -> Result<u32> {
    let Scheduling { policy, reset_on_fork, .. } = find(task, id)?.scheduling();
    Ok(if reset_on_fork { policy | raw::SCHED_RESET_ON_FORK } else { policy })
}

pub fn sched_setparam(task: &CurrentTask, id: Tid, param: UserPtr<i32>) -> Result<()> {
    sched_setscheduler(task, id, sched_getscheduler(task, id)?, param)
}

pub fn sched_getparam(task: &CurrentTask, id: Tid, param: UserPtr<i32>) -> Result<()> {
    if param.is_null() {
        return Err(Errno::EINVAL);
    }
    task.write(param, &find(task, id)?.scheduling().priority)
}

pub fn sched_get_priority_min(_task: &CurrentTask, policy: u32) -> Result<i32> {
    Ok(Scheduling::priorities(policy)?.0)
}

pub fn sched_get_priority_max(_task: &CurrentTask, policy: u32) -> Result<i32> {
    Ok(Scheduling::priorities(policy)?.1)
}

pub fn sched_rr_get_interval(task: &CurrentTask, id: Tid, to: UserPtr<Timespec>) -> Result<()> {
    let takes_turns = find(task, id)?.scheduling().policy == raw::SCHED_RR;
    let turn = task.kernel().tunables().sched_rr_timeslice_ms.get();
    task.write(to, &Duration::from_millis(if takes_turns { turn } else { 0 }).into())
}

pub fn sched_setaffinity(task: &CurrentTask, id: Tid, len: u32, mask: GuestAddr) -> Result<()> {
    let mut affinity = [0; Scheduling::AFFINITY_WORDS];
    let len = size_of_val(&affinity).min(len as usize);
    task.read_bytes(mask, &mut affinity.as_mut_bytes()[..len])?;
    task.set_affinity(&*find_task(task, id)?, affinity)
}

pub fn sched_getaffinity(
    task: &CurrentTask,
    id: Tid,
    len: u32,
    mask: UserPtr<u64>,
) -> Result<usize> {
    let cpus = task.kernel().machine().cpus;
    let mut words = vec![0_u64; cpus.div_ceil(64)];
    if !len.is_multiple_of(8) || (len as usize) < words.as_bytes().len() {
        return Err(Errno::EINVAL);
    }
    for cpu in find_task(task, id)?.scheduling().cpus(cpus) {
        words[cpu / 64] |= 1 << (cpu % 64);
    }
    task.write_array(mask, &words)?;
    Ok(words.as_bytes().len())
}

/// Spreads threads over the processors that they may use, for programs that keep data for each.
pub fn getcpu(task: &CurrentTask, cpu: UserPtr<u32>, node: UserPtr<u32>) -> Result<()> {
    let allowed: Vec<_> = task.task().scheduling().cpus(task.kernel().machine().cpus).collect();
    let chosen = allowed.get(task.tid().0 as usize % allowed.len().max(1));
    task.write_optional(cpu, &(chosen.copied().unwrap_or(0) as u32))?;
    task.write_optional(node, &0)
}
