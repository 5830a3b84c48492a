//! `/mcp`: the Model Context Protocol. The router has checked the key.
//!
//! The URL names a workspace, whose sandboxes are ordinary ones that are found by their metadata. So a
//! template is their ceiling, they count towards the server's limits, and they outlast a restart.

mod connection;
mod workspace;

use std::sync::Arc;

use http_body_util::BodyExt;

use self::workspace::{Served, key_of};
use crate::error::{Kind, Result};
use crate::http::{self, Query, Request, Response};
use crate::server::Server;
use crate::template::BASE;
use crate::tenant::Tenant;

pub const ROUTE: &str = "/mcp";
const DEFAULT_NAME: &str = "default";
const MAX_NAME: usize = 64;

pub async fn answer(
    server: &Arc<Server>,
    tenant: &Arc<Tenant>,
    request: Request,
) -> Result<Response> {
    let (template, name) = named_in(&request)?;
    if server.starter(tenant, &template)?.is_none() && tenant.snapshots.find(&template).is_none() {
        // To a client, 404 would mean that its session has ended.
        return Kind::Invalid.fail(server.no_template(tenant, &template).message);
    }
    let (head, body) = request.into_parts();
    let body = http::read_all(body, server.options.max_request).await?;
    let workspace = Served::new(server.clone(), tenant.clone(), template, &name);
    let (key, request) = (workspace.key.clone(), hyper::Request::from_parts(head, body));
    let response = tenant.mcp.answer(key, Box::new(workspace), request).await;
    Ok(response.map(|body| body.map_err(|never| match never {}).boxed_unsync()))
}

/// The workspace that `request` is for, as its sandboxes have it in their metadata.
pub fn workspace(request: &Request) -> Result<String> {
    named_in(request).map(|(template, name)| key_of(&template, &name))
}

/// The template and the name of the workspace.
fn named_in(request: &Request) -> Result<(String, String)> {
    // A mistyped parameter would put two clients in one sandbox.
    let mut parameters =
        form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes());
    if let Some((unknown, _)) = parameters.find(|(key, _)| key != "template" && key != "name") {
        return Kind::Invalid.fail(format!("{ROUTE} takes template and name, not '{unknown:.64}'"));
    }
    let query = Query::of(request);
    let name = query.get("name").unwrap_or(DEFAULT_NAME);
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if name.len() > MAX_NAME || !name.bytes().all(is_plain) {
        return Kind::Invalid.fail(format!(
            "name can have {MAX_NAME} letters, digits, dots, dashes and underscores"
        ));
    }
    Ok((query.get("template").unwrap_or(BASE).into(), name.into()))
}
