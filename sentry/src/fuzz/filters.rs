//! BPF: any program, as a seccomp filter, a socket's filter and a device program.

use ravelin_abi::trace::Instruction;
use zerocopy::{FromBytes, IntoBytes};

use super::target::Target;
use crate::bpf::{Frame, Program, Words};
use crate::cgroup::device_code;

/// The input is the program, and also the packet that it filters.
pub const FILTERS: Target = Target { seeds, run };

fn run(input: &[u8]) {
    let words = input.as_chunks::<8>().0;
    let classic: Vec<_> = words.iter().flat_map(|it| Instruction::read_from_bytes(it)).collect();
    if let Ok(program) = Program::new(&classic) {
        assert!(program.run(&Words::default()).is_some());
    }
    if let Ok(program) = Program::for_socket(&classic) {
        program.filter(&Frame { start: input.len() / 2, ..Frame::of(input) });
    }
    let extended: Vec<_> = words.iter().copied().map(u64::from_le_bytes).collect();
    if device_code::check(&extended).is_ok() {
        device_code::allows(&extended, [2 << 16 | 2, 1, 3]);
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let classic = |program: &[(u16, u8, u32)]| {
        let build = |&(code, if_true, k)| Instruction { code, if_true, if_false: 0, k };
        program.iter().map(build).collect::<Vec<_>>().as_bytes().to_vec()
    };
    vec![
        // Load, store, load the index, divide by it, branch, and return.
        classic(&[
            (0x20, 0, 4),
            (2, 0, 1),
            (0x61, 0, 1),
            (0x3c, 0, 0),
            (0x15, 1, 1),
            (0x16, 0, 0),
            (6, 0, 9),
        ]),
        // Load a header's length, a byte behind it, and the protocol.
        classic(&[(0xb1, 0, 0), (0x50, 0, 2), (0x28, 0, -0x1000_i32 as u32), (0x16, 0, 0)]),
        // Load the major number, and allow if it is 1.
        [0x4_1261_u64, 0x1_0001_0255, 0x1_0000_00b7, 0x95].as_bytes().into(),
    ]
}
