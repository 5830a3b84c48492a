//! A guest that has taken its stub over.

use std::os::unix::fs::FileExt;

use ravelin_abi::PAGE_SIZE;
use ravelin_platform::*;

use super::rig::*;
use super::*;

/// The guest can jump to any instruction of its stub, with any registers.
#[test]
fn a_stub_makes_no_host_call_that_was_not_ordered() {
    for kind in [Kind::Seccomp, Kind::Ptrace] {
        let platform = platform(kind).unwrap();
        let mut code = vec![0; PAGE_SIZE as usize];
        backdoor(&*platform.create().unwrap()).read_exact_at(&mut code, GUEST_RANGE.end.0).unwrap();
        let calls = code.windows(2).enumerate().filter(|(_, bytes)| *bytes == SYSCALL);
        for (offset, _) in calls {
            let mut guest = Guest::new(&*platform, &SYSCALL);
            guest.registers.set_ip(GUEST_RANGE.end + offset as u64);
            guest.registers.set_result(libc::SYS_munmap as u64);
            guest.registers.set_syscall_args([DATA.0, PAGE_SIZE, 0, 0, 0, 0]);
            match guest.run() {
                Stop::Syscall => assert_eq!(word(&mut *guest.context, DATA), Ok(0)),
                stop => assert_eq!(stop, Stop::Gone, "{kind} at {offset:#x}"),
            }
        }
    }
}
