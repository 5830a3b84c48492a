//! `POST /sandboxes/ID/fork`.

use std::num::NonZero;
use std::sync::Arc;

use hyper::StatusCode;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::create::once_started;
use super::{read_bytes, refuse_unknown, seconds};
use crate::config::{Attempt, Config};
use crate::error::{Kind, Result};
use crate::http::{self, Request, Response};
use crate::lifecycle::{self, Start};
use crate::sandbox::{End, Purpose, Sandbox, new_id};
use crate::server::Server;

const MOST_FORKS: usize = 100;

#[derive(Deserialize)]
struct ForkRequest {
    count: Option<NonZero<usize>>,
    timeout: Option<u32>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

pub async fn fork(
    server: &Arc<Server>,
    parent: Arc<Sandbox>,
    request: Request,
) -> Result<Response> {
    let headers = request.headers().clone();
    let body = read_bytes(server, request).await?;
    let ForkRequest { count, timeout, rest } = http::parse_json(&body)?;
    refuse_unknown(&rest)?;
    let count = count.map_or(1, NonZero::get);
    if count > MOST_FORKS {
        return Kind::Invalid.fail(format!("count must be at most {MOST_FORKS}"));
    }
    let mut config = parent.current_config();
    // The SDK would take a 404 to mean that the sandbox is missing.
    server
        .apply_policy(&parent.tenant, &mut config)
        .map_err(|it| Kind::Conflict.because(it.message))?;
    let configs = Vec::from_iter((0..count).map(|index| Config {
        timeout: timeout.map_or(Config::DEFAULT_TIMEOUT, seconds),
        retention: parent.state().retention,
        env: parent.config.env_for_copy(&parent.id),
        attempt: Attempt::of(&headers, &format!("{} {index}", parent.id), &body),
        ..config.clone()
    }));
    // In a task of its own, each fork that is admitted is started even if the client hangs up.
    let results = tokio::spawn(start(server.clone(), parent, configs)).await??;
    Ok(http::json(StatusCode::CREATED, &results))
}

/// Saves `parent` once. Each fork then succeeds or fails by itself.
pub async fn start(
    server: Arc<Server>,
    parent: Arc<Sandbox>,
    configs: Vec<Config>,
) -> Result<Value> {
    let (mut forks, mut unstarted) = (Vec::new(), Vec::new());
    for mut config in configs {
        let id = new_id();
        config.add_standard_env(&id);
        let (new, orders) = Sandbox::new(id, parent.tenant.clone(), config);
        let new = Arc::new(new);
        forks.push(server.admit(&new).await.map(|twin| {
            twin.unwrap_or_else(|| {
                unstarted.push((new.clone(), orders));
                new
            })
        }));
    }
    let mut image = None;
    if !unstarted.is_empty() {
        let saved = parent.copy(Purpose::Fork).await.map(Arc::new).inspect_err(|_| {
            for (fork, _) in &unstarted {
                server.withdraw(fork, End::Failed("its parent was not saved".into()));
            }
        })?;
        for (fork, orders) in unstarted {
            tokio::spawn(lifecycle::run(server.clone(), fork, orders, Start::Copy(saved.clone())));
        }
        image = Some(saved.image.clone());
    }
    let mut results = Vec::new();
    for fork in forks {
        results.push(match async { once_started(&server, &*fork?).await }.await {
            Ok(sandbox) => json!({ "sandbox": sandbox }),
            Err(error) => json!({ "error": error.for_rest() }),
        });
    }
    if let Some(image) = image {
        image.discard().await;
    }
    Ok(results.into())
}
