//! A fuzz target for the mailbox: a real context, whose stub is a thread that writes arbitrary
//! reports.

#[path = "../../../fuzz/target.rs"]
mod target;

use std::fs::File;
use std::mem::offset_of;
use std::sync::Arc;
use std::thread;

use ravelin_abi::arch::{Registers, SignalFrame, UContext};
use ravelin_abi::{GuestAddr, GuestRange, PAGE_SIZE};
use zerocopy::IntoBytes;

use self::target::Target;
use super::Shared;
use super::context::MailboxContext;
use super::listener::Listener;
use super::mailbox::Slot;
use super::protocol::{Header, Report, SLOT_LEN, STACK, turn};
use super::supervisor::{Supervisor, Thread};
use crate::stub::{HostProcess, layout};
use crate::*;

/// The input is a list of ten-byte records, each an offset in the slot and a word to store there. A
/// record whose offset lies in the turn word ends a report instead, and selects the Sentry's next
/// operation.
pub const MAILBOX: Target = Target { seeds, run };

type Record = [u8; 10];

fn run(input: &[u8]) {
    // The stub has no host process, so no signal is ever sent.
    let procfs = Arc::new(NoProcfs);
    let thread =
        Thread::first(HostProcess::new(None, procfs.clone()), &Default::default()).unwrap();
    let null = || File::open("/dev/null").unwrap().into();
    let supervisor =
        Supervisor::new(Listener::new(null()), &thread, HostPid(i32::MAX), HostPid(i32::MAX));
    thread.stub.process.set_pid(None);
    let shared = Shared::new(supervisor, procfs, null());

    let records: &[Record] = input.as_chunks().0;
    thread::scope(|scope| {
        scope.spawn(|| play_stub(&thread.slot, records));
        if let Ok(mut context) = MailboxContext::template(shared, thread.clone()) {
            let mut registers = Registers::default();
            for record in records.iter().filter(|it| offset(it).is_none()) {
                ask(&mut context, &mut registers, record[2]);
            }
        }
        thread.slot.mailbox().close();
        thread.slot.give_turn(turn::STUB);
    });
}

fn offset(record: &Record) -> Option<usize> {
    let offset = usize::from(u16::from_le_bytes([record[0], record[1]]));
    (offset >= size_of::<u32>()).then_some(offset.min(SLOT_LEN - 8))
}

fn play_stub(slot: &Slot, records: &[Record]) {
    const ASLEEP: u32 = turn::SENTRY | turn::ASLEEP;
    for record in records {
        let Some(offset) = offset(record) else {
            slot.give_turn(ASLEEP);
            while slot.get::<u32>(0) == ASLEEP && !slot.mailbox().is_closed() {
                slot.futex_wait(ASLEEP, None);
            }
            continue;
        };
        slot.write(offset, &record[2..]);
    }
    slot.mailbox().close();
}

/// Performs the operation that `choice` selects. Any result is acceptable, as long as nothing
/// panics.
fn ask(context: &mut dyn Context, registers: &mut Registers, choice: u8) {
    let (at, mut bytes) = (GUEST_RANGE.start, [0; 64]);
    let _ = match choice % 10 {
        1 => context.fp_state().map(drop),
        2 => context.set_fp_state(&FpState::initial()),
        3 => context.write_soon(at, &bytes),
        4 => context.read(at, &mut bytes),
        5 => context.compare_exchange(at, Width::Bits32, 0, 1).map(drop),
        6 => context.change(&[Change::Unmap(GuestRange::at(at, PAGE_SIZE))]),
        7 => context.residency(at, &mut bytes),
        8 => {
            context.set_sleeping(true);
            context.set_sleeping(false);
            context.recent_cpu_time().map(drop)
        }
        _ => {
            context.run(registers);
            Ok(())
        }
    };
}

fn seeds() -> Vec<Vec<u8>> {
    let store = |offset: usize, word: u64| [(offset as u16).as_bytes(), word.as_bytes()].concat();
    let report = |it: Report, next| {
        [store(offset_of!(Header, report), it.0.into()), store(0, next)].concat()
    };
    let address = |offset: usize| -> GuestAddr { layout::MAILBOX + offset as u64 };
    let fp_pointer = offset_of!(SignalFrame, ucontext) + offset_of!(UContext, context.fp_state);
    let frame = [
        store(offset_of!(Header, frame), address(STACK).0),
        store(STACK + fp_pointer, address(STACK + 1024).0),
        store(STACK + offset_of!(SignalFrame, info), libc::SIGSEGV as u64),
        store(STACK + offset_of!(SignalFrame, info) + 8, 1),
        store(offset_of!(Header, result), -14_i64 as u64),
        store(offset_of!(Header, reported_at), 1 << 40),
        store(offset_of!(Header, woke_at), 1 << 60),
    ]
    .concat();
    let exchange = |first, next, then| {
        let reports = [report(Report::DONE, 0), frame.clone(), report(first, next)];
        [&reports[..], &[frame.clone(), report(then, 0), report(Report::DONE, 8)]].concat().concat()
    };
    let after_a_trap = (1..9).map(|next| exchange(Report::TRAPPED, next, Report::DONE));
    let others = [
        exchange(Report::CALLED, 1, Report::TRAPPED),
        exchange(Report::FAILED, 0, Report::INTERRUPTED),
    ];
    let prefetched = store(offset_of!(Header, result), GUEST_RANGE.start.0 << 16 | 64);
    let with_prefetched = [report(Report::DONE, 0), prefetched, report(Report::CALLED, 4)].concat();
    after_a_trap.chain(others).chain([with_prefetched]).collect()
}

struct NoProcfs;

impl ProcfsProxy for NoProcfs {}

#[test]
fn no_report_harms_the_sentry() {
    MAILBOX.exercise(60);
}
