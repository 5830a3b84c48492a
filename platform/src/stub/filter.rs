//! The seccomp filters of stubs. They test the instruction pointer, which `seccompiler` cannot.

use std::mem::offset_of;

use libc::{FUTEX_PRIVATE_FLAG, FUTEX_WAIT, FUTEX_WAKE, c_long, seccomp_data};
use ravelin_abi::arch::AUDIT_ARCH;
pub use ravelin_abi::trace::Instruction;

use super::layout;
use crate::arch::stub;

/// A test of one 32-bit word of `seccomp_data`.
#[derive(Clone, Copy)]
enum Test<'a> {
    Is(usize, u32),
    AtLeast(usize, u32),
    Below(usize, u32),
    In(usize, &'a [c_long]),
}

const ARCH: usize = offset_of!(seccomp_data, arch);
const NUMBER: usize = offset_of!(seccomp_data, nr);
const IP_LOW: usize = offset_of!(seccomp_data, instruction_pointer);
const IP_HIGH: usize = IP_LOW + 4;
const ARG0_LOW: usize = offset_of!(seccomp_data, args);
const ARG0_HIGH: usize = ARG0_LOW + 4;
const ARG1_LOW: usize = ARG0_LOW + 8;
const ARG3_LOW: usize = ARG0_LOW + 24;
const ARG3_HIGH: usize = ARG3_LOW + 4;
const STUB_HIGH: u32 = (layout::BASE.0 >> 32) as u32;

/// A filter that suspends every syscall from the gate until the Sentry consents. It allows all
/// other syscalls, so that the template can boot. The filter that the boot script installs last
/// forbids those, and the stricter result of the two wins.
pub fn ask_consent() -> Vec<Instruction> {
    let rules: [&[Test]; 1] = [&[Test::Is(IP_HIGH, STUB_HIGH), at_gate()]];
    assemble(&rules, libc::SECCOMP_RET_USER_NOTIF, libc::SECCOMP_RET_ALLOW)
}

/// A filter that allows the `gated` syscalls from the gate, and traps everything else.
pub fn gate_only(gated: &[c_long]) -> Vec<Instruction> {
    let rules: [&[Test]; 1] = [&in_stub(&[at_gate(), Test::In(NUMBER, gated)])];
    assemble(&rules, libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_TRAP)
}

/// The `ioctl` requests of a stub that holds a virtual machine.
#[derive(Clone, Copy, Default)]
pub struct Requests<'a> {
    /// The requests that need consent.
    pub gated: &'a [c_long],
    pub unaided: &'a [c_long],
}

/// Like [`gate_only`], but also allows what a thread may do without consent: wait and wake on
/// its mailbox or on a private futex, yield, return from a signal handler, and exit.
pub fn gate_and_mailbox(gated: &[c_long], requests: Requests) -> Vec<Instruction> {
    const FUTEX: Test = Test::In(NUMBER, &[libc::SYS_futex]);
    let private = |operation: i32| {
        in_stub(&[FUTEX, Test::Is(ARG1_LOW, (operation | FUTEX_PRIVATE_FLAG) as u32)])
    };
    let on_mailbox = |operation: i32| {
        in_stub(&[
            FUTEX,
            Test::Is(ARG0_HIGH, STUB_HIGH),
            Test::AtLeast(ARG0_LOW, layout::MAILBOX.0 as u32),
            Test::Is(ARG1_LOW, operation as u32),
        ])
    };
    // No timeout is allowed, so a stub whose threads all sleep stays asleep until the Sentry wakes it.
    let no_timeout = || vec![Test::Is(ARG3_LOW, 0), Test::Is(ARG3_HIGH, 0)];
    let ioctl = Test::In(NUMBER, &[libc::SYS_ioctl]);
    let mut rules = vec![
        in_stub(&[Test::In(
            NUMBER,
            &[libc::SYS_sched_yield, libc::SYS_rt_sigreturn, libc::SYS_exit],
        )]),
        on_mailbox(FUTEX_WAKE),
        private(FUTEX_WAKE),
        [on_mailbox(FUTEX_WAIT), no_timeout()].concat(),
        [private(FUTEX_WAIT), no_timeout()].concat(),
        in_stub(&[at_gate(), Test::In(NUMBER, gated)]),
    ];
    if !requests.gated.is_empty() {
        rules.push(in_stub(&[at_gate(), ioctl, Test::In(ARG1_LOW, requests.gated)]));
    }
    if !requests.unaided.is_empty() {
        rules.push(in_stub(&[ioctl, Test::In(ARG1_LOW, requests.unaided)]));
    }
    let rules: Vec<_> = rules.iter().map(Vec::as_slice).collect();
    assemble(&rules, libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_TRAP)
}

fn at_gate() -> Test<'static> {
    Test::Is(IP_LOW, stub::gate_end().0 as u32)
}

/// Narrows `tests` to native calls from the stub's code.
fn in_stub<'a>(tests: &[Test<'a>]) -> Vec<Test<'a>> {
    let end = layout::SHORTCUTS.0 as u32;
    [&[Test::Is(IP_HIGH, STUB_HIGH), Test::Below(IP_LOW, end), Test::Is(ARCH, AUDIT_ARCH)], tests]
        .concat()
}

/// Compiles a filter that returns `action` if all tests of any one rule hold, and else `otherwise`.
fn assemble(rules: &[&[Test]], action: u32, otherwise: u32) -> Vec<Instruction> {
    let op = |code: u32, k, if_true: usize, if_false: usize| Instruction {
        code: code as u16,
        if_true: if_true as u8,
        if_false: if_false as u8,
        k,
    };
    let load = |word: usize| op(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, word as u32, 0, 0);
    let (equal, at_least) = (libc::BPF_JMP | libc::BPF_JEQ, libc::BPF_JMP | libc::BPF_JGE);

    // Jumps go forward, so a program is easiest to write from its end.
    let mut backwards = vec![op(libc::BPF_RET, otherwise, 0, 0)];
    for tests in rules.iter().rev() {
        let next_rule = backwards.len();
        backwards.push(op(libc::BPF_RET, action, 0, 0));
        for &test in tests.iter().rev() {
            let fail = backwards.len() - next_rule;
            match test {
                Test::Is(word, value) => backwards.extend([op(equal, value, 0, fail), load(word)]),
                Test::AtLeast(word, value) => {
                    backwards.extend([op(at_least, value, 0, fail), load(word)]);
                }
                Test::Below(word, value) => {
                    backwards.extend([op(at_least, value, fail, 0), load(word)]);
                }
                Test::In(word, numbers) => {
                    backwards.extend(numbers.iter().rev().enumerate().map(|(later, &number)| {
                        op(equal, number as u32, later, if later == 0 { fail } else { 0 })
                    }));
                    backwards.push(load(word));
                }
            }
        }
    }
    backwards.reverse();
    backwards
}
