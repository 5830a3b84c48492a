//! Signal frames on x86-64.

use std::mem::offset_of;

use ravelin_abi::arch::{GeneralRegisters, RED_ZONE, SignalFrame, UContext, flag};
use ravelin_abi::signal::{ActionFlags, SigAction, SigInfo, SigSet};
use ravelin_abi::{Errno, Result};
use ravelin_platform::FpState;
use zerocopy::IntoBytes;

use crate::CurrentTask;
use crate::user::UserPtr;

impl CurrentTask {
    /// Saves the thread's state on its stack, to come back to with `mask`, and enters the handler.
    pub(crate) fn push_frame(
        &self,
        info: &SigInfo,
        action: &SigAction,
        mask: SigSet,
    ) -> Result<()> {
        // The C library supplies the return trampoline. Linux has no default on x86-64.
        if !action.has(ActionFlags::RESTORER) {
            return Err(Errno::EFAULT);
        }
        let (stack, old) = (self.signals.stack.get(), *self.registers());
        let fresh =
            stack.top_if_free(old.sp() - RED_ZONE).filter(|_| action.has(ActionFlags::ONSTACK));
        let top = fresh.unwrap_or(old.sp() - RED_ZONE);
        let fp = (top - FpState::len() as u64).align_down(FpState::ALIGN);
        // As after a call instruction.
        let start = (fp - size_of::<SignalFrame>() as u64).align_down(16) - 8;
        if (fresh.is_some() || stack.is_in_use(old.sp())) && !stack.holds(start) {
            return Err(Errno::EFAULT);
        }

        let mut ucontext = UContext::new(old.general, fp, stack.saved(), mask);
        if let Some(fault) = self.signals.last_fault.get() {
            (ucontext.context.trap, ucontext.context.fault_address) = (fault.trap, fault.address);
        }
        let frame = SignalFrame { return_address: action.restorer, ucontext, info: *info };
        let mut bytes = frame.as_bytes().to_vec();
        bytes.resize((fp - start) as usize, 0);
        bytes.extend(self.context()?.fp_state()?.as_bytes());
        self.make_room_on_stack(start);
        // Not deferred: if this fails, the handler must not run.
        self.write_now(start, &bytes)?;

        self.context()?.set_fp_state(&FpState::initial())?;
        self.signals.stack.set(stack.after_entry());
        self.registers_mut().general = GeneralRegisters {
            rdi: info.signo as u64,
            rsi: start.0 + offset_of!(SignalFrame, info) as u64,
            rdx: start.0 + offset_of!(SignalFrame, ucontext) as u64,
            rax: 0,
            rsp: start.0,
            rip: action.handler.0,
            rflags: old.general.rflags & !(flag::DIRECTION | flag::TRAP | flag::RESUME),
            ..old.general
        };
        Ok(())
    }

    /// Goes back to the state in the frame, whose return address the handler has popped.
    pub(crate) fn pop_frame(&self) -> Result<()> {
        let at = UserPtr::<UContext>::new(self.registers().sp());
        let UContext { stack, context, mask, .. } = self.read(at)?;
        self.set_signal_mask(mask);
        let rflags = context.general.rflags & flag::USER | flag::INITIAL;
        self.registers_mut().general = GeneralRegisters { rflags, ..context.general };
        let fp = match context.fp_state {
            fp if fp.is_null() => FpState::initial(),
            fp => FpState::from_frame(|buffer| self.read_bytes(fp, buffer))?,
        };
        self.context()?.set_fp_state(&fp)?;
        // Linux ignores a stack that it would refuse, too.
        let _ = self.set_alternate_stack(stack);
        Ok(())
    }
}
