//! A sandbox in which the server itself runs a template's commands. No client sees it.

use std::sync::Arc;
use std::time::Duration;

use crate::config::Config;
use crate::error::{Kind, Result};
use crate::lifecycle::{self, Start};
use crate::sandbox::{End, Phase, Purpose, Sandbox, new_id};
use crate::script::{Script, request};
use crate::server::Server;
use crate::starter::Recipe;
use crate::store::Saved;
use crate::tenant::Tenant;

/// The longest that a build, or the start of a template, may take.
pub const BUILD_TIME: Duration = Duration::from_secs(3600);

/// Dropping it kills the sandbox.
pub struct Internal(pub Arc<Sandbox>);

impl Internal {
    /// What is saved of it for good counts against the limit of `tenant`.
    pub async fn start(
        server: &Arc<Server>,
        tenant: Arc<Tenant>,
        recipe: &Recipe,
        files: Option<Arc<Saved>>,
    ) -> Result<Self> {
        let template = recipe.policy.clone();
        let mut config = Config { template, timeout: BUILD_TIME, ..Config::default() };
        recipe.complete(&mut config);
        server.policy_of(&config)?;
        let (mut sandbox, orders) = Sandbox::new(new_id(), tenant, config);
        sandbox.is_internal = true;
        let sandbox = Arc::new(sandbox);
        server.admit(&sandbox).await?;
        let start = files.map_or(Start::Boot, Start::Copy);
        tokio::spawn(lifecycle::run(server.clone(), sandbox.clone(), orders, start));
        let internal = Self(sandbox);
        match internal.0.until(|state| state.phase != Phase::Starting).await.end() {
            Some(end) => {
                Kind::Internal.fail(format!("its sandbox did not start: {}", end.explanation()))
            }
            None => Ok(internal),
        }
    }

    /// Starts `script` with the user, the folder and the variables of `recipe`.
    pub async fn spawn(&self, script: &str, recipe: &Recipe) -> Result<Script> {
        Script::start(&self.0, request(script, recipe)).await
    }

    /// Saves the sandbox, and returns once it has gone.
    pub async fn save(self, purpose: Purpose) -> Result<Saved> {
        let saved = self.0.copy(purpose).await;
        self.end().await;
        saved
    }

    pub async fn end(self) {
        self.0.end(End::Killed);
        self.0.gone().await;
    }
}

impl Drop for Internal {
    fn drop(&mut self) {
        self.0.end(End::Killed);
    }
}
