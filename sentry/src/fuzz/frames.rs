//! Signal frames: returning through any bytes, and entering a handler from the state that they gave.

use ravelin_abi::arch::{GeneralRegisters, UContext, flag};
use ravelin_abi::signal::{ActionFlags, SigAction, SigInfo, SigSet, SigStack, Signal};
use ravelin_platform::FpState;
use zerocopy::IntoBytes;

use super::target::Target;
use super::{MEMORY, plant, task};

/// The input is what `rt_sigreturn` finds at the stack pointer.
pub const SIGNAL_FRAMES: Target = Target { seeds, run };

const FP_OFFSET: usize = size_of::<UContext>().next_multiple_of(FpState::ALIGN as usize);

fn run(input: &[u8]) {
    let task = task();
    plant(&[0; MEMORY.end.0 as usize - MEMORY.start.0 as usize]);
    plant(input);
    task.registers_mut().set_sp(MEMORY.start);
    if task.pop_frame().is_err() {
        return;
    }
    let before = task.registers().general;
    assert_eq!(before.rflags & !flag::USER, flag::INITIAL & !flag::USER);

    let (flags, mask) = ((ActionFlags::RESTORER | ActionFlags::ONSTACK).bits(), SigSet::default());
    let action = SigAction { handler: MEMORY.start, flags, restorer: MEMORY.start, mask };
    if task.push_frame(&SigInfo::kernel(Signal::SIGUSR1), &action, mask).is_ok() {
        // The handler returns.
        task.registers_mut().general.rsp += 8;
        task.pop_frame().expect("a frame that the kernel has written is sound");
        assert_eq!(task.registers().general.as_bytes(), before.as_bytes());
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let general = GeneralRegisters { rsp: MEMORY.end.0, ..GeneralRegisters::default() };
    let alternate = SigStack { base: MEMORY.start + 0x4000, size: 0x8000, ..SigStack::default() };
    let frame = |stack| {
        let fp = MEMORY.start + FP_OFFSET as u64;
        let mut bytes = UContext::new(general, fp, stack, SigSet::default()).as_bytes().to_vec();
        bytes.resize(FP_OFFSET, 0);
        [&bytes, FpState::initial().as_bytes()].concat()
    };
    vec![frame(SigStack::default()), frame(alternate)]
}
