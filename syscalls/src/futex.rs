//! Futexes and robust lists.

use ravelin_abi::Tid;
use ravelin_abi::process::RobustListHead;
use ravelin_abi::time::Timespec;
use ravelin_sentry::futex::{ANY_BITS, Futex, FutexWait};
use ravelin_sentry::time::Clock;

use crate::prelude::*;
use crate::process::find_task;

/// `timeout` is a second count to the commands that do not wait.
pub fn futex(
    task: &CurrentTask,
    address: GuestAddr,
    op: u32,
    value: u32,
    timeout: UserPtr<Timespec>,
    address2: GuestAddr,
    value3: u32,
) -> Result<usize> {
    let (command, clocks) = (op & raw::FUTEX_CMD_MASK as u32, task.kernel().clocks());
    let clock =
        if op & raw::FUTEX_CLOCK_REALTIME != 0 { Clock::Realtime } else { Clock::Monotonic };
    let [futex, second] = [address, address2]
        .map(|address| Futex { address, is_private: op & raw::FUTEX_PRIVATE_FLAG != 0 });
    let counts = [value as i32, timeout.addr().0 as i32];
    // Linux wakes one waiter before it looks at the count.
    let [count, count2] = counts.map(|count| count.max(1) as usize);
    let read_timeout = || task.read_optional(timeout)?.map(Timespec::duration).transpose();
    let wait = |bits, deadline| {
        task.futex_wait(FutexWait { futex, expected: value, bits, deadline }).map(|()| 0)
    };
    match command {
        raw::FUTEX_WAIT_BITSET | raw::FUTEX_WAKE_BITSET if value3 == 0 => Err(Errno::EINVAL),
        raw::FUTEX_WAIT_BITSET => {
            wait(value3, read_timeout()?.map(|time| clocks.when(clock, time)))
        }
        _ if clock == Clock::Realtime => Err(Errno::ENOSYS),
        raw::FUTEX_WAIT => wait(ANY_BITS, read_timeout()?.map(|time| clocks.now() + time)),
        raw::FUTEX_WAKE => task.futex_wake(futex, ANY_BITS, count),
        raw::FUTEX_WAKE_BITSET => task.futex_wake(futex, value3, count),
        raw::FUTEX_WAKE_OP => task.futex_wake_op(futex, second, (count, count2), value3),
        raw::FUTEX_REQUEUE | raw::FUTEX_CMP_REQUEUE => {
            let [Ok(woken), Ok(moved)] = counts.map(usize::try_from) else {
                return Err(Errno::EINVAL);
            };
            task.futex_requeue(
                futex,
                second,
                (woken, moved),
                (command == raw::FUTEX_CMP_REQUEUE).then_some(value3),
            )
        }
        _ => Err(Errno::ENOSYS),
    }
}

pub fn set_robust_list(task: &CurrentTask, head: GuestAddr, len: usize) -> Result<()> {
    (len == size_of::<RobustListHead>())
        .then(|| task.task().set_robust_list(head))
        .ok_or(Errno::EINVAL)
}

pub fn get_robust_list(
    task: &CurrentTask,
    id: Tid,
    head: UserPtr<GuestAddr>,
    len: UserPtr<usize>,
) -> Result<()> {
    let target = find_task(task, id)?;
    task.check_may_trace(&target)?;
    task.write(len, &size_of::<RobustListHead>())?;
    task.write(head, &target.robust_list())
}
