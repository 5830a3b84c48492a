//! Lists a tenant's sandboxes on all replicas, and misses none that is just moving between two.

use std::collections::BTreeMap;

use tokio::task::block_in_place;

use crate::api::list::{Listed, local};
use crate::cluster::{Call, Cluster};
use crate::error::Result;
use crate::lifecycle::restored;
use crate::server::Server;
use crate::store::Role;
use crate::tenant::Tenant;

type Found = BTreeMap<String, Listed>;

impl Cluster {
    /// A sandbox that moves is on its old replica, then on disk, and then on its new one. The search takes
    /// the same order.
    pub async fn list(&self, server: &Server, tenant: &Tenant) -> Result<Vec<Listed>> {
        let mut missing = Vec::from_iter(self.claims.of(&tenant.name)?.into_iter().map(|it| it.0));
        let mut found = self.on_replicas(server, tenant).await?;
        missing.retain(|id| !found.contains_key(id));
        if !missing.is_empty() {
            found.extend(block_in_place(|| on_disk(server, &missing))?);
        }
        if missing.iter().any(|id| !found.contains_key(id)) {
            found.extend(self.on_replicas(server, tenant).await?);
        }
        Ok(found.into_values().collect())
    }

    async fn on_replicas(&self, server: &Server, tenant: &Tenant) -> Result<Found> {
        let call = Call::List { tenant: tenant.name.clone() };
        let (own, others) =
            tokio::join!(local(server, tenant), self.call_all::<Vec<Listed>>(&call));
        Ok(others?.into_iter().flatten().chain(own).map(|it| (it.id.clone(), it)).collect())
    }
}

fn on_disk(server: &Server, ids: &[String]) -> Result<Found> {
    let (store, mut found) = (server.require_store()?, Found::new());
    let images = store.kept()?;
    for id in ids {
        if let Some(saved) = store.images_of(id, &images).unwrap_or_default().pop()
            && let Role::Sandbox(own) = &saved.record.role
        {
            let (sandbox, _) = restored(server, &saved.record)?;
            own.paused_at.into_iter().for_each(|since| sandbox.change(|state| state.pause(since)));
            found.insert(id.clone(), Listed::of(&sandbox));
        }
    }
    Ok(found)
}
