//! Watching folders: as a stream, or with a watcher that the client polls.

use std::sync::Arc;

use ravelin_control::{Action, Change, ChangeKind, Poll};
use ravelin_spec::failure::Failure;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::entries;
use super::rpc::{Caller, Rpc};
use crate::error::{Error, Kind, Result};
use crate::http::Response;
use crate::sandbox::{self, Call, Event, malformed};
use crate::secret;
use crate::sync::lock;

/// More bytes than a Sentry keeps between two polls.
const MAX_CHANGES: usize = 4 << 20;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Watch {
    path: String,
    recursive: bool,
    #[serde(alias = "include_entry")]
    include_entry: bool,
}

#[derive(Deserialize)]
pub struct Watcher {
    #[serde(rename = "watcherId", alias = "watcher_id")]
    id: String,
}

async fn begin(caller: &Caller, Watch { path, recursive, include_entry }: Watch) -> Result<Call> {
    let action = Action::Watch { is_recursive: recursive, has_entries: include_entry };
    let mut call = caller.call(path, action).await?;
    call.reply().await.map(|()| call)
}

pub async fn stream(mut rpc: Rpc) -> Result<Response> {
    let watch = rpc.only().await?;
    let events = begin(&rpc.caller, watch).await.map(|call| {
        let (client, events) = sandbox::events();
        tokio::spawn(async move {
            tokio::select! {
                () = client.closed() => {}
                outcome = relay(call, &client) => drop(client.send(Event::End(outcome)).await),
            }
        });
        events
    });
    Ok(rpc.stream(events, &json!({ "keepalive": {} })))
}

async fn relay(mut call: Call, client: &mpsc::Sender<Event>) -> Result<()> {
    let _ = client.send(Event::of(&json!({ "start": {} }))).await;
    loop {
        for change in changes(&mut call, Poll::Wait).await? {
            let _ = client.send(Event::of(&json!({ "filesystem": show(change) }))).await;
        }
    }
}

pub async fn create(caller: Caller, watch: Watch) -> Result<Value> {
    let (call, id) = (begin(&caller, watch).await?, secret::random_hex(8));
    let mut watchers = lock(&caller.sandbox.watchers);
    // The lifecycle task of a sandbox that is ending may have cleared the watchers already.
    caller.sandbox.check_running()?;
    watchers.insert(id.clone(), Arc::new(call.into()));
    Ok(json!({ "watcherId": id }))
}

pub async fn poll(caller: Caller, Watcher { id }: Watcher) -> Result<Value> {
    let watcher = lock(&caller.sandbox.watchers).get(&id).cloned().ok_or_else(|| missing(&id))?;
    let mut call = watcher.lock_owned().await;
    // With a task of its own, a client that hangs up leaves no answer half read.
    let changes = tokio::spawn(async move { changes(&mut call, Poll::Now).await });
    let changes = changes.await.map_err(std::io::Error::from)??;
    Ok(json!({ "events": changes.into_iter().map(show).collect::<Value>() }))
}

pub async fn remove(caller: Caller, Watcher { id }: Watcher) -> Result<Value> {
    lock(&caller.sandbox.watchers).remove(&id).map(|_| json!({})).ok_or_else(|| missing(&id))
}

fn missing(id: &str) -> Error {
    Kind::Missing.because(format!("watcher {id:.64} not found"))
}

async fn changes(call: &mut Call, poll: Poll) -> Result<Vec<Change>> {
    call.send(&poll).await?;
    let (mut all, mut size) = (Vec::new(), 0);
    loop {
        let bytes = call.receive_bytes().await?;
        size += bytes.len() + size_of::<Change>() / 8;
        match ravelin_wire::decode::<Result<_, Failure>>(&bytes).map_err(|_| malformed())?? {
            Some(_) if size > MAX_CHANGES => return Err(malformed()),
            Some(change) => all.push(change),
            None => return Ok(all),
        }
    }
}

fn show(Change { name, kind, entry }: Change) -> Value {
    let kind = match kind {
        ChangeKind::Create => "EVENT_TYPE_CREATE",
        ChangeKind::Write => "EVENT_TYPE_WRITE",
        ChangeKind::Remove => "EVENT_TYPE_REMOVE",
        ChangeKind::Rename => "EVENT_TYPE_RENAME",
        ChangeKind::Chmod => "EVENT_TYPE_CHMOD",
    };
    json!({ "name": name, "type": kind, "entry": entry.map(entries::show) })
}
