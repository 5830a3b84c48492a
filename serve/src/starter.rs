//! What the sandboxes of one template start from.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::config::Config;
use crate::error::Error;
use crate::store::Saved;
use crate::sync::lock;

/// What a template gives its sandboxes. It grants nothing, and only names the policy that does.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Recipe {
    /// The operator's template that is its ceiling.
    pub policy: String,
    /// The [file](crate::template::Template::file) from which that policy was read.
    pub policy_file: Option<String>,
    /// The id of the root's OCI image.
    pub image: Option<String>,
    pub cwd: Option<String>,
    pub user: Option<String>,
    pub env: BTreeMap<String, String>,
    pub memory: Option<u64>,
    pub cpus: Option<f64>,
    pub start: Option<String>,
    pub ready: Option<String>,
}

/// How many sandboxes this server has created from a template, and when the last.
type Uses = (u64, Option<DateTime<Utc>>);

pub struct Starter {
    pub recipe: Recipe,
    /// What a build has added to a root that is no image.
    pub files: Option<Arc<Saved>>,
    /// It is locked while the start command runs.
    pub warm: tokio::sync::Mutex<Warm>,
    /// By the names of tenants.
    uses: Mutex<BTreeMap<String, Uses>>,
}

/// The snapshot in which the start command runs. It lasts only as long as the server, so no upgrade of
/// Ravelin or of the host leaves a template that cannot start.
#[derive(Default)]
pub enum Warm {
    #[default]
    Missing,
    /// With the time at which its policy was read. Another policy needs another snapshot.
    Ready(Arc<Saved>, DateTime<Utc>),
    Failed(Instant, Error),
}

impl Recipe {
    /// Fills in what `config` leaves open.
    pub fn complete(&self, config: &mut Config) {
        config.policy = Some(self.policy.clone()).filter(|it| *it != config.template);
        (config.image, config.cwd) = (self.image.clone(), self.cwd.clone());
        (config.user, config.policy_file) = (self.user.clone(), self.policy_file.clone());
        (config.memory, config.cpus) = (config.memory.or(self.memory), config.cpus.or(self.cpus));
        for (name, value) in &self.env {
            config.env.entry(name.clone()).or_insert_with(|| value.clone());
        }
    }
}

impl Starter {
    pub fn new(recipe: Recipe, files: Option<Arc<Saved>>) -> Arc<Self> {
        Arc::new(Self { recipe, files, warm: Default::default(), uses: Mutex::default() })
    }

    pub fn count_use(&self, tenant: &str) {
        let mut all = lock(&self.uses);
        let uses = all.entry(tenant.into()).or_default();
        *uses = (uses.0 + 1, Some(Utc::now()));
    }

    pub fn uses(&self, tenant: &str) -> Uses {
        lock(&self.uses).get(tenant).copied().unwrap_or_default()
    }

    /// Whether `saved` is, or was, its warm snapshot rather than the files of its build.
    pub fn can_remake(&self, saved: &Arc<Saved>) -> bool {
        !self.files.as_ref().is_some_and(|it| Arc::ptr_eq(it, saved))
    }

    /// Drops the warm snapshot, if that is `saved`.
    pub async fn forget(&self, saved: &Arc<Saved>) {
        let mut warm = self.warm.lock().await;
        if matches!(&*warm, Warm::Ready(it, _) if Arc::ptr_eq(it, saved)) {
            *warm = Warm::Missing;
        }
    }
}
