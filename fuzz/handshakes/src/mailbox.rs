//! The turn word of a mailbox, and the doorbell.
//!
//! The Sentry's side is the real code. The host's futex and signal are models, and so is the stub,
//! whose assembly `loom` cannot run: [`Slot::report`] follows `.Lreport` of `stub.S`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, Ordering};
use loom::sync::{Condvar, Mutex};
use loom::thread;
use ravelin_abi::signal::Signal;

use crate::check;

include!(concat!(env!("OUT_DIR"), "/mailbox.rs"));

const TICK: Duration = Duration::from_secs(1 << 20);
const INTERRUPT_SIGNAL: Signal = Signal::SIGURG;

struct Mailbox {
    slots: [Arc<Memory>; 1],
    closed: AtomicBool,
}

#[derive(Default)]
struct Memory {
    turn: AtomicU32,
    /// Stands for orders and reports. `loom` complains if both sides can touch it at once.
    message: UnsafeCell<u32>,
    sleepers: (Mutex<()>, Condvar),
}

// SAFETY: whether that holds for `message` is what is being checked.
unsafe impl Sync for Memory {}

struct Slot {
    mailbox: Arc<Mailbox>,
    memory: Arc<Memory>,
}

/// One look. More would only repeat it.
struct Patience;

impl Patience {
    fn wait(self, _: &Slot, is_over: impl Fn() -> bool) -> bool {
        is_over()
    }
}

/// The list of slots does not change here.
fn lock<T>(slots: &T) -> &T {
    slots
}

impl Mailbox {
    fn slot(self: &Arc<Self>, _index: usize, memory: Arc<Memory>) -> Slot {
        Slot { mailbox: self.clone(), memory }
    }
}

impl Slot {
    /// The Sentry's view and the stub's.
    fn pair() -> [Self; 2] {
        let mailbox = Arc::new(Mailbox { slots: [Arc::default()], closed: AtomicBool::new(false) });
        [(); 2].map(|()| mailbox.slot(0, mailbox.slots[0].clone()))
    }

    fn turn(&self) -> &AtomicU32 {
        &self.memory.turn
    }

    fn futex(&self, op: i32, value: u32, _timeout: Option<Duration>) -> Result<(), ()> {
        let (bucket, queue) = &self.memory.sleepers;
        let bucket = bucket.lock().unwrap();
        match op {
            libc::FUTEX_WAKE => queue.notify_one(),
            _ if self.turn().load(Ordering::SeqCst) == value => drop(queue.wait(bucket)),
            _ => return Err(()),
        }
        Ok(())
    }

    fn exchange_message(&self, expected: u32) {
        // SAFETY: see `Memory`.
        let found = self.memory.message.with_mut(|it| unsafe { it.replace(expected + 1) });
        assert_eq!(found, expected);
    }

    /// As `Channel::await_report`.
    fn await_report(&self) {
        if !self.poll(Patience) {
            self.sleep(|| {});
        }
    }

    /// The stub gives the turn away, and waits to get it back.
    fn report(&self) {
        const ASLEEP: u32 = turn::SENTRY | turn::ASLEEP;
        if self.turn().swap(turn::SENTRY, Ordering::SeqCst) & turn::ASLEEP != 0 {
            let _ = self.futex(libc::FUTEX_WAKE, 1, None);
        }
        while self.turn().load(Ordering::Acquire) & turn::SENTRY != 0 {
            let (Ok(found) | Err(found)) = self.turn().compare_exchange(
                turn::SENTRY,
                ASLEEP,
                Ordering::SeqCst,
                Ordering::SeqCst,
            );
            if found & turn::SENTRY == 0 {
                break;
            }
            let _ = self.futex(libc::FUTEX_WAIT, ASLEEP, None);
        }
    }
}

#[derive(Default)]
struct Doorbell {
    state: AtomicU8,
    edges: AtomicU64,
    process: Guest,
    thread: (),
}

/// Guest code that never makes a syscall, so that only a signal stops it.
#[derive(Default)]
struct Guest(Mutex<bool>, Condvar);

impl Guest {
    fn signal_thread(&self, _thread: (), _signal: i32) {
        *self.0.lock().unwrap() = true;
        self.1.notify_one();
    }

    fn run(&self) {
        let mut is_signalled = self.0.lock().unwrap();
        while !std::mem::take(&mut *is_signalled) {
            is_signalled = self.1.wait(is_signalled).unwrap();
        }
    }
}

#[test]
fn the_two_sides_take_turns_and_each_sees_what_the_other_has_written() {
    check(|| {
        let [sentry, stub] = Slot::pair();
        let stub = thread::spawn(move || {
            for message in [0, 2] {
                stub.exchange_message(message);
                stub.report();
            }
        });
        for message in [1, 3] {
            sentry.await_report();
            sentry.exchange_message(message);
            sentry.give_turn(turn::STUB);
        }
        stub.join().unwrap();
    });
}

#[test]
fn the_death_of_a_stub_ends_every_wait_for_it() {
    check(|| {
        let [sentry, reaper] = Slot::pair();
        let reaper = thread::spawn(move || reaper.mailbox.close());
        for _ in 0..2 {
            sentry.give_turn(turn::STUB);
            sentry.await_report();
            assert!(sentry.mailbox.is_closed());
        }
        reaper.join().unwrap();
    });
}

#[test]
fn a_ring_stops_a_guest_whenever_it_comes() {
    check(|| {
        let ([sentry, stub], bell) = (Slot::pair(), Arc::new(Doorbell::default()));
        let (is_due, is_over) =
            (Arc::new(AtomicBool::new(false)), Arc::new(AtomicBool::new(false)));
        let (shared, stub_is_over) = (bell.clone(), is_over.clone());
        let stub = thread::spawn(move || {
            // After its first report comes a syscall, and then the endless loop.
            for runs in 0.. {
                stub.report();
                if stub_is_over.load(Ordering::Relaxed) {
                    break;
                } else if runs > 0 {
                    shared.process.run();
                }
            }
        });
        sentry.await_report();
        let (shared, signal) = (bell.clone(), is_due.clone());
        let sender = thread::spawn(move || {
            signal.store(true, Ordering::Relaxed);
            shared.interrupt();
        });
        // As `CurrentTask::serve` and `MailboxContext::run`.
        while !is_due.load(Ordering::Relaxed) {
            if bell.may_run() {
                sentry.give_turn(turn::STUB);
                sentry.await_report();
            }
            bell.stopped();
        }
        is_over.store(true, Ordering::Relaxed);
        sentry.give_turn(turn::STUB);
        [stub, sender].into_iter().for_each(|thread| thread.join().unwrap());
    });
}
