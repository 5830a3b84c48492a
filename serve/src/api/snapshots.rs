//! The routes that make and list snapshots. `create` starts a sandbox from one.

use std::sync::Arc;

use hyper::StatusCode;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::list::{PAGE, page};
use super::{check_name, read_bytes, refuse_unknown};
use crate::config::Attempt;
use crate::error::{Kind, Result};
use crate::http::{self, Query, Request, Response};
use crate::sandbox::{Purpose, Sandbox};
use crate::secret;
use crate::server::Server;
use crate::snapshots::{Snapshot, id_of, untagged};
use crate::store::Role;
use crate::tenant::Tenant;

#[derive(Deserialize)]
struct SnapshotRequest {
    name: Option<String>,
    memory: Option<bool>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

pub async fn create(
    server: &Arc<Server>,
    sandbox: Arc<Sandbox>,
    request: Request,
) -> Result<Response> {
    let (tenant, headers) = (sandbox.tenant.clone(), request.headers().clone());
    let body = read_bytes(server, request).await?;
    let SnapshotRequest { name, memory, rest } = http::parse_json(&body)?;
    refuse_unknown(&rest)?;
    let name = name.filter(|name| !name.is_empty());
    if let Some(name) = &name {
        check_name(server, "snapshot", name)?;
        if tenant.catalog.names().contains(untagged(name)) {
            return Kind::Conflict.fail(format!("'{name}' is a template; choose another name"));
        }
    }
    let attempt = Attempt::of(&headers, &sandbox.id, &body);
    if let Some(attempt) = &attempt {
        for earlier in tenant.snapshots.all() {
            if attempt.repeats(earlier.attempt.as_ref())? {
                return Ok(http::json(StatusCode::CREATED, &show(&earlier)));
            }
        }
    }
    let is_named = name.is_some();
    let id = id_of(&name.unwrap_or_else(|| secret::random_hex(10)));
    // In a task of its own, a snapshot that is on disk gets listed even if the client hangs up.
    let create = tokio::spawn(async move {
        let mut saved =
            sandbox.copy(Purpose::Snapshot { has_memory: memory.unwrap_or(true) }).await?;
        saved.record.role = Role::Snapshot { id, is_named, attempt };
        let snapshot = Snapshot::of(saved.keep().await?).expect("it has the role of one");
        let response = http::json(StatusCode::CREATED, &show(&snapshot));
        tenant.add_snapshot(snapshot).map(|()| response)
    });
    create.await?
}

/// Newest first. A name without a tag matches all of its tags.
pub fn list(tenant: &Tenant, query: &Query) -> Result<Response> {
    let mut found = tenant.snapshots.all();
    found.retain(|it| {
        query.get("sandboxID").is_none_or(|id| id == it.sandbox_id)
            && query.get("name").is_none_or(|name| name == it.id || name == untagged(&it.id))
    });
    page(found, query, PAGE, false, |it| (it.saved_at.timestamp_micros(), &it.id), show)
}

fn show(snapshot: &Snapshot) -> Value {
    let names = Vec::from_iter(snapshot.is_named.then_some(&snapshot.id));
    json!({ "snapshotID": snapshot.id, "names": names })
}
