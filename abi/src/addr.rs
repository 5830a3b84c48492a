//! Guest addresses. Arithmetic wraps or is checked, because the guest picks the operands.

use std::fmt;
use std::ops::{Add, Sub};

pub const PAGE_SIZE: u64 = 4096;

layouts! {
    /// An address in a guest's memory.
    #[derive(Default, PartialOrd, Ord, Hash)]
    pub struct GuestAddr(pub u64);
}

impl GuestAddr {
    pub const NULL: Self = Self(0);

    pub const fn is_null(self) -> bool {
        self.0 == 0
    }

    pub const fn is_page_aligned(self) -> bool {
        self.page_offset() == 0
    }

    pub const fn page_offset(self) -> u64 {
        self.0 % PAGE_SIZE
    }

    pub const fn align_down(self, alignment: u64) -> Self {
        Self(self.0 - self.0 % alignment)
    }

    pub const fn page_down(self) -> Self {
        self.align_down(PAGE_SIZE)
    }

    pub fn page_up(self) -> Option<Self> {
        self.0.checked_next_multiple_of(PAGE_SIZE).map(Self)
    }

    pub fn checked_add(self, len: u64) -> Option<Self> {
        self.0.checked_add(len).map(Self)
    }
}

impl Add<u64> for GuestAddr {
    type Output = Self;

    fn add(self, len: u64) -> Self {
        Self(self.0.wrapping_add(len))
    }
}

impl Sub<u64> for GuestAddr {
    type Output = Self;

    fn sub(self, len: u64) -> Self {
        Self(self.0.wrapping_sub(len))
    }
}

impl Sub for GuestAddr {
    type Output = u64;

    fn sub(self, other: Self) -> u64 {
        self.0.wrapping_sub(other.0)
    }
}

impl fmt::Display for GuestAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// The addresses from `start` up to, but not including, `end`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GuestRange {
    pub start: GuestAddr,
    pub end: GuestAddr,
}

impl GuestRange {
    pub const fn new(start: GuestAddr, end: GuestAddr) -> Self {
        Self { start, end }
    }

    /// `len` bytes at `start`, cut short at the end of the address space.
    pub const fn at(start: GuestAddr, len: u64) -> Self {
        Self { start, end: GuestAddr(start.0.saturating_add(len)) }
    }

    /// The whole pages that hold `len` bytes at `start`, unless they wrap around.
    pub fn pages(start: GuestAddr, len: u64) -> Option<Self> {
        Some(Self { start: start.page_down(), end: start.checked_add(len)?.page_up()? })
    }

    pub const fn len(self) -> u64 {
        self.end.0.saturating_sub(self.start.0)
    }

    pub const fn is_empty(self) -> bool {
        self.len() == 0
    }

    pub fn contains(self, addr: GuestAddr) -> bool {
        self.start <= addr && addr < self.end
    }

    pub fn covers(self, other: Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }

    pub fn overlaps(self, other: Self) -> bool {
        !self.intersect(other).is_empty()
    }

    pub fn intersect(self, other: Self) -> Self {
        Self { start: self.start.max(other.start), end: self.end.min(other.end) }
    }
}
