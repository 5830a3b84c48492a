//! Empty host `memfd`s for files that are about to be mapped. A program such as `git` maps thousands
//! of small files, and one request to the gofer can bring several.

use ravelin_abi::{Errno, Result};
use ravelin_gofer::{Client, Scratch};

use crate::sync::Mutex;

/// One more file is fetched for every so many that have been used, so few are ever left over.
const USES_PER_SPARE: usize = 4;

#[derive(Default)]
pub struct SpareFiles(Mutex<State>);

#[derive(Default)]
struct State {
    files: Vec<Scratch>,
    used: usize,
}

impl SpareFiles {
    pub fn take(&self, gofer: &Client) -> Result<Scratch> {
        let mut state = self.0.lock();
        state.used += 1;
        if let Some(file) = state.files.pop() {
            return Ok(file);
        }
        let count = 1 + state.used / USES_PER_SPARE;
        drop(state);
        let mut files = gofer.several_memories(b"tmpfs", count)?;
        let file = files.pop().ok_or(Errno::ENFILE)?;
        // Another thread may have fetched some meanwhile, and one batch is enough to keep.
        self.0.lock().files = files;
        Ok(file)
    }
}
