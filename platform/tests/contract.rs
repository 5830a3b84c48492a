//! What the Sentry relies on, checked on every platform.

mod rig;

use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use ravelin_abi::arch::flag;
use ravelin_abi::memory::Prot;
use ravelin_abi::signal::Signal;
use ravelin_abi::{Errno, GuestAddr, GuestRange, PAGE_SIZE};
use ravelin_platform::*;
use rig::*;

const SYSCALL: [u8; 2] = [0x0f, 0x05];
/// `jmp .`
const FOR_EVER: [u8; 2] = [0xeb, 0xfe];

macro_rules! contract {
    ($(fn $name:ident($platform:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            fn check($platform: &dyn Platform) $body

            #[test]
            fn seccomp() {
                check(&*platform(Kind::Seccomp));
            }

            #[test]
            fn ptrace() {
                check(&*platform(Kind::Ptrace));
            }
        }
    )*};
}

fn word(context: &mut dyn Context, at: GuestAddr) -> Result<u64, Errno> {
    let mut bytes = [0; 8];
    context.read(at, &mut bytes).map(|()| u64::from_le_bytes(bytes))
}

fn fault(stop: Stop) -> (Signal, GuestAddr) {
    let Stop::Fault(fault) = stop else { panic!("{stop:?} is no fault") };
    (fault.signal, fault.address)
}

fn is_syscall(stop: Stop) -> bool {
    matches!(stop, Stop::Syscall | Stop::PatchedSyscall)
}

contract! {
    fn a_syscall_stops_the_guest_with_its_registers(platform) {
        let mut guest = Guest::new(platform, SYSCALL_LOOP);
        for round in 0..4 {
            let general = &mut guest.registers.general;
            (general.rbx, general.rbp, general.r12, general.r15) = (round, 2, 3, 4);
            general.rflags = flag::INITIAL | flag::DIRECTION | 1;
            guest.registers.set_syscall_args([1, 2, 3, 4, 5, round]);
            guest.registers.fs_base = 0x1000 * round;
            let mut expected = guest.registers;
            let back = ENTRY.0 + 7;
            (expected.general.rax, expected.general.rip, expected.general.rcx) = (39, back, back);
            expected.general.r11 = expected.general.rflags;

            let patched = round > 1 && platform.syscall_entry().is_some();
            assert_eq!(guest.run(), if patched { Stop::PatchedSyscall } else { Stop::Syscall });
            assert_eq!(guest.registers, expected);
            if round == 1 {
                guest.patch(platform);
            }
        }
    }

    fn no_syscall_of_the_guest_reaches_the_host(platform) {
        let mut guest = Guest::new(platform, &SYSCALL);
        for number in (0..512).chain([0x4000_0000 + 60]) {
            guest.registers.set_ip(ENTRY);
            guest.registers.set_result(number);
            assert_eq!(guest.run(), Stop::Syscall, "call {number}");
            assert_eq!(u64::from(guest.registers.syscall_number()), number);
        }
    }

    fn int_0x80_is_not_taken_for_a_native_call(platform) {
        let mut guest = Guest::new(platform, &[0xcd, 0x80]);
        guest.registers.set_result(1);
        // A host without 32-bit support raises a fault.
        assert!(matches!(guest.run(), Stop::ForeignSyscall | Stop::Fault(_)));
    }

    fn another_thread_can_force_its_way_into_private_pages(platform) {
        let mut guest = Guest::new(platform, &FOR_EVER);
        let closed = [(CODE, Prot::READ_EXEC), (DATA, Prot::empty())];
        guest.context.change(&closed.map(|(at, prot)| Change::Protect(page(at), prot))).unwrap();
        let space = guest.context.space();
        let debugger = thread::spawn(move || {
            let mut byte = [0];
            assert_eq!(space.write(ENTRY, &SYSCALL), Err(Errno::EFAULT));
            space.force_write(ENTRY, &SYSCALL).unwrap();
            space.force_write(DATA, &[7]).unwrap();
            space.force_read(DATA, &mut byte).map(|()| byte)
        });
        assert_eq!(debugger.join().unwrap(), Ok([7]));
        assert_eq!(guest.run(), Stop::Syscall);
        assert_eq!(word(&mut *guest.context, DATA), Err(Errno::EFAULT));
    }

    fn force_changes_no_file_and_nothing_of_the_stub(platform) {
        let mut guest = Guest::new(platform, &FOR_EVER);
        let file = Arc::new(HostFile::memory("test", PAGE_SIZE).unwrap());
        let views = [(CODE, Source::Private(&file, 0)), (DATA, Source::Shared(&file, 0))];
        guest.context.change(&views.map(|(at, source)| map(page(at), Prot::READ, source))).unwrap();
        let space = guest.context.space();
        space.force_write(CODE, &[1]).unwrap();
        for refused in [DATA, page(DATA).end, GUEST_RANGE.end, VDSO.end] {
            assert_eq!(space.force_write(refused, &[1]), Err(Errno::EIO));
        }
        assert_eq!(word(&mut *guest.context, CODE), Ok(1));
        assert_eq!(word(&mut *guest.context, DATA), Ok(0));
    }

    fn a_shared_mapping_can_be_rebased_and_transferred(platform) {
        let mut context = platform.create().unwrap();
        let file = Arc::new(HostFile::memory("test", 2 * PAGE_SIZE).unwrap());
        file.file().write_all_at(&[7], PAGE_SIZE).unwrap();
        let changes = [
            map(page(DATA), Prot::READ, Source::Shared(&file, 0)),
            Change::Rebase(page(DATA), PAGE_SIZE),
            Change::Transfer { from: page(DATA), to: page(CODE) },
        ];
        context.change(&changes).unwrap();
        assert_eq!([DATA, CODE].map(|at| word(&mut *context, at)), [Ok(7); 2]);
    }

    fn a_guest_may_use_gs(platform) {
        // mov %gs:0,%rdi; then the loop
        let code = [&[0x65, 0x48, 0x8b, 0x3c, 0x25, 0, 0, 0, 0], SYSCALL_LOOP].concat();
        let mut guest = Guest::new(platform, &code);
        guest.registers.set_ip(ENTRY + 9);
        guest.run();
        guest.patch(platform);
        guest.run();
        guest.context.write(DATA, &7_u64.to_le_bytes()).unwrap();
        guest.registers.gs_base = DATA.0;
        guest.registers.set_ip(ENTRY);
        assert!(is_syscall(guest.run()));
        assert_eq!((guest.registers.general.rdi, guest.registers.gs_base), (7, DATA.0));
        assert_eq!(guest.registers.ip(), ENTRY + 16);
    }

    fn faults_name_their_signal_and_address(platform) {
        // mov %al,(%rdi); ud2; int3; div %ecx
        let mut guest = Guest::new(platform, &[0x88, 0x07, 0x0f, 0x0b, 0xcc, 0xf7, 0xf1]);
        guest.registers.general.rdi = 0x1234;
        assert_eq!(fault(guest.run()), (Signal::SIGSEGV, GuestAddr(0x1234)));
        assert_eq!(guest.registers.ip(), ENTRY);
        guest.registers.general.rdi = DATA.0;
        assert_eq!(fault(guest.run()), (Signal::SIGILL, ENTRY + 2));
        guest.registers.set_ip(ENTRY + 4);
        assert_eq!(fault(guest.run()).0, Signal::SIGTRAP);
        assert_eq!(fault(guest.run()), (Signal::SIGFPE, ENTRY + 5));
    }

    fn an_interrupt_stops_a_guest_that_makes_no_syscall(platform) {
        let mut guest = Guest::new(platform, &FOR_EVER);
        let bell = guest.context.interrupter();
        bell.interrupt();
        assert_eq!(guest.run(), Stop::Interrupted);
        thread::spawn(move || {
            thread::sleep(Duration::from_millis(20));
            bell.interrupt();
        });
        assert_eq!((guest.run(), guest.registers.ip()), (Stop::Interrupted, ENTRY));
    }

    fn no_interrupt_is_lost_on_the_way_out_of_a_syscall(platform) {
        let mut guest = Guest::new(platform, &[&SYSCALL_LOOP[..7], &FOR_EVER].concat());
        guest.run();
        let patch = guest.patch(platform);
        let (bell, asked) = (guest.context.interrupter(), Arc::new(AtomicU64::new(0)));
        let ringer = thread::spawn({
            let asked = asked.clone();
            move || for round in 1..=2000 {
                while asked.load(Ordering::SeqCst) < round {
                    thread::yield_now();
                }
                (0..round % 64).for_each(|_| std::hint::spin_loop());
                bell.interrupt();
            }
        });
        for round in 1..=2000 {
            guest.registers.general.rbx = round;
            guest.registers.set_ip(ENTRY);
            while !is_syscall(guest.run()) {
                let ip = guest.registers.ip();
                assert!(ip < ENTRY + 7 || patch.as_ref().unwrap().is_under_way(ip), "at {ip}");
            }
            asked.store(round, Ordering::SeqCst);
            assert_eq!(guest.run(), Stop::Interrupted);
            assert_eq!((guest.registers.ip(), guest.registers.general.rbx), (ENTRY + 7, round));
        }
        ringer.join().unwrap();
    }

    fn vector_registers_survive_syscalls_and_can_be_replaced(platform) {
        const XMM0: usize = 160;
        // 1: movq %xmm0,%rsi; movq %rdi,%xmm0; mov $39,%eax; syscall; jmp 1b
        let swap = [0x66, 0x48, 0x0f, 0x7e, 0xc6, 0x66, 0x48, 0x0f, 0x6e, 0xc7];
        let mut guest = Guest::new(platform, &[&swap, &SYSCALL_LOOP[..8], &[0xed]].concat());
        let swap = |guest: &mut Guest, new| {
            guest.registers.general.rdi = new;
            assert!(is_syscall(guest.run()));
            guest.registers.general.rsi
        };
        assert_eq!(swap(&mut guest, 1), 0);
        guest.patch(platform);
        assert_eq!(swap(&mut guest, 2), 1);
        assert_eq!(swap(&mut guest, 3), 2);
        let saved = guest.context.fp_state().unwrap();
        assert_eq!(saved.as_bytes()[XMM0], 3);
        assert_eq!(swap(&mut guest, 4), 3);
        guest.context.set_fp_state(&saved).unwrap();
        assert_eq!(swap(&mut guest, 5), 3);
        guest.context.set_fp_state(&FpState::initial()).unwrap();
        assert_eq!(swap(&mut guest, 6), 0);
    }

    fn copies_of_any_size_arrive_and_wild_ones_fail(platform) {
        let mut context = Guest::new(platform, &[]).context;
        let range = GuestRange::at(DATA, 1 << 20);
        context.change(&[map(range, Prot::READ_WRITE, Source::Zero)]).unwrap();
        for len in [1, 100, 5000, 20_000, 1 << 20] {
            let bytes: Vec<u8> = (0..len).map(|index| (index % 251 + len) as u8).collect();
            let mut back = vec![0; len];
            context.write_soon(DATA, &bytes).unwrap();
            context.read(DATA, &mut back).unwrap();
            assert!(back == bytes, "{len} bytes");
            let across_the_end = range.end - (len as u64 - 1);
            assert_eq!(context.read(across_the_end, &mut back), Err(Errno::EFAULT));
            assert_eq!(context.write(across_the_end, &bytes), Err(Errno::EFAULT));
        }
        assert_eq!(word(&mut *context, GuestAddr(u64::MAX - 3)), Err(Errno::EFAULT));
    }

    fn a_late_write_lands_before_the_guest_runs(platform) {
        // mov (%rdi),%rsi; syscall
        let mut guest = Guest::new(platform, &[0x48, 0x8b, 0x37, 0x0f, 0x05]);
        guest.registers.general.rdi = DATA.0;
        for value in 0..100_u64 {
            guest.context.write_soon(DATA, &value.to_le_bytes()).unwrap();
        }
        guest.run();
        assert_eq!(guest.registers.general.rsi, 99);
    }

    fn compare_exchange_stores_only_over_the_old_value(platform) {
        let mut context = Guest::new(platform, &[]).context;
        assert_eq!(context.compare_exchange(DATA, Width::Bits64, 0, 7 << 32 | 1), Ok(0));
        assert_eq!(context.compare_exchange(DATA, Width::Bits32, 2, 3), Ok(1));
        assert_eq!(context.compare_exchange(DATA, Width::Bits32, 1, 4), Ok(1));
        assert_eq!(word(&mut *context, DATA), Ok(7 << 32 | 4));
        assert_eq!(context.compare_exchange(DATA - 8, Width::Bits32, 0, 1), Err(Errno::EFAULT));
    }

    fn changes_protect_move_discard_and_unmap(platform) {
        let mut context = Guest::new(platform, &[]).context;
        let moved = GuestRange::at(GuestAddr(0x7000_0000), 2 * PAGE_SIZE);
        context.write(DATA, &[9]).unwrap();
        context.change(&[Change::Protect(page(DATA), Prot::READ)]).unwrap();
        assert_eq!(context.write(DATA, &[1]), Err(Errno::EFAULT));
        context.change(&[Change::Move { from: page(DATA), to: moved }]).unwrap();
        assert_eq!(word(&mut *context, DATA), Err(Errno::EFAULT));
        assert_eq!(word(&mut *context, moved.start), Ok(9));
        context.change(&[Change::Discard(moved)]).unwrap();
        assert_eq!(word(&mut *context, moved.start), Ok(0));
        context.change(&[Change::Unmap(moved)]).unwrap();
        assert_eq!(word(&mut *context, moved.start), Err(Errno::EFAULT));
    }

    fn a_list_of_changes_stops_at_the_first_failure(platform) {
        let mut context = Guest::new(platform, &[]).context;
        let unmapped = Change::Protect(page(DATA + PAGE_SIZE), Prot::READ);
        let stubs_own = Change::Unmap(VDSO);
        for failing in [unmapped, stubs_own] {
            assert_eq!(context.change(&[failing, Change::Unmap(page(DATA))]), Err(Errno::ENOMEM));
            assert_eq!(word(&mut *context, DATA), Ok(0));
        }
    }

    fn files_are_mapped_shared_or_private(platform) {
        let mut context = Guest::new(platform, &[]).context;
        let files = [1, 2].map(|byte| {
            let file = Arc::new(HostFile::memory("test", 2 * PAGE_SIZE).unwrap());
            file.file().write_all_at(&[byte], PAGE_SIZE).unwrap();
            file
        });
        let sources = [Source::Private(&files[0], PAGE_SIZE), Source::Shared(&files[1], PAGE_SIZE)];
        let at = |index| DATA + index as u64 * PAGE_SIZE;
        context.change(&[0, 1].map(|it| map(page(at(it)), Prot::READ_WRITE, sources[it]))).unwrap();
        for (index, in_file) in [1, 5].into_iter().enumerate() {
            assert_eq!(word(&mut *context, at(index)), Ok(index as u64 + 1));
            context.write(at(index), &[5]).unwrap();
            let mut byte = [0];
            files[index].file().read_exact_at(&mut byte, PAGE_SIZE).unwrap();
            assert_eq!(byte, [in_file]);
        }
    }

    fn a_fork_copies_private_memory_and_outlives_its_parent(platform) {
        let mut parent = Guest::new(platform, SYSCALL_LOOP);
        parent.run();
        parent.patch(platform);
        parent.run();
        parent.context.write_soon(DATA, &[1]).unwrap();
        let mut child = Guest { context: parent.context.fork().unwrap(), ..parent };
        parent.context.write(DATA, &[2]).unwrap();
        drop(parent.context);
        thread::spawn(move || {
            assert!(is_syscall(child.run()));
            assert_eq!(word(&mut *child.context, DATA), Ok(1));
        })
        .join()
        .unwrap();
    }

    fn threads_share_memory_and_come_and_go(platform) {
        // lock incq (%rdi); syscall
        let mut first = Guest::new(platform, &[0xf0, 0x48, 0xff, 0x07, 0x0f, 0x05]);
        first.registers.general.rdi = DATA.0;
        for _ in 0..5 {
            let threads = [(); 4].map(|()| {
                let mut guest = Guest { context: first.context.spawn().unwrap(), ..first };
                thread::spawn(move || guest.run())
            });
            assert_eq!(threads.map(|thread| thread.join().unwrap()), [Stop::Syscall; 4]);
        }
        assert_eq!(word(&mut *first.context, DATA), Ok(20));
    }

    fn a_new_address_space_is_empty(platform) {
        let _used = Guest::new(platform, &[]);
        let mut context = platform.create().unwrap();
        assert_eq!(word(&mut *context, DATA), Err(Errno::EFAULT));
        assert_eq!(word(&mut *context, VDSO.start).unwrap().to_le_bytes()[..4], *b"\x7fELF");
    }

    fn killing_an_address_space_ends_every_thread(platform) {
        let mut first = Guest::new(platform, &FOR_EVER);
        let mut second = Guest { context: first.context.spawn().unwrap(), ..first };
        let space = first.context.space();
        let running = thread::spawn(move || second.run());
        thread::sleep(Duration::from_millis(20));
        space.kill();
        assert_eq!((running.join().unwrap(), first.run()), (Stop::Gone, Stop::Gone));
        assert!(first.context.fork().is_err());
    }

    fn cpu_time_grows_while_the_guest_runs(platform) {
        // 1: dec %rdi; jnz 1b; syscall
        let mut first = Guest::new(platform, &[0x48, 0xff, 0xcf, 0x75, 0xfb, 0x0f, 0x05]);
        let _second = first.context.spawn().unwrap();
        let before = first.context.cpu_time().unwrap();
        first.registers.general.rdi = 50_000_000;
        first.run();
        let used = first.context.cpu_time().unwrap() - before;
        assert!(used > Duration::from_millis(1));
        assert!(first.context.space().cpu_time().total() >= used);
    }
}

/// The guest can jump to any instruction of its stub, with any registers.
#[test]
fn a_stub_makes_no_host_call_that_was_not_ordered() {
    for kind in Kind::ALL {
        let platform = platform(kind);
        let mut code = vec![0; PAGE_SIZE as usize];
        platform.create().unwrap().read(GUEST_RANGE.end, &mut code).unwrap();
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
