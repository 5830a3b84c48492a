//! Hands sandboxes from one server to the next: parks them at the end, and recovers them at the start.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use ravelin_spec::warn;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::{Lifecycle, Start, run};
use crate::cluster::Cluster;
use crate::error::{Kind, Result};
use crate::sandbox::{End, Orders, Phase, Sandbox};
use crate::server::Server;
use crate::store::{Record, Role, Saved, Subject};
use crate::sync::lock;

/// How long clients have to take the output that parked commands have left in their pipes.
const DRAIN_TIME: Duration = Duration::from_secs(3);
/// How long the last events then have to reach the sockets.
const FLUSH_TIME: Duration = Duration::from_millis(50);

/// Takes up the sandboxes in the store, or in a cluster those that it has not met yet. Returns once the
/// ones that were running run again.
pub async fn recover(server: &Arc<Server>) -> Result<()> {
    let Some(store) = &server.store else { return Ok(()) };
    // The server has no client yet, so it can wait for the disk here.
    let (images, mut sandboxes) = (store.kept()?, Vec::new());
    let ids = images.iter().filter_map(|it| match it.subject()? {
        Subject::Sandbox(id) => Some(id),
        _ => None,
    });
    for id in BTreeSet::from_iter(ids) {
        let taken = match &server.cluster {
            Some(cluster) => adopt_unclaimed(server, cluster, id),
            None => store
                .images_of(id, &images)
                .map_err(Into::into)
                .and_then(|own| take_up(server, own, |_| Ok(()))),
        };
        match taken {
            Ok(sandbox) => sandboxes.extend(sandbox),
            Err(error) => warn(&format!("sandbox {id} stays on disk: {}", error.message)),
        }
    }
    for sandbox in sandboxes {
        sandbox.until(|state| state.phase != Phase::Starting).await;
    }
    Ok(())
}

/// Has a sandbox go on from the last of its `images`, if it has any, and if `claim` succeeds. It waits
/// for the disk.
pub fn take_up(
    server: &Arc<Server>,
    mut images: Vec<Saved>,
    claim: impl FnOnce(&Sandbox) -> Result<()>,
) -> Result<Option<Arc<Sandbox>>> {
    let Some(saved) = images.pop() else { return Ok(None) };
    let (sandbox, orders) = restored(server, &saved.record)?;
    claim(&sandbox)?;
    images.iter().for_each(|older| older.image.discard_now());
    let sandbox = Arc::new(sandbox);
    server.sandboxes.add(sandbox.clone());
    tokio::spawn(run(server.clone(), sandbox.clone(), orders, Start::Recovered(saved.into())));
    Ok(Some(sandbox))
}

/// The sandbox that `record` describes, before it has started.
pub fn restored(server: &Server, record: &Record) -> Result<(Sandbox, Orders)> {
    let Role::Sandbox(own) = &record.role else { return Kind::Internal.fail("it is no sandbox") };
    let (tenant, mut config) = (server.tenant(record.config.tenant())?, record.config.clone());
    config.lifetime = server.templates.known(config.policy()).and_then(|it| it.lifetime());
    let (mut sandbox, orders) = Sandbox::new(record.sandbox_id.clone(), tenant, config);
    (sandbox.token, sandbox.traffic_token) =
        (own.token.clone().into(), own.traffic_token.clone().into());
    sandbox.created_at = own.created_at;
    sandbox.change(|state| (state.end_at, state.retention) = (own.end_at, own.retention));
    lock(&sandbox.history).add(record.saved_at, record.usage);
    Ok((sandbox, orders))
}

impl Lifecycle {
    /// Puts a recovered sandbox in the phase that it would be in if the server had never ended.
    pub(super) async fn go_on_after_restart(&mut self) {
        let (sandbox, now) = (self.sandbox.clone(), Utc::now());
        let Some(Role::Sandbox(own)) = self.saved.as_ref().map(|it| it.record.role.clone()) else {
            return;
        };
        let end_at = sandbox.latest_end().map_or(own.end_at, |latest| latest.min(own.end_at));
        let since = match own.paused_at {
            Some(since) => since,
            None if end_at <= now && sandbox.config.pauses_itself => end_at,
            None if end_at <= now => return sandbox.end(End::TimedOut),
            None => match self.go_on(true).await {
                Ok(()) => return sandbox.change(|state| state.run_until(end_at)),
                Err(error) => {
                    warn(&format!("sandbox {} stays paused: {}", sandbox.id, error.message));
                    // With this on disk, its timeout no longer ends it.
                    let _ = self.set_retention(own.retention).await;
                    now
                }
            },
        };
        sandbox.change(|state| state.pause(since));
    }
}

/// Returns when no sandbox has a process left. Paused sandboxes stay on disk, and so do running ones if
/// the server `parks_running`.
pub async fn close_all(server: &Server, parks_running: bool) {
    let is_lasting = server.store.as_ref().is_some_and(|it| it.is_lasting());
    let mut closing = JoinSet::new();
    server.tenants.all().iter().for_each(|it| it.catalog.cancel_all());
    for sandbox in server.sandboxes.close() {
        let parks =
            is_lasting && !sandbox.is_internal && (parks_running || sandbox.state().is_paused());
        closing.spawn(async move { close(&sandbox, parks).await.await });
    }
    closing.join_all().await;
}

/// Ends a sandbox, and returns when it has gone. What it returns then waits for the sandbox's clients to
/// take their last output.
pub async fn close(sandbox: &Sandbox, parks: bool) -> impl Future<Output = ()> + use<> {
    let processes = sandbox.processes();
    if parks
        && let Err(error) = sandbox.park().await
        && sandbox.state().end().is_none()
    {
        sandbox.end(End::Failed(format!("it could not be saved: {}", error.message)));
    }
    sandbox.end(End::Killed);
    sandbox.gone().await;
    async move {
        if parks && !processes.is_empty() {
            let drain = async {
                for process in processes {
                    process.end().await;
                }
            };
            let _ = timeout(DRAIN_TIME, drain).await;
            sleep(FLUSH_TIME).await;
        }
    }
}

/// Takes up a sandbox that a server has left from before there was a cluster.
fn adopt_unclaimed(
    server: &Arc<Server>,
    cluster: &Cluster,
    id: &str,
) -> Result<Option<Arc<Sandbox>>> {
    let (_lock, store) = (cluster.lock()?, server.require_store()?);
    match cluster.claims.read(id)? {
        Some(_) => Ok(None),
        None => take_up(server, store.images_of(id, &store.kept()?)?, |it| cluster.claim(it)),
    }
}
