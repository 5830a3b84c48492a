//! The small files and the folders that the server keeps.

use std::fs::{self, DirBuilder, DirEntry, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use ravelin_spec::failure::{Attempt, Failure, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;

/// Records have the sandboxes' tokens, and images have all of their memory.
pub fn make_private(folder: &Path) -> Result<File> {
    let action = format!("use {}", folder.display());
    let made = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    let file = made.and_then(|()| File::open(folder)).to(&action)?;
    let about = file.metadata().to(&action)?;
    match about.uid() == rustix::process::geteuid().as_raw() && about.mode() & 0o022 == 0 {
        true => Ok(file),
        false => Err(Failure::new(format_args!(
            "cannot {action}: another user owns it or can write to it"
        ))),
    }
}

/// Replaces the file in one step, and returns once that would survive a power failure.
pub fn replace_file(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || {
        let draft = path.with_extension("new");
        let mut file =
            File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        fs::rename(draft, path)?;
        File::open(path.parent().unwrap_or(path))?.sync_all()
    };
    write().to(format_args!("write {}", path.display()))
}

/// Returns `None` if there is no such file.
pub fn read_versioned<T: DeserializeOwned>(path: &Path, known: u32) -> Result<Option<T>> {
    let read = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(error) => Err(error.to_string()),
        Ok(text) => parse_versioned(&text, known).map(Some),
    };
    read.map_err(|cause| Failure::new(format_args!("cannot use {}: {cause}", path.display())))
}

/// Makes the file if need be, and waits for its lock. NFS locks only files that are open for writing.
pub fn lock_file(path: &Path) -> Result<File> {
    let mut options = File::options();
    let file = options.read(true).write(true).create(true).truncate(false).mode(0o600).open(path);
    file.and_then(|it| it.lock().and(Ok(it))).to(format_args!("lock {}", path.display()))
}

/// Reads JSON whose field `version` must be `known`, or an earlier one.
pub fn parse_versioned<T: DeserializeOwned>(text: &[u8], known: u32) -> Result<T, String> {
    #[derive(Deserialize)]
    struct Head {
        version: u32,
    }
    let damaged = |error| format!("it is damaged: {error}");
    match serde_json::from_slice(text).map_err(damaged)? {
        Head { version } if (1..=known).contains(&version) => {
            serde_json::from_slice(text).map_err(damaged)
        }
        Head { version } => Err(format!(
            "its format is version {version}, and this Ravelin reads version {known}; upgrade Ravelin"
        )),
    }
}

pub fn names_in(folder: &Path) -> Result<Vec<String>> {
    let name = |entry: io::Result<DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
    let names: io::Result<_> = fs::read_dir(folder).and_then(|it| it.map(name).collect());
    names.to(format_args!("list {}", folder.display()))
}
