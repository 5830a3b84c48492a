//! The filters that a guest puts on its own syscalls.

use ravelin_abi::ptrace::*;
use ravelin_abi::trace::{CallData, FilterFlags, Notification, NotificationReply, ProgramRef};

use crate::prelude::*;

const ACTIONS: [u32; 8] = [
    SECCOMP_RET_KILL_PROCESS,
    SECCOMP_RET_KILL_THREAD,
    SECCOMP_RET_TRAP,
    SECCOMP_RET_ERRNO,
    SECCOMP_RET_USER_NOTIF,
    SECCOMP_RET_TRACE,
    SECCOMP_RET_LOG,
    SECCOMP_RET_ALLOW,
];

pub fn seccomp(task: &CurrentTask, operation: u32, flags: u32, arg: GuestAddr) -> Result<u64> {
    match (operation, flags) {
        (SECCOMP_SET_MODE_FILTER, _) => return add_filter(task, flags, arg.into()),
        (SECCOMP_SET_MODE_STRICT, 0) if arg.is_null() => task.enter_strict_mode()?,
        (SECCOMP_GET_ACTION_AVAIL, 0) => {
            ACTIONS.contains(&task.read(arg.into())?).then_some(()).ok_or(Errno::EOPNOTSUPP)?;
        }
        (SECCOMP_GET_NOTIF_SIZES, 0) => {
            let sizes =
                [size_of::<Notification>(), size_of::<NotificationReply>(), size_of::<CallData>()];
            task.write(arg.into(), &sizes.map(|size| size as u16))?;
        }
        _ => return Err(Errno::EINVAL),
    }
    Ok(0)
}

fn add_filter(task: &CurrentTask, flags: u32, program: UserPtr<ProgramRef>) -> Result<u64> {
    let flags = FilterFlags::from_bits(flags).ok_or(Errno::EINVAL)?;
    let has = |flag| flags.contains(flag);
    // Otherwise the result could be either a descriptor or a thread.
    let is_ambiguous =
        has(FilterFlags::TSYNC | FilterFlags::NEW_LISTENER) && !has(FilterFlags::TSYNC_ESRCH);
    if is_ambiguous || (has(FilterFlags::WAIT_KILLABLE_RECV) && !has(FilterFlags::NEW_LISTENER)) {
        return Err(Errno::EINVAL);
    }
    let ProgramRef { len, start, .. } = task.read(program)?;
    if !(1..=4096).contains(&len) || start.is_null() {
        return Err(Errno::EINVAL);
    }
    task.add_filter(&task.read_array(start.into(), len.into())?, flags)
}
