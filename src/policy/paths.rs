//! The one spelling of a path.

use std::path::{Component, Path, PathBuf};

/// Takes `.` and `..` out of a path without looking at the host.
pub fn normalize(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut path, component| {
        match component {
            Component::ParentDir => drop(path.pop()),
            other => path.push(other),
        }
        path
    })
}

/// Takes the symlinks out of as much of an absolute path as exists.
pub fn resolve(path: &Path) -> PathBuf {
    let real = path
        .ancestors()
        .find_map(|start| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?)));
    normalize(real.as_deref().unwrap_or(path))
}
