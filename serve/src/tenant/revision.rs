//! How the replicas of a cluster take turns at one tenant's things, and learn of each other's changes.
//!
//! One file is the lock, and holds a random value that each change replaces before it begins. A replica
//! that sees a new value waits for the lock, and reads all again. So it misses no change, not even one
//! whose replica was killed halfway.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use ravelin_spec::failure::{Attempt, Result};

use crate::secret::random_hex;
use crate::store::lock_file;
use crate::sync::lock;

pub struct Revision {
    path: PathBuf,
    /// The value as of which this replica knows the tenant's things.
    seen: Mutex<Option<Vec<u8>>>,
}

impl Revision {
    pub fn new(path: PathBuf) -> Self {
        Self { path, seen: Mutex::default() }
    }

    pub fn is_current(&self) -> bool {
        fs::read(&self.path).is_ok_and(|now| Some(now) == *lock(&self.seen))
    }

    /// Waits for the lock, which is held until the result is dropped. Calls `reload` if another replica
    /// has made a change.
    pub fn take_turn(&self, reload: impl FnOnce() -> Result<()>) -> Result<File> {
        let (mut file, mut now) = (lock_file(&self.path)?, Vec::new());
        file.read_to_end(&mut now).to(action(&self.path))?;
        if lock(&self.seen).as_ref() != Some(&now) {
            reload()?;
            *lock(&self.seen) = Some(now);
        }
        Ok(file)
    }

    /// `turn` is what [`Self::take_turn`] has returned.
    pub fn announce_change(&self, turn: &File) -> Result<()> {
        let new = random_hex(16).into_bytes();
        turn.write_all_at(&new, 0).to(action(&self.path))?;
        *lock(&self.seen) = Some(new);
        Ok(())
    }
}

fn action(path: &Path) -> String {
    format!("use {}", path.display())
}
