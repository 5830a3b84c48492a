//! A file for each sandbox of the cluster, from before its start until its end. It names the replica that
//! has the sandbox, and says what the others need to know without asking.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ravelin_spec::failure::{self, Attempt as _, Failure};
use ravelin_spec::warn;
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;

use super::Cluster;
use crate::config::Attempt;
use crate::config::WORKSPACE;
use crate::error::{Kind, Result};
use crate::sandbox::{End, Registry, Sandbox, is_id, over_quota};
use crate::secret::Secret;
use crate::store::{make_private, names_in, read_versioned, replace_file};
use crate::sync::lock;

const VERSION: u32 = 1;
/// How long clients are told that a sandbox was lost, rather than that it is unknown.
const LOST_TIME: Duration = Duration::from_secs(24 * 3600);

pub struct Claims {
    folder: PathBuf,
    lost: PathBuf,
    known: Mutex<BTreeMap<String, Arc<Facts>>>,
}

#[derive(Serialize, Deserialize)]
pub struct Claim {
    version: u32,
    pub replica: String,
    /// Whether that replica has parked the sandbox, for any other to take.
    pub is_released: bool,
    pub facts: Facts,
}

/// What never changes about a sandbox.
#[derive(Serialize, Deserialize)]
pub struct Facts {
    pub tenant: String,
    pub policy: String,
    pub workspace: Option<String>,
    pub attempt: Option<Attempt>,
    token: Secret,
    /// The ids of the volumes that it mounts.
    volumes: Vec<String>,
}

impl Claims {
    pub fn open(cluster: &Path) -> failure::Result<Self> {
        let (folder, lost) = (cluster.join("sandboxes"), cluster.join("lost"));
        make_private(&folder).and(make_private(&lost))?;
        Ok(Self { folder, lost, known: Mutex::default() })
    }

    /// `id` may be any text.
    pub fn read(&self, id: &str) -> failure::Result<Option<Claim>> {
        read_in(&self.folder, id)
    }

    pub fn read_lost(&self, id: &str) -> failure::Result<Option<Claim>> {
        read_in(&self.lost, id)
    }

    pub fn write(&self, sandbox: &Sandbox, replica: &str) -> failure::Result<()> {
        let config = &sandbox.config;
        let facts = Facts {
            tenant: sandbox.tenant.name.clone(),
            policy: config.policy().into(),
            workspace: config.metadata.get(WORKSPACE).cloned(),
            attempt: config.attempt.clone(),
            token: sandbox.token.clone(),
            volumes: config.volumes.iter().map(|it| it.id.clone()).collect(),
        };
        let claim = Claim { version: VERSION, replica: replica.into(), is_released: false, facts };
        write_in(&self.folder, &sandbox.id, &claim)
    }

    /// Also forgets those that were lost long ago.
    pub fn mark_lost(&self, id: &str, claim: &Claim) -> failure::Result<()> {
        for path in names_in(&self.lost)?.iter().map(|it| self.lost.join(it)) {
            let age = fs::metadata(&path).and_then(|it| it.modified()).ok();
            if age.and_then(|it| it.elapsed().ok()).is_some_and(|it| it > LOST_TIME) {
                let _ = fs::remove_file(path);
            }
        }
        // On a full disk, clients only get a poorer error.
        let _ = write_in(&self.lost, id, claim);
        self.remove(id)
    }

    fn remove(&self, id: &str) -> failure::Result<()> {
        let path = self.folder.join(id);
        fs::remove_file(&path).to(format_args!("remove {}", path.display()))
    }

    pub fn ids(&self) -> failure::Result<Vec<String>> {
        Ok(names_in(&self.folder)?.into_iter().filter(|it| is_id(it)).collect())
    }

    /// Of all sandboxes, by their ids. Each file is read only once.
    pub fn facts(&self) -> failure::Result<BTreeMap<String, Arc<Facts>>> {
        let (mut known, mut found) = (lock(&self.known), BTreeMap::new());
        for id in self.ids()? {
            // A claim that cannot be read fails only the requests for its own sandbox.
            let read = || Some(Arc::new(self.read(&id).ok()??.facts));
            let facts = known.get(&id).cloned().or_else(read);
            found.extend(facts.map(|it| (id, it)));
        }
        known.clone_from(&found);
        Ok(found)
    }

    /// The ids of the tenant's sandboxes, with their facts.
    pub fn of(&self, tenant: &str) -> failure::Result<Vec<(String, Arc<Facts>)>> {
        Ok(block_in_place(|| self.facts())?
            .into_iter()
            .filter(|it| it.1.tenant == tenant)
            .collect())
    }

    /// The id of the sandbox that an earlier try of the same request has made.
    pub fn twin(&self, tenant: &str, attempt: Option<&Attempt>) -> Result<Option<String>> {
        let Some(attempt) = attempt else { return Ok(None) };
        for (id, facts) in self.of(tenant)? {
            if attempt.repeats(facts.attempt.as_ref())? {
                return Ok(Some(id));
            }
        }
        Ok(None)
    }
}

fn read_in(folder: &Path, id: &str) -> failure::Result<Option<Claim>> {
    if is_id(id) { read_versioned(&folder.join(id), VERSION) } else { Ok(None) }
}

fn write_in(folder: &Path, id: &str, claim: &Claim) -> failure::Result<()> {
    replace_file(&folder.join(id), &serde_json::to_vec(claim).map_err(Failure::new)?)
}

impl Cluster {
    /// As [`Registry::admit`], with a `quota` that holds for the whole cluster.
    pub fn admit(
        &self,
        registry: &Registry,
        new: &Arc<Sandbox>,
        quota: Option<usize>,
    ) -> Result<Option<Arc<Sandbox>>> {
        let tenant = &new.tenant;
        // Under this lock no volume is deleted, and no other sandbox of the tenant is admitted.
        tenant.hold(|| {
            if let Some(twin) = registry.twin(new)? {
                return Ok(Some(twin));
            } else if self.claims.twin(&tenant.name, new.config.attempt.as_ref())?.is_some() {
                return Kind::Unavailable
                    .fail("another replica has a sandbox for that Idempotency-Key; try again");
            } else if let Some(most) = quota
                && self.claims.of(&tenant.name)?.len() >= most
            {
                return Err(over_quota(most));
            }
            registry.admit(new, None)?;
            self.claims.write(new, &self.replicas.own).map(|()| None).map_err(|failure| {
                registry.withdraw(new, End::Failed(failure.message.clone()));
                Kind::Internal.because(failure.message)
            })
        })
    }

    pub fn claim(&self, sandbox: &Sandbox) -> Result<()> {
        Ok(self.claims.write(sandbox, &self.replicas.own)?)
    }

    /// The sandbox has ended in this replica. If it `is_parked`, another may take it.
    pub fn let_go(&self, id: &str, is_parked: bool) {
        let let_go = || {
            let _lock = self.lock()?;
            match self.claims.read(id)?.filter(|it| it.replica == self.replicas.own) {
                Some(claim) if is_parked => {
                    write_in(&self.claims.folder, id, &Claim { is_released: true, ..claim })
                }
                Some(_) => self.claims.remove(id),
                None => Ok(()),
            }
        };
        // The claim is then free once this replica has ended.
        if let Err(failure) = block_in_place(let_go) {
            warn(&format!("sandbox {id}: {}", failure.message));
        }
    }

    /// The id of a sandbox that has mounted the volume.
    pub fn user_of_volume(&self, volume: &str) -> Result<Option<String>> {
        let mut all = self.claims.facts()?.into_iter();
        Ok(all.find(|it| it.1.volumes.iter().any(|it| it == volume)).map(|it| it.0))
    }

    /// The id and the access token of each sandbox.
    pub fn tokens(&self) -> Result<Vec<(String, Secret)>> {
        let all = block_in_place(|| self.claims.facts())?;
        Ok(all.into_iter().map(|(id, facts)| (id, facts.token.clone())).collect())
    }
}
