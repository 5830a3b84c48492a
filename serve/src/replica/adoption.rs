//! Takes up the sandboxes that another replica has parked, or has left behind when it ended.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use ravelin_spec::failure::Failure;
use ravelin_spec::warn;
use tokio::task::block_in_place;
use tokio::time::sleep;

use crate::catalog::{Build, Status};
use crate::cluster::{Call, Claim, Cluster};
use crate::error::Result;
use crate::lifecycle::take_up;
use crate::server::Server;

/// How often a replica looks for others that have ended. A request for a sandbox does not wait for that.
const TICK: Duration = Duration::from_secs(1);

impl Cluster {
    pub fn is_free(&self, claim: &Claim) -> Result<bool> {
        Ok(claim.is_released || self.replicas.find(&claim.replica)?.is_none())
    }

    /// Takes up the sandbox `id` if no replica has it, or finds that it was lost. Returns false if it is
    /// left on disk for another replica. It waits for the disk.
    pub fn adopt(&self, server: &Arc<Server>, id: &str, needs_room: bool) -> Result<bool> {
        let Some(claim) = self.claims.read(id)? else { return Ok(true) };
        // This replica may not have read its policy yet, which may take as long as pulling an image.
        let _ = server.template(&claim.facts.policy);
        let (_lock, store) = (self.lock()?, server.require_store()?);
        let Some(claim) = self.claims.read(id)? else { return Ok(true) };
        if !self.is_free(&claim)? {
            return Ok(true);
        }
        let images = store.images_of(id, &store.kept()?)?;
        if images.is_empty() {
            warn(&format!("sandbox {id} has ended with its replica"));
            self.claims.mark_lost(id, &claim)?;
            return Ok(true);
        }
        let is_able = if needs_room { self.has_room(server) } else { !self.is_draining() };
        let takes_it = match &claim.facts.workspace {
            Some(name) => self
                .holder(&claim.facts.tenant, name, is_able)?
                .is_some_and(|it| it.id == self.replicas.own),
            None => is_able,
        };
        if takes_it {
            take_up(server, images, |it| self.claim(it))?;
        }
        Ok(takes_it)
    }

    /// Has this replica or any other adopt the sandbox `id`, and says whether one has.
    pub async fn find_home(
        &self,
        server: &Arc<Server>,
        id: &str,
        needs_room: bool,
    ) -> Result<bool> {
        if block_in_place(|| self.adopt(server, id, needs_room))? {
            return Ok(true);
        }
        for peer in self.replicas.others()? {
            if let Ok(Ok(true)) = self.call(&peer, &Call::Adopt { id: id.into(), needs_room }).await
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Keeps up with the other replicas. Returns only if they have taken this one to have ended, as they
    /// do once a network file system has given its lock away.
    pub async fn watch(&self, server: &Arc<Server>) -> Failure {
        let (mut cleaned, mut last_problem) = (BTreeSet::new(), None);
        loop {
            if let Ok(None) = block_in_place(|| self.replicas.find(&self.replicas.own)) {
                return Failure::new(
                    "this replica has lost its lock in the shared store, and ends",
                );
            }
            let problem =
                block_in_place(|| self.sweep(server, &mut cleaned)).err().map(|it| it.message);
            problem.iter().filter(|_| problem != last_problem).for_each(|it| warn(it));
            last_problem = problem;
            sleep(TICK).await;
        }
    }

    /// A build that waits to be started is on no replica yet.
    fn is_abandoned(&self, build: &Build) -> bool {
        let has_ended = |id: &String| matches!(self.replicas.find(id), Ok(None));
        build.status == Status::Building && build.replica.as_ref().is_none_or(has_ended)
    }

    /// A replica's folder stays until none of its sandboxes is left, so that others go on trying.
    /// `cleaned` has those of them whose other leavings this replica has dealt with.
    fn sweep(&self, server: &Arc<Server>, cleaned: &mut BTreeSet<String>) -> Result<()> {
        // A build stops once its template has been deleted through another replica.
        let tenants = server.keys.table();
        let tenants = Vec::from_iter(tenants.keys().filter_map(|it| server.tenant(it).ok()));
        if self.is_draining() || self.replicas.ended()?.is_empty() {
            return Ok(());
        }
        let ended = BTreeSet::from_iter(self.lock().and_then(|_lock| self.replicas.ended())?);
        let (mut in_use, mut outcome) = (BTreeSet::new(), Ok(()));
        for id in self.claims.ids()? {
            let Ok(Some(claim)) = self.claims.read(&id) else { continue };
            if ended.contains(&claim.replica) {
                let adopted = self.adopt(server, &id, true);
                in_use.extend((!matches!(adopted, Ok(true))).then_some(claim.replica));
                outcome = outcome.and(adopted.map(drop));
            }
        }
        if !ended.is_subset(cleaned) {
            self.release_workspaces(|holder| ended.contains(holder))?;
            for tenant in tenants {
                tenant.clean_up(|build| self.is_abandoned(build))?;
            }
            cleaned.clone_from(&ended);
        }
        ended.difference(&in_use).for_each(|it| self.replicas.forget(it));
        outcome
    }
}
