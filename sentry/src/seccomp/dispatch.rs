//! Syscall user dispatch, with which an emulator such as Wine gets `SIGSYS` for the syscalls of
//! foreign code: PR_SET_SYSCALL_USER_DISPATCH(2const). It lasts until `execve`, and no child has it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ravelin_abi::arch::{AUDIT_ARCH, USER_END};
use ravelin_abi::prctl::*;
use ravelin_abi::signal::{SigInfo, Signal};
use ravelin_abi::trace::CallData;
use ravelin_abi::{Errno, GuestAddr, Result, raw};

use crate::CurrentTask;
use crate::snapshot::Persist;
use crate::sync::Mutex;
use crate::task::Task;

#[derive(Default, Persist)]
pub(crate) struct Dispatch {
    /// Read in every syscall.
    is_on: AtomicBool,
    rule: Mutex<Rule>,
}

#[derive(Clone, Copy, Default, Persist)]
struct Rule {
    start: u64,
    len: u64,
    /// Whether the foreign code is inside that range, and not outside it.
    is_inclusive: bool,
    /// A byte of the guest's, which switches the dispatch off and on. It may be null.
    selector: GuestAddr,
}

impl Task {
    pub(crate) fn dispatches(&self) -> bool {
        self.confinement.dispatch.is_on.load(Relaxed)
    }

    pub(crate) fn stop_dispatching(&self) {
        self.confinement.dispatch.is_on.store(false, Relaxed);
    }
}

impl CurrentTask {
    pub fn set_dispatch(&self, mode: u64, start: u64, len: u64, selector: GuestAddr) -> Result<()> {
        let is_range = start.wrapping_add(len) > start;
        let is_inclusive = match u32::try_from(mode) {
            Ok(PR_SYS_DISPATCH_OFF) if start | len | selector.0 == 0 => {
                self.task().stop_dispatching();
                return Ok(());
            }
            Ok(PR_SYS_DISPATCH_EXCLUSIVE_ON) if start == 0 || is_range => false,
            Ok(PR_SYS_DISPATCH_INCLUSIVE_ON) if is_range => true,
            _ => return Err(Errno::EINVAL),
        };
        if selector >= USER_END {
            return Err(Errno::EFAULT);
        }
        let dispatch = &self.task().confinement.dispatch;
        *dispatch.rule.lock() = Rule { start, len, is_inclusive, selector };
        dispatch.is_on.store(true, Relaxed);
        Ok(())
    }

    /// Says whether the syscall that this thread is at has become a signal, and must not be made.
    pub(crate) fn dispatch_call(&self) -> bool {
        let (rule, ip) = (*self.task().confinement.dispatch.rule.lock(), self.registers().ip());
        let is_inside = ip.0.wrapping_sub(rule.start) < rule.len;
        if is_inside != rule.is_inclusive || self.is_renewing_vdso() {
            return false;
        }
        let state = self.read_optional::<u8>(rule.selector.into());
        match state.map(|it| it.map_or(SYSCALL_DISPATCH_FILTER_BLOCK, u32::from)) {
            Ok(SYSCALL_DISPATCH_FILTER_ALLOW) => return false,
            Ok(SYSCALL_DISPATCH_FILTER_BLOCK) => {
                let number = self.call.replace(-1);
                let call = CallData { number: number as i32, arch: AUDIT_ARCH, ip, args: [0; 6] };
                self.registers_mut().set_result(number as u64);
                let code = raw::SYS_USER_DISPATCH as i32;
                self.force_signal(SigInfo { code, ..SigInfo::bad_call(&call, 0) });
            }
            Ok(_) => self.die_with_core(SigInfo::kernel(Signal::SIGSYS)),
            Err(_) => self.die_with_core(SigInfo::kernel(Signal::SIGSEGV)),
        }
        true
    }
}
