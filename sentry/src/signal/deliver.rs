//! Acting on signals on the way back to the guest, and deciding whether a call restarts.

use ravelin_abi::arch::Sysno;
use ravelin_abi::signal::{ActionFlags, SigAction, SigInfo, Signal};
use ravelin_abi::{Errno, Result};

use super::Phase;
use super::actions::Effect;
use crate::CurrentTask;
use crate::task::ExitStatus;

/// A syscall that ended with one of the restart codes.
#[derive(Clone, Copy)]
pub(crate) struct InterruptedCall {
    pub number: u32,
    pub errno: Errno,
}

impl CurrentTask {
    /// Returns when nothing more is due, or when the thread is doomed.
    pub(crate) fn attend_to_signals(&self, mut interrupted: Option<InterruptedCall>) {
        self.process().tasks.await_senders();
        while let Some((info, action)) = self.next_for_handler() {
            if let Some(call) = interrupted.take() {
                self.settle(call, Some(&action));
            }
            self.run_handler(&info, &action);
        }
        if let Some(call) = interrupted {
            self.settle(call, None);
        }
        // That may let another signal in. Linux delivers it after the restart is decided, too.
        if let Some(mask) = self.signals.saved_mask.take() {
            self.set_signal_mask(mask);
            self.attend_to_signals(None);
        }
    }

    /// Takes signals and carries out their default actions, until one has a handler.
    fn next_for_handler(&self) -> Option<(SigInfo, SigAction)> {
        loop {
            let mut signals = self.process().signals.lock();
            if self.task().signals.is_doomed() {
                return None;
            }
            if signals.phase != Phase::Running {
                drop(signals);
                self.stay_stopped();
                continue;
            }
            let info = self.dequeue(&mut signals, !self.signal_mask())?;
            let (signal, continues) = (info.signal(), signals.continues);
            match signals.effect(signal) {
                Effect::Ignore => {}
                Effect::Kill => signals.begin_exit(ExitStatus::Killed(signal)),
                Effect::Stop => {
                    drop(signals);
                    self.begin_stop(signal, continues);
                }
                Effect::Handle(action) => {
                    if action.has(ActionFlags::RESETHAND) {
                        signals.actions.reset(signal);
                    }
                    return Some((info, action));
                }
            }
        }
    }

    /// Restarts `call` or makes it fail, as befits the handler that is about to run, if any.
    fn settle(&self, call: InterruptedCall, handler: Option<&SigAction>) {
        let mut registers = self.registers_mut();
        match (call.errno, handler) {
            (Errno::ERESTART_RESTARTBLOCK, None) => {
                registers.restart_syscall(Sysno::restart_syscall as u32)
            }
            (_, None) | (Errno::ERESTARTNOINTR, _) => registers.restart_syscall(call.number),
            (Errno::ERESTARTSYS, Some(action)) if action.has(ActionFlags::RESTART) => {
                registers.restart_syscall(call.number);
            }
            _ => registers.set_result(Errno::EINTR.to_register()),
        }
    }

    fn run_handler(&self, info: &SigInfo, action: &SigAction) {
        let (signal, mask) = (info.signal(), self.signal_mask());
        self.back_out_of_patch();
        if is_bad_frame(self.push_frame(
            info,
            action,
            self.signals.saved_mask.get().unwrap_or(mask),
        )) {
            if signal == Signal::SIGSEGV {
                self.process().signals.lock().actions.reset(signal);
            }
            return self.force_signal(SigInfo::kernel(Signal::SIGSEGV));
        }
        self.signals.saved_mask.set(None);
        let own = if action.has(ActionFlags::NODEFER) { mask } else { mask | signal.into() };
        self.set_signal_mask(own | action.mask);
    }

    /// rt_sigreturn(2). Gives the result register of the code that the handler interrupted.
    pub fn return_from_handler(&self) -> u64 {
        self.take_restart();
        if is_bad_frame(self.pop_frame()) {
            self.force_signal(SigInfo::kernel(Signal::SIGSEGV));
        }
        self.registers().result()
    }
}

/// A frame that fails because the host has killed the stub is not the guest's fault.
fn is_bad_frame(outcome: Result<()>) -> bool {
    outcome.is_err_and(|errno| errno != Errno::ESRCH)
}
