//! What one replica asks of another. A call is JSON in a `POST`, and so is its result.
//!
//! Replicas of two releases meet during an upgrade, so a call keeps its form once it is released.

use std::time::Duration;

use futures_util::future::join_all;
use http_body_util::BodyExt;
use hyper::header::{HOST, HeaderValue};
use hyper::{Method, StatusCode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::links::silent;
use super::replicas::Peer;
use super::{Cluster, identity};
use crate::config::Attempt;
use crate::error::Result;
use crate::http;

/// A replica that ends closes its connections a moment before its lock goes.
const END_TIME: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Call {
    /// Gives `null` if it `needs_room`, and the replica has none.
    Create {
        tenant: String,
        attempt: Option<Attempt>,
        body: String,
        needs_room: bool,
    },
    /// Asks the replica to take a parked sandbox up, and gives whether any has it now.
    Adopt {
        id: String,
        needs_room: bool,
    },
    HasRoom,
    List {
        tenant: String,
    },
    Measure {
        tenant: String,
        ids: String,
    },
    /// A secret has changed.
    Renew {
        tenant: String,
        placeholder: String,
    },
}

impl Call {
    /// How long the caller waits.
    fn time(&self) -> Duration {
        Duration::from_secs(match self {
            Self::HasRoom => 2,
            Self::Adopt { .. } | Self::List { .. } | Self::Measure { .. } => 30,
            // These may wait for a template to start, or for a sandbox to be saved.
            Self::Create { .. } | Self::Renew { .. } => 3600,
        })
    }
}

impl Cluster {
    /// The outer error says that the replica has not answered, and the inner one is its answer.
    pub async fn call<T: DeserializeOwned>(&self, peer: &Peer, call: &Call) -> Result<Result<T>> {
        let mut request = hyper::Request::new(http::whole(json!(call).to_string()));
        *request.method_mut() = Method::POST;
        request.headers_mut().insert(HOST, HeaderValue::from_static(identity::NAME));
        let exchange = async {
            let response = self.links.to(peer).await?.send(request).await?;
            if response.status() != StatusCode::OK {
                return Err(silent(peer, response.status()));
            }
            let body = response.into_body().collect().await;
            let body = body.map_err(|it| silent(peer, it))?.to_bytes();
            serde_json::from_slice(&body).map_err(|it| silent(peer, it))
        };
        timeout(call.time(), exchange).await.map_err(|late| silent(peer, late))?
    }

    /// As [`Self::call`], but gives `None` if the replica has ended meanwhile.
    pub async fn call_unless_ended<T: DeserializeOwned>(
        &self,
        peer: &Peer,
        call: &Call,
    ) -> Result<Option<T>> {
        let silence = match self.call(peer, call).await {
            Ok(answer) => return answer.map(Some),
            Err(silence) => silence,
        };
        let deadline = Instant::now() + END_TIME;
        while self.replicas.find(&peer.id)?.is_some() {
            if Instant::now() > deadline {
                return Err(silence);
            }
            sleep(END_TIME / 100).await;
        }
        Ok(None)
    }

    /// The answers of all other replicas. Fails if one that runs gives none.
    pub async fn call_all<T: DeserializeOwned>(&self, call: &Call) -> Result<Vec<T>> {
        let peers = self.replicas.others()?;
        let answers = join_all(peers.iter().map(|it| self.call_unless_ended(it, call))).await;
        answers.into_iter().filter_map(Result::transpose).collect()
    }
}
