//! A tenant's snapshots, by their ids. An id is `NAME:TAG`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use chrono::{DateTime, Utc};
use ravelin_spec::failure::Result;

use crate::config::Attempt;
use crate::store::{Image, Kept, Role, Saved, Store, Subject};
use crate::sync::lock;

pub const DEFAULT_TAG: &str = "default";

#[derive(Default)]
pub struct Snapshots(Mutex<BTreeMap<String, Arc<Snapshot>>>);

/// What lists need. The rest of its record stays on disk.
pub struct Snapshot {
    pub id: String,
    /// False if the server has made its name up.
    pub is_named: bool,
    pub sandbox_id: String,
    pub saved_at: DateTime<Utc>,
    pub attempt: Option<Attempt>,
    pub image: Arc<Image>,
}

/// The id for a name, which may have a tag already.
pub fn id_of(name: &str) -> String {
    if name.contains(':') { name.into() } else { format!("{name}:{DEFAULT_TAG}") }
}

pub fn untagged(id: &str) -> &str {
    id.split_once(':').map_or(id, |(name, _)| name)
}

impl Snapshot {
    pub fn of(Saved { image, record }: Saved) -> Option<Self> {
        let Role::Snapshot { id, is_named, attempt } = record.role else { return None };
        Some(Self {
            id,
            is_named,
            sandbox_id: record.sandbox_id,
            saved_at: record.saved_at,
            attempt,
            image,
        })
    }
}

impl Snapshots {
    /// Brings the list in line with the tenant's `images`.
    pub fn reload(&self, store: &Store, images: &[Arc<Kept>]) -> Result<()> {
        let names = BTreeSet::from_iter(images.iter().map(|it| &*it.name));
        lock(&self.0).retain(|_, it| names.contains(it.image.name()));
        let known = self.all();
        let known = BTreeSet::from_iter(known.iter().map(|it| it.image.name()));
        for kept in images.iter().filter(|it| it.subject() == Some(&Subject::Snapshot)) {
            if !known.contains(&*kept.name)
                && let Some(snapshot) = store.open_image(kept)?.and_then(Snapshot::of)
            {
                self.add(snapshot.into());
            }
        }
        Ok(())
    }

    /// Of two snapshots with one id, the older is deleted. It waits for the disk.
    pub fn add(&self, snapshot: Arc<Snapshot>) {
        let older = {
            let mut all = lock(&self.0);
            match all.get(&snapshot.id) {
                // A reload has found it on disk first.
                Some(known) if known.image.name() == snapshot.image.name() => None,
                Some(known) if known.saved_at > snapshot.saved_at => Some(snapshot),
                _ => all.insert(snapshot.id.clone(), snapshot),
            }
        };
        older.iter().for_each(|it| it.image.discard_now());
    }

    pub fn find(&self, name: &str) -> Option<Arc<Snapshot>> {
        lock(&self.0).get(&id_of(name)).cloned()
    }

    /// Says whether there was such a snapshot. It waits for the disk.
    pub fn delete(&self, name: &str) -> bool {
        let removed = lock(&self.0).remove(&id_of(name));
        removed.inspect(|it| it.image.discard_now()).is_some()
    }

    pub fn all(&self) -> Vec<Arc<Snapshot>> {
        lock(&self.0).values().cloned().collect()
    }

    pub fn count(&self) -> usize {
        lock(&self.0).len()
    }
}
