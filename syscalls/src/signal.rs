//! Sending, catching, blocking and waiting for signals.

use ravelin_abi::signal::{SigAction, SigInfo, SigSet, SigStack, Signal};
use ravelin_abi::time::Timespec;
use ravelin_abi::{Pid, Tid};
use ravelin_sentry::signal::Target;
use ravelin_sentry::task::{Restart, Selector};

use crate::arg::Arg;
use crate::prelude::*;

/// The size of a signal set as the guest passes it, which must be that of [`SigSet`].
pub struct SetSize;

impl Arg for SetSize {
    fn decode(register: u64) -> Result<Self> {
        (register == size_of::<SigSet>() as u64).then_some(Self).ok_or(Errno::EINVAL)
    }

    fn show(register: u64, _task: &CurrentTask) -> String {
        register.to_string()
    }
}

pub fn rt_sigaction(
    task: &CurrentTask,
    signal: Signal,
    new: UserPtr<SigAction>,
    old: UserPtr<SigAction>,
    _: SetSize,
) -> Result<()> {
    let action = match task.read_optional(new)? {
        Some(new) => task.process().set_signal_action(signal, new)?,
        None => task.process().signal_action(signal),
    };
    task.write_optional(old, &action)
}

pub fn rt_sigprocmask(
    task: &CurrentTask,
    how: u32,
    set: UserPtr<SigSet>,
    old: UserPtr<SigSet>,
    _: SetSize,
) -> Result<()> {
    let mask = task.signal_mask();
    if let Some(set) = task.read_optional(set)? {
        task.set_signal_mask(match how {
            raw::SIG_BLOCK => mask | set,
            raw::SIG_UNBLOCK => mask & !set,
            raw::SIG_SETMASK => set,
            _ => return Err(Errno::EINVAL),
        });
    }
    task.lend_signal_mask();
    task.write_optional(old, &mask)
}

pub fn rt_sigpending(task: &CurrentTask, to: GuestAddr, size: usize) -> Result<()> {
    let pending = (task.pending_signals() & task.signal_mask()).0.to_ne_bytes();
    task.write_bytes(to, pending.get(..size).ok_or(Errno::EINVAL)?)
}

pub fn rt_sigreturn(task: &CurrentTask) -> Result<u64> {
    Ok(task.return_from_handler())
}

pub fn sigaltstack(
    task: &CurrentTask,
    new: UserPtr<SigStack>,
    old: UserPtr<SigStack>,
) -> Result<()> {
    let stack = task.alternate_stack();
    if let Some(new) = task.read_optional(new)? {
        task.set_alternate_stack(new)?;
    }
    task.write_optional(old, &stack)
}

pub fn rt_sigsuspend(task: &CurrentTask, mask: UserPtr<SigSet>, _: SetSize) -> Result<()> {
    task.with_signal_mask(Some(task.read(mask)?), || task.pause())
}

pub fn rt_sigtimedwait(
    task: &CurrentTask,
    set: UserPtr<SigSet>,
    to: UserPtr<SigInfo>,
    timeout: UserPtr<Timespec>,
    _: SetSize,
) -> Result<i32> {
    let set = task.read(set)?;
    let deadline = crate::io::deadline(task, crate::time::read_timeout(task, timeout)?);
    let info = task.wait_for_signal(set, deadline)?;
    task.write_optional(to, &info)?;
    Ok(info.signo)
}

pub fn kill(task: &CurrentTask, pid: Pid, signal: Option<Signal>) -> Result<()> {
    let info = signal.map(|signal| task.signal_from_here(signal, raw::SI_USER as i32));
    task.kill(Target::Processes(task.selector(pid)?), info)
}

fn thread(process: Option<Pid>, tid: Tid) -> Result<Target> {
    let is_valid = tid.0 > 0 && process.is_none_or(|pid| pid.0 > 0);
    is_valid.then_some(Target::Thread(process, tid)).ok_or(Errno::EINVAL)
}

pub fn tkill(task: &CurrentTask, tid: Tid, signal: Option<Signal>) -> Result<()> {
    task.kill(thread(None, tid)?, signal.map(|it| task.signal_from_here(it, raw::SI_TKILL)))
}

pub fn tgkill(task: &CurrentTask, pid: Pid, tid: Tid, signal: Option<Signal>) -> Result<()> {
    task.kill(thread(Some(pid), tid)?, signal.map(|it| task.signal_from_here(it, raw::SI_TKILL)))
}

/// A thread may pose as the kernel, or as `kill`, only in a signal to itself.
pub fn read_info(
    task: &CurrentTask,
    from: UserPtr<SigInfo>,
    to: Tid,
    signal: Option<Signal>,
) -> Result<Option<SigInfo>> {
    let info = task.read(from)?;
    if (info.code >= 0 || info.code == raw::SI_TKILL) && to != task.tid() {
        return Err(Errno::EPERM);
    }
    Ok(signal.map(|signal| task.view().resolve_sender(SigInfo { signo: signal.number(), ..info })))
}

pub fn rt_sigqueueinfo(
    task: &CurrentTask,
    pid: Pid,
    signal: Option<Signal>,
    info: UserPtr<SigInfo>,
) -> Result<()> {
    task.kill(Target::Processes(Selector::Process(pid)), read_info(task, info, pid, signal)?)
}

pub fn rt_tgsigqueueinfo(
    task: &CurrentTask,
    pid: Pid,
    tid: Tid,
    signal: Option<Signal>,
    info: UserPtr<SigInfo>,
) -> Result<()> {
    task.kill(thread(Some(pid), tid)?, read_info(task, info, tid, signal)?)
}

pub fn restart_syscall(task: &CurrentTask) -> Result<usize> {
    match task.take_restart().ok_or(Errno::EINTR)? {
        Restart::Poll { fds, count, deadline } => {
            ravelin_sentry::event::poll_restartably(task, fds.into(), count, deadline)
        }
        Restart::Sleep { clock, until, left } => {
            task.sleep_until(clock, until, Some(left)).map(|()| 0)
        }
        Restart::Futex(wait) => task.futex_wait(wait).map(|()| 0),
    }
}
