//! Where a new sandbox starts: on the replica that was asked, or else on any other that has room. It is
//! the load balancer that spreads the requests, and readiness that keeps them from a full replica.

use std::sync::Arc;

use futures_util::future::join_all;
use serde_json::Value;

use crate::api::create::create_from;
use crate::cluster::{Call, Cluster, Peer};
use crate::config::Attempt;
use crate::error::{Error, Kind, Result};
use crate::replica::Place;
use crate::server::Server;
use crate::tenant::Tenant;

impl Cluster {
    /// Returns what a client needs to use the sandbox.
    pub async fn create(
        &self,
        server: &Arc<Server>,
        tenant: &Arc<Tenant>,
        attempt: Option<Attempt>,
        body: Vec<u8>,
    ) -> Result<Value> {
        let body = String::from_utf8(body)
            .map_err(|it| Kind::Invalid.because(format!("the request's JSON is wrong: {it}")))?;
        let call = |needs_room| {
            let (tenant, attempt, body) = (tenant.name.clone(), attempt.clone(), body.clone());
            Call::Create { tenant, attempt, body, needs_room }
        };
        // Only the replica that has the sandbox of an earlier try can give it again.
        if let Some(twin) = self.claims.twin(&tenant.name, attempt.as_ref())? {
            match self.locate(server, &twin, None).await {
                Ok(Place::Elsewhere(peer)) => return self.call(&peer, &call(false)).await?,
                Ok(Place::Here(Some(_visit))) => {
                    return create_from(server, tenant, attempt.clone(), body.as_bytes()).await;
                }
                _ => {}
            }
        }
        if let Some(created) =
            self.create_here(server, tenant, attempt.clone(), &body, true).await?
        {
            return Ok(created);
        }
        for peer in self.with_room().await? {
            if let Some(Some(created)) = self.call_unless_ended(&peer, &call(true)).await? {
                return Ok(created);
            }
        }
        Kind::Exhausted.fail("no replica has room for another sandbox; kill one, or add replicas")
    }

    /// Returns `None` if it `needs_room`, and this replica has none.
    pub async fn create_here(
        &self,
        server: &Arc<Server>,
        tenant: &Arc<Tenant>,
        attempt: Option<Attempt>,
        body: &str,
        needs_room: bool,
    ) -> Result<Option<Value>> {
        if needs_room && !self.has_room(server) {
            return Ok(None);
        }
        match create_from(server, tenant, attempt, body.as_bytes()).await {
            // Other requests have taken the room meanwhile.
            Err(error) if needs_room && error.message == server.sandboxes.full().message => {
                Ok(None)
            }
            created => created.map(Some),
        }
    }

    /// The other replicas that say so, in a random order.
    pub async fn with_room(&self) -> Result<Vec<Peer>> {
        let ask = async |peer| {
            matches!(self.call(&peer, &Call::HasRoom).await, Ok(Ok(true))).then_some(peer)
        };
        Ok(join_all(self.replicas.others()?.into_iter().map(ask))
            .await
            .into_iter()
            .flatten()
            .collect())
    }

    /// Fails if clients had better be sent to other replicas. If all are full, all are ready, since
    /// clients must still reach the sandboxes that they have.
    pub async fn check_ready(&self, server: &Server) -> Result<()> {
        if self.is_draining() {
            Err(Error::closing())
        } else if self.has_room(server) || self.with_room().await?.is_empty() {
            Ok(())
        } else {
            Kind::Unavailable.fail("this replica is full, and another has room")
        }
    }
}
