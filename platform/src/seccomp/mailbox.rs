//! The Sentry's view of a mailbox.
//!
//! The guest can write any byte of a mailbox at any time. So no method returns a reference to
//! anything in it but atomics: each value is copied out once, and only the copy is checked and used.

use std::mem::offset_of;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering, compiler_fence};
use std::time::{Duration, Instant};

use ravelin_abi::{Errno, GuestAddr, Plain, Result};
use ravelin_shortcuts::Lent;
use ravelin_shortcuts::futex::Waiters;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::thread::futex;

use super::placement::SpinBudget;
use super::protocol::{DATA, Header, LENT, MAILBOX_LEN, SLOT_LEN, SLOTS, WAITERS, turn};
use crate::host_file::Mapping;
use crate::stub::layout;
use crate::sync::Mutex;
use crate::{HostFile, arch};

/// The most mailboxes that wait for another stub. Each keeps one slot's memory.
const MOST_RECYCLED: usize = 8;

/// Mailboxes that no stub can reach any more. Making and freeing one costs a tenth of a `fork`.
#[derive(Clone, Default)]
pub struct Recycled(Arc<Mutex<Vec<Memory>>>);

/// A mailbox's file, and the Sentry's mapping of its first slot.
type Memory = (Arc<HostFile>, Arc<Mapping>);

pub struct Mailbox {
    pub file: Arc<HostFile>,
    first_slot: Arc<Mapping>,
    /// Each slot is mapped when it is taken. Mapping the whole mailbox would count against the
    /// Sentry's `RLIMIT_AS`.
    slots: Mutex<Vec<Arc<Mapping>>>,
    closed: AtomicBool,
    /// How many host processes may have the mailbox mapped.
    users: AtomicU32,
    recycled: Recycled,
}

impl Mailbox {
    /// A mailbox full of zeroes, whose one user is the stub that is about to start.
    pub fn new(recycled: &Recycled) -> Result<Arc<Self>> {
        let old = recycled.0.lock().pop();
        let (file, first_slot) = match old {
            Some(old) => old,
            None => {
                let file = HostFile::memory("ravelin-mailbox", MAILBOX_LEN as u64)?;
                let first_slot = Mapping::new(&file, 0, SLOT_LEN)?;
                (Arc::new(file), Arc::new(first_slot))
            }
        };
        let (slots, closed, recycled) = (Mutex::default(), false.into(), recycled.clone());
        Ok(Arc::new(Self { file, first_slot, slots, closed, users: 1.into(), recycled }))
    }

    /// Must precede a fork of the stub, since the child starts with this mailbox mapped.
    pub fn add_user(&self) {
        self.users.fetch_add(1, Ordering::SeqCst);
    }

    /// Call this only on proof: the stub has been reaped, or its child has reported in a mailbox of
    /// its own, which it can map only in place of this one.
    pub fn remove_user(&self) {
        self.users.fetch_sub(1, Ordering::SeqCst);
    }

    pub fn take_slot(self: &Arc<Self>) -> Result<Slot> {
        let mut slots = self.slots.lock();
        let index = slots.len();
        let memory = match index {
            0 => self.first_slot.clone(),
            SLOTS => return Err(Errno::EAGAIN),
            _ => Arc::new(Mapping::new(&self.file, index * SLOT_LEN, SLOT_LEN)?),
        };
        slots.push(memory.clone());
        Ok(self.slot(index, memory))
    }

    pub fn waiters(&self) -> &Waiters {
        // SAFETY: the counts are aligned and within the mapping, and any bytes are valid atomics.
        unsafe { self.first_slot.start().add(WAITERS).cast().as_ref() }
    }

    fn slot(self: &Arc<Self>, index: usize, memory: Arc<Mapping>) -> Slot {
        Slot { mailbox: self.clone(), memory, start: index * SLOT_LEN }
    }

    /// The most threads that the stub has been allowed at once.
    pub fn slot_count(&self) -> usize {
        self.slots.lock().len()
    }

    /// Whether the stub has only ever had one thread.
    pub fn has_one_slot(&self) -> bool {
        self.slot_count() == 1
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::SeqCst)
    }

    /// Marks the stub as dead, and ends every present and future wait for it.
    pub fn close(self: &Arc<Self>) {
        self.closed.store(true, Ordering::SeqCst);
        for (index, memory) in self.slots.lock().iter().enumerate() {
            self.slot(index, memory.clone()).give_turn(turn::SENTRY);
        }
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        if *self.users.get_mut() > 0 || self.recycled.0.lock().len() >= MOST_RECYCLED {
            return;
        }
        // The guest may have written anywhere, and the next stub must find none of it.
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        if fallocate(&*self.file, punch, SLOT_LEN as u64, MAILBOX_LEN as u64).is_ok() {
            // SAFETY: the mapping is as long as a slot, and nothing else uses it now.
            unsafe { self.first_slot.start().write_bytes(0, SLOT_LEN) };
            self.recycled.0.lock().push((self.file.clone(), self.first_slot.clone()));
        }
    }
}

/// One thread's part of a mailbox.
#[derive(Clone)]
pub struct Slot {
    mailbox: Arc<Mailbox>,
    memory: Arc<Mapping>,
    start: usize,
}

impl Slot {
    pub fn mailbox(&self) -> &Arc<Mailbox> {
        &self.mailbox
    }

    /// The address of `offset` in the stub's address space.
    pub fn address(&self, offset: usize) -> GuestAddr {
        layout::MAILBOX + (self.start + offset) as u64
    }

    /// The offset of `len` bytes at an address that the stub gave, if they are in this slot.
    pub fn locate(&self, address: GuestAddr, len: usize) -> Option<usize> {
        let offset = (address - self.address(0)) as usize;
        (offset.checked_add(len)? <= SLOT_LEN).then_some(offset)
    }

    fn pointer(&self, offset: usize, len: usize) -> NonNull<u8> {
        assert!(offset <= SLOT_LEN && len <= SLOT_LEN - offset);
        // SAFETY: the mapping is as long as a slot.
        unsafe { self.memory.start().add(offset) }
    }

    pub fn read(&self, offset: usize, buffer: &mut [u8]) {
        let from = self.pointer(offset, buffer.len());
        // SAFETY: both sides have that many bytes, and no reference points into the mailbox.
        unsafe { ptr::copy_nonoverlapping(from.as_ptr(), buffer.as_mut_ptr(), buffer.len()) };
        // Without the fence, the compiler could read the mailbox again instead of using the copy.
        compiler_fence(Ordering::SeqCst);
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let to = self.pointer(offset, bytes.len());
        // SAFETY: as in `read`.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), to.as_ptr(), bytes.len()) };
    }

    pub fn get<T: Plain>(&self, offset: usize) -> T {
        let mut value = T::new_zeroed();
        self.read(offset, value.as_mut_bytes());
        value
    }

    pub fn put<T: Plain>(&self, offset: usize, value: T) {
        self.write(offset, value.as_bytes());
    }

    /// Clears a 32-bit flag, and returns whether it was set.
    pub fn clear(&self, offset: usize) -> bool {
        let was_set = self.get::<u32>(offset) != 0;
        if was_set {
            self.put(offset, 0_u32);
        }
        was_set
    }

    /// Writes only the words that differ, so that unchanged cache lines stay in the stub's cache.
    pub fn update<T: Plain>(&self, offset: usize, value: T) {
        for (index, &word) in value.as_bytes().as_chunks::<8>().0.iter().enumerate() {
            if self.get::<[u8; 8]>(offset + 8 * index) != word {
                self.put(offset + 8 * index, word);
            }
        }
    }

    fn turn(&self) -> &AtomicU32 {
        // SAFETY: the word is aligned, lives as long as `self`, and is only ever used atomically.
        unsafe { self.pointer(offset_of!(Header, turn), 4).cast().as_ref() }
    }

    pub fn lent(&self) -> &Lent {
        // SAFETY: it is aligned, lives as long as `self`, and any bytes are valid atomics.
        unsafe { self.pointer(LENT, size_of::<Lent>()).cast().as_ref() }
    }

    pub fn stub_is_asleep(&self) -> bool {
        self.turn().load(Ordering::Relaxed) & turn::ASLEEP != 0
    }

    /// Whether the stub has yielded its processor, or is asleep.
    pub fn stub_is_off_cpu(&self) -> bool {
        self.get::<u16>(offset_of!(Header, is_off_cpu)) != 0
    }

    /// Sets how long the stub waits for its turn before it sleeps. A waiting stub sees the change
    /// at once.
    pub fn set_spin_budget(&self, spin_budget: SpinBudget) {
        const _: () = assert!(offset_of!(Header, yields) == offset_of!(Header, spins) + 4);
        self.update(offset_of!(Header, spins), [spin_budget.spins, spin_budget.yields]);
    }

    /// Prefetches the cache lines that most turns read and then write. Fetched one by one, each
    /// line would be a separate wait for the stub's processor.
    pub fn prefetch_usual_lines(&self) {
        let registers = offset_of!(Header, registers)..size_of::<Header>();
        for offset in registers.step_by(arch::CACHE_LINE).chain([DATA]) {
            arch::prefetch_for_write(self.pointer(offset, 1).as_ptr());
        }
    }

    /// Gives the turn to `side`, and wakes that side if it is asleep.
    pub fn give_turn(&self, side: u32) {
        if self.turn().swap(side, Ordering::SeqCst) & turn::ASLEEP != 0 {
            let _ = futex::wake(self.turn(), futex::Flags::empty(), 1);
        }
    }

    /// Waits for the Sentry's turn without sleeping, and returns whether the turn came.
    pub fn poll(&self, spin_budget: SpinBudget) -> bool {
        spin_budget.wait(self, || self.turn().load(Ordering::Acquire) != turn::STUB)
    }

    /// Sleeps until the Sentry's turn, and returns false if that has not come within `timeout`.
    pub fn sleep(&self, timeout: Duration) -> bool {
        const ASLEEP: u32 = turn::STUB | turn::ASLEEP;
        // Any other value means that the guest has overwritten the word. That ends the wait, and
        // the caller validates the report as usual.
        let announce =
            || self.turn().compare_exchange(turn::STUB, ASLEEP, Ordering::SeqCst, Ordering::SeqCst);
        // The stub can cut any futex wait short with a wake-up, so the clock says when time is up.
        let end = Instant::now() + timeout;
        while matches!(announce(), Ok(_) | Err(ASLEEP)) && !self.mailbox.is_closed() {
            let Some(left) = end.checked_duration_since(Instant::now()) else { return false };
            self.futex_wait(ASLEEP, Some(left));
        }
        true
    }

    pub(super) fn futex_wait(&self, value: u32, timeout: Option<Duration>) {
        let timeout = timeout.and_then(|it| futex::Timespec::try_from(it).ok());
        let _ = futex::wait(self.turn(), futex::Flags::empty(), value, timeout.as_ref());
    }
}
