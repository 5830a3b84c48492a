//! What the server has read from files that their owner may replace while it runs.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Mutex;

use ravelin_spec::failure::Result;
use ravelin_spec::warn;

use crate::sync::lock;

/// Differs once a file has been changed or replaced.
pub type Stamp = (u64, u64, i64, i64);

pub fn stamp(about: &Metadata) -> Stamp {
    (about.ino(), about.size(), about.ctime(), about.ctime_nsec())
}

pub struct Watched<T> {
    paths: Vec<PathBuf>,
    read: Box<dyn Fn() -> Result<T> + Send + Sync>,
    last: Mutex<(Vec<Option<Stamp>>, T)>,
}

impl<T: Clone> Watched<T> {
    pub fn new(
        paths: Vec<PathBuf>,
        read: impl Fn() -> Result<T> + Send + Sync + 'static,
    ) -> Result<Self> {
        let last = Mutex::new((stamps(&paths), read()?));
        Ok(Self { paths, read: Box::new(read), last })
    }

    /// What the files have now, or what they last had that could be used.
    pub fn current(&self) -> T {
        let mut last = lock(&self.last);
        let now = stamps(&self.paths);
        if last.0 != now {
            last.0 = now;
            match (self.read)() {
                Ok(new) => last.1 = new,
                Err(it) => warn(&format!("{}; the server keeps what it read before", it.message)),
            }
        }
        last.1.clone()
    }
}

fn stamps(paths: &[PathBuf]) -> Vec<Option<Stamp>> {
    paths.iter().map(|it| fs::metadata(it).ok().as_ref().map(stamp)).collect()
}
