//! What the Sentry tells the launcher of its overlays: frames, each after its length in four bytes.

use std::io::{self, Read, Write};

use ravelin_sentry::fs::kept::{MAX_PATH, Record};
use serde::{Deserialize, Serialize};

/// Two paths, a symlink's target and some numbers.
const MAX_FRAME: usize = 3 * MAX_PATH;

#[derive(Serialize, Deserialize)]
pub enum Frame {
    /// What follows is of the next overlay.
    Overlay,
    Name(Record),
    Linked(Record),
    /// So many bytes of the last file follow.
    Data {
        offset: u64,
        len: u32,
    },
    TooLong,
    End,
    Failed(String),
}

impl Frame {
    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let bytes = postcard::to_stdvec(self).map_err(io::Error::other)?;
        out.write_all(&(bytes.len() as u32).to_le_bytes())?;
        out.write_all(&bytes)
    }

    pub fn read(input: &mut impl Read) -> io::Result<Self> {
        let mut len = [0; 4];
        input.read_exact(&mut len)?;
        let len = Some(u32::from_le_bytes(len) as usize).filter(|&len| len <= MAX_FRAME);
        let mut bytes = vec![0; len.ok_or_else(nonsense)?];
        input.read_exact(&mut bytes)?;
        postcard::from_bytes(&bytes).map_err(|_| nonsense())
    }
}

pub fn nonsense() -> io::Error {
    io::Error::other("the Sentry speaks nonsense")
}
