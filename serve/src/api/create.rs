//! `POST /sandboxes`.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::sync::Arc;

use hyper::StatusCode;
use hyper::header::{CONNECTION, HeaderValue};
use ravelin_sandbox::Command;
use ravelin_spec::Limits;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::volumes::{self, MountRequest};
use super::{network, read_bytes, refuse_unknown, seconds, view};
use crate::config::{Attempt, Config};
use crate::error::{Error, Kind, Result};
use crate::header_rules::{self, AskedRules};
use crate::http::{self, Request, Response};
use crate::lifecycle::{self, Start};
use crate::sandbox::{Phase, Sandbox, new_id};
use crate::server::Server;
use crate::snapshots::untagged;
use crate::starter::Starter;
use crate::store::{Record, Saved};
use crate::template::BASE;
use crate::tenant::Tenant;
use crate::warm;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CreateRequest {
    #[serde(rename = "templateID")]
    template: Option<String>,
    timeout: Option<u32>,
    cpu_count: Option<NonZero<u16>>,
    #[serde(rename = "memoryMB")]
    megabytes: Option<u32>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<Switch>,
    paused_retention_seconds: Option<u32>,
    #[serde(rename = "allow_internet_access", alias = "allowInternetAccess")]
    allows_internet: Option<bool>,
    network: Option<Network>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    volume_mounts: Option<Vec<MountRequest>>,
    /// E2B ignores it too: a sandbox always needs its token.
    #[serde(rename = "secure")]
    _secure: Option<bool>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Deserialize)]
struct Switch {
    enabled: bool,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Network {
    #[serde(skip_serializing_if = "Option::is_none")]
    allow_out: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    deny_out: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    mask_request_host: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    rules: Option<AskedRules>,
    allow_public_traffic: Option<bool>,
    expose_localhost_ports: Option<bool>,
    #[serde(flatten, skip_serializing)]
    rest: Map<String, Value>,
}

pub async fn create(
    server: &Arc<Server>,
    tenant: &Arc<Tenant>,
    request: Request,
) -> Result<Response> {
    let headers = request.headers().clone();
    let body = read_bytes(server, request).await?;
    let attempt = Attempt::of(&headers, "sandbox", &body);
    let Some(cluster) = &server.cluster else {
        return Ok(http::json(
            StatusCode::CREATED,
            &create_from(server, tenant, attempt, &body).await?,
        ));
    };
    let created = cluster.create(server, tenant, attempt, body).await?;
    let mut response = http::json(StatusCode::CREATED, &created);
    // A client that kept its connection would put all of its sandboxes on one replica.
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    Ok(response)
}

/// Creates the sandbox in this server, and returns what a client needs to use it.
pub async fn create_from(
    server: &Arc<Server>,
    tenant: &Arc<Tenant>,
    attempt: Option<Attempt>,
    body: &[u8],
) -> Result<Value> {
    let asked: CreateRequest = http::parse_json(body)?;
    let name = asked.template.as_deref().filter(|name| !name.is_empty()).unwrap_or(BASE).to_owned();
    let starter = server.starter(tenant, &name)?;
    let mut config = asked.into_config(server, tenant)?;
    (config.template, config.attempt) = (name.clone(), attempt);
    let mut saved = None;
    match &starter {
        Some(starter) => {
            config.template = untagged(&name).into();
            starter.recipe.complete(&mut config);
        }
        None => {
            let snapshot =
                tenant.snapshots.find(&name).ok_or_else(|| server.no_template(tenant, &name))?;
            inherit(
                &mut config,
                &saved.insert(Arc::new(Saved::read(snapshot.image.clone()).await?)).record,
            );
        }
    }
    let template = server.apply_policy(tenant, &mut config)?;
    network::check(&template, &config.narrowing)?;
    let started = match &starter {
        Some(starter) => start_from(server, tenant, starter, config).await?,
        None => start(server, tenant, config, saved).await??,
    };
    Ok(started)
}

async fn start_from(
    server: &Arc<Server>,
    tenant: &Arc<Tenant>,
    starter: &Arc<Starter>,
    config: Config,
) -> Result<Value> {
    let origin = || async {
        warm::origin(server, starter, None).await.map_err(|error| Error {
            message: format!("the template '{}' did not start: {}", config.template, error.message),
            kind: if error.kind == Kind::Exhausted { error.kind } else { Kind::Internal },
        })
    };
    let saved = origin().await?;
    let mut started = start(server, tenant, config.clone(), saved.clone()).await?;
    if started.as_ref().is_err_and(|it| it.kind == Kind::Internal)
        && let Some(saved) = saved
        && warm::is_stale(server, starter, &saved).await
    {
        starter.forget(&saved).await;
        started = start(server, tenant, config.clone(), origin().await?).await?;
    }
    started.inspect(|_| starter.count_use(&tenant.name))
}

/// The outer error is a refusal to try, and the inner one is that of a sandbox that did not start.
pub async fn start(
    server: &Arc<Server>,
    tenant: &Arc<Tenant>,
    mut config: Config,
    saved: Option<Arc<Saved>>,
) -> Result<Result<Value>> {
    let id = new_id();
    config.add_standard_env(&id);
    let (new, orders) = Sandbox::new(id, tenant.clone(), config);
    let new = Arc::new(new);
    let sandbox = server.admit(&new).await?.unwrap_or_else(|| {
        let start = saved.map_or(Start::Boot, Start::Copy);
        tokio::spawn(lifecycle::run(server.clone(), new.clone(), orders, start));
        new
    });
    Ok(once_started(server, &sandbox).await)
}

/// A snapshot stands in for a template, so it passes on neither metadata nor network rules.
pub fn inherit(config: &mut Config, snapshot: &Record) {
    let source = &snapshot.config;
    (config.template, config.policy) = (source.template.clone(), source.policy.clone());
    config.policy_file.clone_from(&source.policy_file);
    (config.image, config.cwd, config.user) =
        (source.image.clone(), source.cwd.clone(), source.user.clone());
    // It cannot be restored with fewer mounts than it had.
    let is_replaced = |path: &String| config.volumes.iter().any(|it| it.path == *path);
    let kept = Vec::from_iter(source.volumes.iter().filter(|it| !is_replaced(&it.path)).cloned());
    config.volumes.extend(kept);
    (config.memory, config.cpus) = (config.memory.or(source.memory), config.cpus.or(source.cpus));
    for (name, value) in source.env_for_copy(&snapshot.sandbox_id) {
        config.env.entry(name).or_insert(value);
    }
}

/// Waits for the start, and returns what a client needs to use the sandbox.
pub async fn once_started(server: &Server, sandbox: &Sandbox) -> Result<Value> {
    match sandbox.until(|state| state.phase != Phase::Starting).await.end() {
        Some(end) if !sandbox.has_started() => {
            volumes::check_mounted(&sandbox.config.volumes, end.explanation())?;
            Kind::Internal.fail(format!("the sandbox did not start: {}", end.explanation()))
        }
        _ => Ok(view::access(server, sandbox)),
    }
}

/// The memory in bytes, and the processors.
pub fn size(
    megabytes: Option<u32>,
    cpus: Option<NonZero<u16>>,
) -> Result<(Option<u64>, Option<f64>)> {
    let memory = megabytes.map(|count| u64::from(count) << 20);
    if memory.is_some_and(|bytes| bytes < Limits::LEAST_MEMORY) {
        let least = Limits::LEAST_MEMORY >> 20;
        return Kind::Invalid.fail(format!("memoryMB must be at least {least}"));
    }
    Ok((memory, cpus.map(|count| f64::from(count.get()).min(*Limits::CPUS.end()))))
}

impl CreateRequest {
    fn into_config(self, server: &Server, tenant: &Tenant) -> Result<Config> {
        let (memory, cpus) = size(self.megabytes, self.cpu_count)?;
        let (mut network, env) =
            (self.network.unwrap_or_default(), self.env_vars.unwrap_or_default());
        let narrowing =
            network::narrowing(&network.allow_out, &network.deny_out, self.allows_internet)?;
        refuse_unknown(&self.rest)?;
        refuse_unknown(&std::mem::take(&mut network.rest))?;
        env.iter().try_for_each(|(name, value)| Command::check_variable(name, value))?;
        let resumes_itself = self.auto_resume.is_some_and(|it| it.enabled);
        if resumes_itself && self.auto_pause_memory == Some(false) {
            return Kind::Invalid.fail("autoResume needs a pause that keeps memory");
        }
        if network.mask_request_host.as_deref().is_some_and(|it| HeaderValue::from_str(it).is_err())
        {
            return Kind::Invalid.fail("maskRequestHost must be a host name");
        }
        Ok(Config {
            memory,
            cpus,
            volumes: volumes::mounts(tenant, self.volume_mounts.unwrap_or_default())?,
            narrowing,
            header_rules: header_rules::check(&network.rules, &tenant.vault)?,
            timeout: self.timeout.map_or(Config::DEFAULT_TIMEOUT, seconds),
            retention: self.paused_retention_seconds.map(seconds),
            pauses_itself: self.auto_pause.unwrap_or_default(),
            pauses_with_memory: self.auto_pause_memory.unwrap_or(true),
            resumes_itself,
            metadata: self.metadata.unwrap_or_default(),
            env,
            has_public_ports: *network
                .allow_public_traffic
                .get_or_insert(server.options.public_ports),
            shows_local_ports: *network.expose_localhost_ports.get_or_insert(true),
            host_mask: network.mask_request_host.clone(),
            allows_internet: self.allows_internet,
            network: serde_json::json!(network),
            ..Config::default()
        })
    }
}
