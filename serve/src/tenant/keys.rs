//! The API keys: whose each is, and what that tenant may have.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use ravelin_spec::failure::{Failure, Result};

use super::key_file;
use crate::config::DEFAULT_TENANT;
use crate::secret::Secret;
use crate::watched::Watched;

/// The tenants by their names. It always has the default tenant, though that may have no key.
pub type Table = BTreeMap<String, Arc<Grant>>;

pub struct Keys(Watched<Arc<Table>>);

/// What the operator gives one tenant.
#[derive(Default)]
pub struct Grant {
    pub keys: Vec<Secret>,
    pub max_sandboxes: Option<usize>,
    pub max_saved: Option<u64>,
    pub max_volumes: Option<usize>,
    /// The operator's templates that it may use, if not all.
    pub templates: Option<Vec<String>>,
    /// Whether `/metrics` shows it the whole server.
    pub sees_server: bool,
}

impl Grant {
    pub fn allows(&self, template: &str) -> bool {
        self.templates.as_ref().is_none_or(|all| all.iter().any(|it| it == template))
    }
}

impl Keys {
    /// `given` is a key of the default tenant.
    pub fn open(file: Option<&Path>, given: Option<String>) -> Result<Self> {
        let path = file.map(Path::to_owned);
        let keys = Self(Watched::new(Vec::from_iter(path.clone()), move || {
            let grants = path.as_deref().map(|it| key_file::read(it, given.as_deref()));
            let mut grants = grants.transpose()?.unwrap_or_default();
            let operator = || Grant { sees_server: true, ..Grant::default() };
            let default = grants.entry(DEFAULT_TENANT.into()).or_insert_with(operator);
            default.keys.extend(given.clone().map(Secret::from));
            Ok(Arc::new(grants.into_iter().map(|(name, it)| (name, Arc::new(it))).collect()))
        })?);
        // Later on the file may be emptied, which takes all keys away.
        match file.filter(|_| keys.table().values().all(|it| it.keys.is_empty())) {
            Some(file) => Err(Failure::new(format_args!(
                "cannot use --keys {}: it has no key; {}",
                file.display(),
                key_file::EXAMPLE
            ))),
            None => Ok(keys),
        }
    }

    pub fn table(&self) -> Arc<Table> {
        self.0.current()
    }

    /// Returns `None` for a tenant that has been taken out of the file.
    pub fn grant(&self, tenant: &str) -> Option<Arc<Grant>> {
        self.table().get(tenant).cloned()
    }

    /// The name of the tenant that has this key.
    pub fn owner(&self, claim: &[u8]) -> Option<String> {
        let table = self.table();
        let found = table.iter().find(|(_, grant)| grant.keys.iter().any(|it| it.is(claim)));
        found.map(|(name, _)| name.clone())
    }
}
