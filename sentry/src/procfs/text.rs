//! What files are rendered into.

use std::fmt;
use std::io::Write;

/// The contents of a file. `write!` and `writeln!` work on it, and cannot fail.
#[derive(Default)]
pub struct Text(Vec<u8>);

impl Text {
    /// The guest decides how many mappings it has, and how long their paths are.
    const MAX_LEN: usize = 32 << 20;

    pub fn write_fmt(&mut self, arguments: fmt::Arguments) {
        if !self.is_full() {
            let _ = self.0.write_fmt(arguments);
        }
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.0
    }

    pub fn push(&mut self, bytes: &[u8]) {
        if !self.is_full() {
            self.0.extend_from_slice(bytes);
        }
    }

    pub fn push_line(&mut self, bytes: &[u8]) {
        self.push(bytes);
        self.push(b"\n");
    }

    /// Writes the bytes in `special` in octal, as Linux does with those that would break a line up.
    pub fn push_escaped(&mut self, bytes: &[u8], special: &[u8]) {
        for byte in bytes {
            match special.contains(byte) {
                true => write!(self, "\\{byte:03o}"),
                false => self.push(&[*byte]),
            }
        }
    }

    /// Writes ascending numbers as a line such as `0-3,7`.
    pub fn push_ranges(&mut self, numbers: impl Iterator<Item = usize>) {
        let numbers: Vec<_> = numbers.collect();
        let ranges = numbers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            single => single[0].to_string(),
        });
        writeln!(self, "{}", ranges.collect::<Vec<_>>().join(","));
    }

    /// Writes numbers below `count` as a line of bits, such as `1,0000000f`.
    pub fn push_mask(&mut self, numbers: impl Iterator<Item = usize>, count: usize) {
        let mut digits = vec![0_u8; count.div_ceil(4)];
        numbers.for_each(|number| digits[number / 4] |= 1 << (number % 4));
        for (index, digit) in digits.iter().enumerate().rev() {
            write!(self, "{digit:x}{}", if index > 0 && index % 8 == 0 { "," } else { "" });
        }
        writeln!(self);
    }

    /// Whatever is written from now on is lost.
    pub fn is_full(&self) -> bool {
        self.0.len() >= Self::MAX_LEN
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

#[test]
fn ranges_and_escapes_are_spelled_as_by_linux() {
    let mut text = Text::default();
    text.push_ranges([0, 1, 2, 5, 7, 8].into_iter());
    text.push_escaped(b"a b\\", b" \\");
    assert_eq!(text.as_bytes(), b"0-2,5,7-8\na\\040b\\134");
}
