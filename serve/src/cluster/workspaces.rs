//! The sessions and the sandboxes of one MCP workspace are all on one replica, its *holder*.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use ravelin_spec::failure::{Attempt, Failure};
use ravelin_spec::inert;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio::task::block_in_place;

use super::Cluster;
use super::replicas::Peer;
use super::routing::Place;
use crate::error::Result;
use crate::server::Server;
use crate::store::{names_in, read_versioned, replace_file};

pub const FOLDER: &str = "workspaces";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Holder {
    version: u32,
    replica: String,
}

impl Cluster {
    /// If the workspace has none, this replica becomes its holder if it `is_able`. That needs the
    /// cluster's lock.
    pub(super) fn holder(&self, tenant: &str, name: &str, is_able: bool) -> Result<Option<Peer>> {
        let path = self.workspace_file(&inert::hex(&Sha256::digest(format!("{tenant}/{name}"))));
        if let Some(Holder { replica, .. }) = read_versioned(&path, VERSION)?
            && let Some(holder) = self.replicas.find(&replica)?
        {
            return Ok(Some(holder));
        } else if !is_able {
            return Ok(None);
        }
        let holder = Holder { version: VERSION, replica: self.replicas.own.clone() };
        replace_file(&path, &serde_json::to_vec(&holder).map_err(Failure::new)?)?;
        Ok(self.replicas.find(&holder.replica)?)
    }

    fn workspace_file(&self, name: &str) -> PathBuf {
        self.folder.join(FOLDER).join(name)
    }

    /// Returns `None` while one of the workspace's sandboxes has yet to leave a replica that is draining.
    pub(super) fn locate_workspace(
        &self,
        server: &Arc<Server>,
        tenant: &str,
        name: &str,
    ) -> Result<Option<Place>> {
        block_in_place(|| {
            let holder = match self.holder(tenant, name, false)? {
                Some(holder) => Some(holder),
                None => {
                    let _lock = self.lock()?;
                    self.holder(tenant, name, !self.is_draining())?
                }
            };
            match holder {
                None => return self.any_other().map(Some),
                Some(holder) if holder.id != self.replicas.own => {
                    return Ok(Some(Place::Elsewhere(holder)));
                }
                Some(_) => {}
            }
            for (id, facts) in self.claims.of(tenant)? {
                if facts.workspace.as_deref() == Some(name) && server.sandboxes.find(&id).is_none()
                {
                    self.adopt(server, &id, false)?;
                    if self.claims.read(&id)?.is_some_and(|it| it.replica != self.replicas.own) {
                        return Ok(None);
                    }
                }
            }
            Ok(Some(Place::Here(None)))
        })
    }

    /// Frees the workspaces whose holders have ids that `match`.
    pub(super) fn release_workspaces(&self, matches: impl Fn(&String) -> bool) -> Result<()> {
        let _lock = self.lock()?;
        for path in names_in(&self.folder.join(FOLDER))?.iter().map(|it| self.workspace_file(it)) {
            if let Ok(Some(Holder { replica, .. })) = read_versioned(&path, VERSION)
                && matches(&replica)
            {
                fs::remove_file(&path).to(format_args!("remove {}", path.display()))?;
            }
        }
        Ok(())
    }
}
