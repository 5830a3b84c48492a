//! The sessions and the sandboxes of one MCP workspace are all on one replica, its *holder*.

use std::fs;
use std::path::PathBuf;

use ravelin_spec::failure::{Attempt, Failure};
use ravelin_spec::inert;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Cluster;
use super::replicas::Peer;
use crate::error::Result;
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
    pub fn holder(&self, tenant: &str, name: &str, is_able: bool) -> Result<Option<Peer>> {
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

    /// Frees the workspaces whose holders have ids that `match`.
    pub fn release_workspaces(&self, matches: impl Fn(&String) -> bool) -> Result<()> {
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
