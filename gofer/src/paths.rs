//! Reduces host paths to their canonical form.
//!
//! The gofer calls these functions after it is confined, so they make no host syscall but
//! `readlinkat`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

/// As many as Linux follows.
const MAX_SYMLINKS: usize = 40;

/// Takes `.` and `..` out of a path without looking at the host.
pub fn normalize(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut path, component| {
        match component {
            Component::ParentDir => drop(path.pop()),
            Component::CurDir => {}
            other => path.push(other),
        }
        path
    })
}

/// Takes out repeated and trailing slashes, and `.`, so that paths can be compared as bytes.
pub(crate) fn tidy(path: &Path) -> PathBuf {
    path.components().collect()
}

/// As [`Path::starts_with`], but several times as fast. Both paths must be absolute and [`tidy`].
pub(crate) fn is_within(path: &Path, top: &Path) -> bool {
    let top = top.as_os_str().as_bytes();
    let rest = path.as_os_str().as_bytes().strip_prefix(top);
    rest.is_some_and(|rest| matches!(rest, [] | [b'/', ..]) || top == b"/")
}

/// Resolves an absolute path. Returns each symlink that is followed, and then the final path, which
/// need not exist.
pub fn symlink_chain(path: &Path) -> Vec<PathBuf> {
    let names = |path: &Path| path.iter().rev().map(OsStr::to_owned).collect::<Vec<_>>();
    let (mut way, mut here, mut ahead) = (Vec::new(), PathBuf::new(), names(path));
    while let Some(name) = ahead.pop() {
        let next = normalize(&here.join(name));
        match rustix::fs::readlinkat(rustix::fs::CWD, &next, Vec::new()) {
            Ok(target) if way.len() < MAX_SYMLINKS => {
                ahead.extend(names(OsStr::from_bytes(target.as_bytes()).as_ref()));
                way.push(next);
            }
            _ => here = next,
        }
    }
    way.push(here);
    way
}

#[test]
fn every_symlink_on_the_way_is_found() {
    let scratch = tempfile::tempdir().unwrap();
    let root = scratch.path().canonicalize().unwrap();
    std::fs::create_dir(root.join("real")).unwrap();
    for (link, target) in [("a", "b"), ("b", "real/"), ("real/file", "../absent"), ("o", "o")] {
        std::os::unix::fs::symlink(target, root.join(link)).unwrap();
    }
    let way = ["a", "b", "real/file", "absent"].map(|name| root.join(name));
    assert_eq!(symlink_chain(&root.join("a/file")), way);
    assert!(symlink_chain(&root.join("o")).iter().all(|path| *path == root.join("o")));
}

#[test]
fn tidy_paths_are_compared_by_whole_components() {
    let paths = ["/", "/a", "/a/", "/ab", "/a/b", "//a/./b//", "/b"].map(Path::new);
    for (path, top) in paths.iter().flat_map(|path| paths.map(|top| (path, top))) {
        assert_eq!(is_within(&tidy(path), &tidy(top)), path.starts_with(top), "{path:?} {top:?}");
    }
}
