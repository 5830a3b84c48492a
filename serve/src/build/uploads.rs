//! The archives that clients upload for `COPY`. Each is known by a hash that only its client can check.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use chrono::Utc;
use hyper::StatusCode;
use hyper::header::HOST;
use ravelin_spec::failure::Failure;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::error::{Kind, Result};
use crate::http::{self, Query, Request, Response, Upload, header};
use crate::secret::Secret;
use crate::server::Server;
use crate::store::make_private;
use crate::tenant::{Grant, Tenant};

/// The start of the paths that [`link`] gives.
pub const ROUTE: &str = "/uploads/";
/// How long a link is valid.
const LINK_SECONDS: i64 = 3600;
/// How long an archive that no build has asked for is kept.
const KEEP_TIME: Duration = Duration::from_secs(24 * 3600);

fn path(tenant: &Tenant, hash: &str) -> Result<PathBuf> {
    match (1..=128).contains(&hash.len()) && hash.bytes().all(|it| it.is_ascii_hexdigit()) {
        true => Ok(tenant.uploads()?.join(hash)),
        false => Kind::Invalid.fail("the hash of a step's files must be in hexadecimal"),
    }
}

/// The archive, which is then kept for another day.
pub(super) fn find(tenant: &Tenant, hash: &str) -> Result<PathBuf> {
    let path = path(tenant, hash)?;
    match File::open(&path).and_then(|it| it.set_modified(SystemTime::now())) {
        Ok(()) => Ok(path),
        Err(_) => Kind::Invalid.fail(format!("the files {hash} have not been uploaded")),
    }
}

fn signature(key: &Secret, hash: &str, expiry: i64) -> Secret {
    key.sign(&Sha256::new_with_prefix(format!("upload:{hash}:")), &format!(":{expiry}"))
}

/// Says where to upload an archive. The SDK sends no key there, so the URL is signed.
pub fn link(server: &Server, tenant: &Tenant, hash: &str, request: &Request) -> Result<Response> {
    path(tenant, hash)?;
    for entry in fs::read_dir(tenant.uploads()?).into_iter().flatten().flatten() {
        let age =
            entry.metadata().and_then(|it| it.modified()).ok().and_then(|it| it.elapsed().ok());
        if age.is_some_and(|it| it > KEEP_TIME) {
            let _ = fs::remove_file(entry.path());
        }
    }
    let is_proxied_tls = header(request, "x-forwarded-proto") == Some("https");
    let scheme = if is_proxied_tls { "https" } else { server.options.scheme() };
    let host = header(request, HOST).map_or(server.address.to_string(), String::from);
    let expiry = Utc::now().timestamp() + LINK_SECONDS;
    let grant = server.grant(tenant);
    let revoked = || Kind::Unauthenticated.because("the key has been taken away");
    let key = grant.keys.first().ok_or_else(revoked)?;
    let query = form_urlencoded::Serializer::new(format!("expiry={expiry}"))
        .append_pair("tenant", &tenant.name)
        .append_pair("signature", signature(key, hash, expiry).reveal())
        .finish();
    let url = format!("{scheme}://{host}{ROUTE}{hash}?{query}");
    Ok(http::json(
        StatusCode::CREATED,
        &json!({ "present": find(tenant, hash).is_ok(), "url": url }),
    ))
}

pub async fn receive(server: &Server, request: Request) -> Result<Response> {
    let (hash, query) = (request.uri().path()[ROUTE.len()..].to_owned(), Query::of(&request));
    let expiry = query.parse("expiry")?.filter(|&it| it >= Utc::now().timestamp());
    let claim = query.get("signature").unwrap_or_default().as_bytes();
    let name = query.get("tenant").unwrap_or_default();
    let is_signed = |(grant, expiry): (Arc<Grant>, i64)| {
        grant.keys.iter().any(|key| signature(key, &hash, expiry).is(claim))
    };
    if !server.keys.grant(name).zip(expiry).is_some_and(is_signed) {
        return Kind::Unauthenticated.fail("the upload's signature is wrong, or has expired");
    } else if request.method() != hyper::Method::PUT {
        return Err(http::not_served(Kind::WrongMethod, &request));
    }
    let tenant = &*server.tenant(name)?;
    let folder = tenant.uploads()?;
    make_private(&folder)?;
    let draft = tempfile::NamedTempFile::new_in(folder)?;
    let upload = Upload::new(request, server.options.max_upload)?;
    server.require_store()?.receive(upload, draft.as_file()).await?;
    draft.persist(path(tenant, &hash)?).map_err(Failure::new)?;
    Ok(http::json(StatusCode::OK, &json!({})))
}
