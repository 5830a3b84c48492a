//! Passes HTTP and WebSocket requests to a server inside a sandbox, each on a connection of its own.

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use http_body_util::BodyExt;
use hyper::client::conn::http1;
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::upgrade::{self, OnUpgrade};
use hyper::{Method, StatusCode, Uri, Version};
use hyper_util::rt::TokioIo;
use ravelin_gofer::net::trust_store;
use tokio::io::AsyncWriteExt;

use super::error::{Kind, Result};
use super::http::{
    self, Broken, KEY_HEADER, PORT_HEADER, Request, Response, SANDBOX_HEADER, TOKEN_HEADER,
    TRAFFIC_HEADER,
};
use super::sandbox::Sandbox;
use crate::interpreter;
use crate::server::Server;

/// The most that is held of a guest's response, and so its longest head.
const BUFFER: usize = 64 << 10;
/// How long a guest may go on with an upgraded connection once the client has sent all.
const LINGER_TIME: Duration = Duration::from_secs(30);

pub async fn forward(
    server: &Server,
    sandbox: &Arc<Sandbox>,
    port: u16,
    mut request: Request,
) -> Result<Response> {
    if request.method() == Method::CONNECT {
        return Err(http::not_served(Kind::WrongMethod, &request));
    }
    sandbox.wake().await?;
    let dial =
        ravelin_control::Request::Connect { port, may_be_local: sandbox.config.shows_local_ports };
    let mut call = sandbox.call(dial).await?;
    call.reply::<()>().await.map_err(|error| match error.kind {
        // The SDK looks for these words.
        Kind::Missing => Kind::Unreachable.because(format!(
            "the sandbox is running, but the port is not open: nothing listens on {port}"
        )),
        _ => error,
    })?;
    let (stream, permit) = call.into_stream()?;
    let failed = |error| {
        Kind::Unreachable
            .because(format!("the server on port {port} of the sandbox has failed: {error}"))
    };
    let mut builder = http1::Builder::new();
    builder.max_buf_size(BUFFER).title_case_headers(true);
    let (mut guest, connection) = builder.handshake(TokioIo::new(stream)).await.map_err(failed)?;
    let permit = Arc::new(permit);
    let held = permit.clone();
    tokio::spawn(async move {
        let _ = connection.with_upgrades().await;
        drop(held);
    });

    address(&mut request, server, sandbox, port);
    relay(request, permit, async |request| guest.send_request(request).await.map_err(failed)).await
}

/// Has `send` pass `request` to another server, and returns that server's response. If the two switch
/// protocols, their connections are joined, and `held` is kept for as long as they last.
pub async fn relay(
    mut request: Request,
    held: impl Send + 'static,
    send: impl AsyncFnOnce(Request) -> Result<hyper::Response<hyper::body::Incoming>>,
) -> Result<Response> {
    let client = request.headers().contains_key(header::UPGRADE).then(|| upgrade::on(&mut request));
    drop_hop_headers(request.headers_mut(), client.is_some());
    let mut response = send(request).await?;
    let is_upgraded = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    if is_upgraded {
        let client = client.ok_or_else(|| {
            Kind::Unreachable.because("the sandbox's server has switched protocols unasked")
        })?;
        tokio::spawn(splice(client, upgrade::on(&mut response), held));
    }
    drop_hop_headers(response.headers_mut(), is_upgraded);
    *response.version_mut() = Version::HTTP_11;
    Ok(response.map(|body| body.map_err(|_| Broken).boxed_unsync()))
}

/// Rewrites the request for the guest, which must not learn a key or a token from it.
fn address(request: &mut Request, server: &Server, sandbox: &Sandbox, port: u16) {
    *request.uri_mut() = request.uri().path_and_query().cloned().map_or(Uri::default(), Uri::from);
    let headers = request.headers_mut();
    // A guest's server may use these headers too, so only our own secrets are removed.
    let tokens = [&sandbox.token, &sandbox.traffic_token];
    let is_ours = |value: &HeaderValue| {
        let value = value.as_bytes();
        let value = value.strip_prefix(b"Bearer ").unwrap_or(value);
        tokens.iter().any(|it| it.is(value)) || server.keys.owner(value).is_some()
    };
    for name in [KEY_HEADER, TOKEN_HEADER, header::AUTHORIZATION.as_str()] {
        if headers.get_all(name).iter().any(is_ours) {
            headers.remove(name);
        }
    }
    for name in [SANDBOX_HEADER, PORT_HEADER, TRAFFIC_HEADER] {
        headers.remove(name);
    }
    // The interpreter was started before this sandbox was, and knows neither its id nor its variables.
    if port == interpreter::PORT {
        let mut config = sandbox.current_config();
        for (name, value) in
            trust_store::variables(true).into_iter().filter(|_| !config.header_rules.is_empty())
        {
            config.env.entry(name.into()).or_insert(value);
        }
        let variables = BASE64_STANDARD.encode(serde_json::json!(config.env).to_string());
        for (name, value) in [("ravelin-sandbox", &sandbox.id), ("ravelin-variables", &variables)] {
            headers
                .extend(HeaderValue::try_from(value).map(|it| (HeaderName::from_static(name), it)));
        }
    }
    let mask =
        sandbox.config.host_mask.as_ref().map(|mask| mask.replace("${PORT}", &port.to_string()));
    if let Some(host) = mask.and_then(|host| HeaderValue::try_from(host).ok()) {
        let asked = headers.insert(header::HOST, host);
        headers.extend(asked.map(|asked| (HeaderName::from_static("x-forwarded-host"), asked)));
    }
}

/// Takes out what is about one connection, and not about the message: RFC 9110, 7.6.1.
fn drop_hop_headers(headers: &mut HeaderMap, is_upgrade: bool) {
    let protocol = headers.remove(header::UPGRADE).filter(|_| is_upgrade);
    let listed = headers.get_all(header::CONNECTION).iter().filter_map(|it| it.to_str().ok());
    let listed: Vec<_> =
        listed.flat_map(|it| it.split(',')).map(|it| it.trim().to_owned()).collect();
    let always = ["connection", "keep-alive", "proxy-connection", "te"];
    for name in listed.iter().map(String::as_str).chain(always) {
        headers.remove(name);
    }
    // hyper frames the body anew. With both headers, the two ends could disagree on where it ends.
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    if let Some(protocol) = protocol {
        headers.insert(header::UPGRADE, protocol);
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    }
}

/// The guest's socket cannot be half closed, so its end ends both directions.
async fn splice(client: OnUpgrade, guest: OnUpgrade, _held: impl Send) {
    let Ok((client, guest)) = tokio::try_join!(client, guest) else { return };
    let (mut from_client, mut to_client) = tokio::io::split(TokioIo::new(client));
    let (mut from_guest, mut to_guest) = tokio::io::split(TokioIo::new(guest));
    let inward = async {
        let _ = tokio::io::copy(&mut from_client, &mut to_guest).await;
        let _ = to_guest.shutdown().await;
        tokio::time::sleep(LINGER_TIME).await;
    };
    tokio::select! {
        () = inward => {}
        _ = tokio::io::copy(&mut from_guest, &mut to_client) => {}
    }
}
