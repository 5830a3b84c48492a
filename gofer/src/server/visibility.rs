//! Applies a grant's visibility rules outside the gofer, in a process that reads host files at a
//! Sentry's request.

use std::path::Path;

use super::resolve::Place;
use crate::paths::tidy;
use crate::{Grant, Stat};

pub struct Visibility(Place);

impl Visibility {
    pub fn new(grant: &Grant) -> Self {
        Self(Place::root(0, grant, &[]))
    }

    /// Whether the file at this host path is shown, assuming that its parent folders are.
    pub fn shows(&self, path: &Path, stat: &Stat) -> bool {
        self.0.check_shown(&tidy(path), stat).is_ok()
    }

    /// Whether a folder that is shown may also be listed.
    pub fn lists(&self, folder: &Stat) -> bool {
        self.0.allows_reading(folder)
    }
}
