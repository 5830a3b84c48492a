//! Finds the replica that a request is for, and passes the request on.
//!
//! A body cannot be sent twice. So the claim is read anew for each request, and a replica that has parked
//! the sandbox meanwhile passes the request on in its turn.

use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::header::{CONNECTION, HeaderValue};
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep};

use crate::cluster::{Cluster, Link, Peer};
use crate::error::{Error, Kind, Result};
use crate::http::{Broken, Request, Response};
use crate::proxy;
use crate::sandbox::{End, Phase};
use crate::server::Server;
use crate::visits::Visit;

/// Marks a client's request that a replica has passed on, and says how often that has happened.
const HOPS_HEADER: &str = "ravelin-hops";
const MOST_HOPS: u32 = 8;
/// How long a request waits for a replica that runs, but takes no connection.
const CONNECT_TIME: Duration = Duration::from_secs(10);
const RETRY_TIME: Duration = Duration::from_millis(50);
const LOST: &str = "the replica that ran it has ended without saving it";

pub enum Destination {
    /// With the `tenant` of the request's key, if it has one rather than a token.
    Sandbox {
        id: String,
        tenant: Option<String>,
    },
    Workspace {
        tenant: String,
        name: String,
    },
    /// That one if it still runs, and otherwise any.
    Replica(String),
    NotDraining,
}

pub enum Place {
    /// If the request is for a sandbox that is here, the visit keeps that from moving away.
    Here(Option<Visit>),
    Elsewhere(Peer),
}

pub enum Routed {
    Here(Request, Option<Visit>),
    Answered(Response),
}

/// A client can send the header too, so it counts only on a connection from a replica.
pub fn take_hops(request: &mut Request) -> Option<u32> {
    request.headers_mut().remove(HOPS_HEADER)?.to_str().ok()?.parse().ok()
}

impl Cluster {
    pub async fn direct(
        &self,
        server: &Arc<Server>,
        destination: &Destination,
        request: Request,
        hops: u32,
    ) -> Result<Routed> {
        let began = Instant::now();
        loop {
            let (problem, limit) = match self.place_of(server, destination).await? {
                Some(Place::Here(visit)) => return Ok(Routed::Here(request, visit)),
                Some(Place::Elsewhere(_)) if hops >= MOST_HOPS => return Err(Error::closing()),
                Some(Place::Elsewhere(peer)) => match self.links.to(&peer).await {
                    Ok(link) => {
                        return forward(server, link, request, hops).await.map(Routed::Answered);
                    }
                    // It may be ending, and its sandboxes are then free.
                    Err(error) => (error, CONNECT_TIME),
                },
                None => {
                    let why = "a sandbox of the workspace is still on another replica";
                    (Kind::Unavailable.because(why), server.options.drain_time + CONNECT_TIME)
                }
            };
            if began.elapsed() > limit {
                return Err(problem);
            }
            sleep(RETRY_TIME).await;
        }
    }

    /// Returns `None` if there is none yet.
    async fn place_of(
        &self,
        server: &Arc<Server>,
        destination: &Destination,
    ) -> Result<Option<Place>> {
        Ok(Some(match destination {
            Destination::Sandbox { id, tenant: None } => self.locate(server, id, None).await?,
            Destination::Sandbox { id, tenant: Some(tenant) } => {
                self.locate(server, id, Some(tenant)).await.map_err(Error::for_api)?
            }
            Destination::Workspace { tenant, name } => {
                return self.locate_workspace(server, tenant, name);
            }
            Destination::Replica(id) if *id != self.replicas.own => {
                self.replicas.find(id)?.map_or(Place::Here(None), Place::Elsewhere)
            }
            Destination::NotDraining if self.is_draining() => self.any_other()?,
            Destination::Replica(_) | Destination::NotDraining => Place::Here(None),
        }))
    }

    /// Returns `None` while one of the workspace's sandboxes has yet to leave a replica that is draining.
    pub fn locate_workspace(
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

    pub fn any_other(&self) -> Result<Place> {
        self.replicas.others()?.pop().map(Place::Elsewhere).ok_or_else(Error::closing)
    }

    /// Where the sandbox `id` is, once a replica has it. One that is unknown, or is not of `tenant`, counts
    /// as being here, so that it is refused as any server refuses it.
    pub async fn locate(
        &self,
        server: &Arc<Server>,
        id: &str,
        tenant: Option<&str>,
    ) -> Result<Place> {
        let is_allowed = |owner: &str| tenant.is_none_or(|it| it == owner);
        loop {
            if let Some(sandbox) = server.sandboxes.find(id) {
                if !is_allowed(&sandbox.tenant.name) {
                    return Ok(Place::Here(None));
                }
                let state = sandbox.until(|state| state.phase != Phase::Starting).await;
                match sandbox.visits.enter().filter(|_| state.end() != Some(&End::Parked)) {
                    Some(visit) => return Ok(Place::Here(Some(visit))),
                    None => sandbox.gone().await,
                }
            }
            let Some(claim) = self.claims.read(id)?.filter(|it| is_allowed(&it.facts.tenant))
            else {
                return match self.claims.read_lost(id)?.filter(|it| is_allowed(&it.facts.tenant)) {
                    Some(_) => Err(Error::gone(id, LOST)),
                    None => Ok(Place::Here(None)),
                };
            };
            match self.replicas.find(&claim.replica)?.filter(|_| !claim.is_released) {
                Some(peer) if peer.id != self.replicas.own => return Ok(Place::Elsewhere(peer)),
                Some(_) => {
                    // Whoever is just taking it up here, or letting it go, holds the lock.
                    let _lock = block_in_place(|| self.lock())?;
                    let is_still_own = self
                        .claims
                        .read(id)?
                        .is_some_and(|it| it.replica == claim.replica && !it.is_released);
                    if is_still_own && server.sandboxes.find(id).is_none() {
                        return Ok(Place::Here(None));
                    }
                }
                // On a replica that has no room, it is at least there to be paused or killed.
                None if self.find_home(server, id, true).await?
                    || self.find_home(server, id, false).await? => {}
                None => return Err(End::Parked.error(id)),
            }
        }
    }
}

async fn forward(server: &Server, link: Link, request: Request, hops: u32) -> Result<Response> {
    let send = async |mut request: Request| {
        request.headers_mut().insert(HOPS_HEADER, (hops + 1).into());
        link.send(request.map(|body| body.map_err(|_| Broken).boxed_unsync())).await
    };
    let mut response = proxy::relay(request, server.requests.enter(), send).await?;
    // A client without a token may not keep a connection open.
    if response.status() == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    Ok(response)
}
