//! The routes that involve other replicas, and the answers to their calls.

mod listing;
mod placement;

use std::sync::Arc;

use hyper::StatusCode;
use serde_json::json;
use tokio::task::block_in_place;

use super::{list, secrets, usage};
use crate::cluster::{Call, Cluster};
use crate::error::{Kind, Result};
use crate::http::{self, Request, Response};
use crate::server::Server;

/// The body of a request to create a sandbox grows when it is put in JSON again.
const MAX_CALL: u64 = 8 << 20;

impl Cluster {
    pub async fn answer(&self, server: &Arc<Server>, request: Request) -> Result<Response> {
        let body = http::read_all(request.into_body(), MAX_CALL).await?;
        let answer = async {
            let call = serde_json::from_slice(&body).map_err(|it| Kind::NotServed.because(it))?;
            Ok(match call {
                Call::Create { tenant, attempt, body, needs_room } => {
                    let tenant = server.tenant(&tenant)?;
                    json!(self.create_here(server, &tenant, attempt, &body, needs_room).await?)
                }
                Call::Adopt { id, needs_room } => {
                    json!(block_in_place(|| self.adopt(server, &id, needs_room))?)
                }
                Call::HasRoom => json!(self.has_room(server)),
                Call::List { tenant } => {
                    json!(list::local(server, &*server.tenant(&tenant)?).await)
                }
                Call::Measure { tenant, ids } => {
                    json!(usage::latest(server, &*server.tenant(&tenant)?, &ids).await)
                }
                Call::Renew { tenant, placeholder } => {
                    json!(secrets::renew(server, &*server.tenant(&tenant)?, &placeholder).await?)
                }
            })
        };
        let answer: Result<_> = answer.await;
        Ok(http::json(StatusCode::OK, &json!(answer)))
    }
}
