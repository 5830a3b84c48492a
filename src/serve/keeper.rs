//! The task that sees one sandbox from its start to its end.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use chrono::Utc;
use tokio::time::{sleep, timeout};

use super::launcher::{Launcher, Plan};
use super::sandbox::{End, PATIENCE, Phase, Sandbox};
use super::{Server, lock};

/// `bell` is the Sentry's end.
pub async fn keep(server: Arc<Server>, sandbox: Arc<Sandbox>, plan: Plan, bell: OwnedFd) {
    match Launcher::start(&plan, bell).await {
        Ok(mut launcher) => {
            tokio::select! {
                why = launcher.wait() => sandbox.end(End::Failed(why)),
                end = live(&server, &sandbox) => sandbox.end(end),
                _ = sandbox.until(|life| life.end().is_some()) => {}
            }
            launcher.end().await;
        }
        Err(error) => sandbox.end(End::Failed(format!("cannot start its launcher: {error}"))),
    }
    // Each of these refers to the sandbox.
    lock(&sandbox.watchers).clear();
    let end = sandbox.life().end().cloned().unwrap_or(End::Killed);
    match &end {
        End::Failed(why) => crate::warn(&format!("sandbox {} has failed: {why}", sandbox.id)),
        end => tracing::info!(id = sandbox.id, "a sandbox has ended: {}", end.explanation()),
    }
    server.metrics.count_end(&end);
    server.sandboxes.remove(&sandbox.id);
    sandbox.life.send_modify(|life| life.phase = Phase::Gone(end));
}

/// Returns when the sandbox should end.
async fn live(server: &Server, sandbox: &Arc<Sandbox>) -> End {
    // The Sentry takes calls only once all is set up.
    match timeout(PATIENCE, sandbox.measure()).await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => return End::Failed(error.message),
        Err(_) => return End::Failed("its kernel has not started in time".into()),
    }
    let end_at = sandbox.deadline(sandbox.charter.timeout);
    sandbox.change(|life| (life.phase, life.end_at) = (Phase::Running, end_at));
    server.metrics.count_start((Utc::now() - sandbox.born).to_std().unwrap_or_default());
    tracing::info!(id = sandbox.id, template = sandbox.charter.template, "a sandbox has started");

    let mut changes = sandbox.life.subscribe();
    loop {
        let life = changes.borrow_and_update().clone();
        let own = if life.is_paused() { life.expires_at() } else { Some(life.end_at) };
        let due = own.into_iter().chain(sandbox.latest_end()).min();
        let may_pause =
            sandbox.charter.pauses_itself && !life.is_paused() && due != sandbox.latest_end();
        match due.map(|due| (due - Utc::now()).to_std()) {
            Some(Err(_)) if may_pause && sandbox.pause().await.is_ok() => {}
            Some(Err(_)) => return End::TimedOut,
            Some(Ok(left)) => tokio::select! {
                () = sleep(left) => {}
                _ = changes.changed() => {}
            },
            None => drop(changes.changed().await),
        }
    }
}
