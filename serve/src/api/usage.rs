//! The routes that report what sandboxes use.

use std::sync::Arc;

use hyper::StatusCode;
use serde_json::{Map, Value, json};

use super::view;
use crate::cluster::Call;
use crate::error::Result;
use crate::http::{self, Query, Response};
use crate::sandbox::{Sample, Sandbox};
use crate::server::Server;
use crate::sync::lock;
use crate::tenant::Tenant;

pub async fn of_one(sandbox: &Arc<Sandbox>, query: &Query) -> Result<Response> {
    let span = query.parse("start")?.unwrap_or(0)..=query.parse("end")?.unwrap_or(i64::MAX);
    sandbox.measure().await?;
    let history = lock(&sandbox.history);
    let samples = history.0.iter().filter(|it| span.contains(&it.time.timestamp()));
    Ok(http::json(StatusCode::OK, &samples.map(show).collect()))
}

/// The latest sample of each sandbox. Sandboxes that have ended are left out.
pub async fn of_many(server: &Server, tenant: &Tenant, query: &Query) -> Result<Response> {
    let ids = query.get("sandbox_ids").unwrap_or_default();
    let mut all = latest(server, tenant, ids).await;
    if let Some(cluster) = &server.cluster {
        let call = Call::Measure { tenant: tenant.name.clone(), ids: ids.into() };
        all.extend(cluster.call_all::<Map<_, _>>(&call).await?.into_iter().flatten());
    }
    Ok(http::json(StatusCode::OK, &json!({ "sandboxes": all })))
}

/// For those of the `ids`, which have commas between them, that are in this server.
pub async fn latest(server: &Server, tenant: &Tenant, ids: &str) -> Map<String, Value> {
    let mut latest = Map::new();
    for id in ids.split(',') {
        if let Ok(sandbox) = server.sandboxes.require_of(tenant, id)
            && sandbox.measure().await.is_ok()
        {
            latest.extend(lock(&sandbox.history).0.back().map(|it| (id.into(), show(it))));
        }
    }
    latest
}

fn show(Sample { time, usage, load }: &Sample) -> Value {
    json!({
        "timestamp": view::time(*time),
        "timestampUnix": time.timestamp(),
        "cpuCount": usage.cpus,
        "cpuUsedPct": (load * 100.0).round() / 100.0,
        "memTotal": usage.memory,
        "memUsed": usage.memory_used,
        "memCache": usage.memory_in_files,
        "diskTotal": usage.disk,
        "diskUsed": usage.disk_used,
    })
}
