//! The Sentry's conversation with one thread of a stub: collecting orders, and taking turns.

use std::mem::offset_of;
use std::sync::Arc;

use ravelin_abi::{Errno, GuestAddr, GuestRange, Result};

use super::Shared;
use super::mailbox::Slot;
use super::pace::{Pace, Patience, Timing};
use super::protocol::{DATA, Header, MAX_ORDERS, ORDERS, Order, Report, SMALL_COPY, STACK, turn};
use super::warden::{Permit, Thread};
use crate::stub::{HostCall, lock};
use crate::{HostPid, arch};

/// A stub is killed if it keeps the Sentry waiting for this many ticks. Counting ticks, and not
/// time, spares one that was only frozen along with the Sentry.
pub const DEADLINE_TICKS: u32 = 60;

pub struct Channel {
    pub shared: Arc<Shared>,
    pub thread: Arc<Thread>,
    /// How many orders wait in the slot, and where their data ends.
    orders: usize,
    data_end: usize,
    /// The guest memory of which the stub has brought a copy with its syscall. It serves only the
    /// first read, and only if nothing comes before that.
    cargo: GuestRange,
    has_permits: bool,
    pace: Pace,
}

impl Channel {
    /// The most bytes that one order can copy.
    pub const CAPACITY: usize = STACK - DATA - Self::DATA_ALIGN;
    const DATA_ALIGN: usize = 64;

    pub fn new(shared: Arc<Shared>, thread: Arc<Thread>) -> Self {
        let (orders, cargo, has_permits) = Default::default();
        Self { shared, thread, orders, data_end: DATA, cargo, has_permits, pace: Pace::new() }
    }

    pub fn slot(&self) -> &Slot {
        &self.thread.slot
    }

    /// Comes after the report of a stop. A stub that lies here lies only about its own memory.
    pub fn note_cargo(&mut self) {
        let word = self.result();
        self.cargo = GuestRange::at(GuestAddr(word >> 16), (word & 0xffff).min(SMALL_COPY as u64));
    }

    /// Fills `buffer` from the cargo, if that has those bytes.
    pub fn take_cargo(&mut self, from: GuestAddr, buffer: &mut [u8]) -> bool {
        let cargo = std::mem::take(&mut self.cargo);
        let has_them = cargo.start == from && buffer.len() as u64 <= cargo.len();
        if has_them {
            self.slot().read(DATA, buffer);
        }
        has_them
    }

    pub fn drop_cargo(&mut self) {
        self.cargo = GuestRange::default();
    }

    /// Makes room for one more order, and gives the offset of `len` bytes for its data.
    pub fn reserve(&mut self, len: usize) -> Result<usize> {
        self.reserve_for(1, len)
    }

    pub fn reserve_for(&mut self, orders: usize, len: usize) -> Result<usize> {
        self.drop_cargo();
        // The last place is for the order that ends the list.
        if self.orders + orders >= MAX_ORDERS || self.data_end + len > STACK {
            self.flush()?;
        }
        let offset = self.data_end;
        self.data_end = (offset + len).next_multiple_of(Self::DATA_ALIGN);
        Ok(offset)
    }

    /// Adds an order, for which room has been reserved.
    pub fn push(&mut self, order: Order) {
        self.slot().update(ORDERS + self.orders * size_of::<Order>(), order);
        self.orders += 1;
    }

    pub fn push_with_permit(&mut self, order: Order, permit: Permit) {
        lock(&self.thread.permits).push(permit);
        self.has_permits = true;
        self.push(order);
    }

    /// Adds an order to copy `bytes` into guest memory.
    pub fn push_write(&mut self, to: GuestAddr, bytes: &[u8]) -> Result<()> {
        let offset = self.reserve(bytes.len())?;
        self.slot().write(offset, bytes);
        self.push(Order::copy(to, self.slot().address(offset), bytes.len()));
        Ok(())
    }

    /// Has the stub make the call that `fills` an address, and copies what it put there.
    pub fn ask(
        &mut self,
        answer: &mut [u8],
        fills: impl FnOnce(GuestAddr) -> HostCall,
    ) -> Result<()> {
        let offset = self.reserve(answer.len())?;
        let call = fills(self.slot().address(offset));
        self.push_with_permit(Order::call(call), Permit::new(call, None));
        self.flush().map(|()| self.slot().read(offset, answer))
    }

    /// Has the stub carry out the orders that wait.
    pub fn flush(&mut self) -> Result<()> {
        self.drop_cargo();
        if self.orders == 0 { Ok(()) } else { self.finish(Order::DONE, Report::DONE) }
    }

    /// Ends the list with `last`, which the stub must answer with `expected`.
    pub fn finish(&mut self, last: Order, expected: Report) -> Result<()> {
        match self.exchange(last, || true)? {
            report if report == expected => Ok(()),
            _ => Err(self.misbehaved()),
        }
    }

    /// Ends the list with `last` and waits for the report. The deadline runs while `is_due`.
    pub fn exchange(&mut self, last: Order, is_due: impl Fn() -> bool) -> Result<Report> {
        self.drop_cargo();
        self.push(last);
        (self.orders, self.data_end) = (0, DATA);
        let (patience, given_at) = (self.patience(), arch::rough_cycles());
        self.slot().advise(patience);
        self.slot().give_turn(turn::STUB);
        let report = self.await_report(patience, is_due);
        let [woke_at, reported_at] = [offset_of!(Header, woke_at), offset_of!(Header, reported_at)]
            .map(|it| self.slot().get(it));
        self.pace.note_turn(&self.shared.processors, Timing { given_at, woke_at, reported_at });
        if std::mem::take(&mut self.has_permits) {
            lock(&self.thread.permits).clear();
        }
        report
    }

    /// Orders the thread to exit, and does not wait for that. Orders that wait are dropped.
    pub fn dismiss(&mut self) {
        self.shared.warden.forget(&self.thread);
        self.orders = 0;
        self.push(Order::call_unaided(HostCall::EXIT));
        self.slot().give_turn(turn::STUB);
    }

    pub fn await_report(&self, patience: Patience, is_due: impl Fn() -> bool) -> Result<Report> {
        let (slot, mut ticks) = (self.slot(), 0);
        if !slot.poll(patience) {
            slot.sleep(|| {
                ticks += u32::from(is_due());
                if ticks == DEADLINE_TICKS {
                    self.condemn("its stub does not answer".into());
                }
            });
            slot.advise(patience);
        } else if patience.is_quick() {
            slot.claim_usual_lines();
        }
        if slot.mailbox().is_closed() {
            return Err(Errno::ESRCH);
        }
        match self.slot().get(offset_of!(Header, report)) {
            Report::FAILED => Err(Errno::check(self.result()).err().unwrap_or(Errno::EIO)),
            report => Ok(report),
        }
    }

    pub fn result(&self) -> u64 {
        self.slot().get(offset_of!(Header, result))
    }

    pub fn patience(&self) -> Patience {
        self.pace.patience(&self.shared.processors, self.stub_cpu())
    }

    /// As [`Pace::settle`], for the thread that serves this stub's `id`.
    pub fn settle(&mut self, id: HostPid) {
        let cpu = self.stub_cpu();
        if let Some(new) = self.pace.settle(&self.shared.processors, id, cpu) {
            self.slot().put(offset_of!(Header, cpu), new as u16);
        }
    }

    fn stub_cpu(&self) -> usize {
        self.slot().get::<u16>(offset_of!(Header, cpu)).into()
    }

    /// Waits a moment for something other than the stub.
    pub fn linger(&self, is_over: impl Fn() -> bool) {
        self.pace.lingering(&self.shared.processors).wait(self.slot(), is_over);
    }

    pub fn has_orders(&self) -> bool {
        self.orders > 0
    }

    /// Counts this thread among those that want a processor, or not.
    pub fn set_busy(&mut self, busy: bool) {
        if self.pace.set_busy(&self.shared.processors, busy) && !busy {
            self.slot().advise(Patience::NONE);
        }
    }

    /// Kills a stub whose report makes no sense.
    pub fn misbehaved(&self) -> Errno {
        self.condemn("its stub broke the protocol".into())
    }

    pub fn condemn(&self, diagnosis: String) -> Errno {
        self.thread.stub.process.condemn(diagnosis);
        self.slot().mailbox().close();
        Errno::ESRCH
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.set_busy(false);
    }
}
