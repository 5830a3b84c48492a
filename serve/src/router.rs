//! Says who a request is for, and whether its sender may ask.
//!
//! | It has | It goes to | With |
//! | --- | --- | --- |
//! | A sandbox and [`AGENT_PORT`] | [`envd`] | That sandbox's token, or a signature |
//! | A sandbox and another port | [`proxy`] | Either of its tokens, unless its ports are public |
//! | The path of a volume's files | [`volume_content`] | That volume's token |
//! | The path of a build's upload | [`uploads`] | A signature |
//! | None of these | [`api`] | A key, and reaches only what its tenant has |
//!
//! In a cluster, a request first goes to the replica that has what it is about. That replica makes these
//! checks as if the client had come to it.

use std::sync::Arc;

use hyper::StatusCode;
use hyper::header::{AUTHORIZATION, CONNECTION, HOST, HeaderValue};
use serde_json::json;

use super::error::{Error, Kind, Result};
use super::http::{
    self, KEY_HEADER, PORT_HEADER, Request, Response, SANDBOX_HEADER, TOKEN_HEADER, TRAFFIC_HEADER,
    header, not_served, only_get,
};
use crate::build::uploads;
use crate::replica::{self, Destination, Routed};
use crate::sandbox::{Sandbox, is_id};
use crate::server::Server;
use crate::tenant::Tenant;
use crate::{api, envd, interpreter, proxy, volume_content};

/// Where E2B has its agent in a sandbox.
const AGENT_PORT: u16 = 49983;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sender {
    Client,
    Replica,
}

pub async fn answer(server: &Arc<Server>, request: Request, sender: Sender) -> Response {
    let is_rpc = envd::is_rpc(request.uri().path());
    find_replica(server, request, sender).await.unwrap_or_else(|error| {
        let body = if is_rpc { error.for_rpc() } else { error.for_rest() };
        let mut response = http::json(error.status(), &body);
        // A client without a key may not keep a connection open.
        if error.kind == Kind::Unauthenticated {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        response
    })
}

async fn find_replica(
    server: &Arc<Server>,
    mut request: Request,
    sender: Sender,
) -> Result<Response> {
    // A sandbox that has been parked must not be reported as missing.
    if server.sandboxes.is_closed() {
        return Err(Error::closing());
    }
    let Some(cluster) = &server.cluster else { return route(server, request).await };
    let hops = match replica::take_hops(&mut request) {
        None if sender == Sender::Replica => return cluster.answer(server, request).await,
        hops => hops.filter(|_| sender == Sender::Replica).unwrap_or(0),
    };
    let Some(destination) = destination(server, &request)? else {
        return route(server, request).await;
    };
    match cluster.direct(server, &destination, request, hops).await? {
        Routed::Answered(response) => Ok(response),
        Routed::Here(request, visit) => Ok(http::holding(route(server, request).await?, visit)),
    }
}

/// Returns `None` for a request that any replica can answer.
fn destination(server: &Server, request: &Request) -> Result<Option<Destination>> {
    let path = request.uri().path();
    if let Some((id, _)) = sandbox_in(request)? {
        Ok(Some(Destination::Sandbox { id: id.into(), tenant: None }))
    } else if path == api::mcp::ROUTE {
        let tenant = check_key(server, request)?.name.clone();
        Ok(Some(Destination::Workspace { tenant, name: api::mcp::workspace(request)? }))
    } else if let Some(topic) = api::topic(path) {
        let tenant = check_key(server, request)?;
        Ok(match topic {
            api::Topic::Sandbox(id) => {
                Some(Destination::Sandbox { id: id.into(), tenant: Some(tenant.name.clone()) })
            }
            api::Topic::Build(id) => tenant
                .catalog
                .find(|it| it.id == id)
                .and_then(|it| it.replica)
                .map(Destination::Replica),
            api::Topic::StartOfBuild => Some(Destination::NotDraining),
        })
    } else {
        let claims = || server.cluster.as_ref().map_or(Ok(Vec::new()), |it| it.tokens());
        let signer = envd::signer(request, claims, |it| &it.1)?;
        Ok(signer.map(|(id, _)| Destination::Sandbox { id, tenant: None }))
    }
}

async fn route(server: &Arc<Server>, request: Request) -> Result<Response> {
    let path = request.uri().path();
    let is_for_agent = path == "/files" || envd::is_rpc(path);
    let Some((id, port)) = sandbox_in(&request)? else {
        return match path {
            "/health" => {
                only_get(&request).map(|()| http::json(StatusCode::OK, &json!({ "status": "ok" })))
            }
            "/ready" => {
                only_get(&request)?;
                if let Some(cluster) = &server.cluster {
                    cluster.check_ready(server).await?;
                }
                Ok(http::json(StatusCode::OK, &json!({ "status": "ready" })))
            }
            "/metrics" => {
                let tenant = check_key(server, &request)?;
                only_get(&request)?;
                let page = http::whole(api::metrics::render(server, &tenant)?);
                Ok(http::respond(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", page))
            }
            api::mcp::ROUTE => {
                api::mcp::answer(server, &check_key(server, &request)?, request).await
            }
            _ if is_for_agent => {
                // The SDK's signed URLs do not name their sandbox.
                let signer =
                    envd::signer(&request, || Ok(server.sandboxes.alive()), |it| &it.token)?;
                let sandbox =
                    signer.ok_or_else(|| unauthenticated("E2b-Sandbox-Id and X-Access-Token"))?;
                check_tenant(server, &sandbox)?;
                envd::answer(server, &sandbox, request).await
            }
            _ if path.starts_with(volume_content::ROUTE) => {
                volume_content::answer(server, request).await
            }
            _ if path.starts_with(uploads::ROUTE) => uploads::receive(server, request).await,
            _ if api::has(path) => {
                api::answer(server, &check_key(server, &request)?, request).await
            }
            _ => Err(not_served(Kind::Missing, &request)),
        };
    };

    let sandbox = server.sandboxes.require(id)?;
    check_tenant(server, &sandbox)?;
    let shown = |name| request.headers().get(name).map_or(&[][..], HeaderValue::as_bytes);
    let has_token = sandbox.token.is(shown(TOKEN_HEADER));
    if port == AGENT_PORT {
        if !has_token && envd::signer(&request, || Ok(vec![&sandbox]), |it| &it.token)?.is_none() {
            return Err(unauthenticated("the sandbox's X-Access-Token"));
        }
        return envd::answer(server, &sandbox, request).await;
    }
    let has_traffic_token = sandbox.traffic_token.is(shown(TRAFFIC_HEADER));
    // The interpreter runs any code, and is told the sandbox's variables.
    let is_public = sandbox.config.has_public_ports && port != interpreter::PORT;
    if !(has_token || has_traffic_token || is_public) {
        return Err(unauthenticated("the sandbox's X-Access-Token or E2b-Traffic-Access-Token"));
    }
    if port == interpreter::PORT
        && let Some(template) = server.templates.known(sandbox.config.policy())
        && let Some(interpreter) = template.interpreter.clone()
    {
        sandbox.wake().await?;
        interpreter.ensure_running(sandbox.clone()).await?;
    }
    proxy::forward(server, &sandbox, port, request).await
}

/// The sandbox and the port that a request is for, unless it is for the server.
fn sandbox_in(request: &Request) -> Result<Option<(&str, u16)>> {
    let (id, port) = addressee(request)?;
    Ok(id.filter(|_| port != AGENT_PORT || !api::has(request.uri().path())).map(|id| (id, port)))
}

/// The sandbox and the port in a request's headers, or else in a host name such as `8000-ID.domain`.
fn addressee(request: &Request) -> Result<(Option<&str>, u16)> {
    let number = |text: &str| text.parse().ok().filter(|&port| port != 0);
    if let Some(id) = request.headers().get(SANDBOX_HEADER) {
        let port = request.headers().get(PORT_HEADER);
        let Some(port) = port.map_or(Some(AGENT_PORT), |it| number(it.to_str().ok()?)) else {
            return Kind::Invalid.fail("E2b-Sandbox-Port must be from 1 to 65535");
        };
        return Ok((Some(id.to_str().unwrap_or_default()), port));
    }
    let named = || {
        let (port, id) = header(request, HOST)?.split(['.', ':']).next()?.split_once('-')?;
        Some((Some(is_id(id).then_some(id)?), number(port)?))
    };
    Ok(named().unwrap_or((None, AGENT_PORT)))
}

/// Prometheus sends the key as a bearer token.
fn check_key(server: &Server, request: &Request) -> Result<Arc<Tenant>> {
    let bearer = || header(request, AUTHORIZATION)?.strip_prefix("Bearer ");
    let owner =
        header(request, KEY_HEADER).or_else(bearer).and_then(|it| server.keys.owner(it.as_bytes()));
    server.tenant(&owner.ok_or_else(|| unauthenticated("the server's key in X-API-KEY"))?)
}

/// A tenant that has been taken out of the file of keys cannot go on with its tokens.
fn check_tenant(server: &Server, sandbox: &Sandbox) -> Result<()> {
    match server.keys.grant(&sandbox.tenant.name) {
        Some(_) => Ok(()),
        None => Kind::Unauthenticated.fail("the key of this sandbox has been taken away"),
    }
}

fn unauthenticated(needed: &str) -> Error {
    Kind::Unauthenticated.because(format!("this request needs {needed}, which is missing or wrong"))
}
