//! Counters, signals and timers as files.

use ravelin_abi::poll::{EventFdFlags, NewFileFlags, TimerFdSetFlags};
use ravelin_abi::signal::SigSet;
use ravelin_abi::time::{ClockId, Itimerspec};
use ravelin_sentry::event::{EventFd, SignalFd, TimerFd};

use super::{install, open_flags, read_signals};
use crate::prelude::*;

pub fn eventfd(task: &CurrentTask, count: u32) -> Result<Fd> {
    eventfd2(task, count, EventFdFlags::empty())
}

pub fn eventfd2(task: &CurrentTask, count: u32, flags: EventFdFlags) -> Result<Fd> {
    let (is_semaphore, flags) = (flags.contains(EventFdFlags::SEMAPHORE), open_flags(flags));
    install(task, EventFd::open(task, count, is_semaphore, flags), flags)
}

pub fn signalfd(task: &CurrentTask, fd: Fd, set: UserPtr<SigSet>, size: usize) -> Result<Fd> {
    signalfd4(task, fd, set, size, NewFileFlags::empty())
}

pub fn signalfd4(
    task: &CurrentTask,
    fd: Fd,
    set: UserPtr<SigSet>,
    size: usize,
    flags: NewFileFlags,
) -> Result<Fd> {
    let (signals, flags) = (read_signals(task, set, size)?, open_flags(flags));
    if fd == Fd(-1) {
        return install(task, SignalFd::open(task, signals, flags), flags);
    }
    task.files().get(fd)?.downcast::<SignalFd>().ok_or(Errno::EINVAL)?.set_signals(task, signals);
    Ok(fd)
}

pub fn timerfd_create(task: &CurrentTask, clock: ClockId, flags: NewFileFlags) -> Result<Fd> {
    let flags = open_flags(flags);
    install(task, TimerFd::open(task, clock, flags)?, flags)
}

pub fn timerfd_settime(
    task: &CurrentTask,
    fd: Fd,
    flags: TimerFdSetFlags,
    new: UserPtr<Itimerspec>,
    old: UserPtr<Itimerspec>,
) -> Result<()> {
    let new = task.read(new)?;
    let (value, interval) = (new.value.duration()?, new.interval.duration()?);
    let file = task.files().get(fd)?;
    let timer = file.downcast::<TimerFd>().ok_or(Errno::EINVAL)?;
    let is_absolute = flags.contains(TimerFdSetFlags::ABSTIME);
    task.write_optional(old, &timer.set(task, value, interval, is_absolute))
}

pub fn timerfd_gettime(task: &CurrentTask, fd: Fd, setting: UserPtr<Itimerspec>) -> Result<()> {
    let file = task.files().get(fd)?;
    task.write(setting, &file.downcast::<TimerFd>().ok_or(Errno::EINVAL)?.get(task))
}
