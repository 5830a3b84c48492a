//! Remembers the host files that the guest has removed from places.
//!
//! Editors and `git checkout` save a file by removing it and creating it again. If the new file is
//! held back, the host must not be left without one, so the host's version is restored first.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use rustix::io::Result;

use super::reconcile::{Version, copy_as, read};
use crate::server::Server;
use crate::server::resolve::Located;

const MAX_BYTES: usize = 16 << 20;

#[derive(Default)]
pub struct Removed {
    /// Each version, and whether it still has to be restored.
    versions: HashMap<PathBuf, (Version, bool)>,
    bytes: usize,
}

impl Removed {
    pub fn has(&self, path: &Path) -> bool {
        self.versions.contains_key(path)
    }

    pub fn get(&self, path: &Path) -> Option<&Version> {
        self.versions.get(path).map(|(version, _)| version)
    }

    /// Restores the removed file at `path`, which is in `directory`, unless that name exists again.
    pub fn restore(&mut self, directory: &Located, path: &Path) -> Result<()> {
        let name = path.file_name().unwrap_or_default().as_bytes();
        match self.versions.get_mut(path) {
            Some((Version { stat, contents }, is_due @ true))
                if directory.stat_entry(name).is_err() =>
            {
                copy_as(directory, name, &contents[..], stat).map(|()| *is_due = false)
            }
            _ => Ok(()),
        }
    }
}

impl Server {
    /// Saves the host's version of a file that is about to be removed or renamed.
    pub(in crate::server) fn remember(&mut self, directory: &Located, name: &[u8]) {
        let Some((path, _)) = self.place_of(directory, name, FileType::RegularFile) else { return };
        self.holds.tell_of_outdated(directory, &path);
        if self.holds.removed.bytes < MAX_BYTES
            && let Some(version) = read(directory, name)
        {
            self.holds.removed.bytes += version.contents.len() + path.as_os_str().len();
            self.holds.removed.versions.insert(path, (version, true));
        }
    }

    /// Must be called before the folder `name` is removed. Unless the folder is part of a place, a new
    /// folder of that name is another project, so the old settings must not be restored into it.
    pub(in crate::server) fn forget_below(&mut self, directory: &Located, name: &[u8]) {
        if !self.holds.removed.versions.is_empty()
            && self.place_of(directory, name, FileType::Directory).is_none()
        {
            let top = directory.real_path().join(OsStr::from_bytes(name));
            let versions = self.holds.removed.versions.iter_mut();
            versions.filter(|it| it.0.starts_with(&top)).for_each(|(_, it)| it.1 = false);
        }
    }
}
