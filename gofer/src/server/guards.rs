//! The hidden and frozen paths of a grant.
//!
//! Each is known by its path, which covers a file that the host makes or replaces later, and by
//! its identity, which covers its other names. The folders above one cannot be renamed, or the
//! next sandbox with the same policy would find it unguarded.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::Mode;

use super::resolve::LOCATE;
use crate::{Grant, Stat};

pub struct Guards {
    hidden: Vec<Guard>,
    frozen: Vec<Guard>,
}

struct Guard {
    path: PathBuf,
    /// The descriptor keeps the inode number from being given to another file.
    file: Option<((u64, u64), OwnedFd)>,
}

impl Guards {
    pub fn new(grant: &Grant) -> Self {
        let guards = |paths: &[PathBuf]| paths.iter().map(|path| Guard::new(path)).collect();
        Self { hidden: guards(&grant.hidden), frozen: guards(&grant.frozen) }
    }

    pub fn hides(&self, path: &Path, stat: Option<&Stat>) -> bool {
        self.hidden.iter().any(|guard| guard.covers(path, stat))
    }

    pub fn freezes(&self, path: &Path, stat: Option<&Stat>) -> bool {
        self.frozen.iter().any(|guard| guard.covers(path, stat))
    }

    /// Whether renaming to or from `path` would move something that is guarded.
    pub fn anchors(&self, path: &Path) -> bool {
        self.hidden.iter().chain(&self.frozen).any(|guard| guard.path.starts_with(path))
    }

    /// Whether an entry of this directory is hidden.
    pub fn hides_within(&self, directory: &Path) -> bool {
        self.hidden.iter().any(|guard| guard.path.parent() == Some(directory))
    }
}

impl Guard {
    fn new(path: &Path) -> Self {
        let file = rustix::fs::open(path, LOCATE, Mode::empty())
            .and_then(|fd| Ok((Stat::from(rustix::fs::fstat(&fd)?).identity(), fd)));
        Self { path: path.into(), file: file.ok() }
    }

    fn covers(&self, path: &Path, stat: Option<&Stat>) -> bool {
        let same_file = |(identity, _): &_| Some(*identity) == stat.map(Stat::identity);
        path.starts_with(&self.path) || self.file.as_ref().is_some_and(same_file)
    }
}
