//! The sandboxes and snapshots that one URL of `/mcp` reaches.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use ravelin_lasting::SandboxCommand;
use ravelin_mcp::{Connection, MAIN, Workspace};
use ravelin_spec::failure::{self, Failure};
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use super::connection::Entered;
use crate::api::{create, extend, fork};
use crate::config::Config;
use crate::config::WORKSPACE;
use crate::error::{Error, Kind, Result};
use crate::sandbox::{End, Phase, Purpose, Sandbox};
use crate::server::Server;
use crate::snapshots::{Snapshot, untagged};
use crate::store::{Role, Saved};
use crate::tenant::Tenant;

const SANDBOX: &str = "mcp-sandbox";
/// How long after the start of its last call a sandbox is paused. No call takes that long.
const IDLE_TIME: Duration = Duration::from_secs(65 * 60);

pub struct Served {
    server: Arc<Server>,
    tenant: Arc<Tenant>,
    template: String,
    /// `mcp/TEMPLATE/NAME`. It is also the name of its snapshots, which differ in their tags.
    pub key: String,
    /// Is held while a sandbox is looked up, made or replaced.
    turn: Mutex<()>,
}

pub fn key_of(template: &str, name: &str) -> String {
    format!("mcp/{}/{name}", template.replace(':', "@"))
}

impl Served {
    pub fn new(server: Arc<Server>, tenant: Arc<Tenant>, template: String, name: &str) -> Self {
        let key = key_of(&template, name);
        Self { server, tenant, template, key, turn: Mutex::default() }
    }

    /// Each with its name, oldest first. Some may still be starting.
    fn sandboxes(&self) -> Vec<(String, Arc<Sandbox>)> {
        let named = |sandbox: Arc<Sandbox>| {
            let metadata = &sandbox.config.metadata;
            let is_own =
                metadata.get(WORKSPACE) == Some(&self.key) && sandbox.state().end().is_none();
            Some((metadata.get(SANDBOX).filter(|_| is_own)?.clone(), sandbox))
        };
        let mut all =
            Vec::from_iter(self.server.sandboxes.of(&self.tenant).into_iter().filter_map(named));
        all.sort_by_key(|it| it.1.created_at);
        all
    }

    fn find(&self, name: &str) -> Option<Arc<Sandbox>> {
        self.sandboxes().into_iter().rfind(|it| it.0 == name).map(|it| it.1)
    }

    /// Also says whether it is new. The caller has the turn.
    async fn find_or_create(&self, fork: Option<&str>) -> Result<(Arc<Sandbox>, bool)> {
        match (self.find(fork.unwrap_or(MAIN)), fork) {
            (Some(sandbox), _) => Ok((sandbox, false)),
            (None, None) => Ok((self.create().await?, true)),
            (None, Some(name)) => Kind::Missing.fail(format!("the fork {name} has ended")),
        }
    }

    /// The sandbox once it runs, and whether it has just been made.
    async fn running(&self, fork: Option<&str>) -> Result<(Arc<Sandbox>, bool)> {
        let _turn = self.turn.lock().await;
        let (sandbox, is_new) = self.find_or_create(fork).await?;
        sandbox.until(|state| state.phase != Phase::Starting).await;
        sandbox.wake().await?;
        extend(&sandbox, IDLE_TIME);
        Ok((sandbox, is_new))
    }

    /// Makes the main sandbox.
    async fn create(&self) -> Result<Arc<Sandbox>> {
        let request = json!({
            "templateID": self.template,
            "timeout": IDLE_TIME.as_secs(),
            "autoPause": true,
            "autoResume": { "enabled": true },
            "network": { "allowPublicTraffic": false },
            "metadata": self.metadata(MAIN),
        });
        let body = request.to_string().into_bytes();
        self.sandbox_in(&create::create_from(&self.server, &self.tenant, None, &body).await?)
    }

    fn metadata(&self, name: &str) -> BTreeMap<String, String> {
        [(WORKSPACE.into(), self.key.clone()), (SANDBOX.into(), name.into())].into()
    }

    /// The sandbox that an answer of the API describes.
    fn sandbox_in(&self, answer: &Value) -> Result<Arc<Sandbox>> {
        self.server.sandboxes.require(answer["sandboxID"].as_str().unwrap_or_default())
    }

    fn snapshot_id(&self, name: &str) -> String {
        format!("{}:{name}", self.key)
    }

    async fn save(&self, fork: Option<&str>, name: &str) -> Result<()> {
        let mut saved = self.running(fork).await?.0.copy(Purpose::Checkpoint).await?;
        let id = self.snapshot_id(name);
        saved.record.role = Role::Snapshot { id, is_named: true, attempt: None };
        let snapshot = Snapshot::of(saved.keep().await?).expect("it has the role of one");
        self.tenant.add_snapshot(snapshot)
    }

    /// Starts a sandbox from `snapshot` in the place of another, and returns that other. The new one
    /// has its network rules, which may have been narrowed through the API.
    async fn replace(&self, fork: Option<&str>, snapshot: &str) -> Result<Arc<Sandbox>> {
        let deleted = || Kind::Missing.because(format!("the snapshot {snapshot} has been deleted"));
        let found = self.tenant.snapshots.find(&self.snapshot_id(snapshot)).ok_or_else(deleted)?;
        let saved = Saved::read(found.image.clone()).await?;
        let old = self.find_or_create(fork).await?.0;
        let mut config = Config { env: old.config.env_for_copy(&old.id), ..old.current_config() };
        create::inherit(&mut config, &saved.record);
        self.server.apply_policy(&self.tenant, &mut config)?;
        create::start(&self.server, &self.tenant, config, Some(saved.into())).await?.map(|_| old)
    }

    async fn copy(&self, fork: Option<&str>, name: &str) -> Result<Arc<Sandbox>> {
        let parent = self.running(fork).await?.0;
        let (metadata, env) = (self.metadata(name), parent.config.env_for_copy(&parent.id));
        let mut config = Config { metadata, env, ..parent.current_config() };
        self.server.apply_policy(&self.tenant, &mut config)?;
        let results = fork::start(self.server.clone(), parent, vec![config]).await?;
        match results[0]["error"]["message"].as_str() {
            Some(why) => Kind::Internal.fail(why),
            None => self.sandbox_in(&results[0]["sandbox"]),
        }
    }
}

/// Ends a sandbox, and deletes the changes that it would leave for review.
async fn discard(sandbox: Arc<Sandbox>) -> failure::Result<()> {
    sandbox.end(End::Killed);
    sandbox.gone().await;
    let remove = move || match ravelin_lasting::exists(sandbox.id.as_ref()) {
        true => {
            SandboxCommand::Remove { name: sandbox.id.clone().into(), force: true }.run().map(drop)
        }
        false => Ok(()),
    };
    spawn_blocking(remove).await.map_err(Failure::new)?
}

fn for_model(error: Error) -> Failure {
    Failure::new(error.message)
}

#[async_trait]
impl Workspace for Served {
    async fn connect(&self, fork: Option<&str>) -> failure::Result<Box<dyn Connection>> {
        let (sandbox, is_new) = self.running(fork).await.map_err(for_model)?;
        Ok(Box::new(Entered::new(sandbox, is_new).await.map_err(for_model)?))
    }

    async fn forks(&self) -> failure::Result<Vec<String>> {
        let mut names = Vec::from_iter(self.sandboxes().into_iter().map(|it| it.0));
        names.retain(|it| it != MAIN);
        names.sort();
        Ok(names)
    }

    async fn snapshots(&self) -> failure::Result<Vec<String>> {
        let own = self.tenant.snapshots.all().into_iter().filter(|it| untagged(&it.id) == self.key);
        Ok(own.map(|it| it.id[self.key.len() + 1..].into()).collect())
    }

    async fn fork(&self, fork: Option<&str>, name: &str) -> failure::Result<String> {
        Ok(self.copy(fork, name).await.map_err(for_model)?.id.clone())
    }

    async fn snapshot(&self, fork: Option<&str>, name: &str) -> failure::Result<()> {
        self.save(fork, name).await.map_err(for_model)
    }

    async fn rollback(&self, fork: Option<&str>, snapshot: &str) -> failure::Result<()> {
        let _turn = self.turn.lock().await;
        discard(self.replace(fork, snapshot).await.map_err(for_model)?).await
    }

    async fn remove_fork(&self, name: &str) -> failure::Result<()> {
        let Some(fork) = self.find(name) else { return Ok(()) };
        discard(fork).await
    }

    async fn remove_snapshot(&self, name: &str) -> failure::Result<()> {
        let delete = || Ok(self.tenant.snapshots.delete(&self.snapshot_id(name)));
        self.tenant.change(delete).map(drop).map_err(for_model)
    }
}
