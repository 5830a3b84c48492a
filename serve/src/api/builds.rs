//! The routes that begin a template's build, and follow it.

use std::num::NonZero;
use std::sync::Arc;

use hyper::StatusCode;
use serde::Deserialize;
use serde_json::json;

use super::{check_name, create, logs};
use crate::build::{self, Plan};
use crate::catalog::{Build, Status};
use crate::error::{Error, Kind, Result};
use crate::http::{self, Query, Response};
use crate::secret;
use crate::server::Server;
use crate::snapshots::{DEFAULT_TAG, untagged};
use crate::starter::Recipe;
use crate::tenant::Tenant;

const MOST_TEMPLATES: usize = 256;
/// Those that run, and those that wait for their turn.
const MOST_UNDER_WAY: usize = 64;
pub const MOST_TAGS: usize = 64;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NewBuild {
    name: Option<String>,
    alias: Option<String>,
    tags: Option<Vec<String>>,
    cpu_count: Option<NonZero<u16>>,
    #[serde(rename = "memoryMB")]
    megabytes: Option<u32>,
}

/// `POST /v3/templates`.
pub fn request(server: &Server, tenant: &Tenant, asked: NewBuild) -> Result<Response> {
    server.require_store()?;
    let reference = asked.name.or(asked.alias).unwrap_or_default();
    check_name(server, "template", &reference)?;
    let name = untagged(&reference);
    if ["tags", "aliases"].contains(&name) {
        return Kind::Invalid
            .fail(format!("'{name}' is a word of the API's paths; choose another name"));
    }
    if tenant.snapshots.all().iter().any(|it| untagged(&it.id) == name) {
        return Kind::Conflict.fail(format!("'{name}' is a snapshot; choose another name"));
    }
    let mut tags = asked.tags.unwrap_or_default();
    tags.splice(..0, reference.split_once(':').map(|it| it.1.into()));
    tags.extend(tags.is_empty().then(|| DEFAULT_TAG.into()));
    check_tags(&tags)?;
    let (memory, cpus) = create::size(asked.megabytes, asked.cpu_count)?;
    let build = Build::new(
        secret::random_uuid(),
        name.into(),
        &tags,
        Recipe { memory, cpus, ..Recipe::default() },
    );
    let body = json!({
        "templateID": name, "buildID": build.id, "public": false,
        "names": [name], "aliases": [name], "tags": tags,
    });
    let names = tenant.catalog.names();
    if names.len() >= MOST_TEMPLATES && !names.contains(name) {
        return Kind::Exhausted
            .fail(format!("this key has {MOST_TEMPLATES} built templates; delete some"));
    }
    tenant.change_builds(|builds| {
        builds.push(build);
        Ok(http::json(StatusCode::ACCEPTED, &body))
    })
}

pub fn check_tags(tags: &[String]) -> Result<()> {
    match tags.len() <= MOST_TAGS && tags.iter().all(|it| ravelin_spec::is_name(it)) {
        true => Ok(()),
        false => Kind::Invalid.fail(format!(
            "a build has at most {MOST_TAGS} tags, each of at most 64 letters, digits, dots, dashes and underscores"
        )),
    }
}

fn missing(name: &str, id: &str) -> Error {
    Kind::Missing.because(format!("build {id:.64} of the template '{name:.200}' not found"))
}

/// `POST /v2/templates/NAME/builds/ID`.
pub fn start(
    server: &Arc<Server>,
    tenant: &Arc<Tenant>,
    name: &str,
    id: &str,
    body: &[u8],
) -> Result<Response> {
    let plan = Plan::parse(tenant, body)?;
    let begin = tenant.change_builds(|builds| {
        if builds.iter().filter(|it| it.status == Status::Building).count() >= MOST_UNDER_WAY {
            return Kind::Exhausted
                .fail(format!("{MOST_UNDER_WAY} builds are under way; wait for some"));
        }
        let build = builds.iter_mut().find(|it| it.name == name && it.id == id);
        let build = build.ok_or_else(|| missing(name, id))?;
        if build.status != Status::Waiting {
            return Kind::Conflict.fail(format!("build {id} has been started already"));
        }
        build.set_status(Status::Building);
        build.replica = server.cluster.as_ref().map(|it| it.replicas.own.clone());
        Ok(build.clone())
    });
    tokio::spawn(build::run(server.clone(), tenant.clone(), begin?, plan));
    Ok(http::json(StatusCode::ACCEPTED, &json!({})))
}

fn require(tenant: &Tenant, name: &str, id: &str) -> Result<Build> {
    tenant.catalog.find(|it| it.name == name && it.id == id).ok_or_else(|| missing(name, id))
}

pub fn status(tenant: &Tenant, name: &str, id: &str, query: &Query) -> Result<Response> {
    let build = require(tenant, name, id)?;
    let entries = logs::select(&build.log, query, query.parse("logsOffset")?.unwrap_or(0))?;
    let mut body = json!({
        "templateID": name, "buildID": id, "status": build.status, "logs": [], "logEntries": entries,
    });
    if let Some(reason) = build.reason {
        body["reason"] = json!(reason);
    }
    Ok(http::json(StatusCode::OK, &body))
}

pub fn log(tenant: &Tenant, name: &str, id: &str, query: &Query) -> Result<Response> {
    let entries = logs::select(&require(tenant, name, id)?.log, query, 0)?;
    Ok(http::json(StatusCode::OK, &json!({ "logs": entries })))
}
