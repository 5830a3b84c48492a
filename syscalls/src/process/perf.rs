//! Performance counters.

use ravelin_abi::Tid;
use ravelin_abi::fs::FdFlags;
use ravelin_abi::perf::{PerfAttr, PerfFlags, ReadFormat};
use ravelin_sentry::task::PerfEvent;

use crate::prelude::*;

flag_args! {
    strict PerfFlags;
}

pub fn perf_event_open(
    task: &CurrentTask,
    attr: UserPtr<PerfAttr>,
    id: Tid,
    cpu: i32,
    group: Fd,
    flags: PerfFlags,
) -> Result<Fd> {
    let attr = read_attr(task, attr)?;
    if (id.0, cpu) == (-1, -1) {
        return Err(Errno::EINVAL);
    }
    if cpu != -1 || group != Fd(-1) || flags.contains(PerfFlags::CGROUP) {
        return Err(Errno::EOPNOTSUPP);
    }
    let file = PerfEvent::open(task, &attr, &super::find_task(task, id)?)?;
    task.files().install(task, file, FdFlags::close_on_exec(flags.contains(PerfFlags::CLOEXEC)))
}

/// The struct says how long it is. If that is wrong, the caller is told the right length.
fn read_attr(task: &CurrentTask, from: UserPtr<PerfAttr>) -> Result<PerfAttr> {
    let size = from.cast::<u32>().at(1);
    let attr = match task.read(size)? {
        0 => task.read_extensible(from, PerfAttr::FIRST_SIZE as usize),
        1..PerfAttr::FIRST_SIZE => Err(Errno::E2BIG),
        len => task.read_extensible(from, len as usize),
    };
    if matches!(attr, Err(Errno::E2BIG)) {
        let _ = task.publish(size, &(size_of::<PerfAttr>() as u32));
    }
    let attr = attr?;
    let is_valid =
        !attr.has(PerfAttr::RESERVED) && attr.read_format <= ReadFormat::all().bits().into();
    is_valid.then_some(attr).ok_or(Errno::EINVAL)
}
