//! Runs a template's start command once, and saves the sandbox when it is ready.

use std::sync::Arc;
use std::time::Duration;

use ravelin_spec::warn;
use tokio::time::{Instant, sleep, timeout};

use crate::config::DEFAULT_TENANT;
use crate::error::{Error, Kind, Result};
use crate::internal::Internal;
use crate::log::Log;
use crate::sandbox::Purpose;
use crate::server::Server;
use crate::starter::{Recipe, Starter, Warm};
use crate::store::Saved;
use crate::template::Template;

const READY_TIME: Duration = Duration::from_secs(300);
/// With no ready command, the longest wait for the start command to end. E2B waits as long.
const DEFAULT_WAIT: Duration = Duration::from_secs(20);
const RETRY_TIME: Duration = Duration::from_millis(200);
const SS: &str = include_str!("ss.sh");

/// What a new sandbox of the template is a copy of, or `None` if it boots.
pub async fn origin(
    server: &Arc<Server>,
    starter: &Arc<Starter>,
    log: Option<Arc<Log>>,
) -> Result<Option<Arc<Saved>>> {
    let (recipe, policy) = (&starter.recipe, server.template(&starter.recipe.policy)?);
    if recipe.start.is_none() && recipe.ready.is_none() && policy.interpreter.is_none() {
        return Ok(starter.files.clone());
    }
    let (server, starter, asked_at) = (server.clone(), starter.clone(), Instant::now());
    // In a task of its own, the work is not lost if the client hangs up.
    let task = tokio::spawn(async move {
        let mut warm = starter.warm.lock().await;
        match &*warm {
            Warm::Ready(saved, at) if *at == policy.loaded_at => return Ok(saved.clone()),
            // All who have waited for a try share its failure.
            Warm::Failed(at, error) if *at > asked_at => return Err(error.clone()),
            _ => {}
        }
        let saved = make(&server, &starter, &policy, log.as_deref()).await.map(Arc::new);
        *warm = match saved.clone() {
            Ok(saved) => Warm::Ready(saved, policy.loaded_at),
            Err(error) => Warm::Failed(Instant::now(), error),
        };
        saved
    });
    task.await?.map(Some)
}

/// Whether `saved` is a warm snapshot that no sandbox can start from any more, as after an upgrade of the
/// host's libraries. It is tried with the template's own settings, since a client's may be at fault.
pub async fn is_stale(server: &Arc<Server>, starter: &Starter, saved: &Arc<Saved>) -> bool {
    if !starter.can_remake(saved) {
        return false;
    }
    let started = start_sandbox(server, &starter.recipe, Some(saved.clone())).await;
    started.is_err_and(|it| it.kind == Kind::Internal)
}

/// Starts the operator's templates one by one, so that not even the first client waits for one.
pub async fn start_all(server: Arc<Server>) {
    for name in server.templates.names().unwrap_or_default() {
        if let Some(template) = server.templates.known(&name)
            && let Err(error) = origin(&server, &template.starter, None).await
            && !server.sandboxes.is_closed()
        {
            warn(&format!("the template '{name}' did not start: {}", error.message));
        }
    }
}

/// A warm snapshot counts against no tenant's limit, and that of an operator's template serves them all.
async fn start_sandbox(
    server: &Arc<Server>,
    recipe: &Recipe,
    origin: Option<Arc<Saved>>,
) -> Result<Internal> {
    Internal::start(server, server.tenant(DEFAULT_TENANT)?, recipe, origin).await
}

async fn make(
    server: &Arc<Server>,
    starter: &Starter,
    policy: &Template,
    log: Option<&Log>,
) -> Result<Saved> {
    let recipe = &starter.recipe;
    server.require_store()?;
    let sandbox = start_sandbox(server, recipe, starter.files.clone()).await?;
    if let Some(interpreter) = policy.interpreter.clone() {
        interpreter.ensure_running(sandbox.0.clone()).await?;
    }
    let of_start = |error: Error| Kind::Internal.because(format!("start: {}", error.message));
    let mut start = match &recipe.start {
        Some(script) => Some(sandbox.spawn(script, recipe).await.map_err(of_start)?),
        None => None,
    };
    let outcome = async {
        let Some(start) = &mut start else { return Ok(()) };
        start.finish(log).await.map_err(of_start)
    };
    match &recipe.ready {
        // A start command may also leave its server in the background, and succeed.
        Some(script) => tokio::select! {
            biased;
            Err(error) = outcome => return Err(error),
            ready = until_ready(&sandbox, script, recipe, log) => ready?,
        },
        None => timeout(DEFAULT_WAIT, outcome).await.unwrap_or(Ok(()))?,
    }
    // Nobody reads its output from here on, which must not block it.
    drop(start);
    sandbox.save(Purpose::Fork).await
}

async fn until_ready(
    sandbox: &Internal,
    script: &str,
    recipe: &Recipe,
    log: Option<&Log>,
) -> Result<()> {
    let script = format!("{SS}{script}");
    let mut last = String::from("the command has not ended");
    let retry = async {
        while let Err(error) = sandbox.spawn(&script, recipe).await?.finish(None).await {
            if let Some(log) = log.filter(|_| error.message != last) {
                log.info(format_args!("Not ready yet: {}", error.message));
            }
            last = error.message;
            sleep(RETRY_TIME).await;
        }
        Ok(())
    };
    let outcome = timeout(READY_TIME, retry).await;
    outcome
        .unwrap_or_else(|_| Kind::Internal.fail(format!("not ready after {READY_TIME:?}: {last}")))
}
