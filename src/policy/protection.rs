//! Host files that the guest must not change, though they lie where it may write.
//!
//! The gofer sees to it: what is frozen cannot be written, made, removed or replaced under any of its
//! names, and the folders above it cannot be renamed.

use std::fs;
use std::path::{Path, PathBuf};

use ravelin_gofer::Rights;

use super::paths::{normalize, resolve};
use crate::spec::{Mount, Source};

/// As many as Linux follows.
const MAX_SYMLINKS: usize = 40;

/// `path` is absolute, and may be the host's or the sandbox's.
pub fn protect(mounts: &mut Vec<Mount>, path: &Path) {
    let guest = normalize(path);
    let shown: Vec<_> = mounts.iter().filter_map(|mount| mount.on_host(&guest)).collect();
    shown.iter().map(PathBuf::as_path).chain([path]).for_each(|path| freeze(mounts, path));
    // No write reaches the host from there, but it is not to seem to work, nor to be kept.
    let cover = mounts.iter().rfind(|mount| guest.starts_with(&mount.path));
    if cover.is_some_and(|mount| matches!(mount.source, Source::CopyOnWrite(_))) {
        mounts.push(Mount::new(guest, Source::Frozen));
    }
}

/// Sees to it that the absolute host `path` goes on naming the same, unchanged file, or none.
fn freeze(mounts: &mut [Mount], path: &Path) {
    let writable = mounts.iter_mut().filter_map(Mount::grant_mut);
    for grant in writable.filter(|grant| grant.rights == Rights::Write) {
        grant.frozen.extend(way_to(path));
    }
}

/// Whether a host path that is free of symlinks lies where the guest may write.
pub fn is_exposed(mounts: &[Mount], path: &Path) -> bool {
    mounts.iter().filter_map(Mount::grant).any(|grant| {
        let mut guarded = grant.frozen.iter().chain(&grant.hidden);
        grant.rights == Rights::Write
            && path.starts_with(&grant.path)
            && !guarded.any(|guarded| path.starts_with(guarded))
    })
}

/// Each symlink that is followed on the way, and then the file itself.
fn way_to(path: &Path) -> Vec<PathBuf> {
    let (mut way, mut path) = (Vec::new(), path.to_owned());
    while way.len() < MAX_SYMLINKS
        && let Some((link, next)) = follow_first(&path)
    {
        way.push(link);
        path = next;
    }
    way.push(resolve(&path));
    way
}

/// The first symlink in `path`, and the path with its target in its place.
fn follow_first(path: &Path) -> Option<(PathBuf, PathBuf)> {
    let links = path.ancestors().filter_map(|link| Some((link, fs::read_link(link).ok()?)));
    let (link, target) = links.last()?;
    let (folder, rest) = (resolve(link.parent()?), path.strip_prefix(link).ok()?);
    let next = folder.join(target).components().chain(rest.components()).collect();
    Some((folder.join(link.file_name()?), next))
}

#[test]
fn every_symlink_on_the_way_is_found() {
    let scratch = tempfile::tempdir().unwrap();
    let root = scratch.path().canonicalize().unwrap();
    fs::create_dir(root.join("real")).unwrap();
    for (link, target) in [("a", "b"), ("b", "real/"), ("real/file", "../absent"), ("o", "o")] {
        std::os::unix::fs::symlink(target, root.join(link)).unwrap();
    }
    let way = ["a", "b", "real/file", "absent"].map(|name| root.join(name));
    assert_eq!(way_to(&root.join("a/file")), way);
    assert!(way_to(&root.join("o")).iter().all(|path| *path == root.join("o")));
}
