//! The life of a thread: run guest code, serve what stopped it, attend to signals.
//!
//! Between two turns of this loop a thread holds no lock, and all its state is in its
//! [`CurrentTask`].

use ravelin_abi::Errno;
use ravelin_abi::signal::Signal;
use ravelin_platform::Stop;

use super::{CurrentTask, ExitStatus};
use crate::signal::InterruptedCall;

impl CurrentTask {
    /// Runs the guest thread to its end.
    pub(super) fn serve(self) {
        let mut interrupted = None;
        loop {
            if interrupted.is_some() || self.signal_is_due() {
                self.attend_to_signals(interrupted.take());
                if self.task().signals.is_doomed() {
                    return self.end();
                }
            }
            let stop = self.context().run(&mut self.registers_mut());
            match stop {
                Stop::PatchedSyscall => interrupted = self.serve_syscall(),
                Stop::Syscall => {
                    self.count_trap();
                    interrupted = self.serve_syscall();
                }
                Stop::ForeignSyscall => {
                    if self.kernel().is_news(u32::MAX) {
                        tracing::warn!(tid = %self.tid(), "32-bit syscalls are not implemented");
                    }
                    self.registers_mut().set_result(Errno::ENOSYS.to_register());
                }
                Stop::Fault(fault) if self.mend_fault(&fault) => {}
                Stop::Fault(fault) => self.raise_fault(&fault),
                Stop::Interrupted => {}
                Stop::Gone => self.process().begin_exit(ExitStatus::Killed(Signal::SIGKILL)),
            }
        }
    }

    /// Gives the call back if whether it restarts is for signal delivery to decide.
    fn serve_syscall(&self) -> Option<InterruptedCall> {
        let (number, args) = {
            let registers = self.registers();
            (registers.syscall_number(), registers.syscall_args())
        };
        let result = self.kernel().syscalls()(self, number, args);
        self.registers_mut().set_result(result.unwrap_or_else(Errno::to_register));
        let errno = result.err().filter(|errno| errno.is_restart())?;
        Some(InterruptedCall { number, errno })
    }
}
