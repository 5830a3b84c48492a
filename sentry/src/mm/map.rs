//! The mappings of an address space, by address.

use std::ops::Range;

use rangemap::RangeMap;
use ravelin_abi::memory::Prot;
use ravelin_abi::{GuestAddr, GuestRange};
use ravelin_platform::{GUEST_RANGE, VDSO};

use super::{Mapping, Marks, Object};

#[derive(Clone)]
pub struct Map {
    mappings: RangeMap<GuestAddr, Mapping>,
    /// Mappings go below this unless the guest says where. Above is room for the stack to grow.
    pub top: GuestAddr,
    pub heap_end: GuestAddr,
    /// What every new mapping is marked with, after `mlockall`.
    pub future_marks: Marks,
}

impl Map {
    pub fn new() -> Self {
        let (top, heap_end) = (GUEST_RANGE.end, GuestAddr::NULL);
        let mut map =
            Self { mappings: RangeMap::new(), top, heap_end, future_marks: Marks::empty() };
        map.insert(VDSO, Mapping::of(Object::Vdso, Prot::READ_EXEC, Prot::READ_EXEC));
        map
    }

    pub fn count(&self) -> usize {
        self.mappings.len()
    }

    pub fn all(&self) -> impl Iterator<Item = (GuestRange, &Mapping)> {
        self.mappings.iter().map(entry)
    }

    pub fn at(&self, address: GuestAddr) -> Option<(GuestRange, &Mapping)> {
        self.mappings.get_key_value(&address).map(entry)
    }

    /// The parts of mappings that lie in `range`.
    pub fn within(
        &self,
        range: GuestRange,
    ) -> impl DoubleEndedIterator<Item = (GuestRange, &Mapping)> {
        let parts = self.mappings.overlapping(range.start..range.end).map(entry);
        parts
            .map(move |(whole, mapping)| (whole.intersect(range), mapping))
            .filter(|(part, _)| !part.is_empty())
    }

    pub fn pieces(&self, range: GuestRange) -> Vec<(GuestRange, Mapping)> {
        self.within(range).map(|(part, mapping)| (part, mapping.clone())).collect()
    }

    /// The start of `range`, as far as it is mapped without a gap and `accept`s.
    pub fn prefix(&self, range: GuestRange, accept: impl Fn(&Mapping) -> bool) -> GuestRange {
        let mut end = range.start;
        for (part, mapping) in self.within(range) {
            if part.start != end || !accept(mapping) {
                break;
            }
            end = part.end;
        }
        GuestRange::new(range.start, end)
    }

    pub fn is_mapped(&self, range: GuestRange) -> bool {
        self.prefix(range, |_| true).len() == range.len()
    }

    pub fn is_free(&self, range: GuestRange) -> bool {
        GUEST_RANGE.covers(range) && self.within(range).next().is_none()
    }

    /// The highest `len` free bytes in `area`.
    pub fn find_free(&self, area: GuestRange, len: u64) -> Option<GuestRange> {
        let area = area.intersect(GUEST_RANGE);
        let mut end = area.end;
        for (taken, _) in self.within(area).rev() {
            if end - taken.end >= len {
                break;
            }
            end = taken.start;
        }
        (GuestRange::new(area.start, end).len() >= len).then(|| GuestRange::at(end - len, len))
    }

    /// How many bytes are in mappings that `counts`.
    pub fn total(&self, counts: impl Fn(&Mapping) -> bool) -> u64 {
        self.all().filter(|(_, mapping)| counts(mapping)).map(|(range, _)| range.len()).sum()
    }

    pub fn insert(&mut self, range: GuestRange, mapping: Mapping) {
        if !range.is_empty() {
            self.mappings.insert(range.start..range.end, mapping);
        }
    }

    pub fn remove(&mut self, range: GuestRange) {
        if !range.is_empty() {
            self.mappings.remove(range.start..range.end);
        }
    }

    pub fn update(&mut self, range: GuestRange, change: impl Fn(&mut Mapping)) {
        for (part, mut mapping) in self.pieces(range) {
            change(&mut mapping);
            self.insert(part, mapping);
        }
    }
}

fn entry<'a>((range, mapping): (&Range<GuestAddr>, &'a Mapping)) -> (GuestRange, &'a Mapping) {
    (GuestRange::new(range.start, range.end), mapping)
}
