//! The turn word of a mailbox, and the interrupter.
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

/// Stands for `rustix::thread::futex`.
mod futex {
    use super::{AtomicU32, Condvar, Mutex};

    /// A futex word, with the host's queue of the threads that sleep on it.
    #[derive(Default)]
    pub struct Word {
        value: AtomicU32,
        pub sleepers: (Mutex<()>, Condvar),
    }

    impl std::ops::Deref for Word {
        type Target = AtomicU32;

        fn deref(&self) -> &AtomicU32 {
            &self.value
        }
    }

    pub struct Flags;

    impl Flags {
        pub fn empty() -> Self {
            Self
        }
    }

    pub fn wake(word: &Word, _: Flags, count: u32) {
        let _bucket = word.sleepers.0.lock().unwrap();
        (0..count).for_each(|_| word.sleepers.1.notify_one());
    }
}

struct Mailbox {
    slots: Slots,
    closed: AtomicBool,
}

#[derive(Default)]
struct Memory {
    turn: futex::Word,
    /// Stands for orders and reports. `loom` complains if both sides can touch it at once.
    message: UnsafeCell<u32>,
}

// SAFETY: whether that holds for `message` is what is being checked.
unsafe impl Sync for Memory {}

struct Slot {
    mailbox: Arc<Mailbox>,
    memory: Arc<Memory>,
}

/// Checks the condition once. More checks would add no interleaving of interest.
struct SpinBudget;

impl SpinBudget {
    fn wait(self, _: &Slot, is_over: impl Fn() -> bool) -> bool {
        is_over()
    }
}

/// The list of slots does not change here, so it needs no real lock.
#[derive(Default)]
struct Slots([Arc<Memory>; 1]);

impl Slots {
    fn lock(&self) -> &[Arc<Memory>] {
        &self.0
    }
}

impl Mailbox {
    fn slot(self: &Arc<Self>, _index: usize, memory: Arc<Memory>) -> Slot {
        Slot { mailbox: self.clone(), memory }
    }
}

impl Slot {
    /// The Sentry's view and the stub's.
    fn pair() -> [Self; 2] {
        let mailbox = Arc::new(Mailbox { slots: Slots::default(), closed: AtomicBool::new(false) });
        [(); 2].map(|()| mailbox.slot(0, mailbox.slots.lock()[0].clone()))
    }

    fn turn(&self) -> &futex::Word {
        &self.memory.turn
    }

    fn futex_wait(&self, value: u32, _timeout: Option<Duration>) {
        let (bucket, queue) = &self.memory.turn.sleepers;
        let bucket = bucket.lock().unwrap();
        if self.turn().load(Ordering::SeqCst) == value {
            drop(queue.wait(bucket));
        }
    }

    fn exchange_message(&self, expected: u32) {
        // SAFETY: see `Memory`.
        let found = self.memory.message.with_mut(|it| unsafe { it.replace(expected + 1) });
        assert_eq!(found, expected);
    }

    /// As `Channel::await_report`.
    fn await_report(&self) {
        if !self.poll(SpinBudget) {
            assert!(self.sleep(TICK));
        }
    }

    /// The stub gives the turn away, and waits to get it back.
    fn report(&self) {
        const ASLEEP: u32 = turn::SENTRY | turn::ASLEEP;
        if self.turn().swap(turn::SENTRY, Ordering::SeqCst) & turn::ASLEEP != 0 {
            futex::wake(self.turn(), futex::Flags::empty(), 1);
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
            self.futex_wait(ASLEEP, None);
        }
    }
}

#[derive(Default)]
struct Interrupter {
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
fn an_interrupt_stops_a_guest_whenever_it_comes() {
    check(|| {
        let ([sentry, stub], interrupter) = (Slot::pair(), Arc::new(Interrupter::default()));
        let (is_due, is_over) =
            (Arc::new(AtomicBool::new(false)), Arc::new(AtomicBool::new(false)));
        let (shared, stub_is_over) = (interrupter.clone(), is_over.clone());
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
        let (shared, signal) = (interrupter.clone(), is_due.clone());
        let sender = thread::spawn(move || {
            signal.store(true, Ordering::Relaxed);
            shared.interrupt();
        });
        // As `CurrentTask::serve` and `MailboxContext::run`.
        while !is_due.load(Ordering::Relaxed) {
            if interrupter.may_run() {
                sentry.give_turn(turn::STUB);
                sentry.await_report();
            }
            interrupter.stopped();
        }
        is_over.store(true, Ordering::Relaxed);
        sentry.give_turn(turn::STUB);
        [stub, sender].into_iter().for_each(|thread| thread.join().unwrap());
    });
}
