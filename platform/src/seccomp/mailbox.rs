//! The Sentry's view of a mailbox.
//!
//! The guest can write any byte of it at any time. So nothing here lends out a reference to its
//! contents: a value is copied out once, and only then looked at.

use std::mem::offset_of;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering, compiler_fence};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ravelin_abi::time::Timespec;
use ravelin_abi::{Errno, GuestAddr, Plain, Result};

use super::pace::Patience;
use super::protocol::{DATA, Header, MAILBOX_LEN, SLOT_LEN, SLOTS, turn};
use crate::host_file::Mapping;
use crate::stub::{layout, lock};
use crate::{HostFile, arch};

/// How often a sleeping Sentry thread asks whether its stub is overdue.
pub const TICK: Duration = Duration::from_secs(1);

pub struct Mailbox {
    pub file: Arc<HostFile>,
    /// Each is mapped when it is taken: the whole would eat into a limit on our address space.
    slots: Mutex<Vec<Arc<Mapping>>>,
    closed: AtomicBool,
}

impl Mailbox {
    /// The file is for one stub, and is never used again.
    pub fn new() -> Result<Arc<Self>> {
        let file = Arc::new(HostFile::memory("ravelin-mailbox", MAILBOX_LEN as u64)?);
        Ok(Arc::new(Self { file, slots: Mutex::default(), closed: false.into() }))
    }

    pub fn take_slot(self: &Arc<Self>) -> Result<Slot> {
        let mut slots = lock(&self.slots);
        let index = Some(slots.len()).filter(|&index| index < SLOTS).ok_or(Errno::EAGAIN)?;
        let memory = Arc::new(Mapping::new(&self.file, index * SLOT_LEN, SLOT_LEN)?);
        slots.push(memory.clone());
        Ok(self.slot(index, memory))
    }

    fn slot(self: &Arc<Self>, index: usize, memory: Arc<Mapping>) -> Slot {
        Slot { mailbox: self.clone(), memory, start: index * SLOT_LEN }
    }

    /// The most threads that the stub has been allowed at once.
    pub fn slot_count(&self) -> usize {
        lock(&self.slots).len()
    }

    /// Whether the stub has only ever had one thread.
    pub fn has_one_slot(&self) -> bool {
        self.slot_count() == 1
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::SeqCst)
    }

    /// Says that the stub has died, to all who wait for it now or later.
    pub fn close(self: &Arc<Self>) {
        self.closed.store(true, Ordering::SeqCst);
        for (index, memory) in lock(&self.slots).iter().enumerate() {
            self.slot(index, memory.clone()).give_turn(turn::SENTRY);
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

    /// Where the stub sees `offset`.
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
        // Or else the compiler could read the mailbox again in place of the copy.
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

    /// Writes only the words that differ, so that the stub keeps the other cache lines.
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

    pub fn stub_is_asleep(&self) -> bool {
        self.turn().load(Ordering::Relaxed) & turn::ASLEEP != 0
    }

    /// Whether it has yielded, or sleeps.
    pub fn stub_is_away(&self) -> bool {
        self.get::<u16>(offset_of!(Header, is_away)) != 0
    }

    /// Sets how long the stub waits for its turn before it sleeps. It sees a change at once.
    pub fn advise(&self, patience: Patience) {
        const _: () = assert!(offset_of!(Header, yields) == offset_of!(Header, spins) + 4);
        self.update(offset_of!(Header, spins), [patience.spins, patience.yields]);
    }

    /// Fetches at once the cache lines that most turns read and then write. One by one, each would be
    /// a wait for the stub's processor.
    pub fn claim_usual_lines(&self) {
        let registers = offset_of!(Header, registers)..size_of::<Header>();
        for offset in registers.step_by(arch::CACHE_LINE).chain([DATA]) {
            arch::claim_line(self.pointer(offset, 1).as_ptr());
        }
    }

    /// True if that side had to be woken.
    pub fn give_turn(&self, side: u32) -> bool {
        let was_asleep = self.turn().swap(side, Ordering::SeqCst) & turn::ASLEEP != 0;
        if was_asleep {
            let _ = self.futex(libc::FUTEX_WAKE, 1, None);
        }
        was_asleep
    }

    /// Waits for the Sentry's turn without sleeping, and says whether it came.
    pub fn poll(&self, patience: Patience) -> bool {
        patience.wait(self, || self.turn().load(Ordering::Acquire) != turn::STUB)
    }

    /// Sleeps until the Sentry's turn, and calls `tick` once every [`TICK`] until then.
    pub fn sleep(&self, mut tick: impl FnMut()) {
        const ASLEEP: u32 = turn::STUB | turn::ASLEEP;
        // A word that is neither side's turn has been scribbled on, and so has the report.
        let announce =
            || self.turn().compare_exchange(turn::STUB, ASLEEP, Ordering::SeqCst, Ordering::SeqCst);
        // The stub can end any one wait with a wake-up, so ticks go by the clock.
        let mut next_tick = Instant::now() + TICK;
        while matches!(announce(), Ok(_) | Err(ASLEEP)) && !self.mailbox.is_closed() {
            if Instant::now() >= next_tick {
                tick();
                next_tick = Instant::now() + TICK;
            }
            let _ = self.futex(libc::FUTEX_WAIT, ASLEEP, Some(TICK.into()));
        }
    }

    pub(super) fn futex(&self, op: i32, value: u32, timeout: Option<Timespec>) -> Result<()> {
        let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
        // SAFETY: the word and the timeout outlive the call.
        let result = unsafe { libc::syscall(libc::SYS_futex, self.turn(), op, value, timeout) };
        Ok(nix::errno::Errno::result(result).map(drop)?)
    }
}
