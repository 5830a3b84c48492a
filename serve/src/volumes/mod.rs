//! Volumes: folders of the host that outlast the sandboxes that mount them.
//!
//! Each is `ID/files` in the server's store. `ID/volume.json` is written last and deleted first. An upload
//! is a file beside those two until it is complete, so no guest sees a part of one.

mod files;

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::{fs, io};

use ravelin_spec::failure::{self, Attempt, Failure};
use ravelin_spec::{is_name, warn};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

pub use self::files::{Files, Place};
use crate::error::{Kind, Result};
use crate::secret::{self, Secret};
use crate::store::{Store, make_private, read_versioned, replace_file};
use crate::sync::lock;

const VERSION: u32 = 1;
const RECORD: &str = "volume.json";
pub const FILES: &str = "files";
/// For a tenant that has no limit of its own.
const MOST_VOLUMES: usize = 1000;

/// All functions here wait for the disk.
pub struct Volumes {
    folder: PathBuf,
    by_id: Mutex<BTreeMap<String, Arc<Volume>>>,
}

pub struct Volume {
    pub id: String,
    pub name: String,
    /// Gives access to its files.
    pub token: Secret,
    pub files: PathBuf,
}

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    name: String,
    token: String,
}

impl Volume {
    pub fn remove_files(&self) {
        self.files.parent().into_iter().for_each(discard);
    }

    /// A file for an upload, which is deleted unless it is moved among the volume's files.
    pub fn draft(&self, store: &Store) -> io::Result<NamedTempFile> {
        NamedTempFile::new_in(store.private_folder().unwrap_or(&self.files.with_file_name("")))
    }
}

impl Volumes {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, by_id: Mutex::default() }
    }

    /// Takes up what another server has made and deleted.
    pub fn reload(&self) -> failure::Result<()> {
        let (mut known, mut found) = (lock(&self.by_id), BTreeMap::new());
        let action = format!("list {}", self.folder.display());
        let entries = match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            entries => entries.to(&action)?,
        };
        for entry in entries {
            let id = entry.to(&action)?.file_name().to_string_lossy().into_owned();
            match read_versioned(&self.folder.join(&id).join(RECORD), VERSION) {
                Ok(record) => found.extend(record.map(|it| (id.clone(), self.volume(id, it)))),
                Err(failure) => warn(&failure.message),
            }
        }
        *known = found;
        Ok(())
    }

    /// Deletes what a server that has ended has left half made or half deleted.
    pub fn clean_up(&self) {
        for folder in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            if fs::exists(folder.path().join(RECORD)).is_ok_and(|exists| !exists) {
                discard(&folder.path());
            } else if self.require(&folder.file_name().to_string_lossy()).is_ok() {
                let beside = fs::read_dir(folder.path()).into_iter().flatten().flatten();
                let uploads =
                    beside.filter(|it| it.file_name() != RECORD && it.file_name() != FILES);
                uploads.for_each(|it| discard(&it.path()));
            }
        }
    }

    fn volume(&self, id: String, Record { name, token, .. }: Record) -> Arc<Volume> {
        Arc::new(Volume { files: self.folder.join(&id).join(FILES), id, name, token: token.into() })
    }

    pub fn create(&self, name: String, most: Option<usize>) -> Result<Arc<Volume>> {
        let (mut all, most) = (lock(&self.by_id), most.unwrap_or(MOST_VOLUMES));
        if !is_name(&name) {
            return Kind::Invalid.fail(
                "a volume's name has at most 64 letters, digits, dots, dashes and underscores",
            );
        } else if all.values().any(|it| it.name == name) {
            return Kind::Conflict.fail(format!("there is a volume '{name}' already"));
        } else if all.len() >= most {
            return Kind::Exhausted
                .fail(format!("this key may have {most} volumes, and has reached that limit"));
        }
        let (id, token) = (secret::random_uuid(), Secret::random().reveal().into());
        let (folder, record) = (self.folder.join(&id), Record { version: VERSION, name, token });
        make_private(&folder)?;
        fs::create_dir(folder.join(FILES))?;
        // Every user of a sandbox may write there. The folders above keep the host's users out.
        fs::set_permissions(folder.join(FILES), PermissionsExt::from_mode(0o777))?;
        replace_file(&folder.join(RECORD), &serde_json::to_vec(&record).map_err(Failure::new)?)?;
        let volume = self.volume(id.clone(), record);
        all.insert(id, volume.clone());
        Ok(volume)
    }

    pub fn all(&self) -> Vec<Arc<Volume>> {
        lock(&self.by_id).values().cloned().collect()
    }

    pub fn require(&self, id: &str) -> Result<Arc<Volume>> {
        let found = lock(&self.by_id).get(id).cloned();
        found.ok_or_else(|| Kind::Missing.because(format!("volume {id:.64} not found")))
    }

    /// No volume can be looked up between `check_unused` and the deletion. A sandbox looks its volumes
    /// up after it is admitted, so it is either seen by the check or does not start.
    /// The caller then [removes its files](Volume::remove_files), which may take long.
    pub fn delete(
        &self,
        id: &str,
        check_unused: impl FnOnce() -> Result<()>,
    ) -> Result<Arc<Volume>> {
        let (volume, mut all) = (self.require(id)?, lock(&self.by_id));
        check_unused()?;
        fs::remove_file(self.folder.join(id).join(RECORD))
            .to(format_args!("delete the volume {}", volume.name))?;
        all.remove(id);
        Ok(volume)
    }
}

fn discard(path: &Path) {
    if let Err(error) = ravelin_host::remove_tree(path) {
        warn(&format!("cannot remove {}: {error}", path.display()));
    }
}
