//! `GET /sandboxes`, and the pages of any list.

use std::num::NonZero;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use hyper::StatusCode;
use hyper::header::HeaderValue;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::view;
use crate::error::{Kind, Result};
use crate::http::{self, Query, Response};
use crate::sandbox::{Phase, Sandbox};
use crate::server::Server;
use crate::tenant::Tenant;

pub const PAGE: usize = 100;

/// A sandbox as a list has it.
#[derive(Serialize, Deserialize)]
pub struct Listed {
    pub id: String,
    created_at: DateTime<Utc>,
    shown: Value,
}

impl Listed {
    pub fn of(sandbox: &Sandbox) -> Self {
        Self {
            id: sandbox.id.clone(),
            created_at: sandbox.created_at,
            shown: view::summary(sandbox),
        }
    }
}

/// The tenant's sandboxes in this server. It waits for those that are just coming from another.
pub async fn local(server: &Server, tenant: &Tenant) -> Vec<Listed> {
    let mut found = Vec::new();
    for sandbox in server.sandboxes.of(tenant).iter().filter(|it| it.has_started()) {
        if sandbox.until(|state| state.phase != Phase::Starting).await.is_alive() {
            found.push(Listed::of(sandbox));
        }
    }
    found
}

/// Only the second version has pages, and paused sandboxes.
pub async fn list(
    server: &Server,
    tenant: &Tenant,
    query: &Query,
    is_paged: bool,
) -> Result<Response> {
    let filter = Filter::new(query, is_paged)?;
    let is_ascending = match query.get("order") {
        None | Some("desc") => false,
        Some("asc") => true,
        Some(_) => return Kind::Invalid.fail("order must be asc or desc"),
    };
    let found = match &server.cluster {
        Some(cluster) => cluster.list(server, tenant).await?,
        None => local(server, tenant).await,
    };
    let found = found.into_iter().filter(|it| filter.admits(it)).map(Arc::new).collect();
    let limit = if is_paged { PAGE } else { usize::MAX };
    page(
        found,
        query,
        limit,
        is_ascending,
        |it| (it.created_at.timestamp_micros(), &it.id),
        |it| it.shown.clone(),
    )
}

/// The page of `found` that `query` asks for. `place` gives the sort key of an item.
pub fn page<T>(
    mut found: Vec<Arc<T>>,
    query: &Query,
    default_limit: usize,
    is_ascending: bool,
    place: fn(&T) -> (i64, &str),
    show: fn(&T) -> Value,
) -> Result<Response> {
    let limit = query.parse::<NonZero<usize>>("limit")?.map_or(default_limit, NonZero::get);
    // A token is the sort key of the last item shown, so it stays valid once that has gone.
    let last = query.get("nextToken").map(|token| {
        let place = token.split_once('-').and_then(|(time, id)| Some((time.parse().ok()?, id)));
        place.ok_or_else(|| Kind::Invalid.because("nextToken is not one of this server's"))
    });
    let last = last.transpose()?;

    found.retain(|it| {
        last.is_none_or(|last| if is_ascending { place(it) > last } else { place(it) < last })
    });
    found.sort_by(|one, other| place(one).cmp(&place(other)));
    if !is_ascending {
        found.reverse();
    }
    let (page, rest) = found.split_at(limit.min(found.len()));
    let mut response = http::json(StatusCode::OK, &page.iter().map(|it| show(it)).collect());
    if let Some((time, id)) = page.last().filter(|_| !rest.is_empty()).map(|it| place(it))
        && let Ok(token) = HeaderValue::try_from(format!("{time}-{id}"))
    {
        response.headers_mut().insert("x-next-token", token);
    }
    Ok(response)
}

struct Filter<'a> {
    metadata: Vec<(String, String)>,
    states: Vec<&'a str>,
    template: Option<&'a str>,
    started_after: Option<DateTime<Utc>>,
}

impl<'a> Filter<'a> {
    fn new(query: &'a Query, shows_paused: bool) -> Result<Self> {
        let states =
            query.get("state").unwrap_or(if shows_paused { "running,paused" } else { "running" });
        let states: Vec<_> = states.split(',').collect();
        if states.iter().any(|state| !matches!(*state, "running" | "paused")) {
            return Kind::Invalid.fail("a state must be running or paused");
        }
        // `metadata` is a query within the query, and the SDK escapes each name and value once more.
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let pairs = form_urlencoded::parse(query.get("metadata").unwrap_or_default().as_bytes());
        let metadata = pairs.map(|(name, value)| (decode(&name), decode(&value))).collect();
        let started_after = query.parse("startedAfter")?;
        Ok(Self { metadata, states, template: query.get("template"), started_after })
    }

    fn admits(&self, Listed { created_at, shown, .. }: &Listed) -> bool {
        self.states.iter().any(|state| shown["state"] == *state)
            && self.template.is_none_or(|name| shown["templateID"] == name)
            && self.started_after.is_none_or(|time| *created_at >= time)
            && self.metadata.iter().all(|(name, value)| shown["metadata"][name] == *value)
    }
}
