//! Shows a machine its guest's memory, and nothing else of the monitor's.
//!
//! A guest address leads, through the page tables and a KVM memory slot, to the same address in the
//! monitor. Slots cost the host memory by their length, so each covers one *window* of addresses,
//! from the first fault in it on. Page tables are filled by faults too, a block at a time.
//!
//! **No vCPU is ever told to flush its TLB.** An entry loses a right only just before the monitor
//! takes that right from the page itself. The host then drops its own translations of the page, and
//! with them those of every vCPU, before the call returns.

use std::collections::HashMap;
use std::sync::Arc;

use rangemap::RangeMap;
use ravelin_abi::memory::Prot;
use ravelin_abi::signal::Signal;
use ravelin_abi::{GuestAddr, GuestRange, PAGE_SIZE, Result, raw};
use ravelin_platform::monitor::{CLOCK, HostCall, Mapping, Monitor, SHOWN, fd};
use ravelin_platform::{Change, GUEST_RANGE, HostFile, VDSO};

use crate::arch::{Access, Shim, Tables, shim};
use crate::request::Vm;

pub const WINDOW: u64 = 32 << 20;
pub const MOST_WINDOWS: u32 = 8192;
/// The first slots hold the shim and the page tables, in pieces of this length.
const PIECE: u64 = 2 << 20;
/// Enough for the tables of [`MOST_WINDOWS`].
pub const PIECES: u32 = 512;

/// The physical address of the first piece: above those at which KVM expects devices.
pub const FIRST_PIECE: u64 = 1 << 32;
pub const FIRST_WINDOW: u64 = FIRST_PIECE + PIECES as u64 * PIECE;

const fn physical(slot: u32) -> u64 {
    match slot.checked_sub(PIECES) {
        None => FIRST_PIECE + slot as u64 * PIECE,
        Some(window) => FIRST_WINDOW + window as u64 * WINDOW,
    }
}

/// What the guest may do at each address that is mapped.
#[derive(Clone)]
pub struct Rights(RangeMap<u64, Prot>);

impl Default for Rights {
    fn default() -> Self {
        let mut rights = Self(RangeMap::new());
        rights.set(VDSO, Some(Prot::READ_EXEC));
        rights.set(GuestRange::at(CLOCK, PAGE_SIZE), Some(Prot::READ));
        rights
    }
}

impl Rights {
    fn at(&self, address: GuestAddr) -> Option<Prot> {
        self.0.get(&address.0).copied()
    }

    fn within(&self, range: GuestRange) -> impl Iterator<Item = (GuestRange, Prot)> {
        self.0.overlapping(range.start.0..range.end.0).map(move |(part, &prot)| {
            (GuestRange::new(GuestAddr(part.start), GuestAddr(part.end)).intersect(range), prot)
        })
    }

    fn set(&mut self, range: GuestRange, prot: Option<Prot>) {
        match prot {
            _ if range.is_empty() => {}
            Some(prot) => self.0.insert(range.start.0..range.end.0, prot),
            None => self.0.remove(range.start.0..range.end.0),
        }
    }

    /// What `change` would make of them, in order.
    fn effects(&self, change: &Change) -> Vec<(GuestRange, Option<Prot>)> {
        match *change {
            Change::Map { range, prot, .. } | Change::Protect(range, prot) => {
                vec![(range, Some(prot))]
            }
            Change::Unmap(range) => vec![(range, None)],
            Change::Move { from, to } => vec![(from, None), (to, self.at(from.start))],
            Change::Transfer { from, to } => vec![(to, self.at(from.start))],
            Change::Discard(_)
            | Change::Punch(_)
            | Change::Rebase(..)
            | Change::Populate { .. }
            | Change::Guard(..) => Vec::new(),
        }
    }
}

pub struct Memory {
    pub vm: Vm,
    pub shim: Shim,
    pub rights: Rights,
    /// Holds the shim and the page tables.
    file: Arc<HostFile>,
    tables: Tables,
    /// The slot of each window that has one, by the window's start.
    slots: HashMap<GuestAddr, u32>,
    most_windows: u32,
    /// How many threads are in [`Self::begin_search`].
    searches: usize,
    /// For [`Self::await_faults`].
    is_flipped: bool,
}

impl Memory {
    /// Makes a machine in a monitor that has none, and whose guest has `rights`.
    pub fn new(monitor: &mut Monitor, rights: Rights, most_windows: u32) -> Result<Self> {
        let len = u64::from(PIECES) * PIECE;
        let file = Arc::new(HostFile::memory("ravelin-machine", len)?);
        let (prot, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
        let args = [shim::START.0, len, prot as u64, flags as u64, fd::FILE];
        monitor.call(HostCall::new(libc::SYS_mmap, args), Some(&file))?;

        let vm = Vm::create(monitor)?;
        let first = add_piece(monitor, vm, &file, 0)?;
        let (shim, tables) = (Shim::install(first.clone()), Tables::new(first, FIRST_PIECE));
        Ok(Self {
            vm,
            shim,
            rights,
            file,
            tables,
            slots: HashMap::new(),
            most_windows,
            searches: 0,
            is_flipped: false,
        })
    }

    pub fn change(&mut self, monitor: &mut Monitor, mut change: Change) -> Result<()> {
        let mut effects = self.rights.effects(&change);
        // The monitor refuses these, and the shim's entries must not suffer before it does.
        effects.retain(|&(range, _)| range.start < range.end && GUEST_RANGE.covers(range));
        // KVM must be able to read a page to run it.
        if let Change::Map { prot, .. } | Change::Protect(_, prot) = &mut change
            && prot.contains(Prot::EXEC)
        {
            *prot |= Prot::READ;
        }
        effects.iter().for_each(|&(range, _)| self.tables.hide(range));
        let ends_code = effects.iter().any(|&(range, prot)| {
            prot.is_some_and(|it| !it.contains(Prot::EXEC))
                && self.rights.within(range).any(|(_, old)| old.contains(Prot::EXEC))
        });
        let settled = if ends_code { self.await_faults(monitor) } else { Ok(()) };
        let changed = settled.and_then(|()| monitor.stub().change(&[change]));
        if changed.is_ok() {
            effects.iter().for_each(|&(range, prot)| self.rights.set(range, prot));
        }
        effects.iter().for_each(|&(range, _)| self.fill(range));
        changed
    }

    /// A host that shadows page tables may have read an entry before it was cleared, and act on that
    /// after the flush. It checks reads and writes against the monitor's page as well, but not
    /// fetches. So before code becomes data, such faults must be over.
    fn await_faults(&mut self, monitor: &mut Monitor) -> Result<()> {
        const UNUSED: u32 = PIECES - 1;
        let page = shim::START + u64::from(UNUSED) * PIECE;
        self.vm.flip_slot(monitor, UNUSED, physical(UNUSED), page, self.is_flipped)?;
        self.is_flipped ^= true;
        Ok(())
    }

    /// Lets `access` succeed when it is tried again, or gives the signal and code that it has earned.
    pub fn mend(&mut self, monitor: &mut Monitor, access: Access) -> Result<Option<(Signal, i32)>> {
        let Access { address, needs } = access;
        match self.rights.at(address) {
            None => return Ok(Some((Signal::SIGSEGV, raw::SEGV_MAPERR as i32))),
            Some(prot) if !prot.intersects(needs) => {
                return Ok(Some((Signal::SIGSEGV, raw::SEGV_ACCERR as i32)));
            }
            Some(_) => {}
        }
        if self.searches > 0
            && let Some(refusal) = monitor.touch(address, needs == Prot::WRITE)?
        {
            return Ok(Some(refusal));
        }
        self.open_window(monitor, address)?;
        if self.tables.room() < Tables::ROOM_FOR_BLOCK {
            let slot = self.tables.pieces() as u32;
            self.tables.add_piece(add_piece(monitor, self.vm, &self.file, slot)?);
        }
        self.tables.extend_to(address);
        let len = if self.searches > 0 { PAGE_SIZE } else { Tables::BLOCK };
        self.fill(GuestRange::at(address.align_down(len), len));
        Ok(None)
    }

    /// Looks for a page that the guest has a right to and the host will not give it: one beyond the
    /// end of a file, for instance. KVM says that there is one, but not which. So every page is made
    /// to fault again, and until [`Self::end_search`] each is tried before it is shown.
    pub fn begin_search(&mut self) {
        self.searches += 1;
        self.tables.hide(GUEST_RANGE);
    }

    pub fn end_search(&mut self) {
        self.searches -= 1;
    }

    /// Shows what the guest has a right to in `range`, where there are tables for it.
    fn fill(&self, range: GuestRange) {
        for block in self.tables.blocks(range) {
            let window = window(block.start);
            // The monitor has died while its windows were being closed.
            let Some(&slot) = self.slots.get(&window.start) else { return };
            for (part, prot) in self.rights.within(block) {
                let start = physical(slot) + (part.start - window.start);
                self.tables.show(part, start, prot);
            }
        }
    }

    fn open_window(&mut self, monitor: &mut Monitor, address: GuestAddr) -> Result<()> {
        let window = window(address);
        if !self.slots.contains_key(&window.start) {
            if self.slots.len() == self.most_windows as usize {
                self.close_windows(monitor)?;
            }
            let slot = PIECES + self.slots.len() as u32;
            self.vm.set_slot(monitor, slot, physical(slot), window)?;
            self.slots.insert(window.start, slot);
        }
        Ok(())
    }

    /// Starts afresh. Threads that are running meanwhile fault, and wait for that.
    fn close_windows(&mut self, monitor: &mut Monitor) -> Result<()> {
        self.tables.detach();
        for (_, slot) in self.slots.drain() {
            self.vm.set_slot(monitor, slot, physical(slot), GuestRange::default())?;
        }
        self.tables.reclaim();
        Ok(())
    }
}

/// The window of an address that is mapped. That of the vDSO leaves out the monitor's pages nearby.
fn window(address: GuestAddr) -> GuestRange {
    const _: () = assert!(GUEST_RANGE.end.0.is_multiple_of(WINDOW));
    if address < GUEST_RANGE.end {
        GuestRange::at(address.align_down(WINDOW), WINDOW)
    } else {
        SHOWN
    }
}

/// Gives the machine one more piece of `file`, and gives the Sentry's view of it.
fn add_piece(monitor: &mut Monitor, vm: Vm, file: &HostFile, slot: u32) -> Result<Arc<Mapping>> {
    let offset = u64::from(slot) * PIECE;
    let view = Mapping::new(file, offset as usize, PIECE as usize)?;
    vm.set_slot(monitor, slot, physical(slot), GuestRange::at(shim::START + offset, PIECE))?;
    Ok(Arc::new(view))
}
