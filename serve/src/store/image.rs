//! One saved sandbox on disk: a [`Snapshot`] of its kernel, with a [`Record`] in its folder.
//!
//! The record is written last and deleted first. A folder that has none is litter, which the next
//! server deletes. In a cluster, an image is in its replica's own folder except while it is kept, so
//! the shared folder never has litter.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use ravelin_sandbox::Snapshot;
use ravelin_spec::failure::{Attempt, Failure, Result};
use ravelin_spec::warn;
use tokio::task::spawn_blocking;

use super::{Charge, Record, Role, replace_file};
use crate::error;
use crate::sync::lock;

const RECORD: &str = "record.json";

/// Dropping an image deletes it, unless it has been [kept](Self::keep).
pub struct Image {
    /// Its folder while it is kept.
    pub(super) home: PathBuf,
    /// Its folder before and after that. Only in a cluster is this another, and elsewhere a rename from
    /// one to the other does nothing.
    pub(super) private: PathBuf,
    /// Missing while it is kept, since the store's index then counts it.
    pub(super) charge: Mutex<Option<Charge>>,
}

/// An image, and what it is of.
pub struct Saved {
    pub image: Arc<Image>,
    pub record: Record,
}

impl Image {
    /// It is the same for all replicas.
    pub fn name(&self) -> &str {
        self.home.file_name().and_then(|it| it.to_str()).unwrap_or_default()
    }

    pub fn is_kept(&self) -> bool {
        lock(&self.charge).is_none()
    }

    fn folder(&self) -> &Path {
        if self.is_kept() { &self.home } else { &self.private }
    }

    pub fn snapshot(&self) -> Result<Snapshot> {
        Snapshot::open(self.folder())
    }

    /// Returns once the image would survive a power failure.
    pub fn keep(&self, record: &Record) -> Result<()> {
        self.snapshot()?.sync()?;
        self.write(record).inspect_err(|_| {
            self.discard_now();
            let _ = fs::remove_file(self.private.join(RECORD));
        })
    }

    /// Replaces the record in one step. From then on the image is kept.
    pub fn write(&self, record: &Record) -> Result<()> {
        let (folder, text) = (self.folder(), serde_json::to_vec(record).map_err(Failure::new)?);
        replace_file(&folder.join(RECORD), &text)?;
        let action = || format!("write {}", self.home.display());
        fs::rename(folder, &self.home).to(action())?;
        *lock(&self.charge) = None;
        self.sync_move().to(action())
    }

    fn sync_move(&self) -> io::Result<()> {
        let shared = self.home.parent().filter(|_| self.home != self.private);
        shared.map_or(Ok(()), |it| File::open(it)?.sync_all())
    }

    /// Once this returns, no other server finds the image. Of all that try at once, only one succeeds.
    pub fn withdraw(&self) -> io::Result<()> {
        if !self.is_kept() {
            return Ok(());
        }
        fs::rename(&self.home, &self.private)?;
        *lock(&self.charge) = Some(Charge::default());
        fs::remove_file(self.private.join(RECORD))?;
        self.sync_move()?;
        File::open(&self.private)?.sync_all()
    }

    /// Withdraws the image. Its files go with its last user.
    pub fn discard_now(&self) {
        match self.withdraw() {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                warn(&format!("cannot remove {}: {error}", self.home.display()));
            }
            _ => {}
        }
    }

    pub async fn discard(self: Arc<Self>) {
        let _ = spawn_blocking(move || self.discard_now()).await;
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        if !self.is_kept() && !has_record(&self.private) {
            // The next server tries again.
            let _ = fs::remove_dir_all(&self.private);
        }
    }
}

impl Saved {
    /// Whether a sandbox that starts from it goes on with changes that are kept for review.
    pub fn has_changes(&self) -> bool {
        match self.record.role {
            Role::Copy { has_changes } => has_changes,
            Role::Snapshot { .. } => Snapshot::changes_in(self.image.folder()).exists(),
            _ => false,
        }
    }

    pub async fn read(image: Arc<Image>) -> error::Result<Self> {
        let read = move || read_record(image.folder()).map(|record| Self { image, record });
        Ok(spawn_blocking(read).await??)
    }

    /// Returns once the image would survive a power failure.
    pub async fn keep(self) -> error::Result<Self> {
        Ok(spawn_blocking(move || self.image.keep(&self.record).map(|()| self)).await??)
    }
}

pub(super) fn read_record(folder: &Path) -> Result<Record> {
    let path = folder.join(RECORD);
    let text = fs::read(&path).to(format_args!("read {}", path.display()))?;
    Record::parse(&text)
        .map_err(|cause| Failure::new(format_args!("cannot use {}: {cause}", path.display())))
}

/// If in doubt, it has.
pub(super) fn has_record(folder: &Path) -> bool {
    fs::exists(folder.join(RECORD)).unwrap_or(true)
}

/// The disk that the files in `folder` take.
pub(super) fn size_of(folder: &Path) -> io::Result<u64> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.metadata()?.blocks() * 512)).sum()
}
