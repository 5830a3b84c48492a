//! The routes that manage sandboxes. The router has checked the key, and found its tenant.

mod builds;
mod cluster;
mod create;
mod fork;
mod list;
mod logs;
pub mod mcp;
pub mod metrics;
mod network;
mod secrets;
mod snapshots;
mod templates;
mod usage;
mod view;
mod volumes;

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::error::{Error, Kind, Result};
use super::http::{self, Query, Request, Response};
use crate::build::uploads;
use crate::config::Config;
use crate::http::not_served;
use crate::interpreter;
use crate::sandbox::{End, Sandbox};
use crate::server::Server;
use crate::snapshots::untagged;
use crate::tenant::Tenant;

/// A sandbox keeps much of its create request, so the API's bodies have a lower limit than others.
const MAX_BODY: u64 = 1 << 20;
const MAX_NAME: usize = 128;

/// The first names in the paths of E2B's API, served or not.
const SUBJECTS: [&str; 7] =
    ["sandboxes", "templates", "default-templates", "snapshots", "volumes", "secrets", "unstable"];

/// Whether `path` is in E2B's API.
pub fn has(path: &str) -> bool {
    names(path).first().is_some_and(|subject| SUBJECTS.contains(subject))
}

/// Without the version, which changes nothing here.
fn names(path: &str) -> Vec<&str> {
    let path = ["/v2/", "/v3/"].iter().find_map(|it| path.strip_prefix(it)).unwrap_or(path);
    path.split('/').filter(|name| !name.is_empty()).collect()
}

fn decoded(name: &str) -> Cow<'_, str> {
    percent_decode_str(name).decode_utf8_lossy()
}

/// What a request is about, as far as that decides which replica of a cluster answers it.
pub enum Topic<'a> {
    Sandbox(&'a str),
    /// The build with this id has been started.
    Build(&'a str),
    StartOfBuild,
}

pub fn topic(path: &str) -> Option<Topic<'_>> {
    match names(path)[..] {
        ["sandboxes", id, ..] => Some(Topic::Sandbox(id)),
        ["templates", _, "builds", _] => Some(Topic::StartOfBuild),
        ["templates", _, "builds", id, _] => Some(Topic::Build(id)),
        _ => None,
    }
}

pub async fn answer(
    server: &Arc<Server>,
    tenant: &Arc<Tenant>,
    request: Request,
) -> Result<Response> {
    let (method, uri, query) =
        (request.method().clone(), request.uri().clone(), Query::of(&request));
    let find = |id| server.sandboxes.require_of(tenant, id);
    let answer = async {
        match (method.as_str(), &names(uri.path())[..]) {
            ("POST", ["sandboxes"]) => create::create(server, tenant, request).await,
            ("GET", ["sandboxes"]) => {
                list::list(server, tenant, &query, uri.path().starts_with("/v2/")).await
            }
            ("GET", ["sandboxes", "metrics"]) => usage::of_many(server, tenant, &query).await,
            ("GET", ["sandboxes", id]) => {
                Ok(http::json(StatusCode::OK, &view::details(server, &*find(id)?)))
            }
            ("DELETE", ["sandboxes", id]) => kill(&*find(id)?).await,
            ("GET", ["sandboxes", id, "metrics"]) => usage::of_one(&find(id)?, &query).await,
            ("POST", ["sandboxes", id, "connect" | "resume"]) => {
                connect(server, &find(id)?, read(server, request).await?).await
            }
            ("POST", ["sandboxes", id, "pause"]) => {
                pause(&find(id)?, read(server, request).await?).await
            }
            ("POST", ["sandboxes", id, "fork"]) => fork::fork(server, find(id)?, request).await,
            ("POST", ["sandboxes", id, "snapshots"]) => {
                snapshots::create(server, find(id)?, request).await
            }
            ("GET", ["snapshots"]) => snapshots::list(tenant, &query),
            ("GET", ["sandboxes", id, "logs"]) => {
                logs::of_sandbox(&*find(id)?, &query, uri.path().starts_with("/v2/"))
            }
            ("PUT", ["sandboxes", id, "network"]) => {
                network::update(server, &*find(id)?, read(server, request).await?).await
            }
            ("POST", ["sandboxes", id, "timeout"]) => {
                set_timeout(&*find(id)?, read(server, request).await?)
            }
            ("POST", ["sandboxes", id, "refreshes"]) => {
                refresh(&*find(id)?, read(server, request).await?)
            }
            ("PUT", ["sandboxes", id, "paused-retention"]) => {
                set_retention(&*find(id)?, read(server, request).await?).await
            }
            (_, ["templates", rest @ ..]) => about_templates(server, tenant, rest, request).await,
            ("POST", ["secrets"]) => {
                secrets::create(server, tenant, read(server, request).await?).await
            }
            ("GET", ["secrets"]) => secrets::list(tenant, &query),
            ("GET", ["secrets", key]) => secrets::get(tenant, key, &query),
            ("POST", ["secrets", key]) => {
                secrets::update(server, tenant, key, read(server, request).await?).await
            }
            ("DELETE", ["secrets", key]) => secrets::delete(server, tenant, key).await,
            ("POST", ["volumes"]) => volumes::create(server, tenant, read(server, request).await?),
            ("GET", ["volumes"]) => volumes::list(tenant),
            ("GET", ["volumes", id]) => volumes::get(server, tenant, id),
            ("DELETE", ["volumes", id]) => volumes::delete(server, tenant, id),
            (_, ["sandboxes"] | ["sandboxes", _]) => Err(not_served(Kind::WrongMethod, &request)),
            // The SDK would take a 404 to mean that the sandbox or the template is missing.
            _ => Err(not_served(Kind::NotServed, &request)),
        }
    };
    // A sandbox that ends during the request is reported as missing.
    answer.await.map_err(Error::for_api)
}

/// `names` are those that follow `templates` in the path.
async fn about_templates(
    server: &Arc<Server>,
    tenant: &Arc<Tenant>,
    names: &[&str],
    request: Request,
) -> Result<Response> {
    let (method, query) = (request.method().clone(), Query::of(&request));
    let names = Vec::from_iter(names.iter().map(|it| decoded(it)));
    match (method.as_str(), &Vec::from_iter(names.iter().map(|it| &**it))[..]) {
        ("POST", []) if request.uri().path().starts_with("/v3/") => {
            builds::request(server, tenant, read(server, request).await?)
        }
        ("GET", []) => templates::list(server, tenant, &query),
        ("GET", ["aliases", name]) => templates::alias(server, tenant, name),
        ("POST", ["tags"]) => templates::assign_tags(server, tenant, read(server, request).await?),
        ("DELETE", ["tags"]) => {
            templates::remove_tags(server, tenant, read(server, request).await?)
        }
        ("GET", [name]) => templates::get(server, tenant, name),
        ("DELETE", [name]) => templates::delete(server, tenant, name),
        ("GET", [name, "tags"]) => templates::list_tags(server, tenant, name),
        ("GET", [_, "files", hash]) => uploads::link(server, tenant, hash, &request),
        ("GET", [name, "builds"]) => templates::list_builds(server, tenant, name, &query),
        ("POST", [name, "builds", id]) => {
            builds::start(server, tenant, name, id, &read_bytes(server, request).await?)
        }
        ("GET", [name, "builds", id, "status"]) => builds::status(tenant, name, id, &query),
        ("GET", [name, "builds", id, "logs"]) => builds::log(tenant, name, id, &query),
        _ => Err(not_served(Kind::NotServed, &request)),
    }
}

async fn read_bytes(server: &Server, request: Request) -> Result<Vec<u8>> {
    http::read_all(request.into_body(), server.options.max_request.min(MAX_BODY)).await
}

async fn read<T: DeserializeOwned>(server: &Server, request: Request) -> Result<T> {
    http::parse_json(&read_bytes(server, request).await?)
}

/// Fails if any of these fields asks for something. Ignoring one could leave a sandbox more open
/// than its client believes.
fn refuse_unknown(fields: &Map<String, Value>) -> Result<()> {
    let asks = |value: &Value| match value {
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        other => !other.is_null(),
    };
    let Some((name, _)) = fields.iter().find(|(_, value)| asks(value)) else { return Ok(()) };
    Kind::Invalid.fail(format!("{name:.100} is not served by Ravelin; leave it out"))
}

fn seconds(count: u32) -> Duration {
    Duration::from_secs(count.into())
}

/// Answers only when nothing is left of the sandbox.
async fn kill(sandbox: &Sandbox) -> Result<Response> {
    sandbox.end(End::Killed);
    sandbox.gone().await;
    Ok(http::no_content())
}

fn check_name(server: &Server, what: &str, name: &str) -> Result<()> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-/".contains(&byte);
    let is_part = |part: &str| {
        part.starts_with(|it: char| it.is_ascii_alphanumeric()) && part.bytes().all(is_plain)
    };
    if name.len() > MAX_NAME || !name.splitn(2, ':').all(is_part) {
        return Kind::Invalid.fail(format!(
            "a {what}'s name is NAME or NAME:TAG, of at most {MAX_NAME} letters, digits, dots, dashes, slashes and underscores"
        ));
    }
    match server.templates.has(untagged(name)) || untagged(name) == interpreter::TEMPLATE {
        true => Kind::Conflict
            .fail(format!("'{name}' is a template of the server; choose another name")),
        false => Ok(()),
    }
}

#[derive(Deserialize)]
struct Pause {
    memory: Option<bool>,
}

async fn pause(sandbox: &Arc<Sandbox>, Pause { memory }: Pause) -> Result<Response> {
    match sandbox.pause(memory.unwrap_or(true)).await? {
        true => Ok(http::no_content()),
        false => Kind::Conflict.fail(format!("sandbox {} is already paused", sandbox.id)),
    }
}

#[derive(Deserialize)]
struct Connect {
    timeout: Option<u32>,
    memory: Option<bool>,
    #[serde(rename = "memoryMB")]
    megabytes: Option<u64>,
    #[serde(rename = "cpuCount")]
    cpus: Option<u64>,
    #[serde(rename = "autoPause")]
    pauses_itself: Option<bool>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

/// Resumes a paused sandbox. A running sandbox has its timeout extended, but never shortened.
async fn connect(server: &Server, sandbox: &Arc<Sandbox>, asked: Connect) -> Result<Response> {
    refuse_unknown(&asked.rest)?;
    // The options for resuming mean nothing to a running sandbox.
    if sandbox.state().is_paused() {
        let size = sandbox.size();
        if asked.megabytes.is_some_and(|it| it != size.memory >> 20)
            || asked.cpus.is_some_and(|it| it != u64::from(size.cpus))
        {
            return Kind::Invalid.fail("changing the size of a sandbox is not served");
        }
        if asked.pauses_itself.is_some_and(|it| it != sandbox.config.pauses_itself) {
            return Kind::Invalid.fail("changing autoPause is not served; set it on create");
        }
    }
    let left = asked.timeout.map_or(Config::DEFAULT_TIMEOUT, seconds);
    let was_paused = sandbox.resume(left, asked.memory.unwrap_or(true)).await?;
    let status = if was_paused { StatusCode::CREATED } else { StatusCode::OK };
    extend(sandbox, left);
    Ok(http::json(status, &view::access(server, sandbox)))
}

fn extend(sandbox: &Sandbox, left: Duration) {
    sandbox.change(|state| state.end_at = state.end_at.max(sandbox.deadline(left)));
}

#[derive(Deserialize)]
struct Timeout {
    timeout: u32,
}

fn set_timeout(sandbox: &Sandbox, Timeout { timeout }: Timeout) -> Result<Response> {
    sandbox.change(|state| state.end_at = sandbox.deadline(seconds(timeout)));
    Ok(http::no_content())
}

#[derive(Deserialize)]
struct Refresh {
    duration: Option<u32>,
}

fn refresh(sandbox: &Sandbox, Refresh { duration }: Refresh) -> Result<Response> {
    extend(sandbox, duration.map_or(Config::DEFAULT_TIMEOUT, seconds));
    Ok(http::no_content())
}

#[derive(Deserialize)]
struct Retention {
    #[serde(rename = "pausedRetentionSeconds")]
    retention: Option<u32>,
}

async fn set_retention(sandbox: &Sandbox, Retention { retention }: Retention) -> Result<Response> {
    sandbox.set_retention(retention.map(seconds)).await.map(|()| http::no_content())
}
