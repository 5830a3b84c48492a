//! The images that are kept in the store, whichever server or replica has put them there.
//!
//! The folder is listed anew for each question. An image never changes what it is of, so its record is
//! read only once.

use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;

use ravelin_spec::failure::{Attempt, Result};
use ravelin_spec::warn;

use super::image::{has_record, read_record, size_of};
use super::{NOT_IMAGES, Role, Saved, Store};
use crate::sync::lock;

pub type Index = BTreeMap<String, Arc<Kept>>;

pub struct Kept {
    /// That of its folder.
    pub name: String,
    pub size: u64,
    /// Its tenant, and what it is of. Missing if its record cannot be read.
    about: Option<(String, Subject)>,
}

#[derive(PartialEq)]
pub enum Subject {
    Sandbox(String),
    Snapshot,
    Build(String),
}

impl Kept {
    pub fn subject(&self) -> Option<&Subject> {
        self.about.as_ref().map(|it| &it.1)
    }

    pub fn belongs_to(&self, tenant: &str) -> bool {
        self.about.as_ref().is_some_and(|it| it.0 == tenant)
    }
}

impl Store {
    pub fn kept(&self) -> Result<Vec<Arc<Kept>>> {
        let (mut known, mut found) = (lock(&self.index), Index::new());
        let action = || format!("list {}", self.folder.display());
        for entry in fs::read_dir(&self.folder).to(action())? {
            let name = entry.to(action())?.file_name().to_string_lossy().into_owned();
            let kept = match known.get(&name) {
                Some(kept) if kept.about.is_some() => Some(kept.clone()),
                _ if NOT_IMAGES.contains(&&*name) => None,
                old => self.describe(&name, old.is_none()),
            };
            found.extend(kept.map(|it| (name, it)));
        }
        *known = found;
        Ok(known.values().cloned().collect())
    }

    fn describe(&self, name: &str, is_new: bool) -> Option<Arc<Kept>> {
        let folder = self.folder.join(name);
        let about = match read_record(&folder) {
            Ok(record) => {
                let subject = match record.role {
                    Role::Sandbox(_) => Subject::Sandbox(record.sandbox_id),
                    Role::Build { id } => Subject::Build(id),
                    Role::Snapshot { .. } | Role::Copy { .. } => Subject::Snapshot,
                };
                Some((record.config.tenant().into(), subject))
            }
            Err(_) if !has_record(&folder) => return None,
            // The record has appeared only now, or else is of no use. It then stays, and counts.
            Err(_) if read_record(&folder).is_ok() => return self.describe(name, is_new),
            Err(failure) => {
                is_new.then(|| warn(&failure.message));
                None
            }
        };
        Some(Arc::new(Kept { name: name.into(), size: size_of(&folder).unwrap_or(0), about }))
    }

    pub fn kept_for(&self, tenant: &str) -> Result<Vec<Arc<Kept>>> {
        Ok(self.kept()?.into_iter().filter(|it| it.belongs_to(tenant)).collect())
    }

    /// Returns `None` if the image has been discarded meanwhile.
    pub fn open_image(&self, kept: &Kept) -> Result<Option<Saved>> {
        let folder = self.folder.join(&kept.name);
        match read_record(&folder) {
            Ok(record) => Ok(Some(Saved { image: self.image(&kept.name, None).into(), record })),
            Err(_) if !has_record(&folder) => Ok(None),
            Err(failure) => Err(failure),
        }
    }

    /// Those of `images` in which the sandbox `id` is paused or parked, oldest first. A server that is
    /// killed while it replaces one leaves two.
    pub fn images_of(&self, id: &str, images: &[Arc<Kept>]) -> Result<Vec<Saved>> {
        let may_be_it = |kept: &&Arc<Kept>| match kept.subject() {
            Some(subject) => matches!(subject, Subject::Sandbox(own) if own == id),
            None => kept.name.starts_with(id),
        };
        let found =
            images.iter().filter(may_be_it).filter_map(|it| self.open_image(it).transpose());
        let mut found = found.collect::<Result<Vec<_>>>()?;
        found.retain(|it| matches!(it.record.role, Role::Sandbox(_)));
        found.sort_by_key(|it| it.record.saved_at);
        Ok(found)
    }
}
