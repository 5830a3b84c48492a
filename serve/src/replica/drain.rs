//! How a replica ends on `SIGTERM`. It goes on answering, and moves each sandbox to another replica at a
//! moment when no request is using it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::future::join_all;
use ravelin_spec::warn;
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::catalog::{Build, Status};
use crate::cluster::Cluster;
use crate::lifecycle::close;
use crate::sandbox::Sandbox;
use crate::server::Server;

/// How much longer the requests get that have begun during the drain, and so have not had all of its time.
const CLOSING_TIME: Duration = Duration::from_secs(15);
const POLL_TIME: Duration = Duration::from_millis(100);

impl Cluster {
    /// Returns when the replica has no client's sandbox left, and no request unless `--drain-time` is up.
    pub async fn drain(&self, server: &Arc<Server>) {
        let deadline = Instant::now() + server.options.drain_time;
        server.requests.mark();
        self.is_draining.store(true, SeqCst);
        // This also waits for an adoption that has begun.
        if let Err(error) =
            block_in_place(|| self.release_workspaces(|it| *it == self.replicas.own))
        {
            warn(&error.message);
        }
        loop {
            // A fork, or a request that was under way, may have added some.
            let mut sandboxes = server.sandboxes.all();
            sandboxes.retain(|it| !it.is_internal);
            if !sandboxes.is_empty() {
                let moves = sandboxes
                    .into_iter()
                    .map(|it| tokio::spawn(move_away(server.clone(), it, deadline)));
                join_all(moves).await;
                continue;
            }
            let is_idle = timeout(POLL_TIME, server.requests.until_idle()).await.is_ok();
            if (is_idle && !self.is_building(server)) || Instant::now() >= deadline {
                break;
            }
            sleep(POLL_TIME).await;
        }
        // A client may still have an idle connection, on which it could begin a request at any moment.
        server.is_closing.send_replace(true);
        // Other replicas may have sent a request while its sandbox was still here.
        sleep(POLL_TIME).await;
        let _ = timeout(CLOSING_TIME, server.requests.until_no_recent()).await;
        // The end of the last response is still to be written.
        sleep(POLL_TIME).await;
    }

    fn is_building(&self, server: &Server) -> bool {
        let is_own = |it: &Build| {
            it.status == Status::Building && it.replica.as_ref() == Some(&self.replicas.own)
        };
        server.tenants.all().iter().any(|it| it.catalog.find(is_own).is_some())
    }
}

async fn move_away(server: Arc<Server>, sandbox: Arc<Sandbox>, deadline: Instant) {
    sandbox.visits.mark();
    let is_idle = async {
        sandbox.calls.gate.until_idle().await;
        sandbox.visits.until_idle().await;
    };
    let _ = timeout_at(deadline, is_idle).await;
    // From here on, a new request waits until the sandbox has gone, and then follows it.
    sandbox.visits.shut();
    let _ = timeout(CLOSING_TIME, sandbox.visits.until_no_recent()).await;
    let last_output = close(&sandbox, true).await;
    if let Some(cluster) = &server.cluster
        && let Err(error) = cluster.find_home(&server, &sandbox.id, true).await
    {
        warn(&format!("sandbox {} stays on disk: {}", sandbox.id, error.message));
    }
    last_output.await;
}
