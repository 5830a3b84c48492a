//! Accepts clients' connections, and ends those that are idle or stall.

mod socket;
mod tls;

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use hyper::header::{CONNECTION, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use rustix::process::{Resource, getrlimit};
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use self::socket::{Socket, Stage, Stream};
pub use self::tls::certificate;
use crate::http::{self, Incoming};
use crate::router::{self, Sender};
use crate::server::Server;
use crate::watched::Watched;

const MOST_CONNECTIONS: u64 = 16_384;
/// The most that is held for one connection in each direction, and so the longest head.
const BUFFER: usize = 128 << 10;
/// How long a client has to send a request's head.
const HEAD_TIME: Duration = Duration::from_secs(15);
/// How long a client may idle between requests. The SDK drops a connection a little sooner, so it
/// never meets one that is just closing.
const IDLE_TIME: Duration = Duration::from_secs(330);
/// The pause after `accept` has failed, as it does when the server has no descriptor left.
const RETRY_TIME: Duration = Duration::from_millis(50);

/// Who connects to a listener, and how.
pub enum Access {
    Plain,
    /// Clients, over TLS with the certificate that is in the operator's files at the time.
    Tls(Watched<TlsAcceptor>),
    /// Other replicas, which must show that they are.
    Replicas(TlsAcceptor),
}

pub async fn accept(server: Arc<Server>, listener: TcpListener, access: Access) {
    // The rest of the descriptors are for sandboxes and calls.
    let share = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 4;
    let permits = Arc::new(Semaphore::new(share.min(MOST_CONNECTIONS) as usize));
    let sender = if let Access::Replicas(_) = access { Sender::Replica } else { Sender::Client };
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            () = until_closing(&server, sender) => return,
        };
        let Ok((stream, _)) = accepted else {
            sleep(RETRY_TIME).await;
            continue;
        };
        crate::transport::configure(&stream);
        let server = server.clone();
        let tls = match &access {
            Access::Plain => None,
            Access::Tls(files) => Some(files.current()),
            Access::Replicas(tls) => Some(tls.clone()),
        };
        tokio::spawn(async move {
            let stream: Box<dyn Stream> = match tls {
                None => Box::new(stream),
                Some(tls) => match timeout(HEAD_TIME, tls.accept(stream)).await {
                    Ok(Ok(stream)) => Box::new(stream),
                    _ => return,
                },
            };
            serve(server.clone(), Socket::new(stream, server, permit), sender).await;
        });
    }
}

/// Other replicas are answered to the last, since they can tell only by its lock that a replica has ended.
fn until_closing(server: &Server, sender: Sender) -> impl Future<Output = ()> + use<> {
    let mut is_closing = server.is_closing.subscribe();
    async move { _ = is_closing.wait_for(|&it| it && sender == Sender::Client).await }
}

async fn serve(server: Arc<Server>, socket: Socket, sender: Sender) {
    let stage = socket.stage.clone();
    let watchdog = watch_over(stage.subscribe());
    let closing = until_closing(&server, sender);
    let service = service_fn(move |request: hyper::Request<_>| {
        stage.send_replace(Stage::Serving);
        let request = request.map(Incoming::new);
        let is_read = request.body().read_flag();
        let (server, mut exchange) = (server.clone(), Exchange(stage.clone(), Stage::Finishing));
        async move {
            let visit = server.requests.enter();
            let mut response = router::answer(&server, request, sender).await;
            let is_draining = server.cluster.as_ref().is_some_and(|it| it.is_draining());
            server.metrics.count_response(response.status());
            if response.status() == StatusCode::SWITCHING_PROTOCOLS {
                exchange.1 = Stage::Upgraded;
            } else if !is_read() || is_draining {
                // Unless the rest of the body has come, hyper closes the connection silently, and
                // the client's next request would be lost. The same goes for a replica that ends.
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, Infallible>(http::holding(response, (exchange, visit)))
        }
    });
    let connection =
        http1::Builder::new().max_buf_size(BUFFER).serve_connection(TokioIo::new(socket), service);
    let mut connection = pin!(connection.with_upgrades());
    let answering = async {
        tokio::select! {
            biased;
            _ = &mut connection => return,
            () = closing => connection.as_mut().graceful_shutdown(),
        }
        let _ = connection.await;
    };
    tokio::select! {
        () = answering => {}
        () = watchdog => {}
    }
}

/// Lasts as long as a request is being answered, and then sets the next stage.
struct Exchange(watch::Sender<Stage>, Stage);

impl Drop for Exchange {
    fn drop(&mut self) {
        self.0.send_replace(self.1);
    }
}

/// Returns when the client has been in one stage for too long.
async fn watch_over(mut stage: watch::Receiver<Stage>) {
    loop {
        let limit = match *stage.borrow_and_update() {
            Stage::Heading => HEAD_TIME,
            Stage::Idle | Stage::Finishing => IDLE_TIME,
            Stage::Serving | Stage::Upgraded => Duration::MAX,
        };
        if !matches!(timeout(limit, stage.changed()).await, Ok(Ok(()))) {
            return;
        }
    }
}
