//! Address spaces: mappings, copies and faults.

use std::os::unix::fs::FileExt;
use std::sync::Arc;

use ravelin_abi::memory::Prot;
use ravelin_abi::{GuestRange, PAGE_SIZE, raw};
use ravelin_platform::*;

use super::rig::*;
use super::*;

contract! {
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

    fn a_new_address_space_is_empty(platform) {
        let _used = Guest::new(platform, &[]);
        let mut context = platform.create().unwrap();
        assert_eq!(word(&mut *context, DATA), Err(Errno::EFAULT));
        assert_eq!(word(&mut *context, VDSO.start).unwrap().to_le_bytes()[..4], *b"\x7fELF");
    }

    fn no_copy_reaches_the_pages_of_the_platform(platform) {
        let mut context = Guest::new(platform, &[]).context;
        let top = GuestRange::new(GUEST_RANGE.end - PAGE_SIZE, GUEST_RANGE.end);
        context.change(&[map(top, Prot::READ_WRITE, Source::Zero)]).unwrap();
        for at in PLATFORMS_OWN.into_iter().chain([GUEST_RANGE.end - 4]) {
            let results = [
                context.read(at, &mut [0; 8]),
                context.write(at, &[0; 8]),
                context.write_soon(at, &[0; 8]),
                context.compare_exchange(at, Width::Bits64, 0, 0).map(drop),
                context.space().read(at, &mut [0; 8]),
                context.space().write(at, &[0; 8]),
            ];
            assert_eq!(results, [Err(Errno::EFAULT); 6], "at {at}");
        }
    }

    fn a_fault_says_whether_the_page_is_mapped(platform) {
        // mov %al,(%rdi)
        let mut guest = Guest::new(platform, &[0x88, 0x07]);
        guest.context.change(&[Change::Protect(page(DATA), Prot::READ)]).unwrap();
        for (at, code) in [(DATA + 5, raw::SEGV_ACCERR), (DATA - 5, raw::SEGV_MAPERR)] {
            guest.registers.general.rdi = at.0;
            let Stop::Fault(fault) = guest.run() else { panic!("no fault at {at}") };
            assert_eq!((fault.address, fault.code as u32), (at, code));
            // A tracer is not told whether it was a write.
            let by_write = if platform.kind() == Kind::Ptrace { 0 } else { 2 };
            assert_eq!((fault.trap.number, fault.trap.error_code & 6), (14, 4 | by_write));
        }
    }

    fn a_page_beyond_the_end_of_a_file_raises_sigbus(platform) {
        // mov (%rsi),%al; mov %al,(%rdi); syscall
        let mut guest = Guest::new(platform, &[0x8a, 0x06, 0x88, 0x07, 0x0f, 0x05]);
        let file = Arc::new(HostFile::memory("test", PAGE_SIZE).unwrap());
        let (range, beyond) = (GuestRange::at(DATA, 3 * PAGE_SIZE), DATA + PAGE_SIZE + 7);
        for source in [Source::Shared(&file, 0), Source::Private(&file, 0)] {
            guest.context.change(&[map(range, Prot::READ_WRITE, source)]).unwrap();
            let mut copy = |from: GuestAddr, to: GuestAddr| {
                (guest.registers.general.rsi, guest.registers.general.rdi) = (from.0, to.0);
                guest.registers.set_ip(ENTRY);
                guest.run()
            };
            assert_eq!(fault(copy(beyond, DATA)), (Signal::SIGBUS, beyond));
            assert_eq!(fault(copy(DATA, beyond)), (Signal::SIGBUS, beyond));
            assert_eq!(copy(DATA, DATA + 1), Stop::Syscall);
        }
    }

    fn a_running_thread_loses_a_right_at_once(platform) {
        let losses = [
            (Change::Protect(page(DATA), Prot::READ), DATA),
            (Change::Unmap(page(DATA)), DATA),
            (map(page(DATA), Prot::READ, Source::Zero), DATA),
            (Change::Move { from: page(DATA), to: page(DATA + PAGE_SIZE) }, DATA),
            (Change::Protect(page(CODE), Prot::READ_WRITE), CODE),
        ];
        for (change, lost) in losses {
            let mut first = Guest::new(platform, &COUNT);
            first.registers.general.rdi = DATA.0;
            let counting = [first.spawn(), first.spawn()].map(|mut it| thread::spawn(move || it.run()));
            await_count(&mut *first.context, DATA);
            first.context.change(&[change]).unwrap();
            let counted = word(&mut *first.context, DATA);
            for thread in counting {
                let (signal, address) = fault(thread.join().unwrap());
                assert_eq!((signal, address.page_down()), (Signal::SIGSEGV, lost), "{change:?}");
            }
            assert_eq!(word(&mut *first.context, DATA), counted, "{change:?}");
        }
    }

    fn a_running_thread_sees_a_page_replaced(platform) {
        // 1: cmpb $0,(%rsi); jne 2f; lock incq (%rdi); jmp 1b; 2: syscall
        let code = [0x80, 0x3e, 0, 0x75, 6, 0xf0, 0x48, 0xff, 0x07, 0xeb, 0xf5, 0x0f, 0x05];
        let (mut first, watched) = (Guest::new(platform, &code), page(DATA + PAGE_SIZE));
        first.context.change(&[map(watched, Prot::READ, Source::Zero)]).unwrap();
        (first.registers.general.rsi, first.registers.general.rdi) = (watched.start.0, DATA.0);
        let mut second = first.spawn();
        let watching = thread::spawn(move || second.run());
        await_count(&mut *first.context, DATA);
        let file = Arc::new(HostFile::memory("test", PAGE_SIZE).unwrap());
        file.file().write_all_at(&[1], 0).unwrap();
        first.context.change(&[map(watched, Prot::READ, Source::Shared(&file, 0))]).unwrap();
        assert_eq!(watching.join().unwrap(), Stop::Syscall);
    }

    fn a_thread_that_runs_through_a_fork_writes_only_to_the_parent(platform) {
        let mut parent = Guest::new(platform, &COUNT);
        parent.registers.general.rdi = DATA.0;
        let mut second = parent.spawn();
        let counting = thread::spawn(move || second.run());
        await_count(&mut *parent.context, DATA);
        let mut child = parent.context.fork().unwrap();
        let at_fork = word(&mut *child, DATA);
        await_count(&mut *parent.context, DATA);
        assert_eq!(word(&mut *child, DATA), at_fork);
        parent.context.space().kill();
        assert_eq!(counting.join().unwrap(), Stop::Gone);
    }
}
