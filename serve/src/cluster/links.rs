//! Connections to other replicas. Each carries one request at a time, and is then used again.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;

use super::identity;
use super::replicas::Peer;
use crate::error::{Error, Kind, Result};
use crate::http::Body;
use crate::sync::lock;
use crate::transport;

const CONNECT_TIME: Duration = Duration::from_secs(5);
/// Well within the time after which a server closes an idle connection.
const IDLE_TIME: Duration = Duration::from_secs(60);
const MOST_IDLE: usize = 256;

pub struct Links {
    connector: TlsConnector,
    idle: Arc<Mutex<Vec<Idle>>>,
}

struct Idle {
    replica: String,
    sender: SendRequest<Body>,
    since: Instant,
}

/// A connection that is ready for a request.
pub struct Link {
    peer: Peer,
    sender: SendRequest<Body>,
    idle: Arc<Mutex<Vec<Idle>>>,
}

impl Links {
    pub fn new(connector: TlsConnector) -> Self {
        Self { connector, idle: Arc::default() }
    }

    pub async fn to(&self, peer: &Peer) -> Result<Link> {
        let sender = match self.take_idle(peer) {
            Some(sender) => sender,
            None => {
                let connected = timeout(CONNECT_TIME, self.connect(peer)).await;
                connected.unwrap_or_else(|late| Err(late.into())).map_err(|it| silent(peer, it))?
            }
        };
        Ok(Link { peer: peer.clone(), sender, idle: self.idle.clone() })
    }

    fn take_idle(&self, peer: &Peer) -> Option<SendRequest<Body>> {
        let mut idle = lock(&self.idle);
        idle.retain(|it| it.since.elapsed() < IDLE_TIME && it.sender.is_ready());
        let newest = idle.iter().rposition(|it| it.replica == peer.id)?;
        Some(idle.remove(newest).sender)
    }

    async fn connect(&self, peer: &Peer) -> io::Result<SendRequest<Body>> {
        let stream = TcpStream::connect(peer.address).await?;
        transport::configure(&stream);
        let name = ServerName::try_from(identity::NAME).map_err(io::Error::other)?;
        let stream = TokioIo::new(self.connector.connect(name, stream).await?);
        let (sender, connection) = http1::handshake(stream).await.map_err(io::Error::other)?;
        tokio::spawn(connection.with_upgrades());
        Ok(sender)
    }
}

impl Link {
    pub async fn send(
        self,
        request: hyper::Request<Body>,
    ) -> Result<hyper::Response<hyper::body::Incoming>> {
        let Self { peer, mut sender, idle } = self;
        let response = sender.send_request(request).await.map_err(|it| silent(&peer, it))?;
        tokio::spawn(async move {
            if sender.ready().await.is_ok() {
                let mut idle = lock(&idle);
                if idle.len() < MOST_IDLE {
                    idle.push(Idle { replica: peer.id, sender, since: Instant::now() });
                }
            }
        });
        Ok(response)
    }
}

pub fn silent(peer: &Peer, cause: impl std::fmt::Display) -> Error {
    Kind::Unavailable.because(format!("the replica at {} does not answer: {cause}", peer.address))
}
