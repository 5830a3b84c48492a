//! The filters that guests put on their own syscalls: seccomp(2).
//!
//! The Sentry runs them, and they have nothing to do with the host's filter that catches the calls.

mod dispatch;
mod listener;

use std::iter;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ravelin_abi::arch::{AUDIT_ARCH, Sysno};
use ravelin_abi::fs::{FdFlags, OpenFlags};
use ravelin_abi::process::Caps;
use ravelin_abi::signal::{SigInfo, Signal};
use ravelin_abi::trace::{CallData, FilterFlags, Instruction, TraceEvent, TraceOptions};
use ravelin_abi::{Errno, Result, ptrace, raw};
use ravelin_platform::VDSO;

pub(crate) use self::listener::{Listener, Notifications};
use crate::CurrentTask;
use crate::bpf::{Program, Words};
use crate::limits::{ResourceKind, Share};
use crate::snapshot::Persist;
use crate::sync::Mutex;
use crate::task::{ExitStatus, Task};
use crate::vfs::{Anonymous, File};

#[derive(Default, Persist)]
pub(crate) struct Confinement {
    /// Whether `mode` is set. Read in every syscall.
    is_on: AtomicBool,
    /// Changed only with the task tree locked for writing.
    mode: Mutex<Option<Mode>>,
    dispatch: dispatch::Dispatch,
}

#[derive(Clone, Persist)]
pub(crate) enum Mode {
    Strict,
    /// The newest filter.
    Filtered(Arc<Filter>),
}

#[derive(Persist)]
pub(crate) struct Filter {
    older: Option<Arc<Filter>>,
    program: Program,
    /// By syscall number, whether this and all older filters allow the call whatever its arguments.
    always_allows: Vec<bool>,
    notifications: Option<Arc<Notifications>>,
    _share: Share,
}

impl Filter {
    /// The most instructions that a call may have to pass, with four more for each filter.
    const LONGEST_PATH: usize = 32768;

    fn chain(&self) -> impl Iterator<Item = &Self> {
        iter::successors(Some(self), |it| it.older.as_deref())
    }

    /// The most restrictive result, and the newest filter that gives it.
    fn evaluate(&self, data: CallData) -> Option<(u32, &Self)> {
        let words: Words = zerocopy::transmute!(data);
        let results = self.chain().filter_map(|it| Some((it.program.run(&words)?, it)));
        results.min_by_key(|(result, _)| (result & ptrace::SECCOMP_RET_ACTION_FULL) as i32)
    }
}

impl Drop for Filter {
    /// A chain may be thousands long, which is too deep to drop by recursion.
    fn drop(&mut self) {
        let mut older = self.older.take();
        while let Some(mut filter) = older.and_then(Arc::into_inner) {
            older = filter.older.take();
        }
        self.notifications.take().inspect(|notifications| notifications.hang_up());
    }
}

impl Task {
    pub(crate) fn is_filtered(&self) -> bool {
        self.confinement.is_on.load(Ordering::Relaxed)
    }

    fn seccomp(&self) -> Option<Mode> {
        self.confinement.mode.lock().clone()
    }

    pub(crate) fn set_seccomp(&self, mode: Option<Mode>) {
        self.confinement.is_on.store(mode.is_some(), Ordering::SeqCst);
        let _old = std::mem::replace(&mut *self.confinement.mode.lock(), mode);
    }

    /// The number of the thread's seccomp mode, and how many filters it has.
    pub fn seccomp_status(&self) -> (u32, usize) {
        match self.seccomp() {
            None => (ptrace::SECCOMP_MODE_DISABLED, 0),
            Some(Mode::Strict) => (ptrace::SECCOMP_MODE_STRICT, 0),
            Some(Mode::Filtered(filter)) => (ptrace::SECCOMP_MODE_FILTER, filter.chain().count()),
        }
    }

    pub(crate) fn inherit_seccomp(&self, parent: &Self) {
        self.no_new_privs.store(parent.no_new_privs.load(Ordering::Relaxed), Ordering::Relaxed);
        self.set_seccomp(parent.seccomp());
    }
}

impl CurrentTask {
    pub fn enter_strict_mode(&self) -> Result<()> {
        let _tree = self.process().tasks.write();
        match self.task().seccomp() {
            Some(Mode::Filtered(_)) => return Err(Errno::EINVAL),
            _ => self.task().set_seccomp(Some(Mode::Strict)),
        }
        Ok(())
    }

    /// Gives the listener's descriptor, or the number of a thread that `TSYNC` cannot synchronise.
    pub fn add_filter(&self, instructions: &[Instruction], flags: FilterFlags) -> Result<u64> {
        if !self.task().no_new_privs.load(Ordering::Relaxed) {
            self.credentials().require_here(Caps::SYS_ADMIN).map_err(|_| Errno::EACCES)?;
        }
        let program = Program::new(instructions)?;
        if !flags.contains(FilterFlags::NEW_LISTENER) {
            return self.push_filter(program, None, flags);
        }
        let notifications =
            Arc::new(Notifications::new(flags.contains(FilterFlags::WAIT_KILLABLE_RECV)));
        let (kind, listener) =
            (Anonymous::Other("seccomp notify"), Listener(notifications.clone()));
        let file = File::anonymous(self, kind, OpenFlags::RDWR, listener);
        let reserved = self.files().reserve(self)?;
        self.push_filter(program, Some(notifications), flags)?;
        let [fd] = reserved.install([file], FdFlags::CLOEXEC);
        Ok(fd.0 as u64)
    }

    fn push_filter(
        &self,
        program: Program,
        notifications: Option<Arc<Notifications>>,
        flags: FilterFlags,
    ) -> Result<u64> {
        let allows = |number| program.run(&[number, AUDIT_ARCH]) == Some(ptrace::SECCOMP_RET_ALLOW);
        let mut always_allows: Vec<_> = (0..=Sysno::last() as u32).map(allows).collect();
        let _share = self.quota(ResourceKind::Filters).take(1)?;

        let tree = self.process().tasks.write();
        let older = match self.task().seccomp() {
            Some(Mode::Strict) => return Err(Errno::EINVAL),
            Some(Mode::Filtered(older)) => Some(older),
            None => None,
        };
        let chain = || older.iter().flat_map(|it| it.chain());
        let len = chain().map(|it| it.program.len() + 4).sum::<usize>() + program.len();
        let has_listener =
            || chain().filter_map(|it| it.notifications.as_ref()).any(|it| it.is_open());
        if len > Filter::LONGEST_PATH {
            return Err(Errno::ENOMEM);
        } else if notifications.is_some() && has_listener() {
            return Err(Errno::EBUSY);
        }
        let threads = match flags.contains(FilterFlags::TSYNC) {
            true => self.process().threads(),
            false => vec![self.task().clone()],
        };
        let has_diverged = |thread: &&Arc<Task>| match thread.seccomp() {
            Some(Mode::Filtered(own)) => !chain().any(|it| std::ptr::eq(it, &*own)),
            mode => mode.is_some(),
        };
        match threads.iter().find(has_diverged) {
            Some(_) if flags.contains(FilterFlags::TSYNC_ESRCH) => return Err(Errno::ESRCH),
            Some(stray) => return Ok(self.view().show(stray.tid()).0 as u64),
            None => {}
        }
        let older_allows = older.iter().flat_map(|it| &it.always_allows);
        always_allows.iter_mut().zip(older_allows).for_each(|(own, older)| *own &= older);
        let filter = Arc::new(Filter { older, program, always_allows, notifications, _share });
        let no_new_privs = self.task().no_new_privs.load(Ordering::Relaxed);
        for thread in &threads {
            thread.no_new_privs.fetch_or(no_new_privs, Ordering::Relaxed);
            thread.set_seccomp(Some(Mode::Filtered(filter.clone())));
        }
        drop(tree);
        // The other threads' stubs must answer no more syscalls. Each learns that before its next run.
        if flags.contains(FilterFlags::TSYNC) {
            threads.iter().for_each(|thread| thread.wake());
            self.await_barriers(|thread| Arc::ptr_eq(thread.process(), self.process()));
        }
        Ok(0)
    }

    /// Says whether the syscall that this thread is at may be made. If not, its result is set.
    pub(crate) fn passes_filters(&self) -> bool {
        self.task().trace_options().contains(TraceOptions::SUSPEND_SECCOMP)
            || self.is_renewing_vdso()
            || self.filter_call(false)
    }

    /// Our vDSO makes an occasional syscall where Linux's makes none, which no filter would expect.
    fn is_renewing_vdso(&self) -> bool {
        const IN_VDSO: [u32; 7] = [
            raw::CLOCK_REALTIME,
            raw::CLOCK_MONOTONIC,
            raw::CLOCK_MONOTONIC_RAW,
            raw::CLOCK_REALTIME_COARSE,
            raw::CLOCK_MONOTONIC_COARSE,
            raw::CLOCK_BOOTTIME,
            raw::CLOCK_TAI,
        ];
        let registers = self.registers();
        VDSO.contains(registers.syscall_site())
            && match Sysno::new(self.call.get() as usize) {
                Some(Sysno::clock_gettime) => {
                    IN_VDSO.contains(&(registers.syscall_args()[0] as u32))
                }
                call => matches!(call, Some(Sysno::gettimeofday | Sysno::time)),
            }
    }

    fn filter_call(&self, is_past_tracer: bool) -> bool {
        let number = self.call.get() as i32;
        let filter = match &*self.task().confinement.mode.lock() {
            Some(Mode::Filtered(it)) if it.always_allows.get(number as usize) != Some(&true) => {
                Some(it.clone())
            }
            Some(Mode::Strict) => None,
            _ => return true,
        };
        let Some(filter) = filter else { return self.passes_strict_mode(number) };
        let (ip, args) = (self.registers().ip(), self.registers().syscall_args());
        let data = CallData { number, arch: AUDIT_ARCH, ip, args };
        let Some((result, decider)) = filter.evaluate(data) else { return true };
        let detail = result & ptrace::SECCOMP_RET_DATA;
        let refusal = SigInfo::bad_call(&data, detail as i32);
        match result & ptrace::SECCOMP_RET_ACTION_FULL {
            ptrace::SECCOMP_RET_ALLOW => return true,
            ptrace::SECCOMP_RET_LOG => {
                tracing::info!(tid = %self.tid(), number, %ip, "a guest's filter logs a syscall");
                return true;
            }
            ptrace::SECCOMP_RET_TRACE => {
                return is_past_tracer
                    || (self.halt_at_event(TraceEvent::Seccomp, detail.into())
                        && !self.task().signals.must_exit()
                        && self.call.get() as i32 >= 0
                        && self.filter_call(true));
            }
            ptrace::SECCOMP_RET_USER_NOTIF => {
                let reply = decider.notifications.as_ref().map(|it| it.ask(self, data));
                let Some(result) = reply.unwrap_or(Some(Errno::ENOSYS.to_register())) else {
                    return true;
                };
                self.registers_mut().set_result(result);
            }
            ptrace::SECCOMP_RET_ERRNO => {
                self.registers_mut().set_result(u64::from(detail.min(4095)).wrapping_neg());
            }
            ptrace::SECCOMP_RET_TRAP => {
                self.registers_mut().set_result(self.call.get() as u64);
                self.force_signal(refusal);
            }
            ptrace::SECCOMP_RET_KILL_THREAD if self.process().threads().len() > 1 => {
                self.exit_thread(ExitStatus::Killed(Signal::SIGSYS));
            }
            _ => self.die_with_core(refusal),
        }
        false
    }

    fn passes_strict_mode(&self, number: i32) -> bool {
        let allowed = [Sysno::read, Sysno::write, Sysno::exit, Sysno::rt_sigreturn];
        let passes = allowed.iter().any(|&it| it as i32 == number);
        if !passes {
            self.exit_thread(ExitStatus::Killed(Signal::SIGKILL));
        }
        passes
    }
}
