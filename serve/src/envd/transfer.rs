//! `/files`: the contents of files, which pass through the server a piece at a time.

use std::collections::BTreeMap;
use std::sync::Arc;

use chrono::Utc;
use hyper::{Method, StatusCode};
use ravelin_control::{Action, Entry, MAX_FRAME, METADATA_PREFIX};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::entries::{name_in, named};
use super::rpc::{Caller, user_of};
use crate::error::{Kind, Result};
use crate::http::{self, Multipart, Part, Query, Request, Response, Upload};
use crate::sandbox::{Sandbox, malformed};
use crate::secret::Secret;

const METADATA_HEADER: &str = "x-metadata-";
/// Linux's limit on the name of an extended attribute.
const MAX_NAME: usize = 255;
/// About what ext4 has room for.
const MAX_METADATA: usize = 4096;
/// The most bytes in the answer to an upload, which names each file.
const MAX_ANSWER: usize = 4 << 20;

/// The one of `sandboxes` whose `token` has signed the request's URL, or `None` if the URL has no
/// signature.
pub fn signer<T>(
    request: &Request,
    sandboxes: impl FnOnce() -> Result<Vec<T>>,
    token: fn(&T) -> &Secret,
) -> Result<Option<T>> {
    let query = Query::of(request);
    let Some(signature) = query.get("signature").filter(|_| request.uri().path() == "/files")
    else {
        return Ok(None);
    };
    let operation = if request.method() == Method::GET { "read" } else { "write" };
    let [path, user] = ["path", "username"].map(|name| query.get(name).unwrap_or_default());
    let expiry = query.parse::<i64>("signature_expiration")?;
    let before = Sha256::new_with_prefix(format!("{path}:{operation}:{user}:"));
    let after = expiry.map(|time| format!(":{time}")).unwrap_or_default();
    match sandboxes()?
        .into_iter()
        .find(|it| token(it).sign(&before, &after).is(signature.as_bytes()))
    {
        None => Kind::Unauthenticated.fail("the signature is wrong, or its sandbox has ended"),
        Some(_) if expiry.is_some_and(|time| time < Utc::now().timestamp()) => {
            Kind::Unauthenticated.fail("the signature has expired")
        }
        signer => Ok(signer),
    }
}

fn caller(sandbox: &Arc<Sandbox>, request: &Request, query: &Query) -> Result<Caller> {
    let user = match query.get("username") {
        Some(name) => Some(name.into()),
        // A signature does not cover `Authorization`, and must not let its holder act as root.
        None if query.get("signature").is_some() => None,
        None => user_of(request)?,
    };
    Ok(Caller::new(sandbox.clone(), user))
}

pub async fn download(sandbox: &Arc<Sandbox>, request: &Request) -> Result<Response> {
    let query = Query::of(request);
    let path = named(query.get("path").unwrap_or_default().into())?;
    let caller = caller(sandbox, request, &query)?;
    let mut call = caller.call(path.clone(), Action::Read).await?;
    let size: Option<u64> = call.reply().await?;
    let part = match size.map(|size| Part::of(request, size)).transpose() {
        Ok(part) => part,
        Err(refusal) => return Ok(refusal.into()),
    };
    if let Some(start) = part.as_ref().map(|it| it.range.start).filter(|&it| it > 0) {
        drop(call);
        call = caller.call(path, Action::ReadFrom(start)).await?;
        call.reply::<Option<u64>>().await?;
    }
    let mut owed = part.as_ref().map(|it| it.range.end - it.range.start);
    let body = http::streamed(|writer| async move {
        while owed != Some(0) {
            let mut bytes = call.receive_bytes().await?;
            if bytes.is_empty() {
                return owed.map_or(Ok(()), |_| Err(malformed()));
            }
            bytes.truncate(owed.map_or(usize::MAX, |it| it as usize));
            owed = owed.map(|it| it - bytes.len() as u64);
            writer.send(bytes).await;
        }
        Ok(())
    });
    Ok(part.iter().fold(http::download(body), |response, part| part.label(response)))
}

pub async fn upload(sandbox: &Arc<Sandbox>, request: Request, most: u64) -> Result<Response> {
    let query = Query::of(&request);
    let (caller, metadata) = (caller(sandbox, &request, &query)?, metadata(&request)?);
    let path = query.get("path").map(String::from);
    if http::media_type(&request) != "multipart/form-data" {
        let (path, mut upload) = (named(path.unwrap_or_default())?, Upload::new(request, most)?);
        let written = write(&caller, path, metadata, Source::Plain(&mut upload)).await?;
        return Ok(http::json(StatusCode::OK, &json!([written])));
    }
    let (mut form, mut written, mut size) = (Multipart::new(request, most)?, Vec::new(), 0);
    while let Some(part) = form.next_part().await? {
        if part.name != "file" {
            continue;
        } else if path.is_some() && !written.is_empty() {
            return Kind::Invalid
                .fail("several files cannot go to one path; name each by its filename");
        } else if size > MAX_ANSWER {
            return Kind::TooLarge.fail(format!(
                "only the first {} files were written; send fewer at once",
                written.len()
            ));
        }
        let path = named(path.clone().or(part.file_name).unwrap_or_default())?;
        let entry = write(&caller, path, metadata.clone(), Source::Part(&mut form)).await?;
        size += entry.to_string().len();
        written.push(entry);
    }
    if written.is_empty() {
        return Kind::Invalid.fail("the form has no part with the name 'file'");
    }
    Ok(http::json(StatusCode::OK, &written.into()))
}

enum Source<'a> {
    Plain(&'a mut Upload),
    Part(&'a mut Multipart),
}

impl Source<'_> {
    /// Adds to `bytes` until they fill a frame, and says whether they do.
    async fn fill(&mut self, bytes: &mut Vec<u8>) -> Result<bool> {
        while bytes.len() < MAX_FRAME {
            let more = match self {
                Self::Plain(upload) => upload.next().await?,
                Self::Part(form) => form.next_bytes().await?,
            };
            let Some(more) = more else { return Ok(false) };
            bytes.extend_from_slice(&more);
        }
        Ok(true)
    }
}

async fn write(
    caller: &Caller,
    path: String,
    metadata: BTreeMap<String, String>,
    mut source: Source<'_>,
) -> Result<Value> {
    // The call waits for a full frame, so a small file is written whole or not at all.
    let mut bytes = Vec::new();
    let mut is_full = source.fill(&mut bytes).await?;
    let mut call = caller.call(path, Action::Write { metadata }).await?;
    while is_full {
        call.send_bytes(&bytes[..MAX_FRAME]).await?;
        bytes.drain(..MAX_FRAME);
        is_full = source.fill(&mut bytes).await?;
    }
    if !bytes.is_empty() {
        call.send_bytes(&bytes).await?;
    }
    call.send_bytes(&[]).await?;
    let Entry { path, metadata, .. } = call.reply().await?;
    let path = path.to_string_lossy();
    let mut written = json!({ "name": name_in(&path), "type": "file", "path": path });
    if !metadata.is_empty() {
        written["metadata"] = json!(metadata);
    }
    Ok(written)
}

fn metadata(request: &Request) -> Result<BTreeMap<String, String>> {
    let (mut all, mut size) = (BTreeMap::new(), 0);
    for (name, value) in request.headers() {
        let Some(key) = name.as_str().strip_prefix(METADATA_HEADER) else { continue };
        let len = METADATA_PREFIX.len() + key.len();
        size += len + value.len();
        match value.to_str() {
            Ok(value) if !key.is_empty() && len <= MAX_NAME && size <= MAX_METADATA => {
                all.insert(key.into(), value.into());
            }
            _ => {
                return Kind::Invalid.fail(format!(
                    "metadata must be ASCII, with short keys, and {MAX_METADATA} bytes in all"
                ));
            }
        }
    }
    Ok(all)
}
