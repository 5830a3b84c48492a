//! Futexes: futex(2).
//!
//! Reading a guest's word may wait for its stub, so it is never done with the table locked. A
//! waiter reads it before it joins the queue, so that no wake counts a thread that could not have
//! slept, and again afterwards: a waker that changed the word too late for the second read finds
//! the waiter in the queue.

mod host;
mod lock;
mod robust;
mod table;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use ravelin_abi::arch::USER_END;
use ravelin_abi::memory::Prot;
use ravelin_abi::{Errno, GuestAddr, Result, raw};
use ravelin_platform::Width;

pub(crate) use self::table::Futexes;
use self::table::{Key, Purpose, Waiter};
use crate::CurrentTask;
use crate::mm::Object;
use crate::pod::SharedFile;
use crate::snapshot::Persist;
use crate::task::CallProgress;
use crate::task::Restart;
use crate::time::Instant;

/// A word that a guest waits on.
#[derive(Clone, Copy, Persist)]
pub struct Futex {
    pub address: GuestAddr,
    /// The guest promises that no other address space uses it.
    pub is_private: bool,
}

impl From<GuestAddr> for Futex {
    fn from(address: GuestAddr) -> Self {
        Self { address, is_private: false }
    }
}

#[derive(Clone, Copy, Persist)]
pub struct FutexWait {
    pub futex: Futex,
    pub expected: u32,
    /// Only a wake with one of these bits ends the wait.
    pub bits: u32,
    pub deadline: Option<Instant>,
}

/// The bits that every waiter has one of.
pub const ANY_BITS: u32 = raw::FUTEX_BITSET_MATCH_ANY;

impl CurrentTask {
    fn key(&self, Futex { address, is_private }: Futex) -> Result<Key> {
        if address.0 % 4 != 0 {
            return Err(Errno::EINVAL);
        }
        let memory = self.memory();
        let space = Arc::as_ptr(&memory).addr();
        if is_private {
            return (address < USER_END)
                .then_some(Key::Private(space, address))
                .ok_or(Errno::EFAULT);
        }
        let accessible = memory.mapping_at(address).filter(|(_, it)| !it.prot.is_empty());
        let (_, mapping) = accessible.ok_or(Errno::EFAULT)?;
        let offset = mapping.offset_at(address);
        Ok(match &mapping.object {
            Object::SharedMemory(shared) => Key::Memory(shared.id, offset),
            Object::Segment(segment) => Key::Memory(segment.memory_id(), offset),
            // Until a private mapping can be written, its pages are the file's own.
            Object::File(file) if mapping.is_shared() || !mapping.prot.contains(Prot::WRITE) => {
                // The file may end before this page.
                self.read::<u32>(address.into())?;
                Key::File(
                    SharedFile::of(self, file.inode()).map_or(file.id(), |it| it.id()),
                    offset,
                )
            }
            _ if !mapping.prot.contains(Prot::WRITE) => return Err(Errno::EFAULT),
            _ => Key::Unshared(space, address),
        })
    }

    pub fn futex_wait(&self, wait: FutexWait) -> Result<()> {
        let FutexWait { futex, expected, bits, deadline } = wait;
        let sleep = || self.await_any(&[(futex, expected)], Purpose::Wake(bits), deadline);
        match if futex.is_private { self.time_wait(sleep) } else { sleep() } {
            Err(Errno::ERESTARTSYS) if deadline.is_some() => {
                Err(self.restart_with(Restart::Futex(wait)))
            }
            outcome => outcome.map(drop),
        }
    }

    /// Waits on several words, each with the value that it should have. Says which was woken.
    pub fn futex_wait_any(&self, words: &[(Futex, u32)], until: Option<Instant>) -> Result<usize> {
        self.await_any(words, Purpose::Wake(ANY_BITS), until)
    }

    fn await_any(
        &self,
        words: &[(Futex, u32)],
        purpose: Purpose,
        deadline: Option<Instant>,
    ) -> Result<usize> {
        let futexes = &self.kernel().futexes;
        let CallProgress { is_resumed, requeued, .. } = self.progress();
        // A wait that a freeze has unwound goes on as it was, unless it may have missed its wake.
        let goes_on = is_resumed && !futexes.has_missed_wake.load(Ordering::SeqCst);
        if requeued.is_some() && !goes_on {
            return Ok(0);
        }
        let waiter =
            |&(futex, _): &_| Ok(Waiter::new(self.key(requeued.unwrap_or(futex))?, purpose, self));
        let waiters = words.iter().map(waiter).collect::<Result<Vec<_>>>()?;
        let check_words = || {
            words.iter().filter(|_| !goes_on).try_for_each(|&(futex, expected)| {
                let word = self.read::<u32>(futex.address.into())?;
                (word == expected).then_some(()).ok_or(Errno::EAGAIN)
            })
        };
        check_words()?;
        waiters.iter().for_each(|waiter| futexes.add(waiter));
        if let Err(errno) = check_words() {
            // A wake that this thread took goes to the next waiter. With none, the thread keeps
            // it, since the waker has counted it.
            let mut outcome = Err(errno);
            for (index, waiter) in waiters.iter().enumerate() {
                match (futexes.leave(waiter), purpose) {
                    (Some((key, bits)), Purpose::Wake(_)) if self.wake(key, bits, 1) == 0 => {
                        outcome = Ok(index);
                    }
                    (Some((key, _)), Purpose::Lock(to)) => _ = futexes.send_on(key, to, 1),
                    _ => {}
                }
            }
            return outcome;
        }
        let attempt = || waiters.iter().position(|it| it.is_woken()).ok_or(Errno::EAGAIN);
        let outcome = self.block_on(deadline, |_| (), attempt);
        let was_woken = |waiter: &Arc<Waiter>| waiter.is_woken() || futexes.leave(waiter).is_some();
        let woken = waiters.iter().enumerate().filter(|(_, waiter)| was_woken(waiter));
        let outcome = woken.fold(outcome, |_, (index, _)| Ok(index));
        match waiters.iter().position(|it| it.moved_to().is_some()) {
            Some(moved) if outcome.is_err() && self.has_unwound() => {
                // If the new futex has no name here, the wait ends. Any wait may, for no reason.
                let is_ours = |&(futex, key): &_| waiters.len() == 1 && self.key(futex) == Ok(key);
                let Some((futex, _)) = waiters[moved].moved_to().filter(is_ours) else {
                    return Ok(moved);
                };
                self.change_progress(|it| it.requeued = Some(futex));
                outcome
            }
            _ => outcome,
        }
    }

    /// Wakes up to `count` of the waiters that have one of `bits`, and says how many there were.
    pub fn futex_wake(&self, futex: Futex, bits: u32, count: usize) -> Result<usize> {
        let woken = if futex.is_private { self.woken_by_stub().min(count) } else { 0 };
        Ok(woken + self.wake(self.key(futex)?, bits, count - woken))
    }

    fn wake(&self, key: Key, bits: u32, count: usize) -> usize {
        if self.kernel().freezer.has_unwound_calls() {
            self.kernel().futexes.has_missed_wake.store(true, Ordering::SeqCst);
        }
        let woken = self.kernel().futexes.wake(key, bits, count);
        woken + self.wake_on_host(key, bits, count - woken)
    }

    /// Wakes `counts.0` waiters and moves `counts.1` more, if the word is as `expected`.
    pub fn futex_requeue(
        &self,
        from: Futex,
        to: Futex,
        counts: (usize, usize),
        expected: Option<u32>,
    ) -> Result<usize> {
        let (source, target, futexes) = (self.key(from)?, self.key(to)?, &self.kernel().futexes);
        self.recall_waiters(source);
        match expected {
            Some(expected) if self.read::<u32>(from.address.into())? != expected => {
                Err(Errno::EAGAIN)
            }
            _ => Ok(futexes.wake(source, ANY_BITS, counts.0)
                + futexes.requeue(source, (to, target), counts.1)),
        }
    }

    /// `FUTEX_WAKE_OP`: changes the second word as `code` says, wakes the first, and wakes the
    /// second if what it held passes the test in `code`.
    pub fn futex_wake_op(
        &self,
        first: Futex,
        second: Futex,
        counts: (usize, usize),
        code: u32,
    ) -> Result<usize> {
        let keys = (self.key(first)?, self.key(second)?);
        let (operand, bound) = ((code << 8) as i32 >> 20, (code << 20) as i32 >> 20);
        let is_shift = code >> 28 & raw::FUTEX_OP_OPARG_SHIFT != 0;
        let operand = if is_shift { 1 << (operand & 31) } else { operand as u32 };
        let change: fn(u32, u32) -> u32 = match code >> 28 & 7 {
            raw::FUTEX_OP_SET => |_, operand| operand,
            raw::FUTEX_OP_ADD => u32::wrapping_add,
            raw::FUTEX_OP_OR => |old, operand| old | operand,
            raw::FUTEX_OP_ANDN => |old, operand| old & !operand,
            raw::FUTEX_OP_XOR => |old, operand| old ^ operand,
            _ => return Err(Errno::ENOSYS),
        };
        let old = self.update_word(second.address, |old| Some(change(old, operand)))? as i32;
        let passes = match code >> 24 & 15 {
            raw::FUTEX_OP_CMP_EQ => old == bound,
            raw::FUTEX_OP_CMP_NE => old != bound,
            raw::FUTEX_OP_CMP_LT => old < bound,
            raw::FUTEX_OP_CMP_LE => old <= bound,
            raw::FUTEX_OP_CMP_GT => old > bound,
            raw::FUTEX_OP_CMP_GE => old >= bound,
            _ => return Err(Errno::ENOSYS),
        };
        let woken = self.wake(keys.0, ANY_BITS, counts.0);
        Ok(woken + if passes { self.wake(keys.1, ANY_BITS, counts.1) } else { 0 })
    }

    /// Atomically replaces a word by what `change` makes of it, if anything. Gives what it was.
    fn update_word(&self, address: GuestAddr, change: impl Fn(u32) -> Option<u32>) -> Result<u32> {
        /// Other threads, or a lying stub, could keep the loop going for ever.
        const MOST_TRIES: usize = 1 << 12;
        let mut old: u32 = self.read(address.into())?;
        for _ in 0..MOST_TRIES {
            let Some(new) = change(old) else { return Ok(old) };
            let found =
                self.context()?.compare_exchange(address, Width::Bits32, old.into(), new.into())?;
            if found as u32 == old {
                return Ok(old);
            }
            old = found as u32;
        }
        Err(Errno::ERESTARTNOINTR)
    }
}
