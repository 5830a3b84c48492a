//! All sandboxes. Each counts against the limit from before its start until nothing is left of it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{End, Phase, Sandbox, lock};
use crate::error::{Error, Kind, Result};
use crate::tenant::Tenant;

pub struct Registry {
    pub most: usize,
    /// An earlier server may have left more sandboxes than `most`. No more than that run at once.
    kernels: Arc<Semaphore>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    by_id: BTreeMap<String, Arc<Sandbox>>,
    is_closed: bool,
}

impl Registry {
    pub fn new(most: usize) -> Self {
        let kernels = Semaphore::new(most.min(Semaphore::MAX_PERMITS)).into();
        Self { most, kernels, state: Mutex::default() }
    }

    /// The permission for one more sandbox to be in memory.
    pub fn permit_for_kernel(&self) -> Result<OwnedSemaphorePermit> {
        self.kernels.clone().try_acquire_owned().map_err(|_| self.full())
    }

    pub fn full(&self) -> Error {
        Kind::Exhausted.because(format!(
            "the server has {} sandboxes, its limit; kill one, or raise --max-sandboxes",
            self.most
        ))
    }

    /// At a limit, waits for the sandboxes that are ending, since clients no longer count them. `quota`
    /// is that of the tenant of `new`.
    pub async fn make_room(&self, new: &Sandbox, quota: Option<usize>) {
        let ending: Vec<_> = {
            let state = lock(&self.state);
            let is_full = state.by_id.len() >= self.most || state.check_quota(new, quota).is_err();
            let all = state.by_id.values();
            all.filter(|it| is_full && it.state().end().is_some()).cloned().collect()
        };
        for sandbox in ending {
            sandbox.gone().await;
        }
    }

    /// The sandbox that an earlier try of the request for `new` has made.
    pub fn twin(&self, new: &Sandbox) -> Result<Option<Arc<Sandbox>>> {
        lock(&self.state).twin(new)
    }

    /// Adds a sandbox, or gives its [twin](Self::twin).
    pub fn admit(&self, new: &Arc<Sandbox>, quota: Option<usize>) -> Result<Option<Arc<Sandbox>>> {
        let mut state = lock(&self.state);
        if let Some(twin) = state.twin(new)? {
            return Ok(Some(twin));
        } else if state.is_closed {
            return Err(Error::closing());
        }
        state.check_quota(new, quota)?;
        if state.by_id.len() >= self.most {
            return Err(self.full());
        }
        state.by_id.insert(new.id.clone(), new.clone());
        Ok(None)
    }

    /// Adds a sandbox that an earlier server has left, even beyond the limit.
    pub fn add(&self, sandbox: Arc<Sandbox>) {
        lock(&self.state).by_id.insert(sandbox.id.clone(), sandbox);
    }

    /// Nothing is left of the sandbox on the host.
    pub fn withdraw(&self, sandbox: &Sandbox, end: End) {
        lock(&self.state).by_id.remove(&sandbox.id);
        sandbox.state.send_modify(|state| state.phase = Phase::Gone(end));
    }

    /// The sandbox with this id, if it is running or paused.
    pub fn require(&self, id: &str) -> Result<Arc<Sandbox>> {
        let found = lock(&self.state).by_id.get(id).filter(|it| is_shown(it)).cloned();
        found.ok_or_else(|| Error::unknown_sandbox(id))
    }

    /// As [`Self::require`]. Another tenant's sandbox is as good as none.
    pub fn require_of(&self, tenant: &Tenant, id: &str) -> Result<Arc<Sandbox>> {
        let found = self.require(id).ok().filter(|it| it.tenant.name == tenant.name);
        found.ok_or_else(|| Error::unknown_sandbox(id))
    }

    /// A client's sandbox, in whatever phase it is.
    pub fn find(&self, id: &str) -> Option<Arc<Sandbox>> {
        lock(&self.state).by_id.get(id).filter(|it| !it.is_internal).cloned()
    }

    /// All that a tenant has created, in whatever phase they are.
    pub fn of(&self, tenant: &Tenant) -> Vec<Arc<Sandbox>> {
        lock(&self.state).of(tenant).cloned().collect()
    }

    /// Of all that count against the limit.
    pub fn count(&self) -> usize {
        lock(&self.state).by_id.len()
    }

    /// The sandboxes that are running or paused.
    pub fn alive(&self) -> Vec<Arc<Sandbox>> {
        lock(&self.state).by_id.values().filter(|it| is_shown(it)).cloned().collect()
    }

    /// Also those that are starting or ending.
    pub fn all(&self) -> Vec<Arc<Sandbox>> {
        lock(&self.state).by_id.values().cloned().collect()
    }

    /// Admits no more sandboxes, and returns all that there are.
    pub fn close(&self) -> Vec<Arc<Sandbox>> {
        let mut state = lock(&self.state);
        state.is_closed = true;
        state.by_id.values().cloned().collect()
    }

    pub fn is_closed(&self) -> bool {
        lock(&self.state).is_closed
    }
}

impl State {
    fn of(&self, tenant: &Tenant) -> impl Iterator<Item = &Arc<Sandbox>> {
        self.by_id.values().filter(|it| !it.is_internal && it.tenant.name == tenant.name)
    }

    fn twin(&self, new: &Sandbox) -> Result<Option<Arc<Sandbox>>> {
        let Some(attempt) = &new.config.attempt else { return Ok(None) };
        for twin in self.of(&new.tenant).filter(|it| it.state.borrow().end().is_none()) {
            if attempt.repeats(twin.config.attempt.as_ref())? {
                return Ok(Some(twin.clone()));
            }
        }
        Ok(None)
    }

    fn check_quota(&self, new: &Sandbox, quota: Option<usize>) -> Result<()> {
        match quota.filter(|&most| self.of(&new.tenant).count() >= most) {
            Some(most) => Err(over_quota(most)),
            None => Ok(()),
        }
    }
}

pub fn over_quota(most: usize) -> Error {
    Kind::Exhausted.because(format!(
        "this key may have {most} sandboxes, and has reached that limit; kill one"
    ))
}

fn is_shown(sandbox: &Sandbox) -> bool {
    !sandbox.is_internal && sandbox.state().is_alive()
}
