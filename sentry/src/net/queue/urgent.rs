//! Out-of-band data on a Unix stream. Unlike that of TCP, the byte leaves the stream when it is
//! received out of band, and only its place remains.

use super::{Queue, Segment};

impl Queue {
    /// The byte that was urgent until now becomes ordinary data.
    pub fn push_urgent(&mut self, mut segment: Segment) {
        if let Some(index) = self.urgent_index() {
            self.segments[index].is_urgent = false;
        }
        (segment.is_urgent, self.has_had_urgent) = (true, true);
        self.push_message(segment);
    }

    pub fn take_urgent(&mut self, peek: bool) -> Option<u8> {
        let index = self.urgent_index()?;
        let segment = &mut self.segments[index];
        if !peek {
            (segment.start, segment.is_urgent) = (1, false);
            self.len -= 1;
        }
        segment.bytes.first().copied()
    }

    pub fn has_urgent_byte(&self) -> bool {
        self.urgent_index().is_some()
    }

    pub fn is_at_mark(&self) -> bool {
        self.segments.front().is_some_and(Segment::is_special)
            && self.urgent_index().is_none_or(|index| index <= 1)
    }

    fn urgent_index(&self) -> Option<usize> {
        self.has_had_urgent.then(|| self.segments.iter().rposition(|it| it.is_urgent))?
    }
}
