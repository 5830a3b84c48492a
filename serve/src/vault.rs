//! The secrets that clients have stored. Their values leave the server only for network gofers.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use chrono::{DateTime, Utc};
use ravelin_spec::failure::{self, Failure};
use serde::{Deserialize, Serialize};

use crate::error::{Kind, Result};
use crate::secret::random_hex;
use crate::store::{make_private, read_versioned, replace_file};
use crate::sync::lock;

const VERSION: u32 = 1;
const FILE: &str = "secrets.json";
const MOST_SECRETS: usize = 1000;
pub const ID_PREFIX: &str = "sec_";
/// What starts a placeholder. A `}` ends it.
pub const PLACEHOLDER: &str = "${e2b.secrets.";
const RANDOM_PREFIX: &str = "v2.";

/// All functions that change it wait for the disk.
pub struct Vault {
    /// Without one, the secrets end with the server.
    folder: Option<PathBuf>,
    secrets: Mutex<Vec<Arc<Stored>>>,
}

/// It has no `Debug`, so that no log can show the value.
#[derive(Clone, Serialize, Deserialize)]
pub struct Stored {
    pub id: String,
    pub name: String,
    pub value: String,
    pub version: u32,
    pub metadata: BTreeMap<String, String>,
    pub created_at: DateTime<Utc>,
    pub updated_at: DateTime<Utc>,
    /// If present, its placeholder has this in place of its name.
    pub random: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    secrets: Vec<Stored>,
}

impl Stored {
    pub fn new(
        name: String,
        value: String,
        metadata: BTreeMap<String, String>,
        is_random: bool,
    ) -> Self {
        let (id, now) = (format!("{ID_PREFIX}{}", random_hex(12)), Utc::now());
        let random = is_random.then(|| format!("{RANDOM_PREFIX}{}", random_hex(20)));
        Self { id, name, value, version: 1, metadata, created_at: now, updated_at: now, random }
    }

    pub fn placeholder(&self) -> String {
        format!("{PLACEHOLDER}{}}}", self.random.as_ref().unwrap_or(&self.name))
    }
}

impl Vault {
    pub fn new(folder: Option<PathBuf>) -> Self {
        Self { folder, secrets: Mutex::default() }
    }

    /// Fails for a file that cannot be read, which the next change would otherwise overwrite.
    pub fn reload(&self) -> failure::Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        let record: Option<Record> = read_versioned(&folder.join(FILE), VERSION)?;
        *lock(&self.secrets) = record.into_iter().flat_map(|it| it.secrets).map(Arc::new).collect();
        Ok(())
    }

    pub fn all(&self) -> Vec<Arc<Stored>> {
        lock(&self.secrets).clone()
    }

    /// `key` is an id or a name.
    pub fn require(&self, key: &str) -> Result<Arc<Stored>> {
        let all = lock(&self.secrets);
        position(&all, key).map(|index| all[index].clone())
    }

    /// The secret whose placeholder has `reference` between its start and its end.
    pub fn behind(&self, reference: &str) -> Option<Arc<Stored>> {
        let reference = reference.to_ascii_lowercase();
        lock(&self.secrets)
            .iter()
            .find(|it| *it.random.as_ref().unwrap_or(&it.name) == reference)
            .cloned()
    }

    pub fn add(&self, new: Stored) -> Result<Arc<Stored>> {
        self.change(|all| match position(all, &new.name) {
            Ok(_) => Kind::Conflict.fail(format!("there is a secret '{}' already", new.name)),
            _ if all.len() >= MOST_SECRETS => {
                Kind::Exhausted.fail(format!("this key has {MOST_SECRETS} secrets; delete some"))
            }
            _ => Ok(all.push_mut(new.into()).clone()),
        })
    }

    /// Only the newest value is kept.
    pub fn update(
        &self,
        key: &str,
        value: String,
        metadata: Option<BTreeMap<String, String>>,
    ) -> Result<Arc<Stored>> {
        self.change(|all| {
            let index = position(all, key)?;
            let secret = Arc::make_mut(&mut all[index]);
            (secret.value, secret.updated_at) = (value, Utc::now());
            secret.version = secret.version.saturating_add(1);
            metadata.into_iter().for_each(|it| secret.metadata = it);
            Ok(all[index].clone())
        })
    }

    pub fn delete(&self, key: &str) -> Result<Arc<Stored>> {
        self.change(|all| position(all, key).map(|index| all.remove(index)))
    }

    /// Changes nothing unless the result is on disk.
    fn change<T>(&self, edit: impl FnOnce(&mut Vec<Arc<Stored>>) -> Result<T>) -> Result<T> {
        let mut secrets = lock(&self.secrets);
        let mut edited = secrets.clone();
        let outcome = edit(&mut edited)?;
        if let Some(folder) = &self.folder {
            let record = Record {
                version: VERSION,
                secrets: edited.iter().map(|it| (**it).clone()).collect(),
            };
            make_private(folder)?;
            replace_file(&folder.join(FILE), &serde_json::to_vec(&record).map_err(Failure::new)?)?;
        }
        *secrets = edited;
        Ok(outcome)
    }
}

fn position(all: &[Arc<Stored>], key: &str) -> Result<usize> {
    let found = all.iter().position(|it| it.id == key || it.name.eq_ignore_ascii_case(key));
    found.ok_or_else(|| Kind::Missing.because(format!("secret {key:.128} not found")))
}
