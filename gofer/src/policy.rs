//! What a sandbox may reach of the host's files.

use std::path::PathBuf;

/// Every path here is absolute and leads through no symlink.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// The Sentry attaches these by index.
    pub grants: Vec<Grant>,
    /// The folder whose disk holds spill files.
    pub spill: Option<PathBuf>,
}

/// A host folder with all that is below it, or a single file.
#[derive(Clone, Debug)]
pub struct Grant {
    pub path: PathBuf,
    pub rights: Rights,
    /// Absent under any name, and impossible to make. They need not exist.
    pub hidden: Vec<PathBuf>,
    /// Read-only even if the grant is writable.
    pub frozen: Vec<PathBuf>,
}

impl Grant {
    pub fn new(path: impl Into<PathBuf>, rights: Rights) -> Self {
        Self { path: path.into(), rights, hidden: Vec::new(), frozen: Vec::new() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rights {
    /// Reading what every user of the host may read. The rest is absent, even for root.
    Public,
    /// Reading what the caller may read.
    Read,
    /// Reading and changing what the caller may.
    Write,
}
