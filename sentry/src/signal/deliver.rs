//! Acting on signals on the way back to the guest, and deciding whether a call restarts.

use ravelin_abi::arch::Sysno;
use ravelin_abi::signal::{ActionFlags, SigAction, SigInfo, Signal};
use ravelin_abi::{Errno, Result};

use super::actions::Effect;
use crate::CurrentTask;
use crate::task::ExitStatus;
use crate::task::Place;

impl CurrentTask {
    /// The restart code with which a syscall has ended, if any. It is read from the registers,
    /// where a debugger can change it.
    pub(crate) fn interrupted_call(&self) -> Option<Errno> {
        Errno::restart_in(self.registers().result()).filter(|_| self.call.get() as i32 != -1)
    }

    /// Returns when nothing more is due, or when the thread is doomed.
    pub(crate) fn handle_signals(&self) {
        self.set_place(Place::Signals);
        self.process().tasks.await_senders();
        while let Some((info, action)) = self.next_for_handler() {
            self.settle_call(Some(&action));
            self.run_handler(&info, &action);
        }
        self.settle_call(None);
        // The old mask may unblock another signal. Linux too delivers that after the restart.
        if let Some(mask) = self.signals.saved_mask.take() {
            self.set_signal_mask(mask);
            self.handle_signals();
        }
    }

    /// For a restored thread that was at rest in [`Self::handle_signals`].
    pub(crate) fn handle_signals_again(&self) {
        self.set_place(Place::Signals);
        match self.task().is_halted() {
            true if self.task().halted_signal().is_some() => {}
            true => self.halt_again(),
            false => self.wait_while_stopped(),
        }
        self.handle_signals();
    }

    /// Takes signals and carries out their default actions, until one has a handler.
    fn next_for_handler(&self) -> Option<(SigInfo, SigAction)> {
        let own = &self.task().signals;
        loop {
            let mut signals = self.process().signals.lock();
            // Only a restored thread comes here in the middle of a halt.
            let halted = self.task().halted_signal();
            if own.must_exit() {
                return None;
            } else if halted.is_none() && (own.must_stop() || own.must_trap()) {
                drop(signals);
                self.stay_stopped();
                continue;
            }
            let mut info = halted.or_else(|| self.dequeue(&mut signals, !self.signal_mask()))?;
            let continues = signals.continues;
            if self.task().is_traced() && info.signal() != Signal::SIGKILL {
                drop(signals);
                let Some(chosen) = self.ask_tracer(info) else { continue };
                (info, signals) = (chosen, self.process().signals.lock());
            }
            let signal = info.signal();
            match signals.effect(signal) {
                Effect::Ignore => {}
                Effect::Kill => signals.begin_exit(ExitStatus::Killed(signal)),
                Effect::Dump => {
                    drop(signals);
                    self.die_with_core(info);
                }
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

    /// The signal that the tracer delivers in place of `info`. A blocked one is queued instead.
    fn ask_tracer(&self, info: SigInfo) -> Option<SigInfo> {
        let chosen = self.halt_at_signal(info).filter(|_| !self.task().signals.must_exit())?;
        if !self.signal_mask().contains(chosen.signal()) {
            return Some(chosen);
        }
        self.task().signal(self.view().resolve_sender(chosen));
        None
    }

    /// Restarts an interrupted call or makes it fail, as befits the handler that is about to run.
    fn settle_call(&self, handler: Option<&SigAction>) {
        let Some(errno) = self.interrupted_call() else { return };
        let (mut registers, number) = (self.registers_mut(), self.call.replace(-1) as u32);
        match (errno, handler) {
            (Errno::ERESTART_RESTARTBLOCK, None) => {
                registers.restart_syscall(Sysno::restart_syscall as u32)
            }
            (_, None) | (Errno::ERESTARTNOINTR, _) => registers.restart_syscall(number),
            (Errno::ERESTARTSYS, Some(action)) if action.has(ActionFlags::RESTART) => {
                registers.restart_syscall(number);
            }
            _ => registers.set_result(Errno::EINTR.to_register()),
        }
    }

    fn run_handler(&self, info: &SigInfo, action: &SigAction) {
        let (signal, mask) = (info.signal(), self.signal_mask());
        self.settle_writes();
        self.back_out_of_patch();
        let saved_mask = self.signals.saved_mask.get().unwrap_or(mask);
        if is_bad_frame(self.push_frame(info, action, saved_mask)) {
            if signal == Signal::SIGSEGV {
                self.process().signals.lock().actions.reset(signal);
            }
            return self.force_signal(SigInfo::kernel(Signal::SIGSEGV));
        }
        self.signals.saved_mask.set(None);
        let own = if action.has(ActionFlags::NODEFER) { mask } else { mask | signal.into() };
        self.set_signal_mask(own | action.mask);
        self.halt_in_handler();
    }

    /// rt_sigreturn(2). Gives the result register of the code that the handler interrupted.
    pub fn return_from_handler(&self) -> u64 {
        self.take_restart();
        self.call.set(-1);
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
