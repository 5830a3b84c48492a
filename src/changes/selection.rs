//! Which changes the paths on a command line mean.

use std::collections::BTreeSet;
use std::env;
use std::path::{Path, PathBuf};

use super::manifest::Manifest;
use super::name::Name;
use crate::failure::{Failure, Result};

/// The entries at and below `paths`. A relative one starts at the current folder if that is in the
/// working folder, and otherwise at the working folder.
pub fn select(manifest: &Manifest, paths: &[PathBuf]) -> Result<BTreeSet<Name>> {
    let (cwd, mut chosen) = (env::current_dir().unwrap_or("/".into()), BTreeSet::new());
    let is_outside = manifest.is_system(&Name::of(&cwd));
    let working = manifest.working.as_ref().filter(|_| is_outside).map(|it| it.path.as_path());
    for path in paths {
        let starts = working.into_iter().chain([&*cwd]);
        let mut meanings = starts.flat_map(|start| spellings(&start.join(path)));
        let Some(meant) = meanings.find(|it| *path != *"" && is_known(manifest, it)) else {
            return Err(Failure::new(format_args!(
                "nothing has changed at {path:?}; ravelin diff --stat lists what has"
            )));
        };
        chosen.extend(manifest.entries.range(meant.below()).map(|(path, _)| path.clone()));
        chosen.extend(manifest.entries.contains_key(&meant).then_some(meant));
    }
    Ok(chosen)
}

/// `$PWD` may lead through symlinks.
fn spellings(path: &Path) -> impl Iterator<Item = Name> + use<> {
    let real = path.ancestors().filter_map(|start| {
        Some(Name::of(&start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?)))
    });
    let mut all: Vec<_> = real.chain([Name::of(path)]).collect();
    all.reverse();
    all.into_iter()
}

fn is_known(Manifest { entries, applied, working, .. }: &Manifest, path: &Name) -> bool {
    entries.contains_key(path)
        || applied.contains(path)
        || entries.range(path.below()).next().is_some()
        || applied.range(path.below()).next().is_some()
        || working.as_ref().is_some_and(|it| it.path == *path)
}
